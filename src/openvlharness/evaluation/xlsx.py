"""Writing Excel (xlsx) workbooks.

The writer is built in, because the format is a few small XML files and a run should need no
extra. Text is written as text, so none is evaluated as a formula.
"""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterable, Sequence
from datetime import date
from decimal import Decimal
from itertools import islice
from typing import IO
from xml.sax.saxutils import escape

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
