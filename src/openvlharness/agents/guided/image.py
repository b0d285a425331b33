"""Handlers for questions about images. Each calls tools and words their results as a finding.

A handler returns None if the tools give no usable evidence.
"""

from __future__ import annotations

import math
import re
from dataclasses import replace

import numpy as np

from openvlharness.agents.guided.query import Query, contains, word_pattern, word_set
from openvlharness.agents.guided.selection import split_description
from openvlharness.agents.guided.session import GuidedFinding, ToolSession
from openvlharness.base.text import Json
from openvlharness.media.cameras import MIN_TURN_DEGREES, CameraPoses, DepthMap
from openvlharness.media.geometry import Box, as_boxes
from openvlharness.tools.camera import CameraTrajectoryTool
from openvlharness.tools.coding import PythonCodingTool
from openvlharness.tools.depth import DepthEstimationTool
from openvlharness.tools.image_search import ReverseImageSearchTool
from openvlharness.tools.text_search import WebSearchTool
from openvlharness.tools.web_visit import WebpageVisitTool
from openvlharness.tools.zoom import ZoomInTool
from openvlharness.trajectory.sources import Basis, Source

MAX_TINY_MODEL_CHARACTERS = 4000
MIN_CLEAR_DEPTH_RATIO = 1.2
CAMERA_MOVES_QUESTION = re.compile(
    r"(?:is|was|does|did) the camera (?:(?P<moves>move|moving)|still|static|stationary|fixed)"
    r"(?: at all)?(?: in (?:the|this) image)?(?: \?)?"
)


async def handle_count(session: ToolSession, query: Query) -> GuidedFinding | None:
    """Count the objects that a model named, in each image."""
    sentences, counts = [], []
    for part in session.target_images(query):
        for phrase in query.objects:
            name, conditions = split_description(phrase)
            if (searches := await session.detect([name], part, conditions)) is None:
                return None
            counts.append(len(found := searches[0]))
            any_kind = f"{' or '.join(dict.fromkeys(found.labels))} (of any kind)"
            counted = any_kind if found.unchecked and len(found) else phrase
            doubt = f", but {found.unreliable}" if found.unreliable else ""
            place = session.image_name(part, query)
            sentences.append(f"The number of {counted} in {place} is {len(found)}{doubt}.")
    # The frames of a video show the same objects, so their total means nothing.
    if len(counts) > 1 and not session.frame_names:
        sentences.append(f"The number in all is {sum(counts)}.")
    return GuidedFinding(" ".join(sentences))


async def handle_locate(session: ToolSession, query: Query) -> GuidedFinding | None:
    """Say where the first object is: relative to the second, or else to the image's center."""
    if (found := await session.unique_boxes(query, 2)) is None:
        return None
    boxes = as_boxes([*found, (0, 0, *query.images[0].image.size)])
    (x, y), (other_x, other_y) = ((boxes[:2, :2] + boxes[:2, 2:]) / 2).tolist()
    across = f"{abs(x - other_x):.0f} pixels to the {'left' if x < other_x else 'right'} of"
    down = f"{abs(y - other_y):.0f} pixels {'above' if y < other_y else 'below'}"
    subject, reference = (*query.objects, "image")[:2]
    return GuidedFinding(
        f"The center of the {subject} is {across} and {down} that of the {reference}."
    )


async def handle_inspect(session: ToolSession, query: Query) -> GuidedFinding | None:
    """Crop a close-up of the query's first object."""
    if (boxes := await session.unique_boxes(query, 1)) is None:
        return None
    part = query.images[0]
    coords = session.state.context.box_format.from_pixels(boxes[0], part.image.size)
    (result,) = await session.call(ZoomInTool.name, [{"image_id": part.handle, "coords": coords}])
    if result.error:
        return None
    facts = f"A close-up of the {query.objects[0]} follows."
    return GuidedFinding(facts, images=tuple(result.message.image_parts))


