"""The specification of an evaluation: its configuration, its benchmarks and the selection of
rows.
"""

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
from openvlharness.benchmarks.custom.dataset import custom_dataset, find_custom_data
from openvlharness.benchmarks.rows import Row
from openvlharness.config.documents import read_document
from openvlharness.config.schema import Config, EvaluationSection, RowSelection
from openvlharness.evaluation.grading import JudgeConfig
from openvlharness.evaluation.identity import baseline_config

DatasetSource = str | os.PathLike[str] | Benchmark
"""A name from the catalogue, a file or folder of the user's, or a benchmark itself."""


def load_benchmarks(
    sources: Sequence[DatasetSource],
    settings: EvaluationSection,
    judge: JudgeConfig,
    scorer: Scorer | None = None,
) -> list[Benchmark]:
    benchmarks = [load_benchmark(source, settings, scorer) for source in sources]
    names = [benchmark.name.casefold() for benchmark in benchmarks]
    for twice in (each.name for each in benchmarks if names.count(each.name.casefold()) > 1):
        raise InputError(f"two data sets are called {twice}; rename one, or run them apart")
    return configure_benchmarks(benchmarks, settings.settings, judge)


def load_benchmark(
    source: DatasetSource, settings: EvaluationSection, scorer: Scorer | None = None
) -> Benchmark:
    own = {
        "--scorer": scorer or settings.scorer,
        "--question": settings.question,
        "--schema": settings.answer_schema,
    }
    if isinstance(source, Benchmark) or (
        isinstance(source, str) and catalogue.find_benchmark(source)
    ):
        benchmark = source if isinstance(source, Benchmark) else catalogue.find_benchmark(source)
        assert benchmark is not None
        if flag := next((flag for flag, value in own.items() if value), None):
            raise ConfigError(f"{flag} is for your own data, and {benchmark.name} is a benchmark")
        return benchmark
    name = os.fspath(source)
    if (path := find_custom_data(name, data_folder())) is None:
        near = difflib.get_close_matches(name.lower(), folded := _names_by_lowercase(), 3, 0.5)
        hint = f"did you mean {', '.join(folded[n] for n in near)}?" if near else ""
        raise InputError(
            f"'{name}' is neither a benchmark nor a file; {hint or 'see ovl list benchmarks'}"
        )
    schema = read_document(Path(settings.answer_schema)) if settings.answer_schema else None
    return custom_dataset(
        path, scorer=scorer or settings.scorer, question=settings.question, schema=schema
    )


def configure_benchmarks(
    benchmarks: Sequence[Benchmark], settings: Mapping[str, object], judge: JudgeConfig
) -> list[Benchmark]:
    """Each takes the settings that it has. One that none of them has is a mistake."""
    known = [key for benchmark in benchmarks for key in benchmark.Settings.model_fields]
    for key in settings.keys() - set(known):
        names = ", ".join(benchmark.name for benchmark in benchmarks)
        raise ConfigError(f"'{key}' is not a setting of {names}; {did_you_mean(key, known)}")
    return [
        benchmark.with_settings({**judge.benchmark_settings, **settings})
        for benchmark in benchmarks
    ]


def _names_by_lowercase() -> dict[str, str]:
    return {name.lower(): name for name in catalogue.benchmark_names()}


def select_rows(benchmark: Benchmark, rows: Sequence[Row], choice: RowSelection) -> list[Row]:
    """In the data set's order. Named ids come before every other choice."""
    if choice.ids:
        return rows_with_ids(
            benchmark, rows, [id for ids in choice.ids for id in _split_ids(ids, rows)]
        )
    chosen = _filter_categories(
        benchmark, _filter_split(benchmark, rows, choice.split), choice.category
    )
    chosen = _sample_rows(benchmark, chosen[choice.offset :], choice)
    if choice.sample_filter != "all":
        wanted = choice.sample_filter == "image_only"
        chosen = [row for row in chosen if benchmark.has_media(row) == wanted]
    if not chosen:
        raise InputError(f"{benchmark.name}: none of its {pluralize(len(rows), 'row')} was chosen")
    return chosen


