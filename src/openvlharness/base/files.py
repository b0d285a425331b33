"""File I/O: reading users' files with clear errors, private atomic writes, and a JSONL journal."""

from __future__ import annotations

import errno
import io
import os
import secrets
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import orjson

from openvlharness.base.encoding import EncodingError, detect_encoding
from openvlharness.base.errors import MAX_SETTINGS_BYTES, MEGABYTE, InputError
from openvlharness.base.text import parse_json

PRIVATE_FILE_MODE = 0o600
PRIVATE_FOLDER_MODE = 0o700
WRITE_ERROR_HINTS = {
    errno.ENOSPC: "the disk is full; make room, or write to another disk",
    errno.EDQUOT: "the disk quota is used up; make room, or write to another disk",
    errno.EFBIG: "it would pass the file size limit; raise `ulimit -f`, or write to another disk",
    errno.EROFS: "the disk is read-only; choose another place",
}
DEFAULT_WRITE_ERROR_HINT = "check that place, or choose another"


def create_private_folder(path: Path) -> None:
    """Create a directory and its missing parents with mode 0700. Existing ones are unchanged."""
    if not path.parent.exists() and path.parent != path:
        create_private_folder(path.parent)
    path.mkdir(PRIVATE_FOLDER_MODE, exist_ok=True)


def make_private(path: Path) -> None:
    """Remove group and other permissions from a file or directory, ignoring any failure."""
    with suppress(OSError):  # it is missing, another account's, or on a file system without modes
        if not path.is_symlink():
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~(stat.S_IRWXG | stat.S_IRWXO))


def copy_permissions(source: Path, target: Path) -> None:
    """Copy the owner, group, mode and ACL from one file to another, as far as permitted."""
    original = source.stat()
    if hasattr(os, "chown"):
        with suppress(OSError):  # only root may change a file's owner
            os.chown(target, original.st_uid if os.geteuid() == 0 else -1, original.st_gid)
    with suppress(OSError):  # a file system without modes
        shutil.copystat(source, target)
        os.utime(target)
        if target.stat().st_gid != original.st_gid:  # the group bits were meant for another group
            target.chmod(stat.S_IMODE(original.st_mode) & ~stat.S_IRWXG)


@contextmanager
def write_errors_naming(path: Path, partial: Path | None = None) -> Iterator[None]:
    """Context manager that sets `path` as the file name of an `OSError` from a write.

    It applies to errors that name no file, or only the temporary file `partial`.
    """
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or str(error.filename) == str(partial)):
            error.filename, error.filename2 = str(path), None
        raise


def describe_os_error(error: OSError) -> str:
    """Format an `OSError` as one line for the user, with the file, the cause and the fix."""
    if hint := WRITE_ERROR_HINTS.get(error.errno or 0):
        unknown_file = f"the output, or a temporary file in {tempfile.tempdir or 'TMPDIR'}"
        return f"cannot write {error.filename2 or error.filename or unknown_file}: {hint}"
    if error.filename:
        return f"{error.filename}: {error.strerror}; {DEFAULT_WRITE_ERROR_HINT}"
    return str(error)


@contextmanager
def open_input_file(path: Path, error: type[InputError] = InputError) -> Iterator[BinaryIO]:
    """Open a user's file in binary mode, turning any read failure into a one-line `error`."""
    try:
        with path.expanduser().open("rb") as file:
            yield file
    except InputError:
        raise
    except FileNotFoundError:
        raise error(f"{path}: no such file") from None
    except IsADirectoryError:
        raise error(f"{path}: this is a directory; name a file") from None
    except UnicodeDecodeError:
        raise error(f"{path}: this is not a text file; save it as UTF-8") from None
    except (OSError, ValueError, RuntimeError) as cause:
        reason = getattr(cause, "strerror", None) or cause
        raise error(f"{str(path)[:200]}: cannot be read ({reason})") from None


def read_bytes(path: Path, limit: int, error: type[InputError] = InputError) -> bytes:
    """Read a user's whole file. Raises `error` if it is unreadable, empty or over `limit` bytes."""
    with open_input_file(path, error) as file:
        size = os.fstat(file.fileno()).st_size
        # Pipes and devices report no size, so the read itself is capped as well.
        data = b"" if size > limit else file.read((size or limit) + 1)
    if max(size, len(data)) > limit:
        raise error(f"{path}: the file is larger than the limit of {limit // MEGABYTE} MB")
    if not data:
        raise error(f"{path}: the file is empty")
    return data


