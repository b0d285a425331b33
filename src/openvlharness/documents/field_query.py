"""Answering a question from the fields of a form, a letter, a receipt or a screenshot."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from openvlharness.documents.checkbox_query import answer_from_checkboxes
from openvlharness.documents.field_question import (
    FieldQuestion,
    LabelMatch,
    content_terms,
    normalize_question,
)
from openvlharness.documents.fields import FieldReading, FormLayout
from openvlharness.documents.labels import bare_label, form_words, is_kind, letters, similarity
from openvlharness.documents.text_runs import contains_center, slice_region
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import DocumentPage
from openvlharness.trajectory.sources import DerivedAnswer, Source

MIN_GUESS_SCORE = 0.45
MIN_GUESS_COSINE = 0.3
MIN_CONFLICT_COSINE = 0.55  # for a label that has a word of its own in place of the question's
MIN_LEAD = 0.015  # an exact match that another follows more closely is ambiguous
MIN_VALUE_CONFIDENCE = 0.85
MIN_FORM_FIELDS = 3
MAX_SOURCES = 3

WHERE_IS = re.compile(
    r"(?:where (?:is|are|can i find|do i click(?: for| to)?)|find|locate) (?:the |a )?"
    r"(?P<a>(?:button|link|tab|text|words?|label|heading) (?:that says |labell?ed |for )?)?"
    r"(?P<name>.+?)(?P<b> (?:button|link|tab|menu|icon|field|label|heading|text|option|checkbox))?"
    r"(?: located)?(?:[?.,] .*\b(?:coordinates|box|position|location|pixels?)\b.*)?"
)
HAS_FIELD = re.compile(
    r"(?:is there|does (?:it|th\w+ \w+) have) an? (?:(?:field|box|button) for (?:the |an? )?(.+)"
    r"|(.+) (?:field|button|tab|link|option|checkbox))"
)
IS_FILLED = re.compile(
    r"(?:is|was|has) (.+?) (?:been |left )?(?:(filled(?: in| out)?)|empty|blank)"
)


@dataclass(frozen=True)
class _Candidate:
    """A label that may be the one that a question asks for, with its value."""

    page: DocumentPage
    label: TextRegion
    match: LabelMatch
    reading: FieldReading

    @property
    def source(self) -> Source:
        place = TextRegion.from_words([self.label, *filter(None, [self.reading.value])])
        return Source.in_image(self.page.image, (self.reading.value or place).box, place.text)


def answer_from_fields(
    question: str,
    pages: Sequence[DocumentPage],
    similarities: Mapping[str, float] | None = None,
    *,
    complete: bool = False,
) -> DerivedAnswer | None:
    """Answer with the value of the field that a question asks for, or return None.

    The answer is `quoted` only if one label accounts for the whole question, and its value is not
    in doubt. A looser match is `unchecked`.

    Args:
        question: The question, in any wording.
        pages: The pages to look at.
        similarities: The cosine of the question's embedding with that of each of `field_labels`.
            It lets a label match that shares no word with the question.
        complete: Whether `pages` are all of the input, so that a missing label is `not_found`.
    """
    text = normalize_question(question)
    if answer := answer_from_checkboxes(text, pages) or _locate(text, pages):
        return answer
    if filled := IS_FILLED.fullmatch(text):
        return _is_filled(filled[1], pages, expected=bool(filled[2]))
    asked = FieldQuestion.parse(question)
    if not asked.asks_for_value:
        return None
    candidates = [found for page in pages for found in _candidates(asked, page, similarities or {})]
    candidates.sort(key=lambda c: (c.match.exact, c.match.score), reverse=True)
    if candidates:
        return _best_answer(asked, candidates)
    return _absent(asked, pages, similarities) if complete else None


def field_labels(pages: Sequence[DocumentPage]) -> list[str]:
    """Return the distinct labels of the pages' fields, as the keys of `similarities`."""
    return sorted({_key(field.label) for page in pages for field in page.fields})


def _key(label: TextRegion) -> str:
    return bare_label(label.text).casefold()


def _candidates(
    asked: FieldQuestion, page: DocumentPage, similarities: Mapping[str, float]
) -> Iterator[_Candidate]:
    layout = FormLayout(page.regions, page.image.pixels(), page.checkboxes)
    context = _document_kinds(page)

    def match_label(label: TextRegion) -> LabelMatch | None:
        match, cosine = asked.match(label.text, context), similarities.get(_key(label), 0.0)
        if match.exact or (asked.quote and match.score > 0.7):
            return match
        if match.conflicts and match.score:
            is_plausible = cosine >= MIN_CONFLICT_COSINE or match.score > 0.5
        else:
            is_plausible = match.score >= MIN_GUESS_SCORE or cosine >= MIN_GUESS_COSINE
        is_plausible &= not asked.quote or match.score >= MIN_GUESS_SCORE
        return replace(match, score=(match.score + cosine) / 2) if is_plausible else None

    for field in page.fields:  # these include a PDF's own form fields
        if match := match_label(field.label):
            yield from _checked(asked, page, field.label, match, FieldReading(field.value, True))
    known = {field.label.box for field in page.fields}
    for label, rest in layout.possible_labels():
        if label.box in known or not (match := match_label(label)):
            continue
        reading = layout.read(label, rest)
        if not (reading.certain or (layout.is_label(label) and not rest)):
            if not match.exact or (rest and not asked.quote):
                continue
            match = replace(match, score=match.score - 0.1)
        elif not layout.is_label(label):
            match = replace(match, score=match.score - 0.02)
        yield from _checked(asked, page, label, match, reading)


