"""Depth maps, camera poses, and the camera's motion between views."""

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

# Even steps along Smith and van der Walt's colour map (CC0).
INFERNO = (
    *((0, 0, 4), (33, 12, 74), (87, 16, 110), (138, 34, 106), (188, 55, 84)),
    *((228, 90, 49), (249, 142, 9), (249, 203, 53), (252, 255, 164)),
)
COLORMAPS = {"inferno": INFERNO, "grayscale": ((0, 0, 0), (255, 255, 255))}
UNKNOWN_DEPTH_COLOR = (0, 128, 128)  # in neither ramp


@dataclass(frozen=True, eq=False)
class DepthMap:
    """Larger is farther, and 0 is unknown. Relative depth tells only which of two is farther.

    It has its image's size, so that boxes and masks index it directly.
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
        """From dark for the nearest pixel to bright for the farthest, drawn when first needed."""
        key = content_id(self.colormap, self.depth.tobytes())
        return self.image.derive_map(key, self._render_colormap)

    def _render_colormap(self) -> PIL.Image:
        known = self.depth > 0
        near, far = (self.depth[known].min(), self.depth.max()) if known.any() else (0, 0)
        levels = np.where(known, (self.depth - near) * (254 / (far - near or 1)), 255)
        ramp = np.array(COLORMAPS[self.colormap])
        stops = np.linspace(0, 254, len(ramp))
        colours = np.transpose([np.interp(range(255), stops, channel) for channel in ramp.T])
        picture = PIL.fromarray(np.rint(levels).astype(np.uint8))
        picture.putpalette(
            np.vstack([colours.round(), UNKNOWN_DEPTH_COLOR]).astype(np.uint8).tobytes()
        )
        return picture.convert("RGB")


def resize_depth(depth: NDArray[np.float32], size: tuple[int, int]) -> NDArray[np.float32]:
    """`depth` stretched to `size`. What is unknown stays so, and does not pull its neighbours."""

    def stretched(values: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.array(PIL.fromarray(values).resize(size, PIL.Resampling.BILINEAR))

    known = np.isfinite(depth) & (depth > 0)
    values = stretched(np.where(known, depth, 0).astype(np.float32))
    if known.all():
        return values
    weights = stretched(known.astype(np.float32))
    return np.divide(values, weights, out=np.zeros_like(values), where=weights >= 0.5)


Vector = tuple[float, float, float]
LengthUnits = Literal["meters", "unknown"]
AXES_DESCRIPTION = "+X right, +Y down, +Z forward, as seen by the reference camera"

MAX_VIEWS = 64
SALIENT_METERS = 1.0
SALIENT_FRACTION = 1 / 3  # of the longest axis, where there are no metres to go by
SALIENT_DEGREES = 10.0
MIN_TURN_DEGREES = 2.0
MIN_TRANSLATION = 0.02  # in metres, or as a share of the distance to the farthest camera


@dataclass(frozen=True)
class MotionComponent:
    """A movement along one axis, or a turn about one."""

    direction: str
    amount: float
    text: str
    salient: bool


@dataclass(frozen=True)
class RelativePose:
    """The camera of image number `index`, relative to the reference. Angles are in degrees."""

    index: int
    offset: Vector
    forward: Vector
    scale: LengthUnits

    @property
    def yaw(self) -> float:
        """Positive to the right."""
        return math.degrees(math.atan2(self.forward[0], self.forward[2]))

    @property
    def pitch(self) -> float:
        """Positive downwards."""
        x, y, z = self.forward
        return math.degrees(math.atan2(y, math.hypot(x, z)))

    @property
    def translations(self) -> list[MotionComponent]:
        least = SALIENT_METERS
        if self.scale == "unknown":
            least = max(MIN_TRANSLATION, SALIENT_FRACTION * max(map(abs, self.offset)))
        words = ("right", "left"), ("down", "up"), ("forward", "backward")
        return [
            _motion_component(pair, amount, f"{amount:+.2f}", least)
            for pair, amount in zip(words, self.offset, strict=True)
        ]

    @property
    def rotations(self) -> list[MotionComponent]:
        return [
            _motion_component(
                ("right", "left"), self.yaw, f"yaw {self.yaw:+.1f}°", SALIENT_DEGREES
            ),
            _motion_component(
                ("down", "up"), self.pitch, f"pitch {self.pitch:+.1f}°", SALIENT_DEGREES
            ),
        ]

    @property
    def description(self) -> str:
        """As in "moved left and forward, and turned 20° to the right". The largest come first."""
        moves = sorted(self.translations, key=lambda part: -abs(part.amount))
        if self.scale == "meters":
            least = max(MIN_TRANSLATION, SALIENT_FRACTION * abs(moves[0].amount))
            ways = [f"{abs(m.amount):.2f} m {m.direction}" for m in moves if abs(m.amount) >= least]
        else:
            ways = [move.direction for move in moves if move.salient]
        yaw, pitch = self.rotations
        turns = [
            f"{abs(turn.amount):.0f}° {way}"
            for turn, way in ((yaw, f"to the {yaw.direction}"), (pitch, pitch.direction))
            if abs(turn.amount) >= MIN_TURN_DEGREES
        ]
        moved = f"moved {' and '.join(ways)}" if ways else "stayed in place"
        return f"{moved}, and " + (f"turned {' and '.join(turns)}" if turns else "hardly turned")


def _motion_component(
    words: tuple[str, str], amount: float, shown: str, least: float
) -> MotionComponent:
    word = words[0] if amount > 0 else words[1]
    return MotionComponent(word, amount, f"{word} ({shown})", abs(amount) >= least)


def summarize_motion(parts: list[MotionComponent]) -> str:
    salient = ", ".join(part.text for part in parts if part.salient)
    return f"salient: {salient or 'none'}; all: {', '.join(part.text for part in parts)}"


@dataclass(frozen=True, eq=False)
class CameraPoses:
    """For each image, world-to-camera [R|t] on OpenCV's axes, and intrinsics in its own pixels.

    Both are NaN for a view that could not be placed. The first placed view is the reference.
    Where the scale is unknown any length will do, so the camera farthest from it is put at 1.
    """

    images: tuple[Image, ...]
    extrinsics: NDArray[np.float64] = field(repr=False)
    intrinsics: NDArray[np.float64] = field(repr=False)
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
            reach = np.linalg.norm(self._offsets(), axis=1).max()
            scaled = self.extrinsics * [1, 1, 1, 1 / reach if reach > 1e-9 else 1]
            object.__setattr__(self, "extrinsics", scaled)

    @property
    def registered(self) -> list[int]:
        return np.flatnonzero(np.isfinite(self.extrinsics).all(axis=(1, 2))).tolist()

    @property
    def unregistered(self) -> list[int]:
        return sorted(set(range(len(self.images))) - set(self.registered))

    @property
    def views(self) -> list[RelativePose]:
        """The placed ones, in order."""
        if not (placed := self.registered):
            return []
        rotations = self.extrinsics[placed, :, :3]
        forwards = rotations[:, 2] @ rotations[0].T
        forwards /= np.linalg.norm(forwards, axis=1, keepdims=True)
        return [
            RelativePose(index, _to_vector(offset), _to_vector(forward), self.units)
            for index, offset, forward in zip(placed, self._offsets(), forwards, strict=True)
        ]

    def to_dict(self, ids: Sequence[str | None]) -> Json:
        """All but the matrices, under their published names. `ids` name the images."""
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
        centres = -np.einsum("nji,nj->ni", poses[:, :, :3], poses[:, :, 3])
        return np.asarray((centres - centres[0]) @ poses[0, :, :3].T)


@dataclass(frozen=True, eq=False)
class CalibratedDepth(DepthMap):
    """Depth from a model that also estimates the camera. Intrinsics are in the image's pixels."""

    intrinsics: NDArray[np.float64] | None = field(default=None, repr=False)
    extrinsics: NDArray[np.float64] | None = field(default=None, repr=False)


def _to_vector(values: NDArray[np.float64]) -> Vector:
    x, y, z = (values.round(6) + 0.0).tolist()  # the addition clears negative zeros
    return x, y, z


def rescale_intrinsics(
    intrinsics: NDArray[np.float64], seen: tuple[int, int], size: tuple[int, int]
) -> NDArray[np.float64]:
    """A camera's intrinsics at `size`, from those at the width and height that a model saw."""
    return np.asarray(np.diag([size[0] / seen[0], size[1] / seen[1], 1]) @ intrinsics)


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
