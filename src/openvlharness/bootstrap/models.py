"""Building the configured models, and identifying their versions."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import orjson

from openvlharness.base.digests import model_digest
from openvlharness.base.errors import OvlError
from openvlharness.base.http import HttpClient, HttpEndpoint, HttpResponse
from openvlharness.base.text import json_hash
from openvlharness.config.load import backend_names_for
from openvlharness.config.models import LocalModelSpec, ServedModelSpec, resolve_model
from openvlharness.config.schema import Config, ModelSection
from openvlharness.config.tools import WorkerSection
from openvlharness.config.validation import server_token
from openvlharness.context import Context
from openvlharness.models.managed import ManagedModel
from openvlharness.models.pool import EndpointPool, read_discovered_servers
from openvlharness.models.types import ChatModel, load_registry
from openvlharness.runtime import Runtime

MAIN_RETRIES = 8
AUXILIARY_RETRIES = 2


class ConfiguredModels:
    """Each is made once, so that all its users share what it learns about its server."""

    def __init__(self, config: Config, runtime: Runtime, key_source: str | None = None) -> None:
        # What error messages call an entry's key, if the user set it outside `services.models`.
        self._key_source = key_source
        self._config = config
        self._runtime = runtime
        self._models: dict[str, ChatModel] = {}
        self._pools: dict[str, EndpointPool] = {}

    def get(self, name: str | None = None) -> ChatModel:
        """The model under `name` in `services.models`, or else the agent's own."""
        name = name or self._config.main_model
        if name not in self._models:
            main = name == self._config.main_model
            window = self._config.agent.max_context_length if main else None
            self._models[name] = self._build(name, main, window)
        return self._models[name]

    def pool(self, name: str) -> EndpointPool | None:
        """None unless the model has several servers, or discovers them."""
        self.get(name)
        return self._pools.get(name)

    def _build(self, name: str, main: bool, window: int | None) -> ChatModel:
        # Imported here because each kind of model needs libraries that are slow to import.
        entry = self._config.services.models[name]
        model = resolve_model(self._config, name)
        if isinstance(model, ServedModelSpec):
            from openvlharness.base.http import HttpEndpoint
            from openvlharness.models.served import ServedModel

            usual = MAIN_RETRIES if main else AUXILIARY_RETRIES
            retries = usual if entry.retry is None else entry.retry
            base = model.bases[0] if model.bases else model.base
            endpoint, http = (
                HttpEndpoint(base, model.key, timeout=entry.timeout, retries=retries),
                self._runtime.http,
            )
            pool = None
            if model.discovery or len(model.bases) > 1:
                endpoint = replace(endpoint, retries=0)  # the pool tries another server first
                pool = self._pools[name] = _shared_pool(model, endpoint, retries, self._runtime)
            key_source = self._key_source if entry.key is not None else None
            settings = model.profile, model.sampling, key_source or model.key_source
            served = ServedModel(http, endpoint, *settings, pool)
            if model.bases and is_ollama(entry, base):
                from openvlharness.models.served import OllamaModel

                return ManagedModel(OllamaModel(served, http, endpoint, window, pool))
            return ManagedModel(served, context_window=window)
        from openvlharness.hub.models import require_local_extra
        from openvlharness.models.local import LocalModel

        require_local_extra("With no --base-url the model runs in this process, which")
        local = LocalModel(
            self._runtime.weights,
            model.name,
            sampling=model.sampling,
            overrides=model.overrides,
            device=entry.device,
        )
        return ManagedModel(local, context_window=window)


def _shared_pool(
    model: ServedModelSpec, endpoint: HttpEndpoint, retries: int, runtime: Runtime
) -> EndpointPool:
    """One for all solvers on the runtime, so that each sees the load that the others cause."""
    from openvlharness.models.pool import DiscoverySource, EndpointPool

    source: tuple[str, ...] | DiscoverySource = model.bases
    if found := model.discovery:
        file = Path(found.file).expanduser().absolute()
        source = DiscoverySource(file, model.profile.model_id, found.wait_seconds)
    endpoint = replace(endpoint, retries=retries)
    return runtime.shared((endpoint, source), lambda: EndpointPool(runtime.http, endpoint, source))


def is_ollama(entry: ModelSection, base: str) -> bool:
    """By its profile, or else by its port, which covers both `ollama/` and a bare --base-url."""
    if "family" in entry.profile:
        return bool(entry.profile["family"] == "ollama")
    return urlsplit(base).port == urlsplit(load_registry().providers["ollama"].base).port


LIST_TIMEOUT_SECONDS = 10.0


