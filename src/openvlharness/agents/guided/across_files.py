"""Adding up or comparing one field of several files: "What is the total of these receipts?"."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal
from itertools import combinations
from pathlib import PurePath
from typing import Literal

from openvlharness.base.dates import find_dates
from openvlharness.base.numerals import NUMBER_WORDS
from openvlharness.base.units import Unit
from openvlharness.documents.currencies import possible_codes
from openvlharness.documents.field_query import answer_from_fields
from openvlharness.documents.item_query import ItemQuery, ReceiptItems
from openvlharness.documents.labels import content_terms
from openvlharness.documents.printed_values import find_amounts, squeeze
from openvlharness.documents.receipt_terms import StandardField, standard_field
from openvlharness.documents.receipts import PrintedDocument, find_standard_field
from openvlharness.media.document import DocumentPage
from openvlharness.trajectory.sources import DerivedAnswer

Operation = Literal["sum", "average", "difference", "max", "min"]

# Not "paid" and "change": the cash that was handed over is not what was spent.
RECEIPT_FIELDS = ("total", "spent", "due", "subtotal", "tax", "tip", "discount", "shipping", "date")
# These may also mean a column of line items.
VAGUE_NAMES = ("amount", "amounts", "cost", "costs", "sum", "sums", "price", "prices")
FILE_COUNTS = {**NUMBER_WORDS, "both": 2}

FILES = re.compile(
    r"\b(?:(?P<all>all|both) (?:of )?)?(?:(?P<these>these|those) |the |my |our )?"
    rf"(?:(?P<count>\d{{1,4}}|{'|'.join(NUMBER_WORDS)}) )?"
    r"(?P<noun>receipts|invoices|bills|files|documents|forms|pdfs|scans|images|photos|pictures)\b"
    r"|\b(?:(?P<both>both)|all) of (?:them|these)\b"
    r"|(?P<named>(?:the image )+(?:and|or) the image)"  # what `resolve_scope` leaves of file names
)
_OF_FILES = r"(?:of|on|in|for|across|from|among|between|over) FILES"
_TOGETHER = r"(?:in total|in all|altogether|together|combined|overall)"
_ALL = rf"(?:(?:{_TOGETHER} )?{_OF_FILES}(?: {_TOGETHER})?|{_TOGETHER})"
_WHAT = r"(?:(?:what|how much) (?:is|was)|whats|give me|tell me|find|calculate|compute) the"
_WHICH = r"which(?: (?P<one>receipt|invoice|bill|file|document|form|one)| of FILES)?"
_FIELD = r"(?P<field>[a-z]+(?: [a-z]+){0,2}?)"
_EXTREME = r"(?:(?P<max>highe|large|bigge|greate)|lowe|smalle)(?:st|r)"
# Each wording, with its operation. A `min` is a `max` if the group of that name matches.
FORMS: dict[str, Operation] = {
    rf"{_WHAT} (?:grand |combined |overall )?(?:total|sum) of FILES(?: {_TOGETHER})?": "sum",
    rf"(?:{_WHAT} (?:sum|total) of|add up|sum(?: up)?)(?: all)?(?: the)? {_FIELD}"
    rf"(?:(?<=s)| {_ALL})": "sum",
    rf"{_WHAT} combined {_FIELD}(?: {_ALL})?": "sum",
    rf"{_WHAT} (?:overall )?(?P<field>total(?: [a-z]+){{0,2}}?) {_ALL}": "sum",
    r"(?:add up|sum(?: up)?) FILES|(?:what|how much) do FILES (?:add up|come) to": "sum",
    rf"how much (?:are|were) FILES {_TOGETHER}": "sum",
    rf"{_WHAT} (?:total|sum) of FILES (?P<net>(?:before|excluding|without) (?:tax|vat|gst))": "sum",
    r"how much(?: money| (?P<field>tax|vat|gst))? "
    rf"(?P<spent>(?:did|have) (?:i|we) (?:spend|spent|pay|paid)|was (?:spent|paid|charged))"
    rf" {_ALL}": "sum",
    rf"how much (?:is|was|were) (?:the )?{_FIELD} {_ALL}": "sum",
    rf"(?:how much|what) did (?:the )?{_FIELD} cost {_ALL}": "sum",
    r"(?:how much|what) (?:did|have) (?:i|we) (?P<kind>spen[dt] on|pa(?:y|id) for) "
    rf"(?:the )?{_FIELD} {_ALL}": "sum",
    rf"{_WHAT} (?:average|mean) (?:of the )?{_FIELD} {_OF_FILES}": "average",
    rf"{_WHAT} (?:average|mean) (?:total|of FILES|of the totals)": "average",
    rf"{_WHAT} difference (?:between|in) (?:the )?{_FIELD}"
    rf"(?:(?<=totals)| {_OF_FILES})": "difference",
    rf"{_WHAT} {_EXTREME} (?:total|{_FIELD} {_OF_FILES})": "min",
    rf"{_WHICH} (?:has|had|shows) the {_EXTREME} {_FIELD}(?: FILES)?": "min",
    rf"{_WHICH} (?:has|had) (?:the )?(?:(?P<max>most|more)|least|less)"
    r" (?P<field>tax|vat|gst)": "min",
    rf"{_WHICH} (?:is|was) (?:the )?(?:(?P<max>(?:most|more) expensive)|cheape(?:st|r))"
    r"(?: FILES)?": "min",
    rf"{_WHICH} (?:is|was) (?:the )?(?P<date>(?P<max>latest|newest|(?:most|more) recent)"
    r"|earliest|oldest)(?: FILES)?": "min",
}


@dataclass(frozen=True, kw_only=True)
class AcrossFilesQuery:
    """A question that applies one operation to the same field of every file."""

    operation: Operation
    field: StandardField | str
    """A receipt's usual field, or else the words of a label or of a line item."""
    may_be_category: bool
    """Whether the words may also cover items with other names, as "coffee" covers a latte."""
    asks_which: bool
    """Whether the answer is the file, and not its value."""
    is_named: bool
    """Whether the question names the files."""
    noun: str
    """What it calls them, such as "invoice", if that might mean only some of them."""

    @classmethod
    def parse(cls, question: str, file_count: int) -> AcrossFilesQuery | None:
        """Parse a question about some files. Returns None unless every word is accounted for."""
        words = re.findall(r"[^\s,?!.]+", re.sub("['’]", "", question.lower()))
        text = re.sub(r"^(?:please |can you |could you )+| please$", "", " ".join(words))
        files = FILES.search(text)
        if file_count < 2 or (files and _stated_count(files) not in (None, file_count)):
            return None
        text = FILES.sub("FILES", text, count=1)
        if not (match := next(filter(None, (re.fullmatch(form, text) for form in FORMS)), None)):
            return None
        parts, operation = match.groupdict(), FORMS[match.re.pattern]
        asks_which = text.startswith("which")
        implied = next((name for name in ("date", "net", "spent") if parts.get(name)), "total")
        field = _parse_field(parts.get("field") or implied)
        is_date = isinstance(field, StandardField) and field.kind == "date"
        if not field or (is_date and not asks_which):
            return None
        if operation == "difference" and file_count != 2:
            return None
        # "Which is the cheapest?" may be about the items on them.
        if asks_which and not (files or parts["one"] not in (None, "one") or parts.get("field")):
            return None
        noun = files["noun"] if files and not (files["these"] or _stated_count(files)) else ""
        return cls(
            operation="max" if parts.get("max") else operation,
            field=field,
            may_be_category=bool(parts.get("kind")) and isinstance(field, str),
            asks_which=asks_which,
            is_named=bool(files and files["named"]),
            noun=(noun or ("" if files else parts.get("one")) or "").removesuffix("s"),
        )


