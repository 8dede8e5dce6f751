"""Flotilla against itself, and the load generator against etcd's own client."""

import json
from collections.abc import Sequence
from dataclasses import replace

from ..row import DEEP_PIPELINE, NATIVE, Figure, Group, Row, Side, flotilla, three_sides
from ..tools import output_of
from ..trial import DEFAULTS, Flags, Sample, Trial, spelled

GO_CLIENT = "etcd, Go client"


def _variants(name: str, title: str, sides: Sequence[Side], flags: Flags | None = None) -> Row:
    """The first side is the baseline."""
    return Row(name, [Figure(title, baseline=sides[0].label)], sides, flags or {})


SHARD_SIDES = [flotilla(f"{count} shard{'s' * (count > 1)}", 1, f"--shards={count}") for count in (1, 2, 4, 16)]
CORE_SIDES = [flotilla("1 core", 1, "--shards=2", "--cores=0"), flotilla("2 cores", 1, "--shards=2", "--cores=0,1")]

SHARDING = Group(
    "sharding",
    [
        _variants("shards-put", "put, 4,096 in flight", SHARD_SIDES, DEEP_PIPELINE),
        _variants("shards-txn", "transactions over 4 keys", SHARD_SIDES, flags={"workload": "txn"}),
        _variants("cores", "put, 2 shards, 4,096 in flight", CORE_SIDES, DEEP_PIPELINE),
    ],
    against_peers=False,
)


def _expire(trial: Trial) -> Sample:
    return trial.but({"duration": "3s" if trial.settings.smoke else "5s", "keep-leases": True}).load()


STALLED_SIDES = [flotilla("no watcher"), flotilla("a watcher that never reads", flags={"stalled-watchers": 1})]

FEATURES = Group(
    "features",
    [
        _variants(
            "exactly-once", "put, exactly-once", [flotilla("off", flags={"no-exactly-once": True}), flotilla("on")]
        ),
        _variants(
            "idle-watchers",
            "put",
            [flotilla("no watcher"), flotilla("100,000 idle watchers", flags={"idle-watchers": 100_000})],
        ),
        _variants("stalled-watcher", "put", STALLED_SIDES),
        Row(
            "watch-delay",
            [Figure("write to event, p99, 100 puts/s to 1,000 watchers", "p99_us")],
            three_sides(),
            {"workload": "watch", "watchers": 1000, "rate": 100},
        ),
        Row(
            "stalled-memory",
            [Figure("peak memory at 100k puts/s", "peak_resident_bytes", baseline=STALLED_SIDES[0].label)],
            STALLED_SIDES,
            # A prefix of its own gets it a cluster with no earlier peak.
            {"rate": 100_000, "prefix": "/stalled/"},
            spoils=True,
        ),
        Row(
            "lease-expiry",
            [
                Figure("100,000 leases due together, beside 1M others: latest expiry", "max_us"),
                Figure("the same: peak memory", "peak_resident_bytes"),
            ],
            [flotilla(NATIVE)],
            {"workload": "lease-expiry", "leases": 100_000, "idle-leases": 1_000_000, "prefix": "/expiry/"},
            _expire,
            spoils=True,
        ),
    ],
    against_peers=False,
)


def _either_client(trial: Trial) -> Sample:
    if trial.flags["protocol"] != "go":
        return trial.load()
    flags = {**{name: trial.flags[name] for name in DEFAULTS}, **trial.timing, "endpoints": trial.targets[0].address}
    sample: Sample = json.loads(output_of([trial.settings.tools.go_client, *spelled(flags)]))
    return sample


def _cross_check(workload: str) -> Row:
    etcd = three_sides()[0]
    sides = [replace(etcd, label=GO_CLIENT, flags={"protocol": "go"}), replace(etcd, label="etcd, flotilla-loadgen")]
    row = _variants(f"go-client-{workload}", f"{workload}, 1 node", sides, flags={"workload": workload})
    return replace(row, measure=_either_client, filled=True)


CROSS_CHECK = Group("cross-check", [_cross_check("put"), _cross_check("get")], against_peers=False)
