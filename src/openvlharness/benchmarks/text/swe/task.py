"""The task `swe`."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from openvlharness.agents.question import Question
from openvlharness.base.errors import ConfigError
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row, required
from openvlharness.benchmarks.scoring import Scorer
from openvlharness.benchmarks.text.sources import Source
from openvlharness.benchmarks.text.swe.clone import Origin
from openvlharness.benchmarks.text.swe.containers import Container, find_runtime
from openvlharness.benchmarks.text.swe.scorer import PatchFormat, ResolvedScorer
from openvlharness.benchmarks.text.swe.tools import Repository
from openvlharness.benchmarks.text.task import Task, TaskSettings
from openvlharness.config.section import Count, Positive, Whole

NOT_TESTED = (
    "swe: no tests are run, so there is no score; give the run's predictions.jsonl to the official "
    "harness, or score it with --mode eval where Docker, Podman or Singularity is installed"
)


class SweBench(Task):
    name = "swe"
    about = "SWE-bench Verified: fixing real issues (scoring needs a container runtime)"
    columns = ("repo", "difficulty")
    heavy = ("patch", "test_patch", "PASS_TO_PASS")
    id_columns = ("instance_id",)
    source = Source("princeton-nlp/SWE-bench_Verified", ("data/test-*.parquet",), local="test*")

    class Settings(TaskSettings):
        git_base: str = "https://github.com"
        work_root: str | None = None
        problem_chars: Count = 16000
        hints_chars: Whole = 4000
        containers: str = "auto"
        sif_dir: str | None = None
        run_tests: bool = True
        test_timeout_s: Positive = 1800
        test_network: bool = False

    @property
    def scorer(self) -> Scorer:
        settings = self.settings
        runtime = find_runtime(settings.containers) if settings.run_tests else None
        container = partial(self._container, runtime) if runtime else None
        return ResolvedScorer(container, settings.test_timeout_s, settings.test_network)

    def check(self, resources: Resources) -> None:
        if not shutil.which("git"):
            raise ConfigError("swe needs git to fetch each repository; install it")
        find_runtime(self.settings.containers)

    async def rows(self, resources: Resources) -> Sequence[Row]:
        self.notices = () if self.scorer.runs_code else (NOT_TESTED,)
        needs = ("instance_id", "repo", "base_commit", "problem_statement")
        return self.identified(await self.table(resources, needs=needs))

    def gold(self, row: Row) -> str:
        return "a patch with which the listed tests pass"

    async def question(self, row: Row, resources: Resources) -> Question:
        settings, repo = self.settings, required(row, "repo")
        parts = [
            f"Fix this issue in the repository {repo}. Do not run its test suite.",
            required(row, "problem_statement")[: settings.problem_chars],
        ]
        if hints := row.text("hints_text").strip()[: settings.hints_chars]:
            parts.append(f"From the discussion of the issue:\n{hints}")
        base = settings.git_base if ":" in settings.git_base else str(_path(settings.git_base))
        root = _path(settings.work_root or resources.folder / self.name / "clones")
        runtime = find_runtime(settings.containers)
        toolkit = Repository(
            Origin(base, repo, required(row, "base_commit"), root),
            self._container(runtime, row, resources) if runtime else None,
        )
        return Question(("\n\n".join(parts),), row.id, format=PatchFormat(), toolkit=toolkit)

    def _container(self, runtime: Path, row: Row, resources: Resources) -> Container:
        images = _path(self.settings.sif_dir or resources.folder / self.name / "images")
        return Container(runtime, row.id, images)


def _path(name: str | Path) -> Path:
    return Path(name).expanduser().absolute()
