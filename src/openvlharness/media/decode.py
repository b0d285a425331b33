"""Decoding image files, PDFs and multi-page TIFFs to upright RGB. Pages are rendered lazily."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import takewhile

from PIL import Image as PIL
from PIL import UnidentifiedImageError

from openvlharness.base.errors import MAX_IMAGES, MAX_PIXELS, MEGABYTE, InputError, MediaError
from openvlharness.base.text import one_line, pluralize
from openvlharness.media import metadata, tiff
from openvlharness.media.color import ColorSpace
from openvlharness.media.display import (
    DISPLAY_VERSION,
    is_adjusted,
    is_shown_as_stored,
    upright_rgb,
    upright_size,
)
from openvlharness.media.image import Image, ImageOrigin, content_id
from openvlharness.media.pdf import PdfFile, PdfPage
from openvlharness.media.pixel_cache import PixelCache

# Pillow reads more, but some of its plug-ins run other programs or accept almost any bytes.
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF", "JPEG2000", "PPM", "ICO")
LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "HEIF", "AVIF", "JPEG2000")
IMAGE_SIGNATURES = (metadata.JPEG_SIGNATURE, b"\x89PNG", b"GIF8")
CONTAINER_BRANDS = (b"WEBP", *metadata.AVIF_BRANDS, *metadata.HEIF_BRANDS)
UNSUPPORTED_FORMATS = {
    rb"\xff\x0a|\0\0\0\x0cJXL ": "JPEG XL",
    rb"II\xbc": "JPEG XR",
    rb"8BPS": "Photoshop",
    rb"v/1\x01": "OpenEXR",
    rb"#\?(RADIANCE|RGBE)": "Radiance HDR",
    rb".{128}DICM": "DICOM",
    rb".{4}ftypcrx |FUJIFILMCCD-RAW|IIR[OS]|MMOR|IIU\0": "camera raw",
}

PageSelection = str | Sequence[int] | None
"""Page numbers from 1, as a list or as text such as `1-3,7,10-`. None selects every page."""


def decode_image(data: bytes, name: str, cache: PixelCache) -> Image:
    """Decode an image file's bytes at once, so that a corrupt file fails before a model call."""
    with open_image_file(data, name) as file, cache.decode_slot(file.size):
        id, lossy = _image_id(file, data), file.format in LOSSY_FORMATS
        can_be_sent = file.format in ("JPEG", "MPO", "PNG") and is_shown_as_stored(file)
        source = metadata.strip_metadata(data) if can_be_sent else None
        pixels, render = upright_rgb(file), partial(_render, source or data, name)
        image = Image(
            id, *pixels.size, name, render=render, cache=cache, source=source, lossy=lossy
        )
        cache.put(id, pixels)
    return image


def _image_id(file: PIL.Image, *content: bytes | str) -> str:
    """Hash an image's content, together with `DISPLAY_VERSION` if that affects its pixels."""
    return content_id(*content, DISPLAY_VERSION if is_adjusted(file) else "")


def _render(data: bytes, name: str) -> PIL.Image:
    with open_image_file(data, name) as file:
        return upright_rgb(file)


def image_from_pil(pil_image: PIL.Image, name: str, cache: PixelCache) -> Image:
    """Make an `Image` from a copy of a Pillow image, so that the caller may modify the original."""
    with _decoding_errors(name, b""):
        check_image_size(pil_image.size, name)
        copy = pil_image.copy()
        if pil_image.format is None:  # an edited image may keep its file's stale pixel density
            copy.info["aspect"] = 1, 1
        pixels = upright_rgb(copy)
    id = content_id(str(pixels.size), pixels.tobytes())
    return Image(id, *pixels.size, name, render=lambda: pixels, cache=cache)


@contextmanager
def open_image_file(data: bytes, name: str) -> Iterator[PIL.Image]:
    """Open image bytes with Pillow. A decoding error in the block becomes a `MediaError`."""
    with _decoding_errors(name, data):
        file = tiff.tiff_pages(data)[0] if data.startswith(tiff.SIGNATURES) else _open(data)
        check_image_size(file.size, name)
        if file.format == "JPEG" and metadata.lacks_only_end_marker(data):
            file = _open(data.removesuffix(b"\xff") + metadata.JPEG_END)
        yield file


def _open(data: bytes) -> PIL.Image:
    """Open image bytes with Pillow, adding the colour and aspect tags that it omits to `info`."""
    formats: tuple[str, ...] = IMAGE_FORMATS
    brand = data[8:12] if data[4:8] == b"ftyp" else None
    if brand in metadata.HEIF_BRANDS:
        import pi_heif

        pi_heif.register_heif_opener()
        formats = ("HEIF", "AVIF")
    elif brand in metadata.AVIF_BRANDS:
        data = metadata.repair_avif(data)
    file = PIL.open(io.BytesIO(data), formats=formats)
    file.decodermaxblock = MEGABYTE  # the decoder has to take the GIL between blocks
    if file.format in ("AVIF", "HEIF"):
        file.info.update(metadata.heif_display_info(data))
    elif file.format == "PNG":
        chunks = metadata.png_chunks(data)
        for kind, chunk in takewhile(lambda item: item[0] != b"IDAT", chunks):
            if kind == b"cICP":
                file.info["color_space"] = ColorSpace(chunk[8], chunk[9])
    return file


def check_image_size(size: tuple[int, int], name: str) -> None:
    if not 0 < size[0] * size[1] <= MAX_PIXELS:
        raise MediaError(
            f"{name}: {size[0]}x{size[1]} pixels is outside the limit of "
            f"{MAX_PIXELS // 10**6} megapixels; scale it down"
        )


