"""Rule-based parsing of a question about images into a `Query`.

A shallow parser finds the noun phrases, without a list of object names. The words that it knows are
in `lexicon.yaml`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, takewhile
from typing import Literal

from openvlharness.base.files import load_packaged_yaml
from openvlharness.memory.urls import URL_PATTERN
from openvlharness.models.types import ImagePart

Phrases = tuple[str, ...]

LEXICON = load_packaged_yaml(__package__, "lexicon.yaml")


@cache
def word_set(*names: str) -> frozenset[str]:
    """Return the union of the named word lists of `lexicon.yaml`."""
    return frozenset(word for name in names for word in LEXICON["words"][name].split())


@cache
def word_pattern(*names: str) -> str:
    """Return a regular expression that matches any of the named patterns of `lexicon.yaml`."""
    return f"(?:{'|'.join(part for name in names for part in LEXICON['patterns'][name])})"


def contains(pattern: str, text: str) -> bool:
    """Whether a regular expression matches whole words somewhere in `text`."""
    return re.search(rf"(?<!\w)(?:{pattern})\b", text) is not None


ARTICLES = word_set("articles")
DETERMINERS = word_set("articles", "demonstratives")
COORDINATORS = word_set("coordinators")
QUESTION_WORDS = word_set("question_words")
SUBJECT_PRONOUNS = word_set("subject_pronouns")
CONDITION_WORDS = word_set("directions", "conditions")
IMAGE_NOUNS = word_set("image_nouns")
VERBS_OR_NOUNS = word_set("verbs_or_nouns")
POSSIBLE_VERBS = word_set("auxiliaries", "verbs", "verbs_or_nouns")
POSSIBLE_NOUNS = word_set("verbs_or_nouns", "image_nouns", "other_nouns")
NEUTRAL_WORDS = word_set("auxiliaries", "quantifiers", "adverbs") | DETERMINERS | {"of"}
STOP_WORDS = (
    (NEUTRAL_WORDS | POSSIBLE_VERBS | POSSIBLE_NOUNS)
    | (COORDINATORS | QUESTION_WORDS | SUBJECT_PRONOUNS)
    | word_set("directions", "modals", "other_function_words")
)
NOT_PARTICIPLES = word_set("not_participles")
SIDE_WORDS = {word: side for side, words in LEXICON["sides"].items() for word in words.split()}
OPPOSITE_SIDE = {"left": "right", "right": "left", "above": "below", "below": "above"}
COMPARISON_SIGNS = dict.fromkeys(word_set("more"), 1) | dict.fromkeys(word_set("fewer"), -1)

MAX_SENTENCE_LENGTH = 1000
TOKEN = re.compile(r"[^\W_]+(?:['-][^\W_]+)*|[^\w\s]")
OPTION_LINE = re.compile(r"^\s*\(?([a-z])[.):] ")
OPTION_MARK = re.compile(
    r"(?:^|(?<=\s))(?:\(([A-Za-z])\)|([A-Z])[.):]|^([a-z])[.):]) +", re.MULTILINE
)


@dataclass(frozen=True, kw_only=True)
class Query:
    """A question about images, parsed into the fields that routing and the handlers need."""

    sentence: str
    """The sentence that asks, without the options and instructions around it."""
    words: tuple[str, ...]
    """Its lower-case words and punctuation marks."""
    template: str
    """The sentence with each noun phrase replaced by "object": "how many object are there ?"."""
    kind: Literal["count", "exists", "open"]
    """The sentence's form: it asks for a number, for yes or no, or for something else."""
    explicit: bool
    """Whether a cue such as "how many" or "is there" confirms `kind`."""
    objects: Phrases
    """The objects asked about. For a handler, the arguments of the chosen route."""
    modifiers: frozenset[str]
    """Words that narrow the question unless they are part of an object's name."""
    truncated: frozenset[str]
    """Noun phrases that may have lost a word, such as "tv" in "how many TV stands"."""
    has_context: bool
    """Whether another sentence says more than how to format the answer."""
    negated: bool
    yes_no: bool
    """Whether the answer is yes or no."""
    comparison: int
    """1 for "more", -1 for "fewer", and 0 if no counts are compared."""
    distance_objects: Phrases
    """The one or two objects whose distance from the camera it asks for, if any."""
    urls: Phrases
    images: tuple[ImagePart, ...] = ()
    """The images or video frames that the question is about."""

    @classmethod
    def parse(cls, question: str, images: Sequence[ImagePart] = ()) -> Query:
        sentence = Sentence.parse(question)
        words, text, template = set(sentence.words), " ".join(sentence.words), sentence.template
        kind: Literal["count", "exists", "open"]
        if contains(word_pattern("count"), template):
            kind, explicit = "count", contains("how many", template)
        elif words & QUESTION_WORDS:
            kind, explicit = "open", False
        else:
            kind, explicit = "exists", contains(word_pattern("presence"), template)
        other_sentences = _split_sentences(
            _split_options(question)[0].replace(sentence.text, "", 1)
        )
        offers_objects = any(phrase.preceding_word == "or" for phrase in sentence.phrases)
        return cls(
            sentence=sentence.text,
            words=sentence.words,
            template=template,
            kind=kind,
            explicit=explicit,
            objects=sentence.subjects,
            modifiers=_modifiers(sentence),
            truncated=sentence.truncated,
            has_context=not all(map(_is_format_instruction, other_sentences)),
            negated=contains(word_pattern("negation"), re.sub("yes (or|/) no", "", text)),
            yes_no=not (offers_objects or words & QUESTION_WORDS),
            comparison=next(filter(None, map(COMPARISON_SIGNS.get, sentence.words)), 0),
            distance_objects=_distance_objects(sentence),
            urls=tuple(url for url, _ in URL_PATTERN.findall(question)),
            images=tuple(images),
        )

    @property
    def has_truncated_object(self) -> bool:
        """Whether one of `objects` may be only part of a name, such as "TV" for "TV stand"."""
        return any(phrase.lower() in self.truncated for phrase in self.objects)

    def is_unconditional(self) -> bool:
        """Whether detecting `objects` answers it, as for "any dogs?" but not "any dogs asleep?"."""
        covered = {word for phrase in self.objects for word in phrase.split()}
        is_narrowed = self.modifiers - covered or self.negated or self.has_context
        return not (is_narrowed or self.has_truncated_object)