def _stated_count(files: re.Match[str]) -> int | None:
    if files["named"]:
        return files["named"].count("image")
    word = files["count"] or files["both"] or files["all"] or ""
    return int(word) if word.isdigit() else FILE_COUNTS.get(word)


def _parse_field(name: str) -> StandardField | str | None:
    """Return the field that some words name, or None if they may mean something else."""
    bare = name.removeprefix("total ")
    spellings = (name, name.removesuffix("s"), bare, bare.removesuffix("s"))
    if name in VAGUE_NAMES:
        return None
    if standard := next(filter(None, map(standard_field, spellings)), None):
        return standard if standard.key in RECEIPT_FIELDS else None
    return None if bare in VAGUE_NAMES else name


@dataclass(frozen=True)
class FileValue:
    """The value of the field in one file."""

    name: str
    printed: DerivedAnswer
    value: Decimal
    """The amount, or for a date, its ordinal."""
    currencies: frozenset[Unit]
    """The currency that is printed with it, or else all those in its file."""
    doubt: str
    is_item: bool = False
    """Whether it is the cost of a line item, and not the value of a label."""
    codes: frozenset[str] = frozenset()
    """The ISO codes that its file suggests for its currency's symbol."""

    @property
    def description(self) -> str:
        is_unsigned = self.value < 0 < find_amounts(self.printed.text)[0].value
        return f"{'minus ' * is_unsigned}{self.printed.text} ({self.name})"


