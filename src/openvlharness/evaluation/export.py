"""Exporting a dataset's predictions and scores as JSON, CSV, TSV and xlsx.

The xlsx writer is built in, because the format is a few small XML files and a run should need no
extra. Text is written as text, so none is evaluated as a formula.
"""

from __future__ import annotations

import codecs
import csv
import io
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from datetime import date
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import IO, Any
from xml.sax.saxutils import escape

from openvlharness.base.delimited import escape_formula
from openvlharness.base.errors import MEGABYTE, ConfigError
from openvlharness.base.files import Journal, atomic_file, write_atomically
from openvlharness.base.text import Json, did_you_mean, to_json
from openvlharness.benchmarks.benchmark import Benchmark, GradedRow
from openvlharness.benchmarks.rows import Row
from openvlharness.evaluation.run_folder import model_folder_name, safe_filename
from openvlharness.evaluation.store import ResultStore, RowKey, RowResult, total_usage
from openvlharness.evaluation.summary import Summary

EXPORT_FORMATS = {"PRED_FORMAT": ("xlsx", "tsv", "json"), "EVAL_FORMAT": ("csv", "json")}
ID_COLUMNS = ("index", "id")
# Matches the marker in a truncated cell, so that readers can reject the file.
TRUNCATION_MARKER = re.compile(r" \[cut: [\d,]+ characters in all;")
MAX_XLSX_CELL_CHARS = 32_767  # in UTF-16 units
MAX_XLSX_ROWS = 1_048_576
INVALID_XML_CHARS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
EXCEL_ESCAPE_START = re.compile("_(?=x[0-9A-Fa-f]{4}_)")  # Excel reads _x0041_ as "A"
OOXML_SCHEMAS = "http://schemas.openxmlformats.org"
SHEET_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml"
RELATIONSHIPS_NAMESPACE = f"{OOXML_SCHEMAS}/officeDocument/2006/relationships"
SPREADSHEET_NAMESPACE = f"{OOXML_SCHEMAS}/spreadsheetml/2006/main"


SheetCell = str | int | float | Decimal | date | None
EXCEL_EPOCH = date(1899, 12, 30)
MAX_SHEET_NAME_CHARS = 31
MAX_EXACT_INTEGER = 10**15  # Excel keeps 15 digits
COLUMN_WIDTH = 18  # a date shows as "####" in the default width
# A cell's `s` is an index into `cellXfs`: 1 is a date, and 2 has two decimals.
XLSX_STYLES = (
    f'<styleSheet xmlns="{SPREADSHEET_NAMESPACE}">'
    '<numFmts><numFmt numFmtId="164" formatCode="yyyy\\-mm\\-dd"/></numFmts>'
    '<fonts><font><sz val="11"/><name val="Calibri"/></font></fonts>'
    '<fills><fill><patternFill patternType="none"/></fill>'
    '<fill><patternFill patternType="gray125"/></fill></fills><borders><border/></borders>'
    '<cellStyleXfs><xf/></cellStyleXfs><cellXfs><xf xfId="0"/>'
    '<xf numFmtId="164" xfId="0" applyNumberFormat="1"/>'
    '<xf numFmtId="2" xfId="0" applyNumberFormat="1"/></cellXfs>'
    '<cellStyles><cellStyle name="Normal" xfId="0" builtinId="0"/></cellStyles></styleSheet>'
)


def _relations(*targets: tuple[str, str]) -> str:
    """An OOXML relationships file, with one link for each type and its target."""
    links = (
        f'<Relationship Id="rId{number}" Type="{RELATIONSHIPS_NAMESPACE}/{kind}" Target="{path}"/>'
        for number, (kind, path) in enumerate(targets, 1)
    )
    namespace = f"{OOXML_SCHEMAS}/package/2006/relationships"
    return f'<Relationships xmlns="{namespace}">{"".join(links)}</Relationships>'


