"""An MCP server for the tools and their working memory, with tools to load, list and clear it.

`INSTRUCTIONS` and the docstrings of the tool classes and their arguments are sent to the model.
"""

from __future__ import annotations

import asyncio
import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import orjson
from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from pydantic import Field

from openvlharness.base.errors import MAX_IMAGES, MEGABYTE, ToolError
from openvlharness.base.text import Json, is_web_url, one_line, to_json
from openvlharness.base.version import __version__
from openvlharness.context import Context
from openvlharness.media.geometry import BoxFormat
from openvlharness.media.image import Image, ImageLimits
from openvlharness.media.sources import is_data_url, load_media_source
from openvlharness.media.video import Video
from openvlharness.media.video_settings import VideoSettings
from openvlharness.memory import WorkingMemory
from openvlharness.models.types import ImagePart
from openvlharness.runtime import Runtime
from openvlharness.tools.base import Arguments, Capability, Evidence, Tool, Toolbox
from openvlharness.trajectory.events import (
    ProgressUpdated,
    ToolCall,
    ToolReturned,
    Trajectory,
    events_of_type,
    find_degradations,
)

MAX_PREVIEW_PAGES = 4  # of a document; the zoom tool shows the others
MAX_LISTED_PAGES = 24
MAX_RESULT_IMAGE_BYTES = 700_000  # in all; some clients reject a result over 1 MB
MAX_REGIONS = 500
MAX_RESULT_IMAGE_SIDE = 1568
PROGRESS_INTERVAL_SECONDS = 2.0


class LoadImage(Capability):
    """Bring a picture, a PDF, a video or a sound file into memory. Gives the image ids that the
    other tools take."""

    name = "Load_Image_Tool"

    class Args(Arguments):
        source: str = Field(min_length=1)
        """A file's path, a public http(s) address, or a data URL."""
        pages: str | None = None
        """For a document, such as "1-3,7". The default is all."""

    def __init__(self, folders: Sequence[Path]) -> None:
        """Allow reading files only under `folders`, since a model chooses the path."""
        self._folders = [folder.resolve() for folder in folders]

    @property
    def description(self) -> str:
        return f"{super().description} {self._access_rule()}"

    async def run(self, args: Args, context: Context) -> Evidence:
        memory = context.memory.images
        source: str | Path = args.source
        if not (is_web_url(args.source) or is_data_url(args.source)):
            source = await asyncio.to_thread(self._resolve_path, args.source)
        parts = await load_media_source(source, memory.cache, args.pages, trusted=False)
        images, lines = [part for part in parts if isinstance(part, Image)], []
        if isinstance(video := parts[0], Video):
            context.memory.add_recording(video)
            images = list(video.with_settings(VideoSettings(key_frames=MAX_PREVIEW_PAGES)).frames)
            lines = [f"Loaded a recording of {video.duration or 0:.1f} s."]
        if len(memory.inputs) + len(images) > MAX_IMAGES:
            raise ToolError(f"memory holds {MAX_IMAGES:,} images at most; call {ClearMemory.name}")
        handles = memory.add_inputs(images)
        lines += map(_describe_image, handles[:MAX_LISTED_PAGES], images)
        if len(images) > MAX_LISTED_PAGES:
            lines.append(f"And so on, to {handles[-1]}.")
        data = {"image_ids": handles}
        return Evidence("\n".join(lines), images=images[:MAX_PREVIEW_PAGES], data=data)

    def _resolve_path(self, source: str) -> Path:
        path = url2pathname(urlsplit(source).path) if source.startswith("file://") else source
        candidates: list[Path] = []
        with suppress(ValueError, RuntimeError):  # a null byte, or an unknown user's ~
            expanded = Path(path).expanduser()
            candidates = [Path(os.path.realpath(folder / expanded)) for folder in self._folders]
        allowed = [file for file in candidates if any(map(file.is_relative_to, self._folders))]
        if not allowed:
            raise ToolError(f"{one_line(source, 200)} may not be read. {self._access_rule()}")
        return next(filter(os.path.exists, allowed), allowed[0])

    def _access_rule(self) -> str:
        if not self._folders:
            return "No file can be read until the user starts this server with --folder DIR."
        return f"Files can be read only under {', '.join(map(str, self._folders))}."


def _describe_image(handle: str, image: Image) -> str:
    page = f" (page {image.origin.page})" if image.origin.page else ""
    return f"{handle}{page}: {image.width} wide by {image.height} high"


class ListMemory(Capability):
    """List the images, stored results and web pages that are in memory, with their ids."""

    name = "List_Memory_Tool"

    async def run(self, args: Arguments, context: Context) -> Evidence:
        return Evidence(context.memory.environment_update(None) or "")


class ClearMemory(Capability):
    """Forget every image, result and page, to begin an unrelated task. Ids start again from 1."""

    name = "Clear_Memory_Tool"

    def __init__(self, clear: Callable[[], None]) -> None:
        self._clear = clear

    async def run(self, args: Arguments, context: Context) -> Evidence:
        self._clear()
        return Evidence("Memory is empty.")


