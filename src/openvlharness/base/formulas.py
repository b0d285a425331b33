"""Keeping a spreadsheet from running a CSV or TSV cell as a formula."""

from __future__ import annotations

import re

# Text that already begins with apostrophes gets one more, so that the escape can be undone.
FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")
NEGATIVE_NUMBER = re.compile(r"-[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")


def escape_formula(cell: str) -> str:
    """The cell with an apostrophe in front, if it would start a formula."""
    return f"'{cell}" if FORMULA.match(cell) and not NEGATIVE_NUMBER.fullmatch(cell) else cell


def unescape_formula(cell: str) -> str:
    """The inverse of `escape_formula`."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell
