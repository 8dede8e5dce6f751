"""Latency under an open loop."""

from dataclasses import replace

from ..row import ETCD, VALKEY_SIDE, Figure, Group, Row, Side, nodes_text, three_sides
from ..trial import Sample, Trial, milliseconds

CURVE_RATES = "5%,25%,50%,70%,85%"


def _top(side: Side) -> Side:
    return replace(side, label=f"{side.label}, closed loop", once=True)


def tail(nodes: int) -> Row:
    sides = three_sides(nodes)
    top = _top(next(side for side in sides if side.label == ETCD))
    figure = Figure(f"put, p99.9 at half of etcd's top rate, {nodes_text(nodes)}", "p999_us")
    return Row(f"tail-{nodes}", [figure], [top, *(replace(side, rate_share=(top.label, 0.5)) for side in sides)])


def _short_load(trial: Trial) -> Sample:
    """The curve has many points, and needs no far percentile."""
    seconds = trial.settings.duration_seconds / 2
    return trial.but({"duration": milliseconds(seconds), "warm-up": milliseconds(seconds / 5)}).load()


CURVES = Group("curves", [Row("curve", [], [*three_sides(), VALKEY_SIDE], {"rates": CURVE_RATES}, _short_load)])
