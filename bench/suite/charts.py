"""Results as pictures."""

from collections.abc import Callable
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Picture
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .results import Result, Results
from .row import API, ETCD, NATIVE, VALKEY
from .rows.latency import CURVE_SHARES, curve_label
from .tables import quantity

# Colours that stay apart for colour-blind readers.
LINES = {
    NATIVE: ("Flotilla, native", "#0072b2"),
    API: ("Flotilla, etcd's API", "#009e73"),
    ETCD: ("etcd", "#d55e00"),
    VALKEY: ("Valkey", "#777777"),
}
PERCENTILES = [50, 75, 90, 95, 99, 99.5, 99.9, 99.95, 99.99]


def _in_units(metric: str) -> FuncFormatter:
    return FuncFormatter(lambda value, _: quantity(metric, value))


def _latency_axis(axes: Axes) -> None:
    axes.set_xscale("log")
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.yaxis.set_major_formatter(_in_units("_us"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_minor_formatter(NullFormatter())


def _curve(metric: str) -> Callable[[Axes, Result], None]:
    def draw(axes: Axes, result: Result) -> None:
        for label, (name, colour) in LINES.items():
            sides = [curve_label(label, share) for share in CURVE_SHARES]
            points = [(result.median(side, "ops_per_s"), result.median(side, metric)) for side in sides]
            if measured := [(rate, latency) for rate, latency in points if rate and latency]:
                axes.plot(*zip(*measured, strict=True), marker="o", markersize=4, color=colour, label=name)
        _latency_axis(axes)
        axes.xaxis.set_major_formatter(_in_units("_per_s"))
        axes.set_xlabel("durable puts, 1 node, open loop")

    return draw


def _percentiles(axes: Axes, result: Result) -> None:
    places = [100 / (100 - percentile) for percentile in PERCENTILES]
    for label, (name, colour) in LINES.items():
        if label in result.samples:
            latencies = [result.median(label, f"percentile_{percentile:g}") or 0 for percentile in PERCENTILES]
            axes.plot(places, latencies, marker="o", markersize=4, color=colour, label=name)
    _latency_axis(axes)
    axes.set_xticks(places[::2], [f"p{percentile:g}" for percentile in PERCENTILES[::2]])
    axes.set_xticks([], minor=True)
    axes.set_xlabel(f"durable puts at {quantity('_per_s', result.median(NATIVE, 'ops_per_s') or 0)}, open loop")


def _timeline(axes: Axes, result: Result) -> None:
    points = [sample for sample in result.samples.get(NATIVE, []) if "at_seconds" in sample]
    for metric, name, side in [("resident_bytes", "resident memory", NATIVE), ("disk_bytes", "disk", VALKEY)]:
        mebibytes = [point[metric] / (1 << 20) for point in points]
        axes.plot([point["at_seconds"] / 60 for point in points], mebibytes, color=LINES[side][1], label=name)
    axes.set(xlabel="minutes", ylabel="MiB", ylim=(0, None))


# For each picture, its panels: a title, the row that it shows, and how.
PICTURES: dict[str, list[tuple[str, str, Callable[[Axes, Result], None]]]] = {
    "throughput": [("Median latency", "curve", _curve("p50_us")), ("p99 latency", "curve", _curve("p99_us"))],
    "percentiles": [("Latency, 1 node", "tail-1", _percentiles), ("Latency, 3 nodes", "tail-3", _percentiles)],
    "levelling": [("Overwrites with auto-compaction", "soak", _timeline)],
}


def draw_all(results: Results, directory: Path, image_format: str) -> dict[str, str]:
    """Returns, by picture, the Markdown that shows it from the directory above."""
    # The same results then give the same file.
    matplotlib.rcParams["svg.hashsalt"] = "flotilla"
    matplotlib.rcParams["svg.fonttype"] = "none"
    blocks = dict.fromkeys(PICTURES, "")
    for name, all_panels in PICTURES.items():
        panels = [panel for panel in all_panels if panel[1] in results and results[panel[1]].samples]
        if not panels:
            continue
        picture = Picture(figsize=(9, 3.8), layout="constrained")
        for axes, (title, row, draw) in zip(
            picture.subplots(1, len(panels), squeeze=False, sharey=True)[0], panels, strict=True
        ):
            draw(axes, results[row])
            axes.set_title(title, loc="left")
            axes.grid(color="#e5e5e5")
            axes.spines[["top", "right"]].set_visible(False)
        picture.legend(*picture.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
        file = directory / f"{name}.{image_format}"
        picture.savefig(file, metadata={"Date": None, "Creator": None}, dpi=120)
        blocks[name] = f"![{'; '.join(panel[0] for panel in panels)}]({directory.name}/{file.name})"
    return blocks
