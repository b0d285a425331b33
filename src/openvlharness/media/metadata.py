"""Byte-level parsing of JPEG, PNG and HEIF files, to strip metadata and read what Pillow omits."""

from __future__ import annotations

import io
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from PIL import Image as PIL

from openvlharness.media.color import ColorSpace

JPEG_SIGNATURE, JPEG_END = b"\xff\xd8", b"\xff\xd9"
SOS, EOI = 0xDA, 0xD9
FRAME_HEADERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
HIERARCHICAL = frozenset((0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF, 0xDE))
COEFFICIENTS = 64
# Stuffed zeros, restart markers and fill bytes are part of a scan, and do not end it.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
KEPT_PNG_CHUNKS = (b"IHDR", b"IDAT", b"pHYs")
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
# Frame headers, Huffman, arithmetic and quantization tables, the restart interval, and scans.
KEPT_JPEG_SEGMENTS = FRAME_HEADERS | {0xC4, 0xCC, 0xDB, 0xDD, SOS}
JFIF, ADOBE, COMMENT = 0xE0, 0xEE, 0xFE
APPLICATION_SEGMENTS = range(0xE0, 0xF0)

HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
AVIF_BRANDS = (b"avif", b"avis")
FULL_BOXES = (b"meta", b"iref")  # their children follow a version and flags
MAX_BOXES = 4096  # in one parent


def strip_metadata(data: bytes) -> bytes | None:
    """Remove all metadata from an RGB or greyscale JPEG or PNG file, without re-encoding it.

    It works from an allow-list, so unknown kinds of metadata are dropped too. Returns None if the
    file's structure is irregular, since image data cannot then be told from other data.
    """
    parts = _png_pixel_data(data) if data.startswith(PNG_SIGNATURE) else _jpeg_pixel_data(data)
    if parts is None:
        return None
    stripped = b"".join(parts)
    return data if stripped == data else stripped


def png_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield each PNG chunk's type and raw bytes (with length and checksum), through `IEND`."""
    view, start, kind = memoryview(data), len(PNG_SIGNATURE), b""
    while kind != b"IEND" and start + 12 <= len(data):
        end = start + 12 + int.from_bytes(data[start : start + 4])
        kind = data[start + 4 : start + 8]
        yield kind, view[start:end]
        start = end


def _png_pixel_data(data: bytes) -> list[bytes | memoryview] | None:
    parts: list[bytes | memoryview] = [PNG_SIGNATURE]
    for kind, chunk in png_chunks(data):
        if kind == b"IEND":
            return [*parts, PNG_END]
        if kind in KEPT_PNG_CHUNKS:
            parts.append(chunk)
    return None


def _jpeg_pixel_data(data: bytes) -> list[bytes | memoryview] | None:
    """Return the parts of a JPEG that are needed to decode it, or None if it is irregular.

    The JFIF and Adobe headers are kept at their minimum size, since they give the colour encoding.
    """
    parts: list[bytes | memoryview] = [JPEG_SIGNATURE]
    for marker, payload, raw in jpeg_segments(data):
        if marker == EOI:
            return [*parts, raw]
        if marker in KEPT_JPEG_SEGMENTS:
            parts.append(raw)
        elif marker == JFIF and bytes(payload[:5]) == b"JFIF\0" and len(payload) >= 14:
            parts += b"\xff\xe0\0\x10", payload[:12], b"\0\0"  # a thumbnail of 0 by 0 pixels
        elif marker == ADOBE and bytes(payload[:5]) == b"Adobe" and len(payload) >= 12:
            parts += b"\xff\xee\0\x0e", payload[:12]
        elif marker not in APPLICATION_SEGMENTS and marker != COMMENT:
            break
    return None


class JpegSegment(NamedTuple):
    """One marker segment of a JPEG file."""

    marker: int
    payload: memoryview
    raw: memoryview
    """The whole segment, including its marker and, for a scan, the compressed data."""


def jpeg_segments(data: bytes) -> Iterator[JpegSegment]:
    """Yield the segments of a JPEG's first image, up to its end marker or the end of the data."""
    view, position = memoryview(data), len(JPEG_SIGNATURE)
    while match := _MARKER.search(data, position):
        start, marker = match.start(), match[0][1]
        if marker == EOI:
            yield JpegSegment(marker, view[:0], view[start : start + 2])
            return
        position = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4]))
        payload = view[start + 4 : position]
        if marker == SOS:
            following = _MARKER.search(data, position)
            position = following.start() if following else len(data)
        yield JpegSegment(marker, payload, view[start:position])


def lacks_only_end_marker(data: bytes) -> bool:
    """Return whether a JPEG is complete except for its end-of-image marker.

    Given an end marker, libjpeg fills any missing part with grey and reports success. So the file
    is decoded with two different paddings: if the results are equal, no padding was read.
    """
    if data.endswith(JPEG_END):
        return False
    segments = list(jpeg_segments(data))
    if not segments or segments[-1].marker != SOS or not _has_every_scan(segments):
        return False
    try:
        return _padded_checksum(data, b"\x00") == _padded_checksum(data, b"\xa7")
    except OSError:
        return False


