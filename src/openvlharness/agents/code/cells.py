"""Running a step's cell, recording it in the trajectory, and writing the model's feedback on it."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from dataclasses import replace

from openvlharness.agents.code.kernel.session import CellOutcome, KernelSession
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
from openvlharness.sandbox.kernel import CellError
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
CELL_TOOL_NAME = "Run_Cell"
CELL_IMAGE_SOURCE = f"tool_output:{CELL_TOOL_NAME}"


async def run_cell(
    step: ParsedStep, session: KernelSession, run: RunState, context: Context
) -> tuple[CellOutcome, list[MessagePart]]:
    """Run a step's cell in the kernel, and return its outcome and the feedback for the model.

    The trajectory records the cell as a tool call.
    """
    call = make_tool_call(None, CELL_TOOL_NAME, {"purpose": one_line(step.purpose)})
    context, started = context.begin_event(ToolCalled(call)), time.monotonic()
    try:
        outcome = await session.run(
            step.code, context, calls_left=run.calls_left, images_left=run.images_this_step
        )
    except BaseException as error:
        seconds, reason = time.monotonic() - started, str(error) or "stopped"
        context.record(CodeExecuted(step.code, "", seconds, error=reason))
        context.record(ToolReturned(reason, seconds, error=ToolFailure("cell_stopped", reason)))
        raise
    outcome = replace(outcome, seconds=time.monotonic() - started)  # with its tools' time
    if run.settings.condense_errors:
        outcome = _discard_partial_results(outcome, session)
    run.tool_calls += outcome.tool_calls
    run.images += len(outcome.shown)
    text = step_feedback(step, outcome, run)
    images = _record_cell(step, outcome, text, time.monotonic() - started, context)

    show, edge = run.settings.show, run.settings.image_long_edge
    sent = [
        ImagePart(downscale_image(part.image, edge), part.handle, part.caption * show.labels)
        for part in (images if show.enabled else ())
    ]
    run.shown_images += sent
    if stdout := format_stdout(outcome):
        failed = f"\n(then it failed: {format_cell_error(outcome.error)})" if outcome.error else ""
        run.findings.append(f"Step {run.step}: {one_line(step.purpose)}\n{stdout}{failed}")
    return outcome, [text, *sent]


def _discard_partial_results(outcome: CellOutcome, session: KernelSession) -> CellOutcome:
    """Drop a failed cell's new variables and images, unless it is known how far the cell ran."""
    if outcome.error is None or (outcome.error.line and outcome.new_names):
        return outcome
    session.drop_variables(outcome.new_names)
    existing = tuple(variable for variable in outcome.variables if not variable.new)
    return replace(outcome, variables=existing, shown=(), not_shown=0)


def _record_cell(
    step: ParsedStep, outcome: CellOutcome, text: str, seconds: float, context: Context
) -> list[ImagePart]:
    """Record a finished cell in the trajectory, and return the images that it showed."""
    error = format_cell_error(outcome.error) if outcome.error else None
    context.record(CodeExecuted(step.code, outcome.stdout, outcome.seconds, error=error))
    images = []
    for shown in outcome.shown:
        handle = context.memory.images.add(shown.image, CELL_IMAGE_SOURCE)
        context.record_image(shown.image, handle, CELL_IMAGE_SOURCE)
        label = one_line(shown.label, 200)
        images.append(ImagePart(shown.image, handle, label and f"{label}:"))
    returned = ToolReturned(
        text,
        seconds,
        summary=_summarize_outcome(outcome),
        error=ToolFailure(f"cell_{outcome.error.kind}", error or "") if outcome.error else None,
        images={part.handle: part.image.id for part in images},
        data={
            "code": step.code,
            "printed_output": format_stdout(outcome),
            "variables": {variable.name: variable.summary for variable in outcome.variables},
            "images": [part.image.id for part in images],
            "answer": outcome.answer,
        },
    )
    context.record(returned)
    return images


def _summarize_outcome(outcome: CellOutcome) -> str:
    if outcome.answer:
        return f"submitted {one_line(outcome.answer, 100)}"
    last_line = one_line(format_stdout(outcome).rpartition("\n")[2], 100)
    shown = f"showed {pluralize(len(outcome.shown), 'image')}" if outcome.shown else ""
    return "; ".join(filter(None, (last_line, shown))) or "no output"


def step_feedback(step: ParsedStep, outcome: CellOutcome, run: RunState) -> str:
    """The text that tells the model how its cell ran: status, output, variables and images."""
    lines = [_status_line(step, outcome, run.step)]
    if outcome.restarted:
        lines.append(RESTARTED_NOTE)
    if stdout := format_stdout(outcome):
        lines.append(f"Output:\n{stdout}")
    if outcome.stderr.strip() and not outcome.error:
        lines.append(f"Warnings:\n{_sanitize(outcome.stderr)[:MAX_STDERR_CHARS]}")
    if outcome.variables:
        lines += ["Variables:", *_variable_lines(outcome, run.settings.max_variable_megabytes)]
    return "\n".join([*lines, *_image_lines(outcome, run)])


