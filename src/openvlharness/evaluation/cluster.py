"""Rows on a Dask cluster. Workers only ask: the store and the scoring stay with the caller."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import secrets
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing import resource_tracker
from typing import Any

from openvlharness.base.errors import ConfigError, MissingExtraError, UnavailableError
from openvlharness.base.text import Json, one_line
from openvlharness.base.version import __version__
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables import row_digest
from openvlharness.bootstrap.solver import build_solver
from openvlharness.config.schema import Config, EvaluationSection
from openvlharness.config.validation import validate_as
from openvlharness.evaluation.grading import build_resources
from openvlharness.evaluation.identity import explicit_settings
from openvlharness.evaluation.inference import LocalRowWorker, RowOutput, RowTask
from openvlharness.evaluation.resume import PreparedDataset
from openvlharness.evaluation.row_files import RowFileRenderer
from openvlharness.evaluation.spec import load_benchmark
from openvlharness.evaluation.store import RowResult, RowStatus
from openvlharness.runtime import Runtime
from openvlharness.trajectory.events import Trajectory

try:
    import cryptography  # noqa: F401  Dask makes the local cluster's certificate with it
    import dask.config
    import distributed
except ImportError:
    raise MissingExtraError("Running rows on a cluster", "cluster") from None

LOOPBACK = "127.0.0.1"
CONNECT_TIMEOUT_SECONDS = 20


@asynccontextmanager
async def connect_cluster(
    settings: EvaluationSection, parts: Sequence[PreparedDataset]
) -> AsyncIterator[DaskCluster]:
    if settings.scheduler and settings.workers:
        raise ConfigError("give --scheduler or --workers, not both")
    for part in parts:
        objects = [] if part.about["source"] else [part.benchmark.name]
        for unsent in [*objects, *part.solver.recipe.extras]:
            raise ConfigError(
                f"workers build all they need from the configuration, which cannot hold {unsent}; "
                "make it a plug-in, or run with no cluster"
            )
    is_chosen = "num_proc" in settings.model_fields_set
    async with AsyncExitStack() as held:
        address: Any = settings.scheduler
        if count := settings.workers:
            held.enter_context(_safe_import_path())
            held.enter_context(_block_sigint_in_children())
            threads = math.ceil(settings.num_proc / count)
            address = await held.enter_async_context(_local_cluster(count, threads))
        try:
            client = await held.enter_async_context(
                distributed.Client(
                    address,
                    asynchronous=True,
                    timeout=CONNECT_TIMEOUT_SECONDS,
                    set_as_default=False,
                )
            )
        except (OSError, ValueError) as error:
            raise UnavailableError(f"cannot reach the scheduler: {one_line(str(error))}") from None
        threads = sum((await client.nthreads()).values())
        cluster = DaskCluster(
            client, settings.num_proc if is_chosen else max(settings.num_proc, threads)
        )
        held.push_async_callback(cluster.unregister_plugin)
        yield cluster


@contextmanager
def _safe_import_path() -> Iterator[None]:
    """Workers start as `python -c`, which would import modules from the current folder."""
    if os.environ.get("PYTHONSAFEPATH"):
        yield
        return
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        yield
    finally:
        os.environ.pop("PYTHONSAFEPATH", None)


@contextmanager
def _block_sigint_in_children() -> Iterator[None]:
    """Ctrl-C reaches a terminal's every process. It is for us to stop the workers in good order."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # starting it would unblock the signal
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@asynccontextmanager
async def _local_cluster(workers: int, threads: int) -> AsyncIterator[Any]:
    """A cluster that only this process can use, since whoever reaches one can run code in it.

    Its connections need a certificate that is made for this run. Dask's status pages have no such
    check and cannot be turned off, so they start with no routes and are closed at once.
    """
    no_routes = {f"distributed.{node}.http.routes": () for node in ("scheduler", "worker")}
    with dask.config.set(no_routes):
        async with distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=threads,
            host=LOOPBACK,
            security=True,
            dashboard_address=f"{LOOPBACK}:0",
            scheduler_kwargs={"dashboard": False},
            plugins=[_CloseStatusPages()],
            memory_limit=0,  # a model's weights look like a leak to Dask
            silence_logs=logging.CRITICAL,
            asynchronous=True,
        ) as cluster:
            cluster.scheduler.http_server.stop()
            yield cluster