INSTRUCTIONS = (
    f"Tools that gather evidence about pictures, documents and recordings. Start with "
    f"{LoadImage.name}, which gives each picture an id. "
    " They work at full resolution, although the pictures that you are shown may be "
    "smaller. Boxes run from 0 to 1000 along each side."
)


class McpSession:
    """An MCP server for one client, whose tool calls share a working memory.

    Calls run on `runtime`'s event loop, which owns the tools' connections and the sandbox.
    """

    def __init__(
        self,
        tools: Sequence[Tool],
        memory: WorkingMemory,
        runtime: Runtime,
        folders: Sequence[Path],
    ) -> None:
        memory_tools = LoadImage(folders), ListMemory(), ClearMemory(self._clear)
        self._toolbox = Toolbox([*tools, *memory_tools])
        self._memory = memory
        self._runtime = runtime

    async def serve_stdio(self) -> None:
        server: Server[Any] = Server(
            "openvlharness",
            version=__version__,
            instructions=INSTRUCTIONS,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
        )
        async with stdio_server() as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())

    def _clear(self) -> None:
        self._memory = self._memory.empty_copy()

    async def _list_tools(self, *_: object) -> types.ListToolsResult:
        tools = [
            types.Tool(name=spec.name, description=spec.description, input_schema=spec.parameters)
            for spec in self._toolbox.specs(BoxFormat.XYXY).values()
        ]
        return types.ListToolsResult(tools=tools)

    async def _call_tool(
        self, request: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        call = ToolCall(str(request.request_id), params.name, params.arguments or {})
        context = Context(self._memory)  # a new trajectory for each call, to bound memory use
        task = asyncio.create_task(self._runtime.arun(self._run(call, context)))
        try:
            for tick in itertools.count(1):  # clients time out a call that reports no progress
                if (await asyncio.wait([task], timeout=PROGRESS_INTERVAL_SECONDS))[0]:
                    break
                message = _progress_message(context.trajectory)
                await request.session.report_progress(tick, message=message)
            return task.result()
        finally:
            task.cancel()

    async def _run(self, call: ToolCall, context: Context) -> types.CallToolResult:
        before = context.memory.environment_update(None)
        [result] = await self._toolbox.run([call], context)
        notes = [f"Note: {note.text}" for note in find_degradations(context.trajectory)]
        content = [_text_block(result.message.text)]
        content += await asyncio.to_thread(_image_blocks, result.message.image_parts)
        content += [] if result.error else map(_text_block, notes)
        if (after := context.memory.environment_update(None)) and after != before:
            content.append(_text_block(after))
        if result.error:
            return types.CallToolResult(content=content, is_error=True)
        # Some clients show the model only this, so it has the text too.
        structured = {"text": result.message.text, **_structured_result(context)}
        return types.CallToolResult(content=content, structured_content=structured)


def _structured_result(context: Context) -> Json:
    """Return a call's data, and each of its boxes in pixels and on the scale that tools take."""
    returned, images = (
        events_of_type(context.trajectory, ToolReturned)[-1],
        context.trajectory.images,
    )
    regions = [
        {
            "kind": layer.kind,
            "image_id": context.memory.images.handle_of(image),
            "label": label,
            "score": score,
            "box": BoxFormat.XYXY.from_pixels(box, image.size),
            "box_pixels": [round(side) for side in box],
        }
        for layer in returned.layers
        if (image := images.get(layer.image))
        for box, label, score in itertools.zip_longest(layer.boxes, layer.labels, layer.scores)
    ]
    return {"data": orjson.loads(to_json(returned.data)), "regions": regions[:MAX_REGIONS]}


def _text_block(text: str) -> types.ContentBlock:
    return types.TextContent(text=text)


def _image_blocks(parts: Sequence[ImagePart]) -> list[types.ContentBlock]:
    blocks: list[types.ContentBlock] = []
    for part in parts:
        share = MAX_RESULT_IMAGE_BYTES // len(parts)
        encoded = part.image.encoded(ImageLimits(max_side=MAX_RESULT_IMAGE_SIDE, max_bytes=share))
        blocks += [_text_block(part.caption)] if len(parts) > 1 else []
        blocks.append(types.ImageContent(data=encoded.base64.decode(), mime_type=encoded.mime))
    return blocks


def _progress_message(trajectory: Trajectory) -> str:
    latest = events_of_type(trajectory, ProgressUpdated)[-1:]
    if not latest or (progress := latest[0]).finished:
        return "Working"
    if progress.unit == "pages":
        return f"{progress.task}: {progress.done:,} done"
    size = f": {progress.done // MEGABYTE:,} of {progress.total // MEGABYTE:,} MB"
    return progress.task + (size if progress.total else "")