def malformed_feedback(problem: str, run: RunState) -> str:
    """The text that tells the model why its reply could not be run.

    It replaces the reply in the history, where the model would imitate the malformed reply.
    """
    last = run.settings.last_heading
    return (
        f"Step {run.step} ran nothing, because your reply could not be used: {problem}. "
        f"Write **Purpose**, **Reasoning**, **Next Goal** and **{last}**, also to submit an "
        "answer, which only ReturnAnswer does."
    )


def budget_footer(run: RunState) -> str:
    """The tool calls used, the steps left and the checklist, which end each step's feedback."""
    limit = run.settings.max_tool_calls
    calls = f"Tool calls: {run.tool_calls}" + (f" of {limit}" if limit else "")
    lines = [f"{calls}. Steps left: {run.steps_left}.", str(run.checklist)]
    return "\n".join(filter(None, [*lines, LAST_STEP_PROMPT if run.steps_left <= 1 else ""]))


def format_stdout(outcome: CellOutcome) -> str:
    """A cell's output for the model, without control characters and with a long middle cut out."""
    text = _sanitize(outcome.stdout)
    if len(text) <= STDOUT_HEAD_CHARS + STDOUT_TAIL_CHARS:
        return text
    length = max(outcome.stdout_length, len(text))
    gap = f"[... the middle of {length:,} characters is left out ...]"
    return f"{text[:STDOUT_HEAD_CHARS]}\n{gap}\n{text[-STDOUT_TAIL_CHARS:]}"


def format_cell_error(error: CellError) -> str:
    return one_line(_sanitize(error.message), MAX_ERROR_CHARS * 2 // 3)


def history_text(step: ParsedStep, outcome: CellOutcome, settings: ResolvedCodeSettings) -> str:
    """The text of a step as it is stored in the message history.

    A failed step is condensed, but keeps its headings, since the model imitates earlier steps.
    """
    if (error := outcome.error) is None or not settings.condense_errors:
        return step.text
    if settings.executor != "react":
        code = "\n".join(step.code.split("\n")[: error.line])[-MAX_CONDENSED_CHARS:]
        action = f"```python\n{code}\n# {format_cell_error(error)}\n```"
    else:
        action = f"```json\n{step.action[:MAX_CONDENSED_CHARS]}\n```"
    left_out = "(left out, since the step failed)"
    return (
        f"**Purpose**: {step.purpose}\n**Reasoning**: {left_out}\n"
        f"**Next Goal**: {left_out}\n**{settings.last_heading}**:\n{action}"
    )


def _status_line(step: ParsedStep, outcome: CellOutcome, number: int) -> str:
    if (error := outcome.error) is None:
        return f"Step {number} ran in {outcome.seconds:.1f} s."
    lines = step.code.split("\n")
    if error.line and 0 < error.line <= len(lines):
        offending = one_line(lines[error.line - 1], MAX_ERROR_CHARS // 4)
        return f"Step {number} failed at line {error.line}: {offending}\n{format_cell_error(error)}"
    return f"Step {number} failed: {format_cell_error(error)}"


def _variable_lines(outcome: CellOutcome, max_megabytes: float) -> Iterator[str]:
    for variable in outcome.variables[:MAX_LISTED_VARIABLES]:
        yield f"- {one_line(f'{variable.name}: {variable.summary}')}"
    if (more := len(outcome.variables) - MAX_LISTED_VARIABLES) > 0:
        yield f"- and {more:,} more"
    if large := [v.name for v in outcome.variables if v.megabytes > max_megabytes]:
        yield f"Over {max_megabytes:g} MB: {one_line(', '.join(large))}. `del` what you can spare."


def _image_lines(outcome: CellOutcome, run: RunState) -> Iterator[str]:
    show, count = run.settings.show, pluralize(len(outcome.shown), "image")
    if outcome.shown and not show.enabled:
        yield f"{count} went to the user. You cannot see images here; ask vlm about them."
    elif outcome.shown:
        labels = one_line(", ".join(shown.label for shown in outcome.shown if shown.label))
        left = "" if run.images_left is None else f" {run.images_left} more can be shown."
        yield f"Showing {count}{f': {labels}' if labels and show.labels else ''}.{left}"
    if outcome.not_shown:
        yield f"{pluralize(outcome.not_shown, 'image')} dropped: over the limit on shown images."


def _sanitize(text: str) -> str:
    return strip_control_characters(replace_surrogates(ANSI_ESCAPE.sub("", text))).rstrip()
