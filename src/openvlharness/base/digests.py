"""Content hashes of files and directories, used to detect that an input has changed."""

from __future__ import annotations

import hashlib
import os
import stat
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import platformdirs

from openvlharness.base.errors import MEGABYTE
from openvlharness.base.files import write_atomically

DIGEST_LENGTH = 24
MIN_DISK_CACHED_BYTES = 32 * MEGABYTE
TIMESTAMP_RESOLUTION_SECONDS = 2  # of FAT, the coarsest file system


def file_digest(path: Path) -> str:
    """Return the truncated SHA-256 of a regular file's content. It blocks, and may raise `OSError`.

    Digests are cached by the inode's change time, which programs cannot set back.
    """
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # reading a pipe would consume it
        raise OSError(0, "it is not a regular file", str(path))
    ages = (abs(time.time() - moment) for moment in (status.st_ctime, status.st_mtime))
    if min(ages) < TIMESTAMP_RESOLUTION_SECONDS:
        return _hash_file(path)  # a second write could get the same timestamp
    # Windows reports the creation time instead, so there a digest is cached for a minute at most.
    changed = int(time.time() // 60) if os.name == "nt" else status.st_ctime_ns
    stamp = status.st_ino, status.st_mtime_ns, changed
    return _cached_digest(path.absolute(), status.st_size, stamp)


def folder_digest(folder: Path) -> str:
    """Hash the names and contents of a directory's files, except hidden ones and subdirectories."""
    files = [path for path in sorted(folder.iterdir()) if path.is_file() and path.name[0] != "."]
    return _text_digest([(file.name, file_digest(file)) for file in files])


def model_digest(name: str | None) -> str | None:
    """Hash a model's files if `name` is a local directory. Returns None for any other name."""
    with suppress(OSError, ValueError, RuntimeError):
        return folder_digest(Path(name).expanduser()) if name else None
    return None


@lru_cache(maxsize=32768)
def _cached_digest(path: Path, size: int, stamp: tuple[int, ...]) -> str:
    """Hash a file, caching the digest in memory and, for a large file, on disk across commands."""
    if size < MIN_DISK_CACHED_BYTES:
        return _hash_file(path)
    entry = platformdirs.user_cache_path("openvlharness") / "digests" / _text_digest(str(path))
    version = f"{size} {stamp} "
    with suppress(OSError, ValueError):
        if (stored := entry.read_text("ascii")).startswith(version):
            return stored.removeprefix(version)
    digest = _hash_file(path)
    with suppress(OSError):
        write_atomically(entry, (version + digest).encode())
    return digest


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]


def _text_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:DIGEST_LENGTH]
