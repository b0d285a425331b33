"""Input frames, per-frame results and mask measurements for cells.

Pixels stay in the host process until a cell reads them.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NoReturn, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

_MAX_CACHED_FETCHES = 8
Bools = NDArray[np.bool_]


class HostClient:
    """The kernel's client for calling functions in the host process."""

    def __init__(self, calls: Mapping[str, Callable[..., Any]]) -> None:
        self._calls = calls
        self.pending_releases: list[int] = []
        self.fetch = lru_cache(_MAX_CACHED_FETCHES)(self.call)
        """Makes a host call through a small cache. The caller must not modify the result."""

    def call(self, name: str, *arguments: object) -> Any:
        while self.pending_releases:
            self._calls["release"](self.pending_releases.pop())
        return self._calls[name](*arguments)


class HostResultHandle:
    """A reference to a large result in the host, which is released on garbage collection."""

    def __init__(self, host: HostClient, number: int) -> None:
        self._host = host
        self._number = number
        weakref.finalize(self, host.pending_releases.append, number)

    def fetch(self, name: str, *arguments: object) -> Any:
        return self._host.fetch(name, self._number, *arguments)

    def __deepcopy__(self, memo: object) -> HostResultHandle:
        return self


class FrameImage(Image.Image):
    """An input frame as a lazily loaded, copy-on-write PIL image that knows its `frame_index`."""

    def __init__(
        self, host: HostClient, group: int, frame_index: int, size: tuple[int, int]
    ) -> None:
        super().__init__()
        self._mode, self._size = "RGB", size
        self._host = host
        self._loaded = False
        self.group = group
        self.frame_index = frame_index
        self.readonly = 1  # Pillow copies the pixels before it changes them, and clears this

    @property
    def image(self) -> Image.Image:
        return self

    def load(self) -> Any:
        if not self._loaded:
            self.im = self._host.fetch("pixels", self.group, self.frame_index).im
            self._size, self._loaded = self.im.size, True
        return super().load()

    def __reduce__(self) -> Any:
        return Image.frombytes, (self.mode, self.size, self.tobytes())

    def __repr__(self) -> str:
        return f"FrameImage(frame_index={self.frame_index}, size={self.size})"


class Frames(Sequence[FrameImage]):
    """A lazy list of input frames, such as `InputImages`, indexed by position.

    `sizes` has one size for each frame, or a single size for all.
    """

    def __init__(
        self, host: HostClient, group: int, indices: Sequence[int], sizes: Sequence[tuple[int, int]]
    ) -> None:
        self._host = host
        self._group = group
        self._indices = indices
        self._sizes = sizes

    @property
    def frame_indices(self) -> list[int]:
        return list(self._indices)

    def at_frame(self, frame_index: int) -> FrameImage:
        """The frame with an absolute index in the video, whether or not it was sampled."""
        index = operator.index(frame_index)
        size = self._host.call("size", self._group, index)
        return FrameImage(self._host, self._group, index, size)

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, position: int) -> FrameImage: ...
    @overload
    def __getitem__(self, position: slice | Iterable[int]) -> Frames: ...
    def __getitem__(self, position: Any) -> FrameImage | Frames:
        if isinstance(position, slice):
            return Frames(self._host, self._group, self._indices[position], self._sizes)
        if np.ndim(position):
            chosen = [self[each].frame_index for each in position]
            return Frames(self._host, self._group, chosen, self._sizes)
        if not -len(self) <= operator.index(position) < len(self):
            raise IndexError(
                f"position {position} is outside this list of {len(self)} frames; "
                "for an absolute frame index, use .at_frame(f)"
            )
        index = self._indices[position]
        size = self._sizes[index if len(self._sizes) > 1 else 0]
        return FrameImage(self._host, self._group, index, size)

    def __add__(self, other: Iterable[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Any]) -> list[Any]:
        return [*other, *self]

    def __repr__(self) -> str:
        return f"<{len(self)} frames: {format_indices(self._indices)}>"


@dataclass(frozen=True)
class VisualFeedback:
    """An image that a tool drew, with a description. Pass it to `show` to see it."""

    image: Image.Image = field(repr=False)
    source: str = ""
    description: str = ""
    frame_index: int | None = None


def as_image(value: object) -> Image.Image:
    if isinstance(value, VisualFeedback):
        return value.image
    if isinstance(value, Image.Image):
        return value
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim in (2, 3):
        return Image.fromarray(value)
    raise TypeError(f"expected a frame, a PIL image or a uint8 array, not {type(value).__name__}")


def as_list(value: Any) -> Sequence[Any]:
    """Wrap a single image or string in a list, and pass a sequence of them through."""
    if isinstance(value, np.ndarray):
        return list(value) if value.ndim == 4 else [value]
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value]
    return value if isinstance(value, Sequence) else list(value)


