"""A user's table or folder as a `Benchmark`, with checks for missing answers and files."""

from __future__ import annotations

import asyncio
import datetime
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field

from openvlharness.agents.output import JsonFormat
from openvlharness.agents.schema_coercion import normalize_key
from openvlharness.agents.types import AnswerFormat, Question, QuestionPart
from openvlharness.base.errors import InputError
from openvlharness.base.settings import ConfigSection
from openvlharness.base.text import Json, json_hash, one_line, pluralize
from openvlharness.benchmarks.benchmark import Benchmark, BenchmarkResources, Scorer
from openvlharness.benchmarks.custom.fields import EXTRACTION_QUESTION, gold_fields
from openvlharness.benchmarks.custom.rows import (
    ID_COLUMNS,
    IMAGE_COLUMNS,
    KNOWN_COLUMNS,
    MEDIA_COLUMNS,
    VIDEO_COLUMNS,
    find_breakdown_columns,
    first_filled_column,
    gold_answers,
    media_columns,
    parse_options,
    question_text,
    read_folder_rows,
    read_table_rows,
)
from openvlharness.benchmarks.custom.scorers import BUILTIN_SCORERS, RuleScorer, create_scorer
from openvlharness.benchmarks.questions import (
    cell_files,
    cell_has_urls,
    load_cell_media,
    missing_files,
)
from openvlharness.benchmarks.rows import Row, format_cell
from openvlharness.benchmarks.tables import TableRow
from openvlharness.media.sources import looks_like_media

ASKS_FOR_DATE = re.compile(
    r"(?i)^\W*when\b|\b(?:what|which|give|read|find)\b(?: [\w'’-]+){0,4} date\b(?<! to date)"
    r"|^\W*(?:\w+ )?date\W*$|\b(?:what|which) day\b"
)
ASKS_FOR_NUMBER = re.compile(r"(?i)\b(?:how m(?:any|uch)|number|total|amount|value|price)\b")
MAX_ROWS_SEARCHED = 200
EXCEL_SERIAL_DAYS = range(10_000, 73_051)  # 1927 to 2099
EXCEL_EPOCH = datetime.date(1899, 12, 30)
SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def find_custom_data(name: str, folder: Path) -> Path | None:
    """Resolve a `--data` value to an existing path, or to `<name>.tsv` in the data directory."""
    paths = Path(os.path.expanduser(name)), folder / f"{name}.tsv"  # noqa: PTH111
    return next((path for path in paths if name and os.path.exists(path)), None)  # noqa: PTH110


