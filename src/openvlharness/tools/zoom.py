"""The zoom tool, which crops a region of an image at full resolution."""

from __future__ import annotations

from pydantic import Field

from openvlharness.base.errors import ToolError
from openvlharness.base.text import Json
from openvlharness.context import Context
from openvlharness.media.geometry import NORMALIZED_SCALE
from openvlharness.tools.base import Arguments, Capability, Evidence, ImageHandle
from openvlharness.trajectory.events import EvidenceLayer

# A model spends one token on about 30x30 pixels, so a smaller crop would get too few tokens.
TARGET_CROP_SIDE = 448
MAX_UPSCALE = 8.0


class ZoomInTool(Capability):
    """Crop a region at full resolution to see small details or fine print. If you are unsure
    where something is, find it first and zoom on its box."""

    name = "Zoom_In_Tool"

    class Args(Arguments):
        image_id: ImageHandle | None = None
        coords: list[float] = Field(min_length=4, max_length=4)
        """The region as {box_format}."""
        padding: float = Field(50, ge=0)
        """The margin added on each side, on the same scale."""

    def __init__(self, *, enlarge: bool = True, min_padding: int = 0) -> None:
        self._enlarge = enlarge
        self._min_padding = min_padding

    @property
    def schema(self) -> Json:
        schema = super().schema
        schema["properties"]["padding"]["minimum"] = self._min_padding
        return schema

    async def run(self, args: Args, context: Context) -> Evidence:
        if args.padding < self._min_padding:
            raise ToolError(
                f"padding must be at least {self._min_padding}", "invalid_tool_arguments"
            )
        image = context.memory.image(args.image_id)
        grid = (NORMALIZED_SCALE, NORMALIZED_SCALE)
        x1, y1, x2, y2 = context.box_format.to_pixels(args.coords, grid)
        if min(x2, y2) < 0 or max(x1, y1) > NORMALIZED_SCALE:
            raise ToolError(
                f"the region lies outside the image; give {context.box_format.description}",
                "invalid_tool_arguments",
            )
        left, right = _to_pixel_span(x1 - args.padding, x2 + args.padding, image.width)
        top, bottom = _to_pixel_span(y1 - args.padding, y2 + args.padding, image.height)
        region, width, height = (left, top, right, bottom), right - left, bottom - top
        scale = min(TARGET_CROP_SIDE / max(width, height), MAX_UPSCALE)
        scale = scale if self._enlarge and scale > 1.1 else 1.0
        crop = image.crop(region, scale)

        size = f"{width}×{height} px" + (f", enlarged {scale:.1f} times" if scale > 1 else "")
        text = f"Cropped {context.box_format.from_pixels(region, image.size)}: {size}."
        if context.memory.settings.details:
            text += " Boxes on the crop run from 0 to 1000 across the crop."
        if not all(0 <= value <= NORMALIZED_SCALE for value in args.coords):
            text += (
                f" Coordinates run from 0 to {NORMALIZED_SCALE}, so yours were cut to that range."
            )
        return Evidence(
            text,
            images=[crop],
            summary=size,
            layers=[EvidenceLayer("crop", image.id, "Zoom", (region,))],
            data={"image": crop.id},
        )


def _to_pixel_span(start: float, end: float, side: int) -> tuple[int, int]:
    """Convert a span on the 0 to 1000 scale to pixels: inside the image, and at least one long."""
    clipped = (min(max(value, 0), NORMALIZED_SCALE) for value in (start, end))
    first, last = (round(value * side / NORMALIZED_SCALE) for value in clipped)
    first = min(first, side - 1)
    return first, max(last, first + 1)
