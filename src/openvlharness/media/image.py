"""The immutable Image type, its encoding for model requests, and the size-bounded cache of
decoded pixels.
"""

from __future__ import annotations

import base64
import hashlib
import io
import math
import mmap
import shutil
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import IO, Any, Literal, Self

import platformdirs
from PIL import Image as PIL

from openvlharness.base.errors import MEGABYTE, PIXEL_CACHE_BYTES
from openvlharness.media.geometry import BoxTransform, Region, Size, scale_size

JPEG_QUALITY = 90
MAX_JPEG_SIDE = 65_000
MIN_IMAGE_SIDE = 32  # one Qwen token; older processors refuse less
MAX_ASPECT_RATIO = 100  # Qwen servers refuse 200
MAX_PNG_COLORS = 2048  # screenshots, charts and rendered pages have fewer than photos
MIME_SUFFIXES = {"image/jpeg": ".jpg", "image/png": ".png"}


@dataclass(frozen=True)
class ImageLimits:
    max_pixels: int = 4096 * 4096
    max_side: int = MAX_JPEG_SIDE
    max_bytes: int = 15 * MEGABYTE

    def fit(self, size: tuple[int, int]) -> tuple[int, int]:
        """The size to send. A sliver is stretched, not padded, so that 0-1000 boxes stay true."""
        width, height = size
        scale = max(1.0, MIN_IMAGE_SIDE / min(size)) if max(size) < 8 * MIN_IMAGE_SIDE else 1.0
        scale = min(scale, self.max_side / max(size), math.sqrt(self.max_pixels / (width * height)))
        width, height = int(width * scale), int(height * scale)
        floor = max(MIN_IMAGE_SIDE, math.ceil(max(width, height) / MAX_ASPECT_RATIO))
        return max(width, floor), max(height, floor)


@dataclass(frozen=True)
class EncodedImage:
    mime: str
    base64: bytes = field(repr=False)
    size: tuple[int, int]

    @classmethod
    def from_bytes(cls, data: bytes, mime: str, size: tuple[int, int]) -> EncodedImage:
        return cls(mime, base64.b64encode(data), size)

    @property
    def data_url(self) -> str:
        return f"data:{self.mime};base64,{self.base64.decode('ascii')}"


def sniff_mime_type(data: bytes) -> str:
    """Of the two formats that every server reads, the one that `data` is in."""
    return "image/png" if data.startswith(b"\x89PNG") else "image/jpeg"


def encode_image(
    pixels: PIL.Image, size: tuple[int, int], max_bytes: int, lossy: bool
) -> EncodedImage:
    """PNG for flat graphics, whose edges JPEG would smear; JPEG for the rest, shrunk to fit."""
    flat = not lossy and pixels.getcolors(MAX_PNG_COLORS) is not None
    while True:
        if pixels.size != size:
            pixels = pixels.resize(size, PIL.Resampling.LANCZOS, reducing_gap=3.0)
        if flat:
            data = save_to_bytes(pixels, "PNG", compress_level=3)
        else:
            data = save_to_bytes(pixels, "JPEG", quality=JPEG_QUALITY)
        if len(data) <= max_bytes or max(size) <= MIN_IMAGE_SIDE:
            return EncodedImage.from_bytes(data, sniff_mime_type(data), size)
        if not flat:
            shrink = 0.9 * math.sqrt(max_bytes / len(data))
            size = max(1, int(size[0] * shrink)), max(1, int(size[1] * shrink))
        flat = False


def save_to_bytes(pixels: PIL.Image, kind: str, size: Size | None = None, **options: Any) -> bytes:
    """A file of the pixels alone, so that a photo's place and time are left behind."""
    if size is not None:
        pixels = pixels.resize(size, PIL.Resampling.LANCZOS, reducing_gap=3.0)
    if pixels.info:  # Pillow would write its comment and colour profile into the new file
        pixels = pixels.copy()
        pixels.info = {}
    pixels.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


MIN_FREE_DISK_FACTOR = 20  # a picture is shelved only if this many would fit


@dataclass(frozen=True)
class SpilledPixels:
    """The file has no name, so it goes when this does, or the process."""

    file: IO[bytes]
    size: tuple[int, int]

    @classmethod
    def spill(cls, pixels: PIL.Image) -> Self | None:
        """None if there is no room. It is not in the temporary folder, which is often memory."""
        try:
            folder = platformdirs.user_cache_path("openvlharness", ensure_exists=True)
            if (
                shutil.disk_usage(folder).free
                < MIN_FREE_DISK_FACTOR * 3 * pixels.width * pixels.height
            ):
                return None
            shelved = cls(tempfile.TemporaryFile(dir=folder), pixels.size)  # noqa: SIM115
            # PPM is a short header and the bare rows. Saving keeps state on the image, which
            # other threads share, so it is done through a second view of the same memory.
            pixels._new(pixels.im).save(shelved.file, "PPM")
            shelved.file.flush()
        except OSError:
            return None
        return shelved

    def read(self, region: Region) -> PIL.Image:
        (left, top, right, bottom), (width, height) = region, self.size
        from_end = 3 * ((height - top) * width - left)
        with (
            mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
            memoryview(mapped)[-from_end:] as rows,
        ):
            size = right - left, bottom - top
            return PIL.frombytes("RGB", size, rows, "raw", "RGB", 3 * width)

    def __del__(self) -> None:
        self.file.close()


