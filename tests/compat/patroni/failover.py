"""Patroni keeps its leader through a Flotilla failover, and replaces it when its lease runs out."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psycopg

# A loopback address of this run's own, so that fixed ports collide with nothing.
HOST = f"127.{random.randint(1, 250)}.{random.randint(1, 250)}.1"
NODES = range(3)
DATABASES = range(2)
LEASE_SECONDS = 20
PATIENCE_SECONDS = 180
# PostgreSQL refuses to run as root.
DATABASE_USER = "nobody" if os.geteuid() == 0 else None
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def eventually(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError, psycopg.Error):
            if holds():
                print("ok:", what, flush=True)
                return
        time.sleep(0.2)
    raise TimeoutError(what)


def gateway(node: int, path: str, body: dict[str, str]) -> dict[str, Any]:
    with HTTP.open(f"http://{HOST}:{23790 + node}/v3/{path}", json.dumps(body).encode(), timeout=10) as response:
        return dict(json.load(response))


def leads(node: int) -> bool:
    status = gateway(node, "maintenance/status", {})
    return bool(status.get("leader") == status["header"]["member_id"])


def leader_key(node: int) -> list[dict[str, str]]:
    return list(
        gateway(node, "kv/range", {"key": "L3NlcnZpY2UvdGVzdC9sZWFkZXI="}).get("kvs", [])
    )  # /service/test/leader


def sql(database: int, statement: str) -> list[Any]:
    with psycopg.connect(host=HOST, port=25432 + database, user="postgres", connect_timeout=5) as connection:
        cursor = connection.execute(statement.encode())
        return [row[0] for row in cursor] if cursor.description else []


def is_primary(database: int) -> bool:
    return sql(database, "select pg_is_in_recovery()") == [False]


class Deployment(ExitStack):
    def __init__(self, flotilla: str, directory: Path) -> None:
        super().__init__()
        self.flotilla, self.directory = flotilla, directory

    def start(self, name: str, command: list[str], user: str | None = None) -> subprocess.Popen[bytes]:
        with (self.directory / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.directory, user=user)
        self.callback(process.wait)
        self.callback(process.terminate)
        return process

    def start_node(self, node: int) -> subprocess.Popen[bytes]:
        flags = {
            "name": f"node{node}",
            "shards": 4,
            "listen-client-urls": f"http://{HOST}:{23790 + node}",
            "advertise-client-urls": f"http://{HOST}:{23790 + node}",
            "listen-peer-urls": f"http://{HOST}:{23800 + node}",
            "initial-advertise-peer-urls": f"http://{HOST}:{23800 + node}",
            "initial-cluster": ",".join(f"node{peer}=http://{HOST}:{23800 + peer}" for peer in NODES),
        }
        return self.start(f"node{node}", [self.flotilla, "serve", *(f"--{k}={v}" for k, v in flags.items())])

    def start_patroni(self, database: int) -> subprocess.Popen[bytes]:
        name, api, postgres = f"pg{database}", f"{HOST}:{28008 + database}", f"{HOST}:{25432 + database}"
        config = {
            "scope": "test",
            "name": name,
            # Patroni learns the other members from this one.
            "etcd3": {"host": f"{HOST}:23790"},
            "restapi": {"listen": api, "connect_address": api},
            "watchdog": {"mode": "off"},
            "bootstrap": {"dcs": {"ttl": LEASE_SECONDS, "loop_wait": 2, "retry_timeout": 9}},
            "postgresql": {
                "listen": postgres,
                "connect_address": postgres,
                "data_dir": str(self.directory / name),
                "pgpass": str(self.directory / f"{name}.pgpass"),
                "authentication": {"superuser": {"username": "postgres"}, "replication": {"username": "replicator"}},
                "pg_hba": ["host all all 127.0.0.0/8 trust", "host replication all 127.0.0.0/8 trust"],
                "parameters": {"unix_socket_directories": ""},
                "basebackup": {"checkpoint": "fast"},
            },
        }
        (self.directory / f"{name}.yaml").write_text(json.dumps(config))
        return self.start(name, ["patroni", f"{name}.yaml"], DATABASE_USER)

    def crash(self, patroni: subprocess.Popen[bytes], database: int) -> None:
        patroni.kill()
        postmaster = (self.directory / f"pg{database}/postmaster.pid").read_text().split()[0]
        os.kill(int(postmaster), signal.SIGQUIT)


def run(deployment: Deployment) -> None:
    nodes = [deployment.start_node(node) for node in NODES]
    eventually("Flotilla has a primary", lambda: any(map(leads, NODES)))
    first = deployment.start_patroni(0)
    eventually("pg0 leads", lambda: leader_key(0) and is_primary(0))
    deployment.start_patroni(1)
    sql(0, "create table log as select 1 as entry")
    eventually("pg1 follows", lambda: sql(1, "table log") == [1] and not is_primary(1))

    held, primary = leader_key(0), next(filter(leads, NODES))
    survivor = (primary + 1) % len(NODES)
    nodes[primary].kill()
    # Only renewals through the surviving nodes can keep the key for this long.
    time.sleep(LEASE_SECONDS * 1.5)
    assert leader_key(survivor) == held, "the leader key changed"
    assert list(map(is_primary, DATABASES)) == [True, False]
    print("ok: pg0 kept its lease when Flotilla's primary was killed")
    deployment.start_node(primary)

    sql(0, "insert into log values (2)")
    eventually("pg1 has both rows", lambda: sql(1, "table log") == [1, 2])
    deployment.crash(first, 0)
    eventually("pg1 takes over when the lease runs out", lambda: is_primary(1))
    assert leader_key(survivor)[0]["value"] != held[0]["value"]
    sql(1, "insert into log values (3)")
    deployment.start_patroni(0)
    eventually("pg0 comes back as a replica", lambda: sql(0, "table log") == [1, 2, 3] and not is_primary(0))


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        if DATABASE_USER:
            shutil.chown(name, DATABASE_USER)
        try:
            with Deployment(sys.argv[1], Path(name)) as deployment:
                run(deployment)
        except BaseException:
            for log in sorted(Path(name).glob("*.log")):
                print(f"--- {log.name}\n{log.read_text()[-3000:]}", file=sys.stderr)
            raise


if __name__ == "__main__":
    main()
