"""Pairing the labels of a form with their values, by position, wording and ruled lines."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from PIL import Image as PIL

from openvlharness.documents.boxes import contains, row_offset
from openvlharness.documents.form_marks import FormMarks
from openvlharness.documents.form_sections import with_sections
from openvlharness.documents.form_text import MAX_ROW_OFFSET, FormText, is_smaller, is_wording
from openvlharness.documents.labels import (
    LABEL_ENDING,
    MAX_LABEL_WORDS,
    bare_label,
    label_word_share,
    letters,
)
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import Checkbox, FormField
from openvlharness.media.geometry import Box

# Distances are in line heights.
MAX_WORD_GAP = 2.5
MAX_NEAR_GAP = 10  # a value that is further to the right needs a line to tie it to its label
MAX_GAP_BELOW = 2.0
MAX_SIGNATURE_HEIGHT = 5
MAX_VALUE_LINES = 8
MAX_PLACEHOLDER_CONTRAST = 0.75  # as a share of its label's
MIN_WRAPPED_LENGTH = 35  # a line with fewer characters did not wrap

PLACEHOLDER = re.compile(
    r"(?i)e\.? ?g\.|ex(?:ample)?[.:]|(?:please )?(?:enter|type|select|choose|search|add|your)\b"
    r"|optional|required|(?:dd|mm|yyyy)\W+(?:dd|mm|yy)|.*(?:\.\.\.|…)$"
)
WORD_BREAK = re.compile(
    r"(?<=\S)\s+|(?<=[a-zA-Z]{2}[.#?])(?=\w)|(?<=[a-zA-Z]{3})(?=[\d$])|(?<=[A-Z]{3})(?=[A-Z][a-z]{2})"
)
SENTENCE_LINK = re.compile(r"\b(?:is|are|was|were|be|has|have|will|shall|must|may)\b")
CLOSING = re.compile(
    r"(?i)(?:\w+ ){0,2}(?:sincerely|faithfully|regards|truly yours|yours truly)\W*"
)
ITEM_LETTER = re.compile(r"^\([A-Za-z]\)\W*(?=\w)")
HINT = re.compile(r"\([^()\d]{4,}[)}]\W*")
FIGURE = re.compile(r"[^\w]*(?:[A-Z]{1,3} ?)?\d[\d\W]*")


@dataclass(frozen=True)
class FieldReading:
    """The value that was found for a label."""

    value: TextRegion | None
    certain: bool
    """Whether the layout allows no other value. With no value: whether it is visibly empty."""


def find_fields(
    regions: Sequence[TextRegion], pixels: PIL.Image | None, checkboxes: Sequence[Checkbox] = ()
) -> tuple[FormField, ...]:
    """Find a page's labels and their values. A label whose value is in doubt is left out."""
    layout = FormLayout(regions, pixels, checkboxes)
    fields = []
    for label, rest in layout.evident_labels():
        if (reading := layout.read(label, rest)).certain:
            name = replace(label, text=label.text.rstrip(" :：_"))
            fields.append(FormField(name, reading.value))
    return with_sections(fields, layout.text, checkboxes)


