"""Answers questions from printed tables and from the tables of charts."""

from __future__ import annotations

from collections.abc import Sequence

from openvlharness.media.document import DocumentPage
from openvlharness.trajectory.sources import DerivedAnswer


def answer_from_tables(
    question: str, pages: Sequence[DocumentPage], page_count: int = 1
) -> DerivedAnswer | None:
    """Answer a question from the tables and charts of some pages of one file, or return None."""
    return None


def continuation_pages(pages: Sequence[DocumentPage], page_count: int) -> list[int]:
    """Return the numbers of other pages that a table on `pages` may continue on, or come from."""
    return []