BYTES_PER_PIXEL = 4  # Pillow pads RGB
LARGE_IMAGE_PIXELS = 4_000_000
LARGE_IMAGE_CAPACITY_DIVISOR = 5  # large photos have one part in this many of the capacity
MAX_CONCURRENT_LARGE_DECODES = 2  # being decoded
MAX_SPILLED_IMAGES = 96


class PixelLease:
    """Pixels stay for as long as an image holds their lease, and there is room."""

    def __init__(self, *, is_photo: bool) -> None:
        self.is_photo = is_photo


class PixelCache:
    """Least recently used out first. Whatever is evicted can be derived again.

    A large photo goes to disk, since many questions at once would otherwise decode theirs for
    every crop.
    """

    def __init__(self, capacity: int = PIXEL_CACHE_BYTES) -> None:
        self.capacity = capacity
        self._small, self._large = _PixelLru(), _PixelLru()
        self._spilled: OrderedDict[str, SpilledPixels | PIL.Image] = OrderedDict()
        self._leases = weakref.WeakValueDictionary[str, PixelLease]()
        self._expired_leases: list[str] = []
        self._lock = threading.Lock()
        self._decoding = threading.Semaphore(MAX_CONCURRENT_LARGE_DECODES)

    @property
    def size(self) -> int:
        with self._locked():
            return self._small.size + self._large.size

    def lease(self, key: str, *, is_photo: bool) -> PixelLease:
        with self._locked():
            if (lease := self._leases.get(key)) is None:
                lease = self._leases[key] = PixelLease(is_photo=is_photo)
                weakref.finalize(lease, self._expired_leases.append, key).atexit = False
            return lease

    @contextmanager
    def decode_slot(self, size: tuple[int, int]) -> Iterator[None]:
        """Around the decoding of a file and its `put`, which the capacity does not cover."""
        with self._decoding if size[0] * size[1] >= LARGE_IMAGE_PIXELS else nullcontext():
            yield

    def get(self, key: str) -> PIL.Image | None:
        with self._locked():
            found = self._find(key)
        if isinstance(found, SpilledPixels):
            self.put(key, found := found.read((0, 0, *found.size)))
        return found

    def region(self, key: str, region: Region) -> PIL.Image | None:
        with self._locked():
            found = self._find(key)
        return (
            found.read(region) if isinstance(found, SpilledPixels) else found and found.crop(region)
        )

    def put(self, key: str, pixels: PIL.Image) -> None:
        with self._locked():
            lease = self._leases.get(key)
            if not (
                lease and lease.is_photo and pixels.width * pixels.height >= LARGE_IMAGE_PIXELS
            ):
                self._small.add(key, pixels, self.capacity - self._large.size)
                return
            evicted = self._large.add(key, pixels, self.capacity // LARGE_IMAGE_CAPACITY_DIVISOR)
            leaving = {old: held for old, held in evicted.items() if old not in self._spilled}
            self._spilled.update(leaving)  # as they are, until they have been written
        for old, held in leaving.items():
            shelved = SpilledPixels.spill(held)
            with self._locked():
                if self._spilled.pop(old, None) and shelved:
                    self._spilled[old] = shelved
                if len(self._spilled) > MAX_SPILLED_IMAGES:
                    self._spilled.popitem(last=False)

    def _find(self, key: str) -> SpilledPixels | PIL.Image | None:
        return self._small.get(key) or self._large.get(key) or self._spilled.get(key)

    def _drop(self, key: str) -> None:
        self._small.remove(key)
        self._large.remove(key)
        self._spilled.pop(key, None)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The lock. A lease may end on any thread at any time, so it is only noted then."""
        with self._lock:
            while self._expired_leases:
                if (key := self._expired_leases.pop()) not in self._leases:
                    self._drop(key)
            yield


class _PixelLru:
    def __init__(self) -> None:
        self._pixels: OrderedDict[str, PIL.Image] = OrderedDict()
        self.size = 0

    def get(self, key: str) -> PIL.Image | None:
        if key in self._pixels:
            self._pixels.move_to_end(key)
        return self._pixels.get(key)

    def add(self, key: str, pixels: PIL.Image, capacity: int) -> dict[str, PIL.Image]:
        """Those that had to go. The newest stays even if it alone is too large: it is in use."""
        if key not in self._pixels:
            self._pixels[key] = pixels
            self.size += _pixel_bytes(pixels)
        evicted = {}
        while self.size > capacity and len(self._pixels) > 1:
            oldest = next(iter(self._pixels))
            evicted[oldest] = self._pixels[oldest]
            self.remove(oldest)
        return evicted

    def remove(self, key: str) -> None:
        if (pixels := self._pixels.pop(key, None)) is not None:
            self.size -= _pixel_bytes(pixels)


def _pixel_bytes(pixels: PIL.Image) -> int:
    return pixels.width * pixels.height * BYTES_PER_PIXEL


@dataclass(frozen=True)
class ImageOrigin:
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
    origin: ImageOrigin = field(default=ImageOrigin(), repr=False)
    parent: Image | None = field(default=None, repr=False)
    source: bytes | None = field(default=None, repr=False)
    lossy: bool = field(default=False, repr=False)
    _encodings: dict[tuple[int, int, int], EncodedImage] = field(default_factory=dict, repr=False)
    _lock: threading.RLock = field(default_factory=threading.RLock, repr=False)
    _lease: PixelLease = field(init=False, repr=False)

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

    def encoded(self, limits: ImageLimits) -> EncodedImage:
        """The image as a model with these limits is sent it, encoded once."""
        size = limits.fit(self.size)
        key = (*size, limits.max_bytes)
        with self._lock:
            if key not in self._encodings:
                if self.source and self.can_send_unchanged(limits):
                    self._encodings[key] = EncodedImage.from_bytes(
                        self.source, sniff_mime_type(self.source), size
                    )
                else:
                    # Most crops are only ever sent, so their pixels stay out of the cache.
                    pixels = self.cache.get(self.id) or self.render()
                    self._encodings[key] = encode_image(pixels, size, limits.max_bytes, self.lossy)
            return self._encodings[key]

    def can_send_unchanged(self, limits: ImageLimits) -> bool:
        fits = self.source is not None and len(self.source) <= limits.max_bytes
        return fits and limits.fit(self.size) == self.size

    def crop(self, region: tuple[int, int, int, int], scale: float = 1.0) -> Image:
        """The whole pixels left, top, right, bottom, which must lie inside the image."""
        left, top, right, bottom = region
        if not (0 <= left < right <= self.width and 0 <= top < bottom <= self.height):
            raise ValueError(f"{region} is not a region of a {self.width}x{self.height} image")
        size = scale_size((right - left, bottom - top), scale)

        def render() -> PIL.Image:
            pixels = self.cache.region(self.id, region) or self.pixels().crop(region)
            return pixels if pixels.size == size else pixels.resize(size, PIL.Resampling.BICUBIC)

        return self._derive(ImageOrigin("crop", region), size, render)

    def derive_overlay(self, key: str, draw: Callable[[PIL.Image], PIL.Image]) -> Image:
        """The image with something drawn on it. `key` tells this drawing from any other."""
        return self._derive(
            ImageOrigin("overlay"), self.size, lambda: draw(self.pixels().copy()), key
        )

    def derive_map(self, key: str, paint: Callable[[], PIL.Image]) -> Image:
        """A quantity painted pixel for pixel, such as depth. `key` tells it from any other."""
        return self._derive(ImageOrigin("map"), self.size, paint, key)

    @property
    def without_overlays(self) -> Image:
        """The image without our drawings, which tools must not mistake for the scene."""
        if self.parent is None:
            return self
        if self.origin.region is None:
            return self.parent.without_overlays
        if (parent := self.parent.without_overlays) is self.parent:
            return self
        left, _, right, _ = self.origin.region
        return parent.crop(self.origin.region, self.width / (right - left))

    @property
    def original(self) -> Image:
        """The photo, page or frame that this image was cut from."""
        return self.parent.original if self.parent else self

    @property
    def to_parent(self) -> BoxTransform:
        if self.origin.region is None:
            return BoxTransform()
        left, top, right, bottom = self.origin.region
        return BoxTransform((right - left) / self.width, (bottom - top) / self.height, left, top)

    @property
    def to_original(self) -> BoxTransform:
        return self.to_parent.then(self.parent.to_original) if self.parent else BoxTransform()

    def _derive(
        self,
        origin: ImageOrigin,
        size: tuple[int, int],
        render: Callable[[], PIL.Image],
        key: str = "",
    ) -> Image:
        derived = content_id(self.id, f"{origin.kind} {origin.region} {size} {key}")
        return Image(derived, *size, self.name, render, self.cache, origin, self, lossy=self.lossy)
