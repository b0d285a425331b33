"""Measuring a kernel's disk use from outside its process."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from openvlharness.sandbox.process import SandboxLimits

MIN_ENTRY_BYTES = 16 << 10  # so that the number of files is capped too
MAX_OPEN_FOLDERS = 64


def exceeds_disk_limit(folder: Path, pid: int, limits: SandboxLimits) -> bool:
    """Whether a kernel process's files take more disk than its limit, or cannot be measured."""
    if os.scandir not in os.supports_fd:  # Windows, where no code is confined
        return False
    seen: set[int] = set()
    total = 0
    files = chain(_listed_files(folder), _deleted_files(folder, pid, limits.file_bytes))
    try:
        for inode, size in files:
            if inode not in seen:
                seen.add(inode)
                total += max(size, MIN_ENTRY_BYTES)
            if total > limits.disk_bytes:
                return True
    except OSError:  # a directory that cannot be measured could hide any amount
        return True
    return False


def _listed_files(folder: Path) -> Iterator[tuple[int, int]]:
    """Yield the inode and size of every entry under a directory.

    The walk uses file descriptors, since a cell can nest directories past the maximum path length.
    """
    stack: list[tuple[int, list[str]]] = []  # open folders, each with its unvisited subfolders
    try:
        stack.append((os.open(folder, os.O_RDONLY), []))
        yield from _entries(*stack[-1])
        while stack:
            parent, names = stack[-1]
            if not names:
                os.close(stack.pop()[0])
                continue
            try:
                child = os.open(names.pop(), os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            except (FileNotFoundError, NotADirectoryError):  # the cell is still running
                continue
            if not names:
                os.close(stack.pop()[0])
            stack.append((child, []))
            if len(stack) > MAX_OPEN_FOLDERS:
                raise OSError("too many nested folders")
            yield from _entries(*stack[-1])
    except FileNotFoundError:  # the kernel has ended
        return
    finally:
        for descriptor, _ in stack:
            os.close(descriptor)


def _entries(folder: int, subfolders: list[str]) -> Iterator[tuple[int, int]]:
    """Yield the inode and size of each entry of one directory, and collect its `subfolders`.

    An unreadable subfolder is made readable, so that code cannot hide files in it.
    """
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    subfolders.append(entry.name)
                    if ~status.st_mode & stat.S_IRWXU:  # it was made unreadable
                        os.chmod(entry.name, stat.S_IRWXU, dir_fd=folder)
                yield status.st_ino, status.st_size


def _deleted_files(folder: Path, pid: int, max_file_bytes: int) -> Iterator[tuple[int, int]]:
    """Yield the inode and size of each deleted file that a process still has open or mapped.

    Such a file takes disk space but is in no directory.
    """
    with suppress(OSError):  # the process has ended, or this is not Linux
        for descriptor in Path(f"/proc/{pid}/task").glob("*/fd/*"):
            with suppress(OSError):
                status = descriptor.stat()
                if stat.S_ISREG(status.st_mode) and not status.st_nlink:
                    yield status.st_ino, status.st_size
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/maps").read_bytes().split(b"\n"):
            if line.endswith(b" (deleted)") and os.fsencode(folder.name) in line:
                yield int(line.split()[4]), max_file_bytes  # its real size cannot be read
