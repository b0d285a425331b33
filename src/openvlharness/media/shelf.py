"""Large photos' pixels on disk, where a crop is read far sooner than the photo is decoded again."""

from __future__ import annotations

import mmap
import shutil
import tempfile
from dataclasses import dataclass
from typing import IO, Self

import platformdirs
from PIL import Image as PIL

from openvlharness.media.geometry import Region

DISK_SHARE = 20  # a picture is shelved only if this many would fit


@dataclass(frozen=True)
class Shelved:
    """The file has no name, so it goes when this does, or the process."""

    file: IO[bytes]
    size: tuple[int, int]

    @classmethod
    def of(cls, pixels: PIL.Image) -> Self | None:
        """None if there is no room. It is not in the temporary folder, which is often memory."""
        try:
            folder = platformdirs.user_cache_path("openvlharness", ensure_exists=True)
            if shutil.disk_usage(folder).free < DISK_SHARE * 3 * pixels.width * pixels.height:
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
