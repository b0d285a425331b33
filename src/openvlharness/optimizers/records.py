"""The records that an optimizer job stores: prompt bundles and rollouts.

Field names are JSON keys, and a field may be added only with a default.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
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

RolloutStatus = Literal["success", "semantic_failure", "infrastructure_failure"]
"""A score above 0, a score of 0, or no score because a server, the judge or the solver failed."""
MAX_TOOL_EVENT_CHARS = 2000  # each for a tool call's arguments and for its result


@dataclass(frozen=True)
class PromptBundle:
    """One prompt for each role of a solver: the unit that an optimizer searches over.

    Few-shot demonstrations are part of a prompt's text, so equal prompts make equal bundles.
    `bundle | {role: prompt}` returns a copy with that prompt replaced.
    """

    roles: Mapping[str, str]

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
        """Whether this bundle has a non-empty prompt for exactly the roles that `seed` has."""
        return self.roles.keys() == seed.roles.keys() and all(map(str.strip, self.roles.values()))

    @property
    def _content(self) -> Json:
        return {"roles": dict(self.roles), "demos": [], "metadata": {}}


@dataclass(frozen=True)
class RolloutMessage:
    """One message that a team member wrote during a rollout."""

    source: str
    """The sender's role. Several members can have the same role."""
    member: str
    content: str
    to: tuple[str, ...] = ()
    """The members that received the message."""


@dataclass(frozen=True, kw_only=True)
class RolloutToolCall:
    """One tool call or code execution during a rollout. `source` is the caller's role."""

    source: str
    member: str
    name: str
    arguments: str
    result: str


@dataclass(frozen=True)
class RolloutFeedback:
    """What is known about a rollout beyond its score, for reflection and for warnings."""

    feedback: str = ""
    """The scorer's explanation."""
    expected: str = ""
    """The gold answer."""
    answer_status: str = "answered"
    """The status that the row would have in an evaluation."""
    degradations: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class RolloutRecord:
    """The stored outcome of one attempt to run the solver on one row."""

    example_id: str
    status: RolloutStatus
    score: float
    _: KW_ONLY
    final_output: str = ""
    messages: tuple[RolloutMessage, ...] = ()
    tool_events: tuple[RolloutToolCall, ...] = ()
    usage: UsageByModel = field(default_factory=dict)
    """The solver's token usage."""
    judge_usage: UsageByModel = field(default_factory=dict)
    """The scorer's token usage."""
    request_seed: int = 0
    latency_seconds: float = 0.0
    error: str | None = None
    metadata: RolloutFeedback = field(default_factory=RolloutFeedback)

    @property
    def usable(self) -> bool:
        """Whether the rollout was scored, which an infrastructure failure prevents."""
        return self.status != "infrastructure_failure"

    @property
    def reached_model(self) -> bool:
        """False if the row could not be read, or the model's server rejected the request."""
        return self.metadata.answer_status not in ("rejected", "bad_row")

    def messages_from(self, role: str) -> list[str]:
        return [each.content for each in self.messages if each.source == role and each.content]


_RECORD_ADAPTER = TypeAdapter(RolloutRecord)


def read_record(stored: Json) -> RolloutRecord:
    return _RECORD_ADAPTER.validate_python(stored)


def mean_score(records: Sequence[RolloutRecord]) -> float:
    return fmean(record.score for record in records) if records else 0.0


def rollout_warnings(records: Sequence[RolloutRecord], of: str) -> list[str]:
    """One warning for each way in which rollouts were at a disadvantage: rejected, unreadable or
    degraded. `of` names their total, such as "600 rollouts".
    """
    by_kind = defaultdict(list)
    for record in records:
        found = dict(record.metadata.degradations)
        if not record.reached_model:
            found[record.metadata.answer_status] = record.error or "it was not asked"
        for kind, text in found.items():
            by_kind[kind].append(text)
    return [
        f"In {len(texts):,} of {of}{', for example' * (len(texts) > 1)}: {texts[0]}"
        for texts in by_kind.values()
    ]


def extract_messages(events: Sequence[TrajectoryEvent]) -> tuple[RolloutMessage, ...]:
    """A rollout's team messages in a deterministic order.

    Messages that members wrote concurrently are sorted by turn and then by member, not by time.
    """
    messages = [
        RolloutMessage(message.role, message.member, message.text, message.to)
        for message in team_messages(events)
    ]
    if not (teams := events_of_type(events, TeamFormed)):
        return tuple(messages)
    members = [member.name for member in teams[0].members]
    if teams[0].topology == "centralized":
        manager_spoke_early = any(message.member == members[0] for message in messages[:-1])
        if manager_spoke_early or len(messages) > len(members):
            return tuple(messages)  # the members took turns, so the order is fixed already
        members.append(members.pop(0))
    turns: Counter[str] = Counter()

    def sort_key(message: RolloutMessage) -> tuple[int, int]:
        turns[message.member] += 1
        return turns[message.member], members.index(message.member)

    return tuple(sorted(messages, key=sort_key))


def extract_tool_calls(events: Sequence[TrajectoryEvent]) -> tuple[RolloutToolCall, ...]:
    """A rollout's tool calls, grouped by team member and in time order for each member."""
    members = [member for team in events_of_type(events, TeamFormed)[:1] for member in team.members]
    roles = {member.name: member.role for member in members} or {SOLVER_ROLE: SOLVER_ROLE}
    results = {event.parent: event.body for event in events if isinstance(event.body, ToolReturned)}
    calls = []
    for event in events:
        if isinstance(body := event.body, ToolCalled):
            name, arguments = body.call.name, body.call.raw or str(body.call.arguments)
            result = results[event.id].text if event.id in results else ""
        elif isinstance(body, CodeExecuted) and event.parent not in results:
            name, arguments, result = "python", body.code, body.error or body.output
        else:
            continue
        if (caller := event.member[0] if event.member else SOLVER_ROLE) in roles:
            calls.append(
                RolloutToolCall(
                    source=roles[caller],
                    member=caller,
                    name=name,
                    arguments=truncate_middle(arguments, MAX_TOOL_EVENT_CHARS),
                    result=truncate_middle(result, MAX_TOOL_EVENT_CHARS),
                )
            )
    return tuple(sorted(calls, key=lambda call: list(roles).index(call.member)))
