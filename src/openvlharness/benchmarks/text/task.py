"""Base classes of the text benchmarks and of their answer formats, and their data sources."""

from __future__ import annotations

import asyncio
import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from openvlharness.agents.output import extract_prediction, extract_tagged_answer
from openvlharness.agents.types import FormatError
from openvlharness.base.errors import InputError
from openvlharness.base.files import load_prompt
from openvlharness.base.parsing import after_reasoning
from openvlharness.base.settings import ConfigSection
from openvlharness.base.text import Json, replace_surrogates
from openvlharness.benchmarks.benchmark import Benchmark, BenchmarkResources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables import read_table
from openvlharness.hub.datasets import DatasetRepo

T = TypeVar("T")

TABLE_SUFFIXES = (".jsonl", ".json", ".parquet", ".csv", ".tsv")


class TextAnswerFormat(ABC, Generic[T]):
    """Base class for a text benchmark's answer format: its instruction, parser and vote key."""

    prompt_name: ClassVar[str]
    """The file in `prompts/` that tells the model how to format its answer."""
    missing_message: ClassVar[str]
    """The error that the model is sent when its reply has no such answer."""

    @abstractmethod
    def find(self, text: str) -> T | None:
        """Parse the answer from a text that is already free of reasoning, or return None."""

    def vote_key(self, value: T) -> object:
        """The normalized form of an answer that a team's vote compares."""
        return value

    @property
    def instruction(self) -> str:
        return load_prompt(__package__, self.prompt_name)

    def read(self, reply: str) -> T | None:
        """Parse the answer from a raw reply, or return None."""
        return self.find(strip_control_text(reply))

    def extract(self, text: str) -> T:
        if (value := self.read(text)) is None:
            raise FormatError(self.missing_message)
        return value

    def same(self, a: T, b: T) -> bool:
        return self.vote_key(a) == self.vote_key(b)

    def prediction(self, reply: str) -> str:
        """The text to store: the `<answer>` tag if it holds a valid answer, else the reply."""
        tagged = extract_tagged_answer(reply)
        if tagged is not None and self.read(tagged) is not None:
            return tagged
        return extract_prediction(re.sub("(?i)</?answer>", "\n", reply))


def strip_control_text(reply: str) -> str:
    """Remove a reply's reasoning, and the word TERMINATE with which a team's manager stops."""
    return re.sub(r"\bTERMINATE\b", "", after_reasoning(reply))


@dataclass(frozen=True)
class TaskDataSource:
    """The Hugging Face dataset and files that a text benchmark is loaded from."""

    repo: str
    hub_patterns: Sequence[str]
    """Names or glob patterns of the files in the repository."""
    local_pattern: str = ""
    """A looser pattern for the files in a user's own copy."""

    async def files(
        self, task: str, folder: str | None, resources: BenchmarkResources
    ) -> list[Path]:
        """Download the data files, or use those in the user's `folder`, even if incomplete."""
        if folder:
            return await asyncio.to_thread(self._files_in, resolve_task_folder(folder, task))
        repo, paths = DatasetRepo(self.repo, resources.folder / task, resources.report), []
        for name in self.hub_patterns:
            if "*" in name:
                paths += await repo.fetch_matching(name)
            else:
                paths.append(await repo.fetch_file(name))
        return paths

    def _files_in(self, folder: Path) -> list[Path]:
        found = [path for name in self.hub_patterns for path in sorted(folder.glob(name))]
        if not found and self.local_pattern:
            found = sorted(p for p in folder.glob(self.local_pattern) if p.suffix in TABLE_SUFFIXES)
        if not found:
            raise InputError(
                f"{folder} has no {self.hub_patterns[0]}: put the files of {self.repo} there, "
                "or leave the setting 'folder' out to download them"
            )
        return found


def resolve_task_folder(setting: str, task: str) -> Path:
    """A benchmark's data directory: the configured one, or its subdirectory named `task`."""
    folder = Path(setting).expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder}: there is no such folder; check the settings of {task}")
    return folder / task if (folder / task).is_dir() else folder


class TextTaskSettings(ConfigSection):
    """The settings that all text benchmarks have."""

    folder: str | None = None
    """A local copy of the data, to use instead of downloading it."""


class TextTask(Benchmark):
    """Base class for the text benchmarks, which have fixed splits and their own team roles."""

    split = "test"
    lazy_columns: Sequence[str] = ()
    source: ClassVar[TaskDataSource]
    id_columns: ClassVar[Sequence[str]] = ("id",)
    """The columns to take a row's id from. The first non-empty one is used."""
    required_columns: ClassVar[Sequence[str]] = ()
    unused_columns: ClassVar[Sequence[str]] = ()
    """Columns that are dropped on loading."""

    Settings: ClassVar[type[ConfigSection]] = TextTaskSettings

    @property
    def defaults(self) -> Json:
        return {"team": {"topology": "single", "roles": self.name}, "capabilities": {"tools": {}}}

    def splits(self, rows: Sequence[Row]) -> Mapping[str, Sequence[str]]:
        """The published split ids, limited to those in `rows`, which may be a subset."""
        listed = json.loads((files(__package__) / "splits" / f"{self.name}.json").read_bytes())
        present = {row.id for row in rows}
        return {split: [each for each in ids if each in present] for split, ids in listed.items()}

    def row_id(self, row: Row) -> str:
        return next(filter(None, map(row.text, self.id_columns)), "")

    def normalize_row(self, row: Row, position: int) -> Row:
        return replace(row, id=self.row_id(row) or str(position))

    def assign_ids(self, rows: Iterable[Row]) -> list[Row]:
        """Give each row its id, keeping only the first of any rows with the same id."""
        by_id: dict[str, Row] = {}
        for position, row in enumerate(rows):
            normalized = self.normalize_row(row, position)
            by_id.setdefault(normalized.id, normalized)
        return list(by_id.values())

    async def rows(self, resources: BenchmarkResources) -> Sequence[Row]:
        paths = await self.source.files(self.name, self.settings.folder, resources)
        options = {"required_columns": self.required_columns, "drop": self.unused_columns}
        rows = (row for path in paths for row in read_table(path, self.lazy_columns, **options))
        return await asyncio.to_thread(lambda: self.assign_ids(self.select_rows(rows)))

    def select_rows(self, rows: Iterable[Row]) -> Iterable[Row]:
        """Choose the benchmark's rows from all that its files hold. Runs in a worker thread."""
        return rows


def hashed_id(task: str, text: str) -> str:
    """A stable row id for a dataset without ids: the task's name and a hash of the question."""
    digest = hashlib.md5(replace_surrogates(text).strip().encode(), usedforsecurity=False)
    return f"{task}_{digest.hexdigest()[:10]}"


def json_cell(row: Row, column: str, kind: type) -> Any:
    """A cell's list or dict, parsed from JSON if need be. Raises `InputError` for another type."""
    value = row.cell(column)
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        wanted = "list" if kind is list else "object"
        raise InputError(f"row {row.id}: '{column}' must be a JSON {wanted}")
    return value
