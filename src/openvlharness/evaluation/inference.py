"""Inference on one benchmark row. An error is recorded in the row's result and stops no other."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass, replace

from openvlharness.agents.types import Answer, Question, Solver
from openvlharness.api.generation import NOT_FOUND_REPLY, basis_record, tool_detections
from openvlharness.base.errors import ConfigError, InputError, UnavailableError
from openvlharness.base.text import one_line, replace_surrogates
from openvlharness.benchmarks.benchmark import Benchmark, BenchmarkResources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables import row_digest
from openvlharness.context import Context
from openvlharness.evaluation.input_hashes import hash_files, media_ids, question_files
from openvlharness.evaluation.store import InputFile, RowResult, RowStatus, usage_by_model
from openvlharness.teams.record import team_record
from openvlharness.trajectory.events import (
    ModelReplied,
    QuestionAnswered,
    QuestionAsked,
    ToolCalled,
    ToolReturned,
    events_of_type,
)


@dataclass(frozen=True)
class RowRun:
    """The outcome of inference on one row: the result to store, its question and its answer."""

    result: RowResult
    question: Question | None = None
    """None if the row could not be read."""
    answer: Answer | None = None
    """None if the solver raised an exception."""


async def infer_row(
    solver: Solver,
    benchmark: Benchmark,
    row: Row,
    resources: BenchmarkResources,
    context: Context,
    *,
    repeat: int = 0,
) -> RowRun:
    """Build a row's question, run the solver on it, and record the answer or the error.

    Only `ConfigError` is raised, because it would fail every other row too.
    """
    result = RowResult(
        id=row.id,
        repeat=repeat,
        digest=row_digest(row),
        status="answered",
        question=row.text("question"),
        gold=benchmark.gold(row),
        labels=benchmark.labels(row),
        asked=row_digest(benchmark.input_cells(row)),
    )
    question: Question | None = None
    try:
        # Hash before loading: if a file changes in between, the next resume reruns the row.
        files, has_urls = await asyncio.to_thread(_inspect_inputs, benchmark, row)
        result = replace(result, files=files or [])
        question = await benchmark.question(row, resources)
        if files is None:
            paths = await asyncio.to_thread(question_files, question)
            result = replace(result, files=await asyncio.to_thread(hash_files, paths))
        if has_urls:
            result = replace(result, downloads=await asyncio.to_thread(media_ids, question))
        # Paired seeds are derived from the id, so each repeat needs an id of its own.
        question = replace(question, id=f"{row.id}#{repeat + 1}" if repeat else row.id)
        context.budget.restart()  # download time does not count against the solver
        answer = await solver.solve(question, context)
    except ConfigError:
        raise
    except Exception as error:
        status, cause = _classify_error(error)
        usage = usage_by_model(context.trajectory)
        return RowRun(replace(result, status=status, error=cause, usage=usage), question)
    return RowRun(_with_answer(result, question, answer), question, answer)


def _inspect_inputs(benchmark: Benchmark, row: Row) -> tuple[list[InputFile] | None, bool]:
    """Hash a row's files, if the benchmark can list them, and say whether it names URLs too."""
    paths = benchmark.input_files(row)
    return None if paths is None else hash_files(paths), benchmark.has_urls(row)


def _classify_error(error: Exception) -> tuple[RowStatus, str]:
    if isinstance(error, InputError):
        return "bad_row", replace_surrogates(str(error))
    if isinstance(error, UnavailableError):
        return "unavailable", str(error)
    logging.getLogger(__name__).warning("a row crashed", exc_info=error)
    return "crashed", one_line(replace_surrogates(f"{type(error).__name__}: {error}"))


def _with_answer(result: RowResult, question: Question, answer: Answer) -> RowResult:
    """Copy an answer, and the statistics of its trajectory, into a row's result."""
    events = answer.events
    asked = events_of_type(events, QuestionAsked)
    answered = events_of_type(events, QuestionAnswered)
    models = {reply.model for reply in events_of_type(events, ModelReplied)}
    tool_results = events_of_type(events, ToolReturned)
    models |= {str(each.data.get("model_id") or "") for each in tool_results}
    tools = Counter(event.call.name for event in events_of_type(events, ToolCalled))
    return replace(
        result,
        status=answer.status,
        prediction=answer.text or (NOT_FOUND_REPLY if answer.basis == "not_found" else ""),
        error=answer.error,
        value=answered[-1].value if answered else None,
        artefact=answer.artefact,
        question=replace_surrogates(question.text),
        pictures=list(asked[0].images) if asked else [],
        seconds=answer.seconds,
        usage=usage_by_model(events),
        tools=dict(tools.most_common()),
        models=sorted(models - {""}),
        strategy=answered[-1].strategy if answered else "",
        degradations={note.kind: note.text for note in reversed(answer.degradations)},
        detections=list(tool_detections(answer)),
        team=team_record(events),
        **basis_record(answer),
    )
