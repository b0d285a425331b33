"""Writing a table as xlsx. Every cell is text, so nothing in it is ever taken for a formula.

The format takes a few small files, so we write them ourselves, and a run needs no extra.
"""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterable, Sequence
from typing import IO
from xml.sax.saxutils import escape

LONGEST_CELL = 32_767  # in UTF-16 units
MOST_ROWS = 1_048_576
NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
LIKE_AN_ESCAPE = re.compile("_(?=x[0-9A-Fa-f]{4}_)")  # Excel reads _x0041_ as "A"
SCHEMAS = "http://schemas.openxmlformats.org"
SHEET_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml"
RELATIONS = f"{SCHEMAS}/officeDocument/2006/relationships"
MAIN = f"{SCHEMAS}/spreadsheetml/2006/main"


def _relations(**targets: str) -> str:
    links = (
        f'<Relationship Id="rId{number}" Type="{RELATIONS}/{kind}" Target="{target}"/>'
        for number, (kind, target) in enumerate(targets.items(), 1)
    )
    namespace = f"{SCHEMAS}/package/2006/relationships"
    return f'<Relationships xmlns="{namespace}">{"".join(links)}</Relationships>'


PARTS = {
    "[Content_Types].xml": (
        f'<Types xmlns="{SCHEMAS}/package/2006/content-types"><Default Extension="rels" '
        'ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
        f'<Override PartName="/xl/workbook.xml" ContentType="{SHEET_TYPE}.sheet.main+xml"/>'
        f'<Override PartName="/xl/worksheets/sheet1.xml" ContentType="{SHEET_TYPE}.worksheet+xml"/>'
        '<Override PartName="/xl/sharedStrings.xml" '
        f'ContentType="{SHEET_TYPE}.sharedStrings+xml"/></Types>'
    ),
    "_rels/.rels": _relations(officeDocument="xl/workbook.xml"),
    "xl/_rels/workbook.xml.rels": _relations(
        worksheet="worksheets/sheet1.xml", sharedStrings="sharedStrings.xml"
    ),
    "xl/workbook.xml": (
        f'<workbook xmlns="{MAIN}" xmlns:r="{RELATIONS}"><sheets>'
        '<sheet name="predictions" sheetId="1" r:id="rId1"/></sheets></workbook>'
    ),
}


def write_workbook(file: IO[bytes], rows: Iterable[Sequence[str]]) -> None:
    shared: list[str] = []
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, xml in PARTS.items():
            archive.writestr(name, xml)
        with archive.open("xl/worksheets/sheet1.xml", "w") as sheet:
            sheet.write(f'<worksheet xmlns="{MAIN}"><sheetData>'.encode())
            for _, row in zip(range(MOST_ROWS), rows, strict=False):
                sheet.write(f"<row>{''.join(_cell(text, shared) for text in row)}</row>".encode())
            sheet.write(b"</sheetData></worksheet>")
        archive.writestr("xl/sharedStrings.xml", f'<sst xmlns="{MAIN}">{"".join(shared)}</sst>')


def _cell(text: str, shared: list[str]) -> str:
    """Text that needs an escape is added to `shared`: openpyxl undoes escapes only there."""
    if not text:
        return "<c/>"
    text = NOT_IN_XML.sub("\ufffd", text)
    if len(text) > LONGEST_CELL // 2 and len(text.encode("utf-16-le")) > 2 * LONGEST_CELL:
        mark = f" [cut: {len(text):,} characters in all; the .jsonl file has them] "
        text = text[:12_000] + mark + text[-4_000:]  # the answer is usually at the end
    text, escapes = LIKE_AN_ESCAPE.subn("_x005F_", text)
    text = escape(text, {"\r": "&#13;"})  # an XML parser turns a bare CR into LF
    element = f'<t xml:space="preserve">{text}</t>'
    if not escapes:
        return f'<c t="inlineStr"><is>{element}</is></c>'
    shared.append(f"<si>{element}</si>")
    return f'<c t="s"><v>{len(shared) - 1}</v></c>'
