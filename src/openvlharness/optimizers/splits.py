"""Which rows are for training, for validation and for the test."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from openvlharness.base.errors import InputError
from openvlharness.base.json_text import json_hash
from openvlharness.base.text import counted
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.own.columns import MEDIA_COLUMNS
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables.media import media_sources
from openvlharness.benchmarks.tables.stored import row_digest

NAMES = ("train", "validation", "test")
SHARES = {"train": 0.5, "validation": 0.25, "test": 0.25}
SAMPLED_BYTES = 65536  # from each end of a file, which with its size tells files apart


class Sizes(NamedTuple):
    """The most rows of each split. The defaults are the published protocol's."""

    train: int = 150
    validation: int = 50
    test: int = 100


@dataclass(frozen=True)
class Splits:
    """`fixed` says that they are wholly the data set's own."""

    rows: Mapping[str, Sequence[Row]]
    fixed: bool
    notices: Sequence[str] = ()

    def __getitem__(self, name: str) -> Sequence[Row]:
        return self.rows[name]

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(self.rows[name]) for name in NAMES}

    @property
    def sha256(self) -> str:
        return json_hash({n: [[row.id, row_digest(row)] for row in self.rows[n]] for n in NAMES})


def split_rows(
    benchmark: Benchmark, rows: Sequence[Row], seed: int = 0, sizes: Sizes | None = None
) -> Splits:
    """The data set's own splits. Those that it lacks are drawn from its other rows. This blocks."""
    by_id = {row.id: row for row in rows}
    named = benchmark.splits(rows)
    given = {n: [by_id[id] for id in named[n] if id in by_id] for n in NAMES if named.get(n)}
    if given and len(given) < len(NAMES):
        given = _with_rows_to_spare(given, rows)
    drawn, notices = [name for name in NAMES if name not in given], []
    taken = {row.id for split in given.values() for row in split}
    pool = [row for row in rows if row.id not in taken]
    shares = {name: SHARES[name] for name in drawn}
    splits = given | _drawn(benchmark, pool, shares, seed, (sizes or Sizes())._asdict())
    if sizes:
        splits |= {name: split[: getattr(sizes, name)] for name, split in given.items()}
    if empty := [name for name in NAMES if not splits[name]]:
        raise InputError(
            f"{benchmark.name}: its {counted(len(rows), 'row')} leave none for {empty[0]}; it "
            "needs rows about three different images at the least, or a 'split' column with "
            "train, validation and test"
        )
    if drawn:
        how = ", ".join(f"{len(splits[name]):,} {name}" for name in drawn)
        notices.append(f"Drew the splits, with rows about one image kept together: {how}")
    if unused := len(rows) - sum(map(len, splits.values())):
        more = "; --split-sizes can take in more" if drawn or sizes else ""
        notices += [f"{counted(unused, 'row is', 'rows are')} in no split{more}"]
    if given and (shared := _shared_with_test(splits)):
        rows_have = counted(shared, "test row has", "test rows have")
        notices.append(f"{rows_have} an image that the search sees too")
    return Splits(splits, not drawn and sizes is None, notices)


def _with_rows_to_spare(given: dict[str, list[Row]], rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Missing splits come out of the unmarked rows and the training rows, never the test rows."""
    given = {name: split for name, split in given.items() if name != "train"}
    if len(rows) > sum(map(len, given.values())):
        return given
    return {"test": given["test"]} if given.keys() == {"validation", "test"} else {}


def _drawn(
    benchmark: Benchmark,
    rows: Sequence[Row],
    shares: Mapping[str, float],
    seed: int,
    most: Mapping[str, int],
) -> dict[str, list[Row]]:
    """Each group goes to the split that is furthest from full. The file's order plays no part."""
    splits: dict[str, list[Row]] = {name: [] for name in shares}
    groups = sorted(_groups(benchmark, rows), key=lambda g: json_hash([seed, g[0].id]))
    for group in groups:
        if with_room := [name for name in shares if len(splits[name]) < most[name]]:
            name = min(with_room, key=lambda name: len(splits[name]) / shares[name])
            splits[name] += group[: most[name] - len(splits[name])]
    return splits


def _groups(benchmark: Benchmark, rows: Sequence[Row]) -> list[list[Row]]:
    """Rows that share an image, a video or a group, also by way of other rows."""
    leader: dict[str, str] = {}

    def root(key: str) -> str:
        while (above := leader.setdefault(key, key)) != key:
            leader[key] = key = leader[above]
        return key

    for row in rows:
        for mark in _media_marks(row):
            leader[root(f"media {mark}")] = root(f"group {benchmark.group(row)}")
    groups: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.id):
        groups.setdefault(root(f"group {benchmark.group(row)}"), []).append(row)
    return list(groups.values())


def _shared_with_test(splits: Mapping[str, Sequence[Row]]) -> int:
    seen = {mark for name in NAMES[:2] for row in splits[name] for mark in _media_marks(row)}
    return sum(not seen.isdisjoint(_media_marks(row)) for row in splits["test"])


def _media_marks(row: Row) -> Iterator[str]:
    for column in MEDIA_COLUMNS:
        if digest := getattr(row.heavy.get(column), "digest", None):
            yield digest
            continue
        with suppress(InputError):  # it is reported when the row is asked
            for source in media_sources(row.cell(column), row.folder):
                yield _file_mark(source) if isinstance(source, Path) else json_hash(source)


def _file_mark(path: Path) -> str:
    """By content, since a photo is often there twice under two names."""
    try:
        with path.open("rb") as file:
            start, size = file.read(SAMPLED_BYTES), os.fstat(file.fileno()).st_size
            file.seek(max(0, size - SAMPLED_BYTES))
            return f"{size} {hashlib.sha256(start + file.read(SAMPLED_BYTES)).hexdigest()}"
    except (OSError, ValueError):
        return str(path)
