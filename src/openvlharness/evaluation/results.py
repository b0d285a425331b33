"""What is kept of a row. These are stored formats: a field may be added with a default."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, Self

from openvlharness.api.generation import NO_RESPONSE, OUT_OF_ROUNDS
from openvlharness.base.text import Json
from openvlharness.benchmarks.scoring import Attempt, Grade
from openvlharness.trajectory.events import Event, ModelReplied, Status, Usage

RowStatus = Status | Literal["bad_row", "crashed"]
Spending = dict[str, dict[str, Usage]]
"""By model, and then by the role that it played."""


class Key(NamedTuple):
    id: str
    repeat: int = 0


@dataclass(frozen=True, slots=True)
class InputFile:
    """A file or folder of frames that a question was read from. `digest` is of its content."""

    path: str
    digest: str


@dataclass(frozen=True, slots=True)
class Result:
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
    usage: Spending = field(default_factory=dict)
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
        files = stored.get("files") and [InputFile(**_known(InputFile, f)) for f in stored["files"]]
        return cls(**_known(cls, stored | {"usage": _spending(stored), "files": files}))

    @property
    def key(self) -> Key:
        return Key(self.id, self.repeat)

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
    def exported(self) -> str:
        """The prediction as OpenVLHarness's files have it, where a sentence marks a failure."""
        if self.prediction or not self.failed:
            return self.prediction
        return OUT_OF_ROUNDS if self.status == "limit" else NO_RESPONSE


@dataclass(frozen=True, slots=True)
class Verdict:
    """A grade. It holds for as long as the row, the answer and the scorer have that `fingerprint`.

    If `unjudged`, the judge or scorer failed: the row counts as wrong, and is tried again later.
    """

    id: str
    repeat: int
    fingerprint: str
    grade: Grade
    unjudged: bool = False
    usage: Spending = field(default_factory=dict)

    @classmethod
    def withdrawn(cls, key: Key) -> Self:
        """Takes the place of a verdict that no longer holds."""
        return cls(key.id, key.repeat, "", Grade(None))

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        grade = Grade(**_known(Grade, stored["grade"]))
        return cls(**_known(cls, stored | {"grade": grade, "usage": _spending(stored)}))

    @property
    def key(self) -> Key:
        return Key(self.id, self.repeat)


def spending(events: Iterable[Event]) -> Spending:
    spent: Spending = {}
    for event in events:
        if isinstance(reply := event.body, ModelReplied):
            add_spending(spent, {reply.model: {reply.role: reply.usage}})
    return spent


def add_spending(total: Spending, more: Spending) -> None:
    for model, roles in more.items():
        known = total.setdefault(model, {})
        for role, usage in roles.items():
            known[role] = known[role] + usage if role in known else usage


def total_usage(spent: Spending) -> Usage:
    return sum((usage for roles in spent.values() for usage in roles.values()), Usage())


def counts(names: Iterable[str]) -> dict[str, int]:
    """The commonest first."""
    return dict(Counter(names).most_common())


def _known(kind: Any, stored: Json) -> Json:
    return {each.name: stored[each.name] for each in fields(kind) if each.name in stored}


def _spending(stored: Json) -> Spending:
    return {
        model: {role: Usage(**_known(Usage, usage)) for role, usage in roles.items()}
        for model, roles in stored.get("usage", {}).items()
    }
