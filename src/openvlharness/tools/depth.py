"""The depth estimation tool: each pixel's distance from the camera."""

from __future__ import annotations

import asyncio
import base64
from dataclasses import replace

import numpy as np

from openvlharness.backends.protocols import DepthEstimator
from openvlharness.context import Context
from openvlharness.media.cameras import Colormap, DepthMap
from openvlharness.media.geometry import fit_size
from openvlharness.media.scene import resize_nearest
from openvlharness.memory import WorkingMemory
from openvlharness.tools.base import Arguments, Capability, Evidence, ImageHandle
from openvlharness.trajectory.events import DepthGrid, EvidenceLayer

DEPTH_BINDING = "depth_result"
GRID_SIDE = 160  # samples along the longer side, for the report's depth read-out


class DepthEstimationTool(Capability):
    """Estimate each pixel's distance from the camera. Returns a coloured map, and stores the
    values for code, which can read them inside the boxes and masks of found objects."""

    name = "Depth_Estimation_Tool"

    class Args(Arguments):
        image_id: ImageHandle
        colormap: Colormap = "inferno"

    def __init__(self, estimator: DepthEstimator) -> None:
        self._estimator = estimator

    def applies_to(self, memory: WorkingMemory) -> bool:
        images = memory.images.input_images
        return not images or not all(image.pdf for image in images)

    async def run(self, args: Args, context: Context) -> Evidence:
        image = context.memory.image(args.image_id)
        depth = replace(await self._estimator.estimate(image, context), colormap=args.colormap)
        colored, size = await asyncio.to_thread(depth.colorize), [image.height, image.width]
        return Evidence(
            f"Estimated depth at the image's own size (height and width {size}). In the "
            f"{args.colormap} map, dark is near and bright is far. {_describe_units(depth)}",
            images=[colored],
            values={DEPTH_BINDING: depth},
            summary=_describe_range(depth),
            layers=[
                EvidenceLayer("depth", image.id, "Depth", (), depth=_depth_grid(depth, colored.id))
            ],
            data={
                "binding": DEPTH_BINDING,
                "depth_shape": size,
                "units": depth.units,
                "colormap": args.colormap,
                "size": size,
                "model_id": depth.model,
                "device": depth.device,
                "image": colored.id,
            },
        )


def _depth_grid(depth: DepthMap, image_id: str) -> DepthGrid:
    """Downsample a depth map for the report, by nearest neighbour.

    Averaging would invent distances at the edges of objects.
    """
    columns, rows = fit_size(depth.image.size, GRID_SIDE)
    values = resize_nearest(depth.depth, (columns, rows)).astype(float)
    farthest = float(values.max())
    levels = np.ceil(values / (farthest or 1) * 65535).astype("<u2")
    samples = base64.b64encode(levels.tobytes()).decode()
    return DepthGrid(
        columns=columns,
        rows=rows,
        samples=samples,
        farthest=farthest,
        units=depth.units,
        picture=image_id,
    )


def _describe_units(depth: DepthMap) -> str:
    if depth.units == "relative":
        return (
            "Code can read the values as depth_relative. They have no unit: they tell which of "
            "two things is farther, but not how far, nor by how much."
        )
    text = "Code can read the values, in metres, as depth_meters."
    if "indoor" in depth.model.lower():
        text += " The model knows rooms: outdoors, trust only which of two things is farther."
    return text


def _describe_range(depth: DepthMap) -> str:
    if not (far := float(depth.depth.max())):
        return "no depth found"
    if depth.units == "relative":
        return "relative depth, with no unit"
    return f"from {depth.depth.min(where=depth.depth > 0, initial=far):.1f} to {far:.1f} m"
