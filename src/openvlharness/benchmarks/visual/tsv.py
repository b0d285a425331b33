"""VLMEvalKit's kind of table: ids in `index`, images embedded or beside it, cells encrypted."""

from __future__ import annotations

import base64
import hashlib
import json
from dataclasses import replace
from itertools import cycle
from operator import xor
from pathlib import Path

from openvlharness.base.errors import InputError, MediaError
from openvlharness.benchmarks.rows import Row, unusable
from openvlharness.benchmarks.tables.cells import list_cell
from openvlharness.benchmarks.tables.media import EMBEDDED
from openvlharness.benchmarks.tables.reader import read_table
from openvlharness.media.sources import Source

LONGEST_REFERENCE = 64


def read_rows(path: Path, images: Path) -> list[Row]:
    """If there is an `image` column, rows with nothing in it are left out."""
    rows: dict[str, Row] = {}
    for row in read_table(path, ("image",), needs=("index", "question")):
        if "image" in row.cells and not row.cells["image"]:
            continue
        if not (index := row.text("index").strip()) or index in rows:
            fault = f"the index {index} comes twice" if index else "the index is empty"
            raise InputError(f"{path}, {row.place}: {fault}; delete the file to download it again")
        rows[index] = Row(index, row.cells, row.heavy, images)
    return [_with_reused_image(row, rows) for row in rows.values()]


def decrypted(row: Row, list_column: str) -> Row:
    """The publishers encrypt these cells to keep them from web crawlers and training data."""
    if not (canary := row.text("canary")):
        return row
    key = hashlib.sha256(canary.encode()).digest()

    def plain(cell: object, column: str) -> str:
        try:
            return bytes(map(xor, base64.b64decode(str(cell), validate=True), cycle(key))).decode()
        except ValueError:
            raise unusable(row, column, "encrypted with its canary") from None

    cells = {column: value for column, value in row.cells.items() if column != "canary"}
    for column in ("question", "answer"):
        if cells.get(column):
            cells[column] = plain(cells[column], column)
    if items := list_cell(cells.get(list_column)):
        cells[list_column] = json.dumps([plain(i, list_column) for i in items], ensure_ascii=False)
    return replace(row, cells=cells)


def image_files(row: Row) -> list[Path]:
    """None are needed if the images are embedded."""
    if "image" in row.heavy or row.cells.get("image"):
        return []
    return [(row.folder or Path()) / str(name) for name in list_cell(row.cell("image_path"))]


def image_sources(row: Row) -> list[Source]:
    """This reads from disk."""
    embedded = list_cell(row.cell("image"))
    if len(embedded) == 1 and len(str(embedded[0])) <= LONGEST_REFERENCE:
        raise MediaError(f"row {row.id} reuses the image of row {embedded[0]}, which has none")
    return [*(f"{EMBEDDED}{item}" for item in embedded), *image_files(row)]


def _with_reused_image(row: Row, rows: dict[str, Row]) -> Row:
    reference = row.cells.get("image") or ""
    if not 0 < len(reference) <= LONGEST_REFERENCE or not (owner := rows.get(reference.strip())):
        return row
    if "image" in owner.heavy:
        cells = {column: value for column, value in row.cells.items() if column != "image"}
        return replace(row, cells=cells, heavy=owner.heavy)
    return replace(row, cells=row.cells | {"image": owner.cells["image"]})
