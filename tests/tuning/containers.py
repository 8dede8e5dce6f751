"""Runs the image's command under runc, as Docker and a kubelet would, each container on a network of the test's own."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CONTAINER = Path(__file__).resolve().parents[2] / "tuning/container"
DOCKERFILE = (CONTAINER / "Dockerfile").read_text().rpartition("\nFROM ")[2]


def instructions(name: str) -> list[str]:
    return re.findall(rf"^{name} (.*)$", DOCKERFILE, re.MULTILINE)


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


@dataclass
class Container:
    name: str
    command: list[str]
    profile: dict[str, Any]
    environment: dict[str, str] = field(default_factory=dict)
    #: By the path in the container.
    mounts: dict[str, Path] = field(default_factory=dict)
    user: str = instructions("USER")[0]
    has_no_new_privileges: bool = False
    is_read_only: bool = False
    cpu_quota: float | None = None


class Engine:
    """The host's system directories stand in for the base image. The Dockerfile's own steps are applied to them."""

    def __init__(self, directory: Path, program: Path) -> None:
        self.directory, self.program, self.prefix = directory, program, f"flotilla-test-{os.getpid()}"
        self.namespaces: list[str] = []
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.addresses: dict[str, str] = {}
        self.add_namespace("bridge")
        self.ip("bridge", "link add bridge up type bridge")

    def close(self) -> None:
        for name, process in self.processes.items():
            self.runc("delete", "--force", f"{self.prefix}-{name}")
            process.wait()
        for namespace in self.namespaces:
            run("ip", "netns", "delete", namespace)

    def add_namespace(self, name: str) -> None:
        run("ip", "netns", "add", f"{self.prefix}-{name}")
        self.namespaces.append(f"{self.prefix}-{name}")

    def ip(self, name: str, command: str) -> None:
        run("ip", "-n", f"{self.prefix}-{name}", *command.split())

    def runc(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = ["runc", "--root", str(self.directory / "state"), *arguments]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)

    def connect(self, name: str, domain: str = "") -> str:
        """Gives the container to be an address, which the others find under its name."""
        number = len(self.addresses) + 1
        self.addresses[name] = f"10.99.0.{number}"
        self.add_namespace(name)
        self.ip("bridge", f"link add port{number} up master bridge type veth peer eth0 netns {self.prefix}-{name}")
        for command in ("link set lo up", "link set eth0 up", f"address add {self.addresses[name]}/24 dev eth0"):
            self.ip(name, command)
        with (self.directory / "hosts").open("a") as hosts:
            print(self.addresses[name], f"{name}{domain}", file=hosts)
        return self.addresses[name]

    def build_root(self, root: Path) -> list[dict[str, Any]]:
        for directory in ("usr/local/bin", "etc"):
            (root / directory).mkdir(parents=True)
        (root / "etc/nsswitch.conf").write_text("hosts: files\n")
        for step in instructions("RUN"):
            if not step.startswith("apt-get"):
                subprocess.run(step, shell=True, cwd=root, check=True)
        binds = {"/usr/local/bin/flotilla": self.program, "/etc/hosts": self.directory / "hosts"}
        binds |= {
            path: Path(path) for path in ("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib") if Path(path).exists()
        }
        return [bind(source, target, "ro") for target, source in binds.items()]

    def start(self, container: Container) -> subprocess.Popen[bytes]:
        bundle = self.directory / container.name
        shutil.rmtree(bundle, ignore_errors=True)
        mounts = self.build_root(bundle / "root")
        mounts += [bind(source, target, "rw") for target, source in container.mounts.items()]
        mounts += [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
            {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"]},
            {"destination": "/sys/fs/cgroup", "type": "cgroup", "source": "cgroup", "options": ["ro"]},
        ]
        uid, gid = map(int, container.user.split(":"))
        environment = {"PATH": "/usr/local/bin:/usr/bin:/bin"} | container.environment
        network = {"type": "network", "path": f"/run/netns/{self.prefix}-{container.name}"}
        quota = {"cpu": {"quota": int(container.cpu_quota * 100_000), "period": 100_000}} if container.cpu_quota else {}
        specification = {
            "ociVersion": "1.0.2",
            "root": {"path": "root", "readonly": container.is_read_only},
            "mounts": mounts,
            "process": {
                "args": container.command,
                "cwd": instructions("WORKDIR")[0],
                "env": [f"{name}={value}" for name, value in environment.items()],
                "user": {"uid": uid, "gid": gid},
                "capabilities": {},
                "noNewPrivileges": container.has_no_new_privileges,
                # What a pod often gets, and can't change.
                "rlimits": [{"type": "RLIMIT_MEMLOCK", "soft": 64 << 10, "hard": 64 << 10}],
            },
            "linux": {
                "namespaces": [network, *({"type": kind} for kind in ("pid", "mount", "ipc", "uts"))],
                "resources": quota,
                "seccomp": container.profile,
            },
        }
        (bundle / "config.json").write_text(json.dumps(specification))
        command = ["runc", "--root", str(self.directory / "state"), "run", f"{self.prefix}-{container.name}"]
        with (bundle / "log").open("w") as log:
            process = subprocess.Popen(command, cwd=bundle, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.processes[container.name] = process
        return process

    def log(self, name: str) -> str:
        return (self.directory / name / "log").read_text()

    def execute(self, name: str, *command: str) -> subprocess.CompletedProcess[str]:
        return self.runc("exec", f"{self.prefix}-{name}", *command)


def bind(source: Path, target: str, access: str) -> dict[str, Any]:
    return {"destination": target, "type": "bind", "source": str(source), "options": ["bind", access]}
