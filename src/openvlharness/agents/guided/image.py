"""Handlers for questions about images, which call tools and state their results as plain
sentences.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import orjson

from openvlharness.agents.guided.query import STOP_WORDS, Query, resolve_scope
from openvlharness.agents.strategy import ConversationState
from openvlharness.base.text import Json
from openvlharness.media.cameras import MIN_TURN_DEGREES, CameraPoses, DepthMap
from openvlharness.media.detections import Detections, Transcript
from openvlharness.media.geometry import Box, as_boxes
from openvlharness.models.types import ImagePart
from openvlharness.tools.base import ToolCallResult
from openvlharness.tools.camera import CameraTrajectoryTool
from openvlharness.tools.coding import PythonCodingTool
from openvlharness.tools.depth import DepthEstimationTool
from openvlharness.tools.grounding import (
    MIN_SUGGESTED_GUESS_SCORE,
    VisualGroundingTool,
    usable_best_guess,
)
from openvlharness.tools.image_search import ReverseImageSearchTool
from openvlharness.tools.ocr import TextRecognitionTool
from openvlharness.tools.text_search import WebSearchTool
from openvlharness.tools.web_visit import WebpageVisitTool
from openvlharness.tools.zoom import ZoomInTool
from openvlharness.trajectory.events import QuestionAsked, ToolCall, events_of_type

MAX_TOOL_IMAGES = 32
# A tiny model repeats the question's words unless the evidence ends on the conclusion.
_CONCLUSION_PREFIX = "So the answer is "
CONCLUSION_TEMPLATE = _CONCLUSION_PREFIX + "{}."


@dataclass(frozen=True)
class GuidedFinding:
    """Evidence in plain sentences. If it `settles` the question, the image is not needed."""

    text: str
    conclusive: bool = False
    images: tuple[ImagePart, ...] = ()
    transcript: str = ""
    """The printed text within `text`, which the reply's figures are checked against."""

    @property
    def facts(self) -> str:
        return self.text.partition(_CONCLUSION_PREFIX)[0].strip()

    @property
    def conclusion(self) -> str:
        return self.text.partition(_CONCLUSION_PREFIX)[2].removesuffix(".")

    @property
    def yes_or_no(self) -> str:
        opening = re.match(r"(Yes|No)[,.] ", self.text)
        return opening[1].lower() if opening else ""


