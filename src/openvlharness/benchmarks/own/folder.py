"""A folder of pictures, documents and videos as rows: one for each file."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from openvlharness.base.errors import InputError
from openvlharness.base.text import counted, well_formed
from openvlharness.benchmarks.tables.reader import TableRow
from openvlharness.media.sources import PICTURE_SUFFIXES
from openvlharness.media.video.container import HEAD_BYTES, VIDEO_SUFFIXES, is_video

SUFFIXES = (*PICTURE_SUFFIXES, *VIDEO_SUFFIXES, ".pdf")
# JPEG, PNG, GIF, WebP, TIFF, BMP, HEIF and AVIF, JPEG 2000, PNM, ICO and PDF.
SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0|....ftyp"
    rb"|\0\0\0\x0cjP  |\xffO\xffQ|P[1-6]\s+(?:#|\d+\s+\d)|\0\0\x01\0[^\0]\0|\s*%PDF-",
    re.DOTALL,
)
AUDIO_SUFFIXES = (".m4a", ".m4b", ".mka", ".oga", ".opus", ".wma")  # in a video's container
SYSTEM_FILES = re.compile(r"(?i)\._.*|\.ds_store|__macosx|thumbs\.db|desktop\.ini")
MAX_NAMED = 5


def folder_rows(folder: Path, notices: list[str]) -> list[TableRow]:
    """Subfolders too, but nothing hidden. A row's id is its path, so new files move no others.

    A sentence is added to `notices` that names what is passed over.
    """
    folder = folder.expanduser().absolute()
    names: list[str] = []
    skipped: list[str] = []
    for path, why_not in _walk(folder, folder.resolve(), set()):
        name = well_formed(path.relative_to(folder).as_posix())
        if why_not:
            skipped.append(f"{name} ({why_not})")
        else:
            names.append(name)
    if not names:
        raise InputError(f"{folder}: it holds no pictures, PDFs or videos")
    if skipped:
        more = f" and {len(skipped) - MAX_NAMED:,} more" if len(skipped) > MAX_NAMED else ""
        listed = ", ".join(skipped[:MAX_NAMED])
        notices.append(f"Passed over {counted(len(skipped), 'item')}: {listed}{more}.")
    return [
        TableRow(name, {"index": name, "image": name}, folder=folder, place=name)
        for name in sorted(names, key=_natural)
    ]


def _walk(folder: Path, root: Path, seen: set[Path]) -> Iterator[tuple[Path, str | None]]:
    """Each file, or folder that is not entered, with the reason if it gets no row."""
    seen.add(folder.resolve())
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder}: cannot be read ({error.strerror})") from None
    for path in paths:
        if SYSTEM_FILES.fullmatch(path.name):
            continue
        if path.name.startswith("."):
            yield path, "hidden"
        elif not os.path.isdir(path):  # noqa: PTH112  unlike `Path.is_dir`, it never raises
            yield path, _why_not_media(path)
        elif os.path.isfile(path / "run_manifest.json"):  # noqa: PTH113
            yield path, "a run, with its copies of the input"
        elif path.is_symlink() and _is_covered(path.resolve(), root, seen):
            yield path, "a link to a folder that is read already, or that holds this one"
        elif path.resolve() not in seen:
            yield from _walk(path, root, seen)


def _is_covered(target: Path, root: Path, seen: set[Path]) -> bool:
    return target in seen or target.is_relative_to(root) or root.is_relative_to(target)


def _why_not_media(path: Path) -> str | None:
    """The content decides. A damaged file with a known suffix gets a row, which says so."""
    try:
        if not path.is_file():
            return "a broken link, or no file"
        if path.suffix.lower() in SUFFIXES:
            return None
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
    except OSError:
        return "cannot be read"
    if path.suffix.lower() in AUDIO_SUFFIXES:
        return "sound only"
    is_media = SIGNATURES.match(head) or is_video(head)
    return None if is_media else "not a supported picture, PDF or video"


def _natural(name: str) -> tuple[str, str]:
    """2.jpg comes before 10.jpg."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name
