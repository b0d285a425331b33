"""The frame view tool, which shows a video at chosen moments."""

from __future__ import annotations

import asyncio
from pathlib import PurePath

from pydantic import Field

from openvlharness.base.errors import ToolError
from openvlharness.context import Context
from openvlharness.memory import WorkingMemory
from openvlharness.tools.base import Arguments, Capability, Evidence

MAX_VIEWED_FRAMES = 16


class FrameViewTool(Capability):
    """See a video's frames at the given moments, to look closer around an event. Other tools
    work on those frames."""

    name = "Frame_View_Tool"

    class Args(Arguments):
        seconds: list[float] = Field(min_length=1, max_length=MAX_VIEWED_FRAMES)
        file: str | None = None
        """The file's name, if there are several."""

    def applies_to(self, memory: WorkingMemory) -> bool:
        return any(video.has_pictures and video.duration for video in memory.recordings)

    async def run(self, args: Args, context: Context) -> Evidence:
        video = context.memory.recording(args.file)
        if not (video.has_pictures and video.duration):
            raise ToolError(f"{PurePath(video.name).name} has no timed pictures")
        if not all(0 <= moment <= video.duration for moment in args.seconds):
            raise ToolError(f"the video runs from 0 to {video.duration:.1f} s")
        frames = video.get_frames(dict.fromkeys(map(video.index_at, args.seconds)))
        await asyncio.to_thread(frames[0].pixels)
        times = ", ".join(f"{frame.origin.seconds:g}" for frame in frames)
        return Evidence(f"The frames at {times} s, in that order.", images=frames)
