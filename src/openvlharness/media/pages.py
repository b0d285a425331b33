"""PDF and multi-page TIFF as images, each rendered only when something looks at it."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from PIL import Image as PIL

from openvlharness.base.errors import InputError, MediaError
from openvlharness.base.limits import MAX_IMAGES
from openvlharness.base.text import counted
from openvlharness.media import tiff
from openvlharness.media.decode import check_size, failures_named, picture_id
from openvlharness.media.display import upright_rgb, upright_size
from openvlharness.media.image import Image, Origin, content_id
from openvlharness.media.pixels import PixelCache

PDF_SCALE = 200 / 72  # 200 dots an inch keeps 6-point print legible
PDF_LONGEST_SIDE = 6000
# PDFium is not thread-safe even across documents, so this lock has to be process-wide.
_PDFIUM = threading.Lock()

Pages = str | Sequence[int] | None
"""Page numbers from 1, as a list or as text such as `1-3,7,10-`. None is every page."""


def read_pages(data: bytes, name: str, cache: PixelCache, pages: Pages) -> list[Image] | None:
    """The chosen pages, or None if `data` is no document."""
    if data.startswith(tiff.SIGNATURES):
        return _read_tiff(data, name, cache, pages)
    if b"%PDF-" not in data[:1024] or data.startswith((b"\xff\xd8", b"\x89PNG")):
        return None
    document = content_id(data)
    return [
        Image(
            content_id(document, f"page {number}"),
            *size,
            f"{name}, page {number}",
            partial(_render_pdf, data, name, number, size),
            cache,
            Origin("page", page=number),
        )
        for number, size in _pdf_sizes(data, name, pages).items()
    ]


def chosen_pages(pages: Pages, total: int, name: str) -> list[int]:
    """The page numbers in the order given. A range may run past the end, but not start there."""
    if pages is None:
        spans = [(1, total)]
    elif isinstance(pages, str):
        spans = [_span(part, pages, total) for part in re.split(r"[,;]", pages.strip(" ,;"))]
    else:
        spans = [(number, number) for number in pages]
    if not spans:
        raise InputError(f"{name}: no page is chosen")
    numbers: dict[int, None] = {}
    for first, last in spans:
        if not 1 <= first <= total:
            raise InputError(f"{name} has {counted(total, 'page')}, so there is no page {first}")
        numbers.update(dict.fromkeys(range(first, min(last, total) + 1)))
    if len(numbers) > MAX_IMAGES:
        raise MediaError(f"{name} has over {MAX_IMAGES} pages; choose some with --pages")
    return list(numbers)


def _span(part: str, whole: str, total: int) -> tuple[int, int]:
    if match := re.fullmatch(r"\s*(\d{1,9})\s*(?:([-–])\s*(\d{1,9})?\s*)?", part):
        first = int(match[1])
        last = int(match[3] or max(total, first)) if match[2] else first
        if first <= last:
            return first, last
    raise InputError(f"cannot read the pages '{whole}'; write them like 1-3,7,10-")


@contextmanager
def opened_pdf(data: bytes, name: str) -> Iterator[Any]:
    import pypdfium2

    try:
        with _PDFIUM, closing(pypdfium2.PdfDocument(data)) as document:
            document.init_forms()  # or filled-in fields would be blank
            yield document
    except pypdfium2.PdfiumError as error:
        if "password" in str(error).lower():
            raise MediaError(f"{name}: the PDF needs a password; save a copy without") from None
        raise MediaError(f"{name}: the PDF is damaged or cut off") from None


def _pdf_sizes(data: bytes, name: str, pages: Pages) -> dict[int, tuple[int, int]]:
    sizes = {}
    with opened_pdf(data, name) as document:
        for number in chosen_pages(pages, len(document), name):
            width, height = document.get_page_size(number - 1)
            scale = min(PDF_SCALE, PDF_LONGEST_SIDE / max(width, height, 1))
            sizes[number] = max(1, math.ceil(width * scale)), max(1, math.ceil(height * scale))
    return sizes


def _render_pdf(data: bytes, name: str, number: int, size: tuple[int, int]) -> PIL.Image:
    with opened_pdf(data, name) as document, closing(document[number - 1]) as page:
        scale = min(PDF_SCALE, PDF_LONGEST_SIDE / max(*page.get_size(), 1))
        with closing(page.render(scale=scale)) as bitmap:
            pixels: PIL.Image = bitmap.to_pil().convert("RGB")
    return pixels if pixels.size == size else pixels.resize(size)


def _read_tiff(data: bytes, name: str, cache: PixelCache, pages: Pages) -> list[Image] | None:
    with failures_named(name, data):
        found = tiff.tiff_pages(data)
    if len(found) == 1:
        return None
    document, images = content_id(data), []
    for number in chosen_pages(pages, len(found), name):
        page, label = found[number - 1], f"{name}, page {number}"
        check_size(page.size, name)
        if page.is_cut_off:
            raise MediaError(f"{name}: the file is cut off at page {number}")
        id = picture_id(page, document, f"page {page.number}")
        render, origin = partial(_render_tiff, page, label), Origin("page", page=number)
        images.append(Image(id, *upright_size(page), label, render, cache, origin))
    return images


def _render_tiff(page: tiff.TiffPageImage, name: str) -> PIL.Image:
    with failures_named(name, b""):
        return upright_rgb(page.unloaded())
