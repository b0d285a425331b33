"""Distributed inference on a Dask cluster. Storage and grading stay in the calling process."""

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
from openvlharness.builders.solver import build_solver
from openvlharness.config.schema import Config, EvaluationSection
from openvlharness.config.validation import validate_as
from openvlharness.evaluation.dataset_runner import LocalRowWorker, RowTask
from openvlharness.evaluation.grading import build_resources
from openvlharness.evaluation.identity import explicit_settings
from openvlharness.evaluation.resume import PreparedDataset
from openvlharness.evaluation.row_files import RowFileRenderer, RowOutput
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
    settings: EvaluationSection, datasets: Sequence[PreparedDataset]
) -> AsyncIterator[DaskCluster]:
    """Connect to the scheduler in the settings, or start a local cluster of `workers` processes."""
    if settings.scheduler and settings.workers:
        raise ConfigError("give --scheduler or --workers, not both")
    for dataset in datasets:
        python_objects = [] if dataset.about["source"] else [dataset.benchmark.name]
        if names := [*python_objects, *dataset.solver.recipe.extras]:
            raise ConfigError(
                f"workers build all they need from the configuration, which cannot hold "
                f"{names[0]}; make it a plug-in, or run with no cluster"
            )
    async with AsyncExitStack() as stack:
        address: Any = settings.scheduler
        if count := settings.workers:
            stack.enter_context(_safe_import_path())
            stack.enter_context(_block_sigint_in_children())
            threads = math.ceil(settings.num_proc / count)
            address = await stack.enter_async_context(_local_cluster(count, threads))
        try:
            client = distributed.Client(
                address, asynchronous=True, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False
            )
            await stack.enter_async_context(client)
        except (OSError, ValueError) as error:
            raise UnavailableError(f"cannot reach the scheduler: {one_line(str(error))}") from None
        concurrency = settings.num_proc
        if "num_proc" not in settings.model_fields_set:
            concurrency = max(concurrency, sum((await client.nthreads()).values()))
        cluster = DaskCluster(client, concurrency)
        stack.push_async_callback(cluster.unload)
        yield cluster


@contextmanager
def _safe_import_path() -> Iterator[None]:
    """Set PYTHONSAFEPATH, so that workers import nothing from the current directory."""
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
    """Block SIGINT in new child processes, so that after Ctrl-C the parent stops them cleanly."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # starting it would unblock the signal
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@asynccontextmanager
async def _local_cluster(workers: int, threads: int) -> AsyncIterator[Any]:
    """Start a local Dask cluster that only this process can use.

    Anyone who can connect to a cluster can run code in it, so connections need a TLS certificate
    that is generated for this run. Dask's HTTP status pages have no authentication and cannot be
    disabled, so they start with no routes and are closed at once.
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
    """A Dask plugin that stops each worker's unauthenticated HTTP server."""

    def setup(self, worker: Any) -> None:
        worker.http_server.stop()


@dataclass
class DaskCluster:
    """A `RowWorker` that submits each row to Dask, which reschedules it if its worker dies.

    The cluster's workers hold one dataset and its solver at a time.
    """

    client: Any
    concurrency: int
    _plugin_name: str = ""

    async def load(self, dataset: PreparedDataset, renderer: RowFileRenderer) -> None:
        """Register a dataset on all workers, replacing the previous one."""
        await self.unload()
        config = explicit_settings(dataset.solver.recipe.config)
        settings = dataset.benchmark.settings.model_dump()
        plugin = _DatasetPlugin(config, dataset.about["source"], settings, renderer)
        self._plugin_name = plugin.name
        await self.client.register_plugin(plugin)

    async def unload(self) -> None:
        name, self._plugin_name = self._plugin_name, ""
        if name:
            with suppress(Exception):  # the scheduler may be gone
                await asyncio.wait_for(self.client.unregister_worker_plugin(name), 1)

    async def work(self, task: RowTask) -> Callable[[], RowOutput]:
        row, digest = task.row, row_digest(task.row)
        without_cells = replace(task, row=Row(row.id, {}))
        status: RowStatus
        try:
            output: RowOutput = await self.client.submit(
                _run_on_worker, self._plugin_name, without_cells, digest, pure=False
            )
            return lambda: output
        except distributed.KilledWorker:
            status, cause = "crashed", "every worker that took this row died"
        except ConfigError:
            raise
        except Exception as error:
            status, cause = "unavailable", f"the cluster failed: {one_line(repr(error))}"
        result = RowResult(id=row.id, repeat=task.repeat, digest=digest, status=status, error=cause)
        return lambda: RowOutput(result, Trajectory().to_json())


class _DatasetPlugin(distributed.WorkerPlugin):  # type: ignore[misc]
    """A Dask plugin that builds a dataset and its solver on a worker, on first use."""

    def __init__(
        self, config: Json, source: str, settings: Json, renderer: RowFileRenderer
    ) -> None:
        self.name = f"openvlharness-{secrets.token_hex(8)}"
        self._build_args = config, source, settings, renderer
        self._version = __version__

    def setup(self, worker: object) -> None:
        self._runtime, self._lock = Runtime(), threading.Lock()
        self._built: tuple[LocalRowWorker, dict[str, Row]] | None = None

    async def teardown(self, worker: object) -> None:
        await asyncio.to_thread(self._runtime.close)

    def work(self, task: RowTask, digest: str) -> RowOutput:
        with self._lock:
            worker, rows = self._built = self._built or self._build()
        if (row := rows.get(task.row.id)) is None or row_digest(row) != digest:
            raise ConfigError(f"a worker's copy of {worker.benchmark.name} has different rows")
        return self._runtime.run(worker.work(replace(task, row=row)))()

    def _build(self) -> tuple[LocalRowWorker, dict[str, Row]]:
        if self._version != __version__:
            raise ConfigError(f"a worker has openvlharness {__version__}, not {self._version}")
        config_json, source, settings, renderer = self._build_args
        config = validate_as(Config, config_json)
        resources = build_resources(config, self._runtime)
        benchmark = load_benchmark(source, config.evaluation).with_settings(settings)
        rows = {row.id: row for row in self._runtime.run(benchmark.rows(resources))}
        solver = build_solver(config, self._runtime)
        worker = LocalRowWorker(
            solver=solver, benchmark=benchmark, resources=resources, renderer=renderer
        )
        return worker, rows


def _run_on_worker(plugin_name: str, task: RowTask, digest: str) -> RowOutput:
    return distributed.get_worker().plugins[plugin_name].work(task, digest)  # type: ignore[no-any-return]
