"""A grid of data sets and teams. Each cell is an ordinary run, in a folder of its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from openvlharness.base.errors import ConfigError
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.config.judge import load_judge_config
from openvlharness.config.lineup import cast_of
from openvlharness.config.schema import Config
from openvlharness.config.validation import validated
from openvlharness.evaluation.assignment import Assignment
from openvlharness.evaluation.grading import Grader, resources_for
from openvlharness.evaluation.judge import judge_model
from openvlharness.evaluation.runs import safe_name
from openvlharness.evaluation.solvers import as_given, baseline_of, config_for
from openvlharness.evaluation.sources import benchmarks_of
from openvlharness.runtime import Runtime

ALONE = ("direct", "none", "single")


@dataclass(frozen=True)
class Grid:
    """Among the topologies, "none" is the agent with no team, and "direct" the bare model.

    With no `sizes` or `formats`, a team has those of the configuration.
    """

    topologies: Sequence[str]
    sizes: Sequence[int] = ()
    formats: Sequence[str] = ()


@dataclass(frozen=True)
class Cell:
    task: str
    topology: str
    size: int = 1
    communication: str = ""

    @property
    def name(self) -> str:
        team = (self.topology, str(self.size), self.communication)
        return self.topology if self.topology in ALONE else "-".join(team)


def plan(base: Assignment, grid: Grid, folder: Path, runtime: Runtime) -> dict[Cell, Assignment]:
    """Raises `ConfigError` if any cell cannot run, so that none is paid for first."""
    settings, resources = base.config.evaluation, resources_for(base.config, runtime)
    judging = load_judge_config(settings.judge_config)
    benchmarks = benchmarks_of(base.sources, settings, judging)
    judge = judge_model(judging, runtime)
    planned = {}
    for source, benchmark in zip(base.sources, benchmarks, strict=True):
        benchmark.check(resources)
        if benchmark.scorer is None:  # a user's table has one only once it has been read
            runtime.run(benchmark.rows(resources))
        Grader(benchmark, resources, judge)
        for cell, config in _cells(benchmark, base.config, grid):
            try:
                base.wire(config_for(benchmark, config))
            except ConfigError as error:
                raise ConfigError(f"{cell.task}, {cell.name}: {error}") from None
            run_dir = folder / safe_name(cell.task) / cell.name
            planned[cell] = replace(base, config=config, sources=[source], run_dir=run_dir)
    return planned


def _cells(benchmark: Benchmark, config: Config, grid: Grid) -> Iterator[tuple[Cell, Config]]:
    data = as_given(config)
    known = benchmark.Settings.model_fields
    own = {key: value for key, value in config.evaluation.settings.items() if key in known}
    data["evaluation"] = data.get("evaluation", {}) | {"settings": own}

    def having(**team: object) -> Config:
        return validated(Config, data | {"team": data.get("team", {}) | team})

    for topology in dict.fromkeys(grid.topologies):
        if topology == "direct":
            yield Cell(benchmark.name, topology), baseline_of(having())
        elif topology in ALONE:
            alone = having(topology=topology, size=None, communication="freeform")
            yield Cell(benchmark.name, topology), alone
        else:
            usual = len(cast_of(config_for(benchmark, having(topology=topology)).team).members)
            sizes, formats = sorted(set(grid.sizes or [usual])), dict.fromkeys(grid.formats)
            for form, size in product(formats or [config.team.communication], sizes):
                team = having(topology=topology, size=size, communication=form)
                yield Cell(benchmark.name, topology, size, form), team
