"""One row of a data set, light enough that all of them can be held at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from openvlharness.base.errors import InputError
from openvlharness.base.text import Json


@dataclass(frozen=True)
class Row:
    """`cells` are the data set's own columns as JSON, gold answer included; a run stores them.

    Large cells, such as embedded images, are in `heavy` and are read each time they are wanted.
    Relative paths start at `folder`.
    """

    id: str
    cells: Json
    heavy: Mapping[str, Callable[[], Any]] = field(default_factory=dict, repr=False, compare=False)
    folder: Path | None = field(default=None, repr=False, compare=False)

    def cell(self, column: str) -> Any:
        """None if it is absent. A heavy cell is read from disk, so ask off the event loop."""
        return self.heavy[column]() if column in self.heavy else self.cells.get(column)

    def text(self, column: str) -> str:
        value = self.cell(column)
        return "" if value is None else str(value)


def required(row: Row, column: str) -> str:
    if not (text := row.text(column).strip()):
        raise InputError(f"row {row.id} has no '{column}'")
    return text


def unusable(row: Row, column: str, expected: str) -> InputError:
    return InputError(f"row {row.id}: its {column} is not {expected}")
