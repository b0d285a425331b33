"""Building the configured models, and identifying their versions."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import orjson

from openvlharness.base.digests import model_digest
from openvlharness.base.errors import OvlError
from openvlharness.base.http import HttpClient, HttpEndpoint
from openvlharness.base.text import Json, json_hash
from openvlharness.config.load import backend_names_for
from openvlharness.config.models import (
    LocalModelSpec,
    ServedModelSpec,
    find_provider,
    resolve_model,
)
from openvlharness.config.schema import Config, ModelSection
from openvlharness.config.tools import WorkerSection
from openvlharness.config.validation import server_token
from openvlharness.context import Context
from openvlharness.models.pool import DiscoverySource, EndpointPool, read_discovered_servers
from openvlharness.models.request_fitting import ManagedModel
from openvlharness.models.types import ChatModel, load_registry
from openvlharness.runtime import Runtime

if TYPE_CHECKING:
    from openvlharness.models.local import LocalModel
    from openvlharness.models.served import ServedModel

MAIN_RETRIES = 8
AUXILIARY_RETRIES = 2
LIST_TIMEOUT_SECONDS = 10.0
LISTING_ERRORS = (OvlError, ValueError, LookupError, TypeError, AttributeError)


class ConfiguredModels:
    """Builds the chat models of a configuration on demand, each only once.

    All users of a model thus share what it learns about its server's limits.
    """

    def __init__(self, config: Config, runtime: Runtime, key_source: str | None = None) -> None:
        # What error messages call an entry's key, if the user set it outside `services.models`.
        self._key_source = key_source
        self._config = config
        self._runtime = runtime
        self._models: dict[str, ChatModel] = {}
        self._pools: dict[str, EndpointPool] = {}
        self._local_models: dict[str, LocalModel] = {}

    def get(self, name: str | None = None) -> ChatModel:
        """Return the model under `name` in `services.models`, or by default the main model."""
        name = name or self._config.main_model
        if name not in self._models:
            self._models[name] = self._build(name)
        return self._models[name]

    async def download(self, context: Context, name: str | None = None) -> ChatModel:
        """Return a model as `get` does, once its weights are on disk if it runs in this process."""
        model = self.get(name)
        if local := self._local_models.get(name or self._config.main_model):
            await local.download(context)
        return model

    def pool(self, name: str) -> EndpointPool | None:
        """Return a model's load balancer, or None if the model has one fixed server or none."""
        self.get(name)
        return self._pools.get(name)

    def _build(self, name: str) -> ChatModel:
        entry, spec = self._config.services.models[name], resolve_model(self._config, name)
        window = self._config.agent.max_context_length if name == self._config.main_model else None
        model: ChatModel
        if isinstance(spec, LocalModelSpec):
            model = self._build_local(name, entry, spec)
        else:
            # Imported here because each kind of model needs libraries that are slow to import.
            from openvlharness.models.server_info import OllamaModel, ProbedModel

            model = served = self._build_served(name, entry, spec)
            if spec.bases and is_ollama(entry, spec.bases[0]):
                model, window = OllamaModel(served, entry.profile.keys(), window), None
            elif spec.profile.publishes_limits:
                model = ProbedModel(served, entry.profile.keys())
        is_fixed = bool(entry.max_tokens) or "max_tokens" in entry.profile
        return ManagedModel(model, context_window=window, fixed_output=is_fixed)

    def _build_served(self, name: str, entry: ModelSection, spec: ServedModelSpec) -> ServedModel:
        from openvlharness.models.served import ServedModel

        default_retries = MAIN_RETRIES if name == self._config.main_model else AUXILIARY_RETRIES
        retries = default_retries if entry.retry is None else entry.retry
        base = spec.bases[0] if spec.bases else spec.base
        endpoint = HttpEndpoint(base, spec.key, timeout=entry.timeout, retries=retries)
        if spec.discovery or len(spec.bases) > 1:
            self._pools[name] = _shared_pool(spec, endpoint, self._runtime)
            endpoint = replace(endpoint, retries=0)  # the pool tries another server first
        key_source = self._key_source if entry.key is not None else None
        return ServedModel(
            self._runtime.http,
            endpoint,
            spec.profile,
            sampling=spec.sampling,
            key_source=key_source or spec.key_source,
            pool=self._pools.get(name),
        )

    def _build_local(self, name: str, entry: ModelSection, spec: LocalModelSpec) -> ChatModel:
        from openvlharness.hub.models import has_extra, require_local_extra
        from openvlharness.models.local import IN_PROCESS_FEATURE, LocalModel, missing_default_model

        if spec.name is None and has_extra("documents") and not has_extra("local"):
            return missing_default_model()
        require_local_extra(IN_PROCESS_FEATURE)
        self._local_models[name] = LocalModel(
            self._runtime.weights,
            spec.name,
            sampling=spec.sampling,
            overrides=spec.overrides,
            device=entry.device,
        )
        return self._local_models[name]


