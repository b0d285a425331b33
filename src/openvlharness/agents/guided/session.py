"""Shared parts of the guided strategy's handlers: the choice of images, cached tool calls, and
the findings that handlers return.
"""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from pathlib import PureWindowsPath

import orjson

from openvlharness.agents.guided.query import Query
from openvlharness.agents.strategy import ConversationState
from openvlharness.backends.identity import IndividualMatcher
from openvlharness.base.numerals import ORDINALS
from openvlharness.base.text import Json
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import Box
from openvlharness.models.types import ImagePart
from openvlharness.tools.base import Evidence, InternalTool, Toolbox, ToolCallResult
from openvlharness.tools.grounding import VisualGroundingTool, usable_best_guess
from openvlharness.trajectory.events import QuestionAsked, ToolCall, events_of_type
from openvlharness.trajectory.sources import Basis, DerivedAnswer, Source

MAX_TOOL_IMAGES = 32

NUMBERED_IMAGE = re.compile(
    rf"\b(?:(?P<kind>page|image|picture|photo)[ _](?P<number>\d{{1,6}})"
    rf"|(?P<ordinal>{'|'.join(ORDINALS)}|last) (?:page|image|picture|photo))\b",
    re.IGNORECASE,
)
OTHER_IMAGES = re.compile(
    rf"\b({'|'.join(ORDINALS)}|last|next|previous|others?|rest|both|between|(and|or|to) \d+)\b",
    re.IGNORECASE,
)
FILE_NAME = re.compile(r"(?<![\w./~-])[\w./~-]{1,250}\.[A-Za-z]\w{1,4}\b")
ALL_IMAGES = re.compile(
    r"\b(?:in|on|across) (?:(?:both|all|any|either)(?: of)? )?(?:(?:the|this|these) )?"
    r"(?:(?P<several>pictures|images|photos)|pages|document|pdf)\b",
    re.IGNORECASE,
)
SEVERAL_FILES = re.compile(
    r"\b(?:both|all|these|the|my)(?: of)?(?: the| my)?(?: two| three)? "
    r"(?:receipts|invoices|bills|files|documents|pdfs)\b",
    re.IGNORECASE,
)
# In other questions, a word such as "document" is a hint that there is text to read.
OBJECT_QUESTION = re.compile(r"\b(how many|there|any)\b", re.IGNORECASE)


@dataclass(frozen=True)
class GuidedFinding:
    """Evidence that a handler gathered with tools, worded for the model to read."""

    facts: str = ""
    """The tools' results, in plain sentences."""
    _: KW_ONLY
    replaces_image: bool = False
    """Whether a tiny model is to read the evidence without seeing the image."""
    images: tuple[ImagePart, ...] = ()
    """Images that the tools produced, such as a close-up."""
    transcript: str = ""
    """The OCR text within `facts`, against which the reply's figures are checked."""
    page: ImagePart | None = None
    """If set, the only one of the question's images that the model is to see."""
    sources: tuple[Source, ...] = ()
    """The most relevant places, best first, which become the sources of the model's answer."""
    derived: DerivedAnswer | None = None
    """The answer that code derived. If it is unchecked, a capable model is still asked."""

    @property
    def text(self) -> str:
        """The evidence as the model reads it, if it is asked after all."""
        if self.facts or not self.derived:
            return self.facts
        quotes = [f'"{source.quote}"' for source in self.derived.sources[:1] if source.quote]
        return "\n".join(filter(None, (*quotes, self.derived.explanation, self.derived.text)))

    @property
    def is_checked(self) -> bool:
        """Whether code derived an answer, and has no doubt about it."""
        return self.derived is not None and self.derived.basis != "unchecked"

    @classmethod
    def concluding(
        cls, facts: str, answer: str, basis: Basis = "unchecked", sources: Sequence[Source] = ()
    ) -> GuidedFinding:
        """Return the finding for facts from which code derived `answer`, unless that is empty."""
        derived = DerivedAnswer(answer, basis, tuple(sources), facts) if answer else None
        return cls(facts, derived=derived)


