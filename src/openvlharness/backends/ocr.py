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
"""An N x 4 x 2 array of the corners of N text lines, clockwise from each top left."""

ROW_TOLERANCE = 0.5  # the vertical offset allowed within a row, as a fraction of line height
MAX_COLUMN_OVERLAP = 0.5  # the horizontal overlap allowed within a row, as a fraction of width

RAPID_OCR_NAME = "RapidOCR"
TARGET_SHORT_SIDE = 736  # smaller images are enlarged towards this
MAX_UPSCALE = 3
MAX_PASS_PIXELS = 3_000_000  # limits the time and memory of one forward pass
MAX_WIDTH = 8000
MAX_PAGE_ASPECT_RATIO = 1.5  # a taller image is read in strips, instead of being shrunk further
STRIP_OVERLAP = 256
PADDING = 16  # text that touches the edge is missed
MIN_TEXT_SCORE = 0.5
FLIP_SCORE_MARGIN = 0.03  # a flipped line must score this much higher, since "6" flips to "9"

PADDLE_MODEL = "PaddlePaddle/PaddleOCR-VL-1.5"
PADDLE_PROMPT = "OCR:"
PADDLE_MAX_TOKENS = 2048
PADDLE_REPETITION_PENALTY = 1.05


def is_rapid_ocr_installed() -> bool:
    return all(importlib.util.find_spec(package) for package in ("rapidocr", "onnxruntime"))


class RapidOcr:
    """An OCR backend that runs RapidOCR on the CPU, and returns a box for each text line."""

    def __init__(self, weights: WeightsManager) -> None:
        self._weights = weights

    async def read(self, image: Image, context: Context) -> Transcript:
        if not is_rapid_ocr_installed():
            raise MissingExtraError("Reading text", "local")
        engine = await self._weights.load(
            _RapidOcrEngine, RAPID_OCR_NAME, _RapidOcrEngine, context, exclusive=False
        )
        return await engine.run(lambda ocr: _build_transcript(image, ocr.read(image.pixels())))


@dataclass(frozen=True)
class _TextLine:
    """One line of recognised text, with its position and score."""

    text: str
    quad: NDArray[np.float64]
    """The corners, clockwise from the top left of the text in its own orientation."""
    score: float


def _build_transcript(image: Image, lines: list[_TextLine]) -> Transcript:
    def region(line: _TextLine) -> TextRegion:
        corners = as_boxes([*line.quad.min(axis=0), *line.quad.max(axis=0)])
        return TextRegion(line.text, tuple(clip_boxes(corners, image.size)[0].tolist()), line.score)

    order = group_into_rows(np.array([line.quad for line in lines]))
    rows = [[region(lines[index]) for index in row] for row in order]
    text = "\n".join(" ".join(region.text for region in row) for row in rows)
    return Transcript(image, text, tuple(region for row in rows for region in row), RAPID_OCR_NAME)


