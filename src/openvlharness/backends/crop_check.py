"""Checking a condition on one object's crop: by its pixels if they settle a colour, and otherwise
by asking a language model one yes/no question.
"""

from __future__ import annotations

import asyncio
import math
import re
from dataclasses import dataclass

import numpy as np

from openvlharness.context import Context
from openvlharness.media.geometry import Box
from openvlharness.media.image import Image
from openvlharness.models.types import ChatMessage, ChatModel, ImagePart, ModelRequest

CHECK_ROLE = "checker"
CROP_MARGIN = 0.1  # of the box, on each side
CROP_SIDE = 384  # as accurate with SmolVLM-500M as its full tile, in half the time
SURE_PROBABILITY = 0.8
MIN_CLEAR_SIZE = 32  # the square root of a box's area, in pixels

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

    question: str
    """A yes/no question about the object's crop. Empty if a crop cannot show the answer."""
    negated: bool = False
    """Whether the object passes if the answer is no."""
    color: str = ""
    """A colour that the crop has to contain for the answer to be yes."""
    is_color_only: bool = False
    """Whether the question asks only whether the whole object has that colour."""


@dataclass(frozen=True)
class CropChecker:
    """A backend that judges conditions on the crops of detected objects."""

    model: ChatModel

    async def judge(
        self, image: Image, box: Box, condition: ObjectCondition, context: Context
    ) -> float:
        """Return the probability that the object in a box satisfies a condition."""
        if not condition.question:
            return 0.5
        yes = await asyncio.to_thread(_judge_by_pixels, image, box, condition)
        if yes is None:
            yes = await self.check(image, box, condition.question, context)
            if math.sqrt((box[2] - box[0]) * (box[3] - box[1])) < MIN_CLEAR_SIZE:
                yes = 0.5 + (yes - 0.5) / 2  # never sure
        return 1 - yes if condition.negated else yes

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
    if (
        in_range & (saturation > MIN_SATURATION) & (value > MIN_VALUE)
    ).mean() < MAX_ABSENT_FRACTION:
        return 0.0
    if condition.is_color_only and condition.color in FLAT_COLORS:
        error = abs((hue * 360 - FLAT_COLORS[condition.color] + 180) % 360 - 180)
        is_pure = (error <= MAX_FLAT_HUE_ERROR) & (saturation > 0.6) & (value > 0.45)
        if is_pure.mean() >= MIN_FLAT_FRACTION:
            return 1.0
    return None
