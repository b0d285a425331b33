"""Extracting the same fields from many files, as a run of the evaluation runner."""

from __future__ import annotations

import os
import shutil
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs

from openvlharness.agents.output import JsonFormat
from openvlharness.agents.schema_fields import SchemaRecord, parse_schema
from openvlharness.api.extracted_row import ExtractedRow
from openvlharness.api.reasoner import Reasoner
from openvlharness.base.dates import DateOrder
from openvlharness.base.errors import InputError, OvlError
from openvlharness.base.files import write_atomically
from openvlharness.base.schemas import SchemaChecker
from openvlharness.base.text import Json, escape_surrogates, json_hash, pluralize, to_json
from openvlharness.benchmarks.custom.fields import EXTRACTION_QUESTION, FieldScorer, parse_fields
from openvlharness.config.schema import EvaluationSection
from openvlharness.config.validation import validate_as
from openvlharness.evaluation.dataset_runner import EvalCallbacks
from openvlharness.evaluation.extracted_rows import (
    build_row,
    settle_dates,
    without_doubtful_values,
)
from openvlharness.evaluation.run import run_eval
from openvlharness.evaluation.spec import EvalSpec
from openvlharness.evaluation.store import RowResult
from openvlharness.media.folders import list_media_files
from openvlharness.media.video_file import VIDEO_SUFFIXES

OWN_COLUMNS = ("file", "check", "sources")
RUNNER_SETTINGS = {"num_proc", "workers", "scheduler", "max_cost", "max_total_tokens"}


@dataclass
class ExtractionJob:
    """One extraction: its files, its schema, and the rows that are finished so far.

    Finished rows are stored until the job is complete, so the same job resumes after any stop.
    """

    files: dict[str, Path]
    """The input files, by the name that their rows get."""
    schema: Json
    date_order: DateOrder | None = None
    on_row: Callable[[ExtractedRow], object] = lambda _: None
    """Called with each finished row, and again at the end if the other files settle its date."""
    work_dir: Path | None = None
    """Where finished rows wait, in place of the configuration's or the cache directory."""
    _checked_only: bool = field(default=False, init=False)
    _rows: dict[str, ExtractedRow] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.date_order not in (None, "day_first", "month_first"):
            raise InputError("the date order is day_first or month_first")
        record = parse_schema(SchemaChecker(self.schema), self.schema)
        if not isinstance(record, SchemaRecord):
            raise InputError("the schema has no fields; make it an object with properties")
        if taken := [name for name in record.fields if name in OWN_COLUMNS]:
            raise InputError(f"'{taken[0]}' is a column of every table; rename that field")
        self._record = record

    @property
    def rows(self) -> list[ExtractedRow]:
        """The finished rows, in the order of the files."""
        rows = settle_dates([self._rows[name] for name in self.files if name in self._rows])
        return [*map(self._shown, rows)]

    async def run(self, agent: Reasoner, callbacks: EvalCallbacks | None = None) -> None:
        """Extract from the files that are left. Raises `OvlError` if the run stops early."""
        config = agent.recipe.config
        self._checked_only = config.agent.checked_only  # it applies to values, not to whole rows
        changes = {"agent": config.agent.model_copy(update={"checked_only": False})}
        question = EXTRACTION_QUESTION
        question += f" Dates are {self.date_order.replace('_', ' ')}." if self.date_order else ""
        folder = self._prepare_folder(config.evaluation)
        settings = config.evaluation.model_dump(include=RUNNER_SETTINGS, exclude_unset=True)
        settings |= {"question": question, "schema": str(folder / "schema.json")}
        settings |= {"work_dir": str(folder), "save_images": "none"}
        evaluation = validate_as(EvaluationSection, settings)
        spec = EvalSpec(
            config=config.model_copy(update=changes | {"evaluation": evaluation}),
            sources=[folder / "files.jsonl"],
            solver_factory=agent.recipe.build,
            mode="infer",
            scorer=FieldScorer(),  # unused, but the default would remark on the missing answers
            resume="if_possible",
            on_result=self._add,
        )
        (summary,) = await run_eval(spec, agent.runtime, callbacks)
        if summary.stopped:
            done = f"{summary.done:,} of {pluralize(summary.rows, 'file')}"
            raise OvlError(f"stopped after {done}: {summary.stopped}")
        for row in self.rows:
            if row != self._shown(self._rows[row.file]):
                self.on_row(row)
        shutil.rmtree(folder, ignore_errors=True)  # it holds the text of the user's documents

    def _add(self, result: RowResult) -> None:
        row = self._rows[result.id] = build_row(result, self._record)
        self.on_row(self._shown(row))

    def _shown(self, row: ExtractedRow) -> ExtractedRow:
        return without_doubtful_values(row) if self._checked_only else row

    def _prepare_folder(self, settings: EvaluationSection) -> Path:
        """Write the job's table of files and its schema where workers can load them."""
        root = platformdirs.user_cache_path("openvlharness")
        root = Path(os.environ.get("OVL_CACHE_DIR") or root)
        if "work_dir" in settings.model_fields_set:
            root = Path(settings.work_dir)
        root = self.work_dir or root
        # Files that are added to the same folders join the same job.
        key = [os.path.commonpath([path.parent for path in self.files.values()]), self.schema]
        folder = root.expanduser().absolute() / "extractions" / json_hash(key)[:16]
        paths = {name: escape_surrogates(str(path)) for name, path in self.files.items()}
        rows = ({"id": name, "image": [path]} for name, path in paths.items())
        write_atomically(folder / "files.jsonl", b"".join(to_json(row) + b"\n" for row in rows))
        write_atomically(folder / "schema.json", to_json(self.schema))
        return folder


