"""Videos of coloured squares, which `SquareFinder` detects exactly."""

from PIL import Image as PIL

from openvlharness.media.decode import image_from_pil
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.video import Video


def square_box(left, top, side=40):
    return left, top, left + side, top + side


def squares_video(frames, fps=1):
    """Each frame is a dictionary from a colour to its boxes."""
    cache, pictures = PixelCache(), []
    for frame in frames:
        canvas = PIL.new("RGB", (320, 180), (128, 128, 128))
        for colour, boxes in frame.items():
            for corners in boxes:
                canvas.paste(colour, corners)
        pictures.append(image_from_pil(canvas, "frame", cache))
    return Video.from_frames("scene", pictures, fps=fps)
