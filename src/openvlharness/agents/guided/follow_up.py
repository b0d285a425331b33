"""Rewriting a follow-up, such as "And at 2 seconds?", as the whole question that it stands for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from openvlharness.agents.guided.plan import MAX_PLAN_CHARACTERS, parse_plan, plain_wording
from openvlharness.agents.guided.query import Sentence, contains, word_pattern, word_set
from openvlharness.agents.guided.selection import COLOR, GARMENT, STATE, ObjectSelection
from openvlharness.agents.guided.session import NUMBERED_IMAGE
from openvlharness.agents.guided.video_query import CLOCK_TIME, NUMBER_PATTERN, TIME_UNIT
from openvlharness.base.text import singularize

MAX_EARLIER_QUESTIONS = 20

START_OR_END = r"the (?:start|beginning|end)\b(?! of (?!the video))"
TIME = rf"(?:{CLOCK_TIME}|{NUMBER_PATTERN}[ -]?{TIME_UNIT}|{START_OR_END})"
SCOPE = re.compile(
    rf"(?:^| )(?:(?:on|in) (?:the )?{NUMBERED_IMAGE.pattern}"
    rf"|(?:at|after|before|by|between|from|(?:in|during) the (?:first|last))"
    rf" (?:(?:{TIME}|{NUMBER_PATTERN})(?:,| and| to) ){{0,5}}{TIME}(?: of the video)?)",
    re.IGNORECASE,
)
ELLIPSIS = re.compile(
    r"(?:(?:ok|okay|so),? )?(?:(?:and |now )?(?:what|how) about|and|same for|now) (.+)",
    re.IGNORECASE,
)
VALUE = re.compile(r"(?<= )(?:[A-Z][\w&-]*(?: [A-Z][\w&-]*)*|\d[\d.,/]*)(?![\w'])")
COUNTED = re.compile(r"(?:how many|(?:is|are) there(?: an?| any)?) (.+)")
THE_FIELD = re.compile(r"the (?P<field>\w+(?: \w+)?)", re.IGNORECASE)
ASKED_FIELD = re.compile(rf"(?:what|who|when|how much) (?:is|was) {THE_FIELD.pattern}\W*", re.I)
IN_UNIT = re.compile(r"(?:in|as an?) (?:percent(?:age)?|[a-z]+s)", re.IGNORECASE)
COMPARISON = re.compile(
    r"which(?: one)? (?:is|was) (?:the )?(?P<word>(?:high|larg|bigg|great|low|small)(?:er|est))\W*",
    re.IGNORECASE,
)
THIS_IMAGE = re.compile(
    r"here|(?:(?:in|on) )?(?:this|that|these)(?: one| image| picture| photo)?", re.I
)
OMITTED_NOUN = re.compile(
    r"(?<=many )(?:of (?:them|those|these) |(?=(?:are(?! there)|have|wear)\b))"
    r"|(?<=any )of (?:them|those|these) "
    r"|(?<=which )(?P<which>one |of (?:them|those|these|the two) |)(?=is\b)",
    re.IGNORECASE,
)
# Most other uses of "it" stand for nothing, as in "Is it raining?".
PRONOUN = re.compile(
    r"\b(?P<they>they|them)\b"
    r"|^(?:what colou?r|what breed|where|when|how (?:big|old|much|long)) (?:is|does) (?P<it>it)\b"
    rf"|^(?:is|what is) (?P<it_is>it)(?= (?:{STATE}|doing|wearing|on the|to the)\b)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _ScopedQuestion:
    """A question without its question mark, apart from the page or time that it names."""

    core: str
    scope: str

    @classmethod
    def parse(cls, text: str) -> _ScopedQuestion:
        text = text.strip().rstrip("?.! ")
        scope = SCOPE.search(text)
        return cls(SCOPE.sub("", text, count=1).strip(" ,"), scope[0].strip() if scope else "")

    def __str__(self) -> str:
        return f"{self.core} {self.scope}".strip() + "?"


def resolve_follow_up(earlier: Sequence[str], question: str, *, has_media: bool = False) -> str:
    """Complete a question from the earlier ones. One that is whole already is returned as it is.

    If it comes with its own media, its pronouns point at those.
    """
    if has_media and not ELLIPSIS.match(question):
        return question
    resolved: list[str] = []
    for text in (*earlier[-MAX_EARLIER_QUESTIONS:], question):
        whole = (each for each in resolved[::-1] if not _is_fragment(each))
        expanded = filter(None, (_expand(each, text) for each in whole))
        resolved.append(_compare_files(resolved, text) or next(expanded, text))
    return resolved[-1]


def _compare_files(earlier: Sequence[str], question: str) -> str | None:
    """Complete "Which is larger?" after the same field was asked for twice, once for each file."""
    if not (comparison := COMPARISON.fullmatch(question.strip())):
        return None
    fields = [asked["field"].lower() for asked in map(ASKED_FIELD.fullmatch, earlier) if asked]
    if not (fields and fields.count(fields[-1]) > 1):
        return None
    return f"Which of the files has the {comparison['word']} {fields[-1]}?"


def _is_fragment(question: str) -> bool:
    """Whether a question is a follow-up that could not be completed, and so completes no other."""
    elliptical = ELLIPSIS.fullmatch(Sentence.parse(question).text)
    return bool(elliptical and not _starts_like_question(elliptical[1]))


def _starts_like_question(text: str) -> bool:
    return bool(re.match(word_pattern("question_opening"), text, re.IGNORECASE))


def _expand(previous: str, question: str) -> str | None:
    sentence = Sentence.parse(question).text
    asked = Sentence.parse(previous).text
    if not sentence or max(len(sentence), len(asked)) > MAX_PLAN_CHARACTERS:
        return None
    before = _ScopedQuestion.parse(asked)
    elliptical = ELLIPSIS.fullmatch(sentence)
    fragment = elliptical[1] if elliptical else sentence
    preposition = "on" if NUMBERED_IMAGE.search(fragment) else "at"
    if elliptical and (bare := SCOPE.fullmatch(f"{preposition} {fragment.rstrip('?')}")):
        fragment = bare[0]  # "And page 4?"
    after = _ScopedQuestion.parse(fragment)
    is_repeat = (after.scope and not after.core) or (
        elliptical and THIS_IMAGE.fullmatch(after.core)
    )
    core = before.core if is_repeat else _replace_pronoun(before.core, after.core)
    if elliptical and not core:
        is_whole = _starts_like_question(after.core)
        core = None if is_whole else _replace_part(before.core, after.core)
        if not core and ASKED_FIELD.fullmatch(before.core) and THE_FIELD.fullmatch(after.core):
            core = f"What is {after.core}"
        if is_whole and (before.scope or parse_plan(after.core)):
            core = after.core
    if not core:
        return None
    whole = replace(before, core=core, scope=after.scope or before.scope)
    return question.replace(sentence, str(whole), 1)


def _subject(question: str) -> str:
    """Return the words that name the one thing that a question asks about, such as "red cars"."""
    sentence = Sentence.parse(question)
    if len(sentence.subjects) != 1 or sentence.truncated or not sentence.phrases[0].start:
        return ""
    match = re.search(rf"\b{re.escape(sentence.subjects[0])}\b", question, re.IGNORECASE)
    return match[0] if match else ""


def _replace_pronoun(previous: str, question: str) -> str | None:
    """Put the previous objects, with their conditions, for "them", "which one" or "it"."""
    counted = COUNTED.fullmatch(plain_wording(previous))
    described = _subject(previous)
    if counted and ObjectSelection.parse(counted[1]):
        described = re.sub(rf" (?!and\b){word_pattern('filler')}\b", "", counted[1])
    if not described or re.search(r" or (?!(?:on )?(?:the )?(?:left|right))", question):
        return None
    if question.lower() == "how many":
        return f"How many {described} are there"
    if match := OMITTED_NOUN.search(question):
        noun = singularize(described) if match["which"] else described
        return f"{question[: match.start()]}{noun} {question[match.end() :]}"
    match = PRONOUN.search(question)
    # A pronoun after a noun of the same question may stand for that noun.
    if not match or contains("the|an?|this|any", question[: match.start()].lower()):
        return None
    noun = described if match["they"] else singularize(described)
    start, end = match.span("they" if match["they"] else "it" if match["it"] else "it_is")
    return f"{question[:start]}the {noun}{question[end:]}"


def _replace_part(previous: str, fragment: str) -> str | None:
    """Put a fragment in the place of the previous question's colour, value, condition or thing."""
    bare = re.sub(r"^(?:the|an?|any) | ones?$", "", fragment, flags=re.IGNORECASE)
    for kind, before in ((COLOR, r"\b"), (GARMENT, r"(?:(?<=wearing )|(?<=with )|(?<=without ))")):
        if re.fullmatch(kind, bare) and (old := re.search(rf"{before}{kind}\b", previous)):
            words = fragment if kind == GARMENT else bare
            return previous[: old.start()] + words + previous[old.end() :]
    if (new := VALUE.search(f" {fragment}")) and new.end() > len(fragment):
        olds = [m for m in VALUE.finditer(previous) if m[0][0].isdigit() == new[0][0].isdigit()]
        if len(olds) == 1:
            return previous[: olds[0].start()] + new[0] + previous[olds[0].end() :]
    if IN_UNIT.fullmatch(fragment) and not COUNTED.fullmatch(plain_wording(previous)):
        return f"{re.sub(f' {IN_UNIT.pattern}$', '', previous)} {fragment}"
    if not (subject := _subject(previous)):
        return None
    if _is_filter(bare):
        start = previous[: previous.index(subject) + len(subject)]
        verb = "are" if start.lower().startswith("how") else "that is"
        return f"{start} {verb} {bare}" if COUNTED.fullmatch(plain_wording(previous)) else None
    is_one_phrase = [phrase.text for phrase in Sentence.parse(bare).phrases] == [bare.lower()]
    if not (is_one_phrase or ObjectSelection.parse(bare)):
        return None
    if (color := re.match(rf"{COLOR} ", subject)) and not re.match(COLOR, bare):
        bare = color[0] + bare
    return previous.replace(subject, bare, 1)


def _is_filter(fragment: str) -> bool:
    """Whether a fragment such as "sitting" or "on the left" narrows a noun, and names none."""
    selection = ObjectSelection.parse(f"things are {fragment}")
    if not selection or singularize(fragment.lower()) in word_set("person_kinds"):
        return False
    return bool(selection.conditions or selection.side or selection.place)