class CustomDataset(Benchmark):
    """A benchmark made from a user's table or folder.

    Its `scorer`, `columns` and `notices` are known only once its rows have been read.

    Args:
        path: A table file, or a folder of images, documents and videos.
        scorer: A scorer or its name. By default, each row's answer decides the matching rule.
        question: The question for each file of a folder, or for each row without its own.
        schema: A JSON Schema that answers must follow. A row then needs no question, and columns
            that are named like the schema's fields are its answer.
    """

    lazy_columns = MEDIA_COLUMNS

    class Settings(ConfigSection):
        tolerance: float = Field(default=0, ge=0)
        """The relative error that a numeric answer may have."""
        decimal: Literal["point", "comma"] | None = None
        """The decimal mark in answers such as 1,234. By default, inferred from the others."""

    def __init__(
        self,
        path: Path,
        *,
        scorer: str | Scorer | None = None,
        question: str | None = None,
        schema: Json | None = None,
    ) -> None:
        question = (question or "").strip()
        self.path, self.schema = path, schema
        name = path.resolve().name if path.is_dir() else path.stem
        self.name = re.sub(r"[^\w.-]+", "_", name).strip("._")[:60] or "data"
        self.about = f"The rows of {path}"
        self.notices: list[str] = []
        self.identity = json_hash([question, schema])[:16] if question or schema else ""
        self._question, self._scorer_choice, self._has_answers = question, scorer or "auto", False
        self._format = JsonFormat(schema) if schema is not None else None
        self._rule_by_row: dict[str, str] = {}
        self._spellings: dict[tuple[str, str], str] = {}
        self._scorer()  # fail early on an unknown scorer name

    @property
    def scorer(self) -> Scorer | None:
        return self._scorer() if self._has_answers else None

    async def rows(self, resources: BenchmarkResources) -> Sequence[Row]:
        return await asyncio.to_thread(self._rows_for_inference)

    async def rows_to_score(self) -> Sequence[Row]:
        """Load the rows for rescoring a run, without checking that their media still exist."""
        return await asyncio.to_thread(self._read_rows)

    def prediction_rows(self) -> Sequence[Row]:
        """Load the rows of a predictions file, which need no question or media."""
        required = ("prediction", "answer") if self._uses_builtin_scorer() else ("prediction",)
        self.notices = []
        rows = read_table_rows(self.path, required, self.settings.decimal, self.notices)
        self._analyze_rows(rows)
        return rows

    async def question(self, row: Row, resources: BenchmarkResources) -> Question:
        parts: list[QuestionPart] = []
        for column in media_columns(row):
            parts += await load_cell_media(row, column, resources.runtime.pixel_cache)
        return Question((*parts, question_text(row)), row.id, format=self._format_of(row))

    def input_cells(self, row: Row) -> Row:
        media = {name: cell for name in MEDIA_COLUMNS if (cell := row.cells.get(name))}
        lazy = {name: cell for name, cell in row.lazy_cells.items() if name in MEDIA_COLUMNS}
        return Row(row.id, {"question": question_text(row), **media}, lazy)

    def input_files(self, row: Row) -> Sequence[Path]:
        return [path for column in media_columns(row) for path in cell_files(row, column)]

    def has_urls(self, row: Row) -> bool:
        return any(cell_has_urls(row, column) for column in media_columns(row))

    def gold(self, row: Row) -> str:
        return " | ".join(gold_answers(row))

    def labels(self, row: Row) -> Mapping[str, str]:
        cells = {"scorer": self._rule_by_row.get(row.id)} | row.cells
        return {
            column: self._spellings.setdefault((column, _normalize_label(text)), text)
            for column in self.columns
            if (text := format_cell(cells.get(column)))
        }

    def has_media(self, row: Row) -> bool:
        return bool(media_columns(row))

    def splits(self, rows: Sequence[Row]) -> Mapping[str, Sequence[str]]:
        ids: dict[str, list[str]] = {}
        for row in rows:
            if split := SPLIT_ALIASES.get(format_cell(row.cells.get("split")).lower()):
                ids.setdefault(split, []).append(row.id)
        return ids

    def _scorer(self) -> Scorer:
        if isinstance(self._scorer_choice, Scorer):
            return self._scorer_choice
        return create_scorer(self._scorer_choice, self.settings.tolerance)

    def _uses_builtin_scorer(self) -> bool:
        """Whether the scorer is built in. Other scorers may need no `answer` column."""
        return self._scorer_choice in BUILTIN_SCORERS

    def _format_of(self, row: Row) -> AnswerFormat | None:
        scorer = self._scorer() if self._uses_builtin_scorer() else None
        return self._format or (scorer.rule_for(row) if isinstance(scorer, RuleScorer) else None)

    def _rows_for_inference(self) -> list[TableRow]:
        rows = self._read_rows()
        try:
            self.notices += _media_notices(rows)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None
        return rows

    def _read_rows(self) -> list[TableRow]:
        """Read the table or folder, and make sure that every row has a question."""
        self.notices = []
        if not self.path.is_dir():
            required = () if self._question or self.schema else ("question",)
            rows = read_table_rows(self.path, required, self.settings.decimal, self.notices)
            self._adopt_media_column(rows)
        elif self._question or self.schema:
            rows = read_folder_rows(self.path, self.notices)
        else:
            raise InputError(
                f"{self.path} is a folder; say what to ask of each file with --question"
            )
        unasked = [row for row in rows if not format_cell(row.cells.get("question"))]
        if self._question and not unasked:
            raise InputError(f"{self.path}: every row has its own question; leave out --question")
        if unasked and not (self._question or self.schema):
            where = f"{self.path}: {unasked[0].location}"
            raise InputError(f"{where} has no question; add one, or remove the row")
        for row in unasked:
            row.cells["question"] = self._question or EXTRACTION_QUESTION
        self._analyze_rows(rows)
        return rows

    def _adopt_media_column(self, rows: Sequence[TableRow]) -> None:
        """In a table with no media column, take the one that names files, such as `photo`."""
        if any(name in MEDIA_COLUMNS for row in rows for name in (*row.cells, *row.lazy_cells)):
            return
        columns = [c for c in _unused_media_columns(rows) if _has_media_files(rows, c)]
        if len(columns) > 1:
            raise InputError(
                f"{self.path}: the columns {' and '.join(map(repr, columns))} all have files; "
                "rename the one to send to 'image', or list several there"
            )
        for column in columns:
            self.notices.append(f"The files in '{column}' are sent with the questions.")
            for row in rows:
                row.rename_column(column, "image")

    def _gather_fields(self, rows: Sequence[TableRow]) -> set[str]:
        """Make each row's answer from the columns that are named like fields, and return those.

        If the answers are then records, they are scored field by field.
        """
        names = {normalize_key(name): name for name in (self.schema or {}).get("properties", ())}
        columns = {c: None for row in rows for c in row.cells if normalize_key(c) in names}
        columns = {c: None for c in columns if c not in (*ID_COLUMNS, *MEDIA_COLUMNS, "question")}
        for row in rows if columns and not any(map(gold_answers, rows)) else ():
            if any(format_cell(row.cells.get(column)) for column in columns):
                row.cells["answer"] = {names[normalize_key(c)]: row.cells.get(c) for c in columns}
        answered = [row for row in rows if gold_answers(row)]
        if names and self._scorer_choice == "auto" and answered and all(map(gold_fields, answered)):
            self._scorer_choice = "fields"
        return set(columns)

    def _analyze_rows(self, rows: Sequence[TableRow]) -> None:
        """Validate the answers, and choose each row's matching rule and the breakdown columns."""
        field_columns = self._gather_fields(rows)
        scorer, rule_names = self._scorer(), {}
        self._has_answers = not self._uses_builtin_scorer() or any(map(gold_answers, rows))
        if not self._has_answers and self._scorer_choice != "auto":
            raise InputError(f"{self.path}: --scorer needs an 'answer' column with answers in it")
        for row in rows:
            try:
                rule = scorer.rule_for(row) if isinstance(scorer, RuleScorer) else None
            except InputError as error:
                raise InputError(f"{self.path}: {row.location}: {error}") from None
            if rule and self._scorer_choice == "auto":
                rule_names[row.id] = rule.name
        if self._scorer_choice == "auto" and (problem := _serial_date_problem(rows)):
            raise InputError(f"{self.path}: {problem}")
        self._rule_by_row = rule_names
        found = [column for column in find_breakdown_columns(rows) if column not in field_columns]
        mixed = len(set(rule_names.values())) > 1 and not found
        self.columns = ["scorer"] if mixed else found
        for row in rows:  # register each label's first spelling in the file
            self.labels(row)
        if self._uses_builtin_scorer() and not self.path.is_dir():
            self.notices += _answer_notices(rows, rule_names)


