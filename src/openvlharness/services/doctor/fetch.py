"""`ovl fetch`: downloading weights and datasets ahead of use.

Each backend is called for real, and stopped at the point where it would load its weights.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NoReturn

from openvlharness.backends.embedding import MiniLmEmbedder, MiniLmReranker
from openvlharness.backends.probes import SAMPLE_PHRASES, sample_image
from openvlharness.backends.protocols import UnknownPhraseError
from openvlharness.base.concurrency import run_concurrently
from openvlharness.base.errors import InputError
from openvlharness.base.text import pluralize
from openvlharness.benchmarks.benchmark import BenchmarkResources
from openvlharness.benchmarks.rows import Row
from openvlharness.builders.backends import uses_plugin_backend
from openvlharness.builders.context import BuildContext
from openvlharness.builders.tools import TOOL_RECIPES
from openvlharness.builders.web import web_backend_name
from openvlharness.config.models import ServedModelSpec, resolve_model
from openvlharness.config.schema import Config, EvaluationSection
from openvlharness.config.tools import ImageSearchToolSection, OcrToolSection
from openvlharness.context import Context
from openvlharness.evaluation.spec import load_benchmark
from openvlharness.models.weights import WeightsManager
from openvlharness.runtime import Runtime
from openvlharness.services.doctor.checks import routes_by_embeddings
from openvlharness.services.doctor.probes import (
    CheckResult,
    CheckRunner,
    ConfiguredBackend,
    ProbeWarning,
    backend_worker_url,
    configured_backends,
)
from openvlharness.trajectory.events import EventListener

ROW_CONCURRENCY = 4
NO_DOWNLOAD_MESSAGE = "needs no download"


class _DownloadComplete(Exception):
    """Raised in place of loading a model, once its files are on disk. Holds the model's name."""


class _DownloadOnlyWeights(WeightsManager):
    """A weights manager that never loads, since this machine may lack the memory or the GPU."""

    async def load(
        self, key: Hashable, name: str, loader: Callable[[], object], context: Context, **_: bool
    ) -> NoReturn:
        raise _DownloadComplete(name)


def download_all(
    config: Config, runtime: Runtime, listener: EventListener, data: Sequence[str] = ()
) -> Iterator[CheckResult]:
    """Download the weights that the agent and its router need, and the named datasets.

    No model server or worker is contacted.
    """
    runtime.weights = _DownloadOnlyWeights()
    checker = CheckRunner.from_config(config, runtime, listener).without_router()
    build = checker.build
    for name in config.services.models:
        main = name == config.main_model
        if isinstance(resolve_model(config, name), ServedModelSpec):
            yield CheckResult(name, "ok", f"is served, and {NO_DOWNLOAD_MESSAGE}")
            continue
        yield (model := checker.check(name, partial(_fetch_model, name, build)))
        if main and model.status != "failed" and routes_by_embeddings(checker):
            yield checker.check("routing", partial(_fetch_embedder, build), optional=True)
    for configured in configured_backends(build):
        if _may_have_weights(configured, build):
            fetch = partial(_fetch_backend, configured, build)
            yield checker.check(configured.key, fetch, optional=configured.optional)
        if isinstance(configured.settings, OcrToolSection) and configured.settings.layout:
            yield checker.check("search", partial(_fetch_search_models, build), optional=True)
    for name in data:
        yield checker.check(name, partial(_fetch_dataset, name, build))


async def _fetch_dataset(name: str, build: BuildContext, context: Context) -> str:
    """Download a dataset, and build every question, since some datasets fetch media per row."""
    benchmark = load_benchmark(name, EvaluationSection())
    resources = BenchmarkResources(build.runtime, report=context.record)
    rows, errors = await benchmark.rows(resources), list[str]()

    async def build_question(row: Row) -> None:
        try:
            await benchmark.question(row, resources)
        except InputError as error:
            errors.append(f"row {row.id}: {error}")

    await run_concurrently(rows, build_question, ROW_CONCURRENCY)
    summary = f"has {pluralize(len(rows), 'row')} in {resources.folder}"
    if errors:
        raise ProbeWarning(f"{summary}, of which {len(errors):,} cannot be read ({errors[0]})")
    return summary


def _may_have_weights(configured: ConfiguredBackend, build: BuildContext) -> bool:
    if uses_plugin_backend(configured.settings):  # a call would load its weights in full
        return False
    if configured.key == "reconstruct":
        return build.backends.reconstruct.engine != "stereo"
    if isinstance(configured.settings, ImageSearchToolSection):
        return web_backend_name(configured.settings, build) == "folder_search"
    is_local = configured.key not in TOOL_RECIPES or TOOL_RECIPES[configured.key].local
    return is_local and configured.operation.probe is not None and configured.key != "coding"


async def _fetch_model(name: str, build: BuildContext, context: Context) -> str:
    model = await build.models.download(context, name)
    return f"has {model.name}"


async def _fetch_embedder(build: BuildContext, context: Context) -> str:
    embedder = MiniLmEmbedder(build.runtime.weights)
    name = await _run_until_downloaded(embedder.embed(["a"], context))
    return f"has {name}"


async def _fetch_search_models(build: BuildContext, context: Context) -> str:
    reranker = MiniLmReranker(build.runtime.weights)
    name = await _run_until_downloaded(reranker.score("a", ["a"], context))
    return f"{await _fetch_embedder(build, context)} and {name}"


async def _fetch_backend(
    configured: ConfiguredBackend, build: BuildContext, context: Context
) -> str:
    backend = configured.resolve(build)
    if url := backend_worker_url(backend):
        return f"is served at {url}, and {NO_DOWNLOAD_MESSAGE}"
    if configured.key == "grounding":  # the probe would stop at the first of two models
        calls = (backend.detect(sample_image(), phrase, context) for phrase in SAMPLE_PHRASES)
        names = [await _run_until_downloaded(call) for call in calls]
    else:
        assert configured.operation.probe is not None
        names = [await _run_until_downloaded(configured.operation.probe(backend, context))]
    summary = " and ".join(dict.fromkeys(filter(None, names)))
    return f"has {summary}" if summary else NO_DOWNLOAD_MESSAGE


async def _run_until_downloaded(call: Awaitable[object]) -> str | None:
    """Await a backend call, and return the name of the model that it was about to load, if any."""
    try:
        await call
    except _DownloadComplete as complete:
        return str(complete)
    except UnknownPhraseError:
        pass
    return None
