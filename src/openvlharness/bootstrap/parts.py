"""What tools are made from, and the form of a recipe for one."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from openvlharness.backends.cache.results import ResultCache
from openvlharness.backends.cache.store import Store
from openvlharness.base.limits import MEGABYTE
from openvlharness.bootstrap.models import Models
from openvlharness.capabilities.tool import Capability, Tool
from openvlharness.config.schema import Backends, CacheSection, Config
from openvlharness.runtime import Runtime


@dataclass(frozen=True)
class Parts:
    """`own_backends` are the caller's objects, by tool key."""

    config: Config
    runtime: Runtime
    models: Models
    own_backends: Mapping[str, Any]

    @property
    def backends(self) -> Backends:
        return self.config.services.tools

    @property
    def cache(self) -> ResultCache:
        settings = self.config.cache
        return self.runtime.shared(settings, lambda: _cache(settings))


def cache_store(settings: CacheSection) -> Store | None:
    if settings.mode == "off":
        return None
    usual = platformdirs.user_cache_path("openvlharness") / "results"
    folder = Path(os.path.expanduser(settings.folder or usual)).absolute()  # noqa: PTH111
    return Store(folder, settings.max_megabytes * MEGABYTE)


def _cache(settings: CacheSection) -> ResultCache:
    if settings.mode == "off" or (store := cache_store(settings)) is None:
        return ResultCache()
    return ResultCache(store, settings.mode, settings.expiry_hours * 3600)


@dataclass(frozen=True)
class ToolRecipe:
    """Two steps, so that the caller's own backend or a router can take the place of the first.

    Each gets the tool's settings, and raises `ConfigError` if the tool cannot run here. A tool that
    is not `local` sends data off the machine, so it is on only when named.
    """

    capability: type[Capability]
    backend: Callable[[Any, Parts], Any]
    tool: Callable[[Any, Any, Parts], Tool]
    local: bool = True
