"""Removing everything but the pixels from a JPEG or PNG file, without re-encoding it."""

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


# MERGED Removing everything but the pixels from a JPEG or PNG file, without encoding it again.
# MERGED
# MERGED Both formats go by an allow-list, so a kind of metadata that is invented later is dropped too.


PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_CHUNKS = (b"IHDR", b"IDAT", b"pHYs")
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
# Frame headers, Huffman, arithmetic and quantization tables, the restart interval, and scans.
JPEG_SEGMENTS = FRAME_HEADERS | {0xC4, 0xCC, 0xDB, 0xDD, SOS}
JFIF, ADOBE, COMMENT = 0xE0, 0xEE, 0xFE
APPLICATION_SEGMENTS = range(0xE0, 0xF0)


def strip_metadata(data: bytes) -> bytes | None:
    """An RGB or grey JPEG or PNG with the same pixels and nothing else.

    None if the file's structure is irregular, since picture and other data cannot be told apart.
    """
    parts = _png_parts(data) if data.startswith(PNG_SIGNATURE) else _jpeg_parts(data)
    if parts is None:
        return None
    stripped = b"".join(parts)
    return data if stripped == data else stripped


def png_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each chunk's type and its bytes, with length and checksum, up to and including `IEND`."""
    view, start, kind = memoryview(data), len(PNG_SIGNATURE), b""
    while kind != b"IEND" and start + 12 <= len(data):
        end = start + 12 + int.from_bytes(data[start : start + 4])
        kind = data[start + 4 : start + 8]
        yield kind, view[start:end]
        start = end


def _png_parts(data: bytes) -> list[bytes | memoryview] | None:
    parts: list[bytes | memoryview] = [PNG_SIGNATURE]
    for kind, chunk in png_chunks(data):
        if kind == b"IEND":
            return [*parts, PNG_END]
        if kind in PNG_CHUNKS:
            parts.append(chunk)
    return None


def _jpeg_parts(data: bytes) -> list[bytes | memoryview] | None:
    """The JFIF and Adobe headers stay, at their fixed size: they say how colours are coded."""
    parts: list[bytes | memoryview] = [SIGNATURE]
    for marker, payload, whole in segments(data):
        if marker == EOI:
            return [*parts, whole]
        if marker in JPEG_SEGMENTS:
            parts.append(whole)
        elif marker == JFIF and bytes(payload[:5]) == b"JFIF\0" and len(payload) >= 14:
            parts += b"\xff\xe0\0\x10", payload[:12], b"\0\0"  # a thumbnail of 0 by 0 pixels
        elif marker == ADOBE and bytes(payload[:5]) == b"Adobe" and len(payload) >= 12:
            parts += b"\xff\xee\0\x0e", payload[:12]
        elif marker not in APPLICATION_SEGMENTS and marker != COMMENT:
            break
    return None
