"""The words of form labels: normalising them, and telling a label from a value."""

from __future__ import annotations

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import cache, lru_cache
from typing import Any, Literal

from openvlharness.base.dates import find_dates
from openvlharness.base.files import load_packaged_yaml
from openvlharness.media.detections import TextRegion

ValueKind = Literal["date", "number", "identifier", "email", "name", "name_or_address", "any"]

MAX_LABEL_WORDS = 10
MAX_TITLE_POSITION = 8  # a title is among the first regions of a page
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


@lru_cache(maxsize=4096)
def term(word: str) -> str:
    """Return the form of a lower-case word that its inflections and synonyms share."""
    return _synonyms().get(_stem(word), _stem(word))


@cache
def word_list(name: str) -> frozenset[str]:
    """Return the terms of a list in `form_words.yaml`."""
    return frozenset(map(term, form_words()[name].split()))


@cache
def label_terms() -> frozenset[str]:
    """Return the terms that are usual in labels."""
    return word_list("label_words").union(_synonyms().values())


@cache
def _related_groups() -> list[set[str]]:
    return [set(map(term, line.split())) for line in form_words()["related"]]


def are_related(a: str, b: str) -> bool:
    """Whether one term is often used for the other, or is derived from it."""
    if any(a in group and b in group for group in _related_groups()):
        return True
    same_root = min(len(a), len(b)) > 5 and a[:6] == b[:6]
    return same_root and not {a, b} <= label_terms()


@cache
def _phrases() -> tuple[re.Pattern[str], dict[str | None, str]]:
    """Return one pattern for all the phrases, and the words that replace each named group."""
    named = {f"p{index}": item for index, item in enumerate(form_words()["phrases"].items())}
    pattern = "|".join(f"(?P<{name}>{phrase})" for name, (phrase, _) in named.items())
    return re.compile(rf"\b(?:{pattern})(?!\w)"), {n: words for n, (_, words) in named.items()}


@lru_cache(maxsize=4096)
def split_words(text: str) -> tuple[str, ...]:
    """Split text into lower-case words, with phrases such as "postal code" in one spelling."""
    text = re.sub(r" ?\( ?s ?\)|['’][sd]\b", "", text.casefold())
    pattern, replacements = _phrases()
    text = pattern.sub(lambda match: replacements[match.lastgroup], text)
    return tuple(re.findall(r"[^\W\d_]+|\d+|#", text))


def content_words(text: str) -> list[str]:
    """Return a text's words, without those that name nothing."""
    return [word for word in split_words(text) if word not in _fillers()]


@cache
def _fillers() -> frozenset[str]:
    return frozenset(form_words()["fillers"].split())


def content_terms(text: str) -> list[str]:
    """Return the terms of `content_words`."""
    return [term(word) for word in content_words(text)]


def title_terms(regions: Sequence[TextRegion]) -> frozenset[str]:
    """Return the terms of a page's title, so that "Date" on an invoice is the invoice date."""
    lines = [r.text for r in regions[:MAX_TITLE_POSITION] if not re.search(r"[:\d]", r.text)]
    titles = [terms for terms in map(content_terms, lines) if 0 < len(terms) <= 4]
    kinds = word_list("documents") - {term("fax"), term("page"), term("file")}
    return frozenset(word for terms in titles if terms[-1] in kinds for word in terms)


def label_key(text: str) -> str:
    """Return the form of a label that is embedded."""
    return bare_label(text).casefold()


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
    may_be_alike = matcher.real_quick_ratio() > 0.6 and matcher.quick_ratio() > 0.6
    return matcher.ratio() if may_be_alike else 0.0


def same_term(a: str, b: str) -> bool:
    """Whether two terms are equal, apart from an OCR error or a typo."""
    if a == b or min(len(a), len(b)) < 5 or {a, b} <= label_terms():
        return a == b
    is_negation = any(x == prefix + y for x, y in ((a, b), (b, a)) for prefix in ("un", "in", "de"))
    return abs(len(a) - len(b)) < 2 and not is_negation and similarity(a, b) >= MIN_WORD_SIMILARITY


def label_word_share(text: str) -> float:
    """Return the fraction of a text's words that are usual in labels; 0 if it has a number."""
    words = split_words(bare_label(text))
    if not words or len(words) > MAX_LABEL_WORDS or any(word.isdigit() for word in words):
        return 0.0
    return sum(term(word) in label_terms() for word in words) / len(words)


def is_kind(value: str, kind: ValueKind) -> bool:
    """Whether a value can be of a kind."""
    if kind == "date":
        pattern = r"(?i)\d ?[-/.:] ?-?\d|\d{4}|day\b|week|month|\b[ap]\.?m\b|asap"
        return bool(re.search(pattern, value) or find_dates(value))
    if kind == "email":
        return "@" in value
    if kind == "identifier" and re.fullmatch(r"\D{0,3}[\d,]+\.\d\d", value):
        return False
    if kind == "name_or_address":
        return bool(re.search(r"[^\W\d]{2}", value)) and not find_dates(value[:12])
    if kind == "name":
        return bool(re.match(r"\W*[^\W\d]", value)) and not find_dates(value[:12])
    return kind == "any" or any(character.isdigit() for character in value)
