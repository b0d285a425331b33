"""Live terminal output of a question's steps: model calls, tool calls and team messages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from rich.console import Console
from rich.status import Status
from rich.text import Text

from openvlharness.agents.output import extract_tag
from openvlharness.base.errors import MEGABYTE
from openvlharness.base.text import one_line, pluralize
from openvlharness.trajectory import events
from openvlharness.trajectory.events import ToolCall, TrajectoryEvent
from openvlharness.trajectory.sources import Source

MAX_PRINTED_SOURCES = 3


class StepPrinter:
    """A trajectory listener that prints a line on stderr for each finished step.

    On a terminal, a spinner shows the step in progress. Everything is printed as rich `Text`, so
    that model output is never parsed as markup. `disabled_tools` has each one's reason. It follows
    its own `trajectory`, and `on_event` can follow others.
    """

    def __init__(
        self, *, quiet: bool = False, disabled_tools: Mapping[str, str] | None = None
    ) -> None:
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._quiet = quiet
        self._disabled_tools = dict(disabled_tools or {})
        self._spinner = Status("Starting", console=self._console)
        self._in_progress: dict[object, str] = {}
        self._calls: dict[int | None, ToolCall] = {}
        self._usage = events.ModelUsage()
        self._team: events.TeamFormed | None = None
        self._member = ""
        self.trajectory = events.Trajectory()
        self.trajectory.follow(self.on_event)

    def __enter__(self) -> Self:
        if self._console.is_terminal and not self._quiet:
            self._spinner.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._spinner.stop()

    def on_event(self, event: TrajectoryEvent) -> None:
        is_single_agent = self._team is None or self._team.topology == "single"
        self._member = "" if is_single_agent else "".join(f"{name}: " for name in event.member)
        match body := event.body:
            case events.TeamFormed():
                self._team, names = body, ", ".join(member.name for member in body.members)
                self._print_line("·", f"Team ({body.topology}): {names}", "dim")
            case events.MemberReported() if self._member:
                report = one_line(body.answer or body.text or body.error or "", 160)
                self._print_line("»" if body.status == "answered" else "✗", report)
            case events.HandedOff(kind="report"):
                self._print_line("·", f"hands over to {one_line(', '.join(body.to), 120)}", "dim")
            case events.VoteTallied():
                self._print_line("·", f"Vote: {_format_vote(body)}")
            case events.QuestionAsked() | events.QuestionAnswered() if event.member:
                pass
            case events.QuestionAsked() if self._disabled_tools:
                self._print_line("·", format_disabled_tools(self._disabled_tools), "dim")
            case events.ProgressUpdated():
                self._print_progress(body)
            case events.ModelCalled():
                self._in_progress[event.id] = f"{self._member}Asking {body.model}"
            case events.ModelReplied():
                self._in_progress.pop(event.parent, None)
                self._print_reply(body)
            case events.ToolCalled():
                self._calls[event.id] = body.call
                self._in_progress[event.id] = _format_call(body.call)
            case events.ToolReturned():
                self._in_progress.pop(event.parent, None)
                result = body.error.message if body.error else body.summary
                text = f"{_format_call(self._calls[event.parent])} → {one_line(result, 160)}"
                self._print_line("✗" if body.error else "✓", text, seconds=body.seconds)
            case events.NoteRecorded(kind="evidence"):
                self._print_line("·", f"Evidence for the model: {one_line(body.text, 120)}", "dim")
            case events.NoteRecorded(kind="copies") | events.NoteRecorded(degraded=True):
                self._print_line("!", body.text, "yellow")
            case events.NoteRecorded():
                self._print_line("·", body.text, "dim")
            case events.QuestionAnswered() if body.status == "answered":
                cost = f"{pluralize(self._usage.tokens, 'token')}, {body.seconds:.1f} s"
                how = "as a team" if self._team else f"with the {body.strategy} strategy"
                self._print_line("·", f"Answered {how}: {cost}", "dim")
                for line in describe_basis(body):
                    self._print_line("·", line)
        self._spinner.update(Text(one_line(next(reversed(self._in_progress.values()), "Working"))))

    def _print_progress(self, progress: events.ProgressUpdated) -> None:
        if progress.finished:
            self._in_progress.pop(progress.task, None)
            return
        total = f"{progress.total / MEGABYTE:,.0f} MB"
        is_download = progress.total and progress.unit == "bytes"
        if is_download and progress.task not in self._in_progress:
            self._print_line("↓", f"{progress.task} ({total}, only once)")
        share = f": {progress.done / progress.total:.0%}" if progress.total else ""
        share += f" of {total}" if is_download else ""
        self._in_progress[progress.task] = progress.task + share

    def _print_reply(self, reply: events.ModelReplied) -> None:
        self._usage += reply.usage
        if reply.error:
            return
        if reply.role != "solver":
            summary = f"as {reply.role}"
        elif reply.calls:
            thinking = extract_tag(reply.text, "thinking") or reply.text
            summary = thinking or pluralize(len(reply.calls), "call")
        else:
            summary = "replied"
        text = f"{reply.model} → {one_line(summary, 120)}"
        self._print_line("✓", text, seconds=reply.usage.seconds)

    def _print_line(
        self, mark: str, text: str, style: str = "", seconds: float | None = None
    ) -> None:
        if self._quiet and mark != "!":
            return
        line = Text.assemble(
            (f"{mark} ", {"✓": "green", "✗": "red"}.get(mark, style)),
            (self._member, "bold"),
            (one_line(text, 600), style),
            ("" if seconds is None else f"  {seconds:.1f} s", "dim"),
        )
        self._console.print(line)


def describe_basis(answer: events.QuestionAnswered) -> Iterator[str]:
    """Word an answer's basis and its best sources, or those of each field of a typed answer."""
    if answer.fields:
        for path, field in answer.fields.items():
            place = "".join(f": {line}" for line in _describe_sources(field.sources)[:1])
            yield f"{path} is {field.basis.replace('_', ' ')}{place}"
        return
    is_unchecked = answer.basis == "unchecked"
    default = "no tool has confirmed this answer." if is_unchecked else ""
    yield f"{answer.basis.capitalize()}: {answer.explanation or default}".removesuffix(": ")
    if is_unchecked and not any(s.box or s.page or s.time is not None for s in answer.sources):
        return
    lines = _describe_sources(answer.sources)
    for line in lines[:MAX_PRINTED_SOURCES]:
        yield f"{'See' if is_unchecked else 'Source'}: {line}"
    if not is_unchecked and len(lines) > MAX_PRINTED_SOURCES:
        yield f"And {pluralize(len(lines) - MAX_PRINTED_SOURCES, 'more source')}"


