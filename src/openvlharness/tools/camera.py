"""The camera trajectory tool: how the camera moved and turned between views of one scene."""

from __future__ import annotations

import asyncio

from pydantic import Field

from openvlharness.backends.protocols import PoseEstimator
from openvlharness.base.errors import ToolError
from openvlharness.context import Context
from openvlharness.media.cameras import MAX_VIEWS, UNREGISTERED_REASON, describe_trajectory
from openvlharness.media.draw import plot_cameras
from openvlharness.memory import WorkingMemory
from openvlharness.tools.base import Arguments, Capability, Evidence, ImageHandle

CAMERA_BINDING = "camera_trajectory_result"


class CameraTrajectoryTool(Capability):
    """Work out how the camera moved and turned between overlapping views of one still scene.
    Returns each view's position and heading relative to the first, and a plot from above."""

    name = "Camera_Trajectory_Tool"

    class Args(Arguments):
        image_ids: list[ImageHandle] = Field(min_length=2, max_length=MAX_VIEWS)
        """Two or more images, in order. The first is the reference."""

    def __init__(self, estimator: PoseEstimator) -> None:
        self._estimator = estimator

    def applies_to(self, memory: WorkingMemory) -> bool:
        return sum(not image.pdf for image in memory.images.input_images) > 1

    async def run(self, args: Args, context: Context) -> Evidence:
        images = [context.memory.image(reference) for reference in args.image_ids]
        ids = [context.memory.images.entry(reference).handle for reference in args.image_ids]
        cameras = await self._estimator.locate(images, context)
        if len(cameras.registered) < 2:
            raise ToolError(
                f"could not register {', '.join(ids)} against each other: {UNREGISTERED_REASON}. "
                "That says nothing about the movement: judge it yourself.",
                "views_not_registered",
            )
        plot = await asyncio.to_thread(plot_cameras, cameras)
        text = describe_trajectory(cameras, ids)
        summary = f"the camera {cameras.views[-1].description}"
        if missed := ", ".join(ids[index] for index in cameras.unregistered):
            summary += f" (not registered: {missed})"
        data = {
            **cameras.to_dict(ids),
            "intrinsics": {"binding": CAMERA_BINDING, "field": "intrinsics"},
            "extrinsics": {"binding": CAMERA_BINDING, "field": "extrinsics"},
            "binding": CAMERA_BINDING,
            "text_summary": text,
            "image_sizes": [[image.height, image.width] for image in images],
            "model_id": cameras.model,
            "visualization": plot.id,
        }
        return Evidence(text, [plot], {CAMERA_BINDING: cameras}, summary, data=data)
