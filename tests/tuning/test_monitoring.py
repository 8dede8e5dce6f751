"""A real Prometheus scrapes three real nodes."""

import json
import os
import random
import re
import subprocess
import tempfile
import time
import unittest
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
MONITORING = ROOT / "tuning/monitoring"
FLOTILLA = os.environ["FLOTILLA"]
# A loopback network of this run's own, so that fixed ports collide with nothing.
NETWORK = f"127.{random.randint(1, 250)}.{random.randint(1, 250)}"
HOSTS = [f"{NETWORK}.{number}" for number in (1, 2, 3)]
PROMETHEUS = f"{HOSTS[0]}:9090"
ENDPOINTS = "--endpoints=" + ",".join(f"{host}:2379" for host in HOSTS)
PATIENCE_SECONDS = 180
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def ask(path: str, **parameters: str) -> dict[str, Any]:
    with HTTP.open(f"http://{PROMETHEUS}/api/v1/{path}?{urllib.parse.urlencode(parameters)}", timeout=60) as response:
        return dict(json.load(response)["data"])


def lacking_data(expressions: list[str]) -> list[str]:
    return [expression for expression in expressions if not ask("query", query=expression)["result"]]


class Monitoring(unittest.TestCase):
    def setUp(self) -> None:
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def start(self, command: list[str]) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(command, cwd=self.directory)
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        return process

    def start_node(self, host: str) -> subprocess.Popen[bytes]:
        ports = {"client": 2379, "peer": 2380, "metrics": 2381}
        listening = [f"--listen-{kind}-urls=http://{host}:{port}" for kind, port in ports.items()]
        cluster = "--initial-cluster=" + ",".join(f"{peer}=http://{peer}:2380" for peer in HOSTS)
        tls = ["--auto-tls", f"--listen-client-http-urls=https://{host}:2382"]
        flags = [f"--name={host}", "--shards=4", "--log-level=error", cluster, *listening, *tls]
        return self.start([FLOTILLA, "serve", *flags])

    def start_prometheus(self) -> None:
        config = (MONITORING / "prometheus.yml").read_text().replace("10.0.0", NETWORK).replace("15s", "1s")
        (self.directory / "prometheus.yml").write_text(config)
        (self.directory / "alerts.yml").symlink_to(MONITORING / "alerts.yml")
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=series", f"--web.listen-address={PROMETHEUS}"]
        self.start(["prometheus", "--log.level=error", *flags])

    def await_none(self, problems: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                found = problems()
            except OSError as error:
                found = error
            if not found:
                return
            self.assertLess(time.monotonic(), deadline, found)
            time.sleep(0.5)

    def await_alerts(self, *names: str) -> None:
        self.await_none(lambda: lacking_data([f'ALERTS{{alertname="Flotilla{name}"}}' for name in names]))

    def test_every_query_has_data_and_real_faults_raise_alerts(self) -> None:
        nodes = [self.start_node(host) for host in HOSTS]
        self.start_prometheus()
        self.await_none(lambda: lacking_data(["sum(etcd_server_has_leader) == 3"]))
        load = ["put", "--protocol=etcd", ENDPOINTS, "--duration=2s", "--in-flight=8", "--connections=3"]
        subprocess.run([f"{FLOTILLA}-loadgen", *load], check=True, stdout=subprocess.DEVNULL)

        panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel["targets"]]
        queries = [query.replace("$job", "flotilla").replace("$__rate_interval", "5m") for query in queries]
        self.await_none(lambda: lacking_data(queries))

        texts = [path.read_text() for path in (*MONITORING.iterdir(), ROOT / "docs/operations.md")]
        named = set(re.findall(r"\b(?:etcd|flotilla|grpc_server|process)_[a-z_]+", "\n".join(texts)))
        self.assertIn("etcd_server_has_leader", named)
        self.await_none(lambda: lacking_data([f'{{__name__=~"{name}(_count)?"}}' for name in named]))
        self.await_none(lambda: [rule for rule in ask("rules")["groups"][0]["rules"] if rule["health"] != "ok"])

        nodes[0].terminate()
        self.assertEqual(nodes[0].wait(PATIENCE_SECONDS), 0)
        self.await_alerts("MemberDown", "PeerUnreachable")
        nodes[1].kill()
        self.await_alerts("NoPrimary")
        self.start_node(HOSTS[1])
        self.await_none(lambda: lacking_data(["sum(etcd_server_has_leader) == 2"]))

    def test_each_alert_fires_on_its_fault(self) -> None:
        subprocess.run(["promtool", "test", "rules", str(HERE / "alerts_test.yml")], check=True)
        for name in re.findall(r"alert: (\w+)", (MONITORING / "alerts.yml").read_text()):
            self.assertIn(f'"{name}"', (HERE / "alerts_test.yml").read_text())
