"""Grading answers with a benchmark's scorer, and deciding when a stored verdict can be reused."""

from __future__ import annotations

import asyncio
import inspect
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from openvlharness.backends.cache import CacheStore
from openvlharness.base.concurrency import run_concurrently
from openvlharness.base.errors import ConfigError, InputError, UnavailableError
from openvlharness.base.parsing import VERDICT_WORDS
from openvlharness.base.text import json_hash, to_json
from openvlharness.base.version import __version__
from openvlharness.benchmarks.benchmark import (
    Attempt,
    Benchmark,
    BenchmarkResources,
    Grade,
    UnjudgedError,
)
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables import row_digest
from openvlharness.config.schema import Config
from openvlharness.evaluation.judge import JudgeModel, JudgeSession
from openvlharness.evaluation.store import RowKey, RowVerdict, usage_by_model
from openvlharness.runtime import Runtime


def build_resources(config: Config, runtime: Runtime) -> BenchmarkResources:
    """The runtime and the permissions to run code that benchmarks get while loading and scoring."""
    unconfined = config.services.tools.python_executor_local.unconfined
    allowed = config.evaluation.allow_code or unconfined
    return BenchmarkResources(runtime, allow_code=allowed, unconfined_code=unconfined)


class RowGrader:
    """Grades the answers to one benchmark's rows, using the judge if the scorer needs one.

    The constructor raises `ConfigError` if the benchmark has no scorer, or lacks a judge or the
    permission to run code that its scorer needs.
    """

    def __init__(
        self, benchmark: Benchmark, resources: BenchmarkResources, judge: JudgeModel | None = None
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
        self._benchmark_name = benchmark.name
        self.scorer = scorer
        self.judge = None if scorer.judge == "never" else judge
        self.concurrency = self.judge.concurrency if self.judge else os.cpu_count() or 1
        self._resources = resources
        authority = self.judge.name if self.judge else __version__
        scorer_identity = f"{scorer.id} {scorer.metric} {scorer.identity}"
        settings = benchmark.settings.model_dump(mode="json")
        self._identity = json_hash([scorer_identity, authority, settings])

    def fingerprint(self, digest: str, attempt: Attempt) -> str:
        """A hash of all that a verdict depends on: scorer, judge, row (`digest`) and answer."""
        answer = [attempt.text, attempt.artefact, attempt.detections]
        if self.judge and VERDICT_WORDS.search(attempt.text):
            # Version 0.1.0 could mistake these words for the judge's verdict: invalidate its hash.
            answer.append("own verdict")
        return json_hash([self._identity, digest, answer])[:24]

    def can_reuse(self, verdict: RowVerdict) -> bool:
        """Whether a stored verdict is worth reusing: it cost a judge call or a code execution.

        Rule-based verdicts are always recomputed, because the rule may have been fixed since.
        """
        return not verdict.unjudged and (bool(verdict.usage) or self.scorer.runs_code)

    async def grade(
        self, row: Row, attempt: Attempt, key: RowKey, fingerprint: str = ""
    ) -> RowVerdict:
        """Grade one answer. If the judge or the scorer fails, the verdict is marked `unjudged`."""
        session = JudgeSession(self.judge) if self.judge else None
        resources = replace(self._resources, judge=session)
        try:
            grade, unjudged = await self._run_scorer(row, attempt, resources), False
        except ConfigError:
            raise
        except (UnjudgedError, UnavailableError, InputError) as error:
            grade, unjudged = Grade(0.0, str(error)), True
        usage = usage_by_model(session.context.trajectory) if session else {}
        return RowVerdict(
            id=key.id,
            repeat=key.repeat,
            fingerprint=fingerprint,
            grade=grade,
            unjudged=unjudged,
            usage=usage,
        )

    async def _run_scorer(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        """Call the scorer, and check its result, since it may be a user's own."""
        name = f"{type(self.scorer).__name__}.grade"
        if not inspect.isawaitable(pending := self.scorer.grade(row, attempt, resources)):
            raise ConfigError(f"{name} must be an `async def`")
        if not isinstance(grade := await pending, Grade):
            raise ConfigError(f"{name} must return a Grade, not {type(grade).__name__}")
        if not (grade.effective_score is None or 0 <= grade.effective_score <= 1):
            raise ConfigError(f"{name} gave {grade.effective_score}; a score is from 0 to 1")
        return grade

    async def grade_all(
        self, answered: Sequence[tuple[Row, Attempt]], cache: CacheStore | None = None
    ) -> list[RowVerdict]:
        """Grade many answers concurrently, and return the verdicts in the same order.

        A judge's verdicts are stored in `cache`, so that none is paid for twice.
        """
        verdicts: dict[int, RowVerdict] = {}

        async def grade(position: int) -> None:
            verdicts[position] = await self._grade_cached(*answered[position], cache)

        await run_concurrently(range(len(answered)), grade, self.concurrency)
        return [verdicts[position] for position in range(len(answered))]

    async def _grade_cached(
        self, row: Row, attempt: Attempt, cache: CacheStore | None
    ) -> RowVerdict:
        if not (cache and self.judge):
            return await self.grade(row, attempt, RowKey(row.id))
        fingerprint = self.fingerprint(row_digest(row), attempt)
        key = json_hash(["verdict", self._benchmark_name, fingerprint])
        stored = await asyncio.to_thread(cache.read, key)
        if stored and self.can_reuse(cached := RowVerdict.from_json(json.loads(stored))):
            return replace(cached, id=row.id, usage={})
        verdict = await self.grade(row, attempt, RowKey(row.id))
        if self.can_reuse(verdict):
            with suppress(OSError):  # without a cache, scoring again only costs more
                await asyncio.to_thread(cache.write, key, to_json(verdict))
        return verdict
