"""The lossless, versioned record of one dataset in a run. All its other files derive from it.

`store/` holds `about.json` (the format version and the settings), `ids.json` (the selected rows, in
order), `pictures/`, and append-only journals of results, verdicts and events. In a journal, the
last line for a key wins. A stored field may be added only with a default.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar, cast

import orjson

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
from openvlharness.trajectory.sources import Basis

STORE_VERSION = 1
T = TypeVar("T")

RowStatus = AnswerStatus | Literal["bad_row", "crashed"]
UsageByModel = dict[str, dict[str, ModelUsage]]
"""Token usage, keyed by model and then by the role that the model played."""


def is_failure(status: str, basis: str | None) -> bool:
    """Whether a row failed. Finding that the answer is not in the input is no failure."""
    return status != "answered" and basis != "not_found"


class RowKey(NamedTuple):
    """Identifies one repeat of one row within a dataset."""

    id: str
    repeat: int = 0


@dataclass(frozen=True, slots=True)
class InputFile:
    """A file, or a folder of video frames, that a question was read from, with its content hash."""

    path: str
    digest: str


@dataclass(frozen=True, slots=True, kw_only=True)
class RowResult:
    """The stored outcome of inference on one repeat of one row. Its fields are JSON keys."""

    id: str
    repeat: int
    digest: str
    """The hash of the whole row, including its gold answer."""
    status: RowStatus
    prediction: str = ""
    error: str | None = None
    value: Any = None
    """The parsed answer, if the question asked for structured output."""
    artefact: str | None = None
    question: str = ""
    gold: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    """The row's value in each column that scores are broken down by."""
    pictures: list[str] = field(default_factory=list)
    """The ids of the question's images."""
    seconds: float = 0.0
    usage: UsageByModel = field(default_factory=dict)
    tools: dict[str, int] = field(default_factory=dict)
    """The number of calls of each tool."""
    models: list[str] = field(default_factory=list)
    """Every model that ran, including those behind tools."""
    strategy: str = ""
    degradations: dict[str, str] = field(default_factory=dict)
    """The first warning of each kind that the answer carried."""
    detections: list[Json] = field(default_factory=list)
    team: Json = field(default_factory=dict)
    trace: tuple[int, int] | None = None
    """The offset and length of the row's trajectory in the events journal."""
    asked: str = ""
    """The hash of only those cells that the question is built from."""
    files: list[InputFile] | None = None
    """The question's input files. None in results from version 0.1.0."""
    downloads: list[str] = field(default_factory=list)
    """The content ids of the question's images and videos, if any came from a URL."""
    basis: Basis = "unchecked"
    sources: list[Json] = field(default_factory=list)
    fields: Json = field(default_factory=dict)
    """The `basis` and `sources` of each field of a typed answer."""

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        files = stored.get("files") and [_from_fields(InputFile, f) for f in stored["files"]]
        return _from_fields(cls, stored | {"usage": _usage_from_json(stored), "files": files})

    @property
    def key(self) -> RowKey:
        return RowKey(self.id, self.repeat)

    @property
    def failed(self) -> bool:
        return is_failure(self.status, self.basis)

    @property
    def has_answer(self) -> bool:
        """Whether there is anything to score. A row that hit a limit may have a partial answer."""
        return not self.failed or bool(self.prediction or self.artefact or self.detections)

    @property
    def attempt(self) -> Attempt:
        return Attempt(self.prediction, self.artefact, self.detections)

    @property
    def exported_prediction(self) -> str:
        """The prediction in upstream OpenVLHarness's file format, where a fixed sentence marks a
        failure.
        """
        if self.prediction or not self.failed:
            return self.prediction
        return OUT_OF_ROUNDS_MESSAGE if self.status == "limit" else NO_RESPONSE_MESSAGE


@dataclass(frozen=True, slots=True, kw_only=True)
class RowVerdict:
    """The stored grade of one repeat of one row. Its fields are JSON keys."""

    id: str
    repeat: int
    fingerprint: str
    """A hash of the row, the answer and the scorer. The verdict is valid while it is unchanged."""
    grade: Grade
    unjudged: bool = False
    """The judge or the scorer failed. The row counts as wrong, and a resume grades it again."""
    usage: UsageByModel = field(default_factory=dict)

    @classmethod
    def withdrawn(cls, key: RowKey) -> Self:
        """A tombstone that cancels a row's earlier verdict in the append-only journal."""
        return cls(id=key.id, repeat=key.repeat, fingerprint="", grade=Grade(None))

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        grade = _from_fields(Grade, stored["grade"])
        return _from_fields(cls, stored | {"grade": grade, "usage": _usage_from_json(stored)})

    @property
    def key(self) -> RowKey:
        return RowKey(self.id, self.repeat)

    @property
    def score(self) -> float | None:
        """The row's effective score, or None if it could not be graded."""
        return None if self.unjudged else self.grade.effective_score


def usage_by_model(events: Iterable[TrajectoryEvent]) -> UsageByModel:
    """Sum the token usage of the model replies in a trajectory."""
    total: UsageByModel = {}
    for event in events:
        if isinstance(reply := event.body, ModelReplied):
            add_usage(total, {reply.model: {reply.role: reply.usage}})
    return total


def add_usage(total: UsageByModel, more: UsageByModel) -> None:
    """Add the usage in `more` to `total`, in place."""
    for model, roles in more.items():
        by_role = total.setdefault(model, {})
        for role, usage in roles.items():
            by_role[role] = by_role[role] + usage if role in by_role else usage


