"""Reading cropped lines of text with Tesseract, for the scripts that RapidOCR does not know."""

from __future__ import annotations

import io
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL
from PIL import ImageOps

from openvlharness.backends.line_recognition import LINE_HEIGHT, NOTHING_READ, LineReading, WordSpan
from openvlharness.base.errors import InputError, UnavailableError
from openvlharness.base.text import one_line

# The packs that are tried when no language is set, if they are installed.
AUTOMATIC_LANGUAGES = (
    *("rus", "ukr", "bul", "srp", "ell", "ara", "fas", "heb", "hin", "ben", "tam", "tel"),
    *("kor", "tha", "vie", "hye", "kat"),
)
SAMPLE_LINES = 3  # the lines on which each language is tried
MIN_LANGUAGE_SCORE = 0.75
BORDER = 12  # Tesseract misreads text that touches the edge
TIMEOUT_SECONDS = 300
DIRECTION_MARKS = re.compile("[\u200e\u200f]")


class Tesseract:
    """The `tesseract` program and its installed language packs."""

    @cached_property
    def languages(self) -> tuple[str, ...]:
        """The installed language packs. Empty if the program is missing."""
        if not shutil.which("tesseract"):
            return ()
        return tuple(_run(["--list-langs"]).splitlines()[1:])

    @property
    def automatic_languages(self) -> list[str]:
        return [language for language in AUTOMATIC_LANGUAGES if language in self.languages]

    def require(self, language: str) -> None:
        """Raise an `InputError` unless every pack of a setting such as "rus+ukr" is installed."""
        if missing := [pack for pack in language.split("+") if pack not in self.languages]:
            packages = " ".join(f"tesseract-ocr-{p.lower().replace('_', '-')}" for p in missing)
            known = ", ".join(pack for pack in self.languages if pack != "osd")
            raise InputError(
                f"the language '{missing[0]}' needs Tesseract's pack of that name "
                f"({f'it has {known}' if known else 'Tesseract is not installed'}); "
                f"on Debian or Ubuntu: apt install tesseract-ocr {packages}"
            )

    def best_language(
        self, crops: Sequence[NDArray[np.uint8]], candidates: Sequence[str]
    ) -> str | None:
        """Return the language that reads the longest of these lines well, if any does."""
        sample = sorted(crops, key=lambda crop: crop.shape[0] / crop.shape[1])[:SAMPLE_LINES]
        scores = {
            language: fmean(
                0.0 if reading.text.isascii() else reading.score
                for reading in self._read(sample, language)
            )
            for language in candidates
        }
        good = [language for language, score in scores.items() if score >= MIN_LANGUAGE_SCORE]
        return max(good, key=scores.__getitem__, default=None)

    def read(self, crops: Sequence[NDArray[np.uint8]], language: str) -> list[LineReading]:
        """Read BGR crops of upright lines. They may mix English with the language."""
        with_english = "eng" in self.languages and "eng" not in language.split("+")
        return self._read(crops, f"{language}+eng" if with_english else language)

    def _read(self, crops: Sequence[NDArray[np.uint8]], language: str) -> list[LineReading]:
        pages, tiff = [_prepare(crop) for crop in crops], io.BytesIO()
        pages[0].save(tiff, "TIFF", save_all=True, append_images=pages[1:])
        options = ["-l", language, "--psm", "7", "--dpi", "300", "-c", "tessedit_create_tsv=1"]
        found: list[list[tuple[WordSpan, float]]] = [[] for _ in pages]
        for row in _run(["stdin", "stdout", *options], tiff.getvalue()).split("\n")[1:-1]:
            _, page, *_, left, _, width, _, confidence, text = row.split("\t")
            if text := DIRECTION_MARKS.sub("", text).strip():
                edges = np.array([int(left), int(left) + int(width)]) - BORDER
                start, end = np.clip(edges / (pages[int(page) - 1].width - 2 * BORDER), 0, 1)
                found[int(page) - 1].append((WordSpan(text, start, end), float(confidence) / 100))
        return [_line_reading(words) for words in found]


def _line_reading(scored: Sequence[tuple[WordSpan, float]]) -> LineReading:
    if not scored:
        return NOTHING_READ
    words, scores = zip(*scored, strict=True)
    return LineReading(words, round(fmean(scores, [len(word.text) for word in words]), 5))


def _prepare(crop: NDArray[np.uint8]) -> PIL.Image:
    """Convert a crop to dark text on a light ground, at a fixed height and with a border."""
    gray = PIL.fromarray(crop[:, :, ::-1]).convert("L")
    size = max(1, round(LINE_HEIGHT * gray.width / gray.height)), LINE_HEIGHT
    gray = gray.resize(size, PIL.Resampling.BICUBIC)
    if np.median(pixels := np.asarray(gray)) < pixels.mean():
        gray = ImageOps.invert(gray)
    return ImageOps.expand(gray, BORDER, int(np.median(np.asarray(gray))))


def _run(arguments: Sequence[str], stdin: bytes = b"") -> str:
    environment = {**os.environ, "OMP_THREAD_LIMIT": "1"}  # its threads slow it on small images
    try:
        result = subprocess.run(
            ["tesseract", *arguments],
            input=stdin,
            capture_output=True,
            env=environment,
            timeout=TIMEOUT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        detail = (getattr(error, "stderr", None) or b"").decode(errors="replace") or str(error)
        raise UnavailableError(f"Tesseract failed: {one_line(detail, 200)}") from None
    return result.stdout.decode(errors="replace").replace("\r", "")
