"""One server process."""

import base64
import json
import random
import socket
import ssl
import subprocess
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.client import HTTPResponse
from pathlib import Path
from time import sleep
from typing import Any

import psutil

from .tools import ENVIRONMENT, BenchError

# On an address of our own, no client's port can take a server's while that is down.
HOST = f"127.{random.randint(64, 254)}.{random.randint(1, 254)}.{random.randint(1, 254)}"

IDLE_WINDOW_SECONDS = 0.5

_ports_taken: set[int] = set()


def free_address() -> str:
    while True:
        with socket.create_server((HOST, 0)) as listener:
            port = listener.getsockname()[1]
        if port not in _ports_taken:
            _ports_taken.add(port)
            return f"{HOST}:{port}"


def encoded(key: str) -> str:
    return base64.b64encode(key.encode()).decode()


@dataclass(eq=False)
class Node:
    name: str
    directory: Path
    authority: Path | None
    """The certificate to trust, if clients use TLS."""
    address: str = field(default_factory=free_address)
    peer_address: str = field(default_factory=free_address)
    command: Sequence[str | Path] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    token: str | None = None
    process: subprocess.Popen[bytes] = field(init=False)

    @property
    def url(self) -> str:
        return f"{'https' if self.authority else 'http'}://{self.address}"

    @property
    def peer_url(self) -> str:
        return f"http://{self.peer_address}"

    @property
    def log(self) -> Path:
        return self.directory.with_suffix(".log")

    def start(self) -> None:
        with self.log.open("ab") as log:
            try:
                self.process = subprocess.Popen(
                    self.command, stdout=log, stderr=log, env={**ENVIRONMENT, **self.environment}
                )
            except OSError as error:
                raise BenchError(f"can't run {self.command[0]}: {error}") from error

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def check_alive(self) -> None:
        if self.process.poll() is not None:
            last_words = self.log.read_text(errors="replace")[-1000:].strip()
            raise BenchError(f"{self.name} ended with status {self.process.returncode}: {last_words}")

    def call(self, path: str, request: Mapping[str, object] | None = None, timeout_seconds: float = 600) -> Any:  # noqa: ANN401
        """Calls the JSON gateway. A refusal is an OSError."""
        with self.open(path, request or {}, timeout_seconds) as response:
            return json.load(response)

    @contextmanager
    def open(self, path: str, request: Mapping[str, object], timeout_seconds: float) -> Iterator[HTTPResponse]:
        """As `call`, for a response that is read as it comes."""
        self.check_alive()
        opener = urllib.request.OpenerDirector()
        opener.add_handler(
            urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.authority))
            if self.authority
            else urllib.request.HTTPHandler()
        )
        headers = {"Authorization": self.token} if self.token else {}
        message = urllib.request.Request(f"{self.url}/v3/{path}", json.dumps(request).encode(), headers)
        with opener.open(message, timeout=timeout_seconds) as response:
            if response.status != 200:
                raise OSError(f"{path}: {response.read().decode(errors='replace').strip()}")
            yield response

    def holds(self, key: str, serializable: bool = False) -> bool:
        return "kvs" in self.call("kv/range", {"key": encoded(key), "serializable": serializable}, timeout_seconds=1)

    def cpu_seconds(self) -> float:
        times = psutil.Process(self.process.pid).cpu_times()
        return times.user + times.system

    def is_idle(self) -> bool:
        before = self.cpu_seconds()
        sleep(IDLE_WINDOW_SECONDS)
        return self.cpu_seconds() - before < IDLE_WINDOW_SECONDS / 10

    def resident_bytes(self) -> int:
        return psutil.Process(self.process.pid).memory_info().rss

    def open_file_count(self) -> int:
        return len(list(Path(f"/proc/{self.process.pid}/fd").iterdir()))

    def peak_resident_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024

    def disk_bytes(self) -> int:
        # Files come and go meanwhile, which du reports with its exit status.
        usage = subprocess.run(["du", "--summarize", "--block-size=1", self.directory], capture_output=True)
        return int(usage.stdout.split()[0])
