"""Decoded pixels, kept within a number of bytes."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from PIL import Image as PIL

from openvlharness.base.limits import PIXEL_CACHE_BYTES
from openvlharness.media.geometry import Region
from openvlharness.media.shelf import Shelved

BYTES_PER_PIXEL = 4  # Pillow pads RGB
LARGE_PIXELS = 4_000_000
LARGE_SHARE = 5  # large photos have one part in this many of the capacity
LARGE_AT_ONCE = 2  # being decoded
MOST_SHELVED = 96


class Lease:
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
        self._small, self._large = _Held(), _Held()
        self._shelf: OrderedDict[str, Shelved | PIL.Image] = OrderedDict()
        self._leases = weakref.WeakValueDictionary[str, Lease]()
        self._ended: list[str] = []
        self._lock = threading.Lock()
        self._decoding = threading.Semaphore(LARGE_AT_ONCE)

    @property
    def size(self) -> int:
        with self._tidy():
            return self._small.size + self._large.size

    def lease(self, key: str, *, is_photo: bool) -> Lease:
        with self._tidy():
            if (lease := self._leases.get(key)) is None:
                lease = self._leases[key] = Lease(is_photo=is_photo)
                weakref.finalize(lease, self._ended.append, key).atexit = False
            return lease

    @contextmanager
    def making(self, size: tuple[int, int]) -> Iterator[None]:
        """Around the decoding of a file and its `put`, which the capacity does not cover."""
        with self._decoding if size[0] * size[1] >= LARGE_PIXELS else nullcontext():
            yield

    def get(self, key: str) -> PIL.Image | None:
        with self._tidy():
            found = self._find(key)
        if isinstance(found, Shelved):
            self.put(key, found := found.read((0, 0, *found.size)))
        return found

    def region(self, key: str, region: Region) -> PIL.Image | None:
        with self._tidy():
            found = self._find(key)
        return found.read(region) if isinstance(found, Shelved) else found and found.crop(region)

    def put(self, key: str, pixels: PIL.Image) -> None:
        with self._tidy():
            lease = self._leases.get(key)
            if not (lease and lease.is_photo and pixels.width * pixels.height >= LARGE_PIXELS):
                self._small.add(key, pixels, self.capacity - self._large.size)
                return
            evicted = self._large.add(key, pixels, self.capacity // LARGE_SHARE)
            leaving = {old: held for old, held in evicted.items() if old not in self._shelf}
            self._shelf.update(leaving)  # as they are, until they have been written
        for old, held in leaving.items():
            shelved = Shelved.of(held)
            with self._tidy():
                if self._shelf.pop(old, None) and shelved:
                    self._shelf[old] = shelved
                if len(self._shelf) > MOST_SHELVED:
                    self._shelf.popitem(last=False)

    def _find(self, key: str) -> Shelved | PIL.Image | None:
        return self._small.get(key) or self._large.get(key) or self._shelf.get(key)

    def _drop(self, key: str) -> None:
        self._small.remove(key)
        self._large.remove(key)
        self._shelf.pop(key, None)

    @contextmanager
    def _tidy(self) -> Iterator[None]:
        """The lock. A lease may end on any thread at any time, so it is only noted then."""
        with self._lock:
            while self._ended:
                if (key := self._ended.pop()) not in self._leases:
                    self._drop(key)
            yield


class _Held:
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
            self.size += _bytes(pixels)
        evicted = {}
        while self.size > capacity and len(self._pixels) > 1:
            oldest = next(iter(self._pixels))
            evicted[oldest] = self._pixels[oldest]
            self.remove(oldest)
        return evicted

    def remove(self, key: str) -> None:
        if (pixels := self._pixels.pop(key, None)) is not None:
            self.size -= _bytes(pixels)


def _bytes(pixels: PIL.Image) -> int:
    return pixels.width * pixels.height * BYTES_PER_PIXEL
