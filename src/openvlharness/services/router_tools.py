"""The tools that a router serves: building them, and validating a call's arguments."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from openvlharness.backends.operations import Operation
from openvlharness.backends.protocols import Segmenter, SpatialBackends
from openvlharness.backends.remote.router import DINO_TOOL, decode_inline_image
from openvlharness.backends.remote.router_calls import RouterCall, is_string_list
from openvlharness.base.errors import ConfigError, InputError
from openvlharness.base.text import Json
from openvlharness.builders.context import BuildContext
from openvlharness.builders.models import ConfiguredModels
from openvlharness.builders.spatial import build_spatial_backends
from openvlharness.builders.tools import TOOL_RECIPES, map_enabled_tools, resolve_backend
from openvlharness.builders.web import web_backend_name
from openvlharness.config.schema import Config
from openvlharness.context import Context
from openvlharness.media.cameras import MAX_VIEWS
from openvlharness.models.types import ToolSpec
from openvlharness.runtime import Runtime
from openvlharness.sandbox.process import SandboxLimits
from openvlharness.tools.base import Capability, validate_arguments
from openvlharness.tools.coding import PythonCodingTool
from openvlharness.tools.zoom import ZoomInTool

# These would let a caller name the router's files, or redirect its keys and change its settings.
FORBIDDEN_ARGUMENTS = frozenset(
    "server_url timeout_seconds llm_model llm_base_url llm_api_key box_threshold text_threshold "
    "num_results gl hl image_path image_paths".split()
)
TRANSPORT_ARGUMENTS = frozenset({"image_base64", "image_base64s", "binding_descriptors"})
# The tools that turn on outlining, tracking and reconstruction.
SPATIAL_TOOLS = ("grounding", "depth", "camera_pose")


@dataclass(frozen=True, kw_only=True)
class ServedTool:
    """A tool that a router serves, with its backend."""

    operation: Operation
    name: str
    """The `tool_name` that callers use."""
    group: str | None
    """The key in `services.server.limits` that limits concurrent calls."""
    tool: Capability
    backend: Any
    backend_name: str
    segmenter: Segmenter | None = None
    setup_error: str | None = None
    """Why there is no backend, for a web tool that lacks its API key or image publisher."""
    uncached: ServedTool | None = None
    """The same tool without the result cache, for callers whose cache is off."""
    spatial: SpatialBackends | None = None
    """The code agent's backends, if this tool turns them on."""

    @property
    def key(self) -> str:
        return self.operation.key


def build_served_tools(
    config: Config, runtime: Runtime, custom_backends: Mapping[str, object] | None = None
) -> tuple[list[ServedTool], dict[str, str]]:
    """Build the tools that a router serves. Also return why each unusable tool cannot work."""
    config = config.without_router()
    build = BuildContext(config, runtime, ConfiguredModels(config, runtime), custom_backends or {})
    tools, disabled_tools = _build_all(build)
    if not tools:
        raise ConfigError("there is no tool to serve; plug-ins run beside the agent")
    if config.cache.mode == "on":  # weights and models are shared, so this costs no memory
        uncached, _ = _build_all(replace(build, config=config.without_cache()))
        tools = [replace(s, uncached=copy) for s, copy in zip(tools, uncached, strict=True)]
    return tools, disabled_tools | {s.key: s.setup_error for s in tools if s.setup_error}


def _build_all(build: BuildContext) -> tuple[list[ServedTool], dict[str, str]]:
    tools, disabled_tools = map_enabled_tools(_build_served_tool, build)
    spatial = build_spatial_backends(build, optional=True)  # its callers may never run code
    routed = [tool for tool in tools if tool.operation.serve]
    return [
        replace(t, spatial=spatial) if t.key in SPATIAL_TOOLS else t for t in routed
    ], disabled_tools


def _build_served_tool(key: str, settings: Any, build: BuildContext) -> ServedTool:
    recipe = TOOL_RECIPES[key]
    backend: Any = None
    setup_error, name = None, getattr(settings, "backend", "")
    try:
        name = name if recipe.local else web_backend_name(settings, build)
        backend = resolve_backend(key, settings, build)
    except ConfigError as error:
        if recipe.local:
            raise
        # The paper's configuration files name every web tool, even where its key is missing.
        setup_error = str(error)
    tool: Capability
    if key == "coding":  # the caller runs the script, so this machine need not confine it
        tool = PythonCodingTool(backend, build.runtime.sandbox(), SandboxLimits())
        name = getattr(settings, "plugin", None) or settings.generator
    elif key == "zoom":  # only published agents ask for it, and they expect the bare crop
        tool = ZoomInTool(enlarge=False)
    elif key == "grounding":  # the caller counts, since its own model confirms the noun
        without_counter = replace(
            build, custom_backends={**build.custom_backends, "counting": None}
        )
        tool = cast(Capability, recipe.build_tool(settings, backend, without_counter))
    else:
        tool = cast(Capability, recipe.build_tool(settings, backend, build))
    served = ServedTool(
        operation=recipe.operation,
        name=tool.name,
        group=recipe.operation.router_group,
        tool=tool,
        backend=backend,
        backend_name=name,
        setup_error=setup_error,
    )
    if key != "grounding":
        return served
    return replace(
        served,
        name=DINO_TOOL if name == "grounding_dino" else tool.name,
        group="sam3" if name == "sam3_segment" else served.group,
        segmenter=None if settings.masks == "never" else build.custom_backends.get("masks"),
    )


async def parse_call(
    served: ServedTool, raw_args: Json, context: Context, *, native_client: bool
) -> RouterCall:
    """Validate a router call's arguments, and decode the images that came with it."""
    if refused := sorted(FORBIDDEN_ARGUMENTS.intersection(raw_args)):
        raise InputError(f"a caller may not set {', '.join(refused)}")
    args = {k: v for k, v in raw_args.items() if k not in TRANSPORT_ARGUMENTS and k[:1] != "_"}
    tool, images, memory = served.tool, [], context.memory.images
    # The caller's image ids are ignored, since one could be a URL that the router would fetch.
    if "image_id" in tool.Args.model_fields:
        if not isinstance(text := raw_args.get("image_base64"), str):
            raise InputError("image_base64 is required: a data URL or bare base64")
        images = [await decode_inline_image(text, memory.cache)]
        args["image_id"] = memory.add_input(images[0])
    elif "image_ids" in tool.Args.model_fields:
        texts: Any = raw_args.get("image_base64s")
        if not (is_string_list(texts) and 2 <= len(texts) <= MAX_VIEWS):
            raise InputError(f"image_base64s is required: a list of 2 to {MAX_VIEWS} images")
        images = [await decode_inline_image(text, memory.cache) for text in texts]
        args["image_ids"] = [memory.add_input(image) for image in images]
    spec = ToolSpec(served.name, tool.description, tool.schema)
    checked = await validate_arguments(tool, spec, args, context)
    return RouterCall(
        tool_name=served.name,
        run_tool=partial(tool.run, checked, context),
        backend=served.backend,
        segmenter=served.segmenter,
        args=checked,
        raw_args=raw_args,
        images=images,
        native_client=native_client,
        context=context,
    )
