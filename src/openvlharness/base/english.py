"""The wording of an English reply: where its answer stands, its words, and what it denies."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence

from openvlharness.base.numbers import VALUES

STATED = re.compile(
    r"\banswer(?: to (?:the|this|your) question)?\s*(?:[:=：]|(?:is|would be|should be|must be)\b:?"
    r"|\n|- )(?!\s*not\b)|答案\s*[是为:：]+"
    r"|\b(?:correct|best|final|right) (?:option|choice)\s*(?::|is\b:?)",
    re.IGNORECASE,
)
CORRECTION = re.compile(
    r"\b(?:wait|actually|correction|i mean|on (?:second|closer) \w+|looking again|recounting)\b",
    re.IGNORECASE,
)
UNSURE = re.compile(
    r"\b(?:can ?not|can't|unable to|impossible to|hard to|difficult to|no way to|not possible to)"
    r" (?:be |\w+ly )?(?:tell|say|determine|know|answer|count|sure|certain)"
    r"|\b(?:not sure|unsure|unclear|no idea|don't know|do not know|not enough information)\b",
    re.IGNORECASE,
)
NEGATIONS = frozenset(
    "no not never neither nor none nothing nobody without cannot cant isnt arent wasnt werent "
    "dont doesnt didnt hasnt havent".split()
)
ARTICLES = ("a", "an", "the")
# Words that frame an answer, and are none.
FRAME = frozenset(
    """
    about according all also am any anywhere appear appears are as at based be because been but by
    called can clearly contain contains could definitely did do does for from had has have here how
    i image in indeed is it its just likely look looks many me much of on one photo photograph
    picture present probably reads said says scene see seem seems seen show shown shows side since
    so some tell than that thats their there theres these they think this those to video visible
    was we were what where which while who with would yes you
    """.split()
)
WORD = re.compile(
    r"(?:(?<!\w)-)?\d+(?>(?:[.,]\d+)*)|[\u3040-\u9fff]|[^\W\d_\u3040-\u9fff]++(?:[+#]++(?!\w))?"
    r"|[\u0900-\u0e7f]"  # vowel signs, which are not letters to `re`
)


def answer_passages(text: str) -> Iterator[str]:
    """Where to look, the likeliest first: after the last "Answer:" or correction, then anywhere."""
    text = re.sub(r"(?<!\d )[*`]|[*`](?! \d)|__", "", text).strip()
    starts = [match.end() for pattern in (STATED, CORRECTION) for match in pattern.finditer(text)]
    for start in sorted(starts, reverse=True)[:8]:
        if passage := text[start:].lstrip(" \n\t:,.!").partition("\n\n")[0]:
            yield passage
    yield text


def sentences(text: str) -> list[str]:
    return [part for part in re.split(r"(?<=[.!?])\s+|[\n。]", text) if part.strip()]


def words(text: str) -> list[str]:
    """Without case, accents, punctuation or articles, and with small numbers as digits."""
    text = unicodedata.normalize("NFKD", text.replace("&", " and ")).casefold()
    text = unicodedata.normalize("NFC", re.sub(r"[\u0300-\u036f'’]", "", text))
    found = list(WORD.finditer(text))
    # The "a" of "5A" is no article.
    kept = [
        m[0] for m in found if m[0] not in ARTICLES or text[m.start() - 1 : m.start()].isdigit()
    ]
    return [str(VALUES.get(word, word)) for word in kept] or [match[0] for match in found]


def topic(text: str) -> set[str]:
    """The words that say what `text` is about, singular and plural alike."""
    return {re.sub("(?<=..)(?:ies|es|s|e|y)$", "", w) for w in words(text) if w not in FRAME}


def denied(before: str, after: str = "") -> bool:
    """Whether the words around something rule it out: "not B", "B is wrong"."""
    lead = r"(?:not|n't|never|neither|nor|no|rather than|instead of|rule out|eliminate|except)"
    filler = r"(?:be|a|an|the|on|to|in|at|option|choice|think|it|is|it's|see|any)"
    return bool(
        re.search(rf"(?:\b|(?=n't)){lead}(?: {filler}){{0,4}} [(\"']?$", before[-60:], re.I)
        or re.match(r"[)\"']? (?:is|are) (?:wrong|incorrect|not\b|ruled out)|\)? isn't", after)
    )


def denied_by_words(before: Sequence[str]) -> bool:
    """`denied`, after `words` has made "isnt" of "isn't"."""
    spelled = ("not" if word in NEGATIONS and word.endswith("nt") else word for word in before)
    return denied(" ".join(spelled) + " ")
