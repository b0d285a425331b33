"""Converting a decoded image to what a viewer would show: upright, opaque, 8-bit sRGB."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, ImageOps
from PIL import Image as PIL

from openvlharness.base.errors import MAX_PIXELS
from openvlharness.media.color import convert_to_srgb, is_srgb
from openvlharness.media.geometry import Size, fit_size

NO_DATA_VALUES = (-9999, -99999, -32767, -32768)  # conventional in GIS, and often not declared
NO_DATA_MAGNITUDE = 1e30
OUTLIER_SPANS = 20
OVERSHOOT = 0.05  # filters and resampling leave values a little outside the nominal range
MAX_SAMPLES_MEASURED = 4_000_000
STRIP_ROWS = 256

# Part of the id of each image for which `is_adjusted` is true. Increment it when such images are
# rendered differently, so that results cached for their old pixels are not reused.
DISPLAY_VERSION = "display 2"
SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
MIN_STRETCH, MAX_STRETCH = 1.03, 5  # less is rounding, and more is a wrong tag
ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
MIN_CONTRAST = 32  # between a foreground pixel and the frame's background
MAX_PIXELS_SEARCHED = 200_000_000  # in an animation, for a frame that is not blank
WHITE, GREY, BLACK = (255, 255, 255), (128, 128, 128), (0, 0, 0)
LIGHT_LEVEL, DARK_LEVEL = 215, 70  # lighter is invisible on white, and darker on black
MAX_INVISIBLE_FRACTION = 0.02
BACKGROUND_SAMPLE_SIDE = 1024


def upright_rgb(image: PIL.Image) -> PIL.Image:
    """Convert a Pillow image to upright, opaque sRGB without metadata. It may modify `image`."""
    if _is_animated(image):
        image = _still_frame(image)
    aspect = pixel_aspect(image)
    image.load()
    if _orientation(image) in SIDEWAYS:
        aspect = 1 / aspect
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bit_image(image)
    image = flatten(convert_to_srgb(image))
    if (size := square_pixel_size(image.size, aspect)) != image.size:
        image = image.resize(size, PIL.Resampling.BICUBIC)
    image.info = {}  # so that no tag is written back when the pixels are saved
    return image


def is_shown_as_stored(file: PIL.Image) -> bool:
    """Return whether a decoder that ignores metadata gets the same pixels as `upright_rgb`."""
    return (
        file.mode in ("RGB", "L")
        and not file.has_transparency_data
        and _orientation(file) not in range(2, 9)
        and not is_adjusted(file)
    )


def is_adjusted(file: PIL.Image) -> bool:
    """Return whether displaying an image takes more than EXIF rotation and a white background."""
    return (
        file.mode.startswith(("I", "F"))
        or file.info.get("is_adjusted", False)
        or _is_animated(file)
        or square_pixel_size(file.size, pixel_aspect(file)) != file.size
        or not is_srgb(file)
        or (file.has_transparency_data and _choose_background(file) != WHITE)
    )


def upright_size(file: PIL.Image) -> Size:
    """Compute an image's displayed size from its header, without decoding the pixels."""
    width, height = square_pixel_size(file.size, pixel_aspect(file))
    # Pillow decodes a whole PNG to look for a tag that follows its pixels.
    tagged = file.format != "PNG" or "exif" in file.info
    return (height, width) if tagged and _orientation(file) in SIDEWAYS else (width, height)


def pixel_aspect(image: PIL.Image) -> float:
    """Return an image's pixel aspect ratio (width over height), or 1 if its tag is implausible."""
    for key in ("aspect", "jfif_density", "dpi"):
        x_density, y_density = image.info.get(key) or (0, 0)
        if min(x_density, y_density) > 0:
            stretch = max(x_density, y_density) / min(x_density, y_density)
            return float(y_density / x_density) if MIN_STRETCH < stretch <= MAX_STRETCH else 1.0
    return 1.0


def square_pixel_size(size: Size, aspect: float) -> Size:
    """Return the size after correcting non-square pixels by enlarging, within `MAX_PIXELS`."""
    width, height = size[0] * max(aspect, 1), size[1] / min(aspect, 1)
    scale = min(1, (MAX_PIXELS / (width * height)) ** 0.5)
    return max(1, round(width * scale)), max(1, round(height * scale))


