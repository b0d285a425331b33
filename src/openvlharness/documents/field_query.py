"""Answering a question from the fields of a form, a letter, a receipt or a screenshot."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from openvlharness.documents.boxes import X, contains, gap, row_offset
from openvlharness.documents.checkbox_query import answer_from_checkboxes, without_state
from openvlharness.documents.field_question import FieldQuestion, LabelMatch
from openvlharness.documents.fields import FieldReading, FormLayout
from openvlharness.documents.form_rates import RATED_AMOUNTS, answer_rate
from openvlharness.documents.form_sections import full_names, is_other_persons
from openvlharness.documents.labels import (
    bare_label,
    content_terms,
    is_kind,
    label_key,
    label_terms,
    letters,
    similarity,
    term,
    title_terms,
    word_list,
)
from openvlharness.documents.printed_values import find_amounts
from openvlharness.documents.receipt_terms import amount_role, asks_for_price, item_part
from openvlharness.documents.table_lines import cell_kind
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import DocumentPage, DocumentTable
from openvlharness.trajectory.sources import Basis, DerivedAnswer, Source

MIN_LEAD = 0.015  # an exact match that another follows more closely is ambiguous
MIN_VALUE_CONFIDENCE = 0.85
MIN_FORM_FIELDS = 3
MAX_WORDS_PER_FIELD = 50  # a page with more is prose, which states facts without labels
MIN_MISREAD_SIMILARITY = 0.75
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
EMPTY_FIELDS = re.compile(
    r"(?:which|what) (?:fields?|boxes) (?:is|are|was|were) (?:left |still )?"
    r"(?:empty|blank|missing|not filled(?: in| out)?)"
)
NAMES_FIELD = re.compile(r"(?:what|which) (?:is|was) (?:the|their|his|her|my) |(?!wh|how)")
NEGATION = re.compile(r"\b(?:not|no|non|never)\b|n't", re.IGNORECASE)
FILLED_IN_BY = re.compile(r"(?i)\b(?:completed|filled (?:in|out)) by\b|\buse only\b")
BARE_COUNT = re.compile(r"[xX×]? ?\d[\d.,]* ?[^\W\d]*\.?")  # "40", "2 x" or "1.5 hrs"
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
    section: str

    @property
    def name(self) -> str:
        """The label in quotes, with its heading."""
        label = f'"{bare_label(self.label.text)}"'
        return f'{label} under "{self.section}"' if self.section else label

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
    asked, cosines = FieldQuestion.parse(question), similarities or {}
    if answer := _locate(asked.text, pages) or _list_empty(asked.text, pages):
        return answer
    if filled := IS_FILLED.fullmatch(asked.text):
        return _is_filled(filled[1], pages, expected=bool(filled[2]))
    if answer := answer_from_checkboxes(asked, pages, cosines):
        return answer
    if asked.is_yes_or_no:
        stated = None if NEGATION.search(asked.text) else _look_up(asked, pages, {})
        if stated and stated.basis == "quoted" and stated.text.casefold() in ("yes", "no"):
            return replace(stated, text=stated.text.title())
        return _absent_control(asked, pages) if complete and similarities else None
    answer = _look_up(asked, pages, cosines)
    if answer is None or answer.basis == "unchecked":
        answer = answer_rate(asked, pages, complete=complete) or answer
    if answer is None or answer.basis == "unchecked":
        rest, state = without_state(asked)  # "Which region is selected?" may ask for a field
        answer = (_look_up(rest, pages, cosines) if state and not state["off"] else None) or answer
    if answer or not complete:
        return answer
    return _absent(asked, pages, has_embeddings=bool(similarities))


def field_labels(pages: Sequence[DocumentPage]) -> list[str]:
    """Return the distinct labels of the pages, as the keys of `similarities`."""
    labels = [field.label for page in pages for field in page.fields]
    labels += [checkbox.label for page in pages for checkbox in page.checkboxes]
    return sorted({label_key(label.text) for label in labels})


def belongs_to_another_field(value: TextRegion, question: str, page: DocumentPage) -> bool:
    """Whether some text is in a field that is plainly not the one that a question asks for."""
    asked, context = FieldQuestion.parse(question), title_terms(page.regions)
    return any(
        letters(value.text) in (letters(field.value.text), letters(field.label.text))
        and asked.match(field.label.text, context).excluded
        for field in page.fields
        if field.value
    )


def _look_up(
    asked: FieldQuestion, pages: Sequence[DocumentPage], cosines: Mapping[str, float]
) -> DerivedAnswer | None:
    candidates = [found for page in pages for found in _candidates(asked, page, cosines)]
    candidates.sort(key=lambda c: (c.match.exact, c.match.score), reverse=True)
    return _best_answer(candidates) if candidates else None


def _candidates(
    asked: FieldQuestion, page: DocumentPage, cosines: Mapping[str, float]
) -> Iterator[_Candidate]:
    layout = FormLayout(page.regions, page.image.pixels(), page.checkboxes)
    context = title_terms(page.regions)
    names = full_names(page.fields)
    known = (*names, *page.fields)  # with a PDF's own form fields
    fields = {field.label.box: field for field in known}
    headings = {field.section for field in known} - {""}
    named = {*content_terms(" | ".join(headings))}.intersection(asked.terms)
    named -= context | word_list("general")

    @cache
    def match_label(text: str) -> LabelMatch:
        return asked.match(text, context, cosines.get(label_key(text), 0))

    possible = layout.possible_labels(lambda text: match_label(text).score > 0)
    labels = [(field.label, None) for field in known] + [
        (label, rest) for label, rest in possible if label.box not in fields
    ]
    for label, rest in labels:
        field = fields.get(label.box)
        text, section = "Name" if field in names else label.text, field.section if field else ""
        match = _match_in_section(asked, text, section, match_label(text), context)
        is_elsewhere = named and named.isdisjoint(content_terms(f"{section} {text}"))
        if not match.score or (is_elsewhere and not match.exact and not asked.quote):
            continue
        reading = FieldReading(field.value, True) if field else layout.read(label, rest)
        if not reading.value and bare_label(label.text) in headings:
            continue
        if not (field or layout.is_label(label)):
            if not match.exact and not (reading.certain and match.score > 0.25):
                continue
            match = replace(match, score=match.score - (0.02 if reading.certain else 0.1))
        if rest and not reading.certain:
            if not match.exact:
                continue
            match = replace(match, score=match.score - 0.1, exact=bool(asked.quote))
        if candidate := _checked(asked, _Candidate(page, label, match, reading, section)):
            yield candidate


def _match_in_section(
    asked: FieldQuestion, label: str, section: str, match: LabelMatch, context: frozenset[str]
) -> LabelMatch:
    """Revise a label's match, so that "Phone" under "Next of kin" is the next of kin's phone."""
    heading = [] if FILLED_IN_BY.search(section) else content_terms(section)
    if asked.quote:
        return asked.match(label, context.union(heading)) if asked.conditions else match
    if named := [word for word in asked.words if term(word) in heading]:
        whole = asked.match(" ".join([*named, bare_label(label)]), context)
        if whole.exact and not match.exact:  # a label that says it all still comes first
            return replace(whole, score=whole.score - 2 * MIN_LEAD)
    elif match.exact and is_other_persons(label, section):
        return replace(match, exact=False)
    return match


def _checked(asked: FieldQuestion, candidate: _Candidate) -> _Candidate | None:
    """Doubt an exact match whose value is of the wrong kind or in a column; drop a loose one."""
    label, match, value = candidate.label, candidate.match, candidate.reading.value
    wants_cost = asks_for_price(asked.text) and not asks_for_price(label.text)
    if (
        value
        and wants_cost
        and not label.text.endswith(":")
        and _is_quantity(value, candidate.page)
    ):
        return None
    if value and (table := _labelled_table(label, value, candidate.page)):
        under = (c for row in table.rows for c in row[1:] if gap(c.box, value.box, X) < 0)
        heads_numbers = all(cell_kind(cell.text) == "amount" for cell in under if cell.text)
        is_wide = len(table.header) > 2  # two columns may be a form's labels and values
        if table.kind != "table" or (is_wide and (heads_numbers or len(table.header) % 2)):
            return None
        if is_wide or heads_numbers:
            candidate = replace(candidate, reading=FieldReading(value, False))
    heads_column = not label.text.endswith(":") and any(
        len(table.rows) > 1 and len(table.header) > 2 and contains(cell.box, label.box)
        for table in candidate.page.tables
        for cell in table.header
    )
    is_wrong_kind = value is not None and not is_kind(value.text, asked.kind)
    if value and asked.text.startswith("how many"):  # "Q4", "£62.00" and a heading are no counts
        is_wrong_kind |= not re.match(r"(?i)(?:[^\w$£€¥]|x|about|approx\w*|up to)*\d", value.text)
        may_be_heading = bool(candidate.page.tables) and not label.text.endswith(":")
        is_wrong_kind |= may_be_heading and cell_kind(value.text) == "year"
    if not match.exact:
        rates = word_list("rates").intersection(asked.terms).difference(content_terms(label.text))
        # The "wage rate" is an amount, but the "tax rate" is not.
        is_percent = rates - {term("rate")} or (rates and amount_role(label.text) in RATED_AMOUNTS)
        is_wrong_kind = is_wrong_kind or bool(is_percent and value and "%" not in value.text)
        return None if value is None or heads_column or is_wrong_kind else candidate
    if is_wrong_kind:
        candidate = replace(candidate, match=replace(match, score=match.score - 0.1))
    if is_wrong_kind or (heads_column and value and value.box[1] > label.box[1]):
        return replace(candidate, reading=FieldReading(value, False))
    return candidate


def _labelled_table(
    label: TextRegion, value: TextRegion, page: DocumentPage
) -> DocumentTable | None:
    """Return the table whose headings, or the chart whose labels, a label and its value are."""
    for table in page.tables:
        cells = [*table.header, *(row[0] for row in table.rows if table.kind != "table")]
        boxes = [cell.box for cell in cells if cell.text]
        if all(any(contains(box, each.box) for box in boxes) for each in (label, value)):
            # A form's grid, which may be taken for a table, has many empty cells.
            filled = [bool(cell.text) for row in table.rows for cell in row]
            is_data = len(table.rows) > 1 and sum(filled) > 0.7 * len(filled)
            return table if is_data and not label.text.endswith(":") else None
    return None


def _is_quantity(value: TextRegion, page: DocumentPage) -> bool:
    """Whether a value is a line item's quantity: it is under such a heading, or before a price."""

    def is_money(text: str) -> bool:
        return any(each.is_price for each in find_amounts(text)[:1])

    box = value.box
    is_headed = any(
        item_part(heading.text) == "quantity" and contains(box, cell.box)
        for table in page.tables
        for row in table.rows
        for heading, cell in zip(table.header, row, strict=False)
    )
    following = (r.text for r in page.regions if r.box[0] > box[0] and row_offset(r.box, box) < 0.5)
    is_count = BARE_COUNT.fullmatch(value.text) and not is_money(value.text)
    return is_headed or bool(is_count and any(map(is_money, following)))