async def served_weights(served: ServedModelSpec, http: HttpClient) -> str | None:
    """The weights behind the model's name, if its server says, as vLLM does in `root`."""

    def read(reply: HttpResponse) -> str | None:
        cards = orjson.loads(reply.body)["data"]
        return {card["id"]: card.get("root") for card in cards}.get(served.profile.model_id)

    bases = list(served.bases)
    if found := served.discovery:
        with suppress(OvlError):
            listed = await asyncio.to_thread(
                lambda: read_discovered_servers(Path(found.file).expanduser())
            )
            bases = list(listed.get(served.profile.model_id, ()))
    for base in bases:
        endpoint = HttpEndpoint(
            f"{base}/models", served.key, timeout=LIST_TIMEOUT_SECONDS, retries=0
        )
        with suppress(OvlError, ValueError, LookupError, TypeError, AttributeError):
            return await http.get(endpoint, {}, read)
    return None


async def list_served_models(
    served: ServedModelSpec, pool: EndpointPool | None, http: HttpClient
) -> dict[str, int | None]:
    """Each with its window if the server says, as vLLM does. Empty if there is no listing."""

    def read(reply: HttpResponse) -> dict[str, int | None]:
        cards = orjson.loads(reply.body)["data"]
        return {str(c["id"]): int(c.get("max_model_len") or 0) or None for c in cards}

    if base := await pool.healthy_url(Context()) if pool else served.base:
        endpoint = HttpEndpoint(
            f"{base}/models", served.key, timeout=LIST_TIMEOUT_SECONDS, retries=0
        )
        with suppress(OvlError, ValueError, LookupError, TypeError, AttributeError):
            return await http.get(endpoint, {}, read)
    return {}


async def model_versions(config: Config, runtime: Runtime) -> dict[str, str]:
    """A value for each folder of weights and each server, which changes when its model does.

    A server that is down, or that names no model, has no entry.
    """
    versions = {}
    for service, entry in config.services.models.items():
        model = resolve_model(config, service)
        if isinstance(model, LocalModelSpec) and (digest := await _digest(model.name)):
            versions[f"the weights in {model.name}"] = digest
        if not isinstance(model, ServedModelSpec) or not (entry.base or entry.discovery):
            continue
        if root := await served_weights(model, runtime.http):
            versions[f"the weights served as {model.profile.model_id}"] = json_hash(root)[:16]
    if config.agent.strategy != "direct":
        tools = await tool_versions(config, runtime.http)
        versions |= {f"the {name}": version for name, version in tools.items()}
    return versions


async def tool_versions(config: Config, http: HttpClient) -> dict[str, str]:
    """The part of `model_versions` that is about the tools' backends."""
    # Imported here because they bring in aiohttp, which is slow to import.
    from openvlharness.backends.remote.workers import (
        WorkerConnection,
        describe_models,
        served_models,
    )
    from openvlharness.bootstrap.backends import router_endpoint

    if client := config.services.client:
        behind = await served_models(WorkerConnection(http, router_endpoint(client))) or {}
        return {f"router's {name}": root for name, root in behind.items()}
    versions, used = {}, set(_backends_in_use(config))
    for name, entry in config.services.tools:
        if name not in used:
            continue
        if isinstance(entry, WorkerSection) and entry.server_url:
            endpoint = HttpEndpoint(entry.server_url, server_token(entry.token, "a worker's token"))
            version = describe_models(await served_models(WorkerConnection(http, endpoint)) or {})
        else:
            version = await _digest(getattr(entry, "model", None)) or ""
        if version:
            versions[f"{name} model"] = version
    return versions


def backends_version(config: Config) -> str:
    """A hash of the models and engines that the configuration chooses for its tools."""
    sections = [*config.services.tools, *(config.capabilities.tools or ())]
    keys = {"backend", "engine", "model", "threshold", "postprocessing"}
    chosen = {
        name: choice
        for name, section in sections
        if section and (choice := section.model_dump(include=keys, exclude_defaults=True))
    }
    return json_hash(chosen)[:16]


def _backends_in_use(config: Config) -> Iterable[str]:
    if (named := config.capabilities.tools) is None:
        return [name for name, _ in config.services.tools]
    chosen = {key: settings.model_dump() for key, settings in named if settings is not None}
    geometry = ["reconstruct"] if chosen.keys() & {"depth", "camera_pose"} else []
    return [*geometry, *(name for key in chosen for name in backend_names_for(key, chosen[key]))]


async def _digest(name: str | None) -> str | None:
    return await asyncio.to_thread(model_digest, name)
