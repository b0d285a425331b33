"""The API as the model reads it, written from the kernel's own signatures and docstrings."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from openvlharness.agents.code.kernel.guest.answer import Desk
from openvlharness.agents.code.kernel.guest.draw import Draw
from openvlharness.agents.code.kernel.guest.geometry import Geometry
from openvlharness.agents.code.kernel.guest.graph import Graph
from openvlharness.agents.code.kernel.guest.mask import Mask
from openvlharness.agents.code.kernel.guest.others import ToolResult
from openvlharness.agents.code.kernel.guest.per_frame_mask import PerFrameMask
from openvlharness.agents.code.kernel.guest.reconstruction import Reconstruct, Reconstruction
from openvlharness.agents.code.kernel.guest.sam3 import SAM3
from openvlharness.agents.code.kernel.guest.showing import Gallery
from openvlharness.agents.code.kernel.guest.start import MODULES
from openvlharness.agents.code.kernel.guest.time import Time
from openvlharness.agents.code.kernel.guest.vlm import Vlm
from openvlharness.agents.code.kernel.inputs import Group, Inputs
from openvlharness.agents.code.kernel.other_tools import PICTURE_PARAMETERS, Function
from openvlharness.agents.code.kernel.settings import Perception
from openvlharness.base.packaged import prompt_text
from openvlharness.base.text import Json, counted

TOOLS = {k.__name__: k for k in (Reconstruct, SAM3, Geometry, Mask, Time, Draw, Graph)}
SECTIONS = ("modules", "inputs", "show", "vlm", "answer", *TOOLS, "other_tools")
_RESULTS = {"Reconstruct": Reconstruction, "SAM3": PerFrameMask}
_UNLISTED = ("frame_of", "sightings", "camera_poses", "get_frame_at_time")  # internal, or aliases


def methods(backends: Perception, inputs: Inputs) -> dict[str, list[str]]:
    """The tools that can run, each with its methods that can."""
    tracks = backends.tracker and any(group.video for group in inputs.groups)
    needs = {
        "Reconstruct": backends.reconstructor,
        "segment_image_by_text": backends.detector,
        "is_object_exist": backends.detector,
        "segment_image_by_points": backends.outliner,
        "segment_image_by_box": backends.outliner,
        **{f"segment_video_by_{kind}": tracks for kind in ("text", "points", "box")},
    }
    usable = {
        tool: [name for name in members(kind) if needs.get(name, True)]
        for tool, kind in TOOLS.items()
    }
    return {tool: names for tool, names in usable.items() if names}


def members(kind: type) -> list[str]:
    names = (name for base in reversed(kind.__mro__) for name in vars(base))
    return [name for name in names if not name.startswith("_") and name not in _UNLISTED]


def sections(
    inputs: Inputs,
    metadata: Json,
    tools: Mapping[str, Sequence[str]],
    others: Sequence[Function],
    vlm: bool,
) -> dict[str, str]:
    modules = [name for name, module in MODULES.items() if find_spec(module.partition(".")[0])]
    texts = {
        "modules": prompt_text(__package__, "modules").format(modules=", ".join(modules)),
        "inputs": _inputs(inputs, metadata),
        "show": _entry("", Gallery, "show"),
        "vlm": _class("vlm", "vlm.", Vlm, members(Vlm)) if vlm else "",
        "answer": _entry("", Desk, "ReturnAnswer"),
    }
    for tool, names in tools.items():
        texts[tool] = _class(f"tools.{tool}", f"tools.{tool}.", TOOLS[tool], names)
        if result := _RESULTS.get(tool):
            texts[tool] += "\n" + _class(f"A {result.__name__}", ".", result, members(result))
    if others:
        heading = f"Other tools. Each returns a str: {_doc(ToolResult)}"
        texts["other_tools"] = "\n".join([heading, *map(_function, others)])
    return {name: text for name, text in texts.items() if text}


def _inputs(inputs: Inputs, metadata: Json) -> str:
    lines = [f"- {group.name}: {_group(group)}" for group in inputs.groups]
    if count := len(inputs.references.stills):
        lines.append(
            f"- RefImages: {counted(count, 'image')}; [reference image #1] is RefImages[0]"
        )
    if not lines:
        return "# Inputs\nThis question has no images."
    shown = {k: round(v, 3) if isinstance(v, float) else v for k, v in metadata.items()}
    del shown["video_source"]  # a path is private, and a data set's may give the answer away
    lines.append(f"- Metadata: {', '.join(f'{key}={value!r}' for key, value in shown.items())}")
    return "\n".join(["# Inputs", *lines, prompt_text(__package__, "frames")])


def _group(group: Group) -> str:
    if video := group.video:
        frames = f"{len(video.indices):,} of the video's {video.total_frames:,} frames"
        return f"{frames}, {video.size[0]}x{video.size[1]} pixels"
    sizes = dict.fromkeys(f"{image.width}x{image.height}" for image in group.stills)
    size = f"{next(iter(sizes))} pixels" if len(sizes) == 1 else "of several sizes"
    return f"{counted(len(group.stills), 'image')}, {size}"


def _class(title: str, prefix: str, kind: type, names: Sequence[str]) -> str:
    heading = f"{title}: {_doc(kind)}" if kind.__doc__ else f"{title}:"
    return "\n".join([heading, *(_entry(prefix, kind, name) for name in names)])


def _entry(prefix: str, kind: type, name: str) -> str:
    member, written = getattr(kind, name), f"{prefix}{name}"
    if callable(member):
        signature = inspect.signature(member)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        written += str(inspect.Signature([p for p in bare if p.name != "self"]))
        result = re.sub(r"NDArray\[[\w.]+\]|Floats|Bools", "array", signature.return_annotation)
        written += "" if result == "None" else f" -> {result.replace('Image.Image', 'Image')}"
    return f"- {written}: {_doc(member)}" if member.__doc__ else f"- {written}"


def _function(function: Function) -> str:
    schema, written, notes = function.spec.parameters, [], []
    for name, own in function.parameters.items():
        about = schema["properties"][own]
        about = about if isinstance(about, dict) else {}
        needed = own in schema.get("required", ()) or own in PICTURE_PARAMETERS
        written.append(name if needed else f"{name}={about.get('default')!r}")
        if own not in PICTURE_PARAMETERS:
            kind = {k: v for k, v in about.items() if k in ("type", "enum", "items", "properties")}
            kind = kind["type"] if list(kind) == ["type"] else kind
            notes.append(f"`{name}` ({kind}) {about.get('description', '')}".strip())
    text = " ".join([function.spec.description, *notes])
    return f"- tools.{function.name}({', '.join(written)}): {text}"


def _doc(thing: Any) -> str:
    return " ".join(thing.__doc__.split())
