"""Running a step's cell, recording it, and writing the feedback that the model reads."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from dataclasses import replace

from openvlharness.agents.code.kernel import CellOutcome, KernelSession
from openvlharness.agents.code.parsing import ParsedStep
from openvlharness.agents.code.prompt import downscale_image
from openvlharness.agents.code.state import ResolvedCodeSettings, RunState
from openvlharness.base.text import (
    one_line,
    pluralize,
    replace_surrogates,
    strip_control_characters,
)
from openvlharness.context import Context
from openvlharness.models.reply_parsing import make_tool_call
from openvlharness.models.types import ImagePart, MessagePart
from openvlharness.sandbox import CellError
from openvlharness.trajectory.events import CodeExecuted, ToolCalled, ToolFailure, ToolReturned

MAX_ERROR_CHARS = 600
STDOUT_HEAD_CHARS, STDOUT_TAIL_CHARS = 1000, 3000
MAX_STDERR_CHARS = 500
MAX_CONDENSED_CHARS = 2000
MAX_LISTED_VARIABLES = 40
ANSI_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
RESTARTED_NOTE = (
    "The kernel restarted: your variables are gone. The inputs and the API are still there."
)
LAST_STEP_PROMPT = "This is your last step. Submit your best answer in it, with ReturnAnswer."


def step_feedback(move: ParsedStep, outcome: CellOutcome, attempt: RunState) -> str:
    """Status, output, variables and images, in that order."""
    lines = [_status_line(move, outcome, attempt.step)]
    if outcome.restarted:
        lines.append(RESTARTED_NOTE)
    if printed := format_stdout(outcome):
        lines.append(f"Output:\n{printed}")
    if outcome.stderr.strip() and not outcome.error:
        lines.append(f"Warnings:\n{_sanitize(outcome.stderr)[:MAX_STDERR_CHARS]}")
    if outcome.variables:
        lines += ["Variables:", *_variable_lines(outcome, attempt.settings.max_variable_megabytes)]
    return "\n".join([*lines, *_image_lines(outcome, attempt)])


def malformed_feedback(problem: str, attempt: RunState) -> str:
    """It stands in for the reply, which would only be copied if it stayed in the history."""
    last = attempt.settings.last_heading
    return (
        f"Step {attempt.step} ran nothing, because your reply could not be used: {problem}. "
        f"Write **Purpose**, **Reasoning**, **Next Goal** and **{last}**, also to submit an "
        "answer, which only ReturnAnswer does."
    )


def budget_footer(attempt: RunState) -> str:
    """Where the work stands. It closes every turn that answers a step."""
    most = attempt.settings.max_tool_calls
    calls = f"Tool calls: {attempt.tool_calls}" + (f" of {most}" if most else "")
    lines = [f"{calls}. Steps left: {attempt.steps_left}.", str(attempt.checklist)]
    return "\n".join(filter(None, [*lines, LAST_STEP_PROMPT if attempt.steps_left <= 1 else ""]))


def format_stdout(outcome: CellOutcome) -> str:
    text = _sanitize(outcome.stdout)
    if len(text) <= STDOUT_HEAD_CHARS + STDOUT_TAIL_CHARS:
        return text
    gap = (
        f"[... the middle of {max(outcome.stdout_length, len(text)):,} characters is left out ...]"
    )
    return f"{text[:STDOUT_HEAD_CHARS]}\n{gap}\n{text[-STDOUT_TAIL_CHARS:]}"


def format_cell_error(error: CellError) -> str:
    return one_line(_sanitize(error.message), MAX_ERROR_CHARS * 2 // 3)


def history_text(move: ParsedStep, outcome: CellOutcome, settings: ResolvedCodeSettings) -> str:
    """The turn for the history. A failed one is condensed, but keeps the headings to be copied."""
    if (error := outcome.error) is None or not settings.condense_errors:
        return move.text
    if settings.executor != "react":
        code = "\n".join(move.code.split("\n")[: error.line])[-MAX_CONDENSED_CHARS:]
        action = f"```python\n{code}\n# {format_cell_error(error)}\n```"
    else:
        action = f"```json\n{move.action[:MAX_CONDENSED_CHARS]}\n```"
    left_out = "(left out, since the step failed)"
    return (
        f"**Purpose**: {move.purpose}\n**Reasoning**: {left_out}\n"
        f"**Next Goal**: {left_out}\n**{settings.last_heading}**:\n{action}"
    )


def _status_line(move: ParsedStep, outcome: CellOutcome, step: int) -> str:
    if (error := outcome.error) is None:
        return f"Step {step} ran in {outcome.seconds:.1f} s."
    lines = move.code.split("\n")
    if error.line and 0 < error.line <= len(lines):
        offending = one_line(lines[error.line - 1], MAX_ERROR_CHARS // 4)
        return f"Step {step} failed at line {error.line}: {offending}\n{format_cell_error(error)}"
    return f"Step {step} failed: {format_cell_error(error)}"


def _variable_lines(outcome: CellOutcome, most_megabytes: float) -> Iterator[str]:
    for variable in outcome.variables[:MAX_LISTED_VARIABLES]:
        yield f"- {one_line(f'{variable.name}: {variable.summary}')}"
    if (more := len(outcome.variables) - MAX_LISTED_VARIABLES) > 0:
        yield f"- and {more:,} more"
    if large := [v.name for v in outcome.variables if v.megabytes > most_megabytes]:
        yield f"Over {most_megabytes:g} MB: {one_line(', '.join(large))}. `del` what you can spare."


def _image_lines(outcome: CellOutcome, attempt: RunState) -> Iterator[str]:
    show, count = attempt.settings.show, pluralize(len(outcome.shown), "image")
    if outcome.shown and not show.enabled:
        yield f"{count} went to the user. You cannot see images here; ask vlm about them."
    elif outcome.shown:
        labels = one_line(", ".join(shown.label for shown in outcome.shown if shown.label))
        left = "" if attempt.images_left is None else f" {attempt.images_left} more can be shown."
        yield f"Showing {count}{f': {labels}' if labels and show.labels else ''}.{left}"
    if outcome.not_shown:
        yield f"{pluralize(outcome.not_shown, 'image')} dropped: over the limit on shown images."


def _sanitize(text: str) -> str:
    return strip_control_characters(replace_surrogates(ANSI_ESCAPE.sub("", text))).rstrip()


CELL_TOOL_NAME = "Run_Cell"
CELL_IMAGE_SOURCE = f"tool_output:{CELL_TOOL_NAME}"


async def run_cell(
    move: ParsedStep, session: KernelSession, attempt: RunState, context: Context
) -> tuple[CellOutcome, list[MessagePart]]:
    """The outcome, and the feedback on it. The record has the cell as a call, like any tool's."""
    call = make_tool_call(None, CELL_TOOL_NAME, {"purpose": one_line(move.purpose)})
    context, started = context.begin_event(ToolCalled(call)), time.monotonic()
    try:
        outcome = await session.run(
            move.code, context, calls_left=attempt.calls_left, images_left=attempt.images_this_step
        )
    except BaseException as error:
        seconds, why = time.monotonic() - started, str(error) or "stopped"
        context.record(CodeExecuted(move.code, "", seconds, why))
        context.record(ToolReturned(why, seconds, error=ToolFailure("cell_stopped", why)))
        raise
    if attempt.settings.condense_errors:
        outcome = _discard_partial_results(outcome, session)
    attempt.tool_calls += outcome.tool_calls
    attempt.images += len(outcome.shown)
    text = step_feedback(move, outcome, attempt)
    pictures = _record_cell(move, outcome, text, time.monotonic() - started, context)

    show, edge = attempt.settings.show, attempt.settings.image_long_edge
    sent = [
        ImagePart(
            downscale_image(picture.image, edge), picture.handle, picture.caption * show.labels
        )
        for picture in (pictures if show.enabled else ())
    ]
    attempt.shown_images += sent
    if printed := format_stdout(outcome):
        failed = f"\n(then it failed: {format_cell_error(outcome.error)})" if outcome.error else ""
        attempt.findings.append(f"Step {attempt.step}: {one_line(move.purpose)}\n{printed}{failed}")
    return outcome, [text, *sent]


