"""The embeddings of a folder's pictures, kept on disk and brought up to date before each search.

The file is a NumPy archive of `version`, `paths`, `stamps` (size and times of change),
`digests` (of the content) and `vectors`. It holds nothing that cannot be made again, so one that is
damaged or of another version is replaced. Raise `FORMAT_VERSION` also when the way that pictures
are embedded changes.
"""

from __future__ import annotations

import asyncio
import io
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.backends.web.folder.dinov2 import SIDE, PictureEmbedder, squared
from openvlharness.base.digests import file_digest
from openvlharness.base.errors import MediaError
from openvlharness.base.files import read_bytes, write_atomically
from openvlharness.base.limits import MAX_FILE_BYTES
from openvlharness.base.permissions import make_private
from openvlharness.base.text import counted
from openvlharness.context import Context
from openvlharness.media.decode import opened
from openvlharness.media.display import upright_rgb
from openvlharness.media.image import content_id
from openvlharness.media.sources import PICTURE_SUFFIXES
from openvlharness.trajectory.events import Progress

FORMAT_VERSION = 2
BATCH = 8
SAVE_SECONDS = 30  # the most work that an interruption loses

Stamp = tuple[int, ...]


@dataclass(frozen=True)
class _Row:
    stamp: Stamp
    digest: str
    vector: NDArray[np.float32]


class FolderIndex:
    """`store` is where indexes are kept: the pictures' own folder is never written to."""

    def __init__(self, folder: Path, embedder: PictureEmbedder, store: Path) -> None:
        self.folder = folder
        self._embedder = embedder
        self._file = store / f"{content_id(os.fsencode(folder), b'|', embedder.name)}.npz"
        self._rows: dict[str, _Row] | None = None
        self._unreadable: dict[str, Stamp] = {}
        self._turn = asyncio.Lock()

    async def ranked(self, pixels: PIL.Image, context: Context) -> list[tuple[str, float]]:
        """Each picture's path within the folder, with its similarity, the most similar first."""
        query = (await self._embedder.embed([await asyncio.to_thread(squared, pixels)], context))[0]
        async with self._turn:
            if self._rows is None:
                self._rows = await asyncio.to_thread(self._load, len(query))
            await self._update(self._rows, context)
            rows = dict(self._rows)
        return await asyncio.to_thread(_ranked, rows, query)

    async def _update(self, rows: dict[str, _Row], context: Context) -> None:
        stamps = await asyncio.to_thread(_stamps, self.folder)
        stale = [path for path, row in rows.items() if stamps.get(path) != row.stamp]
        vectors = {row.digest: row.vector for row in rows.values()}
        for path in stale:
            del rows[path]
        new = [p for p in stamps if p not in rows and self._unreadable.get(p) != stamps[p]]
        if not (new or stale):
            return
        task, saved = f"Indexing {counted(len(new), 'picture')}", time.monotonic()
        context.record(Progress(task))
        try:
            for start in range(0, len(new), BATCH):
                batch = {path: stamps[path] for path in new[start:][:BATCH]}
                await self._add(rows, batch, vectors, context)
                if time.monotonic() - saved > SAVE_SECONDS:
                    await asyncio.to_thread(self._save, dict(rows))
                    saved = time.monotonic()
            await asyncio.to_thread(self._save, dict(rows))
        finally:
            context.record(Progress(task, finished=True))
        if skipped := [path for path in new if path not in rows]:
            files = counted(len(skipped), "file")
            context.note("folder_search", f"Skipped {files} that cannot be read: {skipped[0]!r}")

    async def _add(
        self,
        rows: dict[str, _Row],
        batch: dict[str, Stamp],
        known: dict[str, NDArray[np.float32]],
        context: Context,
    ) -> None:
        """`known` has vectors by digest, so that a touched, moved or copied file costs nothing."""
        pictures, digests = {}, {}
        for path, stamp in batch.items():
            try:
                digests[path] = digest = await asyncio.to_thread(file_digest, self.folder / path)
                if digest in known:
                    rows[path] = _Row(stamp, digest, known[digest])
                else:
                    pictures[path] = await asyncio.to_thread(_small, self.folder / path)
            except (MediaError, OSError):
                self._unreadable[path] = stamp
        if pictures:
            vectors = await self._embedder.embed(list(pictures.values()), context)
            for path, vector in zip(pictures, vectors, strict=True):
                rows[path] = _Row(batch[path], digests[path], vector)

    def _load(self, width: int) -> dict[str, _Row]:
        for path in (self._file.parent, self._file):  # an index lists the pictures' names
            make_private(path)
        # A damaged archive raises anything from BadZipFile to EOFError.
        with suppress(Exception), self._file.open("rb") as file, np.load(file) as stored:
            vectors = stored["vectors"]
            if stored["version"] == FORMAT_VERSION and vectors.shape[1] == width:
                stamps = map(tuple, stored["stamps"].tolist())
                rows = map(_Row, stamps, stored["digests"].tolist(), vectors)
                return dict(zip(stored["paths"].tolist(), rows, strict=True))
        return {}

    def _save(self, rows: dict[str, _Row]) -> None:
        buffer = io.BytesIO()
        np.savez(
            buffer,
            version=FORMAT_VERSION,
            paths=np.array(list(rows), str),
            stamps=np.array([row.stamp for row in rows.values()], np.int64),
            digests=np.array([row.digest for row in rows.values()], str),
            vectors=np.array([row.vector for row in rows.values()], np.float32),
        )
        with suppress(OSError):  # the search still works, and the next process indexes again
            write_atomically(self._file, buffer.getvalue())


def _stamps(folder: Path) -> dict[str, Stamp]:
    """Hidden files and folders are left out, and links to folders are not followed."""
    stamps: dict[str, Stamp] = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(PICTURE_SUFFIXES) and not name.startswith("."):
                with suppress(OSError):
                    if (path := Path(parent, name)).is_file():
                        status = path.stat()
                        stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
                        stamps[path.relative_to(folder).as_posix()] = stamp
    return stamps


def _small(path: Path) -> PIL.Image:
    with opened(read_bytes(path, MAX_FILE_BYTES, MediaError), str(path)) as file:
        file.draft(None, (2 * SIDE, 2 * SIDE))
        return squared(upright_rgb(file))


def _ranked(rows: dict[str, _Row], query: NDArray[np.float32]) -> list[tuple[str, float]]:
    scores = ((path, float(row.vector @ query)) for path, row in rows.items())
    return sorted(scores, key=lambda pair: (-pair[1], pair[0]))
