"""The tools that a router serves: building them, validating a call's arguments, and encoding
results in the published wire format.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

from openvlharness.backends.coder import FailedScript
from openvlharness.backends.protocols import Segmenter
from openvlharness.backends.remote import router, wire
from openvlharness.backends.remote import wire as workers
from openvlharness.backends.remote.router import DINO_TOOL, ExecuteMeta, decode_inline_image
from openvlharness.base.errors import ConfigError, InputError, ToolError, UnavailableError
from openvlharness.base.text import Json, one_line
from openvlharness.bootstrap.context import BuildContext
from openvlharness.bootstrap.models import ConfiguredModels
from openvlharness.bootstrap.spatial import SpatialBackends, build_spatial_backends
from openvlharness.bootstrap.tools import TOOL_RECIPES, map_enabled_tools, resolve_backend
from openvlharness.bootstrap.web import web_backend_name
from openvlharness.config.schema import Config, RouterGroup
from openvlharness.context import Context
from openvlharness.media.cameras import MAX_VIEWS, CameraPoses
from openvlharness.media.detections import Detections
from openvlharness.media.draw import plot_cameras
from openvlharness.media.image import Image
from openvlharness.memory import describe_descriptors
from openvlharness.models.types import ToolSpec
from openvlharness.runtime import Runtime
from openvlharness.sandbox.process import SandboxLimits
from openvlharness.tools.base import Capability, validate_arguments
from openvlharness.tools.camera import UNREGISTERED_REASON, describe_trajectory
from openvlharness.tools.coding import PythonCodingTool
from openvlharness.tools.zoom import ZoomInTool

TOOL_GROUPS: dict[str, RouterGroup] = {
    "grounding": "dino",
    "ocr": "ocr",
    "depth": "depth",
    "camera_pose": "depth",
    "text_search": "search",
    "image_search": "search",
    "web_visit": "webpage",
    "coding": "coding",
}
SPATIAL_TOOLS = ("grounding", "depth", "camera_pose")


@dataclass(frozen=True)
class ServedTool:
    """One tool. `key` is its name in a configuration, and `name` the one that callers use.

    A web tool that lacks its key or publisher has that `problem` in place of a backend.
    `uncached` is the same tool for callers whose cache is off, if ours is on.
    `spatial` has the backends of the code agent that this tool turns on.
    """

    key: str
    name: str
    group: RouterGroup | None
    tool: Capability
    backend: Any
    backend_name: str
    segmenter: Segmenter | None = None
    setup_error: str | None = None
    uncached: ServedTool | None = None
    spatial: SpatialBackends | None = None


def build_served_tools(
    config: Config, runtime: Runtime, custom_backends: Mapping[str, object] | None = None
) -> tuple[list[ServedTool], dict[str, str]]:
    """The stations, and for each tool that cannot work, the reason."""
    config = config.without_router()
    parts = BuildContext(config, runtime, ConfiguredModels(config, runtime), custom_backends or {})
    stations, off = _build_all(parts)
    if not stations:
        raise ConfigError("there is no tool to serve; plug-ins run beside the agent")
    if config.cache.mode == "on":  # weights and models are shared, so this costs no memory
        twins, _ = _build_all(replace(parts, config=config.without_cache()))
        stations = [replace(s, uncached=twin) for s, twin in zip(stations, twins, strict=True)]
    return stations, off | {s.key: s.setup_error for s in stations if s.setup_error}


def _build_all(parts: BuildContext) -> tuple[list[ServedTool], dict[str, str]]:
    stations, off = map_enabled_tools(_build_served_tool, parts)
    spatial = build_spatial_backends(parts, optional=True)  # its callers may never run code
    return [replace(s, spatial=spatial) if s.key in SPATIAL_TOOLS else s for s in stations], off


def _build_served_tool(key: str, settings: Any, parts: BuildContext) -> ServedTool:
    backend: Any = None
    problem, name = None, getattr(settings, "backend", "")
    try:
        name = name if TOOL_RECIPES[key].local else web_backend_name(settings, parts)
        backend = resolve_backend(key, settings, parts)
    except ConfigError as error:
        if TOOL_RECIPES[key].local:
            raise
        problem = str(error)  # the paper's files name all nine tools, whatever accounts one has
    tool: Capability
    if key == "coding":  # the caller runs the script, so this machine need not confine it
        tool = PythonCodingTool(backend, parts.runtime.sandbox(), SandboxLimits())
        name = getattr(settings, "plugin", None) or settings.generator
    elif key == "zoom":  # only published agents ask for it, and they expect the bare crop
        tool = ZoomInTool(enlarge=False)
    else:
        tool = cast(Capability, TOOL_RECIPES[key].build_tool(settings, backend, parts))
    station = ServedTool(
        key, tool.name, TOOL_GROUPS.get(key), tool, backend, name, setup_error=problem
    )
    if key != "grounding":
        return station
    return replace(
        station,
        name=DINO_TOOL if name == "grounding_dino" else tool.name,
        group="sam3" if name == "sam3_segment" else "dino",
        segmenter=None if settings.masks == "never" else parts.custom_backends.get("masks"),
    )


# They would let a caller name our files, or steer our keys and settings.
FORBIDDEN_ARGUMENTS = frozenset(
    "server_url timeout_seconds llm_model llm_base_url llm_api_key box_threshold text_threshold "
    "num_results gl hl image_path image_paths".split()
)
TRANSPORT_ARGUMENTS = frozenset({"image_base64", "image_base64s", "binding_descriptors"})


@dataclass(frozen=True)
class RouterCall:
    """`args` are the tool's own, checked. `sent` is all that came. `ours` is about the caller."""

    served: ServedTool
    args: Any
    images: list[Image]
    raw_args: Json
    native_client: bool
    context: Context


