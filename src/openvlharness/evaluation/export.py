"""Exporting a dataset's predictions and scores as JSON, CSV, TSV and xlsx."""

from __future__ import annotations

import codecs
import csv
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from openvlharness.base.delimited import escape_formula
from openvlharness.base.errors import MEGABYTE, ConfigError
from openvlharness.base.files import Journal, atomic_file, write_atomically
from openvlharness.base.text import Json, did_you_mean, to_json
from openvlharness.benchmarks.benchmark import Benchmark, GradedRow
from openvlharness.benchmarks.rows import Row
from openvlharness.evaluation.run_folder import model_folder_name, safe_filename
from openvlharness.evaluation.store import ResultStore, RowKey, RowResult, total_usage
from openvlharness.evaluation.summary import Summary
from openvlharness.evaluation.xlsx import write_workbook

EXPORT_FORMATS = {"PRED_FORMAT": ("xlsx", "tsv", "json"), "EVAL_FORMAT": ("csv", "json")}
ID_COLUMNS = ("index", "id")


class TableExporter:
    """Writes a dataset's predictions and scores as tables in its folder.

    The formats come from `PRED_FORMAT` and `EVAL_FORMAT`, which the constructor validates.
    """

    def __init__(self) -> None:
        self._prediction_format, self._score_format = map(_format_from_environment, EXPORT_FORMATS)

    def write_predictions(self, store: ResultStore, rows: Sequence[Row], repeat: int) -> None:
        """Write one repeat's predictions as lossless JSON Lines, and again in the chosen format."""
        stem, columns = _file_stem(store, repeat), dict[str, None]()
        with atomic_file(lossless := store.folder / f"{stem}.jsonl") as file:
            for row in rows:
                if result := store.result(RowKey(row.id, repeat)):
                    record = _prediction_record(row, result)
                    columns |= dict.fromkeys(record)
                    file.write(to_json(record) + b"\n")
        records = (record for _, record in Journal(lossless).lines())
        _write_table(store.folder / f"{stem}.{self._prediction_format}", columns, records)

    def write_grades(
        self, store: ResultStore, benchmark: Benchmark, graded: Sequence[GradedRow], repeat: int
    ) -> None:
        """Write one repeat's per-row grades as CSV, and the scorer's extra files."""
        assert benchmark.scorer is not None
        stem = _file_stem(store, repeat)
        columns = dict.fromkeys(key for item in graded for key in _grade_record(benchmark, item))
        records = (
            _grade_record(benchmark, item, store.result(RowKey(item.row.id, repeat)))
            for item in graded
        )
        _write_table(store.folder / f"{stem}_per_row.csv", columns, records)
        for name, data in benchmark.scorer.files(graded, stem).items():
            prefix = f"repeat{repeat + 1}_" if repeat and stem not in name else ""
            write_atomically(store.folder / safe_filename(prefix + name), data)

    def write_scores(self, store: ResultStore, summary: Summary) -> None:
        """Write the overall score and its breakdowns."""
        overall = {"breakdown": "overall", "value": "", "rows": summary.done}
        records = [overall | {"score": summary.score}] + [
            {"breakdown": column, "value": value, **asdict(part)}
            for column, parts in summary.breakdowns.items()
            for value, part in parts.items()
        ]
        path = store.folder / f"{_file_stem(store)}_acc.{self._score_format}"
        _write_table(path, records[0], records)

    def remove_scores(self, store: ResultStore) -> None:
        """Delete the score tables that an earlier invocation of the run wrote."""
        names = [f"{_file_stem(store)}_acc.{suffix}" for suffix in EXPORT_FORMATS["EVAL_FORMAT"]]
        names += [f"{_file_stem(store, n)}_per_row.csv" for n in range(store.about["repeats"])]
        for name in names:
            (store.folder / name).unlink(missing_ok=True)


def incremental_journal(store: ResultStore) -> Journal:
    """The JSON Lines file to which `--incremental-json` appends each prediction as it arrives."""
    return Journal(store.folder / f"{_file_stem(store)}_incremental.jsonl")


