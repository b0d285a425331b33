"""Checking a condition on one object's crop: by its pixels if they settle a colour, and otherwise
by asking a language model one yes/no question.
"""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from openvlharness.base.text import singularize
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import Box, box_areas, intersection_areas
from openvlharness.media.image import Image
from openvlharness.models.types import ChatMessage, ChatModel, ImagePart, ModelRequest

CHECK_ROLE = "checker"
CROP_MARGIN = 0.1  # of the box, on each side
CROP_SIDE = 512  # SmolVLM's full tile; at 384 it is faster, but often says a hesitant no
SURE_PROBABILITY = 0.8
MIN_CLEAR_SIZE = 32  # the square root of a box's area, in pixels
MAX_SHARED_FRACTION = 0.4  # of a box, covered by another
MAX_CROPS = 16  # each takes seconds on a CPU

HUE_RANGES = {  # in degrees; neighbours overlap, as people's names for colours do
    "red": (325, 22),
    "orange": (8, 48),
    "yellow": (35, 75),
    "green": (60, 185),
    "blue": (170, 265),
    "purple": (245, 330),
    "pink": (285, 20),
}
MIN_SATURATION, MIN_VALUE = 0.15, 0.1
MAX_ABSENT_FRACTION = 0.01  # of a box's pixels
FLAT_COLORS = {"red": 0, "yellow": 60, "green": 120, "blue": 230}
MAX_FLAT_HUE_ERROR = 14
MIN_FLAT_FRACTION = 0.85


@dataclass(frozen=True)
class ObjectCondition:
    """Something that an object may or may not satisfy, such as "not wearing a helmet"."""

    predicate: str
    """What follows "it is", without any negation: "red", "wearing a helmet" or "a woman"."""
    negated: bool = False

    @classmethod
    def parse(cls, text: str) -> ObjectCondition:
        text = re.sub(r"^(?:(?:is|are) )?", "", " ".join(text.lower().split()))
        text = re.sub(r"^without ", "not with ", text)
        return cls(text.removeprefix("not "), text.startswith("not "))

    @property
    def color(self) -> str:
        """A colour that the crop has to contain for the predicate to hold, if there is one."""
        words = self.predicate.split()
        is_open = not {"or", "no", "not", "but", "than", "except"}.isdisjoint(words)
        return "" if is_open else next((word for word in words if word in HUE_RANGES), "")

    def question(self, noun: str) -> str:
        if self.predicate.startswith("with "):
            return f"Does this {noun} have {self.predicate.removeprefix('with ')}?"
        return f"Is this {noun} {self.predicate}?"


@dataclass(frozen=True)
class ConditionVerdict:
    """Whether one object satisfies some conditions."""

    probability: float
    condition: str
    """The condition that it is least likely to satisfy."""

    @property
    def passed(self) -> bool:
        return self.probability > 0.5

    @property
    def label(self) -> str:
        """The verdict in words, such as "not red", with a question mark if it is unsure."""
        opposite = f"not {self.condition}".removeprefix("not not ")
        return (self.condition if self.passed else opposite) + "?" * (not is_sure(self.probability))


