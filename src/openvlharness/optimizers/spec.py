"""The specification of an optimizer job: its options, and its train, validation and test splits."""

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
from openvlharness.optimizers.protocol import PUBLISHED_BUDGET

SPLIT_NAMES = ("train", "validation", "test")
SPLIT_FRACTIONS = {"train": 0.5, "validation": 0.25, "test": 0.25}
SAMPLED_BYTES = 65536  # hashed from each end of a file; with the size, enough to identify it


class SplitSizes(NamedTuple):
    """The maximum number of rows in each split. The defaults are the published protocol's."""

    train: int = 150
    validation: int = 50
    test: int = 100


@dataclass(frozen=True)
class ReflectionModelOptions:
    """The user's choice of reflection model. A value that is None is taken from the task model."""

    model: str | None = None
    base_url: str | None = None
    key: str | None = field(default=None, repr=False)
    context_window: int | None = None
    """In tokens."""


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """Everything that the user asked of one optimizer job: method, dataset, solver and budget."""

    method: str
    dataset: DatasetSource
    out: Path
    config: Config
    """The solver's configuration. Its `evaluation` section sets the scoring and `num_proc`."""
    seed: int = 0
    budget: int = PUBLISHED_BUDGET
    method_settings: Mapping[str, object] = field(default_factory=dict)
    reflection: ReflectionModelOptions = field(default_factory=ReflectionModelOptions)
    framework: str | None = None
    """The agent framework whose behaviour the team imitates. See `protocol.FRAMEWORKS`."""
    split_seed: int = 0
    split_sizes: SplitSizes | None = None
    phase: JobPhase | Literal["all"] = "all"
    evaluation_cache: Path | None = None
    """A folder through which jobs share their validation and test evaluations."""
    accept_unusable: bool = False
    """Whether to deploy the seed and go on to the test if validation rows keep failing."""
    solver_flags: Sequence[str] | None = None
    """The command-line options that give this solver, for the report to repeat."""


@dataclass(frozen=True)
class DatasetSplits:
    """A dataset's rows, divided into "train", "validation" and "test"."""

    rows: Mapping[str, Sequence[Row]]
    fixed: bool
    """Whether the splits are exactly the dataset's own, with none drawn or truncated."""
    notices: Sequence[str] = ()

    def __getitem__(self, name: str) -> Sequence[Row]:
        return self.rows[name]

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(self.rows[name]) for name in SPLIT_NAMES}

    @property
    def sha256(self) -> str:
        digests = {n: [[row.id, row_digest(row)] for row in self.rows[n]] for n in SPLIT_NAMES}
        return json_hash(digests)


def split_rows(
    benchmark: Benchmark, rows: Sequence[Row], seed: int = 0, sizes: SplitSizes | None = None
) -> DatasetSplits:
    """Split rows into train, validation and test. Blocking.

    The dataset's own splits are kept. Missing splits are drawn at random from the other rows, and
    rows that share an image stay in one split.
    """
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
            "needs rows about at least three different images, or a 'split' column with "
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
    """Choose which of an incomplete set of splits to keep. The other rows are split again.

    Missing splits are drawn from unassigned and training rows, then validation rows. Test rows are
    used only if the dataset has no others.
    """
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
    """Assign shuffled groups of rows, each to the split that is furthest below its share.

    The result depends on the seed and the row ids, but not on the order of the rows.
    """
    splits: dict[str, list[Row]] = {name: [] for name in shares}
    groups = sorted(_group_by_media(benchmark, rows), key=lambda g: json_hash([seed, g[0].id]))
    for group in groups:
        if with_room := [name for name in shares if len(splits[name]) < max_rows[name]]:
            name = min(with_room, key=lambda name: len(splits[name]) / shares[name])
            splits[name] += group[: max_rows[name] - len(splits[name])]
    return splits


def _group_by_media(benchmark: Benchmark, rows: Sequence[Row]) -> list[list[Row]]:
    """Group rows that share an image, a video or a benchmark group, transitively (union-find)."""
    parent: dict[str, str] = {}

    def root(key: str) -> str:
        while (parent_key := parent.setdefault(key, key)) != key:
            parent[key] = key = parent[parent_key]
        return key

    for row in rows:
        for fingerprint in _media_fingerprints(row):
            parent[root(f"media {fingerprint}")] = root(f"group {benchmark.group(row)}")
    groups: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.id):
        groups.setdefault(root(f"group {benchmark.group(row)}"), []).append(row)
    return list(groups.values())


def _count_test_leakage(splits: Mapping[str, Sequence[Row]]) -> int:
    """The number of test rows with an image or video that a training or validation row also has."""
    searched = [*splits["train"], *splits["validation"]]
    seen = {fingerprint for row in searched for fingerprint in _media_fingerprints(row)}
    return sum(not seen.isdisjoint(_media_fingerprints(row)) for row in splits["test"])


def _media_fingerprints(row: Row) -> Iterator[str]:
    for column in MEDIA_COLUMNS:
        if digest := getattr(row.lazy_cells.get(column), "digest", None):
            yield digest
            continue
        with suppress(InputError):  # reported when the row is run
            for source in media_sources(row.cell(column), row.folder):
                yield _file_fingerprint(source) if isinstance(source, Path) else json_hash(source)


def _file_fingerprint(path: Path) -> str:
    """A cheap hash of a file's content, which finds one image saved under two names."""
    try:
        with path.open("rb") as file:
            start, size = file.read(SAMPLED_BYTES), os.fstat(file.fileno()).st_size
            file.seek(max(0, size - SAMPLED_BYTES))
            return f"{size} {hashlib.sha256(start + file.read(SAMPLED_BYTES)).hexdigest()}"
    except (OSError, ValueError):
        return str(path)
