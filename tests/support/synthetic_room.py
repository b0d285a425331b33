"""A synthetic textured room with a crate, rendered with ground-truth depth from any camera.

Its axes are a level camera's: +X right, +Y down, +Z ahead. The floor is 1.4 m below the origin.
"""

import numpy as np
from PIL import Image as PIL

from openvlharness.media.cameras import CameraPoses
from openvlharness.media.decode import image_from_pil
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.scene import (
    ReconstructedScene,
    SceneView,
    extrinsics_to_pose,
    pinhole_matrix,
    to_corner_origin,
)
from tests.support.workers import extrinsics_matrix

SIZE, INTRINSICS = (320, 240), pinhole_matrix(280, 280, 159.5, 119.5)
FLOOR = 1.4
WALLS = np.array([[-2.5, -1.6, -3], [2.5, FLOOR, 5]])
CRATE = np.array([[-1.2, 0.3, 2.6], [-0.2, FLOOR, 3.4]])
NOISE = np.random.default_rng(7).random((64, 64, 64))


def camera_pose(centre=(0, 0, 0), yaw=0.0, pitch=0.0):
    return extrinsics_to_pose(extrinsics_matrix(np.array(centre, float), yaw, pitch))


def true_depth(to_world, lens=INTRINSICS, size=SIZE):
    """Ray-cast the room from a camera, giving each pixel's depth and 3D point."""
    rows, columns = np.indices(size[::-1])
    pixels = np.stack([columns, rows, np.ones_like(rows)], axis=2)
    rays, start = pixels @ (to_world[:3, :3] @ np.linalg.inv(lens)).T + 1e-12, to_world[:3, 3]
    walls, crate = ((box[:, None, None] - start) / rays for box in (WALLS, CRATE))
    enters, leaves = crate.min(axis=0).max(axis=2), crate.max(axis=0).min(axis=2)
    depth = np.where((enters > 0) & (enters < leaves), enters, walls.max(axis=0).min(axis=2))
    return depth, start + rays * depth[..., None]


def render_room(to_world, lens=INTRINSICS, size=SIZE, plain=None):
    """Render the room from a camera. `plain` marks the points that have no texture."""
    from scipy.ndimage import map_coordinates

    points = true_depth(to_world, lens, size)[1]
    cells = np.moveaxis(points, 2, 0) + 0.123
    shade = sum(map_coordinates(NOISE, cells * n, order=1, mode="grid-wrap") for n in (4, 9, 19))
    shade = (128 + 130 * (shade - 1.5)).clip(0, 255)
    if plain:
        shade[plain(points)] = 128
    return image_from_pil(
        PIL.fromarray(shade.astype(np.uint8)).convert("RGB"), "room", PixelCache()
    )


def exact_reconstruction(cameras, units="meters"):
    """The exact reconstruction."""
    image = image_from_pil(PIL.new("RGB", SIZE), "blank", PixelCache())
    depths = [true_depth(each)[0] for each in cameras]
    views = [
        SceneView(image, c, INTRINSICS, d, d * 0 + 1) for c, d in zip(cameras, depths, strict=True)
    ]
    return ReconstructedScene((image,) * len(views), tuple(views), units)


class KnownPoses:
    """A pose estimator that is told the answer. None is a view that it cannot place."""

    def __init__(self, cameras):
        self.cameras = cameras

    async def locate(self, images, context):
        unknown = np.full((3, 4), np.nan)
        poses = [unknown if each is None else np.linalg.inv(each)[:3] for each in self.cameras]
        lenses = np.array([to_corner_origin(INTRINSICS)] * len(images))
        return CameraPoses(tuple(images), np.array(poses), lenses, "meters", model="known")
