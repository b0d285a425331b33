"""Putting a page's text and tables in reading order, and grouping its lines into blocks.

Columns of prose are read one after the other. Everything else is read row by row, so that a label
stays beside its value.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from openvlharness.documents.boxes import X, gap, height, row_offset
from openvlharness.documents.tables import table_markdown
from openvlharness.media.detections import TextRegion, enclosing_box, is_right_to_left
from openvlharness.media.document import DocumentTable, TextBlock
from openvlharness.media.geometry import Box

# Distances are in line heights.
MIN_PROSE_WIDTH = 7
MIN_PROSE_LETTERS = 0.6  # as a fraction of a line's characters
MIN_COLUMN_LINES = 3
MIN_COLUMN_FILL = 0.7  # the fraction of its column that a line of prose spans
GUTTER_MARGIN = 0.3
MIN_SECTION_GAP = 1.8  # white space across all columns that ends them
MAX_LINE_GAP = 0.9
MAX_EXTRA_GAP = 0.35  # beyond the page's usual gap between lines
MAX_ROW_OFFSET = 0.5
MAX_HEIGHT_RATIO = 1.3  # between the lines of one block
MIN_HEADING_RATIO = 1.15
MAX_HEADING_CHARACTERS = 120
MIN_INDENT = 0.7
LIST_MARKER = re.compile(r"[•▪◦●■–*-] |\(?(\d{1,2}|[a-z])[.)] ")
SECTION_HEADING = re.compile(r"(\d+(\.\d+)*\.?|[A-Z](\.\d+)+|[IVX]+\.) [^\W\d_a-z][^.:;?\d]{2,60}")

PagePart = TextBlock | DocumentTable


@dataclass(frozen=True, eq=False)
class _Item:
    """A region or a table. On a right-to-left page its box is mirrored."""

    content: TextRegion | DocumentTable
    box: Box
    is_prose: bool = False


def arrange(regions: Sequence[TextRegion], tables: Sequence[DocumentTable]) -> list[PagePart]:
    """Return the blocks of these regions, and the tables, in reading order."""
    mirror = is_right_to_left("".join(region.text for region in regions))

    def item(content: TextRegion | DocumentTable) -> _Item:
        left, top, right, bottom = content.box
        box = (-right, top, -left, bottom) if mirror else content.box
        return _Item(content, box, isinstance(content, TextRegion) and _is_prose(content))

    # Text that runs up a margin or across the page would join rows that it only passes.
    level = [region for region in regions if abs(region.angle) < 20]
    slanted = [region for region in regions if abs(region.angle) >= 20]
    line_height = _usual_height(level)
    parts: list[PagePart] = []
    for column in _split_columns([*map(item, level), *map(item, tables)], line_height):
        parts += _group_lines(list(_join_rows(column)), line_height, mirror)
    return parts + [TextBlock((region,), region.box) for region in slanted]


def page_text(parts: Sequence[PagePart]) -> str:
    """Join blocks and tables. A table is Markdown, with an empty line before and after it."""
    texts = [p.text if isinstance(p, TextBlock) else f"\n{table_markdown(p)}\n" for p in parts]
    is_paragraph = [isinstance(p, TextBlock) and len(p.lines) > 1 for p in parts]
    spaced = (f"\n{t}\n" if apart else t for t, apart in zip(texts, is_paragraph, strict=True))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(spaced)).strip()


def _usual_height(regions: Sequence[TextRegion]) -> float:
    return median([height(region.box) for region in regions for _ in region.text[::8]] or [1.0])


def _is_prose(region: TextRegion) -> bool:
    is_wide = region.box[2] - region.box[0] >= MIN_PROSE_WIDTH * height(region.box)
    is_words = sum(map(str.isalpha, region.text)) >= MIN_PROSE_LETTERS * len(region.text)
    return is_wide and is_words and ":" not in region.text[-1:]


def _split_columns(items: list[_Item], line_height: float) -> Iterator[list[_Item]]:
    """Split items into runs that are each read row by row: a recursive XY cut at gutters."""
    items = sorted(items, key=lambda item: item.box[1])
    prose, margin = [item.box for item in items if item.is_prose], GUTTER_MARGIN * line_height
    gutters = {x - margin for x in _aligned([box[0] for box in prose], line_height)}
    gutters |= {margin - x for x in _aligned([-box[2] for box in prose], line_height)}
    cuts = [
        (_column_score(left, right), section, left, right)
        for x in sorted(gutters)
        for section in _sections(items, x, line_height)
        if (left := [item for item in section if item.box[2] <= x])
        and (right := [item for item in section if item.box[2] > x])
    ]
    score, section, left, right = max(cuts, key=lambda cut: cut[0], default=(0, [], [], []))
    if not score:
        yield items
        return
    taken, top = set(section), section[0].box[1]
    above = [item for item in items if item not in taken and item.box[1] <= top]
    below = [item for item in items if item not in taken and item.box[1] > top]
    for part in filter(None, (above, left, right, below)):
        yield from _split_columns(part, line_height)


def _aligned(edges: Sequence[float], line_height: float) -> set[int]:
    """Return the lowest of each group of edges that are nearly the same."""
    groups = ([x for x in edges if abs(x - edge) < line_height / 2] for edge in edges)
    return {round(min(group)) for group in groups if len(group) > 1}


def _sections(items: Sequence[_Item], x: float, line_height: float) -> Iterator[list[_Item]]:
    """Yield the runs of items, from the top, between which a gutter at `x` stays open."""
    section: list[_Item] = []
    bottom = 0.0
    for item in items:
        crosses = item.box[0] < x < item.box[2]
        if section and (crosses or item.box[1] - bottom > MIN_SECTION_GAP * line_height):
            yield section
            section = []
        if not crosses:
            bottom = max(bottom, item.box[3]) if section else item.box[3]
            section.append(item)
    yield section


def _column_score(left: Sequence[_Item], right: Sequence[_Item]) -> int:
    """Count the lines of prose in the columns beside a gutter. Labels and values score 0."""
    gutter = min(item.box[0] for item in right)
    full = [i for i in left if i.is_prose and _fills(i.box, gutter - i.box[2])]
    prose = [item for item in right if item.is_prose]
    counts = _running_lines(full), _running_lines(prose)
    if min(counts) >= MIN_COLUMN_LINES:
        return sum(counts)
    # Running text may also stand beside a table or a chart.
    other = right if counts[0] > counts[1] else left
    has_table = any(isinstance(item.content, DocumentTable) for item in other)
    return max(counts) if has_table and max(counts) >= MIN_COLUMN_LINES else 0


def _fills(box: Box, space_after: float) -> bool:
    return box[2] - box[0] >= MIN_COLUMN_FILL * (box[2] - box[0] + space_after)


def _running_lines(lines: Sequence[_Item]) -> int:
    """Count the lines that go on with a sentence, since they do not start with a capital."""
    texts = [line.content.text for line in lines if isinstance(line.content, TextRegion)]
    continued = sum(text[0].isalpha() and not text[0].isupper() for text in texts)
    return len(texts) if 4 * continued >= len(texts) else 0


def _join_rows(items: Sequence[_Item]) -> Iterator[TextRegion | DocumentTable]:
    """Join the regions on each row into one line, from the top. A table stands alone."""
    rows: list[list[_Item]] = []
    for item in sorted(items, key=_vertical_position):
        if rows and _fits_row(item, rows[-1]):
            rows[-1].append(item)
        else:
            rows.append([item])
    for row in rows:
        contents = [item.content for item in sorted(row, key=lambda item: item.box[0])]
        regions = [content for content in contents if isinstance(content, TextRegion)]
        yield TextRegion.from_words(regions) if len(regions) > 1 else contents[0]


def _vertical_position(item: _Item) -> float:
    is_table = isinstance(item.content, DocumentTable)
    if is_table and item.content.kind != "table":  # type: ignore[union-attr]
        return item.box[3]  # a chart's data follows its print
    return item.box[1] if is_table else (item.box[1] + item.box[3]) / 2


def _fits_row(item: _Item, row: Sequence[_Item]) -> bool:
    if isinstance(item.content, DocumentTable) or isinstance(row[0].content, DocumentTable):
        return False
    nearest = min(row, key=lambda other: gap(other.box, item.box, X))
    narrower = min(box[2] - box[0] for box in (nearest.box, item.box))
    is_beside = -gap(nearest.box, item.box, X) <= narrower / 2
    return is_beside and row_offset(nearest.box, item.box) <= MAX_ROW_OFFSET


def _group_lines(
    lines: Sequence[TextRegion | DocumentTable], line_height: float, mirror: bool
) -> Iterator[PagePart]:
    """Group the lines of one column into paragraphs and headings."""
    texts = [line for line in lines if isinstance(line, TextRegion)]
    gaps = sorted(b.box[1] - a.box[3] for a, b in pairwise(texts))
    usual_gap = min(gaps[len(gaps) // 3], 1.5 * line_height) if gaps else 0.0
    margin = enclosing_box(texts)[0 if mirror else 2] if texts else 0.0
    block: list[TextRegion] = []
    for line in lines:
        if block and not (
            isinstance(line, TextRegion) and _continues(block, line, usual_gap, margin, mirror)
        ):
            yield _block(block, line_height)
            block = []
        if isinstance(line, TextRegion):
            block.append(line)
        else:
            yield line
    if block:
        yield _block(block, line_height)


def _continues(
    block: Sequence[TextRegion], line: TextRegion, usual_gap: float, margin: float, mirror: bool
) -> bool:
    """Whether a line goes on with the block above it. `margin` is where the column's lines end."""
    last = block[-1]
    low, high = sorted((height(last.box), height(line.box)))
    spacing, is_lowercase = line.box[1] - last.box[3], line.text[0].islower()
    max_gap = max(usual_gap + MAX_EXTRA_GAP * low, MAX_LINE_GAP * low * is_lowercase)
    if spacing > max_gap or gap(last.box, line.box, X) >= 0 or LIST_MARKER.match(line.text):
        return False
    if is_lowercase:
        return True
    if high > MAX_HEIGHT_RATIO * low or SECTION_HEADING.fullmatch(last.text):
        return False
    if len(block) > 1:  # the paragraph may be narrower than its column
        margin = enclosing_box([*block, line])[0 if mirror else 2]
    elif not _is_prose(last):
        return False
    indent = last.box[2] - line.box[2] if mirror else line.box[0] - last.box[0]
    if last.text[-1] in ".!?" and indent > MIN_INDENT * low:
        return False
    # A line that wraps leaves no room for the next word.
    space_left = abs(margin - last.box[0 if mirror else 2])
    first_word = (line.box[2] - line.box[0]) * len(line.text.split()[0]) / len(line.text)
    return space_left < first_word + 3 * low and spacing <= 1.5 * low


def _block(lines: Sequence[TextRegion], line_height: float) -> TextBlock:
    text = " ".join(line.text for line in lines)
    is_large = min(height(line.box) for line in lines) >= MIN_HEADING_RATIO * line_height
    is_title = is_large and len(text) <= MAX_HEADING_CHARACTERS and re.search(r"[^\W\d]{3}", text)
    is_heading = not text.endswith((".", ",", ";")) and (
        is_title or SECTION_HEADING.fullmatch(text)
    )
    return TextBlock(tuple(lines), enclosing_box(lines), "heading" if is_heading else "paragraph")
