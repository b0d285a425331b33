"""The words of form labels: normalising them, and telling a label from a value."""

from __future__ import annotations

import re
from difflib import SequenceMatcher
from functools import cache, lru_cache
from typing import Any, Literal

from openvlharness.base.dates import find_dates
from openvlharness.base.files import load_packaged_yaml

ValueKind = Literal["date", "number", "name", "any"]

MAX_LABEL_WORDS = 10
MIN_WORD_SIMILARITY = 0.82  # allows one misread letter in a word of six
ENUMERATOR = re.compile(r"^\W*(?:\d{1,2}[.)]|\(?[A-Za-z]\))\s*(?=[^\W\d])")
PARENTHESES = re.compile(r"(?<=\S)\s*\([^()]*\)?")
LABEL_ENDING = re.compile(r"(?i)(?:[:：#?]|\bno\.)[\s_.*$]*$")


@cache
def form_words() -> dict[str, Any]:
    """Return the contents of `form_words.yaml`."""
    return dict(load_packaged_yaml(__package__, "form_words.yaml"))


def _stem(word: str) -> str:
    word = re.sub(r"(?<=...)ies$", "y", word)
    word = re.sub(r"(?<=..[^s])s$", "", word)
    return re.sub(r"(?<=...)(?:ing|ed|e)$", "", word)


@cache
def _synonyms() -> dict[str, str]:
    groups = [line.replace('"', "").split() for line in form_words()["synonyms"]]
    return {_stem(word): _stem(group[0]) for group in groups for word in group}


def term(word: str) -> str:
    """Return the form of a lower-case word that its inflections and synonyms share."""
    return _synonyms().get(_stem(word), _stem(word))


@cache
def _label_terms() -> frozenset[str]:
    return frozenset([*_synonyms().values(), *map(term, form_words()["label_words"].split())])


@lru_cache(maxsize=4096)
def split_words(text: str) -> tuple[str, ...]:
    """Split text into lower-case words, with phrases such as "postal code" in one spelling."""
    text = re.sub(r"\( ?s ?\)|['’]s\b", "", text.casefold())
    for pattern, words in form_words()["phrases"].items():
        text = re.sub(rf"\b(?:{pattern})(?!\w)", words, text)
    return tuple(re.findall(r"[^\W\d_]+|\d+|#", text))


def bare_label(text: str) -> str:
    """Strip a label of its list number, its remarks in parentheses and its closing marks."""
    return PARENTHESES.sub("", ENUMERATOR.sub("", text)).strip(" :：_*-()")


def letters(text: str) -> str:
    """Return the letters and digits of a text, in lower case."""
    return "".join(re.findall(r"[^\W_]|#", text.casefold()))


def similarity(a: str, b: str) -> float:
    """Return how alike two texts are spelt, from 0 to 1. Different numbers make it 0."""
    numbers = [re.findall(r"\b\d+\b", text) for text in (a, b)]
    if all(numbers) and numbers[0] != numbers[1]:
        return 0.0
    return spelling_similarity(letters(a), letters(b))


def spelling_similarity(a: str, b: str) -> float:
    """Return the share of characters that two strings have in common, or 0 if it is small."""
    matcher = SequenceMatcher(None, a, b, autojunk=False)
    return (
        matcher.ratio() if matcher.real_quick_ratio() > 0.6 and matcher.quick_ratio() > 0.6 else 0.0
    )


def same_term(a: str, b: str) -> bool:
    """Whether two terms are equal, apart from an OCR error or a typo."""
    if a == b or min(len(a), len(b)) < 5 or {a, b} <= _label_terms():
        return a == b
    is_negation = any(x == prefix + y for x, y in ((a, b), (b, a)) for prefix in ("un", "in", "de"))
    return abs(len(a) - len(b)) < 2 and not is_negation and similarity(a, b) >= MIN_WORD_SIMILARITY


def label_word_share(text: str) -> float:
    """Return the fraction of a text's words that are usual in labels; 0 if it has a number."""
    words = split_words(bare_label(text))
    if not words or len(words) > MAX_LABEL_WORDS or any(word.isdigit() for word in words):
        return 0.0
    return sum(term(word) in _label_terms() for word in words) / len(words)


def is_kind(value: str, kind: ValueKind) -> bool:
    """Whether a value can be a date, a number or a name."""
    if kind == "date":
        pattern = r"(?i)\d ?[-/.:] ?-?\d|\d{4}|day\b|week|month|\b[ap]\.?m\b|asap"
        return bool(re.search(pattern, value) or find_dates(value))
    if kind == "name":
        return bool(re.match(r"\W*[^\W\d]", value)) and not find_dates(value[:12])
    return kind == "any" or any(character.isdigit() for character in value)
