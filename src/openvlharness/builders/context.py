"""The context from which tools and backends are built, and the recipe that builds one tool."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import platformdirs

from openvlharness.backends.cache import CacheStore, ResultCache
from openvlharness.backends.operations import Operation
from openvlharness.base.errors import MEGABYTE
from openvlharness.builders.models import ConfiguredModels
from openvlharness.config.schema import BackendsSection, CacheSection, Config
from openvlharness.runtime import Runtime
from openvlharness.tools.base import Capability, Tool


@dataclass(frozen=True)
class BuildContext:
    """The configuration and shared resources from which tools and backends are built."""

    config: Config
    runtime: Runtime
    models: ConfiguredModels
    custom_backends: Mapping[str, Any]
    """Backend objects that the caller supplied, by operation key."""

    @property
    def backends(self) -> BackendsSection:
        return self.config.services.tools

    @property
    def cache(self) -> ResultCache:
        settings = self.config.cache
        return self.runtime.shared(
            settings,
            lambda: ResultCache(
                open_cache_store(settings), settings.mode, settings.expiry_hours * 3600
            ),
        )


def open_cache_store(settings: CacheSection) -> CacheStore | None:
    """Return the result cache's store on disk, or None if caching is off."""
    if settings.mode == "off":
        return None
    default = platformdirs.user_cache_path("openvlharness") / "results"
    folder = Path(os.path.expanduser(settings.folder or default)).absolute()  # noqa: PTH111
    return CacheStore(folder, settings.max_megabytes * MEGABYTE)


@dataclass(frozen=True)
class ToolRecipe:
    """The instructions for building one built-in tool from the configuration.

    The backend and the tool are built in separate steps, so that the caller's backend, a plug-in's
    or a router can replace the first. Both steps raise `ConfigError` if the tool cannot run here.
    """

    capability: type[Capability]
    operation: Operation
    build_backend: Callable[[Any, BuildContext], Any]
    """Takes the tool's settings and the build context."""
    tool_factory: Callable[[Any, Any, BuildContext], Tool] | None = None
    """Takes the settings, the backend and the context. The default is `capability(backend)`."""
    local: bool = True
    """False for a tool that sends data off the machine, which must be enabled explicitly."""

    def build_tool(self, settings: Any, backend: Any, build: BuildContext) -> Tool:
        if self.tool_factory:
            return self.tool_factory(settings, backend, build)
        return cast(Callable[[Any], Tool], self.capability)(backend)
