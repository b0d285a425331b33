"""Images as they travel: within a model's limits, and as base64 that is made once."""

from __future__ import annotations

import base64
import io
import math
from dataclasses import dataclass, field
from typing import Any

from PIL import Image as PIL

from openvlharness.base.limits import MEGABYTE
from openvlharness.media.geometry import Size

JPEG_QUALITY = 90
JPEG_LONGEST_SIDE = 65_000
SHORTEST_SIDE = 32  # one Qwen token; older processors refuse less
WIDEST_RATIO = 100  # Qwen servers refuse 200
FLAT_COLOURS = 2048  # screenshots, charts and rendered pages have fewer than photos
SUFFIXES = {"image/jpeg": ".jpg", "image/png": ".png"}


@dataclass(frozen=True)
class ImageLimits:
    max_pixels: int = 4096 * 4096
    max_side: int = JPEG_LONGEST_SIDE
    max_bytes: int = 15 * MEGABYTE

    def fit(self, size: tuple[int, int]) -> tuple[int, int]:
        """The size to send. A sliver is stretched, not padded, so that 0-1000 boxes stay true."""
        width, height = size
        scale = max(1.0, SHORTEST_SIDE / min(size)) if max(size) < 8 * SHORTEST_SIDE else 1.0
        scale = min(scale, self.max_side / max(size), math.sqrt(self.max_pixels / (width * height)))
        width, height = int(width * scale), int(height * scale)
        floor = max(SHORTEST_SIDE, math.ceil(max(width, height) / WIDEST_RATIO))
        return max(width, floor), max(height, floor)


@dataclass(frozen=True)
class Encoded:
    mime: str
    base64: bytes = field(repr=False)
    size: tuple[int, int]

    @classmethod
    def of(cls, data: bytes, mime: str, size: tuple[int, int]) -> Encoded:
        return cls(mime, base64.b64encode(data), size)

    @property
    def data_url(self) -> str:
        return f"data:{self.mime};base64,{self.base64.decode('ascii')}"


def mime_of(data: bytes) -> str:
    """Of the two formats that every server reads, the one that `data` is in."""
    return "image/png" if data.startswith(b"\x89PNG") else "image/jpeg"


def encode(pixels: PIL.Image, size: tuple[int, int], max_bytes: int, lossy: bool) -> Encoded:
    """PNG for flat graphics, whose edges JPEG would smear; JPEG for the rest, shrunk to fit."""
    flat = not lossy and pixels.getcolors(FLAT_COLOURS) is not None
    while True:
        if pixels.size != size:
            pixels = pixels.resize(size, PIL.Resampling.LANCZOS, reducing_gap=3.0)
        if flat:
            data = file_bytes(pixels, "PNG", compress_level=3)
        else:
            data = file_bytes(pixels, "JPEG", quality=JPEG_QUALITY)
        if len(data) <= max_bytes or max(size) <= SHORTEST_SIDE:
            return Encoded.of(data, mime_of(data), size)
        if not flat:
            shrink = 0.9 * math.sqrt(max_bytes / len(data))
            size = max(1, int(size[0] * shrink)), max(1, int(size[1] * shrink))
        flat = False


def file_bytes(pixels: PIL.Image, kind: str, size: Size | None = None, **options: Any) -> bytes:
    """A file of the pixels alone, so that a photo's place and time are left behind."""
    if size is not None:
        pixels = pixels.resize(size, PIL.Resampling.LANCZOS, reducing_gap=3.0)
    if pixels.info:  # Pillow would write its comment and colour profile into the new file
        pixels = pixels.copy()
        pixels.info = {}
    pixels.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
