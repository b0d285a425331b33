"""Building a question from a row: loading its media cells, listing options and placing images."""

from __future__ import annotations

import asyncio
import os
import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from openvlharness.agents.types import QuestionPart
from openvlharness.base.errors import MAX_IMAGES, MediaError
from openvlharness.base.text import is_web_url, one_line, unescape_surrogates
from openvlharness.benchmarks.rows import Row, invalid_cell_error, parse_list_cell, require_text
from openvlharness.benchmarks.tables import LazyCell
from openvlharness.media.image import Image
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.sources import MediaSource, is_data_url, load_media_source
from openvlharness.media.video import Video

# A path without a suffix could pass for base64, but no image is this short.
BASE64 = re.compile(r"[A-Za-z0-9+/=_\r\n-]{65,}")
MAX_PATH_CHARS = 1024
BASE64_URL_PREFIX = "data:;base64,"

QuestionParts = list[QuestionPart]


async def load_cell_media(row: Row, column: str, cache: PixelCache) -> list[Image | Video]:
    """Load the images and videos in one cell of a row. A document gives an image for each page."""
    media: list[Image | Video] = []
    for source in await asyncio.to_thread(lambda: media_sources(row.cell(column), row.folder)):
        with locate_media_errors(source, column):
            media += await load_media_source(source, cache)
        if len(media) > MAX_IMAGES:
            raise MediaError(f"a question may have at most {MAX_IMAGES:,} images and pages")
    return media


@contextmanager
def locate_media_errors(source: MediaSource, column: str) -> Iterator[None]:
    """Add the column's name to errors about embedded media, which have no file name to show."""
    try:
        yield
    except MediaError as error:
        if isinstance(source, bytes) or (isinstance(source, str) and is_data_url(source)):
            raise MediaError(f"the {column} cell: {error}") from None
        raise


def media_sources(value: Any, folder: Path | None) -> list[MediaSource]:
    """Parse a media cell into sources that can be loaded. Does blocking I/O.

    Each item is a path relative to `folder`, a URL, base64, bytes, or a Hugging Face `{bytes,
    path}` object.
    """
    items = parse_list_cell(value)
    return [source for item in items for source in _item_sources(item, folder or Path())]


def missing_files(value: Any, folder: Path | None) -> list[str]:
    """The paths in a media cell that do not exist. Does blocking I/O."""
    paths = [source for source in _valid_sources(value, folder) if isinstance(source, Path)]
    return [str(path) for path in paths if not os.path.exists(path)]  # noqa: PTH110


def cell_files(row: Row, column: str) -> list[Path]:
    """The local files that a media cell names, whether or not they exist. Does blocking I/O."""
    return [
        source if isinstance(source, Path) else Path(url2pathname(urlsplit(source).path))
        for source in _linked_sources(row, column)
        if isinstance(source, Path) or (isinstance(source, str) and source.startswith("file://"))
    ]


def cell_has_urls(row: Row, column: str) -> bool:
    """Whether a media cell holds any http(s) URL. Does blocking I/O."""
    return any(isinstance(each, str) and is_web_url(each) for each in _linked_sources(row, column))


def _linked_sources(row: Row, column: str) -> list[MediaSource]:
    """The sources in a cell that may name a file or a URL. Embedded media is not read for that."""
    lazy = row.lazy_cells.get(column)
    if isinstance(lazy, LazyCell) and lazy.is_embedded:
        return []
    return _valid_sources(row.cell(column), row.folder)


def _valid_sources(value: Any, folder: Path | None) -> list[MediaSource]:
    try:
        return media_sources(value, folder)
    except MediaError:  # reported when the row's question is built
        return []


def _item_sources(item: Any, folder: Path) -> list[MediaSource]:
    """Parse one item of a media cell, which may itself list several paths or URLs."""
    if isinstance(item, dict) and (keys := [k for k in ("bytes", "path", "url") if k in item]):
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
    if len(text) <= MAX_PATH_CHARS and (found := _locate_file(text, folder)):
        return [found]
    if BASE64.fullmatch(text):
        return [BASE64_URL_PREFIX + text]
    # People list several files in a cell without brackets.
    names = [name.strip() for name in re.split(r"[\n;|,]", text.strip("[]")) if name.strip()]
    if names and all(paths := [_locate_file(name, folder) for name in names]):
        return [path for path in paths if path]
    if len(text) > MAX_PATH_CHARS:
        raise MediaError(f"{one_line(text, 60)} is not a path, a URL or complete base64")
    return [folder / text.replace("\\", "/")]


def _locate_file(written: str, folder: Path) -> Path | None:
    """Find a file whose path may have been typed on Windows or macOS, or copied with quotes."""
    text = written.strip("\"'").replace("\\", "/")
    for name in (written, unescape_surrogates(written), os.path.expanduser(text)):  # noqa: PTH111
        if os.path.exists(path := folder / name):  # noqa: PTH110  unlike `Path.exists`, it never raises
            return path
    names = text.split("/")
    if re.match(r"(?:[A-Za-z]:)?/", text):  # absolute elsewhere: use the part below `folder`
        folder_name = _normalize_name(folder.name)
        matches = [at for at, name in enumerate(names) if _normalize_name(name) == folder_name]
        return _find_case_insensitive(folder, names[matches[-1] + 1 :]) if matches else None
    return _find_case_insensitive(folder, names)


def _find_case_insensitive(path: Path, names: list[str]) -> Path | None:
    with suppress(OSError, ValueError):
        for name in names:
            if not (path / name).exists():
                wanted = _normalize_name(name)
                (name,) = (other for other in os.listdir(path) if _normalize_name(other) == wanted)  # noqa: PTH208
            path /= name
        return path
    return None


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def row_options(row: Row) -> dict[str, str]:
    """A row's multiple-choice options by letter, from a list cell or from the columns A to Z."""
    letters = string.ascii_uppercase
    if listed := parse_list_cell(row.cell("choices")) or parse_list_cell(row.cell("options")):
        return dict(zip(letters, map(str, listed), strict=False))
    return {letter: text for letter in letters if (text := row.text(letter))}


def format_options(options: dict[str, str], mark: str = ".") -> list[str]:
    return [f"{letter}{mark} {text}" for letter, text in options.items()]


def interleave_images(text: str, images: Sequence[Image], offsets: Sequence[int]) -> QuestionParts:
    """Insert images into a text at character offsets. If the counts differ, images go first."""
    if len(offsets) != len(images):
        return [*images, text]
    parts: QuestionParts = []
    start = 0
    for offset, image in sorted(zip(offsets, images, strict=True), key=lambda pair: pair[0]):
        parts += [text[start : max(offset, 0)], image]
        start = max(offset, 0)
    return [part for part in (*parts, text[start:]) if not isinstance(part, str) or part.strip()]


def image_offsets(row: Row) -> list[int]:
    """The character offsets of a row's images in its untrimmed question, from `visual_indices`."""
    require_text(row, "question")
    try:
        return [int(offset) for offset in parse_list_cell(row.cell("visual_indices"))]
    except (TypeError, ValueError, OverflowError):
        raise invalid_cell_error(row, "visual_indices", "a list of whole numbers") from None
