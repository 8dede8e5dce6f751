"""The load generator's own results, and the pictures that it draws from them."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .results import Result
from .row import Row, Side
from .tools import WORK, Tools, output_of

REPORTS = WORK / "reports"


@dataclass(frozen=True)
class Picture:
    file: str
    title: str
    row: str
    chart: str
    metric: str
    """Of each side's runs, the one with the median of this is shown."""


# By the block of the document that shows them.
PICTURES: Mapping[str, Sequence[Picture]] = {
    "throughput": [Picture("throughput.svg", "Durable puts on 1 node, open loop", "curve", "rates", "ops_per_s")],
    "percentiles": [
        Picture("percentiles.svg", "Puts at half of etcd's top rate, 1 node", "tail-1", "percentiles", "p999_us"),
        Picture("percentiles-3.svg", "Puts at half of etcd's top rate, 3 nodes", "tail-3", "percentiles", "p999_us"),
    ],
    "levelling": [Picture("levelling.svg", "Overwrites with auto-compaction", "soak", "memory", "ops_per_s")],
}


def clear(row: Row) -> None:
    shutil.rmtree(REPORTS / row.name, ignore_errors=True)
    (REPORTS / row.name).mkdir(parents=True)


def path(row: Row, side: Side, run: int) -> Path:
    return REPORTS / row.name / f"side{row.sides.index(side)}-run{run}.json"


def draw(tools: Tools, row: Row, result: Result, directory: Path) -> None:
    """Draws the pictures of a row that has just been measured, and leaves the whole page beside its results."""

    def median_run(side: Side, metric: str) -> Path:
        runs = [path(row, side, run) for run in range(len(result.samples[side.label]))]
        return sorted(runs, key=lambda run: float(json.loads(run.read_text())[metric]))[len(runs) // 2]

    sides = [side for side in row.sides if side.label in result.samples and not side.once]
    for picture in (picture for block in PICTURES.values() for picture in block if picture.row == row.name and sides):
        files = [median_run(side, picture.metric) for side in sides]
        report: list[str | Path] = [tools.loadgen, "report", *files, f"--title={picture.title}"]
        output_of([*report, f"--chart={picture.chart}", f"--output={directory / picture.file}"])
        output_of([*report, f"--output={REPORTS / row.name / 'report.html'}"])


def blocks(directory: Path) -> dict[str, str]:
    """The Markdown that shows the pictures in the directory, from the one above it."""
    return {
        name: "\n".join(
            f"![{picture.title}]({directory.name}/{picture.file})"
            for picture in pictures
            if (directory / picture.file).exists()
        )
        for name, pictures in PICTURES.items()
    }
