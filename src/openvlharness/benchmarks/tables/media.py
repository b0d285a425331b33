"""The pictures and videos that a cell names or holds."""

from __future__ import annotations

import asyncio
import os
import re
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any

from openvlharness.base.errors import MediaError
from openvlharness.base.limits import MAX_IMAGES
from openvlharness.base.text import is_web_url, one_line
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables.cells import list_cell
from openvlharness.media.image import Image
from openvlharness.media.pixels import PixelCache
from openvlharness.media.sources import Source, is_data_url, load_any, load_video
from openvlharness.media.video.clip import Video

# A path without a suffix could pass for base64, but no picture is this short.
BASE64 = re.compile(r"[A-Za-z0-9+/=_\r\n-]{65,}")
LONGEST_PATH = 1024
EMBEDDED = "data:;base64,"


async def load_media(
    row: Row, column: str, cache: PixelCache, *, video: bool = False
) -> list[Image | Video]:
    """A document gives its pages. With `video`, nothing but videos is accepted."""
    media: list[Image | Video] = []
    for source in await asyncio.to_thread(lambda: media_sources(row.cell(column), row.folder)):
        try:
            media += [await load_video(source, cache)] if video else await load_any(source, cache)
        except MediaError as error:
            said = re.sub(r"^(data URL|\w+ bytes):", f"the {column} cell:", str(error))
            raise MediaError(said) from None
        if len(media) > MAX_IMAGES:
            raise MediaError(f"a question may have at most {MAX_IMAGES:,} images and pages")
    return media


def media_sources(value: Any, folder: Path | None) -> list[Source]:
    """Each item is a path from `folder`, a URL, base64, bytes, or `{bytes, path}`. This blocks."""
    return [source for item in list_cell(value) for source in _sources(item, folder or Path())]


def missing_files(value: Any, folder: Path | None) -> list[str]:
    """The paths in a cell that lead to nothing. This blocks."""
    with suppress(MediaError):  # it is reported when the row is asked
        paths = [source for source in media_sources(value, folder) if isinstance(source, Path)]
        return [str(path) for path in paths if not os.path.exists(path)]  # noqa: PTH110
    return []


def _sources(item: Any, folder: Path) -> list[Source]:
    if isinstance(item, dict) and (
        keys := [key for key in ("bytes", "path", "url") if key in item]
    ):
        return media_sources(next(filter(None, map(item.get, keys)), None), folder)
    if isinstance(item, list):
        return media_sources(item, folder)
    if isinstance(item, bytes):
        return [item]
    if item is None or item == "":
        return []
    if not isinstance(item, str):
        raise MediaError(f"{one_line(repr(item), 60)} is not a path, a URL or base64")
    text = item.strip()
    if is_data_url(text) or text.startswith("file://"):
        return [text]
    if is_web_url(text):
        return [*re.split(r"\s*[\n;|]\s*(?=https?://)|,\s+(?=https?://)", text)]
    if len(text) <= LONGEST_PATH and (found := _located(text, folder)):
        return [found]
    if BASE64.fullmatch(text):
        return [EMBEDDED + text]
    # People list several files in a cell without brackets.
    names = [name.strip() for name in re.split(r"[\n;|,]", text.strip("[]")) if name.strip()]
    if names and all(paths := [_located(name, folder) for name in names]):
        return [path for path in paths if path]
    if len(text) > LONGEST_PATH:
        raise MediaError(f"{one_line(text, 60)} is not a path, a URL or whole base64")
    return [folder / text.replace("\\", "/")]


def _located(written: str, folder: Path) -> Path | None:
    """The file, however Windows or macOS spelled it. "Copy as path" adds quotes."""
    text = written.strip("\"'").replace("\\", "/")
    for path in (folder / written, folder / os.path.expanduser(text)):  # noqa: PTH111
        if os.path.exists(path):  # noqa: PTH110  unlike `Path.exists`, it never raises
            return path
    names = text.split("/")
    if re.match(r"(?:[A-Za-z]:)?/", text):  # from another machine, through the table's own folder
        own = [at for at, name in enumerate(names) if _folded(name) == _folded(folder.name)]
        return _in_any_case(folder, names[own[-1] + 1 :]) if own else None
    return _in_any_case(folder, names)


def _in_any_case(path: Path, names: list[str]) -> Path | None:
    with suppress(OSError, ValueError):
        for name in names:
            if not (path / name).exists():
                wanted = _folded(name)
                (name,) = (other for other in os.listdir(path) if _folded(other) == wanted)  # noqa: PTH208
            path /= name
        return path
    return None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
