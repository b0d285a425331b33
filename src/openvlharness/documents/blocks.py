"""Grouping a page's text into blocks in reading order."""

from __future__ import annotations

from collections.abc import Sequence

from openvlharness.documents.tables import table_markdown
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import DocumentTable, TextBlock


def find_blocks(
    regions: Sequence[TextRegion], tables: Sequence[DocumentTable]
) -> tuple[TextBlock, ...]:
    rows: list[list[TextRegion]] = []
    for region in regions:
        x, y = (region.box[0] + region.box[2]) / 2, (region.box[1] + region.box[3]) / 2
        if any(t.box[0] <= x <= t.box[2] and t.box[1] <= y <= t.box[3] for t in tables):
            continue
        if rows and rows[-1][-1].box[1] < y < rows[-1][-1].box[3]:
            rows[-1].append(region)
        else:
            rows.append([region])
    return tuple(TextBlock((line,), line.box) for line in map(TextRegion.from_words, rows))


def page_text(blocks: Sequence[TextBlock], tables: Sequence[DocumentTable]) -> str:
    return "\n".join([*(block.text for block in blocks), *map(table_markdown, tables)])
