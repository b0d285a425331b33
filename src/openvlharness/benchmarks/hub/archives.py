"""Unpacking zip and tar archives: only plain files, only inside the folder, and never in part."""

from __future__ import annotations

import asyncio
import lzma
import os
import shutil
import stat
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import orjson

from openvlharness.base.errors import InputError
from openvlharness.base.files import write_atomically
from openvlharness.base.limits import MEGABYTE
from openvlharness.base.text import one_line
from openvlharness.benchmarks.hub.disk import (
    WORK_FOLDER,
    inside,
    locked,
    need_room,
    work_file,
    writing,
)
from openvlharness.benchmarks.hub.meter import Meter
from openvlharness.trajectory.events import Progress

DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


def members(archive: str, into: Path) -> frozenset[str] | None:
    """The paths that the archive of this name put in `into`. None unless that was finished."""
    with suppress(OSError, ValueError, TypeError):
        return frozenset(orjson.loads(work_file(into, archive, "unpacked").read_bytes()))
    return None


async def unpack(
    archive: Path,
    into: Path,
    report: Callable[[Progress], object] = lambda _: None,
    *,
    name: str = "",
    again: bool = False,
) -> None:
    """Does nothing if an archive of this `name`, by default the file's, is unpacked already."""
    name = name or archive.name
    if not again and members(name, into) is not None:
        return
    with writing(into):
        async with locked(work_file(into, name, "unpacking")):
            if not again and members(name, into) is not None:
                return
            stop = threading.Event()
            work = asyncio.create_task(
                asyncio.to_thread(_unpack, archive, into, name, report, stop)
            )
            try:
                await asyncio.shield(work)
            finally:  # the lock is held until the thread has let go of the files
                stop.set()
                await asyncio.wait([work])


def _unpack(
    archive: Path,
    into: Path,
    name: str,
    report: Callable[[Progress], object],
    stop: threading.Event,
) -> None:
    stage, paths = work_file(into, name, "stage"), set()
    shutil.rmtree(stage, ignore_errors=True)
    try:
        with (
            archive.open("rb") as packed,
            Meter(f"Unpacking {archive.name}", archive.stat().st_size, report) as meter,
        ):
            position = 0
            for member, size, content in _files(packed):
                path = inside(into, member).relative_to(into)
                if not path.parts or path.parts[0] in ("__MACOSX", WORK_FOLDER):
                    continue
                need_room(into, size)
                (stage / path).parent.mkdir(parents=True, exist_ok=True)
                with (stage / path).open("wb") as file:
                    while chunk := content.read(MEGABYTE):
                        if stop.is_set():
                            return
                        file.write(chunk)
                        meter.add(packed.tell() - position)
                        position = packed.tell()
                paths.add(path.as_posix())
        for each in paths:
            _flush(stage / each)
            (into / each).parent.mkdir(parents=True, exist_ok=True)
            (stage / each).replace(into / each)
        write_atomically(
            work_file(into, name, "unpacked"), orjson.dumps(sorted(paths)), private=False
        )
    except DAMAGE as error:
        raise InputError(
            f"{archive}: this archive is damaged ({one_line(str(error), 100)}); "
            "delete it, and it is downloaded again"
        ) from None
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _files(packed: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Links and devices are left out."""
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
        # A tar cut between two files looks whole, but for the blocks of zeros that close it.
        source = tarred.fileobj
        assert source is not None
        source.seek(tarred.offset)
        if source.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it is cut off")