class ToolSession:
    """Remembers its calls, so that a question's second field reuses their results."""

    def __init__(self, dialogue: ConversationState) -> None:
        self.state = dialogue
        self.latest_images: list[ImagePart] = []
        self.images: list[ImagePart] = []
        self.frame_names: dict[str, str] = {}  # what a video's frames are called, by handle
        self.query = Query.parse("")
        self._results: dict[tuple[str, str], ToolCallResult] = {}
        self._calls = self._asked = 0

    def set_question(self, question: str) -> None:
        """Take the pictures that the question is about."""
        if (
            asked := len(events_of_type(self.state.context.trajectory, QuestionAsked))
        ) != self._asked:
            self._asked, self._results = asked, {}  # each answer shows its own evidence
        scope = resolve_scope(
            question, [turn.image_parts for turn in self.state.messages if turn.image_parts]
        )
        self.latest_images, self.images = scope.latest, scope.images
        self.query = Query.parse(scope.question)
        if scope.missing:
            text = f"There is no {scope.missing}, so all {len(self.images)} are looked at"
            self.state.context.degrade("no_such_picture", text)

    def image_name(self, picture: ImagePart) -> str:
        """What the evidence calls a picture."""
        if len(self.images) == 1:
            return "the image"
        if picture.handle in self.frame_names:
            return self.frame_names[picture.handle]
        page = picture.image.origin.page
        return f"page {page}" if page else f"image {picture.handle.rpartition('_')[2]}"

    def target_images(self) -> list[ImagePart]:
        if len(self.images) > MAX_TOOL_IMAGES:
            self.state.context.degrade(
                "images_skipped",
                f"The tools looked at the first {MAX_TOOL_IMAGES} of {len(self.images)} images; "
                "name a page in the question, or choose some with --pages",
            )
        return self.images[:MAX_TOOL_IMAGES]

    async def call(self, tool: str, calls: Sequence[Json]) -> list[ToolCallResult]:
        keys = [(tool, orjson.dumps(arguments).decode()) for arguments in calls]
        new = {
            key: ToolCall(f"guided_{self._calls + number}", tool, arguments, key[1])
            for number, (key, arguments) in enumerate(zip(keys, calls, strict=True), 1)
            if key not in self._results or self._results[key].error
        }
        self._calls += len(keys)
        toolbox, context = self.state.toolbox.with_tools((), parallel=True), self.state.context
        self._results.update(zip(new, await toolbox.run(list(new.values()), context), strict=True))
        return [self._results[key] for key in keys]

    async def detect(self, phrases: Sequence[str], picture: ImagePart) -> list[Detections] | None:
        """The detections of each phrase, or None unless all of them could be looked for."""
        calls = [{"query": phrase, "image_id": picture.handle} for phrase in phrases]
        results = await self.call(VisualGroundingTool.name, calls)
        found = [v for result in results if (v := result.value(Detections)) is not None]
        return found if len(found) == len(phrases) else None

    async def unique_boxes(self, phrases: Sequence[str]) -> list[Box] | None:
        """Where "the" thing of each phrase is in the one picture, or None if that is unclear."""
        if len(self.images) > 1 or not (searches := await self.detect(phrases, self.images[0])):
            return None
        if any(len(found) > 1 and found.unchecked for found in searches):
            return None  # "the red cup" is one of several, and the detector cannot say which
        boxes = [tuple(one.boxes[0].tolist()) for s in searches if (one := self.best_detection(s))]
        return boxes if len(boxes) == len(phrases) else None

    def best_detection(self, found: Detections, min_score: float = 0.0) -> Detections | None:
        """The question presumes the thing, so a weak candidate is better than none."""
        if len(found):
            return found[[int(found.scores.argmax())]]
        if (guess := usable_best_guess(found)) is None or guess.scores[0] < min_score:
            return None
        doubt = f"'{found.query}' was found only with low confidence ({guess.scores[0]:.0%})"
        self.state.context.degrade("low_confidence", doubt)
        return guess


SIDE_WORDS = {
    **dict.fromkeys(("left", "leftmost"), "left"),
    **dict.fromkeys(("right", "rightmost"), "right"),
    **dict.fromkeys(("above", "over", "higher", "top"), "above"),
    **dict.fromkeys(("below", "under", "beneath", "underneath", "lower", "bottom"), "below"),
}
OPPOSITE_SIDE = {"left": "right", "right": "left", "above": "below", "below": "above"}
REFERENCE_PREPOSITIONS = frozenset({"of", "to", "than", "from", "with", "against", *SIDE_WORDS})
INDEFINITE_OBJECT = re.compile(r"\b(a|an|any|some|which|every|all|each) object")
COMPARISON_SIGNS = {"more": 1, "fewer": -1, "less": -1}


async def handle_count(bench: ToolSession, phrases: tuple[str, ...]) -> GuidedFinding | None:
    if (searches := await _detect_in_images(bench, phrases)) is None:
        return None
    if len(searches) == 1 and not len(searches[0][1]):  # "how many" presumes that there are some
        place, found = searches[0]
        searches = [(place, bench.best_detection(found, MIN_SUGGESTED_GUESS_SCORE) or found)]
    counts, wording = [len(found) for _, found in searches], bench.query
    sentences = [
        f"The number of {_checked_name(found)} in {place} is {len(found)}."
        for place, found in searches
    ]
    settles = _is_conclusive(wording, phrases, searches)
    signs = [COMPARISON_SIGNS[word] for word in wording.words if word in COMPARISON_SIGNS]
    if signs and settles and len(counts) == len(phrases) == 2:
        lead = signs[0] * (counts[0] - counts[1])
        winner = phrases[0] if lead > 0 else phrases[1] if lead < 0 else "neither"
        polar = "yes" if lead > 0 else "no"
        answer = abs(lead) if "many" in wording.words else polar if wording.is_yes_no else winner
        sentences += (
            [CONCLUSION_TEMPLATE.format(answer)] if lead >= 0 or "many" not in wording.words else []
        )
    elif len(counts) > 1 and not signs and not {"each", "which"} & set(wording.words):
        sentences.append(f"The number in all is {sum(counts)}.")
        if settles and len(phrases) == 1 and not bench.frame_names:  # frames show the same things
            sentences.append(CONCLUSION_TEMPLATE.format(sum(counts)))
    elif len(counts) == 1 and settles and not signs:
        sentences.append(CONCLUSION_TEMPLATE.format(counts[0]))
    return GuidedFinding(" ".join(sentences), settles)