def _best_answer(candidates: list[_Candidate]) -> DerivedAnswer | None:
    top = candidates[0].match
    tied = [
        c for c in candidates if c.match.exact == top.exact and top.score - c.match.score < MIN_LEAD
    ]
    filled = [candidate for candidate in tied if candidate.reading.value]
    best = max(filled or tied, key=lambda candidate: candidate.reading.certain)
    name, value = best.name, best.reading.value
    if value is None:
        if not all(candidate.reading.certain for candidate in tied):
            return None  # it may be handwritten, so the model should look
        return DerivedAnswer("", "not_found", (best.source,), f"The field {name} is empty")
    values = {letters(c.reading.value.text) for c in filled if c.reading.value}
    is_certain = top.exact and best.reading.certain and value.score >= MIN_VALUE_CONFIDENCE
    if is_certain and len(values) == 1:
        return DerivedAnswer(value.text, "quoted", (best.source,), f"It is the value of {name}")
    sources = dict.fromkeys(candidate.source for candidate in [best, *candidates][:MAX_SOURCES])
    if len(values) > 1:
        explanation = f"Several values fit; this is the one at {name}"
    elif not top.exact:
        explanation = f"No label matches exactly; this is the value of {name}"
    elif not best.reading.certain:
        explanation = f"It is printed near {name}, but may not be its value"
    else:
        explanation = f"The value of {name} is hard to read"
    return DerivedAnswer(value.text, "unchecked", tuple(sources), explanation)


