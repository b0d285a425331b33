"""A synthetic 3D scene of coloured blocks on a floor, with backends that return ground truth.

The world is the kernel's: +Y up, the floor at Y = 0, and an unturned camera faces -Z.
"""

from dataclasses import replace

import numpy as np
from PIL import Image as PIL

from openvlharness.backends.protocols import UnknownPhraseError
from openvlharness.media.decode import image_from_pil
from openvlharness.media.detections import Detections, RleMask
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.scene import ReconstructedScene, SceneView, pinhole_matrix

SIZE, INTRINSICS = (320, 240), pinhole_matrix(240, 240, 159.5, 119.5)
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220), "floor": (150,) * 3}


def rotation_matrix(axis, degrees):
    a, b = (axis + 1) % 3, (axis + 2) % 3
    cos, sin, matrix = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), np.eye(4)
    matrix[[a, a, b, b], [a, b, a, b]] = cos, -sin, sin, cos
    return matrix


def rigid_transform(shift=(0, 0, 0), left=0, up=0, roll=0):
    """Return a 4x4 transform from a translation and rotations in degrees."""
    matrix = rotation_matrix(1, left) @ rotation_matrix(0, up) @ rotation_matrix(2, roll)
    matrix[:3, 3] = shift
    return matrix


def camera_pose(x=0, z=0, left=0, up=-15, roll=0):
    """Return the camera-to-world matrix of a camera 1.5 m above the floor."""
    return rigid_transform((x, 1.5, z), left, up, roll) @ np.diag([1.0, -1, -1, 1])


def block_bounds(x, z, side=0.6):
    """Return the two opposite corners of a cube that stands on the floor at (x, z)."""
    return np.array([[x - side / 2, 0, z - side / 2], [x + side / 2, side, z + side / 2]])


class BlockScene:
    """It reports its reconstructions in the frame `reported_in`, as no backend knows up."""

    def __init__(self):
        self.reported_in = rigid_transform((3, -2, 5), 70, 40, -25)
        self.unplaced = set()
        self.segmented = 0
        self._views = {}

    def photo(self, pose, **blocks):
        rows, columns = np.indices(SIZE[::-1])
        pixels = np.stack([columns, rows, np.ones_like(rows)], axis=2)
        rays = pixels @ (pose[:3, :3] @ np.linalg.inv(INTRINSICS)).T + 1e-12
        depth, colours = np.full(rows.shape, np.inf), np.full((*rows.shape, 3), 255, np.uint8)
        for name, corners in {"floor": np.array([[-9, -1, -9], [9, 0, 9]]), **blocks}.items():
            planes = (corners[:, None, None] - pose[:3, 3]) / rays
            enters, leaves = planes.min(axis=0).max(axis=2), planes.max(axis=0).min(axis=2)
            hit = (enters > 0) & (enters < leaves) & (enters < depth)
            depth[hit], colours[hit] = enters[hit], COLOURS[name]
        self._views[colours.tobytes()] = pose, depth
        return image_from_pil(PIL.fromarray(colours), "blocks", PixelCache())

    async def reconstruct(self, images, context, intrinsics=None):
        self.intrinsics, views = intrinsics, []
        for at, image in enumerate(images):
            pose, depth = self._views[image.pixels().tobytes()]
            view = SceneView(image, self.reported_in @ pose, INTRINSICS, depth, np.ones_like(depth))
            views.append(None if at in self.unplaced else view)
        return ReconstructedScene(
            tuple(images), tuple(views), "meters", model="blocks", metric_scale=2.0
        )

    async def detect(self, image, phrase, context):
        if phrase not in COLOURS:
            raise UnknownPhraseError(phrase, "Blocks")
        y, x = np.nonzero(_colour_mask(image, phrase))
        boxes = [(x.min(), y.min(), x.max() + 1, y.max() + 1)] if len(x) else []
        return Detections(image, phrase, boxes, [0.9] * len(boxes), [phrase] * len(boxes))

    async def segment(self, found, context):
        self.segmented += 1
        masks = (_colour_mask(found.image, label.partition("_")[0]) for label in found.labels)
        return replace(found, masks=tuple(map(RleMask.from_array, masks)))

    async def outline(self, image, seeds, context):
        """The block under the first point, or under the middle of the box."""
        (seed,) = seeds
        x, y = np.reshape(seed.box, (2, 2)).mean(axis=0) if seed.box else seed.points[0]
        there = (
            name for name in ("red", "green", "blue") if _colour_mask(image, name)[int(y), int(x)]
        )
        if name := next(there, None):
            return await self.segment(await self.detect(image, name, context), context)
        empty = RleMask.from_array(np.zeros(image.size[::-1], bool))
        return Detections(image, seed.label, [(0, 0, 0, 0)], [0], [seed.label], masks=(empty,))


def _colour_mask(image, name):
    return (np.asarray(image.pixels()) == COLOURS[name]).all(axis=2)