def to_host_image(value: object) -> tuple[int, int] | Image.Image:
    """An image as sent to the host: (group, index) for an unchanged input, or else its pixels."""
    image = as_image(value)
    if isinstance(image, FrameImage) and image.readonly:
        return image.group, image.frame_index
    return image


def image_key(image: Image.Image) -> tuple[int | None, int]:
    """A key that identifies an image, used to match a mask with the depth map of the same frame."""
    if isinstance(image, FrameImage):
        return image.group, image.frame_index
    return None, hash(image.tobytes())


def format_indices(indices: Sequence[int], max_shown: int = 12) -> str:
    if len(indices) <= max_shown:
        return str(list(indices))
    ends = (", ".join(map(str, part)) for part in (indices[: max_shown - 2], indices[-2:]))
    return f"[{', ..., '.join(ends)}]"


class PerFrameResult:
    """Base class of tool results that are indexed by absolute frame index."""

    def __init__(self, frame_indices: Sequence[int]) -> None:
        self._frames = list(frame_indices)

    @property
    def frame_indices(self) -> list[int]:
        """The absolute indices of the frames."""
        return list(self._frames)

    @property
    def num_frames(self) -> int:
        return len(self._frames)

    def __contains__(self, frame: object) -> bool:
        return getattr(frame, "frame_index", frame) in self._frames

    def __iter__(self) -> NoReturn:
        raise TypeError("this cannot be iterated: write `for f in x.frame_indices:` and use x[f]")

    def _position(self, frame: Any) -> int:
        frame = getattr(frame, "frame_index", frame)
        if frame not in self._frames:
            known = format_indices(self._frames, 64)
            raise KeyError(f"there is no frame {frame} here; the frames are {known}")
        return self._frames.index(frame)

    def _stack(self, get_array: Callable[[int], NDArray[Any]]) -> NDArray[Any]:
        """Stack one array for each frame into a preallocated array, to avoid a second copy."""
        first = get_array(0)
        stack = np.empty((self.num_frames, *first.shape), first.dtype)
        for position in range(self.num_frames):
            if (frame := get_array(position)).shape != first.shape:
                raise ValueError("the frames differ in size, so take them one at a time: x[f]")
            stack[position] = frame
        return stack


class Mask:
    """For (H, W) boolean masks."""

    @staticmethod
    def centroid(mask: ArrayLike) -> tuple[float, float]:
        """The median (x, y); NaNs if empty."""
        y, x = np.nonzero(_as_2d_mask(mask))
        return (float(np.median(x)), float(np.median(y))) if len(x) else (math.nan, math.nan)

    @staticmethod
    def centroids(masks: ArrayLike) -> NDArray[np.float64]:
        """(N, 2), for masks of shape (N, H, W)."""
        return np.array([Mask.centroid(mask) for mask in np.asarray(masks)]).reshape(-1, 2)

    @staticmethod
    def area(mask: ArrayLike) -> int:
        return int(_as_2d_mask(mask).sum())

    @staticmethod
    def bounding_box(mask: ArrayLike) -> tuple[int, int, int, int] | None:
        """Inclusive (x1, y1, x2, y2) without stray pixels; None if empty."""
        y, x = np.nonzero(_as_2d_mask(mask))
        if not len(x):
            return None
        low, high = np.percentile([x, y], (1, 99) if len(x) > 100 else (0, 100), axis=1)
        return math.floor(low[0]), math.floor(low[1]), math.ceil(high[0]), math.ceil(high[1])

    @staticmethod
    def mask_to_bbox(mask: ArrayLike) -> NDArray[np.int64] | None:
        """The same, as an array."""
        box = Mask.bounding_box(mask)
        return None if box is None else np.array(box)

    @staticmethod
    def iou(mask1: ArrayLike, mask2: ArrayLike) -> float:
        shared = Mask.area(Mask.intersection(mask1, mask2))
        return shared / max(1, Mask.area(mask1) + Mask.area(mask2) - shared)

    @staticmethod
    def intersection(mask1: ArrayLike, mask2: ArrayLike) -> Bools:
        a, b = _as_2d_mask(mask1), _as_2d_mask(mask2)
        if a.shape != b.shape:
            raise ValueError(f"the masks differ in shape: {a.shape} and {b.shape}")
        return a & b


def erode(mask: Bools, pixels: int) -> Bools:
    """Binary erosion of a mask by `pixels` pixels, with 4-connectivity."""
    for _ in range(pixels):
        wide = np.pad(mask, 1, mode="edge")
        mask = mask & wide[2:, 1:-1] & wide[:-2, 1:-1] & wide[1:-1, 2:] & wide[1:-1, :-2]
    return mask


def _as_2d_mask(mask: ArrayLike) -> Bools:
    if (array := np.asarray(mask, bool)).ndim != 2:
        raise ValueError(
            f"expected one (H, W) mask, not shape {array.shape}; use .get_mask(frame, object)"
        )
    return array
