"""Downloading ahead: each backend is called for real, and stopped where it would load weights."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NoReturn

from openvlharness.backends.embedding import MiniLmEmbedder
from openvlharness.backends.protocols import UnknownPhraseError
from openvlharness.base.concurrency import run_concurrently
from openvlharness.base.errors import InputError
from openvlharness.base.text import pluralize
from openvlharness.benchmarks.benchmark import BenchmarkResources
from openvlharness.benchmarks.rows import Row
from openvlharness.bootstrap.context import BuildContext, uses_plugin_backend
from openvlharness.bootstrap.tools import TOOL_RECIPES
from openvlharness.bootstrap.web import web_backend_name
from openvlharness.config.models import ServedModelSpec, resolve_model
from openvlharness.config.schema import Config, EvaluationSection
from openvlharness.config.tools import ImageSearchToolSection
from openvlharness.context import Context
from openvlharness.evaluation.spec import load_benchmark
from openvlharness.models.weights import WeightsManager
from openvlharness.runtime import Runtime
from openvlharness.services.doctor.checks import routes_by_embeddings
from openvlharness.services.doctor.probes import (
    BACKEND_PROBES,
    SAMPLE_PHRASES,
    CheckResult,
    CheckRunner,
    ConfiguredBackend,
    ProbeWarning,
    backend_worker_url,
    configured_backends,
    sample_image,
)
from openvlharness.trajectory.events import EventListener

ROW_CONCURRENCY = 4
NO_DOWNLOAD_MESSAGE = "needs no download"


class _DownloadComplete(Exception):
    """The files of the model that it names are on this machine."""


class _DownloadOnlyWeights(WeightsManager):
    """The machine that downloads may have neither the memory nor the GPU."""

    async def load(
        self, key: Hashable, name: str, loader: Callable[[], object], context: Context, **_: bool
    ) -> NoReturn:
        raise _DownloadComplete(name)


def download_all(
    config: Config, runtime: Runtime, listener: EventListener, data: Sequence[str] = ()
) -> Iterator[CheckResult]:
    """For the agent and for its router, since they read one file. No server is contacted."""
    runtime.weights = _DownloadOnlyWeights()
    checker = CheckRunner.from_config(config, runtime, listener).without_router()
    parts = checker.parts
    for name in config.services.models:
        main = name == config.main_model
        if isinstance(resolve_model(config, name), ServedModelSpec):
            yield CheckResult(name, "ok", f"is served, and {NO_DOWNLOAD_MESSAGE}")
            continue
        yield (model := checker.check(name, partial(_fetch_model, name, parts)))
        if main and model.status != "failed" and routes_by_embeddings(checker):
            yield checker.check("routing", partial(_fetch_embedder, parts), optional=True)
    for slot in configured_backends(parts):
        if _may_have_weights(slot, parts):
            yield checker.check(
                slot.key, partial(_fetch_backend, slot, parts), optional=slot.optional
            )
    for name in data:
        yield checker.check(name, partial(_fetch_dataset, name, parts))


async def _fetch_dataset(name: str, parts: BuildContext, context: Context) -> str:
    """Some fetch a row's media only when it is asked, so each question is made."""
    benchmark = load_benchmark(name, EvaluationSection())
    resources = BenchmarkResources(parts.runtime, report=context.record)
    rows, faults = await benchmark.rows(resources), list[str]()

    async def make(row: Row) -> None:
        try:
            await benchmark.question(row, resources)
        except InputError as error:
            faults.append(f"row {row.id}: {error}")

    await run_concurrently(rows, make, ROW_CONCURRENCY)
    had = f"has {pluralize(len(rows), 'row')} in {resources.folder}"
    if faults:
        raise ProbeWarning(f"{had}, of which {len(faults):,} cannot be read ({faults[0]})")
    return had


def _may_have_weights(slot: ConfiguredBackend, parts: BuildContext) -> bool:
    if uses_plugin_backend(
        slot.settings
    ):  # it would load them, and fetching them is its package's work
        return False
    if slot.key == "reconstruct":
        return parts.backends.reconstruct.engine != "stereo"
    if isinstance(slot.settings, ImageSearchToolSection):
        return web_backend_name(slot.settings, parts) == "folder_search"
    is_local = slot.key not in TOOL_RECIPES or TOOL_RECIPES[slot.key].local
    return is_local and slot.key in BACKEND_PROBES and slot.key != "coding"


async def _fetch_model(name: str, parts: BuildContext, context: Context) -> str:
    model = parts.models.get(name)
    await model.profile(context)
    return f"has {model.name}"


async def _fetch_embedder(parts: BuildContext, context: Context) -> str:
    return f"has {await _run_until_downloaded(MiniLmEmbedder(parts.runtime.weights).embed(['a'], context))}"


async def _fetch_backend(slot: ConfiguredBackend, parts: BuildContext, context: Context) -> str:
    backend = slot.build(parts)
    if url := backend_worker_url(backend):
        return f"is served at {url}, and {NO_DOWNLOAD_MESSAGE}"
    if slot.key == "grounding":  # the trial would end at the first of two models
        names = [
            await _run_until_downloaded(backend.detect(sample_image(), p, context))
            for p in SAMPLE_PHRASES
        ]
    else:
        names = [await _run_until_downloaded(BACKEND_PROBES[slot.key](backend, context))]
    had = " and ".join(dict.fromkeys(filter(None, names)))
    return f"has {had}" if had else NO_DOWNLOAD_MESSAGE


async def _run_until_downloaded(call: Awaitable[object]) -> str | None:
    try:
        await call
    except _DownloadComplete as arrived:
        return str(arrived)
    except UnknownPhraseError:
        pass
    return None
