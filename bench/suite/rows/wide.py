"""Other sizes, shapes and ways in. Nothing may be slower than etcd."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from time import monotonic

from ..row import NATIVE, Figure, Group, Row, Side, three_sides
from ..tools import output_of
from ..trial import Flags, Sample, Trial

KUBERNETES_PREFIX = (
    "/registry/apiextensions.k8s.io/customresourcedefinitions/production-eu-west/payments-gateway-7d9f8b-"
)
COMMANDS_TIMED = 11

GATEWAY_SIDES = [replace(side, flags={"protocol": "gateway"}) for side in three_sides() if side.label != NATIVE]


def rate(name: str, title: str, flags: Flags, sides: Sequence[Side] = three_sides()) -> Row:
    reads = flags.get("workload") in ("get", "mixed")
    return Row(name, [Figure(title)], sides, flags, filled=reads)


def _command_line(trial: Trial) -> Sample:
    tools = trial.settings.tools
    program = tools.flotilla if trial.flags["protocol"] == "native" else tools.etcdctl

    def time_us() -> float:
        started = monotonic()
        output_of([program, "--endpoints", trial.cluster.nodes[0].address, "get", "/bench/missing"])
        return (monotonic() - started) * 1e6

    return {"command_us": median(time_us() for _ in range(COMMANDS_TIMED))}


WIDE = Group(
    "wide",
    [
        rate("value-16", "put, 16 B values", {"value-size": 16}),
        rate("value-4k", "put, 4 KiB values, 10,000 keys", {"value-size": 4 << 10, "keys": 10_000}),
        rate(
            "value-1m", "put, 1 MiB values, 100 keys, 8 in flight", {"value-size": 1 << 20, "keys": 100, "in-flight": 8}
        ),
        rate("keys-1k", "put, 1,000 keys", {"keys": 1000}),
        rate("hot-key", "put, one hot key", {"keys": 1}),
        rate(
            "long-prefix",
            f"gets and puts, a shared prefix of {len(KUBERNETES_PREFIX)} B",
            {"workload": "mixed", "prefix": KUBERNETES_PREFIX},
        ),
        rate(
            "kubernetes",
            "a Kubernetes-shaped mix, 2 KiB values, 30,000 keys",
            {"workload": "kubernetes", "value-size": 2 << 10, "keys": 30_000},
        ),
        rate("connections-1", "put, 1 connection", {"connections": 1}),
        rate("connections-10k", "put, 10,000 connections", {"connections": 10_000}),
        rate("gateway", "put, the JSON gateway", {}, GATEWAY_SIDES),
        Row(
            "command-line",
            [Figure("one `get` from the command line: `etcdctl` or `flotilla`", "command_us")],
            three_sides()[:2],
            measure=_command_line,
        ),
        rate("secure", "put, TLS and auth", {}, three_sides(secure=True)),
        rate("follower-put", "put, sent to the followers of 3 nodes", {"stay": True}, three_sides(3)),
        rate(
            "follower-get", "linearizable get, sent to the followers", {"workload": "get", "stay": True}, three_sides(3)
        ),
    ],
)
