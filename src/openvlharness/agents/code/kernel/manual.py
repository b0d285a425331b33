"""The API as the model reads it, written from the kernel's own signatures and docstrings."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from openvlharness.agents.code.kernel.calls import (
    IMAGE_PARAMETERS,
    PerceptionBackends,
    ToolFunction,
)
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
from openvlharness.base.files import load_prompt
from openvlharness.base.text import Json, pluralize

TOOL_CLASSES = {k.__name__: k for k in (Reconstruct, SAM3, Geometry, Mask, Time, Draw, Graph)}
API_SECTIONS = ("modules", "inputs", "show", "vlm", "answer", *TOOL_CLASSES, "other_tools")
_RESULT_CLASSES = {"Reconstruct": Reconstruction, "SAM3": PerFrameMask}
_UNLISTED = ("frame_of", "sightings", "camera_poses", "get_frame_at_time")  # internal, or aliases


def available_methods(backends: PerceptionBackends, inputs: KernelInputs) -> dict[str, list[str]]:
    """The tools that can run, each with its methods that can."""
    tracks = backends.tracker and any(group.video for group in inputs.groups)
    needs = {
        "Reconstruct": backends.reconstructor,
        "segment_image_by_text": backends.detector,
        "is_object_exist": backends.detector,
        "segment_image_by_points": backends.prompted_segmenter,
        "segment_image_by_box": backends.prompted_segmenter,
        **{f"segment_video_by_{kind}": tracks for kind in ("text", "points", "box")},
    }
    usable = {
        tool: [name for name in public_members(kind) if needs.get(name, True)]
        for tool, kind in TOOL_CLASSES.items()
    }
    return {tool: names for tool, names in usable.items() if names}


def public_members(kind: type) -> list[str]:
    names = (name for base in reversed(kind.__mro__) for name in vars(base))
    return [name for name in names if not name.startswith("_") and name not in _UNLISTED]


def api_sections(
    inputs: KernelInputs,
    metadata: Json,
    tools: Mapping[str, Sequence[str]],
    others: Sequence[ToolFunction],
    vlm: bool,
) -> dict[str, str]:
    modules = [
        name for name, module in PRELOADED_MODULES.items() if find_spec(module.partition(".")[0])
    ]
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
            texts[tool] += "\n" + _describe_class(
                f"A {result.__name__}", ".", result, public_members(result)
            )
    if others:
        heading = f"Other tools. Each returns a str: {_one_line_doc(ToolResult)}"
        texts["other_tools"] = "\n".join([heading, *map(_describe_function, others)])
    return {name: text for name, text in texts.items() if text}


def _describe_inputs(inputs: KernelInputs, metadata: Json) -> str:
    lines = [f"- {group.name}: {_describe_group(group)}" for group in inputs.groups]
    if count := len(inputs.references.images):
        lines.append(
            f"- RefImages: {pluralize(count, 'image')}; [reference image #1] is RefImages[0]"
        )
    if not lines:
        return "# Inputs\nThis question has no images."
    shown = {k: round(v, 3) if isinstance(v, float) else v for k, v in metadata.items()}
    del shown["video_source"]  # a path is private, and a data set's may give the answer away
    lines.append(f"- Metadata: {', '.join(f'{key}={value!r}' for key, value in shown.items())}")
    return "\n".join(["# Inputs", *lines, load_prompt(__package__, "frames")])


def _describe_group(group: InputGroup) -> str:
    if video := group.video:
        frames = f"{len(video.indices):,} of the video's {video.total_frames:,} frames"
        return f"{frames}, {video.size[0]}x{video.size[1]} pixels"
    sizes = dict.fromkeys(f"{image.width}x{image.height}" for image in group.images)
    size = f"{next(iter(sizes))} pixels" if len(sizes) == 1 else "of several sizes"
    return f"{pluralize(len(group.images), 'image')}, {size}"


def _describe_class(title: str, prefix: str, kind: type, names: Sequence[str]) -> str:
    heading = f"{title}: {_one_line_doc(kind)}" if kind.__doc__ else f"{title}:"
    return "\n".join([heading, *(_describe_member(prefix, kind, name) for name in names)])


def _describe_member(prefix: str, kind: type, name: str) -> str:
    member, written = getattr(kind, name), f"{prefix}{name}"
    if callable(member):
        signature = inspect.signature(member)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        written += str(inspect.Signature([p for p in bare if p.name != "self"]))
        result = re.sub(r"NDArray\[[\w.]+\]|Floats|Bools", "array", signature.return_annotation)
        written += "" if result == "None" else f" -> {result.replace('Image.Image', 'Image')}"
    return f"- {written}: {_one_line_doc(member)}" if member.__doc__ else f"- {written}"


def _describe_function(function: ToolFunction) -> str:
    schema, written, notes = function.spec.parameters, [], []
    for name, own in function.parameters.items():
        about = schema["properties"][own]
        about = about if isinstance(about, dict) else {}
        needed = own in schema.get("required", ()) or own in IMAGE_PARAMETERS
        written.append(name if needed else f"{name}={about.get('default')!r}")
        if own not in IMAGE_PARAMETERS:
            kind = {k: v for k, v in about.items() if k in ("type", "enum", "items", "properties")}
            kind = kind["type"] if list(kind) == ["type"] else kind
            notes.append(f"`{name}` ({kind}) {about.get('description', '')}".strip())
    text = " ".join([function.spec.description, *notes])
    return f"- tools.{function.name}({', '.join(written)}): {text}"


def _one_line_doc(thing: Any) -> str:
    return " ".join(thing.__doc__.split())
