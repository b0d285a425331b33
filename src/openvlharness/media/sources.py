"""Loading images, documents and videos from paths, URLs, bytes and Pillow images."""

from __future__ import annotations

import asyncio
import base64
import binascii
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

from PIL import Image as PIL

from openvlharness.base.errors import (
    DOWNLOAD_TIMEOUT_SECONDS,
    MAX_DOWNLOAD_BYTES,
    MAX_FILE_BYTES,
    MAX_VIDEO_DOWNLOAD_BYTES,
    MEGABYTE,
    VIDEO_DOWNLOAD_TIMEOUT_SECONDS,
    InputError,
    MediaError,
)
from openvlharness.base.files import read_bytes
from openvlharness.base.text import escape_surrogates, is_web_url
from openvlharness.media.decode import PageSelection, decode_image, image_from_pil, read_pages
from openvlharness.media.image import Image
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.video import Video
from openvlharness.media.video_file import HEAD_BYTES, VIDEO_SUFFIXES, is_video, open_video

MediaSource = str | os.PathLike[str] | bytes | PIL.Image | Image
"""A path, an http(s), file or data URL, a file's bytes, or an image."""

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp"),
    *(".tif", ".tiff", ".heic", ".heif", ".avif"),
)


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:" and "," in text[:200] and " " not in text[:11]


def looks_like_media(text: str, *, allow_spaces: bool = False) -> bool:
    """Return whether a string names an image, document or video, as opposed to being prose.

    With `allow_spaces`, the extension decides, even for several words that name no existing file.
    """
    if is_data_url(text):
        return True
    if is_web_url(text):
        text = text.partition("?")[0]
    if "\n" in text or not text.lower().endswith((*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".pdf")):
        return False
    # "Describe a.jpg" is prose. A missing "photos/my cat.jpg" is still meant as a file.
    first_word, space, _ = text.partition(" ")
    looks_like_path = allow_spaces or not space or "/" in first_word or "\\" in first_word
    return looks_like_path or os.path.exists(text)  # noqa: PTH110


async def load_images(
    source: MediaSource, cache: PixelCache, pages: PageSelection = None, *, name: str = ""
) -> list[Image]:
    """Load a user's image as a list of one, or the selected pages of a document.

    `name` is what to call a source that has no name of its own, such as a data URL.
    """
    if isinstance(source, str) and is_web_url(source):
        return await load_images_from_url(source, cache, pages, trusted=True)
    return await asyncio.to_thread(_load_local, source, cache, pages, name)


async def load_images_from_url(
    url: str, cache: PixelCache, pages: PageSelection = None, *, trusted: bool = False
) -> list[Image]:
    """Download an image or document. Unless `trusted`, the URL may reach only public addresses."""
    data, name = await _download(url, trusted)
    return await asyncio.to_thread(_open_images, data, name, cache, pages)


async def load_video(
    source: MediaSource | Video, cache: PixelCache, *, trusted: bool = True
) -> Video:
    """Open a video. Unless `trusted`, a URL may reach only public addresses."""
    if isinstance(source, Video):
        return source
    content, name = await _resolve_source(source, "video", trusted)
    return await asyncio.to_thread(open_video, content, name, cache)


async def load_media_source(
    source: MediaSource | Video,
    cache: PixelCache,
    pages: PageSelection = None,
    *,
    trusted: bool = True,
) -> Sequence[Image | Video]:
    """Load a user's image, document or video, detecting the type by content and then by name."""
    if isinstance(source, Video):
        return [source]
    if not isinstance(source, str | bytes | os.PathLike):
        return await load_images(source, cache, pages)
    content, name = await _resolve_source(source, "image", trusted)
    return await asyncio.to_thread(open_media_source, content, name, cache, pages)


