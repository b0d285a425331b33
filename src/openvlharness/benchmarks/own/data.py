"""The user's own table or folder as a benchmark."""

from __future__ import annotations

import asyncio
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field

from openvlharness.agents.question import AnswerFormat, Question, QuestionPart
from openvlharness.agents.typed import JsonFormat
from openvlharness.base.errors import InputError
from openvlharness.base.json_text import json_hash
from openvlharness.base.text import Json
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.own import columns, notices
from openvlharness.benchmarks.own.columns import answers, filled, question_text, shown
from openvlharness.benchmarks.own.folder import folder_rows
from openvlharness.benchmarks.own.scorers import NAMES, scorer_named
from openvlharness.benchmarks.own.scorers.rules import RuleScorer
from openvlharness.benchmarks.own.table import table_rows
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.scoring import Scorer
from openvlharness.benchmarks.tables.media import load_media
from openvlharness.benchmarks.tables.reader import TableRow
from openvlharness.benchmarks.tables.stored import cell_files, cell_has_urls
from openvlharness.config.section import Section

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def own_data(
    path: Path | str,
    *,
    scorer: str | Scorer | None = None,
    question: str | None = None,
    schema: Json | None = None,
) -> OwnData:
    """`question` is asked of each file of a folder, or of each row that has none of its own."""
    return OwnData(Path(path), scorer, (question or "").strip(), schema)


def own_file(name: str, folder: Path) -> Path | None:
    """What a `--data` word names, if it is a path or a table `<name>.tsv` in the data `folder`."""
    paths = Path(os.path.expanduser(name)), folder / f"{name}.tsv"  # noqa: PTH111
    return next((path for path in paths if name and os.path.exists(path)), None)  # noqa: PTH110