def _absent(
    asked: FieldQuestion, pages: Sequence[DocumentPage], *, has_embeddings: bool
) -> DerivedAnswer | None:
    """Say that a form has no such field, if a word that its label would have is nowhere on it."""
    fields = sum(len(page.fields) for page in pages)
    unprinted = _unprinted_terms(asked, pages)
    if fields < MIN_FORM_FIELDS or not unprinted:
        return None
    if not asked.quote:
        words = sum(len(region.text.split()) for page in pages for region in page.regions)
        is_plain = NAMES_FIELD.match(asked.text) and len(asked.words) <= 4
        names_field = re.search(r"\bfield\b", asked.text) or (
            asked.terms[-1] in label_terms() - word_list("descriptive")
            and unprinted - word_list("unlabelled") - word_list("people")
            and not word_list("operators").intersection(asked.terms)
        )
        if not (has_embeddings and is_plain and names_field) or asked.text.startswith("list "):
            return None
        if words > MAX_WORDS_PER_FIELD * fields or unlabelled_mention(asked.words, pages):
            return None
    return _no_label(asked, pages)


def unlabelled_mention(words: Sequence[str], pages: Sequence[DocumentPage]) -> str:
    """Return one of a name's main words that is in a sentence or a table's heading, or "".

    The value may then be stated there, so the lack of a label proves nothing.
    """
    texts = [cell.text for page in pages for table in page.tables for cell in table.header]
    for page in pages:
        labels = [field.label.box for field in page.fields]
        texts += [r.text for r in page.regions if not any(contains(r.box, b) for b in labels)]
        texts += [field.value.text for field in page.fields if field.value]
    titles = (title_terms(page.regions) for page in pages)
    printed = set(content_terms(" | ".join(texts))).difference(word_list("general"), *titles)
    return next((word for word in words if term(word) in printed), "")


