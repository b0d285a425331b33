"""Reading the pages of TIFF and DNG files.

tifffile finds the pages, and decodes the variants that Pillow rejects or misreads: more than 8 bits
per sample, signed and floating-point samples, separate planes, and extra channels. For most
compressions it needs imagecodecs, which is too large for the core install.
"""

from __future__ import annotations

import io
import logging
import struct
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import ExifTags, ImageOps
from PIL import Image as PIL

from openvlharness.base.errors import MAX_PIXELS
from openvlharness.media.display import SIDEWAYS, to_8_bit

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

BIG_ENDIAN_BIGTIFF = b"MM\0+"  # Pillow misreads its header
SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", BIG_ENDIAN_BIGTIFF)
MIN_IS_WHITE, MIN_IS_BLACK, RGB, PALETTE, CMYK, YCBCR = 0, 1, 2, 3, 5, 6
JPEG = 7
BUILT_IN_COMPRESSIONS = (1, 8, 32773, 32946, 34925)  # none, Deflate, PackBits, Deflate, LZMA
FLOAT_PREDICTOR = 3
MODES = {MIN_IS_WHITE: "L", MIN_IS_BLACK: "L", RGB: "RGB", CMYK: "CMYK"}
CAMERA_RAW = (32803, 34892)  # a colour filter array, and linear raw
PREMULTIPLIED_ALPHA, STRAIGHT_ALPHA = 1, 2
GDAL_NO_DATA = 42113
MIN_PREVIEW_SIDE = 1024  # a smaller preview in a raw file is only a thumbnail
MAX_SAMPLE_BYTES = 8 * MAX_PIXELS


class TiffPageImage(PIL.Image):
    """One TIFF page as a lazy Pillow image, which decodes to upright 8-bit pixels on `load`."""

    format = "TIFF"

    def __init__(self, data: bytes, number: int, page: TiffPage, parent: TiffPage) -> None:
        super().__init__()
        self.number = number
        """The position among all of the file's top-level images, from 1."""
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
        self.is_cut_off = max(ends, default=len(data) + 1) > len(data)
        self._data, self._offset = data, page.offset
        self._orientation = _orientation(page) or _orientation(parent) or 1
        self._is_loaded = False
        size, density = (page.imagewidth, page.imagelength), page.resolution
        sideways = self._orientation in SIDEWAYS
        self._mode, self._size = "RGB", size[::-1] if sideways else size
        self.info = {"aspect": density[::-1] if sideways else density}
        is_plain = _is_plain_8_bit(page) and not (page.extrasamples or parent.is_reduced)
        has_other_profile = bool(page.iccprofile) and page.photometric != RGB
        self.info["is_adjusted"] = not is_plain or has_other_profile
        if page.iccprofile:
            self.info["icc_profile"] = page.iccprofile

    def load(self) -> Any:
        if not self._is_loaded:
            pixels = _decode(self._data, self._offset, self._orientation)
            self.im, self._mode, self.palette = pixels.im, pixels.mode, pixels.palette
            self._size, self._is_loaded = pixels.size, True
        return super().load()

    def unloaded(self) -> TiffPageImage:
        """Return a copy to decode, so that this object never holds the pixels."""
        copy = object.__new__(TiffPageImage)
        copy.__dict__ = {**self.__dict__, "info": dict(self.info)}
        return copy


def tiff_pages(data: bytes) -> list[TiffPageImage]:
    """List a TIFF's pages, skipping thumbnails, reduced copies and masks.

    Raises:
        NotImplementedError: The file is camera raw data with no usable preview.
    """
    file = _open(data)
    parents = [file.pages.first] if data[8:10] == b"CR" else list(file.pages)  # Canon's raw
    images = [
        (number, page, parent)
        for number, parent in enumerate(parents, 1)
        for page in (parent, *(parent.pages or ()))
        if page.imagewidth and not page.is_mask
    ]
    _check_not_truncated(file, data)
    if not images:
        raise ValueError("it holds no image")
    viewable = [image for image in images if image[1].photometric not in CAMERA_RAW]
    largest = sorted(viewable, key=lambda image: image[1].imagewidth)[-1:]
    if len(viewable) < len(images):
        side = max(max(page.imagewidth, page.imagelength) for _, page, _ in images)
        preview = max((max(p.imagewidth, p.imagelength) for _, p, _ in largest), default=0)
        if preview < min(MIN_PREVIEW_SIDE, side / 2):
            raise NotImplementedError("camera raw data without a large preview")
        return [TiffPageImage(data, *largest[0])]
    pages = [
        (number, page, parent)
        for number, page, parent in viewable
        if not page.is_reduced and (page is parent or parent.is_reduced)
    ]
    return [TiffPageImage(data, *image) for image in pages or largest]


def _open(data: bytes) -> TiffFile:
    import tifffile

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # failures are reported as MediaError
    # With these off, every image's tags are read, and none is assumed to be like the first.
    return tifffile.TiffFile(io.BytesIO(data), is_lsm=False, is_ndpi=False, is_scanimage=False)


def _check_not_truncated(file: TiffFile, data: bytes) -> None:
    """Raise if a TIFF's last page links past the end of the file, which tifffile ignores."""
    (link,) = struct.unpack_from(file.tiff.offsetformat, data, file.pages.next_page_offset)
    if link >= len(data) - 2:
        raise EOFError(f"it stops after page {len(file.pages)}")


