"""Running inference on one row and saving its output. A failure is recorded on that row and
stops no other.
"""

from __future__ import annotations

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, Protocol

from openvlharness.agents.types import Answer, Question, Solver
from openvlharness.api.generation import tool_detections
from openvlharness.api.reasoner import Reasoner
from openvlharness.base.errors import ConfigError, InputError, UnavailableError
from openvlharness.base.files import PRIVATE_FILE_MODE, create_private_folder, writing
from openvlharness.base.text import one_line, replace_surrogates
from openvlharness.benchmarks.benchmark import Benchmark, BenchmarkResources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables import row_digest
from openvlharness.context import Context
from openvlharness.evaluation.identity import hashed, media_ids, question_files
from openvlharness.evaluation.row_files import RowFileRenderer
from openvlharness.evaluation.store import (
    ResultStore,
    RowResult,
    RowRun,
    RowStatus,
    count_names,
    usage_by_model,
)
from openvlharness.teams.record import team_record
from openvlharness.trajectory.events import (
    EventListener,
    ModelReplied,
    QuestionAnswered,
    QuestionAsked,
    ToolCalled,
    ToolReturned,
    Trajectory,
    events_of_type,
)
from openvlharness.trajectory.report import export_images


async def infer_row(
    solver: Solver,
    benchmark: Benchmark,
    row: Row,
    resources: BenchmarkResources,
    context: Context,
    repeat: int = 0,
) -> RowRun:
    """Raises only `ConfigError`, since every other row would meet that too."""
    result = RowResult(
        row.id,
        repeat,
        row_digest(row),
        "answered",
        question=row.text("question"),
        gold=benchmark.gold(row),
        labels=benchmark.labels(row),
        asked=row_digest(benchmark.input_cells(row)),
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
        status, cause = _classify_error(error)
        spent = usage_by_model(context.trajectory)
        return RowRun(replace(result, status=status, error=cause, usage=spent), question)
    return RowRun(_with_answer(result, question, answer), question, answer)


def _classify_error(error: Exception) -> tuple[RowStatus, str]:
    if isinstance(error, InputError):
        return "bad_row", replace_surrogates(str(error))
    if isinstance(error, UnavailableError):
        return "unavailable", str(error)
    logging.getLogger(__name__).warning("a row crashed", exc_info=error)
    return "crashed", one_line(replace_surrogates(f"{type(error).__name__}: {error}"))


def _with_answer(result: RowResult, question: Question, answer: Answer) -> RowResult:
    events = answer.events
    asked, ended = events_of_type(events, QuestionAsked), events_of_type(events, QuestionAnswered)
    models = {reply.model for reply in events_of_type(events, ModelReplied)}
    models |= {
        str(done.data.get("model_id") or "") for done in events_of_type(events, ToolReturned)
    }
    return replace(
        result,
        status=answer.status,
        prediction=answer.text,
        error=answer.error,
        value=ended[-1].value if ended else None,
        artefact=answer.artefact,
        question=replace_surrogates(question.text),
        pictures=list(asked[0].images) if asked else [],
        seconds=answer.seconds,
        usage=usage_by_model(events),
        tools=count_names(called.call.name for called in events_of_type(events, ToolCalled)),
        models=sorted(models - {""}),
        strategy=ended[-1].strategy if ended else "",
        degradations={note.kind: note.text for note in reversed(answer.degradations)},
        detections=list(tool_detections(answer)),
        team=team_record(events),
    )


REPEAT_SEED_STEP = 1_000_003  # between repeats


@dataclass(frozen=True)
class RowOutput:
    """`pictures` go in the store by file name, and `files` in the data set's folder by path."""

    result: RowResult
    events: bytes
    images: dict[str, bytes] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class RowTask:
    """A row to work on, and whether its page and its full trajectory are wanted."""

    row: Row
    repeat: int = 0
    html: bool = False
    trajectory: bool = False


class RowWorker(Protocol):
    async def work(self, order: RowTask) -> Callable[[], RowOutput]:
        """The function finishes the outcome. It may encode pictures, so call it off the loop."""
        ...


@dataclass(frozen=True)
class LocalRowWorker:
    solver: Reasoner
    benchmark: Benchmark
    resources: BenchmarkResources
    renderer: RowFileRenderer
    listener: EventListener = lambda _: None

    async def work(self, order: RowTask) -> Callable[[], RowOutput]:
        context = self.solver.new_context()
        if context.seed is not None:
            context = replace(context, seed=context.seed + REPEAT_SEED_STEP * order.repeat)
        context.trajectory.follow(self.listener)
        asking = await infer_row(
            self.solver, self.benchmark, order.row, self.resources, context, order.repeat
        )
        return lambda: self._build_output(order, asking, context.trajectory)

    def _build_output(self, order: RowTask, asking: RowRun, trajectory: Trajectory) -> RowOutput:
        pictures = export_images(trajectory) if self.renderer.images != "none" else {}
        files = self.renderer.render_files(
            asking, trajectory, html=order.html, full=order.trajectory
        )
        return RowOutput(asking.result, trajectory.to_json(), pictures, files)


def save_row_output(store: ResultStore, outcome: RowOutput) -> None:
    """The row itself goes last, so a row that is in the store has all its files."""
    for name, data in outcome.images.items():
        if not (path := store.image_folder / name).exists():
            partial = path.with_name(f".{threading.get_ident()}.partial")
            write_private(partial, data)
            partial.replace(path)
    for name, data in outcome.files.items():
        # The same photo is in the store already, and a second name for it takes no room.
        twin = next((n for n, picture in outcome.images.items() if picture is data), None)
        if twin is None or not _try_hard_link(store.image_folder / twin, store.folder / name):
            write_private(store.folder / name, data)
    store.add(outcome.result, outcome.events)


def write_private(path: Path, data: bytes) -> None:
    try:
        file = _create(path)
    except (FileExistsError, FileNotFoundError):
        create_private_folder(path.parent)
        path.unlink(missing_ok=True)  # it may be a link, whose other name must keep its bytes
        file = _create(path)
    with writing(path), file:
        file.write(data)


def _create(path: Path) -> BinaryIO:
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, PRIVATE_FILE_MODE))


def _try_hard_link(source: Path, path: Path) -> bool:
    for _ in range(2):
        with suppress(OSError):
            os.link(source, path)
            return True
        create_private_folder(path.parent)
        path.unlink(missing_ok=True)
    return False
