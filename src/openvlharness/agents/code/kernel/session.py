"""One conversation's kernel."""

from __future__ import annotations

import asyncio
import builtins
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Self

from PIL import Image as PIL

from openvlharness.agents.code.kernel import manual, other_tools
from openvlharness.agents.code.kernel.calls import Calls
from openvlharness.agents.code.kernel.inputs import Group, Inputs
from openvlharness.agents.code.kernel.looks import ROLES, Looks
from openvlharness.agents.code.kernel.objects import Objects
from openvlharness.agents.code.kernel.outcome import Outcome, Shown
from openvlharness.agents.code.kernel.scenes import Scenes
from openvlharness.agents.code.kernel.settings import Ask, KernelSettings, Perception
from openvlharness.base.errors import ToolError
from openvlharness.base.text import Json, one_line, well_formed
from openvlharness.capabilities.toolbox import Toolbox
from openvlharness.context import Context
from openvlharness.media.decode import decode
from openvlharness.media.encode import file_bytes
from openvlharness.media.image import Image
from openvlharness.media.pixels import PixelCache
from openvlharness.media.video.clip import Video
from openvlharness.sandbox import HostCall, Kernel, Limits, Sandbox

GUEST = Path(__file__).parent / "guest"
MOST_IMAGES = 250  # for one cell
FRAME_READS = 100_000  # for one cell: every frame that crosses is a host call
HOST_SECONDS = 3600
ALWAYS = ("tools", "show", "ReturnAnswer", "Metadata")


class Session:
    """Nothing starts before the first cell, so the API text costs no process."""

    def __init__(
        self,
        sandbox: Sandbox,
        perception: Perception = Perception(),  # noqa: B008 (immutable)
        settings: KernelSettings = KernelSettings(),  # noqa: B008
        *,
        ask: Ask | None = None,
        toolbox: Toolbox | None = None,
    ) -> None:
        self._sandbox = sandbox
        self._perception = perception
        self._settings = settings
        self._ask = ask
        self._toolbox = toolbox or Toolbox()
        self._inputs = Inputs()
        self._calls = Calls(self._inputs)
        self._kernel: Kernel | None = None
        self._exits = AsyncExitStack()
        self._version = 0
        self._dropped: list[str] = []
        self._shown: list[Shown] = []
        self._room = 0

    def add(self, parts: Sequence[str | Image | Video], references: Sequence[Image] = ()) -> None:
        self._inputs.add(parts, references)
        self._version += 1

    @property
    def groups(self) -> list[Group]:
        return self._inputs.groups

    @property
    def references(self) -> list[Image]:
        return self._inputs.references.stills

    @property
    def reserved(self) -> list[str]:
        """The names that are restored if a cell assigns them."""
        return [*self._inputs.named(), *ALWAYS, *(["vlm"] if self._ask else []), *self._tools()]

    @property
    def callables(self) -> list[str]:
        return [
            "show",
            "ReturnAnswer",
            *(f"vlm.{kind}" for kind in ROLES if self._ask),
            *(f"tools.{tool}.{name}" for tool, names in self._tools().items() for name in names),
            *(f"tools.{function.name}" for function in self._others()),
        ]

    def sections(self) -> dict[str, str]:
        """The API text, with only what can run."""
        tools, others = self._tools(), self._others()
        return manual.sections(self._inputs, self._metadata(), tools, others, bool(self._ask))

    async def start(self) -> Kernel:
        if self._kernel is None:
            limits = Limits(
                seconds=self._settings.seconds,
                memory_bytes=self._settings.memory_bytes,
                host_calls=FRAME_READS,
                host_seconds=max(HOST_SECONDS, self._settings.seconds),
            )
            opening = self._sandbox.open(limits, self._host_calls(), GUEST)
            self._kernel = await self._exits.enter_async_context(opening)
        return self._kernel

    async def run(
        self,
        code: str,
        context: Context,
        calls_left: int | None = None,
        images_left: int | None = None,
    ) -> Outcome:
        """Run a cell, whose calls are recorded under `context`. Its failure is not an error."""
        kernel = await self.start()
        self._calls.begin(context, calls_left)
        self._shown = []
        self._room = MOST_IMAGES if images_left is None else min(images_left, MOST_IMAGES)
        return Outcome.of(await kernel.run(code), self._shown, self._calls.made)

    def drop(self, names: Iterable[str]) -> None:
        """Delete these variables before the next cell."""
        self._dropped += names

    async def close(self) -> None:
        await self._exits.aclose()
        self._calls.release_all()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _tools(self) -> dict[str, list[str]]:
        return manual.methods(self._perception, self._inputs)

    def _others(self) -> list[other_tools.Function]:
        return other_tools.functions(self._toolbox, self._tools(), self.reserved)

    def _metadata(self) -> Json:
        return self._inputs.metadata(self._settings.reconstruct_max_frames)

    def _host_calls(self) -> dict[str, HostCall]:
        calls, inputs, settings = self._calls, self._inputs, self._settings
        objects = Objects(calls, self._perception, settings.video_max_frames)
        scenes = Scenes(calls, self._perception, settings.reconstruct_max_frames)
        functions: list[HostCall] = [
            *(self._begin, self._show, self._tool, calls.release, Looks(calls, self._ask).vlm),
            *(inputs.pixels, inputs.size, inputs.seconds, inputs.frame_at),
            *(objects.segment_text, objects.segment_seed, objects.count),
            *(objects.track, objects.masks, scenes.max_views, scenes.reconstruct, scenes.map),
        ]
        return {function.__name__.lstrip("_"): function for function in functions}

    async def _begin(self, version: int) -> tuple[int, list[str], Json | None]:
        """The room for pictures, the names to delete, and the set-up if the kernel's is old."""
        dropped, self._dropped = self._dropped, []
        if version == self._version:
            return self._room, dropped, None
        if version < 0:  # a new process
            self._calls.release_all()
        others = self._others()
        unclaimed = [function.name for function in others if not hasattr(builtins, function.name)]
        setup = {
            "version": self._version,
            "inputs": self._inputs.described(),
            "metadata": self._metadata(),
            "tools": list(self._tools()),
            "others": [function.described() for function in others],
            "reserved": self.reserved,
            "bare": [*self.reserved, *unclaimed, "VisualFeedback"],
            "headroom": self._settings.memory_bytes // 8 + (64 << 20),
        }
        return self._room, dropped, setup

    async def _show(self, sent: object, label: str) -> None:
        if len(self._shown) >= self._room:
            raise ToolError("no more images can be shown")
        label = one_line(well_formed(label), 200)
        if isinstance(sent, PIL.Image):
            image = await asyncio.to_thread(_figure, sent, self._calls.context.memory.images.cache)
        else:
            (image,) = await self._calls.pictures([sent])
        self._shown.append(Shown(image, label))

    async def _tool(self, name: str, given: Json) -> Json:
        function = {function.name: function for function in self._others()}[name]
        return await other_tools.call(self._calls, self._toolbox, function, given)


def _figure(pixels: PIL.Image, cache: PixelCache) -> Image:
    """Held as a PNG, so that its pixels can leave the cache."""
    pixels.thumbnail((Limits.figure_side,) * 2)
    return decode(file_bytes(pixels.convert("RGB"), "PNG", compress_level=3), "figure", cache)