def rows_with_ids(benchmark: Benchmark, rows: Sequence[Row], ids: Sequence[str]) -> list[Row]:
    wanted = set(ids)
    chosen = [row for row in rows if row.id in wanted]
    if missing := wanted - {row.id for row in chosen}:
        listed = one_line(", ".join(sorted(missing)[:5]), 200)
        first = f"; its first is '{one_line(rows[0].id, 80)}'" if rows else ""
        raise InputError(f"{benchmark.name} has no row with the id {listed}{first}")
    return chosen


def _split_ids(word: str, rows: Sequence[Row]) -> list[str]:
    """Commas separate ids, unless they are part of one."""
    is_one = "," not in word or any(row.id == word for row in rows)
    return [word] if is_one else [id.strip() for id in word.split(",") if id.strip()]


def _filter_split(benchmark: Benchmark, rows: Sequence[Row], split: str | None) -> Sequence[Row]:
    if (split := split or benchmark.split) in (None, "all"):
        return rows
    if split not in (splits := benchmark.splits(rows)):
        raise InputError(
            f"{benchmark.name} has no split '{split}'; {did_you_mean(str(split), [*splits, 'all'])}"
        )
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
    for name in set(names) - set(known):
        raise InputError(
            one_line(f"{benchmark.name} has no category '{name}'; {did_you_mean(name, known)}", 600)
        )
    return [row for row, own in zip(rows, labels, strict=True) if not own.isdisjoint(names)]


def _sample_rows(benchmark: Benchmark, rows: list[Row], choice: RowSelection) -> list[Row]:
    """Groups are taken whole, until there are enough rows."""
    if (count := choice.num_examples) is None:
        return rows
    groups: dict[str, list[int]] = {}
    for position, row in enumerate(rows):
        groups.setdefault(benchmark.group(row), []).append(position)
    order, generator = list(groups.values()), random.Random(choice.seed)
    if choice.shuffle and choice.draw == "sample":
        order = generator.sample(order, min(count, len(order)))
    elif choice.shuffle:
        generator.shuffle(order)
    positions: list[int] = []
    for group in order:
        if len(positions) >= count:
            break
        positions += group
    return [rows[position] for position in sorted(positions)]


BASELINE_SUFFIX = "_direct"  # how the name of a baseline's run ends


@dataclass(frozen=True)
class EvalSpec:
    """`config` is the solver's, with the settings under `evaluation`. `wire` builds it.

    `run_dir` holds a run to continue, or is a new or empty folder to start one in. Otherwise a run
    is looked for in the work folder if `resume` says so. With no `judge`, the environment names
    one. `paths` are those of the configuration files, and `preset` is the name of a paper's.
    """

    config: Config
    sources: Sequence[DatasetSource]
    solver_factory: Callable[[Config], Reasoner]
    mode: Literal["all", "infer", "eval"] = "all"
    resume: Literal["no", "yes", "if_possible"] = "no"
    run_dir: Path | None = None
    redo_failed: bool = False
    judge: JudgeConfig | None = None
    scorer: Scorer | None = None
    config_paths: Mapping[str, str | None] = field(default_factory=dict)
    preset: str | None = None

    def baseline(self) -> Self:
        """The same rows, for the same model with no help."""
        if self.mode == "infer":
            raise ConfigError("--baseline compares scores; leave out --mode infer")
        if self.config.agent.strategy == "direct" and not self.config.team.topology:
            raise ConfigError("direct is the baseline; leave out --baseline, or --strategy direct")
        beside = self.run_dir and Path(f"{self.run_dir.resolve()}{BASELINE_SUFFIX}")
        data = self.config.evaluation
        tagged = data.model_copy(update={"run_tag": f"{data.run_tag}{BASELINE_SUFFIX}"})
        return replace(
            self,
            config=baseline_config(self.config).model_copy(update={"evaluation": tagged}),
            resume="no" if self.resume == "no" else "if_possible",
            run_dir=beside,
        )