def _describe_sources(sources: Sequence[Source]) -> list[str]:
    """Word each place once, with its first quote, or else with its boxes."""
    by_place: dict[str, list[Source]] = {}
    for source in sources:
        by_place.setdefault(source.place, []).append(source)
    lines = []
    for place, (first, *others) in by_place.items():
        if first.quote:
            place += f": “{one_line(first.quote, 160)}”"
        elif first.box and others:
            place += f", {len(others) + 1} boxes"
        elif first.box:
            place += f", box {','.join(str(round(edge)) for edge in first.box)}"
        lines.append(place)
    return lines


def _format_call(call: ToolCall) -> str:
    arguments = (repr(value) for value in call.arguments.values() if value != "input_image_1")
    return f"{call.name}({one_line(', '.join(arguments), 100)})"


def _format_vote(vote: events.VoteTallied) -> str:
    """Summarise a team's vote as the count for each distinct answer, and who won a tie."""
    ballots = [ballot for ballot in vote.ballots if ballot.bucket is not None]
    answers = {ballot.bucket: one_line(ballot.answer, 40) for ballot in reversed(ballots)}
    counts = Counter(ballot.bucket for ballot in ballots).most_common()
    tally = ", ".join(f"{count} for “{answers[bucket]}”" for bucket, count in counts)
    return (tally or "all abstained") + (f"; the tie goes to {vote.winner}" if vote.tie else "")


def format_disabled_tools(disabled_tools: Mapping[str, str]) -> str:
    """List the disabled tools on one line, grouped by cause. Each reason starts with its key."""
    tools_by_cause: dict[str, list[str]] = {}
    for tool, reason in disabled_tools.items():
        tools_by_cause.setdefault(reason.removeprefix(f"{tool} "), []).append(tool)
    causes = (f"{', '.join(tools)} ({cause})" for cause, tools in tools_by_cause.items())
    return f"Tools that are off: {'; '.join(causes)}"
