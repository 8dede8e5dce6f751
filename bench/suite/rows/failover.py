"""How long writes stop when the primary dies or freezes."""

import signal
from dataclasses import replace
from functools import partial

from ..node import encoded
from ..row import API, NATIVE, Figure, Group, Row, three_sides, times
from ..tools import wait_for
from ..trial import Flags, Sample, Trial

# etcd's clients don't look for the leader, and a write that was forwarded to a lost one hangs. So these stay on the
# followers and soon give up on a write, while the native client runs as it comes.
IMPATIENT: Flags = {"stay": True, "timeout": "250ms"}
SIDES = [side if side.label == NATIVE else replace(side, flags={**side.flags, **IMPATIENT}) for side in three_sides(3)]


def _lose_primary(blow: signal.Signals, trial: Trial) -> Sample:
    primary, survivor = trial.cluster.primary(), trial.cluster.followers()[0]

    def strike() -> None:
        primary.process.send_signal(blow)
        put = partial(survivor.call, "kv/put", {"key": encoded("/bench/failover")}, timeout_seconds=0.3)
        wait_for("a new primary", put, interval_seconds=0.1)

    sample = trial.load_during(strike, after_seconds=0.3)
    if blow == signal.SIGKILL:
        primary.process.wait()
        primary.start()
    else:
        primary.process.send_signal(signal.SIGCONT)
    trial.cluster.wait_until_serving(primary)
    return {"stall_max_us": sample["stall_max_us"]}


FAILOVER = Group(
    "failover",
    [
        Row(
            "kill",
            [Figure("no writes after kill -9 of the primary", "stall_max_us", limits={NATIVE: 100e3, API: 100e3})],
            SIDES,
            {"rate": 1000},
            partial(_lose_primary, signal.SIGKILL),
        ),
        Row(
            "freeze",
            [Figure("no writes after SIGSTOP of the primary", "stall_max_us", times(2, 2))],
            SIDES,
            {"rate": 1000},
            partial(_lose_primary, signal.SIGSTOP),
        ),
    ],
)
