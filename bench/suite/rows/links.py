"""Three members with a delay, or little bandwidth, between them."""

from dataclasses import replace
from functools import partial
from time import monotonic

from ..network import Link
from ..node import Node, free_address
from ..row import API, Figure, Group, Row, Side, three_sides
from ..tools import wait_for
from ..trial import Flags, Sample, Trial

SHARED_BY_SHARDS = "--shards=4"
JOIN_VALUE_BYTES = 32 << 10
JOIN_SECONDS = 4
"""About how long the link takes for the data."""
JOIN_BYTES_MAX = 200 << 20


def _sides(link: Link, *flotilla_flags: str) -> list[Side]:
    return [replace(side, server=replace(side.server, link=link)) for side in three_sides(3, *flotilla_flags)]


def _put_at_primary(trial: Trial) -> Sample:
    return replace(trial, targets=[trial.cluster.primary()]).load()


def _put_in_round_trips(trial: Trial) -> Sample:
    assert trial.cluster.network is not None
    round_trip_us = trial.cluster.network.ping(free_address()) * 1e6
    sample = _put_at_primary(trial)
    return sample | {
        "round_trip_us": round(round_trip_us),
        "p50_percent": round(100 * sample["p50_us"] / round_trip_us),
    }


def _delay_row(round_trip_ms: int, clients: int, shards: int | None = None) -> Row:
    name, work = f"delay-{round_trip_ms}-{clients}", f"{round_trip_ms} ms between members, {clients} in flight"
    sides = _sides(Link(round_trip_ms), *([f"--shards={shards}"] if shards else []))
    if shards:
        name, work = f"{name}-sharded", f"{work}, {shards} shards"
    figures = [Figure(f"puts, {work}"), Figure("their median", "p50_us"), Figure("of a round trip", "p50_percent")]
    flags: Flags = {"in-flight": clients, "connections": min(clients, 8)}
    return Row(name, figures, sides, flags, _put_in_round_trips)


def _revision(node: Node) -> int:
    return int(node.call("maintenance/status", timeout_seconds=1)["header"].get("revision", 0))


def _put_counting_bytes(trial: Trial) -> Sample:
    network, primary = trial.cluster.network, trial.cluster.primary()
    assert network is not None
    carried_before, first = network.carried_bytes, _revision(primary)
    sample = _put_at_primary(trial)
    carried_by_the_end, last = network.carried_bytes, _revision(primary)
    wait_for("the puts to reach every member", lambda: all(_revision(node) >= last for node in trial.cluster.nodes))
    data_bytes = (last - first) * int(trial.flags["value-size"]) * (len(trial.cluster.nodes) - 1)
    return sample | {
        "sent_percent": round(100 * (network.carried_bytes - carried_before) / data_bytes, 1),
        "late_percent": round(100 * (network.carried_bytes - carried_by_the_end) / data_bytes, 1),
    }


def _bandwidth_row(megabits: int) -> Row:
    figures = [
        Figure(f"puts of 16 KiB, {megabits} Mbit between members"),
        Figure("sent, of the data", "sent_percent"),
        Figure("sent after the run, to a follower that fell behind", "late_percent"),
    ]
    flags: Flags = {"value-size": 16 << 10, "keys": 1000, "in-flight": 32}
    sides = _sides(Link(0, megabits), SHARED_BY_SHARDS)
    return Row(f"bandwidth-{megabits}", figures, sides, flags, _put_counting_bytes)


def _join(trial: Trial) -> Sample:
    network = trial.cluster.network
    assert network is not None
    for node in trial.cluster.nodes:
        wait_for("the data to reach every member", partial(node.holds, trial.last_key))
    began, carried_before = monotonic(), network.carried_bytes
    learner, _ = trial.cluster.add_learner()
    revision = _revision(trial.cluster.nodes[0])
    wait_for("a learner to catch up", lambda: _revision(learner) >= revision, interval_seconds=0.05)
    data_bytes = int(trial.flags["keys"]) * int(trial.flags["value-size"])
    sent_percent = 100 * (network.carried_bytes - carried_before) / data_bytes
    return {"join_us": round((monotonic() - began) * 1e6), "sent_percent": round(sent_percent, 1)}


def _join_row(megabits: int) -> Row:
    keys = min(JOIN_SECONDS * megabits * 1_000_000 // 8, JOIN_BYTES_MAX) // JOIN_VALUE_BYTES
    figures = [
        Figure(f"a member joins through {megabits} Mbit, {keys * JOIN_VALUE_BYTES >> 20} MiB", "join_us"),
        Figure("sent, of the data", "sent_percent"),
    ]
    flags: Flags = {"value-size": JOIN_VALUE_BYTES, "keys": keys, "in-flight": 16}
    sides = [side for side in _sides(Link(0, megabits), SHARED_BY_SHARDS) if side.label != API]
    return Row(f"join-{megabits}", figures, sides, flags, _join, filled=True, spoils=True)


LINKS = Group(
    "links",
    [
        *(_delay_row(round_trip_ms, clients) for round_trip_ms in (1, 10, 50) for clients in (1, 64, 512)),
        *(_delay_row(round_trip_ms, 64, shards=4) for round_trip_ms in (10, 50)),
        *(row(megabits) for megabits in (20, 100, 1000) for row in (_bandwidth_row, _join_row)),
    ],
    heavy=True,
)
