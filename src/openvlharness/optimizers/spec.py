"""The specification of an optimizer job: its options, its train, validation and test splits, and
the framework variants.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from openvlharness.base.errors import InputError
from openvlharness.base.text import json_hash, pluralize
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.custom.rows import MEDIA_COLUMNS
from openvlharness.benchmarks.questions import media_sources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables import row_digest
from openvlharness.config.schema import Config
from openvlharness.evaluation.spec import DatasetSource
from openvlharness.optimizers.budget import JobPhase
from openvlharness.optimizers.protocol import (
    PUBLISHED_BUDGET,
)

SPLIT_NAMES = ("train", "validation", "test")
SPLIT_FRACTIONS = {"train": 0.5, "validation": 0.25, "test": 0.25}
SAMPLED_BYTES = 65536  # from each end of a file, which with its size tells files apart


class SplitSizes(NamedTuple):
    """The most rows of each split. The defaults are the published protocol's."""

    train: int = 150
    validation: int = 50
    test: int = 100


@dataclass(frozen=True)
class DatasetSplits:
    """`fixed` says that they are wholly the data set's own."""

    rows: Mapping[str, Sequence[Row]]
    fixed: bool
    notices: Sequence[str] = ()

    def __getitem__(self, name: str) -> Sequence[Row]:
        return self.rows[name]

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(self.rows[name]) for name in SPLIT_NAMES}

    @property
    def sha256(self) -> str:
        return json_hash(
            {n: [[row.id, row_digest(row)] for row in self.rows[n]] for n in SPLIT_NAMES}
        )


def split_rows(
    benchmark: Benchmark, rows: Sequence[Row], seed: int = 0, sizes: SplitSizes | None = None
) -> DatasetSplits:
    """The data set's own splits. Those that it lacks are drawn from its other rows. This blocks."""
    by_id = {row.id: row for row in rows}
    named = benchmark.splits(rows)
    given = {n: [by_id[id] for id in named[n] if id in by_id] for n in SPLIT_NAMES if named.get(n)}
    if given and len(given) < len(SPLIT_NAMES):
        given = _splits_to_keep(given, rows)
    drawn, notices = [name for name in SPLIT_NAMES if name not in given], []
    taken = {row.id for split in given.values() for row in split}
    pool = [row for row in rows if row.id not in taken]
    shares = {name: SPLIT_FRACTIONS[name] for name in drawn}
    splits = given | _draw_splits(benchmark, pool, shares, seed, (sizes or SplitSizes())._asdict())
    if sizes:
        splits |= {name: split[: getattr(sizes, name)] for name, split in given.items()}
    if empty := [name for name in SPLIT_NAMES if not splits[name]]:
        raise InputError(
            f"{benchmark.name}: its {pluralize(len(rows), 'row')} leave none for {empty[0]}; it "
            "needs rows about three different images at the least, or a 'split' column with "
            "train, validation and test"
        )
    if drawn:
        how = ", ".join(f"{len(splits[name]):,} {name}" for name in drawn)
        notices.append(f"Drew the splits, with rows about one image kept together: {how}")
    if unused := len(rows) - sum(map(len, splits.values())):
        more = "; --split-sizes can take in more" if drawn or sizes else ""
        notices += [f"{pluralize(unused, 'row is', 'rows are')} in no split{more}"]
    if given and (shared := _count_test_leakage(splits)):
        rows_have = pluralize(shared, "test row has", "test rows have")
        notices.append(f"{rows_have} an image that the search sees too")
    return DatasetSplits(splits, not drawn and sizes is None, notices)


def _splits_to_keep(given: dict[str, list[Row]], rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Missing splits come out of the unmarked rows and the training rows, never the test rows."""
    given = {name: split for name, split in given.items() if name != "train"}
    if len(rows) > sum(map(len, given.values())):
        return given
    return {"test": given["test"]} if given.keys() == {"validation", "test"} else {}


def _draw_splits(
    benchmark: Benchmark,
    rows: Sequence[Row],
    shares: Mapping[str, float],
    seed: int,
    max_rows: Mapping[str, int],
) -> dict[str, list[Row]]:
    """Each group goes to the split that is furthest from full. The file's order plays no part."""
    splits: dict[str, list[Row]] = {name: [] for name in shares}
    groups = sorted(_group_by_media(benchmark, rows), key=lambda g: json_hash([seed, g[0].id]))
    for group in groups:
        if with_room := [name for name in shares if len(splits[name]) < max_rows[name]]:
            name = min(with_room, key=lambda name: len(splits[name]) / shares[name])
            splits[name] += group[: max_rows[name] - len(splits[name])]
    return splits


def _group_by_media(benchmark: Benchmark, rows: Sequence[Row]) -> list[list[Row]]:
    """Rows that share an image, a video or a group, also by way of other rows."""
    leader: dict[str, str] = {}

    def root(key: str) -> str:
        while (above := leader.setdefault(key, key)) != key:
            leader[key] = key = leader[above]
        return key

    for row in rows:
        for mark in _media_fingerprints(row):
            leader[root(f"media {mark}")] = root(f"group {benchmark.group(row)}")
    groups: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.id):
        groups.setdefault(root(f"group {benchmark.group(row)}"), []).append(row)
    return list(groups.values())


def _count_test_leakage(splits: Mapping[str, Sequence[Row]]) -> int:
    seen = {
        mark
        for name in SPLIT_NAMES[:2]
        for row in splits[name]
        for mark in _media_fingerprints(row)
    }
    return sum(not seen.isdisjoint(_media_fingerprints(row)) for row in splits["test"])


def _media_fingerprints(row: Row) -> Iterator[str]:
    for column in MEDIA_COLUMNS:
        if digest := getattr(row.lazy_cells.get(column), "digest", None):
            yield digest
            continue
        with suppress(InputError):  # it is reported when the row is asked
            for source in media_sources(row.cell(column), row.folder):
                yield _file_fingerprint(source) if isinstance(source, Path) else json_hash(source)


def _file_fingerprint(path: Path) -> str:
    """By content, since a photo is often there twice under two names."""
    try:
        with path.open("rb") as file:
            start, size = file.read(SAMPLED_BYTES), os.fstat(file.fileno()).st_size
            file.seek(max(0, size - SAMPLED_BYTES))
            return f"{size} {hashlib.sha256(start + file.read(SAMPLED_BYTES)).hexdigest()}"
    except (OSError, ValueError):
        return str(path)


@dataclass(frozen=True)
class ReflectionModelOptions:
    """What is left out is the task model's. `window` is in tokens."""

    model: str | None = None
    base_url: str | None = None
    key: str | None = field(default=None, repr=False)
    context_window: int | None = None


@dataclass(frozen=True)
class JobSpec:
    """`config` is the solver's. Of its `evaluation` section, scoring and `num_proc` count here.

    `settings` are the method's. With `accept_unusable`, validation rows that keep failing no longer
    hold up the job, and the seed is deployed.
    """

    method: str
    dataset: DatasetSource
    out: Path
    config: Config
    seed: int = 0
    budget: int = PUBLISHED_BUDGET
    method_settings: Mapping[str, object] = field(default_factory=dict)
    reflection: ReflectionModelOptions = field(default_factory=ReflectionModelOptions)
    framework: str | None = None
    split_seed: int = 0
    split_sizes: SplitSizes | None = None
    phase: JobPhase | Literal["all"] = "all"
    evaluation_cache: Path | None = None
    accept_unusable: bool = False
