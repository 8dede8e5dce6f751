"""One run of one side of a row: a cluster, and the load to put on it."""

import json
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from time import sleep

from .cluster import Cluster
from .node import Node
from .tools import COMMAND_SECONDS_MAX, ENVIRONMENT, BenchError, Tools, output_of

Flags = Mapping[str, str | int | bool]
"""The load generator's options, and `workload`. With `rates` it sweeps, and with `stay` the load goes to the
followers."""

Sample = dict[str, float]
"""What one run measured, by metric."""

DEFAULTS: Flags = {
    "workload": "put",
    "keys": 100_000,
    "prefix": "/loadgen/",
    "value-size": 256,
    "connections": 8,
    "in-flight": 512,
}
SUSTAINED = {"connections", "in-flight", "warm-up"}
# The generator refuses an option that it would ignore. By workload, these are such, of those that all rows set.
IGNORED = {
    "put": {"no-fill"},
    "fill": {*SUSTAINED, "duration"},
    "delete": {*SUSTAINED, "duration"},
    "lease": {"keys", "prefix", "value-size"},
    "lease-keepalive": {"keys", "prefix", "value-size"},
    "lease-expiry": {*SUSTAINED, "keys"},
}
WRITE_ONLY_TO_FILL = {"get", "range", "delete"}
SMOKE_MAXIMA = {
    "keys": 1000,
    "connections": 40,
    "in-flight": 16,
    "rate": 1000,
    "value-size": 64 << 10,
    "watchers": 10,
    "leases": 100,
    "idle-watchers": 100,
    "idle-leases": 100,
}


@dataclass(frozen=True)
class Settings:
    tools: Tools
    duration_seconds: float
    runs: int
    slow_runs: int
    soak_seconds: float
    load_cores: str | None
    smoke: bool

    def complete(self, flags: Flags) -> Flags:
        complete = {**DEFAULTS, **flags}
        maxima = SMOKE_MAXIMA if self.smoke else {}
        return complete | {name: min(int(complete[name]), most) for name, most in maxima.items() if name in complete}


def milliseconds(seconds: float) -> str:
    return f"{round(seconds * 1000)}ms"


def spelled(flags: Flags) -> list[str]:
    options = ((name, value) for name, value in flags.items() if name != "workload" and value is not False)
    return [*(f"--{name}" if value is True else f"--{name}={value}" for name, value in options), str(flags["workload"])]


@dataclass(frozen=True)
class Trial:
    settings: Settings
    cluster: Cluster
    flags: Flags
    targets: Sequence[Node]

    def but(self, flags: Flags) -> "Trial":
        return replace(self, flags=self.settings.complete({**self.flags, **flags}))

    @property
    def timing(self) -> Flags:
        seconds = self.settings.duration_seconds
        return {"duration": milliseconds(seconds), "warm-up": milliseconds(min(seconds / 5, 1))}

    @property
    def last_key(self) -> str:
        return f"{self.flags['prefix']}{int(self.flags['keys']) - 1:010}"

    def load(self) -> Sample:
        """Runs the load for the usual time."""
        pids = ",".join(str(node.process.pid) for node in self.cluster.nodes)
        sample = _parse(output_of(self._command({"server-pids": pids})))
        return sample | {"peak_resident_bytes": max(node.peak_resident_bytes() for node in self.cluster.nodes)}

    def fill(self) -> None:
        protocol = {"Flotilla": "native", "etcd": "etcd", "Valkey": "valkey"}[self.cluster.server.product]
        data = {name: self.flags[name] for name in [*DEFAULTS, "size-limit"] if name in self.flags}
        Trial(self.settings, self.cluster, {**data, "workload": "fill", "protocol": protocol}, self.targets).load()

    def load_during(self, action: Callable[[], object], after_seconds: float = 0.2) -> Sample:
        """Runs the load from just before the action until just after it."""
        command = self._command({"duration": f"{2 * COMMAND_SECONDS_MAX}s"})
        pipe = subprocess.PIPE
        with (
            subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=ENVIRONMENT) as process,
            ThreadPoolExecutor() as readers,
        ):
            try:
                assert process.stderr is not None
                said = ""
                while not (line := process.stderr.readline()).startswith("measuring"):
                    said += line
                    if not line:
                        raise BenchError(f"the load generator failed: {said.strip()}")
                # A long run's progress would fill the pipe.
                output = readers.submit(process.communicate)
                action()
                sleep(after_seconds)
                process.send_signal(signal.SIGINT)
                report, said = output.result(timeout=60)
            finally:
                process.kill()
        if process.returncode != 0:
            raise BenchError(f"the load generator failed: {said[-1000:]}")
        return _parse(report)

    def _command(self, more: Flags) -> list[str]:
        flags = {**self.timing, **self.flags, **self.cluster.client_flags, **more, "json": True}
        flags["endpoints"] = ",".join(node.address for node in self.targets)
        if self.settings.load_cores:
            flags["cores"] = self.settings.load_cores
        ignored = IGNORED.get(str(flags["workload"]), set())
        if flags.get("no-fill") and flags["workload"] in WRITE_ONLY_TO_FILL:
            ignored = ignored | {"value-size"}
        heeded = {name: value for name, value in flags.items() if name not in ignored}
        return [str(self.settings.tools.loadgen), *(["sweep"] if "rates" in flags else []), *spelled(heeded)]


def _parse(text: str) -> Sample:
    report = json.loads(text)
    if report["ops"] == 0:
        raise BenchError("no operation finished in the measured time")
    if report["errors"]:
        print(f"  {report['errors']} errors, the first: {report['first_error']}", flush=True)
    sample = {name: value for name, value in report.items() if isinstance(value, int | float)}
    return {name: round(value, 3) for name, value in sample.items()}
