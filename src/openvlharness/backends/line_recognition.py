"""Reading detected lines of text with PP-OCR's recognition network, and judging the readings."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from openvlharness.media.detections import TextRegion
from openvlharness.media.geometry import Box, Size, as_boxes, clip_boxes

LINE_HEIGHT = 48  # the network's input height
FRAME_WIDTH = 8  # the network predicts one character, or none, for this many columns
END_PADDING = 32
MIN_SPACE_PROBABILITY = 0.25  # the network often ranks a narrow space just below "no character"
CHARACTER_REACH = 24  # the columns on each side of a prediction that its character may fill
MIN_STROKE_HEIGHT = 8  # less ink in a column is a rule or a row of dots

MIN_TEXT_SCORE = 0.6
SURE_SCORE = 0.9  # below this, a line is also read in other directions
TURN_SCORE_MARGIN = 0.1  # a line that is turned against the page must score this much higher
MIN_PARTIAL_QUALITY = 0.6  # of a line in which several characters were skipped
MIN_SKIPPED_WIDTH = 2  # "several", in line heights
MIN_PAGE_QUALITY = 0.8
FOREIGN_PAGE_QUALITY = 0.95  # where another script is in use, a Latin reading needs this
LONG_LINE_ASPECT_RATIO = 2.5  # a shorter line may be a speck, or a tall single character
DIRECTION_SAMPLE_LINES = 4
DIRECTION_SAMPLE_ASPECT_RATIO = 8  # only the start of a sample line is read
# Greek and Vietnamese. The network lacks their accented letters, and drops them at a high score.
PARTLY_KNOWN_SCRIPTS = re.compile(r"[Α-ω]{4}|[ơưƠƯồẠ]|\bđã\b")


@dataclass(frozen=True)
class WordSpan:
    """A word, and where it starts and ends as fractions of its line's width."""

    text: str
    start: float
    end: float


@dataclass(frozen=True)
class LineReading:
    """The words that an engine read in one line, in reading order."""

    words: tuple[WordSpan, ...]
    score: float
    skipped: float = 0.0
    """The fraction of the line's ink for which no character was read."""

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)

    @property
    def quality(self) -> float:
        """The score, reduced by the ink that was skipped."""
        return self.score * (1 - self.skipped)


NOTHING_READ = LineReading((), 0.0, skipped=1.0)


@dataclass(frozen=True)
class TextLine:
    """A detected line of text, with its pixels and what was read in it."""

    quad: NDArray[np.float64]
    """The corners, clockwise from the top left of the text in its own orientation."""
    crop: NDArray[np.uint8]
    """The upright BGR pixels."""
    reading: LineReading
    min_quality: float = 0.0
    """The quality below which the reading is rejected."""

    @property
    def aspect_ratio(self) -> float:
        return float(self.crop.shape[1] / self.crop.shape[0])

    @property
    def is_long(self) -> bool:
        return self.aspect_ratio >= LONG_LINE_ASPECT_RATIO

    @property
    def is_foreign(self) -> bool:
        """Whether the line seems to be in a script that the engine does not know."""
        is_partial = self.reading.skipped * self.aspect_ratio >= MIN_SKIPPED_WIDTH
        return is_partial and self.reading.quality < MIN_PARTIAL_QUALITY

    @property
    def is_read(self) -> bool:
        is_good = self.reading.score >= MIN_TEXT_SCORE and self.reading.quality >= self.min_quality
        return is_good and not self.is_foreign

    def flipped(self) -> TextLine:
        """Return the line turned by 180 degrees, and not yet read."""
        return TextLine(np.roll(self.quad, 2, axis=0), self.crop[::-1, ::-1], NOTHING_READ)

    def on_foreign_page(self) -> TextLine:
        """Distrust the reading unless it is nearly certain, since letters resemble Latin ones."""
        return replace(self, min_quality=FOREIGN_PAGE_QUALITY)

    def with_second_reading(self, other: LineReading) -> TextLine:
        """Choose between the network's reading and Tesseract's, which is worse at Latin text."""
        if other.score < MIN_TEXT_SCORE:
            return self
        has_other_letters = any(c.isalpha() and not c.isascii() for c in other.text)
        if has_other_letters or not self.is_read:
            return TextLine(self.quad, self.crop, other)
        return self

    def box(self, size: Size, start: float = 0.0, end: float = 1.0) -> Box:
        """Return the box of a stretch of the line, clipped to an image of this size."""
        lefts, rights = self.quad[[0, 3]], self.quad[[1, 2]]
        corners = np.concatenate([lefts + (rights - lefts) * at for at in (start, end)])
        box = clip_boxes(as_boxes([*corners.min(axis=0), *corners.max(axis=0)]), size)
        left, top, right, bottom = box[0].round(1).tolist()
        return left, top, right, bottom

    def region(self, size: Size) -> TextRegion:
        along, score = self.quad[1] - self.quad[0], self.reading.score
        angle = round(float(np.degrees(np.arctan2(along[1], along[0]))), 2)
        words = tuple(
            TextRegion(word.text, self.box(size, word.start, word.end), score, angle=angle)
            for word in self.reading.words
        )
        return TextRegion(self.reading.text, self.box(size), score, words, angle)