class ToolSession:
    """Runs tools for the handlers, and caches the results for the length of one question.

    The cache lets the later fields of a typed answer reuse the first field's tool calls.
    """

    def __init__(
        self,
        state: ConversationState,
        new_matcher: Callable[[], IndividualMatcher] = IndividualMatcher,
    ) -> None:
        self.state = state
        self.load_matcher = cache(new_matcher)
        self.frame_names: dict[str, str] = {}  # how evidence names each video frame, by handle
        self._results: dict[tuple[str, str], ToolCallResult] = {}
        self._call_count = self._question_count = 0

    def start_question(self) -> None:
        """Clear the cache if the user asked a new question, so each answer shows its evidence."""
        count = len(events_of_type(self.state.context.trajectory, QuestionAsked))
        if count != self._question_count:
            self._question_count, self._results = count, {}

    def image_name(self, part: ImagePart, query: Query) -> str:
        """Return the name that evidence uses for an image, such as "page 2" or "the image"."""
        if len(query.images) == 1:
            return "the image"
        if part.handle in self.frame_names:
            return self.frame_names[part.handle]
        page = part.image.origin.page
        return f"page {page}" if page else f"image {part.handle.rpartition('_')[2]}"

    def target_images(self, query: Query) -> tuple[ImagePart, ...]:
        """Return the images to run tools on, with a warning if there are too many for all."""
        if len(query.images) > MAX_TOOL_IMAGES:
            self.state.context.degrade(
                "images_skipped",
                f"The tools looked at the first {MAX_TOOL_IMAGES} of {len(query.images)} images; "
                "name a page in the question, or choose some with --pages",
            )
        return query.images[:MAX_TOOL_IMAGES]

    async def call(self, tool: str, calls: Sequence[Json]) -> list[ToolCallResult]:
        """Call a tool once for each set of arguments, in parallel. Errors are not cached."""
        keys = [(tool, orjson.dumps(arguments).decode()) for arguments in calls]
        new = {
            key: ToolCall(f"guided_{self._call_count + number}", tool, arguments, raw=key[1])
            for number, (key, arguments) in enumerate(zip(keys, calls, strict=True), 1)
            if key not in self._results or self._results[key].error
        }
        self._call_count += len(keys)
        toolbox, context = self.state.toolbox.with_tools((), parallel=True), self.state.context
        self._results.update(zip(new, await toolbox.run(list(new.values()), context), strict=True))
        return [self._results[key] for key in keys]

    async def run_internal(
        self, name: str, query: str, work: Callable[[Context], Awaitable[Evidence]]
    ) -> ToolCallResult:
        """Run the harness's own work as a tool call, so that reports show it."""
        self._call_count += 1
        arguments = {"query": query}
        raw = orjson.dumps(arguments).decode()
        call = ToolCall(f"guided_{self._call_count}", name, arguments, raw=raw)
        return (await Toolbox([InternalTool(name, work)]).run([call], self.state.context))[0]

    async def record(self, name: str, query: str, evidence: Evidence) -> None:
        """Record finished work as a tool call."""

        async def work(_: Context) -> Evidence:
            return evidence

        await self.run_internal(name, query, work)

    async def detect(
        self, phrases: Sequence[str], part: ImagePart, conditions: Sequence[str] = ()
    ) -> list[Detections] | None:
        """Detect each phrase in an image. Returns None if the detector fails on any of them."""
        checks = {"conditions": list(conditions)} if conditions else {}
        calls = [{"query": phrase, "image_id": part.handle, **checks} for phrase in phrases]
        results = await self.call(VisualGroundingTool.name, calls)
        found = [v for result in results if (v := result.value(Detections)) is not None]
        return found if len(found) == len(phrases) else None

    async def unique_boxes(self, query: Query, count: int) -> list[Box] | None:
        """Find one box for each of the query's first `count` objects, in its only image.

        Returns None if there are several images, or if an object is missing or ambiguous.
        """
        phrases = query.objects[:count]
        if len(query.images) > 1 or not (searches := await self.detect(phrases, query.images[0])):
            return None
        if any(len(found) > 1 and found.unchecked for found in searches):
            return None  # "the red cup" is one of several, and the detector cannot say which
        boxes = [tuple(one.boxes[0].tolist()) for s in searches if (one := self.best_detection(s))]
        return boxes if len(boxes) == len(phrases) else None

    def best_detection(self, found: Detections) -> Detections | None:
        """Return the highest-scoring detection, or else the best guess below the threshold.

        The question presumes that the object is there, so a weak candidate is better than none.
        """
        if len(found):
            return found[[int(found.scores.argmax())]]
        if (guess := usable_best_guess(found)) is None:
            return None
        warning = f"'{found.query}' was found only with low confidence ({guess.scores[0]:.0%})"
        self.state.context.degrade("low_confidence", warning)
        return guess