def total_usage(total: UsageByModel) -> ModelUsage:
    return sum((usage for roles in total.values() for usage in roles.values()), ModelUsage())


def _from_fields(kind: type[T], stored: Json) -> T:
    """Build a dataclass from its stored fields. Keys from later versions are dropped."""
    names = [each.name for each in fields(cast(Any, kind))]
    return kind(**{name: stored[name] for name in names if name in stored})


def _usage_from_json(stored: Json) -> UsageByModel:
    return {
        model: {role: _from_fields(ModelUsage, usage) for role, usage in roles.items()}
        for model, roles in stored.get("usage", {}).items()
    }


class ResultStore:
    """Reads and appends the results, verdicts and trajectories in one dataset's folder.

    The constructor reads only `about`, the dataset's metadata. `refresh` indexes the journal lines
    that were added since its last call, so a live run can be followed.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.store_folder = folder / "store"
        self.image_folder = self.store_folder / "pictures"
        self.about: Json = read_versioned(self.store_folder / "about.json", STORE_VERSION)
        self.rows = Journal(self.store_folder / "rows.jsonl")
        self.grades = Journal(self.store_folder / "grades.jsonl")
        self._events = Journal(self.store_folder / "events.jsonl")
        self.entries: dict[RowKey, LineSpan] = {}  # where each row's latest result is
        self._last_readable: dict[RowKey, LineSpan] = {}
        self._verdicts: dict[RowKey, LineSpan] = {}
        self._rows_read = self._grades_read = 0

    @classmethod
    def create(cls, folder: Path, about: Json, ids: Sequence[str]) -> Self:
        write_atomically(folder / "store" / "ids.json", to_json(list(ids)))
        write_versioned(folder / "store" / "about.json", about, STORE_VERSION)
        return cls(folder)

    def update(self, about: Json, ids: Sequence[str]) -> None:
        """Replace the metadata and the selected ids. Removed rows stay in the journals."""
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
        """The keys of all rows to run, ordered by repeat and then as in the dataset."""
        ids = self.ids()
        return [RowKey(id, repeat) for repeat in range(self.about["repeats"]) for id in ids]

    def refresh(self) -> Self:
        for span, line in self.rows.lines(self._rows_read):
            key = RowKey(line["id"], line["repeat"])
            self.entries[key] = span
            if line["status"] != "bad_row":
                self._last_readable[key] = span
            self._rows_read = sum(span)
        for span, line in self.grades.lines(self._grades_read):
            self._verdicts[RowKey(line["id"], line["repeat"])] = span
            self._grades_read = sum(span)
        return self

    def result(self, key: RowKey) -> RowResult | None:
        return self.result_at(self.entries[key]) if key in self.entries else None

    def result_at(self, span: LineSpan) -> RowResult:
        return RowResult.from_json(parse_json(self.rows.read(span)))

    def last_readable(self, key: RowKey) -> RowResult | None:
        """A row's latest result whose input files could be read, as of the last `refresh`."""
        span = self._last_readable.get(key)
        return self.result_at(span) if span else None

    def verdict(self, key: RowKey) -> RowVerdict | None:
        span = self._verdicts.get(key)
        return RowVerdict.from_json(parse_json(self.grades.read(span))) if span else None

    def has_verdict(self, key: RowKey) -> bool:
        return key in self._verdicts

    def has_trajectories(self) -> bool:
        """Whether the events file reaches to the end of the last result's trajectory."""
        last = max(self.entries.values(), default=None)
        if not (trace := last and self.result_at(last).trace):
            return True
        return self._events.path.is_file() and self._events.path.stat().st_size >= sum(trace)

    def results(self) -> Iterator[tuple[RowResult, RowVerdict | None]]:
        """Each stored result with its verdict, in the order of `keys`."""
        for key in self.keys():
            if result := self.result(key):
                yield result, self.verdict(key)

    def trajectory(self, result: RowResult) -> Trajectory:
        """A result's trajectory. Its images are in `image_folder`, named by their ids."""
        if result.trace is None:
            return Trajectory()
        return Trajectory.from_json(self._events.read(result.trace))

    def add(self, result: RowResult, events: bytes) -> None:
        """Append a result and its trajectory, and sync the result to disk. Blocking."""
        self.rewrite_result(replace(result, trace=self._events.append(events)), durable=True)

    def rewrite_result(self, result: RowResult, *, durable: bool = False) -> None:
        """Append a new version of a stored result, which keeps its trajectory."""
        self.entries[result.key] = self.rows.append(to_json(result), durable=durable)

    def all_usage(self) -> Iterator[UsageByModel]:
        """The token usage of every result and verdict ever stored, including replaced ones."""
        counted = set()
        for _, line in self.rows.lines():
            if (trace := str(line.get("trace"))) not in counted:  # rewriting a result is free
                counted.add(trace)
                yield RowResult.from_json(line).usage
        for _, line in self.grades.lines():
            # Usage includes timings, so only the copied verdict of a moved row is a duplicate.
            if (grading := str((line.get("fingerprint"), line.get("usage")))) not in counted:
                counted.add(grading)
                yield RowVerdict.from_json(line).usage

    def add_verdict(self, verdict: RowVerdict) -> None:
        # No fsync: the line survives a killed process, and can be recomputed after a power cut.
        self._verdicts[verdict.key] = self.grades.append(to_json(verdict), durable=False)


def read_versioned(path: Path, newest: int) -> Json:
    """Read a JSON object, checking that its `format_version` is no later than `newest`."""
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
