"""The tool protocol, its result type, argument validation, and the toolbox that runs calls."""

from __future__ import annotations

import asyncio
import copy
import inspect
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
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

from openvlharness.base.errors import ConfigError, InputError, OvlError, ToolError, UnavailableError
from openvlharness.base.schemas import format_schema_errors, format_validation_errors
from openvlharness.base.text import Json, did_you_mean, one_line, replace_surrogates
from openvlharness.context import Context
from openvlharness.media.decode import image_from_pil
from openvlharness.media.geometry import BoxFormat
from openvlharness.media.image import Image
from openvlharness.memory import WorkingMemory
from openvlharness.memory.values import ToolValue
from openvlharness.models.types import ChatMessage, ImagePart, ToolSpec
from openvlharness.trajectory.events import (
    EvidenceLayer,
    ToolCall,
    ToolCalled,
    ToolFailure,
    ToolReturned,
)

BOX_FORMAT_PLACEHOLDER = "{box_format}"
"""In a tool's description or schema, this is replaced by the current model's box format."""
VALUE_TYPES = tuple(get_origin(kind) or kind for kind in get_args(ToolValue))
MAX_CONCURRENT_CALLS = 16

V = TypeVar("V")


class _ImageHandleStr(str):
    """A string argument that names an image, which is loaded before the tool runs."""


_MARK_AS_HANDLE = pydantic.AfterValidator(_ImageHandleStr)
ImageHandle = Annotated[
    str,
    _MARK_AS_HANDLE,
    pydantic.Field(description="An image id from the Environment Update, such as input_image_1."),
]
"""The type of a tool argument that names an image. `context.memory.image(handle)` returns it."""


@dataclass(frozen=True)
class Evidence:
    """The result of a tool call: what the model is shown, and what is stored and recorded."""

    text: str
    """The text that the model reads."""
    images: Sequence[Image] = ()
    """Images that the model is shown, such as `image.crop(region)`. Pillow images work too."""
    values: Mapping[str, ToolValue] = field(default_factory=dict)
    """Values that are stored for model-written code, by name. A name in use gets a number."""
    summary: str = ""
    """One line for the terminal and the report; by default, the start of `text`."""
    layers: Sequence[EvidenceLayer] = ()
    """Boxes, masks and depth maps that the report draws over the image."""
    data: Json = field(default_factory=dict)
    """The result as JSON, for the trajectory."""
    links: bool = False
    """Whether the URLs in `text` are replaced by short handles."""


@runtime_checkable
class Tool(Protocol):
    """The interface of a tool that a model can call: a name, a description and a JSON Schema.

    `run` gets arguments that satisfy the schema, and raises `ToolError` to explain a failure.
    """

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def schema(self) -> Json: ...

    async def run(self, args: Any, context: Context) -> Evidence: ...


class Arguments(pydantic.BaseModel):
    """Base class of a `Capability`'s arguments: a frozen pydantic model that rejects unknown keys.

    The docstring under a field is the description that the model reads. A field of the type
    `ImageHandle` names an image in memory.
    """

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


def _has_image_handle(annotation: object) -> bool:
    return annotation == _MARK_AS_HANDLE or any(map(_has_image_handle, get_args(annotation)))


class Capability(ABC):
    """Base class of a tool that is written as a class. Its docstring is the tool's description.

    Pass an instance to `build_agent(tools=[...])`. A plain function can be passed there too.
    """

    name: ClassVar[str]
    """The name by which the model calls the tool."""
    Args: ClassVar[type[Arguments]] = Arguments
    """The tool's arguments, from which its JSON Schema is generated. By default it has none."""
    reads_results: ClassVar[bool] = False
    """Whether the tool reads other tools' results, and so runs after the turn's other calls."""

    @property
    def description(self) -> str:
        return " ".join((inspect.getdoc(type(self)) or "").split())

    @property
    def schema(self) -> Json:
        return copy.deepcopy(_arguments_schema(self.Args))

    def applies_to(self, memory: WorkingMemory) -> bool:
        """Whether the tool is of any use with the inputs so far. If not, it is not offered."""
        return True

    @abstractmethod
    async def run(self, args: Any, context: Context) -> Evidence:
        """Run the tool. This is on the event loop, so give slow work to `asyncio.to_thread`.

        Args:
            args: A validated instance of `Args`.
            context: The question's context. `context.memory.image(handle)` returns an image.

        Raises:
            ToolError: To explain a failure to the model.
        """


@lru_cache
def _arguments_schema(arguments: type[pydantic.BaseModel]) -> Json:
    schema = arguments.model_json_schema(schema_generator=_CompactJsonSchema)
    return {key: value for key, value in schema.items() if key not in ("title", "description")}


