"""The `Benchmark` and `Scorer` base classes, and the types that they exchange."""

from __future__ import annotations

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, Self, TypeVar

import platformdirs

from openvlharness.agents.types import Question
from openvlharness.base.errors import OvlError
from openvlharness.base.settings import ConfigSection
from openvlharness.base.text import Json
from openvlharness.benchmarks.rows import Row, parse_list_cell
from openvlharness.config.validation import validate_as
from openvlharness.media.image import Image
from openvlharness.media.sources import MediaSource, load_images
from openvlharness.runtime import Runtime
from openvlharness.trajectory.events import ProgressUpdated

T = TypeVar("T")


class UnjudgedError(OvlError):
    """The judge gave no usable verdict. The row is counted apart, and asked about again later."""


class JudgeClient(Protocol):
    async def ask(
        self,
        prompt: str,
        read: Callable[[str], T | None],
        *,
        tries: int = 3,
        temperature: float = 0,
    ) -> T:
        """The first reply that `read` makes something of. Raises `UnjudgedError` if none is."""
        ...


def data_folder() -> Path:
    if named := os.environ.get("LMUData", "").strip():  # noqa: SIM112  VLMEvalKit's spelling
        return Path(named).expanduser()
    return platformdirs.user_cache_path("openvlharness") / "data"


@dataclass(frozen=True)
class BenchmarkResources:
    """Data sets are kept in `folder`. `report` takes the progress of downloads, from any thread.

    `allow_code` lets a data set's or a prediction's code run, always in `runtime`'s sandbox.
    """

    runtime: Runtime
    folder: Path = field(default_factory=data_folder)
    judge: JudgeClient | None = None
    allow_code: bool = False
    unconfined_code: bool = False
    report: Callable[[ProgressUpdated], object] = lambda _: None

    async def pictures(self, source: MediaSource) -> list[Image]:
        """A path, URL, bytes or Pillow image as parts of a question: one, or one for each page."""
        return await load_images(source, self.runtime.pixel_cache)


@dataclass(frozen=True)
class Attempt:
    """A solver's answer to a row. If it gave none, `text` is empty.

    `detections` are those of `generate()`'s `tool_detections`; None if nobody recorded any.
    """

    text: str
    artefact: str | None = None
    detections: Sequence[Json] | None = None


@dataclass(frozen=True)
class Grade:
    """`score` is from 0 to 1, or None if the row has none of its own.

    `explanation` says why, for people and for prompt optimizers. `read` is the answer as it was
    understood. `details` is JSON for `Scorer.summarise`; its plain values go in the per-row table.
    Where rows are scored only together, as boxes are, `proxy` says from 0 to 1 how this one went.
    """

    score: float | None
    explanation: str = ""
    read: str | None = None
    details: Json = field(default_factory=dict)
    proxy: float | None = None

    @property
    def effective_score(self) -> float | None:
        """What comparisons and optimizers go by."""
        return self.proxy if self.score is None else self.score


@dataclass(frozen=True)
class GradedRow:
    row: Row
    attempt: Attempt
    grade: Grade


@dataclass(frozen=True)
class AggregateScore:
    """The headline from 0 to 100, or None if no row could be scored, and other figures as JSON."""

    score: float | None
    metrics: Json = field(default_factory=dict)


class Scorer(ABC):
    """Grades rows one at a time, and then sums them up.

    With `judge` "optional", `Resources.judge` is used if there is one. If it `runs_code`, callers
    see to it that code is allowed. Stored grades are made again when `id` or `identity` changes.
    `id` defaults to the class's name; a class that sets it can be renamed.
    """

    id: str
    metric: str = "accuracy"
    judge: Literal["never", "optional", "required"] = "never"
    runs_code: bool = False
    identity: str = ""

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if "id" not in vars(cls):
            cls.id = cls.__qualname__

    @abstractmethod
    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        """No prediction makes this raise. A row that lacks its gold raises `InputError`."""

    def summarise(self, graded: Sequence[GradedRow]) -> AggregateScore:
        """Also called on parts of a run. An unjudged row comes with a score of 0 and no details."""
        return AggregateScore(mean_percent(item.grade.score for item in graded))

    def files(self, graded: Sequence[GradedRow], model: str) -> Mapping[str, bytes]:
        """Files of this benchmark's own to put in a run's folder, by name."""
        return {}


