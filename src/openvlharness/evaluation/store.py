"""The lossless, versioned record of one dataset in a run; every other file there is derived from
it. `store/` holds `about.json`, `ids.json`, `pictures/` and three append-only journals, in
which a key's last line wins. A stored field may be added only with a default.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import orjson

from openvlharness.agents.types import Answer, Question
from openvlharness.api.generation import NO_RESPONSE_MESSAGE, OUT_OF_ROUNDS_MESSAGE
from openvlharness.base.errors import InputError
from openvlharness.base.files import Journal, LineSpan, write_atomically
from openvlharness.base.text import Json, parse_json, to_json
from openvlharness.benchmarks.benchmark import Attempt, Grade
from openvlharness.trajectory.events import (
    AnswerStatus,
    ModelReplied,
    ModelUsage,
    Trajectory,
    TrajectoryEvent,
)

RowStatus = AnswerStatus | Literal["bad_row", "crashed"]
UsageByModel = dict[str, dict[str, ModelUsage]]
"""By model, and then by the role that it played."""


class RowKey(NamedTuple):
    id: str
    repeat: int = 0


@dataclass(frozen=True, slots=True)
class InputFile:
    """A file or folder of frames that a question was read from. `digest` is of its content."""

    path: str
    digest: str


@dataclass(frozen=True, slots=True)
class RowResult:
    """One go at one row. `digest` is of the row, and `asked` of the part that made its question.

    `pictures` are the ids of the question's images. `tools` counts calls by name, and `models` are
    all that really ran. `trace` is where the events are in the store. `files` is None in a
    result that was stored before they were recorded.
    """

    id: str
    repeat: int
    digest: str
    status: RowStatus
    prediction: str = ""
    error: str | None = None
    value: Any = None
    artefact: str | None = None
    question: str = ""
    gold: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    pictures: list[str] = field(default_factory=list)
    seconds: float = 0.0
    usage: UsageByModel = field(default_factory=dict)
    tools: dict[str, int] = field(default_factory=dict)
    models: list[str] = field(default_factory=list)
    strategy: str = ""
    degradations: dict[str, str] = field(default_factory=dict)
    detections: list[Json] = field(default_factory=list)
    team: Json = field(default_factory=dict)
    trace: tuple[int, int] | None = None
    asked: str = ""
    files: list[InputFile] | None = None
    downloads: list[str] = field(default_factory=list)
    """The content ids of the question's pictures and videos, if any came from a URL."""

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        files = stored.get("files") and [
            InputFile(**_known_fields(InputFile, f)) for f in stored["files"]
        ]
        return cls(
            **_known_fields(cls, stored | {"usage": _usage_from_json(stored), "files": files})
        )

    @property
    def key(self) -> RowKey:
        return RowKey(self.id, self.repeat)

    @property
    def failed(self) -> bool:
        return self.status != "answered"

    @property
    def has_answer(self) -> bool:
        """A row that reached a limit may still have something to score."""
        return not self.failed or bool(self.prediction or self.artefact or self.detections)

    @property
    def attempt(self) -> Attempt:
        return Attempt(self.prediction, self.artefact, self.detections)

    @property
    def exported_prediction(self) -> str:
        """The prediction as OpenVLHarness's files have it, where a sentence marks a failure."""
        if self.prediction or not self.failed:
            return self.prediction
        return OUT_OF_ROUNDS_MESSAGE if self.status == "limit" else NO_RESPONSE_MESSAGE


@dataclass(frozen=True, slots=True)
class RowVerdict:
    """A grade. It holds for as long as the row, the answer and the scorer have that `fingerprint`.

    If `unjudged`, the judge or scorer failed: the row counts as wrong, and is tried again later.
    """

    id: str
    repeat: int
    fingerprint: str
    grade: Grade
    unjudged: bool = False
    usage: UsageByModel = field(default_factory=dict)

    @classmethod
    def withdrawn(cls, key: RowKey) -> Self:
        """Takes the place of a verdict that no longer holds."""
        return cls(key.id, key.repeat, "", Grade(None))

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        grade = Grade(**_known_fields(Grade, stored["grade"]))
        return cls(
            **_known_fields(cls, stored | {"grade": grade, "usage": _usage_from_json(stored)})
        )

    @property
    def key(self) -> RowKey:
        return RowKey(self.id, self.repeat)


def usage_by_model(events: Iterable[TrajectoryEvent]) -> UsageByModel:
    spent: UsageByModel = {}
    for event in events:
        if isinstance(reply := event.body, ModelReplied):
            add_usage(spent, {reply.model: {reply.role: reply.usage}})
    return spent


def add_usage(total: UsageByModel, more: UsageByModel) -> None:
    for model, roles in more.items():
        known = total.setdefault(model, {})
        for role, usage in roles.items():
            known[role] = known[role] + usage if role in known else usage


def total_usage(spent: UsageByModel) -> ModelUsage:
    return sum((usage for roles in spent.values() for usage in roles.values()), ModelUsage())


def count_names(names: Iterable[str]) -> dict[str, int]:
    """The commonest first."""
    return dict(Counter(names).most_common())


def _known_fields(kind: Any, stored: Json) -> Json:
    return {each.name: stored[each.name] for each in fields(kind) if each.name in stored}


def _usage_from_json(stored: Json) -> UsageByModel:
    return {
        model: {
            role: ModelUsage(**_known_fields(ModelUsage, usage)) for role, usage in roles.items()
        }
        for model, roles in stored.get("usage", {}).items()
    }