def is_foreign_page(lines: Sequence[TextLine]) -> bool:
    """Whether most long lines were read badly, as happens with a script such as Hebrew."""
    qualities = [line.reading.quality for line in lines if line.is_long]
    return len(qualities) > 1 and bool(np.median(qualities) < MIN_PAGE_QUALITY)


class LineRecognizer:
    """The recognition network with greedy CTC decoding.

    RapidOCR's own recogniser pads short lines to the width of long ones, which doubles the time,
    and does not tell which parts of a line it skipped.
    """

    def __init__(self, session: Any) -> None:
        self._session = session
        characters = session.get_modelmeta().custom_metadata_map["character"].splitlines()
        self._labels = ["", *characters, " "]

    def read_lines(
        self, array: NDArray[np.uint8], quads: Sequence[NDArray[np.float64]]
    ) -> list[TextLine]:
        """Read the lines of a BGR image, whichever way up it is.

        A line is read in the direction of the page, and in others only if that goes badly.
        """
        turns = self._page_turns(array, quads) if quads else 0
        return [self._read_line(array, np.roll(quad, -turns, axis=0)) for quad in quads]

    def _page_turns(self, array: NDArray[np.uint8], quads: Sequence[NDArray[np.float64]]) -> int:
        """Return the clockwise quarter turns by which most of the text is rotated."""
        sides = np.array([_sides(quad) for quad in quads])
        is_long = sides >= LONG_LINE_ASPECT_RATIO * sides[:, ::-1]
        turns = int((sides * is_long).sum(axis=0).argmax())
        longest = np.argsort(-sides[:, turns])[:DIRECTION_SAMPLE_LINES]
        crops = [_crop(array, np.roll(quads[index], -turns, axis=0)) for index in longest]
        crops = [crop[:, : DIRECTION_SAMPLE_ASPECT_RATIO * len(crop)] for crop in crops]
        score = np.mean([self.read(crop).quality for crop in crops])
        if score >= 1 - TURN_SCORE_MARGIN / 2:
            return turns
        flipped = np.mean([self.read(crop[::-1, ::-1]).quality for crop in crops])
        is_flipped = flipped > max(score + TURN_SCORE_MARGIN / 2, SURE_SCORE - TURN_SCORE_MARGIN)
        return turns + 2 * int(is_flipped)

    def _read_line(self, array: NDArray[np.uint8], quad: NDArray[np.float64]) -> TextLine:
        def read(turns: int) -> TextLine:
            crop = _crop(array, turned := np.roll(quad, -turns, axis=0))
            return TextLine(turned, crop, self.read(crop))

        width, height = _sides(quad)
        if height >= LONG_LINE_ASPECT_RATIO * width:
            # Any shape resembles a single character in some direction.
            turned = [line for line in map(read, (1, 3)) if line.is_read and line.reading.text[1:]]
            return max(turned, key=lambda line: line.reading.quality, default=None) or read(0)
        line = read(0)
        if line.reading.quality >= SURE_SCORE:
            return line
        others = map(read, (1, 3) if height > 1.3 * width else (2,) if line.is_long else ())
        best = max(others, key=lambda other: other.reading.quality, default=line)
        needed = max(SURE_SCORE, line.reading.quality + TURN_SCORE_MARGIN)
        return best if best.reading.quality >= needed else line

    def read(self, crop: NDArray[np.uint8]) -> LineReading:
        """Read a BGR crop of one upright line."""
        import cv2

        width = max(FRAME_WIDTH, round(LINE_HEIGHT * crop.shape[1] / crop.shape[0]))
        line = cv2.resize(crop, (width, LINE_HEIGHT))
        batch = np.zeros((1, 3, LINE_HEIGHT, width + END_PADDING), np.float32)
        batch[0, :, :, :width] = line.transpose(2, 0, 1) / 127.5 - 1
        probabilities = self._session.run(None, {self._session.get_inputs()[0].name: batch})[0][0]
        best = probabilities.argmax(axis=1)
        is_character = (best > 0) & (best < len(self._labels) - 1)
        frames = np.flatnonzero(is_character & (np.diff(best, prepend=0) != 0))
        if not len(frames):
            return NOTHING_READ
        text = [self._labels[label] for label in best[frames]]
        starts = [0]
        for index in range(1, len(frames)):
            space = probabilities[frames[index - 1] : frames[index], -1].max()
            in_number = text[index].isdigit() and text[index - 1] in "0123456789.,:/-"
            if space >= (0.5 if in_number else MIN_SPACE_PROBABILITY):
                starts.append(index)
        centers = (frames + 0.5) * FRAME_WIDTH
        half = min(np.median(np.diff(centers)), CHARACTER_REACH * 2) / 2 if len(text) > 1 else width
        lefts, rights = (np.clip((centers + side) / width, 0, 1).tolist() for side in (-half, half))
        words = tuple(
            WordSpan("".join(text[start:end]), lefts[start], rights[end - 1])
            for start, end in zip(starts, [*starts[1:], len(text)], strict=True)
        )
        score = round(float(probabilities[frames, best[frames]].mean()), 5)
        reading = LineReading(words, score, _skipped_ink(line.mean(axis=2), centers))
        is_partial = PARTLY_KNOWN_SCRIPTS.search(reading.text)
        return replace(reading, skipped=1.0) if is_partial else reading