def mean_percent(scores: Iterable[float | None]) -> float | None:
    """The mean of those that are not None, from 0 to 100."""
    known = [score for score in scores if score is not None]
    return 100 * sum(known) / len(known) if known else None


DEFAULT_MEDIA_COLUMNS = ("image_path", "image", "video")


class Benchmark(ABC):
    """Making one reads and downloads nothing.

    `columns` are the breakdowns. `heavy` are the columns that are too large to hold or store.
    `split` is the one that is evaluated, if not all rows are. `published` has a paper's scores by
    preset name and then by "base" or "harness". `identity` is whatever changes its questions
    besides its rows and settings. `notices` are for the user, once `rows` has run.
    """

    name: str
    about: str = ""
    columns: Sequence[str] = ()
    lazy_columns: Collection[str] = ("image",)
    split: str | None = None
    identity: str = ""
    notices: Sequence[str] = ()
    published: Mapping[str, Mapping[str, float]] = {}

    Settings: ClassVar[type[ConfigSection]] = ConfigSection

    @cached_property
    def settings(self) -> Any:
        """An instance of `Settings`. They are part of a run's identity."""
        return self.Settings()

    def with_settings(self, values: Mapping[str, object]) -> Self:
        """A copy with those of `values` that are settings of this benchmark."""
        mine = {key: value for key, value in values.items() if key in self.Settings.model_fields}
        other = copy.copy(self)
        other.settings = validate_as(self.Settings, self.settings.model_dump() | mine)
        return other

    @property
    @abstractmethod
    def scorer(self) -> Scorer | None:
        """None if there are no gold answers, so that a run only predicts."""

    @abstractmethod
    async def rows(self, resources: BenchmarkResources) -> Sequence[Row]:
        """All of them in order, with distinct ids. Downloads what is missing."""

    @abstractmethod
    async def question(self, row: Row, resources: BenchmarkResources) -> Question:
        """Raises `InputError` if the row is damaged, which fails that row alone."""

    @property
    def defaults(self) -> Json:
        """Configuration that goes under the user's own: web tools, a team, a frame rate."""
        return {}

    def check(self, resources: BenchmarkResources) -> None:  # noqa: B027
        """Raise `ConfigError` before anything is spent if the rows cannot be asked here."""

    def normalize_row(self, row: Row, position: int) -> Row:
        """A row of a predictions file as `rows` would give it: with its id, at the least."""
        return row

    def input_cells(self, row: Row) -> Row:
        """The part of the row that its question is made of. Other edits leave an answer valid."""
        return row

    def input_files(self, row: Row) -> Sequence[Path] | None:
        """The files that the row's question is read from. It may block.

        None if only `question` can tell: those of its pictures and videos are then recorded.
        """
        return None

    def has_urls(self, row: Row) -> bool:
        """Whether the row's media come from URLs, which resuming then checks. It may block."""
        return False

    def gold(self, row: Row) -> str:
        """The right answer, for people to read."""
        return row.text("answer")

    def labels(self, row: Row) -> Mapping[str, str]:
        """The row's value for each breakdown. `--category` matches any of them."""
        return {column: value for column in self.columns if (value := row.text(column))}

    def has_media(self, row: Row) -> bool:
        return any(
            c in row.lazy_cells or parse_list_cell(row.cells.get(c)) for c in DEFAULT_MEDIA_COLUMNS
        )

    def group(self, row: Row) -> str:
        """Rows of one group are sampled together, or not at all."""
        return row.id

    def splits(self, rows: Sequence[Row]) -> Mapping[str, Sequence[str]]:
        """The fixed ids of "train", "validation" and "test", if it has them."""
        return {}
