"""Whether a patch resolves its issue. Only running the tests can say so."""

from __future__ import annotations

import asyncio
import json
import re
import shlex
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from openvlharness.base.errors import InputError
from openvlharness.base.text import one_line, well_formed
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row, required
from openvlharness.benchmarks.scoring import Attempt, Grade, Graded, Scorer, Scores
from openvlharness.benchmarks.text.commands import Finished
from openvlharness.benchmarks.text.replies import TextFormat
from openvlharness.benchmarks.text.swe import suites
from openvlharness.benchmarks.text.swe.containers import TESTBED, Container
from openvlharness.benchmarks.text.task import structured

PATCHES = "/patches"
AT_ONCE = 2
APPLIED, TESTING = "[patch applied]", "[tests start]"
HEADER = re.compile(r"diff --git |--- \S.*\n\+\+\+ ")
# A diff's own lines start with a sign or a space, so none of them can be taken for a fence.
DIFF_FENCE = re.compile(
    r"^```(?:diff|patch)?[ \t]*\n(?=diff |--- )(.*?)^```", re.DOTALL | re.MULTILINE
)
LISTS = {"FAIL_TO_PASS": "should now pass", "PASS_TO_PASS": "passed before"}


class PatchFormat(TextFormat[str]):
    contract = "swe"
    missing = "the repository is unchanged, and it has no fenced diff"

    def read(self, reply: str) -> str | None:
        """No word is dropped from it, since code may hold any."""
        return self.find(reply if HEADER.match(reply) else reply.rpartition("</think>")[2])

    def find(self, text: str) -> str | None:
        blocks = [text.lstrip()] if HEADER.match(text.lstrip()) else DIFF_FENCE.findall(text)
        patch = next(filter(HEADER.match, reversed(blocks)), None)
        return None if patch is None else patch.removesuffix("\n") + "\n"

    def key(self, value: str) -> object:
        return re.sub(r"(?m)^index \w+\.\.\w+.*", "", value).split()


def patch_of(attempt: Attempt) -> str:
    return well_formed(attempt.artefact or PatchFormat().read(attempt.text) or "")


@dataclass
class ResolvedScorer(Scorer):
    """With no `container` for a row, it collects patches and scores nothing."""

    id = "ResolvedScorer"
    container: Callable[[Row, Resources], Container] | None
    seconds: float
    network: bool

    def __post_init__(self) -> None:
        self.runs_code = self.container is not None
        self.metric = "resolved" if self.runs_code else ""

    async def grade(self, row: Row, attempt: Attempt, resources: Resources) -> Grade:
        patch = patch_of(attempt)

        def graded(score: float | None, outcome: str, why: str) -> Grade:
            return Grade(score, why, patch or None, {"outcome": outcome})

        if self.container is None:
            why = "No tests were run; give predictions.jsonl to the official harness."
            return graded(None, "not_tested", why)
        listed = {column: structured(row, column, list) for column in LISTS}
        if not patch:
            return graded(0.0, "no_patch", "No file of the repository was changed.")
        done = await self._test(self.container(row, resources), row, patch, resources)
        if APPLIED not in done.output:
            return graded(0.0, "not_applied", f"The patch does not apply: {done.complaint}")
        if TESTING not in done.output:
            raise InputError(f"row {row.id}: its test patch does not apply: {done.complaint}")
        if done.status is None:
            return graded(0.0, "timeout", f"The tests ran longer than {self.seconds:g} s.")
        log = done.output.partition(TESTING)[2]
        passed = await asyncio.to_thread(suites.passed_tests, row.text("repo"), log)
        problems = [
            f"Of the {len(tests)} tests that {LISTS[column]}, {len(failed)} did not: "
            f"{one_line(', '.join(failed), 300)}."
            for column, tests in listed.items()
            if (failed := [str(test) for test in tests if test not in passed])
        ]
        if problems:
            return graded(0.0, "unresolved", " ".join(problems))
        return graded(1.0, "resolved", "Every listed test passes.")

    def summarise(self, graded: Sequence[Graded]) -> Scores:
        outcomes = Counter(item.grade.details.get("outcome", "not_tested") for item in graded)
        patches = sum(bool(patch_of(item.attempt)) for item in graded)
        return Scores(
            super().summarise(graded).score, {"patches": patches, "outcomes": dict(outcomes)}
        )

    def files(self, graded: Sequence[Graded], model: str) -> Mapping[str, bytes]:
        entries = (
            {
                "instance_id": g.row.id,
                "model_patch": patch_of(g.attempt),
                "model_name_or_path": model,
            }
            for g in graded
        )
        return {"predictions.jsonl": "".join(f"{json.dumps(each)}\n" for each in entries).encode()}

    async def _test(
        self, container: Container, row: Row, patch: str, resources: Resources
    ) -> Finished:
        required(row, "test_patch")
        tests = row.text("test_patch")
        script = _script(required(row, "repo"), required(row, "base_commit"), tests)
        async with resources.runtime.shared(ResolvedScorer, lambda: asyncio.Semaphore(AT_ONCE)):
            with tempfile.TemporaryDirectory(prefix="ovl-patches-") as name:
                for file, text in (("model.diff", patch), ("tests.diff", tests)):
                    await asyncio.to_thread(Path(name, file).write_bytes, text.encode())
                mount = (Path(name), f"{PATCHES}:ro")
                return await container.run(script, mount, self.seconds, network=self.network)


def _script(repo: str, commit: str, test_patch: str) -> str:
    """The tests' files are put back before their patch, so that a fix cannot be to edit them."""
    restore = [
        f"git checkout -q {shlex.quote(commit)} -- {name} 2>/dev/null || rm -f -- {name}"
        for name in map(shlex.quote, suites.changed_files(test_patch))
    ]
    model = f"{PATCHES}/model.diff"
    lines = [
        "export LANG=C.UTF-8 LC_ALL=C.UTF-8",
        f"git config --global --add safe.directory {TESTBED}",
        f"git apply {model} || patch --batch --forward --fuzz=5 -p1 -i {model} || exit 1",
        f"echo '{APPLIED}'",
        *restore,
        f"git apply {PATCHES}/tests.diff || exit 1",
        f"echo '{TESTING}'",
        suites.command(repo, test_patch),
    ]
    return "\n".join(lines)
