"""The specification of an evaluation: its configuration, benchmarks and selection of rows."""

from __future__ import annotations

import difflib
import os
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from openvlharness.api.reasoner import Reasoner
from openvlharness.base.errors import ConfigError, InputError
from openvlharness.base.text import did_you_mean, one_line, pluralize
from openvlharness.benchmarks import catalogue
from openvlharness.benchmarks.benchmark import Benchmark, Scorer, data_folder
from openvlharness.benchmarks.custom.dataset import CustomDataset, find_custom_data
from openvlharness.benchmarks.custom.fields import parse_fields
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables import READERS_BY_SUFFIX
from openvlharness.config.documents import read_document
from openvlharness.config.schema import Config, EvaluationSection, RowSelection
from openvlharness.evaluation.identity import baseline_config
from openvlharness.evaluation.judge import JudgeConfig
from openvlharness.evaluation.store import RowResult

BASELINE_SUFFIX = "_direct"  # ends the folder name of a `--baseline` run
DatasetSource = str | os.PathLike[str] | Benchmark
"""A benchmark's name, the path of the user's own table or folder, or a `Benchmark` object."""


@dataclass(frozen=True, kw_only=True)
class EvalSpec:
    """Everything that the user asked of one evaluation: the solver, the datasets and the mode."""

    config: Config
    """The solver's configuration, with the evaluation's settings under `evaluation`."""
    sources: Sequence[DatasetSource]
    solver_factory: Callable[[Config], Reasoner]
    """Builds a solver from `config` once a benchmark's defaults have been merged in."""
    mode: Literal["all", "infer", "eval"] = "all"
    """Run inference and grade ("all"), only run inference ("infer"), or only grade ("eval")."""
    resume: Literal["no", "yes", "if_possible"] = "no"
    """Whether to continue a matching run in the work folder, if there is no `run_dir`."""
    run_dir: Path | None = None
    """A run to continue, or a new or empty folder to start one in."""
    redo_failed: bool = False
    judge: JudgeConfig | None = None
    """None to use the configuration's judge, or else the environment's."""
    scorer: Scorer | None = None
    config_paths: dict[str, str | None] = field(default_factory=dict)
    """The paths of the configuration files, for the manifest."""
    preset: str | None = None
    """The name of the paper preset in use, whose published score is shown beside the result."""
    on_result: Callable[[RowResult], object] = lambda _: None
    """Called with each row's result, whether it is new or was stored by the run that is resumed."""

    def baseline(self) -> Self:
        """The same evaluation for the bare model: the `direct` strategy, no tools and no team."""
        if self.mode == "infer":
            raise ConfigError("--baseline compares scores; leave out --mode infer")
        if self.config.agent.strategy == "direct" and not self.config.team.topology:
            raise ConfigError("direct is the baseline; leave out --baseline, or --strategy direct")
        run_dir = self.run_dir and Path(f"{self.run_dir.resolve()}{BASELINE_SUFFIX}")
        data = self.config.evaluation
        tagged = data.model_copy(update={"run_tag": f"{data.run_tag}{BASELINE_SUFFIX}"})
        return replace(
            self,
            config=baseline_config(self.config).model_copy(update={"evaluation": tagged}),
            resume="no" if self.resume == "no" else "if_possible",
            run_dir=run_dir,
        )


def load_benchmarks(
    sources: Sequence[DatasetSource],
    settings: EvaluationSection,
    judge: JudgeConfig,
    scorer: Scorer | None = None,
) -> list[Benchmark]:
    """Load and configure an evaluation's benchmarks, whose names must be distinct."""
    benchmarks = [load_benchmark(source, settings, scorer) for source in sources]
    names = [benchmark.name.casefold() for benchmark in benchmarks]
    for benchmark in benchmarks:
        if names.count(benchmark.name.casefold()) > 1:
            advice = "rename one, or run them separately"
            raise InputError(f"two datasets are called {benchmark.name}; {advice}")
    return configure_benchmarks(benchmarks, settings.settings, judge)


def load_benchmark(
    source: DatasetSource, settings: EvaluationSection, scorer: Scorer | None = None
) -> Benchmark:
    """Resolve a dataset source to a benchmark: a catalogue entry, else the user's own data."""
    custom_options = {
        "--scorer": scorer or settings.scorer,
        "--question": settings.question,
        "--schema": settings.answer_schema,
        "--fields": settings.fields,
    }
    # Importing the catalogue takes a while, and no benchmark is named like a table's file.
    if isinstance(source, str) and Path(source).suffix.lower() not in READERS_BY_SUFFIX:
        source = catalogue.find_benchmark(source) or source
    if isinstance(source, Benchmark):
        if flag := next((flag for flag, value in custom_options.items() if value), None):
            raise ConfigError(f"{flag} is for your own data, and {source.name} is a benchmark")
        return source
    name = os.fspath(source)
    if (path := find_custom_data(name, data_folder())) is None:
        known = {name.lower(): name for name in catalogue.benchmark_names()}
        matches = [known[match] for match in difflib.get_close_matches(name.lower(), known, 3, 0.5)]
        hint = f"did you mean {', '.join(matches)}?" if matches else "see ovl list benchmarks"
        raise InputError(f"'{name}' is neither a benchmark nor a file; {hint}")
    schema = read_document(Path(settings.answer_schema)) if settings.answer_schema else None
    if settings.fields and schema:
        raise ConfigError("give --fields or --schema, not both")
    schema = parse_fields(settings.fields) if settings.fields else schema
    return CustomDataset(
        path, scorer=scorer or settings.scorer, question=settings.question, schema=schema
    )