def extract_files(
    agent: Reasoner,
    paths: Sequence[str | os.PathLike[str]],
    fields: str | Sequence[str] | None,
    schema: Any,
    date_order: DateOrder | None,
    on_row: Callable[[ExtractedRow], object] | None,
) -> list[ExtractedRow]:
    """Run an extraction to its end, for `Reasoner.extract`. Skipped files are warned of."""
    notices: list[str] = []
    job = ExtractionJob(list_files(paths, notices), extraction_schema(fields, schema), date_order)
    for notice in notices:
        warnings.warn(notice, stacklevel=4)
    job.on_row = on_row or job.on_row
    agent.runtime.run(job.run(agent))
    return job.rows


def list_files(paths: Sequence[str | os.PathLike[str]], notices: list[str]) -> dict[str, Path]:
    """List the given files, and the images and documents in the given folders, by their names."""
    files: dict[Path, str] = {}
    for given in paths:
        if not isinstance(given, str | os.PathLike):
            raise InputError(f"give the paths of files or folders, not {type(given).__name__}")
        if not (path := Path(given).expanduser()).exists():
            raise InputError(f"{given}: no such file or folder")
        if not path.is_dir():
            files.setdefault(path.absolute(), os.fspath(given))
        for name in list_media_files(path, notices) if path.is_dir() else ():
            shown = name if len(paths) == 1 else (Path(given) / name).as_posix()
            files.setdefault(path.absolute() / name, shown)
    if videos := [path for path in files if path.suffix.lower() in VIDEO_SUFFIXES]:
        example = escape_surrogates(files[videos[0]])
        notices.append(f"Skipped {pluralize(len(videos), 'video')}, such as {example}.")
    if len(videos) == len(files):
        raise InputError("name the images or PDFs to extract from, or a folder of them")
    named: dict[str, Path] = {}
    for path, name in files.items():
        name = escape_surrogates(name).strip()  # as the runner reads a row's id
        if path not in videos and named.setdefault(name, path) != path:
            raise InputError(f"two files would both be the row '{name}'; rename one")
    return named


def extraction_schema(fields: str | Sequence[str] | None, schema: Any) -> Json:
    """Return the JSON Schema for `fields`, or else `schema` with every field allowed to be null.

    A schema for a list becomes the field `items`.
    """
    if (fields is None) == (schema is None):
        raise InputError("give either fields, such as merchant,date:date,total:money, or a schema")
    if fields is not None:
        return parse_fields(fields)
    root = dict(JsonFormat(schema).schema)
    if root.get("type") == "array":
        shared = {key: root.pop(key) for key in ("$schema", "$defs", "definitions") if key in root}
        root = shared | {"type": "object", "properties": {"items": root}}
    return dict(_allow_nulls(root))


def _allow_nulls(part: Any) -> Any:
    if isinstance(part, list):
        return [_allow_nulls(each) for each in part]
    if not isinstance(part, dict):
        return part
    if not isinstance(properties := part.get("properties"), dict):
        return {key: _allow_nulls(each) for key, each in part.items()}
    rest = {key: each for key, each in part.items() if key not in ("properties", "required")}
    nullable = {k: {"anyOf": [_allow_nulls(v), {"type": "null"}]} for k, v in properties.items()}
    return _allow_nulls(rest) | {"properties": nullable}