def _absent_control(asked: FieldQuestion, pages: Sequence[DocumentPage]) -> DerivedAnswer | None:
    """Say that there is no such tick box, if no word of its label is printed."""
    rest, state = without_state(asked)
    if not state or not rest.words or not any(page.checkboxes for page in pages):
        return None
    return _no_label(rest, pages) if _unprinted_terms(rest, pages) == set(rest.terms) else None


def _unprinted_terms(asked: FieldQuestion, pages: Sequence[DocumentPage]) -> set[str]:
    """Return the question's terms that the pages lack, even misread or joined to other words."""
    text = " ".join(region.text for page in pages for region in page.regions)
    printed, joined = set(content_terms(text)), letters(text)
    return {
        a
        for word, a in zip(asked.words, asked.terms, strict=True)
        if not (len(word) > 4 and word in joined)
        and not any(similarity(a, b) > MIN_MISREAD_SIMILARITY for b in printed)
    }


def _no_label(asked: FieldQuestion, pages: Sequence[DocumentPage]) -> DerivedAnswer:
    explanation = f'No label is like "{asked.quote or " ".join(asked.words)}"'
    if any(page.unreadable for page in pages):
        return DerivedAnswer("", "unchecked", (), f"{explanation}, but some text is unreadable")
    return DerivedAnswer("", "not_found", (), explanation)


def _list_empty(question: str, pages: Sequence[DocumentPage]) -> DerivedAnswer | None:
    """Answer "Which fields are empty?". It is unchecked, since a field may have been missed."""
    empty = [(page, field.label) for page in pages for field in page.fields if not field.value]
    if not empty or not EMPTY_FIELDS.fullmatch(question):
        return None
    sources = tuple(Source.in_image(page.image, label.box, label.text) for page, label in empty)
    names = ", ".join(bare_label(label.text) for _, label in empty)
    return DerivedAnswer(names, "unchecked", sources, "Nothing is written in these fields")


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
        (page, region.stripped_slice(*match.span()), letters(region.text) == letters(name))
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
    basis: Basis = "measured" if len(found) == 1 else "unchecked"
    return DerivedAnswer(box, basis, sources[:MAX_SOURCES], explanation)
