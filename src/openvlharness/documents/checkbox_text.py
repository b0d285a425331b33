"""Showing the state of each tick box in a page's text, since OCR drops or misreads the marks."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from openvlharness.documents.blocks import PagePart
from openvlharness.documents.boxes import contains
from openvlharness.documents.checkboxes import GLYPH, TICKED_GLYPH
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import Checkbox, TableCell, TextBlock

READ_MARK = rf"(?P<mark>{GLYPH.pattern}|(?<!\S)[OoxX©®口√✓✔](?!\S))"


def with_marks(part: PagePart, checkboxes: Sequence[Checkbox]) -> PagePart:
    """Return a block or a table with "☒" or "☐" beside the label of each control in it."""
    if isinstance(part, TextBlock):
        lines = (replace(line, text=_marked_text(line, checkboxes)) for line in part.lines)
        return replace(part, lines=tuple(lines))
    header, *rows = (
        tuple(replace(cell, text=_marked_text(cell, checkboxes)) for cell in row)
        for row in (part.header, *part.rows)
    )
    return replace(part, header=header, rows=tuple(rows))


def _marked_text(line: TextRegion | TableCell, checkboxes: Sequence[Checkbox]) -> str:
    done, rest = "", line.text
    for box in checkboxes:  # they are in reading order
        if box.checked is None or not contains(line.box, box.label.box):
            continue
        label = rf"(?P<label>[$£€(]?{re.escape(box.label.text)})(?![a-z])"
        is_first = box.box[0] < box.label.box[0]
        pattern = rf"(?:{READ_MARK} *)?{label}" if is_first else rf"{label}(?: *{READ_MARK})?"
        start = len(box.group) if rest.startswith(box.group) else 0
        if not (found := re.compile(pattern).search(rest, start)):
            continue
        mark = found["mark"] or ""
        if not GLYPH.fullmatch(mark) or bool(TICKED_GLYPH.search(mark)) != box.checked:
            mark = "☒" if box.checked else "☐"
        option = f"{mark} {found['label']}" if is_first else f"{found['label']} {mark}"
        done, rest = done + rest[: found.start()] + option, rest[found.end() :]
    return done + rest
