"""Plain Python functions as tools: the schema comes from the signature and the docstring."""

from __future__ import annotations

import asyncio
import inspect
import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import numpy as np
import pydantic
from PIL import Image as PIL
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from openvlharness.base.errors import ConfigError
from openvlharness.base.text import one_line
from openvlharness.context import Context
from openvlharness.media.image import Image
from openvlharness.tools.base import Arguments, Capability, Evidence, ImageHandle, Tool

TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # what model providers accept
IMAGE_TYPES = (Image, PIL.Image)


def as_tool(tool: object) -> Tool:
    """Return a tool object unchanged, or wrap a function as one. Raises `ConfigError` otherwise."""
    if isinstance(tool, Tool) and not isinstance(tool, type):
        return tool
    if inspect.isroutine(tool) or isinstance(tool, partial):
        return FunctionTool(tool)
    raise ConfigError(
        f"{one_line(repr(tool), 80)} is not a tool: give a function, or an instance of a Capability"
    )


class FunctionTool(Capability):
    """A tool that calls a sync or async function with the arguments that the model gave."""

    def __init__(self, function: Callable[..., Any]) -> None:
        import docstring_parser  # here, since most agents have no function tools

        self._function = function
        self._context_parameters: list[str] = []
        self._image_parameters: dict[str, type] = {}
        # Keywords that a `partial` binds, such as an API key, are hidden from the model.
        bound = function.keywords if isinstance(function, partial) else {}
        original = inspect.unwrap(function.func if isinstance(function, partial) else function)
        self.name = getattr(original, "__name__", "")  # type: ignore[misc]
        if not TOOL_NAME.fullmatch(self.name):
            raise self._error("define it with def, named in at most 64 ASCII letters, digits and _")
        try:
            self._signature = inspect.signature(function)
        except ValueError:
            raise self._error("it has no signature; wrap it in a function of your own") from None
        if inspect.isgeneratorfunction(original) or inspect.isasyncgenfunction(original):
            raise self._error("it is a generator; return the result instead")
        docstring = docstring_parser.parse(inspect.getdoc(original) or "")
        if not (description := docstring.description):
            raise self._error("give it a docstring that tells the model what it does")
        if docstring.returns and docstring.returns.description:
            description += f" Returns: {docstring.returns.description}"
        self._description = " ".join(description.split())

        descriptions = {each.arg_name: each.description for each in docstring.params}
        fields: dict[str, Any] = {}
        for index, parameter in enumerate(self._signature.parameters.values()):
            if parameter.name in bound:
                continue
            annotation = self._resolve_annotation(parameter, getattr(original, "__globals__", {}))
            if _without_none(_split_annotated(annotation)[0]) is Context:
                self._context_parameters.append(parameter.name)
            else:
                # Aliased, since a parameter may be named like a pydantic attribute, such as `json`.
                field = self._field(parameter, annotation, descriptions.get(parameter.name))
                fields[f"argument_{index}"] = field
        try:
            self.Args = pydantic.create_model(self.name, __base__=Arguments, **fields)  # type: ignore[misc]
            self.schema  # noqa: B018 - fails now, and not at the first question
        except pydantic.PydanticUserError as error:
            cause = one_line(error.message.partition(". ")[0], 120)
            raise self._error(f"a parameter's type cannot be written as JSON ({cause})") from None

    @property
    def description(self) -> str:
        return self._description

    async def run(self, args: Arguments, context: Context) -> Evidence:
        values = {
            str(info.alias): getattr(args, key) for key, info in self.Args.model_fields.items()
        }
        for name, image_type in self._image_parameters.items():
            values[name] = await _load_images(values[name], image_type, context)
        call = self._signature.bind_partial()
        call.arguments.update(values | dict.fromkeys(self._context_parameters, context))
        if inspect.iscoroutinefunction(self._function):
            result = self._function(*call.args, **call.kwargs)
        else:
            result = await asyncio.to_thread(self._function, *call.args, **call.kwargs)
        return _to_evidence(await result if inspect.isawaitable(result) else result, self.name)

    def _resolve_annotation(self, parameter: inspect.Parameter, namespace: dict[str, Any]) -> Any:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise self._error(f"a model cannot fill {parameter}; name each parameter")
        if parameter.annotation is parameter.empty:
            raise self._error(f"give its parameter '{parameter.name}' a type annotation")
        # One at a time, so that the return type need not be importable.
        holder = SimpleNamespace(__annotations__={"value": parameter.annotation})
        try:
            return get_type_hints(holder, namespace, include_extras=True)["value"]
        except NameError as error:
            raise self._error(
                f"the type of '{parameter.name}' must be imported at module level ({error})"
            ) from None

    def _field(self, parameter: inspect.Parameter, annotation: Any, description: str | None) -> Any:
        """Build the pydantic field of a parameter. `Annotated` wins over the docstring."""
        base, metadata = _split_annotated(annotation)
        metadata = [pydantic.Field(description=m) if isinstance(m, str) else m for m in metadata]
        default = ... if parameter.default is parameter.empty else parameter.default
        for info in (*metadata, default):
            if isinstance(info, FieldInfo) and info.description:
                description = info.description
        description = " ".join((description or "").split())
        if image_type := _image_type(base):
            self._image_parameters[parameter.name] = image_type
            base = _with_image_handles(base)
            description = f"{description} Given by image id, such as input_image_1.".strip()
        elif _mentions_image(base):
            raise self._error(f"make '{parameter.name}' an Image, or a list of them")
        described: dict[str, Any] = {"description": description} if description else {}
        info = pydantic.Field(alias=parameter.name, **described)
        return Annotated[(base, *metadata, info)], default

    def _error(self, problem: str) -> ConfigError:
        return ConfigError(f"the function {self.name} cannot be a tool: {problem}")