async def handle_exists(bench: ToolSession, phrases: tuple[str, ...]) -> GuidedFinding | None:
    if (searches := await _detect_in_images(bench, phrases)) is None:
        return None
    settles = _is_conclusive(bench.query, phrases, searches)
    if not settles and not bench.state.profile.evidence_with_image:
        return None  # a tiny model would take "there is a car" for "there is a red car"
    sentences = [
        f"{place} shows {_checked_name(found)}."
        if len(found)
        else f"{place} shows no {found.query}."
        for place, found in searches
    ]
    present = {found.query for _, found in searches if len(found)}
    holds = bool(present) if "or" in bench.query.words else len(present) == len(phrases)
    if settles:
        sentences[0] = f"{'Yes' if holds else 'No'}, {sentences[0]}"
    return GuidedFinding(" ".join(s[0].upper() + s[1:] for s in sentences), settles)


async def handle_locate(bench: ToolSession, phrases: tuple[str, ...]) -> GuidedFinding | None:
    """Where the first phrase is: from the second, or else within the picture."""
    picture, wording = bench.images[0], bench.query
    # "Is it looking to the left?" and "which cup is on the left?" are not about where "the" is.
    is_plain = wording.asks_only_about(
        phrases, {*SIDE_WORDS, "one"}
    ) and not INDEFINITE_OBJECT.search(wording.template)
    if bench.state.profile.routing == "embeddings" and not is_plain:
        return None
    if (found := await bench.unique_boxes(phrases[:2])) is None:
        return None
    boxes = as_boxes([*found, (0, 0, *picture.image.size)])
    (x, y), (other_x, other_y) = ((boxes[:2, :2] + boxes[:2, 2:]) / 2).tolist()
    across, down = "left" if x < other_x else "right", "above" if y < other_y else "below"
    asked = {SIDE_WORDS[word] for word in wording.words if word in SIDE_WORDS}
    sides = [side for side in (across, down) if {side, OPPOSITE_SIDE[side]} & asked]
    if not sides:
        sides = [across if "side" in wording.words or abs(x - other_x) > abs(y - other_y) else down]
    text = " ".join(_describe_relation(phrases, side) for side in sides)
    if not is_plain:
        return GuidedFinding(text)
    holds, is_choice = (
        asked == set(sides),
        wording.phrases[1:] and wording.phrases[1].preceding_word == "or",
    )
    if len(asked) == 1 and wording.is_yes_no:
        return GuidedFinding(f"{'Yes' if holds else 'No'}. {text}", conclusive=True)
    names_a_thing = len(asked) == 1 and is_choice and len(phrases) > 1
    answer = f"the {phrases[0 if holds else 1]}" if names_a_thing else " and ".join(sides)
    return GuidedFinding(f"{text} {CONCLUSION_TEMPLATE.format(answer)}", conclusive=True)


async def handle_inspect(bench: ToolSession, phrases: tuple[str, ...]) -> GuidedFinding | None:
    """A close-up of the first phrase."""
    picture = bench.images[0]
    if (boxes := await bench.unique_boxes(phrases[:1])) is None:
        return None
    coords = bench.state.context.box_format.from_pixels(boxes[0], picture.image.size)
    (result,) = await bench.call(ZoomInTool.name, [{"image_id": picture.handle, "coords": coords}])
    if result.error:
        return None
    return GuidedFinding(
        f"A close-up of the {phrases[0]} follows.", False, tuple(result.message.image_parts)
    )


def subject_then_reference(wording: Query) -> tuple[str, ...]:
    """In "left of the cup" and "compared with the cup" the cup is the reference, even if first."""
    phrases = sorted(
        wording.phrases[:2], key=lambda phrase: phrase.preceding_word in REFERENCE_PREPOSITIONS
    )
    return tuple(phrase.text for phrase in phrases)


