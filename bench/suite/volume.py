"""A file system of one node's own, so that its disk alone can be stalled. It needs root."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .tools import BenchError, output_of

SIZE_BYTES = 4 << 30


def mount(directory: Path) -> None:
    if os.geteuid() != 0:
        raise BenchError("only root can mount a file system: run as root, or --skip this row")
    image = directory.with_suffix(".ext4")
    with image.open("xb") as file:
        file.truncate(SIZE_BYTES)
    output_of(["mkfs.ext4", "-q", "-E", "lazy_journal_init=1,nodiscard", image])
    directory.mkdir()
    output_of(["mount", "-o", "loop,noinit_itable", image, directory])
    (directory / "lost+found").rmdir()


def unmount(directory: Path) -> None:
    # The kernel lets go of a killed process's files a little later.
    output_of(["umount", "--lazy", directory])


@contextmanager
def frozen(directory: Path) -> Iterator[None]:
    # Given any other directory, fsfreeze would stop the machine's own file system.
    if not directory.is_mount():
        raise BenchError(f"{directory.name} has no file system of its own")
    try:
        output_of(["fsfreeze", "--freeze", directory])
        yield
    finally:
        output_of(["fsfreeze", "--unfreeze", directory])
