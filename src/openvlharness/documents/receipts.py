"""The standard fields of a receipt or invoice, which convention places and no label need name."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property

from openvlharness.base.dates import DateOrder, find_dates, infer_date_order
from openvlharness.documents.currencies import find_currency
from openvlharness.documents.labels import label_word_share
from openvlharness.documents.printed_values import (
    COLUMN_BREAK,
    PrintedLine,
    doubt,
    find_amounts,
    fold,
    printed_lines,
    region_source,
    squeeze,
)
from openvlharness.documents.receipt_terms import (
    StandardField,
    compile_term,
    find_term,
    standard_field,
)
from openvlharness.documents.receipt_totals import (
    MIN_OCR_SCORE,
    TOTAL_WEIGHTS,
    LabelledAmount,
    find_amount,
    has_several_receipts,
    labelled_amounts,
)
from openvlharness.media.document import DocumentPage
from openvlharness.trajectory.sources import DerivedAnswer

MAX_HEADER_LINES = 10
MAX_NAME_WORDS = 9
MIN_NAME_SCORE = -1.0
MAX_ADDRESS_LINES = 4
FIRST_LIKELY_YEAR = 1980
REGISTRATION_NUMBER = re.compile(
    r"\s*[(\[][^()]*\d{4}[^()]*[)\]]?\s*$|\s+\d{5,}-? ?[A-Z](?: ?\(\w+\))?$"
)
DOTTED_DATE = re.compile(r"\b\d\d?\.\d\d?\.\d\d")
DAMAGED_DATE = re.compile(r"(?<![\d-])([0-3]\d)[-/.17 ]?([0-3]\d)[-/.17 ]?(20[0-3]\d)(?!\d)")

_DOCUMENT = (
    r"(?:this|that|the|my) "
    r"(?:receipt|invoice|bill|purchase|order|document|image|picture|photo|scan)"
)
_FILLER = re.compile(
    rf" (?:(?:shown|printed|listed|written) )?(?:on|of|in|for) {_DOCUMENT}| here$| in total$"
    r"|^(?:please |can you |could you )+| please$"
)
# Questions that do not use the field's name.
_IT = rf"(?:this|it|{_DOCUMENT})"
_PARAPHRASES = {
    "spent": r"how much (?:did (?:i|we|they|the customer) (?:pay|spend)|was spent)"
    r"(?: altogether| in all)?",
    "total": rf"how much (?:do (?:i|we|they|the customer) (?:pay|spend)"
    rf"|(?:did|does) (?:{_IT}|everything) (?:cost|come to)|(?:is|was) (?:it|{_DOCUMENT}))"
    r"(?: altogether| in all)?",
    "amount due": r"how much (?:(?:is|was) (?:still )?"
    r"(?:due|owed|owing|outstanding|payable|left to pay)"
    r"|do (?:i|we) (?:still )?(?:owe|have to pay))",
    "issuer": rf"(?:where|who) is {_IT} from|who (?:issued|sent) {_IT}"
    rf"|where (?:was {_IT} (?:bought|purchased|made)|did (?:i|we) (?:shop|eat|buy this))",
    "date": rf"(?:when|(?:on )?(?:what|which) (?:date|day)) (?:was|is) {_IT}"
    r"(?: (?:bought|purchased|issued|made|dated|from))?|when did (?:i|we) (?:buy (?:this|it)|shop)",
    "due date": rf"when is (?:{_IT}|(?:the )?payment) due",
    "payment method": r"how (?:did (?:i|we|they|the customer) pay|was (?:this|it) paid(?: for)?)",
}
_NAMED = re.compile(
    r"(?:(?:what|who)(?: is| was|s)|give(?: me)?|tell me|read|find|how much (?:is|was))"
    r" (?:the )?(.+)"
    rf"|(?:from )?(?:which|what) (.+?) (?:(?:is|was) {_IT}(?: from)?|(?:issued|sent) {_IT})"
    r"|how much (\w+)(?: (?:is there|was (?:there|paid|charged|given)|did (?:i|we) (?:pay|get)))?"
    r"|(?:the )?([\w ]+)"
)


class PrintedDocument:
    """Some of the `page_count` pages of one file as lines of text, with the amounts on them."""

    def __init__(self, pages: Sequence[DocumentPage], page_count: int = 0) -> None:
        self.pages, self.page_count = pages, page_count or len(pages)
        self.lines = [line for page in pages for line in printed_lines(page)]
        self.text = "\n".join(line.text for line in self.lines)

    @cached_property
    def amounts(self) -> list[LabelledAmount]:
        return labelled_amounts(self.lines)

    @cached_property
    def is_receipt(self) -> bool:
        """Whether it states money to be paid, as a receipt or an invoice does."""
        has_payment_words = len({each.role for each in self.amounts} - {"", "other"}) > 1
        return any(
            each.role in (*TOTAL_WEIGHTS, "subtotal", "paid")
            and (each.amount.is_price or has_payment_words)
            for each in self.amounts
        )

    @cached_property
    def is_refund(self) -> bool:
        return self.has_line("refund")

    def has_line(self, term: str) -> bool:
        """Whether a line, or one column of it, matches a pattern of the vocabulary."""
        cells = (cell for line in self.lines for cell in line.text.split(COLUMN_BREAK))
        return any(find_term(term, cell) for cell in cells)

    @cached_property
    def has_several_receipts(self) -> bool:
        return has_several_receipts(self.lines)

    @cached_property
    def date_order(self) -> DateOrder | None:
        """Whether its dates have the day or the month first, if the document itself shows that."""
        return infer_date_order([self.text]) or dotted_date_order(self.text)

    @cached_property
    def usual_date_order(self) -> DateOrder | None:
        """The order of day and month that is usual with its currency or its kind of tax."""
        orders: tuple[DateOrder, ...] = ("day_first", "month_first")
        return next((order for order in orders if find_term(order, self.text)), None)


def dotted_date_order(text: str) -> DateOrder | None:
    """Return `day_first` for a text with a date such as 03.04.2024, unless it has dollars.

    Outside the countries of the dollar, the month is not put first in a date with points.
    """
    return "day_first" if DOTTED_DATE.search(text) and "$" not in text else None


def find_standard_field(field: StandardField, document: PrintedDocument) -> DerivedAnswer | None:
    """Find a field that is known by convention, such as `issuer`, `date` or `total`."""
    found = _find_standard_field(field, document)
    if not found or found.basis != "quoted":
        return found
    if document.has_several_receipts:
        return doubt(found, "There seem to be several receipts, and this is from one of them")
    value = (
        next((each.value for each in find_amounts(found.text)), 0) if field.kind == "money" else 0
    )
    if value > 0 and document.is_refund:
        return doubt(found, "It is on a refund or a credit note, so this is money paid back")
    if value and field.key == "due" and document.has_line("paid_in_full"):
        return doubt(found, "The document is marked as paid")
    return found


def _find_standard_field(field: StandardField, document: PrintedDocument) -> DerivedAnswer | None:
    key = field.key
    if field.label is not None and (labelled := _find_labelled(field, document)):
        return labelled
    if key == "date":
        return _find_date(document)
    if key == "currency":
        return find_currency(document.lines)
    if not document.is_receipt:
        return None
    if key in ("issuer", "company"):
        return _find_issuer(document)[0]
    if key == "address":
        return _find_address(document)
    if key == "payment_method":
        return _find_payment_method(document)
    return find_amount(key, document.amounts) if field.kind == "money" else None


def answer_from_receipt(question: str, pages: Sequence[DocumentPage]) -> DerivedAnswer | None:
    """Answer a question that asks only for a standard field of a receipt or invoice, or decline."""
    text = _FILLER.sub("", " ".join(re.findall(r"\w+", re.sub("['’]", "", question.lower()))))
    name = next((key for key, form in _PARAPHRASES.items() if re.fullmatch(form, text)), "")
    if not name and (named := _NAMED.fullmatch(text)):
        name = named[named.lastindex or 0]
    if not (field := standard_field(name)) or not (document := PrintedDocument(pages)).is_receipt:
        return None
    return find_standard_field(field, document)


def _find_labelled(field: StandardField, document: PrintedDocument) -> DerivedAnswer | None:
    """Find the value that follows one of a field's usual labels, on its line or below it."""
    found: dict[str, DerivedAnswer] = {}
    labels = {squeeze(each.label.text) for page in document.pages for each in page.fields}

    def is_label(text: str) -> bool:
        return squeeze(text) in labels or ":" in text or label_word_share(text) == 1

    for at, line in enumerate(document.lines):
        if not (label := compile_term(field.label or "").search(fold(line.text))):
            continue
        rest = line.text[label.end() :].lstrip(" \t.:#№")
        rival = ""
        if field.label:
            in_next_column = COLUMN_BREAK in line.text[label.end() : len(line.text) - len(rest)]
            rest = rest.partition(COLUMN_BREAK)[0]
            next_line = document.lines[at + 1] if at + 1 < len(document.lines) else None
            below = _text_below(field.label, line, next_line) if next_line else ""
            below = "" if is_label(below) and not field.value else below
            if not re.match(r"[^:]*\w[^:]*$", rest) or (in_next_column and is_label(rest)):
                rest = below
                if next_line and below:
                    own = tuple(each for each in next_line.regions if each.text == below)
                    line = replace(next_line, regions=own)
            elif in_next_column and field.kind == "text" and not field.value:
                rival = below  # the next column may be another block, with no heading
        if field.kind == "date":
            value = next((rest[d.start : d.end] for d in find_dates(rest) if d.start < 4), "")
        else:
            pattern = compile_term(field.value or r"[^:]*\w[^:]*$")
            match = (pattern.match if field.label else pattern.search)(fold(rest))
            value = rest[match.start() : match.end()] if match and not find_dates(match[0]) else ""
        if value:
            answer = DerivedAnswer(value, "quoted", (line.source(value),), "It is labelled so.")
            if line.score < MIN_OCR_SCORE:
                answer = doubt(answer, "It is hard to read")
            elif rival:
                answer = doubt(answer, f"It may be {rival}")
            found.setdefault(squeeze(value), answer)
    if len(answers := list(found.values())) > 1:
        return doubt(answers[0], f"It may be {answers[1].text}")
    return answers[0] if answers else None


