"""SWE-bench Verified: fixing real issues, scored by the repository's tests in a container."""

from __future__ import annotations

import asyncio
import json
import re
import shlex
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from openvlharness.agents.types import Question
from openvlharness.base.errors import ConfigError, InputError
from openvlharness.base.parsing import after_reasoning
from openvlharness.base.settings import NonNegativeInt, PositiveFloat, PositiveInt
from openvlharness.base.text import Json, one_line, replace_surrogates
from openvlharness.benchmarks.benchmark import Attempt, BenchmarkResources, Grade, GradedRow, Scorer
from openvlharness.benchmarks.rows import Row, require_text
from openvlharness.benchmarks.text.commands import (
    TESTBED,
    CommandResult,
    SweContainer,
    find_container_runtime,
)
from openvlharness.benchmarks.text.swe_tools import CommitSource, open_repository
from openvlharness.benchmarks.text.task import (
    TaskDataSource,
    TextAnswerFormat,
    TextTask,
    TextTaskSettings,
    json_cell,
)
from openvlharness.benchmarks.text.tools import BenchmarkToolkit

NON_CODE_SUFFIXES = tuple(".json .png csv .txt .md .jpg .jpeg .pkl .yml .yaml .toml".split())
TEST_COMMANDS = {
    "django/django": "./tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1",
    "sympy/sympy": "PYTHONWARNINGS=ignore::UserWarning,ignore::SyntaxWarning bin/test -C --verbose",
}
PYTEST_COMMAND = "python -m pytest -rA -vv -o console_output_style=classic"
PYTEST_STATUS = "PASSED|XFAIL|FAILED|ERROR"
LoggedOutcomes = Iterator[tuple[str, bool]]

PATCH_MOUNT = "/patches"
MAX_CONCURRENT_CONTAINERS = 2
APPLIED_MARKER, TESTING_MARKER = "[patch applied]", "[tests start]"
DIFF_HEADER = re.compile(r"diff --git |--- \S.*\n\+\+\+ ")
# A diff's own lines start with a sign or a space, so none of them can be taken for a fence.
DIFF_FENCE = re.compile(
    r"^```(?:diff|patch)?[ \t]*\n(?=diff |--- )(.*?)^```", re.DOTALL | re.MULTILINE
)
TEST_LISTS = {"FAIL_TO_PASS": "should now pass", "PASS_TO_PASS": "passed before"}

NOT_TESTED_NOTICE = (
    "swe: no tests are run, so there is no score; give the run's predictions.jsonl to the official "
    "harness, or score it with --mode eval where Docker, Podman or Singularity is installed"
)


def changed_files(patch: str) -> list[str]:
    """The paths of the files that a git diff changes."""
    return list(dict.fromkeys(re.findall(r"^diff --git a/.* b/(.*?)\r?$", patch, re.MULTILINE)))


def build_test_command(repo: str, test_patch: str) -> str:
    """The repository's test command, limited to the files that the test patch changes."""
    files = [name for name in changed_files(test_patch) if not name.endswith(NON_CODE_SUFFIXES)]
    if repo == "django/django":
        files = [f.removesuffix(".py").removeprefix("tests/").replace("/", ".") for f in files]
    return f"{TEST_COMMANDS.get(repo, PYTEST_COMMAND)} {shlex.join(files)}"


def passed_tests(repo: str, log: str) -> set[str]:
    """Parse a test log into the names of the tests that passed.

    If several tests share a name, the last one counts, as in the official harness.
    """
    parsers = {"django/django": _parse_django_log, "sympy/sympy": _parse_sympy_log}
    read = parsers.get(repo, _parse_pytest_log)
    lines = [line.strip() for line in re.sub(r"\x1b\[[\d;]*m", "", log).split("\n")]
    return {name for name, passed in dict(read(lines)).items() if passed}


def _parse_pytest_log(lines: list[str]) -> LoggedOutcomes:
    for line in lines:
        if summary := re.match(rf"({PYTEST_STATUS}) (\S.*)", line):
            status, test = summary.groups()
        elif progress := re.match(rf"((?>\S+?::).*?) ({PYTEST_STATUS})\b", line):
            test, status = progress.groups()
        else:
            continue
        # The dataset cuts most names at their first space, and a bracketed path to its last part.
        test = test.split(" - ")[0]
        for name in (test, test.split()[0], re.sub(r"\[/[^\]]*(/[^/\]]*\])", r"[\1", test)):
            yield name, status in ("PASSED", "XFAIL")


