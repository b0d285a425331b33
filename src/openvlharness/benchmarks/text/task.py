"""The base class of the text benchmarks, their data sources, and the base class of their answer
formats.
"""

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


class TextAnswerFormat(ABC, Generic[T]):
    """`contract` names the prompt that asks for the form, and `missing` says that it is absent."""

    prompt_name: ClassVar[str]
    missing_message: ClassVar[str]

    @abstractmethod
    def find(self, text: str) -> T | None: ...

    def vote_key(self, value: T) -> object:
        """What a vote compares."""
        return value

    @property
    def instruction(self) -> str:
        return load_prompt(__package__, self.prompt_name)

    def read(self, reply: str) -> T | None:
        return self.find(strip_control_text(reply))

    def extract(self, text: str) -> T:
        if (value := self.read(text)) is None:
            raise FormatError(self.missing_message)
        return value

    def same(self, a: T, b: T) -> bool:
        return self.vote_key(a) == self.vote_key(b)

    def prediction(self, reply: str) -> str:
        """The whole reply, unless its answer tag holds what the task asks for."""
        tagged = extract_tagged_answer(reply)
        if tagged is not None and self.read(tagged) is not None:
            return tagged
        return extract_prediction(re.sub("(?i)</?answer>", "\n", reply))


def strip_control_text(reply: str) -> str:
    """A reply without its thinking, and without the word by which a manager ends the work."""
    return re.sub(r"\bTERMINATE\b", "", after_reasoning(reply))


TABLE_SUFFIXES = (".jsonl", ".json", ".parquet", ".csv", ".tsv")


@dataclass(frozen=True)
class TaskDataSource:
    """`published` are patterns of the repository's files. A copy may be named as in `local`."""

    repo: str
    hub_patterns: Sequence[str]
    local_pattern: str = ""

    async def files(
        self, task: str, folder: str | None, resources: BenchmarkResources
    ) -> list[Path]:
        """A named folder is taken as it is, even if it holds only a part of the data."""
        if folder:
            return await asyncio.to_thread(self._files_in, resolve_task_folder(folder, task))
        repo, paths = DatasetRepo(self.repo, resources.folder / task, resources.report), []
        for name in self.hub_patterns:
            paths += (
                await repo.fetch_matching(name) if "*" in name else [await repo.fetch_file(name)]
            )
        return paths

    def _files_in(self, folder: Path) -> list[Path]:
        found = [path for name in self.hub_patterns for path in sorted(folder.glob(name))]
        if not found and self.local_pattern:
            found = [
                path
                for path in sorted(folder.glob(self.local_pattern))
                if path.suffix in TABLE_SUFFIXES
            ]
        if not found:
            raise InputError(
                f"{folder} has no {self.hub_patterns[0]}: put the files of {self.repo} there, "
                "or leave the setting 'folder' out to download them"
            )
        return found


def resolve_task_folder(setting: str, task: str) -> Path:
    """One folder can serve several tasks, with a subfolder for each."""
    folder = Path(setting).expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder}: there is no such folder; check the settings of {task}")
    return folder / task if (folder / task).is_dir() else folder


class TextTaskSettings(ConfigSection):
    folder: str | None = None


class TextTask(Benchmark):
    """`id_columns` are tried in order for a row's id."""

    split = "test"
    lazy_columns: Sequence[str] = ()
    source: ClassVar[TaskDataSource]
    id_columns: ClassVar[Sequence[str]] = ("id",)

    Settings: ClassVar[type[ConfigSection]] = TextTaskSettings

    @property
    def defaults(self) -> Json:
        return {"team": {"topology": "single", "roles": self.name}, "capabilities": {"tools": {}}}

    def splits(self, rows: Sequence[Row]) -> Mapping[str, Sequence[str]]:
        """Without the ids that `rows` lacks, as a part of the data or one category does."""
        listed = json.loads((files(__package__) / "splits" / f"{self.name}.json").read_bytes())
        present = {row.id for row in rows}
        return {split: [each for each in ids if each in present] for split, ids in listed.items()}

    def row_id(self, row: Row) -> str:
        return next(filter(None, map(row.text, self.id_columns)), "")

    def normalize_row(self, row: Row, position: int) -> Row:
        return replace(row, id=self.row_id(row) or str(position))

    def assign_ids(self, rows: Iterable[Row]) -> list[Row]:
        """With their ids. Of rows that share one, the first stays."""
        by_id: dict[str, Row] = {}
        for position, row in enumerate(rows):
            adopted = self.normalize_row(row, position)
            by_id.setdefault(adopted.id, adopted)
        return list(by_id.values())

    async def data_files(self, resources: BenchmarkResources) -> list[Path]:
        return await self.source.files(self.name, self.settings.folder, resources)

    async def read_rows(self, resources: BenchmarkResources, **options: Any) -> list[Row]:
        """The rows of all the task's files. `options` are those of `read_table`."""
        paths = await self.data_files(resources)
        return await asyncio.to_thread(
            lambda: [
                row for path in paths for row in read_table(path, self.lazy_columns, **options)
            ]
        )


def hashed_id(task: str, text: str) -> str:
    digest = hashlib.md5(replace_surrogates(text).strip().encode(), usedforsecurity=False)
    return f"{task}_{digest.hexdigest()[:10]}"


def json_cell(row: Row, column: str, kind: type) -> Any:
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
