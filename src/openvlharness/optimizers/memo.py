"""What a search has paid for. A resumed search runs again from its start, and finds it here."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from openvlharness.base.files import write_atomically
from openvlharness.base.journal import Journal, Place
from openvlharness.base.json_text import parse_json, to_json
from openvlharness.base.text import Json


class Memo:
    """Lines under keys. Each has the `number` of its place in the search."""

    def __init__(self, path: Path) -> None:
        self._journal = Journal(path)
        self._places: dict[str, list[Place]] = {}
        for place, line in self._journal.lines():
            self._places.setdefault(line["key"], []).append(place)

    def __iter__(self) -> Iterator[Json]:
        return (line for _, line in self._journal.lines())

    def get(self, key: str) -> list[Json]:
        return [parse_json(self._journal.read(place)) for place in self._places.get(key, ())]

    def add(self, number: int, key: str, line: Json) -> None:
        # The system keeps it if we are killed. What a power cut loses is only asked again.
        place = self._journal.append(to_json({"number": number, "key": key, **line}), durable=False)
        self._places.setdefault(key, []).append(place)

    def close(self) -> None:
        """Leaves the lines in the search's order, in place of the order in which they ended."""
        self._journal.close()
        places = sorted((line["number"], place) for place, line in self._journal.lines())
        if places:
            ordered = b"".join(self._journal.read(place) for _, place in places)
            write_atomically(self._journal.path, ordered)
