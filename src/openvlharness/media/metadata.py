"""Removing everything but the pixels from a JPEG or PNG file, without encoding it again.

Both formats go by an allow-list, so a kind of metadata that is invented later is dropped too.
"""

from __future__ import annotations

from collections.abc import Iterator

from openvlharness.media import jpeg

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_CHUNKS = (b"IHDR", b"IDAT", b"pHYs")
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
# Frame headers, Huffman, arithmetic and quantization tables, the restart interval, and scans.
JPEG_SEGMENTS = jpeg.FRAME_HEADERS | {0xC4, 0xCC, 0xDB, 0xDD, jpeg.SOS}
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
    parts: list[bytes | memoryview] = [jpeg.SIGNATURE]
    for marker, payload, whole in jpeg.segments(data):
        if marker == jpeg.EOI:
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
