"""Tracks drawn on one frame: each object's path, as an arrow with its number."""

from __future__ import annotations

import numpy as np
from PIL import Image as PIL
from PIL import ImageDraw, ImageFont

from openvlharness.media.draw import PALETTE
from openvlharness.media.geometry import as_boxes
from openvlharness.media.image import Image, content_id
from openvlharness.media.tracks import Tracks


def paths_picture(tracks: Tracks) -> Image:
    """On the first of the frames that show the most objects.

    It is a map and no overlay, since a report redraws those from boxes, and has no paths.
    """
    frame = max(tracks.frames, key=lambda at: sum(at in track.seen for track in tracks.tracks))
    image, key = tracks.video.frame(frame), content_id(repr(tracks.tracks))
    return image.mapped(key, lambda: _draw(tracks, frame, image.pixels().copy()))


def _draw(tracks: Tracks, frame: int, canvas: PIL.Image) -> PIL.Image:
    unit = max(12, round((canvas.width * canvas.height) ** 0.5 / 32))
    pen, font, line = ImageDraw.Draw(canvas), ImageFont.load_default(unit), max(2, unit // 6)
    for track in tracks.tracks:
        colour = PALETTE[(track.id - 1) % len(PALETTE)]
        if frame in track.seen:
            pen.rectangle(track.seen[frame].box, outline=colour, width=max(1, line // 2))
        boxes = as_boxes([track.seen[at].box for at in sorted(track.seen)])
        path = (boxes[:, :2] + boxes[:, 2:]) / 2
        pen.line(path.ravel().tolist(), colour, line, joint="curve")
        away = path[np.linalg.norm(path - path[-1], axis=1) > unit]
        if len(away):
            back = (away[-1] - path[-1]) * unit / np.linalg.norm(away[-1] - path[-1])
            aside = back[::-1] * (0.5, -0.5)
            head = [path[-1] - back / 3, path[-1] + back + aside, path[-1] + back - aside]
            pen.polygon(np.ravel(head).tolist(), colour)
        x, y = np.clip(path[0], unit, np.subtract(canvas.size, unit)).tolist()
        pen.circle((x, y), 0.8 * unit, colour)
        pen.text((x, y), str(track.id), "black", font, anchor="mm")
    return canvas