def _workbook_parts(names: Sequence[str]) -> dict[str, str]:
    """The files of a workbook with these sheets, other than the sheets and the shared strings."""
    parts = [("worksheet", f"worksheets/sheet{n}.xml") for n in range(1, len(names) + 1)]
    parts += [("sharedStrings", "sharedStrings.xml"), ("styles", "styles.xml")]
    types = "".join(
        f'<Override PartName="/xl/{path}" ContentType="{SHEET_TYPE}.{kind}+xml"/>'
        for kind, path in [("sheet.main", "workbook.xml"), *parts]
    )
    sheets, used = "", set[str]()
    for number, name in enumerate(names, 1):
        name = re.sub(r"[^\w .-]", "_", name)[:MAX_SHEET_NAME_CHARS]
        name = f"sheet{number}" if name.casefold() in used else name
        used.add(name.casefold())
        sheets += f'<sheet name="{name}" sheetId="{number}" r:id="rId{number}"/>'
    return {
        "[Content_Types].xml": (
            f'<Types xmlns="{OOXML_SCHEMAS}/package/2006/content-types"><Default Extension="rels" '
            f'ContentType="application/vnd.openxmlformats-package.relationships+xml"/>{types}</Types>'
        ),
        "_rels/.rels": _relations(("officeDocument", "xl/workbook.xml")),
        "xl/_rels/workbook.xml.rels": _relations(*parts),
        "xl/workbook.xml": (
            f'<workbook xmlns="{SPREADSHEET_NAMESPACE}" xmlns:r="{RELATIONSHIPS_NAMESPACE}">'
            f"<sheets>{sheets}</sheets></workbook>"
        ),
        "xl/styles.xml": XLSX_STYLES,
    }


def write_workbook(
    file: IO[bytes], sheets: Sequence[tuple[str, Iterable[Sequence[SheetCell]]]]
) -> None:
    """Stream named sheets of rows into an xlsx file. Rows beyond Excel's limit are dropped."""
    shared: list[str] = []
    widths = f'<sheetFormatPr defaultColWidth="{COLUMN_WIDTH}" defaultRowHeight="15"/>'
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, xml in _workbook_parts([name for name, _ in sheets]).items():
            archive.writestr(name, xml)
        for number, (_, rows) in enumerate(sheets, 1):
            with archive.open(f"xl/worksheets/sheet{number}.xml", "w") as sheet:
                start = f'<worksheet xmlns="{SPREADSHEET_NAMESPACE}">{widths}<sheetData>'
                sheet.write(start.encode())
                for row in islice(rows, MAX_XLSX_ROWS):
                    cells = "".join(_cell_xml(cell, shared) for cell in row)
                    sheet.write(f"<row>{cells}</row>".encode())
                sheet.write(b"</sheetData></worksheet>")
        strings = f'<sst xmlns="{SPREADSHEET_NAMESPACE}">{"".join(shared)}</sst>'
        archive.writestr("xl/sharedStrings.xml", strings)


def _cell_xml(cell: SheetCell, shared: list[str]) -> str:
    """The XML of one cell. A date or a number that Excel cannot hold is written as text."""
    if isinstance(cell, bool):
        return f'<c t="b"><v>{cell:d}</v></c>'
    if isinstance(cell, date) and cell.year > 1900:
        return f'<c s="1"><v>{(cell - EXCEL_EPOCH).days}</v></c>'
    if isinstance(cell, int | float | Decimal) and -MAX_EXACT_INTEGER < cell < MAX_EXACT_INTEGER:
        has_cents = isinstance(cell, Decimal) and cell.as_tuple().exponent == -2
        return f'<c s="{2 * has_cents}"><v>{cell}</v></c>'
    return _text_cell_xml("" if cell is None else str(cell), shared)


def _text_cell_xml(text: str, shared: list[str]) -> str:
    """The XML of one text cell, truncated to Excel's limit.

    Text that needs an `_x005F_` escape is appended to the `shared` strings, because openpyxl
    unescapes only those.
    """
    if not text:
        return "<c/>"
    text = INVALID_XML_CHARS.sub("\ufffd", text)
    if len(text.encode("utf-16-le")) > 2 * MAX_XLSX_CELL_CHARS:
        marker = f" [cut: {len(text):,} characters in all; the .jsonl file has them] "
        text = text[:12_000] + marker + text[-4_000:]  # the answer is usually at the end
    text, escapes = EXCEL_ESCAPE_START.subn("_x005F_", text)
    text = escape(text, {"\r": "&#13;"})  # an XML parser turns a bare CR into LF
    element = f'<t xml:space="preserve">{text}</t>'
    if not escapes:
        return f'<c t="inlineStr"><is>{element}</is></c>'
    shared.append(f"<si>{element}</si>")
    return f'<c t="s"><v>{len(shared) - 1}</v></c>'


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
