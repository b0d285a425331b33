"""The annotations of a PDF page: filled-in form fields, and typed notes and stamps."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pypdfium2.raw as pdfium
from PIL import Image as PIL

from openvlharness.media.detections import TextRegion
from openvlharness.media.geometry import Box, as_boxes, box_areas, clip_boxes, intersection_areas
from openvlharness.media.pdf_objects import PageObjects

NOT_SHOWN = pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW
PASSWORD_FLAG = 1 << 13
BORDER = 5  # the pixels at a field's edge that its frame may take
MIN_INK_CONTRAST = 48
LINE_MARGIN = 0.2  # added above and below a value's ink, as a fraction of its height


@dataclass(frozen=True)
class Annotations:
    values: tuple[TextRegion, ...]
    """Each field's value in the box of the whole field. A tick box's value is ☑ or ☐."""
    pictures: tuple[Box, ...]
    """The annotations whose text is only drawn: typed notes, stamps and signatures."""


def read_annotations(objects: PageObjects) -> Annotations:
    values, pictures, form = [], [], objects.page.formenv
    for annotation in _shown_annotations(objects.page):
        pdfium.FPDFAnnot_GetRect(annotation, rect := pdfium.FS_RECTF())
        pixels = objects.to_pixels([rect.left, rect.bottom, rect.right, rect.top])
        if not box_areas(pixels := clip_boxes(pixels, objects.size).round(1))[0]:
            continue
        box, subtype = tuple(pixels[0].tolist()), pdfium.FPDFAnnot_GetSubtype(annotation)
        if value := _field_value(form, annotation) if subtype == pdfium.FPDF_ANNOT_WIDGET else "":
            values.append(TextRegion(value, box, 1.0))
        elif value is None or subtype in (pdfium.FPDF_ANNOT_FREETEXT, pdfium.FPDF_ANNOT_STAMP):
            pictures.append(box)
    return Annotations(tuple(values), tuple(pictures))


def shown_values(annotations: Annotations, pixels: PIL.Image) -> Iterator[TextRegion]:
    """Yield each line of the values that the rendered page shows, in the box of its ink."""
    covers = as_boxes(annotations.pictures)
    for value in annotations.values:
        box = as_boxes(value.box)
        if (intersection_areas(box, covers) > box_areas(box) / 2).any():
            continue  # OCR reads what can be seen there
        if value.text in "☑☐":
            yield value
            continue
        left, top, right, bottom = (box[0] + np.array([1, 1, -1, -1]) * BORDER).astype(int).tolist()
        if right <= left or bottom <= top:
            continue
        gray = np.asarray(pixels.crop((left, top, right, bottom)).convert("L"), np.int16)
        rows, columns = np.nonzero(np.abs(gray - np.median(gray)) >= MIN_INK_CONTRAST)
        if not len(rows):
            continue
        lines = [line.strip() for line in value.text.splitlines() if line.strip()]
        edges = (top + np.linspace(rows.min(), rows.max() + 1, len(lines) + 1)).tolist()
        margin = LINE_MARGIN * (edges[1] - edges[0]) if len(lines) == 1 else 0
        left, right = left + int(columns.min()), left + int(columns.max()) + 1
        for line, upper, lower in zip(lines, edges, edges[1:], strict=False):
            yield TextRegion(line, (left, upper - margin, right, lower + margin), 1.0)


def _shown_annotations(page: Any) -> Iterator[Any]:
    for index in range(pdfium.FPDFPage_GetAnnotCount(page)):
        if annotation := pdfium.FPDFPage_GetAnnot(page, index):
            try:
                if not pdfium.FPDFAnnot_GetFlags(annotation) & NOT_SHOWN:
                    yield annotation
            finally:
                pdfium.FPDFPage_CloseAnnot(annotation)


def _field_value(form: Any, widget: Any) -> str | None:
    """Return the value of a form field, or None if it has one only as a drawing."""
    match pdfium.FPDFAnnot_GetFormFieldType(form, widget) if form else None:
        case pdfium.FPDF_FORMFIELD_CHECKBOX | pdfium.FPDF_FORMFIELD_RADIOBUTTON:
            return "☑" if pdfium.FPDFAnnot_IsChecked(form, widget) else "☐"
        case pdfium.FPDF_FORMFIELD_COMBOBOX | pdfium.FPDF_FORMFIELD_LISTBOX:
            # The stored value may be a code, such as "DE" for the option "Germany".
            if chosen := [
                _string(partial(pdfium.FPDFAnnot_GetOptionLabel, form, widget, index))
                for index in range(pdfium.FPDFAnnot_GetOptionCount(form, widget))
                if pdfium.FPDFAnnot_IsOptionSelected(form, widget, index)
            ]:
                return ", ".join(chosen)
        case pdfium.FPDF_FORMFIELD_TEXTFIELD:
            if pdfium.FPDFAnnot_GetFormFieldFlags(form, widget) & PASSWORD_FLAG:
                return ""
        case pdfium.FPDF_FORMFIELD_PUSHBUTTON:
            return ""
        case _:
            return None
    return _string(partial(pdfium.FPDFAnnot_GetFormFieldValue, form, widget))


def _string(read: Callable[[Any, int], int]) -> str:
    """Call a PDFium function that fills a buffer with UTF-16."""
    buffer = ctypes.create_string_buffer(size := read(None, 0))
    read(ctypes.cast(buffer, ctypes.POINTER(pdfium.FPDF_WCHAR)), size)
    return buffer.raw[:-2].decode("utf-16-le", "replace").strip()
