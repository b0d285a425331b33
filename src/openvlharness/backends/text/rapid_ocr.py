"""RapidOCR: PaddleOCR's small models on ONNX Runtime. They come in its wheel."""

from __future__ import annotations

import importlib.util
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.backends.pretrained import release_freed_memory
from openvlharness.backends.text.rows import rows_of
from openvlharness.base.errors import MissingExtraError, UnavailableError
from openvlharness.base.text import one_line
from openvlharness.context import Context
from openvlharness.media.geometry import as_boxes, clip, scaled
from openvlharness.media.image import Image
from openvlharness.media.transcript import TextRegion, Transcript
from openvlharness.models.weights import Weights

NAME = "RapidOCR"
SHORT_SIDE = 736  # smaller images are enlarged towards this
MAX_ENLARGEMENT = 3
MAX_PIXELS = 3_000_000  # of one pass, whose time and memory grow with them
MAX_WIDTH = 8000
PAGE_SHAPE = 1.5  # a taller image is read in strips, instead of being shrunk further
STRIP_OVERLAP = 256
MARGIN = 16  # text that touches the edge is missed
LEGIBLE = 0.5
TURN_MARGIN = 0.03  # by which a line must read better upside down: "6" is also a fine "9"


def installed() -> bool:
    return all(importlib.util.find_spec(package) for package in ("rapidocr", "onnxruntime"))


class RapidOcr:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    async def read(self, image: Image, context: Context) -> Transcript:
        if not installed():
            raise MissingExtraError("Reading text", "local")
        engine = await self._weights.load(_Engine, NAME, _Engine, context, alone=False)
        return await engine.run(lambda engine: _transcript(image, engine.read(image.pixels())))


@dataclass(frozen=True)
class _Piece:
    """`quad` goes clockwise from the top left of the text, whichever way that runs."""

    text: str
    quad: NDArray[np.float64]
    score: float


def _transcript(image: Image, pieces: list[_Piece]) -> Transcript:
    def region(piece: _Piece) -> TextRegion:
        corners = as_boxes([*piece.quad.min(axis=0), *piece.quad.max(axis=0)])
        return TextRegion(piece.text, tuple(clip(corners, image.size)[0].tolist()), piece.score)

    order = rows_of(np.array([piece.quad for piece in pieces]))
    rows = [[region(pieces[index]) for index in row] for row in order]
    text = "\n".join(" ".join(region.text for region in row) for row in rows)
    return Transcript(image, text, tuple(region for row in rows for region in row), NAME)


