"""The one image type: immutable, upright RGB, and able to say where it came from."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from PIL import Image as PIL

from openvlharness.media.encode import Encoded, ImageLimits, encode, mime_of
from openvlharness.media.geometry import Transform, scaled
from openvlharness.media.pixels import Lease, PixelCache


@dataclass(frozen=True)
class Origin:
    """How an image came to be. `region` is the part of the parent that a crop shows."""

    kind: Literal["file", "page", "frame", "crop", "overlay", "map"] = "file"
    region: tuple[int, int, int, int] | None = None
    page: int | None = None
    seconds: float | None = None


def content_id(*parts: bytes | str) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode() if isinstance(part, str) else part)
    return digest.hexdigest()[:24]


@dataclass(frozen=True, eq=False)
class Image:
    """A picture whose pixels are made on demand by `render`, and then kept in `cache`.

    `source` is the file without its metadata, and is set only if every decoder shows it as we do,
    so that it can be sent without encoding. `lossy` says that the picture descends from a
    compressed photo.
    """

    id: str
    width: int
    height: int
    name: str
    render: Callable[[], PIL.Image] = field(repr=False)
    cache: PixelCache = field(repr=False)
    origin: Origin = field(default=Origin(), repr=False)
    parent: Image | None = field(default=None, repr=False)
    source: bytes | None = field(default=None, repr=False)
    lossy: bool = field(default=False, repr=False)
    _encodings: dict[tuple[int, int, int], Encoded] = field(default_factory=dict, repr=False)
    _lock: threading.RLock = field(default_factory=threading.RLock, repr=False)
    _lease: Lease = field(init=False, repr=False)

    def __post_init__(self) -> None:
        lease = self.cache.lease(self.id, is_photo=self.origin.kind in ("file", "page"))
        object.__setattr__(self, "_lease", lease)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    def pixels(self) -> PIL.Image:
        """Shared, so copy before drawing on them. May decode: call it off the event loop."""
        with self._lock:
            if (pixels := self.cache.get(self.id)) is None:
                pixels = self.render()
                self.cache.put(self.id, pixels)
            return pixels

    def encoded(self, limits: ImageLimits) -> Encoded:
        """The image as a model with these limits is sent it, encoded once."""
        size = limits.fit(self.size)
        key = (*size, limits.max_bytes)
        with self._lock:
            if key not in self._encodings:
                if self.source and self.is_sent_as_it_is(limits):
                    self._encodings[key] = Encoded.of(self.source, mime_of(self.source), size)
                else:
                    # Most crops are only ever sent, so their pixels stay out of the cache.
                    pixels = self.cache.get(self.id) or self.render()
                    self._encodings[key] = encode(pixels, size, limits.max_bytes, self.lossy)
            return self._encodings[key]

    def is_sent_as_it_is(self, limits: ImageLimits) -> bool:
        fits = self.source is not None and len(self.source) <= limits.max_bytes
        return fits and limits.fit(self.size) == self.size

    def crop(self, region: tuple[int, int, int, int], scale: float = 1.0) -> Image:
        """The whole pixels left, top, right, bottom, which must lie inside the image."""
        left, top, right, bottom = region
        if not (0 <= left < right <= self.width and 0 <= top < bottom <= self.height):
            raise ValueError(f"{region} is not a region of a {self.width}x{self.height} image")
        size = scaled((right - left, bottom - top), scale)

        def render() -> PIL.Image:
            pixels = self.cache.region(self.id, region) or self.pixels().crop(region)
            return pixels if pixels.size == size else pixels.resize(size, PIL.Resampling.BICUBIC)

        return self._derive(Origin("crop", region), size, render)

    def overlaid(self, key: str, draw: Callable[[PIL.Image], PIL.Image]) -> Image:
        """The image with something drawn on it. `key` tells this drawing from any other."""
        return self._derive(Origin("overlay"), self.size, lambda: draw(self.pixels().copy()), key)

    def mapped(self, key: str, paint: Callable[[], PIL.Image]) -> Image:
        """A quantity painted pixel for pixel, such as depth. `key` tells it from any other."""
        return self._derive(Origin("map"), self.size, paint, key)

    @property
    def plain(self) -> Image:
        """The image without our drawings, which tools must not mistake for the scene."""
        if self.parent is None:
            return self
        if self.origin.region is None:
            return self.parent.plain
        if (parent := self.parent.plain) is self.parent:
            return self
        left, _, right, _ = self.origin.region
        return parent.crop(self.origin.region, self.width / (right - left))

    @property
    def original(self) -> Image:
        """The photo, page or frame that this image was cut from."""
        return self.parent.original if self.parent else self

    @property
    def to_parent(self) -> Transform:
        if self.origin.region is None:
            return Transform()
        left, top, right, bottom = self.origin.region
        return Transform((right - left) / self.width, (bottom - top) / self.height, left, top)

    @property
    def to_original(self) -> Transform:
        return self.to_parent.then(self.parent.to_original) if self.parent else Transform()

    def _derive(
        self, origin: Origin, size: tuple[int, int], render: Callable[[], PIL.Image], key: str = ""
    ) -> Image:
        derived = content_id(self.id, f"{origin.kind} {origin.region} {size} {key}")
        return Image(derived, *size, self.name, render, self.cache, origin, self, lossy=self.lossy)
