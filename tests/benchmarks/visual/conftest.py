from dataclasses import dataclass, field, replace

import pytest

from openvlharness.benchmarks.benchmark import Attempt, GradedRow, UnjudgedError
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.visual.catalogue import benchmarks


@dataclass
class ScriptedJudge:
    replies: list
    prompts: list = field(default_factory=list)

    async def ask(self, prompt, read, *, tries=3, temperature=0):
        self.prompts.append(prompt)
        for reply in self.replies[:tries]:
            if (value := read(reply)) is not None:
                return value
        raise UnjudgedError("no usable verdict")


@pytest.fixture(autouse=True)
def _no_scoring_variables(monkeypatch):
    for name in ("SCORE_MODE", "MMDR_JUDGE_PROMPT", "GLIP_ROOT"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def catalogue():
    return benchmarks()


@pytest.fixture
def new_benchmark(catalogue):
    """Creates a benchmark by name that has not yet cached settings from the environment."""
    return lambda name: type(catalogue[name])(name, catalogue[name].entry)


@pytest.fixture
def scripted_judge():
    return lambda *replies: ScriptedJudge(list(replies))


@pytest.fixture
def grade_reply(new_benchmark, resources):
    async def grade(benchmark, cells, reply, judge=None, detections=None):
        benchmark = new_benchmark(benchmark) if isinstance(benchmark, str) else benchmark
        row, attempt = (
            benchmark.normalize_row(Row("", cells), 0),
            Attempt(reply, detections=detections),
        )
        result = await benchmark.scorer.grade(row, attempt, replace(resources, judge=judge))
        return GradedRow(row, attempt, result)

    return grade
