"""Answering by showing the model a close-up of a page's best line."""

from __future__ import annotations

import math

from openvlharness.agents.output import extract_prediction
from openvlharness.agents.strategy import ConversationState
from openvlharness.base.files import load_prompt
from openvlharness.base.parsing import opening_word
from openvlharness.base.text import one_line
from openvlharness.context import SamplingOptions
from openvlharness.documents.boxes import contains, height, row_offset
from openvlharness.documents.field_query import belongs_to_another_field
from openvlharness.documents.field_question import FieldQuestion
from openvlharness.documents.snapping import best_line, snap_to_print
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import DocumentPage
from openvlharness.models.types import ChatMessage, ImagePart
from openvlharness.trajectory.sources import DerivedAnswer, Source

MARGINS = (2, 2, 22, 4)  # left, above, right and below the line, in line heights
MAX_REPLY_TOKENS = 32


async def answer_from_close_up(
    state: ConversationState, question: str, page: DocumentPage, line: TextRegion | None = None
) -> DerivedAnswer | None:
    """Ask the model about the surroundings of a line, and snap its reply to the printed text.

    If the reply is not printed there, the answer is the line itself. The line defaults to the one
    that is most like the question. If there is none, the model sees the whole page, and the result
    is None unless its reply is printed.
    """
    line = line or best_line(question, page.regions)
    window = _window(line, page.image.size) if line else (0, 0, *page.image.size)
    visible = [region for region in page.regions if _overlaps(window, region)]
    instruction = load_prompt("openvlharness.agents", "brief")
    parts = (ImagePart(page.image.crop(window)), question, instruction)
    message = ChatMessage("user", parts, purpose="question")
    response = await state.ask("", [message], sampling=SamplingOptions(MAX_REPLY_TOKENS))
    reply = extract_prediction(response.text)

    verdict = opening_word(reply, ("yes", "no"))
    if verdict and FieldQuestion.parse(question).is_yes_or_no:
        source = Source.in_image(page.image, window, line.text if line else None)
        shown = f'the text around "{one_line(line.text, 60)}"' if line else "the whole page"
        explanation = f"No label or tick box settles it; the model guessed from {shown}"
        return DerivedAnswer(verdict.title(), "unchecked", (source,), explanation)
    printed = snap_to_print(reply, question, visible)
    if printed and belongs_to_another_field(printed, question, page):
        source = Source.in_image(page.image, printed.box, printed.text)
        return DerivedAnswer("", "unchecked", (source,), "The closest value is another field's")
    if printed:
        explanation = "The model chose it from the printed text"
    elif line:
        row = [region for region in visible if row_offset(region.box, line.box) < 0.5]
        printed = TextRegion.from_words(sorted(row, key=lambda region: region.box) or [line])
        explanation = "No value could be read, so this is the closest line"
    else:
        return None
    source = Source.in_image(page.image, printed.box, printed.text)
    return DerivedAnswer(printed.text, "unchecked", (source,), explanation)


def _window(line: TextRegion, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Return the crop that shows a line, and the places where its value may be."""
    left, top, right, bottom = line.box
    before, above, after, below = (margin * height(line.box) for margin in MARGINS)
    start = max(0, math.floor(left - before)), max(0, math.floor(top - above))
    return *start, min(size[0], math.ceil(right + after)), min(size[1], math.ceil(bottom + below))


def _overlaps(window: tuple[int, int, int, int], region: TextRegion) -> bool:
    left, top, right, bottom = region.box
    return any(contains(window, (x, top, x, bottom)) for x in (left, right))
