"""The `Benchmark` and `Scorer` base classes, and the types that they exchange."""

from __future__ import annotations

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, Self, TypeVar

import platformdirs

from openvlharness.agents.types import Question
from openvlharness.base.errors import OvlError
from openvlharness.base.settings import ConfigSection
from openvlharness.base.text import Json
from openvlharness.benchmarks.metrics import mean_percent
from openvlharness.benchmarks.rows import Row, row_has_value
from openvlharness.config.validation import validate_as
from openvlharness.media.image import Image
from openvlharness.media.sources import MediaSource, load_images
from openvlharness.runtime import Runtime
from openvlharness.trajectory.events import ProgressUpdated

T = TypeVar("T")

DEFAULT_MEDIA_COLUMNS = ("image_path", "image", "video")


class UnjudgedError(OvlError):
    """The judge gave no usable verdict. The row counts as unjudged, and is retried on resume."""


class JudgeClient(Protocol):
    """The LLM judge, as a scorer calls it."""

    async def ask(self, prompt: str, read: Callable[[str], T | None], *, tries: int = 3) -> T:
        """Send `prompt` to the judge and return the reply as parsed by `read`.

        A reply that `read` parses as None is retried. Raises `UnjudgedError` if all `tries` fail.
        """
        ...


def data_folder() -> Path:
    """The default directory for datasets: `$LMUData`, or else one in the user's cache."""
    if configured := os.environ.get("LMUData", "").strip():  # noqa: SIM112  VLMEvalKit's spelling
        return Path(configured).expanduser()
    return platformdirs.user_cache_path("openvlharness") / "data"


@dataclass(frozen=True)
class BenchmarkResources:
    """The services and permissions that a run passes to its benchmark and scorer."""

    runtime: Runtime
    """The shared HTTP client, image cache, model weights and sandbox."""
    folder: Path = field(default_factory=data_folder)
    """The directory where datasets are stored."""
    judge: JudgeClient | None = None
    """The LLM judge, if one is configured."""
    allow_code: bool = False
    """Whether code from a dataset or a prediction may run in the sandbox."""
    unconfined_code: bool = False
    """Whether such code runs without the sandbox's confinement."""
    report: Callable[[ProgressUpdated], object] = lambda _: None
    """Callback for download progress. It may be called from any thread."""

    async def pictures(self, source: MediaSource) -> list[Image]:
        """Load a path, URL, bytes or Pillow image as images. A document gives one per page."""
        return await load_images(source, self.runtime.pixel_cache)


@dataclass(frozen=True)
class Attempt:
    """A solver's answer to one row, as a scorer receives it."""

    text: str
    """The final answer. Empty if the solver gave none."""
    artefact: str | None = None
    """What the solver produced with the question's tools, such as a patch. None if nothing."""
    detections: Sequence[Json] | None = None
    """The detector's results, as in `generate()`'s `tool_detections`. None if not recorded."""


@dataclass(frozen=True)
class Grade:
    """A scorer's result for one row."""

    score: float | None
    """From 0 to 1, or None if the row has no score of its own."""
    explanation: str = ""
    """The reason for the score. People read it, and prompt optimizers use it as feedback."""
    read: str | None = None
    """The answer as the scorer parsed it from the reply."""
    details: Json = field(default_factory=dict)
    """JSON for `Scorer.summarise`. Its scalar values also go in the per-row table."""
    proxy: float | None = None
    """A per-row stand-in from 0 to 1 for a metric that needs all rows, such as AP."""

    @property
    def effective_score(self) -> float | None:
        """The score, or else its proxy. Comparisons and optimizers use this value."""
        return self.proxy if self.score is None else self.score


@dataclass(frozen=True)
class GradedRow:
    """A dataset row with the solver's answer to it and that answer's grade."""

    row: Row
    attempt: Attempt
    grade: Grade


@dataclass(frozen=True)
class AggregateScore:
    """A scorer's result over many rows."""

    score: float | None
    """The headline score from 0 to 100, or None if no row could be scored."""
    metrics: Json = field(default_factory=dict)
    """Secondary metrics by name."""


class Scorer(ABC):
    """Base class for scorers, which grade answers row by row and then aggregate the grades.

    A subclass implements `grade`. The headline score is the mean grade, unless it overrides
    `summarise`.
    """

    id: str
    """The name stored with each grade. Defaults to the class name; set it to allow renaming."""
    metric: str = "accuracy"
    """The name of the headline score in reports."""
    judge: Literal["never", "optional", "required"] = "never"
    """Whether `grade` uses `resources.judge`. With "optional", it does if one is configured."""
    runs_code: bool = False
    """Whether grading runs code, which the user must then allow with `--allow-code`."""
    identity: str = ""
    """A version or fingerprint of the grading rules. Changing it, or `id`, regrades stored runs."""

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if "id" not in vars(cls):
            cls.id = cls.__qualname__

    @abstractmethod
    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        """Grade one answer. A wrong or malformed answer gets a low score, never an exception.

        Args:
            row: The dataset row, with its gold answer.
            attempt: The solver's answer.
            resources: The run's judge, sandbox and data directory.

        Raises:
            InputError: If the row has no usable gold answer.
        """

    def summarise(self, graded: Sequence[GradedRow]) -> AggregateScore:
        """Aggregate grades into the headline score and secondary metrics.

        Args:
            graded: All rows of a run, or one breakdown group. An unjudged row has a score of 0 and
                no details.
        """
        score = mean_percent(item.grade.score for item in graded)
        return AggregateScore(score, self.secondary_metrics(graded))

    def secondary_metrics(self, graded: Sequence[GradedRow]) -> Json:
        """Metrics by name that the default `summarise` reports beside the mean score."""
        return {}

    def files(self, graded: Sequence[GradedRow], model: str) -> Mapping[str, bytes]:
        """Extra files to write to the run's directory, as contents by file name.

        Args:
            graded: All graded rows of the run.
            model: The evaluated model's name, for use in file names.
        """
        return {}


