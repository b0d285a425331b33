"""A detector that counts look-alike objects when the detector that it wraps lacks the noun."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from openvlharness.backends.crop_check import CropChecker, is_sure
from openvlharness.backends.detection.detr import NounVocabulary, load_coco_words
from openvlharness.backends.protocols import Detector, ObjectCounter, UnknownPhraseError
from openvlharness.backends.remote.workers import NoSuchRouteError
from openvlharness.base.errors import UnavailableError
from openvlharness.base.files import load_packaged_yaml
from openvlharness.base.text import one_line, pluralize, singularize, with_article
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.image import Image

MIN_NOUN_PROBABILITY = 0.5
MIN_GROUP_SIZE = 3


@dataclass(frozen=True)
class CountingDetector:
    """A detector wrapper for nouns that the detector does not know.

    The counter finds the objects that stand out, without reading the noun. A model then confirms
    that they are what was asked for. This can never show that something is absent, so a refusal
    raises `UnknownPhraseError`, and the result is never empty.
    """

    detector: Detector
    counter: ObjectCounter
    checker: CropChecker

    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        try:
            return await self.detector.detect(image, phrase, context)
        except UnknownPhraseError as unknown:
            try:
                found = await self.counter.count(image, (), context)
            except NoSuchRouteError:  # a router need not have a counter
                raise unknown from None
            except UnavailableError as error:
                context.degrade("counter_unavailable", f"Cannot count by likeness: {error}")
                raise unknown from None
            if len(found) and (confirmed := await self._confirm(found, phrase, context)):
                return confirmed
            raise

    async def _confirm(self, found: Detections, phrase: str, context: Context) -> Detections | None:
        """Label the objects with the phrase, unless the model denies that the best one fits it."""
        listed = parse_listed_noun(phrase)
        noun, unchecked = listed or (singularize(phrase.lower()), "")
        question = f"Is this {with_article(noun)}?"
        best = found[int(found.scores.argmax())]
        try:
            probability = await self.checker.check(found.image, best.box, question, context)
            if probability < MIN_NOUN_PROBABILITY and listed and len(found) >= MIN_GROUP_SIZE:
                # One small pill alone is only a blob, but a tray of them is plain.
                group = (*found.boxes[:, :2].min(axis=0), *found.boxes[:, 2:].max(axis=0))
                question = f"Are these {pluralize(2, noun).removeprefix('2 ')}?"
                together = await self.checker.check(found.image, group, question, context)
                probability = min(together, MIN_NOUN_PROBABILITY)  # so it is never sure
        except UnavailableError as error:
            doubt = f"no model could confirm what the objects are ({one_line(str(error), 100)})"
            return replace(found, query=phrase, unchecked=phrase, unreliable=doubt)
        if probability < MIN_NOUN_PROBABILITY:
            objects = pluralize(len(found), "similar object")
            context.note("unconfirmed", f"Found {objects}, but could not confirm '{phrase}'.")
            return None
        doubt = found.unreliable
        if not listed:
            doubt = f"look-alike objects were counted, and '{phrase}' may not mean all of them"
        elif not is_sure(probability):
            doubt = f"the model was not sure that the objects are {phrase}"
        labels = (noun,) * len(found)
        return replace(found, query=phrase, labels=labels, unchecked=unchecked, unreliable=doubt)


def parse_listed_noun(phrase: str) -> tuple[str, str] | None:
    """Split a phrase into a singular noun from `nouns.yaml` and its other words, if it has one."""
    parsed = _load_vocabulary().parse(phrase)
    if len(parsed.class_groups) != 1:
        return None
    return parsed.class_groups[0][0], ", ".join(parsed.unchecked)


@cache
def _load_vocabulary() -> NounVocabulary:
    words = load_packaged_yaml(__package__, "nouns.yaml")
    nouns = {"classes": {noun: {} for noun in words["nouns"]}, "irregular": words["irregular"]}
    return NounVocabulary({**load_coco_words(), **nouns, "wider": (), "unrelated": ()})
