"""The ways in which a row's text and images are put together."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from openvlharness.agents.question import QuestionPart
from openvlharness.benchmarks.rows import Row, required, unusable
from openvlharness.benchmarks.tables.cells import list_cell
from openvlharness.benchmarks.visual.readings import option_lines, options_of
from openvlharness.benchmarks.visual.scorers.spar import kind_of
from openvlharness.media.image import Image

PICK = "Pick the right option."
LETTER = "Reply with only the letter of the right option."
LETTER_IN_BACKTICKS = "Reply with only the letter of the right option, inside backticks."
SHORT = "Reply with one word or phrase."
BOXES = "The numbers are box coordinates, on a grid from 0 to 1000 that starts at the top left."
TASKS_WITH_BOXES = ("position_matching", "camera_motion_infer")

Parts = list[QuestionPart]


def interleaved(text: str, images: Sequence[Image], offsets: Sequence[int]) -> Parts:
    """Each image at its character offset. If the counts differ, all images go first."""
    if len(offsets) != len(images):
        return [*images, text]
    parts: Parts = []
    start = 0
    for offset, image in sorted(zip(offsets, images, strict=True), key=lambda pair: pair[0]):
        parts += [text[start : max(offset, 0)], image]
        start = max(offset, 0)
    return [part for part in (*parts, text[start:]) if not isinstance(part, str) or part.strip()]


def _lines(row: Row, *after: str) -> str:
    hint = row.text("hint").strip()
    return "\n".join(filter(None, (hint and f"Hint: {hint}", required(row, "question"), *after)))


def _options_in_lines(row: Row, images: Sequence[Image]) -> Parts:
    options = option_lines(options_of(row))
    return [*images, _lines(row, "Options:", *options, PICK) if options else _lines(row)]


def _options_in_a_line(row: Row, images: Sequence[Image]) -> Parts:
    options = ", ".join(option_lines(options_of(row), ":"))
    return [*images, _lines(row, options and f"Options: {options}", LETTER_IN_BACKTICKS)]


def _listed_options(row: Row, images: Sequence[Image]) -> Parts:
    return [*images, _lines(row, *option_lines(options_of(row), ":"), LETTER)]


def offsets_of(row: Row) -> list[int]:
    """Where in the question its images stand. Spaces count, so the question is never trimmed."""
    required(row, "question")
    try:
        return [int(offset) for offset in list_cell(row.cell("visual_indices"))]
    except (TypeError, ValueError, OverflowError):
        raise unusable(row, "visual_indices", "a list of whole numbers") from None


def _at_markers(row: Row, images: Sequence[Image]) -> Parts:
    """Images for which there is no marker go before the last piece of text."""
    *pieces, last = (piece.strip() for piece in required(row, "input_prompt").split("<image>"))
    parts: Parts = []
    for number, piece in enumerate(pieces):
        parts += [piece, *images[number : number + 1]]
    return [part for part in (*parts, *images[len(pieces) :], last) if part != ""]


def _by_task(row: Row, images: Sequence[Image]) -> Parts:
    task = required(row, "task")
    request = {"number": SHORT, "choice": LETTER, "view": ""}[kind_of(task)]
    return [*images, _lines(row, BOXES if task in TASKS_WITH_BOXES else "", request)]


WAYS: dict[str, Callable[[Row, Sequence[Image]], Parts]] = {
    "plain": lambda row, images: [*images, required(row, "question")],
    "text_first": lambda row, images: [required(row, "question"), *images],
    "prompt": lambda row, images: [*images, required(row, "prompt")],
    "options_in_lines": _options_in_lines,
    "options_in_a_line": _options_in_a_line,
    "listed_options": _listed_options,
    "at_offsets": lambda row, images: interleaved(row.text("question"), images, offsets_of(row)),
    "at_markers": _at_markers,
    "by_task": _by_task,
}
