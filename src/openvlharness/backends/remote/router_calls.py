"""The arguments and result of each tool in a router's `/execute` call, for client and server.

A `request_*` function is the client side: it takes the backend method's arguments, and returns the
method's result. A `serve_*` function is the server side. The formats are upstream OpenVLHarness's,
so each side also works with the published implementation of the other.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

from openvlharness.backends.coder import FailedScript
from openvlharness.backends.protocols import Segmenter, UnknownPhraseError
from openvlharness.backends.remote import wire
from openvlharness.backends.remote.router import (
    DINO_TOOL,
    ExecuteMeta,
    RouterClient,
    decode_inline_image,
    image_data_url,
)
from openvlharness.backends.remote.workers import ViewUploads
from openvlharness.backends.web.types import (
    IMAGE_PLACEHOLDER,
    Degradation,
    SearchResult,
    SearchType,
    VisitResult,
)
from openvlharness.base.errors import InputError, ToolError, UnavailableError
from openvlharness.base.text import Json, one_line
from openvlharness.context import Context
from openvlharness.media.cameras import UNREGISTERED_REASON, CameraPoses, describe_trajectory
from openvlharness.media.detections import Detections
from openvlharness.media.draw import plot_cameras
from openvlharness.media.image import Image
from openvlharness.memory.catalog import binding_descriptors, describe_descriptors

T = TypeVar("T")

# Arguments that the published protocol lacks.
MASKS_FOR_ARGUMENT = "_masks_for"
CATALOGUE_ARGUMENT = "_catalogue"
FAILED_SCRIPT_ARGUMENT = "_failed_script"

# The published router reports a search outage only by these words in its result.
OUTAGE_MARKERS = (
    "SEARCH FAILED",
    "SEARCH UNAVAILABLE",
    "INPUT FAILED",
    "QUERY IMAGE NOT REACHABLE",
)


@dataclass(frozen=True)
class RouterTool:
    """A client's handle on one tool that a router serves."""

    router: RouterClient
    name: str

    async def call(
        self, args: Json, decode: Callable[[Any, ExecuteMeta], T], context: Context
    ) -> T:
        """Run the tool on the router, and decode its result in a thread."""
        result, meta = await self.router.execute(self.name, args, context)
        with wire.wrap_decode_errors(self.router.invalid_result_error):
            return await asyncio.to_thread(decode, result, meta)


@dataclass(frozen=True, kw_only=True)
class RouterCall:
    """A validated `/execute` request, with the tool and backend that the router serves it with."""

    tool_name: str
    run_tool: Callable[[], Awaitable[Any]]
    """Runs the whole tool on `args`, and returns its `Evidence`."""
    backend: Any
    segmenter: Segmenter | None
    """Makes masks for the grounding tool."""
    args: Any
    """The tool's own validated arguments."""
    raw_args: Json
    """Every argument as it was sent."""
    images: list[Image]
    native_client: bool
    """Whether the caller is this package, which draws its own images and so is sent none."""
    context: Context


@dataclass(frozen=True)
class RouterResult:
    """The `result` and `meta` fields of an `/execute` response."""

    result: object
    meta: ExecuteMeta = field(default_factory=ExecuteMeta)


async def request_for_image(
    decode: Callable[[Any, Image], T], tool: RouterTool, image: Image, context: Context
) -> T:
    args = await _image_argument(image)
    return await tool.call(args, lambda result, _: decode(result, image), context)


async def serve_for_image(
    method: str, encode: Callable[[Any], object], call: RouterCall
) -> RouterResult:
    result = await getattr(call.backend, method)(call.images[0], call.context)
    return RouterResult(await asyncio.to_thread(encode, result))


async def request_detections(
    tool: RouterTool, image: Image, phrase: str, context: Context, **extra_args: object
) -> Detections:
    args = {"query": phrase, **extra_args, **await _image_argument(image)}
    try:
        return await tool.call(
            args, lambda result, _: wire.decode_detections(result, image, phrase), context
        )
    except ToolError as error:
        if error.code != "unknown_phrase":
            raise
        raise UnknownPhraseError(phrase, "The router's detector") from None


