"""The command line."""

import argparse
import os
import platform
import re
import signal
import sys
from dataclasses import replace
from pathlib import Path
from time import monotonic

import psutil

from . import reports, results, tables
from .row import Group, Row
from .rows import GROUPS, SELECTIONS
from .runner import Runner
from .tools import ROOT, WORK, BenchError, Tools, output_of
from .trial import Settings

DOCUMENT = ROOT / "docs" / "performance.md"


def parse_arguments() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).resolve()

    def positive(text: str) -> float:
        if not 0 < (value := float(text)) < 1e6:
            raise ValueError(text)
        return value

    parser = argparse.ArgumentParser(
        prog="bench/run",
        description="Measures Flotilla beside etcd and Valkey, and rewrites the figures in docs/performance.md.",
        epilog="groups and their rows (* runs only when named):\n"
        + "\n".join(
            f"  {group.name}{'*' * group.heavy}: {' '.join(row.name for row in group.rows)}" for group in GROUPS
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "names", nargs="*", default=["all"], metavar="NAME", help="rows, groups, quick, all (the default) or everything"
    )
    add("--skip", action="append", default=[], metavar="NAME", help="leave out a row or a group")
    add("--duration", type=positive, default=5.0, metavar="SECONDS", help="of one run (default 5)")
    add("--runs", type=int, choices=range(1, 100), default=3, metavar="N", help="for each median (default 3)")
    add(
        "--slow-runs",
        type=int,
        choices=range(1, 100),
        metavar="N",
        help="for etcd with 1M keys or more (default --runs)",
    )
    add("--soak-duration", type=positive, default=600.0, metavar="SECONDS", help="(default 600)")
    add("--load-cores", metavar="CORE,...", help="the load generator's cores (default: its own choice)")
    add("--bin-dir", type=path, metavar="DIR", help="use the flotilla and flotilla-loadgen here, and build neither")
    add("--etcd", type=path, metavar="FILE", help="use this etcd")
    add("--valkey", type=path, metavar="FILE", help="use this valkey-server")
    add("--out", type=path, metavar="DIR", help="keep the results and the document here, not in docs/")
    add("--without-peers", action="store_true", help="measure Flotilla alone, and save nothing")
    add("--smoke", action="store_true", help="check that the rows work, at tiny sizes, into target/bench/smoke")
    add("--install", action="store_true", help="only build and install the programs")
    add("--render", action="store_true", help="only rewrite the document from the saved results")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names + arguments.skip if name not in SELECTIONS]:
        parser.error(f"no row or group is named {unknown[0]!r}; see --help")
    return arguments


def describe_machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    file_system = output_of(["findmnt", "--noheadings", "--output", "FSTYPE", "--target", WORK]).split()[0]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / (1 << 30):.0f} GiB, Linux {platform.release().split('-')[0]}, {file_system}"
    )


def describe_versions(tools: Tools, rows: list[Row]) -> str:
    versions = []
    for product in sorted({side.server.product for row in rows for side in row.sides}, key=str.lower):
        found = re.search(r"\d+\.\d+\.\d+", output_of([tools.program(product), "--version"]))
        versions.append(f"{product} {found[0] if found else 'of unknown version'}")
    return ", ".join(versions)


def render(out: Path, saved: Path) -> None:
    known = {row.name for row in SELECTIONS["everything"]}
    measured = {name: result for name, result in results.load(saved).items() if name in known}
    blocks = {group.name: tables.table(group, measured) for group in GROUPS}
    blocks |= reports.blocks(saved.parent) | {"conditions": tables.conditions(measured)}
    out.mkdir(parents=True, exist_ok=True)
    tables.rewrite_blocks(DOCUMENT, out / DOCUMENT.name, blocks)


def measure(settings: Settings, rows: list[Row], saved: Path | None) -> list[str]:
    """Returns the names of the rows that failed."""
    versions = describe_versions(settings.tools, rows)
    conditions = f"{describe_machine()}; {versions}; runs of {settings.duration_seconds:g} s"
    failed = []
    runner = Runner(settings)
    try:
        for row in rows:
            started = monotonic()
            result = replace(runner.run(row), conditions=conditions)
            group = next(group for group in GROUPS if any(each.name == row.name for each in group.rows))
            print(f"{row.name} took {monotonic() - started:.0f} s")
            print(tables.table(Group(group.name, [row], group.against_peers), {row.name: result}))
            for label, failure in result.failures.items():
                print(f"FAILED: {row.name}, {label}: {failure}")
            print(flush=True)
            if result.failures:
                failed.append(row.name)
            if saved and result.samples:
                results.save(saved, row.name, result)
                reports.draw(settings.tools, row, result, saved.parent)
    finally:
        runner.close()
    return failed


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    tools = Tools(arguments.bin_dir, arguments.etcd, arguments.valkey)
    if arguments.install:
        print(*tools.install_all(), sep="\n")
        return 0
    slow_runs = arguments.slow_runs or arguments.runs
    settings = Settings(
        tools, arguments.duration, arguments.runs, slow_runs, arguments.soak_duration, arguments.load_cores, False
    )
    if arguments.smoke:
        settings = replace(settings, duration_seconds=0.3, runs=1, soak_seconds=6, smoke=True)
    out = arguments.out or (WORK / "smoke" if arguments.smoke else DOCUMENT.parent)
    saved = out / "performance" / "results.jsonl"

    wanted, skipped = (
        {row.name for name in names for row in SELECTIONS[name]} for names in (arguments.names, arguments.skip)
    )
    rows = [row for row in SELECTIONS["everything"] if row.name in wanted - skipped and not arguments.render]
    if arguments.without_peers:
        rows = [
            replace(row, sides=[side for side in row.sides if side.server.product == "Flotilla" or side.once])
            for row in rows
        ]
    try:
        failed = measure(settings, rows, None if arguments.without_peers else saved)
    finally:
        if not arguments.without_peers:
            render(out, saved)
    if failed:
        print("failed:", *failed)
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