# MERGED The lossless record of one data set within a run. All else in its folder is a view of this.
# MERGED
# MERGED `store/` holds `about.json` (the format version and what the rows were run with), `ids.json` (the
# MERGED chosen rows, in order), three journals, and `pictures/`. In a journal, a key's last line counts.


STORE_VERSION = 1


class RowIndexEntry(NamedTuple):
    place: LineSpan
    status: str
    digest: str


class ResultStore:
    """`folder` is the data set's. Opening reads only `about`; `refresh` reads what is new."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.store_folder = folder / "store"
        self.image_folder = self.store_folder / "pictures"
        self.about: Json = read_versioned(self.store_folder / "about.json", STORE_VERSION)
        self.rows = Journal(self.store_folder / "rows.jsonl")
        self.grades = Journal(self.store_folder / "grades.jsonl")
        self._events = Journal(self.store_folder / "events.jsonl")
        self.entries: dict[RowKey, RowIndexEntry] = {}
        self._last_readable: dict[RowKey, LineSpan] = {}
        self._verdicts: dict[RowKey, LineSpan] = {}
        self._rows_read = self._grades_read = 0

    @classmethod
    def create(cls, folder: Path, about: Json, ids: Sequence[str]) -> Self:
        write_atomically(folder / "store" / "ids.json", to_json(list(ids)))
        write_versioned(folder / "store" / "about.json", about, STORE_VERSION)
        return cls(folder)

    def update(self, about: Json, ids: Sequence[str]) -> None:
        """Follow a data set that has gained or lost rows. Lost rows stay in the journals."""
        if list(ids) != self.ids():
            write_atomically(self.store_folder / "ids.json", to_json(list(ids)))
        if about != self.about:
            write_versioned(self.store_folder / "about.json", about, STORE_VERSION)
            self.about = about

    @staticmethod
    def exists_in(folder: Path) -> bool:
        return (folder / "store" / "about.json").is_file()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for journal in (self.rows, self.grades, self._events):
            journal.close()

    def ids(self) -> list[str]:
        return list(_read_json(self.store_folder / "ids.json"))

    def keys(self) -> list[RowKey]:
        """Of all that is to be run: one repeat after another, each in the data set's order."""
        ids = self.ids()
        return [RowKey(id, repeat) for repeat in range(self.about["repeats"]) for id in ids]

    def refresh(self) -> Self:
        for place, line in self.rows.lines(self._rows_read):
            key = RowKey(line["id"], line["repeat"])
            self.entries[key] = RowIndexEntry(place, line["status"], line["digest"])
            if line["status"] != "bad_row":
                self._last_readable[key] = place
            self._rows_read = sum(place)
        for place, line in self.grades.lines(self._grades_read):
            self._verdicts[RowKey(line["id"], line["repeat"])] = place
            self._grades_read = sum(place)
        return self

    def result(self, key: RowKey) -> RowResult | None:
        entry = self.entries.get(key)
        return RowResult.from_json(parse_json(self.rows.read(entry.place))) if entry else None

    def last_readable(self, key: RowKey) -> RowResult | None:
        """The row's last result from a time when its files could be read, as of `refresh`."""
        place = self._last_readable.get(key)
        return RowResult.from_json(parse_json(self.rows.read(place))) if place else None

    def verdict(self, key: RowKey) -> RowVerdict | None:
        place = self._verdicts.get(key)
        return RowVerdict.from_json(parse_json(self.grades.read(place))) if place else None

    def results(self) -> Iterator[tuple[RowResult, RowVerdict | None]]:
        """The finished rows in the order of `keys`."""
        for key in self.keys():
            if result := self.result(key):
                yield result, self.verdict(key)

    def trajectory(self, result: RowResult) -> Trajectory:
        """Its events. The files in `pictures` are named by the ids of their images."""
        if result.trace is None:
            return Trajectory()
        return Trajectory.from_json(self._events.read(result.trace))

    def add(self, result: RowResult, events: bytes) -> None:
        """The row is on disk when this returns, so call it off the event loop."""
        self.rewrite_result(replace(result, trace=self._events.append(events)), durable=True)

    def rewrite_result(self, result: RowResult, *, durable: bool = False) -> None:
        """Write a stored result again, with what has been edited in its row since."""
        place = self.rows.append(to_json(result), durable=durable)
        self.entries[result.key] = RowIndexEntry(place, result.status, result.digest)

    def all_usage(self) -> Iterator[UsageByModel]:
        """Of every go at a row and every verdict, also those that later ones have replaced."""
        counted = set()
        for _, line in self.rows.lines():
            if (trace := str(line.get("trace"))) not in counted:  # a restated row cost nothing
                counted.add(trace)
                yield RowResult.from_json(line).usage
        for _, line in self.grades.lines():
            # The usage has the calls' times, so only a moved row's verdict repeats another's.
            if (grading := str((line.get("fingerprint"), line.get("usage")))) not in counted:
                counted.add(grading)
                yield RowVerdict.from_json(line).usage

    def add_verdict(self, verdict: RowVerdict) -> None:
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


@dataclass(frozen=True)
class RowRun:
    """There is no `question` if the row could not be read, and no `answer` after a crash."""

    result: RowResult
    question: Question | None = None
    answer: Answer | None = None