def flatten(image: PIL.Image) -> PIL.Image:
    """Convert an image to RGB, compositing any transparency on a contrasting background."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    if image.mode != "RGBA":
        image = image.convert("RGBA")
    canvas = PIL.new("RGB", image.size, _choose_background(image))
    canvas.paste(image, mask=image)
    return canvas


def _choose_background(image: PIL.Image) -> tuple[int, int, int]:
    """Choose the background for a transparent image so that its content stays visible.

    It is white, unless light pixels border the transparency. Then it is black, or grey if the image
    has dark pixels too.
    """
    size = fit_size(image.size, BACKGROUND_SAMPLE_SIDE)
    small = image.resize(size, PIL.Resampling.NEAREST).convert("RGBA")
    level, alpha = np.asarray(small.convert("L")), np.asarray(small.getchannel("A"))
    is_invisible_on_white = False
    for threshold in (alpha.max() // 2, alpha.max() // 8):  # opaque and faint foreground
        mask = np.pad(alpha > threshold, 1, "edge")
        inside = mask[:-2, 1:-1] & mask[2:, 1:-1] & mask[1:-1, :-2] & mask[1:-1, 2:]
        outline = level[mask[1:-1, 1:-1] & ~inside]
        light_pixels = (outline >= LIGHT_LEVEL).sum()
        is_invisible_on_white |= light_pixels > MAX_INVISIBLE_FRACTION * outline.size
    if not is_invisible_on_white:
        return WHITE
    return GREY if (level[alpha > alpha.max() // 2] <= DARK_LEVEL).any() else BLACK


def _is_animated(image: PIL.Image) -> bool:
    return image.format in ANIMATED_FORMATS and getattr(image, "is_animated", False)


def _still_frame(animation: PIL.Image) -> PIL.Image:
    """Choose an animation's first frame or, if that is blank, the frame with the most content."""
    first = 1 if animation.info.get("default_image") else 0  # an APNG's default image is not played
    max_frames = max(2, MAX_PIXELS_SEARCHED // (animation.width * animation.height))
    best, best_score = animation, (-1, False)
    for index in range(first, min(getattr(animation, "n_frames", 1), max_frames)):
        animation.seek(index)
        frame = animation.copy()
        flattened = flatten(_to_8_bit_image(frame) if frame.mode.startswith("I") else frame)
        counts = np.reshape(flattened.histogram(), (3, 256))
        background = counts.argmax(axis=1, keepdims=True)
        contrasts = abs(np.arange(256) - background) > MIN_CONTRAST
        foreground = int((counts * contrasts).sum(axis=1).max())
        if foreground and index == first:
            return frame
        # Among blank frames, prefer a coloured one to an empty white canvas.
        score = foreground, not foreground and bool(background.min() < LIGHT_LEVEL)
        if score > best_score:
            best, best_score = frame, score
    return best


def _to_8_bit_image(image: PIL.Image) -> PIL.Image:
    """Convert a high-bit-depth greyscale image to 8 bits. Pillow's conversion would clip it."""
    samples = np.asarray(image)
    if image.format == "PPM" and image.mode == "I":
        samples = samples.astype(np.uint16)
    grey = PIL.fromarray(to_8_bit(samples))
    grey.info = dict(image.info)
    if (transparent := grey.info.pop("transparency", None)) is not None:
        grey.putalpha(PIL.fromarray(samples != transparent))
    return grey


def _orientation(image: PIL.Image) -> object:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def to_8_bit(
    samples: NDArray[Any], bits: int | None = None, no_data: float | None = None
) -> NDArray[np.uint8]:
    """Scale high-bit-depth or floating-point samples to 0-255. No-data samples become black.

    Args:
        samples: An array whose first axis is the image's rows.
        bits: How many bits of an unsigned sample are used, if the file says so.
        no_data: The value that the file declares to mean "no data".
    """
    black, white = _display_range(samples, bits, no_data)
    levels = np.empty(samples.shape, np.uint8)
    for top in range(0, len(samples), STRIP_ROWS):
        strip = samples[top : top + STRIP_ROWS]
        values = np.where(_has_data(strip, no_data), strip, np.float64(black)).clip(black, white)
        levels[top : top + STRIP_ROWS] = np.rint((values - black) * (255 / (white - black)))
    return levels


def _display_range(
    samples: NDArray[Any], bits: int | None, no_data: float | None
) -> tuple[float, float]:
    """Choose the sample values that map to black and white.

    A fixed range is used wherever one fits, so that the brighter of two images stays brighter.
    """
    bits = bits or 8 * samples.itemsize
    if samples.dtype.kind == "u" and bits <= 16:
        return 0, 2**bits - 1
    low_value, high_value = _data_range(samples, no_data)
    scales = (1, 255) if samples.dtype.kind == "f" else (255, 2**16 - 1, 2**bits - 1)
    for scale in scales:
        fits = -OVERSHOOT * scale <= low_value and high_value <= (1 + OVERSHOOT) * scale
        if fits and (high_value > scale / 16 or low_value == high_value):
            return 0, scale
    return (low_value, high_value) if low_value < high_value else (0, abs(high_value))


def _data_range(samples: NDArray[Any], no_data: float | None) -> tuple[float, float]:
    """Return the minimum and maximum of the samples, ignoring no-data values and far outliers."""
    step = int((samples.size / MAX_SAMPLES_MEASURED) ** 0.5) + 1
    measured = samples[::step, ::step]
    values = measured[_has_data(measured, no_data)].astype(np.float64)
    if not values.size:
        return 0, 0
    low, high = np.percentile(values, (1, 99))
    if margin := OUTLIER_SPANS * (high - low):
        values = values[(low - margin <= values) & (values <= high + margin)]
    return float(values.min()), float(values.max())


def _has_data(samples: NDArray[Any], no_data: float | None) -> NDArray[np.bool_]:
    declared = () if no_data is None else (no_data,)
    is_finite = np.abs(samples) < np.float64(NO_DATA_MAGNITUDE)
    valid: NDArray[np.bool_] = is_finite & ~np.isin(samples, (*NO_DATA_VALUES, *declared))
    return valid
