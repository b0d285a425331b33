"""Which of COCO's 80 classes an English phrase asks for, and what it asks beyond them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from openvlharness.base.packaged import packaged_yaml
from openvlharness.base.text import Json

Words = tuple[str, ...]

CONJUNCTIONS = frozenset({"and", "or", "plus", ","})
LONGEST_PHRASE = 1000  # characters; more is no noun phrase


@dataclass(frozen=True)
class Meaning:
    """`things` holds the classes of each thing named: "fruit and cups" names two.

    `unchecked` is what detecting those classes leaves open. Unless `exhaustive`, the phrase also
    covers objects outside them, so finding none does not show that there are none.
    """

    things: tuple[Words, ...]
    unchecked: Words = ()
    exhaustive: bool = True


NOTHING = Meaning(())


def meaning_of(phrase: str) -> Meaning | None:
    """None if no class fits."""
    meaning = _vocabulary().read(phrase) if len(phrase) <= LONGEST_PHRASE else NOTHING
    return meaning if meaning.things else None


def class_names() -> Words:
    return _vocabulary().classes


@cache
def _vocabulary() -> _Vocabulary:
    return _Vocabulary(packaged_yaml(__package__, "coco_words.yaml"))


class _Vocabulary:
    def __init__(self, data: Json) -> None:
        self.classes: Words = tuple(data["classes"])
        self._irregular: dict[str, list[str]] = data["irregular"]
        self._fillers = frozenset(data["fillers"])
        self._places = frozenset(data["places"])
        self._likenesses = frozenset(data["likenesses"])
        self._negations = frozenset(data["negations"])
        self._adjectives = frozenset(data["adjectives"])
        self._links = frozenset(data["links"])
        self._collectives = frozenset(self._forms(data["collectives"]))
        self._portions = frozenset(self._forms(data["portions"]))

        self._nouns = dict.fromkeys(self._forms(data["unrelated"]), NOTHING)
        for group in data["wider"]:
            for noun in self._forms(group["words"]):
                others = f"other kinds of {' '.join(noun)}"
                self._nouns[noun] = Meaning((tuple(group["classes"]),), (others,), False)
        for name, words in data["classes"].items():
            for noun in self._forms(words.get("kinds", ())):
                self._nouns[noun] = Meaning(((name,),), (" ".join(noun),))
            for noun in self._forms([name, *words.get("same", ())]):
                self._nouns[noun] = Meaning(((name,),))
        self._longest = max(map(len, self._nouns))

    def read(self, phrase: str) -> Meaning:
        things: list[Words] = []
        unchecked: list[str] = []
        exhaustive = True
        for words in self._conjuncts(_words(phrase)):
            part = self._thing(words)
            things += part.things
            unchecked += part.unchecked if part.things else [" ".join(words)]
            exhaustive &= part.exhaustive and bool(part.things)
        return Meaning(tuple(dict.fromkeys(things)), tuple(dict.fromkeys(unchecked)), exhaustive)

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

    def _thing(self, words: Words) -> Meaning:
        cut = next((at for at in range(len(words)) if self._begins_description(words, at)), None)
        named, description = words[:cut], () if cut is None else words[cut:]
        while named and named[-1] in self._fillers:  # "the cups there"
            named = named[:-1]
        noun = self._last_noun(named)
        if not noun or not self._nouns[noun].things:
            return NOTHING
        before = self._without_fillers(named[: -len(noun)])
        if self._negations.intersection(before):
            return NOTHING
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

    def _forms(self, nouns: Iterable[str]) -> Iterable[Words]:
        for noun in nouns:
            *start, last = _words(noun)
            for form in (last, *self._irregular.get(last, _plurals(last))):
                yield (*start, form)


def _plurals(noun: str) -> Sequence[str]:
    if noun.endswith("man") and noun != "human":
        return [noun[:-3] + "men"]
    if re.search(r"[^aeiou]y$", noun):
        return [noun[:-1] + "ies"]
    return [noun + ("es" if noun.endswith(("s", "x", "ch", "sh")) else "s")]


def _words(phrase: str) -> Words:
    """Lower-case words without accents. Whatever separates the items of a list becomes a comma."""
    text = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", phrase.casefold()))
    text = re.sub(r"\(e?s\)", "", text.replace("’", "'").replace("&", " and "))
    text = re.sub(r"[;/+|\n]|\.(?=\s)", ",", text)
    return tuple(re.findall(r"[^\W_]+(?:'s\b)?|,", text.strip(", \t")))
