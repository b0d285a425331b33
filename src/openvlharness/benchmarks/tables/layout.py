"""What a caller expects of a table, and what each format's reader gives back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from openvlharness.base.delimited import bare
from openvlharness.base.encoding import SAVE_AS_UTF8
from openvlharness.base.errors import InputError
from openvlharness.base.files import TextFile
from openvlharness.base.text import counted, one_line


@dataclass(frozen=True)
class Entry:
    """A row as its file has it. `keep(column)` gives a way to read that cell again later."""

    values: dict[str, Any]
    place: str
    keep: Callable[[str], Callable[[], Any]]
    delimiter: str = ""


@dataclass(frozen=True)
class Layout:
    path: Path
    needs: Sequence[str] = ()
    drop: Collection[str] = ()
    within: str | None = None
    forgiving: bool = False
    known: Sequence[str] = ()
    media: Collection[str] = ()
    """The columns that take a workbook's pasted pictures. With none, those are not wanted."""
    notices: list[str] = field(default_factory=list)

    def text_file(self) -> TextFile:
        """The table as a text file. A detected code page is named in `notices`."""
        file = TextFile.at(self.path)
        if not file.encoding.startswith("utf"):
            self.notices.append(
                f"The file is not UTF-8, and is read as {file.encoding}. If letters look wrong, "
                f"{SAVE_AS_UTF8}."
            )
        return file

    """The reader adds a sentence for whatever it passes over."""

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {bare(name): name for name in reversed([*self.needs, *self.known])}

    def name(self, written: str) -> str:
        """A column as the caller spells it."""
        if not self.forgiving or written in self.known:
            return written
        return self._spellings.get(bare(written), written.strip())

    def merit(self, cells: Sequence[str]) -> int:
        """How much a row looks like the header. One needed name outweighs all the others."""
        names = {self._spellings.get(bare(cell[:100])) for cell in cells} - {None}
        return len(names) + len(self._spellings) * len(names & set(self.needs))

    def header(self, cells: Iterable[str], place: str) -> list[str]:
        """The columns' names. Of two alike, neither may be one that the caller reads."""
        names: list[str] = []
        for name in map(self.name, cells):
            if name and name in names:
                if not self.forgiving or name in self._spellings.values():
                    raise self.fault(f"{place} names the column '{name}' twice; rename one")
                name = f"{name} ({len(names) + 1})"
            names.append(name)
        return names

    def require(self, columns: Collection[str]) -> None:
        if missing := [f"'{name}'" for name in self.needs if name not in columns]:
            found = one_line(", ".join(filter(None, columns)), 150) or "none"
            raise self.fault(
                f"it lacks {counted(len(missing), 'column')}, {' and '.join(missing)}; "
                f"its columns are: {found}"
            )

    def fault(self, what: str) -> InputError:
        return InputError(f"{self.path}: {what}")