class _Engine:
    def __init__(self) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import
        try:
            import onnxruntime
            import rapidocr
        except ImportError as error:
            raise UnavailableError(
                f"{NAME} cannot start ({one_line(str(error), 150)}); "
                "reinstall rapidocr, onnxruntime and opencv-python-headless"
            ) from error

        onnxruntime.disable_telemetry_events()
        models = Path(rapidocr.__file__).parent / "models"
        self._ocr = rapidocr.RapidOCR(
            params={
                "Global.log_level": "critical",
                # Its own scaling and padding blow a sliver up to gigabytes.
                "Global.use_vertical_padding": False,
                "Det.limit_side_len": 2 * MARGIN,
                # Left to find its models, it would download any that are missing.
                **{f"{step}.model_path": _bundled(models, step) for step in ("Det", "Cls", "Rec")},
            }
        )

    def read(self, pixels: PIL.Image) -> list[_Piece]:
        if (content := _content(pixels)) is None:
            return []
        wanted = min(max(1, SHORT_SIDE / min(pixels.size)), MAX_ENLARGEMENT)
        pixels = pixels.crop(content)
        scale = min(wanted, _largest_scale(*pixels.size))
        width, height = scaled(pixels.size, scale)
        stretch = np.divide(pixels.size, (width, height))
        pieces = []
        for top, bottom, first, last in _strips(height, MAX_PIXELS // width):
            source = 0, top * stretch[1], pixels.width, min(bottom * stretch[1], pixels.height)
            strip = pixels.resize((width, bottom - top), PIL.Resampling.BICUBIC, source)
            for piece in self._pieces(_framed(strip)):
                quad = piece.quad + np.array([-MARGIN, top - MARGIN])
                if first <= quad[:, 1].mean() < last:
                    pieces.append(replace(piece, quad=quad * stretch + content[:2]))
        release_freed_memory()
        return pieces

    def _pieces(self, array: NDArray[np.uint8]) -> list[_Piece]:
        from rapidocr.main import RapidOCRError

        try:
            crops, found = self._ocr.detect_and_crop(array, {})
        except RapidOCRError:  # no text
            return []
        # The library would turn each line that its classifier calls upside down, which garbles
        # a line of every other receipt. Such a line is read both ways, and the surer one kept.
        _, verdicts = self._ocr.cls_and_rotate(crops)
        ways = [(row, 0) for row in range(len(crops))]
        ways += [(row, 2) for row, (angle, _) in enumerate(verdicts.cls_res) if angle == "180"]
        read = self._ocr.recognize_txt([np.rot90(crops[row], turns) for row, turns in ways])
        best: dict[int, _Piece] = {}
        for (row, turns), text, score in zip(ways, read.txts, read.scores, strict=True):
            if text.strip() and score > (best[row].score + TURN_MARGIN if row in best else LEGIBLE):
                quad = found.boxes[row].astype(np.float64)
                along, down = np.linalg.norm(quad[[1, 3]] - quad[0], axis=1)
                turns += int(down >= 1.5 * along)  # the library has laid such crops on their side
                best[row] = _Piece(text.strip(), np.roll(quad, -turns, axis=0), float(score))
        return list(best.values())


def _bundled(models: Path, step: str) -> str:
    if found := sorted(models.glob(f"*_{step.lower()}_*.onnx")):
        return str(found[-1])
    raise UnavailableError(f"{NAME} lacks its models in {models}; reinstall rapidocr")


def _content(pixels: PIL.Image) -> tuple[int, int, int, int] | None:
    """The image less its blank margins. The detector overlooks a lone word on a large flat page."""
    ground = np.asarray(pixels.crop((0, 0, 1, 1))).ravel()
    differs = [int(level != channel) for channel in ground for level in range(256)]
    if (box := pixels.point(differs).getbbox()) is None:
        return None
    left, top, right, bottom = box
    room = min(right - left, bottom - top, 4 * MARGIN)
    corner = min(pixels.width, right + room), min(pixels.height, bottom + room)
    return max(0, left - room), max(0, top - room), *corner


def _largest_scale(width: int, height: int) -> float:
    page = width * min(height, width * PAGE_SHAPE)
    return min(math.sqrt(MAX_PIXELS / page), MAX_WIDTH / width)


def _strips(height: int, most: int) -> Iterator[tuple[int, int, float, float]]:
    """The top and bottom of each strip, and the range in which lines count as that strip's."""
    count = 1 if height <= most + 2 else math.ceil(height / (most - 2 * STRIP_OVERLAP))
    for index in range(count):
        first, last = height * index // count, height * (index + 1) // count
        yield (
            max(0, first - STRIP_OVERLAP),
            min(height, last + STRIP_OVERLAP),
            first if index else -math.inf,
            last if index < count - 1 else math.inf,
        )


def _framed(pixels: PIL.Image) -> NDArray[np.uint8]:
    """BGR, on a ground of the border's colour whose sides are the detector's multiples of 32."""
    array = np.asarray(pixels)[:, :, ::-1]
    border = np.concatenate([array[0], array[-1], array[:, 0], array[:, -1]])
    height, width = (math.ceil((side + 2 * MARGIN) / 32) * 32 for side in array.shape[:2])
    framed = np.full((height, width, 3), np.median(border, axis=0), np.uint8)
    framed[MARGIN : MARGIN + pixels.height, MARGIN : MARGIN + pixels.width] = array
    return framed
