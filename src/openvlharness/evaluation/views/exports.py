"""A finished data set's predictions and scores as tables. They are only views of the store."""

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

from openvlharness.base.errors import ConfigError
from openvlharness.base.files import atomic_file, write_atomically
from openvlharness.base.formulas import escape_formula
from openvlharness.base.journal import Journal
from openvlharness.base.json_text import to_json
from openvlharness.base.limits import MEGABYTE
from openvlharness.base.text import Json, nearest
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.scoring import Graded
from openvlharness.evaluation.results import Key, Result, total_usage
from openvlharness.evaluation.runs import model_folder, safe_name
from openvlharness.evaluation.store import Store
from openvlharness.evaluation.summary import Summary
from openvlharness.evaluation.views.workbook import write_workbook

FORMATS = {"PRED_FORMAT": ("xlsx", "tsv", "json"), "EVAL_FORMAT": ("csv", "json")}
ID_COLUMNS = ("index", "id")


class Exports:
    """Making one checks the variables that choose the formats."""

    def __init__(self) -> None:
        self._predictions, self._scores = map(_chosen_format, FORMATS)

    def predictions(self, store: Store, rows: Sequence[Row], repeat: int) -> None:
        """As JSON Lines, which lose nothing, and in the chosen format."""
        stem, columns = _stem(store, repeat), dict[str, None]()
        with atomic_file(lossless := store.folder / f"{stem}.jsonl") as file:
            for row in rows:
                if result := store.result(Key(row.id, repeat)):
                    record = _record(row, result)
                    columns |= dict.fromkeys(record)
                    file.write(to_json(record) + b"\n")
        records = (record for _, record in Journal(lossless).lines())
        with atomic_file(store.folder / f"{stem}.{self._predictions}") as file:
            if self._predictions == "json":
                _write_list(file, records)
            elif self._predictions == "tsv":
                _write_sheet(file, _table(columns, records), "\t")
            else:
                write_workbook(file, _table(columns, records))

    def grades(
        self, store: Store, benchmark: Benchmark, graded: Sequence[Graded], repeat: int
    ) -> None:
        assert benchmark.scorer is not None
        stem = _stem(store, repeat)
        columns = dict.fromkeys(key for item in graded for key in _graded(benchmark, item))
        with atomic_file(store.folder / f"{stem}_per_row.csv") as file:
            _write_sheet(file, _table(columns, (_graded(benchmark, item) for item in graded)))
        for name, data in benchmark.scorer.files(graded, stem).items():
            again = f"repeat{repeat + 1}_" if repeat and stem not in name else ""
            write_atomically(store.folder / safe_name(again + name), data)

    def scores(self, store: Store, summary: Summary) -> None:
        overall = {"breakdown": "overall", "value": "", "rows": summary.done}
        records = [overall | {"score": summary.score}] + [
            {"breakdown": column, "value": value, **asdict(part)}
            for column, parts in summary.breakdowns.items()
            for value, part in parts.items()
        ]
        with atomic_file(store.folder / f"{_stem(store)}_acc.{self._scores}") as file:
            if self._scores == "json":
                _write_list(file, records)
            else:
                _write_sheet(file, _table(records[0], records))

    def remove_scores(self, store: Store) -> None:
        """Those of an earlier time, when the run had answers."""
        names = [f"{_stem(store)}_acc.{suffix}" for suffix in FORMATS["EVAL_FORMAT"]]
        names += [f"{_stem(store, n)}_per_row.csv" for n in range(store.about["repeats"])]
        for name in names:
            (store.folder / name).unlink(missing_ok=True)


def incremental(store: Store) -> Journal:
    return Journal(store.folder / f"{_stem(store)}_incremental.jsonl")


def _chosen_format(variable: str) -> str:
    choices = FORMATS[variable]
    if (chosen := os.environ.get(variable, "").strip().lower() or choices[0]) not in choices:
        raise ConfigError(f"{variable} cannot be '{chosen}'; {nearest(chosen, choices)}")
    return chosen


def _stem(store: Store, repeat: int = 0) -> str:
    return model_folder(store.about["model"]) + (f"_repeat{repeat + 1}" if repeat else "")


def _record(row: Row, result: Result) -> Json:
    is_embedded = "image_path" in row.cells  # otherwise a short `image` is the user's own path
    cells = {k: v for k, v in row.cells.items() if not (k == "image" and is_embedded)}
    typed = result.value if isinstance(result.value, dict) else {}
    extras = {
        "status": result.status,
        "error": result.error,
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
        "prediction": result.exported,
        **{f"prediction.{name}": value for name, value in typed.items()},
        "extra_records": {k: v for k, v in extras.items() if v not in (None, [], {})},
    }


def _graded(benchmark: Benchmark, item: Graded) -> Json:
    grade = item.grade
    return {
        "index": item.row.id,
        "gt": benchmark.gold(item.row),
        "pred": item.attempt.text if grade.read is None else grade.read,
        "score": grade.score,
        **{k: v for k, v in grade.details.items() if not isinstance(v, list | dict)},
        "explanation": grade.explanation,
    }


def write_sheet(path: Path, records: Sequence[Json]) -> None:
    """As CSV that is safe to open in a spreadsheet. The first record's keys are the columns."""
    with atomic_file(path) as file:
        _write_sheet(file, _table(records[0], records))


def _table(columns: Iterable[str], records: Iterable[Json]) -> Iterator[list[str]]:
    yield (names := list(columns))
    for record in records:
        yield [_text(record.get(name)) for name in names]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else to_json(value).decode()


def _write_list(file: IO[bytes], records: Iterable[Json]) -> None:
    file.write(b"[")
    for position, record in enumerate(records):
        file.write(b",\n"[position == 0 :] + to_json(record))
    file.write(b"\n]\n")


def _write_sheet(file: IO[bytes], table: Iterable[list[str]], delimiter: str = ",") -> None:
    """Write CSV or TSV for a spreadsheet, which must neither run a cell nor misread the encoding.

    Excel takes a file for UTF-8 only if it has a byte-order mark. Plain ASCII needs none.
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
