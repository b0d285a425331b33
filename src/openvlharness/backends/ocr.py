"""OCR backends, RapidOCR and PaddleOCR-VL, and the sorting of text into reading order."""

from __future__ import annotations

import importlib.util
import math
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.backends.line_recognition import LineRecognizer, TextLine, is_foreign_page
from openvlharness.backends.pretrained import (
    PretrainedModel,
    load_pretrained_strict,
    release_freed_memory,
)
from openvlharness.backends.tesseract import Tesseract
from openvlharness.base.errors import MissingExtraError, UnavailableError
from openvlharness.base.text import one_line
from openvlharness.context import Context
from openvlharness.media.detections import Transcript, is_right_to_left
from openvlharness.media.geometry import scale_size
from openvlharness.media.image import Image, ImageLimits
from openvlharness.models.local.engine import cancellable
from openvlharness.models.weights import WeightsManager, best_dtype

Quads = NDArray[np.float64]
"""An N x 4 x 2 array of the corners of N text lines, clockwise from each top left."""

ROW_TOLERANCE = 0.5  # the vertical offset allowed within a row, as a fraction of line height
MAX_COLUMN_OVERLAP = 0.5  # the horizontal overlap allowed within a row, as a fraction of width

RAPID_OCR_NAME = "RapidOCR"
RAPID_OCR_VERSION = 2  # raise it when a change alters the results, so that cached ones are dropped
TARGET_SHORT_SIDE = 736  # smaller images are enlarged towards this
MAX_UPSCALE = 3
MAX_PASS_PIXELS = 3_000_000  # limits the time and memory of one forward pass
MAX_WIDTH = 8000
MAX_PAGE_ASPECT_RATIO = 1.5  # a taller image is read in strips, instead of being shrunk further
STRIP_OVERLAP = 256
PADDING = 16  # text that touches the edge is missed
MAX_LINES = 3000  # in one strip

PADDLE_MODEL = "PaddlePaddle/PaddleOCR-VL-1.5"
PADDLE_PROMPT = "OCR:"
PADDLE_MAX_TOKENS = 2048
PADDLE_REPETITION_PENALTY = 1.05


def is_rapid_ocr_installed() -> bool:
    return all(importlib.util.find_spec(package) for package in ("rapidocr", "onnxruntime"))


class RapidOcr:
    """An OCR backend that runs RapidOCR's networks on the CPU, and returns a box for each word.

    Tesseract reads the lines in other scripts: in `language`, or else in whichever of its
    installed languages fits them.
    """

    def __init__(
        self,
        weights: WeightsManager,
        tesseract: Tesseract | None = None,
        language: str | None = None,
    ) -> None:
        self._weights = weights
        self.tesseract = tesseract or Tesseract()
        self._language = language

    @property
    def cache_key(self) -> object:
        """What its results depend on, besides the image and the settings."""
        return RAPID_OCR_VERSION, self._language, self.tesseract.languages

    async def read(self, image: Image, context: Context) -> Transcript:
        if not is_rapid_ocr_installed():
            raise MissingExtraError("Reading text in pictures", "documents")
        engine = await self._weights.load(
            _RapidOcrEngine, RAPID_OCR_NAME, _RapidOcrEngine, context, exclusive=False
        )
        return await engine.run(lambda ocr: self._transcribe(image, ocr.read(image.pixels())))

    def _transcribe(self, image: Image, lines: list[TextLine]) -> Transcript:
        language, is_foreign = self._language, is_foreign_page(lines)
        if crops := [line.crop for line in lines if line.is_foreign or is_foreign]:
            candidates = [language] if language else self.tesseract.automatic_languages
            found = self.tesseract.best_language(crops, candidates)
            if not found and is_foreign:  # the network cannot tell which way up such a page is
                flipped = _flip_page(lines)
                found = self.tesseract.best_language([line.crop for line in flipped], candidates)
                lines = flipped if found else lines
            language = language or found
        if language or is_foreign:
            lines = [line.on_foreign_page() for line in lines]
        if not (language and lines):
            return _build_transcript(image, lines, RAPID_OCR_NAME)
        readings = self.tesseract.read([line.crop for line in lines], language)
        lines = list(map(TextLine.with_second_reading, lines, readings))
        return _build_transcript(image, lines, f"{RAPID_OCR_NAME}, Tesseract ({language})")


def _flip_page(lines: Sequence[TextLine]) -> list[TextLine]:
    """Turn the lines by 180 degrees, except those that the network has turned already."""
    directions = np.array([line.quad[1] - line.quad[0] for line in lines])
    is_turned = directions @ directions.sum(axis=0) < 0
    return [
        line if turned else line.flipped() for line, turned in zip(lines, is_turned, strict=True)
    ]


def _build_transcript(image: Image, lines: Sequence[TextLine], model: str) -> Transcript:
    read = [line for line in lines if line.is_read]
    order = group_into_rows(np.array([line.quad for line in read]))
    rows = [[read[index].region(image.size) for index in row] for row in order]
    rows = [row[::-1] if is_right_to_left("".join(r.text for r in row)) else row for row in rows]
    text = "\n".join(" ".join(region.text for region in row) for row in rows)
    regions = tuple(region for row in rows for region in row)
    unreadable = tuple(line.box(image.size) for line in lines if line.is_long and not line.is_read)
    return Transcript(image, text, regions, model, unreadable=unreadable)


class _RapidOcrEngine:
    """The loaded detection and recognition networks. Large images are read in strips."""

    def __init__(self) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import
        try:
            import onnxruntime
            import rapidocr
            from rapidocr.ch_ppocr_det.utils import DBPostProcess
        except ImportError as error:
            raise UnavailableError(
                f"{RAPID_OCR_NAME} cannot start ({one_line(str(error), 150)}); "
                "reinstall rapidocr, onnxruntime and opencv-python-headless"
            ) from error

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False  # it would keep the memory of the largest page
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        models = Path(rapidocr.__file__).parent / "models"
        self._detector, recognizer = (
            onnxruntime.InferenceSession(
                _bundled_model_path(models, step), options, ["CPUExecutionProvider"]
            )
            for step in ("Det", "Rec")
        )
        self._recognizer = LineRecognizer(recognizer)
        self._find_quads = DBPostProcess(
            box_thresh=0.5, max_candidates=MAX_LINES, unclip_ratio=1.6, use_dilation=True
        )

    def read(self, pixels: PIL.Image) -> list[TextLine]:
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
            array, offset = _pad_to_bgr(strip), np.array([-PADDING, top - PADDING])
            quads = [q for q in self._detect(array) if first <= (q + offset)[:, 1].mean() < last]
            lines += [
                replace(line, quad=(line.quad + offset) * stretch + content[:2])
                for line in self._recognizer.read_lines(array, quads)
            ]
        release_freed_memory()
        return lines

    def _detect(self, array: NDArray[np.uint8]) -> Quads:
        batch = array.transpose(2, 0, 1)[None].astype(np.float32) / 127.5 - 1
        heatmap = self._detector.run(None, {self._detector.get_inputs()[0].name: batch})[0]
        return np.asarray(self._find_quads(heatmap, array.shape[:2])[0], np.float64)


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
