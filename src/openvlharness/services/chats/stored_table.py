"""An extraction that is kept in the store: its rows, the user's corrections, and its exports."""

from __future__ import annotations

import io
import shutil
import sqlite3
from collections.abc import Sequence
from pathlib import Path

from openvlharness.agents.output import JsonFormat
from openvlharness.agents.schema_coercion import with_floats
from openvlharness.agents.schema_fields import parse_schema
from openvlharness.agents.types import FormatError
from openvlharness.api.extracted_row import ExtractedRow
from openvlharness.api.reasoner import Reasoner
from openvlharness.base.errors import InputError
from openvlharness.base.files import atomic_file, create_private_folder
from openvlharness.base.schemas import SchemaChecker
from openvlharness.base.text import Json, parse_json, pluralize, to_json
from openvlharness.evaluation.extracted_rows import cell_text, typed_value, write_rows
from openvlharness.evaluation.extraction import ExtractionJob, extraction_schema
from openvlharness.services.chats.store import HistoryStore, NotStoredError, StoredFile

EXTRACTION = "extraction"


class StoredTable:
    """One extraction of the store, with a row for each file. Its plain methods block."""

    def __init__(self, store: HistoryStore, id: str) -> None:
        self.store, self.id = store, id
        item = store.item(EXTRACTION, id)
        self.title: str = item["title"]
        self.settings: Json = parse_json(item["settings"])
        self.schema = extraction_schema(self.settings["fields"], None)
        self._record = parse_schema(SchemaChecker(self.schema), self.schema)

    @classmethod
    def create(
        cls, store: HistoryStore, fields: str, files: Sequence[StoredFile], choice: Json
    ) -> StoredTable:
        ExtractionJob({}, schema := extraction_schema(fields, None))  # checks the fields' names
        title = f"{', '.join(schema['properties'])} from {pluralize(len(files), 'file')}"
        settings = to_json({"fields": fields, "choice": choice}).decode()
        store.use_files(id := store.add_item(EXTRACTION, title, settings), files)
        with store.transaction() as database:
            database.executemany(
                "INSERT INTO extracted (extraction, number, file, name) VALUES (?,?,?,?)",
                [(id, number, file.id, file.name) for number, file in enumerate(files)],
            )
        return cls(store, id)

    async def run(self, agent: Reasoner) -> None:
        """Extract from the files that are left. A stopped or killed run resumes."""
        files = {str(row["number"]): self.store.file(row["file"]).path for row in self._rows()}
        folder = self.store.item_folder(self.id)
        await ExtractionJob(files, self.schema, on_row=self._save, work_dir=folder).run(agent)

    def _save(self, row: ExtractedRow) -> None:
        cells = {}
        for name, value in row.values.items():
            field = row.fields.get(name)
            cells[name] = {
                "value": with_floats(value),
                "doubt": row.doubts.get(name) or row.doubts.get("") or row.error,
                "source": field.sources[0].as_json() if field and field.sources else None,
            }
        self.store.execute(
            "UPDATE extracted SET result = ?, needs_check = ? WHERE extraction = ? AND number = ?",
            *(to_json(cells), bool(row.check), self.id, int(row.file)),
        )

    def page(self, first: int, count: int) -> Json:
        """Return some rows, those that needed a check first, and the counts of all."""
        order = "needs_check DESC NULLS LAST, number LIMIT ? OFFSET ?"
        query = f"SELECT * FROM extracted WHERE extraction = ? ORDER BY {order}"
        rows = [
            {key: row[key] for key in ("number", "file", "name")} | {"cells": self._cells(row)}
            for row in self.store.execute(query, self.id, count, first)
        ]
        totals = "SELECT count(*), count(result) FROM extracted WHERE extraction = ?"
        ((total, done),) = self.store.execute(totals, self.id)
        doubtful = (self._cells(row) for row in self._rows("AND needs_check"))
        to_check = sum(bool(cell["doubt"]) for cells in doubtful for cell in cells.values())
        counts = {"matching": total, "done": done, "to_check": to_check}
        return {"title": self.title, "fields": [*self.schema["properties"]], "rows": rows} | counts

    def correct(self, number: int, name: str, text: str) -> None:
        """Set a cell to what the user typed, read as the field's type. Nothing typed empties it."""
        if name not in self.schema["properties"]:
            raise NotStoredError(f"the table has no field '{name}'")
        try:
            values = JsonFormat(self.schema).validate({name: text.strip() or None})
        except FormatError as error:
            raise InputError(str(error)) from None
        with self.store.transaction() as database:
            for row in self._rows("AND number = ?", number):
                corrections = to_json(parse_json(row["corrections"]) | with_floats(values))
                update = "UPDATE extracted SET corrections = ? WHERE extraction = ? AND number = ?"
                database.execute(update, (corrections, self.id, number))

    def export(self, suffix: str) -> bytes:
        """Return the corrected table as `ovl extract` writes it."""
        rows = [self._typed_row(row) for row in self._rows()]
        write_rows(file := io.BytesIO(), suffix, rows)
        return file.getvalue()

    def save_dataset(self, folder: Path) -> tuple[Path, int]:
        """Write the rows that need no check as a dataset, with copies of their files.

        Returns the path of its table, and the number of rows.
        """
        records = []
        for row in self._rows("AND result IS NOT NULL"):
            cells = self._cells(row)
            if not any(cell["doubt"] for cell in cells.values()):
                file = self.store.file(row["file"])
                copy = folder / "files" / f"{row['number'] + 1}_{file.path.name}"
                create_private_folder(copy.parent)
                shutil.copyfile(file.path, copy)
                values = {name: cell["value"] for name, cell in cells.items()}
                records.append({"image": copy.relative_to(folder).as_posix(), "answer": values})
        if not records:
            raise InputError("every row still needs a check; confirm or correct its marked cells")
        with atomic_file(path := folder / f"{folder.name}.jsonl") as table:
            table.writelines(to_json(record) + b"\n" for record in records)
        return path, len(records)

    def _rows(self, condition: str = "", *values: object) -> list[sqlite3.Row]:
        query = f"SELECT * FROM extracted WHERE extraction = ? {condition} ORDER BY number"
        return self.store.execute(query, self.id, *values)

    def _cells(self, row: sqlite3.Row) -> Json:
        """Return a row's cells with their corrections, or nothing if it has not been read yet."""
        cells: Json = parse_json(row["result"] or "{}")
        for name, value in parse_json(row["corrections"]).items() if cells else ():
            cells[name] |= {"value": value, "doubt": None, "corrected": True}
        for name, value in self._typed(cells).items() if cells else ():
            cells[name]["text"] = cell_text(value)
        return cells

    def _typed(self, cells: Json) -> Json:
        values: Json = typed_value(self._record, {k: cell["value"] for k, cell in cells.items()})
        return values

    def _typed_row(self, row: sqlite3.Row) -> ExtractedRow:
        cells = self._cells(row)
        doubts = {name: cell["doubt"] for name, cell in cells.items() if cell["doubt"]}
        error = None if cells else "It has not been read yet"
        return ExtractedRow(row["name"], self._typed(cells), doubts=doubts, error=error)
