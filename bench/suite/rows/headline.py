"""The headline figures."""

from ..row import (
    DEEP_PIPELINE,
    MILLION_KEYS,
    VALKEY,
    VALKEY_SIDE,
    Figure,
    Group,
    Row,
    flotilla,
    three_sides,
)
from ..trial import Flags
from .latency import tail

ONE_CLIENT: Flags = {"connections": 1, "in-flight": 1}
DEEP_GETS: Flags = {"workload": "get", **DEEP_PIPELINE}


def _beside_valkey(name: str, title: str, flags: Flags) -> Row:
    figures = [Figure(title), Figure(title, baseline=VALKEY)]
    return Row(name, figures, [*three_sides(), VALKEY_SIDE], flags, filled="workload" in flags)


def _sharded_puts() -> Row:
    """Two shards have a load thread on each core, so one shard is tried with that too."""
    etcd, two_shards, _ = three_sides(1, "--shards=2")
    one_shard = flotilla("1 shard", 1, "--shards=1")
    two_threads = flotilla("1 shard, 2 load threads", 1, "--shards=1", flags={"cores": "0,1"})
    baselines = [etcd, VALKEY_SIDE, one_shard, two_threads]
    figures = [Figure("put, 1 node, 2 shards, 4,096 in flight", baseline=side.label) for side in baselines]
    return Row("put-1-sharded", figures, [two_shards, *baselines], DEEP_PIPELINE, runs=5)


HEADLINE = Group(
    "headline",
    [
        Row("put-3-deep", [Figure("put, 3 nodes, 4,096 in flight")], three_sides(3), DEEP_PIPELINE),
        Row("put-3", [Figure("put, 3 nodes")], three_sides(3)),
        Row(
            "cas-3",
            [Figure("compare-and-swap, 3 nodes, 4,096 in flight")],
            three_sides(3),
            {"workload": "cas", **DEEP_PIPELINE},
        ),
        Row("get-3", [Figure("linearizable get, 3 nodes, 4,096 in flight")], three_sides(3), DEEP_GETS, filled=True),
        Row(
            "one-client-3",
            [Figure("put, one client, p50, 3 nodes", "p50_us")],
            three_sides(3),
            ONE_CLIENT,
        ),
        tail(3),
        _sharded_puts(),
        _beside_valkey("put-1-deep", "put, 1 node, 4,096 in flight", DEEP_PIPELINE),
        _beside_valkey("put-1", "put, 1 node", {}),
        _beside_valkey("get-1", "get, 1 node, 4,096 in flight", DEEP_GETS),
        Row("one-client-1", [Figure("put, one client, p50, 1 node", "p50_us")], three_sides(), ONE_CLIENT),
        tail(1),
        Row(
            "watch",
            [Figure("events to 1,000 watchers")],
            three_sides(),
            {"workload": "watch", "watchers": 1000, "in-flight": 64},
        ),
        Row("keepalive", [Figure("keepalives")], three_sides(), {"workload": "lease-keepalive"}),
        Row(
            "grant",
            [Figure("lease grants")],
            three_sides(),
            {"workload": "lease", "keep-leases": True},
            spoils=True,
        ),
        Row(
            "txn",
            [Figure("transactions over 4 keys on 4 shards")],
            three_sides(1, "--shards=4"),
            {"workload": "txn"},
        ),
        Row(
            "pages",
            [Figure("pages of 500 keys out of 1M, with count")],
            three_sides(),
            {"workload": "range", "in-flight": 8, **MILLION_KEYS},
            filled=True,
        ),
    ],
)
