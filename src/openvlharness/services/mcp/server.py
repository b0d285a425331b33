"""One client's session: a toolbox and one memory, spoken to in MCP."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from openvlharness.base.limits import MEGABYTE
from openvlharness.base.version import __version__
from openvlharness.capabilities.tool import Tool
from openvlharness.capabilities.toolbox import Toolbox
from openvlharness.context import Context
from openvlharness.media.encode import ImageLimits
from openvlharness.media.geometry import BoxFormat
from openvlharness.memory.store import Memory
from openvlharness.models.messages import Picture
from openvlharness.runtime import Runtime
from openvlharness.services.mcp.workspace import ClearMemory, ListMemory, LoadImage
from openvlharness.trajectory.events import Call, Progress
from openvlharness.trajectory.record import Trajectory, bodies, degradations

INSTRUCTIONS = (
    f"Tools that gather evidence about pictures. Start with {LoadImage.name}, which gives a "
    "picture an id. They work at full resolution, although the pictures that you are shown may be "
    "smaller. Boxes run from 0 to 1000 along each side."
)
RESULT_IMAGE_BYTES = 700_000  # for all of a result's pictures: some clients refuse over 1 MB
RESULT_IMAGE_SIDE = 1568
PROGRESS_SECONDS = 2.0


class Session:
    """Calls run on `runtime`'s loop, where the tools' connections and the sandbox live."""

    def __init__(
        self, tools: Sequence[Tool], memory: Memory, runtime: Runtime, folders: Sequence[Path]
    ) -> None:
        own = LoadImage(folders), ListMemory(), ClearMemory(self._clear)
        self._toolbox = Toolbox([*tools, *own])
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
        self._memory = self._memory.blank()

    async def _list_tools(self, *_: object) -> types.ListToolsResult:
        tools = [
            types.Tool(name=spec.name, description=spec.description, input_schema=spec.parameters)
            for spec in self._toolbox.specs(BoxFormat.XYXY).values()
        ]
        return types.ListToolsResult(tools=tools)

    async def _call_tool(
        self, request: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        call = Call(str(request.request_id), params.name, params.arguments or {})
        context = Context(self._memory)  # a record for each call, or a long session's would pile up
        work = asyncio.create_task(self._runtime.arun(self._run(call, context)))
        try:
            for beat in itertools.count(1):  # clients give up on a call that stays silent
                if (await asyncio.wait([work], timeout=PROGRESS_SECONDS))[0]:
                    break
                await request.session.report_progress(beat, message=_doing(context.trajectory))
            return work.result()
        finally:
            work.cancel()

    async def _run(self, call: Call, context: Context) -> types.CallToolResult:
        before = context.memory.update(None)
        [result] = await self._toolbox.run([call], context)
        notes = [f"Note: {note.text}" for note in degradations(context.trajectory)]
        content = [_text(result.message.text)]
        content += await asyncio.to_thread(_pictures, result.message.pictures)
        content += [] if result.error else map(_text, notes)
        if (after := context.memory.update(None)) and after != before:
            content.append(_text(after))
        return types.CallToolResult(content=content, is_error=result.error is not None)


def _text(text: str) -> types.ContentBlock:
    return types.TextContent(text=text)


def _pictures(pictures: Sequence[Picture]) -> list[types.ContentBlock]:
    limits = ImageLimits(max_side=RESULT_IMAGE_SIDE)
    blocks: list[types.ContentBlock] = []
    for picture in pictures:
        share = replace(limits, max_bytes=RESULT_IMAGE_BYTES // len(pictures))
        encoded = picture.image.encoded(share)
        blocks += [_text(picture.caption)] if len(pictures) > 1 else []
        blocks.append(types.ImageContent(data=encoded.base64.decode(), mime_type=encoded.mime))
    return blocks


def _doing(trajectory: Trajectory) -> str:
    latest = bodies(trajectory, Progress)[-1:]
    if not latest or (progress := latest[0]).finished:
        return "Working"
    size = f": {progress.done // MEGABYTE:,} of {progress.total // MEGABYTE:,} MB"
    return progress.task + (size if progress.total else "")
