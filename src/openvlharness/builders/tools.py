"""Building the configured tools on their backends, for an agent or for a client such as MCP's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

from openvlharness.backends.counting.counter import DINOV2_MODEL
from openvlharness.backends.crop_check import CropChecker
from openvlharness.backends.document_search import DocumentSearch
from openvlharness.backends.embedding import Dinov2Embedder, MiniLmEmbedder, MiniLmReranker
from openvlharness.backends.identity import IndividualMatcher
from openvlharness.backends.operations import MASKS, SUPPORTING_OPERATIONS, Operation
from openvlharness.backends.pages import DefaultPageReader
from openvlharness.backends.protocols import PageReader, Transcriber
from openvlharness.base.errors import ConfigError, MissingExtraError, UnavailableError
from openvlharness.base.plugins import find_plugins, starting_plugin
from openvlharness.base.settings import ConfigSection
from openvlharness.base.text import did_you_mean
from openvlharness.builders import vision, web
from openvlharness.builders.backends import (
    build_remote_backend,
    find_plugin_backend,
    require_async_method,
    with_cache,
)
from openvlharness.builders.context import BuildContext
from openvlharness.builders.models import ConfiguredModels
from openvlharness.config.schema import Config, ToolsSection
from openvlharness.config.tools import (
    GroundingToolSection,
    OcrToolSection,
    SpeechToolSection,
    ToolSection,
)
from openvlharness.hub.models import require_local_extra
from openvlharness.models.types import (
    ChatModel,
    ModelProfile,
    PlaceholderModel,
)
from openvlharness.runtime import Runtime
from openvlharness.tools.base import Tool
from openvlharness.tools.box_editing import BoxEditingTool
from openvlharness.tools.coding import PythonCodingTool
from openvlharness.tools.document_search import DocumentSearchTool
from openvlharness.tools.frame_view import FrameViewTool
from openvlharness.tools.function import as_tool
from openvlharness.tools.ocr import PageReadingTool
from openvlharness.tools.page_view import PageViewTool

if TYPE_CHECKING:
    from openvlharness.api.tracking import IndividualTracker

T = TypeVar("T")

TOOL_ENTRY_POINT_GROUP = "openvlharness.tools"
NO_CODER_MESSAGE = "coding needs a model to write the code; give --model"
TOOL_RECIPES = {
    recipe.operation.key: recipe
    for recipe in (*vision.VISION_RECIPES, *web.WEB_RECIPES, vision.CODING_RECIPE)
}


def operations_by_key() -> dict[str, Operation]:
    """Return the operations for which a caller may supply a backend."""
    of_tools = (recipe.operation for recipe in TOOL_RECIPES.values())
    return {operation.key: operation for operation in (*of_tools, *SUPPORTING_OPERATIONS)}


def build_tools(build: BuildContext) -> tuple[list[Tool], dict[str, str]]:
    """Build the enabled tools. Also return the default ones that cannot run, each with the reason.

    A tool that the user named, and that cannot run, is a `ConfigError`.
    """
    capabilities, replaceable = build.config.capabilities, operations_by_key()
    for key, backend in build.custom_backends.items():
        if key not in replaceable:
            raise ConfigError(f"no backend is called '{key}'; {did_you_mean(key, replaceable)}")
        if method := replaceable[key].method:
            require_async_method(backend, method, f"the backend for {key}")
    if build.config.agent.strategy == "direct" and capabilities.tools is None:
        return [], {}
    if build.config.services.client and build.config.cache.mode == "replay":
        raise ConfigError("the router holds the cache; start the router with --cache replay")
    plugins = [_load_plugin_tool(name) for name in capabilities.plugins]
    tools, disabled_tools = map_enabled_tools(_build_tool, build)
    readers = [tool.reader for tool in tools if isinstance(tool, PageReadingTool)]
    tools += [DocumentSearchTool(build_document_search(reader, build)) for reader in readers]
    tools += [PageViewTool() for _ in readers]
    if enabled_tools(build).zoom and not build.config.agent.paper_prompts:
        tools.append(FrameViewTool())
    grounding = enabled_tools(build).grounding
    if grounding and grounding.editing and "grounding" not in disabled_tools:
        tools.append(BoxEditingTool())
    return [*plugins, *tools], disabled_tools


def enabled_tools(build: BuildContext) -> ToolsSection:
    """Return the settings of the tools that the user named, or else of the default tools."""
    if (named := build.config.capabilities.tools) is not None:
        return named
    also = build.config.capabilities.also
    keys = [key for key, recipe in TOOL_RECIPES.items() if recipe.local or key in also]
    return ToolsSection.model_validate({key: {} for key in keys})


def map_enabled_tools(
    fn: Callable[[str, Any, BuildContext], T], build: BuildContext
) -> tuple[list[T], dict[str, str]]:
    """Call `fn` with each enabled tool's key and settings.

    Returns the results, and the `ConfigError` message of each default tool that was skipped.
    """
    named, build = build.config.capabilities.tools, _with_shared_segmenter(build)
    results, disabled_tools = [], {}
    for key, settings in enabled_tools(build):
        if settings is None:
            continue
        try:
            results.append(fn(key, settings, build))
        except ConfigError as error:
            if named is not None:
                raise
            disabled_tools[key] = str(error)
    return results, disabled_tools


def resolve_backend(key: str, settings: ConfigSection | None, build: BuildContext) -> Any:
    """Choose a tool's backend: a custom one, the router, a plug-in, or the cached built-in."""
    if custom := build.custom_backends.get(key):
        return custom
    is_masks = key == MASKS.key  # the grounding tool's second operation
    recipe = TOOL_RECIPES["grounding" if is_masks else key]
    operation = MASKS if is_masks else recipe.operation
    if operation.request and (client := build.config.services.client):
        return build_remote_backend(operation, recipe.capability.name, client, build)
    if isinstance(settings, ToolSection) and settings.plugin:
        if (plugin := find_plugin_backend(operation, settings, build)) is None:
            problem = f"cannot do {operation.key}: it has no method {operation.method}"
            raise ConfigError(f"the backend '{settings.plugin}' {problem}")
        return plugin
    if is_masks and (plugin := find_plugin_backend(MASKS, enabled_tools(build).grounding, build)):
        return plugin
    backend = vision.build_segmenter(build) if is_masks else recipe.build_backend(settings, build)
    return with_cache(operation, backend, settings, build)