def _text_below(label: str, line: PrintedLine, next_line: PrintedLine) -> str:
    """Return the text that starts under a label that is alone in its column, or ""."""
    for heading in line.regions:
        match = compile_term(label).search(fold(heading.text))
        if match and not squeeze(heading.text[match.end() :]):
            below = (r for r in next_line.regions if abs(r.box[0] - heading.box[0]) < line.height)
            return next((region.text for region in below), "")
    return ""


def _find_issuer(document: PrintedDocument) -> tuple[DerivedAnswer | None, int]:
    """Choose the issuer's name among the top lines. Also return the index of its line."""
    priced = [each.position for each in document.amounts if each.amount.has_cents]
    header = document.lines[:MAX_HEADER_LINES]
    heights = sorted(line.height for line in document.lines)
    candidates: list[tuple[float, int, str]] = []
    recipient = MAX_HEADER_LINES
    for at, line in enumerate(header):
        for column in line.text.split(COLUMN_BREAK):
            recipient = min(recipient, at) if find_term("recipient", column) else recipient
            if at in priced or not (name := _clean_name(column)):
                continue
            below = " ".join(each.text for each in header[at + 1 : at + 4])
            score = 3.0 if find_term("legal_form", name) else 1.5 * bool(find_term("trade", name))
            score += 1.5 * bool(find_term("greeting", column)) - 0.3 * at - 4 * (at >= recipient)
            score += min(1.0, line.height / heights[len(heights) // 2] - 1)
            score += 0.5 * any(find_term("address", part) for part in below.split(COLUMN_BREAK))
            score += 1.0 * (not candidates) - 5 * max(0, MIN_OCR_SCORE - line.score)
            score += bool(REGISTRATION_NUMBER.match(below.partition(")")[0] + ")"))
            score -= name.islower() + 1.5 * (at > min(priced, default=at))
            # What stands below the issuer's address is a branch or the customer.
            is_below = any(_is_address(each.text) for each in header[:at]) and bool(candidates)
            candidates.append((score - 3 * is_below, at, name))
    if not (candidates := [candidate for candidate in candidates if candidate[0] > MIN_NAME_SCORE]):
        return None, 0
    score, at, name = max(candidates, key=lambda candidate: candidate[0])
    lines, first = [header[at]], at
    legal_form = find_term("legal_form", name)
    is_tail = name[0] in "&(" or (legal_form and len(squeeze(name[: legal_form.start()])) < 3)
    for _, above, start in candidates:
        if above == at - 1 and (is_tail or start.endswith("&")) and first == at:
            name, lines, first = f"{start} {name}", [header[above], *lines], above
    regions = [r for line in lines for r in line.regions if squeeze(r.text)[:6] in squeeze(name)]
    regions = regions or list(header[at].regions)
    source = region_source(header[at].image, regions)
    answer = DerivedAnswer(name, "quoted", (source,), "It is the name at the top.")
    for other_score, other_at, other in candidates:
        if other_at not in (at, first) and other_score > score - 0.5:
            return doubt(answer, f"It may be {other}"), at
    if score < 1.2:
        return doubt(answer, "No line at the top is clearly the issuer's name"), at
    if min(region.score for region in regions) < MIN_OCR_SCORE:
        return doubt(answer, "It is hard to read"), at
    return answer, at


def _clean_name(text: str) -> str:
    """Return the business name that a phrase could be, without a greeting or number, or ""."""
    if greeting := find_term("greeting", text):
        text = text[greeting.end() :]
    name = REGISTRATION_NUMBER.sub("", text).strip(" *=-_~#!|,")
    letters = sum(character.isalpha() for character in name)
    if letters < max(2, len(name) / 3) or len(name.split()) > MAX_NAME_WORDS or find_dates(name):
        return ""
    if find_term("legal_form", name) and ":" not in name:
        return name
    return "" if find_term("not_a_name", name) or _is_address(name) else name


def _is_address(text: str) -> bool:
    is_name = find_term("legal_form", text) or find_term("trade", text)
    return bool(find_term("address", text) and re.search(r"\d|,", text) and not is_name)


def _find_address(document: PrintedDocument) -> DerivedAnswer | None:
    """Join the lines of an address that follow the issuer's name."""
    issuer, at = _find_issuer(document)
    lines: list[PrintedLine] = []
    for line in document.lines[at + 1 : at + 3 + MAX_ADDRESS_LINES] if issuer else ():
        text = line.text.split(COLUMN_BREAK)[0]
        is_other = find_term("not_a_name", text) or not re.search(r"[^\W\d]{3}", text)
        if lines and (is_other or not (_is_address(text) or lines[-1].text.endswith(","))):
            break
        if lines or (_is_address(text) and not is_other):
            lines.append(line)
    if not lines:
        return None
    text = ", ".join(line.text.split(COLUMN_BREAK)[0].strip(" ,") for line in lines)
    sources = tuple(region_source(line.image, line.regions[:1]) for line in lines)
    return DerivedAnswer(text, "quoted", sources, "It follows the issuer's name.")


def _find_date(document: PrintedDocument) -> DerivedAnswer | None:
    """Choose the date of issue: a labelled one, or one with a time, and not a due date."""
    labels = {
        field.value.box: field.label.text
        for page in document.pages
        for field in page.fields
        if field.value and len(find_dates(field.value.text)) == 1
    }
    scores: Counter[tuple[date, ...]] = Counter()
    places: dict[tuple[date, ...], tuple[str, PrintedLine]] = {}
    for line in document.lines:
        start = 0
        for found in find_dates(line.text):
            printed, after = line.text[found.start : found.end], line.text[found.end :]
            label = line.text[start : found.start].rstrip(" \t:").split(COLUMN_BREAK)[-1][-30:]
            paired = (labels.get(each.box, "") for each in line.regions if each.text == printed)
            label, start = next(filter(None, paired), label), found.end
            if not (key := tuple(found.readings)) or find_term("other_date", label):
                continue
            score = 1 + 3 * bool(find_term("issue_date", label))
            score += 2 * bool(re.search(r"\d:\d\d", label + after[:16]))
            if score > scores[key]:
                places[key] = printed, line
            scores[key] = max(scores[key], score) + (key in scores)
    if not scores:
        return _find_damaged_date(document) if document.is_receipt else None
    (key, score), *others = scores.most_common()
    printed, line = places[key]
    answer = DerivedAnswer(printed, "quoted", (line.source(printed),), "It is the date of issue.")
    if others and others[0][1] >= score - 1:
        return doubt(answer, f"It may be {places[others[0][0]][0]}")
    if not FIRST_LIKELY_YEAR <= key[0].year <= date.today().year + 1 and document.is_receipt:
        return doubt(answer, "Its year is unlikely")
    if score == 1 and not document.is_receipt:
        return doubt(answer, "It has no label")
    if min(r.score for r in line.regions if re.search(r"\d", r.text)) < MIN_OCR_SCORE:
        return doubt(answer, "It is hard to read")
    return answer


def _find_damaged_date(document: PrintedDocument) -> DerivedAnswer | None:
    """Find a date whose faint separators were missed, or were read as a 1 or a 7."""
    for line in document.lines:
        for match in DAMAGED_DATE.finditer(line.text):
            text = "/".join(match.groups())
            if any(found.readings for found in find_dates(text)):
                reason = f"It is read as {match[0]}"
                return DerivedAnswer(text, "unchecked", (line.source(match[0]),), reason)
    return None


def _find_payment_method(document: PrintedDocument) -> DerivedAnswer | None:
    for each in document.amounts:
        match = find_term("payment_methods", each.line.text)
        if match and each.role == "paid" and each.value:
            method = each.line.text[match.start() : match.end()]
            return DerivedAnswer(method, "quoted", (each.line.source(),), "It labels the payment.")
    return None
