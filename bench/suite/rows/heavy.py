"""The rows that take many minutes, or most of the machine's memory and disk."""

from dataclasses import replace
from time import monotonic, sleep

from ..row import NATIVE, Figure, Group, Row, flotilla
from ..trial import Sample, Trial
from .wide import rate

LARGE_VALUE_BYTES = 4 << 10
FULL = "10 GiB in 2.6M keys"
FULL_QUOTA_BYTES = 16 << 30
"""Room for the values as the allocator rounds them, and for the history of one run."""
SOAK_POINTS = 300


def _put_small_values(trial: Trial) -> Sample:
    """Under another prefix, so that the large values stay."""
    return trial.but({"keys": 100_000, "value-size": 256, "prefix": "/loadgen/small/"}).load()


LARGE = Group(
    "large",
    [
        replace(rate("get-1m", "linearizable get, 1M keys", {"workload": "get", "keys": 10**6}), filled=True),
        replace(rate("put-1m", "put, 1M keys", {"keys": 10**6}), filled=True),
        replace(rate("get-10m", "linearizable get, 10M keys", {"workload": "get", "keys": 10**7}), filled=True),
        replace(rate("put-10m", "put, 10M keys", {"keys": 10**7}), filled=True),
    ],
    heavy=True,
)

FULL_STORE = Group(
    "full",
    [
        Row(
            "10-gib",
            [Figure("put", baseline="empty")],
            [
                flotilla("empty", flags={"keys": 1}),
                flotilla(
                    FULL,
                    1,
                    f"--quota-backend-bytes={FULL_QUOTA_BYTES}",
                    flags={
                        "keys": (10 << 30) // LARGE_VALUE_BYTES,
                        "value-size": LARGE_VALUE_BYTES,
                        "size-limit": FULL_QUOTA_BYTES,
                    },
                ),
            ],
            measure=_put_small_values,
            filled=True,
        )
    ],
    against_peers=False,
    heavy=True,
)


def _soak(trial: Trial) -> Sample:
    """Says how far the peaks of the last third exceed those of the third before."""
    node, seconds = trial.cluster.nodes[0], trial.settings.soak_seconds
    points: list[Sample] = []

    def follow() -> None:
        started = monotonic()
        while monotonic() - started < seconds:
            points.append({"resident_bytes": node.resident_bytes(), "disk_bytes": node.disk_bytes()})
            sleep(max(seconds / SOAK_POINTS, 0.1))

    summary = trial.but({"server-pids": node.process.pid}).load_during(follow)
    third = len(points) // 3
    for name in ("resident", "disk"):
        middle, last = (
            max(point[f"{name}_bytes"] for point in part) for part in (points[third:-third], points[-third:])
        )
        summary |= {f"{name}_peak_bytes": last, f"{name}_last_third_percent": 100 * last / middle}
    return summary


SOAK = Group(
    "levelling-off",
    [
        Row(
            "soak",
            [
                Figure("overwrites, open loop"),
                Figure("peak memory in the last third", "resident_peak_bytes"),
                Figure("the same, against the middle third", "resident_last_third_percent"),
                Figure("peak disk use in the last third", "disk_peak_bytes"),
                Figure("the same, against the middle third", "disk_last_third_percent"),
            ],
            [flotilla(NATIVE, 1, "--auto-compaction-mode=periodic", "--auto-compaction-retention=10s")],
            {"rate": 50_000},
            _soak,
            spoils=True,
            runs=1,
        )
    ],
    against_peers=False,
    heavy=True,
)
