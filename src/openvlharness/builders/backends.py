"""Supplying a backend from the result cache, a router, a worker or a plug-in package."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from openvlharness.backends.operations import MASKS, Operation, RemoteBackend
from openvlharness.backends.remote.router import (
    CACHE_HEADER,
    DINO_TOOL,
    GROUNDING_TOOL,
    NO_CACHE,
    RouterClient,
)
from openvlharness.backends.remote.workers import (
    PROBE_SECONDS,
    OcrWorkerClient,
    WorkerConnection,
    WorkerIdentity,
)
from openvlharness.base.digests import model_digest
from openvlharness.base.errors import ConfigError
from openvlharness.base.http import HttpEndpoint
from openvlharness.base.plugins import find_plugins, starting_plugin
from openvlharness.base.settings import ConfigSection
from openvlharness.base.version import __version__
from openvlharness.builders.context import BuildContext
from openvlharness.config.load import backend_names_for
from openvlharness.config.schema import RouterClientSection
from openvlharness.config.tools import BACKEND_ENTRY_POINT_GROUP, ToolSection, WorkerSection
from openvlharness.config.validation import server_token
from openvlharness.models.weights import has_gpu_driver
from openvlharness.runtime import Runtime

BackendT = TypeVar("BackendT")

# Settings that do not change a backend's results.
NON_CACHE_KEY_SETTINGS = {
    *("key", "token", "timeout_seconds", "retry", "tiling", "masks"),
    *("options", "max_frames", "local_files_only"),
    *("conditions", "editing", "layout", "language"),  # the last is in its backend's `cache_key`
}


def with_cache(
    operation: Operation, backend: Any, settings: ConfigSection | None, build: BuildContext
) -> Any:
    """Wrap a built-in backend in the result cache, keyed by the settings that it reads."""
    if operation.cache_entry is None:
        return backend
    chosen = settings.model_dump(exclude=NON_CACHE_KEY_SETTINGS) if settings else {}
    # The grounding tool reads `sam` too, but only its masks depend on that section.
    names = {"sam"} if operation is MASKS else {*backend_names_for(operation.key, chosen)} - {"sam"}
    sections = [section for name, section in build.backends if name in names]
    served = backend.model if isinstance(backend, OcrWorkerClient) else None  # may be $OCR_MODEL_ID
    version = [backend.cache_key] if hasattr(backend, "cache_key") else []
    identity = chosen, cache_identity(sections), served, *version
    return with_cache_identity(operation, backend, identity, build, sections)


def cache_identity(sections: Sequence[ConfigSection | None]) -> object:
    """Collect what a backend's results depend on: its settings, local weights and hardware.

    The models that workers serve are not included, since they are checked at each question.
    """
    entries = [each.model_dump(exclude=NON_CACHE_KEY_SETTINGS) for each in sections if each]
    remote = any(entry.get("server_url") for entry in entries)
    weights = [model_digest(entry.get("model")) for entry in entries]
    return entries, weights, remote or has_gpu_driver()  # a GPU has other default models


def with_cache_identity(
    operation: Operation,
    backend: BackendT,
    identity: object,
    build: BuildContext,
    sections: Sequence[ConfigSection | None] = (),
) -> BackendT:
    """Wrap a backend in the result cache, under an explicit identity.

    Workers among `sections` are asked which model they serve before a result is reused.
    """
    workers = [each for each in sections if isinstance(each, WorkerSection) and each.server_url]
    connections = [worker_connection(worker, PROBE_SECONDS, build.runtime) for worker in workers]
    identify_model = WorkerIdentity(connections) if workers else None
    return operation.cached(backend, build.cache, [ascii((__version__, identity))], identify_model)


def worker_connection(
    worker: WorkerSection, default_timeout: float, runtime: Runtime
) -> WorkerConnection:
    token = server_token(worker.token, "a worker's token")
    seconds = worker.timeout_seconds or default_timeout
    endpoint = HttpEndpoint(str(worker.server_url), token, timeout=seconds, retries=worker.retry)
    return WorkerConnection(runtime.http, endpoint)


def router_endpoint(client: RouterClientSection) -> HttpEndpoint:
    token = server_token(client.key, "services.client.key")
    return HttpEndpoint(
        client.base_url, token, timeout=client.timeout_seconds, retries=client.retry
    )


def router_connection(client: RouterClientSection, build: BuildContext) -> WorkerConnection:
    """Connect to the routes that a router shares with the workers."""
    headers = {CACHE_HEADER: NO_CACHE} if build.config.cache.mode == "off" else {}
    return WorkerConnection(build.runtime.http, replace(router_endpoint(client), headers=headers))


def build_remote_backend(
    operation: Operation, tool: str, client: RouterClientSection, build: BuildContext
) -> RemoteBackend:
    """Build a backend that performs an operation by calling the router."""
    grounding = build.config.capabilities.tools and build.config.capabilities.tools.grounding
    if tool == GROUNDING_TOOL and grounding and grounding.backend == "grounding_dino":
        tool = DINO_TOOL
    endpoint, cache = router_endpoint(client), build.config.cache.mode != "off"
    router = build.runtime.shared(
        (RouterClient, endpoint, cache),
        lambda: RouterClient(build.runtime.http, endpoint, cache=cache),
    )
    return RemoteBackend(operation, router, tool)


@dataclass(frozen=True)
class _PluginBackend:
    """A backend from another package's entry point, which is closed with the runtime."""

    backend: Any
    origin: tuple[str, str | None]
    """The entry point's target, and its package's version."""

    async def close(self) -> None:
        if (close := getattr(self.backend, "close", None)) and inspect.isawaitable(end := close()):
            await end


