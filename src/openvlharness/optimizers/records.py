"""The stored records of a job: prompt bundles and rollouts. A field may be added only with a
default.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Literal

from pydantic import TypeAdapter

from openvlharness.agents.strategy import SOLVER_ROLE
from openvlharness.base.text import Json, json_hash, truncate_middle
from openvlharness.evaluation.store import UsageByModel
from openvlharness.teams.record import team_messages
from openvlharness.trajectory.events import (
    CodeExecuted,
    TeamFormed,
    ToolCalled,
    ToolReturned,
    TrajectoryEvent,
    events_of_type,
)


@dataclass(frozen=True)
class PromptBundle:
    """Demonstrations are part of a prompt's text, so equal prompts are always equal bundles."""

    roles: Mapping[str, str]

    @classmethod
    def from_json(cls, stored: Json) -> PromptBundle:
        return cls(dict(stored["roles"]))

    def __getitem__(self, role: str) -> str:
        return self.roles[role]

    def __or__(self, prompts: Mapping[str, str]) -> PromptBundle:
        return PromptBundle({**self.roles, **prompts})

    @cached_property
    def sha256(self) -> str:
        return json_hash(self._content)

    def as_json(self) -> Json:
        return {**self._content, "bundle_sha256": self.sha256}

    def can_replace(self, seed: PromptBundle) -> bool:
        return self.roles.keys() == seed.roles.keys() and all(map(str.strip, self.roles.values()))

    @property
    def _content(self) -> Json:
        return {"roles": dict(self.roles), "demos": [], "metadata": {}}


RolloutStatus = Literal["success", "semantic_failure", "infrastructure_failure"]


MAX_TOOL_EVENT_CHARS = 2000  # characters, of its arguments and of its result


@dataclass(frozen=True)
class RolloutMessage:
    """`source` is the role, which replicas share. `to` are the members that read it."""

    source: str
    member: str
    content: str
    to: tuple[str, ...] = ()


@dataclass(frozen=True)
class RolloutToolCall:
    source: str
    member: str
    name: str
    arguments: str
    result: str


@dataclass(frozen=True)
class RolloutFeedback:
    """`feedback` is the scorer's explanation, and `answer_status` is the row's in an evaluation."""

    feedback: str = ""
    expected: str = ""
    answer_status: str = "answered"
    degradations: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class RolloutRecord:
    """One try at one row. `usage` is the solver's, and `judge_usage` the scorer's."""

    example_id: str
    status: RolloutStatus
    score: float
    final_output: str = ""
    messages: tuple[RolloutMessage, ...] = ()
    tool_events: tuple[RolloutToolCall, ...] = ()
    usage: UsageByModel = field(default_factory=dict)
    judge_usage: UsageByModel = field(default_factory=dict)
    request_seed: int = 0
    latency_seconds: float = 0.0
    error: str | None = None
    metadata: RolloutFeedback = field(default_factory=RolloutFeedback)

    @property
    def usable(self) -> bool:
        return self.status != "infrastructure_failure"

    @property
    def reached_model(self) -> bool:
        """False if the row could not be read, or the model turned the request down."""
        return self.metadata.answer_status not in ("rejected", "bad_row")

    def messages_from(self, role: str) -> list[str]:
        return [said.content for said in self.messages if said.source == role and said.content]


_RECORD_ADAPTER = TypeAdapter(RolloutRecord)


def read_record(stored: Json) -> RolloutRecord:
    return _RECORD_ADAPTER.validate_python(stored)


def mean_score(records: Sequence[RolloutRecord]) -> float:
    return fmean(record.score for record in records) if records else 0.0


def extract_messages(events: Sequence[TrajectoryEvent]) -> tuple[RolloutMessage, ...]:
    """Members that work at once are put in their seats' order, whoever was quicker."""
    said = [
        RolloutMessage(each.role, each.member, each.text, each.to) for each in team_messages(events)
    ]
    if not (teams := events_of_type(events, TeamFormed)):
        return tuple(said)
    seats = [seat.name for seat in teams[0].members]
    if teams[0].topology == "centralized":
        if len(said) > len(seats) or any(each.member == seats[0] for each in said[:-1]):
            return tuple(said)  # they took turns
        seats.append(seats.pop(0))
    turns: Counter[str] = Counter()

    def place(each: RolloutMessage) -> tuple[int, int]:
        turns[each.member] += 1
        return turns[each.member], seats.index(each.member)

    return tuple(sorted(said, key=place))


def extract_tool_calls(events: Sequence[TrajectoryEvent]) -> tuple[RolloutToolCall, ...]:
    """Member by member, each in its own order."""
    seats = [seat for team in events_of_type(events, TeamFormed)[:1] for seat in team.members]
    roles = {seat.name: seat.role for seat in seats} or {SOLVER_ROLE: SOLVER_ROLE}
    found = [
        RolloutToolCall(
            roles[member], member, name, *(truncate_middle(t, MAX_TOOL_EVENT_CHARS) for t in texts)
        )
        for event, name, *texts in _iter_calls(events)
        if (member := event.member[0] if event.member else SOLVER_ROLE) in roles
    ]
    return tuple(sorted(found, key=lambda each: list(roles).index(each.member)))


def _iter_calls(
    events: Sequence[TrajectoryEvent],
) -> Iterator[tuple[TrajectoryEvent, str, str, str]]:
    results = {e.parent: e.body for e in events if isinstance(e.body, ToolReturned)}
    for event in events:
        if isinstance(body := event.body, ToolCalled):
            result = results[event.id].text if event.id in results else ""
            yield event, body.call.name, body.call.raw or str(body.call.arguments), result
        elif isinstance(body, CodeExecuted) and event.parent not in results:
            yield event, "python", body.code, body.error or body.output