class _RapidOcrEngine:
    """The loaded RapidOCR models, with resizing and strip-wise reading of large images."""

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
        params: dict[str, object] = {
            "Global.log_level": "critical",
            # The library's own scaling and padding take gigabytes for a very thin image.
            "Global.use_vertical_padding": False,
            "Det.limit_side_len": 2 * PADDING,
        }
        for step in ("Det", "Cls", "Rec"):  # without a path, the library downloads a missing model
            params[f"{step}.model_path"] = _bundled_model_path(models, step)
        self._ocr = rapidocr.RapidOCR(params=params)

    def read(self, pixels: PIL.Image) -> list[_TextLine]:
        if (content := _content_box(pixels)) is None:
            return []
        upscale = min(max(1, TARGET_SHORT_SIDE / min(pixels.size)), MAX_UPSCALE)
        pixels = pixels.crop(content)
        scale = min(upscale, _max_scale(*pixels.size))
        width, height = scale_size(pixels.size, scale)
        stretch = np.divide(pixels.size, (width, height))
        lines = []
        for top, bottom, first, last in _strips(height, MAX_PASS_PIXELS // width):
            source = 0, top * stretch[1], pixels.width, min(bottom * stretch[1], pixels.height)
            strip = pixels.resize((width, bottom - top), PIL.Resampling.BICUBIC, source)
            for line in self._read_lines(_pad_to_bgr(strip)):
                quad = line.quad + np.array([-PADDING, top - PADDING])
                if first <= quad[:, 1].mean() < last:
                    lines.append(replace(line, quad=quad * stretch + content[:2]))
        release_freed_memory()
        return lines

    def _read_lines(self, array: NDArray[np.uint8]) -> list[_TextLine]:
        from rapidocr.main import RapidOCRError

        try:
            crops, found = self._ocr.detect_and_crop(array, {})
        except RapidOCRError:  # no text
            return []
        # The library rotates every line that its classifier calls upside down, which garbles
        # a line on every second receipt. So read such a line both ways, and keep the better score.
        _, orientations = self._ocr.cls_and_rotate(crops)
        flipped = [row for row, (angle, _) in enumerate(orientations.cls_res) if angle == "180"]
        readings = [(row, 0) for row in range(len(crops))] + [(row, 2) for row in flipped]
        read = self._ocr.recognize_txt([np.rot90(crops[row], turns) for row, turns in readings])
        best: dict[int, _TextLine] = {}
        for (row, turns), text, score in zip(readings, read.txts, read.scores, strict=True):
            needed = best[row].score + FLIP_SCORE_MARGIN if row in best else MIN_TEXT_SCORE
            if text.strip() and score > needed:
                quad = found.boxes[row].astype(np.float64)
                along, down = np.linalg.norm(quad[[1, 3]] - quad[0], axis=1)
                turns += int(down >= 1.5 * along)  # the library rotates tall crops by 90°
                best[row] = _TextLine(text.strip(), np.roll(quad, -turns, axis=0), float(score))
        return list(best.values())


def _bundled_model_path(models: Path, step: str) -> str:
    if found := sorted(models.glob(f"*_{step.lower()}_*.onnx")):
        return str(found[-1])
    raise UnavailableError(f"{RAPID_OCR_NAME} lacks its models in {models}; reinstall rapidocr")


def _content_box(pixels: PIL.Image) -> tuple[int, int, int, int] | None:
    """Find an image's non-blank region, since the detector misses a lone word on a large page."""
    background = np.asarray(pixels.crop((0, 0, 1, 1))).ravel()
    differs = [int(level != channel) for channel in background for level in range(256)]
    if (box := pixels.point(differs).getbbox()) is None:
        return None
    left, top, right, bottom = box
    margin = min(right - left, bottom - top, 4 * PADDING)
    corner = min(pixels.width, right + margin), min(pixels.height, bottom + margin)
    return max(0, left - margin), max(0, top - margin), *corner


def _max_scale(width: int, height: int) -> float:
    page = width * min(height, width * MAX_PAGE_ASPECT_RATIO)
    return min(math.sqrt(MAX_PASS_PIXELS / page), MAX_WIDTH / width)


def _strips(height: int, max_height: int) -> Iterator[tuple[int, int, float, float]]:
    """Split a tall image into overlapping horizontal strips.

    Yields the top and bottom of each strip, then the range of rows whose text lines belong to it.
    """
    count = 1 if height <= max_height + 2 else math.ceil(height / (max_height - 2 * STRIP_OVERLAP))
    for index in range(count):
        first, last = height * index // count, height * (index + 1) // count
        top, bottom = max(0, first - STRIP_OVERLAP), min(height, last + STRIP_OVERLAP)
        yield top, bottom, first if index else -math.inf, last if index < count - 1 else math.inf


def _pad_to_bgr(pixels: PIL.Image) -> NDArray[np.uint8]:
    """Convert an image to BGR, and pad its sides to multiples of 32 with the border colour."""
    array = np.asarray(pixels)[:, :, ::-1]
    border = np.concatenate([array[0], array[-1], array[:, 0], array[:, -1]])
    height, width = (math.ceil((side + 2 * PADDING) / 32) * 32 for side in array.shape[:2])
    padded = np.full((height, width, 3), np.median(border, axis=0), np.uint8)
    padded[PADDING : PADDING + pixels.height, PADDING : PADDING + pixels.width] = array
    return padded


def group_into_rows(quads: Quads) -> list[list[int]]:
    """Sort text lines into reading order: rows of indices, top to bottom and left to right.

    The page's skew is corrected first.
    """
    if not len(quads):
        return []
    angle = _skew_angle(quads)
    deskewed = quads @ np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    left, right = deskewed[:, :, 0].min(axis=1), deskewed[:, :, 0].max(axis=1)
    middle = deskewed[:, :, 1].mean(axis=1)
    height = np.abs(np.diff(deskewed[:, :3, 1], axis=1)).max(axis=1)

    def fits(line: int, row: Sequence[int]) -> bool:
        shared = np.minimum(right[row], right[line]) - np.maximum(left[row], left[line])
        narrower = np.minimum(right[row] - left[row], right[line] - left[line])
        nearest = row[int(shared.argmax())]
        return bool(
            (shared <= MAX_COLUMN_OVERLAP * narrower).all()
            and middle[line] - middle[nearest] <= ROW_TOLERANCE * min(height[line], height[nearest])
        )

    rows: list[list[int]] = []
    for line in np.argsort(middle, kind="stable").tolist():
        if rows and fits(line, rows[-1]):
            rows[-1].append(line)
        else:
            rows.append([line])
    return [sorted(row, key=lambda line: left[line]) for row in rows]


def _skew_angle(quads: Quads) -> float:
    """Estimate a page's skew as the median direction of its text lines, weighted by length."""
    along = (quads[:, 1] - quads[:, 0] + quads[:, 2] - quads[:, 3]) @ np.array([1, 1j])
    # Angles are taken from the mean direction, since those of a page upside down wrap around.
    mean = np.angle((along * np.abs(along)).sum())
    angles = np.angle(along * np.exp(-1j * mean))
    order = np.argsort(angles)
    weights = np.cumsum(np.abs(along[order]) ** 2)
    return float(mean + angles[order][np.searchsorted(weights, weights[-1] / 2)])


def record_ocr_truncation(context: Context) -> None:
    context.degrade("ocr_cut_off", f"The text was cut off at {PADDLE_MAX_TOKENS:,} tokens.")


class PaddleOcr:
    """An OCR backend that runs the PaddleOCR-VL vision-language model, and returns no boxes."""

    def __init__(
        self, weights: WeightsManager, model: str = PADDLE_MODEL, *, device: str = "auto"
    ) -> None:
        self._model = model
        self._network = PretrainedModel(weights, model, device, _PaddleOcrNetwork)

    async def read(self, image: Image, context: Context) -> Transcript:
        stop = threading.Event()
        try:
            text, truncated = await self._network.run(lambda net: net.read(image, stop), context)
        finally:
            stop.set()
        if truncated:
            record_ocr_truncation(context)
        return Transcript(image, text, model=self._model)


class _PaddleOcrNetwork:
    def __init__(self, folder: Path, device: str) -> None:
        from transformers import PaddleOCRVLForConditionalGeneration, PaddleOCRVLProcessor

        self._processor = PaddleOCRVLProcessor.from_pretrained(folder, trust_remote_code=False)
        model_class, dtype = PaddleOCRVLForConditionalGeneration, best_dtype(device)
        self._model = load_pretrained_strict(model_class, folder, dtype=dtype).to(device)

    def read(self, image: Image, stop: threading.Event) -> tuple[str, bool]:
        """Return the text in an image, and whether it was truncated at the token limit."""
        import torch

        # The processor rejects a very thin image.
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