@dataclass(frozen=True)
class ImageScope:
    """The images of a conversation that a question is about."""

    images: list[ImagePart]
    question: str
    """The question with its references to those images, such as "page 2", reworded as "image"."""
    latest: list[ImagePart]
    """The images of the last turn that had any, or those that the question names by file."""
    missing: str = ""
    """A reference to an image that does not exist, such as "picture 7"."""


def resolve_scope(question: str, turns: Sequence[Sequence[ImagePart]]) -> ImageScope:
    """Choose the images that a question is about, given the images of each turn.

    They are those of the last turn, unless the question clearly names others by file name, page,
    number or ordinal.
    """
    latest = list(turns[-1]) if turns else []
    every = list({part.image: part for turn in turns for part in turn}.values())
    files = {part: _file_name(part.image.file) for part in every}
    mentioned_files = {_file_name(word) for word in FILE_NAME.findall(question)}
    if named_files := mentioned_files.intersection(files.values()):
        every = latest = [part for part in every if files[part] in named_files]
        question = FILE_NAME.sub(
            lambda m: "the image" if _file_name(m[0]) in named_files else m[0], question
        )
    # If the last turn has one image, "the first" or "both" must refer to earlier turns.
    numbered = latest if len(latest) > 1 else every
    mentions = {m[0]: _referenced_images(m, numbered) for m in NUMBERED_IMAGE.finditer(question)}
    named = list(dict.fromkeys(part for parts in mentions.values() for part in parts))
    if named and not OTHER_IMAGES.search(NUMBERED_IMAGE.sub("", question)):
        return ImageScope(named, NUMBERED_IMAGE.sub("image", question), latest)
    about_all = ALL_IMAGES.search(question)
    images = numbered if mentions or (about_all and about_all["several"]) else latest
    if SEVERAL_FILES.search(question) and len({part.image.file for part in images}) == 1:
        images = every
    if len(images) < 2:  # "page 2" or "the second photo" may be shown within the one image
        return ImageScope(images, question, latest)
    if OBJECT_QUESTION.search(question):
        question = ALL_IMAGES.sub("in the image", question)
    missing = next((words for words, found in mentions.items() if not found), "")
    return ImageScope(images, question, latest, missing)


def _referenced_images(match: re.Match[str], parts: list[ImagePart]) -> list[ImagePart]:
    """Return the images that a reference such as "page 2" or "the last photo" points to."""
    if ordinal := (match["ordinal"] or "").lower():
        return parts[-1:] if ordinal == "last" else parts[ORDINALS.index(ordinal) :][:1]
    number = int(match["number"])
    if match["kind"].lower() == "page" and any(p.image.origin.page for p in parts):
        return [part for part in parts if part.image.origin.page == number]
    return parts[number - 1 : number] if number else []


def _file_name(path: str) -> str:
    return PureWindowsPath(path).name.casefold()  # accepts both kinds of slash
