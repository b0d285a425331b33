"""Building the configured tools on their backends, for an agent or for a caller that brings its
own model.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from openvlharness.backends.operations import MASKS, SUPPORTING_OPERATIONS, Operation
from openvlharness.base.errors import ConfigError, MissingExtraError, UnavailableError
from openvlharness.base.settings import ConfigSection
from openvlharness.base.text import did_you_mean
from openvlharness.bootstrap import vision, web
from openvlharness.bootstrap.backends import (
    build_remote_backend,
    find_plugin_backend,
    require_plugin_backend,
    with_cache,
)
from openvlharness.bootstrap.context import (
    BuildContext,
)
from openvlharness.bootstrap.models import ConfiguredModels
from openvlharness.config.schema import Config, ToolsSection
from openvlharness.config.tools import ToolSection
from openvlharness.context import Context
from openvlharness.models.types import ChatModel, ModelProfile, ModelReply, ModelRequest
from openvlharness.runtime import Runtime
from openvlharness.tools.base import Tool
from openvlharness.tools.coding import PythonCodingTool

T = TypeVar("T")

TOOL_ENTRY_POINT_GROUP = "openvlharness.tools"
TOOL_RECIPES = {
    recipe.operation.key: recipe
    for recipe in (*vision.VISION_RECIPES, *web.WEB_RECIPES, vision.CODING_RECIPE)
}


def operations_by_key() -> dict[str, Operation]:
    """Return the operations for which a caller may supply a backend."""
    of_tools = (recipe.operation for recipe in TOOL_RECIPES.values())
    return {operation.key: operation for operation in (*of_tools, *SUPPORTING_OPERATIONS)}


def build_tools(parts: BuildContext) -> tuple[list[Tool], dict[str, str]]:
    """The tools, and for each default one that is off, the reason. A named one is never off."""
    capabilities, replaceable = (
        parts.config.capabilities,
        operations_by_key(),
    )
    for key in set(parts.custom_backends) - set(replaceable):
        raise ConfigError(f"no backend is called '{key}'; {did_you_mean(key, replaceable)}")
    if parts.config.agent.strategy == "direct" and capabilities.tools is None:
        return [], {}
    if parts.config.services.client and parts.config.cache.mode == "replay":
        raise ConfigError("the router holds the cache; start the router with --cache replay")
    plugins = [_load_plugin_tool(name) for name in capabilities.plugins]
    tools, off = map_enabled_tools(_build_tool, parts)
    return [*plugins, *tools], off


def enabled_tools(parts: BuildContext) -> ToolsSection:
    """Those that are named, or else the default ones."""
    if (named := parts.config.capabilities.tools) is not None:
        return named
    also = parts.config.capabilities.also
    return ToolsSection.model_validate(
        {k: {} for k, recipe in TOOL_RECIPES.items() if recipe.local or k in also}
    )


def map_enabled_tools(
    make: Callable[[str, Any, BuildContext], T], parts: BuildContext
) -> tuple[list[T], dict[str, str]]:
    """What `make` gives for each tool's key and settings, and why it failed for default ones."""
    named, parts = parts.config.capabilities.tools, _with_shared_segmenter(parts)
    made, off = [], {}
    for key, settings in enabled_tools(parts):
        if settings is None:
            continue
        try:
            made.append(make(key, settings, parts))
        except ConfigError as error:
            if named is not None:
                raise
            off[key] = str(error)
    return made, off


def resolve_backend(key: str, settings: ConfigSection | None, parts: BuildContext) -> Any:
    """The caller's own, or else the router's, or another package's, or ours behind the cache."""
    if own := parts.custom_backends.get(key):
        return own
    is_masks = key == MASKS.key  # the grounding tool's second operation
    recipe = TOOL_RECIPES["grounding" if is_masks else key]
    operation = MASKS if is_masks else recipe.operation
    if client := parts.config.services.client:
        return build_remote_backend(operation, recipe.capability.name, client, parts)
    if isinstance(settings, ToolSection) and settings.plugin:
        return require_plugin_backend(operation, settings, parts)
    if is_masks and (plugin := find_plugin_backend(MASKS, enabled_tools(parts).grounding, parts)):
        return plugin
    backend = vision.build_segmenter(parts) if is_masks else recipe.build_backend(settings, parts)
    return with_cache(operation, backend, settings, parts)


def plugin_tool_names() -> list[str]:
    from importlib.metadata import entry_points

    return sorted(entry_points(group=TOOL_ENTRY_POINT_GROUP).names)


def _with_shared_segmenter(parts: BuildContext) -> BuildContext:
    """Grounding and coding share a segmenter, so it is settled before either is made."""
    tools = parts.config.capabilities.tools
    if tools is None or tools.grounding:
        with suppress(MissingExtraError):  # a tool that needs it says so
            masks = resolve_backend("masks", None, parts)
            return replace(parts, custom_backends={**parts.custom_backends, "masks": masks})
    return parts


def _build_tool(key: str, settings: ConfigSection, parts: BuildContext) -> Tool:
    backend = resolve_backend(key, settings, parts)
    if key == "grounding" and parts.config.services.client and key not in parts.custom_backends:
        settings = settings.model_copy(update={"tiling": "never"})  # that is the router's work
    return TOOL_RECIPES[key].build_tool(settings, backend, parts)


def _load_plugin_tool(name: str) -> Tool:
    from importlib.metadata import entry_points

    for entry in entry_points(group=TOOL_ENTRY_POINT_GROUP, name=name):
        if isinstance(tool := entry.load()(), Tool):
            return tool
        raise ConfigError(f"the plug-in {entry.value} did not make a tool")
    raise ConfigError(
        f"there is no tool '{name}'; {did_you_mean(name, [*TOOL_RECIPES, *plugin_tool_names()])}"
    )


NO_CODER_MESSAGE = "coding needs a model to write the code; give --model"


def build_standalone_tools(config: Config, runtime: Runtime) -> tuple[list[Tool], dict[str, str]]:
    """As `wire_tools`, but the default model is never loaded, only one that the user named."""
    models = _ExplicitModels(config, runtime)
    tools, off = build_tools(BuildContext(config, runtime, models, {}))
    kept = [tool for tool in tools if not isinstance(tool, PythonCodingTool)]
    coder = config.services.tools.python_coding_agent.model_service
    if kept == tools or config.services.client or models.is_configured(coder):
        return tools, off
    if config.capabilities.tools is not None:
        raise ConfigError(NO_CODER_MESSAGE)
    return kept, {**off, "coding": NO_CODER_MESSAGE}


class _ExplicitModels(ConfiguredModels):
    def is_configured(self, name: str | None) -> bool:
        entry = self._config.services.models[name or self._config.main_model]
        return bool(entry.name or entry.alias)

    def get(self, name: str | None = None) -> ChatModel:
        return super().get(name) if self.is_configured(name) else _NullModel()


class _NullModel:
    """It writes no JSON, so search results and pages go to the caller unsummarised."""

    name = "no model"

    async def profile(self, context: Context) -> ModelProfile:
        return ModelProfile(calls_tools=False, writes_json=False)

    async def complete(self, request: ModelRequest, context: Context) -> ModelReply:
        raise UnavailableError("no language model is configured; give --model")

    async def count_tokens(self, text: str, context: Context) -> int | None:
        return None
