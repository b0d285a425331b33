"""The kernel's API reference for the model, generated from signatures and docstrings."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from openvlharness.agents.code.kernel.calls import IMAGE_PARAMETERS, ToolFunction
from openvlharness.agents.code.kernel.guest.drawing import Draw, Graph
from openvlharness.agents.code.kernel.guest.frames import Mask
from openvlharness.agents.code.kernel.guest.functions import (
    AnswerSlot,
    ImageDisplay,
    Time,
    ToolResult,
    Vlm,
)
from openvlharness.agents.code.kernel.guest.geometry import Geometry, Reconstruct, Reconstruction
from openvlharness.agents.code.kernel.guest.sam3 import SAM3, PerFrameMask
from openvlharness.agents.code.kernel.guest.start import PRELOADED_MODULES
from openvlharness.agents.code.kernel.inputs import InputGroup, KernelInputs
from openvlharness.backends.protocols import SpatialBackends
from openvlharness.base.files import load_prompt
from openvlharness.base.text import Json, pluralize

TOOL_CLASSES = {k.__name__: k for k in (Reconstruct, SAM3, Geometry, Mask, Time, Draw, Graph)}
API_SECTIONS = ("modules", "inputs", "show", "vlm", "answer", *TOOL_CLASSES, "other_tools")
_RESULT_CLASSES = {"Reconstruct": Reconstruction, "SAM3": PerFrameMask}
_TYPE_KEYWORDS = ("type", "enum", "items", "properties")  # of JSON Schema
_UNLISTED = ("frame_of", "sightings", "camera_poses", "get_frame_at_time")  # internal, or aliases


def available_methods(backends: SpatialBackends, inputs: KernelInputs) -> dict[str, list[str]]:
    """Map each kernel tool to the methods that can run with these backends and inputs."""
    tracks = backends.tracker and any(group.video for group in inputs.groups)
    needs = {
        "Reconstruct": backends.reconstructor,
        "segment_image_by_text": backends.detector,
        "is_object_exist": backends.detector,
        "segment_image_by_examples": backends.counter,
        "segment_image_by_points": backends.outliner,
        "segment_image_by_box": backends.outliner,
        **{f"segment_video_by_{cls}": tracks for cls in ("text", "points", "box")},
    }
    usable = {
        tool: [name for name in public_members(cls) if needs.get(name, True)]
        for tool, cls in TOOL_CLASSES.items()
    }
    return {tool: names for tool, names in usable.items() if names}


def public_members(cls: type) -> list[str]:
    names = (name for base in reversed(cls.__mro__) for name in vars(base))
    return [name for name in names if not name.startswith("_") and name not in _UNLISTED]


def api_sections(
    inputs: KernelInputs,
    metadata: Json,
    tools: Mapping[str, Sequence[str]],
    functions: Sequence[ToolFunction],
    vlm: bool,
) -> dict[str, str]:
    """The API reference as prompt sections by name, without the empty ones."""
    modules = [name for name, path in PRELOADED_MODULES.items() if find_spec(path.split(".")[0])]
    texts = {
        "modules": load_prompt(__package__, "modules").format(modules=", ".join(modules)),
        "inputs": _describe_inputs(inputs, metadata),
        "show": _describe_member("", ImageDisplay, "show"),
        "vlm": _describe_class("vlm", "vlm.", Vlm, public_members(Vlm)) if vlm else "",
        "answer": _describe_member("", AnswerSlot, "ReturnAnswer"),
    }
    for tool, names in tools.items():
        texts[tool] = _describe_class(f"tools.{tool}", f"tools.{tool}.", TOOL_CLASSES[tool], names)
        if result := _RESULT_CLASSES.get(tool):
            members = public_members(result)
            texts[tool] += "\n" + _describe_class(f"A {result.__name__}", ".", result, members)
    if functions:
        heading = f"Other tools. Each returns a str: {_one_line_doc(ToolResult)}"
        texts["other_tools"] = "\n".join([heading, *map(_describe_function, functions)])
    return {name: text for name, text in texts.items() if text}


def _describe_inputs(inputs: KernelInputs, metadata: Json) -> str:
    lines = [f"- {group.name}: {_describe_group(group)}" for group in inputs.groups]
    if count := len(inputs.references.images):
        images = pluralize(count, "image")
        lines.append(f"- RefImages: {images}; [reference image #1] is RefImages[0]")
    if not lines:
        return "# Inputs\nThis question has no images."
    values = {k: round(v, 3) if isinstance(v, float) else v for k, v in metadata.items()}
    del values["video_source"]  # a path is private, and a dataset's may give the answer away
    lines.append(f"- Metadata: {', '.join(f'{key}={value!r}' for key, value in values.items())}")
    return "\n".join(["# Inputs", *lines, load_prompt(__package__, "frames")])


def _describe_group(group: InputGroup) -> str:
    if video := group.video:
        frames = f"{len(video.indices):,} of the video's {video.total_frames:,} frames"
        return f"{frames}, {video.size[0]}x{video.size[1]} pixels"
    sizes = dict.fromkeys(f"{image.width}x{image.height}" for image in group.images)
    size = f"{next(iter(sizes))} pixels" if len(sizes) == 1 else "of several sizes"
    return f"{pluralize(len(group.images), 'image')}, {size}"


def _describe_class(title: str, prefix: str, cls: type, names: Sequence[str]) -> str:
    heading = f"{title}: {_one_line_doc(cls)}" if cls.__doc__ else f"{title}:"
    return "\n".join([heading, *(_describe_member(prefix, cls, name) for name in names)])


def _describe_member(prefix: str, cls: type, name: str) -> str:
    member, text = getattr(cls, name), f"{prefix}{name}"
    if callable(member):
        signature = inspect.signature(member)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        text += str(inspect.Signature([p for p in bare if p.name != "self"]))
        result = re.sub(r"NDArray\[[\w.]+\]|Floats|Bools", "array", signature.return_annotation)
        text += "" if result == "None" else f" -> {result.replace('Image.Image', 'Image')}"
    return f"- {text}: {_one_line_doc(member)}" if member.__doc__ else f"- {text}"


def _describe_function(function: ToolFunction) -> str:
    schema, arguments, notes = function.spec.parameters, [], []
    for name, key in function.parameters.items():
        property_schema = schema["properties"][key]
        property_schema = property_schema if isinstance(property_schema, dict) else {}
        required = key in schema.get("required", ()) or key in IMAGE_PARAMETERS
        arguments.append(name if required else f"{name}={property_schema.get('default')!r}")
        if key not in IMAGE_PARAMETERS:
            kind = {k: v for k, v in property_schema.items() if k in _TYPE_KEYWORDS}
            kind = kind["type"] if list(kind) == ["type"] else kind
            notes.append(f"`{name}` ({kind}) {property_schema.get('description', '')}".strip())
    text = " ".join([function.spec.description, *notes])
    return f"- tools.{function.name}({', '.join(arguments)}): {text}"


def _one_line_doc(member: Any) -> str:
    return " ".join(member.__doc__.split())