class Benchmark(ABC):
    """Base class for benchmarks: a dataset, a way to turn its rows into questions, and a scorer.

    A subclass sets `name` and `scorer`, and implements `rows` and `question`. Constructing one must
    not read or download anything.
    """

    name: str
    """The benchmark's name in commands, reports and run directories."""
    about: str = ""
    """A one-line description, shown by `ovl list benchmarks`."""
    columns: Sequence[str] = ()
    """The columns by which the score is broken down."""
    lazy_columns: Collection[str] = ("image",)
    """The columns whose cells may be too large to hold in memory or to store with a run."""
    split: str | None = None
    """The split that is evaluated by default, or None for all rows."""
    identity: str = ""
    """A fingerprint of anything that changes the questions, other than the rows and settings."""
    notices: Sequence[str] = ()
    """Messages for the user about the data, available once `rows` has run."""
    published: Mapping[str, Mapping[str, float]] = {}
    """A paper's scores, by preset name and then by "base" or "harness"."""

    Settings: ClassVar[type[ConfigSection]] = ConfigSection
    """The schema of the benchmark's own settings, which `--set` fills."""

    @cached_property
    def settings(self) -> Any:
        """The current values of `Settings`. They are part of a run's identity."""
        return self.Settings()

    def with_settings(self, values: Mapping[str, object]) -> Self:
        """Return a copy with updated settings, ignoring keys that this benchmark does not have."""
        known = {key: value for key, value in values.items() if key in self.Settings.model_fields}
        updated = copy.copy(self)
        updated.settings = validate_as(self.Settings, self.settings.model_dump() | known)
        return updated

    @property
    @abstractmethod
    def scorer(self) -> Scorer | None:
        """The scorer, or None if there are no gold answers and a run only predicts."""

    @abstractmethod
    async def rows(self, resources: BenchmarkResources) -> Sequence[Row]:
        """Load all rows, in order and with distinct ids, downloading any missing files.

        Args:
            resources: The data directory and the callback for download progress.
        """

    @abstractmethod
    async def question(self, row: Row, resources: BenchmarkResources) -> Question:
        """Build the question that the solver gets for a row. It must not hold the gold answer.

        Args:
            row: One of the rows that `rows` returned.
            resources: The run's services; `resources.pictures` loads images.

        Raises:
            InputError: If the row is damaged. Only that row fails.
        """

    @property
    def defaults(self) -> Json:
        """Default configuration, such as web tools or a frame rate. The user's own overrides it."""
        return {}

    def check(self, resources: BenchmarkResources) -> None:  # noqa: B027
        """Raise `ConfigError`, before any model is called, if the benchmark cannot run here."""

    def normalize_row(self, row: Row, position: int) -> Row:
        """Give a row of a predictions file the id and derived cells that `rows` would give it."""
        return row

    def input_cells(self, row: Row) -> Row:
        """The cells that a row's question is built from. Editing others keeps an answer valid."""
        return row

    def input_files(self, row: Row) -> Sequence[Path] | None:
        """The files that a row's question is read from. May block.

        None means that they are unknown until `question` runs; the files of its images and videos
        are then recorded.
        """
        return None

    def has_urls(self, row: Row) -> bool:
        """Whether a row's media come from URLs, which resuming checks for changes. May block."""
        return False

    def gold(self, row: Row) -> str:
        """A row's gold answer as readable text."""
        return row.text("answer")

    def labels(self, row: Row) -> Mapping[str, str]:
        """A row's value in each breakdown column. `--category` matches any of these values."""
        return {column: value for column in self.columns if (value := row.text(column))}

    def has_media(self, row: Row) -> bool:
        """Whether a row's question includes an image or a video."""
        return any(row_has_value(row, column) for column in DEFAULT_MEDIA_COLUMNS)

    def group(self, row: Row) -> str:
        """A row's sampling group. Rows of one group are sampled together or not at all."""
        return row.id

    def splits(self, rows: Sequence[Row]) -> Mapping[str, Sequence[str]]:
        """The row ids of the fixed "train", "validation" and "test" splits, if there are any."""
        return {}
