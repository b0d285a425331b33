"""Views of any shape on the one picture size that a network takes, with nothing cropped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.media.geometry import Size, scaled
from openvlharness.media.image import Image
from openvlharness.media.scene import Matrix, SceneView, pinhole, resized_lens

Numbers = NDArray[np.floating]

MOST_STRETCH = 1.04  # a view whose shape is further from the canvas's gets margins
MARGIN_COLOUR = (255, 255, 255)


@dataclass(frozen=True)
class Canvas:
    size: Size

    @classmethod
    def nearest(cls, sizes: Sequence[Size], images: Sequence[Image]) -> Canvas:
        aspect = usual_aspect(images)
        return cls(min(sizes, key=lambda size: abs(math.log(size[0] / size[1] / aspect))))

    def picture(self, image: Image) -> PIL.Image:
        size, corner = self._place(image)
        picture = PIL.new("RGB", self.size, MARGIN_COLOUR)
        picture.paste(image.pixels().resize(size, PIL.Resampling.LANCZOS), corner)
        return picture

    def lens(self, image: Image, lens: Matrix) -> Matrix:
        """The image's intrinsics in the canvas's pixels."""
        size, corner = self._place(image)
        return pinhole(1, 1, *corner) @ resized_lens(lens, image.size, size)

    def view(
        self, image: Image, pose: Numbers, lens: Numbers, depth: Numbers, confidence: Numbers
    ) -> SceneView:
        """From what a network gave for the whole canvas."""
        if depth.shape != self.size[::-1]:
            raise ValueError(f"it gave maps of shape {depth.shape} for pictures of {self.size}")
        (width, height), (left, top) = self._place(image)
        own = pinhole(1, 1, -left, -top) @ np.asarray(lens, np.float64)
        return SceneView(
            image,
            np.asarray(pose, np.float64),
            resized_lens(own, (width, height), image.size),
            depth[top : top + height, left : left + width].astype(np.float32),
            confidence[top : top + height, left : left + width].astype(np.float32),
        )

    def _place(self, image: Image) -> tuple[Size, Size]:
        """The image's size on the canvas, and its top left corner."""
        scales = self.size[0] / image.width, self.size[1] / image.height
        if max(scales) <= MOST_STRETCH * min(scales):
            return self.size, (0, 0)
        width, height = scaled(image.size, min(scales))
        return (width, height), ((self.size[0] - width) // 2, (self.size[1] - height) // 2)


def usual_aspect(images: Sequence[Image]) -> float:
    return float(np.exp(np.median([math.log(image.width / image.height) for image in images])))