def unsupported_jpeg_variant(data: bytes) -> str | None:
    """Name the variant of a valid JPEG that Pillow cannot decode, such as JPEG-LS, or give None."""
    for marker, payload, _ in jpeg_segments(data):
        if marker in HIERARCHICAL:
            return "hierarchical JPEG"
        if marker == 0xF7:
            return "JPEG-LS"
        if marker in FRAME_HEADERS:
            return f"{payload[0]}-bit JPEG" if payload and payload[0] in (12, 16) else None
    return None


def _has_every_scan(segments: list[JpegSegment]) -> bool:
    """Return whether a JPEG's scans cover every coefficient of every component to the last bit."""
    missing: set[tuple[int, int]] = set()
    for marker, payload, _ in segments:
        if marker in FRAME_HEADERS:
            missing = {(component, k) for component in payload[6::3] for k in range(COEFFICIENTS)}
        elif marker == SOS and len(payload) > 3 and not payload[-1] & 0x0F:
            band = range(payload[-3], payload[-2] + 1)
            missing -= {(component, k) for component in payload[1:-3:2] for k in band}
    return not missing


def _padded_checksum(data: bytes, filler: bytes) -> int:
    # If the file stops between restart intervals, decoding continues only after a restart marker.
    padding = b"".join(filler * 64 + bytes((0xFF, restart)) for restart in range(0xD0, 0xD8))
    padded = data.removesuffix(b"\xff") + padding + JPEG_END
    return zlib.crc32(PIL.open(io.BytesIO(padded), formats=["JPEG"]).tobytes())


def heif_display_info(data: bytes) -> dict[str, Any]:
    """Read a HEIF or AVIF file's colour space and pixel aspect ratio, as Pillow `info` entries."""
    spans = _find_boxes(data, b"meta", b"iprp", b"ipco")
    properties = [box for span in spans for box in _child_boxes(data, *span)]
    info: dict[str, Any] = {}
    primary_properties = set(_primary_properties(data))
    for index, (kind, start, end) in enumerate(properties, 1):
        if index not in primary_properties or end - start < 8:
            continue
        if kind == b"colr" and data[start : start + 4] == b"nclx":
            info["color_space"] = ColorSpace(*struct.unpack_from(">HH", data, start + 4))
        elif kind == b"pasp":  # a pixel's width and height, where `aspect` holds densities
            info["aspect"] = struct.unpack_from(">II", data, start)[::-1]
    return info


def repair_avif(data: bytes) -> bytes:
    """Fix two errors that early encoders made in AVIF files with alpha, which browsers tolerate.

    libavif rejects two `ipma` boxes with the same version and flags, and a reference to item 0.
    """
    repaired = bytearray(data)
    for count, (start, _) in enumerate(_find_boxes(data, b"meta", b"iprp", b"ipma")):
        repaired[start + 2] = count % 256  # flags that have no meaning
    for start, end in _find_boxes(data, b"meta", b"iref", b"auxl"):
        if end - start == 6 and data[end - 2 : end] == b"\0\0":
            repaired[end - 2 : end] = (_primary_item(data) & 0xFFFF).to_bytes(2)
    return data if repaired == data else bytes(repaired)


def _primary_item(data: bytes) -> int:
    for start, end in _find_boxes(data, b"meta", b"pitm"):
        return int.from_bytes(data[start + 4 : min(end, start + 8)])
    return 0


def _primary_properties(data: bytes) -> Iterator[int]:
    """Yield the 1-based indices of the properties of a HEIF file's primary image."""
    primary = _primary_item(data)
    for start, end in _find_boxes(data, b"meta", b"iprp", b"ipma"):
        id_size, index_size = 4 if data[start] else 2, 2 if data[start + 3] & 1 else 1
        entry, mask = start + 8, 2 ** (8 * index_size - 1) - 1
        while entry + id_size < end:
            item, first = int.from_bytes(data[entry : entry + id_size]), entry + id_size + 1
            entry = first + index_size * data[first - 1]
            if item == primary:
                for at in range(first, entry, index_size):
                    yield int.from_bytes(data[at : at + index_size]) & mask


def _find_boxes(data: bytes, *path: bytes) -> list[tuple[int, int]]:
    """Return the content spans of the ISO BMFF boxes at a path of box types."""
    spans = [(0, len(data))]
    for name in path:
        skip = 4 if name in FULL_BOXES else 0
        boxes = (box for span in spans for box in _child_boxes(data, *span))
        spans = [(start + skip, end) for kind, start, end in boxes if kind == name]
    return spans


def _child_boxes(data: bytes, start: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield the type and content span of each ISO BMFF box between two offsets."""
    for _ in range(MAX_BOXES):
        size, header = int.from_bytes(data[start : start + 4]), 8
        if size == 1:
            size, header = int.from_bytes(data[start + 8 : start + 16]), 16
        if not header <= size <= end - start:
            return
        yield data[start + 4 : start + 8], start + header, start + size
        start += size
