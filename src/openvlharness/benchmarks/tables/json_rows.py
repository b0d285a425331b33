"""JSON Lines, and JSON lists however long. The content decides which, since suffixes often lie."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TextIO

from openvlharness.base.files import TextFile
from openvlharness.benchmarks.tables.cells import plain
from openvlharness.benchmarks.tables.layout import Entry, Layout

CHUNK = 1 << 18
LONGEST_TOKEN = 12  # a fault this near the end of what was read may only be a word cut in two
GAP = re.compile(r"[\s,\ufeff]*")
WRAPPERS = frozenset("data rows items records questions examples samples predictions".split())


def entries(layout: Layout) -> Iterator[Entry]:
    file = layout.text_file()
    with file.open() as text:
        scanner = _Scanner(file, text, layout)
        if wrapped := _enter_wrapper(scanner, layout):
            yield from _list(scanner, layout)
            if not layout.within:
                _leave_wrapper(scanner, layout)
    if wrapped:
        return
    with file.open() as text:
        scanner = _Scanner(file, text, layout)
        while opening := scanner.peek():
            yield from _list(scanner, layout) if opening == "[" else [_entry(scanner, layout)]


def _enter_wrapper(scanner: _Scanner, layout: Layout) -> bool:
    """Go to the list of rows in `{"data": [...]}`, if the file is like that."""
    keys = {layout.within} if layout.within else WRAPPERS if layout.forgiving else ()
    if not keys or scanner.peek() != "{":
        return False
    scanner.advance(1)
    while scanner.peek() == '"':
        key = scanner.value()
        if layout.name(key) in layout.needs or scanner.peek() != ":":
            break
        scanner.advance(1)
        if scanner.peek() == "[" and key in keys and (layout.within or _is_json(layout)):
            return True
        scanner.value()
    return False


def _leave_wrapper(scanner: _Scanner, layout: Layout) -> None:
    """Refuse further rows after the list that was read: in a second list, or a second object."""
    while scanner.peek() == '"':
        key = scanner.value()
        scanner.peek()
        scanner.advance(1)
        if scanner.peek() == "[" and key in WRAPPERS:
            raise layout.fault(f"line {scanner.line} opens a second list, '{key}'; join the two")
        scanner.value()
    scanner.advance(1)
    if scanner.peek():
        raise layout.fault(f"more follows the list of rows, on line {scanner.line}; keep one list")


def _is_json(layout: Layout) -> bool:
    return layout.path.suffix.lower() == ".json"


def _list(scanner: _Scanner, layout: Layout) -> Iterator[Entry]:
    scanner.advance(1)
    while (opening := scanner.peek()) != "]":
        if not opening:
            raise layout.fault(f"the list is not closed at line {scanner.line}; it may be cut off")
        yield _entry(scanner, layout)
    scanner.advance(1)


def _entry(scanner: _Scanner, layout: Layout) -> Entry:
    scanner.rows += 1
    shared = scanner.line == scanner.last_row_line
    place = f"row {scanner.rows}" if shared else f"line {scanner.line}"
    scanner.last_row_line, offset = scanner.line, scanner.offset
    if not isinstance(item := scanner.value(), dict):
        raise layout.fault(f'{place} is not an object; write each row as {{"column": value, ...}}')
    written = dict(zip(layout.header(item, place), item, strict=True))
    file, length = scanner.file, scanner.offset - offset

    def keep(column: str) -> Callable[[], Any]:
        return partial(_cell, file, offset, length, written[column])

    return Entry({name: plain(item[key]) for name, key in written.items()}, place, keep)


def _cell(file: TextFile, offset: int, length: int, key: str) -> Any:
    return plain(json.loads(file.part(offset, length))[key])


class _Scanner:
    """Takes one value at a time, and knows the line and the byte that it has come to."""

    def __init__(self, file: TextFile, text: TextIO, layout: Layout) -> None:
        self.file, self._text, self._layout = file, text, layout
        self._buffer, self._at, self._decoder = "", 0, json.JSONDecoder()
        if layout.forgiving:
            self._decoder = json.JSONDecoder(object_pairs_hook=self._without_repeats)
        self.line, self.offset = 1, file.start
        self.rows = self.last_row_line = 0

    def peek(self) -> str:
        """The next character that is no space or comma; none at the end."""
        while True:
            gap = GAP.match(self._buffer, self._at)
            self.advance(len(gap[0]) if gap else 0)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                at_end = error.pos > len(self._buffer) - LONGEST_TOKEN
                if (at_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                raise self._layout.fault(f"line {line} {self._diagnosis(error)}") from None
            except RecursionError:
                raise self._layout.fault(f"line {self.line} is nested too deeply") from None
            if end < len(self._buffer) or not self._read_more():
                self.advance(end - self._at)
                return value

    def advance(self, characters: int) -> None:
        passed = self._buffer[self._at : self._at + characters]
        self._at += characters
        self.line += passed.count("\n")
        self.offset += self.file.size_of(passed)

    def _without_repeats(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if mapping.setdefault(key, value) is not value and mapping[key] != value:
                raise self._layout.fault(f"the row from line {self.line} has '{key}' twice")
        return mapping

    def _read_more(self) -> bool:
        # Doubling keeps the parsing of one huge row linear.
        if more := self._text.read(max(CHUNK, len(self._buffer) - self._at)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _diagnosis(self, error: json.JSONDecodeError) -> str:
        if error.msg.startswith("Unterminated") or not self._buffer[error.pos :].strip():
            return "ends in the middle of a row; the file may be cut off"
        before, after = self._buffer[: error.pos].rstrip(), self._buffer[error.pos :]
        if after.startswith("```"):
            return "has ```, which was copied with the text; take those lines out"
        if after.startswith(("//", "/*", "#")):
            return "has a comment, which JSON does not allow"
        if "trailing comma" in error.msg or (before.endswith(",") and after.startswith(("}", "]"))):
            return "has a comma after the last item, which JSON does not allow"
        if "escape" in error.msg:
            return "has a lone backslash; in JSON, write \\\\ or /"
        if error.msg.startswith("Invalid control"):
            return "has a quote that is not closed, or a tab or line break inside quotes"
        return f"is not valid JSON ({error.msg[0].lower()}{error.msg[1:]})"
