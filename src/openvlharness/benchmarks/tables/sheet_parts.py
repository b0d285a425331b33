"""What a worksheet holds besides its values, which openpyxl's streaming reader leaves out."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

Position = tuple[int, int]
"""A cell's row and column, both from 1."""
MAX_OVERLAP = 50_000  # in EMU, about 5 pixels, by which a picture may reach into another row


@dataclass(frozen=True)
class Picture:
    """A picture that floats over the cells. `part` is its file in the workbook, if it has one."""

    row: int
    column: int
    last_row: int | None
    """None if the workbook does not say where it ends, and it starts in the middle of a row."""
    part: str | None
    is_edited: bool


@dataclass
class SheetParts:
    merged: dict[Position, Position] = field(default_factory=dict)
    """The last cell of each merged range, by its first."""
    hidden_rows: set[int] = field(default_factory=set)
    uncalculated: set[Position] = field(default_factory=set)
    in_cell_pictures: set[Position] = field(default_factory=set)
    pictures: list[Picture] = field(default_factory=list)


def read_sheet_parts(archive: ZipFile, sheet: str) -> SheetParts:
    """`sheet` is the path of the worksheet's XML in the archive."""
    from openpyxl.utils import range_boundaries

    parts, row = SheetParts(), 0
    # Libraries that cannot calculate store 0 for each formula, and ask Excel to do it on opening.
    settings = fromstring(archive.read("xl/workbook.xml")).find("{*}calcPr")
    zero_is_unset = settings is not None and settings.get("fullCalcOnLoad") in ("1", "true")
    with archive.open(sheet) as xml:
        for _, element in iterparse(xml):
            if (tag := element.tag.rpartition("}")[2]) == "row":
                row = int(float(element.get("r", row + 1)))
                if element.get("hidden") in ("1", "true"):
                    parts.hidden_rows.add(row)
                _note_cells(element, row, parts, zero_is_unset)
                element.clear()
            elif tag == "mergeCell":
                left, top, right, bottom = range_boundaries(element.attrib["ref"])
                parts.merged[top, left] = bottom, right
    for target in _relationships(archive, sheet, "/drawing").values():
        parts.pictures += _pictures(archive, target)
    return parts


def _note_cells(cells: Element, row: int, parts: SheetParts, zero_is_unset: bool) -> None:
    from openpyxl.utils import coordinate_to_tuple

    column = 0
    for cell in cells:
        column = coordinate_to_tuple(name)[1] if (name := cell.get("r")) else column + 1
        formula, value = cell.findtext("{*}f"), cell.findtext("{*}v")
        if cell.get("vm") or "DISPIMG(" in (formula or ""):  # Excel's way, and WPS's
            parts.in_cell_pictures.add((row, column))
        elif formula is not None:
            is_empty_text = value == "" and cell.get("t") == "str"
            if not (value or is_empty_text) or (value == "0" and zero_is_unset):
                parts.uncalculated.add((row, column))


def _relationships(archive: ZipFile, part: str, kind: str) -> dict[str, str]:
    """By id, the paths of the parts of one kind that `part` refers to."""
    folder, name = posixpath.split(part)
    try:
        listed = fromstring(archive.read(f"{folder}/_rels/{name}.rels"))
    except KeyError:
        return {}
    return {
        each.attrib["Id"]: posixpath.normpath(posixpath.join(folder, target)).lstrip("/")
        for each in listed
        if each.attrib["Type"].endswith(kind) and each.get("TargetMode") != "External"
        if (target := each.attrib["Target"])
    }


def _pictures(archive: ZipFile, drawing: str) -> Iterator[Picture]:
    images = _relationships(archive, drawing, "/image")
    for anchor in fromstring(archive.read(drawing)):
        row, column = _number(anchor, "from", "row") + 1, _number(anchor, "from", "col") + 1
        last_row = None
        if anchor.find("{*}to") is not None:
            reaches_in = _number(anchor, "to", "rowOff") > MAX_OVERLAP
            last_row = max(row, _number(anchor, "to", "row") + reaches_in)
        elif anchor.find("{*}from") is not None:
            last_row = row if _number(anchor, "from", "rowOff") <= MAX_OVERLAP else None
        for picture in anchor.iterfind(".//{*}pic"):
            blip = picture.find(".//{*}blip")
            ids = [] if blip is None else [v for k, v in blip.items() if k.endswith("}embed")]
            part = images.get(ids[0]) if ids else None
            yield Picture(row, column, last_row, part, _is_edited(picture))


def _number(anchor: Element, corner: str, name: str) -> int:
    return int(anchor.findtext(f"{{*}}{corner}/{{*}}{name}") or 0)


def _is_edited(picture: Element) -> bool:
    """Whether it is shown cropped, turned or flipped, and so differs from its file."""
    edits = [*picture.iterfind(".//{*}srcRect"), *picture.iterfind(".//{*}xfrm")]
    return any(value not in ("0", "false") for edit in edits for value in edit.attrib.values())
