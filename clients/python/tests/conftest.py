"""A real server for each test. FLOTILLA names its binary."""

import os
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from flotilla import Client

# It is far above what any step needs, so that a loaded machine fails nothing.
PATIENCE = 120.0


@dataclass
class Server:
    endpoints: list[str]
    process: subprocess.Popen[bytes]


def eventually(holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def server(tmp_path: Path) -> Iterator[Server]:
    # On a loopback address of its own, ports below the ephemeral range are free.
    host = "127." + ".".join(str(random.randint(1, 250)) for _ in range(3))
    clients, peers = f"http://{host}:22000", f"http://{host}:23000"
    command = [os.environ["FLOTILLA"], "serve", f"--data-dir={tmp_path / 'data'}", "--shards=2", "--log-level=error"]
    command += [f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
    command += [f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"]
    with subprocess.Popen(command, env={}) as process:
        yield Server([clients], process)
        process.kill()


@pytest.fixture
def client(server: Server) -> Client:
    return Client(server.endpoints, timeout=PATIENCE)
