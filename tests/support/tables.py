"""Tables and charts for tests, written as text."""

import re
from textwrap import dedent

from PIL import Image as PIL

from openvlharness.documents.tables import find_tables
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import DocumentPage, DocumentTable, TableCell
from openvlharness.media.image import Image, ImageOrigin
from openvlharness.media.pixel_cache import PixelCache


def blank_page(number=None, size=(1000, 1400)):
    return Image(
        f"page-{number}",
        *size,
        "file.pdf",
        render=lambda: PIL.new("RGB", size, "white"),
        cache=PixelCache(),
        origin=ImageOrigin("page", page=number) if number else ImageOrigin(),
    )


def table_page(text, kind="table", title="", **options):
    """Return a page with one table, whose lines are rows with cells between bars.

    A cell may end in a colour, as in "45 @red", and "~67" is an estimate within 1.
    """
    rows = []
    for r, line in enumerate(text.strip().splitlines()):
        cells = []
        for c, cell in enumerate(line.split("|")):
            value, _, color = (part.strip() for part in cell.partition("@"))
            x, y = (40 * r, 100 * c) if kind == "line" else (100 * c, 40 * r)
            estimated = value.startswith("~")
            box = (x, y, x + 30, y + 30)
            cells.append(TableCell(value.lstrip("~"), box, estimated, float(estimated), color))
        rows.append(tuple(cells))
    table = DocumentTable(
        rows[0], tuple(rows[1:]), (0, 0, 900, 600), title=title, kind=kind, **options
    )
    return DocumentPage(blank_page(), tables=(table,))


def layout_regions(text, top=100, slope=0.0):
    """Return the regions of text that is laid out in a fixed-width font, split at double spaces."""
    return [
        TextRegion(match[0], (left, y, left + 10 * len(match[0]), y + 20), 1.0)
        for number, line in enumerate(dedent(text).strip("\n").splitlines())
        for match in re.finditer(r"\S+(?: \S+)*", line)
        for left in [50 + 10 * match.start()]
        for y in [top + 28 * number + slope * (left + 5 * len(match[0]))]
    ]


def layout_page(text, number=1, top=100):
    """Return a page of laid-out text, with the tables that are found in it."""
    regions = layout_regions(text, top)
    return DocumentPage(blank_page(number), tuple(regions), tables=find_tables(regions))
