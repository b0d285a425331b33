"""The text, pictures and drawings on a loaded PDF page, in the pixels of the rendered page."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pypdfium2.raw as pdfium

from openvlharness.media.geometry import (
    Box,
    Boxes,
    BoxTransform,
    Size,
    as_boxes,
    box_areas,
    clip_boxes,
    union,
)

SUBPIXELS = 64  # PDFium converts to whole pixels, so it is given a larger page
MAX_FORM_DEPTH = 15
MIN_PICTURE_SIDE = 16  # pixels
MIN_OUTLINE_SEGMENTS = 12  # a path with fewer is a rule or a frame, and not a letter
MIN_OUTLINES = 3
MAX_OUTLINE_HEIGHT = 150  # pixels
MIN_OUTLINE_HEIGHT = 8


class PageObjects:
    """The objects of a page that `PdfPage.load` yielded. It is valid while that page is loaded."""

    def __init__(self, page: Any, size: Size) -> None:
        self.page, self.size = page, size
        self._matrix = _pixel_matrix(page, size)
        self.texts: list[Any] = []
        """The text objects."""
        self._pictures: list[Boxes] = []
        self._outlines: list[Boxes] = []
        count = pdfium.FPDFPage_CountObjects(page)
        self._add((pdfium.FPDFPage_GetObject(page.raw, i) for i in range(count)), self._matrix, 0)

    def to_pixels(self, rectangles: object) -> Boxes:
        """Convert rectangles in PDF coordinates, each of two opposite corners, to pixel boxes."""
        return _transform(rectangles, self._matrix)

    def angle(self, x: float, y: float) -> float:
        """Convert a direction in PDF coordinates to degrees clockwise on the rendered page."""
        across, down = np.array([x, y]) @ self._matrix[:2, :2]
        return float(round(math.degrees(math.atan2(down, across))))

    def picture_areas(self) -> list[Box]:
        """Return the areas that may show text as a picture, or as the outlines of letters."""
        outlines = as_boxes(self._outlines)
        heights = outlines[:, 3] - outlines[:, 1]
        outlines = outlines[(heights >= MIN_OUTLINE_HEIGHT) & (heights <= MAX_OUTLINE_HEIGHT)]
        boxes = self._pictures + ([outlines] if len(outlines) >= MIN_OUTLINES else [])
        found = clip_boxes(np.concatenate([as_boxes([]), *boxes]), self.size)
        areas = merge_boxes(found[box_areas(found) > 0], MIN_PICTURE_SIDE)
        short, long = np.sort(areas[:, 2:] - areas[:, :2], axis=1).T
        is_large = (short >= MIN_PICTURE_SIDE) & (long >= 4 * MIN_PICTURE_SIDE)  # not an icon
        return list(map(tuple, areas[is_large].tolist()))

    def _add(self, objects: Iterable[Any], matrix: Boxes, depth: int) -> None:
        for item in objects:
            match pdfium.FPDFPageObj_GetType(item):
                case pdfium.FPDF_PAGEOBJ_TEXT:
                    self.texts.append(item)
                case pdfium.FPDF_PAGEOBJ_IMAGE:
                    self._pictures.append(_transform(_bounds(item), matrix))
                case pdfium.FPDF_PAGEOBJ_PATH if _is_outline(item):
                    self._outlines.append(_transform(_bounds(item), matrix))
                case pdfium.FPDF_PAGEOBJ_FORM if depth < MAX_FORM_DEPTH:
                    pdfium.FPDFPageObj_GetMatrix(item, m := pdfium.FS_MATRIX())
                    inner = np.array([[m.a, m.b, 0], [m.c, m.d, 0], [m.e, m.f, 1]]) @ matrix
                    indices = range(pdfium.FPDFFormObj_CountObjects(item))
                    children = [pdfium.FPDFFormObj_GetObject(item, i) for i in indices]
                    self._add(children, inner, depth + 1)


@contextmanager
def text_hidden(texts: Sequence[Any]) -> Iterator[None]:
    """Leave these text objects out of what is rendered in the block."""
    modes = [pdfium.FPDFTextObj_GetTextRenderMode(text) for text in texts]
    for text in texts:
        pdfium.FPDFTextObj_SetTextRenderMode(text, pdfium.FPDF_TEXTRENDERMODE_INVISIBLE)
    try:
        yield
    finally:
        for text, mode in zip(texts, modes, strict=True):
            pdfium.FPDFTextObj_SetTextRenderMode(text, mode)


def merge_boxes(boxes: Boxes, gap: float) -> Boxes:
    """Replace boxes that lie within `gap` of each other by the box that encloses them."""
    merged = as_boxes([])
    for box in boxes:
        while (
            near := ((merged[:, :2] <= box[2:] + gap) & (box[:2] - gap <= merged[:, 2:])).all(1)
        ).any():
            box, merged = np.array(union([*merged[near], box])), merged[~near]
        merged = np.vstack([merged, box])
    return merged


def _is_outline(path: Any) -> bool:
    """Whether a path is filled, and has enough segments to be a letter or a word."""
    if pdfium.FPDFPath_CountSegments(path) < MIN_OUTLINE_SEGMENTS:
        return False
    pdfium.FPDFPath_GetDrawMode(path, fill := ctypes.c_int(), ctypes.c_int())
    return bool(fill.value)


def _bounds(item: Any) -> list[float]:
    edges = [ctypes.c_float() for _ in range(4)]
    pdfium.FPDFPageObj_GetBounds(item, *edges)
    return [edge.value for edge in edges]


def _transform(rectangles: object, matrix: Boxes) -> Boxes:
    """Apply a matrix in PDF's convention, which maps the row vector (x, y, 1)."""
    return np.nan_to_num(BoxTransform.from_matrix(matrix.T)(as_boxes(rectangles)))


def _pixel_matrix(page: Any, size: Size) -> Boxes:
    """Return the matrix from PDF coordinates to pixels, with the page's rotation and crop box."""
    left, bottom, right, top = page.get_bbox()
    points = np.array([[left, bottom, 1], [right, bottom, 1], [left, top, 1]])
    pixels, x, y = [], ctypes.c_int(), ctypes.c_int()
    for point in points:
        width, height = (side * SUBPIXELS for side in size)
        pdfium.FPDF_PageToDevice(page, 0, 0, width, height, 0, *point[:2].tolist(), x, y)
        pixels.append([x.value / SUBPIXELS, y.value / SUBPIXELS, 1])
    matrix: Boxes = np.linalg.pinv(points) @ pixels
    return matrix