def configure_benchmarks(
    benchmarks: Sequence[Benchmark], settings: Mapping[str, object], judge: JudgeConfig
) -> list[Benchmark]:
    """Apply `--set` settings to the benchmarks that have them. A key that none has is an error."""
    known = [key for benchmark in benchmarks for key in benchmark.Settings.model_fields]
    if unknown := [key for key in settings if key not in known]:
        key, names = unknown[0], ", ".join(benchmark.name for benchmark in benchmarks)
        raise ConfigError(f"'{key}' is not a setting of {names}; {did_you_mean(key, known)}")
    merged = {**judge.benchmark_settings, **settings}
    return [benchmark.with_settings(merged) for benchmark in benchmarks]


def select_rows(benchmark: Benchmark, rows: Sequence[Row], selection: RowSelection) -> list[Row]:
    """Select the rows to run by split, category, offset, sample size and media, in dataset order.

    Explicit ids override all the other options.
    """
    if selection.ids:
        ids = [id for text in selection.ids for id in _split_ids(text, rows)]
        return rows_with_ids(benchmark, rows, ids)
    in_split = _filter_split(benchmark, rows, selection.split)
    chosen = _filter_categories(benchmark, in_split, selection.category)
    chosen = _sample_rows(benchmark, chosen[selection.offset :], selection)
    if selection.sample_filter != "all":
        wanted = selection.sample_filter == "image_only"
        chosen = [row for row in chosen if benchmark.has_media(row) == wanted]
    if not chosen:
        raise InputError(f"{benchmark.name}: none of its {pluralize(len(rows), 'row')} was chosen")
    return chosen


def rows_with_ids(benchmark: Benchmark, rows: Sequence[Row], ids: Sequence[str]) -> list[Row]:
    """The rows with these ids, in dataset order. Raises `InputError` if an id is unknown."""
    wanted = set(ids)
    chosen = [row for row in rows if row.id in wanted]
    if missing := wanted - {row.id for row in chosen}:
        listed = one_line(", ".join(sorted(missing)[:5]), 200)
        first = f"; its first is '{one_line(rows[0].id, 80)}'" if rows else ""
        raise InputError(f"{benchmark.name} has no row with the id {listed}{first}")
    return chosen


def _split_ids(text: str, rows: Sequence[Row]) -> list[str]:
    """Split a comma-separated list of row ids, unless the whole text is one row's id."""
    is_one = "," not in text or any(row.id == text for row in rows)
    return [text] if is_one else [id.strip() for id in text.split(",") if id.strip()]


def _filter_split(benchmark: Benchmark, rows: Sequence[Row], split: str | None) -> Sequence[Row]:
    if (split := split or benchmark.split) in (None, "all"):
        return rows
    if split not in (splits := benchmark.splits(rows)):
        hint = did_you_mean(str(split), [*splits, "all"])
        raise InputError(f"{benchmark.name} has no split '{split}'; {hint}")
    if not (wanted := set(splits[split])):
        raise InputError(f"{benchmark.name} has no row of the split {split} here; try --split all")
    return [row for row in rows if row.id in wanted]


def _filter_categories(
    benchmark: Benchmark, rows: Sequence[Row], names: Sequence[str]
) -> list[Row]:
    if not names:
        return list(rows)
    labels = [set(benchmark.labels(row).values()) for row in rows]
    known = sorted(set().union(*labels))
    if unknown := [name for name in names if name not in known]:
        hint = did_you_mean(unknown[0], known)
        raise InputError(one_line(f"{benchmark.name} has no category '{unknown[0]}'; {hint}", 600))
    return [row for row, values in zip(rows, labels, strict=True) if values.intersection(names)]


def _sample_rows(benchmark: Benchmark, rows: list[Row], selection: RowSelection) -> list[Row]:
    """Take `num_examples` rows, optionally at random. Groups of related rows are taken whole."""
    if (count := selection.num_examples) is None:
        return rows
    groups: dict[str, list[int]] = {}
    for position, row in enumerate(rows):
        groups.setdefault(benchmark.group(row), []).append(position)
    order, generator = list(groups.values()), random.Random(selection.seed)
    if selection.shuffle and selection.draw == "sample":
        order = generator.sample(order, min(count, len(order)))
    elif selection.shuffle:
        generator.shuffle(order)
    positions: list[int] = []
    for group in order:
        if len(positions) >= count:
            break
        positions += group
    return [rows[position] for position in sorted(positions)]
