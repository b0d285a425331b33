"""Many views as files that fit into one request."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from openvlharness.backends.workers import wire
from openvlharness.base.http import Upload
from openvlharness.base.limits import MEGABYTE
from openvlharness.base.text import Json
from openvlharness.media.cameras import Cameras
from openvlharness.media.encode import file_bytes
from openvlharness.media.geometry import within
from openvlharness.media.image import Image

ROOM = 48 * MEGABYTE  # as base64, this is still well within what our servers take
LONG_SIDES = 2016, 1024  # the most that Depth Anything 3 and pycolmap look at
FRAME_SIDE, LEAST_SIDE = 1008, 128  # the first is what SAM 3 looks at


@dataclass(frozen=True)
class Views:
    """`sizes` are the widths and heights of the `files`."""

    images: Sequence[Image]
    files: list[Upload]
    sizes: list[tuple[int, int]]

    @classmethod
    def of(cls, images: Sequence[Image]) -> Views:
        """They are shrunk only if they must be. It may encode, so call it off the event loop."""
        files, sizes = [wire.upload(image) for image in images], [image.size for image in images]
        for side in LONG_SIDES:
            if sum(len(file.data) for file in files) > ROOM:
                sizes = [within(image.size, side) for image in images]
                files = list(map(_jpeg, images, sizes))
        return cls(images, files, sizes)

    def read(self, reply: Json) -> Cameras:
        """The cameras, with intrinsics in the pixels of the images themselves."""
        with wire.contract():
            seen = reply.get("image_sizes") or [size[::-1] for size in self.sizes]
        return wire.read_pose({**reply, "image_sizes": seen}, self.images)


def frame_files(frames: Sequence[Image]) -> list[Upload]:
    """A video's frames, shrunk until all fit. It encodes, so call it off the event loop."""
    side = FRAME_SIDE
    while True:
        files = [_jpeg(frame, within(frame.size, side)) for frame in frames]
        if (excess := sum(len(file.data) for file in files) / ROOM) <= 1 or side <= LEAST_SIDE:
            return files
        side = max(LEAST_SIDE, int(0.9 * min(side, max(frames[0].size)) / excess**0.5))


def _jpeg(image: Image, size: tuple[int, int]) -> Upload:
    return Upload("image.jpeg", "image/jpeg", file_bytes(image.pixels(), "JPEG", size, quality=92))