def _orientation(page: TiffPage) -> int | None:
    value = page.tags.valueof(ExifTags.Base.Orientation)
    return int(value) if value in range(1, 9) else None


def _decode(data: bytes, offset: int, orientation: int) -> PIL.Image:
    """Decode the TIFF page at `offset`, with Pillow where that is reliable, or else tifffile."""
    data = _with_first_page_at(data, offset)
    page = _open(data).pages.first
    pixels: PIL.Image | None = None
    # Pillow can also read common high-bit-depth formats, though it ignores no-data tags.
    pillow_fallback = (
        _lacks_codec(page) and page.photometric != MIN_IS_WHITE and not _has_planes(page)
    )
    if (_is_plain_8_bit(page) or pillow_fallback) and not data.startswith(BIG_ENDIAN_BIGTIFF):
        with suppress(OSError, ValueError):  # tifffile may succeed, or give a better error
            file = PIL.open(io.BytesIO(data), formats=["TIFF"])
            file.load()
            pixels = file
            if _orientation(page):  # Pillow has rotated it
                orientation = 1
    if pixels is None:
        pixels = _decode_with_tifffile(page)
    if orientation != 1:
        pixels.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(pixels, in_place=True)
    return pixels


def _has_planes(page: TiffPage) -> bool:
    return page.planarconfig == 2 and page.photometric in MODES and page.samplesperpixel > 1


def _is_plain_8_bit(page: TiffPage) -> bool:
    """Return whether a TIFF page has interleaved, unsigned samples of up to 8 bits."""
    return page.bitspersample in (1, 2, 4, 8) and page.sampleformat == 1 and not _has_planes(page)


def _lacks_codec(page: TiffPage) -> bool:
    """Return whether decoding a TIFF page needs imagecodecs, and that is not installed."""
    return (
        page.compression not in BUILT_IN_COMPRESSIONS
        or page.predictor == FLOAT_PREDICTOR
        or page.bitspersample not in (1, 8, 16, 32, 64)
    ) and find_spec("imagecodecs") is None


def _photometric(page: TiffPage) -> int:
    """Return a TIFF page's colour model after decoding, which turns JPEG's YCbCr into RGB."""
    is_converted = page.photometric == YCBCR and page.compression == JPEG and page.planarconfig == 1
    return RGB if is_converted else page.photometric


def _with_first_page_at(data: bytes, offset: int) -> bytes:
    """Patch a TIFF's header so that the page at `offset` comes first, for any decoder to read."""
    size = 8 if b"+" in data[2:4] else 4
    link = offset.to_bytes(size, "little" if data.startswith(b"II") else "big")
    if data[size : 2 * size] == link:
        return data
    return b"".join((data[:size], link, memoryview(data)[2 * size :]))


def _decode_with_tifffile(page: TiffPage) -> PIL.Image:
    _check_supported(page)
    # Of a volume, which has several slices, the first is shown.
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    if samples.dtype == bool:
        samples = samples.view(np.uint8)
    if page.photometric == PALETTE:
        return PIL.fromarray((page.colormap.T >> 8).astype(np.uint8)[samples[..., 0]])
    mode, no_data = MODES[_photometric(page)], None
    with suppress(ValueError):
        no_data = float(page.tags.valueof(GDAL_NO_DATA, ""))
    levels = to_8_bit(samples[..., : len(mode)], page.bitspersample, no_data)
    if page.photometric == MIN_IS_WHITE:
        levels = 255 - levels
    extra = page.extrasamples[0] if page.extrasamples else None
    if mode != "CMYK" and extra in (PREMULTIPLIED_ALPHA, STRAIGHT_ALPHA):
        opaque = 1 if samples.dtype.kind == "f" else 2**page.bitspersample - 1
        alpha = np.nan_to_num(samples[..., len(mode)].astype(np.float32) / opaque).clip(0, 1)
        levels = np.dstack((levels, np.rint(255 * alpha).astype(np.uint8)))
        mode += "a" if extra == PREMULTIPLIED_ALPHA else "A"
    pixels = PIL.frombytes(mode, (page.imagewidth, page.imagelength), levels.tobytes())
    return pixels.convert(mode.upper()) if mode.endswith("a") else pixels


def _check_supported(page: TiffPage) -> None:
    from tifffile import TIFF

    def name(value: object) -> object:
        return getattr(value, "name", value)

    if _lacks_codec(page):
        raise NotImplementedError("this TIFF needs: pip install 'openvlharness[tiff]'")
    if page.compression not in TIFF.DECOMPRESSORS:
        raise NotImplementedError(f"TIFF with compression {name(page.compression)}")
    if _photometric(page) not in (*MODES, PALETTE):
        raise NotImplementedError(f"{page.bitspersample}-bit {name(page.photometric)} TIFF")
    if page.dtype is None or page.dtype.kind == "c" or not isinstance(page.bitspersample, int):
        raise NotImplementedError(
            f"TIFF with {page.bitspersample}-bit {name(page.sampleformat)} samples"
        )
    if page.nbytes > MAX_SAMPLE_BYTES:
        raise NotImplementedError(f"TIFF with {page.nbytes / 2**30:.1f} GB of samples in a page")
