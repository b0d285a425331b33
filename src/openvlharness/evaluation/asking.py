"""Putting one row to a solver. Whatever goes wrong with it stays with that row."""

from __future__ import annotations

import asyncio
import logging
from dataclasses import dataclass, replace

from openvlharness.agents.answer import Answer
from openvlharness.agents.question import Question
from openvlharness.agents.solver import Solver
from openvlharness.api.generation import tool_detections
from openvlharness.base.errors import ConfigError, InputError, UnavailableError
from openvlharness.base.text import one_line, well_formed
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables.stored import row_digest
from openvlharness.context import Context
from openvlharness.evaluation.input_files import hashed, media_ids, question_files
from openvlharness.evaluation.results import Result, RowStatus, counts, spending
from openvlharness.teams.record import team_record
from openvlharness.trajectory.events import Answered, Asked, ModelReplied, ToolCalled, ToolReturned
from openvlharness.trajectory.record import bodies


@dataclass(frozen=True)
class Asking:
    """There is no `question` if the row could not be read, and no `answer` after a crash."""

    result: Result
    question: Question | None = None
    answer: Answer | None = None


async def ask_row(
    solver: Solver,
    benchmark: Benchmark,
    row: Row,
    resources: Resources,
    context: Context,
    repeat: int = 0,
) -> Asking:
    """Raises only `ConfigError`, since every other row would meet that too."""
    result = Result(
        row.id,
        repeat,
        row_digest(row),
        "answered",
        question=row.text("question"),
        gold=benchmark.gold(row),
        labels=benchmark.labels(row),
        asked=row_digest(benchmark.asked(row)),
    )
    question: Question | None = None
    try:
        # Hashed first: if a file changes while it is read, the row is asked again next time.
        paths = await asyncio.to_thread(benchmark.input_files, row)
        result = replace(result, files=await asyncio.to_thread(hashed, paths or ()))
        question = await benchmark.question(row, resources)
        if paths is None:
            paths = await asyncio.to_thread(question_files, question)
            result = replace(result, files=await asyncio.to_thread(hashed, paths))
        if await asyncio.to_thread(benchmark.has_urls, row):
            result = replace(result, downloads=await asyncio.to_thread(media_ids, question))
        # Paired seeds go by the id, and a repeat must not be a copy.
        question = replace(question, id=f"{row.id}#{repeat + 1}" if repeat else row.id)
        context.budget.restart()  # a download is not the solver's time
        answer = await solver.solve(question, context)
    except ConfigError:
        raise
    except Exception as error:
        status, cause = _failure(error)
        spent = spending(context.trajectory)
        return Asking(replace(result, status=status, error=cause, usage=spent), question)
    return Asking(_with_answer(result, question, answer), question, answer)


def _failure(error: Exception) -> tuple[RowStatus, str]:
    if isinstance(error, InputError):
        return "bad_row", well_formed(str(error))
    if isinstance(error, UnavailableError):
        return "unavailable", str(error)
    logging.getLogger(__name__).warning("a row crashed", exc_info=error)
    return "crashed", one_line(well_formed(f"{type(error).__name__}: {error}"))


def _with_answer(result: Result, question: Question, answer: Answer) -> Result:
    events = answer.events
    asked, ended = bodies(events, Asked), bodies(events, Answered)
    models = {reply.model for reply in bodies(events, ModelReplied)}
    models |= {str(done.data.get("model_id") or "") for done in bodies(events, ToolReturned)}
    return replace(
        result,
        status=answer.status,
        prediction=answer.text,
        error=answer.error,
        value=ended[-1].value if ended else None,
        artefact=answer.artefact,
        question=well_formed(question.text),
        pictures=list(asked[0].images) if asked else [],
        seconds=answer.seconds,
        usage=spending(events),
        tools=counts(called.call.name for called in bodies(events, ToolCalled)),
        models=sorted(models - {""}),
        strategy=ended[-1].strategy if ended else "",
        degradations={note.kind: note.text for note in reversed(answer.degradations)},
        detections=list(tool_detections(answer)),
        team=team_record(events),
    )