async def _resolve_source(
    source: MediaSource, kind: str, trusted: bool
) -> tuple[Path | bytes, str]:
    """Resolve a media source to a path or bytes, and a display name. A URL is downloaded."""
    if isinstance(source, str) and is_web_url(source):
        named_video = kind == "video" or source.partition("?")[0].lower().endswith(VIDEO_SUFFIXES)
        return await _download(source, trusted, large=trusted and named_video)
    return await asyncio.to_thread(_resolve_local_source, source, kind)


async def _download(url: str, trusted: bool, *, large: bool = False) -> tuple[bytes, str]:
    from openvlharness.base.download import DownloadError, download

    max_bytes = MAX_VIDEO_DOWNLOAD_BYTES if large else MAX_DOWNLOAD_BYTES
    timeout = VIDEO_DOWNLOAD_TIMEOUT_SECONDS if large else DOWNLOAD_TIMEOUT_SECONDS
    try:
        data = await download(url, trusted=trusted, max_bytes=max_bytes, timeout_seconds=timeout)
    except DownloadError as error:
        raise MediaError(str(error)) from None
    parts = urlsplit(url)  # credentials and signed queries stay out of the name
    return data, f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _resolve_local_source(source: object, kind: str) -> tuple[Path | bytes, str]:
    if isinstance(source, bytes):
        return source, f"{'video' if is_video(source[:HEAD_BYTES]) else kind} bytes"
    if not isinstance(source, str | os.PathLike):
        fix = "a video: give a path, URL or bytes"
        if kind != "video":
            fix = "a picture: give a path, URL, bytes or Pillow image"
        raise InputError(f"{type(source).__name__} is not {fix}")
    name = os.fspath(source)
    if is_data_url(name):
        return _data_url_bytes(name), "data URL"
    if name.startswith("file://"):
        name = url2pathname(urlsplit(name).path)
    return Path(name), name


def open_media_source(
    content: Path | bytes, name: str, cache: PixelCache, pages: PageSelection
) -> Sequence[Image | Video]:
    """Open a path or bytes as images or a video, under the display name `name`. It blocks."""
    if is_video(read_head(content)):
        return [open_video(content, name, cache)]
    try:
        return _open_images(content, name, cache, pages)
    except MediaError:
        if not name.lower().endswith(VIDEO_SUFFIXES):
            raise
    return [open_video(content, name, cache)]


def read_head(content: Path | bytes) -> bytes:
    """Read a file's first bytes. Returns nothing for an unreadable file, or a pipe."""
    if isinstance(content, bytes):
        return content[:HEAD_BYTES]
    with suppress(OSError, ValueError, RuntimeError):
        if (path := content.expanduser()).is_file():
            with path.open("rb") as file:
                return file.read(HEAD_BYTES)
    return b""


def _load_local(
    source: MediaSource, cache: PixelCache, pages: PageSelection, name: str
) -> list[Image]:
    if isinstance(source, Image):
        return [source]
    if isinstance(source, PIL.Image):
        return [image_from_pil(source, "image", cache)]
    content, own_name = _resolve_local_source(source, "image")
    return _open_images(content, name or own_name, cache, pages)


def _open_images(
    content: Path | bytes, name: str, cache: PixelCache, pages: PageSelection
) -> list[Image]:
    data = read_bytes(content, MAX_FILE_BYTES, MediaError) if isinstance(content, Path) else content
    name = escape_surrogates(name)  # file names need not be valid Unicode
    if not data:
        raise MediaError(f"{name}: it is empty")
    if len(data) > MAX_FILE_BYTES:
        raise MediaError(f"{name}: larger than the limit of {MAX_FILE_BYTES // MEGABYTE} MB")
    return read_pages(data, name, cache, pages) or [decode_image(data, name, cache)]


def _data_url_bytes(url: str) -> bytes:
    header, _, payload = url.partition(",")
    data = unquote_to_bytes(payload)
    if not header.lower().endswith(";base64"):
        return data
    digits = b"".join(data.split()).rstrip(b"=").translate(bytes.maketrans(b"-_", b"+/"))
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error:
        raise MediaError("data URL: its base64 is damaged or cut off") from None
