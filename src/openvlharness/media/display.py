"""From a picture's stored pixels to what a viewer shows: upright, opaque, 8-bit sRGB."""

from __future__ import annotations

import numpy as np
from PIL import ExifTags, ImageOps
from PIL import Image as PIL

from openvlharness.base.limits import MAX_PIXELS
from openvlharness.media.color import in_srgb, is_srgb
from openvlharness.media.geometry import Size, within
from openvlharness.media.samples import to_8_bit

# Part of the id of each picture that `is_adjusted`. Raise it when such pictures are shown
# differently, so that results cached for their old pixels are not reused.
DISPLAY_VERSION = "display 2"
SIDEWAYS = (5, 6, 7, 8)  # of the EXIF orientations
MIN_STRETCH, MAX_STRETCH = 1.03, 5  # less is rounding, and more is a wrong tag
ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
MIN_CONTRAST = 32  # of a mark against a frame's background
MAX_PIXELS_SEARCHED = 200_000_000  # for a frame that is not empty
WHITE, GREY, BLACK = (255, 255, 255), (128, 128, 128), (0, 0, 0)
LIGHT_LEVEL, DARK_LEVEL = 215, 70  # marks beyond these are lost on white, and on black
MAX_LOST_SHARE = 0.02
MEASURED_SIDE = 1024


def upright_rgb(picture: PIL.Image) -> PIL.Image:
    """What a viewer shows, with no metadata attached. `picture` may be overwritten."""
    if _is_animated(picture):
        picture = _still_frame(picture)
    aspect = pixel_aspect(picture)
    picture.load()
    if _orientation(picture) in SIDEWAYS:
        aspect = 1 / aspect
    ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith(("I", "F")):
        picture = _eight_bit(picture)
    picture = flatten(in_srgb(picture))
    if (size := stretched(picture.size, aspect)) != picture.size:
        picture = picture.resize(size, PIL.Resampling.BICUBIC)
    picture.info = {}  # so that no tag is written back when the pixels are saved
    return picture


def is_shown_as_stored(file: PIL.Image) -> bool:
    """Whether a decoder that ignores all metadata gets the pixels that `upright_rgb` gives."""
    return (
        file.mode in ("RGB", "L")
        and not file.has_transparency_data
        and _orientation(file) not in range(2, 9)
        and not is_adjusted(file)
    )


def is_adjusted(file: PIL.Image) -> bool:
    """Whether showing the file takes more than turning it upright and putting it on white."""
    return (
        file.mode.startswith(("I", "F"))
        or file.info.get("is_adjusted", False)
        or _is_animated(file)
        or stretched(file.size, pixel_aspect(file)) != file.size
        or not is_srgb(file)
        or (file.has_transparency_data and _background(file) != WHITE)
    )


def upright_size(file: PIL.Image) -> Size:
    """The size that `upright_rgb` will give, from the header alone."""
    width, height = stretched(file.size, pixel_aspect(file))
    # Pillow decodes a whole PNG to look for a tag that follows its pixels.
    tagged = file.format != "PNG" or "exif" in file.info
    return (height, width) if tagged and _orientation(file) in SIDEWAYS else (width, height)


def pixel_aspect(picture: PIL.Image) -> float:
    """A stored pixel's width over its height."""
    for key in ("aspect", "jfif_density", "dpi"):
        across, down = picture.info.get(key) or (0, 0)
        if min(across, down) > 0:
            is_plausible = MIN_STRETCH < max(across, down) / min(across, down) <= MAX_STRETCH
            return float(down / across) if is_plausible else 1.0
    return 1.0


def stretched(size: Size, aspect: float, max_pixels: int = MAX_PIXELS) -> Size:
    """The size with square pixels. One side grows, unless that would pass `max_pixels`."""
    width, height = size[0] * max(aspect, 1), size[1] / min(aspect, 1)
    scale = min(1, (max_pixels / (width * height)) ** 0.5)
    return max(1, round(width * scale)), max(1, round(height * scale))


def flatten(picture: PIL.Image) -> PIL.Image:
    """The picture as RGB, on a background that its marks can be seen against."""
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    if picture.mode != "RGBA":
        picture = picture.convert("RGBA")
    canvas = PIL.new("RGB", picture.size, _background(picture))
    canvas.paste(picture, mask=picture)
    return canvas


def _background(picture: PIL.Image) -> tuple[int, int, int]:
    """White, unless light marks border on the transparency: then black, or grey for mixed marks."""
    small = picture.resize(within(picture.size, MEASURED_SIDE), PIL.Resampling.NEAREST).convert(
        "RGBA"
    )
    level, alpha = np.asarray(small.convert("L")), np.asarray(small.getchannel("A"))
    is_lost_on_white = False
    for threshold in (alpha.max() // 2, alpha.max() // 8):  # solid marks, and faint ones
        marks = np.pad(alpha > threshold, 1, "edge")
        inside = marks[:-2, 1:-1] & marks[2:, 1:-1] & marks[1:-1, :-2] & marks[1:-1, 2:]
        outline = level[marks[1:-1, 1:-1] & ~inside]
        is_lost_on_white |= (outline >= LIGHT_LEVEL).sum() > MAX_LOST_SHARE * outline.size
    if not is_lost_on_white:
        return WHITE
    return GREY if (level[alpha > alpha.max() // 2] <= DARK_LEVEL).any() else BLACK


def _is_animated(picture: PIL.Image) -> bool:
    return picture.format in ANIMATED_FORMATS and getattr(picture, "is_animated", False)


def _still_frame(animation: PIL.Image) -> PIL.Image:
    """The first frame or, if that is empty, the one with the most marks on it."""
    first = 1 if animation.info.get("default_image") else 0  # an APNG's stand-in is never played
    budget = max(2, MAX_PIXELS_SEARCHED // (animation.width * animation.height))
    best, best_score = animation, (-1, False)
    for index in range(first, min(getattr(animation, "n_frames", 1), budget)):
        animation.seek(index)
        frame = animation.copy()
        shown = flatten(_eight_bit(frame) if frame.mode.startswith("I") else frame)
        counts = np.reshape(shown.histogram(), (3, 256))
        background = counts.argmax(axis=1, keepdims=True)
        marks = int((counts * (abs(np.arange(256) - background) > MIN_CONTRAST)).sum(axis=1).max())
        if marks and index == first:
            return frame
        # Among plain frames, a colour says more than the white of an empty canvas.
        if (score := (marks, not marks and bool(background.min() < LIGHT_LEVEL))) > best_score:
            best, best_score = frame, score
    return best


def _eight_bit(picture: PIL.Image) -> PIL.Image:
    """Pillow's own conversion clips deep samples to white."""
    samples = np.asarray(picture)
    if picture.format == "PPM" and picture.mode == "I":
        samples = samples.astype(np.uint16)
    # Of the formats that Pillow reads, only TIFF leaves the range of 16-bit samples open.
    has_full_range = picture.format in ("PNG", "PPM", "JPEG2000")
    grey = PIL.fromarray(to_8_bit(samples, 16 if has_full_range else None))
    grey.info = dict(picture.info)
    if (transparent := grey.info.pop("transparency", None)) is not None:
        grey.putalpha(PIL.fromarray(samples != transparent))
    return grey


def _orientation(picture: PIL.Image) -> object:
    return picture.getexif().get(ExifTags.Base.Orientation, 1)
