"""DETR, a CPU-friendly detector, and the mapping from English phrases to its 80 COCO classes."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np
import orjson
from numpy.typing import NDArray

from openvlharness.backends.pretrained import (
    LruCache,
    PretrainedModel,
    release_freed_memory,
    to_imagenet_tensor,
)
from openvlharness.backends.protocols import UnknownPhraseError
from openvlharness.base.files import load_packaged_yaml
from openvlharness.base.text import Json
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import (
    Boxes,
    as_boxes,
    box_areas,
    intersection_areas,
    iou,
    nms,
    scale_size,
)
from openvlharness.media.image import Image
from openvlharness.models.weights import WeightsManager, best_dtype

Words = tuple[str, ...]

DETR_VERSION = 2  # raise it when a change alters the results, so that cached ones are dropped
CONJUNCTIONS = frozenset({"and", "or", "plus", ","})
MAX_PHRASE_LENGTH = 1000  # characters; anything longer is not a noun phrase

SCORE_THRESHOLD = 0.9
FALLBACK_SCORE_THRESHOLD = 0.7  # enough for one object, when none is confident
NMS_IOU_THRESHOLD = 0.7
# A box inside another, with three edges in common, is the same object again. One in front of
# another, such as a child, is narrower as well as shorter.
NESTED_FRACTION, EDGE_TOLERANCE, MIN_SHARED_EDGES = 0.93, 0.1, 3

# A count is trusted if its boxes are firm and every other candidate is weak.
FIRM_SCORE, MAX_RIVAL_SCORE, MAX_ABSENT_SCORE = 0.96, 0.7, 0.25
DISTINCT_IOU = 0.5
MAX_RELIABLE_COUNT = 7
TINY_AREA_FRACTION = 0.002
SMALL_AREA_FRACTION, MIN_SMALL_OBJECT_SCORE = 0.0036, 0.5
MAX_CACHED_IMAGES = 128  # 35 KB each

SHORT_SIDE, LONG_SIDE = 800, 1333  # 640 takes a third less time, but misses more in a crowd
FRAME_SHORT_SIDE = 480  # a third of the time; a video's many frames make up for what one misses
# Thinner images are stretched to this. In bfloat16 on CPUs with AMX, a strided convolution returns
# garbage when its output is one cell wide, and the backbone halves the image five times.
MIN_SIDE = 64


class DetrDetector:
    """A detector for COCO's 80 classes that is fast enough for a CPU.

    It reports boxes that score at least `threshold`. By default that is 0.9, or else the single
    best box if it scores 0.7.
    """

    def __init__(
        self,
        weights: WeightsManager,
        model: str = "facebook/detr-resnet-50",
        *,
        threshold: float | None = None,
        device: str = "auto",
    ) -> None:
        self.cache_key = DETR_VERSION
        self._model = model
        self._threshold = SCORE_THRESHOLD if threshold is None else threshold
        self._fallback_threshold = FALLBACK_SCORE_THRESHOLD if threshold is None else threshold
        self._network = PretrainedModel(
            weights, model, device, _DetrRunner, uses_transformers=False
        )

    def covers_phrase(self, phrase: str) -> bool:
        """Whether the classes cover `phrase` exactly, with nothing left unchecked."""
        parsed = classes_for_phrase(phrase)
        return parsed is not None and not parsed.unchecked

    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        if (parsed := classes_for_phrase(phrase)) is None:
            raise UnknownPhraseError(phrase, self._model)
        shape = image.size, _is_frame(image)
        queries = await self._network.run_batched(_DetrRunner.predict, image, context, shape)

        names = [name for classes in parsed.class_groups for name in classes]
        scores = queries.scores(names)
        labels = tuple(names[column] for column in scores.argmax(axis=1))
        candidates = Detections(
            image, phrase, queries.boxes, scores.max(axis=1), labels, model=self._model
        )
        candidates = replace(candidates, unchecked=", ".join(parsed.unchecked))
        # NMS runs for each class group, so that a person does not suppress the chair under them.
        rows = {row for classes in parsed.class_groups for row in self._instances(queries, classes)}
        if not rows and not parsed.exhaustive:
            raise UnknownPhraseError(phrase, self._model)
        found = candidates[sorted(rows, key=lambda row: -candidates.scores[row])]
        is_small = box_areas(queries.boxes) < SMALL_AREA_FRACTION * image.width * image.height
        is_coarse = not (queries.probabilities[is_small] > MIN_SMALL_OBJECT_SCORE).any()
        found = replace(found, unreliable=_find_doubt(found, candidates), coarse_scene=is_coarse)
        if candidates.scores.max() >= self._threshold:
            return found
        return replace(found, best_guess=candidates[[int(candidates.scores.argmax())]])

    def _instances(self, queries: _DetrPredictions, classes: tuple[str, ...]) -> list[int]:
        """Select the queries that are confident instances of the classes, after NMS."""
        scores = queries.scores(classes).max(axis=1)
        if scores.max() < self._fallback_threshold:
            return []
        rows = np.flatnonzero(scores >= self._threshold)
        kept: list[int] = []
        for row in rows[nms(queries.boxes[rows], scores[rows], NMS_IOU_THRESHOLD)].tolist():
            is_nested = _is_nested(queries.boxes[[row]], queries.boxes[kept]).any()
            if scores[row] >= FIRM_SCORE or not is_nested:
                kept.append(row)
        return kept or [int(scores.argmax())]


def _is_frame(image: Image) -> bool:
    return image.origin.kind == "frame"


def _is_nested(first: Boxes, second: Boxes) -> NDArray[np.bool_]:
    """For each pair of boxes, whether one is the other cut short on one side."""
    a, b = first[:, None], second[None]
    smaller = np.minimum(box_areas(a), box_areas(b))
    sides = np.tile(np.maximum(a[..., 2:] - a[..., :2], b[..., 2:] - b[..., :2]), 2)
    shared_edges = (np.abs(a - b) < EDGE_TOLERANCE * sides).sum(axis=-1)
    is_inside = intersection_areas(first, second) > NESTED_FRACTION * smaller
    return np.asarray(is_inside & (shared_edges >= MIN_SHARED_EDGES))


def _find_doubt(found: Detections, candidates: Detections) -> str:
    """Say why the number of detections may be wrong, or return an empty string."""
    if not len(found):
        return "there is a faint candidate" if candidates.scores.max() > MAX_ABSENT_SCORE else ""
    if len(found) > MAX_RELIABLE_COUNT:
        return "in a crowd, some are easily missed"
    is_other = iou(candidates.boxes, found.boxes).max(axis=1) < DISTINCT_IOU
    weak = int((found.scores < FIRM_SCORE).sum())
    weakest = f"the {weak} with the lowest scores" if weak > 1 else "the one with the lowest score"
    doubts = [f"{weakest} may be something else"] if weak else []
    if (candidates.scores[is_other] > MAX_RIVAL_SCORE).any():
        doubts.append("a borderline candidate was left out")
    if doubts:
        return ", and ".join(doubts)
    if box_areas(found.boxes).min() < TINY_AREA_FRACTION * np.prod(found.image.size):
        return "some are too small to be sure of"
    return ""


@dataclass(frozen=True)
class _DetrPredictions:
    """DETR's raw output for one image: a box and class probabilities for each object query."""

    boxes: Boxes
    probabilities: NDArray[np.float32]

    def scores(self, classes: Sequence[str]) -> NDArray[np.float64]:
        columns = [coco_class_names().index(name) for name in classes]
        return self.probabilities[:, columns].astype(np.float64)


