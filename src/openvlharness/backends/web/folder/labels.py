"""What the pictures of a folder show: by a table beside them, or else by their names."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from openvlharness.backends.web.folder.label_table import Label, Row, read_rows, table_in
from openvlharness.backends.web.hits import words
from openvlharness.base.text import counted

PROBLEMS_NAMED = 5
# What cameras and screenshots call a file, which says nothing about what it shows.
SERIAL_NAME = re.compile(r"(img|image|dsc[nf]?|pxl|photo|pic|screenshot)?[\d\s_().-]*", re.I)

Names = tuple[str, ...]


class Labels:
    """The labels of `paths`, which are all the pictures in `folder`. Making this blocks.

    With no `table` named, the folder's own is used. `warning` names the rows that label nothing.
    """

    def __init__(self, folder: Path, paths: Iterable[str], table: Path | None = None) -> None:
        self._labels: dict[str, Label] = {}
        self.warning = ""
        if table := table or table_in(folder):
            problems = self._assign(read_rows(table), _Pictures(folder, paths))
            named = [f"line {line} {what}" for line, what in sorted(problems)[:PROBLEMS_NAMED]]
            if named:
                unused = counted(len(problems), "row")
                self.warning = f"Left out {unused} of {words(table.name)}: {'; '.join(named)}"

    def of(self, path: str) -> Label:
        row = self._labels.get(path, Label(""))
        return Label(row.name or _from_names(PurePosixPath(path)), row.details)

    def _assign(self, rows: Iterable[Row], pictures: _Pictures) -> list[tuple[int, str]]:
        problems, claims = [], defaultdict(list)
        for row in rows:
            paths, said = pictures.called(row.file), repr(words(row.file, 120))
            if len(paths) == 1:
                claims[paths[0]].append(row)
            elif paths:
                problems.append((row.line, f"fits {len(paths)} pictures, so give a path: {said}"))
            else:
                problems.append((row.line, f"names no picture in the folder: {said}"))
        for path, own in claims.items():
            if len({row.label for row in own}) == 1:
                self._labels[path] = own[0].label
            else:  # nothing says which is right
                problems += [(row.line, f"is not the only row for {path!r}") for row in own]
        return problems


class _Pictures:
    """Finds files by their path in the folder or its end, with or without the suffix."""

    def __init__(self, folder: Path, paths: Iterable[str]) -> None:
        self._folder = _names(folder.name)
        self._by_path: dict[Names, list[str]] = defaultdict(list)
        self._by_end: dict[Names, list[str]] = defaultdict(list)
        for path in paths:
            for names in {_names(path), _names(path.rpartition(".")[0])}:
                self._by_path[names].append(path)
                for start in range(1, len(names)):
                    self._by_end[names[start:]].append(path)

    def called(self, spelling: str) -> list[str]:
        names = _names(spelling)
        # A path from further up, or from another machine, leads through the folder's own name.
        within = [names[at + 1 :] for at, name in enumerate(names) if (name,) == self._folder]
        whole = next(filter(None, map(self._by_path.get, (names, *within))), None)
        paths = whole or self._by_end.get(names, [])
        return [spelling] if spelling in paths else paths


def _from_names(file: PurePosixPath) -> str:
    serial = file.parent.parts and SERIAL_NAME.fullmatch(file.stem)
    names = (*file.parent.parts, *([] if serial else [file.stem]))
    return words(" / ".join(names).replace("_", " "))


def _names(path: str) -> Names:
    """The same for the ways that Windows, macOS and Linux spell one file."""
    path = unicodedata.normalize("NFC", path.strip()).casefold()
    return tuple(name for name in re.split(r"[/\\]", path) if name not in ("", "."))
