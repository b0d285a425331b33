"""Handlers for questions about images. Each calls tools and words their results as a finding.

A handler returns None if the tools give no usable evidence.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from openvlharness.agents.guided.query import OPPOSITE_SIDE, SIDE_WORDS, Phrases, Query
from openvlharness.agents.guided.session import GuidedFinding, ToolSession
from openvlharness.base.text import Json
from openvlharness.media.cameras import MIN_TURN_DEGREES, CameraPoses, DepthMap
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import Box, as_boxes
from openvlharness.tools.camera import CameraTrajectoryTool
from openvlharness.tools.coding import PythonCodingTool
from openvlharness.tools.depth import DepthEstimationTool
from openvlharness.tools.grounding import MIN_SUGGESTED_GUESS_SCORE
from openvlharness.tools.image_search import ReverseImageSearchTool
from openvlharness.tools.text_search import WebSearchTool
from openvlharness.tools.web_visit import WebpageVisitTool
from openvlharness.tools.zoom import ZoomInTool

MAX_TINY_MODEL_CHARACTERS = 4000


async def handle_count(session: ToolSession, query: Query) -> GuidedFinding | None:
    """Count the query's objects in each image, and add up or compare the counts."""
    if (searches := await _detect_in_images(session, query)) is None:
        return None
    if len(searches) == 1 and not len(searches[0][1]):  # "how many" presumes that there are some
        place, found = searches[0]
        searches = [(place, session.best_detection(found, MIN_SUGGESTED_GUESS_SCORE) or found)]
    counts = [len(found) for _, found in searches]
    sentences = [
        f"The number of {_verified_name(found)} in {place} is {len(found)}."
        for place, found in searches
    ]
    conclusive, conclusion = _is_conclusive(query, searches), ""
    if query.comparison:
        if conclusive and len(counts) == len(query.objects) == 2:
            conclusion = _compare_counts(query, query.comparison * (counts[0] - counts[1]))
    elif len(counts) == 1:
        conclusion = str(counts[0]) if conclusive else ""
    elif not query.itemized:
        sentences.append(f"The number in all is {sum(counts)}.")
        # The frames of a video show the same objects, so their total is not the answer.
        if conclusive and len(query.objects) == 1 and not session.frame_names:
            conclusion = str(sum(counts))
    return GuidedFinding(" ".join(sentences), conclusion=conclusion, conclusive=conclusive)


def _compare_counts(query: Query, margin: int) -> str:
    """Answer a "more" or "fewer" question, where the first object wins by `margin`."""
    if query.how_many:
        return str(margin) if margin >= 0 else ""
    if query.yes_no:
        return "yes" if margin > 0 else "no"
    return query.objects[0 if margin > 0 else 1] if margin else "neither"


async def handle_exists(session: ToolSession, query: Query) -> GuidedFinding | None:
    """Check whether the query's objects are in its images."""
    if (searches := await _detect_in_images(session, query)) is None:
        return None
    sentences = [
        f"{place} shows {_verified_name(found) if len(found) else f'no {found.query}'}."
        for place, found in searches
    ]
    present = {found.query for _, found in searches if len(found)}
    holds = bool(present) if query.any_of else len(present) == len(query.objects)
    return presence_finding(session, sentences, holds if _is_conclusive(query, searches) else None)


def presence_finding(
    session: ToolSession, sentences: list[str], answer: bool | None
) -> GuidedFinding | None:
    """Build the finding for an "is there" question. `answer` is None if it is not settled."""
    if answer is None:
        # A tiny model would take "there is a car" as proof of "there is a red car".
        is_usable = session.state.profile.evidence_with_image
        return GuidedFinding(join_sentences(sentences)) if is_usable else None
    facts = join_sentences([f"{'Yes' if answer else 'No'}, {sentences[0]}", *sentences[1:]])
    return GuidedFinding(facts, yes_or_no="yes" if answer else "no", conclusive=True)


def join_sentences(sentences: Iterable[str]) -> str:
    """Join sentences with spaces, capitalizing the first letter of each."""
    return " ".join(sentence[0].upper() + sentence[1:] for sentence in sentences)


async def _detect_in_images(
    session: ToolSession, query: Query
) -> list[tuple[str, Detections]] | None:
    """Detect each object in each image, and pair each result with its image's name."""
    searches = []
    for part in session.target_images(query):
        if (found := await session.detect(query.objects, part)) is None:
            return None
        searches += [(session.image_name(part, query), detections) for detections in found]
    return searches