def uses_plugin_backend(settings: object) -> bool:
    return isinstance(settings, ToolSection) and settings.plugin is not None


def find_plugin_backend(operation: Operation, settings: object, build: BuildContext) -> Any:
    """Return the plug-in backend that `settings` name, if it supports the operation.

    What its results depend on is unknown, so they are cached only if it has a `cache_key`.
    """
    if not (isinstance(settings, ToolSection) and (name := settings.plugin)):
        return None
    options = ascii(sorted(settings.options.items()))
    plugin = build.runtime.shared(
        (_PluginBackend, name, options), lambda: _load_plugin_backend(name, settings.options)
    )
    if not callable(getattr(plugin.backend, operation.method, None)):
        return None
    require_async_method(plugin.backend, operation.method, f"the backend '{name}'")
    if (cache_key := getattr(plugin.backend, "cache_key", None)) is None:
        return plugin.backend
    identity = plugin.origin, options, str(cache_key)
    return with_cache_identity(operation, plugin.backend, identity, build)


def require_async_method(backend: object, name: str, description: str) -> None:
    """Raise `ConfigError` if a user's backend lacks a method, or defines it without `async`."""
    method = getattr(backend, name, None)
    if not callable(method):
        raise ConfigError(f"{description} needs a method `async def {name}`")
    function = inspect.unwrap(method, stop=inspect.iscoroutinefunction)
    if inspect.isroutine(function) and not inspect.iscoroutinefunction(function):
        raise ConfigError(
            f"{description} needs `async def {name}`, not `def {name}`; "
            "run blocking work inside it with `await asyncio.to_thread(...)`"
        )


def _load_plugin_backend(name: str, options: dict[str, Any]) -> _PluginBackend:
    entries = list(find_plugins(BACKEND_ENTRY_POINT_GROUP).select(name=name))
    if len(targets := sorted({entry.value for entry in entries})) != 1:
        found = " and ".join(targets) or "none"
        raise ConfigError(f"one package must offer the backend '{name}', but there is {found}")
    entry = entries[0]
    with starting_plugin(entry):
        backend = entry.load()(**options)
    return _PluginBackend(backend, (entry.value, entry.dist.version if entry.dist else None))
