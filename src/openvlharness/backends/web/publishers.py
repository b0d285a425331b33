"""Putting a picture where a search engine can fetch it, for an hour."""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
import secrets
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from openvlharness.backends.web.hits import ProviderError
from openvlharness.base.download import DownloadError, download
from openvlharness.base.errors import ConfigError
from openvlharness.base.files import write_atomically

LIFETIME_SECONDS = 3600
PROBE_SECONDS = 10.0
COPY_NAME = re.compile(r"[0-9a-f]{64}\.(jpg|png|webp|gif|bmp|tiff)")
FOLDER_NAME = "openvlharness-uploads"
FOLDER_VARIABLE = "IMAGE_UPLOAD_LOCAL_DIR"


class PublishError(ProviderError):
    def __init__(self, message: str, reason: str = "upload_failed") -> None:
        super().__init__(message, reason, "image_host")


class Publisher(Protocol):
    async def publish(self, jpeg: bytes) -> str:
        """An address that anyone can fetch for `LIFETIME_SECONDS`. May raise `PublishError`."""
        ...


def copy_name(jpeg: bytes) -> str:
    return f"{hashlib.sha256(jpeg).hexdigest()}.jpg"


def has_expired(written: float) -> bool:
    return time.time() - written > LIFETIME_SECONDS


async def check_reachable(url: str, jpeg: bytes) -> None:
    """Raise unless `url`, which is under an address that the user configured, gives `jpeg`."""
    try:
        if await download(url, trusted=True, seconds=PROBE_SECONDS) == jpeg:
            return
        cause = "something else is served there"
    except DownloadError as error:
        cause = error.cause
    raise PublishError(
        f"the published picture cannot be fetched ({cause}); "
        "check that the image host or bucket can be reached at its public address",
        "unreachable",
    )


def _own_folder(folder: Path) -> Path:
    """`folder`, or a subfolder if making it private would hide other files from other accounts."""
    with suppress(OSError):
        if folder.lstat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) and not all(
            COPY_NAME.fullmatch(entry.name) for entry in folder.iterdir()
        ):
            return folder / FOLDER_NAME
    return folder


class UploadFolder:
    """The copies that the built-in image host serves. Its methods block."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        usual = Path(tempfile.gettempdir()) / FOLDER_NAME
        self.path = Path(path or os.environ.get(FOLDER_VARIABLE) or usual).expanduser().absolute()
        if path or os.environ.get(FOLDER_VARIABLE):
            self.path = _own_folder(self.path)
        # The host is public, so a name must not follow from the picture alone.
        self._salt = secrets.token_bytes(32)

    def prepare(self) -> None:
        """The usual place is shared by all users, so another one may have got there first."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = self.path.lstat()
            foreign = hasattr(os, "getuid") and status.st_uid != os.getuid()
            if not foreign and stat.S_ISDIR(status.st_mode):
                return self.path.chmod(0o700)
            cause = "it belongs to another user" if foreign else "it is a link"
        except OSError as error:
            cause = error.strerror or str(error)
        raise ConfigError(
            f"{self.path} cannot hold published pictures ({cause}); "
            f"set {FOLDER_VARIABLE} to a folder of your own"
        )

    def write(self, jpeg: bytes) -> str:
        self.prepare()
        self.sweep()
        path = self.path / copy_name(self._salt + jpeg)
        if path.is_symlink():
            path.unlink()
        write_atomically(path, jpeg)
        return path.name

    def read(self, name: str) -> bytes | None:
        """None for anything but a copy that is still alive."""
        with suppress(OSError):
            if COPY_NAME.fullmatch(name) and not self.path.is_symlink():
                status = (self.path / name).lstat()
                if stat.S_ISREG(status.st_mode) and not has_expired(status.st_mtime):
                    return (self.path / name).read_bytes()
        return None

    def sweep(self) -> None:
        for path in self.path.glob("*"):
            with suppress(OSError):  # the host and the publishers all sweep
                if COPY_NAME.fullmatch(path.name) and has_expired(path.lstat().st_mtime):
                    path.unlink()


class LocalPublisher:
    """`public_url` is where the image host for `folder` is reached from the internet."""

    def __init__(self, folder: UploadFolder, public_url: str) -> None:
        self._folder = folder
        self._public_url = public_url

    async def publish(self, jpeg: bytes) -> str:
        try:
            return f"{self._public_url}/{await asyncio.to_thread(self._folder.write, jpeg)}"
        except (OSError, ConfigError) as error:
            raise PublishError(f"the picture could not be published: {error}") from None
