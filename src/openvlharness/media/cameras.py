"""Depth maps, camera poses, and descriptions of the camera's motion between views."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.base.text import Json
from openvlharness.media.image import Image, content_id

DepthUnits = Literal["meters", "relative"]
Colormap = Literal["inferno", "grayscale"]

# Evenly spaced stops of Smith and van der Walt's inferno colour map (CC0).
INFERNO = (
    *((0, 0, 4), (33, 12, 74), (87, 16, 110), (138, 34, 106), (188, 55, 84)),
    *((228, 90, 49), (249, 142, 9), (249, 203, 53), (252, 255, 164)),
)
COLORMAPS = {"inferno": INFERNO, "grayscale": ((0, 0, 0), (255, 255, 255))}
UNKNOWN_DEPTH_COLOR = (0, 128, 128)  # occurs in neither colour map

Vector = tuple[float, float, float]
LengthUnits = Literal["meters", "unknown"]
AXES_DESCRIPTION = "+X right, +Y down, +Z forward, as seen by the reference camera"

MAX_VIEWS = 64
SALIENT_METERS = 1.0
SALIENT_FRACTION = 1 / 3  # of the longest axis, if the scale is unknown
SALIENT_DEGREES = 10.0
MIN_TURN_DEGREES = 2.0
MIN_TRANSLATION = 0.02  # in metres, or as a fraction of the distance to the farthest camera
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


@dataclass(frozen=True, eq=False)
class DepthMap:
    """A depth map at its image's size, so that boxes and masks index it directly.

    Larger values are farther, and 0 means unknown. Relative depth gives only the order of depths.
    """

    image: Image
    depth: NDArray[np.float32] = field(repr=False)
    units: DepthUnits
    model: str = ""
    device: str | None = None
    colormap: Colormap = "inferno"

    def __post_init__(self) -> None:
        if self.depth.shape != (self.image.height, self.image.width):
            raise ValueError(f"a depth map of shape {self.depth.shape} does not fit its image")

    def colorize(self) -> Image:
        """Return the depth as a colour image, from dark (near) to bright (far), drawn lazily."""
        key = content_id(self.colormap, self.depth.tobytes())
        return self.image.derive_map(key, self._render_colormap)

    def _render_colormap(self) -> PIL.Image:
        known = self.depth > 0
        near, far = (self.depth[known].min(), self.depth.max()) if known.any() else (0, 0)
        levels = np.where(known, (self.depth - near) * (254 / (far - near or 1)), 255)
        ramp = np.array(COLORMAPS[self.colormap])
        stops = np.linspace(0, 254, len(ramp))
        colors = np.transpose([np.interp(range(255), stops, channel) for channel in ramp.T])
        pixels = PIL.fromarray(np.rint(levels).astype(np.uint8))
        palette = np.vstack([colors.round(), UNKNOWN_DEPTH_COLOR]).astype(np.uint8)
        pixels.putpalette(palette.tobytes())
        return pixels.convert("RGB")


@dataclass(frozen=True, eq=False)
class CalibratedDepth(DepthMap):
    """A depth map with the camera that the model estimated. Intrinsics are in image pixels."""

    intrinsics: NDArray[np.float64] | None = field(default=None, repr=False)
    extrinsics: NDArray[np.float64] | None = field(default=None, repr=False)


def resize_depth(depth: NDArray[np.float32], size: tuple[int, int]) -> NDArray[np.float32]:
    """Resize a depth map bilinearly. Unknown pixels stay unknown, and are not blended in."""

    def resize(values: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.array(PIL.fromarray(values).resize(size, PIL.Resampling.BILINEAR))

    known = np.isfinite(depth) & (depth > 0)
    values = resize(np.where(known, depth, 0).astype(np.float32))
    if known.all():
        return values
    weights = resize(known.astype(np.float32))
    return np.divide(values, weights, out=np.zeros_like(values), where=weights >= 0.5)


@dataclass(frozen=True)
class MotionComponent:
    """A camera's translation along one axis, or its rotation about one."""

    direction: str
    amount: float
    text: str
    salient: bool
    """Whether the amount is large enough to report as significant."""


@dataclass(frozen=True)
class RelativePose:
    """The position and viewing direction of one image's camera, in the reference camera's frame."""

    index: int
    offset: Vector
    forward: Vector
    scale: LengthUnits

    @property
    def yaw(self) -> float:
        """The horizontal turn in degrees, positive to the right."""
        return math.degrees(math.atan2(self.forward[0], self.forward[2]))

    @property
    def pitch(self) -> float:
        """The vertical tilt in degrees, positive downwards."""
        x, y, z = self.forward
        return math.degrees(math.atan2(y, math.hypot(x, z)))

    @property
    def translations(self) -> list[MotionComponent]:
        threshold = SALIENT_METERS
        if self.scale == "unknown":
            threshold = max(MIN_TRANSLATION, SALIENT_FRACTION * max(map(abs, self.offset)))
        directions = ("right", "left"), ("down", "up"), ("forward", "backward")
        return [
            _motion_component(pair, amount, f"{amount:+.2f}", threshold)
            for pair, amount in zip(directions, self.offset, strict=True)
        ]

    @property
    def rotations(self) -> list[MotionComponent]:
        yaw, pitch = self.yaw, self.pitch
        return [
            _motion_component(("right", "left"), yaw, f"yaw {yaw:+.1f}°", SALIENT_DEGREES),
            _motion_component(("down", "up"), pitch, f"pitch {pitch:+.1f}°", SALIENT_DEGREES),
        ]

    @property
    def description(self) -> str:
        """The motion in words, such as "moved left and forward, and turned 20° to the right"."""
        moves = sorted(self.translations, key=lambda part: -abs(part.amount))
        if self.scale == "meters":
            threshold = max(MIN_TRANSLATION, SALIENT_FRACTION * abs(moves[0].amount))
            move_phrases = [
                f"{abs(m.amount):.2f} m {m.direction}" for m in moves if abs(m.amount) >= threshold
            ]
        else:
            move_phrases = [move.direction for move in moves if move.salient]
        yaw, pitch = self.rotations
        turns = [
            f"{abs(turn.amount):.0f}° {direction}"
            for turn, direction in ((yaw, f"to the {yaw.direction}"), (pitch, pitch.direction))
            if abs(turn.amount) >= MIN_TURN_DEGREES
        ]
        moved = f"moved {' and '.join(move_phrases)}" if move_phrases else "stayed in place"
        return f"{moved}, and " + (f"turned {' and '.join(turns)}" if turns else "hardly turned")


