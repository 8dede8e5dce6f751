"""What one request, as long as the limits allow, does to another client's reads and writes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from ..node import Node, encoded
from ..row import MILLION_KEYS, Figure, Group, Row, flotilla
from ..tools import COMMAND_SECONDS_MAX
from ..trial import Flags, Sample, Trial

BYSTANDER: Flags = {"prefix": "/bystander/", "keys": 1, "connections": 1, "rate": 1000, "no-fill": False}
STORE = {"key": encoded("/loadgen/"), "range_end": encoded("/loadgen0")}
LEAST_VALUE = {**STORE, "sort_order": "ASCEND", "sort_target": "VALUE", "limit": 1}
PUT = {"request_put": {"key": encoded("/written")}}
TRANSACTION_OPS_MAX = 128
LEASE = 1

Request = Mapping[str, object]


def _nested(op: Callable[[int], Request], count: int) -> list[Request]:
    """`count` transactions of 64 operations. Each level's count adds to the one above it, up to the limit."""
    return [{"request_txn": {"success": [op(64 * outer + inner) for inner in range(64)]}} for outer in range(count)]


def _densely_nested(depth: int = 3, first: int = 0) -> list[Request]:
    """Puts in `depth` levels, which together are just within the limit on a request's operations."""
    width = 31
    numbers = range(first * width, (first + 1) * width)
    if depth == 1:
        return [{"request_put": {"key": encoded(f"{number:x}")}} for number in numbers]
    return [{"request_txn": {"success": _densely_nested(depth - 1, number)}} for number in numbers]


def _put(number: int, size: int = 0, lease: int = 0) -> Request:
    return {"request_put": {"key": encoded(f"/nested/{number}"), "value": encoded("v" * size), "lease": lease}}


def _lease_keys(node: Node, count: int) -> None:
    node.call("lease/grant", {"ID": LEASE, "TTL": 3600})
    for first in range(0, count, 64 * 64):
        node.call("kv/txn", {"success": _nested(lambda number: _put(first + number, lease=LEASE), 64)})  # noqa: B023


def _beside(path: str, request: Request, trial: Trial) -> Sample:
    primary = trial.cluster.primary()
    if path.startswith("lease/"):
        _lease_keys(primary, int(trial.flags["keys"]))

    def ask() -> None:
        with primary.open(path, request, COMMAND_SECONDS_MAX) as response:
            while response.read(1 << 20):
                pass

    bystander = replace(trial, targets=trial.cluster.followers()[:1] or [primary])
    return bystander.but({**BYSTANDER, "stay": True}).load_during(ask)


def _row(name: str, title: str, path: str, request: Request, flags: Flags | None = None, nodes: int = 1) -> Row:
    measure, spoils = partial(_beside, path, request), "delete" in name or path.startswith("lease/")
    sides = [flotilla(workload, nodes, flags={"workload": workload}) for workload in ("get", "put")]
    return Row(f"beside-{name}", [Figure(title, "max_us")], sides, flags or {}, measure, filled=True, spoils=spoils)


LONG_REQUESTS = Group(
    "long-requests",
    [
        _row("status", "a status request, for comparison", "maintenance/status", {}),
        _row("range", "a range that returns 100,000 keys", "kv/range", STORE),
        _row(
            "sorts",
            "128 ranges that each sort 100,000 keys by value",
            "kv/txn",
            {"success": [{"request_range": LEAST_VALUE}] * TRANSACTION_OPS_MAX},
        ),
        _row(
            "compares",
            "128 compares of 100,000 keys, and a put",
            "kv/txn",
            {"compare": [{**STORE, "result": "GREATER", "version": 0}] * TRANSACTION_OPS_MAX, "success": [PUT]},
        ),
        _row(
            "branch",
            "4,096 deletes of 100,000 keys in the branch not taken",
            "kv/txn",
            {"success": [PUT], "failure": _nested(lambda _: {"request_delete_range": STORE}, 64)},
        ),
        _row("puts", "4,096 puts in 1.4 MB", "kv/txn", {"success": _nested(partial(_put, size=320), 64)}),
        _row("nested", "29,791 puts in nested transactions", "kv/txn", {"success": _densely_nested()}),
        _row("returned-delete", "a delete that returns 100,000 keys", "kv/deleterange", {**STORE, "prev_kv": True}),
        _row("lease-keys", "a list of a lease's 100,000 keys", "lease/timetolive", {"ID": LEASE, "keys": True}),
        _row("revoke", "a revoke of that lease", "lease/revoke", {"ID": LEASE}),
        _row("sort", "a range that sorts 1M keys by value", "kv/range", LEAST_VALUE, MILLION_KEYS),
        _row("hash", "a hash of 1M keys", "maintenance/hashkv", {}, MILLION_KEYS),
        _row("delete", "a delete of 1M keys", "kv/deleterange", STORE, MILLION_KEYS),
        _row("delete-3", "the same on 3 nodes, asking a follower", "kv/deleterange", STORE, MILLION_KEYS, 3),
    ],
    against_peers=False,
)
