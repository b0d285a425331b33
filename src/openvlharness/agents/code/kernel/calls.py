"""The host's side of a cell's tool calls: limiting and recording them, `vlm`, and toolbox tools."""

from __future__ import annotations

import itertools
import keyword
import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import orjson
from PIL import Image as PIL

from openvlharness.agents.code.kernel.inputs import GENERATED_GROUP, KernelInputs
from openvlharness.base.errors import RejectedError, ToolError
from openvlharness.base.files import load_prompt
from openvlharness.base.text import Json, is_web_url, replace_surrogates
from openvlharness.context import Context
from openvlharness.media.geometry import BoxFormat
from openvlharness.media.image import Image
from openvlharness.models.types import ChatMessage, ImagePart, ToolSpec
from openvlharness.tools.base import Evidence, InternalTool, Toolbox, ToolCallResult
from openvlharness.trajectory.events import ToolCall, ToolReturned

T = TypeVar("T")
KERNEL_IMAGE_SOURCE = "kernel"
VlmRole = Literal["vlm", "vlm_grounding"]
AskVlm = Callable[[VlmRole, tuple[ChatMessage, ...], Context], Awaitable[str]]
VLM_ROLES: dict[str, VlmRole] = {"locate": "vlm_grounding", "ask_with_thinking": "vlm"}
MAX_VLM_IMAGES = 64
SHORT_NAMES = {
    "OCR_Tool": "OCR",
    "Document_Search_Tool": "SearchDocuments",
    "Text_Search_Tool": "TextSearch",
    "Image_Search_Tool": "ImageSearch",
    "Webpage_Visit_Tool": "VisitPage",
}
# The kernel API that replaces each of these tools. An empty name means that plain Python does.
KERNEL_EQUIVALENTS = {
    "Zoom_In_Tool": "",
    "Python_Coding_Agent_Tool": "",
    "Visual_Grounding_Tool": "SAM3",
    "Camera_Trajectory_Tool": "Reconstruct",
    "Depth_Estimation_Tool": "Reconstruct",
}
IMAGE_PARAMETERS = {"image_id": "image", "image_ids": "images"}


class CellCalls:
    """Counts, limits and records the running cell's tool calls, and stores their large results."""

    def __init__(self, inputs: KernelInputs) -> None:
        self.inputs = inputs
        self._results: dict[int, object] = {}
        self._numbers = itertools.count(1)
        self.begin(Context(), None)

    def begin(self, context: Context, max_calls: int | None) -> None:
        self.context = context
        self.call_count = 0
        self._max_calls = max_calls

    async def resolve_images(self, references: Iterable[object]) -> list[Image]:
        return await self.inputs.resolve_images(list(references), self.context.memory.images.cache)

    async def run(
        self, toolbox: Toolbox, name: str, args: Json, counted: bool = True
    ) -> ToolCallResult:
        if counted and self._max_calls is not None and self.call_count >= self._max_calls:
            raise ToolError("no tool calls are left: answer from the evidence that you have")
        self.call_count += counted
        call = ToolCall(f"kernel_{len(self.context.trajectory)}", name, args)
        (result,) = await toolbox.run([call], self.context)
        if result.error:
            raise ToolError(f"{name} failed: {result.error.message}")
        return result

    async def run_internal(
        self,
        name: str,
        args: Json,
        work: Callable[[Context], Awaitable[tuple[T, Evidence]]],
        counted: bool = True,
    ) -> T:
        """Run `work` as a recorded tool call, and return its value.

        `work` returns the value for the cell and the evidence for the trajectory.
        """
        values = []

        async def run(context: Context) -> Evidence:
            value, evidence = await work(context)
            values.append(value)
            return evidence

        await self.run(Toolbox([InternalTool(name, run)]), name, args, counted)
        return values[0]

    def register_image(self, image: Image) -> str:
        """Add an image to the trajectory if it is new, and return its handle or else its name."""
        handle = self.context.memory.images.handle_of(image) or ""
        if image.id not in self.context.trajectory.images:
            self.context.record_image(image, handle, KERNEL_IMAGE_SOURCE)
        return handle or image.name

    def store_result(self, result: object) -> int:
        """Keep a large result in the host until the kernel releases it, and return its id."""
        self._results[number := next(self._numbers)] = result
        return number

    def get_result(self, number: int, kind: type[T]) -> T:
        if not isinstance(result := self._results[number], kind):
            raise TypeError("a result of another kind")
        return result

    async def release(self, number: int) -> None:
        self._results.pop(number, None)

    def release_all(self) -> None:
        self._results.clear()