def _checked(
    asked: FieldQuestion,
    page: DocumentPage,
    label: TextRegion,
    match: LabelMatch,
    reading: FieldReading,
) -> Iterator[_Candidate]:
    """Yield the candidate, unless its value is of the wrong kind or belongs to a table."""
    value = reading.value
    if value is None and not match.exact:
        return
    if value and not asked.quote and not is_kind(value.text, asked.kind):
        if not match.exact:
            return
        match, reading = replace(match, score=match.score - 0.1), replace(reading, certain=False)
    for table in page.tables:
        headed = any(contains_center(cell.box, label.box) for cell in table.header)
        if headed and len(table.rows) > 1 and not label.text.endswith(":"):
            reading = replace(reading, certain=False)
    yield _Candidate(page, label, match, reading)


def _document_kinds(page: DocumentPage) -> frozenset[str]:
    """Return what a page's titles call it, so that "Date" on an invoice is the invoice date."""
    titles = [r.text for r in page.regions if len(r.text.split()) <= 4 and ":" not in r.text]
    kinds = set(content_terms(form_words()["documents"])) - set(content_terms("fax page file"))
    return frozenset(kinds.intersection(content_terms(" ".join(titles))))


def _best_answer(asked: FieldQuestion, candidates: list[_Candidate]) -> DerivedAnswer | None:
    top = candidates[0].match
    tied = [
        c for c in candidates if c.match.exact == top.exact and top.score - c.match.score < MIN_LEAD
    ]
    filled = [candidate for candidate in tied if candidate.reading.value]
    best = max(filled or tied, key=lambda candidate: candidate.reading.certain)
    name, value = bare_label(best.label.text), best.reading.value
    if value is None:
        if not all(candidate.reading.certain for candidate in tied):
            return None
        return DerivedAnswer("", "not_found", (best.source,), f'The field "{name}" is empty')
    values = {letters(c.reading.value.text) for c in filled if c.reading.value}
    is_certain = top.exact and best.reading.certain and value.score >= MIN_VALUE_CONFIDENCE
    if is_certain and len(values) == 1:
        return DerivedAnswer(value.text, "quoted", (best.source,), f'It is the value of "{name}"')
    sources = dict.fromkeys(candidate.source for candidate in [best, *candidates][:MAX_SOURCES])
    explanation = f'The closest label is "{name}"'
    return DerivedAnswer(value.text, "unchecked", tuple(sources), explanation)


def _absent(
    asked: FieldQuestion, pages: Sequence[DocumentPage], similarities: Mapping[str, float] | None
) -> DerivedAnswer | None:
    """Say that a form has no such field, if nothing on it is like the label that is asked for."""
    is_form = sum(len(page.fields) for page in pages) >= MIN_FORM_FIELDS
    if not is_form or any(page.unreadable for page in pages):
        return None
    names_field = asked.quote or (re.search(r"\bfield\b", asked.text) and similarities)
    printed = {word for page in pages for r in page.regions for word in content_terms(r.text)}
    page_letters = letters(" ".join(region.text for page in pages for region in page.regions))
    if not names_field or not asked.terms or letters(asked.quote or asked.text) in page_letters:
        return None
    if all(any(similarity(a, b) >= 0.7 for b in printed) for a in asked.terms):
        return None
    return DerivedAnswer("", "not_found", (), f'No label is like "{asked.quote or asked.text}"')


def _is_filled(name: str, pages: Sequence[DocumentPage], *, expected: bool) -> DerivedAnswer | None:
    answer = answer_from_fields(name, pages)
    if answer is None or answer.basis == "unchecked":
        return None
    text = "Yes" if (answer.basis == "quoted") == expected else "No"
    return replace(answer, text=text, basis="measured")


def _locate(question: str, pages: Sequence[DocumentPage]) -> DerivedAnswer | None:
    """Answer "Where is the Save button?" with its box, and "Is there a Save button?" with yes."""
    where, exists = WHERE_IS.fullmatch(question), HAS_FIELD.fullmatch(question)
    if where and (where["a"] or where["b"] or re.search(r"[\"“']|coordinates|pixel", question)):
        name = where["name"]
    elif exists:
        name = exists[1] or exists[2]
    else:
        return None
    pattern = re.compile(r"(?i)\b" + r"\W*".join(re.findall(r"\w+", name)) + r"\b")
    found = [
        (page, slice_region(region, *match.span()), letters(region.text) == letters(name))
        for page in pages
        for region in page.regions
        if (match := pattern.search(region.text)) and match[0]
    ]
    found = [place for place in found if place[2]] or found
    if not found:
        return None
    sources = tuple(Source.in_image(page.image, words.box, words.text) for page, words, _ in found)
    explanation = f'"{sources[0].quote}" is printed there'
    if exists:
        return DerivedAnswer("Yes", "quoted", sources[:1], explanation) if found[0][2] else None
    box = str([round(side) for side in sources[0].box or ()])
    basis = "measured" if len(found) == 1 else "unchecked"
    return DerivedAnswer(box, basis, sources[:MAX_SOURCES], explanation)
