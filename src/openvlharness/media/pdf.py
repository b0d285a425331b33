"""An open PDF file, whose pages are rendered or read on demand with PDFium."""

from __future__ import annotations

import atexit
import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from PIL import Image as PIL

from openvlharness.base.errors import MediaError
from openvlharness.media.geometry import Size

PDF_SCALE = 200 / 72  # 200 dpi keeps 6-point print legible
MAX_PDF_SIDE = 6000
# PDFium is not thread-safe even across documents, so this lock has to be process-wide. It is
# reentrant because the garbage collector may close one document while another is being read.
_PDFIUM_LOCK = threading.RLock()


class PdfFile:
    """A PDF that stays open while its pages are in use. A bad file raises `MediaError`."""

    def __init__(self, data: bytes, name: str) -> None:
        import pypdfium2

        self.name = name
        with _PDFIUM_LOCK:
            try:
                self.document = pypdfium2.PdfDocument(data)
            except pypdfium2.PdfiumError as error:
                raise MediaError(f"{name}: {_describe_open_error(str(error), data)}") from None
            # pypdfium2 warns of a document that is still open when its own exit handler runs.
            atexit.register(finalizer := weakref.finalize(self, _close, self.document))
            weakref.finalize(self, atexit.unregister, finalizer).atexit = False
            if self.document.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL:
                raise MediaError(
                    f"{name}: the PDF is a dynamic XFA form, whose pages hold only a placeholder; "
                    "print it to a PDF from Adobe Reader"
                )
            self.document.init_forms()  # or filled-in fields would be blank
            self.page_count = len(self.document)


@dataclass(frozen=True)
class PdfPage:
    """One page of an open PDF. Its methods raise `MediaError` if it is damaged."""

    file: PdfFile
    number: int
    """The page's number, from 1."""

    @contextmanager
    def load(self) -> Iterator[Any]:
        """Load the page as a pypdfium2 object, and hold the process-wide lock while it is used."""
        with self._document() as document, closing(document[self.number - 1]) as page:
            yield page

    def size(self) -> Size:
        """Return the size in pixels at which the page is rendered."""
        with self._document() as document:
            width, height = document.get_page_size(self.number - 1)
        scale = _render_scale(width, height)
        return max(1, math.ceil(width * scale)), max(1, math.ceil(height * scale))

    def render(self) -> PIL.Image:
        with self.load() as page:
            return render_page(page, self.size())

    @contextmanager
    def _document(self) -> Iterator[Any]:
        import pypdfium2

        try:
            with _PDFIUM_LOCK:
                yield self.file.document
        except pypdfium2.PdfiumError:
            problem = f"the PDF is damaged at page {self.number}"
            raise MediaError(f"{self.file.name}: {problem}") from None


def render_page(page: Any, size: Size) -> PIL.Image:
    """Render a page that `PdfPage.load` yielded."""
    with closing(page.render(scale=_render_scale(*page.get_size()))) as bitmap:
        pixels: PIL.Image = bitmap.to_pil().convert("RGB")
    return pixels if pixels.size == size else pixels.resize(size)


def _render_scale(width: float, height: float) -> float:
    return min(PDF_SCALE, MAX_PDF_SIDE / max(width, height, 1))


def _describe_open_error(error: str, data: bytes) -> str:
    from pypdfium2 import raw

    # pypdfium2 refuses an empty document with whatever error PDFium last had.
    if handle := raw.FPDF_LoadMemDocument64(data, len(data), None):
        raw.FPDF_CloseDocument(handle)
        return "the PDF has no pages"
    if "password" in error.lower():
        return "the PDF needs a password; save a copy without"
    if "security" in error.lower():
        return "the PDF is locked with a certificate or DRM; save an unprotected copy"
    return "the PDF is damaged or cut off"


def _close(document: Any) -> None:
    with _PDFIUM_LOCK:
        document.close()
