"""Typed answers about documents: code fills the fields, or checks those that a model filled."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Self

from openvlharness.agents.field_values import FieldReader, field_question
from openvlharness.agents.guided.close_up import answer_from_close_up
from openvlharness.agents.guided.printed import is_printed
from openvlharness.agents.schema_coercion import (
    TIME_FORMATS,
    ValueContext,
    enum_options,
    is_decimal_string,
)
from openvlharness.agents.schema_fields import SchemaField, leaf_fields, parse_schema
from openvlharness.agents.strategy import ConversationState
from openvlharness.agents.types import FormatError
from openvlharness.base.dates import find_dates, infer_date_order
from openvlharness.base.errors import MissingExtraError, RejectedError, UnavailableError
from openvlharness.base.schemas import SchemaChecker, schema_type
from openvlharness.base.text import Json, one_line
from openvlharness.documents.currencies import matching_currency
from openvlharness.documents.extraction import (
    WantedField,
    find_condition,
    find_field,
    is_same_value,
    lines_naming,
    values_of_kind,
    verify_value,
)
from openvlharness.documents.field_query import unlabelled_mention
from openvlharness.documents.line_items import ExtractedList, ListRow, find_list
from openvlharness.documents.printed_values import doubt, find_amounts
from openvlharness.documents.receipt_terms import FieldKind, find_term, name_words
from openvlharness.documents.receipts import PrintedDocument
from openvlharness.media.document import DocumentPage
from openvlharness.media.image import Image
from openvlharness.tools.document_search import DocumentSearchTool
from openvlharness.tools.ocr import TextRecognitionTool
from openvlharness.trajectory.events import AnswerDerived, ToolCall
from openvlharness.trajectory.sources import DerivedAnswer

MAX_PAGES_READ_WHOLE = 5  # a longer document is searched, unless a list is wanted
PAGES_PER_FIELD = 2
EXPECTED_FIELDS = ("issuer", "date", "total")  # a receipt without one was probably misread
FIELD_KINDS: dict[str | None, FieldKind] = {
    "boolean": "bool",
    "integer": "integer",
    "number": "number",
}


@dataclass
class DocumentExtraction:
    """The fields of one typed answer, and the pages that they are taken from or checked against.

    It records an `AnswerDerived` event for each field that it has looked at.
    """

    state: ConversationState
    checker: SchemaChecker
    fields: Sequence[SchemaField]
    is_requested: bool
    """Whether the question or the fields ask for a document's fields, whatever the input is."""
    document: PrintedDocument = field(default_factory=lambda: PrintedDocument([]))
    is_complete: bool = True
    """Whether all the text of the input was read or searched."""
    condition: str = ""
    """Why the question may not simply ask for the fields, if it may not."""

    @classmethod
    async def start(cls, state: ConversationState, schema: Json) -> Self | None:
        """Read the input's pages. Returns None if the question is not about a document's fields."""
        checker, images = SchemaChecker(schema), state.question.images or _earlier_images(state)
        fields = [f for f in leaf_fields(parse_schema(checker, schema)) if f.path or f.item]
        fields = [each for each in fields if not each.is_constant]
        if len(fields) == 1 and not (fields[0].item or field_question(fields[0], "")):
            return None  # a field such as "answer" stands for the question itself
        can_read = DocumentSearchTool.name in state.toolbox and not state.has_video
        if not (fields and images and can_read):
            return None
        keys = {standard.key for each in fields if (standard := wanted_field(each).standard)}
        is_requested = bool(find_term("documents", state.question.text)) or len(keys) > 1
        if not (is_requested or await is_printed(images[0])):
            return None
        extraction = cls(state, checker, fields, is_requested)
        await extraction._read(images)
        return extraction if is_requested or extraction.document.lines else None

    async def fill(self) -> dict[tuple[str, ...], Any]:
        """Return the JSON value of each field that the pages settle, with None for an absent one.

        The other fields need the model's judgment, or a question of their own.
        """
        if self.condition and len(self.fields) == 1 and not self.fields[0].item:
            return {}  # the question itself is asked
        found = await asyncio.to_thread(lambda: [self._find(each) for each in self.fields])
        if not (self.is_requested or any(found)):
            return {}
        values = {}
        for each, answer in zip(self.fields, found, strict=True):
            if isinstance(answer, ExtractedList):
                self._record(each.path, answer.summary)
                values[each.path] = [self._row(each, n, row) for n, row in enumerate(answer.rows)]
            elif answer or not self._needs_model(each):
                answer = answer or await self._choose(each) or self._absent(each)
                values[each.path] = self._value(each, answer, each.path)
        return values

    async def verify(self, data: Any) -> None:
        """Check each field of a model's JSON value against the pages."""
        for each in self.fields:
            value = data
            for key in each.path:
                value = value.get(key) if isinstance(value, dict) else None
            found = await asyncio.to_thread(self._find, each)
            if each.is_list:
                await asyncio.to_thread(self._verify_list, each, value or [], found)
            elif not isinstance(found, ExtractedList) and (found or not _is_judgment(each)):
                self._verify(each, value, found, each.path)

    async def _read(self, images: Sequence[Image]) -> None:
        state, chosen = self.state, list(images)
        tool = state.toolbox.get(DocumentSearchTool.name)
        is_long = len(images) > MAX_PAGES_READ_WHOLE
        has_list = any(each.is_list for each in self.fields)
        if is_long and not has_list and isinstance(tool, DocumentSearchTool):
            best = {images[0], images[-1]}  # these have the parties and the totals
            for each in self.fields:
                question = wanted_field(each).question
                result = await tool.backend.search(images, question, state.context, PAGES_PER_FIELD)
                best |= {hit.image for hit in result.hits}
                self.is_complete = all(text.complete for text in result.texts.values())
            chosen = [image for image in images if image in best]
        handles = [state.context.memory.images.handle_of(image) for image in chosen]
        calls = [ToolCall(f"read_{h}", TextRecognitionTool.name, {"image_id": h}) for h in handles]
        pages = []
        for read in await state.toolbox.with_tools((), parallel=True).run(calls, state.context):
            if not (page := read.value(DocumentPage)):
                # A run tries an outage again, but a page that breaks OCR would break it every time.
                is_outage = read.error and read.error.details.get("outage")
                cause = f"a page could not be read: {read.message.text}"
                raise UnavailableError(cause) if is_outage else RejectedError(cause)
            pages.append(page)
        self.document = await asyncio.to_thread(PrintedDocument, pages, len(images))
        # Some OCR models give no boxes, without which no value can be tied to its label.
        self.is_complete &= not any(p.unreadable or (p.text and not p.regions) for p in pages)
        names = " ".join(_names(self.fields))
        if word := find_condition(state.question.text, names, self.document):
            self.condition = f'"{word}" in the question was not checked'
        elif len({image.file for image in images}) > 1:
            self.condition = "There are several files"

    def _find(self, each: SchemaField) -> DerivedAnswer | ExtractedList | None:
        wanted = wanted_field(each)
        if each.is_list:
            name = "description" if wanted.standard else wanted.name
            columns = [*map(wanted_field, _columns(each))] if each.item else [WantedField(name)]
            return find_list(wanted.name or "items", columns, self.document)
        if (found := find_field(wanted, self.document)) or len(each.path) == 1:
            return found
        found = find_field(wanted_field(replace(each, path=each.path[-1:])), self.document)
        return found and doubt(found, f"It may not belong to the {name_words(each.path[-2])}")

    def _needs_model(self, each: SchemaField) -> bool:
        """Whether a field that code did not find is asked of the model, and not left empty."""
        if not each.variants or not self.document.lines:
            return False
        is_compulsory = each.required and not each.nullable and not wanted_field(each).standard
        return _is_judgment(each) or is_compulsory

    async def _choose(self, each: SchemaField) -> DerivedAnswer | None:
        """Take a value from a line that names the field. The model chooses if there are several."""
        wanted = wanted_field(each)
        lines = [] if wanted.standard or each.is_list else lines_naming(wanted, self.document)
        candidates = {
            text: line for line in lines for text in values_of_kind(line.text, wanted.kind)
        }
        if len(candidates) == 1:
            ((text, line),) = candidates.items()
            return DerivedAnswer(text, "unchecked", (line.source(),), "Its line only mentions it")
        if not candidates and not (lines and wanted.kind == "text"):
            return None
        line = next(iter(candidates.values()), lines[0])
        page = next(page for page in self.document.pages if page.image is line.image)
        try:
            chosen = await answer_from_close_up(self.state, wanted.question, page, line.regions[0])
        except MissingExtraError:  # no model is installed
            chosen = None
        if chosen and wanted.kind != "text":
            values = [
                text for text in values_of_kind(chosen.text, wanted.kind) if text in candidates
            ]
            chosen = replace(chosen, text=values[0]) if len(values) == 1 else None
        reason = "The page names it, but no value could be chosen"
        return chosen or DerivedAnswer("", "unchecked", (line.source(),), reason)

    def _absent(self, each: SchemaField) -> DerivedAnswer:
        wanted = wanted_field(each)
        is_expected = wanted.standard and wanted.standard.key in (*EXPECTED_FIELDS, "items")
        if not self.is_complete:
            return DerivedAnswer("", "unchecked", (), "Not found, but some text could not be read")
        if is_expected and self.document.is_receipt:
            return DerivedAnswer("", "unchecked", (), "Not found")
        if lines_naming(wanted, self.document):
            return DerivedAnswer("", "unchecked", (), "The page names it, but no value was found")
        words = () if wanted.standard else wanted.name.split()
        if word := unlabelled_mention(words, self.document.pages):
            return DerivedAnswer("", "unchecked", (), f'Not found, but the page mentions "{word}"')
        return DerivedAnswer("", "not_found", (), f"No {wanted.name or 'list'} is printed.")

    def _row(self, each: SchemaField, number: int, row: ListRow) -> Any:
        path = (*each.path, str(number))
        if not each.item:
            answer = next(iter(row.values()), None)
            return answer and self._value(replace(each, is_list=False), answer, path)
        record = {}
        for column in _columns(each):
            absent = DerivedAnswer("", "not_found", (), "It is not on that line.")
            answer = row.get(wanted_field(column).name, absent)
            value = self._value(column, answer, (*path, *column.path))
            if value is not None or column.nullable:
                record[column.path[0]] = value
        return record

    def _value(self, each: SchemaField, answer: DerivedAnswer, path: tuple[str, ...]) -> Any:
        """Convert a printed text to the field's type, and record what the value rests on."""
        value: Any = [] if each.is_list and each.required and not each.nullable else None
        if answer.text:
            text, answer = self._normalize(each, answer)
            where = ValueContext(True, self.document.date_order, path)
            reader = FieldReader(self.checker, field_question(each, ""), where)
            try:
                value = reader.value(text, each.variants, optional=False)
                if any(map(is_decimal_string, each.variants)) and text == f"{value}.00":
                    value = text  # a `Decimal` keeps its cents
            except FormatError:
                reason = f"{one_line(answer.text, 80)!r} does not fit the field's type"
                answer = replace(doubt(answer, reason), text="")
        self._record(path, answer)
        return value

    def _normalize(self, each: SchemaField, answer: DerivedAnswer) -> tuple[str, DerivedAnswer]:
        """Rewrite a printed amount as a plain number, and a date as ISO, noting any ambiguity.

        A currency is rewritten as the schema's choices spell it.
        """
        wanted = wanted_field(each)
        if wanted.standard and wanted.standard.key == "currency":
            options = [str(option) for v in each.variants for option in enum_options(v)]
            return matching_currency(answer.text, options), answer
        kind, amounts = wanted.kind, find_amounts(answer.text)
        if len(amounts) == 1 and (kind == "money" or (kind == "number" and amounts[0].has_cents)):
            return format(amounts[0].value, "f"), answer
        if kind != "date" or len(dates := find_dates(answer.text)) != 1 or not dates[0].readings:
            return answer.text, answer
        described = infer_date_order([wanted_field(each).description, self.state.question.text])
        usual = self.document.usual_date_order
        answer = replace(answer, usual_date_order=usual)
        if not (day := dates[0].resolve(self.document.date_order or described)):
            day = dates[0].resolve(usual) or dates[0].readings[0]
            reason = f"{answer.text} may be {' or '.join(map(str, dates[0].readings))}"
            if answer.basis != "unchecked":
                answer = replace(doubt(answer, reason), ambiguous=True)
        return answer.text.replace(answer.text[dates[0].start : dates[0].end], str(day)), answer

    def _verify(
        self, each: SchemaField, value: Any, found: DerivedAnswer | None, path: tuple[str, ...]
    ) -> None:
        wanted, value = wanted_field(each), _comparable(each, value)
        answer = verify_value(value, wanted, found, self.document)
        is_list_item = len(path) != len(each.path)
        if value is None and answer.basis == "not_found" and not (found or is_list_item):
            answer = self._absent(each)
        elif value is not None and wanted.kind == "date" and answer.sources:
            text, answer = self._normalize(each, answer)
            if answer.basis != "unchecked" and not is_same_value(value, text, "date"):
                answer = doubt(answer, f"The page has {text}")  # the model swapped day and month
        self._record(path, answer)

    def _verify_list(
        self, each: SchemaField, items: list[Any], found: DerivedAnswer | ExtractedList | None
    ) -> None:
        """Check each item against the printed row that is most like it."""
        rows = list(found.rows) if isinstance(found, ExtractedList) else []
        if isinstance(found, ExtractedList) and found.summary.basis == "unchecked":
            self._record(each.path, found.summary)
        elif isinstance(found, ExtractedList) and len(rows) != len(items):
            self._record(each.path, doubt(found.summary, f"The page has {len(rows)} of them"))
        elif not items:
            self._record(each.path, self._absent(each))
        for number, item in enumerate(items):
            path = (*each.path, str(number))
            if not each.item:
                cells = [cell for row in rows for cell in row.values()]
                same = (c for c in cells if is_same_value(item, c.text, wanted_field(each).kind))
                self._verify(replace(each, is_list=False), item, next(same, None), path)
            elif isinstance(item, dict):
                values = [(column, item.get(column.path[0])) for column in _columns(each)]
                row = max(rows, key=lambda row: _agreement(values, row), default={})
                row = rows.pop(rows.index(row)) if _agreement(values, row) else {}
                for column, value in values:
                    cell = row.get(wanted_field(column).name)
                    self._verify(column, value, cell, (*path, *column.path))

    def _record(self, path: tuple[str, ...], answer: DerivedAnswer) -> None:
        if self.condition and (answer.basis != "unchecked" or answer.ambiguous):
            answer = replace(doubt(answer, self.condition), ambiguous=False)
        self.state.context.record(AnswerDerived(answer, ".".join(path)))