def _parse_django_log(lines: list[str]) -> LoggedOutcomes:
    """Yield (test, passed) from the log of Django's test runner.

    A test with a docstring is named by its first line, and a test's own output may come before its
    "ok".
    """
    test = None
    for line in lines:
        if failure := re.match(r"(?:FAIL|ERROR): (\S+ \(\S+\))", line):
            yield failure[1], False
        elif " ... " in f"{line} ":
            test = f"{line} ".rpartition(" ... ")[0]
        verdict = re.search(
            r"(?:^| \.\.\. +|\))(ok|OK|expected failure|FAIL|ERROR|skipped.*)$", line
        )
        if test and verdict:
            yield test, verdict[1] in ("ok", "OK", "expected failure")
            test = None


def _parse_sympy_log(lines: list[str]) -> LoggedOutcomes:
    for line in lines:
        if result := re.fullmatch(r"(test_\w+) (?:.* )?(ok|f|F|E)(?: +\[(?:OK|FAIL)\])?", line):
            yield result[1], result[2] in ("ok", "f")


class PatchFormat(TextAnswerFormat[str]):
    """An answer that is a unified diff, either as the whole reply or in its last diff block."""

    prompt_name = "swe"
    missing_message = "the repository is unchanged, and it has no fenced diff"

    def read(self, reply: str) -> str | None:
        """Parse the diff without removing control words such as TERMINATE, which code may hold."""
        return self.find(reply if DIFF_HEADER.match(reply) else after_reasoning(reply))

    def find(self, text: str) -> str | None:
        blocks = [text.lstrip()] if DIFF_HEADER.match(text.lstrip()) else DIFF_FENCE.findall(text)
        patch = next(filter(DIFF_HEADER.match, reversed(blocks)), None)
        return None if patch is None else patch.removesuffix("\n") + "\n"

    def vote_key(self, value: str) -> object:
        return re.sub(r"(?m)^index \w+\.\.\w+.*", "", value).split()


def extract_patch(attempt: Attempt) -> str:
    """A solver's patch: the changes in its working copy, or else the diff in its reply."""
    return replace_surrogates(attempt.artefact or PatchFormat().read(attempt.text) or "")


@dataclass
class SweBenchScorer(Scorer):
    """SWE-bench's resolved rate: a patch scores 1 if all of the row's listed tests pass."""

    id = "ResolvedScorer"
    container: Callable[[Row, BenchmarkResources], SweContainer] | None
    """Creates a row's container. If None, patches are collected but not scored."""
    seconds: float
    network: bool

    def __post_init__(self) -> None:
        self.runs_code = self.container is not None
        self.metric = "resolved" if self.runs_code else ""

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        patch = extract_patch(attempt)

        def make_grade(score: float | None, outcome: str, why: str) -> Grade:
            return Grade(score, why, patch or None, {"outcome": outcome})

        if self.container is None:
            why = "No tests were run; give predictions.jsonl to the official harness."
            return make_grade(None, "not_tested", why)
        listed = {column: json_cell(row, column, list) for column in TEST_LISTS}
        if not patch:
            return make_grade(0.0, "no_patch", "No file of the repository was changed.")
        result = await self._run_tests(self.container(row, resources), row, patch, resources)
        if APPLIED_MARKER not in result.output:
            why = f"The patch does not apply: {result.error_summary}"
            return make_grade(0.0, "not_applied", why)
        if TESTING_MARKER not in result.output:
            raise InputError(f"row {row.id}: its test patch does not apply: {result.error_summary}")
        if result.status is None:
            return make_grade(0.0, "timeout", f"The tests ran longer than {self.seconds:g} s.")
        log = result.output.partition(TESTING_MARKER)[2]
        passed = await asyncio.to_thread(passed_tests, row.text("repo"), log)
        problems = [
            f"Of the {len(tests)} tests that {TEST_LISTS[column]}, {len(failed)} did not: "
            f"{one_line(', '.join(failed), 300)}."
            for column, tests in listed.items()
            if (failed := [str(test) for test in tests if test not in passed])
        ]
        if problems:
            return make_grade(0.0, "unresolved", " ".join(problems))
        return make_grade(1.0, "resolved", "Every listed test passes.")

    def secondary_metrics(self, graded: Sequence[GradedRow]) -> Json:
        outcomes = Counter(item.grade.details.get("outcome", "not_tested") for item in graded)
        patches = sum(bool(extract_patch(item.attempt)) for item in graded)
        return {"patches": patches, "outcomes": dict(outcomes)}

    def files(self, graded: Sequence[GradedRow], model: str) -> Mapping[str, bytes]:
        patches = ((item.row.id, extract_patch(item.attempt)) for item in graded)
        entries = (
            {"instance_id": row_id, "model_patch": patch, "model_name_or_path": model}
            for row_id, patch in patches
        )
        return {"predictions.jsonl": "".join(f"{json.dumps(each)}\n" for each in entries).encode()}

    async def _run_tests(
        self, container: SweContainer, row: Row, patch: str, resources: BenchmarkResources
    ) -> CommandResult:
        require_text(row, "test_patch")
        tests = row.text("test_patch")
        script = _test_script(require_text(row, "repo"), require_text(row, "base_commit"), tests)
        async with resources.runtime.shared(
            SweBenchScorer, lambda: asyncio.Semaphore(MAX_CONCURRENT_CONTAINERS)
        ):
            with tempfile.TemporaryDirectory(prefix="ovl-patches-") as name:
                for file, text in (("model.diff", patch), ("tests.diff", tests)):
                    await asyncio.to_thread(Path(name, file).write_bytes, text.encode())
                mount = (Path(name), f"{PATCH_MOUNT}:ro")
                return await container.run(script, mount, self.seconds, network=self.network)


