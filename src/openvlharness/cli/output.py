"""What the commands print and write: tables, JSON, errors, and checks of output paths."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from openvlharness.base.errors import InputError
from openvlharness.base.files import check_writable
from openvlharness.base.text import one_line, to_json


def print_json(value: object, *, indent: bool = True) -> None:
    """Print JSON as UTF-8. A code page would turn some characters into escapes that JSON lacks."""
    sys.stdout.flush()
    sys.stdout.buffer.write(to_json(value, indent=indent) + b"\n")
    sys.stdout.flush()


def print_error(message: str, max_chars: int = 1000) -> None:
    print(f"ovl: {one_line(message, max_chars)}", file=sys.stderr)


def format_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Format rows as aligned columns of text. The first row's keys are the column headers."""
    lines = [{column: column.upper() for column in rows[0]}, *rows]
    widths = {column: max(len(line[column]) for line in lines) for column in rows[0]}
    return "\n".join(
        "  ".join(line[column].ljust(width) for column, width in widths.items()).rstrip()
        for line in lines
    )


def check_output_path(path: Path | None, suffixes: Collection[str], source: str = "") -> None:
    """Reject a path with another suffix, one that is the input `source`, or an unwritable one."""
    if path is None:
        return
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path}: end its name in {', '.join(suffixes)}")
    if path.exists() and Path(source).is_file() and path.samefile(source):
        raise InputError(f"{path}: that would overwrite the input; choose another name")
    check_writable(path)