async def _detect_in_images(
    bench: ToolSession, phrases: tuple[str, ...]
) -> list[tuple[str, Detections]] | None:
    searches = []
    for picture in bench.target_images():
        if (found := await bench.detect(phrases, picture)) is None:
            return None
        searches += [(bench.image_name(picture), detections) for detections in found]
    return searches


def _is_conclusive(
    wording: Query, phrases: tuple[str, ...], searches: list[tuple[str, Detections]]
) -> bool:
    """Finding none settles any narrower question too, unless that is a negative one."""
    if not any(len(found) for _, found in searches):
        return not wording.is_negative
    return wording.asks_only_about(phrases) and not any(found.unchecked for _, found in searches)


def _checked_name(found: Detections) -> str:
    """Only what was checked is claimed."""
    if not (found.unchecked and len(found)):
        return found.query
    return f"{' or '.join(dict.fromkeys(found.labels))} (of any kind)"


def _describe_relation(phrases: tuple[str, ...], side: str) -> str:
    if len(phrases) == 1:
        half = {"above": "at the top", "below": "at the bottom"}.get(side, f"on the {side}")
        return f"The {phrases[0]} is {half}."
    relation = side if side in ("above", "below") else f"to the {side} of"
    return f"The {phrases[0]} is {relation} the {phrases[1]}."


NEARER_WORDS = frozenset("close closer closest near nearer nearest front".split())
FARTHER_WORDS = frozenset("far farther farthest further furthest behind distance distant".split())
ROTATION_STEMS = ("turn", "rotat", "pan", "yaw", "swing", "swung", "swivel")
CAMERA_MOVES_QUESTION = re.compile(
    r"(?:is|was|does|did) the camera (?:(?P<moves>move|moving)|still|static|stationary|fixed)"
    r"(?: at all)?(?: in (?:the|this) image)?(?: \?)?"
)


async def handle_distance(bench: ToolSession, phrases: tuple[str, ...]) -> GuidedFinding | None:
    """How far one or two things are from the camera."""
    picture, wording = bench.images[0], bench.query
    if (boxes := await bench.unique_boxes(phrases[:2])) is None:
        return None
    (result,) = await bench.call(DepthEstimationTool.name, [{"image_id": picture.handle}])
    if (depth := result.value(DepthMap)) is None:
        return None
    depths = [_median_depth(depth, box) for box in boxes]
    if not all(depths):
        return None
    sentences = [
        f"The {phrase} is about {metres:.1f} metres from the camera."
        for phrase, metres in zip(phrases, depths, strict=False)
        if depth.units == "meters"
    ]
    if len(depths) == 2:
        near, far = phrases[:2] if depths[0] < depths[1] else phrases[1::-1]
        sentences.append(f"The {near} is closer to the camera than the {far}.")
        meant = near if NEARER_WORDS & set(wording.words) else far
        answer = ("yes" if meant == phrases[0] else "no") if wording.is_yes_no else f"the {meant}"
        one_way = bool(NEARER_WORDS & set(wording.words)) != bool(
            FARTHER_WORDS & set(wording.words)
        )
        if one_way and not wording.is_negative:
            sentences.append(CONCLUSION_TEMPLATE.format(answer))
    return GuidedFinding(" ".join(sentences), conclusive=True) if sentences else None


async def handle_camera(bench: ToolSession, _: tuple[str, ...]) -> GuidedFinding | None:
    handles = [picture.handle for picture in bench.target_images()]
    (result,) = await bench.call(CameraTrajectoryTool.name, [{"image_ids": handles}])
    if (cameras := result.value(CameraPoses)) is None:
        return None
    first, *_others, last = cameras.views
    start, end = (bench.image_name(bench.images[view.index]) for view in (first, last))
    words = bench.query.words
    turning = any(word.startswith(ROTATION_STEMS) for word in words)
    sideways = last.rotations[0] if turning else last.translations[0]
    is_clear = abs(last.yaw) >= MIN_TURN_DEGREES if turning else sideways.salient
    roughly = ", roughly" if len(cameras.views) == 2 else ""  # two views fix angles poorly
    text = f"From {start} to {end}, the camera {last.description}{roughly}."
    if {"left", "right"} <= set(words) and is_clear:
        text += " " + CONCLUSION_TEMPLATE.format(sideways.direction)
    elif asked := CAMERA_MOVES_QUESTION.fullmatch(" ".join(words)):
        has_turned = any(abs(turn.amount) >= MIN_TURN_DEGREES for turn in last.rotations)
        has_moved = has_turned or any(move.salient for move in last.translations)
        text += " " + CONCLUSION_TEMPLATE.format(
            "yes" if has_moved == bool(asked["moves"]) else "no"
        )
    return GuidedFinding(text, conclusive=True)


