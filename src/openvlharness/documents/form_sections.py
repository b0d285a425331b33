"""The sections of a form. A heading such as "Emergency contact" qualifies the labels under it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from openvlharness.documents.boxes import contains, row_offset
from openvlharness.documents.form_text import FormText, is_wording
from openvlharness.documents.labels import bare_label, content_terms, word_list
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import Checkbox, FormField

MAX_HEADING_WORDS = 7
# Distances are in line heights.
MAX_ROW_GAP = 2.5  # more white space ends a section
MAX_FIRST_GAP = 5  # from a heading to its first field
MAX_OUTDENT = 2
# A heading such as "Section B: Your doctor" is parsed as a field. "Part 7: hinge" really is one.
NUMBERED_SECTION = re.compile(r"(?i)section \w{1,3}|part (?:[a-z]|[ivx]+)")


def with_sections(
    fields: Sequence[FormField], text: FormText, checkboxes: Sequence[Checkbox]
) -> tuple[FormField, ...]:
    """Give each field the heading of its section, if it has one."""
    taken = [box.label.box for box in checkboxes]
    taken += [part.box for field in fields if field.value for part in (field.label, field.value)]
    free = [
        part
        for part in text.parts
        if is_wording(part, MAX_HEADING_WORDS) and re.fullmatch(r"[^a-z].*[^.,?]", part.text)
        if not any(contains(box, part.box) or contains(part.box, box) for box in taken)
    ]
    # An empty field, or a label whose value is in doubt, is no heading unless it names a person.
    empty = [field.label.box for field in fields if not field.value]
    free = [
        part
        for part in free
        if _names_other_person(part.text) or not (part.text.endswith(":") or part.box in empty)
    ]
    headings = [
        part
        for part in free
        if all(other in free for other in text.parts if row_offset(part.box, other.box) < 0.5)
        if any(0 < box[1] - part.box[1] < MAX_FIRST_GAP * text.line_height for box in taken)
        if bare_label(part.text) not in {box.group for box in checkboxes}
    ]
    headings += [
        TextRegion.from_words([field.label, field.value])
        for field in fields
        if field.value and NUMBERED_SECTION.fullmatch(bare_label(field.label.text))
    ]
    return tuple(replace(f, section=_section(f.label, headings, text)) for f in fields)


def _section(label: TextRegion, headings: Sequence[TextRegion], text: FormText) -> str:
    """Return the nearest heading above a label. Of several on a row, that of its column."""
    size = text.line_height
    above = [h for h in headings if h.box[1] < label.box[1] and row_offset(h.box, label.box) > 0.5]
    if not (lowest := max(above, key=lambda heading: heading.box[3], default=None)):
        return ""
    row = sorted((h for h in above if row_offset(h.box, lowest.box) < 0.5), key=lambda h: h.box)
    heading = [row[0], *(h for h in row if h.box[0] < label.box[0] + MAX_OUTDENT * size)][-1]
    tops = sorted(p.box[1] for p in text.parts if heading.box[1] <= p.box[1] <= label.box[3])
    has_ended = any(b - a > (1 + MAX_ROW_GAP) * size for a, b in pairwise(tops))
    is_title = heading.box[1] <= min(part.box[1] for part in text.parts) and len(row) == 1
    return "" if has_ended or is_title else bare_label(heading.text)


def is_other_persons(label: str, section: str) -> bool:
    """Whether a field is a detail of someone else, as "Phone" is under "Next of kin"."""
    is_detail = not word_list("personal").isdisjoint(content_terms(label))
    return is_detail and _names_other_person(section)


def _names_other_person(heading: str) -> bool:
    """Whether a heading names someone other than the person whom the form is about."""
    terms = content_terms(heading)
    is_detail = not word_list("personal").isdisjoint(terms)  # "Spouse's name" is a label
    return not is_detail and not word_list("other_people").isdisjoint(terms)


def full_names(fields: Sequence[FormField]) -> list[FormField]:
    """Join the first, middle and last name of each section into one field."""
    names = []
    for section in dict.fromkeys(field.section for field in fields):
        first, middle, last = (
            [
                field
                for field in fields
                if field.section == section
                and content_terms(bare_label(field.label.text)) == content_terms(f"{part} name")
            ]
            for part in ("first", "middle", "last")
        )
        if len(first) == len(last) == 1 and first[0].value and last[0].value:
            parts = (*first, *middle[:1], *last)
            label = TextRegion.from_words([part.label for part in parts if part.value], ", ")
            value = TextRegion.from_words([part.value for part in parts if part.value])
            names.append(FormField(label, value, section))
    return names
