"""The code strategy's kernel session: a sandbox kernel with a question's inputs and tools."""

from __future__ import annotations

import asyncio
import builtins
import json
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from PIL import Image as PIL

from openvlharness.agents.code.kernel import api_reference
from openvlharness.agents.code.kernel.calls import (
    VLM_ROLES,
    AskVlm,
    CellCalls,
    ToolFunction,
    VlmHost,
    call_tool_function,
    tool_functions,
)
from openvlharness.agents.code.kernel.guest.start import MAX_REPORTED_VARIABLES, MAX_STDERR_CHARS
from openvlharness.agents.code.kernel.inputs import KernelInputs
from openvlharness.agents.code.kernel.perception import ReconstructionHost, SegmentationHost
from openvlharness.agents.code.settings import CodeSection
from openvlharness.backends.protocols import SpatialBackends
from openvlharness.base.errors import MEGABYTE, ToolError
from openvlharness.base.text import Json, one_line, replace_surrogates
from openvlharness.context import Context
from openvlharness.media.decode import decode_image
from openvlharness.media.image import Image, save_to_bytes
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.video import Video
from openvlharness.sandbox.kernel import CellError, CellResult, HostCall, Sandbox, SandboxKernel
from openvlharness.sandbox.process import SandboxLimits
from openvlharness.tools.base import Toolbox
from openvlharness.tools.box_editing import BoxEditingTool
from openvlharness.tools.frame_view import FrameViewTool
from openvlharness.tools.page_view import PageViewTool

GUEST_DIR = Path(__file__).parent / "guest"
MAX_IMAGES_PER_CELL = 250
MAX_HOST_CALLS = 100_000  # for one cell; fetching a frame's pixels is a host call
MAX_HOST_SECONDS = 3600
CORE_NAMES = ("tools", "show", "ReturnAnswer", "Metadata")


@dataclass(frozen=True)
class VariableSummary:
    """The type and size, but never the value, of a variable that a cell created or changed."""

    name: str
    summary: str
    megabytes: float
    new: bool


@dataclass(frozen=True)
class ShownImage:
    """An image that a cell passed to `show`, with its label."""

    image: Image
    label: str


@dataclass(frozen=True, kw_only=True)
class CellOutcome:
    """The output, variables, images and answer that a cell produced, even if it failed."""

    stdout: str = ""
    stdout_length: int = 0
    """The length of `stdout` before its middle was truncated."""
    stderr: str = ""
    error: CellError | None = None
    variables: tuple[VariableSummary, ...] = ()
    shown: tuple[ShownImage, ...] = ()
    not_shown: int = 0
    """The number of images that were dropped because of the limit on shown images."""
    answer: str | None = None
    """What the cell passed to `ReturnAnswer`: text as it is, and any other value as JSON."""
    tool_calls: int = 0
    restarted: bool = False
    """Whether the variables of earlier cells are gone. The inputs and the API always remain."""
    seconds: float = 0.0

    @classmethod
    def from_result(
        cls, result: CellResult, shown: Sequence[ShownImage], tool_calls: int
    ) -> CellOutcome:
        """Combine the sandbox's result with the kernel extension's report, if that is valid."""
        outcome = cls(
            stdout=result.output,
            stdout_length=result.output_length,
            error=result.error,
            shown=tuple(shown),
            tool_calls=tool_calls,
            restarted=result.restarted,
            seconds=result.seconds,
        )
        report: Any = result.extension_report
        try:
            rows = report["variables"][:MAX_REPORTED_VARIABLES]
            return replace(
                outcome,
                stderr=replace_surrogates(report["stderr"][:MAX_STDERR_CHARS]),
                variables=tuple(_parse_variable(*row) for row in rows),
                not_shown=int(report["not_shown"]),
                answer=_parse_submission(report["answer"]),
            )
        except Exception:
            return outcome  # a kernel that died made no report, and a cell can forge one

    @property
    def new_names(self) -> list[str]:
        return [variable.name for variable in self.variables if variable.new]


def _parse_variable(name: str, summary: str, megabytes: float, new: bool) -> VariableSummary:
    name, summary = (one_line(replace_surrogates(text)) for text in (name, summary))
    return VariableSummary(name, summary, float(megabytes), bool(new))


def _parse_submission(answer_json: str | None) -> str | None:
    if answer_json is None:
        return None
    if not isinstance(answer := json.loads(answer_json), str):
        answer = json.dumps(answer, ensure_ascii=False, allow_nan=False)
    return replace_surrogates(answer)