@dataclass(frozen=True)
class VlmHost:
    """The host's side of a cell's `vlm`: a model call that sees only some images and a question."""

    calls: CellCalls
    ask: AskVlm | None

    async def vlm(self, kind: str, references: Sequence[object], question: str) -> str:
        """Ask the model about images for a cell. A failure is returned as `[VLM Error]` text."""
        if (ask := self.ask) is None:
            raise ToolError("vlm is not available here")
        role, question = VLM_ROLES[kind], replace_surrogates(question)
        images = await self.calls.resolve_images(references[:MAX_VLM_IMAGES])
        image_parts = [
            ImagePart(image, caption=f"Image {number}:" if len(images) > 1 else "")
            for number, image in enumerate(images, 1)
        ]
        messages = (
            ChatMessage("system", (load_prompt(__package__, kind),)),
            ChatMessage("user", (*image_parts, question), purpose="question"),
        )

        async def work(context: Context) -> tuple[str, Evidence]:
            try:
                reply = (await ask(role, messages, context)).strip()
            except RejectedError as error:
                raise ToolError(str(error)) from error
            if not reply:
                raise ToolError("the model's reply was empty")
            return reply, Evidence(reply)

        args = {"images": list(map(self.calls.register_image, images)), "question": question}
        calls_before = self.calls.call_count
        try:
            return await self.calls.run_internal(f"vlm.{kind}", args, work)
        except ToolError as error:
            if self.calls.call_count == calls_before:  # over the limit: raising ends a loop
                raise
            return f"[VLM Error] {error}"


@dataclass(frozen=True)
class ToolFunction:
    """A toolbox tool as a Python function that cells can call."""

    name: str
    spec: ToolSpec
    parameters: dict[str, str]
    """Maps the parameter names that a cell uses to the tool's own, the required ones first."""

    def to_dict(self) -> Json:
        description = self.spec.description
        return {"name": self.name, "parameters": list(self.parameters), "description": description}


def tool_functions(
    toolbox: Toolbox, offered: Collection[str], reserved: Collection[str]
) -> list[ToolFunction]:
    """Expose a toolbox's tools as cell functions, except those that the `offered` API replaces."""
    functions: dict[str, ToolFunction] = {}
    for spec in toolbox.specs(BoxFormat.XYXY).values():
        if KERNEL_EQUIVALENTS.get(spec.name) in ("", *offered):
            continue
        name = _to_identifier(SHORT_NAMES.get(spec.name, spec.name))
        while name in functions or name in reserved:
            name += "_"
        properties = spec.parameters.get("properties", {})
        required = spec.parameters.get("required", ())
        parameters = {}
        for key in sorted(properties, key=lambda key: key not in (*required, *IMAGE_PARAMETERS)):
            alias = IMAGE_PARAMETERS.get(key, _to_identifier(key))
            parameters[key if alias in properties else alias] = key
        functions[name] = ToolFunction(name, spec, parameters)
    return list(functions.values())


async def call_tool_function(
    calls: CellCalls, toolbox: Toolbox, function: ToolFunction, arguments: Json
) -> Json:
    """Run a toolbox tool for a cell, and return its text, data, boxes and images."""
    args = {
        function.parameters.get(k, k): await _images_to_handles(calls, v)
        for k, v in arguments.items()
    }
    for key in {*IMAGE_PARAMETERS, *toolbox.image_parameters(function.spec.name)} & args.keys():
        # A URL would let a cell exfiltrate data, even with the web tools off.
        values = args[key] if isinstance(args[key], list) else [args[key]]
        if any(is_web_url(str(value)) for value in values):
            raise ToolError(f"{function.name}() takes a picture, not an address")
    trajectory, before = calls.context.trajectory, len(calls.context.trajectory)
    result = await calls.run(toolbox, function.spec.name, orjson.loads(orjson.dumps(args)))
    events = trajectory.since(before, calls.context.member)
    returned = next(
        e.body for e in events if isinstance(e.body, ToolReturned) and e.parent == events[0].id
    )
    generated, images = calls.inputs.generated.images, [p.image for p in result.message.image_parts]
    generated += images
    return {
        "text": result.message.text,
        "data": orjson.loads(orjson.dumps(returned.data, str, orjson.OPT_SERIALIZE_NUMPY)),
        "boxes": [box for layer in returned.layers for box in layer.boxes],
        "labels": [label for layer in returned.layers for label in layer.labels],
        "images": [
            (GENERATED_GROUP, index, generated[index].size)
            for index in range(len(generated) - len(images), len(generated))
        ],
    }


async def _images_to_handles(calls: CellCalls, value: object) -> Any:
    """Replace each image in a cell's arguments with its handle in working memory."""
    match value:
        case tuple() | PIL.Image():
            (image,) = await calls.resolve_images([value])
            handle = calls.context.memory.images.add(image, KERNEL_IMAGE_SOURCE)
            calls.register_image(image)
            return handle
        case list():
            return [await _images_to_handles(calls, item) for item in value]
        case dict():
            return {key: await _images_to_handles(calls, item) for key, item in value.items()}
    return value


def _to_identifier(name: str) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", name)
    return f"{name}_" if keyword.iskeyword(name) else name
