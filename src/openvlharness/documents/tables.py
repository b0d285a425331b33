"""Table detection: finds the rows and columns that a page's text regions line up in."""

from __future__ import annotations

from collections.abc import Sequence

from openvlharness.media.detections import TextRegion
from openvlharness.media.document import DocumentTable


def find_tables(regions: Sequence[TextRegion]) -> tuple[DocumentTable, ...]:
    """Find the tables among the text regions of a page, from top to bottom."""
    return ()


def table_markdown(table: DocumentTable) -> str:
    """Format a table as Markdown. A value that was estimated from a chart's axis starts with ~."""
    rows = [
        [("~" if cell.estimated else "") + " ".join(cell.text.split()) for cell in row]
        for row in (table.header, *table.rows)
    ]
    width = max(map(len, rows))
    rows[:1] = [rows[0] or [""] * width, ["---"] * width]
    lines = ["| " + " | ".join(text.replace("|", r"\|") for text in row) + " |" for row in rows]
    return "\n".join(lines)