def parse_options(question: str) -> dict[str, str]:
    """Return the lower-case text of each multiple-choice option, by its upper-case letter."""
    return _split_options(question)[1]


def _split_options(question: str) -> tuple[str, dict[str, str]]:
    """Split a question into the rest of its text, and its options, in lines or in a row."""
    marks: list[re.Match[str]] = []
    for mark in OPTION_MARK.finditer(question):
        if "".join(mark.groups("")).upper() == chr(ord("A") + len(marks)):
            marks.append(mark)
    if len(marks) < 2:
        return question, {}
    last, _, after = question[marks[-1].end() :].partition("\n")
    texts = [*(question[a.end() : b.start()] for a, b in pairwise(marks)), last]
    options = {chr(ord("A") + n): text.strip(" ,;\n").lower() for n, text in enumerate(texts)}
    return f"{question[: marks[0].start()]}\n{after}", options


def _is_format_instruction(sentence: str) -> bool:
    words = " ".join(re.findall(r"[\w']+", sentence.lower().replace("/", " or ")))
    return not words or re.fullmatch(word_pattern("format_instruction"), words) is not None


def _modifiers(sentence: Sentence) -> frozenset[str]:
    """Collect the words that may add a condition: all but the function words used as such."""
    words = sentence.words
    modifiers = set()
    for before, word, after in zip(("", *words), words, (*words[1:], ""), strict=False):
        is_content_word = word.isalnum() and word not in STOP_WORDS
        is_object_name = (
            (word in VERBS_OR_NOUNS and before in ARTICLES and after != "of")  # "on the stand"
            or (word in IMAGE_NOUNS and before in IMAGE_NOUNS)  # "in the picture frame"
        )
        if before not in SUBJECT_PRONOUNS and (
            is_content_word or is_object_name or word in CONDITION_WORDS
        ):
            modifiers.add(word)
    return frozenset(modifiers)


def _distance_objects(sentence: Sentence) -> Phrases:
    if word_set("nearer", "farther").isdisjoint(sentence.words):
        return ()
    phrases = [phrase for phrase in sentence.phrases if phrase.text not in word_set("viewers")]
    # "How far is the cup from the lamp?" is not about the distance from the camera.
    between_objects = any(phrase.preceding_word in ("from", "to", "between") for phrase in phrases)
    return () if between_objects or len(phrases) > 2 else tuple(phrase.text for phrase in phrases)


@dataclass(frozen=True)
class NounPhrase:
    """A run of words that names an object, without its determiners."""

    text: str
    preceding_word: str
    """The word before the phrase and its determiners: "of" in "left of the red cup"."""
    start: int
    """The index of its first word in the sentence."""
    truncated: bool
    """Whether a function word beside it may belong to the name, like "stand" in "TV stand"."""