def _motion_component(
    directions: tuple[str, str], amount: float, label: str, threshold: float
) -> MotionComponent:
    word = directions[0] if amount > 0 else directions[1]
    return MotionComponent(word, amount, f"{word} ({label})", abs(amount) >= threshold)


def summarize_motion(parts: list[MotionComponent]) -> str:
    salient = ", ".join(part.text for part in parts if part.salient)
    return f"salient: {salient or 'none'}; all: {', '.join(part.text for part in parts)}"


@dataclass(frozen=True, eq=False)
class CameraPoses:
    """The estimated cameras of several images of one scene.

    The first registered view is the reference, and an unregistered view's matrices are NaN. If the
    scale is unknown, it is normalized so that the farthest camera is at distance 1.
    """

    images: tuple[Image, ...]
    extrinsics: NDArray[np.float64] = field(repr=False)
    """An (N, 3, 4) array of world-to-camera [R|t] matrices, on OpenCV's axes."""
    intrinsics: NDArray[np.float64] = field(repr=False)
    """An (N, 3, 3) array of pinhole matrices, each in its own image's pixels."""
    units: LengthUnits
    model: str = ""
    device: str | None = None

    def __post_init__(self) -> None:
        count = len(self.images)
        if self.extrinsics.shape != (count, 3, 4) or self.intrinsics.shape != (count, 3, 3):
            raise ValueError(f"{count} images need {count} 3x4 extrinsics and 3x3 intrinsics")
        if (np.abs(np.linalg.det(self.extrinsics[self.registered, :, :3]) - 1) > 0.1).any():
            raise ValueError("the extrinsics do not hold rotations")
        if self.units == "unknown" and self.registered:
            max_distance = np.linalg.norm(self._offsets(), axis=1).max()
            scaled = self.extrinsics * [1, 1, 1, 1 / max_distance if max_distance > 1e-9 else 1]
            object.__setattr__(self, "extrinsics", scaled)

    @property
    def registered(self) -> list[int]:
        return np.flatnonzero(np.isfinite(self.extrinsics).all(axis=(1, 2))).tolist()

    @property
    def unregistered(self) -> list[int]:
        return sorted(set(range(len(self.images))) - set(self.registered))

    @property
    def views(self) -> list[RelativePose]:
        """The pose of each registered view relative to the reference, in image order."""
        if not (registered := self.registered):
            return []
        rotations = self.extrinsics[registered, :, :3]
        forwards = rotations[:, 2] @ rotations[0].T
        forwards /= np.linalg.norm(forwards, axis=1, keepdims=True)
        return [
            RelativePose(index, _to_vector(offset), _to_vector(forward), self.units)
            for index, offset, forward in zip(registered, self._offsets(), forwards, strict=True)
        ]

    def to_dict(self, ids: Sequence[str | None]) -> Json:
        """Convert to the camera tool's JSON, without the matrices. `ids` names the images."""
        return {
            "image_ids": list(ids),
            "num_images": len(ids),
            "coordinate_system": AXES_DESCRIPTION,
            "reference_image_id": next((ids[index] for index in self.registered), None),
            "cameras": [
                {
                    "image_id": ids[view.index],
                    "image_index": view.index,
                    "camera_center_delta": list(view.offset),
                    "forward_direction": list(view.forward),
                    "movement_summary": summarize_motion(view.translations),
                    "rotation_summary": summarize_motion(view.rotations),
                    "yaw_deg": round(view.yaw, 3),
                    "pitch_deg": round(view.pitch, 3),
                }
                for view in self.views
            ],
            "unregistered_image_ids": [ids[index] for index in self.unregistered],
            "units": self.units,
        }

    def _offsets(self) -> NDArray[np.float64]:
        poses = self.extrinsics[self.registered]
        centers = -np.einsum("nji,nj->ni", poses[:, :, :3], poses[:, :, 3])
        return np.asarray((centers - centers[0]) @ poses[0, :, :3].T)


def _to_vector(values: NDArray[np.float64]) -> Vector:
    x, y, z = (values.round(6) + 0.0).tolist()  # adding 0.0 turns -0.0 into 0.0
    return x, y, z


def rescale_intrinsics(
    intrinsics: NDArray[np.float64], model_size: tuple[int, int], size: tuple[int, int]
) -> NDArray[np.float64]:
    """Scale corner-origin intrinsics from a model's input size to an image's `size`."""
    return np.asarray(np.diag([size[0] / model_size[0], size[1] / model_size[1], 1]) @ intrinsics)


def describe_trajectory(cameras: CameraPoses, ids: Sequence[str]) -> str:
    """Describe the camera's motion for the model. At least two views must be registered."""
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
