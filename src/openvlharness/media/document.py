"""The document model: a page's text blocks, tables, form fields and tick boxes, with their boxes.

A PDF, a scan, a photo and a screenshot all give the same records. Every box is in the pixels of
`DocumentPage.image`.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from openvlharness.media.detections import TextRegion, Transcript
from openvlharness.media.geometry import Box
from openvlharness.media.image import Image


@dataclass(frozen=True)
class TextBlock:
    """A paragraph or a heading: lines that are read one after the other."""

    lines: tuple[TextRegion, ...]
    box: Box
    kind: Literal["paragraph", "heading"] = "paragraph"

    @property
    def text(self) -> str:
        """The block's lines, joined by newlines."""
        return "\n".join(line.text for line in self.lines)


@dataclass(frozen=True)
class TableCell:
    """One cell of a table. An empty cell has no text, but still has its box."""

    text: str
    box: Box
    estimated: bool = False
    """Whether the value was measured against a chart's axis, and is not printed."""
    tolerance: float = 0.0
    """How far an estimated value may be from the true one."""
    color: str = ""
    """In a chart, the colour of the bar, slice or series, such as "red" or "dark blue"."""


@dataclass(frozen=True)
class DocumentTable:
    """A printed table, or the data of a chart. Every row has a cell for each column."""

    header: tuple[TableCell, ...]
    """The column headings; empty if the table has none. For a chart: its category axis, and then
    each series."""
    rows: tuple[tuple[TableCell, ...], ...]
    box: Box
    _: KW_ONLY
    title: str = ""
    kind: Literal["table", "bar", "line", "pie"] = "table"
    unit: str = ""
    """The title of a chart's value axis, such as "Revenue in billion U.S. dollars"."""
    complete: bool = True
    """False if some of a chart's data may be missing, so that no total, count or extreme holds."""


@dataclass(frozen=True)
class FormField:
    """A label and the value that is filled in for it."""

    label: TextRegion
    value: TextRegion | None
    """None if the field is empty."""


@dataclass(frozen=True)
class Checkbox:
    """A tick box or a radio button."""

    label: TextRegion
    box: Box
    checked: bool | None
    """None if its state is unclear."""
    group: str = ""
    """The label of the choice that it is an option of, such as "Plan"."""


@dataclass(frozen=True)
class DocumentPage(Transcript):
    """The content of one page, photo or screenshot."""

    image: Image
    """The page that was read."""
    regions: tuple[TextRegion, ...] = ()
    """Each run of words on one line, split where there is a wide gap."""
    _: KW_ONLY
    text: str = ""
    """All the text in reading order, with tables as Markdown."""
    model: str = ""
    """Where the text came from: an OCR model, the PDF's text layer, or both."""
    blocks: tuple[TextBlock, ...] = ()
    """The text outside tables, in reading order."""
    tables: tuple[DocumentTable, ...] = ()
    fields: tuple[FormField, ...] = ()
    checkboxes: tuple[Checkbox, ...] = ()


@dataclass(frozen=True)
class PageText:
    """A page's plain text, read quickly for search.

    It may include text that the page hides, so quote from the `DocumentPage` instead.
    """

    text: str
    complete: bool = True
    """False if the page may show more text: in a picture, or in a script that was not read."""