def _split_annotated(annotation: Any) -> tuple[Any, list[Any]]:
    """Split `Annotated[X, ...]` or `Annotated[X, ...] | None` into its type and its metadata."""
    required = _without_none(annotation)
    if get_origin(required) is not Annotated:
        return annotation, []
    base, *metadata = get_args(required)
    return base if required is annotation else base | None, metadata


def _without_none(annotation: Any) -> Any:
    """Return `X` for the annotation `X | None`, and any other annotation unchanged."""
    is_union = get_origin(annotation) in (Union, UnionType)
    members = [member for member in get_args(annotation) if member is not NoneType]
    return members[0] if is_union and len(members) == 1 else annotation


def _image_type(annotation: Any) -> type | None:
    """Return the image class of an annotation for one image or a list of images, or else None."""
    annotation = _without_none(annotation)
    if get_origin(annotation) in (list, Sequence) and get_args(annotation):
        annotation = get_args(annotation)[0]
    return annotation if annotation in IMAGE_TYPES else None


def _mentions_image(annotation: Any) -> bool:
    return annotation in IMAGE_TYPES or any(map(_mentions_image, get_args(annotation)))


def _with_image_handles(annotation: Any) -> Any:
    """Convert an image annotation to what the model writes: a handle, or a list of handles."""
    required = _without_none(annotation)
    handles: Any = ImageHandle if required in IMAGE_TYPES else list[ImageHandle]
    return handles if required is annotation else handles | None


async def _load_images(value: Any, image_type: type, context: Context) -> Any:
    """Replace a handle, or each of a list of handles, with its image from memory."""
    if isinstance(value, list):
        return [await _load_images(item, image_type, context) for item in value]
    if not isinstance(value, str):
        return value  # the parameter's default
    image = context.memory.image(value)
    if image_type is Image:
        return image
    return await asyncio.to_thread(lambda: image.pixels().copy())  # the function may draw on it


def _to_evidence(result: object, tool_name: str) -> Evidence:
    """Convert a function's return value to evidence: text, images, or JSON that code can read."""
    if isinstance(result, Evidence):
        return result
    items = list(result) if isinstance(result, list | tuple) else [result]
    images: list[Any] = [item for item in items if isinstance(item, IMAGE_TYPES)]
    if images:
        others = [item for item in items if not isinstance(item, IMAGE_TYPES)]
        result = others[0] if len(others) == 1 else others or None
    if result is None or isinstance(result, str):
        return Evidence(result or "", images)
    value = to_jsonable_python(result, fallback=_numpy_to_python)
    return Evidence(
        json.dumps(value, ensure_ascii=False),
        images,
        values={f"{tool_name}_result": value},
        data={"value": value},
    )


def _numpy_to_python(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(
        f"the result holds a {type(value).__name__}; return text, JSON values, images or Evidence"
    )
