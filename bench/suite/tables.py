"""Results as Markdown tables, and the blocks of the document that hold them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from .results import Result, Results
from .row import API, ETCD, NATIVE, Figure, Group, Row

RUNS_EXPECTED = 3

# By the end of a metric's name: the size of each unit, largest first.
UNITS: Mapping[str, Sequence[tuple[float, str]]] = {
    "_per_s": [(1e6, "M/s"), (1e3, "k/s"), (1, "/s")],
    "_us": [(1e6, " s"), (1e3, " ms"), (1, " µs")],
    "_us_per_op": [(1e3, " ms"), (1, " µs")],
    "_bytes": [(1 << 30, " GiB"), (1 << 20, " MiB"), (1, " B")],
    "_percent": [(1, "%")],
    "_count": [(1, "")],
}


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"


def quantity(metric: str, value: float) -> str:
    units = next(units for ending, units in UNITS.items() if metric.endswith(ending))
    size, name = next((unit for unit in units if value >= unit[0]), units[-1])
    return _rounded(value / size) + name


def _summary(figure: Figure, result: Result, label: str) -> float | None:
    """A count is summed over the runs, because a median would hide what happens in only one."""
    if figure.metric.endswith("_count") and label in result.samples:
        return sum(sample[figure.metric] for sample in result.samples[label])
    return result.median(label, figure.metric)


def _value_cell(figure: Figure, result: Result, label: str) -> str:
    value = _summary(figure, result, label)
    if value is None:
        return "failed" if label in result.failures else ""
    notes = []
    if figure.metric == "ops_per_s" and (cpu := result.median(label, "server_cpu_us_per_op")):
        notes.append(quantity("server_cpu_us_per_op", cpu))
    samples = [sample for sample in result.samples[label] if figure.metric in sample]
    if errors := sum(sample.get("errors", 0) for sample in samples):
        notes.append(f"{errors:.0f} errors")
    if len(samples) < RUNS_EXPECTED:
        notes.append("1 run" if len(samples) == 1 else f"{len(samples)} runs")
    return quantity(figure.metric, value) + (f" ({', '.join(notes)})" if notes else "")


def _gain_cell(figure: Figure, result: Result, label: str) -> str:
    """How many times as good as the baseline the side is."""
    value, baseline = _summary(figure, result, label), _summary(figure, result, figure.baseline)
    if label == figure.baseline or not value or not baseline or figure.metric.endswith("_count"):
        return ""
    return f"{_rounded(value / baseline if figure.metric.endswith('_per_s') else baseline / value)}x"


def _lines(group: Group, row: Row, result: Result) -> Iterator[list[str]]:
    for figure in row.figures:
        if group.against_peers:
            peer = _value_cell(figure, result, figure.baseline)
            ours = [cell(figure, result, label) for label in (NATIVE, API) for cell in (_value_cell, _gain_cell)]
            yield [figure.title, peer if figure.baseline == ETCD else f"{figure.baseline}: {peer}", *ours]
        else:
            for index, label in enumerate(side.label for side in row.sides):
                title = "" if index else figure.title
                yield [title, label, _value_cell(figure, result, label), _gain_cell(figure, result, label)]


def table(group: Group, results: Results) -> str:
    lines = [line for row in group.rows if row.name in results for line in _lines(group, row, results[row.name])]
    if group.against_peers:
        head = ["Work", "etcd", "Native", "Gain", "Through etcd's API", "Gain"]
    else:
        head = ["Work", "Setup", "Result", "Gain"]
    text = _markdown(head, lines) if lines else ""
    if missing := [row.name for row in group.rows if row.name not in results]:
        text += f"\n\nNot measured: `bench/run {' '.join(missing) if lines else group.name}`."
    return text.strip()


def conditions(results: Results) -> str:
    rows: dict[str, list[str]] = {}
    for name, result in results.items():
        rows.setdefault(result.conditions, []).append(f"`{name}`")
    lines = [[text, ", ".join(names) if len(rows) > 1 else "all"] for text, names in rows.items()]
    return _markdown(["Conditions", "Rows"], lines) if lines else "Nothing is measured."


def _markdown(head: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *lines])


def rewrite_blocks(source: Path, destination: Path, blocks: Mapping[str, str]) -> None:
    """Replaces what stands between `<!-- bench:NAME -->` and `<!-- /bench -->`."""
    block = re.compile(r"(<!-- bench:([\w-]+) -->).*?(<!-- /bench -->)", re.DOTALL)
    destination.write_text(block.sub(lambda found: f"{found[1]}\n{blocks[found[2]]}\n{found[3]}", source.read_text()))
