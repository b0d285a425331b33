"""The document model: a page's text blocks, tables, form fields and tick boxes, with their boxes.

A PDF, a scan, a photo and a screenshot all give the same records. Every box is in the pixels of
`DocumentPage.image`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, is_dataclass, replace
from typing import Any, Literal, TypeVar, cast

from openvlharness.media.detections import TextRegion, Transcript
from openvlharness.media.geometry import Box, as_boxes, clip_boxes
from openvlharness.media.image import Image

Boxed = TypeVar("Boxed")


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
    section: str = ""
    """The heading that it stands under, such as "Emergency contact"."""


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
    """The page that was read. If that was sideways or skewed, this is its upright rotation."""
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
    warnings: tuple[str, ...] = ()
    """Why some of the page was not read, and what would help."""

    def on_input_image(self) -> DocumentPage:
        """Return the page with every box in the pixels of the image as it was given."""
        if not (self.image.rotation and (parent := self.image.parent)):
            return self
        transform = self.image.to_parent

        def move(box: Box) -> Box:
            moved = clip_boxes(transform(as_boxes(box)), parent.size)
            return tuple(moved[0].round(1).tolist())

        page = map_boxes(self, move)
        return replace(page, image=parent, unreadable=tuple(map(move, self.unreadable)))

    def to_dict(self) -> dict[str, Any]:
        """Return the page as JSON values, with boxes in the pixels of the image as it was given."""
        page = self.on_input_image()
        return {
            "file": page.image.file,
            "page": page.image.original.origin.page,
            "width": page.image.width,
            "height": page.image.height,
            "rotation": self.image.rotation,
            "read_by": page.model,
            "text": page.text,
            "blocks": [{"kind": b.kind, "text": b.text, "box": list(b.box)} for b in page.blocks],
            "lines": [{**_located(region), "score": region.score} for region in page.regions],
            "tables": [
                {
                    "kind": table.kind,
                    "title": table.title,
                    "box": list(table.box),
                    "header": list(map(_located, table.header)),
                    "rows": [list(map(_located, row)) for row in table.rows],
                }
                for table in page.tables
            ],
            "fields": [
                {"label": _located(field.label), "value": field.value and _located(field.value)}
                for field in page.fields
            ],
            "checkboxes": [
                {"label": c.label.text, "group": c.group, "checked": c.checked, "box": list(c.box)}
                for c in page.checkboxes
            ],
            "unreadable": list(map(list, page.unreadable)),
            "warnings": list(page.warnings),
        }


def map_boxes(value: Boxed, move: Callable[[Box], Box]) -> Boxed:
    """Return a copy of a page, or of any part of one, with `move` applied to every `box` in it."""

    def moved(part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple(map(moved, part))
        if isinstance(part, Image) or not is_dataclass(part) or isinstance(part, type):
            return part
        items = vars(part).items()
        return replace(part, **{k: move(v) if k == "box" else moved(v) for k, v in items})

    return cast(Boxed, moved(value))


def _located(item: TextRegion | TableCell) -> dict[str, Any]:
    is_estimated = isinstance(item, TableCell) and item.estimated
    box = [round(float(edge), 1) for edge in item.box]
    return {"text": item.text, "box": box} | ({"estimated": True} if is_estimated else {})


@dataclass(frozen=True)
class PageText:
    """A page's plain text, read quickly for search.

    It may include text that the page hides, so quote from the `DocumentPage` instead.
    """

    text: str
    complete: bool = True
    """False if the page may show more text: in a picture, or in a script that was not read."""
