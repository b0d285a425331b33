"""Answering a question from the states of tick boxes, radio buttons and toggles."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from openvlharness.documents.field_question import FieldQuestion, LabelMatch
from openvlharness.documents.labels import (
    content_terms,
    label_key,
    letters,
    same_term,
    term,
    title_terms,
    word_list,
)
from openvlharness.media.document import Checkbox, DocumentPage
from openvlharness.media.geometry import union
from openvlharness.trajectory.sources import Basis, DerivedAnswer, Source

Option = tuple[DocumentPage, Checkbox]

ON = r"ticked|checked|selected|enabled|activated|active|chosen|picked|marked|crossed"
ON_VERBS = r"tick|check|select|enable|choose|chose|pick|mark"
OFF = r"un(?:ticked|checked|selected|marked)|deselected|disabled|deactivated|inactive"
STATE = re.compile(
    rf"(?P<negated>\bnot )?\b(?:(?P<off>{OFF}|(?:turned|switched) off|off$)"
    rf"|(?:{ON}|(?:turned|switched) on|on(?=$| or ))(?P<either> or (?:not|off|{OFF}))?"
    rf"|(?<=\w )(?:{ON_VERBS})(?= the |$))\b"
)
WHICH = re.compile(r"(?:which|what|(?P<count>how many))\b")
PRINTED_STATES = {
    **dict.fromkeys(("yes", "on", "enabled", "true"), True),
    **dict.fromkeys(("no", "off", "disabled", "false"), False),
}
MIN_LEAD = 0.05  # a loose match that another follows more closely is ambiguous


def without_state(asked: FieldQuestion) -> tuple[FieldQuestion, re.Match[str] | None]:
    """Split "Is the SMS box ticked?" into the question for "SMS" and the word for the state."""
    states = list(STATE.finditer(asked.text))
    if not states or states[-1][0] in asked.quote:
        return asked, None
    state = states[-1]  # a label may have such a word too
    rest = FieldQuestion.parse(asked.text[: state.start()] + asked.text[state.end() :])
    words = tuple(word for word in rest.words if term(word) not in word_list("controls"))
    conditions = tuple(set(rest.conditions) - word_list("controls"))
    return replace(rest, words=words, conditions=conditions), state


def answer_from_checkboxes(
    question: FieldQuestion, pages: Sequence[DocumentPage], similarities: Mapping[str, float]
) -> DerivedAnswer | None:
    """Answer "Is X ticked?", "Are they married?" or "Which plan is selected?", or return None.

    An option's bare label asks whether it is ticked. A field that says yes or no counts as one.
    """
    asked, state = without_state(question)
    wanted = not state or bool(state["off"]) == bool(state["negated"])
    if which := WHICH.match(asked.text):
        options = [(page, checkbox) for page in pages for checkbox in page.checkboxes]
        return _list_options(asked.terms, options, wanted, bool(which["count"])) if state else None
    matches = [found for page in pages for found in _matching_options(asked, page, similarities)]
    matches.sort(key=lambda found: (found[0].exact, found[0].score), reverse=True)
    if not matches:
        return None
    (match, (page, box)), others = matches[0], [found[0] for found in matches[1:]]
    if any(m.exact == match.exact and match.score - m.score < MIN_LEAD for m in others):
        return None
    if box.checked is None or not (asked.is_yes_or_no or (match.exact and box in page.checkboxes)):
        return None
    text = "Yes" if box.checked == wanted else "No"
    if state and state["either"] and "not" not in state["either"]:
        text = "On" if box.checked else "Off"
    basis: Basis = "measured"
    explanation = f'"{box.label.text}" is {"ticked" if box.checked else "not ticked"}'
    if box not in page.checkboxes:
        basis = "quoted"
        explanation = f'"{box.label.text}" is answered with {"yes" if box.checked else "no"}'
    return DerivedAnswer(
        text, basis if match.exact else "unchecked", _sources([(page, box)]), explanation
    )


def _matching_options(
    asked: FieldQuestion, page: DocumentPage, similarities: Mapping[str, float]
) -> Iterator[tuple[LabelMatch, Option]]:
    options = [box for box in page.checkboxes if letters(box.label.text) not in ("yes", "no")]
    options += [
        Checkbox(field.label, field.value.box, PRINTED_STATES[letters(field.value.text)])
        for field in page.fields
        if field.value and letters(field.value.text) in PRINTED_STATES
    ]
    title = title_terms(page.regions) | word_list("people")
    for box in options:
        label = box.label.text
        if _is_negative(label) != _is_negative(asked.text) or _joins(asked.text) > _joins(label):
            continue
        context = title | set(content_terms(box.group))
        match = asked.match(label, context, similarities.get(label_key(label), 0))
        if match.score:
            yield match, (page, box)


def _is_negative(text: str) -> bool:
    return bool(re.search(r"(?i)\b(?:not?|never|without)\b|n['’]t\b", text))


def _joins(text: str) -> int:
    return len(re.findall(r"(?i)\b(?:and|or)\b|[&/]", text))


def _list_options(
    terms: list[str], options: list[Option], wanted: bool, count: bool
) -> DerivedAnswer | None:
    """Name or count the options in a state, among those whose group or label has the terms."""
    group = [(page, box) for page, box in options if _covers(box.group, terms)]
    group = group or [(page, box) for page, box in options if _covers(box.label.text, terms)]
    chosen = [(page, box) for page, box in group if box.checked == wanted]
    # A tick that overflows its box hides the box, so an empty list proves nothing.
    if not chosen or any(box.checked is None for _, box in group):
        return None
    labels = ", ".join(box.label.text for _, box in chosen)
    explanation = f"Of {len(group)} options, {'ticked' if wanted else 'not ticked'}: {labels}"
    text = str(len(chosen)) if count else labels
    is_one_group = bool(terms) and len({box.group for _, box in group}) == 1
    basis: Basis = "measured" if is_one_group else "unchecked"
    return DerivedAnswer(text, basis, _sources(chosen), explanation)


def _covers(text: str, terms: list[str]) -> bool:
    return all(any(same_term(a, b) for b in content_terms(text)) for a in terms)


def _sources(options: list[Option]) -> tuple[Source, ...]:
    return tuple(
        Source.in_image(page.image, union([option.label.box, option.box]), option.label.text)
        for page, option in options
    )
