"""Tool results, stored as the variables that model-written code reads."""

from __future__ import annotations

import builtins
import keyword
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from openvlharness.base.text import Json
from openvlharness.media.cameras import CameraPoses, DepthMap
from openvlharness.media.detections import Detections, Transcript
from openvlharness.media.document import DocumentPage
from openvlharness.media.geometry import Boxes, as_boxes
from openvlharness.media.image import Image
from openvlharness.media.sound import SpeechTranscript
from openvlharness.memory.images import ImageMemory

ToolValue = Detections | Transcript | DepthMap | CameraPoses | SpeechTranscript | Mapping[str, Any]

MAX_SLUG_LENGTH = 30
# Names that are predefined in model-written scripts.
RESERVED_NAMES = frozenset(
    {
        "np",
        "numpy",
        "math",
        "json",
        "re",
        "plt",
        "PIL",
        "show",
        "open_image",
        "to_pixels",
        "from_pixels",
    }
)

MASKS_KEY = "pred_masks"
BOXES_DESCRIPTION = "(N, 4) array of [x1, y1, x2, y2] in the pixels of"
DEPTH_DESCRIPTIONS = {
    "meters": "(H, W) array of metres, indexed [y, x]; 0 is unknown",
    "relative": "(H, W) array indexed [y, x]; larger is farther, but ratios mean nothing",
}
CAMERA_DESCRIPTIONS = {
    "cameras": "a dict per registered image, relative to the reference: image_id, image_index, "
    "camera_center_delta [x, y, z], forward_direction, yaw_deg (+ right), pitch_deg (+ down)",
    "units": "of positions: 'meters', or 'unknown', when only directions and ratios hold",
}


@dataclass
class ValueBinding:
    """A tool result stored under a variable name, with the tool and arguments that produced it."""

    name: str
    value: ToolValue
    tool: str
    arguments: Json


def slugify(query: str) -> str:
    """Turn a query into a short suffix for a Python identifier, keeping letters of any script."""
    # Python normalizes identifiers to NFKC, so a name in any other form could not be used.
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", query).lower())
    sanitized = "".join(c if f"a{c}".isidentifier() else "_" for c in folded)
    slug = re.sub(r"_+", "_", sanitized).strip("_")
    slug = f"q_{slug}" if slug[:1].isdigit() else slug
    return slug[:MAX_SLUG_LENGTH].rstrip("_") or "result"


class ValueMemory:
    """The tool results of a question, stored as variables that model-written code can read."""

    def __init__(self) -> None:
        self._bindings: dict[str, ValueBinding] = {}

    def __iter__(self) -> Iterator[ValueBinding]:
        return iter(list(self._bindings.values()))

    def __len__(self) -> int:
        return len(self._bindings)

    def add(self, preferred_name: str, value: ToolValue, tool: str, arguments: Json) -> str:
        """Store a tool result and return its variable name, with a number added if it is taken."""
        if preferred_name.isidentifier():
            stem = unicodedata.normalize("NFKC", preferred_name)
        else:
            stem = slugify(preferred_name)
        stem = stem if stem.isidentifier() else f"q_{stem}"
        name, number = stem, 1
        while self._is_taken(name):
            number += 1
            name = f"{stem}_{number}"
        self._bindings[name] = ValueBinding(name, value, tool, arguments)
        return name

    def _is_taken(self, name: str) -> bool:
        in_python = keyword.iskeyword(name) or hasattr(builtins, name)
        return in_python or name in RESERVED_NAMES or name in self._bindings


@dataclass(frozen=True)
class ValueField:
    """One key of a stored tool result: its value, and a description for the model."""

    value: Any
    description: str = ""


