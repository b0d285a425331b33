"""What Pillow does not report about an AVIF or HEIC file, read from the file's boxes."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

from openvlharness.media.color import ColorSpace

HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
AVIF_BRANDS = (b"avif", b"avis")
FULL_BOXES = (b"meta", b"iref")  # their children follow a version and flags
MAX_BOXES = 4096  # in one parent


def display_info(data: bytes) -> dict[str, Any]:
    """The primary image's colour space and pixel aspect, as entries for Pillow's `info`."""
    properties = [
        box for span in _find(data, b"meta", b"iprp", b"ipco") for box in _boxes(data, *span)
    ]
    info: dict[str, Any] = {}
    wanted = set(_primary_properties(data))
    for index, (kind, start, end) in enumerate(properties, 1):
        if index not in wanted or end - start < 8:
            continue
        if kind == b"colr" and data[start : start + 4] == b"nclx":
            info["color_space"] = ColorSpace(*struct.unpack_from(">HH", data, start + 4))
        elif kind == b"pasp":  # a pixel's width and height, where `aspect` holds densities
            info["aspect"] = struct.unpack_from(">II", data, start)[::-1]
    return info


def repair_avif(data: bytes) -> bytes:
    """Corrects two faults of early encoders of AVIF with alpha, which browsers tolerate.

    libavif refuses two `ipma` boxes with the same version and flags, and a reference to item 0.
    """
    repaired = bytearray(data)
    for count, (start, _) in enumerate(_find(data, b"meta", b"iprp", b"ipma")):
        repaired[start + 2] = count % 256  # flags that have no meaning
    for start, end in _find(data, b"meta", b"iref", b"auxl"):
        if end - start == 6 and data[end - 2 : end] == b"\0\0":
            repaired[end - 2 : end] = (_primary_item(data) & 0xFFFF).to_bytes(2)
    return data if repaired == data else bytes(repaired)


def _primary_item(data: bytes) -> int:
    ids = (data[start + 4 : min(end, start + 8)] for start, end in _find(data, b"meta", b"pitm"))
    return int.from_bytes(next(ids, b""))


def _primary_properties(data: bytes) -> Iterator[int]:
    """The numbers, from 1, of the properties that belong to the primary image."""
    primary = _primary_item(data)
    for start, end in _find(data, b"meta", b"iprp", b"ipma"):
        id_size, index_size = 4 if data[start] else 2, 2 if data[start + 3] & 1 else 1
        entry, mask = start + 8, 2 ** (8 * index_size - 1) - 1
        while entry + id_size < end:
            item, first = int.from_bytes(data[entry : entry + id_size]), entry + id_size + 1
            entry = first + index_size * data[first - 1]
            if item == primary:
                for at in range(first, entry, index_size):
                    yield int.from_bytes(data[at : at + index_size]) & mask


def _find(data: bytes, *path: bytes) -> list[tuple[int, int]]:
    """Where the content of each box at `path` starts and ends."""
    spans = [(0, len(data))]
    for name in path:
        skip = 4 if name in FULL_BOXES else 0
        boxes = (box for span in spans for box in _boxes(data, *span))
        spans = [(start + skip, end) for kind, start, end in boxes if kind == name]
    return spans


def _boxes(data: bytes, start: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    for _ in range(MAX_BOXES):
        size, header = int.from_bytes(data[start : start + 4]), 8
        if size == 1:
            size, header = int.from_bytes(data[start + 8 : start + 16]), 16
        if not header <= size <= end - start:
            return
        yield data[start + 4 : start + 8], start + header, start + size
        start += size
