"""Cells that are too large to hold, and are read again when they are wanted."""

from __future__ import annotations

import hashlib
import marshal
import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import orjson
import platformdirs

from openvlharness.base.errors import InputError, MediaError, UnavailableError
from openvlharness.base.text import is_web_url
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables.media import media_sources
from openvlharness.media.sources import Source


@dataclass(frozen=True, slots=True)
class Stored:
    """A heavy cell of the table at `path`."""

    read: Callable[[], Any]
    digest: str
    path: Path

    def __call__(self) -> Any:
        try:
            value = self.read()
        except InputError:
            raise
        except (ValueError, LookupError, TypeError):  # something else lies there now
            value = None
        if digest(value) != self.digest:
            raise InputError(f"{self.path}: the file changed while it was in use; start again")
        return value


def digest(value: Any) -> str:
    if isinstance(value, str):
        value = value.encode(errors="replace")
    elif not isinstance(value, bytes):
        value = orjson.dumps(value, default=digest)
    return hashlib.sha256(value).hexdigest()[:24]


def row_digest(row: Row) -> str:
    """Changes when any cell does. Nothing is read, so it does not cover the files they name."""
    heavy = {column: getattr(cell, "digest", "") for column, cell in row.heavy.items()}
    return digest(orjson.dumps([row.cells, heavy], option=orjson.OPT_SORT_KEYS, default=digest))


def cell_files(row: Row, column: str) -> list[Path]:
    """The local files that a media cell names, whether or not they exist. It blocks."""
    return [
        source if isinstance(source, Path) else Path(url2pathname(urlsplit(source).path))
        for source in _cell_sources(row, column)
        if isinstance(source, Path) or (isinstance(source, str) and source.startswith("file://"))
    ]


def cell_has_urls(row: Row, column: str) -> bool:
    """Whether a media cell names anything on the web. It blocks."""
    return any(isinstance(each, str) and is_web_url(each) for each in _cell_sources(row, column))


def _cell_sources(row: Row, column: str) -> list[Source]:
    try:
        return media_sources(row.cell(column), row.folder)
    except MediaError:  # it is reported when the row is asked
        return []


class Spool:
    """A nameless file for the cells of formats that cannot be read from the middle."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None

    def keep(self, value: Any) -> Callable[[], Any]:
        data = marshal.dumps(value)
        # Not the temporary folder, which is often memory.
        folder = platformdirs.user_cache_path("openvlharness")
        with self._lock:
            try:
                if self._file is None:
                    folder.mkdir(parents=True, exist_ok=True)
                    self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                offset = self._file.seek(0, 2)
                self._file.write(data)
                self._file.flush()
            except OSError as error:
                raise UnavailableError(
                    f"{folder}: cannot hold the table's large cells ({error.strerror}); "
                    "make room, or set XDG_CACHE_HOME"
                ) from None
        return partial(self._read, offset, len(data))

    def _read(self, offset: int, length: int) -> Any:
        assert self._file is not None
        with self._lock:
            self._file.seek(offset)
            data = self._file.read(length)
        return marshal.loads(data)