def answer_across_files(
    query: AcrossFilesQuery, documents: Mapping[str, PrintedDocument], doubt: str = ""
) -> DerivedAnswer | None:
    """Compute a query over the documents, by file. Returns None if fewer than two have the field.

    The answer is `measured` only if every file's value is checked, all are comparable, and the
    caller has no `doubt` that these are all the files.
    """
    found = {file: _read_value(query.field, file, each) for file, each in documents.items()}
    if len(values := [value for value in found.values() if value]) < 2:
        return None
    doubts = [
        doubt,
        *(f"none was found in {PurePath(file).name}" for file in found if not found[file]),
        *(f"in {each.name}: {each.doubt}" for each in values if each.doubt),
        _comparison_doubt(query, values, list(documents.values())),
    ]
    listed = ", ".join(each.description for each in values)
    values.sort(key=lambda each: not each.doubt)  # their sources are the ones to look at
    best = (max if query.operation == "max" else min)(each.value for each in values)
    if query.operation in ("max", "min"):
        values.sort(key=lambda each: each.value != best)
    printed = {currency.codes for each in values for currency in each.currencies}
    hinted = {each.codes for each in values if each.codes}
    are_different = any(not a & b for a, b in (*combinations(printed, 2), *combinations(hinted, 2)))
    if not are_different and len(codes := sorted(frozenset().union(*hinted))) > 1:
        doubts.append(f"they may be in different currencies: {', '.join(codes)}")
    if are_different:
        text, doubts = listed, [*doubts, "they are in different currencies"]
    elif query.asks_which:
        text = " and ".join(each.name for each in values if each.value == best)
    elif query.operation in ("max", "min"):
        text = values[0].printed.text
    else:
        text = _with_currency(_calculate(query.operation, [each.value for each in values]), values)
    sources = tuple(source for each in values for source in each.printed.sources)
    explanation = f"It is the {query.operation} of {listed}"
    if reasons := "; ".join(filter(None, doubts)):
        return DerivedAnswer(text, "unchecked", sources, f"{explanation}; but {reasons}")
    return DerivedAnswer(text, "measured", sources, explanation)


