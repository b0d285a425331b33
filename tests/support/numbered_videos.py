"""Small test videos in which each frame encodes its own index."""

from fractions import Fraction

import av
import numpy as np

BITS = 10


def numbered_frame(index, size=(160, 48)):
    """Stripes that spell `index` in binary, which survives any codec."""
    bits = np.array([index >> bit & 1 for bit in range(BITS)], np.uint8) * 255
    row = np.repeat(bits, size[0] // BITS)
    return np.ascontiguousarray(np.broadcast_to(row[None, :, None], (size[1], size[0], 3)))


def read_frame_number(image):
    """Decode the index from a frame drawn by `numbered_frame`."""
    row = np.asarray(image.pixels())[image.height // 2, :, 1]
    width = image.width / BITS
    return sum(int(row[int((bit + 0.5) * width)] > 127) << bit for bit in range(BITS))


def write_video(
    path, frames, *, codec="libx264", fps=25, milliseconds=None, prepare=None, **options
):
    """Encode `frames` to `path`. `prepare` may change the stream. `options` go to the container."""
    frames = list(frames)
    with av.open(str(path), "w", options=options) as container:
        quick = {"preset": "veryfast", "sc_threshold": "0"} if codec == "libx264" else {}
        stream = container.add_stream(codec, fps, quick)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.gop_size = 12
        stream.codec_context.thread_count = 1
        if codec in ("libx264", "mpeg4", "mpeg2video"):
            stream.codec_context.max_b_frames = 2
        unit = Fraction(1, 1000) if milliseconds else 1 / Fraction(fps)
        stream.codec_context.time_base = unit
        if prepare:
            prepare(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = milliseconds[index] if milliseconds else index, unit
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_numbered_video(path, count=60, **options):
    """Write a video of `count` frames, each of which encodes its index."""
    return write_video(path, map(numbered_frame, range(count)), **options)