def wanted_field(each: SchemaField) -> WantedField:
    """Describe a schema's field in the terms of the document solvers."""
    kind = FIELD_KINDS.get(schema_type(each.schema), "text")
    if each.schema.get("format") in TIME_FORMATS[:2]:
        kind = "date"
    elif each.schema.get("format") in ("decimal", "money"):
        kind = "money" if each.schema["format"] == "money" else "number"
    description = str(each.schema.get("description", "")).strip(" .")
    nullable = each.nullable or not each.required
    wanted = WantedField(name_words(" ".join(each.path)), kind, description, nullable)
    is_money = kind == "number" and wanted.standard and wanted.standard.kind == "money"
    return replace(wanted, kind="money") if is_money else wanted


def _is_judgment(each: SchemaField) -> bool:
    """Whether a field's value need not be printed: a choice, a yes or no, a count or a summary."""
    wanted = wanted_field(each)
    is_open = find_term("judgments", wanted.name) or wanted.description.endswith("?")
    is_open = is_open or not field_question(each, "")
    return (
        bool(is_open or wanted.kind == "bool" or enum_options(each.schema)) and not wanted.standard
    )


def _columns(each: SchemaField) -> list[SchemaField]:
    parts = each.item.fields.values() if each.item else ()
    return [part for part in parts if isinstance(part, SchemaField) and not part.is_list]


def _names(fields: Sequence[SchemaField]) -> Iterator[str]:
    for each in fields:
        yield f"{wanted_field(each).name} {wanted_field(each).description}"
        yield from _names(_columns(each))


def _comparable(each: SchemaField, value: Any) -> Any:
    """Return a JSON value as the page may have it: a decimal as a number, and "" as None."""
    if isinstance(value, str) and any(map(is_decimal_string, each.variants)):
        return float(Decimal(value))
    return None if value == "" else value


def _agreement(values: Sequence[tuple[SchemaField, Any]], row: ListRow) -> int:
    """Count the values of an item that a printed row has too."""
    cells = ((wanted_field(column), _comparable(column, value)) for column, value in values)
    return sum(
        wanted.name in row and is_same_value(value, row[wanted.name].text, wanted.kind)
        for wanted, value in cells
    )


def _earlier_images(state: ConversationState) -> list[Image]:
    """Return the images of the latest turn that had any."""
    turns = [message.image_parts for message in state.messages if message.image_parts]
    return [part.image for part in turns[-1]] if turns else []
