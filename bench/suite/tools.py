"""The programs that the benchmarks run. Each is built or installed when it is first needed."""

import os
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from time import monotonic, sleep
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "target" / "bench"
COMMAND_SECONDS_MAX = 1800
# Settings in the caller's environment would change what is measured, or where it listens.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("ETCD", "FLOTILLA_"))}

T = TypeVar("T")


class BenchError(Exception):
    """A measurement could not be made. It fails one row, and the others go on."""


def output_of(command: Sequence[str | Path], cwd: Path = ROOT) -> str:
    try:
        done = subprocess.run(
            command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True, timeout=COMMAND_SECONDS_MAX
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BenchError(f"can't run {command[0]}: {error}") from error
    if done.returncode != 0:
        raise BenchError(f"{Path(command[0]).name} failed: {(done.stderr + done.stdout).strip()[-1000:]}")
    return done.stdout


def wait_for(what: str, probe: Callable[[], T | None], seconds_max: float = 120, interval_seconds: float = 0.01) -> T:
    """Returns the probe's first true result. An OSError, such as a refused connection, means "not yet"."""
    deadline = monotonic() + seconds_max
    reason = ""
    while monotonic() < deadline:
        try:
            if result := probe():
                return result
        except OSError as error:
            reason = f": {error}"
        sleep(interval_seconds)
    raise BenchError(f"waited {seconds_max:g} s for {what}{reason}")


@dataclass
class Tools:
    """A path that is given is used as it is."""

    given_bin_dir: Path | None
    given_etcd: Path | None
    given_valkey: Path | None

    @cached_property
    def bin_dir(self) -> Path:
        if self.given_bin_dir:
            return self.given_bin_dir
        print("building Flotilla", flush=True)
        output_of(["cargo", "build", "--release", "--locked", "--bins", "--target-dir", ROOT / "target"])
        return ROOT / "target" / "release"

    @property
    def flotilla(self) -> Path:
        return self.bin_dir / "flotilla"

    @property
    def loadgen(self) -> Path:
        return self.bin_dir / "flotilla-loadgen"

    @cached_property
    def etcd(self) -> Path:
        return self.given_etcd or _build_go(".", "etcd")

    @cached_property
    def etcdctl(self) -> Path:
        return _build_go("go.etcd.io/etcd/etcdctl/v3", "etcdctl")

    @cached_property
    def go_client(self) -> Path:
        return _build_go("./client", "go-client")

    @cached_property
    def valkey(self) -> Path:
        installed = WORK / "valkey" / "bin" / "valkey-server"
        if not self.given_valkey and not installed.exists():
            print("installing Valkey", flush=True)
            channel = ["--override-channels", "--channel", "conda-forge"]
            output_of(["micromamba", "create", "--yes", "--prefix", WORK / "valkey", *channel, "valkey-server"])
        return self.given_valkey or installed

    def program(self, product: str) -> Path:
        return self.flotilla if product == "Flotilla" else self.etcd if product == "etcd" else self.valkey

    def install_all(self) -> list[Path]:
        return [self.flotilla, self.loadgen, self.etcd, self.etcdctl, self.go_client, self.valkey]


def _build_go(package: str, name: str) -> Path:
    output_of(["go", "build", "-o", WORK / "bin" / name, package], cwd=ROOT / "bench" / "etcd")
    return WORK / "bin" / name