async def request_masks(tool: RouterTool, found: Detections, context: Context) -> Detections:
    if not len(found):
        return replace(found, masks=())
    if not await tool.router.supports_extensions():
        raise UnavailableError("this router makes no masks for boxes")
    boxes = {MASKS_FOR_ARGUMENT: wire.encode_detections(found)}
    return await request_detections(tool, found.image, found.query, context, **boxes)


async def serve_grounding(call: RouterCall) -> RouterResult:
    """Serve a detection request, or a request for masks of boxes that the caller already has."""
    if MASKS_FOR_ARGUMENT not in call.raw_args:
        (found,) = (await call.run_tool()).values.values()  # the tool tiles and adds masks
    elif call.segmenter:
        with _parsing_argument(MASKS_FOR_ARGUMENT):
            sent = call.raw_args[MASKS_FOR_ARGUMENT]
            boxes = wire.decode_boxes_reply(sent, call.images[0], call.args.query)
        found = await call.segmenter.segment(boxes, call.context)
    else:
        raise UnavailableError("masks are off, or the 'local' extra is not installed there")
    if call.native_client:
        encode = wire.encode_detections
    elif call.tool_name == DINO_TOOL:
        encode = wire.encode_boxes_reply
    else:
        encode = wire.encode_segment_reply
    return RouterResult(await asyncio.to_thread(encode, found))


async def serve_depth(call: RouterCall) -> RouterResult:
    depth = await call.backend.estimate(call.images[0], call.context)
    depth = replace(depth, colormap=call.args.colormap)
    encode = wire.encode_depth if call.native_client else wire.encode_depth_reply
    return RouterResult(await asyncio.to_thread(encode, depth))


async def request_poses(tool: RouterTool, images: Sequence[Image], context: Context) -> CameraPoses:
    views = await asyncio.to_thread(ViewUploads.from_images, images)
    args = {
        "image_base64s": [await asyncio.to_thread(wire.data_url, file) for file in views.files],
        "_image_ids": [context.memory.images.handle_of(image) or image.id for image in images],
    }
    return await tool.call(args, lambda result, _: views.decode_cameras(result), context)


async def serve_poses(call: RouterCall) -> RouterResult:
    ids = call.raw_args.get("_image_ids") or call.args.image_ids
    if not is_string_list(ids) or len(ids) != len(call.images):
        raise InputError("_image_ids must name each of image_base64s")
    cameras: CameraPoses = await call.backend.locate(call.images, call.context)
    result = wire.encode_poses(cameras)
    if call.native_client:
        return RouterResult(result)
    if len(cameras.registered) < 2:
        message = f"could not register the views: {UNREGISTERED_REASON}"
        raise ToolError(message, "views_not_registered")
    plot = await asyncio.to_thread(lambda: _to_base64(plot_cameras(cameras)))
    description = {
        "tool_name": call.tool_name,
        "text_summary": describe_trajectory(cameras, ids),
        "bird_eye_view_image_base64": plot,
    }
    return RouterResult(cameras.to_dict(ids) | result | description)


async def serve_zoom(call: RouterCall) -> RouterResult:
    (crop,) = (await call.run_tool()).images
    return RouterResult({"cropped_image_base64": await asyncio.to_thread(_to_base64, crop)})


async def request_text_search(
    tool: RouterTool, query: str, search_type: SearchType, context: Context
) -> SearchResult:
    return await _request_search(tool, {"query": query, "search_type": search_type}, context)


async def serve_text_search(call: RouterCall) -> RouterResult:
    found = await call.backend.search(call.args.query, call.args.search_type, call.context)
    return await asyncio.to_thread(_encode_search_result, found)


async def request_image_search(tool: RouterTool, image: Image, context: Context) -> SearchResult:
    return await _request_search(tool, await _image_argument(image), context)


async def serve_image_search(call: RouterCall) -> RouterResult:
    found = await call.backend.match(call.images[0], call.context)
    return await asyncio.to_thread(_encode_search_result, found)


