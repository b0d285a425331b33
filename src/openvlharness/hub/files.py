"""Disk operations for downloads: safe paths, free-space checks, progress and archive extraction."""

from __future__ import annotations

import asyncio
import errno
import hashlib
import lzma
import os
import shutil
import stat
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Self

import orjson

from openvlharness.base.errors import MEGABYTE, InputError, UnavailableError
from openvlharness.base.files import write_atomically
from openvlharness.base.text import one_line
from openvlharness.trajectory.events import ProgressUpdated

WORK_FOLDER = ".openvlharness"
MAX_PROGRESS_REPORTS = 100
CORRUPT_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
)


def safe_join(folder: Path, name: str) -> Path:
    """Join an untrusted relative path to `folder`, raising `InputError` if it leads outside."""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or PureWindowsPath(name).drive or "\0" in name:
        raise InputError(f"'{one_line(name, 200)}' leads out of {folder}, so it is not used")
    return folder.joinpath(*path.parts)


def work_file(folder: Path, name: str, suffix: str) -> Path:
    """Return the path of a bookkeeping file for `name`: its lock, marker or partial download."""
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:24]
    return folder / WORK_FOLDER / f"{digest}.{suffix}"


def require_free_space(folder: Path, size: int) -> None:
    """Raise `OSError` (ENOSPC) unless the disk of `folder` has `size` bytes free."""
    if size > shutil.disk_usage(folder).free:
        raise OSError(errno.ENOSPC, f"{size // MEGABYTE + 1:,} MB are needed")


@contextmanager
def explain_disk_errors(folder: Path) -> Iterator[None]:
    """Turn an `OSError` from writing in the data folder into an error that names the fix."""
    try:
        yield
    except OSError as error:
        if isinstance(error, InputError):
            raise
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = f"there is no room in {folder}" if full else f"{folder} cannot be written"
        raise UnavailableError(
            f"{cause} ({error.strerror or error}); set LMUData to another folder"
            + (", or free some" if full else "")
        ) from None


class ProgressMeter:
    """Context manager that reports a task's progress: at the start, each percent and the end."""

    def __init__(self, task: str, total: int, report: Callable[[ProgressUpdated], object]) -> None:
        self._task, self._total, self._report = task, total, report
        self._done = self._reported = 0

    def __enter__(self) -> Self:
        self._report(ProgressUpdated(self._task, 0, self._total))
        return self

    def __exit__(self, *_: object) -> None:
        self._report(ProgressUpdated(self._task, self._done, self._total, finished=True))

    def add(self, amount: int) -> None:
        self._done += amount
        if self._done - self._reported >= self._total / MAX_PROGRESS_REPORTS > 0:
            self._reported = self._done
            self._report(ProgressUpdated(self._task, self._done, self._total))


def extracted_members(archive: str, into: Path) -> frozenset[str] | None:
    """Return the paths that an archive was extracted to, or None if no extraction finished."""
    with suppress(OSError, ValueError, TypeError):
        return frozenset(orjson.loads(work_file(into, archive, "unpacked").read_bytes()))
    return None


async def extract_archive(
    archive: Path, into: Path, name: str, report: Callable[[ProgressUpdated], object]
) -> None:
    """Extract a zip or tar archive into a folder, and record its members there under `name`.

    A kill leaves no half-written file. The caller holds the archive's lock.
    """
    stop = threading.Event()
    work = asyncio.create_task(asyncio.to_thread(_extract, archive, into, name, report, stop))
    try:
        await asyncio.shield(work)
    finally:  # the lock must be held until the thread has closed its files
        stop.set()
        await asyncio.wait([work])


def _extract(
    archive: Path,
    into: Path,
    name: str,
    report: Callable[[ProgressUpdated], object],
    stop: threading.Event,
) -> None:
    """Extract into a staging folder, and move the files into place only once all are complete."""
    staging, paths = work_file(into, name, "stage"), set()
    shutil.rmtree(staging, ignore_errors=True)
    try:
        with (
            archive.open("rb") as packed,
            ProgressMeter(f"Unpacking {archive.name}", archive.stat().st_size, report) as meter,
        ):
            position = 0
            for member, size, content in _iter_archive_files(packed):
                path = safe_join(into, member).relative_to(into)
                if not path.parts or path.parts[0] in ("__MACOSX", WORK_FOLDER):
                    continue
                require_free_space(into, size)
                (staging / path).parent.mkdir(parents=True, exist_ok=True)
                with (staging / path).open("wb") as file:
                    while chunk := content.read(MEGABYTE):
                        if stop.is_set():
                            return
                        file.write(chunk)
                        meter.add(packed.tell() - position)
                        position = packed.tell()
                paths.add(path.as_posix())
        for relative in paths:
            with (staging / relative).open("r+b") as file:
                os.fsync(file.fileno())
            (into / relative).parent.mkdir(parents=True, exist_ok=True)
            (staging / relative).replace(into / relative)
        marker = work_file(into, name, "unpacked")
        write_atomically(marker, orjson.dumps(sorted(paths)), private=False)
    except CORRUPT_ARCHIVE_ERRORS as error:
        raise InputError(
            f"{archive}: this archive is damaged ({one_line(str(error), 100)}); "
            "delete it, and it is downloaded again"
        ) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _iter_archive_files(packed: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Yield the name, size and content of each regular file in a zip or tar archive."""
    is_zip = packed.read(2) == b"PK"
    packed.seek(0)
    if is_zip:
        with zipfile.ZipFile(packed) as zipped:
            for info in zipped.infolist():
                if not info.is_dir() and not stat.S_ISLNK(info.external_attr >> 16):
                    with zipped.open(info) as content:
                        yield info.filename, info.file_size, content
        return
    with tarfile.open(fileobj=packed) as tarred:
        for entry in tarred:
            if entry.isfile() and (stream := tarred.extractfile(entry)):
                yield entry.name, entry.size, stream
        # A tar file truncated between two members lacks only its closing blocks of zeros.
        source = tarred.fileobj
        assert source is not None
        source.seek(tarred.offset)
        if source.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it is cut off")