@contextmanager
def _decoding_errors(name: str, data: bytes) -> Iterator[None]:
    """Context manager that turns any decoder exception into a `MediaError` naming the file."""
    if PIL.MAX_IMAGE_PIXELS is not None and PIL.MAX_IMAGE_PIXELS < MAX_PIXELS:
        PIL.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's default rejects large phone photos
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
        raise MediaError(f"{name}: {_describe_decode_error(error, data)}") from None


def _describe_decode_error(error: Exception, data: bytes) -> str:
    reason = one_line(str(error), 100)
    format_name = _unsupported_format(data)
    if isinstance(error, NotImplementedError) or re.search("(?i)unsupported|not supported", reason):
        format_name = format_name or reason
    if format_name:
        return f"this form of picture is unsupported ({format_name}); export it as PNG or JPEG"
    if isinstance(error, UnidentifiedImageError):
        return _describe_non_image(data)
    return f"the picture is damaged or cut off ({reason})"


def _unsupported_format(data: bytes) -> str | None:
    if data.startswith(metadata.JPEG_SIGNATURE):
        return metadata.unsupported_jpeg_variant(data)
    matches = (name for head, name in UNSUPPORTED_FORMATS.items() if re.match(head, data, re.S))
    return next(matches, None)


def _describe_non_image(data: bytes) -> str:
    head = data[:512].lstrip().lower()
    if data.startswith(IMAGE_SIGNATURES) or data[8:12] in CONTAINER_BRANDS:
        return "the picture is damaged or cut off"
    if data[4:8] == b"ftyp" or data.startswith(b"\x1aE\xdf\xa3") or data[8:12] == b"AVI ":
        return "this is a video, and only a picture can be used here"
    if b"<svg" in head and b"<html" not in head:
        return "this is an SVG drawing; export it as PNG or PDF"
    if head.startswith(b"<"):
        return "this is a web page, not a picture; download the picture itself"
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not a picture; run git lfs pull"
    formats = "JPEG, PNG, WebP, HEIC, AVIF, GIF, TIFF and BMP are read"
    return f"this is not a picture or PDF ({formats}), nor a video or a sound file"


def read_pages(
    data: bytes, name: str, cache: PixelCache, pages: PageSelection
) -> list[Image] | None:
    """Return the selected pages of a PDF or multi-page TIFF, or None for any other file."""
    if data.startswith(tiff.SIGNATURES):
        return _read_tiff(data, name, cache, pages)
    if b"%PDF-" not in data[:1024] or data.startswith((b"\xff\xd8", b"\x89PNG")):
        return None
    document, pdf = content_id(data), PdfFile(data, name)
    selected = (PdfPage(pdf, number) for number in select_pages(pages, pdf.page_count, name))
    return [
        Image(
            content_id(document, f"page {page.number}"),
            *page.size(),
            f"{name}, page {page.number}",
            render=page.render,
            cache=cache,
            origin=ImageOrigin("page", page=page.number),
            container=name,
            pdf=page,
        )
        for page in selected
    ]


def select_pages(pages: PageSelection, total: int, name: str) -> list[int]:
    """Expand a page selection to page numbers, in the order given and without duplicates.

    A range may end after the last page, but may not start after it.
    """
    if pages is None:
        spans = [(1, total)]
    elif isinstance(pages, str):
        parts = re.split(r"[,;]", pages.strip(" ,;"))
        spans = [_parse_page_range(part, pages, total) for part in parts]
    else:
        spans = [(number, number) for number in pages]
    if not spans:
        raise InputError(f"{name}: no page is chosen")
    numbers: dict[int, None] = {}
    for first, last in spans:
        if not 1 <= first <= total:
            raise InputError(f"{name} has {pluralize(total, 'page')}, so there is no page {first}")
        numbers.update(dict.fromkeys(range(first, min(last, total) + 1)))
    if len(numbers) > MAX_IMAGES:
        raise MediaError(f"{name} has over {MAX_IMAGES} pages; choose some with --pages")
    return list(numbers)


def _parse_page_range(part: str, selection: str, total: int) -> tuple[int, int]:
    if match := re.fullmatch(r"\s*(\d{1,9})\s*(?:([-–])\s*(\d{1,9})?\s*)?", part):
        first = int(match[1])
        last = int(match[3] or max(total, first)) if match[2] else first
        if first <= last:
            return first, last
    raise InputError(f"cannot read the pages '{selection}'; write them like 1-3,7,10-")


def _read_tiff(
    data: bytes, name: str, cache: PixelCache, pages: PageSelection
) -> list[Image] | None:
    with _decoding_errors(name, data):
        all_pages = tiff.tiff_pages(data)
    if len(all_pages) == 1:
        return None
    document, images = content_id(data), []
    for number in select_pages(pages, len(all_pages), name):
        page, label = all_pages[number - 1], f"{name}, page {number}"
        check_image_size(page.size, name)
        if page.is_cut_off:
            raise MediaError(f"{name}: the file is cut off at page {number}")
        id = _image_id(page, document, f"page {page.number}")
        render, origin = partial(_render_tiff, page, label), ImageOrigin("page", page=number)
        size = upright_size(page)
        images.append(
            Image(id, *size, label, render=render, cache=cache, origin=origin, container=name)
        )
    return images


def _render_tiff(page: tiff.TiffPageImage, name: str) -> PIL.Image:
    with _decoding_errors(name, b""):
        return upright_rgb(page.unloaded())