def read_text(path: Path, error: type[InputError] = InputError) -> str:
    """Read a small user-written text file, detecting its encoding and normalizing newlines."""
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
    """A text file with a detected encoding, to be streamed rather than loaded whole."""

    path: Path
    encoding: str
    start: int
    """The byte offset of the text, after any byte-order mark."""
    error: type[InputError] = InputError
    """The exception type to raise if the file cannot be read."""

    @classmethod
    def from_path(cls, path: Path, error: type[InputError] = InputError) -> TextFile:
        with open_input_file(path, error) as file:
            if not file.read(1):
                raise error(f"{path}: the file is empty")
            file.seek(0)
            try:
                return cls(path, *detect_encoding(file), error)
            except EncodingError as cause:
                raise error(f"{path}: {cause}") from None

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Open the file without newline translation, so that `byte_length` gives true offsets."""
        with open_input_file(self.path, self.error) as file:
            file.seek(self.start)
            with io.TextIOWrapper(file, self.encoding, newline="") as text:
                yield text

    def byte_length(self, text: str) -> int:
        if self.encoding == "utf-8" and text.isascii():
            return len(text)
        return len(text.encode(self.encoding))

    def read_range(self, offset: int, length: int) -> str:
        with open_input_file(self.path, self.error) as file:
            file.seek(offset)
            return file.read(length).decode(self.encoding, "replace")


def check_writable(path: Path) -> None:
    """Raise `InputError` if an output path is not writable. Call it before expensive work."""
    if path.is_dir():
        raise InputError(f"{path}: this is a directory; name a file to write")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
        raise InputError(f"{path}: cannot be written; choose another place")


def write_atomically(path: Path, data: bytes, *, private: bool = True) -> None:
    with atomic_file(path, private=private) as file:
        file.write(data)


@contextmanager
def atomic_file(path: Path, *, private: bool = True) -> Iterator[BinaryIO]:
    """Open a file for an atomic write: an interruption leaves either the old or the new content.

    An existing file keeps its permissions. A new file gets mode 0600, unless `private` is false, as
    for public downloads that several accounts may share; then the umask applies.
    """
    if path.exists() and not path.is_file():  # a device or pipe must not be replaced
        with write_errors_naming(path), path.open("wb") as file:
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
            write_errors_naming(path, partial),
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
    """Return whether a user-typed path is an existing file. Expands `~`, and never raises."""
    return os.path.isfile(os.path.expanduser(name))  # noqa: PTH111, PTH113


LineSpan = tuple[int, int]
"""The byte offset and length of a line in a file."""


class Journal:
    """An append-only, crash-safe JSON Lines file.

    Any number of processes may read it. Only one process may append, from any of its threads.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: int | None = None
        self._lock = threading.Lock()

    def lines(self, start: int = 0) -> Iterator[tuple[LineSpan, Any]]:
        """Yield each record and its span from byte `start`, skipping partial or corrupt lines."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(start)
            for line in file:
                try:
                    value = parse_json(line) if line.endswith(b"\n") else None
                except orjson.JSONDecodeError:
                    value = None
                if isinstance(value, dict):
                    yield (start, len(line)), value
                start += len(line)

    def read(self, span: LineSpan) -> bytes:
        with self.path.open("rb", buffering=0) as file:
            file.seek(span[0])
            return file.read(span[1])

    def append(self, line: bytes, *, durable: bool = True) -> LineSpan:
        """Append one line of JSON and return its span. If `durable`, fsync before returning."""
        data = memoryview(line + b"\n")
        with self._lock, write_errors_naming(self.path):
            file = self._file = self._open() if self._file is None else self._file
            start, written = os.lseek(file, 0, os.SEEK_END), 0
            try:
                while written < len(data):
                    written += os.write(file, data[written:])
            except OSError:
                os.ftruncate(file, start)
                raise
        if durable:
            with write_errors_naming(self.path):
                os.fsync(file)
        return start, len(data)

    def close(self) -> None:
        with self._lock:
            if self._file is not None:
                os.close(self._file)
                self._file = None

    def _open(self) -> int:
        """Open the file for appending, and truncate any partial last line left by a crash."""
        create_private_folder(self.path.parent)
        flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)
        file = os.open(self.path, flags, PRIVATE_FILE_MODE)
        end = os.lseek(file, 0, os.SEEK_END)
        while end:
            start = os.lseek(file, max(0, end - 65536), os.SEEK_SET)
            complete = os.read(file, end - start).rfind(b"\n") + 1
            end = start + complete
            if complete:
                break
        os.ftruncate(file, end)
        return file


@cache
def load_prompt(package: str | None, name: str) -> str:
    """Load the prompt file `prompts/<name>.txt` that ships inside `package`."""
    assert package is not None
    return (resources.files(package) / "prompts" / f"{name}.txt").read_text("utf-8").strip()


def load_packaged_yaml(package: str | None, name: str) -> Any:
    """Load a YAML data file that ships inside `package`."""
    import yaml

    assert package is not None
    text = (resources.files(package) / name).read_text("utf-8")
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
