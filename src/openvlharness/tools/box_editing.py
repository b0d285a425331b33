"""The box editing tool, with which a model corrects what the detector found."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from pydantic import Field

from openvlharness.base.errors import ToolError
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import as_boxes, box_areas
from openvlharness.memory import WorkingMemory
from openvlharness.memory.values import ValueBinding, slugify
from openvlharness.tools.base import Arguments, Capability, Evidence, ImageHandle
from openvlharness.tools.grounding import ModelBox, detections_evidence, detections_layer

MAX_ADDED_BOXES = 300
RENUMBERED = "The boxes are numbered anew; use these numbers from now on."


class BoxEditingTool(Capability):
    """Correct the boxes of a search: keep or drop some by their numbers, and add your own. With a
    new name it marks things that no search found. The result replaces the search's."""

    name = "Box_Editing_Tool"
    reads_results = True

    class Args(Arguments):
        query: str = Field(min_length=1, max_length=300)
        """The phrase that was searched for, or a name for the things that you mark."""
        image_id: ImageHandle | None = None
        keep: list[int] | None = None
        """The only numbers to keep."""
        drop: list[int] = Field(default_factory=list)
        add: list[ModelBox] = Field(default_factory=list, max_length=MAX_ADDED_BOXES)
        """New boxes, each as {box_format}."""

    def applies_to(self, memory: WorkingMemory) -> bool:
        return memory.settings.values

    async def run(self, args: Args, context: Context) -> Evidence:
        binding = _find_search(args, context.memory)
        if binding and isinstance(binding.value, Detections):
            found = binding.value
        else:
            image = context.memory.image(args.image_id)
            found = Detections(image, args.query, as_boxes([]), np.zeros(0), ())
        numbers = range(1, len(found) + 1)
        if unknown := sorted({*(args.keep or ()), *args.drop}.difference(numbers)):
            there = f"its boxes are 1 to {len(found)}" if len(found) else "it has no boxes here"
            raise ToolError(f"'{args.query}' has no box {unknown[0]}; {there}")
        wanted = set(numbers if args.keep is None else args.keep).difference(args.drop)
        is_kept = np.array([number in wanted for number in numbers], bool)
        edited = _with_boxes(found[is_kept], args, context).sort_left_to_right()

        evidence = detections_evidence(edited, context)
        dropped = replace(found, labels=("dropped",) * len(found))[~is_kept]
        layers = [replace(detections_layer(edited, "objects"), replaces=True)]
        layers += [detections_layer(dropped, "rejected")] if len(dropped) else []
        if binding:
            binding.value = edited
        return replace(
            evidence,
            text=f"{RENUMBERED}\n{evidence.text}" if len(edited) else "No boxes are left.",
            values={} if binding else {f"segment_{slugify(args.query)}": edited},
            summary=f"{len(edited)} after dropping {len(dropped)} and adding {len(args.add)}",
            layers=layers,
        )


def _find_search(args: BoxEditingTool.Args, memory: WorkingMemory) -> ValueBinding | None:
    """Return the latest stored search for the phrase, on the named image if there is one."""
    image = memory.image(args.image_id) if args.image_id else None
    for binding in reversed(list(memory.values)):
        if isinstance(found := binding.value, Detections) and image in (None, found.image):
            names = (binding.name, found.query, str(binding.arguments.get("query")))
            if args.query.casefold() in map(str.casefold, names):
                return binding
    return None


def _with_boxes(kept: Detections, args: BoxEditingTool.Args, context: Context) -> Detections:
    added = as_boxes([context.box_format.to_pixels(box, kept.image.size) for box in args.add])
    edited = replace(
        kept,
        boxes=np.concatenate([kept.boxes, added]),
        scores=np.concatenate([kept.scores, np.ones(len(added))]),
        labels=(*kept.labels, *[args.query] * len(added)),
        masks=None if args.add else kept.masks,
        unchecked="",
        unreliable="",
        best_guess=None,
        edited=True,
    )
    if not box_areas(edited.boxes[len(kept) :]).all():
        raise ToolError(f"a new box is empty or outside; give {context.box_format.description}")
    return edited
