"""Finding objects or printed words in one image, for `Reasoner.find` and `ovl find`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from openvlharness.backends.counting.detector import parse_listed_noun
from openvlharness.backends.detection.detr import classes_for_phrase
from openvlharness.backends.protocols import (
    ObjectCounter,
    PageReader,
    UnknownPhraseError,
    count_examples,
)
from openvlharness.base.errors import InputError, ToolError
from openvlharness.base.text import one_line
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.document import DocumentPage
from openvlharness.media.geometry import Box, as_boxes
from openvlharness.media.image import Image
from openvlharness.tools.base import Tool
from openvlharness.tools.grounding import VisualGroundingTool

MAX_PHRASE_LENGTH = 300
MIN_TEXT_REGIONS = 5  # an image with fewer is a photo, in which a phrase means an object
QUOTED = re.compile(
    r"(?:the (?:words?|text) )?[\"'“‘](.+)[\"'”’]|the (?:words?|text) (.+)", re.IGNORECASE
)
CONTROL = re.compile(
    r"(?:the )?[\"'“‘]?(.+?)[\"'”’]? (?:button|link|tab|menu|field|label|heading|checkbox)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ImageFinder:
    """Chooses the backend that searches an image for a phrase, or for objects like some examples.

    Each backend is built when it is first needed.
    """

    load_grounding_tool: Callable[[], Tool]
    load_counter: Callable[[], ObjectCounter]
    load_page_reader: Callable[[], PageReader]

    async def find(
        self, image: Image, phrase: str, examples: Sequence[Box], context: Context
    ) -> Detections:
        if len(phrase := " ".join(phrase.split())) > MAX_PHRASE_LENGTH:
            raise InputError(f"a phrase has at most {MAX_PHRASE_LENGTH} characters")
        if examples:
            found = await count_examples(self.load_counter(), image, examples, phrase, context)
        elif phrase:
            return await self._find_phrase(image, phrase, context)
        elif not len(found := await self.load_counter().count(image, (), context)):
            raise ToolError("no one kind of object stands out; name it, or give a box around one")
        return found.sort_left_to_right()

    async def _find_phrase(self, image: Image, phrase: str, context: Context) -> Detections:
        """Search for objects and for words, starting with whichever the phrase more likely is."""
        if quoted := QUOTED.fullmatch(phrase):
            page = await self.load_page_reader().read_page(image, context)
            return find_words(page, quoted[1] or quoted[2])
        listed = parse_listed_noun(phrase)
        names_object = bool(classes_for_phrase(phrase) or listed) and not CONTROL.fullmatch(phrase)
        objects = None
        if objects_first := names_object and not image.pdf:
            objects = await self._find_objects(image, phrase, context)
        if not objects:
            page = await self.load_page_reader().read_page(image, context)
            words = find_words(page, phrase)
            if not words and (control := CONTROL.fullmatch(phrase)):
                words = find_words(page, control[1])
            if words or (not names_object and len(page.regions) >= MIN_TEXT_REGIONS):
                return words
            if not objects_first:
                objects = await self._find_objects(image, phrase, context)
        if objects is None:
            raise ToolError(
                f"could not confirm '{phrase}' in the image, though it may be there; "
                "give a box around one example",
                "unknown_phrase",
            )
        return objects

    async def _find_objects(self, image: Image, phrase: str, context: Context) -> Detections | None:
        args = VisualGroundingTool.Args(
            query=phrase, image_id=context.memory.images.add_input(image)
        )
        try:
            evidence = await self.load_grounding_tool().run(args, context)
        except UnknownPhraseError:
            return None
        return next(value for value in evidence.values.values() if isinstance(value, Detections))


def find_words(page: DocumentPage, phrase: str) -> Detections:
    """Find each place where a line of a page shows a phrase, whatever its case and spacing."""
    letters = r"\s*".join(map(re.escape, "".join(phrase.split())))
    # Scripts that are written without spaces have no word boundaries.
    pattern = re.compile(rf"(?<![^\W\u0e00-\u9fff]){letters}(?![^\W\u0e00-\u9fff])", re.IGNORECASE)
    hits = [line.slice(*m.span()) for line in page.regions for m in pattern.finditer(line.text)]
    boxes, scores = as_boxes([hit.box for hit in hits]), np.array([hit.score for hit in hits])
    found = Detections(page.image, phrase, boxes, scores, tuple(h.text for h in hits), page.model)
    if page.unreadable or (page.text and not page.regions):
        found = replace(found, unreliable="some of the text could not be read or located")
    return found.to_original_image()


def parse_examples(like: Any) -> list[Box]:
    """Read one box, or a list of boxes, as `Reasoner.find` takes them."""
    try:
        boxes = np.asarray(() if like is None else like, float)
    except (TypeError, ValueError):
        boxes = np.zeros(1)
    if boxes.size and (boxes.ndim not in (1, 2) or boxes.shape[-1] != 4):
        raise InputError(
            f"like takes boxes as (left, top, right, bottom), not {one_line(repr(like), 60)}"
        )
    return [tuple(box) for box in as_boxes(boxes).tolist()]