class _DetrRunner:
    """A loaded DETR checkpoint, with a cache of its predictions for recent images."""

    def __init__(self, folder: Path, device: str) -> None:
        import torch
        from safetensors.torch import load_file

        from openvlharness.backends.detection.detr_network import BACKBONE_PREFIX, DetrNetwork

        config = orjson.loads((folder / "config.json").read_bytes())
        if config.get("model_type") != "detr":
            raise ValueError(f"it is a '{config.get('model_type')}' model, not DETR")
        if config.get("dilation") or config.get("position_embedding_type", "sine") != "sine":
            raise ValueError("its backbone is dilated, or its positions are learnt")
        # The checkpoint also names classes that COCO never labelled, such as "window".
        columns = {name: int(column) for column, name in config.get("id2label", {}).items()}
        if missing := [name for name in coco_class_names() if name not in columns]:
            raise ValueError(f"it was not trained on COCO's classes, such as '{missing[0]}'")
        self._columns = [columns[name] for name in coco_class_names()]
        if (file := folder / "model.safetensors").exists():
            stored = load_file(file)
        else:
            stored = torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
        if f"{BACKBONE_PREFIX}.layer4.2.conv3.weight" not in stored:
            raise ValueError("its backbone is not laid out as facebook/detr-resnet-50's is")
        heads = config.get("encoder_attention_heads", 8)
        self._model = DetrNetwork(stored, heads, device, best_dtype(device))
        self._cache: LruCache[_DetrPredictions] = LruCache(MAX_CACHED_IMAGES)

    def predict(self, images: Sequence[Image]) -> list[_DetrPredictions]:
        """Run DETR on a batch of images of one size, since padding would change its output."""
        return self._cache.get_all(images, self._forward)

    def _forward(self, images: Sequence[Image]) -> list[_DetrPredictions]:
        import torch

        size = images[0].size
        short = FRAME_SHORT_SIDE if _is_frame(images[0]) else SHORT_SIDE
        width, height = scale_size(size, min(short / min(size), LONG_SIDE / max(size)))
        input_size = max(width, MIN_SIDE), max(height, MIN_SIDE)
        pixels = torch.cat([to_imagenet_tensor(image.pixels(), input_size) for image in images])
        classes, boxes = self._model(pixels.contiguous(memory_format=torch.channels_last))
        release_freed_memory()
        centres, sides = np.split(boxes.numpy(), 2, axis=2)
        corners = np.concatenate([centres - sides / 2, centres + sides / 2], axis=2)
        return [
            _DetrPredictions(as_boxes(image_boxes) * (size * 2), probabilities[:, self._columns])
            for image_boxes, probabilities in zip(corners, classes.numpy(), strict=True)
        ]


