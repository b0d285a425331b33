"""Image search in a local directory of labelled images: the embedding index and the labels."""

from __future__ import annotations

import asyncio
import io
import os
import re
import time
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.backends.embedding import DINOV2_INPUT_SIDE, ImageEmbedder, resize_for_embedding
from openvlharness.backends.web.search import make_thumbnail
from openvlharness.backends.web.types import (
    IMAGE_SEARCH_HEADER,
    SearchEntry,
    SearchHit,
    SearchResult,
    as_text,
    entry_images,
    format_entries,
    format_fields,
    join_paragraphs,
)
from openvlharness.base import delimited
from openvlharness.base.digests import file_digest
from openvlharness.base.errors import MAX_FILE_BYTES, ConfigError, MediaError, UnavailableError
from openvlharness.base.files import TextFile, make_private, read_bytes, write_atomically
from openvlharness.base.text import pluralize, replace_surrogates
from openvlharness.context import Context
from openvlharness.media.decode import decode_image, open_image_file
from openvlharness.media.display import upright_rgb
from openvlharness.media.image import Image, content_id
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.sources import IMAGE_SUFFIXES
from openvlharness.trajectory.events import ProgressUpdated

INDEX_FORMAT_VERSION = 2  # raise it also when the way that images are embedded changes
INDEX_BATCH_SIZE = 8
SAVE_INTERVAL_SECONDS = 30  # bounds the work that an interruption loses

FileStamp = tuple[int, ...]

TABLE_NAMES = ("labels.csv", "labels.tsv")
# Column names in order of preference. Case, spaces and underscores are ignored.
FILE_COLUMNS = (
    *("file", "file_path", "path", "image_path", "file_name", "image_file", "image_name"),
    *("image", "img", "photo", "picture", "image_id"),
)
LABEL_COLUMNS = ("label", "name", "title")
SERIAL_COLUMN = re.compile(r"(.*[\s_-])?(id|index|no\.?|#)", re.IGNORECASE)
MAX_LISTED_PROBLEMS = 5
# File names from cameras and screenshots, which say nothing about the image's content.
SERIAL_NAME = re.compile(r"(img|image|dsc[nf]?|pxl|photo|pic|screenshot)?[\d\s_().-]*", re.I)
PathParts = tuple[str, ...]

MAX_LISTED_MATCHES = 5
MAX_SHOWN_MATCHES = 3
SIMILARITY_NOTE = (
    "Similarity is 1 for the same picture. The nearest need not show the same thing, "
    "so compare the pictures before you trust a label."
)


@dataclass(frozen=True)
class FolderSearch:
    """An image search backend that finds the nearest neighbours in a local directory."""

    index: FolderIndex
    table: Path | None = None

    async def match(self, image: Image, context: Context) -> SearchResult:
        ranked = await self.index.rank(await asyncio.to_thread(image.pixels), context)
        if not ranked:
            raise UnavailableError(f"{self.index.folder} holds no picture that can be read")
        try:  # the table is read each time, since it may be edited
            paths = [path for path, _ in ranked]
            labels = await asyncio.to_thread(FolderLabels, self.index.folder, paths, self.table)
        except ConfigError as error:  # not the model's mistake, so report it on the answer
            raise UnavailableError(str(error)) from None
        if labels.warning:
            context.note("folder_search", labels.warning)
        cache = context.memory.images.cache
        entries = await asyncio.to_thread(self._entries, ranked[:MAX_LISTED_MATCHES], labels, cache)
        scope = f"The nearest of {pluralize(len(ranked), 'picture')} in the user's own collection."
        text = join_paragraphs(
            IMAGE_SEARCH_HEADER, scope, *format_entries(entries), SIMILARITY_NOTE
        )
        return SearchResult(text, entry_images(entries))

    def _entries(
        self, ranked: Sequence[tuple[str, float]], labels: FolderLabels, cache: PixelCache
    ) -> list[SearchEntry]:
        entries = []
        for rank, (path, similarity) in enumerate(ranked):
            label, thumbnail = labels.label_for(path), None
            if rank < MAX_SHOWN_MATCHES:
                with suppress(MediaError):  # it may have been deleted since it was indexed
                    data = read_bytes(self.index.folder / path, MAX_FILE_BYTES, MediaError)
                    jpeg = make_thumbnail(data, path)
                    thumbnail = decode_image(jpeg, replace_surrogates(path), cache)
            fields = format_fields(similarity=f"{similarity:.2f}", file=path)
            hit = SearchHit(label.name, details=(*fields, *label.details))
            entries.append(SearchEntry(hit, thumbnail))
        return entries


