"""What is kept of a rollout. This is a stored format: a field may be added with a default."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from pydantic import TypeAdapter

from openvlharness.agents.dialogue import SOLVER
from openvlharness.base.text import Json, clipped
from openvlharness.evaluation.results import Spending
from openvlharness.optimizers.ledger import Outcome
from openvlharness.teams.record import messages
from openvlharness.trajectory.events import CodeRan, Event, TeamFormed, ToolCalled, ToolReturned
from openvlharness.trajectory.record import bodies

KEPT_OF_A_TOOL_CALL = 2000  # characters, of its arguments and of its result


@dataclass(frozen=True)
class Said:
    """`source` is the role, which replicas share. `to` are the members that read it."""

    source: str
    member: str
    content: str
    to: tuple[str, ...] = ()


@dataclass(frozen=True)
class ToolEvent:
    source: str
    member: str
    name: str
    arguments: str
    result: str


@dataclass(frozen=True)
class Feedback:
    """`feedback` is the scorer's explanation, and `answer_status` is the row's in an evaluation."""

    feedback: str = ""
    expected: str = ""
    answer_status: str = "answered"
    degradations: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Record:
    """One try at one row. `usage` is the solver's, and `judge_usage` the scorer's."""

    example_id: str
    status: Outcome
    score: float
    final_output: str = ""
    messages: tuple[Said, ...] = ()
    tool_events: tuple[ToolEvent, ...] = ()
    usage: Spending = field(default_factory=dict)
    judge_usage: Spending = field(default_factory=dict)
    request_seed: int = 0
    latency_seconds: float = 0.0
    error: str | None = None
    metadata: Feedback = field(default_factory=Feedback)

    @property
    def usable(self) -> bool:
        return self.status != "infrastructure_failure"

    @property
    def was_asked(self) -> bool:
        """False if the row could not be read, or the model turned the request down."""
        return self.metadata.answer_status not in ("rejected", "bad_row")

    def said_by(self, role: str) -> list[str]:
        return [said.content for said in self.messages if said.source == role and said.content]


_RECORD = TypeAdapter(Record)


def read_record(stored: Json) -> Record:
    return _RECORD.validate_python(stored)


def mean_score(records: Sequence[Record]) -> float:
    return fmean(record.score for record in records) if records else 0.0


def said_in(events: Sequence[Event]) -> tuple[Said, ...]:
    """Members that work at once are put in their seats' order, whoever was quicker."""
    said = [Said(each.role, each.member, each.text, each.to) for each in messages(events)]
    if not (teams := bodies(events, TeamFormed)):
        return tuple(said)
    seats = [seat.name for seat in teams[0].members]
    if teams[0].topology == "centralized":
        if len(said) > len(seats) or any(each.member == seats[0] for each in said[:-1]):
            return tuple(said)  # they took turns
        seats.append(seats.pop(0))
    turns: Counter[str] = Counter()

    def place(each: Said) -> tuple[int, int]:
        turns[each.member] += 1
        return turns[each.member], seats.index(each.member)

    return tuple(sorted(said, key=place))


def tool_events_in(events: Sequence[Event]) -> tuple[ToolEvent, ...]:
    """Member by member, each in its own order."""
    seats = [seat for team in bodies(events, TeamFormed)[:1] for seat in team.members]
    roles = {seat.name: seat.role for seat in seats} or {SOLVER: SOLVER}
    found = [
        ToolEvent(roles[member], member, name, *(clipped(t, KEPT_OF_A_TOOL_CALL) for t in texts))
        for event, name, *texts in _calls(events)
        if (member := event.member[0] if event.member else SOLVER) in roles
    ]
    return tuple(sorted(found, key=lambda each: list(roles).index(each.member)))


def _calls(events: Sequence[Event]) -> Iterator[tuple[Event, str, str, str]]:
    results = {e.parent: e.body for e in events if isinstance(e.body, ToolReturned)}
    for event in events:
        if isinstance(body := event.body, ToolCalled):
            result = results[event.id].text if event.id in results else ""
            yield event, body.call.name, body.call.raw or str(body.call.arguments), result
        elif isinstance(body, CodeRan) and event.parent not in results:
            yield event, "python", body.code, body.error or body.output
