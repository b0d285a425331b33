"""The tool protocol and its result type, argument validation, and the toolbox that runs a turn's
calls concurrently and records them.
"""

from __future__ import annotations

import asyncio
import inspect
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import (
    Annotated,
    Any,
    ClassVar,
    Protocol,
    TypeVar,
    get_args,
    get_origin,
    runtime_checkable,
)

import orjson
import pydantic
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from openvlharness.base.errors import ConfigError, InputError, OvlError, ToolError
from openvlharness.base.schemas import format_schema_errors, format_validation_errors
from openvlharness.base.text import Json, did_you_mean, one_line, replace_surrogates
from openvlharness.context import Context
from openvlharness.media.decode import image_from_pil
from openvlharness.media.geometry import BoxFormat
from openvlharness.media.image import Image
from openvlharness.memory import ToolValue
from openvlharness.models.types import ChatMessage, ImagePart, ToolSpec
from openvlharness.trajectory.events import (
    EvidenceLayer,
    ToolCall,
    ToolCalled,
    ToolFailure,
    ToolReturned,
)

BOX_FORMAT_PLACEHOLDER = "{box_format}"
"""In a description, this stands for the way that the current model writes boxes."""


class _ImageHandleStr(str):
    """Marks the arguments whose images are fetched before the tool runs."""


ImageHandle = Annotated[
    str,
    pydantic.AfterValidator(_ImageHandleStr),
    pydantic.Field(description="An image id from the Environment Update, such as input_image_1."),
]


@dataclass(frozen=True)
class Evidence:
    """A tool's result.

    The model reads `text` and sees `images`. `values` are stored for code, under these names or
    numbered ones. For the record: a one-line `summary`, `layers` to draw and `data` as JSON. With
    `links`, the web addresses in `text` become handles.
    """

    text: str
    images: Sequence[Image] = ()
    values: Mapping[str, ToolValue] = field(default_factory=dict)
    summary: str = ""
    layers: Sequence[EvidenceLayer] = ()
    data: Json = field(default_factory=dict)
    links: bool = False


@runtime_checkable
class Tool(Protocol):
    """`run` gets arguments that satisfy `schema`, and raises `ToolError` to explain a failure."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def schema(self) -> Json: ...

    async def run(self, args: Any, context: Context) -> Evidence: ...


class Arguments(pydantic.BaseModel):
    """A capability's arguments. The docstring under a field is its description."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    def image_handles(self) -> list[str]:
        values = (value if isinstance(value, list | tuple) else [value] for _, value in self)
        return [item for items in values for item in items if isinstance(item, _ImageHandleStr)]


class Capability(ABC):
    """A tool whose description is its docstring, and whose schema comes from its `Args`."""

    name: ClassVar[str]
    Args: ClassVar[type[Arguments]] = Arguments
    reads_results: ClassVar[bool] = False  # if so, it waits for the other calls of its turn

    @property
    def description(self) -> str:
        return " ".join((inspect.getdoc(type(self)) or "").split())

    @property
    def schema(self) -> Json:
        schema = self.Args.model_json_schema(schema_generator=_CompactJsonSchema)
        return {key: value for key, value in schema.items() if key not in ("title", "description")}

    @abstractmethod
    async def run(self, args: Any, context: Context) -> Evidence: ...


@dataclass(frozen=True)
class InternalTool:
    """The harness's own piece of work in the shape of a tool, so that it is recorded like one."""

    name: str
    work: Callable[[Context], Awaitable[Evidence]]
    description: str = ""
    schema: Json = field(default_factory=dict)

    async def run(self, args: Any, context: Context) -> Evidence:
        return await self.work(context)


