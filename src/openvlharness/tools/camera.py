"""How the camera moved and turned between views of one scene."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from pydantic import Field

from openvlharness.backends.protocols import PoseEstimator
from openvlharness.base.errors import ToolError
from openvlharness.context import Context
from openvlharness.media.cameras import AXES_DESCRIPTION, MAX_VIEWS, CameraPoses, summarize_motion
from openvlharness.media.draw import plot_cameras
from openvlharness.tools.base import Arguments, Capability, Evidence, ImageHandle

CAMERA_BINDING = "camera_trajectory_result"
UNREGISTERED_REASON = (
    "they share too little of one still scene, or the picture only shifts, which a turn and a "
    "slide along a flat surface both explain"
)
TWO_VIEWS_CAVEAT = (
    "This rests on two views only, so it is approximate: trust the directions more than the "
    "amounts, above all for a wide turn."
)
SCALE_NOTES = {
    "meters": "Distances are in metres. Salient means at least 1 m or 10°.",
    "unknown": "The scale is unknown, so distances have no unit and only their ratios hold: the "
    "farthest camera is put at 1. Salient means at least a third of the largest part, or 10°.",
}


class CameraTrajectoryTool(Capability):
    """Work out how the camera moved and turned between overlapping views of one still scene.
    Returns each view's position and heading relative to the first, and a plot from above."""

    name = "Camera_Trajectory_Tool"

    class Args(Arguments):
        image_ids: list[ImageHandle] = Field(min_length=2, max_length=MAX_VIEWS)
        """Two or more images, in order. The first is the reference."""

    def __init__(self, estimator: PoseEstimator) -> None:
        self._estimator = estimator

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
        plot, text = (
            await asyncio.to_thread(plot_cameras, cameras),
            describe_trajectory(cameras, ids),
        )
        missed = ", ".join(ids[index] for index in cameras.unregistered)
        return Evidence(
            text,
            images=[plot],
            values={CAMERA_BINDING: cameras},
            summary=f"the camera {cameras.views[-1].description}"
            + (f" (not registered: {missed})" if missed else ""),
            data={
                **cameras.to_dict(ids),
                **{
                    key: {"binding": CAMERA_BINDING, "field": key}
                    for key in ("intrinsics", "extrinsics")
                },
                "binding": CAMERA_BINDING,
                "text_summary": text,
                "image_sizes": [[image.height, image.width] for image in images],
                "model_id": cameras.model,
                "visualization": plot.id,
            },
        )


def describe_trajectory(cameras: CameraPoses, ids: Sequence[str]) -> str:
    """What the model reads. At least two views must have been placed."""
    first, *others = cameras.views
    reference, last = ids[first.index], others[-1]
    lines = [f"From {reference} to {ids[last.index]}, the camera {last.description}."]
    if len(others) == 1:
        lines.append(TWO_VIEWS_CAVEAT)
    if missed := ", ".join(ids[index] for index in cameras.unregistered):
        lines.append(f"Could not be registered, so nothing is known of their cameras: {missed}.")
    lines.append(f"Each view relative to {reference}, which is {first.index + 1} on the plot:")
    for view in others:
        lines += [
            f"- {ids[view.index]} ({view.index + 1} on the plot)",
            f"  movement: {summarize_motion(view.translations)}",
            f"  rotation: {summarize_motion(view.rotations)}",
        ]
    lines += [
        f"{SCALE_NOTES[cameras.units]} Where nothing is salient, go by the largest magnitude.",
        f"Axes: {AXES_DESCRIPTION}. If the question uses other axes, convert to them.",
    ]
    return "\n".join(lines)
