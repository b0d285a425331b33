"""A folder of pictures, documents and videos as rows: one for each file."""

from __future__ import annotations

import re
from pathlib import Path

from openvlharness.base.errors import InputError
from openvlharness.base.text import well_formed
from openvlharness.benchmarks.tables.reader import TableRow
from openvlharness.media.sources import PICTURE_SUFFIXES
from openvlharness.media.video.container import VIDEO_SUFFIXES

SUFFIXES = (*PICTURE_SUFFIXES, *VIDEO_SUFFIXES, ".pdf")


def folder_rows(folder: Path) -> list[TableRow]:
    """Subfolders too, but nothing hidden. A row's id is its path, so new files move no others."""
    folder = folder.expanduser().absolute()
    paths = [
        path.relative_to(folder)
        for path in folder.rglob("*")
        if path.suffix.lower() in SUFFIXES and path.is_file()
    ]
    names = [
        well_formed(path.as_posix())
        for path in paths
        if not any(part.startswith((".", "__MACOSX")) for part in path.parts)
    ]
    if not names:
        raise InputError(f"{folder}: it holds no pictures, PDFs or videos")
    return [
        TableRow(name, {"index": name, "image": name}, folder=folder, place=name)
        for name in sorted(names, key=_natural)
    ]


def _natural(name: str) -> tuple[str, str]:
    """2.jpg comes before 10.jpg."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name