@dataclass(frozen=True)
class InternalTool:
    """Work that the harness does itself, wrapped as a tool so that it is recorded like a call."""

    name: str
    work: Callable[[Context], Awaitable[Evidence]]
    description: str = ""
    schema: Json = field(default_factory=dict)

    async def run(self, args: Any, context: Context) -> Evidence:
        return await self.work(context)


class _CompactJsonSchema(GenerateJsonSchema):
    """A JSON Schema generator that omits titles and null alternatives.

    Both cost tokens, and some servers reject them.
    """

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        return {k: v for k, v in super().default_schema(schema).items() if v is not None}


async def validate_arguments(
    tool: Tool, spec: ToolSpec, raw_arguments: Json, context: Context
) -> Any:
    """Check a call's arguments against the tool's schema, and load the images that they name.

    Returns an instance of `Args` for a `Capability`, and a dictionary for any other tool.
    """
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
        arguments["image_id"] = ""  # means the only input image, though the schema requires one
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
    """Parse a list or object argument that the model wrote as a JSON string, as many do."""
    structured = isinstance(schema, dict) and schema.get("type") in ("array", "object")
    try:
        return orjson.loads(value) if structured and isinstance(value, str) else value
    except orjson.JSONDecodeError:
        return value


def _invalid_arguments_error(problems: str, spec: ToolSpec) -> ToolError:
    names = ", ".join(spec.parameters.get("properties", ())) or "no arguments"
    return ToolError(f"{problems}. {spec.name} takes: {names}.", "invalid_tool_arguments")


@dataclass(frozen=True)
class ToolCallResult:
    """The outcome of one tool call."""

    message: ChatMessage
    """The tool message for the model."""
    error: ToolFailure | None = None
    values: tuple[ToolValue, ...] = ()
    """The typed results, such as detections or a depth map."""

    def value(self, kind: type[V]) -> V | None:
        return next((value for value in self.values if isinstance(value, kind)), None)


class Toolbox:
    """A set of tools, which runs a model's calls concurrently and records their results.

    If `parallel` is false, a turn with several calls runs none of them, as in upstream
    OpenVLHarness.
    """

    def __init__(self, tools: Iterable[Tool] = (), *, parallel: bool = True) -> None:
        self._tools: dict[str, Tool] = {}
        for tool in sorted(tools, key=lambda tool: tool.name):
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise ConfigError(f"two tools are named {tool.name}; rename one")
        self.parallel = parallel
        self._specs: dict[BoxFormat, dict[str, ToolSpec]] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._tools

    def __len__(self) -> int:
        return len(self._tools)

    def get(self, name: str) -> Tool | None:
        return self._tools.get(name)

    def with_tools(self, tools: Iterable[Tool], *, parallel: bool = False) -> Toolbox:
        return Toolbox([*self._tools.values(), *tools], parallel=parallel or self.parallel)

    def without(self, names: Container[str]) -> Toolbox:
        tools = (tool for name, tool in self._tools.items() if name not in names)
        return Toolbox(tools, parallel=self.parallel)

    def inapplicable(self, memory: WorkingMemory) -> set[str]:
        """Return the names of the tools that are of no use with the inputs so far."""
        tools = (tool for tool in self._tools.values() if isinstance(tool, Capability))
        return {tool.name for tool in tools if not tool.applies_to(memory)}

    def image_parameters(self, name: str) -> set[str]:
        """Return the names of a tool's parameters that take image handles."""
        tool = self._tools[name]
        fields = tool.Args.model_fields if isinstance(tool, Capability) else {}
        return {
            info.alias or key
            for key, info in fields.items()
            if any(map(_has_image_handle, (info.annotation, *info.metadata)))
        }

    def specs(self, box_format: BoxFormat) -> dict[str, ToolSpec]:
        """Return each tool's name, description and schema, for a model with this box format."""
        if box_format not in self._specs:
            self._specs[box_format] = {
                name: _tool_spec(tool, box_format) for name, tool in self._tools.items()
            }
        return self._specs[box_format]

    async def run(self, calls: Sequence[ToolCall], context: Context) -> list[ToolCallResult]:
        """Run one turn's tool calls concurrently, and return a result for each.

        Results are recorded in call order, so that handles do not depend on which call ends first.
        """
        contexts = [context.begin_event(ToolCalled(call)) for call in calls]
        results: dict[int, ToolCallResult] = {}
        semaphore = asyncio.Semaphore(MAX_CONCURRENT_CALLS)
        for reads_results in (False, True):
            async with asyncio.TaskGroup() as group:
                tasks = {
                    i: group.create_task(self._run_call(call, len(calls), contexts[i], semaphore))
                    for i, call in enumerate(calls)
                    if getattr(self._tools.get(call.name), "reads_results", False) == reads_results
                }
                for i, task in tasks.items():
                    outcome, seconds = await task
                    results[i] = _record_result(calls[i], outcome, seconds, contexts[i])
        return [results[i] for i in range(len(calls))]

    async def _run_call(
        self, call: ToolCall, call_count: int, context: Context, semaphore: asyncio.Semaphore
    ) -> tuple[Evidence | ToolFailure, float]:
        """Run one call, and return its evidence or its failure, and its duration in seconds."""
        started = time.monotonic()
        outcome: Evidence | ToolFailure
        try:
            async with asyncio.timeout(context.budget.tool_seconds_left) as deadline, semaphore:
                outcome = await self._call(call, call_count, context)
        except ToolError as error:
            outcome = ToolFailure(error.code, str(error), error.details)
        except InputError as error:
            outcome = ToolFailure("tool_execution_error", str(error))
        except (Exception, SystemExit) as error:  # an outage or a bug: record it, and go on
            cause = str(error) if isinstance(error, OvlError) else one_line(repr(error))
            if deadline.expired():
                cause = "the question's time ran out"
            logging.getLogger(__name__).debug("%s failed", call.name, exc_info=True)
            context.degrade("tool_unavailable", f"{call.name} failed: {cause}")
            message = f"{cause}. This says nothing about the answer."
            # A server that failed after its retries may be back for the next call.
            is_lasting = type(error) is UnavailableError or isinstance(error, ConfigError)
            details = {"permanent": True} if is_lasting else {}
            if isinstance(error, OvlError) or deadline.expired():  # and not a crash on this input
                details["outage"] = True
            outcome = ToolFailure("tool_execution_error", message, details)
        return outcome, time.monotonic() - started

    async def _call(self, call: ToolCall, call_count: int, context: Context) -> Evidence:
        if call_count > 1 and not self.parallel:
            raise ToolError("make one call in a turn", "multiple_tool_calls_not_allowed")
        if call.problem:
            raise ToolError(f"{call.problem}. Call it again.", call.problem_code)
        if (tool := self._tools.get(call.name)) is None:
            hint = did_you_mean(call.name, self._tools)
            raise ToolError(f"there is no tool {call.name}; {hint}", "tool_not_found")
        args: object = dict(call.arguments)
        if not getattr(tool, "unchecked", False):  # a dataset's schema may be invalid
            spec = self.specs(context.box_format)[call.name]
            args = await validate_arguments(tool, spec, call.arguments, context)
        return await _normalize_evidence(await tool.run(args, context), context)