class KernelSession:
    """A sandbox kernel with the API, input images and tools that the code agent's cells use.

    The process starts at the first cell, so describing the API to the model needs no process.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        perception: SpatialBackends,
        settings: CodeSection,
        *,
        ask: AskVlm | None = None,
        toolbox: Toolbox | None = None,
    ) -> None:
        self._sandbox = sandbox
        self._perception = perception
        self._settings = settings
        self._ask = ask
        # Cells edit boxes and show pages through the kernel's own API.
        self._toolbox = (toolbox or Toolbox()).without(
            (BoxEditingTool.name, FrameViewTool.name, PageViewTool.name)
        )
        self.inputs = KernelInputs()
        self._calls = CellCalls(self.inputs)
        self._kernel: SandboxKernel | None = None
        self._exit_stack = AsyncExitStack()
        self._version = 0
        self._dropped: list[str] = []
        self._shown: list[ShownImage] = []
        self._images_left = 0

    def add(self, parts: Sequence[str | Image | Video], references: Sequence[Image] = ()) -> None:
        self.inputs.add(parts, references)
        self._version += 1

    @property
    def reserved_names(self) -> list[str]:
        """The API's global names, which are restored if a cell assigns to them."""
        vlm = ["vlm"] if self._ask else []
        return [*self.inputs.group_numbers(), *CORE_NAMES, *vlm, *self._tools()]

    @property
    def callables(self) -> list[str]:
        """The dotted names of all functions that a ReAct tool call may name."""
        return [
            "show",
            "ReturnAnswer",
            *(f"vlm.{kind}" for kind in VLM_ROLES if self._ask),
            *(f"tools.{tool}.{name}" for tool, names in self._tools().items() for name in names),
            *(f"tools.{function.name}" for function in self._tool_functions()),
        ]

    def sections(self) -> dict[str, str]:
        """The prompt sections that describe the kernel's API, limited to the tools that can run."""
        tools, functions, has_vlm = self._tools(), self._tool_functions(), bool(self._ask)
        return api_reference.api_sections(self.inputs, self._metadata(), tools, functions, has_vlm)

    async def start(self) -> SandboxKernel:
        if self._kernel is None:
            limits = SandboxLimits(
                seconds=self._settings.cell_seconds,
                memory_bytes=self._settings.memory_megabytes * MEGABYTE,
                host_calls=MAX_HOST_CALLS,
                host_seconds=max(MAX_HOST_SECONDS, self._settings.cell_seconds),
            )
            opening = self._sandbox.open(limits, self._host_calls(), GUEST_DIR)
            self._kernel = await self._exit_stack.enter_async_context(opening)
        return self._kernel

    async def run(
        self,
        code: str,
        context: Context,
        calls_left: int | None = None,
        images_left: int | None = None,
    ) -> CellOutcome:
        """Run a cell and record its tool calls under `context`.

        A failure is returned, not raised.
        """
        kernel = await self.start()
        self._calls.begin(context, calls_left)
        self._shown = []
        self._images_left = MAX_IMAGES_PER_CELL
        if images_left is not None:
            self._images_left = min(images_left, MAX_IMAGES_PER_CELL)
        return CellOutcome.from_result(await kernel.run(code), self._shown, self._calls.call_count)

    def drop_variables(self, names: Iterable[str]) -> None:
        """Schedule variables for deletion before the next cell."""
        self._dropped += names

    async def close(self) -> None:
        await self._exit_stack.aclose()
        self._calls.release_all()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _tools(self) -> dict[str, list[str]]:
        return api_reference.available_methods(self._perception, self.inputs)

    def _tool_functions(self) -> list[ToolFunction]:
        return tool_functions(self._toolbox, self._tools(), self.reserved_names)

    def _metadata(self) -> Json:
        return self.inputs.metadata(self._perception.max_views)

    def _host_calls(self) -> dict[str, HostCall]:
        """The functions that the kernel can call in this process, by name."""
        calls, inputs, backends = self._calls, self.inputs, self._perception
        objects = SegmentationHost(calls, backends)
        scenes = ReconstructionHost(calls, backends)
        functions: list[HostCall] = [
            *(self._begin, self._show, self._tool, calls.release, VlmHost(calls, self._ask).vlm),
            *(inputs.pixels, inputs.size, inputs.seconds, inputs.frame_at),
            *(objects.segment_text, objects.segment_seed, objects.segment_examples, objects.count),
            *(objects.track, objects.masks, scenes.max_views, scenes.reconstruct, scenes.map),
        ]
        return {function.__name__.lstrip("_"): function for function in functions}

    async def _begin(self, version: int) -> tuple[int, list[str], Json | None]:
        """Answer the host call that the kernel makes before each cell.

        Returns the number of images that the cell may show, the variables to delete, and the API's
        setup if the kernel's `version` of it is outdated.
        """
        dropped, self._dropped = self._dropped, []
        if version == self._version:
            return self._images_left, dropped, None
        if version < 0:  # a new process
            self._calls.release_all()
        functions = self._tool_functions()
        non_builtins = [each.name for each in functions if not hasattr(builtins, each.name)]
        setup = {
            "version": self._version,
            "inputs": self.inputs.to_dict(),
            "metadata": self._metadata(),
            "tools": list(self._tools()),
            "others": [function.to_dict() for function in functions],
            "reserved": self.reserved_names,
            "bare": [*self.reserved_names, *non_builtins, "VisualFeedback"],
            "headroom": self._settings.memory_megabytes * MEGABYTE // 8 + (64 << 20),
        }
        return self._images_left, dropped, setup

    async def _show(self, figure: object, label: str) -> None:
        if len(self._shown) >= self._images_left:
            raise ToolError("no more images can be shown")
        label = one_line(replace_surrogates(label), 200)
        if isinstance(figure, PIL.Image):
            cache = self._calls.context.memory.images.cache
            image = await asyncio.to_thread(_figure_to_image, figure, cache)
        else:
            (image,) = await self._calls.resolve_images([figure])
        self._shown.append(ShownImage(image, label))

    async def _tool(self, name: str, arguments: Json) -> Json:
        function = {function.name: function for function in self._tool_functions()}[name]
        return await call_tool_function(self._calls, self._toolbox, function, arguments)


def _figure_to_image(pixels: PIL.Image, cache: PixelCache) -> Image:
    """Store a cell's figure as a PNG-backed image, so that the cache can evict its pixels."""
    pixels.thumbnail((SandboxLimits.figure_side,) * 2)
    png = save_to_bytes(pixels.convert("RGB"), "PNG", compress_level=3)
    return decode_image(png, "figure", cache)
