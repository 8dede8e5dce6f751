#!/usr/bin/env python3
"""Gives Flotilla cores of its own on a dedicated host. `show` prints what `apply` would change; `undo` reverts it."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

INSTALLED_AS = "/usr/local/sbin/flotilla-tune-host"
# What each file held before it was first changed; null if it did not exist.
JOURNAL = "var/lib/flotilla-tune-host/undo.json"
CORE_MAX = 1023


@dataclass(frozen=True)
class Setting:
    path: Path
    value: str
    reason: str


def parse_cores(text: str) -> set[int]:
    cores: set[int] = set()
    for part in text.split(","):
        bounds = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", part)
        if not bounds or not int(bounds[1]) <= int(bounds[2] or bounds[1]) <= CORE_MAX:
            raise argparse.ArgumentTypeError(f"{text!r} is not a list of cores such as 2-7,10")
        cores.update(range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1))
    return cores


def format_cores(cores: set[int]) -> str:
    """Spelled as the kernel reads it back, so that an applied setting compares equal."""
    firsts = sorted(core for core in cores if core - 1 not in cores)
    lasts = sorted(core for core in cores if core + 1 not in cores)
    return ",".join(
        str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)
    )


def read(path: Path) -> str | None:
    """A file such as `[none] kyber` lists the choices, with the one in force in brackets."""
    if not path.exists():
        return None
    text = path.read_text().strip()
    chosen = re.search(r"\[(\S+)\]", text) if path.suffix != ".conf" else None
    return chosen[1] if chosen else text


def write(path: Path, value: str | None) -> bool:
    try:
        if value is None:
            path.unlink(missing_ok=True)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(value + "\n")
    except OSError as error:
        print(f"could not set {path}: {error.strerror}", file=sys.stderr)
        return False
    return True


def settings(root: Path, ours: set[int], others: set[int]) -> Iterator[Setting]:
    for core in sorted(ours):
        for path in root.glob(f"sys/devices/system/cpu/cpu{core}/cpufreq/scaling_governor"):
            yield Setting(path, "performance", "Other governors slow a core down while it waits for the disk")
    for path in sorted(root.glob("sys/block/nvme*/queue/scheduler")):
        yield Setting(path, "none", "An I/O scheduler only delays a log write on NVMe")
    for path in sorted(root.glob("proc/irq/*/smp_affinity_list")):
        # A directory names each handler. The kernel itself ties NVMe queues to the cores that submit to them.
        handlers = [entry.name for entry in path.parent.iterdir() if entry.is_dir()]
        if handlers and not any(name.startswith("nvme") for name in handlers):
            yield Setting(path, format_cores(others), "An interrupt on an executor's core delays all its shards")
    yield Setting(
        root / "etc/systemd/system.conf.d/flotilla.conf",
        f"[Manager]\nCPUAffinity={format_cores(others)}",
        "Every other process stays off Flotilla's cores, from the next boot",
    )
    yield Setting(
        root / "etc/systemd/system/flotilla.service.d/cores.conf",
        f"[Service]\nCPUAffinity={format_cores(ours)}\n"
        f"ExecStartPre=-+{INSTALLED_AS} apply --cores {format_cores(ours)}",
        "Flotilla runs on its cores, and each start renews the kernel settings that a reboot forgets",
    )


def show(changes: list[Setting]) -> None:
    reason = None
    for change in changes:
        if change.reason != reason:
            print(f"# {change.reason}")
        reason = change.reason
        print(f"{change.path}: {read(change.path)!r} -> {change.value!r}")
    if not changes:
        print("Nothing to change.")


def load_journal(root: Path) -> dict[str, str | None]:
    journal: dict[str, str | None] = json.loads((root / JOURNAL).read_text()) if (root / JOURNAL).exists() else {}
    return journal


def save_journal(root: Path, journal: dict[str, str | None]) -> None:
    (root / JOURNAL).parent.mkdir(parents=True, exist_ok=True)
    draft = (root / JOURNAL).with_suffix(".new")
    draft.write_text(json.dumps(journal, indent=2))
    draft.replace(root / JOURNAL)


def apply(root: Path, changes: list[Setting]) -> bool:
    """Records before it writes, so that an interrupted run can be undone too."""
    earlier = load_journal(root)
    journal = {str(change.path.relative_to(root)): read(change.path) for change in changes} | earlier
    save_journal(root, journal)
    refused = {str(change.path.relative_to(root)) for change in changes if not write(change.path, change.value)}
    save_journal(root, {name: value for name, value in journal.items() if name in earlier or name not in refused})
    return not refused


def undo(root: Path) -> bool:
    journal = load_journal(root)
    # A device may have gone since, and its settings with it.
    changes = {name: value for name, value in journal.items() if read(root / name) not in (None, value)}
    for name, value in changes.items():
        print(f"{root / name}: {read(root / name)!r} -> {value!r}")
    left = {name: value for name, value in changes.items() if not write(root / name, value)}
    save_journal(root, left)
    return not left


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["show", "apply", "undo"])
    parser.add_argument("--cores", type=parse_cores, help="Flotilla's cores, such as 2-7")
    parser.add_argument("--root", type=Path, default=Path("/"), help="the directory that holds sys, proc, etc and var")
    arguments = parser.parse_args()
    if arguments.action == "undo":
        return 0 if undo(arguments.root) else 1

    online = parse_cores((arguments.root / "sys/devices/system/cpu/online").read_text().strip())
    if not arguments.cores or not arguments.cores < online:
        parser.error(f"--cores must name some of {format_cores(online)}, and leave at least one for the system")
    wanted = settings(arguments.root, arguments.cores, online - arguments.cores)
    changes = [setting for setting in wanted if read(setting.path) != setting.value]
    show(changes)
    return 0 if arguments.action == "show" or apply(arguments.root, changes) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}")
