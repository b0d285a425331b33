"""The lossless record of one data set within a run. All else in its folder is a view of this.

`store/` holds `about.json` (the format version and what the rows were run with), `ids.json` (the
chosen rows, in order), three journals, and `pictures/`. In a journal, a key's last line counts.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import orjson

from openvlharness.base.errors import InputError
from openvlharness.base.files import write_atomically
from openvlharness.base.journal import Journal, Place
from openvlharness.base.json_text import parse_json, to_json
from openvlharness.base.text import Json
from openvlharness.evaluation.results import Key, Result, Spending, Verdict
from openvlharness.trajectory.record import Trajectory

VERSION = 1


class Entry(NamedTuple):
    place: Place
    status: str
    digest: str


class Store:
    """`folder` is the data set's. Opening reads only `about`; `refresh` reads what is new."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.home = folder / "store"
        self.pictures = self.home / "pictures"
        self.about: Json = read_versioned(self.home / "about.json", VERSION)
        self.rows = Journal(self.home / "rows.jsonl")
        self.grades = Journal(self.home / "grades.jsonl")
        self._events = Journal(self.home / "events.jsonl")
        self.entries: dict[Key, Entry] = {}
        self._last_readable: dict[Key, Place] = {}
        self._verdicts: dict[Key, Place] = {}
        self._rows_read = self._grades_read = 0

    @classmethod
    def create(cls, folder: Path, about: Json, ids: Sequence[str]) -> Self:
        write_atomically(folder / "store" / "ids.json", to_json(list(ids)))
        write_versioned(folder / "store" / "about.json", about, VERSION)
        return cls(folder)

    def update(self, about: Json, ids: Sequence[str]) -> None:
        """Follow a data set that has gained or lost rows. Lost rows stay in the journals."""
        if list(ids) != self.ids():
            write_atomically(self.home / "ids.json", to_json(list(ids)))
        if about != self.about:
            write_versioned(self.home / "about.json", about, VERSION)
            self.about = about

    @staticmethod
    def is_in(folder: Path) -> bool:
        return (folder / "store" / "about.json").is_file()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for journal in (self.rows, self.grades, self._events):
            journal.close()

    def ids(self) -> list[str]:
        return list(_read_json(self.home / "ids.json"))

    def keys(self) -> list[Key]:
        """Of all that is to be run: one repeat after another, each in the data set's order."""
        ids = self.ids()
        return [Key(id, repeat) for repeat in range(self.about["repeats"]) for id in ids]

    def refresh(self) -> Self:
        for place, line in self.rows.lines(self._rows_read):
            key = Key(line["id"], line["repeat"])
            self.entries[key] = Entry(place, line["status"], line["digest"])
            if line["status"] != "bad_row":
                self._last_readable[key] = place
            self._rows_read = sum(place)
        for place, line in self.grades.lines(self._grades_read):
            self._verdicts[Key(line["id"], line["repeat"])] = place
            self._grades_read = sum(place)
        return self

    def result(self, key: Key) -> Result | None:
        entry = self.entries.get(key)
        return Result.from_json(parse_json(self.rows.read(entry.place))) if entry else None

    def last_readable(self, key: Key) -> Result | None:
        """The row's last result from a time when its files could be read, as of `refresh`."""
        place = self._last_readable.get(key)
        return Result.from_json(parse_json(self.rows.read(place))) if place else None

    def verdict(self, key: Key) -> Verdict | None:
        place = self._verdicts.get(key)
        return Verdict.from_json(parse_json(self.grades.read(place))) if place else None

    def results(self) -> Iterator[tuple[Result, Verdict | None]]:
        """The finished rows in the order of `keys`."""
        for key in self.keys():
            if result := self.result(key):
                yield result, self.verdict(key)

    def trajectory(self, result: Result) -> Trajectory:
        """Its events. The files in `pictures` are named by the ids of their images."""
        if result.trace is None:
            return Trajectory()
        return Trajectory.from_json(self._events.read(result.trace))

    def add(self, result: Result, events: bytes) -> None:
        """The row is on disk when this returns, so call it off the event loop."""
        self.restate(replace(result, trace=self._events.append(events)), durable=True)

    def restate(self, result: Result, *, durable: bool = False) -> None:
        """Write a stored result again, with what has been edited in its row since."""
        place = self.rows.append(to_json(result), durable=durable)
        self.entries[result.key] = Entry(place, result.status, result.digest)

    def spendings(self) -> Iterator[Spending]:
        """Of every go at a row and every verdict, also those that later ones have replaced."""
        counted = set()
        for _, line in self.rows.lines():
            if (trace := str(line.get("trace"))) not in counted:  # a restated row cost nothing
                counted.add(trace)
                yield Result.from_json(line).usage
        for _, line in self.grades.lines():
            # The usage has the calls' times, so only a moved row's verdict repeats another's.
            if (grading := str((line.get("fingerprint"), line.get("usage")))) not in counted:
                counted.add(grading)
                yield Verdict.from_json(line).usage

    def add_verdict(self, verdict: Verdict) -> None:
        # A verdict outlives a kill as it is, and after a power cut it can be had again.
        self._verdicts[verdict.key] = self.grades.append(to_json(verdict), durable=False)


def read_versioned(path: Path, newest: int) -> Json:
    stored = _read_json(path)
    if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
        raise InputError(f"{path}: this was not written by openvlharness, or it is damaged")
    if (version := stored["format_version"]) > newest:
        raise InputError(f"{path} has format version {version}; upgrade openvlharness")
    return stored


def write_versioned(path: Path, fields: Json, version: int) -> None:
    write_atomically(path, to_json({"format_version": version, **fields}, indent=True) + b"\n")


def _read_json(path: Path) -> Any:
    try:
        return parse_json(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except orjson.JSONDecodeError:
        raise InputError(f"{path}: the file is damaged") from None
