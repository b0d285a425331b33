"""Content hashes of the files behind a row's question, used to detect stale results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from openvlharness.agents.types import Question
from openvlharness.base.digests import file_digest, folder_digest
from openvlharness.base.errors import MEGABYTE
from openvlharness.base.files import is_file
from openvlharness.base.text import Json, replace_surrogates
from openvlharness.evaluation.store import InputFile, ResultStore, RowResult
from openvlharness.media.image import Image, ImageOrigin, content_id
from openvlharness.media.video import Video
from openvlharness.trajectory.events import ImageAdded, events_of_type


def hash_files(paths: Iterable[Path]) -> list[InputFile]:
    """Hash each file or folder of frames. The digest is empty if the path cannot be read."""
    return [InputFile(replace_surrogates(str(path)), _digest(path)) for path in paths]


def question_files(question: Question) -> list[Path]:
    """The paths of the files that a question's images and videos were loaded from. Blocking."""
    paths: list[Path] = []
    for part in (*(part for turn in question.earlier for part in turn.parts), *question.parts):
        if isinstance(part, Image):
            paths += _named_file(part.name, part.original.origin)
        elif isinstance(part, Video):
            paths += _as_folder(part.frame_source.files)
    return list(dict.fromkeys(paths))


def media_ids(question: Question) -> list[str]:
    """The content hashes that identify a question's images and videos."""
    return [part.id for part in question.parts if isinstance(part, Image | Video)]


def files_if_unchanged(
    result: RowResult, paths: Sequence[Path] | None, store: ResultStore
) -> list[InputFile] | None:
    """Check a stored result's input files. Returns their records, or None if any has changed.

    `paths` are the row's current files, if its benchmark can list them. Otherwise the recorded
    paths are hashed again, and a missing file does not count as a change, because the data may have
    been moved. Blocking.
    """
    if result.files is None:
        current = hash_files(_files_in_trajectory(result, store) if paths is None else paths)
        return current if _match_image_ids(current, result, store) else None
    if paths is None:
        current = hash_files(Path(file.path) for file in result.files)
        pairs = zip(current, result.files, strict=True)
        return result.files if all(new.digest in ("", old.digest) for new, old in pairs) else None
    return result.files if file_digests(hash_files(paths)) == file_digests(result.files) else None


def file_digests(files: Iterable[InputFile]) -> list[str]:
    return [file.digest for file in files]


def _digest(path: Path) -> str:
    with suppress(OSError, ValueError, RuntimeError):
        path = path.expanduser()
        return folder_digest(path) if path.is_dir() else file_digest(path)
    return ""


def _named_file(name: str, origin: ImageOrigin) -> list[Path]:
    """The file that an image with this name was loaded from, or an empty list if there is none."""
    name = name.removesuffix(f", page {origin.page}")
    return [Path(name).expanduser().absolute()] if is_file(name) else []


def _as_folder(frames: Sequence[Path]) -> Sequence[Path]:
    """Replace the paths of a video's frames by their folder, if they are most of its files.

    A video can have thousands of frames, and each path would be stored with the row.
    """
    folders = {frame.absolute().parent for frame in frames}
    with suppress(OSError):
        if len(frames) > 1 and len(folders) == 1:
            (folder,) = folders
            if 2 * len(frames) > sum(1 for _ in folder.iterdir()):
                return [folder]
    return frames


def _files_in_trajectory(result: RowResult, store: ResultStore) -> list[Path]:
    """The input files of a result from version 0.1.0, recovered from its trajectory."""
    added = events_of_type(store.trajectory(result), ImageAdded) if result.pictures else []
    inputs = [event for event in added if event.image in result.pictures]
    return list(dict.fromkeys(path for e in inputs for path in _named_file(e.name, e.origin)))


def _match_image_ids(files: Sequence[InputFile], result: RowResult, store: ResultStore) -> bool:
    """Whether a result from version 0.1.0 was computed from these files, in this order.

    That version recorded no files, but its image ids were derived from the files' digests.
    """
    video = store.about["identity"]["configuration"].get("video", {})
    position = 0
    for file in files:
        later = result.pictures[position:]
        found = next((id for id in _first_image_ids(file, video) if id in later), None)
        if found is None:
            return False
        position += later.index(found)
    return True


def _first_image_ids(file: InputFile, video: Json) -> Iterator[str]:
    """The ids that version 0.1.0 gave a file's first image: as an image, a document or a video."""
    yield file.digest
    yield content_id(file.digest, "page 1")
    yield from _first_frame_ids(file.digest, video)
    path = Path(file.path).expanduser().absolute()
    with suppress(OSError, ValueError), path.open("rb") as data:  # a video of over 8 MB
        status = path.stat()
        version = ascii((path, (status.st_size, status.st_mtime_ns)))
        yield from _first_frame_ids(content_id(data.read(MEGABYTE), version), video)


def _first_frame_ids(video_id: str, video: Json) -> Iterator[str]:
    for short_edge in (None, video.get("short_edge")):
        yield content_id(content_id(video_id, f"short edge {short_edge}"), "frame 0")
