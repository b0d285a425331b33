"""Where the things that a phrase names are."""

from __future__ import annotations

from typing import Literal

import orjson
from pydantic import Field

from openvlharness.backends.protocols import Detector, Segmenter
from openvlharness.base.errors import UnavailableError
from openvlharness.base.text import Json
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.draw import draw_detections
from openvlharness.media.geometry import BoxFormat
from openvlharness.memory import slugify
from openvlharness.tools.base import Arguments, Capability, Evidence, ImageHandle
from openvlharness.trajectory.events import EvidenceLayer

MIN_SUGGESTED_GUESS_SCORE = 0.25
MIN_KEPT_GUESS_SCORE = 0.02


class VisualGroundingTool(Capability):
    """Find every instance of a thing. Returns their number, their boxes and a numbered overlay.
    The detector can miss things or mistake them, so check the overlay."""

    name = "Visual_Grounding_Tool"

    class Args(Arguments):
        query: str = Field(min_length=1, max_length=300)
        """One short noun phrase, such as "red mug". No question, relation or instruction."""
        image_id: ImageHandle | None = None

    def __init__(self, detector: Detector, segmenter: Segmenter | None = None) -> None:
        """With a `segmenter` every call gives masks too, which is slow on a CPU."""
        self._detector = detector
        self._segmenter = segmenter

    async def run(self, args: Args, context: Context) -> Evidence:
        image = context.memory.image(args.image_id)
        found = (await self._detector.detect(image, args.query, context)).sort_left_to_right()
        if self._segmenter is not None:
            found = await add_masks(found, self._segmenter, context)
        layers = [detections_layer(found, "objects")]
        if (guess := usable_best_guess(found)) is not None:
            layers.append(detections_layer(guess, "guess"))
        drawn = [draw_detections(found)] if len(found) else []
        when = "" if image.origin.seconds is None else f" at {image.origin.seconds:.1f} s"
        return Evidence(
            _describe_detections(found, context.box_format)
            if len(found)
            else _describe_no_detections(found, context),
            images=drawn,
            values={f"segment_{slugify(args.query)}": found},
            summary=f"{len(found) or 'none'} found{when}"
            + (f" (not checked: {found.unchecked})" if len(found) and found.unchecked else ""),
            layers=[layer for layer in layers if layer.boxes],
            data={**_result_data(found), "rendered_image": drawn[0].id if drawn else None},
        )


def usable_best_guess(found: Detections) -> Detections | None:
    """The likeliest candidate of a search that found nothing, unless it is mere noise."""
    guess = None if len(found) else found.best_guess
    return guess if guess and guess.scores[0] >= MIN_KEPT_GUESS_SCORE else None


async def add_masks(found: Detections, segmenter: Segmenter, context: Context) -> Detections:
    if found.masks is not None:
        return found
    try:
        return await segmenter.segment(found, context)
    except UnavailableError as error:
        context.degrade("masks_unavailable", f"Boxes only, no masks: {error}")
        return found


def detections_layer(found: Detections, kind: Literal["objects", "guess"]) -> EvidenceLayer:
    return EvidenceLayer(
        kind,
        found.image.id,
        found.query,
        tuple(tuple(box) for box in found.boxes.round(2).tolist()),
        found.labels,
        tuple(found.scores.round(3).tolist()),
        tuple(mask.runs for mask in found.masks or ()),
    )


def _describe_detections(found: Detections, boxes: BoxFormat) -> str:
    rows = (
        orjson.dumps({boxes.key: boxes.from_pixels(box, found.image.size), "label": label}).decode()
        for box, label in zip(found.boxes.tolist(), found.labels, strict=True)
    )
    listing = ",\n".join(rows)
    lines = [
        f'Found {len(found)} for "{found.query}", in the order of the numbers on the overlay.',
        f"```json\n[{listing}]\n```",
    ]
    if found.unchecked:
        lines.append(f"The detector could not check this part, so check it: {found.unchecked}.")
    return "\n".join(lines)


def _describe_no_detections(found: Detections, context: Context) -> str:
    text = f'Found nothing for "{found.query}".'
    if (guess := usable_best_guess(found)) and guess.scores[0] >= MIN_SUGGESTED_GUESS_SCORE:
        box = context.box_format.from_pixels(guess.boxes[0].tolist(), found.image.size)
        return f"{text} There is a doubtful candidate at {box}, which you may want to check."
    return f"{text} If you believe that it is there, try a simpler phrase or look for it yourself."


def _result_data(found: Detections) -> Json:
    boxes, size = found.boxes.round(2).tolist(), found.image.size
    return {
        "query": found.query,
        "model_id": found.model,
        "size": [found.image.height, found.image.width],
        "boxes": boxes,
        "boxes_normalized": [BoxFormat.XYXY.from_pixels(box, size) for box in boxes],
        "scores": found.scores.round(3).tolist(),
        "labels": list(found.labels),
        "masks": None if found.masks is None else [mask.counts for mask in found.masks],
        "num_masks": None if found.masks is None else len(found.masks),
    }
