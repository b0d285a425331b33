"""The immutable `Image` type, and its encoding for model requests."""

from __future__ import annotations

import base64
import hashlib
import io
import math
import threading
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from PIL import Image as PIL

from openvlharness.base.errors import MEGABYTE
from openvlharness.media.geometry import BoxTransform, Size, rotate_size, scale_size
from openvlharness.media.pdf import PdfPage
from openvlharness.media.pixel_cache import PixelCache, PixelLease

JPEG_QUALITY = 90
MAX_JPEG_SIDE = 65_000
MIN_IMAGE_SIDE = 32  # one Qwen token; older processors reject smaller images
MAX_ASPECT_RATIO = 100  # Qwen servers reject 200
MAX_PNG_COLORS = 2048  # screenshots, charts and rendered pages have fewer colours
MIME_SUFFIXES = {"image/jpeg": ".jpg", "image/png": ".png"}


@dataclass(frozen=True)
class ImageOrigin:
    """Where an image came from: a file, a page, a video frame, or another image."""

    kind: Literal["file", "page", "frame", "crop", "overlay", "map", "rotation"] = "file"
    region: tuple[int, int, int, int] | None = None
    """For a crop, its box in the parent image's pixels."""
    page: int | None = None
    """For a document page, its number from 1."""
    seconds: float | None = None
    """For a video frame, its timestamp."""


def content_id(*parts: bytes | str) -> str:
    """Hash the given parts to a short id for content-addressed caching."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode() if isinstance(part, str) else part)
    return digest.hexdigest()[:24]


@dataclass(frozen=True, eq=False)
class Image:
    """An immutable, upright RGB image: a photo, document page or video frame, or a crop of one.

    Its pixels are decoded on demand and cached. Two images are equal if their ids are.
    """

    id: str
    """A hash of the image's content."""
    width: int
    """The width in pixels."""
    height: int
    """The height in pixels."""
    name: str
    """A name for people, such as the file name and page number."""
    _: KW_ONLY
    render: Callable[[], PIL.Image] = field(repr=False)
    """The function that produces the pixels on a cache miss."""
    cache: PixelCache = field(repr=False)
    origin: ImageOrigin = field(default=ImageOrigin(), repr=False)
    container: str | None = field(default=None, repr=False)
    """For a page or a frame, the name of its document or video."""
    pdf: PdfPage | None = field(default=None, repr=False)
    """For a page of a PDF, the page in its open file."""
    parent: Image | None = field(default=None, repr=False)
    """The image that this one is a crop, overlay, map or rotation of."""
    rotation: float = field(default=0.0, repr=False)
    """The degrees counterclockwise by which it is rotated against its parent."""
    source: bytes | None = field(default=None, repr=False)
    """The original file without its metadata, if it can be sent without re-encoding.

    It is set only if every decoder would show the same pixels as `render`.
    """
    lossy: bool = field(default=False, repr=False)
    """Whether the pixels come from a lossy format, such as JPEG or video.

    Such an image is re-encoded as JPEG, since PNG would only preserve its compression artefacts.
    """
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
        """The width and height in pixels."""
        return self.width, self.height

    def pixels(self) -> PIL.Image:
        """Return the pixels as a Pillow image. It is shared, so copy it before modifying it.

        This may decode a file, so call it off the event loop.
        """
        with self._lock:
            if (pixels := self.cache.get(self.id)) is None:
                pixels = self.render()
                self.cache.put(self.id, pixels)
            return pixels

    def encoded(self, limits: ImageLimits) -> EncodedImage:
        """Return the image encoded for a model with these limits. The result is cached."""
        size = limits.fit(self.size)
        key = (*size, limits.max_bytes)
        with self._lock:
            if key not in self._encodings:
                if self.source and self.can_send_unchanged(limits):
                    encoded = EncodedImage.from_bytes(
                        self.source, sniff_mime_type(self.source), size
                    )
                else:
                    pixels = self._uncached_pixels()
                    encoded = encode_image(pixels, size, limits.max_bytes, force_jpeg=self.lossy)
                self._encodings[key] = encoded
            return self._encodings[key]

    def _uncached_pixels(self) -> PIL.Image:
        """Return the pixels without caching them, since most crops are only sent to the model."""
        return self.cache.get(self.id) or self.render()

    def can_send_unchanged(self, limits: ImageLimits) -> bool:
        fits = self.source is not None and len(self.source) <= limits.max_bytes
        return fits and limits.fit(self.size) == self.size

    def crop(self, region: tuple[int, int, int, int], scale: float = 1.0) -> Image:
        """Return a region of this image as a new `Image`, which remembers where it came from.

        Args:
            region: Left, top, right and bottom in whole pixels. It must lie inside the image.
            scale: The factor by which to resize the crop.
        """
        left, top, right, bottom = region
        if not (0 <= left < right <= self.width and 0 <= top < bottom <= self.height):
            raise ValueError(f"{region} is not a region of a {self.width}x{self.height} image")
        size = scale_size((right - left, bottom - top), scale)

        def render() -> PIL.Image:
            if scale < 1 and region == (0, 0, *self.size):  # an overview needs no copy
                pixels = self._uncached_pixels()
            else:
                pixels = self.cache.region(self.id, region) or self.pixels().crop(region)
            if pixels.size == size:
                return pixels
            if scale < 1 and self.lossy:  # up to 4 times faster than bicubic
                return pixels.resize(size, PIL.Resampling.HAMMING, reducing_gap=1.0)
            return pixels.resize(size, PIL.Resampling.BICUBIC)

        return self._derive(ImageOrigin("crop", region), size, render)

    def rotate(self, degrees: float) -> Image:
        """Return this image rotated counterclockwise, on a canvas that holds all of it."""
        size, to_parent = rotate_size(self.size, degrees)

        def render() -> PIL.Image:
            pixels, matrix = self.pixels(), to_parent.matrix[:2].ravel().tolist()
            method = PIL.Transform.AFFINE, matrix, PIL.Resampling.BICUBIC
            return pixels.transform(size, *method, fillcolor=pixels.getpixel((0, 0)))

        return self._derive(ImageOrigin("rotation"), size, render, str(degrees), degrees)

    def derive_overlay(self, key: str, draw: Callable[[PIL.Image], PIL.Image]) -> Image:
        """Derive an image with annotations drawn on it. `key` must identify the drawing."""
        origin = ImageOrigin("overlay")
        return self._derive(origin, self.size, lambda: draw(self.pixels().copy()), key)

    def derive_map(self, key: str, paint: Callable[[], PIL.Image]) -> Image:
        """Derive a same-sized visualization, such as a depth map. `key` must identify it."""
        return self._derive(ImageOrigin("map"), self.size, paint, key)

    @property
    def without_overlays(self) -> Image:
        """This image without annotations, which tools would mistake for part of the scene."""
        if self.parent is None or self.rotation:
            return self
        if self.origin.region is None:
            return self.parent.without_overlays
        if (parent := self.parent.without_overlays) is self.parent:
            return self
        left, _, right, _ = self.origin.region
        return parent.crop(self.origin.region, self.width / (right - left))

    @property
    def original(self) -> Image:
        """The photo, page or frame that this image derives from, or else the image itself."""
        return self.parent.original if self.parent else self

    @property
    def file(self) -> str:
        """The name of the file that the image comes from, without a page number or a time."""
        return self.original.container or self.original.name

    @property
    def to_parent(self) -> BoxTransform:
        """The transform that maps boxes from this image's pixels to its parent's."""
        if self.parent and self.rotation:
            return rotate_size(self.parent.size, self.rotation)[1]
        if self.origin.region is None:
            return BoxTransform()
        left, top, right, bottom = self.origin.region
        return BoxTransform((right - left) / self.width, (bottom - top) / self.height, left, top)

    @property
    def to_original(self) -> BoxTransform:
        """The transform that maps boxes from this image's pixels to those of `original`."""
        return self.to_parent.then(self.parent.to_original) if self.parent else BoxTransform()

    def _derive(
        self,
        origin: ImageOrigin,
        size: Size,
        render: Callable[[], PIL.Image],
        key: str = "",
        rotation: float = 0.0,
    ) -> Image:
        derived = content_id(self.id, f"{origin.kind} {origin.region} {size} {key}")
        return Image(
            derived,
            *size,
            self.name,
            render=render,
            cache=self.cache,
            origin=origin,
            parent=self,
            rotation=rotation,
            lossy=self.lossy,
        )