def _discard_partial_results(outcome: CellOutcome, session: KernelSession) -> CellOutcome:
    """A failed cell keeps what it made only if it is known how far it got."""
    if outcome.error is None or (outcome.error.line and outcome.new_names):
        return outcome
    session.drop_variables(outcome.new_names)
    kept = tuple(variable for variable in outcome.variables if not variable.new)
    return replace(outcome, variables=kept, shown=(), not_shown=0)


def _record_cell(
    move: ParsedStep, outcome: CellOutcome, text: str, seconds: float, context: Context
) -> list[ImagePart]:
    error = format_cell_error(outcome.error) if outcome.error else None
    context.record(CodeExecuted(move.code, outcome.stdout, outcome.seconds, error))
    pictures = []
    for shown in outcome.shown:
        handle = context.memory.images.add(shown.image, CELL_IMAGE_SOURCE)
        context.record_image(shown.image, handle, CELL_IMAGE_SOURCE)
        label = one_line(shown.label, 200)
        pictures.append(ImagePart(shown.image, handle, label and f"{label}:"))
    context.record(
        ToolReturned(
            text,
            seconds,
            _summarize_outcome(outcome),
            ToolFailure(f"cell_{outcome.error.kind}", error or "") if outcome.error else None,
            images={picture.handle: picture.image.id for picture in pictures},
            data={
                "code": move.code,
                "printed_output": format_stdout(outcome),
                "variables": {variable.name: variable.summary for variable in outcome.variables},
                "images": [picture.image.id for picture in pictures],
                "answer": outcome.answer.text if outcome.answer else None,
            },
        )
    )
    return pictures


def _summarize_outcome(outcome: CellOutcome) -> str:
    if outcome.answer:
        return f"submitted {one_line(outcome.answer.text, 100)}"
    last_line = one_line(format_stdout(outcome).rpartition("\n")[2], 100)
    shown = f"showed {pluralize(len(outcome.shown), 'image')}" if outcome.shown else ""
    return "; ".join(filter(None, (last_line, shown))) or "no output"