async def handle_distance(session: ToolSession, query: Query) -> GuidedFinding | None:
    """Estimate how far one or two objects are from the camera, and which is closer."""
    if (boxes := await session.unique_boxes(query, 2)) is None:
        return None
    (result,) = await session.call(DepthEstimationTool.name, [{"image_id": query.images[0].handle}])
    if (depth := result.value(DepthMap)) is None:
        return None
    if not all(depths := [_median_depth(depth, box) for box in boxes]):
        return None
    objects, answer, is_clear = query.objects, "", False
    sentences = [
        f"The {name} is about {meters:.1f} metres from the camera."
        for name, meters in zip(objects, depths, strict=False)
        if depth.units == "meters"
    ]
    if len(depths) == 2:
        near, far = objects[:2] if depths[0] < depths[1] else objects[1::-1]
        sentences.append(f"The {near} is closer to the camera than the {far}.")
        is_clear = max(depths) > MIN_CLEAR_DEPTH_RATIO * min(depths)
        asks_for = [each for each in ("nearer", "farther") if word_set(each) & {*query.words}]
        if len(asks_for) == 1:
            winner = near if asks_for == ["nearer"] else far
            yes_or_no = "Yes" if winner == objects[0] else "No"
            answer = yes_or_no if query.yes_no else f"the {winner}"
    elif sentences and query.template.startswith("how far"):
        answer = f"about {depths[0]:.1f} metres"
    if not sentences:
        return None
    modifiers = query.modifiers - word_set("viewers", "nearer", "farther")
    if not replace(query, modifiers=modifiers).is_unconditional():
        answer = ""
    image = query.images[0].image
    searches = await session.detect(objects[:2], query.images[0]) or []
    is_sure = is_clear and all(len(s) == 1 and not (s.unchecked or s.unreliable) for s in searches)
    sources = [Source.in_image(image, box) for box in boxes]
    basis: Basis = "measured" if is_sure else "unchecked"
    return GuidedFinding.concluding(" ".join(sentences), answer, basis, sources)


def _median_depth(depth: DepthMap, box: Box) -> float:
    """Return the median depth in the middle of a box, or 0 if it is unknown.

    The corners of a box are mostly background.
    """
    left, top, right, bottom = box
    dx, dy = (right - left) / 4, (bottom - top) / 4
    rows = slice(math.floor(top + dy), math.ceil(bottom - dy))
    middle = depth.depth[rows, math.floor(left + dx) : math.ceil(right - dx)]
    return float(np.median(known)) if (known := middle[middle > 0]).size else 0.0


async def handle_camera(session: ToolSession, query: Query) -> GuidedFinding | None:
    """Estimate how the camera moved between the query's first and last images."""
    handles = [part.handle for part in session.target_images(query)]
    (result,) = await session.call(CameraTrajectoryTool.name, [{"image_ids": handles}])
    if (cameras := result.value(CameraPoses)) is None:
        return None
    first, *_others, last = cameras.views
    start, end = (session.image_name(query.images[view.index], query) for view in (first, last))
    roughly = ", roughly" if len(cameras.views) == 2 else ""  # two views constrain angles poorly
    facts = f"From {start} to {end}, the camera {last.description}{roughly}."
    answer, text = f"The camera {last.description}{roughly}", " ".join(query.words)
    asks_turn = contains(word_pattern("rotation"), text)
    sideways = last.rotations[0] if asks_turn else last.translations[0]
    is_clear = abs(last.yaw) >= MIN_TURN_DEGREES if asks_turn else sideways.salient
    if is_clear and "left" in query.words and "right" in query.words:
        answer = sideways.direction
    elif whether := CAMERA_MOVES_QUESTION.fullmatch(text):
        has_turned = any(abs(turn.amount) >= MIN_TURN_DEGREES for turn in last.rotations)
        has_moved = has_turned or any(move.salient for move in last.translations)
        answer = "Yes" if has_moved == bool(whether["moves"]) else "No"
    sources = [Source.in_image(query.images[view.index].image) for view in (first, last)]
    # The question was routed by its likeness to others, so not every word of it was checked.
    return GuidedFinding.concluding(facts, answer, "unchecked", sources)


async def handle_compute(session: ToolSession, query: Query) -> GuidedFinding | None:
    arguments = {"objective": "; ".join(query.objects)}
    return await _tool_finding(session, PythonCodingTool.name, arguments)


async def handle_search(session: ToolSession, query: Query) -> GuidedFinding | None:
    return await _tool_finding(session, WebSearchTool.name, {"query": " ".join(query.objects)})


async def handle_identify(session: ToolSession, query: Query) -> GuidedFinding | None:
    arguments = {"image_id": query.images[0].handle}
    return await _tool_finding(session, ReverseImageSearchTool.name, arguments)


async def handle_visit(session: ToolSession, query: Query) -> GuidedFinding | None:
    arguments = {"urls": list(query.objects), "goal": session.state.messages[-1].text}
    return await _tool_finding(session, WebpageVisitTool.name, arguments)


async def _tool_finding(session: ToolSession, tool: str, arguments: Json) -> GuidedFinding | None:
    """Call one tool and use its output as the finding, truncated for a tiny model."""
    (result,) = await session.call(tool, [arguments])
    if result.error:
        return None
    if session.state.profile.evidence_with_image:
        return GuidedFinding(result.message.text, images=tuple(result.message.image_parts))
    return GuidedFinding(result.message.text[:MAX_TINY_MODEL_CHARACTERS], replaces_image=True)