@dataclass(frozen=True)
class _IndexEntry:
    """One indexed image file: its stat stamp, content digest and embedding."""

    stamp: FileStamp
    digest: str
    vector: NDArray[np.float32]


class FolderIndex:
    """The embeddings of a directory's images, stored on disk and updated before each search.

    The index is a NumPy archive under `store`; the images' directory is never written to. It has
    `version`, `paths`, `stamps` (size, mtime and ctime), `digests` (of the content) and `vectors`.
    It can always be rebuilt, so one that is damaged or of another version is replaced.
    """

    def __init__(self, folder: Path, embedder: ImageEmbedder, store: Path) -> None:
        self.folder = folder
        self._embedder = embedder
        self._file = store / f"{content_id(os.fsencode(folder), b'|', embedder.name)}.npz"
        self._rows: dict[str, _IndexEntry] | None = None
        self._unreadable: dict[str, FileStamp] = {}
        self._lock = asyncio.Lock()

    async def rank(self, pixels: PIL.Image, context: Context) -> list[tuple[str, float]]:
        """Each image's relative path and cosine similarity to `pixels`, the most similar first."""
        resized = await asyncio.to_thread(resize_for_embedding, pixels)
        query = (await self._embedder.embed([resized], context))[0]
        async with self._lock:
            if self._rows is None:
                self._rows = await asyncio.to_thread(self._load, len(query))
            await self._update(self._rows, context)
            rows = dict(self._rows)
        return await asyncio.to_thread(_rank_by_similarity, rows, query)

    async def _update(self, rows: dict[str, _IndexEntry], context: Context) -> None:
        """Bring `rows` up to date with the directory, embedding new and changed images."""
        stamps = await asyncio.to_thread(_scan_folder, self.folder)
        stale = [path for path, row in rows.items() if stamps.get(path) != row.stamp]
        vectors = {row.digest: row.vector for row in rows.values()}
        for path in stale:
            del rows[path]
        new = [p for p in stamps if p not in rows and self._unreadable.get(p) != stamps[p]]
        if not (new or stale):
            return
        task, saved = f"Indexing {pluralize(len(new), 'image')}", time.monotonic()
        context.record(ProgressUpdated(task))
        try:
            for start in range(0, len(new), INDEX_BATCH_SIZE):
                batch = {path: stamps[path] for path in new[start:][:INDEX_BATCH_SIZE]}
                await self._add(rows, batch, vectors, context)
                if time.monotonic() - saved > SAVE_INTERVAL_SECONDS:
                    await asyncio.to_thread(self._save, dict(rows))
                    saved = time.monotonic()
            await asyncio.to_thread(self._save, dict(rows))
        finally:
            context.record(ProgressUpdated(task, finished=True))
        if skipped := [path for path in new if path not in rows]:
            files = pluralize(len(skipped), "file")
            context.note("folder_search", f"Skipped {files} that cannot be read: {skipped[0]!r}")

    async def _add(
        self,
        rows: dict[str, _IndexEntry],
        batch: dict[str, FileStamp],
        known: dict[str, NDArray[np.float32]],
        context: Context,
    ) -> None:
        """Embed a batch of files, reusing the `known` vector of a touched, moved or copied one."""
        images, digests = {}, {}
        for path, stamp in batch.items():
            try:
                digests[path] = digest = await asyncio.to_thread(file_digest, self.folder / path)
                if digest in known:
                    rows[path] = _IndexEntry(stamp, digest, known[digest])
                else:
                    images[path] = await asyncio.to_thread(_load_for_embedding, self.folder / path)
            except (MediaError, OSError):
                self._unreadable[path] = stamp
        if images:
            vectors = await self._embedder.embed(list(images.values()), context)
            for path, vector in zip(images, vectors, strict=True):
                rows[path] = _IndexEntry(batch[path], digests[path], vector)

    def _load(self, width: int) -> dict[str, _IndexEntry]:
        for path in (self._file.parent, self._file):  # an index lists the images' names
            make_private(path)
        # A damaged archive raises anything from BadZipFile to EOFError.
        with suppress(Exception), self._file.open("rb") as file, np.load(file) as stored:
            vectors = stored["vectors"]
            if stored["version"] == INDEX_FORMAT_VERSION and vectors.shape[1] == width:
                stamps = map(tuple, stored["stamps"].tolist())
                rows = map(_IndexEntry, stamps, stored["digests"].tolist(), vectors)
                return dict(zip(stored["paths"].tolist(), rows, strict=True))
        return {}

    def _save(self, rows: dict[str, _IndexEntry]) -> None:
        buffer = io.BytesIO()
        np.savez(
            buffer,
            version=INDEX_FORMAT_VERSION,
            paths=np.array(list(rows), str),
            stamps=np.array([row.stamp for row in rows.values()], np.int64),
            digests=np.array([row.digest for row in rows.values()], str),
            vectors=np.array([row.vector for row in rows.values()], np.float32),
        )
        with suppress(OSError):  # the search still works, and the next process indexes again
            write_atomically(self._file, buffer.getvalue())


