"""What was measured, kept row by row so that a partial run replaces only its own rows."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from .trial import Sample


@dataclass
class Result:
    samples: dict[str, list[Sample]] = field(default_factory=dict)
    """By side."""
    failures: dict[str, str] = field(default_factory=dict)
    conditions: str = ""
    """The machine, the versions and the length of a run."""

    def median(self, label: str, metric: str) -> float | None:
        values = [sample[metric] for sample in self.samples.get(label, []) if metric in sample]
        return median(values) if values else None


Results = dict[str, Result]
"""By row."""


def load(path: Path) -> Results:
    lines = path.read_text().splitlines() if path.exists() else []
    return {name: Result(**fields) for name, fields in map(json.loads, lines)}


def save(path: Path, name: str, result: Result) -> None:
    """A failure's text stays out of the file, since it holds this machine's paths."""
    kept = Result(result.samples, dict.fromkeys(result.failures, "failed"), result.conditions)
    results = load(path) | {name: kept}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text("".join(json.dumps([name, asdict(results[name])]) + "\n" for name in sorted(results)))
    partial.replace(path)
