"""Rule-based parsing of a question: the noun phrases that it names, and the images that it is
about.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PureWindowsPath

from openvlharness.base.numbers import ORDINALS
from openvlharness.models.types import ImagePart

DETERMINERS = frozenset("a an the this that these those any some my your his her their our".split())
COORDINATORS = frozenset({"and", "or", "than", "plus", ",", "&"})
DIRECTIONS = frozenset(
    """
    left right leftmost rightmost above below over under beneath underneath higher lower
    """.split()
)
# Words that narrow a question in a way that a detector's count does not capture.
CONDITION_WORDS = DIRECTIONS | frozenset(
    """
    not without except besides behind front background foreground top bottom middle center centre
    open closed empty full off one single two three four five six several multiple only looking
    """.split()
)
FUNCTION_WORDS = frozenset(
    """
    how many much what what's which who whose where where's when why whether if is isn't are aren't
    was were be been being am do does don't did has have had could would will should may might i i'd
    i'm me we us you it it's its they them he she there there's here of in on at to by for from with
    within inside into about as across around near next beside between against toward towards per
    out up so but just only also all both each every either other another more most less fewer least
    no yes one ones two three four five single several multiple exactly altogether currently really
    actually clearly anywhere somewhere overall please kindly ok okay hey hi see seen sees spot find
    found detect detected identify notice observe count counted counting tally enumerate tell give
    say state report know want need like let check confirm determine look looking make appear
    appears show shows shown showing showed contain contains contained include includes included
    feature features featured depict depicts depicted pictured captured visible present exist exists
    located positioned placed situated lie lies sit sits stand stands got number amount quantity
    total instances instance presence side sides direction relative relation respect compared
    further farther viewer viewer's perspective seen half part image picture photo photograph pic
    scene shot snapshot view figure frame approximately precisely roughly distinct individual can
    curious wondering sure anything thanks close closer closest nearer nearest far farthest
    furthest away distance front
    """.split()
)
STOP_WORDS = FUNCTION_WORDS | DETERMINERS | COORDINATORS | DIRECTIONS | {"not", "without", "behind"}
IRREGULAR_PLURALS = frozenset(
    ["people", "men", "women", "children", "mice", "geese", "feet", "teeth", "cattle"]
)
NOT_PARTICIPLES = frozenset(
    """
    building painting ceiling drawing railing awning clothing string spring swing dumpling earring
    duckling seedling topping opening crossing seed weed
    """.split()
)
# The thing asked about comes after one of these, whatever small talk went before.
ANCHOR_WORDS = frozenset("many number count quantity there whether if".split())
QUESTION_WORDS = frozenset("how what what's which who whose where where's when why".split())
SUBJECT_PRONOUNS = frozenset({"i", "you", "we"})  # the next word is a verb
FORMAT_INSTRUCTION = re.compile(
    r"^\(?\w[.):] |\b(answer|reply|respond|output|options?|choices|thanks?|brief|word|digits?)\b",
    re.IGNORECASE,
)
SHORT_FOLLOW_UP = re.compile(
    r"(?:and|(?:and )?(?:what|how) about) (?:(?:an?|the|any) )?([a-z -]{1,60})\??", re.IGNORECASE
)
TOKEN = re.compile(r"[^\W_]+(?:['-][^\W_]+)*|[^\w\s]")


@dataclass(frozen=True)
class NounPhrase:
    """`lead` is the word before it and its determiners: "of" in "left of the red cup"."""

    text: str
    preceding_word: str
    start: int


@dataclass(frozen=True)
class Query:
    """`outline` is the sentence with every phrase replaced by "object": its bare form."""

    question: str
    sentence: str
    words: tuple[str, ...]
    phrases: tuple[NounPhrase, ...]
    template: str

    @classmethod
    def parse(cls, question: str) -> Query:
        """Options and instructions around the sentence that asks are left out."""
        sentences = _split_sentences(question)
        sentence = next(
            (s for s in sentences if s.endswith("?")), sentences[0] if sentences else ""
        )
        words = tuple(TOKEN.findall(sentence[:1000].lower().replace("’", "'")))
        phrases: list[NounPhrase] = []
        outline: list[str] = []
        start = 0
        while start < len(words):
            if (end := _phrase_end(words, start)) == start:
                outline.append(words[start])
            else:
                lead = next((word for word in reversed(outline) if word not in DETERMINERS), "")
                phrases.append(NounPhrase(" ".join(words[start:end]), lead, start))
                outline.append("object")
            start = max(end, start + 1)
        return cls(question, sentence, words, tuple(phrases), " ".join(outline))

    @property
    def subjects(self) -> tuple[str, ...]:
        """What is asked about: the first phrase that is no place, and those listed with it."""
        anchor = next((at for at, word in enumerate(self.words) if word in ANCHOR_WORDS), 0)
        phrases = [phrase for phrase in self.phrases if phrase.start > anchor] or [*self.phrases]
        while len(phrases) > 1 and phrases[0].preceding_word in ("in", "on", "at", "inside"):
            phrases.pop(0)
        listed = phrases[:1]
        for phrase in phrases[1:]:
            if phrase.preceding_word not in COORDINATORS:
                break
            listed.append(phrase)
        return tuple(dict.fromkeys(phrase.text for phrase in listed))

    @property
    def is_yes_no(self) -> bool:
        """Whether it asks for yes or no."""
        offers_things = any(phrase.preceding_word == "or" for phrase in self.phrases)
        return not (offers_things or QUESTION_WORDS & set(self.words))

    @property
    def is_negative(self) -> bool:
        asked = re.sub(r"yes (or|/) no", "", " ".join(self.words))
        return (
            re.search(r"\b(no|not|none|never|without|except|missing|absent)\b|n't", asked)
            is not None
        )

    def expand_follow_up(self, follow_up: str) -> str:
        """After "How many cups?", "And forks?" is "How many forks?". Others stay as they are."""
        short = SHORT_FOLLOW_UP.fullmatch(follow_up.strip())
        if not short or len(self.phrases) != 1:
            return follow_up
        thing = short[1].lower()
        if [phrase.text for phrase in Query.parse(thing).phrases] != [thing]:
            return follow_up
        before = rf"\b{re.escape(self.phrases[0].text)}\b"
        return re.sub(before, thing, self.sentence, count=1, flags=re.IGNORECASE)

    def asks_only_about(self, phrases: Iterable[str], allowed: Iterable[str] = ()) -> bool:
        """Whether finding `phrases` settles it, as for "any dogs?" but not "any dogs asleep?"."""
        spare = {
            word for before, word in pairwise(("", *self.words)) if before not in SUBJECT_PRONOUNS
        }
        spare -= {*allowed, *(word for phrase in phrases for word in phrase.split())}
        narrowed = any(w in CONDITION_WORDS or (w.isalnum() and w not in STOP_WORDS) for w in spare)
        others = _split_sentences(self.question.replace(self.sentence, "", 1))
        return not (narrowed or self.is_negative) and all(map(FORMAT_INSTRUCTION.search, others))


def _split_sentences(text: str) -> list[str]:
    """An option such as "A. two" is one sentence."""
    return [s.strip() for s in re.split(r"(?<=\w\w[.?!])\s+|(?<=\?)\s+|\n", text) if s.strip()]


def is_plural(word: str) -> bool:
    return word in IRREGULAR_PLURALS or re.search(r"[^su']s$", word) is not None


def _phrase_end(words: tuple[str, ...], start: int) -> int:
    """A phrase runs to a function word, to a plural noun, or to a participle after its noun."""
    end = start
    while end < len(words) and _continues_phrase(words, start, end):
        end += 1
    if (
        start < end < len(words) - 1
        and words[end] == "of"
        and _continues_phrase(words, end + 1, end + 1)
    ):
        return _phrase_end(words, end + 1)  # "cups of coffee"
    return end


def _continues_phrase(words: tuple[str, ...], start: int, at: int) -> bool:
    word, before, after = words[at], words[at - 1] if at else "", "".join(words[at + 1 : at + 2])
    if word == "can":  # a noun in "a trash can", a verb in "can you see"
        is_verb = after in ("you", "i", "we", "be", "one", "any", "a", "the")
        return not is_verb and (at > start or before in DETERMINERS)
    if word in STOP_WORDS or before in SUBJECT_PRONOUNS or not word[0].isalpha():
        return False
    is_participle = re.search(r"\w{3}(ing|ed)$", word) and word not in NOT_PARTICIPLES
    if at == start:  # "a parking meter", but not "are wearing hats"
        return not (is_participle and before in ("is", "are", "be", "being"))
    return not is_participle and not (is_plural(before) and before not in ("sports", "tennis"))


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
# In other questions, a word such as "document" is a hint that there is text to read.
OBJECT_QUESTION = re.compile(r"\b(how many|there|any)\b", re.IGNORECASE)


@dataclass(frozen=True)
class ImageScope:
    """`question` says "image" for its `pictures`. `missing` is one that it names in vain."""

    latest: list[ImagePart]
    images: list[ImagePart]
    question: str
    missing: str = ""


def resolve_scope(question: str, given: Sequence[Sequence[ImagePart]]) -> ImageScope:
    """The pictures of the last turn that had any, unless the question clearly names others."""
    latest = list(given[-1]) if given else []
    every = list({picture.image: picture for turn in given for picture in turn}.values())
    files = {picture: _file_name(picture.image.name) for picture in every}
    typed = {_file_name(word) for word in FILE_NAME.findall(question)} & set(files.values())
    if typed:
        every = latest = [picture for picture in every if files[picture] in typed]
        question = FILE_NAME.sub(
            lambda m: "the image" if _file_name(m[0]) in typed else m[0], question
        )
    # Beside a lone picture, "the first" or "both" can only mean those that came before it.
    counted = latest if len(latest) > 1 else every
    mentions = {
        match[0]: _referenced_images(match, counted) for match in NUMBERED_IMAGE.finditer(question)
    }
    named = [picture for pictures in mentions.values() for picture in pictures]
    if named and not OTHER_IMAGES.search(NUMBERED_IMAGE.sub("", question)):
        return ImageScope(latest, list(dict.fromkeys(named)), NUMBERED_IMAGE.sub("image", question))
    whole = ALL_IMAGES.search(question)
    pictures = counted if mentions or (whole and whole["several"]) else latest
    if len(pictures) < 2:  # a page or a picture may be one within it
        return ImageScope(latest, pictures, question)
    if OBJECT_QUESTION.search(question):
        question = ALL_IMAGES.sub("in the image", question)
    missing = next((words for words, found in mentions.items() if not found), "")
    return ImageScope(latest, pictures, question, missing)


def _referenced_images(match: re.Match[str], pictures: list[ImagePart]) -> list[ImagePart]:
    if ordinal := (match["ordinal"] or "").lower():
        return pictures[-1:] if ordinal == "last" else pictures[ORDINALS.index(ordinal) :][:1]
    number = int(match["number"])
    if match["kind"].lower() == "page" and any(p.image.origin.page for p in pictures):
        return [picture for picture in pictures if picture.image.origin.page == number]
    return pictures[number - 1 : number] if number else []


def _file_name(path: str) -> str:
    return PureWindowsPath(path).name.casefold()  # which takes both kinds of slash