def _median_depth(depth: DepthMap, box: Box) -> float:
    """The median over the middle of the box, whose corners are mostly background. 0: unknown."""
    left, top, right, bottom = box
    dx, dy = (right - left) / 4, (bottom - top) / 4
    rows = slice(math.floor(top + dy), math.ceil(bottom - dy))
    middle = depth.depth[rows, math.floor(left + dx) : math.ceil(right - dx)]
    return float(np.median(known)) if (known := middle[middle > 0]).size else 0.0


MAX_TINY_MODEL_CHARACTERS = 4000


async def handle_read(
    bench: ToolSession, _: tuple[str, ...], *, min_characters: int = 1
) -> GuidedFinding | None:
    """The transcript, if it has `least` characters. Even a tiny model picks from it better when
    it also sees the page's layout, so it never settles a question."""
    pictures = bench.target_images()
    results = await bench.call(TextRecognitionTool.name, [{"image_id": p.handle} for p in pictures])
    pages = {
        picture: page.text
        for picture, result in zip(pictures, results, strict=True)
        if (page := result.value(Transcript)) and _has_real_text(page)
    }
    if sum(map(len, pages.values())) < min_characters:
        return None
    if bench.state.profile.evidence_with_image:
        text = "\n\n".join(f"Text in {bench.image_name(p)}:\n{t}" for p, t in pages.items())
        return GuidedFinding(text, transcript="\n".join(pages.values()))
    bench.images = [_most_relevant_page(pages, bench.query)]
    return GuidedFinding(pages[bench.images[0]] + "\n", transcript=pages[bench.images[0]])


async def handle_compute(bench: ToolSession, phrases: tuple[str, ...]) -> GuidedFinding | None:
    return await _tool_finding(bench, PythonCodingTool.name, {"objective": "; ".join(phrases)})


async def handle_search(bench: ToolSession, phrases: tuple[str, ...]) -> GuidedFinding | None:
    return await _tool_finding(bench, WebSearchTool.name, {"query": " ".join(phrases)})


async def handle_identify(bench: ToolSession, _: tuple[str, ...]) -> GuidedFinding | None:
    return await _tool_finding(
        bench, ReverseImageSearchTool.name, {"image_id": bench.images[0].handle}
    )


async def handle_visit(bench: ToolSession, urls: tuple[str, ...]) -> GuidedFinding | None:
    goal = bench.state.messages[-1].text
    return await _tool_finding(bench, WebpageVisitTool.name, {"urls": list(urls), "goal": goal})


async def _tool_finding(bench: ToolSession, tool: str, arguments: Json) -> GuidedFinding | None:
    (result,) = await bench.call(tool, [arguments])
    if result.error:
        return None
    if bench.state.profile.evidence_with_image:
        return GuidedFinding(result.message.text, images=tuple(result.message.image_parts))
    return GuidedFinding(result.message.text[:MAX_TINY_MODEL_CHARACTERS], conclusive=True)


def _has_real_text(page: Transcript) -> bool:
    """A reader sees a doubtful letter or two in many a plain photo."""
    return len(page.text) > 2 or any(region.score >= 0.95 for region in page.regions)


def _most_relevant_page(pages: dict[ImagePart, str], wording: Query) -> ImagePart:
    """A tiny model can take in one page: the one with most of the question's rarer words."""
    terms = {word for word in wording.words if word.isalnum()} - (STOP_WORDS - {"total", "number"})
    shared = {page: terms & set(re.findall(r"\w+", text.lower())) for page, text in pages.items()}
    spread = Counter(term for found in shared.values() for term in found)
    return max(pages, key=lambda page: sum(1 / spread[term] for term in shared[page]))
