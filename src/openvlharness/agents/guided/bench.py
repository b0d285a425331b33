"""Where the routes call tools. Their calls go through the toolbox like a model's own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import orjson

from openvlharness.agents.dialogue import Dialogue
from openvlharness.agents.guided.scope import scope_of
from openvlharness.agents.guided.wording import Wording
from openvlharness.base.text import Json
from openvlharness.capabilities.grounding import FindObjects, best_guess
from openvlharness.capabilities.toolbox import Result
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import Box
from openvlharness.models.messages import Picture
from openvlharness.trajectory.events import Asked, Call
from openvlharness.trajectory.record import bodies

MOST_IMAGES = 32
# A tiny model repeats the question's words unless the evidence ends on the conclusion.
_SO = "So the answer is "
CONCLUSION = _SO + "{}."


@dataclass(frozen=True)
class Finding:
    """Evidence in plain sentences. If it `settles` the question, the image is not needed."""

    text: str
    settles: bool = False
    pictures: tuple[Picture, ...] = ()
    transcript: str = ""
    """The printed text within `text`, which the reply's figures are checked against."""

    @property
    def facts(self) -> str:
        return self.text.partition(_SO)[0].strip()

    @property
    def conclusion(self) -> str:
        return self.text.partition(_SO)[2].removesuffix(".")

    @property
    def yes_or_no(self) -> str:
        opening = re.match(r"(Yes|No)[,.] ", self.text)
        return opening[1].lower() if opening else ""


class Bench:
    """Remembers its calls, so that a question's second field reuses their results."""

    def __init__(self, dialogue: Dialogue) -> None:
        self.dialogue = dialogue
        self.given: list[Picture] = []
        self.pictures: list[Picture] = []
        self.places: dict[str, str] = {}  # what a video's frames are called, by handle
        self.wording = Wording.of("")
        self._results: dict[tuple[str, str], Result] = {}
        self._calls = self._asked = 0

    def turn_to(self, question: str) -> None:
        """Take the pictures that the question is about."""
        if (asked := len(bodies(self.dialogue.context.trajectory, Asked))) != self._asked:
            self._asked, self._results = asked, {}  # each answer shows its own evidence
        scope = scope_of(question, [turn.pictures for turn in self.dialogue.said if turn.pictures])
        self.given, self.pictures = scope.latest, scope.pictures
        self.wording = Wording.of(scope.question)
        if scope.missing:
            text = f"There is no {scope.missing}, so all {len(self.pictures)} are looked at"
            self.dialogue.context.degrade("no_such_picture", text)

    def place(self, picture: Picture) -> str:
        """What the evidence calls a picture."""
        if len(self.pictures) == 1:
            return "the image"
        if picture.handle in self.places:
            return self.places[picture.handle]
        page = picture.image.origin.page
        return f"page {page}" if page else f"image {picture.handle.rpartition('_')[2]}"

    def targets(self) -> list[Picture]:
        if len(self.pictures) > MOST_IMAGES:
            self.dialogue.context.degrade(
                "images_skipped",
                f"The tools looked at the first {MOST_IMAGES} of {len(self.pictures)} images; "
                "name a page in the question, or choose some with --pages",
            )
        return self.pictures[:MOST_IMAGES]

    async def call(self, tool: str, calls: Sequence[Json]) -> list[Result]:
        keys = [(tool, orjson.dumps(arguments).decode()) for arguments in calls]
        new = {
            key: Call(f"guided_{self._calls + number}", tool, arguments, key[1])
            for number, (key, arguments) in enumerate(zip(keys, calls, strict=True), 1)
            if key not in self._results or self._results[key].error
        }
        self._calls += len(keys)
        toolbox, context = self.dialogue.toolbox.extended((), parallel=True), self.dialogue.context
        self._results.update(zip(new, await toolbox.run(list(new.values()), context), strict=True))
        return [self._results[key] for key in keys]

    async def find(self, phrases: Sequence[str], picture: Picture) -> list[Detections] | None:
        """The detections of each phrase, or None unless all of them could be looked for."""
        calls = [{"query": phrase, "image_id": picture.handle} for phrase in phrases]
        results = await self.call(FindObjects.name, calls)
        found = [v for result in results if (v := result.value(Detections)) is not None]
        return found if len(found) == len(phrases) else None

    async def boxes(self, phrases: Sequence[str]) -> list[Box] | None:
        """Where "the" thing of each phrase is in the one picture, or None if that is unclear."""
        if len(self.pictures) > 1 or not (searches := await self.find(phrases, self.pictures[0])):
            return None
        if any(len(found) > 1 and found.unchecked for found in searches):
            return None  # "the red cup" is one of several, and the detector cannot say which
        boxes = [tuple(one.boxes[0].tolist()) for s in searches if (one := self.likeliest(s))]
        return boxes if len(boxes) == len(phrases) else None

    def likeliest(self, found: Detections, least: float = 0.0) -> Detections | None:
        """The question presumes the thing, so a weak candidate is better than none."""
        if len(found):
            return found.select([int(found.scores.argmax())])
        if (guess := best_guess(found)) is None or guess.scores[0] < least:
            return None
        doubt = f"'{found.query}' was found only with low confidence ({guess.scores[0]:.0%})"
        self.dialogue.context.degrade("low_confidence", doubt)
        return guess
