"""Summaries of a team's work, computed from a question's events for result rows and optimizers."""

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
    """One message within a team, with its sender and its recipients."""

    member: str
    role: str
    text: str
    to: tuple[str, ...] = ()


def team_messages(events: Sequence[TrajectoryEvent]) -> list[TeamMessage]:
    """List a team's reports and manager instructions in order, or a single agent's replies."""
    if not (teams := events_of_type(events, TeamFormed)):
        replies = [r for r in events_of_type(events, ModelReplied) if r.role == "solver" and r.text]
        return [TeamMessage("solver", "solver", reply.text) for reply in replies]
    roles = {member.name: member.role for member in teams[0].members}
    readers = {handed_off.report: handed_off.to for handed_off in events_of_type(events, HandedOff)}
    messages = []
    for event in events:
        body, name = event.body, _member_name(event)
        if isinstance(body, MemberReported):
            messages.append(TeamMessage(name, body.role, body.text, readers.get(event.id, ())))
        elif isinstance(body, HandedOff) and body.kind == "instructions":
            messages.append(TeamMessage(name, roles[name], body.text, body.to))
    return messages


def team_record(events: Sequence[TrajectoryEvent]) -> Json:
    """Build the team statistics of a result row, under MAS-PromptBench's field names.

    The result is empty for a single agent.
    """
    if not (teams := events_of_type(events, TeamFormed)):
        return {}
    team, messages = teams[0], team_messages(events)
    record: Json = {
        "topology": team.topology,
        "team_size": len(team.members),
        "members_off": list(team.off),
        "n_messages": len(messages),
        "usage_by_member": {m.name: _member_usage(m.name, events) for m in team.members},
    }
    if team.topology == "sequential":
        record["by_stage"] = {message.member: message.text for message in messages}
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
    """Measure how well the members' reports followed the team's message format.

    An empty turn is not a report, so its role may be listed as missing.
    """
    reported = {e.id: e.body for e in events if isinstance(e.body, MemberReported)}
    handed_off = {h.report: h for h in events_of_type(events, HandedOff) if h.report is not None}
    reports = [
        _report_entry(report, report.problems, handed_off[id_].text if id_ in handed_off else "")
        for id_, report in reported.items()
        if report.text
    ]
    hand_offs = [_report_entry(reported[id_], h.problems, h.text) for id_, h in handed_off.items()]
    parsed = [entry["ok"] for entry in reports]
    roles_reported = {entry["role"] for entry in reports}
    roles = dict.fromkeys(member.role for member in team.members)
    return {
        "format": team.communication,
        "parse_rate": _success_rate(parsed),
        "all_parse_ok": bool(parsed) and all(parsed),
        "parse_ok": any(parsed),
        "render_parse_rate": _success_rate([entry["ok"] for entry in hand_offs]),
        "report_total": len(parsed),
        "report_ok_count": sum(parsed),
        "missing_roles": [role for role in roles if role not in roles_reported],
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
    member_events = [event for event in events if _member_name(event) == name]
    usages = usage_by_role(member_events).values()
    return {
        "model_calls": sum(usage.calls for usage in usages),
        "tool_calls": len(events_of_type(member_events, ToolCalled)),
        "tokens": sum(usage.tokens for usage in usages),
    }


def _member_name(event: TrajectoryEvent) -> str:
    return event.member[-1] if event.member else ""


def _success_rate(outcomes: Sequence[bool]) -> float | None:
    return sum(outcomes) / len(outcomes) if outcomes else None
