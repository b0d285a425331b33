"""Putting an outcome on disk."""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from openvlharness.base.permissions import PRIVATE_FILE_MODE, create_private_folder
from openvlharness.base.write_errors import writing
from openvlharness.evaluation.store import Store
from openvlharness.evaluation.workers import Outcome


def save(store: Store, outcome: Outcome) -> None:
    """The row itself goes last, so a row that is in the store has all its files."""
    for name, data in outcome.pictures.items():
        if not (path := store.pictures / name).exists():
            partial = path.with_name(f".{threading.get_ident()}.partial")
            write_private(partial, data)
            partial.replace(path)
    for name, data in outcome.files.items():
        # The same photo is in the store already, and a second name for it takes no room.
        twin = next((n for n, picture in outcome.pictures.items() if picture is data), None)
        if twin is None or not _link(store.pictures / twin, store.folder / name):
            write_private(store.folder / name, data)
    store.add(outcome.result, outcome.events)


def write_private(path: Path, data: bytes) -> None:
    try:
        file = _create(path)
    except (FileExistsError, FileNotFoundError):
        create_private_folder(path.parent)
        path.unlink(missing_ok=True)  # it may be a link, whose other name must keep its bytes
        file = _create(path)
    with writing(path), file:
        file.write(data)


def _create(path: Path) -> BinaryIO:
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, PRIVATE_FILE_MODE))


def _link(source: Path, path: Path) -> bool:
    for _ in range(2):
        with suppress(OSError):
            os.link(source, path)
            return True
        create_private_folder(path.parent)
        path.unlink(missing_ok=True)
    return False
