"""The task `bfcl`: four single-turn categories of version 3."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from openvlharness.agents.question import Question
from openvlharness.base.errors import InputError
from openvlharness.base.text import Json
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.scoring import Attempt, Grade, Scorer
from openvlharness.benchmarks.tables.reader import read_table
from openvlharness.benchmarks.text.bfcl.calls import CallsFormat, Functions, NativeCallsFormat
from openvlharness.benchmarks.text.bfcl.checker import calls_problem
from openvlharness.benchmarks.text.sources import Source
from openvlharness.benchmarks.text.task import Task, TaskSettings, structured

Category = Literal["simple", "multiple", "parallel", "parallel_multiple"]
ANSWERS = "possible_answer"


class AstScorer(Scorer):
    id = "AstScorer"

    async def grade(self, row: Row, attempt: Attempt, resources: Resources) -> Grade:
        expected, schemas = _expected(row), _schemas(row)
        if (calls := CallsFormat().read(attempt.artefact or attempt.text)) is None:
            return Grade(0.0, "No function was called, and the reply has no fenced JSON list.")
        read = json.dumps(calls, ensure_ascii=False)
        if problem := calls_problem(calls, expected, schemas):
            return Grade(0.0, f"Wrong: {problem}.", read)
        return Grade(1.0, "The calls and their arguments are right.", read)


def _schemas(row: Row) -> list[Json]:
    schemas: list[Json] = structured(row, "function", list)
    if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in schemas):
        raise InputError(f"row {row.id}: each entry of 'function' must be a schema with a name")
    return schemas


def _expected(row: Row) -> list[Json]:
    expected: list[Json] = structured(row, "ground_truth", list)
    for call in expected:
        match list(call.values()) if isinstance(call, dict) else None:
            case [dict(allowed)] if all(isinstance(values, list) for values in allowed.values()):
                continue
        form = "{name: {parameter: [values]}}"
        raise InputError(f"row {row.id}: each entry of 'ground_truth' must be {form}")
    return expected


class Bfcl(Task):
    name = "bfcl"
    about = "Berkeley Function Calling Leaderboard v3: choosing functions and their arguments"
    columns = ("category",)

    class Settings(TaskSettings):
        category: Category | Literal["all"] = "all"

    @property
    def scorer(self) -> Scorer:
        return AstScorer()

    async def rows(self, resources: Resources) -> Sequence[Row]:
        chosen = self.settings.category
        names = [f"BFCL_v3_{each}.json" for each in get_args(Category) if chosen in (each, "all")]
        source = Source(
            "gorilla-llm/Berkeley-Function-Calling-Leaderboard",
            [*names, *(f"{ANSWERS}/{name}" for name in names)],
        )
        paths = await source.files(self.name, self.settings.folder, resources)
        questions = [path for path in paths if path.parent.name != ANSWERS]
        return self.identified(await asyncio.to_thread(_joined, questions))

    def adopt(self, row: Row, position: int) -> Row:
        row = super().adopt(row, position)
        return replace(row, cells={"category": row.id.rpartition("_")[0], **row.cells})

    def labels(self, row: Row) -> Mapping[str, str]:
        return {"category": row.id.rpartition("_")[0]}

    def gold(self, row: Row) -> str:
        return json.dumps(row.cell("ground_truth"), ensure_ascii=False)

    async def question(self, row: Row, resources: Resources) -> Question:
        match structured(row, "question", list):
            case [[*turn], *_] if all(isinstance(message, dict) for message in turn):
                system, request = (
                    "\n\n".join(str(m.get("content", "")) for m in turn if m.get("role") == role)
                    for role in ("system", "user")
                )
            case _:
                raise InputError(f"row {row.id}: 'question' must be a list of lists of messages")
        schemas = _schemas(row)
        listed = "\n".join(json.dumps(schema, ensure_ascii=False) for schema in schemas)
        as_text = Question(
            (f"{request}\n\nThe functions:\n{listed}",), row.id, system, format=CallsFormat()
        )
        return Question(
            (request,),
            row.id,
            system,
            format=NativeCallsFormat(),
            toolkit=Functions(schemas),
            as_text=as_text,
        )


def _joined(paths: Sequence[Path]) -> list[Row]:
    rows: list[Row] = []
    for path in paths:
        answers = read_table(path.parent / ANSWERS / path.name, needs=("id", "ground_truth"))
        truth = {answer.text("id"): answer.cell("ground_truth") for answer in answers}
        for row in read_table(path, needs=("id", "question", "function")):
            rows.append(replace(row, cells=row.cells | {"ground_truth": truth.get(row.text("id"))}))
    return rows