@dataclass(frozen=True)
class ImageLimits:
    """The largest image that a model accepts, in pixels, side length and encoded bytes."""

    max_pixels: int = 4096 * 4096
    max_side: int = MAX_JPEG_SIDE
    max_bytes: int = 15 * MEGABYTE

    def fit(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the size at which to send an image so that it is within these limits.

        A very thin image is stretched, not padded, so that normalized boxes stay correct.
        """
        width, height = size
        scale = max(1.0, MIN_IMAGE_SIDE / min(size)) if max(size) < 8 * MIN_IMAGE_SIDE else 1.0
        scale = min(scale, self.max_side / max(size), math.sqrt(self.max_pixels / (width * height)))
        width, height = int(width * scale), int(height * scale)
        min_side = max(MIN_IMAGE_SIDE, math.ceil(max(width, height) / MAX_ASPECT_RATIO))
        return max(width, min_side), max(height, min_side)


@dataclass(frozen=True)
class EncodedImage:
    """An image encoded as base64 JPEG or PNG, ready to put in a request."""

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
    """Return the MIME type of encoded image bytes that are known to be either PNG or JPEG."""
    return "image/png" if data.startswith(b"\x89PNG") else "image/jpeg"


def encode_image(
    pixels: PIL.Image, size: tuple[int, int], max_bytes: int, *, force_jpeg: bool
) -> EncodedImage:
    """Encode pixels at `size` as PNG or JPEG, in at most `max_bytes`, for a model request.

    Graphics with few colours become PNG, since JPEG would blur their edges. JPEG is used for all
    other images, if `force_jpeg` is set, or if the PNG is too large. A JPEG that is too large is
    scaled down until it fits.
    """
    use_png = not force_jpeg and pixels.getcolors(MAX_PNG_COLORS) is not None
    while True:
        if pixels.size != size:
            pixels = pixels.resize(size, PIL.Resampling.LANCZOS, reducing_gap=3.0)
        if use_png:
            data = save_to_bytes(pixels, "PNG", compress_level=3)
        else:
            data = save_to_bytes(pixels, "JPEG", quality=JPEG_QUALITY)
        if len(data) <= max_bytes or max(size) <= MIN_IMAGE_SIDE:
            return EncodedImage.from_bytes(data, sniff_mime_type(data), size)
        if not use_png:
            shrink = 0.9 * math.sqrt(max_bytes / len(data))
            size = max(1, int(size[0] * shrink)), max(1, int(size[1] * shrink))
        use_png = False


def save_to_bytes(
    pixels: PIL.Image, format: str, size: Size | None = None, **options: Any
) -> bytes:
    """Encode pixels in a Pillow format, optionally resized, without metadata such as GPS."""
    if size is not None:
        pixels = pixels.resize(size, PIL.Resampling.LANCZOS, reducing_gap=3.0)
    if pixels.info:  # Pillow would write its comment and colour profile into the new file
        pixels = pixels.copy()
        pixels.info = {}
    pixels.save(file := io.BytesIO(), format, **options)
    return file.getvalue()