@dataclass(frozen=True)
class CropChecker:
    """A backend that judges conditions on the crops of detected objects."""

    model: ChatModel

    async def judge_all(
        self, found: Detections, conditions: Sequence[str], context: Context
    ) -> list[ConditionVerdict]:
        """Judge each detected object. The model is asked about only the `MAX_CROPS` largest."""
        areas = box_areas(found.boxes)
        ranks = np.argsort(np.argsort(-areas))
        overlaps = intersection_areas(found.boxes, found.boxes)
        np.fill_diagonal(overlaps, 0)

        async def judge(index: int) -> ConditionVerdict:
            box, _, label, _ = found[index]
            is_shared = overlaps[index].max() > MAX_SHARED_FRACTION * areas[index]
            verdicts = []
            for text in conditions:
                condition = ObjectCondition.parse(text)
                yes = await asyncio.to_thread(_judge_by_pixels, found.image, box, condition)
                if yes is None and ranks[index] >= MAX_CROPS:
                    yes = 0.5
                elif yes is None:
                    question = condition.question(singularize(label.lower()))
                    yes = await self.check(found.image, box, question, context)
                    # A yes may be about the neighbour that fills much of the box.
                    if areas[index] < MIN_CLEAR_SIZE**2 or (is_shared and yes > 0.5):
                        yes = 0.5 + (yes - 0.5) / 2  # never sure
                verdicts.append(ConditionVerdict(1 - yes if condition.negated else yes, text))
                if verdicts[-1].probability <= 1 - SURE_PROBABILITY:
                    break
            return min(verdicts, key=lambda verdict: verdict.probability)

        return await asyncio.gather(*map(judge, range(len(found))))

    async def check(self, image: Image, box: Box, question: str, context: Context) -> float:
        """Return the probability that the model answers yes to a question about a box's crop.

        An in-process model gives it by its logits. A served model's reply gives 0 or 1, or 0.5 if
        it says neither.
        """
        parts = (ImagePart(_crop(image, box)), f"{question}\nAnswer yes or no.")
        request = ModelRequest(
            (ChatMessage("user", parts, purpose="question"),),
            role=CHECK_ROLE,
            seed=context.seed,
            max_pixels=CROP_SIDE**2,
            choices=("yes", "no"),
        )
        reply = await self.model.complete(request, context)
        if logits := reply.choice_logits:
            return (1 + math.tanh((logits["yes"] - logits["no"]) / 2)) / 2
        word = re.match(r"\W*(?:answer\W*)?(yes|no)\b", reply.text.lower())
        return float(word[1] == "yes") if word else 0.5


def is_sure(probability: float) -> bool:
    """Whether a probability is far enough from even odds to count as checked."""
    return max(probability, 1 - probability) >= SURE_PROBABILITY


def _crop(image: Image, box: Box) -> Image:
    """Crop a box with a margin, enlarged if it is small."""
    left, top, right, bottom = box
    dx, dy = CROP_MARGIN * (right - left), CROP_MARGIN * (bottom - top)
    region = _pixel_region(image, (left - dx, top - dy, right + dx, bottom + dy))
    longest = max(region[2] - region[0], region[3] - region[1])
    return image.crop(region, max(1.0, CROP_SIDE / longest))


def _pixel_region(image: Image, box: Box) -> tuple[int, int, int, int]:
    """Round a box to at least one whole pixel inside the image."""
    left, top = (min(max(0, round(box[i])), image.size[i] - 1) for i in (0, 1))
    right, bottom = min(image.width, round(box[2])), min(image.height, round(box[3]))
    return left, top, max(right, left + 1), max(bottom, top + 1)


def _judge_by_pixels(image: Image, box: Box, condition: ObjectCondition) -> float | None:
    """Return 0 if a box lacks the condition's colour, 1 if that colour fills it, and else None."""
    if condition.color not in HUE_RANGES:
        return None
    pixels = image.pixels().crop(_pixel_region(image, box)).resize((48, 48)).convert("HSV")
    hue, saturation, value = np.asarray(pixels).T / 255
    start, stop = HUE_RANGES[condition.color]
    in_range = (hue * 360 - start) % 360 < (stop - start) % 360
    has_color = in_range & (saturation > MIN_SATURATION) & (value > MIN_VALUE)
    if has_color.mean() < MAX_ABSENT_FRACTION:
        return 0.0
    if condition.predicate in FLAT_COLORS:
        error = abs((hue * 360 - FLAT_COLORS[condition.color] + 180) % 360 - 180)
        is_pure = (error <= MAX_FLAT_HUE_ERROR) & (saturation > 0.6) & (value > 0.45)
        if is_pure.mean() >= MIN_FLAT_FRACTION:
            return 1.0
    return None
