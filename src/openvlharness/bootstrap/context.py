"""The build context that tool recipes receive, and backends that plug-ins provide through entry
points.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from openvlharness.backends.cache import CacheStore, ResultCache
from openvlharness.base.errors import MEGABYTE, ConfigError
from openvlharness.base.text import one_line
from openvlharness.bootstrap.models import ConfiguredModels
from openvlharness.config.schema import BackendsSection, CacheSection, Config
from openvlharness.config.tools import BACKEND_ENTRY_POINT_GROUP, ToolSection
from openvlharness.runtime import Runtime
from openvlharness.tools.base import Capability, Tool


@dataclass(frozen=True)
class BuildContext:
    """`own_backends` are the caller's objects, by tool key."""

    config: Config
    runtime: Runtime
    models: ConfiguredModels
    custom_backends: Mapping[str, Any]

    @property
    def backends(self) -> BackendsSection:
        return self.config.services.tools

    @property
    def cache(self) -> ResultCache:
        settings = self.config.cache
        return self.runtime.shared(settings, lambda: _build_result_cache(settings))


def open_cache_store(settings: CacheSection) -> CacheStore | None:
    if settings.mode == "off":
        return None
    usual = platformdirs.user_cache_path("openvlharness") / "results"
    folder = Path(os.path.expanduser(settings.folder or usual)).absolute()  # noqa: PTH111
    return CacheStore(folder, settings.max_megabytes * MEGABYTE)


def _build_result_cache(settings: CacheSection) -> ResultCache:
    if settings.mode == "off" or (store := open_cache_store(settings)) is None:
        return ResultCache()
    return ResultCache(store, settings.mode, settings.expiry_hours * 3600)


@dataclass(frozen=True)
class ToolRecipe:
    """Two steps, so that the caller's own backend or a router can take the place of the first.

    Each gets the tool's settings, and raises `ConfigError` if the tool cannot run here. A tool that
    is not `local` sends data off the machine, so it is on only when named.
    """

    capability: type[Capability]
    build_backend: Callable[[Any, BuildContext], Any]
    build_tool: Callable[[Any, Any, BuildContext], Tool]
    local: bool = True


BACKEND_METHODS = {
    "grounding": "detect",
    "masks": "segment",
    "outlines": "outline",
    "tracking": "track",
    "ocr": "read",
    "depth": "estimate",
    "camera_pose": "locate",
    "reconstruct": "reconstruct",
    "text_search": "search",
    "image_search": "match",
    "web_visit": "visit",
    "coding": "write",
}


@dataclass(frozen=True)
class _PluginBackend:
    backend: Any
    origin: tuple[str, str | None]  # the entry point's target, and its package's version

    async def close(self) -> None:
        if (close := getattr(self.backend, "close", None)) and inspect.isawaitable(end := close()):
            await end


def uses_plugin_backend(settings: object) -> bool:
    return isinstance(settings, ToolSection) and settings.plugin is not None


def require_plugin_backend(key: str, settings: ToolSection, parts: BuildContext) -> Any:
    """The backend that `settings` name, for the work that `key` stands for."""
    if (backend := find_plugin_backend(key, settings, parts)) is None:
        raise ConfigError(
            f"the backend '{settings.plugin}' cannot do {key}: it has no method {BACKEND_METHODS[key]}"
        )
    return backend


def find_plugin_backend(key: str, settings: object, parts: BuildContext) -> Any:
    """As `outside_backend`, or None. We cannot know what its results depend on, so they are
    cached only if it has a `cache_key`."""
    if not (isinstance(settings, ToolSection) and (name := settings.plugin)):
        return None
    options = ascii(sorted(settings.options.items()))
    made = parts.runtime.shared(
        (_PluginBackend, name, options), lambda: _load_plugin_backend(name, settings.options)
    )
    if not callable(getattr(made.backend, BACKEND_METHODS[key], None)):
        return None
    if (cache_key := getattr(made.backend, "cache_key", None)) is None:
        return made.backend
    from openvlharness.bootstrap.backends import with_cache_identity

    return with_cache_identity(key, made.backend, (made.origin, options, str(cache_key)), parts)


def _load_plugin_backend(name: str, options: dict[str, Any]) -> _PluginBackend:
    from importlib.metadata import entry_points

    entries = list(entry_points(group=BACKEND_ENTRY_POINT_GROUP, name=name))
    if len(targets := sorted({entry.value for entry in entries})) != 1:
        found = " and ".join(targets) or "none"
        raise ConfigError(f"one package must offer the backend '{name}', but there is {found}")
    entry = entries[0]
    try:
        backend = entry.load()(**options)
    except Exception as error:  # another package's code may raise anything
        cause = one_line(f"{type(error).__name__}: {error}", 200)
        raise ConfigError(f"the backend '{name}' ({entry.value}) cannot start: {cause}") from error
    return _PluginBackend(backend, (entry.value, entry.dist.version if entry.dist else None))
