"""Turning a sideways, upside-down or skewed page upright, with its text regions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from openvlharness.media.detections import TextRegion, Transcript
from openvlharness.media.geometry import Box, BoxTransform, as_boxes

MIN_SKEW = 1.5  # degrees; less does not mix up rows
MAX_SKEW = 25.0  # text that slants more is a label or an ornament
ANGLE_TOLERANCE = 4.0
MIN_AGREEMENT = 0.8  # the fraction of the text that must run in the page's direction
MIN_LINE_CHARACTERS = 6  # the angle of a shorter line is imprecise


def page_angle(regions: Sequence[TextRegion]) -> float:
    """Return the degrees clockwise by which nearly all the text is rotated, or else 0."""
    lines = [region for region in regions if len(region.text) >= MIN_LINE_CHARACTERS] or regions
    if not lines:
        return 0.0
    angles, weights = np.array([(line.angle, len(line.text)) for line in lines]).T
    offsets = (angles - angles[:, None] + 180) % 360 - 180
    agrees = np.abs(offsets) <= ANGLE_TOLERANCE
    best = int((agrees @ weights).argmax())
    if agrees[best] @ weights < MIN_AGREEMENT * weights.sum():
        return 0.0
    angle = float(angles[best] + np.average(offsets[best], weights=agrees[best] * weights**2))
    skew = (angle + 45) % 90 - 45
    if abs(skew) > MAX_SKEW:
        return 0.0
    return round(angle - skew if abs(skew) < MIN_SKEW else angle, 1) % 360


def make_upright(transcript: Transcript) -> Transcript:
    """Return the transcript on a rotation of its image in which the text is level."""
    if not (angle := page_angle(transcript.regions)):
        return transcript
    image = transcript.image.rotate(angle)
    transform = image.to_parent.inverse()
    regions = tuple(_rotate(region, angle, transform) for region in transcript.regions)
    unreadable = tuple(_level_box(box, angle, transform) for box in transcript.unreadable)
    return replace(transcript, image=image, regions=regions, unreadable=unreadable)


def _rotate(region: TextRegion, angle: float, transform: BoxTransform) -> TextRegion:
    return replace(
        region,
        box=_level_box(region.box, angle, transform),
        words=tuple(_rotate(word, angle, transform) for word in region.words),
        angle=round((region.angle - angle + 180) % 360 - 180, 2),
    )


def _level_box(box: Box, angle: float, transform: BoxTransform) -> Box:
    """Return the box of a rectangle once it is level, given the box around it while rotated."""
    cos, sin = abs(math.cos(math.radians(angle))), abs(math.sin(math.radians(angle)))
    outer = np.array([box[2] - box[0], box[3] - box[1]])
    sides = np.linalg.solve([[cos, sin], [sin, cos]], outer)
    if sides.min() < 1:  # the rectangle was at another angle than the page
        sides = outer if cos > sin else outer[::-1]
    center = transform(as_boxes(box)).reshape(2, 2).mean(axis=0)
    left, top, right, bottom = np.round([*center - sides / 2, *center + sides / 2], 1).tolist()
    return left, top, right, bottom
