"""Listing the images, documents and videos in a folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from openvlharness.base.errors import InputError
from openvlharness.base.text import escape_surrogates, pluralize
from openvlharness.media.sources import IMAGE_SUFFIXES
from openvlharness.media.video_file import HEAD_BYTES, VIDEO_SUFFIXES, is_video

MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".pdf")
# JPEG, PNG, GIF, WebP, TIFF, BMP, HEIF and AVIF, JPEG 2000, PNM, ICO and PDF.
MEDIA_SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0|....ftyp"
    rb"|\0\0\0\x0cjP  |\xffO\xffQ|P[1-6]\s+(?:#|\d+\s+\d)|\0\0\x01\0[^\0]\0|\s*%PDF-",
    re.DOTALL,
)
SYSTEM_FILES = re.compile(r"(?i)\._.*|\.ds_store|__macosx|thumbs\.db|desktop\.ini")
MAX_SKIPPED_NAMES = 5


def list_media_files(folder: Path, notices: list[str]) -> list[str]:
    """List the relative paths of the media under a folder, recursively and in natural order.

    Skipped files, such as hidden ones, are named in `notices`. A path need not be valid Unicode.
    """
    given, folder = folder, folder.expanduser().absolute()
    names: list[str] = []
    skipped: list[str] = []
    for path, skip_reason in _walk(folder, folder.resolve(), set()):
        name = path.relative_to(folder).as_posix()
        if skip_reason:
            skipped.append(f"{escape_surrogates(name)} ({skip_reason})")
        else:
            names.append(name)
    if not names:
        raise InputError(f"{given}: this directory holds no images, PDFs or videos")
    if skipped:
        listed = ", ".join(skipped[:MAX_SKIPPED_NAMES])
        if len(skipped) > MAX_SKIPPED_NAMES:
            listed += f" and {len(skipped) - MAX_SKIPPED_NAMES:,} more"
        notices.append(f"Skipped {pluralize(len(skipped), 'item')}: {listed}.")
    return sorted(names, key=_natural_sort_key)


def expand_folder(source: object, notices: list[str]) -> list[object]:
    """Return the images and documents under a folder, or any other source as a list of one."""
    if not (isinstance(source, str | os.PathLike) and os.path.isdir(os.path.expanduser(source))):  # noqa: PTH111, PTH112
        return [source]
    paths = [Path(source, name) for name in list_media_files(Path(source), notices)]
    videos = [path for path in paths if path.suffix.lower() in VIDEO_SUFFIXES]
    if len(videos) == len(paths):
        raise InputError(f"{source}: it holds only videos; name those to ask about")
    if videos:
        count = pluralize(len(videos), "video")
        notices.append(f"Skipped {count} in {source}; name one to use it.")
    return [path for path in paths if path not in videos]


def _walk(folder: Path, root: Path, seen: set[Path]) -> Iterator[tuple[Path, str | None]]:
    """Yield each file and each skipped subfolder, with the reason for skipping it or None."""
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
            yield path, _skip_reason(path)
        elif os.path.isfile(path / "run_manifest.json"):  # noqa: PTH113
            yield path, "a run, with its copies of the input"
        elif path.is_symlink() and _is_covered(path.resolve(), root, seen):
            yield path, "a link to a folder that is read already, or that holds this one"
        elif path.resolve() not in seen:
            yield from _walk(path, root, seen)


def _is_covered(target: Path, root: Path, seen: set[Path]) -> bool:
    """Whether following a symbolic link to a folder would repeat files or loop."""
    return target in seen or target.is_relative_to(root) or root.is_relative_to(target)


def _skip_reason(path: Path) -> str | None:
    """Why a file is not usable media, judging by its first bytes, or None if it is.

    A file with a media suffix always gets a row, which then reports any damage.
    """
    try:
        if not path.is_file():
            return "a broken link, or no file"
        if path.suffix.lower() in MEDIA_SUFFIXES:
            return None
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
    except OSError:
        return "cannot be read"
    is_media = MEDIA_SIGNATURES.match(head) or is_video(head)
    return None if is_media else "not a supported image, PDF or video"


def _natural_sort_key(name: str) -> tuple[str, str]:
    """Natural sort key, which puts 2.jpg before 10.jpg."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name
