"""Reading the files that users name, and writing ours whole or not at all."""

from __future__ import annotations

import io
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO

from openvlharness.base.encoding import EncodingError, detect_encoding
from openvlharness.base.errors import InputError
from openvlharness.base.limits import MAX_SETTINGS_BYTES, MEGABYTE
from openvlharness.base.permissions import (
    PRIVATE_FILE_MODE,
    copy_permissions,
    create_private_folder,
)
from openvlharness.base.write_errors import writing


@contextmanager
def opened(path: Path, error: type[InputError] = InputError) -> Iterator[BinaryIO]:
    """The file to read, or an `error` that names it and what is wrong with it."""
    try:
        with path.expanduser().open("rb") as file:
            yield file
    except InputError:
        raise
    except FileNotFoundError:
        raise error(f"{path}: no such file") from None
    except IsADirectoryError:
        raise error(f"{path}: this is a folder; name a file") from None
    except UnicodeDecodeError:
        raise error(f"{path}: this is not a text file; save it as UTF-8") from None
    except (OSError, ValueError, RuntimeError) as cause:
        reason = getattr(cause, "strerror", None) or cause
        raise error(f"{str(path)[:200]}: cannot be read ({reason})") from None


def read_bytes(path: Path, limit: int, error: type[InputError] = InputError) -> bytes:
    """The file's content, or an `error` that names the file and what is wrong with it."""
    with opened(path, error) as file:
        size = os.fstat(file.fileno()).st_size
        # Pipes and devices report no size, so the read itself is capped as well.
        data = b"" if size > limit else file.read((size or limit) + 1)
    if max(size, len(data)) > limit:
        raise error(f"{path}: the file is larger than the limit of {limit // MEGABYTE} MB")
    if not data:
        raise error(f"{path}: the file is empty")
    return data


def read_text(path: Path, error: type[InputError] = InputError) -> str:
    """A file that a person wrote, in whichever encoding their editor chose."""
    data = read_bytes(path, MAX_SETTINGS_BYTES, error)
    try:
        encoding, start = detect_encoding(io.BytesIO(data))
        return data[start:].decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except EncodingError as cause:
        raise error(f"{path}: {cause}") from None
    except UnicodeDecodeError:
        raise error(f"{path}: this is not a text file; save it as UTF-8") from None


@dataclass(frozen=True)
class TextFile:
    """A text file of any size, which is streamed. Its text begins at the byte `start`."""

    path: Path
    encoding: str
    start: int
    error: type[InputError] = InputError

    @classmethod
    def at(cls, path: Path, error: type[InputError] = InputError) -> TextFile:
        with opened(path, error) as file:
            if not file.read(1):
                raise error(f"{path}: the file is empty")
            file.seek(0)
            try:
                return cls(path, *detect_encoding(file), error)
            except EncodingError as cause:
                raise error(f"{path}: {cause}") from None

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Line ends are left as they are, so that `size_of` adds up to places in the file."""
        with opened(self.path, self.error) as file:
            file.seek(self.start)
            with io.TextIOWrapper(file, self.encoding, newline="") as text:
                yield text

    def size_of(self, text: str) -> int:
        if self.encoding == "utf-8" and text.isascii():
            return len(text)
        return len(text.encode(self.encoding))

    def part(self, offset: int, length: int) -> str:
        with opened(self.path, self.error) as file:
            file.seek(offset)
            return file.read(length).decode(self.encoding, "replace")


def check_writable(path: Path) -> None:
    """Refuse a destination before the work that fills it is spent."""
    if path.is_dir():
        raise InputError(f"{path}: this is a folder; name a file to write")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
        raise InputError(f"{path}: cannot be written; choose another place")


def write_atomically(path: Path, data: bytes, *, private: bool = True) -> None:
    with atomic_file(path, private=private) as file:
        file.write(data)


@contextmanager
def atomic_file(path: Path, *, private: bool = True) -> Iterator[BinaryIO]:
    """Replaces `path` in one step, so that an interruption leaves the old file or the new one.

    An existing file keeps its permissions. A new one is for this account only, unless `private` is
    off, as for public downloads that several accounts may share; then the umask decides.
    """
    if path.exists() and not path.is_file():  # a device or pipe must not be replaced
        with writing(path), path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    if private:
        create_private_folder(path.parent)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
    mode = PRIVATE_FILE_MODE if private or path.exists() else 0o666
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        with (
            writing(path, partial),
            open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file,
        ):
            yield file
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            copy_permissions(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_file(name: str | os.PathLike[str]) -> bool:
    """For what a user typed: it may begin with ~, and no name makes this raise."""
    return os.path.isfile(os.path.expanduser(name))  # noqa: PTH111, PTH113
