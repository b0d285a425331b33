"""Writing a copy of a video with tracked objects outlined and numbered."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import IO

import numpy as np
from PIL import ImageDraw, ImageFont

from openvlharness.media.draw import PALETTE
from openvlharness.media.geometry import Box
from openvlharness.media.video import Video

TrackPath = tuple[Sequence[tuple[float, float]], Mapping[float, Box]]
"""The stretches of time in which an object is seen, and its boxes by second."""
TIME_BASE = Fraction(1, 1000)


def write_marked_video(
    file: IO[bytes], video: Video, paths: Sequence[TrackPath], line: Box | None
) -> None:
    """Write H.264 without sound. Between the frames that were searched, a box moves evenly."""
    import av

    size = video.size
    unit = max(12, min(size) // 18)
    font, frames = ImageFont.load_default(unit), range(video.total_frames)
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", round(video.fps or 1) or 1, {"preset": "veryfast"})
        stream.width, stream.height = (side + side % 2 for side in size)
        stream.codec_context.time_base = TIME_BASE
        for index, pixels in zip(frames, video.frame_source.decode(frames), strict=True):
            time, canvas = video.seconds(index), pixels.resize(size)
            draw = ImageDraw.Draw(canvas)
            if line:
                draw.line(line, "white", unit // 6)
            for number, (visits, boxes) in enumerate(paths, 1):
                if any(first - 0.01 <= time <= last + 0.01 for first, last in visits):
                    edges = zip(*boxes.values(), strict=True)
                    box = [float(np.interp(time, [*boxes], edge)) for edge in edges]
                    color = PALETTE[(number - 1) % len(PALETTE)]
                    draw.rectangle(box, outline=color, width=unit // 6)
                    corner = box[0] + unit / 3, box[1] + unit / 6
                    draw.text(corner, str(number), color, font, stroke_width=2, stroke_fill="black")
            frame = av.VideoFrame.from_image(canvas)
            frame.pts, frame.time_base = round(time / TIME_BASE), TIME_BASE
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
