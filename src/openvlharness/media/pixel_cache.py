"""The cache of decoded pixels, which spills large photos to disk."""

from __future__ import annotations

import mmap
import shutil
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import IO, Self

import platformdirs
from PIL import Image as PIL

from openvlharness.base.errors import PIXEL_CACHE_BYTES
from openvlharness.media.geometry import Region

BYTES_PER_PIXEL = 4  # Pillow pads RGB
LARGE_IMAGE_PIXELS = 4_000_000
LARGE_IMAGE_CAPACITY_DIVISOR = 5  # large photos may use a fifth of the cache
MAX_CONCURRENT_LARGE_DECODES = 2
MAX_SPILLED_IMAGES = 96
MIN_FREE_DISK_FACTOR = 20  # an image is spilled only if the disk has room for this many
MAX_POOLED_BLOCKS = 6  # of 16 MB, in Pillow's allocator


class PixelCache:
    """A thread-safe, size-bounded LRU cache of decoded pixels, keyed by image id.

    Evicted pixels can always be rendered again. Large photos are spilled to disk instead, since
    concurrent questions would otherwise decode their photos again for every crop.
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
        """Limit how many large images are decoded at once, since `capacity` does not cover that."""
        with self._decoding if size[0] * size[1] >= LARGE_IMAGE_PIXELS else nullcontext():
            yield

    def get(self, key: str) -> PIL.Image | None:
        with self._locked():
            entry = self._find(key)
        if isinstance(entry, SpilledPixels):
            self.put(key, entry := entry.read((0, 0, *entry.size)))
        return entry

    def region(self, key: str, region: Region) -> PIL.Image | None:
        """Return a crop of cached pixels, reading only that region if they are on disk."""
        with self._locked():
            entry = self._find(key)
        if isinstance(entry, SpilledPixels):
            return entry.read(region)
        return entry and entry.crop(region)

    def put(self, key: str, pixels: PIL.Image) -> None:
        with self._locked():
            lease = self._leases.get(key)
            is_large = pixels.width * pixels.height >= LARGE_IMAGE_PIXELS
            if not (lease and lease.is_photo and is_large):
                self._small.add(key, pixels, self.capacity - self._large.size)
                return
            evicted = self._large.add(key, pixels, self.capacity // LARGE_IMAGE_CAPACITY_DIVISOR)
            to_spill = {old: evicted[old] for old in evicted if old not in self._spilled}
            self._spilled.update(to_spill)  # held in memory until they are on disk
        allocator = PIL.core  # type: ignore[attr-defined]
        if to_spill and not allocator.get_blocks_max():
            # The next photo then reuses this one's memory. New pages cost a third of a decode.
            allocator.set_blocks_max(MAX_POOLED_BLOCKS)
        for old_key, old_pixels in to_spill.items():
            spilled = SpilledPixels.spill(old_pixels)
            with self._locked():
                if self._spilled.pop(old_key, None) and spilled:
                    self._spilled[old_key] = spilled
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
        """Take the lock, and drop the pixels of expired leases.

        Finalizers can run on any thread at any time, so they only queue the key.
        """
        with self._lock:
            while self._expired_leases:
                if (key := self._expired_leases.pop()) not in self._leases:
                    self._drop(key)
            yield


@dataclass(eq=False)
class PixelLease:
    """A token that an `Image` holds. Its cached pixels are freed when no image holds the token."""

    is_photo: bool


@dataclass(frozen=True)
class SpilledPixels:
    """Raw RGB pixels evicted to an anonymous temporary file, which disappears when closed."""

    file: IO[bytes]
    size: tuple[int, int]

    @classmethod
    def spill(cls, pixels: PIL.Image) -> Self | None:
        """Write pixels to the cache directory, or return None if the disk is nearly full.

        The system's temporary directory is not used, because it is often in memory.
        """
        try:
            folder = platformdirs.user_cache_path("openvlharness", ensure_exists=True)
            file_size = 3 * pixels.width * pixels.height
            if shutil.disk_usage(folder).free < MIN_FREE_DISK_FACTOR * file_size:
                return None
            spilled = cls(tempfile.TemporaryFile(dir=folder), pixels.size)  # noqa: SIM115
            # PPM is a short header followed by raw rows. `save` mutates the image object, which
            # other threads share, so save a second view of the same memory.
            pixels._new(pixels.im).save(spilled.file, "PPM")
            spilled.file.flush()
        except OSError:
            return None
        return spilled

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


class _PixelLru:
    def __init__(self) -> None:
        self._pixels: OrderedDict[str, PIL.Image] = OrderedDict()
        self.size = 0

    def get(self, key: str) -> PIL.Image | None:
        if key in self._pixels:
            self._pixels.move_to_end(key)
        return self._pixels.get(key)

    def add(self, key: str, pixels: PIL.Image, capacity: int) -> dict[str, PIL.Image]:
        """Add pixels and return the evicted entries. The newest entry stays, even if too large."""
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