class _CompactJsonSchema(GenerateJsonSchema):
    """Without titles and null alternatives, which cost tokens and which some servers refuse."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        return {k: v for k, v in super().default_schema(schema).items() if v is not None}


async def validate_arguments(
    tool: Tool, spec: ToolSpec, raw_arguments: Json, context: Context
) -> Any:
    """A capability's `Args`, with their images fetched, or any other tool's dictionary."""
    properties = spec.parameters.get("properties", {})
    arguments = {
        key: _parse_nested_json(value, properties.get(key))
        for key, value in raw_arguments.items()
        if value is not None or key in spec.parameters.get("required", ())  # null means left out
    }
    if not isinstance(tool, Capability):
        if problems := format_schema_errors(spec.parameters, arguments):
            raise _invalid_arguments_error(problems, spec)
        return arguments
    if "image_id" in spec.parameters.get("required", ()) and not arguments.get("image_id"):
        arguments["image_id"] = ""  # the only input, even where the published schema insists
    try:
        args = tool.Args.model_validate(arguments)
    except pydantic.ValidationError as error:
        raise _invalid_arguments_error(format_validation_errors(error), spec) from None
    for handle in args.image_handles():
        entry = await context.memory.images.resolve(handle)
        if entry.image is not None and entry.image.id not in context.trajectory.images:
            context.record_image(entry.image, entry.handle, entry.source)
    return args


def _parse_nested_json(value: object, schema: object) -> object:
    """Many models write a list or an object as a string that holds its JSON."""
    structured = isinstance(schema, dict) and schema.get("type") in ("array", "object")
    try:
        return orjson.loads(value) if structured and isinstance(value, str) else value
    except orjson.JSONDecodeError:
        return value


def _invalid_arguments_error(problems: str, spec: ToolSpec) -> ToolError:
    takes = ", ".join(spec.parameters.get("properties", ())) or "no arguments"
    return ToolError(f"{problems}. {spec.name} takes: {takes}.", "invalid_tool_arguments")


V = TypeVar("V")
VALUE_TYPES = tuple(get_origin(kind) or kind for kind in get_args(ToolValue))
MAX_CONCURRENT_CALLS = 16


@dataclass(frozen=True)
class ToolCallResult:
    """A finished call. `message` is what the model gets, and `values` what was found."""

    message: ChatMessage
    error: ToolFailure | None = None
    values: tuple[ToolValue, ...] = ()

    def value(self, kind: type[V]) -> V | None:
        return next((value for value in self.values if isinstance(value, kind)), None)


@dataclass
class _RunningCall:
    call: ToolCall
    context: Context
    outcome: Evidence | ToolFailure = field(init=False)
    seconds: float = 0.0


class Toolbox:
    """With `parallel` off, a turn of several calls runs none of them, as in the paper."""

    def __init__(self, tools: Iterable[Tool] = (), *, parallel: bool = True) -> None:
        self._tools: dict[str, Tool] = {}
        for tool in sorted(tools, key=lambda tool: tool.name):
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise ConfigError(f"two tools are named {tool.name}; rename one")
        self.parallel = parallel
        self._specs: dict[BoxFormat, dict[str, ToolSpec]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._tools

    def __len__(self) -> int:
        return len(self._tools)

    def with_tools(self, tools: Iterable[Tool], *, parallel: bool = False) -> Toolbox:
        return Toolbox([*self._tools.values(), *tools], parallel=parallel or self.parallel)

    def specs(self, box_format: BoxFormat) -> dict[str, ToolSpec]:
        if box_format not in self._specs:
            self._specs[box_format] = {
                name: _tool_spec(tool, box_format) for name, tool in self._tools.items()
            }
        return self._specs[box_format]

    async def run(self, calls: Sequence[ToolCall], context: Context) -> list[ToolCallResult]:
        """One result for each call. Handles are given in call order, whichever ends first."""
        running = [_RunningCall(call, context.begin_event(ToolCalled(call))) for call in calls]
        results: dict[int, ToolCallResult] = {}
        slots = asyncio.Semaphore(MAX_CONCURRENT_CALLS)
        for readers in (False, True):
            async with asyncio.TaskGroup() as group:
                tasks = {
                    index: group.create_task(self._run_call(item, len(calls), slots))
                    for index, item in enumerate(running)
                    if getattr(self._tools.get(item.call.name), "reads_results", False) == readers
                }
                for index, task in tasks.items():
                    await task
                    results[index] = _record_result(running[index])
        return [results[index] for index in range(len(calls))]

    async def _run_call(self, item: _RunningCall, together: int, slots: asyncio.Semaphore) -> None:
        started, context = time.monotonic(), item.context
        try:
            async with asyncio.timeout(context.budget.tool_seconds_left) as deadline, slots:
                item.outcome = await self._call(item.call, together, context)
        except ToolError as error:
            item.outcome = ToolFailure(error.code, str(error), error.details)
        except InputError as error:
            item.outcome = ToolFailure("tool_execution_error", str(error))
        except (Exception, SystemExit) as error:  # an outage or a bug: we go on, but it shows
            cause = str(error) if isinstance(error, OvlError) else one_line(repr(error))
            if deadline.expired():
                cause = "the question's time ran out"
            logging.getLogger(__name__).debug("%s failed", item.call.name, exc_info=True)
            context.degrade("tool_unavailable", f"{item.call.name} failed: {cause}")
            message = f"{cause}. This says nothing about the answer."
            item.outcome = ToolFailure("tool_execution_error", message)
        item.seconds = time.monotonic() - started

    async def _call(self, call: ToolCall, together: int, context: Context) -> Evidence:
        if together > 1 and not self.parallel:
            raise ToolError("make one call in a turn", "multiple_tool_calls_not_allowed")
        if call.problem:
            raise ToolError(f"{call.problem}. Call it again.", call.problem_code)
        if (tool := self._tools.get(call.name)) is None:
            hint = did_you_mean(call.name, self._tools)
            raise ToolError(f"there is no tool {call.name}; {hint}", "tool_not_found")
        args: object = dict(call.arguments)
        if not getattr(tool, "unchecked", False):  # a data set's schema need not be a valid one
            spec = self.specs(context.box_format)[call.name]
            args = await validate_arguments(tool, spec, call.arguments, context)
        return await _normalize_evidence(await tool.run(args, context), context)


async def _normalize_evidence(evidence: object, context: Context) -> Evidence:
    """What an outside tool returned, with Pillow images and bare values taken in."""
    if not (isinstance(evidence, Evidence) and isinstance(evidence.text, str)):
        raise TypeError("run() must return Evidence, whose text is a string")
    cache = context.memory.images.cache
    images = [
        image
        if isinstance(image, Image)
        else await asyncio.to_thread(image_from_pil, image, "figure", cache)
        for image in evidence.images
    ]
    values = {
        str(name): value if isinstance(value, VALUE_TYPES) else {"value": value}
        for name, value in evidence.values.items()
    }
    return replace(evidence, images=images, values=values)


def _tool_spec(tool: Tool, boxes: BoxFormat) -> ToolSpec:
    written = orjson.dumps([tool.description, tool.schema]).decode()
    return ToolSpec(
        tool.name, *orjson.loads(written.replace(BOX_FORMAT_PLACEHOLDER, boxes.description))
    )


def _record_result(item: _RunningCall) -> ToolCallResult:
    """A failed call leaves nothing in memory."""
    call, context, evidence, memory = item.call, item.context, item.outcome, item.context.memory
    if isinstance(evidence, ToolFailure):
        failure = replace(evidence, message=replace_surrogates(evidence.message))
        text = f"{failure.code}: {failure.message}"
        context.record(ToolReturned(text, item.seconds, error=failure))
        return ToolCallResult(ChatMessage("tool", (text,), call_id=call.id), failure)

    source, pictures = f"tool_output:{call.name}", []
    for image in evidence.images:
        handle = memory.images.add(image, source)
        context.record_image(image, handle, source)
        pictures.append(ImagePart(image, handle, f"{handle}:"))
    names = [
        memory.values.add(name, value, call.name, call.arguments)
        for name, value in evidence.values.items()
        if memory.settings.values
    ]
    lines = [replace_surrogates(evidence.text)]
    if evidence.links and memory.settings.urls:
        lines = [memory.urls.replace_with_handles(lines[0], source)]
    if pictures:
        lines.append(f"Attached: {', '.join(picture.handle for picture in pictures)}")
    text = "\n".join(lines).strip() or "Done."
    context.record(
        ToolReturned(
            text,
            item.seconds,
            evidence.summary or one_line(text, 100),
            images={picture.handle: picture.image.id for picture in pictures},
            values=tuple(names),
            layers=tuple(evidence.layers),
            data=evidence.data,
        )
    )
    message = ChatMessage("tool", (text, *pictures), call_id=call.id)
    return ToolCallResult(message, values=tuple(evidence.values.values()))
