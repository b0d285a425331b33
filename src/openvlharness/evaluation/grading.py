"""From answers to verdicts."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from openvlharness.base.errors import ConfigError, InputError, UnavailableError
from openvlharness.base.json_text import json_hash
from openvlharness.base.tasks import for_each
from openvlharness.base.verdicts import VERDICT_WORDS
from openvlharness.base.version import __version__
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.resources import Resources, UnjudgedError
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.scoring import Attempt, Grade
from openvlharness.config.schema import Config
from openvlharness.evaluation.judge import Hearing, JudgeModel
from openvlharness.evaluation.results import Key, Verdict, spending
from openvlharness.runtime import Runtime


def resources_for(config: Config, runtime: Runtime) -> Resources:
    unconfined = config.services.tools.python_executor_local.unconfined
    allowed = config.evaluation.allow_code or unconfined
    return Resources(runtime, allow_code=allowed, unconfined_code=unconfined)


class Grader:
    """Making one raises `ConfigError` if the benchmark cannot be scored with what there is."""

    def __init__(
        self, benchmark: Benchmark, resources: Resources, judge: JudgeModel | None = None
    ) -> None:
        if (scorer := benchmark.scorer) is None:
            raise ConfigError(f"{benchmark.name} has no answers to score against")
        if scorer.judge == "required" and judge is None:
            raise ConfigError(
                f"{benchmark.name} needs a judge; set JUDGE_MODEL and JUDGE_API_BASE, "
                "or give --judge-config"
            )
        if scorer.runs_code and not resources.allow_code:
            raise ConfigError(
                f"scoring {benchmark.name} runs model-written code in the sandbox; "
                "add --allow-code to agree"
            )
        self.scorer = scorer
        self.judge = None if scorer.judge == "never" else judge
        self.at_once = self.judge.at_once if self.judge else os.cpu_count() or 1
        self._resources = resources
        authority = self.judge.name if self.judge else __version__
        kind = f"{scorer.id} {scorer.metric} {scorer.identity}"
        self._identity = json_hash([kind, authority, benchmark.settings.model_dump(mode="json")])

    def fingerprint(self, digest: str, attempt: Attempt) -> str:
        """`digest` is the row's."""
        said = [attempt.text, attempt.artefact, attempt.detections]
        if self.judge and VERDICT_WORDS.search(attempt.text):
            # 0.1.0 could take these words for the judge's own, so its verdict is not reused.
            said.append("own verdict")
        return json_hash([self._identity, digest, said])[:24]

    def can_reuse(self, verdict: Verdict) -> bool:
        """Whether it cost a judge's call or a run of code. A rule is always applied again, since
        it may have been corrected."""
        return not verdict.unjudged and (bool(verdict.usage) or self.scorer.runs_code)

    async def grade(self, row: Row, attempt: Attempt, key: Key, fingerprint: str = "") -> Verdict:
        """A failure of the judge, or a row that cannot be scored, gives an unjudged verdict."""
        hearing = Hearing(self.judge) if self.judge else None
        resources = replace(self._resources, judge=hearing)
        try:
            grade, unjudged = await self.scorer.grade(row, attempt, resources), False
        except ConfigError:
            raise
        except (UnjudgedError, UnavailableError, InputError) as error:
            grade, unjudged = Grade(0.0, str(error)), True
        spent = spending(hearing.context.trajectory) if hearing else {}
        return Verdict(key.id, key.repeat, fingerprint, grade, unjudged, spent)

    async def grade_all(self, answered: Sequence[tuple[Row, Attempt]]) -> list[Verdict]:
        """In the same order."""
        verdicts: dict[int, Verdict] = {}

        async def grade(position: int) -> None:
            row, attempt = answered[position]
            verdicts[position] = await self.grade(row, attempt, Key(row.id))

        await for_each(range(len(answered)), grade, self.at_once)
        return [verdicts[position] for position in range(len(answered))]
