"""What a tool is, and what it gives back."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Protocol, runtime_checkable

import pydantic
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from openvlharness.base.text import Json
from openvlharness.context import Context
from openvlharness.media.image import Image
from openvlharness.memory.values import Value
from openvlharness.trajectory.events import Layer

BOX_FORMAT = "{box_format}"
"""In a description, this stands for the way that the current model writes boxes."""


class _Handle(str):
    """Marks the arguments whose images are fetched before the tool runs."""


ImageHandle = Annotated[
    str,
    pydantic.AfterValidator(_Handle),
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
    values: Mapping[str, Value] = field(default_factory=dict)
    summary: str = ""
    layers: Sequence[Layer] = ()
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
        return [item for items in values for item in items if isinstance(item, _Handle)]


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
        schema = self.Args.model_json_schema(schema_generator=_PlainSchema)
        return {key: value for key, value in schema.items() if key not in ("title", "description")}

    @abstractmethod
    async def run(self, args: Any, context: Context) -> Evidence: ...


@dataclass(frozen=True)
class OneOff:
    """The harness's own piece of work in the shape of a tool, so that it is recorded like one."""

    name: str
    work: Callable[[Context], Awaitable[Evidence]]
    description: str = ""
    schema: Json = field(default_factory=dict)

    async def run(self, args: Any, context: Context) -> Evidence:
        return await self.work(context)


class _PlainSchema(GenerateJsonSchema):
    """Without titles and null alternatives, which cost tokens and which some servers refuse."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        return {k: v for k, v in super().default_schema(schema).items() if v is not None}