def _shared_pool(model: ServedModelSpec, endpoint: HttpEndpoint, runtime: Runtime) -> EndpointPool:
    """Return the runtime's one load balancer for these servers, which sees all solvers' load."""
    source: tuple[str, ...] | DiscoverySource = model.bases
    if discovery := model.discovery:
        file = Path(discovery.file).expanduser().absolute()
        source = DiscoverySource(file, model.profile.model_id, discovery.wait_seconds)
    return runtime.shared((endpoint, source), lambda: EndpointPool(runtime.http, endpoint, source))


def is_ollama(entry: ModelSection, base: str) -> bool:
    """Whether a model is served by Ollama, judged by its profile family or else by its port."""
    if "family" in entry.profile:
        return bool(entry.profile["family"] == "ollama")
    if not entry.base and (provider := find_provider(entry.name)):
        return provider.family == "ollama"
    return urlsplit(base).port == urlsplit(load_registry().providers["ollama"].base).port


async def served_weights(served: ServedModelSpec, http: HttpClient) -> str | None:
    """Return the weights that a server runs under a model's name, as vLLM reports in `root`."""
    bases, model_id = list(served.bases), served.profile.model_id
    if discovery := served.discovery:
        with suppress(OvlError):
            by_name = await asyncio.to_thread(
                lambda: read_discovered_servers(Path(discovery.file).expanduser())
            )
            bases = by_name.get(model_id, [])
    for base in bases:
        with suppress(*LISTING_ERRORS):
            return (await _model_cards(base, served, http)).get(model_id, {}).get("root")
    return None


async def list_served_models(
    served: ServedModelSpec, pool: EndpointPool | None, http: HttpClient
) -> dict[str, int | None]:
    """List a server's models, each with its context window if reported. Empty on any error."""
    if base := await pool.healthy_url(Context()) if pool else served.base:
        with suppress(*LISTING_ERRORS):
            cards = await _model_cards(base, served, http)
            return {name: int(c.get("max_model_len") or 0) or None for name, c in cards.items()}
    return {}


async def _model_cards(base: str, served: ServedModelSpec, http: HttpClient) -> dict[str, Json]:
    """Fetch a server's `/models` listing, by model id. Raises one of `LISTING_ERRORS`."""
    endpoint = HttpEndpoint(f"{base}/models", served.key, timeout=LIST_TIMEOUT_SECONDS, retries=0)
    cards = await http.get(endpoint, {}, lambda reply: orjson.loads(reply.body)["data"])
    return {str(card["id"]): card for card in cards}


async def model_versions(config: Config, runtime: Runtime) -> dict[str, str]:
    """Fingerprint the weights of each model and tool backend, to detect when they change.

    A server that is down, or that does not name its weights, has no entry.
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
    """Fingerprint the weights of the tool backends in use, whether local, workers or routed."""
    # Imported here because they bring in aiohttp, which is slow to import.
    from openvlharness.backends.remote.workers import (
        WorkerConnection,
        describe_models,
        served_models,
    )
    from openvlharness.builders.backends import router_endpoint

    if client := config.services.client:
        models = await served_models(WorkerConnection(http, router_endpoint(client))) or {}
        return {f"router's {name}": root for name, root in models.items()}
    versions, used = {}, _backends_in_use(config)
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
    """Hash the models and engines that a configuration chooses for its tools."""
    sections = [*config.services.tools, *(config.capabilities.tools or ())]
    keys = {"backend", "engine", "model", "threshold", "postprocessing"}
    settings_by_tool = {
        name: choice
        for name, section in sections
        if section and (choice := section.model_dump(include=keys, exclude_defaults=True))
    }
    return json_hash(settings_by_tool)[:16]


def _backends_in_use(config: Config) -> set[str]:
    """Return the names of the backends that the configured tools may call."""
    if (tools := config.capabilities.tools) is None:
        return {name for name, _ in config.services.tools}
    enabled = {key: settings.model_dump() for key, settings in tools if settings is not None}
    names = {name for key, chosen in enabled.items() for name in backend_names_for(key, chosen)}
    return names | {"reconstruct"} if enabled.keys() & {"depth", "camera_pose"} else names


async def _digest(name: str | None) -> str | None:
    return await asyncio.to_thread(model_digest, name)
