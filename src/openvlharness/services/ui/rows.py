"""A data set's rows as a list to filter, which keeps up with a run that is still writing them."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from openvlharness.base.journal import Journal, Place
from openvlharness.base.json_text import parse_json
from openvlharness.base.text import Json, one_line
from openvlharness.evaluation.results import Key, Result, Verdict
from openvlharness.evaluation.store import Store

Outcome = Literal["right", "partial", "wrong", "failed", "unscored"]
NO_TOOL = "none"
MOST_LABEL_VALUES = 200  # a column with more is an id of some kind, and no category
EXCERPT = 240


@dataclass(frozen=True, slots=True)
class _Row:
    place: Place
    failed: bool
    labels: Mapping[str, str]
    tools: tuple[str, ...]
    words: str


@dataclass(frozen=True)
class Filter:
    """What is empty lets every row pass. `label` is "column=value"."""

    outcome: str = ""
    label: str = ""
    tool: str = ""
    text: str = ""


class Rows:
    """It holds only what a filter needs, and reads a row itself when that is shown. It blocks."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._positions = {id: position for position, id in enumerate(store.ids())}
        self._rows: dict[Key, _Row] = {}
        self._grades: dict[Key, tuple[Place, float | None]] = {}
        self._read: dict[Journal, int] = {store.rows: 0, store.grades: 0}
        self._lock = threading.Lock()

    def catch_up(self, most: int | None = None) -> bool:
        """Read what is new, but at `most` so many rows. True if that was all."""
        with self._lock:
            count = 0
            for place, line in self._new_lines(self.store.rows, most):
                count += 1
                texts = (line.get(name) or "" for name in ("id", "question", "prediction", "gold"))
                self._rows[Key(line["id"], line["repeat"])] = _Row(
                    place,
                    line["status"] != "answered",
                    line.get("labels", {}),
                    tuple(line.get("tools") or [NO_TOOL]),
                    "\n".join([*texts, line.get("error") or ""]).casefold(),
                )
            for place, line in self._new_lines(self.store.grades, most):
                verdict = Verdict.from_json(line)
                self._grades[verdict.key] = place, None if verdict.unjudged else verdict.grade.merit
            return count != most

    def matching(self, wanted: Filter) -> tuple[list[Key], Counter[Outcome]]:
        """In the data set's order, with the count that each outcome would have."""
        column, _, value = wanted.label.partition("=")
        words = wanted.text.casefold().split()
        with self._lock:
            outcomes = {
                key: self.outcome(key)
                for key, row in self._rows.items()
                if key.id in self._positions  # a row may have left the data set since
                and (not column or row.labels.get(column) == value)
                and (not wanted.tool or wanted.tool in row.tools)
                and (not words or all(word in row.words for word in words))
            }
        keys = [key for key, outcome in outcomes.items() if wanted.outcome in ("", outcome)]
        keys.sort(key=lambda key: (self._positions[key.id], key.repeat))
        return keys, Counter(outcomes.values())

    def facets(self) -> Json:
        """The categories and tools that a filter can name."""
        with self._lock:
            pairs = {pair for row in self._rows.values() for pair in row.labels.items()}
            tools = {tool for row in self._rows.values() for tool in row.tools}
        labels: dict[str, list[str]] = {}
        for column, value in sorted(pairs):
            labels.setdefault(column, []).append(value)
        few = {name: values for name, values in labels.items() if len(values) <= MOST_LABEL_VALUES}
        return {"labels": few, "tools": sorted(tools)}

    def outcome(self, key: Key) -> Outcome:
        """The failed rows are those that the summary counts as such, whatever they scored."""
        if self._rows[key].failed:
            return "failed"
        if (merit := self._merit(key)) is None:
            return "unscored"
        return "right" if merit >= 1 else "partial" if merit > 0 else "wrong"

    def result(self, key: Key) -> Result | None:
        row = self._rows.get(key)
        return Result.from_json(parse_json(self.store.rows.read(row.place))) if row else None

    def verdict(self, key: Key) -> Verdict | None:
        if key not in self._grades:
            return None
        return Verdict.from_json(parse_json(self.store.grades.read(self._grades[key][0])))

    def listed(self, key: Key) -> Json | None:
        """What a list shows of a row."""
        if (result := self.result(key)) is None:
            return None
        return {
            "id": result.id,
            "repeat": result.repeat,
            "outcome": self.outcome(key),
            "merit": self._merit(key),
            "question": one_line(result.question, EXCERPT),
            "prediction": one_line(result.prediction, EXCERPT),
            "gold": one_line(result.gold, EXCERPT),
            "error": one_line(result.error or "", EXCERPT),
            "labels": result.labels,
            "tools": list(result.tools),
            "seconds": result.seconds,
            "picture": next(iter(result.pictures), None),
        }

    def _merit(self, key: Key) -> float | None:
        return self._grades[key][1] if key in self._grades else None

    def _new_lines(self, journal: Journal, most: int | None) -> Iterator[tuple[Place, Json]]:
        for place, line in islice(journal.lines(self._read[journal]), most):
            self._read[journal] = sum(place)
            yield place, line