def _test_script(repo: str, commit: str, test_patch: str) -> str:
    """The bash script that applies the model's patch and the test patch, and runs the tests.

    The test files are restored first, so that a patch cannot pass by editing them.
    """
    restore = [
        f"git checkout -q {shlex.quote(commit)} -- {name} 2>/dev/null || rm -f -- {name}"
        for name in map(shlex.quote, changed_files(test_patch))
    ]
    model = f"{PATCH_MOUNT}/model.diff"
    lines = [
        "export LANG=C.UTF-8 LC_ALL=C.UTF-8",
        f"git config --global --add safe.directory {TESTBED}",
        f"git apply {model} || patch --batch --forward --fuzz=5 -p1 -i {model} || exit 1",
        f"echo '{APPLIED_MARKER}'",
        *restore,
        f"git apply {PATCH_MOUNT}/tests.diff || exit 1",
        f"echo '{TESTING_MARKER}'",
        build_test_command(repo, test_patch),
    ]
    return "\n".join(lines)


class SweBench(TextTask):
    """SWE-bench Verified. The solver edits a working copy, and its diff is the answer."""

    name = "swe"
    about = "SWE-bench Verified: fixing real issues (scoring needs a container runtime)"
    columns = ("repo", "difficulty")
    lazy_columns = ("patch", "test_patch", "PASS_TO_PASS")
    id_columns = ("instance_id",)
    required_columns = ("instance_id", "repo", "base_commit", "problem_statement")
    source = TaskDataSource(
        "princeton-nlp/SWE-bench_Verified", ("data/test-*.parquet",), local_pattern="test*"
    )

    class Settings(TextTaskSettings):
        git_base: str = "https://github.com"
        work_root: str | None = None
        problem_chars: PositiveInt = 16000
        hints_chars: NonNegativeInt = 4000
        containers: str = "auto"
        sif_dir: str | None = None
        run_tests: bool = True
        test_timeout_s: PositiveFloat = 1800
        test_network: bool = False

    @property
    def scorer(self) -> Scorer:
        settings = self.settings
        runtime = find_container_runtime(settings.containers) if settings.run_tests else None
        container = partial(self._container, runtime) if runtime else None
        return SweBenchScorer(container, settings.test_timeout_s, settings.test_network)

    def check(self, resources: BenchmarkResources) -> None:
        if not shutil.which("git"):
            raise ConfigError("swe needs git to fetch each repository; install it")
        find_container_runtime(self.settings.containers)

    async def rows(self, resources: BenchmarkResources) -> Sequence[Row]:
        self.notices = () if self.scorer.runs_code else (NOT_TESTED_NOTICE,)
        return await super().rows(resources)

    def gold(self, row: Row) -> str:
        return "a patch with which the listed tests pass"

    async def question(self, row: Row, resources: BenchmarkResources) -> Question:
        settings, repo = self.settings, require_text(row, "repo")
        parts = [
            f"Fix this issue in the repository {repo}. Do not run its test suite.",
            require_text(row, "problem_statement")[: settings.problem_chars],
        ]
        if hints := row.text("hints_text").strip()[: settings.hints_chars]:
            parts.append(f"From the discussion of the issue:\n{hints}")
        base = settings.git_base
        if ":" not in base:  # a local directory, not a URL
            base = str(_absolute_path(base))
        root = _absolute_path(settings.work_root or resources.folder / self.name / "clones")
        runtime = find_container_runtime(settings.containers)
        origin = CommitSource(base, repo, require_text(row, "base_commit"), root)
        container = self._container(runtime, row, resources) if runtime else None
        toolkit = BenchmarkToolkit(lambda _: open_repository(origin, container), is_answer=True)
        return Question(("\n\n".join(parts),), row.id, format=PatchFormat(), toolkit=toolkit)

    def _container(self, runtime: Path, row: Row, resources: BenchmarkResources) -> SweContainer:
        images = _absolute_path(self.settings.sif_dir or resources.folder / self.name / "images")
        return SweContainer(runtime, row.id, images)


def _absolute_path(name: str | Path) -> Path:
    return Path(name).expanduser().absolute()
