"""Answering a question from the states of tick boxes, radio buttons and toggles."""

from __future__ import annotations

import re
from collections.abc import Sequence

from openvlharness.documents.field_question import content_terms
from openvlharness.documents.labels import bare_label, same_term, split_words
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import Checkbox, DocumentPage
from openvlharness.trajectory.sources import DerivedAnswer, Source

Option = tuple[DocumentPage, Checkbox]

ON = r"ticked|checked|selected|enabled|activated|active|chosen|picked|marked|crossed"
ON_VERBS = r"tick|check|select|enable|choose|chose|pick|mark"
OFF = r"un(?:ticked|checked|selected|marked)|deselected|disabled|deactivated|inactive"
STATE = re.compile(
    rf"(?P<negated>\bnot )?\b(?:(?P<off>{OFF}|(?:turned|switched) off|off$)"
    rf"|{ON}|(?:turned|switched) on|on(?: or off)?$|(?<=\w )(?:{ON_VERBS})(?= the |$))\b"
)
CONTROL_WORDS = (
    "checkbox tickbox tick check option toggle switch setting radio button choice currently user"
)
YES_OR_NO = re.compile(r"(?:is|are|was|were|has|have|did|does|do)\b")
WHICH = re.compile(r"(?:which|what|list|(?P<count>how many))\b")


def answer_from_checkboxes(question: str, pages: Sequence[DocumentPage]) -> DerivedAnswer | None:
    """Answer "Is X ticked?" or "Which plan is selected?", given in lower case, or return None."""
    options = [(page, checkbox) for page in pages for checkbox in page.checkboxes]
    states = list(STATE.finditer(question))
    if not options or not states:
        return None
    state = states[-1]  # a label may have such a word too
    wanted = bool(state["off"]) == bool(state["negated"])
    rest = question[: state.start()] + question[state.end() :]
    if which := WHICH.match(rest):
        return _list_options(_terms(rest[which.end() :]), options, wanted, bool(which["count"]))
    if not YES_OR_NO.match(rest) or {"and", "or"} & set(split_words(rest)) - _all_words(options):
        return None
    terms = _terms(rest)
    named = [
        (page, box)
        for page, box in options
        if _covers(_terms(f"{box.label.text} {box.group}"), terms)
        and _covers(terms, _terms(bare_label(box.label.text)))
        and _terms(box.label.text)
    ]
    exact = bool(named)
    named = named or [(p, box) for p, box in options if _covers(_terms(box.label.text), terms)]
    if not terms or len(named) != 1 or (checked := named[0][1].checked) is None:
        return None
    answer = "Yes" if checked == wanted else "No"
    if " or " in state[0]:
        answer = "On" if checked else "Off"
    explanation = f'"{named[0][1].label.text}" is {"ticked" if checked else "not ticked"}'
    return DerivedAnswer(answer, "measured" if exact else "unchecked", _sources(named), explanation)


def _list_options(
    terms: list[str], options: list[Option], wanted: bool, count: bool
) -> DerivedAnswer | None:
    """Name or count the options in a state, among those whose group or label has the terms."""
    group = [(page, box) for page, box in options if _covers(_terms(box.group), terms)]
    group = group or [(p, box) for p, box in options if _covers(_terms(box.label.text), terms)]
    chosen = [(page, box) for page, box in group if box.checked == wanted]
    # A tick that overflows its box hides the box, so an empty list proves nothing.
    if not chosen or any(box.checked is None for _, box in group):
        return None
    labels = ", ".join(box.label.text for _, box in chosen)
    explanation = f"Of {len(group)} options, {'ticked' if wanted else 'not ticked'}: {labels}"
    text = str(len(chosen)) if count else labels
    return DerivedAnswer(text, "measured" if terms else "unchecked", _sources(chosen), explanation)


def _terms(text: str) -> list[str]:
    ignored = content_terms(f"{CONTROL_WORDS} boxes")
    return [word for word in content_terms(text) if word not in ignored]


def _all_words(options: list[Option]) -> set[str]:
    return {word for _, box in options for word in split_words(box.label.text)}


def _covers(printed: list[str], terms: list[str]) -> bool:
    return all(any(same_term(a, b) for b in printed) for a in terms)


def _sources(options: list[Option]) -> tuple[Source, ...]:
    return tuple(
        Source.in_image(
            page.image,
            TextRegion.from_words([box.label, TextRegion("", box.box, 1)]).box,
            box.label.text,
        )
        for page, box in options
    )
