"""Finding a named field in a document, and checking a value that a model gave for one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal

from openvlharness.base.dates import find_dates
from openvlharness.base.text import one_line
from openvlharness.documents.field_query import answer_from_fields
from openvlharness.documents.labels import content_terms, word_list
from openvlharness.documents.payment_status import NO_STATUS_PRINTED, PAID_FIELD, is_paid
from openvlharness.documents.printed_values import PrintedLine, doubt, find_amounts, fold, squeeze
from openvlharness.documents.receipt_terms import (
    FieldKind,
    StandardField,
    compile_term,
    extraction_terms,
    find_term,
    standard_field,
)
from openvlharness.documents.receipts import PrintedDocument, find_standard_field
from openvlharness.documents.sentence_query import answer_from_sentences
from openvlharness.documents.table_query import answer_from_tables
from openvlharness.trajectory.sources import DerivedAnswer

NUMERIC_KINDS = ("money", "number", "integer")
MAX_VALUE_LINES = 4  # as in an address
# On a receipt, a looser match of these would be "Total Qty" or a tax's registration number.
RECEIPT_AMOUNTS = ("total", "due", "subtotal", "tax", "paid", "change", "rounding", "discount")
LABELLED_FIRST = ("company", "address")  # a form with a total on it may have such labels too


@dataclass(frozen=True)
class WantedField:
    """A field to extract."""

    name: str
    """Its name in lower-case words, such as "due date"."""
    kind: FieldKind = "text"
    description: str = ""
    nullable: bool = True

    @property
    def standard(self) -> StandardField | None:
        """The usual field of a receipt or invoice that it is, if any."""
        found = standard_field(self.description) or standard_field(self.name)
        kinds = {self.kind, found.kind} - {"text"} if found else set()
        return found if len(kinds) < 2 or kinds <= set(NUMERIC_KINDS) else None

    @property
    def question(self) -> str:
        if self.description.endswith("?"):
            return self.description
        return f"{'How much' if self.kind == 'money' else 'What'} is the {self.name}?"


def find_field(field: WantedField, document: PrintedDocument) -> DerivedAnswer | None:
    """Find a field's printed value by a receipt's conventions, a label, a table or a sentence.

    An `unchecked` answer explains its doubt. Returns None if nothing fits.
    """
    standard, loose = field.standard, None
    if standard and standard.key not in LABELLED_FIRST:
        answer = find_standard_field(standard, document) if document.is_receipt else None
        if answer or (document.is_receipt and standard.key in RECEIPT_AMOUNTS):
            return answer and _apply_description(answer, field, document)
    for answer in filter(None, _general_answers(field, document)):
        is_empty_field = answer.basis == "not_found" and bool(answer.sources)
        if not (is_empty_field or _has_kind(answer.text, field.kind)):
            continue
        pattern = standard.value if standard and answer.text else ""
        if pattern and not compile_term(pattern).fullmatch(fold(answer.text)):
            continue
        if loose and loose.text == answer.text and _is_in_section(loose.text, document):
            continue  # a convention does not say whose phone or email it is
        if answer.basis != "unchecked":
            return _apply_description(answer, field, document)
        if loose is None and _shows_name(answer, field):
            loose = answer
    if field.kind == "bool" and PAID_FIELD.fullmatch(field.name) and document.is_receipt:
        if paid := is_paid(document):
            return _apply_description(paid, field, document)
        if field.nullable and not loose:
            return DerivedAnswer("", "unchecked", (), NO_STATUS_PRINTED)
    return loose


def _general_answers(
    field: WantedField, document: PrintedDocument
) -> Iterator[DerivedAnswer | None]:
    pages, question = document.pages, field.question
    asked = question if field.description.endswith("?") else field.name
    yield answer_from_fields(asked, pages, complete=len(pages) == document.page_count)
    if standard := field.standard:
        yield find_standard_field(standard, document)
    if field.kind != "bool":
        yield answer_from_tables(question, pages, document.page_count)
        yield answer_from_sentences(question, pages)
    if field.kind == "date":
        yield answer_from_sentences(f"When is the {field.name}?", pages)


def _is_in_section(value: str, document: PrintedDocument) -> bool:
    fields = (each for page in document.pages for each in page.fields if each.section)
    return any(each.value and each.value.text == value for each in fields)


def _shows_name(answer: DerivedAnswer, field: WantedField) -> bool:
    """Whether a loose match is worth giving. A "late fee" is no guess at the "pet fee"."""
    quoted = content_terms(" ".join(source.quote or "" for source in answer.sources[:1]))
    quoted += word_list("rates") if "%" in answer.text else ()
    return bool(field.standard) or _name_terms(field) <= {*quoted}


def _name_terms(field: WantedField) -> set[str]:
    terms = set(content_terms(field.name))
    return terms - set(content_terms("name amount value")) or terms


def _has_kind(text: str, kind: FieldKind) -> bool:
    if kind == "bool":
        return text.lower() in ("yes", "no", "true", "false")
    return bool(text if kind == "text" else values_of_kind(text, kind))


def values_of_kind(text: str, kind: FieldKind) -> list[str]:
    """Return the dates or the numbers that are printed in a text."""
    if kind == "date":
        return [text[found.start : found.end] for found in find_dates(text) if found.readings]
    return re.findall(r"\d+(?:[.,]\d+)*", text) if kind in NUMERIC_KINDS else []


def _apply_description(
    answer: DerivedAnswer, field: WantedField, document: PrintedDocument
) -> DerivedAnswer:
    """Doubt an answer that was found by the field's name, if the description asks for more."""
    if field.description.endswith("?") or standard_field(field.description):
        return answer
    known = " ".join([field.name, *(source.quote or "" for source in answer.sources)])
    if answer.basis != "unchecked" and (word := find_condition(field.description, known, document)):
        return doubt(answer, f'"{word}" in its description was not checked')
    return answer


