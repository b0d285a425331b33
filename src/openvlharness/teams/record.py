"""What a team did, read from a question's events: for a run's rows, and for optimizers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from openvlharness.base.text import Json
from openvlharness.trajectory.events import (
    HandedOff,
    MemberReported,
    ModelReplied,
    TeamFormed,
    ToolCalled,
    TrajectoryEvent,
    VoteTallied,
    events_of_type,
    usage_by_role,
)

MAX_EXCERPT_CHARACTERS = 500


@dataclass(frozen=True)
class TeamMessage:
    member: str
    role: str
    text: str
    to: tuple[str, ...] = ()


def team_messages(events: Sequence[TrajectoryEvent]) -> list[TeamMessage]:
    """Each report and each of a manager's instructions, in order. A lone agent's replies."""
    if not (teams := events_of_type(events, TeamFormed)):
        replies = events_of_type(events, ModelReplied)
        return [
            TeamMessage("solver", "solver", r.text)
            for r in replies
            if r.role == "solver" and r.text
        ]
    roles = {seat.name: seat.role for seat in teams[0].members}
    readers = {handed.report: handed.to for handed in events_of_type(events, HandedOff)}
    said = []
    for event in events:
        body, name = event.body, _member_name(event)
        if isinstance(body, MemberReported):
            said.append(TeamMessage(name, body.role, body.text, readers.get(event.id, ())))
        elif isinstance(body, HandedOff) and body.kind == "instructions":
            said.append(TeamMessage(name, roles[name], body.text, body.to))
    return said


def team_record(events: Sequence[TrajectoryEvent]) -> Json:
    """The fields that a team adds to a row, under MAS-PromptBench's names. None for an agent."""
    if not (teams := events_of_type(events, TeamFormed)):
        return {}
    team, said = teams[0], team_messages(events)
    record: Json = {
        "topology": team.topology,
        "team_size": len(team.members),
        "members_off": list(team.off),
        "n_messages": len(said),
        "usage_by_member": {seat.name: _member_usage(seat.name, events) for seat in team.members},
    }
    if team.topology == "sequential":
        record["by_stage"] = {message.member: message.text for message in said}
    for vote in events_of_type(events, VoteTallied):
        names = [ballot.member for ballot in vote.ballots]
        record["per_agent" if team.topology == "independent" else "per_peer"] = [
            {"member": b.member, "answer": b.answer, "bucket": b.bucket, "abstained": b.reason}
            for b in vote.ballots
        ]
        record["winner"] = names.index(vote.winner) if vote.winner else None
        record["tie"] = vote.tie
    communication = _communication_metrics(team, events)
    return record | {f"communication_{key}": value for key, value in communication.items()}


def _communication_metrics(team: TeamFormed, events: Sequence[TrajectoryEvent]) -> Json:
    """A turn in which nothing was said is no report, and its role may be missing for that."""
    reported = {e.id: e.body for e in events if isinstance(e.body, MemberReported)}
    handed = {h.report: h for h in events_of_type(events, HandedOff) if h.report is not None}
    reports = [
        _report_entry(report, report.problems, handed[id_].text if id_ in handed else "")
        for id_, report in reported.items()
        if report.text
    ]
    hand_offs = [_report_entry(reported[id_], h.problems, h.text) for id_, h in handed.items()]
    parsed, heard = [entry["ok"] for entry in reports], {entry["role"] for entry in reports}
    return {
        "format": team.communication,
        "parse_rate": _success_rate(parsed),
        "all_parse_ok": bool(parsed) and all(parsed),
        "parse_ok": any(parsed),
        "render_parse_rate": _success_rate([entry["ok"] for entry in hand_offs]),
        "report_total": len(parsed),
        "report_ok_count": sum(parsed),
        "missing_roles": list(dict.fromkeys(s.role for s in team.members if s.role not in heard)),
        "parse_errors": [f"{e['role']}: {error}" for e in reports for error in e["errors"]],
        "reports": reports,
        "inflight_handoffs": hand_offs,
    }


def _report_entry(report: MemberReported, problems: Sequence[str], rendered: str) -> Json:
    return {
        "role": report.role,
        "ok": not problems,
        "errors": list(problems),
        "raw_excerpt": report.text[:MAX_EXCERPT_CHARACTERS],
        "rendered_excerpt": rendered[:MAX_EXCERPT_CHARACTERS],
    }


def _member_usage(name: str, events: Sequence[TrajectoryEvent]) -> Json:
    own = [event for event in events if _member_name(event) == name]
    spent = usage_by_role(own).values()
    return {
        "model_calls": sum(usage.calls for usage in spent),
        "tool_calls": len(events_of_type(own, ToolCalled)),
        "tokens": sum(usage.tokens for usage in spent),
    }


def _member_name(event: TrajectoryEvent) -> str:
    return event.member[-1] if event.member else ""


def _success_rate(outcomes: Sequence[bool]) -> float | None:
    return sum(outcomes) / len(outcomes) if outcomes else None
