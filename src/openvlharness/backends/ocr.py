"""OCR backends, RapidOCR and PaddleOCR-VL, and the sorting of text into reading order."""

from __future__ import annotations

import importlib.util
import math
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.backends.pretrained import (
    PretrainedModel,
    load_pretrained_strict,
    release_freed_memory,
)
from openvlharness.base.errors import MissingExtraError, UnavailableError
from openvlharness.base.text import one_line
from openvlharness.context import Context
from openvlharness.media.detections import TextRegion, Transcript
from openvlharness.media.geometry import as_boxes, clip_boxes, scale_size
from openvlharness.media.image import Image, ImageLimits
from openvlharness.models.local.engine import cancellable
from openvlharness.models.weights import WeightsManager, best_dtype

Quads = NDArray[np.float64]
"""N by 4 by 2: the corners of each piece, clockwise from its top left."""

ROW_TOLERANCE = 0.5  # of the lower piece's height, between two centres
MAX_COLUMN_OVERLAP = 0.5  # of the narrower piece's width, shared


def group_into_rows(quads: Quads) -> list[list[int]]:
    """The indices of the pieces in each row, following the slant of the page."""
    if not len(quads):
        return []
    angle = _skew_angle(quads)
    level = quads @ np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    left, right = level[:, :, 0].min(axis=1), level[:, :, 0].max(axis=1)
    middle = level[:, :, 1].mean(axis=1)
    height = np.abs(np.diff(level[:, :3, 1], axis=1)).max(axis=1)

    def fits(piece: int, row: Sequence[int]) -> bool:
        shared = np.minimum(right[row], right[piece]) - np.maximum(left[row], left[piece])
        narrower = np.minimum(right[row] - left[row], right[piece] - left[piece])
        nearest = row[int(shared.argmax())]
        return bool(
            (shared <= MAX_COLUMN_OVERLAP * narrower).all()
            and middle[piece] - middle[nearest]
            <= ROW_TOLERANCE * min(height[piece], height[nearest])
        )

    rows: list[list[int]] = []
    for piece in np.argsort(middle, kind="stable").tolist():
        if rows and fits(piece, rows[-1]):
            rows[-1].append(piece)
        else:
            rows.append([piece])
    return [sorted(row, key=lambda piece: left[piece]) for row in rows]


def _skew_angle(quads: Quads) -> float:
    """The median direction of the text, in which long pieces count most."""
    along = (quads[:, 1] - quads[:, 0] + quads[:, 2] - quads[:, 3]) @ np.array([1, 1j])
    # Angles are taken from the mean direction, since those of a page upside down wrap around.
    mean = np.angle((along * np.abs(along)).sum())
    angles = np.angle(along * np.exp(-1j * mean))
    order = np.argsort(angles)
    weights = np.cumsum(np.abs(along[order]) ** 2)
    return float(mean + angles[order][np.searchsorted(weights, weights[-1] / 2)])


RAPID_OCR_NAME = "RapidOCR"
TARGET_SHORT_SIDE = 736  # smaller images are enlarged towards this
MAX_UPSCALE = 3
MAX_PASS_PIXELS = 3_000_000  # of one pass, whose time and memory grow with them
MAX_WIDTH = 8000
MAX_PAGE_ASPECT_RATIO = 1.5  # a taller image is read in strips, instead of being shrunk further
STRIP_OVERLAP = 256
PADDING = 16  # text that touches the edge is missed
MIN_TEXT_SCORE = 0.5
FLIP_SCORE_MARGIN = 0.03  # by which a line must read better upside down: "6" is also a fine "9"


def is_rapid_ocr_installed() -> bool:
    return all(importlib.util.find_spec(package) for package in ("rapidocr", "onnxruntime"))


class RapidOcr:
    def __init__(self, weights: WeightsManager) -> None:
        self._weights = weights

    async def read(self, image: Image, context: Context) -> Transcript:
        if not is_rapid_ocr_installed():
            raise MissingExtraError("Reading text", "local")
        engine = await self._weights.load(
            _RapidOcrEngine, RAPID_OCR_NAME, _RapidOcrEngine, context, exclusive=False
        )
        return await engine.run(
            lambda engine: _build_transcript(image, engine.read(image.pixels()))
        )


