"""From a file's bytes to upright RGB pixels. Nothing else in the package decodes a picture."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile

from PIL import Image as PIL
from PIL import UnidentifiedImageError

from openvlharness.base.errors import MediaError
from openvlharness.base.limits import MAX_PIXELS, MEGABYTE
from openvlharness.base.text import one_line
from openvlharness.media import heif, jpeg, tiff
from openvlharness.media.color import ColorSpace
from openvlharness.media.display import (
    DISPLAY_VERSION,
    is_adjusted,
    is_shown_as_stored,
    upright_rgb,
)
from openvlharness.media.image import Image, content_id
from openvlharness.media.metadata import png_chunks, strip_metadata
from openvlharness.media.pixels import PixelCache

# Pillow reads more, but some of its plug-ins run other programs or accept almost any bytes.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF", "JPEG2000", "PPM", "ICO")
LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "HEIF", "AVIF", "JPEG2000")
SIGNATURES = (jpeg.SIGNATURE, b"\x89PNG", b"GIF8")
UNSUPPORTED_FORMATS = {
    rb"\xff\x0a|\0\0\0\x0cJXL ": "JPEG XL",
    rb"II\xbc": "JPEG XR",
    rb"8BPS": "Photoshop",
    rb"v/1\x01": "OpenEXR",
    rb"#\?(RADIANCE|RGBE)": "Radiance HDR",
    rb".{128}DICM": "DICOM",
    rb".{4}ftypcrx |FUJIFILMCCD-RAW|IIR[OS]|MMOR|IIU\0": "camera raw",
}


def decode(data: bytes, name: str, cache: PixelCache) -> Image:
    """The picture in `data`, decoded now, so that a damaged file fails before it costs anything."""
    with opened(data, name) as file, cache.making(file.size):
        id, lossy = picture_id(file, data), file.format in LOSSY_FORMATS
        can_be_sent = file.format in ("JPEG", "MPO", "PNG") and is_shown_as_stored(file)
        source = strip_metadata(data) if can_be_sent else None
        pixels, render = upright_rgb(file), partial(_render, source or data, name)
        image = Image(id, *pixels.size, name, render, cache, source=source, lossy=lossy)
        cache.put(id, pixels)
    return image


def picture_id(file: PIL.Image, *content: bytes | str) -> str:
    """The id of `file`, from its content and, where they matter, our rules for showing it."""
    return content_id(*content, DISPLAY_VERSION if is_adjusted(file) else "")


def _render(data: bytes, name: str) -> PIL.Image:
    with opened(data, name) as file:
        return upright_rgb(file)


def adopt(picture: PIL.Image, name: str, cache: PixelCache) -> Image:
    """A caller's Pillow image. It is copied, since they may go on changing theirs."""
    with failures_named(name, b""):
        check_size(picture.size, name)
        copy = picture.copy()
        if picture.format is None:  # an edited image still has its file's density, true or not
            copy.info["aspect"] = 1, 1
        pixels = upright_rgb(copy)
    return Image(
        content_id(str(pixels.size), pixels.tobytes()), *pixels.size, name, lambda: pixels, cache
    )


@contextmanager
def opened(data: bytes, name: str) -> Iterator[PIL.Image]:
    """The file with its header read. Whatever goes wrong inside becomes one line naming it."""
    with failures_named(name, data):
        file = tiff.tiff_pages(data)[0] if data.startswith(tiff.SIGNATURES) else _open(data)
        check_size(file.size, name)
        if file.format == "JPEG" and jpeg.lacks_only_end_mark(data):
            file = _open(data.removesuffix(b"\xff") + jpeg.END_MARK)
        yield file


def _open(data: bytes) -> PIL.Image:
    """Pillow's file, with what the header says about display and Pillow leaves out of `info`."""
    formats: tuple[str, ...] = FORMATS
    brand = data[8:12] if data[4:8] == b"ftyp" else None
    if brand in heif.HEIF_BRANDS:
        import pi_heif

        pi_heif.register_heif_opener()
        formats = ("HEIF", "AVIF")
    elif brand in heif.AVIF_BRANDS:
        data = heif.repair_avif(data)
    file = PIL.open(io.BytesIO(data), formats=formats)
    file.decodermaxblock = MEGABYTE  # between blocks it has to wait for the interpreter
    if file.format in ("AVIF", "HEIF"):
        file.info.update(heif.display_info(data))
    elif file.format == "PNG":
        for kind, chunk in takewhile(lambda found: found[0] != b"IDAT", png_chunks(data)):
            if kind == b"cICP":
                file.info["color_space"] = ColorSpace(chunk[8], chunk[9])
    return file


def check_size(size: tuple[int, int], name: str) -> None:
    if not 0 < size[0] * size[1] <= MAX_PIXELS:
        raise MediaError(
            f"{name}: {size[0]}x{size[1]} pixels is outside the limit of "
            f"{MAX_PIXELS // 10**6} megapixels; scale it down"
        )


@contextmanager
def failures_named(name: str, data: bytes) -> Iterator[None]:
    """Turns whatever a decoder raises about `data` into one line that names the file and cause."""
    if PIL.MAX_IMAGE_PIXELS is not None and PIL.MAX_IMAGE_PIXELS < MAX_PIXELS:
        PIL.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own guard trips on today's phone photos
    # Between once and twice its limit Pillow only warns, which would be a second message.
    warnings.filterwarnings("error", category=PIL.DecompressionBombWarning, module="PIL")
    try:
        yield
    except MediaError:
        raise
    except (PIL.DecompressionBombError, PIL.DecompressionBombWarning):
        raise MediaError(
            f"{name}: the picture is over the limit of {MAX_PIXELS // 10**6} megapixels; "
            "scale it down"
        ) from None
    except Exception as error:  # decoders raise anything from SyntaxError to struct.error
        raise MediaError(f"{name}: {_cause(error, data)}") from None


def _cause(error: Exception, data: bytes) -> str:
    reason = one_line(str(error), 100)
    form = _unsupported_form(data)
    if isinstance(error, NotImplementedError) or re.search("(?i)unsupported|not supported", reason):
        form = form or reason
    if form:
        return f"this form of picture is unsupported ({form}); export it as PNG or JPEG"
    if isinstance(error, UnidentifiedImageError):
        return _what_else(data)
    return f"the picture is damaged or cut off ({reason})"


def _unsupported_form(data: bytes) -> str | None:
    if data.startswith(jpeg.SIGNATURE):
        return jpeg.unsupported_form(data)
    known = (form for head, form in UNSUPPORTED_FORMATS.items() if re.match(head, data, re.DOTALL))
    return next(known, None)


def _what_else(data: bytes) -> str:
    head = data[:512].lstrip().lower()
    if data.startswith(SIGNATURES) or data[8:12] in (b"WEBP", *heif.AVIF_BRANDS, *heif.HEIF_BRANDS):
        return "the picture is damaged or cut off"
    if data[4:8] == b"ftyp" or data.startswith(b"\x1aE\xdf\xa3") or data[8:12] == b"AVI ":
        return "this is a video, and only a picture can be used here"
    if b"<svg" in head and b"<html" not in head:
        return "this is an SVG drawing; export it as PNG or PDF"
    if head.startswith(b"<"):
        return "this is a web page, not a picture; download the picture itself"
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not a picture; run git lfs pull"
    return "this is not a picture or PDF (JPEG, PNG, WebP, HEIC, AVIF, GIF, TIFF and BMP are read)"
