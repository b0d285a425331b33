"""The visual grounding tool: open-vocabulary object detection, with optional masks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import orjson
from pydantic import Field

from openvlharness.backends.crop_check import ConditionVerdict, CropChecker, is_sure
from openvlharness.backends.protocols import (
    MAX_EXAMPLES,
    Detector,
    ObjectCounter,
    Segmenter,
    count_examples,
)
from openvlharness.base.errors import ToolError, UnavailableError
from openvlharness.base.text import Json
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.draw import draw_detections
from openvlharness.media.geometry import BoxFormat
from openvlharness.media.image import Image
from openvlharness.memory.values import slugify
from openvlharness.tools.base import Arguments, Capability, Evidence, ImageHandle
from openvlharness.trajectory.events import EvidenceLayer

MIN_SUGGESTED_GUESS_SCORE = 0.25
MIN_KEPT_GUESS_SCORE = 0.02
MAX_CONDITIONS = 4

ModelBox = Annotated[list[float], Field(min_length=4, max_length=4)]


class VisualGroundingTool(Capability):
    """Find every instance of a thing. Returns their number, their boxes and a numbered overlay.
    The detector can miss things or mistake them, so check the overlay."""

    name = "Visual_Grounding_Tool"

    class Args(Arguments):
        query: str = Field(min_length=1, max_length=300)
        """One short noun phrase, such as "red mug". No question, relation or instruction."""
        image_id: ImageHandle | None = None
        conditions: list[str] = Field(default_factory=list, max_length=MAX_CONDITIONS)
        """Keeps only the instances that look so, each judged on its own crop: a colour, clothing,
        state or action, such as "red", "sitting" or "not wearing a helmet"."""
        examples: list[ModelBox] = Field(default_factory=list, max_length=MAX_EXAMPLES)
        """If words fail for many similar things, boxes around one to three of them, each as
        {box_format}. Everything that looks like them is found."""

    def __init__(
        self,
        detector: Detector,
        segmenter: Segmenter | None = None,
        checker: CropChecker | None = None,
        counter: ObjectCounter | None = None,
    ) -> None:
        """With a `segmenter`, every call also computes masks, which is slow on a CPU."""
        self._detector = detector
        self._segmenter = segmenter
        self._checker = checker
        self._counter = counter

    @property
    def schema(self) -> Json:
        schema = super().schema
        if self._checker is None:
            del schema["properties"]["conditions"]
        if self._counter is None:
            del schema["properties"]["examples"]
        return schema

    async def run(self, args: Args, context: Context) -> Evidence:
        image = context.memory.image(args.image_id)
        detections = (await self._detect(image, args, context)).sort_left_to_right()
        checks, layers = "", []
        if args.conditions and self._checker is None:
            detections = replace(detections, unchecked=", ".join(args.conditions))
        elif args.conditions and self._checker and len(detections):
            verdicts = await self._checker.judge_all(detections, args.conditions, context)
            checks = f" of {len(detections)} checked"
            detections, rejected = _apply_verdicts(detections, args.conditions, verdicts)
            layers.append(detections_layer(rejected, "rejected"))
        if self._segmenter is not None:
            detections = await add_masks(detections, self._segmenter, context)
        layers.insert(0, detections_layer(detections, "objects"))
        if (guess := usable_best_guess(detections)) is not None:
            layers.append(detections_layer(guess, "guess"))
        when = "" if image.origin.seconds is None else f" at {image.origin.seconds:.1f} s"
        summary = f"{len(detections) or 'none'} found{checks}{when}"
        if len(detections) and detections.unchecked:
            summary += f" (not checked: {detections.unchecked})"
        if len(detections) and detections.unreliable:
            summary += f" (unsure: {detections.unreliable})"
        evidence = detections_evidence(detections, context)
        text = evidence.text
        if checks:
            text = text if len(detections) else "None passed."
            text += "\nThe verdict on each crop, from left to right: "
            text += "; ".join(verdict.label for verdict in verdicts)
        return replace(
            evidence,
            text=text,
            values={f"segment_{slugify(args.query)}": detections},
            summary=summary,
            layers=[layer for layer in layers if layer.boxes],
        )

    async def _detect(self, image: Image, args: Args, context: Context) -> Detections:
        if not args.examples:
            return await self._detector.detect(image, args.query, context)
        if self._counter is None:
            raise ToolError("this detector takes no examples", "invalid_tool_arguments")
        boxes = [context.box_format.to_pixels(box, image.size) for box in args.examples]
        return await count_examples(self._counter, image, boxes, args.query, context)


def detections_evidence(detections: Detections, context: Context) -> Evidence:
    """Describe detections for a model, with their numbered overlay."""
    if not len(detections):
        text, overlays = _describe_no_detections(detections, context.box_format), []
    else:
        text, overlays = _describe_detections(detections, context), [draw_detections(detections)]
    data = _result_data(detections) | {"rendered_image": overlays[0].id if overlays else None}
    return Evidence(text, images=overlays, data=data)


def _apply_verdicts(
    found: Detections, conditions: Sequence[str], verdicts: Sequence[ConditionVerdict]
) -> tuple[Detections, Detections]:
    """Split detections into those that passed, and the others, labelled with their verdicts.

    An object that only just passed has the verdict's probability as its score.
    """
    probabilities = np.array([verdict.probability for verdict in verdicts])
    passed = np.array([verdict.passed for verdict in verdicts])
    sure = np.array([is_sure(verdict.probability) for verdict in verdicts])
    doubt = "" if sure.all() else f"{(~sure).sum()} of {len(found)} crops could not be judged well"
    found = replace(
        found,
        query=f"{found.query} ({', '.join(conditions)})",
        scores=np.where(sure, found.scores, probabilities),
        best_guess=None,
        unreliable=found.unreliable or doubt,
    )
    labels = tuple(verdict.label for verdict in verdicts)
    return found[passed], replace(found, labels=labels, scores=1 - probabilities)[~passed]


def unchecked_notes(part: str) -> list[str]:
    """Word a warning for the model if the detector ignored `part` of its phrase."""
    return [f"The detector could not check this part, so check it: {part}."] if part else []


def detection_caveats(detections: Detections) -> list[str]:
    """Word what a model should check for itself before it relies on detections."""
    doubt = [f"The number may be wrong: {detections.unreliable}."] if detections.unreliable else []
    return unchecked_notes(detections.unchecked) + doubt


def usable_best_guess(detections: Detections) -> Detections | None:
    """Return the top candidate of a search that found nothing, unless its score is mere noise."""
    guess = None if len(detections) else detections.best_guess
    return guess if guess and guess.scores[0] >= MIN_KEPT_GUESS_SCORE else None


async def add_masks(detections: Detections, segmenter: Segmenter, context: Context) -> Detections:
    """Segment detections that have no masks. If the segmenter is unavailable, keep the boxes."""
    if detections.masks is not None:
        return detections
    try:
        return await segmenter.segment(detections, context)
    except UnavailableError as error:
        context.degrade("masks_unavailable", f"Boxes only, no masks: {error}")
        return detections


def detections_layer(
    detections: Detections, kind: Literal["objects", "guess", "rejected"]
) -> EvidenceLayer:
    """Convert detections to the layer that the report draws over their image."""
    return EvidenceLayer(
        kind,
        detections.image.id,
        detections.query,
        tuple(tuple(box) for box in detections.boxes.round(2).tolist()),
        labels=detections.labels,
        scores=tuple(detections.scores.round(3).tolist()),
        masks=tuple(mask.runs for mask in detections.masks or ()),
        unreliable=detections.unreliable,
        unchecked=detections.unchecked,
    )


def _describe_detections(detections: Detections, context: Context) -> str:
    image, boxes, details = detections.image, context.box_format, context.memory.settings.details
    rows: list[Json] = [
        {boxes.key: boxes.from_pixels(each.box, image.size), "label": each.label}
        for each in detections
    ]
    caveats, where = detection_caveats(detections), ""
    if details:
        where = f" in {context.memory.images.handle_of(image) or 'the image'}"
        for number, (row, each) in enumerate(
            zip(rows, detections.to_original_image(), strict=True)
        ):
            row |= {"number": number + 1, "score": round(each.score, 2)}
            if image.parent:
                original = context.memory.images.handle_of(image.original)
                row[f"in_{original}"] = boxes.from_pixels(each.box, image.original.size)
    listing = ",\n".join(orjson.dumps(row).decode() for row in rows)
    heading = (
        f'Found {len(detections)} for "{detections.query}"{where}, '
        "in the order of the numbers on the overlay."
    )
    block = f"```json\n[{listing}]\n```"
    return "\n".join([*caveats, heading, block] if details else [heading, block, *caveats])


def _describe_no_detections(detections: Detections, boxes: BoxFormat) -> str:
    text = f'Found nothing for "{detections.query}".'
    if (guess := usable_best_guess(detections)) and guess.scores[0] >= MIN_SUGGESTED_GUESS_SCORE:
        box = boxes.from_pixels(guess.boxes[0].tolist(), detections.image.size)
        return f"{text} There is a doubtful candidate at {box}, which you may want to check."
    return f"{text} If you believe that it is there, try a simpler phrase or look for it yourself."


def _result_data(detections: Detections) -> Json:
    boxes, size = detections.boxes.round(2).tolist(), detections.image.size
    return {
        "query": detections.query,
        "model_id": detections.model,
        "size": [detections.image.height, detections.image.width],
        "boxes": boxes,
        "boxes_normalized": [BoxFormat.XYXY.from_pixels(box, size) for box in boxes],
        "scores": detections.scores.round(3).tolist(),
        "labels": list(detections.labels),
        "masks": None if detections.masks is None else [mask.counts for mask in detections.masks],
        "num_masks": None if detections.masks is None else len(detections.masks),
    }
