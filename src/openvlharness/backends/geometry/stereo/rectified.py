"""Two views redrawn so that every point of the scene lies in the same row of both.

A row is a plane through both cameras, and a column is an angle from the line that joins them.
Unlike the usual flat rectification, this also holds for a camera that moves forward.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from openvlharness.media.geometry import within
from openvlharness.media.scene import Map, Matrix, resized_lens, unprojected

Grey = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Shot:
    """A placed view in grey, with intrinsics at that size."""

    pixels: Grey
    lens: Matrix
    pose: Matrix

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    def within(self, side: int) -> Shot:
        import cv2

        if (size := within(self.size, side)) == self.size:
            return self
        pixels = cv2.resize(self.pixels, size, interpolation=cv2.INTER_AREA)
        lens = resized_lens(self.lens, self.size, size)
        return Shot(np.asarray(pixels, np.uint8), lens, self.pose)


class Rectified:
    """It covers all that `shot` sees, and `spare` columns on its left for where `other` sees it.

    A point's column in `other` is less than that in `shot` by its parallax, in steps of `step`.
    """

    def __init__(self, shot: Shot, other: Shot, spare: int) -> None:
        baseline = shot.pose[:3, 3] - other.pose[:3, 3]
        self._length = float(np.linalg.norm(baseline))
        along = baseline / self._length
        # Angles about the baseline count from the line of sight, so that their seam is behind it.
        sight = shot.pose[:3, 2] if abs(shot.pose[:3, 2] @ along) < 0.999 else shot.pose[:3, 1]
        side = np.cross(along, sight)
        side /= np.linalg.norm(side)
        self._axes = np.array([along, side, np.cross(side, along)])

        turn = np.eye(4)
        turn[:3, :3] = self._axes @ shot.pose[:3, :3]
        rays = unprojected(np.ones(shot.pixels.shape, np.float32), shot.lens, turn)
        self._stretch = np.linalg.norm(rays, axis=2)
        self._off_line = np.arccos((rays[..., 0] / self._stretch).clip(-1, 1))
        about = np.arctan2(rays[..., 1], rays[..., 2])

        self.step = step_of(shot)
        row_step = self.step / float(np.sin(self._off_line).max())
        self._columns = (self._off_line - self._off_line.min()) / self.step + spare
        self._rows = (about - about.min()) / row_step
        steps = np.arange(int(self._columns.max()) + 2) - spare
        self._column_angles = self._off_line.min() + steps * self.step
        self._row_angles = about.min() + np.arange(int(self._rows.max()) + 2) * row_step

    def drawn(self, shot: Shot) -> tuple[Grey, NDArray[np.bool_]]:
        """Either view's picture, and where it has one."""
        import cv2

        toward = shot.lens @ shot.pose[:3, :3].T @ self._axes.T
        rows, columns = self._row_angles, self._column_angles.astype(np.float32)
        x, y, z = (
            np.float32(a) * np.cos(columns)
            + np.outer((b * np.sin(rows) + c * np.cos(rows)).astype(np.float32), np.sin(columns))
            for a, b, c in toward
        )
        ahead = (z > 1e-6) & (columns > 0)
        x, y = (np.divide(v, z, out=np.full_like(v, -1), where=ahead) for v in (x, y))
        width, height = shot.size
        seen = (x >= -0.5) & (x <= width - 0.5) & (y >= -0.5) & (y <= height - 0.5)
        x, y = x.clip(0, width - 1), y.clip(0, height - 1)
        return np.asarray(cv2.remap(shot.pixels, x, y, cv2.INTER_LINEAR), np.uint8), seen

    def undrawn(self, values: Map) -> Map:
        """For each of the shot's own pixels, the nearest of `values`."""
        rows, columns = (np.rint(each).astype(np.intp) for each in (self._rows, self._columns))
        return np.asarray(values[rows, columns])

    def depth(self, parallax: Map) -> Map:
        """By the law of sines, from each pixel's parallax in steps. 0 where there is none."""
        angle = parallax * np.float32(self.step)
        far = self._length * np.sin(self._off_line - angle) / self._stretch
        depth = np.divide(far, np.sin(angle), out=np.zeros_like(far), where=angle > 0)
        return np.asarray(depth.clip(min=0), np.float32)


def step_of(shot: Shot) -> float:
    """The angle of one pixel, in radians."""
    return 1 / float(max(shot.lens[0, 0], shot.lens[1, 1]))
