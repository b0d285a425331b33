"""The rows of an extraction: typed values, what needs checking, and the files that hold them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from decimal import Decimal
from typing import IO, Any

from openvlharness.agents.extraction import wanted_field
from openvlharness.agents.schema_coercion import with_floats
from openvlharness.agents.schema_fields import SchemaField, SchemaRecord
from openvlharness.api.extracted_row import ExtractedRow
from openvlharness.base.dates import DateOrder, PrintedDate, find_dates
from openvlharness.base.text import Json, one_line, to_json
from openvlharness.documents.receipts import dotted_date_order
from openvlharness.evaluation.export import write_safe_csv
from openvlharness.evaluation.store import RowResult
from openvlharness.evaluation.xlsx import SheetCell, write_workbook
from openvlharness.trajectory.sources import DerivedAnswer, Source

TABLE_SUFFIXES = (".csv", ".xlsx", ".jsonl")
MIN_DATE_ORDER_SHARE = 0.9  # so that one misread date does not unsettle a large folder
CENT = Decimal("0.01")


def build_row(result: RowResult, record: SchemaRecord) -> ExtractedRow:
    """Turn a run's stored result into a row."""
    if result.failed:
        return ExtractedRow(
            result.id, typed_value(record, None), error=result.error or result.status
        )
    fields = {path: _field_from_json(stored) for path, stored in result.fields.items()}
    doubts: dict[str, str] = {}
    for path, each in fields.items():
        why = each.explanation.rstrip(".") or "The model said so"
        is_repeat = any(path.startswith(f"{outer}.") and doubts[outer] == why for outer in doubts)
        if each.basis == "unchecked" and not is_repeat:
            doubts[path] = one_line(why, 200)
    if result.basis == "not_found":
        doubts[""] = "None of the fields was found"
    return ExtractedRow(result.id, typed_value(record, result.value), fields, doubts)


def without_doubtful_values(row: ExtractedRow) -> ExtractedRow:
    """Return a row in which each value that needs a look is None."""
    values = row.values
    for path in sorted(filter(None, row.doubts), reverse=True):  # an item before its list
        values = _with_value(values, path, None)
    return replace(row, values=values)


def _field_from_json(stored: Json) -> DerivedAnswer:
    sources = (
        Source(**each | {"box": each["box"] and tuple(each["box"])}) for each in stored["sources"]
    )
    fields: Json = {"text": "", **stored, "sources": tuple(sources)}
    return DerivedAnswer(**fields)


def typed_value(part: SchemaField | SchemaRecord, value: Any) -> Any:
    """Convert a JSON value's dates and amounts, and give each of its records every field."""
    if isinstance(part, SchemaRecord):
        given = value if isinstance(value, dict) else {}
        return {name: typed_value(each, given.get(name)) for name, each in part.fields.items()}
    if part.is_list:
        item_part = part.item or replace(part, is_list=False)
        return [typed_value(item_part, item) for item in value or ()]
    with suppress(ValueError, TypeError, ArithmeticError):  # None, or another type of a union
        if part.schema.get("format") == "date":
            return date.fromisoformat(value)
        if wanted_field(part).kind == "money":
            amount = Decimal(str(value))
            return amount.quantize(CENT) if amount == amount.quantize(CENT) else amount
    return value


def settle_dates(rows: Sequence[ExtractedRow]) -> list[ExtractedRow]:
    """Read dates such as 03/04/2024 in the order that the other files' dates show.

    A file whose currency suggests an order takes no evidence from those that suggest the other.
    """
    votes: Counter[tuple[DateOrder | None, DateOrder]] = Counter()
    for row in rows:
        for _, each, printed, day in _numeric_dates(row):
            # 03.04.2024 is read day first for its points, which says nothing about 03/04/2024.
            is_by_convention = len(printed.readings) == 2 and dotted_date_order(each.text)
            if each.basis != "unchecked" and not is_by_convention:
                order: DateOrder = "day_first" if day == printed.day_first else "month_first"
                votes[each.usual_date_order, order] += 1
    return [_settle_row(row, votes) for row in rows]