@dataclass(frozen=True)
class PhraseClasses:
    """The COCO classes that an English phrase refers to."""

    class_groups: tuple[Words, ...]
    """The classes of each object named: "fruit and cups" has two groups."""
    unchecked: Words = ()
    """The parts of the phrase that detecting those classes does not verify, such as "red"."""
    exhaustive: bool = True
    """If false, the phrase also covers other objects, so finding none does not prove absence."""


NO_CLASSES = PhraseClasses(())


def classes_for_phrase(phrase: str) -> PhraseClasses | None:
    """Map an English phrase to COCO classes, or return None if no class fits."""
    parsed = _load_vocabulary().parse(phrase) if len(phrase) <= MAX_PHRASE_LENGTH else NO_CLASSES
    return parsed if parsed.class_groups else None


def coco_class_names() -> Words:
    return _load_vocabulary().classes


def load_coco_words() -> Json:
    return cast(Json, load_packaged_yaml(__package__, "coco_words.yaml"))


@cache
def _load_vocabulary() -> NounVocabulary:
    return NounVocabulary(load_coco_words())


class NounVocabulary:
    """A rule-based parser of noun phrases, over word lists like `coco_words.yaml`."""

    def __init__(self, data: Json) -> None:
        self.classes: Words = tuple(data["classes"])
        self._irregular: dict[str, list[str]] = data["irregular"]
        self._fillers = frozenset(data["fillers"])
        self._places = frozenset(data["places"])
        self._likenesses = frozenset(data["likenesses"])
        self._negations = frozenset(data["negations"])
        self._adjectives = frozenset(data["adjectives"])
        self._links = frozenset(data["links"])
        self._collectives = frozenset(self._inflections(data["collectives"]))
        self._portions = frozenset(self._inflections(data["portions"]))

        self._nouns = dict.fromkeys(self._inflections(data["unrelated"]), NO_CLASSES)
        for group in data["wider"]:
            for noun in self._inflections(group["words"]):
                others = f"other kinds of {' '.join(noun)}"
                self._nouns[noun] = PhraseClasses((tuple(group["classes"]),), (others,), False)
        for name, words in data["classes"].items():
            for noun in self._inflections(words.get("kinds", ())):
                self._nouns[noun] = PhraseClasses(((name,),), (" ".join(noun),))
            for noun in self._inflections([name, *words.get("same", ())]):
                self._nouns[noun] = PhraseClasses(((name,),))
        self._longest = max(map(len, self._nouns))

    def parse(self, phrase: str) -> PhraseClasses:
        groups: list[Words] = []
        unchecked: list[str] = []
        exhaustive = True
        for words in self._conjuncts(_tokenize(phrase)):
            part = self._parse_noun_phrase(words)
            groups += part.class_groups
            unchecked += part.unchecked if part.class_groups else [" ".join(words)]
            exhaustive &= part.exhaustive and bool(part.class_groups)
        return PhraseClasses(
            tuple(dict.fromkeys(groups)), tuple(dict.fromkeys(unchecked)), exhaustive
        )

    def _conjuncts(self, words: Words) -> Iterable[Words]:
        """Split a list into its noun phrases. "A man with a cat and a dog" is a single one."""
        start, described = 0, False
        for index, word in enumerate(words):
            described |= self._begins_description(words[start : index + 2], index - start)
            if word in CONJUNCTIONS and not described:
                between = words[max(0, index - 1) : index + 2 : 2]
                if len(between) < 2 or not self._adjectives.issuperset(between):
                    if index > start:
                        yield words[start:index]
                    start = index + 1
        if words[start:]:
            yield words[start:]

    def _parse_noun_phrase(self, words: Words) -> PhraseClasses:
        starts = (index for index in range(len(words)) if self._begins_description(words, index))
        split = next(starts, len(words))
        head, description = words[:split], words[split:]
        while head and head[-1] in self._fillers:  # "the cups there"
            head = head[:-1]
        noun = self._last_noun(head)
        if not noun or not self._nouns[noun].class_groups:
            return NO_CLASSES
        before = self._without_fillers(head[: -len(noun)])
        if self._negations.intersection(before):
            return NO_CLASSES
        parsed = self._nouns[noun]
        if before[:1] == ("of",):  # "all of the cups"
            before = before[1:]
        description = self._without_place(description)
        unchecked = " ".join(before), *parsed.unchecked, " ".join(description)
        is_open_ended = (
            self._likenesses.intersection(before)
            or ("of" in before and any((word,) in self._portions for word in before))
            or CONJUNCTIONS.intersection(description)  # it may have named a second thing
        )
        return replace(
            parsed,
            unchecked=tuple(part.replace(" ,", ",") for part in unchecked if part),
            exhaustive=parsed.exhaustive and not is_open_ended,
        )

    def _begins_description(self, words: Words, index: int) -> bool:
        """Whether the word at `index` starts a modifier after the head noun, as "on" does."""
        word, before = words[index], words[:index]
        if not self._without_fillers(before[-self._longest :]) or before[-1] in CONJUNCTIONS:
            return False  # "the left cup", "a parked car"
        if word == "of":
            return before[-1:] not in self._collectives | self._portions
        if re.fullmatch(r"\w{2,}ing|\w{3,}ed|left|right|nearest|closest|not", word):
            # These can stand before a noun too ("a red parked car"), or be one ("a cat painting").
            after = words[index + 1 : index + 2]
            takes_object = word.endswith("ing") and set(after) - self._links - CONJUNCTIONS
            return bool((word in self._links or takes_object) and self._last_noun(before))
        return word in self._links

    def _last_noun(self, words: Words) -> Words:
        """Find the head noun, which ends a compound: a "dog bowl" is a bowl, not a dog."""
        endings = (words[-length:] for length in range(self._longest, 0, -1))
        return next((ending for ending in endings if ending in self._nouns), ())

    def _without_fillers(self, words: Words) -> Words:
        return tuple(word for word in words if word not in self._fillers and not word.isdigit())

    def _without_place(self, description: Words) -> Words:
        """Drop a trailing phrase such as "in the photo"."""
        content_words = self._without_fillers(description)
        if content_words[-2:-1] == ("in",) and content_words[-1] in self._places:
            description = description[: -description[::-1].index("in") - 1]
        return () if description == ("shown",) else description

    def _inflections(self, nouns: Iterable[str]) -> Iterable[Words]:
        for noun in nouns:
            *start, last = _tokenize(noun)
            for form in (last, *self._irregular.get(last, _plurals(last))):
                yield (*start, form)


def _plurals(noun: str) -> Sequence[str]:
    if noun.endswith("man") and noun != "human":
        return [noun[:-3] + "men"]
    if re.search(r"[^aeiou]y$", noun):
        return [noun[:-1] + "ies"]
    return [noun + ("es" if noun.endswith(("s", "x", "ch", "sh")) else "s")]


def _tokenize(phrase: str) -> Words:
    """Split a phrase into lower-case words without accents. Each list separator becomes a comma."""
    text = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", phrase.casefold()))
    text = re.sub(r"\(e?s\)", "", text.replace("’", "'").replace("&", " and "))
    text = re.sub(r"[;/+|\n]|\.(?=\s)", ",", text)
    return tuple(re.findall(r"[^\W_]+(?:'s\b)?|,", text.strip(", \t")))
