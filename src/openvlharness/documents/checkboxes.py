"""Finding tick boxes, radio buttons and toggles, with their states and labels."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.documents.boxes import contains, height, row_offset
from openvlharness.documents.form_marks import Mask, find_runs
from openvlharness.documents.labels import bare_label
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import Checkbox
from openvlharness.media.geometry import Box

Gray = NDArray[np.int16]
Shape = Literal["square", "round", "toggle", "glyph", "brackets"]

GLYPH = re.compile(r"[☐□▢❏❑○◯☑☒⊠◉⦿●■]|(?<!\w)(?:\[ ?[xX✓✔]? ?\]|\( ?[xX✓✔•]? ?\))")
TICKED_GLYPH = re.compile(r"[☑☒⊠◉⦿●■xX✓✔•]")
# Bullets, and brackets as in code or a formula, are controls only if the page shows both states.
AMBIGUOUS_GLYPH = re.compile(r"[○●■□]|\(\S?\)|\[\]")
# Not the O of "OYes" or "O Yes", which is how OCR reads a radio button.
ROUND_LETTER = re.compile(r"(?<=[\w.])[Oo0e]|[Oo0e](?![A-Z][a-z])(?=[\w.])")
MISREAD_CONTROL = re.compile(r"^(?:[OoxX0©®@口√✓✔]\s|\W+)|\s[OoxX©®口]$")
# Where a group's heading ends, if its first option follows in the same text: "Smoker? Yes".
HEADING_END = re.compile(r"(?<=[^\W\d][:?]) *(?=[^:?]*\w[^:?]*$)| (?=(?:Yes|YES|No|NO)$)")
NEXT_HEADING = re.compile(r" (?=[A-Z][^A-Z]*[:?]$)")  # "Female Marital status:"

INK_CONTRASTS = (60, 14)  # the second finds the pale outline of a control that is off
MIN_CONTROL_PIXELS = 8
MIN_RADIO_SIZE, MAX_LETTER_GAP = 0.55, 0.2  # in line heights
MIN_SHAPE_MATCH = 0.88
MAX_EMPTY_INK, MIN_TICKED_INK = 0.03, 0.12
MAX_LABEL_GAP, MIN_WRAPPED_WIDTH = 2.0, 25  # in line heights


@dataclass(frozen=True)
class _Control:
    """A control that has no label yet."""

    box: Box
    checked: bool | None
    shape: Shape
    ambiguous: bool = False
    """Whether it could be a letter, a bullet or an icon, if there is no other like it."""
    is_tight: bool = False
    """Whether other ink is as close to it as the next letter of a word."""


def find_checkboxes(
    regions: Sequence[TextRegion], pixels: PIL.Image | None
) -> tuple[Checkbox, ...]:
    """Find the controls that are drawn, or printed as glyphs such as "☑" and "[x]"."""
    controls: list[_Control] = []
    if pixels is not None:
        gray = np.asarray(pixels.convert("L"), np.int16)
        found = [control for region in regions for control in _drawn_controls(gray, region)]
        found = [control for control in found if not _is_letter(control, regions)]
        # Toggles first, since a toggle's knob alone looks like a radio button.
        for control in sorted(found, key=lambda control: control.shape != "toggle"):
            if not any(contains(other.box, control.box) for other in controls):
                controls.append(control)
    controls = _confirmed(controls)
    texts, glyphs = [], []
    for region in regions:
        if drawn := [c.box for c in controls if contains(region.box, c.box)]:
            texts += _cut_at_controls(region, sorted(drawn))
            continue
        matches = list(GLYPH.finditer(region.text))
        for match in matches:
            box, checked = region.stripped_slice(*match.span()).box, TICKED_GLYPH.search(match[0])
            if not any(_are_near(box, control.box) for control in controls):
                shape: Shape = "brackets" if match[0][0] in "([" else "glyph"
                is_ambiguous = bool(AMBIGUOUS_GLYPH.fullmatch(match[0]))
                glyphs.append(_Control(box, bool(checked), shape, is_ambiguous))
        cuts = [0, *(cut for match in matches for cut in match.span()), len(region.text)]
        texts += [region.stripped_slice(*span) for span in zip(cuts[::2], cuts[1::2], strict=True)]
    texts = [text for text in texts if re.search(r"\w\W*\w|[1-9]", text.text)]
    return _label_controls(controls + _confirmed(glyphs), texts)


def _are_near(a: Box, b: Box) -> bool:
    return row_offset(a, b) < 0.5 and abs(a[0] - b[0]) < 1.5 * height(a)


def _confirmed(controls: list[_Control]) -> list[_Control]:
    """Drop each ambiguous control, unless the page has its like in the other state."""

    def has_counterpart(control: _Control) -> bool:
        return any(
            other is not control
            and other.shape == control.shape
            and (other.ambiguous or other.shape != "glyph")
            and abs(height(other.box) / height(control.box) - 1) < 0.2
            and (other.checked != control.checked or (other.shape == "round" and not other.checked))
            for other in controls
        )

    return [control for control in controls if not control.ambiguous or has_counterpart(control)]


def _drawn_controls(gray: Gray, region: TextRegion) -> Iterator[_Control]:
    """Find the controls on a region's row: shapes at least as tall as letters, standing alone."""
    left, top, right, bottom = (max(0, round(side)) for side in region.box)
    text = gray[top:bottom, left:right]
    if not text.size or bottom - top > 2 * (right - left):
        return
    size, background = bottom - top, np.median(text)
    first = max(0, top - size)
    strip, middle = gray[first : bottom + size], (top + bottom) // 2 - first
    if middle >= len(strip):
        return
    for contrast in INK_CONTRASTS:
        ink = np.abs(strip - background) > contrast
        columns = ink[max(0, middle - size // 3) : middle + size // 3 + 1].sum(axis=0) > 0
        for start, end in _isolated_spans(ink, columns, middle, size):
            rows = find_runs(ink[:, start:end].sum(axis=1) > 0)
            for _, upper, lower in rows[(rows[:, 1] <= middle) & (middle < rows[:, 2])].tolist():
                if lower - upper < max(MIN_CONTROL_PIXELS, 0.45 * size):
                    continue
                window = np.s_[upper:lower, start:end]
                box = (start, first + upper, end, first + lower)
                if not (control := _classify(ink[window], strip[window], box)):
                    continue
                gap = math.ceil(MAX_LETTER_GAP * size)
                is_tight = columns[max(0, start - gap) : start].any() or columns[end:][:gap].any()
                if control.shape != "round" or lower - upper >= MIN_RADIO_SIZE * size:  # no bullet
                    yield replace(control, is_tight=bool(is_tight))


def _is_letter(control: _Control, regions: Sequence[TextRegion]) -> bool:
    """Whether a round shape is set as closely as a letter, where a word has an O or its like."""
    return (
        control.shape == "round"
        and control.is_tight
        and any(
            _are_near(region.slice(*match.span()).box, control.box)
            for region in regions
            if contains(region.box, control.box)
            for match in ROUND_LETTER.finditer(region.text)
        )
    )


def _isolated_spans(ink: Mask, core: Mask, middle: int, size: int) -> Iterator[tuple[int, int]]:
    """Yield the spans of columns that have ink in the row, and a clear gap on either side."""
    nearby = ink[max(0, middle - size) : middle + size].sum(axis=0) > 0
    for columns in (core, nearby):  # a control may be taller than the text, or touch the next row
        spans = find_runs(columns)[:, 1:]
        gaps = np.concatenate([[size], spans[1:, 0] - spans[:-1, 1], [size]])[: len(spans) + 1]
        widths = spans[:, 1] - spans[:, 0]
        narrower, wider = np.minimum(gaps[:-1], gaps[1:]), np.maximum(gaps[:-1], gaps[1:])
        alone = (narrower >= max(3, 0.15 * size)) | ((narrower >= 3) & (wider >= 0.4 * size))
        yield from spans[alone & (widths >= MIN_CONTROL_PIXELS) & (widths < 5 * size)].tolist()


def _classify(ink: Mask, gray: Gray, box: Box) -> _Control | None:
    """Recognise a control by its outline, and read its state."""
    rows, columns = ink.shape
    aspect = columns / rows
    if not (0.85 <= aspect <= 1.2 or 1.5 <= aspect <= 2.5):
        return None
    filled = _fill_rows(ink) & _fill_rows(ink.T).T
    if (filled ^ filled[::-1, ::-1]).mean() > 0.08:
        return None
    y, x = np.abs(np.mgrid[:rows, :columns] + 0.5 - np.reshape([rows, columns], (2, 1, 1)) / 2)
    rounded = np.hypot(np.maximum(0, x - max(0, columns - rows) / 2), y) <= rows / 2 + 0.3
    roundness = (filled & rounded).sum() / (filled | rounded).sum()
    if max(roundness, filled.mean()) < MIN_SHAPE_MATCH:
        return None
    is_round = roundness > filled.mean()
    if aspect >= 1.5:
        return _toggle(gray, box) if is_round else None
    inside = ink[np.maximum(x / columns, y / rows) < (0.2 if is_round else 0.27)].mean()
    checked = None if MAX_EMPTY_INK < inside < MIN_TICKED_INK else bool(inside >= MIN_TICKED_INK)
    if is_round:
        return _Control(box, checked, "round", ambiguous=True)
    is_solid = ink.mean() > 0.6
    mark = (~ink if is_solid else ink)[np.s_[rows // 5 : -rows // 5, columns // 6 : -columns // 6]]
    is_plain = checked is False or _is_tick(mark) or (not is_solid and _is_cross(mark))
    return _Control(box, checked, "square", ambiguous=not is_plain)


def _fill_rows(ink: Mask) -> Mask:
    """Mark everything between the first and the last ink of each row."""
    return np.logical_or.accumulate(ink, 1) & np.logical_or.accumulate(ink[:, ::-1], 1)[:, ::-1]


def _is_tick(mark: Mask) -> bool:
    """Whether a mark has its lowest point left of centre, and its highest at the right."""
    y, x = np.nonzero(mark)
    if len(x) < 4:
        return False
    lowest, highest = (x[y == row].mean() / mark.shape[1] for row in (y.max(), y.min()))
    return bool(0.15 < lowest < 0.5 and highest > 0.65)


def _is_cross(mark: Mask) -> bool:
    y, x = np.nonzero(mark)
    off_diagonal = np.abs(np.abs(x - x.mean()) - np.abs(y - y.mean())) if len(x) else np.ones(1)
    return bool(len(x) > 4 and off_diagonal.mean() < 0.15 * len(mark))


def _toggle(gray: Gray, box: Box) -> _Control | None:
    """Read a toggle, which is on if its knob is at the right."""
    rows, columns = gray.shape
    radius, middle = max(1, rows // 6), rows // 2
    left, right = (
        gray[middle - radius : middle + radius, x - radius : x + radius]
        for x in (middle, columns - middle)
    )
    if max(left.std(), right.std()) > 8 or abs(left.mean() - right.mean()) < 10:
        return None  # a button with text, or a plain pill
    track = gray[max(2, rows // 8), columns // 2]
    return _Control(box, bool(abs(right.mean() - track) > abs(left.mean() - track)), "toggle")


def _cut_at_controls(region: TextRegion, controls: list[Box]) -> list[TextRegion]:
    """Share a region's text among the spaces between the controls that OCR read across."""
    left, top, right, bottom = region.box
    edges = [left, *(x for box in controls for x in (box[0], box[2])), right]
    margin = 0.6 * height(region.box)
    spans = [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if b - a > margin]
    text = GLYPH.sub(" ", region.text)
    breaks = [m.start() for m in re.finditer(r"(?<=[\s:?])\S|(?<=[a-z])[A-Z\d]", text)]
    ends = np.cumsum([b - a - margin for a, b in spans])
    estimates = (ends[:-1] / ends[-1] * len(text)) if spans else []
    cuts = [min(breaks or [0], key=lambda cut: abs(cut - estimate)) for estimate in estimates]
    parts = (MISREAD_CONTROL.sub("", text[a:b].strip()) for a, b in pairwise([0, *cuts, len(text)]))
    boxes = [(start, top, end, bottom) for start, end in spans]
    return [TextRegion(part, box, region.score) for box, part in zip(boxes, parts, strict=False)]


def _label_controls(controls: list[_Control], texts: list[TextRegion]) -> tuple[Checkbox, ...]:
    """Give each control the text next to it as its label, and the heading of its group."""
    checkboxes: list[Checkbox] = []
    shapes: list[str] = []
    headings = list(texts)
    for row in _rows(controls):
        sides = [_neighbours(control, row, texts) for control in row]
        labels_follow = all(after for _, after in sides)
        for control, (before, after) in zip(row, sides, strict=True):
            if not (label := after if labels_follow else before or after):
                continue
            headings = [text for text in headings if text != label]
            if label is before and len(row) > 1 and (cut := HEADING_END.search(label.text)):
                headings.append(label.stripped_slice(0, cut.start()))
                label = label.stripped_slice(cut.end())
            elif label is after and control != row[-1] and (cut := NEXT_HEADING.search(label.text)):
                headings.append(label.stripped_slice(cut.end()))
                label = label.stripped_slice(0, cut.start())
            checkboxes.append(Checkbox(label, control.box, control.checked))
            shapes.append(control.shape)
    for index, checkbox in enumerate(checkboxes):
        earlier = [
            other if shape == shapes[index] else replace(other, group="")
            for other, shape in zip(checkboxes[:index], shapes, strict=False)
        ]
        checkboxes[index] = replace(checkbox, group=_group(checkbox, earlier, headings))
    return tuple(checkboxes)


def _rows(controls: list[_Control]) -> list[list[_Control]]:
    rows: list[list[_Control]] = []
    for control in sorted(controls, key=lambda control: control.box[1] + control.box[3]):
        if not rows or row_offset(rows[-1][0].box, control.box) > 0.5:
            rows.append([])
        rows[-1].append(control)
    return [sorted(row, key=lambda control: control.box) for row in rows]


def _neighbours(
    control: _Control, row: list[_Control], texts: list[TextRegion]
) -> tuple[TextRegion | None, TextRegion | None]:
    """Return the text before a control, and the text right after it."""
    left, _, right, _ = control.box
    start = max((other.box[0] for other in row if other.box[0] < left), default=-1)
    reach = 1.0 if control.shape == "toggle" else 0.5  # a toggle's label may have a second line
    line = [text for text in texts if row_offset(text.box, control.box) < reach]
    before = [text for text in line if start < text.box[0] < left - 2]
    after = [t for t in line if left - 2 <= t.box[0] < right + MAX_LABEL_GAP * height(t.box)]
    return (
        max(before, key=lambda text: text.box[0] - text.box[1], default=None),
        min(after, key=lambda text: text.box[0] + text.box[1], default=None),
    )


def _has_value(heading: TextRegion, other: TextRegion, checkbox: Checkbox) -> bool:
    """Whether text follows a heading in a control's own column, which makes it a field's label."""
    in_column = abs(other.box[0] - checkbox.box[0]) < height(other.box)
    return other.box[0] > heading.box[2] and in_column and row_offset(heading.box, other.box) < 0.5


def _has_whole_row(heading: TextRegion, earlier: list[Checkbox]) -> bool:
    """Whether a heading's options follow it on a row that is too short to have wrapped."""
    row = [box for box in earlier if row_offset(heading.box, box.box) < 0.5]
    ends = [box.label.box[2] for box in row if box.group == bare_label(heading.text)]
    return bool(ends) and max(ends) - heading.box[0] < MIN_WRAPPED_WIDTH * height(heading.box)


def _group(checkbox: Checkbox, earlier: list[Checkbox], headings: list[TextRegion]) -> str:
    """Return the heading before an option on its row, or above the list that it is in."""
    left, top = min(checkbox.box[0], checkbox.label.box[0]), checkbox.label.box[1]
    size = height(checkbox.label.box)
    before = [h for h in headings if row_offset(h.box, checkbox.box) < 0.5 and h.box[0] < left]
    if before:
        return bare_label(max(before, key=lambda heading: heading.box[0]).text)
    if earlier and row_offset(earlier[-1].box, checkbox.box) < 0.5:
        return earlier[-1].group
    above = [
        (other.label.box[3], other.group)
        for other in earlier
        if abs(other.box[0] - checkbox.box[0]) < size and top - other.label.box[3] < 2.5 * size
        if abs(min(other.box[0], other.label.box[0]) - left) < size
    ]
    above += [
        (heading.box[3], bare_label(heading.text))
        for heading in headings
        if -size / 2 < top - heading.box[3] < 1.3 * size
        and -size < left - heading.box[0] < 3 * size
        and not any(_has_value(heading, other, checkbox) for other in headings)
        and not _has_whole_row(heading, earlier)
    ]
    return max(above, default=(0, ""))[1]
