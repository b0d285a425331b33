"""The SQLite database of chats and extractions, and the folder of their files.

It is private to the account, and several processes may use it at once.
"""

from __future__ import annotations

import os
import re
import secrets
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from openvlharness.base.errors import InputError, MediaError
from openvlharness.base.files import PRIVATE_FILE_MODE, create_private_folder
from openvlharness.base.text import Json, one_line, pluralize, replace_surrogates
from openvlharness.evaluation.run_folder import WINDOWS_DEVICE_NAME
from openvlharness.media.image import Image
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.sources import open_media_source, read_head
from openvlharness.media.video import Video
from openvlharness.media.video_file import is_video

STORE_VERSION = 1
UNUSED_FILE_SECONDS = 30 * 24 * 3600  # a draft's attachment is kept this long
MAX_FILE_NAME_BYTES = 200
SCHEMA = """
CREATE TABLE IF NOT EXISTS files (id TEXT PRIMARY KEY, name TEXT, detail TEXT, added REAL);
CREATE TABLE IF NOT EXISTS items (
    id TEXT PRIMARY KEY, kind TEXT, title TEXT, updated REAL, settings TEXT, picture TEXT);
CREATE INDEX IF NOT EXISTS items_by_time ON items (kind, updated);
CREATE TABLE IF NOT EXISTS uses (
    item TEXT REFERENCES items ON DELETE CASCADE, file TEXT REFERENCES files,
    PRIMARY KEY (item, file));
CREATE INDEX IF NOT EXISTS uses_by_file ON uses (file);
CREATE TABLE IF NOT EXISTS turns (
    chat TEXT REFERENCES items ON DELETE CASCADE, number INTEGER, side INTEGER,
    text TEXT, files TEXT, reply TEXT, PRIMARY KEY (chat, number, side));
CREATE TABLE IF NOT EXISTS events (
    chat TEXT REFERENCES items ON DELETE CASCADE, side INTEGER, number INTEGER,
    version INTEGER, event BLOB, PRIMARY KEY (chat, side, number));
CREATE TABLE IF NOT EXISTS extracted (
    extraction TEXT REFERENCES items ON DELETE CASCADE, number INTEGER, file TEXT, name TEXT,
    needs_check INTEGER, result TEXT, corrections TEXT DEFAULT '{}',
    PRIMARY KEY (extraction, number));
"""


class NotStoredError(InputError):
    """A chat, an extraction or a file is not in the store."""


@dataclass(frozen=True)
class StoredFile:
    """The store's copy of an image, a document or a recording."""

    id: str
    name: str
    detail: str
    """Its size, pages or length, in words."""
    path: Path

    def open(self, cache: PixelCache) -> Sequence[Image | Video]:
        """Open its pages or its recording, under the name that the user gave it. It blocks."""
        try:
            return open_media_source(self.path, self.name, cache, None)
        except MediaError as error:
            raise MediaError(str(error).replace(str(self.path), self.name)) from None

    @property
    def is_recording(self) -> bool:
        return is_video(read_head(self.path))

    def as_json(self) -> Json:
        return {"id": self.id, "name": self.name, "detail": self.detail}