def _sides(quad: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the width and height of a quadrilateral."""
    sides: NDArray[np.float64] = np.linalg.norm(quad[[1, 3]] - quad[0], axis=1)
    return sides


def _crop(array: NDArray[np.uint8], quad: NDArray[np.float64]) -> NDArray[np.uint8]:
    import cv2

    width, height = np.maximum(_sides(quad), 1).astype(int).tolist()
    target = np.array([[0, 0], [width, 0], [width, height], [0, height]], np.float32)
    matrix = cv2.getPerspectiveTransform(quad.astype(np.float32), target)
    options = {"flags": cv2.INTER_CUBIC, "borderMode": cv2.BORDER_REPLICATE}
    crop: NDArray[np.uint8] = cv2.warpPerspective(array, matrix, (width, height), **options)
    return crop


def _skipped_ink(gray: NDArray[np.float64], centers: NDArray[np.float64]) -> float:
    """Return the fraction of a line's ink that is far from every character that was read."""
    contrast = np.abs(gray[LINE_HEIGHT // 5 : -LINE_HEIGHT // 5] - np.median(gray))
    columns = np.flatnonzero((contrast > contrast.max() / 2).sum(axis=0) >= MIN_STROKE_HEIGHT)
    if not len(columns):
        return 0.0
    return float((np.abs(columns[:, None] - centers).min(axis=1) > CHARACTER_REACH).mean())