async def parse_call(
    station: ServedTool, sent: Json, context: Context, *, native_client: bool
) -> RouterCall:
    if refused := sorted(FORBIDDEN_ARGUMENTS.intersection(sent)):
        raise InputError(f"a caller may not set {', '.join(refused)}")
    args = {
        key: sent[key] for key in sent if key not in TRANSPORT_ARGUMENTS and not key.startswith("_")
    }
    tool, images, memory = station.tool, [], context.memory.images
    # The handles are always our own. One of the caller's could be an address for us to fetch.
    if "image_id" in tool.Args.model_fields:
        if not isinstance(text := sent.get("image_base64"), str):
            raise InputError("image_base64 is required: a data URL or bare base64")
        images = [await decode_inline_image(text, memory.cache)]
        args["image_id"] = memory.add_input(images[0])
    elif "image_ids" in tool.Args.model_fields:
        texts = sent.get("image_base64s")
        if not (is_string_list(texts) and 2 <= len(sent["image_base64s"]) <= MAX_VIEWS):
            raise InputError(f"image_base64s is required: a list of 2 to {MAX_VIEWS} images")
        images = [await decode_inline_image(text, memory.cache) for text in sent["image_base64s"]]
        args["image_ids"] = [memory.add_input(image) for image in images]
    spec = ToolSpec(station.name, tool.description, tool.schema)
    checked = await validate_arguments(tool, spec, args, context)
    return RouterCall(station, checked, images, sent, native_client, context)


def is_string_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


HandlerResult = tuple[object, ExecuteMeta]


async def _handle_grounding(call: RouterCall) -> HandlerResult:
    if (
        router.MASKS_FOR_ARGUMENT not in call.raw_args
    ):  # through the tool, which tiles and adds masks
        (found,) = (await call.served.tool.run(call.args, call.context)).values.values()
        assert isinstance(found, Detections)
    elif segmenter := call.served.segmenter:
        with _parsing_argument(router.MASKS_FOR_ARGUMENT):
            boxes = workers.decode_boxes_reply(
                call.raw_args[router.MASKS_FOR_ARGUMENT], call.images[0], call.args.query
            )
        found = await segmenter.segment(boxes, call.context)
    else:
        raise UnavailableError("masks are off, or the 'local' extra is not installed there")
    published = (
        workers.encode_boxes_reply
        if call.served.name == router.DINO_TOOL
        else workers.encode_segment_reply
    )
    return await asyncio.to_thread(
        wire.encode_detections if call.native_client else published, found
    ), ExecuteMeta()