def find_condition(request: str, known: str, document: PrintedDocument) -> str:
    """Return a word with which a request may ask for something narrower than `known`, or "".

    That is a word such as "before" or "cheapest", or one that stands beside an amount.
    """
    priced = " ".join(each.line.text for each in document.amounts)
    printed = set(content_terms(priced)) - set(content_terms(known)) - extraction_terms()
    words = [
        word for word in re.findall(r"[^\W\d_]+", request) if word.lower() not in known.lower()
    ]
    conditions = (w for w in words if find_term("conditions", w) or printed & {*content_terms(w)})
    return next(conditions, "")


def lines_naming(field: WantedField, document: PrintedDocument) -> list[PrintedLine]:
    """Return the lines that have every word of a field's name."""
    terms = _name_terms(field)
    return [line for line in document.lines if terms and terms <= {*content_terms(line.text)}]


def is_same_value(value: object, text: str, kind: FieldKind) -> bool:
    """Whether a JSON value is what a printed text says. Either reading of a date counts."""
    if isinstance(value, bool):
        return text.lower() in (("yes", "true") if value else ("no", "false"))
    if kind == "text" and squeeze(str(value)) == squeeze(text) and not isinstance(value, float):
        return re.findall(r"\d+", str(value)) == re.findall(r"\d+", text)
    return _printed_forms(value, text) != [] and len(find_amounts(text) + find_dates(text)) <= 1


def _printed_forms(value: object, text: str) -> list[str]:
    """Return the amounts or the dates in a text that equal a value."""
    if isinstance(value, int | float):
        numbers = {Decimal(str(value))}
    elif days := [d for d in find_dates(str(value)) if d.start == 0 and d.end == len(str(value))]:
        wanted = set(days[0].readings)
        return [text[d.start : d.end] for d in find_dates(text) if wanted & set(d.readings)]
    else:
        numbers = {each.value for each in find_amounts(str(value)) if each.text == value}
    return [amount.text for amount in find_amounts(text) if amount.value in numbers]


def verify_value(
    value: object, field: WantedField, found: DerivedAnswer | None, document: PrintedDocument
) -> DerivedAnswer:
    """Work out the basis of a model's value for a field, for which code has `found` one or not."""
    if value is None:
        if found and found.text:
            return replace(doubt(found, f"The page has {one_line(found.text, 80)}"), text="")
        if found or not lines_naming(field, document):
            return found or DerivedAnswer("", "not_found", (), f"No {field.name} is printed.")
        return DerivedAnswer("", "unchecked", (), "The page names it, and the model gave no value")
    if found and found.text and is_same_value(value, found.text, field.kind):
        return found
    places = list(_places(value, document))
    if found and found.basis != "unchecked":
        has = one_line(found.text, 80) or "that field empty"
        return DerivedAnswer(str(value), "unchecked", found.sources, f"The page has {has}")
    if not places:
        return DerivedAnswer(str(value), "unchecked", (), "It is not in the text that was read")
    named = lines_naming(field, document)
    for text, lines in places:
        # A doubt about a receipt's field stands: the model may have chosen the wrong line.
        is_alone = len(values_of_kind(lines[0].text, field.kind)) == 1
        label = squeeze(lines[0].text).partition(squeeze(text))[0]
        follows_label = field.kind == "text" and label.endswith(squeeze(field.name))
        if lines[0] in named and (is_alone or follows_label) and not (found or field.standard):
            sources = tuple(line.source() for line in lines)
            return DerivedAnswer(text, "quoted", sources, "Its line names the field.")
    text, lines = places[0]
    reason = f"It may be {found.text}" if found else "It is printed, but not under that name"
    return DerivedAnswer(text, "unchecked", tuple(line.source() for line in lines), reason)


def _places(value: object, document: PrintedDocument) -> Iterator[tuple[str, list[PrintedLine]]]:
    """Yield each place where a value is printed: its text there, and its lines."""
    wanted = squeeze(value) if isinstance(value, str) else ""
    texts = [squeeze(line.text) for line in document.lines]
    for at, line in enumerate(document.lines if not isinstance(value, bool) else ()):
        if printed := _printed_forms(value, line.text):
            yield printed[0], [line]
            continue
        for end in range(at + 1, at + MAX_VALUE_LINES + 1) if wanted else ():
            if 0 <= "".join(texts[at:end]).find(wanted) < len(texts[at]):
                yield str(value), document.lines[at:end]
                break
