"""Making a question readable for the guided strategy's English grammar: spelling correction,
casual wording, and translation by nearest neighbor.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from spellchecker import SpellChecker

from openvlharness.agents.guided.query import (
    LEXICON,
    QUESTION_WORDS,
    STOP_WORDS,
    Sentence,
    word_set,
)
from openvlharness.backends.detection.detr import classes_for_phrase, coco_class_names
from openvlharness.backends.protocols import TextEmbedder
from openvlharness.base.text import plural_of, with_article
from openvlharness.context import Context

MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MAX_CORRECTED_CHARACTERS = 300
MIN_TRANSLATION_SIMILARITY = 0.87
NUM_CANDIDATE_NOUNS = 2
LAST_LATIN_LETTER = "\u024f"
GRAMMAR_WORDS = STOP_WORDS | word_set("common_words")
# Not part of a file name, address, code or quotation.
WORD = re.compile(r"(?<![\w./@'’\"“‘-])[^\W\d_]+(?![\w/@'’\"”-]|\.\w)")


@cache
def _dictionary() -> SpellChecker:
    return SpellChecker("en")


def _unknown_words(text: str) -> list[str]:
    """Return the words that are neither English nor, by their capital letter, names."""
    words = (
        m[0].lower() if not m.start() and m[0].istitle() else m[0] for m in WORD.finditer(text)
    )
    rare = (word for word in words if word == word.lower() and word not in GRAMMAR_WORDS)
    return [word for word in rare if not classes_for_phrase(word) and word not in _dictionary()]


def _nearest_word(word: str) -> str:
    """Return the likeliest English word that is one slip away, or "" if there is none."""
    words = _dictionary()
    near = words.known(words.edit_distance_1(word)) if word.isascii() and 2 < len(word) < 20 else ()

    def likelihood(other: str) -> tuple[bool, bool, int, str]:
        is_swap, is_omission = sorted(other) == sorted(word), len(other) > len(word)
        return is_swap, is_omission or other in STOP_WORDS, words[other], other

    return max(near, key=likelihood, default="")


def correct_wording(question: str, *, objects: bool = True) -> str:
    """Spell out casual wording, and correct a word that is one slip from a word of the grammar.

    Without `objects`, the names of things are left alone, since a document may use any word.
    """
    text = original = Sentence.parse(question).text
    if len(text) > MAX_CORRECTED_CHARACTERS:
        return question
    wordings = LEXICON["casual"] | (LEXICON["casual_about_objects"] if objects else {})
    for casual, plain in wordings.items():
        text = re.sub(
            rf"(?<![\w'./-])(?:{casual})(?![\w'/-]|\.\w)", plain, text, flags=re.IGNORECASE
        )
    for word in _unknown_words(text):
        best = _nearest_word(word)
        is_object = bool(classes_for_phrase(best)) or best in word_set("colors", "garments")
        if best in GRAMMAR_WORDS or (objects and is_object):
            text = re.sub(rf"\b{word}\b", best, text, flags=re.IGNORECASE)
    return question.replace(original, text, 1)


def is_english(question: str) -> bool:
    """Whether a question is in English, allowing for slips, names and a foreign word or two."""
    text = Sentence.parse(question).text[:MAX_CORRECTED_CHARACTERS]
    words = [word.lower() for word in WORD.findall(text)]
    grammar = {word for word in words if word in STOP_WORDS}
    if sum(len(word) > 2 for word in grammar) >= 2 or not QUESTION_WORDS.isdisjoint(grammar):
        return True
    letters = [letter for letter in "".join(words) if letter.isalpha()]
    if sum(letter > LAST_LATIN_LETTER for letter in letters) > len(letters) / 2:
        return False
    unknown = _unknown_words(correct_wording(text) if grammar else text)
    foreign = {*unknown, *word_set("foreign_words").intersection(words)}
    return len(foreign) < max(2, len(words) / 3)


class QuestionTranslator:
    """Translates a simple question by finding the nearest English one in a multilingual embedding.

    The candidates are the lexicon's `translations`, filled in with the nearest names of objects.
    """

    def __init__(self, embedder: TextEmbedder) -> None:
        self._embedder = embedder
        self._nouns = [*coco_class_names(), *sorted(word_set("translated_nouns"))]
        self._noun_vectors: NDArray[np.float32] | None = None
        self._lock = asyncio.Lock()

    async def translate(self, sentence: str, context: Context) -> str | None:
        """Return the English question that means the same, or None if none is near enough."""
        async with self._lock:
            if self._noun_vectors is None:
                self._noun_vectors = await self._embedder.embed(self._nouns, context)
        (vector,) = await self._embedder.embed([sentence], context)
        nearest = np.argsort(self._noun_vectors @ vector)[-NUM_CANDIDATE_NOUNS:]
        numbers = re.findall(r"\d+", sentence)
        candidates = _candidates([self._nouns[index] for index in nearest], numbers)
        if not candidates:
            return None
        similarities = await self._embedder.embed(candidates, context) @ vector
        best = int(similarities.argmax())
        return candidates[best] if similarities[best] >= MIN_TRANSLATION_SIMILARITY else None


def _candidates(nouns: Sequence[str], numbers: Sequence[str]) -> list[str]:
    """Fill in each template that has as many numbers as the question."""
    templates = [t for t in LEXICON["translations"] if t.count("{number}") == len(numbers)]
    filled = (
        template.format(
            noun=noun,
            a_noun=with_article(noun),
            nouns=plural_of(noun),
            color=color,
            number=next(iter(numbers), ""),
        )
        for template in templates
        for noun in nouns
        for color in ("red", "yellow", "green", "blue", "white", "black")
    )
    return list(dict.fromkeys(filled))
