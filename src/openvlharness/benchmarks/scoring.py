"""What a scorer is given, and what it gives back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from openvlharness.base.text import Json
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row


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
    def merit(self) -> float | None:
        """What comparisons and optimizers go by."""
        return self.proxy if self.score is None else self.score


@dataclass(frozen=True)
class Graded:
    row: Row
    attempt: Attempt
    grade: Grade


@dataclass(frozen=True)
class Scores:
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
    async def grade(self, row: Row, attempt: Attempt, resources: Resources) -> Grade:
        """No prediction makes this raise. A row that lacks its gold raises `InputError`."""

    def summarise(self, graded: Sequence[Graded]) -> Scores:
        """Also called on parts of a run. An unjudged row comes with a score of 0 and no details."""
        return Scores(percent(item.grade.score for item in graded))

    def files(self, graded: Sequence[Graded], model: str) -> Mapping[str, bytes]:
        """Files of this benchmark's own to put in a run's folder, by name."""
        return {}


def percent(scores: Iterable[float | None]) -> float | None:
    """The mean of those that are not None, from 0 to 100."""
    known = [score for score in scores if score is not None]
    return 100 * sum(known) / len(known) if known else None
