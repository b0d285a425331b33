"""A synthetic tray of pills, and a counter that finds its pills by their pixels."""

import numpy as np
from PIL import Image as PIL
from PIL import ImageDraw

from openvlharness.media.detections import Detections, RleMask

PILLS = [(x, y, x + 44, y + 44) for x, y in ((30, 40), (140, 25), (250, 70), (80, 160), (200, 200))]


def draw_tray(boxes=PILLS, size=(340, 280)):
    picture = PIL.new("RGB", size, "#3c4656")
    pen = ImageDraw.Draw(picture)
    for left, top, right, bottom in boxes:
        pen.ellipse((left, top, right, bottom), "#f4f1e8", "#b8b4a8")
        middle = (top + bottom) / 2
        pen.line((left + 6, middle, right - 6, middle), "#b8b4a8")
    return picture


class PillCounter:
    """An `ObjectCounter` that reports `boxes`, and records the examples of each call."""

    def __init__(self, boxes=PILLS, unreliable=""):
        self.boxes, self.unreliable, self.calls = boxes, unreliable, []

    async def count(self, image, examples, context):
        self.calls.append([tuple(round(edge) for edge in box) for box in examples])
        masks = [np.asarray(draw_tray([box], image.size))[..., 0] > 128 for box in self.boxes]
        return Detections(
            image,
            "object",
            self.boxes,
            [0.9] * len(masks),
            ("object",) * len(masks),
            masks=tuple(map(RleMask.from_array, masks)),
            unreliable=self.unreliable,
        )
