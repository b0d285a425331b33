"""Scoring a file of predictions that were made anywhere."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from openvlharness.backends.cache.store import Store
from openvlharness.base.errors import ConfigError, InputError
from openvlharness.base.files import read_text
from openvlharness.base.json_text import json_hash, to_json
from openvlharness.base.tasks import for_each
from openvlharness.base.text import Json, nearest
from openvlharness.benchmarks import catalogue
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.own.columns import shown
from openvlharness.benchmarks.own.data import OwnData, own_data
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.scoring import Attempt, Graded, Scorer
from openvlharness.benchmarks.tables.cells import literal
from openvlharness.benchmarks.tables.reader import read_table
from openvlharness.benchmarks.tables.stored import row_digest
from openvlharness.benchmarks.visual.readings import said
from openvlharness.evaluation.grading import Grader
from openvlharness.evaluation.judge import JudgeModel
from openvlharness.evaluation.results import Key, Verdict
from openvlharness.evaluation.summary import Count, Summary

OWN = "auto"
CUT = re.compile(r" \[cut: [\d,]+ characters in all;")  # how our own xlsx view marks one


@dataclass(frozen=True)
class Scored:
    """`verdicts` are in the file's order."""

    summary: Summary
    verdicts: Sequence[Verdict]

    def as_json(self) -> Json:
        summary, unjudged = self.summary, self.summary.unjudged
        return {
            "benchmark": summary.benchmark,
            "metric": summary.metric,
            "score": summary.score,
            "metrics": summary.metrics | ({"unjudged": unjudged.rows} if unjudged else {}),
            "rows": [
                {"id": verdict.id, "score": None if verdict.unjudged else verdict.grade.score}
                for verdict in self.verdicts
            ],
        }


def benchmark_for(name: str, path: Path, scorer: str | Scorer | None = None) -> Benchmark:
    """`name` is from the catalogue, or "auto" for the user's own data."""
    if name == OWN:
        return own_data(path, scorer=scorer)
    if (benchmark := catalogue.find(name)) is None:
        if Path(name).suffix and not path.suffix:
            raise InputError(f"the benchmark comes first: ovl score {path} {name}")
        near = nearest(name, [OWN, *catalogue.names()])
        raise InputError(f"there is no benchmark '{name}'; {near}")
    if scorer:
        raise ConfigError(f"--scorer is for your own data, and {name} has a scorer of its own")
    return benchmark


async def score_file(
    benchmark: Benchmark,
    path: Path,
    resources: Resources,
    judge: JudgeModel | None = None,
    cache: Store | None = None,
) -> Scored:
    """A judge's verdicts are kept in `cache`, so that none is paid for twice."""
    rows = await asyncio.to_thread(_rows, benchmark, path)
    grader = Grader(benchmark, resources, judge)
    attempts = await asyncio.to_thread(_attempts, rows, path)
    answered = list(zip(rows, attempts, strict=True))
    if cache and grader.judge:
        verdicts = await _remembered(grader, answered, cache, benchmark.name)
    else:
        verdicts = await grader.grade_all(answered)

    summary = Summary(benchmark.name, rows=len(rows), done=len(rows))
    graded = map(Graded, rows, attempts, (verdict.grade for verdict in verdicts))
    summary.score_with(benchmark, grader.scorer, [list(graded)])
    summary.count_unjudged(verdicts)
    summary.judge = grader.judge.name if grader.judge else None
    for verdict in verdicts:
        summary.spend(verdict.usage, {})
    if silent := [row.id for row, attempt in answered if not (attempt.text or attempt.artefact)]:
        summary.failures["no_answer"] = Count(len(silent), f"row {silent[0]}")
    summary.answered = sum(bool(a.text or a.artefact or a.detections) for a in attempts)
    summary.drop_score_if_unanswered()
    if summary.error:
        return Scored(summary, [Verdict.withdrawn(verdict.key) for verdict in verdicts])
    if summary.unjudged and summary.unjudged.rows == len(rows) and not grader.judge:
        raise InputError(
            f"{path}: no row can be scored as {benchmark.name} ({verdicts[0].grade.explanation})"
        )
    return Scored(summary, verdicts)


def _rows(benchmark: Benchmark, path: Path) -> Sequence[Row]:
    if isinstance(benchmark, OwnData):
        return benchmark.predicted_rows()
    notes: list[str] = []
    table = read_table(path, benchmark.heavy, needs=("prediction",), forgiving=True, notices=notes)
    rows = [benchmark.adopt(_in_any_case(row), position) for position, row in enumerate(table)]
    if not rows:
        raise InputError(f"{path}: it has no rows")
    benchmark.notices = [*benchmark.notices, *notes]
    return rows


def _in_any_case(row: Row) -> Row:
    """`Answer` also serves as `answer`. Some benchmarks' own names have capitals, so both stay."""
    folded = {name.lower(): cell for name, cell in row.cells.items() if len(name) > 1}
    return replace(row, cells=folded | row.cells)


def _attempts(rows: Sequence[Row], path: Path) -> list[Attempt]:
    """A run leaves each row's detections in a file beside its predictions."""
    sidecars = {file.stem: file for file in path.parent.glob("tool_detections/*.json")}
    return [_attempt(row, path, sidecars.get(row.id)) for row in rows]


def _attempt(row: Row, path: Path, sidecar: Path | None) -> Attempt:
    cell, extras = row.cell("prediction"), row.cell("extra_records")
    text = cell if isinstance(cell, str) else shown(cell)
    if path.suffix.lower() == ".xlsx" and any(CUT.search(str(c)) for c in row.cells.values()):
        raise InputError(
            f"{path}: row {row.id} was too long for a spreadsheet and is cut; "
            f"score {path.with_suffix('.jsonl').name}, which is whole"
        )
    extras = literal(extras) if isinstance(extras, str) else extras
    extras = extras if isinstance(extras, dict) else {}
    artefact, detections = extras.get("artefact"), extras.get("tool_detections")
    return Attempt(
        text if said(text) else "",
        artefact if isinstance(artefact, str) else None,
        detections if isinstance(detections, list) else _detections(sidecar),
    )


def _detections(file: Path | None) -> list[Any] | None:
    if file is None:
        return None
    with suppress(ValueError):
        if isinstance(calls := json.loads(read_text(file)), list):
            return calls
    raise InputError(f"{file}: this is not a JSON list of detections; mend or remove it")


async def _remembered(
    grader: Grader, answered: Sequence[tuple[Row, Attempt]], cache: Store, benchmark: str
) -> list[Verdict]:
    verdicts: dict[int, Verdict] = {}

    async def grade(position: int) -> None:
        row, attempt = answered[position]
        key = json_hash(["verdict", benchmark, grader.fingerprint(row_digest(row), attempt)])
        stored = await asyncio.to_thread(cache.read, key)
        if stored and grader.can_reuse(old := Verdict.from_json(json.loads(stored))):
            verdicts[position] = replace(old, id=row.id, usage={})
            return
        verdicts[position] = verdict = await grader.grade(row, attempt, Key(row.id))
        if grader.can_reuse(verdict):
            with suppress(OSError):  # without a cache, scoring again only costs more
                await asyncio.to_thread(cache.write, key, to_json(verdict))

    await for_each(range(len(answered)), grade, grader.at_once)
    return [verdicts[position] for position in range(len(answered))]