class HistoryStore:
    """The database and its folder. An item is a chat or an extraction, and owns what it uses."""

    def __init__(self, folder: Path | None = None) -> None:
        root = os.environ.get("OVL_DATA_DIR") or platformdirs.user_data_path("openvlharness")
        self.folder = (folder or Path(root) / "history").expanduser().absolute()
        create_private_folder(self.folder)
        (path := self.folder / "history.sqlite").touch(PRIVATE_FILE_MODE)
        self._lock = threading.RLock()
        self._database = sqlite3.connect(path, timeout=30, check_same_thread=False)
        self._database.row_factory = sqlite3.Row
        self._database.create_function("casefold", 1, lambda text: (text or "").casefold())
        if (version := self.execute("PRAGMA user_version")[0][0]) > STORE_VERSION:
            raise InputError(f"{path} has format version {version}; upgrade openvlharness")
        for setting in ("journal_mode=WAL", "synchronous=NORMAL", "foreign_keys=1"):
            self.execute(f"PRAGMA {setting}")
        self.execute("PRAGMA secure_delete=1")
        with self.transaction() as database:
            database.executescript(f"{SCHEMA} PRAGMA user_version={STORE_VERSION};")
        old = "SELECT id FROM files WHERE added < ?", time.time() - UNUSED_FILE_SECONDS
        self._delete_unused([row["id"] for row in self.execute(*old)])

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._database:
                yield self._database
        except sqlite3.DatabaseError as error:
            raise InputError(f"cannot use the chats in {self.folder}: {error}") from None

    def execute(self, statement: str, *values: object) -> list[Any]:
        with self.transaction() as database:
            return database.execute(statement, values).fetchall()

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def new_file(self, name: str) -> Iterator[StoredFile]:
        """Yield a file whose path is to be written and then given to `keep_file`."""
        name = one_line(replace_surrogates(name), 200) or "file"
        file = self._file(secrets.token_hex(8), name, "")
        create_private_folder(file.path.parent)
        try:
            yield file
        except BaseException:
            shutil.rmtree(file.path.parent, ignore_errors=True)
            raise

    def keep_file(self, file: StoredFile, cache: PixelCache) -> StoredFile:
        """Check that a new file opens, and record it. It blocks."""
        first, *others = file.open(cache)
        if isinstance(first, Video):
            detail = f"{'video' if first.has_pictures else 'sound'}, {first.duration or 0:.0f} s"
        elif first.origin.page:
            detail = pluralize(1 + len(others), "page")
        else:
            detail = f"{first.width} × {first.height}"
        self.execute("INSERT INTO files VALUES (?,?,?,?)", file.id, file.name, detail, time.time())
        return self._file(file.id, file.name, detail)

    def file(self, id: str) -> StoredFile:
        for row in self.execute("SELECT * FROM files WHERE id = ?", id):
            return self._file(id, row["name"], row["detail"])
        raise NotStoredError("that file is no longer kept; add it again")

    def _file(self, id: str, name: str, detail: str) -> StoredFile:
        # As near to the name as a disk allows, since a copied command shows it to the model.
        on_disk = WINDOWS_DEVICE_NAME.sub(r"_\g<0>", re.sub(r'[\\/:*?"<>|]|\.$', "_", name))
        on_disk = on_disk.encode()[-MAX_FILE_NAME_BYTES:].decode(errors="ignore")
        return StoredFile(id, name, detail, self.folder / "files" / id / on_disk)

    def add_item(self, kind: str, title: str, settings: str) -> str:
        values = secrets.token_hex(6), kind, one_line(title, 200), time.time(), settings
        self.execute("INSERT INTO items VALUES (?,?,?,?,?,NULL)", *values)
        return values[0]

    def item(self, kind: str, id: str) -> sqlite3.Row:
        for row in self.execute("SELECT * FROM items WHERE id = ? AND kind = ?", id, kind):
            return row  # type: ignore[no-any-return]
        raise NotStoredError(f"there is no such {kind}; it may have been deleted")

    def item_folder(self, id: str) -> Path:
        return self.folder / "items" / id

    def use_files(self, id: str, files: Sequence[StoredFile]) -> None:
        with self.transaction() as database:
            pairs = [(id, file.id) for file in files]
            database.executemany("INSERT OR IGNORE INTO uses VALUES (?,?)", pairs)

    def rename(self, id: str, title: str) -> None:
        self.execute("UPDATE items SET title = ? WHERE id = ?", one_line(title, 200), id)

    def delete(self, id: str) -> None:
        """Delete an item with its evidence, and those of its files that no other item uses."""
        files = [row["file"] for row in self.execute("SELECT file FROM uses WHERE item = ?", id)]
        if self.execute("DELETE FROM items WHERE id = ? RETURNING id", id):
            shutil.rmtree(self.item_folder(id), ignore_errors=True)
        self._delete_unused(files)
        self.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # the log still has the text

    def _delete_unused(self, files: Sequence[str]) -> None:
        unused = "id = ?1 AND NOT EXISTS (SELECT 1 FROM uses WHERE file = ?1)"
        for id in files:
            if self.execute(f"DELETE FROM files WHERE {unused} RETURNING id", id):
                shutil.rmtree(self.folder / "files" / id, ignore_errors=True)
