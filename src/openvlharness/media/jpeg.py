"""The structure of a JPEG file: its segments, and whether its scans are complete."""

from __future__ import annotations

import io
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image as PIL

SIGNATURE, END_MARK = b"\xff\xd8", b"\xff\xd9"
SOS, EOI = 0xDA, 0xD9
FRAME_HEADERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
HIERARCHICAL = frozenset((0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF, 0xDE))
COEFFICIENTS = 64
# Stuffed zeros, restart markers and fill bytes are part of a scan, and do not end it.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")


class Segment(NamedTuple):
    marker: int
    payload: memoryview
    whole: memoryview
    """From the marker on. For a scan it includes the compressed data."""


def segments(data: bytes) -> Iterator[Segment]:
    """The segments of the first image, up to its end mark or to where the data stops."""
    view, position = memoryview(data), len(SIGNATURE)
    while found := _MARKER.search(data, position):
        start, marker = found.start(), found[0][1]
        if marker == EOI:
            yield Segment(marker, view[:0], view[start : start + 2])
            return
        position = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4]))
        payload = view[start + 4 : position]
        if marker == SOS:
            following = _MARKER.search(data, position)
            position = following.start() if following else len(data)
        yield Segment(marker, payload, view[start:position])


def lacks_only_end_mark(data: bytes) -> bool:
    """Whether the file has no end mark although all of its picture is there.

    Given an end mark, libjpeg paints whatever is missing grey and reports success. So the file is
    decoded with two different paddings: if they make no difference, neither was read.
    """
    if data.endswith(END_MARK):
        return False
    found = list(segments(data))
    if not found or found[-1].marker != SOS or not _has_every_scan(found):
        return False
    try:
        return _padded_checksum(data, b"\x00") == _padded_checksum(data, b"\xa7")
    except OSError:
        return False


def unsupported_form(data: bytes) -> str | None:
    """The name of the file's coding process, if it is valid but Pillow cannot decode it."""
    for marker, payload, _ in segments(data):
        if marker in HIERARCHICAL:
            return "hierarchical JPEG"
        if marker == 0xF7:
            return "JPEG-LS"
        if marker in FRAME_HEADERS:
            return f"{payload[0]}-bit JPEG" if payload and payload[0] in (12, 16) else None
    return None


def _has_every_scan(found: list[Segment]) -> bool:
    """Whether the scans give each coefficient of each component down to its last bit."""
    missing: set[tuple[int, int]] = set()
    for marker, payload, _ in found:
        if marker in FRAME_HEADERS:
            missing = {(component, k) for component in payload[6::3] for k in range(COEFFICIENTS)}
        elif marker == SOS and len(payload) > 3 and not payload[-1] & 0x0F:
            band = range(payload[-3], payload[-2] + 1)
            missing -= {(component, k) for component in payload[1:-3:2] for k in band}
    return not missing


def _padded_checksum(data: bytes, filler: bytes) -> int:
    # A file that stops between two restart intervals reads on only after a restart marker.
    padding = b"".join(filler * 64 + bytes((0xFF, restart)) for restart in range(0xD0, 0xD8))
    padded = data.removesuffix(b"\xff") + padding + END_MARK
    return zlib.crc32(PIL.open(io.BytesIO(padded), formats=["JPEG"]).tobytes())