class FormLayout:
    """The text and marks of one page, from which the value of any label can be read."""

    def __init__(
        self,
        regions: Sequence[TextRegion],
        pixels: PIL.Image | None,
        checkboxes: Sequence[Checkbox] = (),
    ) -> None:
        self.text = FormText(regions)
        self.parts, self._line_height = self.text.parts, self.text.line_height
        self._marks = FormMarks(pixels, self._line_height)
        self._checkboxes = checkboxes
        captions = self.text.captions()
        under = {part for part in self.parts if self._is_under_line(part)}
        # Text between two values could label either, so the rest of the page decides.
        self._labels_go_under = len(under - set(captions)) > len(set(captions) - under)
        skipped = under if self._labels_go_under else set()
        self._captions = {part: value for part, value in captions.items() if part not in skipped}
        others = set(self.parts) - set(self._captions.values())
        self._labels = {p for p in others if p in self._captions or self._looks_like_label(p)}

    def evident_labels(self) -> Iterator[tuple[TextRegion, TextRegion | None]]:
        """Yield what is a label whatever the question, each with the rest of its part, if any."""
        for part in self.parts:
            if part in self._labels:
                if not self._is_option(part) and len(part.text.split()) <= MAX_LABEL_WORDS:
                    yield self._with_first_line(part), None
                continue
            for label, rest in reversed(list(self._prefixes(part, _is_usual_label))):
                if self._starts_value(label, rest):
                    yield label, rest
                    break

    def possible_labels(
        self, is_wanted: Callable[[str], bool]
    ) -> Iterator[tuple[TextRegion, TextRegion | None]]:
        """Yield all text that could be a wanted label, each with the rest of its part, if any."""
        for part in self.parts:
            for label in dict.fromkeys([part, self._with_first_line(part)]):
                if is_wanted(label.text):
                    yield label, None
            if not LABEL_ENDING.search(part.text):
                yield from self._prefixes(part, is_wanted)

    def is_label(self, text: TextRegion) -> bool:
        """Whether text is marked as a label by its wording, or by a blank or box next to it."""
        return text in self._labels or (text not in self.parts and self._looks_like_label(text))

    def read(self, label: TextRegion, rest: TextRegion | None = None) -> FieldReading:
        """Read the value of a label. `rest` is the text that follows it in the same part."""
        reading = self._read(label, rest)
        text = "".join(reading.value.text.split()) if reading.value else ""
        is_scribble = len(letters(text)) < len(re.findall(r"[\\/|^~]", text))
        return replace(reading, certain=False) if is_scribble else reading

    def _read(self, label: TextRegion, rest: TextRegion | None) -> FieldReading:
        if options := [box for box in self._checkboxes if _is_group_of(box, label)]:
            ticked = [box.label for box in options if box.checked]
            certain = bool(ticked) and all(box.checked is not None for box in options)
            # An option that comes twice shows that two groups were taken for one.
            certain = certain and len({box.label.text for box in options}) == len(options)
            return FieldReading(TextRegion.from_words(ticked, ", ") if ticked else None, certain)
        if rest:
            return FieldReading(self._extend(label, rest), self._starts_value(label, rest))
        if CLOSING.fullmatch(label.text):  # the name is under the room for a signature
            name = self.text.next_line(label, 1, MAX_SIGNATURE_HEIGHT)
            return FieldReading(name, bool(name and is_wording(name, 5)))
        if box := self._input_box(label):
            inside = [part for part in self.parts if contains(box, part.box)]
            if inside:
                return self._read_input(label, TextRegion.from_words(inside))
            inner = (box[0] + 3, box[1] + 3, box[2] - 3, box[3] - 3)
            return FieldReading(None, not self._marks.has_ink(inner))
        if below := self._captions.get(label):
            return FieldReading(self._extend(label, below), self._is_last_row(below))
        if label in self._captions and not self._has_blank(label):
            left, _, right, bottom = label.box
            room = (left + 3, bottom, right, bottom + 0.8 * self._line_height)
            in_cell = self._is_in_cell(label)
            if in_cell or self.text.next_to(label, 1) in self._captions:
                return FieldReading(None, in_cell and not self._marks.has_ink(room))
        return self._read_by_position(label)

    def _read_input(self, label: TextRegion, text: TextRegion) -> FieldReading:
        """Read the text in an input box, which may be a pale placeholder and no value."""
        contrast = self._marks.contrast
        if contrast(text.box) > MAX_PLACEHOLDER_CONTRAST * contrast(label.box):
            return FieldReading(text, True)
        if PLACEHOLDER.match(text.text) or letters(text.text) == letters(label.text):
            return FieldReading(None, True)
        return FieldReading(text, False)

    def _read_by_position(self, label: TextRegion) -> FieldReading:
        right, below = self._value_to_right(label), self._value_below(label)
        above = self._value_above(label)
        if above and self._labels_go_under and self._is_under_line(label):
            value = self._rest_of_line(above)
            return FieldReading(replace(value, text=ITEM_LETTER.sub("", value.text)), True)
        if right and below and self._is_column_heading(label, right, below):
            return FieldReading(self._extend(label, below), self._is_last_row(below))
        if right:
            is_near = (right.box[0] - label.box[2]) / self._line_height < MAX_NEAR_GAP
            tied = self._is_underlined(right) or bool(FIGURE.fullmatch(right.text))
            tied = tied or self.text.is_listed(label)
            if tied or is_near or not (below or above):
                value = self._extend(label, right)
                certain = (tied or is_near) and not self._has_more_columns(value, right)
                return FieldReading(value, certain and not above)
        if above and (not below or (self._is_underlined(above) and not self._is_underlined(below))):
            return FieldReading(self._extend(label, above), below is None)
        if below:
            certain = self.is_label(label) and self._is_last_row(below)
            return FieldReading(self._extend(label, below), certain)
        return FieldReading(None, self._is_blank(label))

    def _looks_like_label(self, part: TextRegion) -> bool:
        if LABEL_ENDING.search(part.text) or self._is_option(part) or CLOSING.fullmatch(part.text):
            return bool(re.search(r"[^\W\d_]|#", part.text))
        if len(re.findall(r"[^\W\d_]", part.text)) < 2 or re.search(r"\d{3}|@", part.text):
            return False
        if (left := self.text.next_to(part, -1)) and self.text.is_listed(left):
            return False
        underlined = self._is_underlined(part)
        if left and left.text.endswith(":") and part.box[0] - left.box[2] < self._line_height:
            return False
        if not underlined and (self._has_blank(part) or self._input_box(part)):
            return True
        if self.text.is_listed(part) or self._is_under_line(part):
            return True
        return label_word_share(part.text) > (0.9 if underlined else 0.6)

    def _is_option(self, part: TextRegion) -> bool:
        return any(
            contains(part.box, box.label.box) or contains(box.label.box, part.box)
            for box in self._checkboxes
            if not _is_group_of(box, part)
        )

    def _prefixes(
        self, part: TextRegion, is_wanted: Callable[[str], bool]
    ) -> Iterator[tuple[TextRegion, TextRegion]]:
        """Yield each way to cut a part into a label and a value, as OCR often joins the two."""
        for cut in islice(WORD_BREAK.finditer(part.text), MAX_LABEL_WORDS):
            name, value = part.text[: cut.start()], part.text[cut.end() :]
            if not is_wanted(name) or not letters(value) or re.fullmatch(r"\(.*\)\W*", value):
                continue
            rest = part.stripped_slice(cut.end())
            in_sentence = SENTENCE_LINK.search(f"{name.split()[-1]} {value.split()[0]}")
            if label_word_share(value) < 1 and (not in_sentence or self._is_underlined(rest)):
                yield part.stripped_slice(0, cut.start()), rest

    def _starts_value(self, label: TextRegion, rest: TextRegion) -> bool:
        """Whether a change of print shows that `rest` is a value, and not more of a sentence."""
        if self._is_underlined(rest) and not self._is_underlined(label):
            return label_word_share(rest.text.split()[0]) < 1
        if len(rest.text.split()) > 6 or not label.text[0].isupper() or HINT.match(rest.text):
            return False
        if FIGURE.fullmatch(rest.text):
            return not re.search(r"\d \D?\d", rest.text) or "." not in rest.text
        changes_case = label.text.isupper() and rest.text.split()[0].istitle()
        return changes_case or bool(LABEL_ENDING.search(label.text))

    def _with_first_line(self, label: TextRegion) -> TextRegion:
        """Join a label that is printed on two lines."""
        above = self.text.next_line(label, -1, max_gap=0.25)
        if not above or LABEL_ENDING.search(above.text) or not label.text.endswith(":"):
            return label
        aligned = abs(above.box[0] - label.box[0]) < self._line_height / 2
        same_print = above.text.isupper() == label.text.isupper() and len(above.text) < 40
        is_alone = not self.text.next_to(above, 1)
        is_start = aligned and same_print and is_alone and label_word_share(above.text)
        return replace(label, text=f"{above.text} {label.text}") if is_start else label

    def _value_to_right(self, label: TextRegion) -> TextRegion | None:
        right = self.text.next_to(label, 1)
        while right and (HINT.fullmatch(right.text) or not letters(right.text)):
            if not (further := self.text.next_to(right, 1)) or further in self._labels:
                break
            right = further
        if right is None or not letters(right.text):
            return None
        if right in self._labels and not self._is_value_after_all(label, right):
            return None
        owner = self.text.next_to(right, -1)
        if owner in self._labels and owner and row_offset(owner.box, label.box) > MAX_ROW_OFFSET:
            return None  # it is nearer to the label of another row
        far = right.box[0] - label.box[2] > MAX_NEAR_GAP * self._line_height
        above = self.text.next_line(right, -1, max_gap=0.5)
        if far and above in self._labels and above and not self.text.next_to(above, 1):
            return None  # it is under a label of its own
        return None if far and len(right.text) < 2 else right

    def _is_value_after_all(self, label: TextRegion, right: TextRegion) -> bool:
        """Whether a label's word is used as a value, as in "Paid by:   Cash"."""
        if LABEL_ENDING.search(right.text) or self._is_option(right) or self._has_blank(right):
            return False
        further = self.text.next_to(right, 1)
        near = right.box[0] - label.box[2] < MAX_NEAR_GAP * self._line_height
        return label.text.endswith(":") and near and (not further or further in self._labels)

    def _value_below(self, label: TextRegion) -> TextRegion | None:
        below = self.text.next_line(label, 1, MAX_GAP_BELOW)
        if below and HINT.fullmatch(below.text):
            below = self.text.next_line(below, 1, MAX_GAP_BELOW)
        if below is None or below in self._labels or self._has_own_label(below, label):
            return None
        gap = (below.box[1] - label.box[3]) / self._line_height
        if self._has_blank(label) and gap > 0.5 and not self._is_underlined(below):
            return None
        after = self.text.next_to(below, 1)
        if after and after not in self._labels and self._is_in_column_of_labels(below, after):
            return None
        return below

    def _is_in_column_of_labels(self, part: TextRegion, after: TextRegion) -> bool:
        """Whether the text after a part is its value, since no label stands above that text."""
        space, size = after.box[0] - part.box[2], self._line_height
        if not is_wording(part, 5) or re.search(r"\d", part.text):
            return False
        near = size / 2 <= space < MAX_NEAR_GAP * size
        return near and self.text.next_line(after, -1, MAX_GAP_BELOW) is None

    def _value_above(self, label: TextRegion) -> TextRegion | None:
        """Return the text on the line that a label is printed under, as under a signature."""
        left, top, right, bottom = label.box
        over = (left, top - 0.4 * self._line_height, right, top + 0.25 * (bottom - top))
        if label.text.endswith(":") or self._marks.ruled_share(over) < 0.7:
            return None
        above = self.text.next_line(label, -1, max_gap=0.5)
        if not above or above in self._labels or self._has_own_label(above, label):
            return None
        is_value = label not in self._labels and not HINT.fullmatch(label.text)
        return None if is_value or self._is_in_cell(label) or self._has_blank(label) else above

    def _is_under_line(self, part: TextRegion) -> bool:
        """Whether a part is the small print under a line that has been written on."""
        above = self.text.next_line(part, -1, 0.5)
        if not above or not is_wording(part) or not is_smaller(part, above):
            return False
        return self._is_underlined(above) and not self._is_underlined(part)

    def _has_own_label(self, part: TextRegion, label: TextRegion) -> bool:
        """Whether another label stands before a part, on its row."""
        left = self.text.next_to(part, -1)
        if left is None or left == label:
            return False
        if left.box[2] > label.box[0]:
            return bool(letters(left.text))
        return left in self._labels and part.box[0] - left.box[2] < MAX_WORD_GAP * self._line_height

    def _is_column_heading(self, label: TextRegion, right: TextRegion, below: TextRegion) -> bool:
        """Whether `label` and `right` are two of a row of headings, with their values below."""
        if label.text.endswith(":") or re.search(r"\d", right.text):
            return False
        if label.text.isupper() != right.text.isupper() or not self.text.next_line(right, 1, 1.5):
            return False
        both_underlined = all(self._is_underlined(part) for part in (label, right))
        return both_underlined or bool(FIGURE.fullmatch(below.text))

    def _is_last_row(self, value: TextRegion) -> bool:
        """Whether a value is not the first of a column of figures."""
        following = self.text.next_line(value, 1, max_gap=1.0)
        return not (following and all(FIGURE.fullmatch(p.text) for p in (value, following)))

    def _has_more_columns(self, value: TextRegion, first: TextRegion) -> bool:
        """Whether a figure is one of several on its row, as in a table."""
        after = self.text.next_to(first, 1)
        if not after or len(after.text) < 2 or after.text in value.text:
            return False
        return all(FIGURE.fullmatch(part.text) for part in (first, after))

    def _extend(self, label: TextRegion, first: TextRegion) -> TextRegion:
        """Join the start of a value with the rest of its line, and with its further lines."""
        lines = [self._rest_of_line(first)]
        while len(lines) < MAX_VALUE_LINES and not FIGURE.fullmatch(lines[-1].text):
            last = lines[-1]
            on_blank = self._is_underlined(last)
            part = self.text.next_line(last, 1, max_gap=1.0 if on_blank else 0.5)
            if not part or part in self._labels or HINT.fullmatch(part.text):
                break
            left = self.text.next_to(part, -1)
            if left and left != label and left.box[2] > label.box[0] - self._line_height:
                break
            aligned = abs(part.box[0] - first.box[0]) < 1.5 * self._line_height
            wrapped = len(last.text) >= MIN_WRAPPED_LENGTH and part.box[0] < first.box[0]
            close = part.box[1] - last.box[3] < 0.2 * self._line_height
            if not (aligned or wrapped) or (on_blank and not (close or self._is_underlined(part))):
                break
            after = self.text.next_to(part, 1)
            if after and after.box[0] < last.box[2] and not aligned:
                break
            lines.append(self._rest_of_line(part))
        value = TextRegion.from_words(lines)
        return replace(value, text=value.text.strip(" _:"))

    def _rest_of_line(self, first: TextRegion) -> TextRegion:
        line = [first]
        while (part := self.text.next_to(line[-1], 1)) and part not in self._labels:
            between = (line[-1].box[2], part.box[1] + 2, part.box[0], part.box[3] - 2)
            space, last = between[2] - between[0], line[-1]
            if space > MAX_WORD_GAP * self._line_height or ITEM_LETTER.match(f"{part.text} a"):
                break
            leaves_line = self._is_underlined(last) and not self._is_underlined(part)
            if leaves_line and space > self._line_height:
                break  # the line that the value is written on has ended
            figures = all(FIGURE.fullmatch(p.text) and p.text[-1].isdigit() for p in (last, part))
            if figures or self._marks.has_border(between):
                break
            line.append(part)
        return TextRegion.from_words(line)

    def _is_underlined(self, part: TextRegion) -> bool:
        left, top, right, bottom = part.box
        under = (left, bottom - 0.3 * (bottom - top), right, bottom + 0.35 * (bottom - top))
        return self._marks.ruled_share(under) > 0.7

    def _is_in_cell(self, part: TextRegion) -> bool:
        """Whether a vertical line runs just before a part."""
        left, top, _, bottom = part.box
        return self._marks.has_border((left - self._line_height, top + 4, left + 3, bottom))

    def _has_blank(self, part: TextRegion) -> bool:
        """Whether a line to write on starts just after a part."""
        _, top, right, bottom = part.box
        size = self._line_height
        after = (right + size, (top + bottom) / 2, right + 3 * size, bottom + 0.3 * size)
        return self._marks.ruled_share(after) > 0.7 and not self._is_underlined(part)

    def _input_box(self, label: TextRegion) -> Box | None:
        """Return the input box that follows a label, or else the one below it."""
        left, top, right, bottom = label.box
        size = self._line_height
        if self._is_underlined(label) and self._is_in_cell(label):
            return None  # it is in a box itself
        after = self.text.next_to(label, 1)
        limit = after.box[0] + 3 if after else right + 2 * MAX_NEAR_GAP * size
        box = self._marks.input_box((right - 3, top - size, limit, top + 0.4 * size))
        if box and self._marks.ruled_share((left, box[1] - 2, box[0], box[1] + 3)) > 0.9:
            return None  # it is the next cell of a grid
        if box is None or row_offset(box, label.box) > 0.5:
            corner = (left - size, bottom - 0.4 * size, left + size, bottom + 0.8 * size)
            box = self._marks.input_box(corner)
        inside = [part for part in self.parts if box and contains(box, part.box)]
        return None if any(part.text.endswith(":") for part in inside) else box

    def _is_blank(self, label: TextRegion) -> bool:
        """Whether a label has room for a value, and nothing is written there."""
        _, top, right, bottom = label.box
        size, after = self._line_height, self.text.next_to(label, 1)
        end = min(after.box[0] if after else float("inf"), right + 2 * MAX_NEAR_GAP * size)
        if after and after not in self._labels and end == after.box[0]:
            return False
        room = (right + size / 2, top, end - size / 2, bottom)
        is_ruled = self._marks.ruled_share((*room[:3], bottom + 0.3 * size)) > 0.15
        below = self.text.next_line(label, 1, MAX_GAP_BELOW)
        if below and below not in self._labels and below.box[1] - bottom < size / 2:
            return False
        in_list = below and below.text.endswith(":") and abs(below.box[0] - label.box[0]) < size / 2
        has_room = end - right > 2 * size and (is_ruled or (in_list and label.text.endswith(":")))
        return bool(has_room) and not self._marks.has_ink(room)


def _is_usual_label(text: str) -> bool:
    """Whether text is made of label words, in one style of print."""
    changes_case = re.match(r"[A-Z]{4,} .*[a-z]", text)
    return label_word_share(text) == 1 and not changes_case


def _is_group_of(checkbox: Checkbox, label: TextRegion) -> bool:
    return bool(checkbox.group) and letters(bare_label(label.text)) == letters(checkbox.group)
