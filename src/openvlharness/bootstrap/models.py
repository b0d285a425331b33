"""The configured models as objects."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from openvlharness.config.models import Served, resolve_model
from openvlharness.config.schema import Config, ModelService
from openvlharness.models.managed import ManagedModel
from openvlharness.models.model import Model
from openvlharness.models.registry import registry
from openvlharness.runtime import Runtime

if TYPE_CHECKING:
    from openvlharness.base.http import Endpoint
    from openvlharness.models.pool import EndpointPool

MAIN_RETRIES = 8
AUXILIARY_RETRIES = 2


class Models:
    """Each is made once, so that all its users share what it learns about its server."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        self._config = config
        self._runtime = runtime
        self._made: dict[str, Model] = {}
        self._pools: dict[str, EndpointPool] = {}

    def get(self, name: str | None = None) -> Model:
        """The model under `name` in `services.models`, or else the agent's own."""
        name = name or self._config.main_model
        if name not in self._made:
            main = name == self._config.main_model
            window = self._config.agent.max_context_length if main else None
            self._made[name] = self._connect(name, main, window)
        return self._made[name]

    def pool(self, name: str) -> EndpointPool | None:
        """None unless the model has several servers, or discovers them."""
        self.get(name)
        return self._pools.get(name)

    def _connect(self, name: str, main: bool, window: int | None) -> Model:
        # Imported here because each kind of model needs libraries that are slow to import.
        entry = self._config.services.models[name]
        model = resolve_model(self._config, name)
        if isinstance(model, Served):
            from openvlharness.base.http import Endpoint
            from openvlharness.models.served import ServedModel

            usual = MAIN_RETRIES if main else AUXILIARY_RETRIES
            retries = usual if entry.retry is None else entry.retry
            base = model.bases[0] if model.bases else model.base
            endpoint, http = Endpoint(base, model.key, entry.timeout, retries), self._runtime.http
            pool = None
            if model.discovery or len(model.bases) > 1:
                endpoint = replace(endpoint, retries=0)  # the pool tries another server first
                pool = self._pools[name] = _pool(model, endpoint, retries, self._runtime)
            settings = model.profile, model.sampling, model.key_source
            served = ServedModel(http, endpoint, *settings, pool)
            if model.bases and is_ollama(entry, base):
                from openvlharness.models.ollama import OllamaModel

                return ManagedModel(OllamaModel(served, http, endpoint, window, pool))
            return ManagedModel(served, window=window)
        from openvlharness.models.hub import require_local
        from openvlharness.models.local import LocalModel

        require_local("With no --base-url the model runs in this process, which")
        local = LocalModel(
            self._runtime.weights,
            model.name,
            sampling=model.sampling,
            overrides=model.overrides,
            device=entry.device,
        )
        return ManagedModel(local, window=window)


def _pool(model: Served, endpoint: Endpoint, retries: int, runtime: Runtime) -> EndpointPool:
    """One for all solvers on the runtime, so that each sees the load that the others cause."""
    from openvlharness.models.pool import EndpointPool, Listing

    source: tuple[str, ...] | Listing = model.bases
    if found := model.discovery:
        file = Path(found.file).expanduser().absolute()
        source = Listing(file, model.profile.model_id, found.wait_seconds)
    endpoint = replace(endpoint, retries=retries)
    return runtime.shared((endpoint, source), lambda: EndpointPool(runtime.http, endpoint, source))


def is_ollama(entry: ModelService, base: str) -> bool:
    """By its profile, or else by its port, which covers both `ollama/` and a bare --base-url."""
    if "family" in entry.profile:
        return bool(entry.profile["family"] == "ollama")
    return urlsplit(base).port == urlsplit(registry().providers["ollama"].base).port