@dataclass(frozen=True)
class Sentence:
    """The sentence of a question that asks, split into lower-case words and noun phrases."""

    text: str
    words: tuple[str, ...]
    phrases: tuple[NounPhrase, ...]
    template: str
    """The words with each noun phrase replaced by "object"."""

    @classmethod
    def parse(cls, question: str) -> Sentence:
        """Parse the first sentence that ends in a question mark, or else the first sentence."""
        sentences = _split_sentences(question) or [""]
        text = next((sentence for sentence in sentences if sentence.endswith("?")), sentences[0])
        words = tuple(TOKEN.findall(text[:MAX_SENTENCE_LENGTH].lower().replace("’", "'")))
        phrases: list[NounPhrase] = []
        template: list[str] = []
        start = 0
        while start < len(words):
            if (end := _phrase_end(words, start)) == start:
                template.append(words[start])
            else:
                preceding = next((word for word in template[::-1] if word not in DETERMINERS), "")
                truncated = _lost_word_before(words, start)
                truncated |= _lost_word_after(words, end, preceding)
                phrases.append(NounPhrase(" ".join(words[start:end]), preceding, start, truncated))
                template.append("object")
            start = max(end, start + 1)
        return cls(text, words, tuple(phrases), " ".join(template))

    @property
    def subjects(self) -> Phrases:
        """The first noun phrase that is not a place, and the phrases coordinated with it."""
        anchors, place_prepositions = word_set("anchors"), word_set("place_prepositions")
        anchor = next((index for index, word in enumerate(self.words) if word in anchors), 0)
        phrases = [phrase for phrase in self.phrases if phrase.start > anchor] or [*self.phrases]
        while len(phrases) > 1 and phrases[0].preceding_word in place_prepositions:
            phrases.pop(0)
        coordinated = takewhile(lambda phrase: phrase.preceding_word in COORDINATORS, phrases[1:])
        return tuple(dict.fromkeys(phrase.text for phrase in (*phrases[:1], *coordinated)))

    @property
    def truncated(self) -> frozenset[str]:
        """The noun phrases that may have lost a word."""
        return frozenset(phrase.text for phrase in self.phrases if phrase.truncated)


def _split_sentences(text: str) -> list[str]:
    """Split text into sentences, keeping an option such as "A. two" in one piece."""
    return [s.strip() for s in re.split(r"(?<=\w\w[.?!])\s+|(?<=\?)\s+|\n", text) if s.strip()]


def _phrase_end(words: Sequence[str], start: int) -> int:
    """Return the index after the noun phrase that begins at `start`, or `start` if none does.

    A phrase ends before a function word, after a plural noun, or before a participle.
    """
    end = start
    while end < len(words) and _continues_phrase(words, start, end):
        end += 1
    is_followed_by_of = start < end < len(words) - 1 and words[end] == "of"
    if is_followed_by_of and _continues_phrase(words, end + 1, end + 1):
        return _phrase_end(words, end + 1)  # "cups of coffee"
    return end


def _continues_phrase(words: Sequence[str], start: int, index: int) -> bool:
    before, word, after = (_word_at(words, index + offset) for offset in (-1, 0, 1))
    if word == "can":
        return after not in word_set("after_modal_can") and (index > start or before in DETERMINERS)
    if word in STOP_WORDS or before in SUBJECT_PRONOUNS or not word[0].isalpha():
        return False
    is_participle = re.search(r"\w{3}(ing|ed)$", word) and word not in NOT_PARTICIPLES
    if index == start:  # "a parking meter", but not "are wearing hats"
        return not (is_participle and before in ("is", "are", "be", "being"))
    after_plural = before in word_set("irregular_plurals") or re.search(r"[^su']s$", before)
    return not is_participle and not (after_plural and before not in word_set("plural_modifiers"))


def _lost_word_before(words: Sequence[str], start: int) -> bool:
    """Whether the function word before a noun phrase may modify it: "side tables", "US flags"."""
    before, word = _word_at(words, start - 2), _word_at(words, start - 1)
    if word not in STOP_WORDS or word in NEUTRAL_WORDS | COORDINATORS:
        return False
    if word in VERBS_OR_NOUNS:  # "count dogs" and "does the image show dogs", but "check marks"
        return bool(before) and before not in word_set("before_verb", "image_nouns")
    return word in POSSIBLE_NOUNS or before in ARTICLES | {"many", "there", "of"}


def _lost_word_after(words: Sequence[str], end: int, preceding_word: str) -> bool:
    """Whether the function word after a noun phrase may be its head noun: "hot dog stand"."""
    last, word, after = (_word_at(words, end + offset) for offset in (-1, 0, 1))
    if word in ("and", "or"):  # "cups and stands"
        return after in POSSIBLE_NOUNS and after.endswith("s")
    if word == "present":
        return last in word_set("occasions")
    if word in VERBS_OR_NOUNS and preceding_word in word_set("modals") | {"do", "does", "did"}:
        # "Does the cup stand" needs a verb, unless another follows: "does the TV stand appear".
        return after in POSSIBLE_VERBS
    return word in POSSIBLE_NOUNS


def _word_at(words: Sequence[str], index: int) -> str:
    return words[index] if 0 <= index < len(words) else ""