def _normalize_label(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".").split())


def _serial_date_problem(rows: Sequence[TableRow]) -> str | None:
    """An error message if a date question's answer is an Excel serial number, else None."""
    for row in rows:
        question = format_cell(row.cells.get("question"))
        answer = format_cell(row.cells.get("answer"))
        days = re.fullmatch(r"(\d{5})(?:[.,]\d+)?", answer)
        if not days or int(days[1]) not in EXCEL_SERIAL_DAYS:
            continue
        if ASKS_FOR_DATE.search(question) and not ASKS_FOR_NUMBER.search(question):
            return (
                f"the answer {answer} on {row.location} looks like a date that lost its format "
                f"({EXCEL_EPOCH + datetime.timedelta(int(days[1]))}); format the cell as a date, "
                "or name a scorer with --scorer if it is a number"
            )
    return None


def _answer_notices(rows: Sequence[TableRow], rule_names: dict[str, str]) -> Iterator[str]:
    """Yield notices about the chosen matching rules, and about blank or invalid gold answers."""
    blank = [row for row in rows if not gold_answers(row)]
    if rule_names:
        counts = Counter(rule_names.values()).most_common()
        each = ", ".join(f"{name} for {pluralize(number, 'row')}" for name, number in counts)
        yield f"Scorers chosen from the answers: {each}. Name one with --scorer."
    if len(blank) == len(rows):
        yield "There is no 'answer' column with answers in it, so nothing is scored."
    elif blank:
        yield f"Left out of the score, since there is no answer: {_describe_rows(blank)}."
    not_choices = (row for row in rows if rule_names.get(row.id, "choice") != "choice")
    if unmatched := list(filter(parse_options, not_choices)):
        where = _describe_rows(unmatched)
        yield f"The answer is none of the options, by letter or by text, in {where}."


