"""Which of a conversation's pictures a question is about."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath

from openvlharness.base.numbers import ORDINALS
from openvlharness.models.messages import Picture

NUMBERED = re.compile(
    rf"\b(?:(?P<kind>page|image|picture|photo)[ _](?P<number>\d{{1,6}})"
    rf"|(?P<ordinal>{'|'.join(ORDINALS)}|last) (?:page|image|picture|photo))\b",
    re.IGNORECASE,
)
OTHER_IMAGES = re.compile(
    rf"\b({'|'.join(ORDINALS)}|last|next|previous|others?|rest|both|between|(and|or|to) \d+)\b",
    re.IGNORECASE,
)
FILE = re.compile(r"(?<![\w./~-])[\w./~-]{1,250}\.[A-Za-z]\w{1,4}\b")
ALL_OF_THEM = re.compile(
    r"\b(?:in|on|across) (?:(?:both|all|any|either)(?: of)? )?(?:(?:the|this|these) )?"
    r"(?:(?P<several>pictures|images|photos)|pages|document|pdf)\b",
    re.IGNORECASE,
)
# In other questions, a word such as "document" is a hint that there is text to read.
ABOUT_THINGS = re.compile(r"\b(how many|there|any)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Scope:
    """`question` says "image" for its `pictures`. `missing` is one that it names in vain."""

    latest: list[Picture]
    pictures: list[Picture]
    question: str
    missing: str = ""


def scope_of(question: str, given: Sequence[Sequence[Picture]]) -> Scope:
    """The pictures of the last turn that had any, unless the question clearly names others."""
    latest = list(given[-1]) if given else []
    every = list({picture.image: picture for turn in given for picture in turn}.values())
    files = {picture: _file_name(picture.image.name) for picture in every}
    typed = {_file_name(word) for word in FILE.findall(question)} & set(files.values())
    if typed:
        every = latest = [picture for picture in every if files[picture] in typed]
        question = FILE.sub(lambda m: "the image" if _file_name(m[0]) in typed else m[0], question)
    # Beside a lone picture, "the first" or "both" can only mean those that came before it.
    counted = latest if len(latest) > 1 else every
    mentions = {match[0]: _named(match, counted) for match in NUMBERED.finditer(question)}
    named = [picture for pictures in mentions.values() for picture in pictures]
    if named and not OTHER_IMAGES.search(NUMBERED.sub("", question)):
        return Scope(latest, list(dict.fromkeys(named)), NUMBERED.sub("image", question))
    whole = ALL_OF_THEM.search(question)
    pictures = counted if mentions or (whole and whole["several"]) else latest
    if len(pictures) < 2:  # a page or a picture may be one within it
        return Scope(latest, pictures, question)
    if ABOUT_THINGS.search(question):
        question = ALL_OF_THEM.sub("in the image", question)
    missing = next((words for words, found in mentions.items() if not found), "")
    return Scope(latest, pictures, question, missing)


def _named(match: re.Match[str], pictures: list[Picture]) -> list[Picture]:
    if ordinal := (match["ordinal"] or "").lower():
        return pictures[-1:] if ordinal == "last" else pictures[ORDINALS.index(ordinal) :][:1]
    number = int(match["number"])
    if match["kind"].lower() == "page" and any(p.image.origin.page for p in pictures):
        return [picture for picture in pictures if picture.image.origin.page == number]
    return pictures[number - 1 : number] if number else []


def _file_name(path: str) -> str:
    return PureWindowsPath(path).name.casefold()  # which takes both kinds of slash
