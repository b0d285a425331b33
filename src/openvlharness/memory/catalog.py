"""The catalogue of stored tool results, for the model that writes scripts and for routers."""

from __future__ import annotations

import reprlib

import numpy as np

from openvlharness.base.text import Json, one_line
from openvlharness.memory import WorkingMemory
from openvlharness.memory.values import MASKS_KEY, ValueField, value_fields

MAX_CATALOG_IMAGES = 40
MAX_PREVIEW_ARRAY_SIZE = 16


def describe_memory(memory: WorkingMemory, *, can_mask: bool) -> str:
    """Describe the available images and variables for the model that writes a script.

    `can_mask` means that masks will be computed on demand if the script reads them.
    """
    lines = ["Images, for open_image():"]
    for entry in list(memory.images)[-MAX_CATALOG_IMAGES:]:
        size = f", {entry.image.width} wide by {entry.image.height} high" if entry.image else ""
        lines.append(f"  {entry.handle!r}  # {entry.source}{size}")
    lines.append("\nVariables:" if len(memory.values) else "\nThere are no variables.")
    for binding in memory.values:
        arguments = {key: value for key, value in binding.arguments.items() if key != "image_id"}
        call = f"{binding.tool} {one_line(str(arguments or ''), 200)}"
        lines.append(f"{binding.name} = {{  # from {call}")
        for key, field in value_fields(binding.value, memory.images).items():
            has_masks = key == MASKS_KEY and (can_mask or getattr(binding.value, "masks", None))
            preview = "..." if has_masks else _preview_field(field)
            comment = f"  # {field.description}" if field.description else ""
            lines.append(f"    {key!r}: {preview},{comment}")
        lines.append("}")
    return "\n".join(lines)


def binding_descriptors(memory: WorkingMemory) -> dict[str, Json]:
    """Describe the variables in upstream OpenVLHarness's `binding_descriptors` wire format."""
    descriptors = {}
    for binding in memory.values:
        fields = {}
        for key, field in value_fields(binding.value, memory.images).items():
            masks = getattr(binding.value, "masks", None) if key == MASKS_KEY else None
            shape = getattr(field.value, "shape", None)
            fields[key] = {
                "dtype": "ndarray" if masks else f"{type(field.value).__name__}{shape or ''}",
                "description": field.description,
                "shape_hint": "" if shape is None else str(shape),
                "preview": "..." if masks else one_line(_preview_field(field), 120),
            }
        arguments = {
            k: v for k, v in binding.arguments.items() if k != "image_id" and len(str(v)) <= 200
        }
        descriptors[binding.name] = {
            "key": binding.name,
            "source_tool": binding.tool,
            "source_args": arguments,
            "fields": fields,
        }
    return descriptors


def describe_descriptors(descriptors: dict[str, Json]) -> str:
    """Describe a router client's `binding_descriptors` for the model that writes its script."""
    lines = ["This script has no images, so open_image() and show() do not exist."]
    lines.append("\nVariables:" if descriptors else "\nThere are no variables.")
    for name, binding in descriptors.items():
        source = f"{binding.get('source_tool', '')} {binding.get('source_args') or ''}"
        lines.append(f"{name} = {{  # from {one_line(source, 250)}")
        for key, field in (binding.get("fields") or {}).items():
            details = (field.get(part) for part in ("dtype", "shape_hint", "description"))
            comment = one_line("; ".join(str(part) for part in details if part))
            lines.append(f"    {key!r}: {one_line(str(field.get('preview', '...')))},  # {comment}")
        lines.append("}")
    return "\n".join(lines)


def _preview_field(field: ValueField) -> str:
    value = field.value
    if not isinstance(value, np.ndarray):
        return one_line(repr(value[:200]) if isinstance(value, str) else reprlib.repr(value), 200)
    if value.size <= MAX_PREVIEW_ARRAY_SIZE or value.dtype.kind not in "fiu":
        return f"array({one_line(np.array2string(value, precision=2, separator=', '), 160)})"
    return f"<array {value.shape} from {np.nanmin(value):.4g} to {np.nanmax(value):.4g}>"