def _read_value(
    field: StandardField | str, file: str, document: PrintedDocument
) -> FileValue | None:
    item = _find_item(field, document)
    if not (printed := item or _find_field(field, document)):
        return None
    doubt = "" if printed.basis == "quoted" else printed.explanation
    if len(document.pages) < document.page_count:
        doubt = "only some of its pages were given"
    elif sum(_has_field(field, page) for page in document.pages) > 1:
        doubt = "it is on several pages, which may be separate documents"
    name = PurePath(file).name
    if isinstance(field, StandardField) and field.kind == "date":
        (found,) = find_dates(printed.text)
        if not (day := found.resolve(document.date_order)):
            day, doubt = found.readings[0], f"{printed.text} may have the day or the month first"
        return FileValue(name, printed, Decimal(day.toordinal()), frozenset(), doubt)
    if [amount.text for amount in find_amounts(printed.text)] != [printed.text]:
        return None  # a word beside it, as in "$900 a week", may make it another quantity
    (amount,) = find_amounts(printed.text)
    if re.search(r"(?<![\d.,])\d+\.\d{3}(?![.,]?\d)", amount.text):
        doubt = f"the point in {amount.text} may or may not separate thousands"
    in_file = (each for line in document.lines for each in find_amounts(line.text))
    is_money = isinstance(field, StandardField) or item is not None
    amounts = in_file if is_money and not amount.currency else [amount]
    currencies = frozenset(each.currency for each in amounts if each.currency)
    if any(currency.size != 1 for currency in currencies):
        doubt = "it has amounts in cents or pence"
    value = -abs(amount.value) if is_money and document.is_refund else amount.value
    codes = frozenset(code for each in currencies for code in possible_codes(each, document.lines))
    return FileValue(name, printed, value, currencies, doubt, is_item=bool(item), codes=codes)


def _find_item(field: StandardField | str, document: PrintedDocument) -> DerivedAnswer | None:
    if isinstance(field, StandardField):
        return None
    query = ItemQuery("cost", field.removeprefix("total "), is_purchase=True)
    return ReceiptItems(document).answer(query) if content_terms(query.name) else None


def _find_field(field: StandardField | str, document: PrintedDocument) -> DerivedAnswer | None:
    if isinstance(field, StandardField):
        return find_standard_field(field, document) if document.is_receipt else None
    labels = (field, field.removeprefix("total "))
    answers = (answer_from_fields(label, document.pages) for label in labels)
    return next((each for each in answers if each and each.basis == "quoted"), None)


def _has_field(field: StandardField | str, page: DocumentPage) -> bool:
    document = PrintedDocument([page])
    return bool(_find_item(field, document) or _find_field(field, document))


def _comparison_doubt(
    query: AcrossFilesQuery, values: list[FileValue], documents: list[PrintedDocument]
) -> str:
    """Say why the files' values may not belong together, or return ""."""
    if len({squeeze(each.text) for each in documents}) < len(documents):
        return "two of the files have the same text"
    is_invoice = {bool(re.search(r"(?im)^invoice\b|\tinvoice\b", each.text)) for each in documents}
    if query.noun in ("receipt", "invoice", "bill") and len(is_invoice) > 1:
        return "only some of the files are invoices, and all were included"
    if 0 < len(bare := [each.name for each in values if not each.currencies]) < len(values):
        return f"no currency is printed in {', '.join(bare)}"
    if query.may_be_category:
        return f"only lines that say '{query.field}' were included"
    if isinstance(query.field, StandardField) or all(each.is_item for each in values):
        return ""
    labels = {
        squeeze((each.printed.sources[0].quote or "").replace(each.printed.text, ""))
        for each in values
    }
    return "their labels differ" if len(labels) > 1 else ""


def _calculate(operation: Operation, numbers: list[Decimal]) -> Decimal:
    if operation == "difference":
        return max(numbers) - min(numbers)
    total = sum(numbers, Decimal(0))
    if operation == "sum":
        return total
    return (total / len(numbers)).quantize(Decimal("0.01"), ROUND_HALF_UP)


def _with_currency(number: Decimal, values: list[FileValue]) -> str:
    """Write an amount, with a currency only if one covers those of every file, as "$" does USD."""
    units = {unit for each in values for unit in each.currencies}
    unit = next((u for u in units if all(other.codes <= u.codes for other in units)), None)
    if not (unit and all(each.currencies for each in values)):
        return f"{number:f}"
    sign = "-" if number < 0 else ""
    return f"{number:f} {unit.name}" if unit.name.isalpha() else f"{sign}{unit.name}{abs(number):f}"