async def _normalize_evidence(evidence: object, context: Context) -> Evidence:
    """Check a tool's result, and convert its Pillow images and plain values to memory's types."""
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


def _tool_spec(tool: Tool, box_format: BoxFormat) -> ToolSpec:
    serialized = orjson.dumps([tool.description, tool.schema]).decode()
    serialized = serialized.replace(BOX_FORMAT_PLACEHOLDER, box_format.description)
    return ToolSpec(tool.name, *orjson.loads(serialized))


def attachment_line(handles: Iterable[str]) -> str:
    """Return the line that ends a tool's result if it has images, and otherwise nothing."""
    return f"\nAttached: {listed}" if (listed := ", ".join(handles)) else ""


def _record_result(
    call: ToolCall, evidence: Evidence | ToolFailure, seconds: float, context: Context
) -> ToolCallResult:
    """Store a finished call's images and values, record it, and build the model's tool message.

    A failed call leaves nothing in memory.
    """
    memory = context.memory
    if isinstance(evidence, ToolFailure):
        failure = replace(evidence, message=replace_surrogates(evidence.message))
        text = f"{failure.code}: {failure.message}"
        context.record(ToolReturned(text, seconds, error=failure))
        return ToolCallResult(ChatMessage("tool", (text,), call_id=call.id), failure)

    source, images = f"tool_output:{call.name}", []
    for image in evidence.images:
        handle = memory.images.add(image, source)
        context.record_image(image, handle, source)
        images.append(ImagePart(image, handle, f"{handle}:"))
    names = [
        memory.values.add(name, value, call.name, call.arguments)
        for name, value in evidence.values.items()
        if memory.settings.values
    ]
    text = replace_surrogates(evidence.text)
    if evidence.links and memory.settings.urls:
        text = memory.urls.replace_with_handles(text, source)
    text = (text + attachment_line(part.handle for part in images)).strip() or "Done."
    context.record(
        ToolReturned(
            text,
            seconds,
            summary=evidence.summary or one_line(text, 100),
            images={part.handle: part.image.id for part in images},
            values=tuple(names),
            layers=tuple(evidence.layers),
            data=evidence.data,
        )
    )
    message = ChatMessage("tool", (text, *images), call_id=call.id)
    return ToolCallResult(message, values=tuple(evidence.values.values()))
