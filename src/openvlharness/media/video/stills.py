"""Ready-made frames as footage: images, or picture files that are read only when used."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from PIL import Image as PIL

from openvlharness.base.digests import file_digest
from openvlharness.base.errors import InputError, MediaError
from openvlharness.base.files import read_bytes
from openvlharness.base.limits import MAX_FILE_BYTES
from openvlharness.media.decode import LOSSY_FORMATS, opened
from openvlharness.media.display import upright_rgb, upright_size
from openvlharness.media.geometry import Size
from openvlharness.media.image import Image, content_id


class Stills:
    def __init__(
        self,
        name: str,
        pictures: Sequence[Image | str | os.PathLike[str]],
        seconds: Sequence[float] | None,
        fps: float | None,
    ) -> None:
        self.count = len(pictures)
        if not self.count:
            raise InputError(f"{name}: a video needs at least one frame")
        if fps is not None and not 0 < fps < math.inf:
            raise InputError(f"{name}: frames per second must be above 0, not {fps}")
        if seconds is None and fps:
            seconds = [index / fps for index in range(self.count)]
        if seconds is not None:
            if len(seconds) != self.count or not all(a <= b for a, b in pairwise(seconds)):
                raise InputError(f"{name}: give one time for each frame, in rising order")
            if not fps and seconds[-1] > seconds[0]:
                fps = (self.count - 1) / (seconds[-1] - seconds[0])
        self.times, self.fps = seconds, fps
        self._pictures = [p if isinstance(p, Image) else Path(p) for p in pictures]
        self._described: dict[int, tuple[Size, bool]] = {}

    @cached_property
    def id(self) -> str:
        marks = (p.id if isinstance(p, Image) else _digest(p) for p in self._pictures)
        return content_id(*marks, repr(self.times))

    @property
    def files(self) -> Sequence[Path]:
        return [picture for picture in self._pictures if isinstance(picture, Path)]

    def describe(self, index: int) -> tuple[Size, bool]:
        if isinstance(picture := self._pictures[index], Image):
            return picture.size, picture.lossy
        if index not in self._described:
            with opened(_read(picture), str(picture)) as file:
                self._described[index] = upright_size(file), file.format in LOSSY_FORMATS
        return self._described[index]

    def decode(self, indices: Sequence[int]) -> Iterator[PIL.Image]:
        for index in indices:
            if isinstance(picture := self._pictures[index], Image):
                yield picture.pixels()
                continue
            with opened(_read(picture), str(picture)) as file:
                pixels = upright_rgb(file)
            yield pixels


def _read(path: Path) -> bytes:
    return read_bytes(path, MAX_FILE_BYTES, MediaError)


def _digest(path: Path) -> str:
    try:
        return file_digest(path)
    except OSError as error:
        raise MediaError(f"{path}: {error.strerror}") from None