async def _handle_ocr(call: RouterCall) -> HandlerResult:
    return workers.encode_transcript(
        await call.served.backend.read(call.images[0], call.context)
    ), ExecuteMeta()


async def _handle_depth(call: RouterCall) -> HandlerResult:
    depth = await call.served.backend.estimate(call.images[0], call.context)
    depth = replace(depth, colormap=call.args.colormap)
    written = wire.encode_depth if call.native_client else workers.encode_depth_reply
    return await asyncio.to_thread(written, depth), ExecuteMeta()


async def _handle_camera_pose(call: RouterCall) -> HandlerResult:
    ids = call.raw_args.get("_image_ids") or call.args.image_ids
    if not is_string_list(ids) or len(ids) != len(call.images):
        raise InputError("_image_ids must name each of image_base64s")
    cameras: CameraPoses = await call.served.backend.locate(call.images, call.context)
    result = workers.encode_poses(cameras)
    if call.native_client:
        return result, ExecuteMeta()
    if len(cameras.registered) < 2:
        raise ToolError(
            f"could not register the views: {UNREGISTERED_REASON}", "views_not_registered"
        )
    plot = await asyncio.to_thread(lambda: _to_base64(plot_cameras(cameras)))
    described = {"tool_name": call.served.name, "text_summary": describe_trajectory(cameras, ids)}
    return {
        **cameras.to_dict(ids),
        **result,
        **described,
        "bird_eye_view_image_base64": plot,
    }, ExecuteMeta()


async def _handle_zoom(call: RouterCall) -> HandlerResult:
    (crop,) = (await call.served.tool.run(call.args, call.context)).images
    return {"cropped_image_base64": await asyncio.to_thread(_to_base64, crop)}, ExecuteMeta()


async def _handle_text_search(call: RouterCall) -> HandlerResult:
    found = await call.served.backend.search(call.args.query, call.args.search_type, call.context)
    return await asyncio.to_thread(router.encode_search_result, found)


async def _handle_image_search(call: RouterCall) -> HandlerResult:
    found = await call.served.backend.match(call.images[0], call.context)
    return await asyncio.to_thread(router.encode_search_result, found)


async def _handle_web_visit(call: RouterCall) -> HandlerResult:
    urls, goal = call.args.urls, call.args.goal
    return router.encode_visit_result(await call.served.backend.visit(urls, goal, call.context))


async def _handle_coding(call: RouterCall) -> HandlerResult:
    sent: Json = call.raw_args
    with _parsing_argument("binding_descriptors"):
        catalogue = sent.get(router.CATALOGUE_ARGUMENT) or describe_descriptors(
            sent.get("binding_descriptors") or {}
        )
    with _parsing_argument(router.FAILED_SCRIPT_ARGUMENT):
        script = sent.get(router.FAILED_SCRIPT_ARGUMENT)
        failed = FailedScript(str(script["code"]), str(script["observation"])) if script else None
    try:
        coder, objective = call.served.backend, call.args.objective
        code = await coder.write(objective, str(catalogue), call.context, failed)
    except ToolError as error:
        return {"error": str(error)}, ExecuteMeta()
    return {"generated_code": code}, ExecuteMeta()


def _to_base64(image: Image) -> str:
    return router.image_data_url(image).partition(",")[2]


@contextmanager
def _parsing_argument(argument: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"{argument} is malformed: {one_line(str(error))}") from None


TOOL_HANDLERS: dict[str, Callable[[RouterCall], Awaitable[HandlerResult]]] = {
    "grounding": _handle_grounding,
    "ocr": _handle_ocr,
    "depth": _handle_depth,
    "camera_pose": _handle_camera_pose,
    "zoom": _handle_zoom,
    "text_search": _handle_text_search,
    "image_search": _handle_image_search,
    "web_visit": _handle_web_visit,
    "coding": _handle_coding,
}