def _scan_folder(folder: Path) -> dict[str, FileStamp]:
    """Stat every image under a directory, skipping hidden entries and directory symlinks."""
    stamps: dict[str, FileStamp] = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith("."):
                with suppress(OSError):
                    if (path := Path(parent, name)).is_file():
                        status = path.stat()
                        stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
                        stamps[path.relative_to(folder).as_posix()] = stamp
    return stamps


def _load_for_embedding(path: Path) -> PIL.Image:
    with open_image_file(read_bytes(path, MAX_FILE_BYTES, MediaError), str(path)) as file:
        file.draft(None, (2 * DINOV2_INPUT_SIDE, 2 * DINOV2_INPUT_SIDE))
        return resize_for_embedding(upright_rgb(file))


def _rank_by_similarity(
    rows: dict[str, _IndexEntry], query: NDArray[np.float32]
) -> list[tuple[str, float]]:
    scores = ((path, float(row.vector @ query)) for path, row in rows.items())
    return sorted(scores, key=lambda pair: (-pair[1], pair[0]))


@dataclass(frozen=True)
class ImageLabel:
    """An image's name, and the other columns of its row in the label table."""

    name: str
    details: tuple[str, ...] = ()


@dataclass(frozen=True)
class LabelRow:
    """One row of a label table: its line number, the image file that it names, and the label."""

    line: int
    file: str
    label: ImageLabel


def find_label_table(folder: Path) -> Path | None:
    with suppress(OSError):
        found = [p for p in folder.iterdir() if p.name.lower() in TABLE_NAMES and p.is_file()]
        return min(found, key=lambda path: (path.suffix.lower(), path.name), default=None)
    return None


def read_label_rows(table: Path) -> list[LabelRow]:
    """Read a CSV or TSV label table. A malformed row raises `ConfigError` with its line."""
    header, records = _read_table(TextFile.from_path(table, ConfigError))
    file = _find_columns(header, FILE_COLUMNS)[0]
    others = [index for index, name in enumerate(header) if name.strip() and index != file]
    label = _label_column(header, others, [cells for _, cells in records])
    rows = []
    for line, cells in records:
        filled = (index for index in others if index != label and as_text(cells[index]))
        details = tuple(f"{as_text(header[index])}: {as_text(cells[index])}" for index in filled)
        if details or as_text(cells[label]):
            rows.append(LabelRow(line, cells[file], ImageLabel(as_text(cells[label]), details)))
    return rows


