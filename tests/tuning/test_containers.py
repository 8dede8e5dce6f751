"""The documented `docker run`, the Compose file, the StatefulSet and kubeadm's patch, each run under runc."""

import json
import os
import re
import shlex
import subprocess
import tempfile
import time
import unittest
from pathlib import Path
from typing import Any

import yaml
from containers import CONTAINER, Container, Engine, instructions

PATIENCE_SECONDS = 180


def profile(name: str = "seccomp.json") -> dict[str, Any]:
    # The documented step copies the one to the other.
    return dict(json.loads((CONTAINER / name.replace("flotilla.json", "seccomp.json")).read_text()))


def refusing(errno: int, *calls: str) -> dict[str, Any]:
    rules = [rule | {"names": [name for name in rule["names"] if name not in calls]} for rule in profile()["syscalls"]]
    refusal = {"names": calls, "action": "SCMP_ACT_ERRNO", "errnoRet": errno}
    return profile() | {"syscalls": [*(rule for rule in rules if rule["names"]), refusal]}


def in_pod(name: str, pod: dict[str, Any], command: list[str], mounts: dict[str, Path]) -> Container:
    outer, inner = pod["securityContext"], pod["containers"][0]["securityContext"]
    return Container(
        name,
        command,
        profile(outer["seccompProfile"]["localhostProfile"]),
        mounts=mounts,
        user=f"{outer['runAsUser']}:{outer['runAsGroup']}",
        has_no_new_privileges=not inner["allowPrivilegeEscalation"],
        is_read_only=inner.get("readOnlyRootFilesystem", False),
    )


