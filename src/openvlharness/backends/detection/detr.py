"""DETR, a CPU-friendly detector for COCO's 80 classes, and the mapping from English phrases to
those classes.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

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
from openvlharness.media.geometry import Boxes, as_boxes, nms, scale_size
from openvlharness.media.image import Image
from openvlharness.models.weights import WeightsManager, best_dtype

Words = tuple[str, ...]

CONJUNCTIONS = frozenset({"and", "or", "plus", ","})
MAX_PHRASE_LENGTH = 1000  # characters; more is no noun phrase


@dataclass(frozen=True)
class PhraseClasses:
    """`things` holds the classes of each thing named: "fruit and cups" names two.

    `unchecked` is what detecting those classes leaves open. Unless `exhaustive`, the phrase also
    covers objects outside them, so finding none does not show that there are none.
    """

    class_groups: tuple[Words, ...]
    unchecked: Words = ()
    exhaustive: bool = True


NO_CLASSES = PhraseClasses(())


def classes_for_phrase(phrase: str) -> PhraseClasses | None:
    """None if no class fits."""
    meaning = _load_vocabulary().parse(phrase) if len(phrase) <= MAX_PHRASE_LENGTH else NO_CLASSES
    return meaning if meaning.class_groups else None


def coco_class_names() -> Words:
    return _load_vocabulary().classes


@cache
def _load_vocabulary() -> _CocoVocabulary:
    return _CocoVocabulary(load_packaged_yaml(__package__, "coco_words.yaml"))


class _CocoVocabulary:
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
        things: list[Words] = []
        unchecked: list[str] = []
        exhaustive = True
        for words in self._conjuncts(_tokenize(phrase)):
            part = self._parse_noun_phrase(words)
            things += part.class_groups
            unchecked += part.unchecked if part.class_groups else [" ".join(words)]
            exhaustive &= part.exhaustive and bool(part.class_groups)
        return PhraseClasses(
            tuple(dict.fromkeys(things)), tuple(dict.fromkeys(unchecked)), exhaustive
        )

    def _conjuncts(self, words: Words) -> Iterable[Words]:
        """The things that a phrase lists. In "a man with a cat and a dog" there is only one."""
        start, described = 0, False
        for at, word in enumerate(words):
            described |= self._begins_description(words[start : at + 2], at - start)
            if word in CONJUNCTIONS and not described:
                between = words[max(0, at - 1) : at + 2 : 2]
                if len(between) < 2 or not self._adjectives.issuperset(between):
                    if at > start:
                        yield words[start:at]
                    start = at + 1
        if words[start:]:
            yield words[start:]

    def _parse_noun_phrase(self, words: Words) -> PhraseClasses:
        cut = next((at for at in range(len(words)) if self._begins_description(words, at)), None)
        named, description = words[:cut], () if cut is None else words[cut:]
        while named and named[-1] in self._fillers:  # "the cups there"
            named = named[:-1]
        noun = self._last_noun(named)
        if not noun or not self._nouns[noun].class_groups:
            return NO_CLASSES
        before = self._without_fillers(named[: -len(noun)])
        if self._negations.intersection(before):
            return NO_CLASSES
        meaning = self._nouns[noun]
        if before[:1] == ("of",):  # "all of the cups"
            before = before[1:]
        description = self._without_place(description)
        unchecked = " ".join(before), *meaning.unchecked, " ".join(description)
        doubtful = (
            self._likenesses.intersection(before)
            or ("of" in before and any((word,) in self._portions for word in before))
            or CONJUNCTIONS.intersection(description)  # it may have named a second thing
        )
        return replace(
            meaning,
            unchecked=tuple(part.replace(" ,", ",") for part in unchecked if part),
            exhaustive=meaning.exhaustive and not doubtful,
        )

    def _begins_description(self, words: Words, at: int) -> bool:
        word, before = words[at], words[:at]
        if not self._without_fillers(before[-self._longest :]) or before[-1] in CONJUNCTIONS:
            return False  # "the left cup", "a parked car"
        if word == "of":
            return before[-1:] not in self._collectives | self._portions
        if re.fullmatch(r"\w{2,}ing|\w{3,}ed|left|right|nearest|closest|not", word):
            # These can stand before a noun too ("a red parked car"), or be one ("a cat painting").
            after = words[at + 1 : at + 2]
            takes_object = word.endswith("ing") and set(after) - self._links - CONJUNCTIONS
            return bool((word in self._links or takes_object) and self._last_noun(before))
        return word in self._links

    def _last_noun(self, words: Words) -> Words:
        """The last noun heads a compound: a dog bowl is a bowl, and a car door is no car."""
        endings = (words[-length:] for length in range(self._longest, 0, -1))
        return next((ending for ending in endings if ending in self._nouns), ())

    def _without_fillers(self, words: Words) -> Words:
        return tuple(word for word in words if word not in self._fillers and not word.isdigit())

    def _without_place(self, description: Words) -> Words:
        """Less a closing "in the photo"."""
        bare = self._without_fillers(description)
        if bare[-2:-1] == ("in",) and bare[-1] in self._places:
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
    """Lower-case words without accents. Whatever separates the items of a list becomes a comma."""
    text = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", phrase.casefold()))
    text = re.sub(r"\(e?s\)", "", text.replace("’", "'").replace("&", " and "))
    text = re.sub(r"[;/+|\n]|\.(?=\s)", ",", text)
    return tuple(re.findall(r"[^\W_]+(?:'s\b)?|,", text.strip(", \t")))


SCORE_THRESHOLD = 0.9
FALLBACK_SCORE_THRESHOLD = 0.7  # enough for one object, when none is confident
NMS_IOU_THRESHOLD = 0.7  # IoU
MAX_CACHED_IMAGES = 128  # 35 KB each

SHORT_SIDE, LONG_SIDE = 800, 1333
# A sliver is stretched to this. In bfloat16 on CPUs with AMX, a strided convolution returns garbage
# where its output is one cell wide, and the backbone halves the picture five times.
MIN_SIDE = 64


class DetrDetector:
    """Reports what scores `threshold` or more. Without one: 0.9 or more, else the best at 0.7."""

    def __init__(
        self,
        weights: WeightsManager,
        model: str = "facebook/detr-resnet-50",
        *,
        threshold: float | None = None,
        device: str = "auto",
    ) -> None:
        self._model = model
        self._threshold = SCORE_THRESHOLD if threshold is None else threshold
        self._fallback_threshold = FALLBACK_SCORE_THRESHOLD if threshold is None else threshold
        self._network = PretrainedModel(
            weights, model, device, _DetrRunner, uses_transformers=False
        )

    def covers_phrase(self, phrase: str) -> bool:
        """Whether the classes cover `phrase` exactly, with nothing left unchecked."""
        meaning = classes_for_phrase(phrase)
        return meaning is not None and not meaning.unchecked

    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        if (meaning := classes_for_phrase(phrase)) is None:
            raise UnknownPhraseError(phrase, self._model)
        queries = await self._network.run_batched(_DetrRunner.predict, image, context, image.size)

        names = [name for classes in meaning.class_groups for name in classes]
        scores = queries.scores(names)
        labels = tuple(names[column] for column in scores.argmax(axis=1))
        unchecked = ", ".join(meaning.unchecked)
        every = Detections(
            image, phrase, queries.boxes, scores.max(axis=1), labels, self._model, None, unchecked
        )
        # Each thing is counted apart, so that a person is no duplicate of the chair under them.
        rows = {
            row for classes in meaning.class_groups for row in self._instances(queries, classes)
        }
        if not rows and not meaning.exhaustive:
            raise UnknownPhraseError(phrase, self._model)
        found = every[sorted(rows, key=lambda row: -every.scores[row])]
        if every.scores.max() >= self._threshold:
            return found
        return replace(found, best_guess=every[[int(every.scores.argmax())]])

    def _instances(self, queries: _DetrPredictions, classes: tuple[str, ...]) -> list[int]:
        scores = queries.scores(list(classes)).max(axis=1)
        if scores.max() < self._fallback_threshold:
            return []
        rows = np.flatnonzero(scores >= self._threshold)
        keep = nms(queries.boxes[rows], scores[rows], NMS_IOU_THRESHOLD)
        return [int(rows[index]) for index in keep] or [int(scores.argmax())]


@dataclass(frozen=True)
class _DetrPredictions:
    """All that DETR sees in an image: a box for each query, and its probability of each class."""

    boxes: Boxes
    probabilities: NDArray[np.float32]

    def scores(self, classes: list[str]) -> NDArray[np.float64]:
        columns = [coco_class_names().index(name) for name in classes]
        return self.probabilities[:, columns].astype(np.float64)


class _DetrRunner:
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
        if lacking := [name for name in coco_class_names() if name not in columns]:
            raise ValueError(f"it was not trained on COCO's classes, such as '{lacking[0]}'")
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
        """They are of one size: padding would change what it sees."""
        return self._cache.get_all(images, self._forward)

    def _forward(self, images: Sequence[Image]) -> list[_DetrPredictions]:
        import torch

        size = images[0].size
        width, height = scale_size(size, min(SHORT_SIDE / min(size), LONG_SIDE / max(size)))
        seen_at = max(width, MIN_SIDE), max(height, MIN_SIDE)
        pixels = torch.cat([to_imagenet_tensor(image.pixels(), seen_at) for image in images])
        classes, boxes = self._model(pixels.contiguous(memory_format=torch.channels_last))
        release_freed_memory()
        centres, sides = np.split(boxes.numpy(), 2, axis=2)
        corners = np.concatenate([centres - sides / 2, centres + sides / 2], axis=2)
        return [
            _DetrPredictions(as_boxes(own) * (size * 2), probabilities[:, self._columns])
            for own, probabilities in zip(corners, classes.numpy(), strict=True)
        ]