class _CloseStatusPages(distributed.WorkerPlugin):  # type: ignore[misc]
    def setup(self, worker: Any) -> None:
        worker.http_server.stop()


class DaskCluster:
    def __init__(self, client: Any, concurrency: int) -> None:
        self.concurrency = concurrency
        self._client = client
        self._plugin: _DatasetPlugin | None = None

    async def worker_for(self, part: PreparedDataset, views: RowFileRenderer) -> _DaskRowWorker:
        """The data set before it is over."""
        await self.unregister_plugin()
        config, settings = (
            explicit_settings(part.solver.recipe.config),
            part.benchmark.settings.model_dump(),
        )
        self._plugin = _DatasetPlugin(config, part.about["source"], settings, views)
        await self._client.register_plugin(self._plugin)
        return _DaskRowWorker(self._client, self._plugin.name)

    async def unregister_plugin(self) -> None:
        if station := self._plugin:
            self._plugin = None
            with suppress(Exception):  # the scheduler may be gone
                await asyncio.wait_for(self._client.unregister_worker_plugin(station.name), 1)


@dataclass(frozen=True)
class _DaskRowWorker:
    """Dask gives the rows of a worker that died to another."""

    client: Any
    plugin_name: str

    async def work(self, order: RowTask) -> Callable[[], RowOutput]:
        row, digest = order.row, row_digest(order.row)
        light = replace(order, row=Row(row.id, {}))
        status: RowStatus
        try:
            outcome: RowOutput = await self.client.submit(
                _run_on_worker, self.plugin_name, light, digest, pure=False
            )
            return lambda: outcome
        except distributed.KilledWorker:
            status, cause = "crashed", "every worker that took this row died"
        except ConfigError:
            raise
        except Exception as error:
            status, cause = "unavailable", f"the cluster failed: {one_line(repr(error))}"
        result = RowResult(row.id, order.repeat, digest, status, error=cause)
        return lambda: RowOutput(result, Trajectory().to_json())


class _DatasetPlugin(distributed.WorkerPlugin):  # type: ignore[misc]
    """A data set and its solver on one worker. Both are built there, when first needed."""

    def __init__(self, config: Json, source: str, settings: Json, views: RowFileRenderer) -> None:
        self.name = f"openvlharness-{secrets.token_hex(8)}"
        self._build_args = config, source, settings, views
        self._version = __version__

    def setup(self, worker: object) -> None:
        self._runtime, self._lock = Runtime(), threading.Lock()
        self._built: tuple[LocalRowWorker, dict[str, Row]] | None = None

    async def teardown(self, worker: object) -> None:
        await asyncio.to_thread(self._runtime.close)

    def work(self, order: RowTask, digest: str) -> RowOutput:
        with self._lock:
            worker, rows = self._built = self._built or self._build()
        if (row := rows.get(order.row.id)) is None or row_digest(row) != digest:
            raise ConfigError(f"a worker has other data for {worker.benchmark.name} than we do")
        return self._runtime.run(worker.work(replace(order, row=row)))()

    def _build(self) -> tuple[LocalRowWorker, dict[str, Row]]:
        if self._version != __version__:
            raise ConfigError(f"a worker has openvlharness {__version__}, not {self._version}")
        given, source, settings, views = self._build_args
        config = validate_as(Config, given)
        resources = build_resources(config, self._runtime)
        benchmark = load_benchmark(source, config.evaluation).with_settings(settings)
        rows = {row.id: row for row in self._runtime.run(benchmark.rows(resources))}
        return LocalRowWorker(
            build_solver(config, self._runtime), benchmark, resources, views
        ), rows


def _run_on_worker(station: str, order: RowTask, digest: str) -> RowOutput:
    return distributed.get_worker().plugins[station].work(order, digest)  # type: ignore[no-any-return]