def value_fields(
    value: ToolValue, images: ImageMemory, *, masks: bool = False
) -> dict[str, ValueField]:
    """Convert a tool result to the dictionary fields that model-written code sees.

    Masks are large, so they are decoded only if `masks` is true.
    """
    match value:
        case Detections():
            unpacked = None
            if masks and value.masks is not None:
                unpacked = np.zeros((len(value), value.image.height, value.image.width), bool)
                for index, mask in enumerate(value.masks):
                    unpacked[index] = mask.array()
            return {
                "pred_boxes": ValueField(
                    value.boxes, f"{BOXES_DESCRIPTION} image_id, numbered as in the overlay"
                ),
                "pred_scores": ValueField(value.scores, "(N,) array of confidences from 0 to 1"),
                "labels": ValueField(list(value.labels), "what the detector called each object"),
                **_caveat_fields(value),
                MASKS_KEY: ValueField(
                    unpacked, "(N, H, W) bool array, or None if there are no masks"
                ),
                "num_masks": ValueField(None if value.masks is None else len(value), "N, or None"),
                **_source_fields(value.image, "pixels", images),
                **_original_image_fields(value.image, value.boxes, images),
            }
        case Transcript():
            structure = _page_fields(value) if isinstance(value, DocumentPage) else {}
            value = value.on_input_image() if isinstance(value, DocumentPage) else value
            pieces = [region.text for region in value.regions]
            boxes = as_boxes([region.box for region in value.regions])
            return {
                "text": ValueField(value.text, "all the text, a row to a line"),
                "pieces": ValueField(pieces, "the N separate pieces of text"),
                "boxes": ValueField(boxes, f"where each piece is: {BOXES_DESCRIPTION} image_id"),
                **structure,
                **_source_fields(value.image, "pixels", images),
                **_original_image_fields(value.image, boxes, images),
            }
        case DepthMap():
            return {
                f"depth_{value.units}": ValueField(value.depth, DEPTH_DESCRIPTIONS[value.units]),
                "depth_shape": ValueField(list(value.depth.shape), "[H, W]"),
                "colormap": ValueField(value.colormap),
                "size": ValueField(list(value.depth.shape), "[H, W]"),
                **_source_fields(value.image, value.units, images),
            }
        case CameraPoses():
            described = value.to_dict([images.handle_of(image) for image in value.images])
            return {
                "intrinsics": ValueField(
                    value.intrinsics.astype(np.float32), "(N, 3, 3) array, in each image's pixels"
                ),
                "extrinsics": ValueField(
                    value.extrinsics.astype(np.float32),
                    "(N, 3, 4) array of world-to-camera [R|t]; NaN for an unregistered image",
                ),
                **{k: ValueField(v, CAMERA_DESCRIPTIONS.get(k, "")) for k, v in described.items()},
            }
        case SpeechTranscript():
            spoken = value.to_dict()
            return {
                "text": ValueField(spoken["text"], "all that is said"),
                "segments": ValueField(
                    spoken["segments"], "dicts of start, end (seconds) and text"
                ),
            }
        case _:
            return {str(key): ValueField(item) for key, item in value.items()}


def _caveat_fields(found: Detections) -> dict[str, ValueField]:
    meaning = "words of the query that the boxes were not checked for; do not assume that they hold"
    return {"unchecked": ValueField(found.unchecked, meaning)} if found.unchecked else {}


def _page_fields(page: DocumentPage) -> dict[str, ValueField]:
    """Return the parts of a page's structure that it has."""
    tables = [
        [[cell.text for cell in row] for row in (table.header, *table.rows)]
        for table in page.tables
    ]
    filled = [[field.label.text, field.value and field.value.text] for field in page.fields]
    ticks = [[box.label.text, box.checked] for box in page.checkboxes]
    fields = {
        "scores": ValueField([r.score for r in page.regions], "each piece's confidence, 0 to 1"),
        "tables": ValueField(tables, "each table's rows of strings; row 0 is its header, or []"),
        "fields": ValueField(filled, "[label, value] pairs of a form; None if it is empty"),
        "checkboxes": ValueField(ticks, "[label, ticked] pairs; None if that is unclear"),
    }
    return {name: field for name, field in fields.items() if field.value}


def _source_fields(image: Image, units: str, images: ImageMemory) -> dict[str, ValueField]:
    return {
        "image_id": ValueField(images.handle_of(image), "the image that was examined"),
        "orig_img_h": ValueField(image.height, "H, its height in pixels"),
        "orig_img_w": ValueField(image.width, "W, its width in pixels"),
        "units": ValueField(units),
    }


def _original_image_fields(
    image: Image, boxes: Boxes, images: ImageMemory
) -> dict[str, ValueField]:
    if image.parent is None:
        return {}
    handle, boxes = images.handle_of(image.original), image.to_original(boxes)
    return {
        "original_image_id": ValueField(handle, "what image_id was cut from"),
        "original_boxes": ValueField(boxes, f"{BOXES_DESCRIPTION} original_image_id"),
    }