@dataclass(frozen=True)
class _TextLine:
    """`quad` goes clockwise from the top left of the text, whichever way that runs."""

    text: str
    quad: NDArray[np.float64]
    score: float


def _build_transcript(image: Image, pieces: list[_TextLine]) -> Transcript:
    def region(piece: _TextLine) -> TextRegion:
        corners = as_boxes([*piece.quad.min(axis=0), *piece.quad.max(axis=0)])
        return TextRegion(
            piece.text, tuple(clip_boxes(corners, image.size)[0].tolist()), piece.score
        )

    order = group_into_rows(np.array([piece.quad for piece in pieces]))
    rows = [[region(pieces[index]) for index in row] for row in order]
    text = "\n".join(" ".join(region.text for region in row) for row in rows)
    return Transcript(image, text, tuple(region for row in rows for region in row), RAPID_OCR_NAME)


class _RapidOcrEngine:
    def __init__(self) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import
        try:
            import onnxruntime
            import rapidocr
        except ImportError as error:
            raise UnavailableError(
                f"{RAPID_OCR_NAME} cannot start ({one_line(str(error), 150)}); "
                "reinstall rapidocr, onnxruntime and opencv-python-headless"
            ) from error

        onnxruntime.disable_telemetry_events()
        models = Path(rapidocr.__file__).parent / "models"
        self._ocr = rapidocr.RapidOCR(
            params={
                "Global.log_level": "critical",
                # Its own scaling and padding blow a sliver up to gigabytes.
                "Global.use_vertical_padding": False,
                "Det.limit_side_len": 2 * PADDING,
                # Left to find its models, it would download any that are missing.
                **{
                    f"{step}.model_path": _bundled_model_path(models, step)
                    for step in ("Det", "Cls", "Rec")
                },
            }
        )

    def read(self, pixels: PIL.Image) -> list[_TextLine]:
        if (content := _content_box(pixels)) is None:
            return []
        wanted = min(max(1, TARGET_SHORT_SIDE / min(pixels.size)), MAX_UPSCALE)
        pixels = pixels.crop(content)
        scale = min(wanted, _max_scale(*pixels.size))
        width, height = scale_size(pixels.size, scale)
        stretch = np.divide(pixels.size, (width, height))
        pieces = []
        for top, bottom, first, last in _strips(height, MAX_PASS_PIXELS // width):
            source = 0, top * stretch[1], pixels.width, min(bottom * stretch[1], pixels.height)
            strip = pixels.resize((width, bottom - top), PIL.Resampling.BICUBIC, source)
            for piece in self._read_lines(_pad_to_bgr(strip)):
                quad = piece.quad + np.array([-PADDING, top - PADDING])
                if first <= quad[:, 1].mean() < last:
                    pieces.append(replace(piece, quad=quad * stretch + content[:2]))
        release_freed_memory()
        return pieces

    def _read_lines(self, array: NDArray[np.uint8]) -> list[_TextLine]:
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
        best: dict[int, _TextLine] = {}
        for (row, turns), text, score in zip(ways, read.txts, read.scores, strict=True):
            if text.strip() and score > (
                best[row].score + FLIP_SCORE_MARGIN if row in best else MIN_TEXT_SCORE
            ):
                quad = found.boxes[row].astype(np.float64)
                along, down = np.linalg.norm(quad[[1, 3]] - quad[0], axis=1)
                turns += int(down >= 1.5 * along)  # the library has laid such crops on their side
                best[row] = _TextLine(text.strip(), np.roll(quad, -turns, axis=0), float(score))
        return list(best.values())


def _bundled_model_path(models: Path, step: str) -> str:
    if found := sorted(models.glob(f"*_{step.lower()}_*.onnx")):
        return str(found[-1])
    raise UnavailableError(f"{RAPID_OCR_NAME} lacks its models in {models}; reinstall rapidocr")


def _content_box(pixels: PIL.Image) -> tuple[int, int, int, int] | None:
    """The image less its blank margins. The detector overlooks a lone word on a large flat page."""
    ground = np.asarray(pixels.crop((0, 0, 1, 1))).ravel()
    differs = [int(level != channel) for channel in ground for level in range(256)]
    if (box := pixels.point(differs).getbbox()) is None:
        return None
    left, top, right, bottom = box
    room = min(right - left, bottom - top, 4 * PADDING)
    corner = min(pixels.width, right + room), min(pixels.height, bottom + room)
    return max(0, left - room), max(0, top - room), *corner


def _max_scale(width: int, height: int) -> float:
    page = width * min(height, width * MAX_PAGE_ASPECT_RATIO)
    return min(math.sqrt(MAX_PASS_PIXELS / page), MAX_WIDTH / width)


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


def _pad_to_bgr(pixels: PIL.Image) -> NDArray[np.uint8]:
    """BGR, on a ground of the border's colour whose sides are the detector's multiples of 32."""
    array = np.asarray(pixels)[:, :, ::-1]
    border = np.concatenate([array[0], array[-1], array[:, 0], array[:, -1]])
    height, width = (math.ceil((side + 2 * PADDING) / 32) * 32 for side in array.shape[:2])
    framed = np.full((height, width, 3), np.median(border, axis=0), np.uint8)
    framed[PADDING : PADDING + pixels.height, PADDING : PADDING + pixels.width] = array
    return framed


PADDLE_MODEL = "PaddlePaddle/PaddleOCR-VL-1.5"
PADDLE_PROMPT = "OCR:"
PADDLE_MAX_TOKENS = 2048
PADDLE_REPETITION_PENALTY = 1.05


def record_ocr_truncation(context: Context) -> None:
    context.degrade("ocr_cut_off", f"The text was cut off at {PADDLE_MAX_TOKENS:,} tokens.")


class PaddleOcr:
    def __init__(
        self, weights: WeightsManager, model: str = PADDLE_MODEL, *, device: str = "auto"
    ) -> None:
        self._model = model
        self._network = PretrainedModel(weights, model, device, _PaddleOcrNetwork)

    async def read(self, image: Image, context: Context) -> Transcript:
        stop = threading.Event()
        try:
            text, cut = await self._network.run(lambda network: network.read(image, stop), context)
        finally:
            stop.set()
        if cut:
            record_ocr_truncation(context)
        return Transcript(image, text, model=self._model)


class _PaddleOcrNetwork:
    def __init__(self, folder: Path, device: str) -> None:
        from transformers import PaddleOCRVLForConditionalGeneration, PaddleOCRVLProcessor

        self._processor = PaddleOCRVLProcessor.from_pretrained(folder, trust_remote_code=False)
        model = load_pretrained_strict(
            PaddleOCRVLForConditionalGeneration, folder, dtype=best_dtype(device)
        )
        self._model = model.to(device)

    def read(self, image: Image, stop: threading.Event) -> tuple[str, bool]:
        """The text, and whether there was more."""
        import torch

        # The processor refuses a sliver.
        pixels = image.pixels().resize(ImageLimits().fit(image.size), PIL.Resampling.BICUBIC)
        content = [{"type": "image", "image": pixels}, {"type": "text", "text": PADDLE_PROMPT}]
        inputs = self._processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(self._model.device, self._model.dtype)
        with torch.inference_mode(), cancellable(self._model, stop):
            output = self._model.generate(
                **inputs,
                max_new_tokens=PADDLE_MAX_TOKENS,
                do_sample=False,
                repetition_penalty=PADDLE_REPETITION_PENALTY,
                use_cache=True,
            )
        release_freed_memory()
        tokens = output[0, inputs["input_ids"].shape[1] :]
        text = self._processor.decode(tokens, skip_special_tokens=True)
        return text.strip(), len(tokens) >= PADDLE_MAX_TOKENS