class OwnData(Benchmark):
    """Its `scorer`, `columns` and `notices` are known once its rows have been read."""

    heavy = columns.MEDIA_COLUMNS

    class Settings(Section):
        tolerance: float = Field(default=0, ge=0)
        decimal: Literal["point", "comma"] | None = None

    def __init__(
        self, path: Path, scorer: str | Scorer | None, question: str, schema: Json | None
    ) -> None:
        self.path, self.schema = path, schema
        name = path.resolve().name if path.is_dir() else path.stem
        self.name = re.sub(r"[^\w.-]+", "_", name).strip("._")[:60] or "data"
        self.about = f"The rows of {path}"
        self.notices: list[str] = []
        self.identity = json_hash([question, schema])[:16] if question or schema else ""
        self._question, self._named, self._answered = question, scorer or "auto", False
        self._format = JsonFormat(schema) if schema is not None else None
        self._chosen: dict[str, str] = {}
        self._spellings: dict[tuple[str, str], str] = {}
        self._scorer()  # a wrong name is refused at once

    @property
    def scorer(self) -> Scorer | None:
        return self._scorer() if self._answered else None

    async def rows(self, resources: Resources) -> Sequence[Row]:
        return await asyncio.to_thread(self._rows_to_ask)

    async def rows_to_score(self) -> Sequence[Row]:
        """As `rows`, but their files need not be there any more."""
        return await asyncio.to_thread(self._read_rows)

    def predicted_rows(self) -> Sequence[Row]:
        """The rows of a file that holds predictions, which need no question or pictures."""
        needs = ("prediction", "answer") if self._is_ours() else ("prediction",)
        self.notices = []
        rows = table_rows(self.path, needs, self.settings.decimal, self.notices)
        self._study(rows)
        return rows

    async def question(self, row: Row, resources: Resources) -> Question:
        parts: list[QuestionPart] = []
        for kind in (columns.IMAGE_COLUMNS, columns.VIDEO_COLUMNS):
            if column := filled(row, kind):
                parts += await load_media(row, column, resources.runtime.pixels)
        return Question((*parts, question_text(row)), row.id, format=self._format_of(row))

    def asked(self, row: Row) -> Row:
        media = {name: cell for name in columns.MEDIA_COLUMNS if (cell := row.cells.get(name))}
        heavy = {name: cell for name, cell in row.heavy.items() if name in columns.MEDIA_COLUMNS}
        return Row(row.id, {"question": question_text(row), **media}, heavy)

    def input_files(self, row: Row) -> Sequence[Path]:
        kinds = columns.IMAGE_COLUMNS, columns.VIDEO_COLUMNS
        return [path for kind in kinds if (c := filled(row, kind)) for path in cell_files(row, c)]

    def has_urls(self, row: Row) -> bool:
        kinds = columns.IMAGE_COLUMNS, columns.VIDEO_COLUMNS
        return any(cell_has_urls(row, column) for kind in kinds if (column := filled(row, kind)))

    def gold(self, row: Row) -> str:
        return " | ".join(answers(row))

    def labels(self, row: Row) -> Mapping[str, str]:
        cells = {"scorer": self._chosen.get(row.id)} | row.cells
        return {
            column: self._spellings.setdefault((column, _folded(text)), text)
            for column in self.columns
            if (text := shown(cells.get(column)))
        }

    def has_media(self, row: Row) -> bool:
        return filled(row, columns.MEDIA_COLUMNS) is not None

    def splits(self, rows: Sequence[Row]) -> Mapping[str, Sequence[str]]:
        ids: dict[str, list[str]] = {}
        for row in rows:
            if split := SPLITS.get(shown(row.cells.get("split")).lower()):
                ids.setdefault(split, []).append(row.id)
        return ids

    def _scorer(self) -> Scorer:
        if isinstance(self._named, Scorer):
            return self._named
        return scorer_named(self._named, self.settings.tolerance)

    def _is_ours(self) -> bool:
        """A scorer from outside may need no `answer` column."""
        return self._named in NAMES

    def _format_of(self, row: Row) -> AnswerFormat | None:
        scorer = self._scorer() if self._is_ours() else None
        return self._format or (scorer.rule(row) if isinstance(scorer, RuleScorer) else None)

    def _rows_to_ask(self) -> list[TableRow]:
        rows = self._read_rows()
        try:
            self.notices += notices.about_media(rows)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None
        return rows

    def _read_rows(self) -> list[TableRow]:
        self.notices = []
        if not self.path.is_dir():
            needs = () if self._question else ("question",)
            rows = table_rows(self.path, needs, self.settings.decimal, self.notices)
        elif self._question:
            rows = folder_rows(self.path, self.notices)
        else:
            raise InputError(
                f"{self.path} is a folder; say what to ask of each file with --question"
            )
        unused = self._question and all(shown(row.cells.get("question")) for row in rows)
        if unused:
            raise InputError(f"{self.path}: every row has its own question; leave out --question")
        for row in rows:
            if not shown(row.cells.get("question")):
                if not self._question:
                    raise InputError(
                        f"{self.path}: {row.place} has no question; add one, or remove the row"
                    )
                row.cells["question"] = self._question
        self._study(rows)
        return rows

    def _study(self, rows: Sequence[TableRow]) -> None:
        scorer, chosen = self._scorer(), {}
        self._answered = not self._is_ours() or any(map(answers, rows))
        if not self._answered and self._named != "auto":
            raise InputError(f"{self.path}: --scorer needs an 'answer' column with answers in it")
        for row in rows:
            try:
                rule = scorer.rule(row) if isinstance(scorer, RuleScorer) else None
            except InputError as error:
                raise InputError(f"{self.path}: {row.place}: {error}") from None
            if rule and self._named == "auto":
                chosen[row.id] = rule.name
        if self._named == "auto" and (serial := notices.serial_date(rows)):
            raise InputError(f"{self.path}: {serial}")
        self._chosen, found = chosen, columns.breakdowns(rows)
        mixed = len(set(chosen.values())) > 1 and not found
        self.columns = ["scorer"] if mixed else found
        for row in rows:  # of one label's spellings, the file's first is used
            self.labels(row)
        announce = self._is_ours() and not self.path.is_dir()
        self.notices += list(notices.about_answers(rows, chosen)) if announce else []


def _folded(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".").split())
