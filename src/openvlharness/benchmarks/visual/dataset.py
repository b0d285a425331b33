"""A visual benchmark's catalogue entry and settings, and its rows in VLMEvalKit's TSV format."""

from __future__ import annotations

import base64
import hashlib
import json
import os
from dataclasses import replace
from itertools import cycle
from operator import xor
from pathlib import Path
from typing import Any, Literal

from pydantic import model_validator

from openvlharness.base.errors import InputError, MediaError
from openvlharness.base.settings import ConfigSection
from openvlharness.benchmarks.questions import BASE64_URL_PREFIX
from openvlharness.benchmarks.rows import Row, invalid_cell_error, parse_list_cell
from openvlharness.benchmarks.tables import read_table
from openvlharness.media.sources import MediaSource

ScoreMode = Literal["constant", "original"]
ScorerKind = Literal[
    "count", "boxes", "choice", "spatial_choice", "spar", "yes_no", "judged",
    "anls", "relaxed_accuracy", "long_document",
]  # fmt: skip
AuthorsJudge = Literal["realxbench", "vbb", "mmbrowsecomp"]

MAX_IMAGE_REFERENCE_CHARS = 64


class VisualEntry(ConfigSection):
    """One visual benchmark's entry in `catalogue.yaml`, whose header explains the fields."""

    about: str
    scorer: ScorerKind
    rows: int | None = None
    folder: str = ""
    built_from: str = ""
    encrypted: str = ""
    layout: str = "plain"
    columns: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    gold: str = "answer"
    gold_is_list: bool = False
    labelled: bool = False
    web: bool = False
    published: tuple[float, float] | None = None

    protocol: str = "judge_vdr"
    fixed_protocol: bool = False
    authors_judge: AuthorsJudge | None = None
    answer_line: Literal["first", "last"] | None = None
    max_response_chars: int | None = None
    question_after: str = ""
    side_metrics: tuple[Literal["f1", "exact_match"], ...] = ()


class VisualBenchmarkSettings(ConfigSection):
    """The user's settings for a visual benchmark."""

    score_mode: ScoreMode | None = None
    """The confidence of boxes in AP: "constant", or the detector's "original" scores."""
    judge_prompt: Literal["judge_vdr", "judge_rs", "hle"] | AuthorsJudge | None = None
    """The judge protocol for open answers, in place of the benchmark's default."""

    @model_validator(mode="before")
    @classmethod
    def _with_environment(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Apply the published precedence: SCORE_MODE is a default, MMDR_JUDGE_PROMPT overrides."""
        mode = os.environ.get("SCORE_MODE", "").strip()
        protocol = os.environ.get("MMDR_JUDGE_PROMPT", "").strip()
        return given | {
            "score_mode": given.get("score_mode") or mode or None,
            "judge_prompt": protocol or given.get("judge_prompt") or None,
        }


def read_tsv_rows(path: Path, images: Path) -> list[Row]:
    """Read a VLMEvalKit TSV file. If it has an `image` column, rows without one are skipped."""
    rows: dict[str, Row] = {}
    for row in read_table(path, ("image",), required_columns=("index", "question")):
        if "image" in row.cells and not row.cells["image"]:
            continue
        if not (index := row.text("index").strip()) or index in rows:
            problem = f"the index {index} appears twice" if index else "the index is empty"
            raise InputError(
                f"{path}, {row.location}: {problem}; delete the file to download it again"
            )
        rows[index] = Row(index, row.cells, row.lazy_cells, images)
    return [_resolve_image_reference(row, rows) for row in rows.values()]


def decrypt_row(row: Row, list_column: str) -> Row:
    """Decrypt a row's question, answer and `list_column` by XOR with a hash of its canary.

    The publishers encrypt these cells to keep them out of web crawls and training data.
    """
    if not (canary := row.text("canary")):
        return row
    key = hashlib.sha256(canary.encode()).digest()

    def decrypt(cell: object, column: str) -> str:
        try:
            return bytes(map(xor, base64.b64decode(str(cell), validate=True), cycle(key))).decode()
        except ValueError:
            raise invalid_cell_error(row, column, "encrypted with its canary") from None

    cells = {column: value for column, value in row.cells.items() if column != "canary"}
    for column in ("question", "answer"):
        if cells.get(column):
            cells[column] = decrypt(cells[column], column)
    if items := parse_list_cell(cells.get(list_column)):
        decrypted = [decrypt(item, list_column) for item in items]
        cells[list_column] = json.dumps(decrypted, ensure_ascii=False)
    return replace(row, cells=cells)


def image_files(row: Row) -> list[Path]:
    """The paths of a row's image files. Empty if its images are embedded in the table."""
    if "image" in row.lazy_cells or row.cells.get("image"):
        return []
    return [(row.folder or Path()) / str(name) for name in parse_list_cell(row.cell("image_path"))]


def image_sources(row: Row) -> list[MediaSource]:
    """A row's images as loadable sources: data URLs for embedded ones, and paths. Does blocking
    I/O.
    """
    embedded = parse_list_cell(row.cell("image"))
    if len(embedded) == 1 and len(str(embedded[0])) <= MAX_IMAGE_REFERENCE_CHARS:
        raise MediaError(f"row {row.id} reuses the image of row {embedded[0]}, which has none")
    return [*(f"{BASE64_URL_PREFIX}{item}" for item in embedded), *image_files(row)]


def _resolve_image_reference(row: Row, rows: dict[str, Row]) -> Row:
    """Give a row whose `image` cell is another row's index that row's image."""
    reference = row.cells.get("image") or ""
    owner = rows.get(reference.strip()) if len(reference) <= MAX_IMAGE_REFERENCE_CHARS else None
    if owner is None:
        return row
    if "image" in owner.lazy_cells:
        cells = {column: value for column, value in row.cells.items() if column != "image"}
        return replace(row, cells=cells, lazy_cells=owner.lazy_cells)
    return replace(row, cells=row.cells | {"image": owner.cells["image"]})
