"""File permissions that keep copies of the user's input from other accounts."""

from __future__ import annotations

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

PRIVATE_FILE_MODE = 0o600
PRIVATE_FOLDER_MODE = 0o700


def create_private_folder(path: Path) -> None:
    """Create `path` and its missing parents for this account only. What exists keeps its mode."""
    if not path.parent.exists() and path.parent != path:
        create_private_folder(path.parent)
    path.mkdir(PRIVATE_FOLDER_MODE, exist_ok=True)


def make_private(path: Path) -> None:
    """Remove the group's and others' access to a file or folder that we wrote earlier."""
    with suppress(OSError):  # it is missing, another account's, or on a file system without modes
        if not path.is_symlink():
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~(stat.S_IRWXG | stat.S_IRWXO))


def copy_permissions(source: Path, target: Path) -> None:
    """Give `target` the owner, group, mode and access list of `source`, as far as we may."""
    wanted = source.stat()
    if hasattr(os, "chown"):
        with suppress(OSError):  # only root may give a file away
            os.chown(target, wanted.st_uid if os.geteuid() == 0 else -1, wanted.st_gid)
    with suppress(OSError):  # a file system without modes
        shutil.copystat(source, target)
        os.utime(target)
        if target.stat().st_gid != wanted.st_gid:  # the group's rights were meant for another group
            target.chmod(stat.S_IMODE(wanted.st_mode) & ~stat.S_IRWXG)
