"""How a benchmark is described."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .cluster import Server
from .trial import Flags, Sample, Trial

ETCD = "etcd"
NATIVE = "native"
API = "etcd's API"
VALKEY = "Valkey"

DEEP_PIPELINE: Flags = {"connections": 2, "in-flight": 4096}
MILLION_KEYS: Flags = {"keys": 1_000_000}


@dataclass(frozen=True)
class Side:
    """One of the things that a row compares."""

    label: str
    server: Server
    flags: Flags
    rate_share: tuple[str, float] | None = None
    """Open loop, at this share of the rate that the side with this label reached."""
    once: bool = False
    """It only sets other sides' rates, so one run will do."""


@dataclass(frozen=True)
class Figure:
    """One line of a table: a metric of the row's sides."""

    title: str
    metric: str = "ops_per_s"
    baseline: str = ETCD


@dataclass(frozen=True)
class Row:
    name: str
    figures: Sequence[Figure]
    sides: Sequence[Side]
    flags: Flags = field(default_factory=dict)
    measure: Callable[[Trial], Sample] = Trial.load
    filled: bool = False
    """The keys are written first, once for each cluster."""
    spoils: bool = False
    """A cluster is of no use after one run."""
    slow: bool = False
    """etcd takes long, so it gets `--slow-runs` runs."""
    runs: int | None = None


@dataclass(frozen=True)
class Group:
    name: str
    rows: Sequence[Row]
    against_peers: bool = True
    """Its table has a column for the peer and each protocol. Otherwise it has a line for each side."""
    heavy: bool = False
    """It runs only when named."""


def flotilla(label: str, nodes: int = 1, *server_flags: str, flags: Flags | None = None) -> Side:
    return Side(label, Server("Flotilla", nodes, server_flags), {"protocol": "native", **(flags or {})})


def three_sides(nodes: int = 1, *flotilla_flags: str, secure: bool = False) -> list[Side]:
    """etcd, and Flotilla through both of its protocols."""
    ours = Server("Flotilla", nodes, flotilla_flags, secure)
    return [
        Side(ETCD, Server("etcd", nodes, (), secure), {"protocol": "etcd"}),
        Side(NATIVE, ours, {"protocol": "native"}),
        Side(API, ours, {"protocol": "etcd"}),
    ]


def nodes_text(nodes: int) -> str:
    return "1 node" if nodes == 1 else f"{nodes} nodes"


VALKEY_SIDE = Side(VALKEY, Server("Valkey"), {"protocol": "valkey"})
