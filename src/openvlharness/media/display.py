"""From an image's stored samples to what a viewer shows: upright, opaque, 8-bit sRGB."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, ImageOps
from PIL import Image as PIL

from openvlharness.base.errors import MAX_PIXELS
from openvlharness.media.color import ColorSpace, in_srgb, is_srgb
from openvlharness.media.geometry import Size, fit_size

SENSOR_MAX = 2**12 - 1
NO_DATA_VALUES = (-9999, -99999, -32767, -32768)  # customary in maps, and often not declared
NO_DATA_MAGNITUDE = 1e30
OUTLIER_SPANS = 20
OVERSHOOT = 0.05  # filters and resampling leave values a little outside the nominal range
MAX_SAMPLES_MEASURED = 4_000_000
STRIP_ROWS = 256


def to_8_bit(
    samples: NDArray[Any], bits: int | None = None, no_data: float | None = None
) -> NDArray[np.uint8]:
    """Rows of samples as levels from 0 to 255. Samples that hold no data are black.

    Args:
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
    """The values shown as black and white.

    A fixed range is used wherever one fits, so that the brighter of two pictures stays brighter.
    """
    # Many cameras and scanners store 12 bits in 16. At full scale such a scene is black.
    may_be_sensor_data = bits is None and samples.dtype.kind == "u" and samples.itemsize == 2
    if may_be_sensor_data and 2 * int(samples.min()) < int(samples.max()) <= SENSOR_MAX:
        return 0, SENSOR_MAX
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
    """The least and greatest value, leaving out a few that lie far from all others."""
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


HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
AVIF_BRANDS = (b"avif", b"avis")
FULL_BOXES = (b"meta", b"iref")  # their children follow a version and flags
MAX_BOXES = 4096  # in one parent


def display_info(data: bytes) -> dict[str, Any]:
    """The primary image's colour space and pixel aspect, as entries for Pillow's `info`."""
    properties = [
        box for span in _find(data, b"meta", b"iprp", b"ipco") for box in _boxes(data, *span)
    ]
    info: dict[str, Any] = {}
    wanted = set(_primary_properties(data))
    for index, (kind, start, end) in enumerate(properties, 1):
        if index not in wanted or end - start < 8:
            continue
        if kind == b"colr" and data[start : start + 4] == b"nclx":
            info["color_space"] = ColorSpace(*struct.unpack_from(">HH", data, start + 4))
        elif kind == b"pasp":  # a pixel's width and height, where `aspect` holds densities
            info["aspect"] = struct.unpack_from(">II", data, start)[::-1]
    return info


def repair_avif(data: bytes) -> bytes:
    """Corrects two faults of early encoders of AVIF with alpha, which browsers tolerate.

    libavif refuses two `ipma` boxes with the same version and flags, and a reference to item 0.
    """
    repaired = bytearray(data)
    for count, (start, _) in enumerate(_find(data, b"meta", b"iprp", b"ipma")):
        repaired[start + 2] = count % 256  # flags that have no meaning
    for start, end in _find(data, b"meta", b"iref", b"auxl"):
        if end - start == 6 and data[end - 2 : end] == b"\0\0":
            repaired[end - 2 : end] = (_primary_item(data) & 0xFFFF).to_bytes(2)
    return data if repaired == data else bytes(repaired)


def _primary_item(data: bytes) -> int:
    ids = (data[start + 4 : min(end, start + 8)] for start, end in _find(data, b"meta", b"pitm"))
    return int.from_bytes(next(ids, b""))


def _primary_properties(data: bytes) -> Iterator[int]:
    """The numbers, from 1, of the properties that belong to the primary image."""
    primary = _primary_item(data)
    for start, end in _find(data, b"meta", b"iprp", b"ipma"):
        id_size, index_size = 4 if data[start] else 2, 2 if data[start + 3] & 1 else 1
        entry, mask = start + 8, 2 ** (8 * index_size - 1) - 1
        while entry + id_size < end:
            item, first = int.from_bytes(data[entry : entry + id_size]), entry + id_size + 1
            entry = first + index_size * data[first - 1]
            if item == primary:
                for at in range(first, entry, index_size):
                    yield int.from_bytes(data[at : at + index_size]) & mask


def _find(data: bytes, *path: bytes) -> list[tuple[int, int]]:
    """Where the content of each box at `path` starts and ends."""
    spans = [(0, len(data))]
    for name in path:
        skip = 4 if name in FULL_BOXES else 0
        boxes = (box for span in spans for box in _boxes(data, *span))
        spans = [(start + skip, end) for kind, start, end in boxes if kind == name]
    return spans


def _boxes(data: bytes, start: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    for _ in range(MAX_BOXES):
        size, header = int.from_bytes(data[start : start + 4]), 8
        if size == 1:
            size, header = int.from_bytes(data[start + 8 : start + 16]), 16
        if not header <= size <= end - start:
            return
        yield data[start + 4 : start + 8], start + header, start + size
        start += size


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
    small = picture.resize(fit_size(picture.size, MEASURED_SIDE), PIL.Resampling.NEAREST).convert(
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
