"""A file of JSON lines that only grows, and that survives a kill or a full disk at any moment."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from openvlharness.base.json_text import parse_json
from openvlharness.base.permissions import PRIVATE_FILE_MODE, create_private_folder
from openvlharness.base.write_errors import writing

Place = tuple[int, int]
"""Where a line starts, and its length."""


class Journal:
    """Any number of processes may read. Only one may append, from any of its threads."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: int | None = None
        self._lock = threading.Lock()

    def lines(self, start: int = 0) -> Iterator[tuple[Place, Any]]:
        """The whole lines from byte `start` on. One that is torn or damaged is passed over."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(start)
            for line in file:
                try:
                    value = parse_json(line) if line.endswith(b"\n") else None
                except orjson.JSONDecodeError:
                    value = None
                if isinstance(value, dict):
                    yield (start, len(line)), value
                start += len(line)

    def read(self, place: Place) -> bytes:
        with self.path.open("rb", buffering=0) as file:
            file.seek(place[0])
            return file.read(place[1])

    def append(self, line: bytes, *, durable: bool = True) -> Place:
        """`line` is JSON with no line break. If `durable`, it is on disk when this returns."""
        data = memoryview(line + b"\n")
        with self._lock, writing(self.path):
            file = self._file = self._open() if self._file is None else self._file
            start, written = os.lseek(file, 0, os.SEEK_END), 0
            try:
                while written < len(data):
                    written += os.write(file, data[written:])
            except OSError:
                os.ftruncate(file, start)
                raise
        if durable:
            with writing(self.path):
                os.fsync(file)
        return start, len(data)

    def close(self) -> None:
        with self._lock:
            if self._file is not None:
                os.close(self._file)
                self._file = None

    def _open(self) -> int:
        """What a killed writer left of its last line is cut off."""
        create_private_folder(self.path.parent)
        flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)
        file = os.open(self.path, flags, PRIVATE_FILE_MODE)
        end = os.lseek(file, 0, os.SEEK_END)
        while end:
            start = os.lseek(file, max(0, end - 65536), os.SEEK_SET)
            whole = os.read(file, end - start).rfind(b"\n") + 1
            end = start + whole
            if whole:
                break
        os.ftruncate(file, end)
        return file