class Containers(unittest.TestCase):
    def setUp(self) -> None:
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.engine = Engine(self.directory, Path(os.environ["FLOTILLA"]))
        self.addCleanup(self.engine.close)

    def await_success(self, name: str, *command: str) -> str:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (result := self.engine.execute(name, *command)).returncode:
            is_running = self.engine.processes[name].poll() is None
            self.assertTrue(is_running and time.monotonic() < deadline, result.stderr + self.engine.log(name))
            time.sleep(0.5)
        return result.stdout

    def assert_replicates(self, names: list[str], *options: str) -> None:
        self.await_success(names[0], "etcdctl", *options, "put", "greeting", "hello")
        for name in names:
            self.assertIn("hello", self.await_success(name, "etcdctl", *options, "get", "greeting"))
        for name in names:
            self.engine.processes[name].terminate()
            self.assertEqual(self.engine.processes[name].wait(PATIENCE_SECONDS), 0, self.engine.log(name))

    def await_page(self, name: str, path: str) -> None:
        request = f"exec 3<>/dev/tcp/127.0.0.1/2381; printf 'GET {path} HTTP/1.0\\r\\n\\r\\n' >&3; grep -q ' 200 ' <&3"
        self.await_success(name, "bash", "-c", request)

    def private_directory(self, name: str, owner: int) -> Path:
        (path := self.directory / name).mkdir(mode=0o700)
        os.chown(path, owner, owner)
        return path

    def certificate(self, owner: int, hosts: str) -> Path:
        """One that is its own authority, as node.crt and node.key."""
        directory = self.private_directory("pki", owner)
        options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=node -keyout node.key"
        command = ["openssl", "req", *options.split(), "-out", "node.crt", "-addext", f"subjectAltName={hosts}"]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        os.chown(directory / "node.key", owner, owner)
        return directory

    def test_the_documented_command_serves_even_without_fallocate_and_under_a_quota(self) -> None:
        line = re.findall(r"^docker run (?:.*\\\n)*.*", (CONTAINER.parent / "README.md").read_text(), re.MULTILINE)[0]
        words = shlex.split(line.replace("\\\n", ""))
        self.assertIn("seccomp=tuning/container/seccomp.json", words)
        self.assertEqual(instructions("ENTRYPOINT"), [])
        self.engine.connect("alone")
        command = [*words[words.index("flotilla") + 1 :], "--shards=2"]
        self.engine.start(Container("alone", command, refusing(95, "fallocate"), cpu_quota=1))
        self.assertIn("0 to fix", self.await_success("alone", "sh", "-c", "flotilla doctor | tail -n 1"))
        self.await_success("alone", "sh", "-c", "! unshare --user true")
        self.assert_replicates(["alone"])
        self.assertIn('"is_pinned":false', self.engine.log("alone"))

    def test_a_profile_without_io_uring_gets_the_option_to_add(self) -> None:
        self.engine.connect("blocked")
        node = self.engine.start(
            Container("blocked", json.loads(instructions("CMD")[0]), refusing(1, "io_uring_setup"))
        )
        self.assertEqual(node.wait(PATIENCE_SECONDS), 1)
        self.assertIn("--security-opt seccomp=", self.engine.log("blocked"))

    def test_compose(self) -> None:
        services = yaml.safe_load((CONTAINER / "compose.yaml").read_text())["services"]
        for name in services:
            self.engine.connect(name)
        for name, service in services.items():
            confinement = profile(service["security_opt"][0].removeprefix("seccomp="))
            self.engine.start(Container(name, service["command"], confinement, service["environment"]))
        for name, service in services.items():
            self.await_success(name, *service["healthcheck"]["test"][1:])
        self.assert_replicates(list(services))

    def test_stateful_set(self) -> None:
        *_, stateful_set = yaml.safe_load_all((CONTAINER / "statefulset.yaml").read_text())
        pod, domain = stateful_set["spec"]["template"]["spec"], "flotilla.default.svc"
        names = [f"flotilla-{number}" for number in range(stateful_set["spec"]["replicas"])]
        secret = self.certificate(pod["securityContext"]["fsGroup"], f"DNS:*.{domain},IP:127.0.0.1")
        for authority in ("node-ca.crt", "client-ca.crt"):
            (secret / authority).symlink_to("node.crt")
        for name in names:
            self.engine.connect(name, f".{domain}")
        (container,) = pod["containers"]
        for name in names:
            command = [word.replace("$(POD)", name).replace("$(DOMAIN)", domain) for word in container["command"]]
            volumes = {"tls": secret, "data": self.private_directory(f"data-{name}", pod["securityContext"]["fsGroup"])}
            mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
            self.engine.start(in_pod(name, pod, command, mounts))
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            self.await_page(names[0], container[probe]["httpGet"]["path"])
        self.assert_replicates(names, "--cacert=/tls/node-ca.crt", "--cert=/tls/node.crt", "--key=/tls/node.key")

    def test_kubeadm(self) -> None:
        pod = yaml.safe_load((CONTAINER / "kubeadm/etcd+strategic.yaml").read_text())["spec"]
        address, pki = self.engine.connect("control"), "/etc/kubernetes/pki/etcd"
        flags = f"""--advertise-client-urls=https://{address}:2379 --data-dir=/var/lib/etcd --name=control
            --feature-gates=InitialCorruptCheck=true --initial-advertise-peer-urls=https://{address}:2380
            --initial-cluster=control=https://{address}:2380 --listen-metrics-urls=http://127.0.0.1:2381
            --listen-client-urls=https://127.0.0.1:2379,https://{address}:2379 --snapshot-count=10000
            --listen-peer-urls=https://{address}:2380 --watch-progress-notify-interval=5s""".split()
        files = [f"cert-file={pki}/node.crt", f"key-file={pki}/node.key", f"trusted-ca-file={pki}/node.crt"]
        flags += [f"--{side}{flag}" for side in ("", "peer-") for flag in (*files, "client-cert-auth=true")]
        mounts = {pki: self.certificate(0, f"IP:127.0.0.1,IP:{address}")}
        mounts["/var/lib/etcd"] = self.private_directory("data", 0)
        self.engine.start(in_pod("control", pod, ["etcd", *flags], mounts))
        self.await_page("control", "/readyz")
        self.assert_replicates(
            ["control"], f"--cacert={pki}/node.crt", f"--cert={pki}/node.crt", f"--key={pki}/node.key"
        )
