"""The files that a row's question was read from, and whether they still have that content."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from openvlharness.agents.question import Question
from openvlharness.base.digests import file_digest, folder_digest
from openvlharness.base.files import is_file
from openvlharness.base.limits import MEGABYTE
from openvlharness.base.text import Json, well_formed
from openvlharness.evaluation.results import InputFile, Result
from openvlharness.evaluation.store import Store
from openvlharness.media.image import Image, Origin, content_id
from openvlharness.media.video.clip import Video
from openvlharness.trajectory.events import ImageAdded
from openvlharness.trajectory.record import bodies


def hashed(paths: Iterable[Path]) -> list[InputFile]:
    """Each file or folder of frames with its digest, which is empty if it cannot be read."""
    return [InputFile(well_formed(str(path)), _digest(path)) for path in paths]


def question_files(question: Question) -> list[Path]:
    """The files behind a question's pictures and videos. It blocks."""
    paths: list[Path] = []
    for part in (*(part for turn in question.earlier for part in turn.parts), *question.parts):
        if isinstance(part, Image):
            paths += _named_file(part.name, part.original.origin)
        elif isinstance(part, Video):
            paths += _as_folder(part.footage.files)
    return list(dict.fromkeys(paths))


def media_ids(question: Question) -> list[str]:
    """The ids of a question's pictures and videos, which derive from their content."""
    return [part.id for part in question.parts if isinstance(part, Image | Video)]


def unchanged_files(
    result: Result, paths: Sequence[Path] | None, store: Store
) -> list[InputFile] | None:
    """The result's files as they are now, or None if any has other content. It blocks.

    `paths` are the row's files, if its benchmark can name them. Otherwise those that were recorded
    are checked, and one that is gone is no sign of a change: the data may have been moved.
    """
    if result.files is None:
        now = hashed(_pictured_files(result, store) if paths is None else paths)
        return now if _match_pictures(now, result, store) else None
    if paths is None:
        now = hashed(Path(file.path) for file in result.files)
        pairs = zip(now, result.files, strict=True)
        return result.files if all(new.digest in ("", old.digest) for new, old in pairs) else None
    return result.files if digests(hashed(paths)) == digests(result.files) else None


def digests(files: Iterable[InputFile]) -> list[str]:
    return [file.digest for file in files]


def _digest(path: Path) -> str:
    with suppress(OSError, ValueError, RuntimeError):
        path = path.expanduser()
        return folder_digest(path) if path.is_dir() else file_digest(path)
    return ""


def _named_file(name: str, origin: Origin) -> list[Path]:
    name = name.removesuffix(f", page {origin.page}")
    return [Path(name).expanduser().absolute()] if is_file(name) else []


def _as_folder(frames: Sequence[Path]) -> Sequence[Path]:
    """Frames that make up most of one folder are recorded as that folder: there are thousands."""
    folders = {frame.absolute().parent for frame in frames}
    with suppress(OSError):
        if len(frames) > 1 and len(folders) == 1:
            (folder,) = folders
            if 2 * len(frames) > sum(1 for _ in folder.iterdir()):
                return [folder]
    return frames


# Version 0.1.0 recorded no files, but the ids of a question's pictures derive from their digests.


def _pictured_files(result: Result, store: Store) -> list[Path]:
    added = bodies(store.trajectory(result), ImageAdded) if result.pictures else []
    named = (_named_file(each.name, each.origin) for each in added if each.image in result.pictures)
    return list(dict.fromkeys(path for paths in named for path in paths))


def _match_pictures(files: Sequence[InputFile], result: Result, store: Store) -> bool:
    """Whether each file, in order, gave one of the result's pictures."""
    video = store.about["identity"]["configuration"].get("video", {})
    position = 0
    for file in files:
        later = result.pictures[position:]
        found = next((id for id in _first_picture_ids(file, video) if id in later), None)
        if found is None:
            return False
        position += later.index(found)
    return True


def _first_picture_ids(file: InputFile, video: Json) -> Iterator[str]:
    """The ids that version 0.1.0 gave the file as a picture, as a document, and as a video."""
    yield file.digest
    yield content_id(file.digest, "page 1")
    yield from _first_frame_ids(file.digest, video)
    path = Path(file.path).expanduser().absolute()
    with suppress(OSError, ValueError), path.open("rb") as data:  # a video of over 8 MB
        status = path.stat()
        version = ascii((path, (status.st_size, status.st_mtime_ns)))
        yield from _first_frame_ids(content_id(data.read(MEGABYTE), version), video)


def _first_frame_ids(footage: str, video: Json) -> Iterator[str]:
    for short_edge in (None, video.get("short_edge")):
        yield content_id(content_id(footage, f"short edge {short_edge}"), "frame 0")