def build_page_reader(build: BuildContext) -> PageReader:
    """Build the page reader, whether or not the OCR tool is enabled."""
    settings = enabled_tools(build).ocr or OcrToolSection()
    return DefaultPageReader(resolve_backend("ocr", settings, build))


def build_speech_backend(build: BuildContext) -> Transcriber:
    """Build the transcriber, whether or not the speech tool is enabled."""
    settings = enabled_tools(build).speech or SpeechToolSection()
    return cast(Transcriber, resolve_backend("speech", settings, build))


def build_individual_matcher(build: BuildContext) -> IndividualMatcher:
    """Build what tells tracked individuals apart. Without PyTorch, it goes by colours alone."""
    settings = build.backends.counting
    with suppress(MissingExtraError):
        require_local_extra("telling individuals apart")
        model = settings.model or DINOV2_MODEL
        return IndividualMatcher(Dinov2Embedder(build.runtime.weights, model, settings.device))
    return IndividualMatcher()


def build_individual_tracker(build: BuildContext) -> IndividualTracker:
    from openvlharness.api.tracking import IndividualTracker  # it imports the guided strategy

    settings = enabled_tools(build).grounding or GroundingToolSection()
    detector, checker = (
        resolve_backend("grounding", settings, build),
        CropChecker(build.models.get()),
    )
    return IndividualTracker(detector, build_individual_matcher(build), checker)


def build_document_search(reader: PageReader, build: BuildContext) -> DocumentSearch:
    weights = build.runtime.weights
    return DocumentSearch(reader, MiniLmReranker(weights), MiniLmEmbedder(weights))


def build_grounding_tool(build: BuildContext) -> Tool:
    """Build the grounding tool, whether or not it is enabled."""
    return _build_tool("grounding", enabled_tools(build).grounding or GroundingToolSection(), build)


def plugin_tool_names() -> list[str]:
    return sorted(find_plugins(TOOL_ENTRY_POINT_GROUP).names)


def _with_shared_segmenter(build: BuildContext) -> BuildContext:
    """Resolve the segmenter first, so that the grounding and coding tools share one."""
    tools = build.config.capabilities.tools
    if tools is None or tools.grounding:
        with suppress(MissingExtraError):  # a tool that needs the segmenter reports this
            masks = resolve_backend("masks", None, build)
            return replace(build, custom_backends={**build.custom_backends, "masks": masks})
    return build


def _build_tool(key: str, settings: ConfigSection, build: BuildContext) -> Tool:
    backend = resolve_backend(key, settings, build)
    if key == "grounding" and build.config.services.client and key not in build.custom_backends:
        settings = settings.model_copy(update={"tiling": "never"})  # the router does the tiling
    return TOOL_RECIPES[key].build_tool(settings, backend, build)


def _load_plugin_tool(name: str) -> Tool:
    """Load the tool that an installed package offers through an entry point.

    A function with a required parameter is itself the tool. Anything else is called as a factory.
    """
    for entry in find_plugins(TOOL_ENTRY_POINT_GROUP).select(name=name):
        with starting_plugin(entry):
            tool = entry.load()
            tool = tool if _needs_arguments(tool) else tool()
        if isinstance(tool, Tool) or callable(tool):
            return as_tool(tool)
        raise ConfigError(f"the plug-in {entry.value} did not make a tool")
    hint = did_you_mean(name, [*TOOL_RECIPES, *plugin_tool_names()])
    raise ConfigError(f"there is no tool '{name}'; {hint}")


def _needs_arguments(target: object) -> bool:
    if not inspect.isfunction(target):
        return False
    try:
        inspect.signature(target).bind()
    except TypeError:
        return True
    return False


def build_standalone_tools(config: Config, runtime: Runtime) -> tuple[list[Tool], dict[str, str]]:
    """Build the tools for a client that brings its own model, such as an MCP client.

    The default model is never loaded; tools that need one use only a model that the user named.
    """
    models = _ExplicitModels(config, runtime)
    tools, disabled_tools = build_tools(BuildContext(config, runtime, models, {}))
    without_coding = [tool for tool in tools if not isinstance(tool, PythonCodingTool)]
    coder = config.services.tools.python_coding_agent.model_service
    if without_coding == tools or config.services.client or models.is_configured(coder):
        return tools, disabled_tools
    if config.capabilities.tools is not None:
        raise ConfigError(NO_CODER_MESSAGE)
    return without_coding, {**disabled_tools, "coding": NO_CODER_MESSAGE}


class _ExplicitModels(ConfiguredModels):
    """The configured models, with a placeholder in place of the default one."""

    def is_configured(self, name: str | None) -> bool:
        entry = self._config.services.models[name or self._config.main_model]
        return bool(entry.name or entry.alias)

    def get(self, name: str | None = None) -> ChatModel:
        if self.is_configured(name):
            return super().get(name)
        # With this model, the web tools return their text unsummarised.
        return PlaceholderModel(
            "no model",
            ModelProfile(calls_tools=False, writes_json=False),
            lambda: UnavailableError("no language model is configured; give --model"),
        )