async def _request_search(tool: RouterTool, args: Json, context: Context) -> SearchResult:
    result, meta = await tool.router.execute(tool.name, args, context)
    with wire.wrap_decode_errors(tool.router.invalid_result_error):
        text = _result_text(result)
        urls = result.get("kept_image_data_urls") or () if isinstance(result, dict) else ()
        images = tuple([await decode_inline_image(u, context.memory.images.cache) for u in urls])
    # Leave exactly one placeholder for each image, whatever the router sent.
    *marked, rest = text.split(IMAGE_PLACEHOLDER, len(images))
    text = IMAGE_PLACEHOLDER.join([*marked, rest.replace(IMAGE_PLACEHOLDER, "")])
    text += f"\n{IMAGE_PLACEHOLDER}" * (len(images) - len(marked))
    if meta.failed is not None:
        return SearchResult(text, images, meta.failed, tuple(meta.shortfalls or ()))
    return SearchResult(text, images, any(marker in text[:200] for marker in OUTAGE_MARKERS))


def _encode_search_result(found: SearchResult) -> RouterResult:
    meta = ExecuteMeta(failed=found.failed, shortfalls=list(found.degradations))
    if urls := [image_data_url(image) for image in found.images]:
        return RouterResult({"text": found.text, "kept_image_data_urls": urls}, meta)
    return RouterResult(found.text, meta)


async def request_visit(
    tool: RouterTool, urls: Sequence[str], goal: str, context: Context
) -> VisitResult:
    def decode(result: Any, meta: ExecuteMeta) -> VisitResult:
        pages, degradations = tuple(meta.pages or ()), meta.shortfalls
        if degradations is None:  # the published router lists none
            errors = (one_line(page.error, 200) for page in pages if page.error)
            degradations = [
                Degradation("fetch", "router", f"A page was not read: {error}") for error in errors
            ]
        return VisitResult(_result_text(result), pages, tuple(degradations))

    return await tool.call({"urls": list(urls), "goal": goal}, decode, context)


async def serve_visit(call: RouterCall) -> RouterResult:
    visit = await call.backend.visit(call.args.urls, call.args.goal, call.context)
    meta = ExecuteMeta(pages=list(visit.pages), shortfalls=list(visit.degradations))
    return RouterResult(visit.text, meta)


async def request_script(
    tool: RouterTool,
    objective: str,
    catalogue: str,
    context: Context,
    failed: FailedScript | None = None,
) -> str:
    def decode(result: Any, _: ExecuteMeta) -> str:
        if isinstance(code := result.get("generated_code"), str) and code.strip():
            return code
        raise ToolError(one_line(str(result["error"])))

    args: Json = {
        "objective": objective,
        "binding_descriptors": binding_descriptors(context.memory),
    }
    if await tool.router.supports_extensions():
        args |= {CATALOGUE_ARGUMENT: catalogue, FAILED_SCRIPT_ARGUMENT: failed and asdict(failed)}
    elif failed:
        args["objective"] += f"\n\nThis script failed:\n{failed.code}\n{failed.observation}"
    return await tool.call(args, decode, context)


async def serve_script(call: RouterCall) -> RouterResult:
    with _parsing_argument("binding_descriptors"):
        descriptors = call.raw_args.get("binding_descriptors") or {}
        catalogue = call.raw_args.get(CATALOGUE_ARGUMENT) or describe_descriptors(descriptors)
    with _parsing_argument(FAILED_SCRIPT_ARGUMENT):
        script = call.raw_args.get(FAILED_SCRIPT_ARGUMENT)
        failed = FailedScript(str(script["code"]), str(script["observation"])) if script else None
    try:
        code = await call.backend.write(call.args.objective, str(catalogue), call.context, failed)
    except ToolError as error:
        return RouterResult({"error": str(error)})
    return RouterResult({"generated_code": code})


def is_string_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


async def _image_argument(image: Image) -> Json:
    return {"image_base64": await asyncio.to_thread(image_data_url, image)}


def _to_base64(image: Image) -> str:
    return image_data_url(image).partition(",")[2]


def _result_text(result: Any) -> str:
    if isinstance(text := result.get("text") if isinstance(result, dict) else result, str):
        return text
    raise ValueError("it has no text")


def _parsing_argument(name: str) -> AbstractContextManager[None]:
    """Report any error in parsing the named argument as the caller's `InputError`."""
    return wire.wrap_decode_errors(
        lambda cause: InputError(f"{name} is malformed: {one_line(cause)}")
    )
