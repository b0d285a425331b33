"""Works out an answer's basis and sources from its trajectory. No model is asked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from openvlharness.agents.types import Answer, Question
from openvlharness.context import Context
from openvlharness.trajectory.events import (
    AnswerDerived,
    ToolReturned,
    TrajectoryEvent,
    events_of_type,
    find_degradations,
    has_note,
)
from openvlharness.trajectory.sources import DerivedAnswer, Source, weakest_basis

MAX_UNCHECKED_SOURCES = 8
UNCHECKED_MESSAGE = "only checked answers were asked for, and no tool could check this one"
INCOMPLETE_SEARCH_NOTES = frozenset({"images_skipped", "limit", "no_such_picture"})
"""The kinds of degradation after which a count or an absence does not cover the whole input."""


def attribute(
    answer: Answer,
    json_value: Any,
    question: Question,
    events: Sequence[TrajectoryEvent],
    context: Context,
) -> Answer:
    """Return an answer with its basis and sources, given the events of its question.

    `json_value` is the value of a typed answer as JSON, or else None.
    """
    derived = _derived_answers(events, answer.member or context.member)
    if answer.status == "no_answer" and {each.basis for each in derived.values()} == {"not_found"}:
        return _with_basis(answer, next(iter(derived.values())))
    if answer.status != "answered":
        return answer
    if isinstance(json_value, dict | list) and (json_value or derived.keys() - {""}):
        fields = dict(_field_answers(json_value, derived)) if json_value else {}
        # An empty field may have been left out of the value.
        fields |= {k: v for k, v in derived.items() if k and k not in fields and not v.text}
        answer = replace(_with_basis(answer, _combine(list(fields.values()))), fields=fields)
    elif (own := derived.get("")) and (json_value is not None or own.text == answer.text):
        answer = _with_basis(answer, own)
    if answer.basis == "unchecked" and not answer.sources:
        shown = derived[""].sources if "" in derived else ()
        answer = replace(answer, sources=shown or _places_shown(question, events, context))
    if context.checked_only and not context.member and answer.basis == "unchecked":
        return replace(answer, status="no_answer", text="", value=None, error=UNCHECKED_MESSAGE)
    return answer


def _derived_answers(
    events: Sequence[TrajectoryEvent], member: tuple[str, ...]
) -> dict[str, DerivedAnswer]:
    """Return the last answer that code derived for each field. The whole answer's key is ""."""
    own = [event for event in events if event.member == member]
    repairs = [at for at, event in enumerate(own) if has_note([event], "repair")]
    since_repair = own[max(repairs, default=0) :]  # the model has written the answer again
    derived = {event.field: event.answer for event in events_of_type(since_repair, AnswerDerived)}
    if len(derived) > 1:  # then this one belongs to the last field's own question
        derived.pop("", None)
    if any(note.kind in INCOMPLETE_SEARCH_NOTES for note in find_degradations(own)):
        return {
            path: each if each.basis == "quoted" else replace(each, basis="unchecked")
            for path, each in derived.items()
        }
    return derived


def _with_basis(answer: Answer, derived: DerivedAnswer) -> Answer:
    answer = replace(
        answer, basis=derived.basis, sources=derived.sources, explanation=derived.explanation
    )
    if derived.basis == "not_found":
        return replace(answer, status="no_answer", error=derived.explanation)
    return answer


def _field_answers(
    value: Any, derived: dict[str, DerivedAnswer], path: str = ""
) -> Iterator[tuple[str, DerivedAnswer]]:
    """Yield each field of a JSON value by its dotted path, with what code derived for it."""
    own = derived.get(path) if path else None
    is_empty = value in (None, [])
    if own and (is_empty == (own.basis == "not_found") or own.basis == "unchecked"):
        yield path, own
    else:
        own = None
    if isinstance(value, dict | list) and value and not (own and own.text):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _field_answers(child, derived, f"{path}.{key}" if path else str(key))
    elif own is None:
        sources = derived[path].sources if path in derived else ()
        yield path, DerivedAnswer("" if value is None else str(value), "unchecked", sources)


def _combine(fields: Sequence[DerivedAnswer]) -> DerivedAnswer:
    """Combine fields under their weakest basis. An absent field counts only if all are absent."""
    present = [field for field in fields if field.basis != "not_found"]
    if not present:
        return DerivedAnswer("", "not_found", (), " ".join(field.explanation for field in fields))
    sources = dict.fromkeys(source for field in present for source in field.sources)
    return DerivedAnswer("", weakest_basis(field.basis for field in present), tuple(sources))


def _places_shown(
    question: Question, events: Sequence[TrajectoryEvent], context: Context
) -> tuple[Source, ...]:
    """Return what tools showed to the model, latest first, or else the question's few images.

    Every video frame that was shown follows.
    """
    images, results = context.trajectory.images, events_of_type(events, ToolReturned)
    sources: list[Source] = []
    for result in reversed(results):
        sources += [
            Source.in_image(images[layer.image], layer.boxes[0] if len(layer.boxes) == 1 else None)
            for layer in result.layers
            if layer.image in images
        ]
        viewed = (images[i] for i in result.images.values() if i in images)
        sources += [Source.in_image(image) for image in viewed if image.origin.kind == "page"]
    if not sources and len(inputs := question.images) <= MAX_UNCHECKED_SOURCES:
        sources = [Source.in_image(image) for image in inputs]
    shown = [images[i] for result in results for i in result.images.values() if i in images]
    shown += question.images
    frames = [Source.in_image(image) for image in shown if image.origin.kind == "frame"]
    return tuple(dict.fromkeys([*list(dict.fromkeys(sources))[:MAX_UNCHECKED_SOURCES], *frames]))