def _format_from_environment(variable: str) -> str:
    choices = EXPORT_FORMATS[variable]
    if (chosen := os.environ.get(variable, "").strip().lower() or choices[0]) not in choices:
        raise ConfigError(f"{variable} cannot be '{chosen}'; {did_you_mean(chosen, choices)}")
    return chosen


def _file_stem(store: ResultStore, repeat: int = 0) -> str:
    return model_folder_name(store.about["model"]) + (f"_repeat{repeat + 1}" if repeat else "")


def _prediction_record(row: Row, result: RowResult) -> Json:
    is_embedded = "image_path" in row.cells  # otherwise a short `image` is the user's own path
    cells = {k: v for k, v in row.cells.items() if not (k == "image" and is_embedded)}
    typed_answer = result.value if isinstance(result.value, dict) else {}
    extras = {
        "status": result.status,
        "error": result.error,
        "basis": result.basis,
        "sources": result.sources,
        "fields": result.fields,
        "value": result.value,
        "artefact": result.artefact,
        "tool_detections": result.detections,
        "degradations": [{"kind": k, "text": text} for k, text in result.degradations.items()],
        "team": result.team,
        "usage": total_usage(result.usage),
        "n_tool_calls": sum(result.tools.values()),
        "latency_s": round(result.seconds, 3),
    }
    return {
        **({} if any(column in cells for column in ID_COLUMNS) else {"index": row.id}),
        **cells,
        "prediction": result.exported_prediction,
        **{f"prediction.{name}": value for name, value in typed_answer.items()},
        "extra_records": {k: v for k, v in extras.items() if v not in (None, [], {})},
    }


def _grade_record(benchmark: Benchmark, item: GradedRow, result: RowResult | None = None) -> Json:
    grade = item.grade
    return {
        "index": item.row.id,
        "gt": benchmark.gold(item.row),
        "pred": item.attempt.text if grade.read is None else grade.read,
        "score": grade.score,
        **{k: v for k, v in grade.details.items() if not isinstance(v, list | dict)},
        "explanation": grade.explanation,
        "question": result.question if result else "",
        "file": "; ".join(file.path for file in (result and result.files) or ()),
    }


def write_csv(path: Path, records: Sequence[Json]) -> None:
    """Write records as a spreadsheet-safe CSV file. The first record's keys are the columns."""
    _write_table(path, records[0], records)


def _write_table(path: Path, columns: Iterable[str], records: Iterable[Json]) -> None:
    """Write records in the format that the path's suffix names: json, xlsx, tsv or csv."""
    with atomic_file(path) as file:
        if path.suffix == ".json":
            _write_json_list(file, records)
        elif path.suffix == ".xlsx":
            write_workbook(file, [("predictions", _to_table(columns, records))])
        else:
            delimiter = "\t" if path.suffix == ".tsv" else ","
            write_safe_csv(file, _to_table(columns, records), delimiter)


def _to_table(columns: Iterable[str], records: Iterable[Json]) -> Iterator[list[str]]:
    yield (names := list(columns))
    for record in records:
        yield [_cell_text(record.get(name)) for name in names]


def _cell_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else to_json(value).decode()


def _write_json_list(file: IO[bytes], records: Iterable[Json]) -> None:
    file.write(b"[")
    for position, record in enumerate(records):
        file.write((b",\n" if position else b"\n") + to_json(record))
    file.write(b"\n]\n")


def write_safe_csv(file: IO[bytes], table: Iterable[list[str]], delimiter: str) -> None:
    """Write CSV or TSV that is safe to open in a spreadsheet.

    Cells that look like formulas are escaped. Non-ASCII text gets a byte-order mark, without which
    Excel does not read it as UTF-8.
    """
    is_ascii = True
    with tempfile.SpooledTemporaryFile(8 * MEGABYTE) as body:
        text = io.TextIOWrapper(body, "utf-8", "replace", newline="")
        writer = csv.writer(text, delimiter=delimiter)
        for row in table:
            is_ascii = is_ascii and all(cell.isascii() for cell in row)
            writer.writerow(map(escape_formula, row))
        text.detach().seek(0)
        file.write(b"" if is_ascii else codecs.BOM_UTF8)
        shutil.copyfileobj(body, file)
