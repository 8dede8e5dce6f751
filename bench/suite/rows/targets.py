"""The headline figures."""

from ..row import (
    API,
    MILLION_KEYS,
    NATIVE,
    VALKEY,
    VALKEY_SIDE,
    Figure,
    Group,
    Row,
    three_sides,
    times,
)
from ..trial import Flags
from .latency import tail

ONE_CLIENT: Flags = {"connections": 1, "in-flight": 1}

TARGETS = Group(
    "targets",
    [
        Row("put-3", [Figure("put, 3 nodes", ratios=times(20, 4))], three_sides(3)),
        Row("cas-3", [Figure("compare-and-swap, 3 nodes", ratios=times(20, 4))], three_sides(3), {"workload": "cas"}),
        Row(
            "get-3",
            [Figure("linearizable get, 3 nodes", ratios=times(25, 4))],
            three_sides(3),
            {"workload": "get"},
            filled=True,
        ),
        Row(
            "one-client-3",
            [Figure("put, one client, p50, 3 nodes", "p50_us", {NATIVE: 3, API: 2})],
            three_sides(3),
            ONE_CLIENT,
        ),
        tail(3),
        Row(
            "put-1",
            [Figure("put, 1 node", ratios=times(25, 4)), Figure("put, 1 node", ratios={NATIVE: 2}, baseline=VALKEY)],
            [*three_sides(), VALKEY_SIDE],
        ),
        Row("one-client-1", [Figure("put, one client, p50, 1 node", "p50_us", {NATIVE: 2})], three_sides(), ONE_CLIENT),
        tail(1),
        Row(
            "watch",
            [Figure("events to 1,000 watchers", ratios=times(10, 4))],
            three_sides(),
            {"workload": "watch", "watchers": 1000, "in-flight": 64},
        ),
        Row("keepalive", [Figure("keepalives", ratios=times(10, 3))], three_sides(), {"workload": "lease-keepalive"}),
        Row(
            "grant",
            [Figure("lease grants", ratios=times(10, 4))],
            three_sides(),
            {"workload": "lease", "keep-leases": True},
            spoils=True,
        ),
        Row(
            "txn",
            [Figure("transactions over 4 keys on 4 shards", ratios=times(10, 3))],
            three_sides(1, "--shards=4"),
            {"workload": "txn"},
        ),
        Row(
            "pages",
            [Figure("pages of 500 keys out of 1M, with count", ratios=times(10, 5))],
            three_sides(),
            {"workload": "range", "in-flight": 8, **MILLION_KEYS},
            filled=True,
        ),
    ],
)
