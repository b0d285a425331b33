"""The check that no other sentence changes or cancels the value that an answer gives."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import date

from openvlharness.base.quantities import find_quantities
from openvlharness.documents.passages import query_terms, search_terms
from openvlharness.documents.sentence_values import FILLER_TERMS, StatedValue, find_values
from openvlharness.documents.sentences import QuotableSentence
from openvlharness.documents.text_query import UNLABELLED, find_other_name
from openvlharness.trajectory.sources import DerivedAnswer, Source

MAX_VALUE_WORDS = 12

REVOCATION = re.compile(
    r"(?i)\b(?:abolished|revoked|repealed|rescinded|withdrawn|discontinued|superseded|no longer"
    r"|(?:is|are) now|(?:was|were|been) (?:\w+ )?(?:waived|removed|dropped|scrapped|cancell?ed"
    r"|changed|raised|increased|reduced|lowered|amended|extended|postponed|moved)|replaced by)\b"
)
CHANGE = re.compile(
    r"(?i)\b(?:ris(?:es?|en)|rose|falls?|fell|fallen|drop(?:s|ped)?|cuts?|becomes?|became|now"
    r"|(?:rais|increas|decreas|reduc|chang|mov|revis|updat|replac|postpon|reschedul)(?:es?|ed|ing)"
    r"|(?:lower|amend|extend|shorten|correct|adjust)(?:s|ed)|(?:go|goes|went|gone) (?:up|down)"
    r"|new|instead|actually|correction|should read|make that|as of|effective|with effect"
    r"|(?:from|since|starting)(?= .{0,15}\d{4}))\b"
)
OLD_VALUE = re.compile(r" from \S+(?: \S+){0,2}? (?=to )")  # "raised from $40 to $45"
GOES_UP = re.compile(r"\b(?:go|goes|went|gone) up\b")  # "up to $45" would be read as a limit
# What stands before the value that a change leads to, as opposed to "from $5" or "by $5".
BEFORE_NEW_VALUE = re.compile(
    r"(?i)\b(?:to|now|is|are|be|becomes?|became|actually|read|make that|replaced (?:by|with)) $"
)
# With one of these, a change may not have happened, or may not hold for all.
UNSETTLED = re.compile(
    r"(?i)\b(?:if|unless|when|only|during|after|not|never|will|would|could|might|(?-i:may)|can"
    r"|next|propos\w+|request\w+|reject\w+|example)\b"
)
LIMITED_TO = re.compile(r" (?:for|in|on|at|with) (?!.{0,15}\d|effect)")  # "$40 for managers"
RISE = re.compile(r"(?i)\b(?:ris(?:es?|en)|rose|(?:rais|increas)(?:es?|ed))\b")
FALL = re.compile(r"(?i)\b(?:falls?|fell|fallen|cuts?|(?:reduc|decreas)(?:es?|ed)|lowered)\b")
OPENING = re.compile(r"^(?:\S+ ){0,4}\S+, (?!which)")  # "Since May, ..."
# "It rises to $950", and "From May 2025 the tenant pays $950", which names no other charge.
REFERS_BACK = re.compile(
    r"(?i)(?:[^,]{1,30}, )?(?:this|that|these|it|they|make that)\b"
    r"|(?:from|since|starting|as of|effective)\b.{0,50}\b(?:pay|owe|receive|earn)s? \W{0,2}\d"
)
ASKS_ABOUT_THE_PAST = re.compile(r"(?i)\b(?:was|were|did|old|original|previous|former|before)\b|\d")


def check_changes(
    question: str, answer: DerivedAnswer, sentences: Sequence[QuotableSentence]
) -> DerivedAnswer:
    """Make an answer unchecked if one of some sentences changes or cancels its value.

    If a later sentence plainly gives the new value, that is the answer, and is unchecked too.
    """
    if not (answer.sources and 0 < len(answer.text.split()) <= MAX_VALUE_WORDS):
        return answer
    cited, stated = answer.sources[0], answer.text
    kinds = set() if stated in ("Yes", "No") else {value.kind for value in find_values(stated)}
    terms = set(query_terms(question)) - FILLER_TERMS
    subject = f"{question} {(cited.quote or '').partition(stated)[0]}"
    at = next((i for i, each in enumerate(sentences) if each.source == cited), None)
    for index, sentence in enumerate(sentences):
        text = sentence.text.partition(stated)[2] if index == at else sentence.text
        if not (REVOCATION.search(text) or CHANGE.search(text)):
            continue
        text = GOES_UP.sub("rises", OLD_VALUE.sub(" ", text))
        values = [value for value in find_values(text) if value.kind in kinds]
        new = next((v for v in values if BEFORE_NEW_VALUE.search(text, 0, v.start)), None)
        is_only_subject = new and _is_only_about(subject, text[: new.start])
        if stated in text or (index == at and not is_only_subject):
            continue
        is_tied = index == at or (index - 1 == at and REFERS_BACK.match(text))
        has_subject = is_tied or (terms and terms <= set(search_terms(text)))
        is_revoked = has_subject and REVOCATION.search(text)
        has_rival = new or any(value.kind != "name" for value in values)  # any capital is a name
        if not (is_revoked or (has_rival and (has_subject or _names_part(question, terms, text)))):
            continue
        is_later = _is_later(sentence.source, cited, at is None or index >= at)
        is_later = is_later and not (new and _is_earlier_step(answer.text, text, new))
        if new and is_only_subject and is_later and _is_settled(question, text, new):
            sources = tuple(dict.fromkeys((sentence.source, *answer.sources)))
            doubt = f"A later sentence seems to change it from {stated}"
            answer = DerivedAnswer(text[new.start : new.end], "unchecked", sources, doubt)
        else:
            sources = tuple(dict.fromkeys((answer.sources[0], sentence.source, *answer.sources)))
            doubt = "Another sentence may change or cancel it"
            answer = replace(answer, basis="unchecked", sources=sources, explanation=doubt)
    return answer


def _is_only_about(subject: str, start: str) -> bool:
    """Whether the start of a sentence names nothing but a subject, a change and its date."""
    for value in reversed(find_values(start := OPENING.sub("", start))):
        start = start if value.kind == "name" else start[: value.start] + start[value.end :]
    words = search_terms(CHANGE.sub("", REVOCATION.sub("", start)))
    known = {*search_terms(subject), *UNLABELLED, *FILLER_TERMS, "but"}
    return all(word in known or word[0].isdigit() for word in words)


def _names_part(question: str, terms: set[str], text: str) -> bool:
    """Whether a text has part of the subject and no other name: "meals" for "meal allowance"."""
    lacking = terms - set(search_terms(text))
    if 2 * len(lacking) > len(terms) or not terms - lacking - UNLABELLED:
        return False
    return not (ASKS_ABOUT_THE_PAST.search(question) or find_other_name(question, text))


def _is_later(place: Source, cited: Source, follows: bool) -> bool:
    """Whether a place comes after another in the same file. `follows` decides within a page."""
    pages = place.page or 0, cited.page or 0
    return place.file == cited.file and (follows if pages[0] == pages[1] else pages[0] > pages[1])


def _is_earlier_step(stated: str, text: str, value: StatedValue) -> bool:
    """Whether a change cannot start from the stated value, as a rise from $900 to $850 cannot."""
    old, new = find_quantities(stated), find_quantities(text[value.start : value.end])
    if not (old and new) or (converted := new[0].to(old[0].unit)) is None:
        return False
    return bool((RISE if converted < old[0].value else FALL).search(text))


def _is_settled(question: str, text: str, value: StatedValue) -> bool:
    """Whether a change holds today and for all, and the question is about today."""
    years = re.findall(r"\b20\d\d\b", text[: value.start] + text[value.end :])
    if any(int(year) > date.today().year for year in years) or ASKS_ABOUT_THE_PAST.search(question):
        return False
    is_limited = LIMITED_TO.match(text, value.end) or LIMITED_TO.match(f" {text.lower()}")
    return not (is_limited or UNSETTLED.search(text))
