"""Runs rows, with their sides interleaved so that the machine's drift falls on all alike."""

from collections.abc import Collection
from statistics import median
from time import monotonic, sleep

from . import reports
from .cluster import Cluster, Server
from .results import Result
from .row import Row, Side
from .tools import BenchError
from .trial import Flags, Sample, Settings, Trial

QUIET_WINDOW_SECONDS = 0.08
QUIET_CPU_SECONDS_MAX = 0.025
SETTLE_SECONDS_MAX = 10

Key = tuple[Server, tuple[object, ...]]
"""Clusters with the same key are interchangeable: the same server, holding the same data."""


class Runner:
    """Keeps a cluster from one row to the next if both want it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._clusters: dict[Key, Cluster] = {}

    def close(self, keep: Collection[Key] = ()) -> None:
        for key in [key for key in self._clusters if key not in keep]:
            self._drop(key)

    def run(self, row: Row) -> Result:
        self.close(keep=[self._key(row, side) for side in row.sides])
        reports.clear(row)
        result = Result()
        for run in range(row.runs or self._settings.runs):
            for side in row.sides:
                is_slow = row.slow and side.server.product == "etcd"
                if (
                    side.label in result.failures
                    or (side.once and run)
                    or (is_slow and run >= self._settings.slow_runs)
                ):
                    continue
                try:
                    sample = self._measure(row, side, run, result)
                    result.samples.setdefault(side.label, []).append(sample)
                except Exception as error:  # Whatever went wrong, the other sides and rows can still be measured.
                    result.failures[side.label] = str(error) if isinstance(error, BenchError) else repr(error)
                    result.samples.pop(side.label, None)
                if row.spoils or side.label in result.failures:
                    self._drop(self._key(row, side))
        return result

    def _flags(self, row: Row, side: Side) -> Flags:
        return self._settings.complete({"no-fill": row.filled, **row.flags, **side.flags})

    def _key(self, row: Row, side: Side) -> Key:
        flags = self._flags(row, side)
        return side.server, (flags["keys"], flags["prefix"], flags["value-size"])

    def _drop(self, key: Key) -> None:
        if cluster := self._clusters.pop(key, None):
            cluster.close()

    def _measure(self, row: Row, side: Side, run: int, so_far: Result) -> Sample:
        key = self._key(row, side)
        if key not in self._clusters:
            self._clusters[key] = Cluster(self._settings.tools, side.server)
            self._clusters[key].start()
        cluster = self._clusters[key]
        targets = cluster.followers() if self._flags(row, side).get("stay") else list(cluster.nodes)
        trial = Trial(self._settings, cluster, self._flags(row, side), targets)
        if side.rate_share:
            label, share = side.rate_share
            if label not in so_far.samples:
                raise BenchError(f"its rate depends on {label}, which was not measured")
            trial = trial.but(
                {"rate": max(1, round(share * median(each["ops_per_s"] for each in so_far.samples[label])))}
            )
        if row.filled and not cluster.filled:
            Trial(self._settings, cluster, trial.flags, [cluster.primary()]).fill()
            cluster.filled = True
            cluster.note_compacted()
        self._settle()
        name = f"Flotilla, {side.label}" if side.server.product == "Flotilla" else side.label
        measured = row.measure(trial.but({"label": name, "output": str(reports.path(row, side, run))}))
        if not row.spoils:
            cluster.trim_history()
        return measured

    def _settle(self) -> None:
        """Waits for the work that earlier runs left behind, such as a checkpoint or a garbage collection."""
        nodes = [node for cluster in self._clusters.values() for node in cluster.nodes if node.process.poll() is None]
        deadline = monotonic() + (0 if self._settings.smoke else SETTLE_SECONDS_MAX)
        while monotonic() < deadline:
            before = [node.cpu_seconds() for node in nodes]
            sleep(QUIET_WINDOW_SECONDS)
            if all(node.cpu_seconds() - was < QUIET_CPU_SECONDS_MAX for node, was in zip(nodes, before, strict=True)):
                return
