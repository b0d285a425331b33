"""Downloading ahead: each backend is called for real, and stopped where it would load weights."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NoReturn

from openvlharness.backends.embedder import MiniLm
from openvlharness.backends.protocols import UnknownPhraseError
from openvlharness.base.errors import InputError
from openvlharness.base.tasks import for_each
from openvlharness.base.text import counted
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row
from openvlharness.bootstrap.outside import is_outside
from openvlharness.bootstrap.parts import Parts
from openvlharness.bootstrap.tools import RECIPES
from openvlharness.bootstrap.web import chosen_backend
from openvlharness.config.evaluation import EvaluationSection
from openvlharness.config.models import Served, resolve_model
from openvlharness.config.schema import Config
from openvlharness.config.web import ImageSearchTool
from openvlharness.context import Context
from openvlharness.evaluation.sources import benchmark_of
from openvlharness.models.weights import Weights
from openvlharness.runtime import Runtime
from openvlharness.services.checks.findings import Caution, Checker, Finding
from openvlharness.services.checks.models import routes_by_embeddings
from openvlharness.services.checks.trials import PHRASES, TRIALS, Slot, sample, slots, worker_url
from openvlharness.trajectory.record import Listener

ROWS_AT_ONCE = 4
NOTHING = "needs no download"


class _Arrived(Exception):
    """The files of the model that it names are on this machine."""


class _NeverLoaded(Weights):
    """The machine that downloads may have neither the memory nor the GPU."""

    async def load(
        self, key: Hashable, name: str, read: Callable[[], object], context: Context, **_: bool
    ) -> NoReturn:
        raise _Arrived(name)


def download_all(
    config: Config, runtime: Runtime, listener: Listener, data: Sequence[str] = ()
) -> Iterator[Finding]:
    """For the agent and for its router, since they read one file. No server is contacted."""
    runtime.weights = _NeverLoaded()
    checker = Checker.of(config, runtime, listener).without_router()
    parts = checker.parts
    for name in config.services.models:
        main = name == config.main_model
        if isinstance(resolve_model(config, name), Served):
            yield Finding(name, "ok", f"is served, and {NOTHING}")
            continue
        yield (model := checker.check(name, partial(_model, name, parts)))
        if main and model.verdict != "failed" and routes_by_embeddings(checker):
            yield checker.check("routing", partial(_embedder, parts), optional=True)
    for slot in slots(parts):
        if _may_have_weights(slot, parts):
            yield checker.check(slot.key, partial(_backend, slot, parts), optional=slot.optional)
    for name in data:
        yield checker.check(name, partial(_data_set, name, parts))


async def _data_set(name: str, parts: Parts, context: Context) -> str:
    """Some fetch a row's media only when it is asked, so each question is made."""
    benchmark = benchmark_of(name, EvaluationSection())
    resources = Resources(parts.runtime, report=context.record)
    rows, faults = await benchmark.rows(resources), list[str]()

    async def make(row: Row) -> None:
        try:
            await benchmark.question(row, resources)
        except InputError as error:
            faults.append(f"row {row.id}: {error}")

    await for_each(rows, make, ROWS_AT_ONCE)
    had = f"has {counted(len(rows), 'row')} in {resources.folder}"
    if faults:
        raise Caution(f"{had}, of which {len(faults):,} cannot be read ({faults[0]})")
    return had


def _may_have_weights(slot: Slot, parts: Parts) -> bool:
    if is_outside(slot.settings):  # it would load them, and fetching them is its package's work
        return False
    if slot.key == "reconstruct":
        return parts.backends.reconstruct.engine != "stereo"
    if isinstance(slot.settings, ImageSearchTool):
        return chosen_backend(slot.settings, parts) == "folder_search"
    is_local = slot.key not in RECIPES or RECIPES[slot.key].local
    return is_local and slot.key in TRIALS and slot.key != "coding"


async def _model(name: str, parts: Parts, context: Context) -> str:
    model = parts.models.get(name)
    await model.profile(context)
    return f"has {model.name}"


async def _embedder(parts: Parts, context: Context) -> str:
    return f"has {await _stopped_at(MiniLm(parts.runtime.weights).embed(['a'], context))}"


async def _backend(slot: Slot, parts: Parts, context: Context) -> str:
    backend = slot.backend(parts)
    if url := worker_url(backend):
        return f"is served at {url}, and {NOTHING}"
    if slot.key == "grounding":  # the trial would end at the first of two models
        names = [await _stopped_at(backend.detect(sample(), p, context)) for p in PHRASES]
    else:
        names = [await _stopped_at(TRIALS[slot.key](backend, context))]
    had = " and ".join(dict.fromkeys(filter(None, names)))
    return f"has {had}" if had else NOTHING


async def _stopped_at(call: Awaitable[object]) -> str | None:
    try:
        await call
    except _Arrived as arrived:
        return str(arrived)
    except UnknownPhraseError:
        pass
    return None