def _read_table(file: TextFile) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return a table's header and each row's line number and cells.

    A title or notes above the header are skipped.
    """
    if (location := delimited.find_header(file, _is_header)) is None:
        raise ConfigError(
            f"{file.path}: its first row must name the columns, such as file,label; "
            f"the pictures' column may be called {', '.join(FILE_COLUMNS)}"
        )
    skip, delimiter = location
    top, *rows = delimited.read_records(file, delimiter, skip, lenient=True)
    for row in rows:
        delimited.check_width(file, row, top.cells, delimiter)
    return top.cells, [(row.line, row.cells + [""] * len(top.cells)) for row in rows]


def _is_header(names: list[str]) -> bool:
    named = [name for name in names if name.strip()]
    return len(named) > 1 and bool(_find_columns(names, FILE_COLUMNS))


def _find_columns(header: Sequence[str], names: Sequence[str]) -> list[int]:
    keys = [delimited.normalize_column_name(name) for name in header]
    return [keys.index(key) for key in map(delimited.normalize_column_name, names) if key in keys]


def _label_column(header: Sequence[str], others: Sequence[int], rows: Sequence[list[str]]) -> int:
    """Pick the label column by its name, or else the first with words that is not an id."""
    text_columns = [
        index
        for index in others
        if not SERIAL_COLUMN.fullmatch(header[index].strip())
        and index not in _find_columns(header, FILE_COLUMNS)
        and any(letter.isalpha() for cells in rows for letter in cells[index])
    ]
    return (_find_columns(header, LABEL_COLUMNS) or text_columns or others)[0]


class FolderLabels:
    """The label of each image in a directory, from a label table or else from its path.

    `paths` are all the images in `folder`, and `table` defaults to the directory's own. `warning`
    lists the table's unusable rows. Construction blocks.
    """

    def __init__(self, folder: Path, paths: Iterable[str], table: Path | None = None) -> None:
        self._labels: dict[str, ImageLabel] = {}
        self.warning = ""
        if table := table or find_label_table(folder):
            problems = self._assign(read_label_rows(table), _ImagePathIndex(folder, paths))
            first = sorted(problems)[:MAX_LISTED_PROBLEMS]
            if named := [f"line {line} {problem}" for line, problem in first]:
                unused = pluralize(len(problems), "row")
                self.warning = f"Left out {unused} of {as_text(table.name)}: {'; '.join(named)}"

    def label_for(self, path: str) -> ImageLabel:
        row = self._labels.get(path, ImageLabel(""))
        return ImageLabel(row.name or _label_from_path(PurePosixPath(path)), row.details)

    def _assign(self, rows: Iterable[LabelRow], images: _ImagePathIndex) -> list[tuple[int, str]]:
        """Match table rows to images, and return the line and problem of each unusable row."""
        problems, claims = [], defaultdict(list)
        for row in rows:
            paths, quoted = images.find(row.file), repr(as_text(row.file, 120))
            if len(paths) == 1:
                claims[paths[0]].append(row)
            elif paths:
                problems.append((row.line, f"fits {len(paths)} images, so give a path: {quoted}"))
            else:
                problems.append((row.line, f"names no image in the folder: {quoted}"))
        for path, matches in claims.items():
            if len({row.label for row in matches}) == 1:
                self._labels[path] = matches[0].label
            else:  # conflicting labels, so neither is used
                problems += [(row.line, f"is not the only row for {path!r}") for row in matches]
        return problems


class _ImagePathIndex:
    """Looks up image files by relative path or trailing part of it, with or without extension."""

    def __init__(self, folder: Path, paths: Iterable[str]) -> None:
        self._folder = _path_parts(folder.name)
        self._by_path: dict[PathParts, list[str]] = defaultdict(list)
        self._by_end: dict[PathParts, list[str]] = defaultdict(list)
        for path in paths:
            for names in {_path_parts(path), _path_parts(path.rpartition(".")[0])}:
                self._by_path[names].append(path)
                for start in range(1, len(names)):
                    self._by_end[names[start:]].append(path)

    def find(self, spelling: str) -> list[str]:
        names = _path_parts(spelling)
        # An absolute path, even from another machine, passes through the directory's own name.
        within = [names[at + 1 :] for at, name in enumerate(names) if (name,) == self._folder]
        whole = next(filter(None, map(self._by_path.get, (names, *within))), None)
        paths = whole or self._by_end.get(names, [])
        return [spelling] if spelling in paths else paths


def _label_from_path(file: PurePosixPath) -> str:
    serial = file.parent.parts and SERIAL_NAME.fullmatch(file.stem)
    names = (*file.parent.parts, *([] if serial else [file.stem]))
    return as_text(" / ".join(names).replace("_", " "))


def _path_parts(path: str) -> PathParts:
    """Split a path into parts, normalising the separators, case and Unicode form."""
    path = unicodedata.normalize("NFC", path.strip()).casefold()
    return tuple(name for name in re.split(r"[/\\]", path) if name not in ("", "."))
