"""What the nine tasks have in common: fixed splits, a team of their own and no visual tools."""

from __future__ import annotations

import asyncio
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any, ClassVar

from openvlharness.base.errors import InputError
from openvlharness.base.text import Json, well_formed
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables.reader import read_table
from openvlharness.benchmarks.text.sources import Source
from openvlharness.config.section import Section


class TaskSettings(Section):
    folder: str | None = None


class Task(Benchmark):
    """`id_columns` are tried in order for a row's id."""

    split = "test"
    heavy: Sequence[str] = ()
    source: ClassVar[Source]
    id_columns: ClassVar[Sequence[str]] = ("id",)

    Settings: ClassVar[type[Section]] = TaskSettings

    @property
    def defaults(self) -> Json:
        return {"team": {"topology": "single", "roles": self.name}, "capabilities": {"tools": {}}}

    def splits(self, rows: Sequence[Row]) -> Mapping[str, Sequence[str]]:
        """Without the ids that `rows` lacks, as a part of the data or one category does."""
        listed = json.loads((files(__package__) / "splits" / f"{self.name}.json").read_bytes())
        present = {row.id for row in rows}
        return {split: [each for each in ids if each in present] for split, ids in listed.items()}

    def id_of(self, row: Row) -> str:
        return next(filter(None, map(row.text, self.id_columns)), "")

    def adopt(self, row: Row, position: int) -> Row:
        return replace(row, id=self.id_of(row) or str(position))

    def identified(self, rows: Iterable[Row]) -> list[Row]:
        """With their ids. Of rows that share one, the first stays."""
        by_id: dict[str, Row] = {}
        for position, row in enumerate(rows):
            adopted = self.adopt(row, position)
            by_id.setdefault(adopted.id, adopted)
        return list(by_id.values())

    async def files(self, resources: Resources) -> list[Path]:
        return await self.source.files(self.name, self.settings.folder, resources)

    async def table(self, resources: Resources, **options: Any) -> list[Row]:
        """The rows of all the task's files. `options` are those of `read_table`."""
        paths = await self.files(resources)
        return await asyncio.to_thread(
            lambda: [row for path in paths for row in read_table(path, self.heavy, **options)]
        )


def hashed_id(task: str, text: str) -> str:
    digest = hashlib.md5(well_formed(text).strip().encode(), usedforsecurity=False)
    return f"{task}_{digest.hexdigest()[:10]}"


def structured(row: Row, column: str, kind: type) -> Any:
    """A cell that holds a list or an object, or its JSON."""
    value = row.cell(column)
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        wanted = "list" if kind is list else "object"
        raise InputError(f"row {row.id}: '{column}' must be a JSON {wanted}")
    return value