def _is_conclusive(query: Query, searches: list[tuple[str, Detections]]) -> bool:
    """Whether the detections settle a count or presence question.

    Finding nothing also settles a narrower question: no cars means no red cars.
    """
    if not any(len(found) for _, found in searches):
        return not (query.negated or query.has_truncated_object)
    return query.is_unconditional() and not any(found.unchecked for _, found in searches)


def _verified_name(found: Detections) -> str:
    """Name the detected objects, leaving out any attribute that the detector did not check."""
    if not (found.unchecked and len(found)):
        return found.query
    return f"{' or '.join(dict.fromkeys(found.labels))} (of any kind)"


async def handle_locate(session: ToolSession, query: Query) -> GuidedFinding | None:
    """Find where the first object is: relative to the second, or else to the image's center."""
    position, objects = query.position, query.objects
    # "Is it looking to the left?" and "which cup is on the left?" need more than a box's position.
    conclusive = query.is_unconditional({*SIDE_WORDS, "one"}) and not position.indefinite
    if session.state.profile.routing == "embeddings" and not conclusive:
        return None
    if (found := await session.unique_boxes(query, 2)) is None:
        return None
    boxes = as_boxes([*found, (0, 0, *query.images[0].image.size)])
    (x, y), (other_x, other_y) = ((boxes[:2, :2] + boxes[:2, 2:]) / 2).tolist()
    across, down = "left" if x < other_x else "right", "above" if y < other_y else "below"
    sides = [side for side in (across, down) if {side, OPPOSITE_SIDE[side]} & position.sides]
    if not sides:
        sides = [across if position.horizontal or abs(x - other_x) > abs(y - other_y) else down]
    facts = " ".join(_describe_relation(objects, side) for side in sides)
    if not conclusive:
        return GuidedFinding(facts)
    holds, names_one_side = position.sides == set(sides), len(position.sides) == 1
    if names_one_side and query.yes_no:
        facts = f"{'Yes' if holds else 'No'}. {facts}"
        return GuidedFinding(facts, yes_or_no="yes" if holds else "no", conclusive=True)
    asks_which = names_one_side and position.is_choice and len(objects) > 1
    conclusion = f"the {objects[0 if holds else 1]}" if asks_which else " and ".join(sides)
    return GuidedFinding(facts, conclusion=conclusion, conclusive=True)


def _describe_relation(objects: Phrases, side: str) -> str:
    if len(objects) == 1:
        half = {"above": "at the top", "below": "at the bottom"}.get(side, f"on the {side}")
        return f"The {objects[0]} is {half}."
    relation = side if side in ("above", "below") else f"to the {side} of"
    return f"The {objects[0]} is {relation} the {objects[1]}."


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
    objects, conclusive, conclusion = query.objects, not query.has_truncated_object, ""
    sentences = [
        f"The {name} is about {meters:.1f} metres from the camera."
        for name, meters in zip(objects, depths, strict=False)
        if depth.units == "meters"
    ]
    if len(depths) == 2:
        near, far = objects[:2] if depths[0] < depths[1] else objects[1::-1]
        sentences.append(f"The {near} is closer to the camera than the {far}.")
        if conclusive and query.distance.asks_for and not query.negated:
            winner = near if query.distance.asks_for == "nearer" else far
            yes_or_no = "yes" if winner == objects[0] else "no"
            conclusion = yes_or_no if query.yes_no else f"the {winner}"
    if not sentences:
        return None
    return GuidedFinding(" ".join(sentences), conclusion=conclusion, conclusive=conclusive)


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
    camera, conclusion = query.camera, ""
    sideways = last.rotations[0] if camera.rotation else last.translations[0]
    is_clear = abs(last.yaw) >= MIN_TURN_DEGREES if camera.rotation else sideways.salient
    if camera.left_or_right and is_clear:
        conclusion = sideways.direction
    elif camera.yes_means:
        has_turned = any(abs(turn.amount) >= MIN_TURN_DEGREES for turn in last.rotations)
        has_moved = has_turned or any(move.salient for move in last.translations)
        conclusion = "yes" if has_moved == (camera.yes_means == "moving") else "no"
    return GuidedFinding(facts, conclusion=conclusion, conclusive=True)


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
    return GuidedFinding(result.message.text[:MAX_TINY_MODEL_CHARACTERS], conclusive=True)
