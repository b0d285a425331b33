"""A dataset row, and parsing of the values in its cells."""

from __future__ import annotations

import datetime
import decimal
import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from openvlharness.base.errors import InputError
from openvlharness.base.text import Json, parse_python_literal, replace_surrogates

QUOTED_STRING = r"""'(?>(?:[^'\\]|\\.)*)'|"(?>(?:[^"\\]|\\.)*)\""""
NUMPY_TEXTS = re.compile(rf"\[\s*(?:(?:{QUOTED_STRING})\s*)+\]", re.DOTALL)
NUMPY_NUMBERS = re.compile(r"\[\s*-?\d[\d.]*(?:\s+-?\d[\d.]*)+\s*\]")


@dataclass(frozen=True)
class Row:
    """One example of a dataset."""

    id: str
    """An identifier that is unique within the dataset and stable between runs."""
    cells: Json
    """The row's values by column name, as JSON, including the gold answer. Stored with a run."""
    lazy_cells: dict[str, Callable[[], Any]] = field(
        default_factory=dict, repr=False, compare=False
    )
    """Loaders for large cells, such as embedded images, which are read from disk on each use."""
    folder: Path | None = field(default=None, repr=False, compare=False)
    """The directory that the row's relative paths start from."""

    def cell(self, column: str) -> Any:
        """The value in a column, or None. A lazy cell is read from disk, so this may block."""
        return self.lazy_cells[column]() if column in self.lazy_cells else self.cells.get(column)

    def text(self, column: str) -> str:
        """The value in a column as a string, which is empty if the row has no such value.

        Args:
            column: The column's name.
        """
        value = self.cell(column)
        return "" if value is None else str(value)


def require_text(row: Row, column: str) -> str:
    """A cell's stripped text. Raises `InputError` if the cell is missing or blank."""
    if not (text := row.text(column).strip()):
        raise InputError(f"row {row.id} has no '{column}'")
    return text


def row_has_value(row: Row, column: str) -> bool:
    """Whether a row's cell holds anything. A lazy cell is not read."""
    return column in row.lazy_cells or bool(parse_list_cell(row.cells.get(column)))


def invalid_cell_error(row: Row, column: str, expected: str) -> InputError:
    return InputError(f"row {row.id}: its {column} is not {expected}")


def to_json_value(value: Any) -> Any:
    """Convert a cell to a type that strict JSON can hold, except that bytes stay bytes."""
    match value:
        case str():
            return replace_surrogates(value)
        case None | bool() | bytes():
            return value
        case int():
            return value if -(2**63) <= value < 2**64 else str(value)
        case float():
            return value if math.isfinite(value) else None
        case dict():
            return {replace_surrogates(str(k)): to_json_value(v) for k, v in value.items()}
        case list() | tuple():
            return [to_json_value(item) for item in value]
        case decimal.Decimal():
            return to_json_value(float(value))
        case datetime.datetime() if value.time() == datetime.time():
            return value.date().isoformat()
    return str(value)


def contains_bytes(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(contains_bytes, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes)


def parse_literal(text: str, default: Any = None) -> Any:
    """Parse text as JSON or as a Python literal, without running it. Else return `default`."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    return parse_python_literal(text, default)


def parse_list_cell(value: Any) -> list[Any]:
    """Parse a cell that holds a list, also when written as JSON, Python or NumPy text.

    An empty cell gives no items, and any other value gives one.
    """
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, str):
        return [] if value is None else [value]
    text = value.strip()
    if text.startswith("[") and text.endswith("]"):
        if NUMPY_TEXTS.fullmatch(text):  # Python would concatenate strings without commas
            quoted = re.findall(QUOTED_STRING, text, re.DOTALL)
            return [parse_literal(item, item[1:-1]) for item in quoted]
        with_commas = re.sub(r"(?<=[\d.])\s+", ",", text) if NUMPY_NUMBERS.match(text) else text
        if isinstance(items := parse_literal(with_commas), list):
            return items
    return [value] if text else []


def format_cell(value: Any) -> str:
    """Format a cell as a person would type it: 3 for 3.0, JSON for lists, and "" for None."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value).strip()