def _settle_row(
    row: ExtractedRow, votes: Counter[tuple[DateOrder | None, DateOrder]]
) -> ExtractedRow:
    for path, each, printed, _ in list(_numeric_dates(row)):
        orders: Counter[DateOrder] = Counter()
        for (usual, order), count in votes.items():
            if each.ambiguous and len({usual, each.usual_date_order} - {None}) < 2:
                orders[order] += count
        for order in (o for o in orders if orders[o] >= MIN_DATE_ORDER_SHARE * orders.total()):
            why = f"The other files have the {order.replace('_', ' ')}."
            settled = replace(each, basis="quoted", explanation=why, ambiguous=False)
            row = replace(
                row,
                values=_with_value(row.values, path, printed.resolve(order)),
                fields={**row.fields, path: settled},
                doubts={key: reason for key, reason in row.doubts.items() if key != path},
            )
    return row


def _numeric_dates(row: ExtractedRow) -> Iterator[tuple[str, DerivedAnswer, PrintedDate, date]]:
    """Yield the dates whose reading depends on the order: path, field, printed form and value."""
    for path, value in _flatten(row.values, into_lists=True):
        if isinstance(value, date) and (each := row.fields.get(path)):
            dates = [d for d in find_dates(each.text) if d.day_first != d.month_first]
            yield from ((path, each, printed, value) for printed in dates[:1])


def _with_value(values: Any, path: str, new: object) -> Any:
    """Return a copy of nested values with the one at a dotted path replaced."""
    if not path or not isinstance(values, dict | list):
        return values if path else new
    copy: Any = values.copy()
    for key in values if isinstance(values, dict) else range(len(values)):
        if f"{path}.".startswith(f"{key}."):  # a name, such as "No.", may have a point itself
            copy[key] = _with_value(copy[key], path[len(f"{key}.") :], new)
    return copy


def _flatten(value: Any, path: str = "", *, into_lists: bool = False) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of a value by their dotted paths."""
    if not isinstance(value, dict) and not (into_lists and isinstance(value, list)):
        yield path, value
        return
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _flatten(child, f"{path}.{key}" if path else str(key), into_lists=into_lists)


def write_rows(
    file: IO[bytes], suffix: str, rows: Sequence[ExtractedRow], *, sources: bool = False
) -> None:
    """Write rows as `.csv`, `.xlsx` or `.jsonl`, with each field's sources if they are wanted.

    A list is JSON in its cell. In a workbook, a list of records also gets a sheet of its own.
    """
    records = [{"file": row.file, **row.values, "check": row.check} for row in rows]
    for row, record in zip(rows, records, strict=True) if sources else ():
        places = [(path, s) for path, each in row.fields.items() for s in each.sources[:1]]
        record["sources"] = [{"field": path, **source.as_json()} for path, source in places]
    if suffix == ".jsonl":
        file.writelines(to_json(with_floats(record)) + b"\n" for record in records)
    elif suffix == ".csv":
        write_safe_csv(file, ([*map(cell_text, row)] for row in _to_table(records)), ",")
    else:
        lists: dict[str, list[Json]] = {}
        for record in records:
            for path, value in _flatten(record):
                for item in value if isinstance(value, list) else ():
                    if isinstance(item, dict):
                        lists.setdefault(path, []).append({**item, "file": record["file"]})
        sheets = [("files", records), *lists.items()]
        write_workbook(file, [(name, _to_table(each)) for name, each in sheets])


def _to_table(records: Sequence[Json]) -> Iterator[list[SheetCell]]:
    """Yield a header and a row for each record. The first column is `file`."""
    flat = [{"file": None} | dict(_flatten(record)) for record in records]
    # An object whose keys the schema leaves open can have other ones in each record.
    names = dict.fromkeys(name for record in flat for name in record)
    columns = sorted(names, key=lambda name: (name == "sources", name == "check"))
    if flat:
        yield [*columns]
    for record in flat:
        cells = map(record.get, columns)
        yield [_list_cell(cell) if isinstance(cell, list) else cell for cell in cells]


def _list_cell(items: list[Any]) -> str | None:
    return to_json(with_floats(items)).decode() if items else None


def cell_text(cell: SheetCell) -> str:
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float | Decimal):
        return format(Decimal(str(cell)), "f")
    return "" if cell is None else str(cell)
