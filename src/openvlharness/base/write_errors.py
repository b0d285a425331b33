"""Failed writes, reported with the file's name and the next step."""

from __future__ import annotations

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ADVICE = {
    errno.ENOSPC: "the disk is full; make room, or write to another disk",
    errno.EDQUOT: "the disk quota is used up; make room, or write to another disk",
    errno.EFBIG: "it would pass the file size limit; raise `ulimit -f`, or write to another disk",
    errno.EROFS: "the disk is read-only; choose another place",
}
OTHER_ADVICE = "check that place, or choose another"


@contextmanager
def writing(path: Path, partial: Path | None = None) -> Iterator[None]:
    """Name `path` in an `OSError` that names no file, or only the temporary file `partial`."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or str(error.filename) == str(partial)):
            error.filename, error.filename2 = str(path), None
        raise


def describe_os_error(error: OSError) -> str:
    """One line for the user: the file, the cause and the next step."""
    if advice := ADVICE.get(error.errno or 0):
        unnamed = f"the output, or a temporary file in {tempfile.tempdir or 'TMPDIR'}"
        return f"cannot write {error.filename2 or error.filename or unnamed}: {advice}"
    return f"{error.filename}: {error.strerror}; {OTHER_ADVICE}" if error.filename else str(error)