def _media_notices(rows: Sequence[TableRow]) -> Iterator[str]:
    """Yield notices about missing media files and unused media columns.

    Raises `InputError` if a row's media cell is blank by mistake, or if no row's files exist.
    """
    with_missing, without_media, example = [], [], ""
    for row in rows:
        columns = media_columns(row)
        if not columns:
            without_media.append(row)
        if missing := [p for c in columns for p in missing_files(row.cells.get(c), row.folder)]:
            with_missing.append(row)
            example = example or one_line(missing[0])
    if len(with_missing) == len(rows):
        raise InputError(
            f"none of its files exists, such as {example} on {with_missing[0].location}; "
            "paths start at the table's own folder"
        )
    if with_missing:
        yield f"A file is missing in {_describe_rows(with_missing)}, which will fail: {example}"
    unused = _unused_media_columns(rows)
    if len(without_media) < len(rows):
        if blank := [row for row in without_media if not _is_text_only(row)]:
            raise InputError(
                f"no image or video is given in {_describe_rows(blank)}, "
                "though other rows have one; "
                "write the file's path there, or [] to ask with text only"
            )
        if without_media:
            where = _describe_rows(without_media)
            yield f"No image or video is given in {where}: only text is sent."
        for column in unused:
            yield f"The files in '{column}' are not sent. To send several, list them in 'image'."
    elif empty := [column for column in MEDIA_COLUMNS if column in rows[0].cells]:
        raise InputError(
            f"its '{empty[0]}' column is empty; write each file's path there, "
            "or remove the column to ask without images"
        )
    elif unused:
        yield f"No images are sent. To send those in '{unused[0]}', rename it to 'image'."


def _is_text_only(row: TableRow) -> bool:
    """Whether a row has no media on purpose: its cell is `[]` or its JSON key is absent."""
    cells = [row.cells[column] for column in MEDIA_COLUMNS if column in row.cells]
    return not cells or any(cell in ([], "[]") for cell in cells)


def _unused_media_columns(rows: Sequence[TableRow]) -> list[str]:
    """The columns that hold or name images or videos which are never sent to the model."""
    unused: dict[str, None] = {}
    for row in rows[:MAX_ROWS_SEARCHED]:
        named = [
            c for c, cell in row.cells.items() if looks_like_media(str(cell), allow_spaces=True)
        ]
        unused |= dict.fromkeys(c for c in [*row.lazy_cells, *named] if c not in KNOWN_COLUMNS)
        for kind in (IMAGE_COLUMNS, VIDEO_COLUMNS):
            # Beside an embedded image, a path or URL only says where it came from.
            if (used := first_filled_column(row, kind)) and used not in row.lazy_cells:
                unused |= dict.fromkeys(c for c in kind if c != used and c in named)
    return list(unused)


def _has_media_files(rows: Sequence[TableRow], column: str) -> bool:
    """Whether a column embeds media, or names a file that exists."""
    searched = rows[:MAX_ROWS_SEARCHED]
    return any(column in row.lazy_cells for row in searched) or any(
        os.path.isfile(path)  # noqa: PTH113
        for row in searched
        for path in cell_files(row, column)
    )


def _describe_rows(rows: Sequence[TableRow]) -> str:
    return f"{pluralize(len(rows), 'row')} ({'first ' if len(rows) > 1 else ''}{rows[0].location})"
