"""How long writes stop when the primary dies or freezes, or its disk stalls, and what must cause no election."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from .. import volume
from ..node import Node, encoded
from ..row import NATIVE, Figure, Group, Row, three_sides
from ..tools import wait_for
from ..trial import Flags, Sample, Trial

# etcd's clients don't look for the leader, and a write that was forwarded to a lost one hangs. So these stay on the
# followers and soon give up on a write, while the native client runs as it comes.
IMPATIENT: Flags = {"stay": True, "timeout": "250ms"}
SIDES = [side if side.label == NATIVE else replace(side, flags={**side.flags, **IMPATIENT}) for side in three_sides(3)]
SIDES_ON_VOLUMES = [replace(side, server=replace(side.server, own_volumes=True)) for side in SIDES]

SPINNERS_PER_CORE = 2
SATURATING: Flags = {"in-flight": 8192}
LARGE_PUTS: Flags = {"value-size": 400_000, "keys": 100, "in-flight": 40}


def _wait_for_successor(survivor: Node) -> None:
    put = partial(survivor.call, "kv/put", {"key": encoded("/bench/failover")}, timeout_seconds=0.3)
    wait_for("a new primary", put, seconds_max=30, interval_seconds=0.1)


def _lose_primary(blow: signal.Signals, trial: Trial) -> Sample:
    primary, survivor = trial.cluster.primary(), trial.cluster.followers()[0]

    def strike() -> None:
        primary.process.send_signal(blow)
        _wait_for_successor(survivor)

    sample = trial.load_during(strike, after_seconds=0.3)
    if blow == signal.SIGKILL:
        primary.process.wait()
        primary.start()
    else:
        primary.process.send_signal(signal.SIGCONT)
    trial.cluster.wait_until_serving(primary)
    return {"stall_max_us": sample["stall_max_us"]}


def _stall_disk(trial: Trial) -> Sample:
    primary, survivor = trial.cluster.primary(), trial.cluster.followers()[0]

    def leader() -> object:
        return survivor.call("maintenance/status", timeout_seconds=1).get("leader")

    stalled = leader()
    with ExitStack() as stall:

        def strike() -> None:
            stall.enter_context(volume.frozen(primary.directory))
            # The followers are a quorum, so writes may go on for as long as the stalled node leads.
            wait_for("the primary to give way", lambda: leader() not in (None, stalled), 30, 0.1)
            _wait_for_successor(survivor)

        sample = trial.load_during(strike, after_seconds=0.3)
    trial.cluster.wait_until_serving(primary)
    return {"stall_max_us": sample["stall_max_us"]}


def _count_elections(trial: Trial) -> Sample:
    def term() -> int:
        return max(int(node.call("maintenance/status")["raftTerm"]) for node in trial.cluster.nodes)

    before = term()
    trial.load()
    return {"election_count": term() - before}


def _count_elections_beside_spinners(trial: Trial) -> Sample:
    # A spinner ends with this process, however that ends.
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    with ExitStack() as spinners:
        for core in [*os.sched_getaffinity(0)] * SPINNERS_PER_CORE:
            spinner = spinners.enter_context(subprocess.Popen([sys.executable, "-c", spin]))
            spinners.callback(spinner.kill)
            os.sched_setaffinity(spinner.pid, {core})
        return _count_elections(trial)


def _calm_row(name: str, title: str, flags: Flags, measure: Callable[[Trial], Sample] = _count_elections) -> Row:
    figure = Figure(f"elections {title}", "election_count")
    return Row(name, [figure], three_sides(3), flags, measure)


FAILOVER = Group(
    "failover",
    [
        Row(
            "kill",
            [Figure("no writes after kill -9 of the primary", "stall_max_us")],
            SIDES,
            {"rate": 1000},
            partial(_lose_primary, signal.SIGKILL),
        ),
        Row(
            "freeze",
            [Figure("no writes after SIGSTOP of the primary", "stall_max_us")],
            SIDES,
            {"rate": 1000},
            partial(_lose_primary, signal.SIGSTOP),
        ),
        _calm_row("calm-saturated", "under 8,192 puts in flight", SATURATING),
        _calm_row(
            "calm-neighbour", "under the same, beside a busy neighbour", SATURATING, _count_elections_beside_spinners
        ),
        # One run leaves gigabytes of history on each node, so the machine has room for one cluster at a time.
        replace(_calm_row("calm-large", "under 40 puts of 400 KB in flight", LARGE_PUTS), spoils=True),
        Row(
            "disk-stall",
            [Figure("no writes after the primary's disk stalls", "stall_max_us")],
            SIDES_ON_VOLUMES,
            {"rate": 1000},
            _stall_disk,
        ),
    ],
)
