"""What too much work, or a client that misbehaves, costs the node and its other clients."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from time import monotonic

from .. import crowd
from ..node import encoded
from ..row import NATIVE, Figure, Group, Row, Side, three_sides
from ..tools import BenchError, wait_for
from ..trial import Flags, Sample, Trial
from .wide import GATEWAY_SIDES

POLITE: Flags = {"workload": "put", "prefix": "/polite/", "keys": 1, "connections": 1, "in-flight": 512, "rate": 200}
PEAK = Figure("the same: peak memory", "peak_resident_bytes")

# A page that is large enough is the whole store.
WHOLE_STORE: Flags = {"workload": "range", "page-size": 1_000_000, "in-flight": 200}
STORE_KEYS = 10_000

CROWD_VALUE_BYTES = 15_000
GETS_UNREAD = 12
IDLE_SECONDS_MAX = 60

HISTORY_REVISIONS = 500_000
CATCH_UP_SECONDS_MAX = 3


def _tenfold(trial: Trial) -> Sample:
    served = trial.but({"duration": trial.timing["warm-up"]}).load()["ops_per_s"]
    sample = trial.but({"rate": round(10 * served), "connections": 64, "in-flight": 150_000}).load()
    failures = sample.pop("errors") - sample["refusals"]
    return sample | {"refusal_count": sample["refusals"], "failure_count": failures}


def _beside_greed(greed: Flags, trial: Trial) -> Sample:
    polite: Sample = {}
    greedy = trial.but(greed).load_during(lambda: polite.update(trial.but(POLITE).load()), after_seconds=0)
    return polite | {"greedy_per_s": greedy["ops_per_s"]}


def _greed_row(name: str, title: str, greed: Flags, sides: Sequence[Side] = three_sides()) -> Row:
    figures = [
        Figure(f"worst put beside {title}", "max_us"),
        Figure("the same: greedy requests served", "greedy_per_s"),
        # Puts leave history behind, so the side that serves more of them holds more.
        PEAK,
    ]
    return Row(
        name, figures, sides, {"keys": STORE_KEYS}, partial(_beside_greed, greed), filled=True, spoils=True, runs=1
    )


def _beside_crowd(opening: Callable[[bool], bytes], trial: Trial) -> Sample:
    node = trial.cluster.nodes[0]
    node.call("kv/put", {"key": encoded(crowd.KEY), "value": encoded("v" * CROWD_VALUE_BYTES)})
    with crowd.connected(node, int(trial.flags["connections"]), opening(trial.flags["protocol"] == "native")):
        node.call("kv/put", {"key": encoded("/polite")})
        # A server that dropped or never took the connections would need no memory for them.
        wait_for("the node to hold them all", lambda: node.open_file_count() >= int(trial.flags["connections"]), 10)
        wait_for("the node to fall idle", node.is_idle, IDLE_SECONDS_MAX)
        return {"peak_resident_bytes": node.peak_resident_bytes()}


def _crowd_row(name: str, title: str, opening: Callable[[bool], bytes]) -> Row:
    figure = replace(PEAK, title=f"peak memory with 10,000 connections that {title}")
    flags: Flags = {"connections": 10_000, "prefix": "/crowd/"}
    return Row(name, [figure], three_sides(), flags, partial(_beside_crowd, opening), spoils=True, runs=1)


def _beside_catch_up(trial: Trial) -> Sample:
    node = trial.cluster.nodes[0]
    wanted = 1000 if trial.settings.smoke else HISTORY_REVISIONS
    while int(node.call("maintenance/status")["header"]["revision"]) < wanted:
        trial.but({"duration": trial.timing["warm-up"]}).load()
    create = {"key": encoded("/"), "range_end": encoded("0"), "start_revision": 1}
    caught_up: Sample = {}

    def watch() -> None:
        started, reached = monotonic(), 0
        with node.open("watch", {"create_request": create}, timeout_seconds=60) as lines:
            while reached < wanted and monotonic() - started < CATCH_UP_SECONDS_MAX:
                line = lines.readline()
                if last := re.match(rb'"mod_revision":\s*"(\d+)"', line[line.rfind(b'"mod_revision"') :]):
                    reached = int(last[1])
                elif b'"created"' not in line:
                    raise BenchError(f"the watch ended: {line[:200]!r}")
        caught_up["revisions_per_s"] = reached / (monotonic() - started)

    return trial.but(POLITE).load_during(watch, after_seconds=0) | caught_up


OVERLOAD = Group(
    "overload",
    [
        Row(
            "tenfold",
            [
                Figure("puts served, of ten times as many offered"),
                PEAK,
                Figure("the same: refusals that may be retried", "refusal_count"),
                Figure("the same: other failures", "failure_count"),
            ],
            three_sides(),
            # A prefix of its own gets it a cluster with no earlier peak.
            {"prefix": "/tenfold/"},
            _tenfold,
            spoils=True,
            runs=1,
        ),
        _greed_row("greedy", "one connection with 4,000 puts in flight", {"connections": 1, "in-flight": 4000}),
        _greed_row("ranges-1", "200 whole-store ranges on one connection", {**WHOLE_STORE, "connections": 1}),
        _greed_row("ranges-200", "200 whole-store ranges on 200 connections", {**WHOLE_STORE, "connections": 200}),
        _greed_row("ranges-json", "200 whole-store ranges as JSON", WHOLE_STORE, GATEWAY_SIDES),
        _crowd_row("deaf", "never read", partial(crowd.gets, count=GETS_UNREAD)),
        _crowd_row("half-frames", "send half a request", partial(crowd.half_request, sent_bytes=CROWD_VALUE_BYTES)),
        Row(
            "catch-up",
            [
                Figure("worst put beside a watch that is 500,000 revisions behind", "max_us"),
                Figure("the same: revisions caught up", "revisions_per_s"),
            ],
            [side for side in three_sides() if side.label != NATIVE],
            # The values are small so that the history is not compacted between runs.
            {"prefix": "/history/", "value-size": 16},
            _beside_catch_up,
            runs=1,
        ),
    ],
)
