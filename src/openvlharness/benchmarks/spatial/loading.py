"""Downloading a spatial benchmark's files on demand, loading its rows and building questions."""

from __future__ import annotations

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain, count, product
from pathlib import Path, PurePosixPath

from openvlharness.base.errors import InputError, MediaError, UnavailableError
from openvlharness.base.numerals import parse_finite_float
from openvlharness.base.text import one_line
from openvlharness.benchmarks.benchmark import BenchmarkResources
from openvlharness.benchmarks.questions import (
    QuestionParts,
    format_options,
    image_offsets,
    interleave_images,
    load_cell_media,
)
from openvlharness.benchmarks.rows import Row, parse_list_cell, require_text
from openvlharness.benchmarks.spatial.answers import AnswerType, LetterAnswer
from openvlharness.benchmarks.spatial.dataset import (
    SpatialEntry,
    add_derived_cells,
    expand_template,
    options_from_columns,
    template_columns,
)
from openvlharness.benchmarks.tables import read_table
from openvlharness.hub.client import NotOnHubError
from openvlharness.hub.datasets import DatasetRepo
from openvlharness.hub.files import safe_join
from openvlharness.media.image import Image
from openvlharness.media.sources import load_images, load_video
from openvlharness.media.video import Video

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")
MAX_ARCHIVE_DEPTH = 3

TablesByPart = dict[str, list[Path]]

FRAME_REFERENCE = re.compile(
    r"\bframe ([0-9]{1,6})(?: (?:and|to) frame ([0-9]{1,6}))? of ([0-9]{1,6})", re.I
)


class DatasetFiles:
    """Finds a dataset's files on disk, downloading them or their archives on demand.

    A file may be one directory deeper than its name says, since archives often have a top-level
    directory.
    """

    def __init__(self, entry: SpatialEntry, resources: BenchmarkResources) -> None:
        self.folder = resources.folder / entry.folder
        self._repo = DatasetRepo(entry.repo, self.folder, resources.report)

    async def require(self, names: Sequence[str]) -> list[Path]:
        """The local paths of the named files. Raises `MediaError` if one cannot be found."""
        found = await self.find(names)
        if missing := [name for name in names if name not in found]:
            raise MediaError(
                f"the dataset {self._repo.name} has no {one_line(missing[0], 200)}; "
                f"put it in {self.folder}"
            )
        return [found[name] for name in names]

    async def fetch_matching(self, patterns: Sequence[str]) -> dict[str, Path]:
        names = await self._repo.glob(*patterns)
        return dict(zip(names, await self._repo.fetch(names), strict=True))

    async def find(self, names: Sequence[str]) -> dict[str, Path]:
        """The local paths of those named files that exist, by name.

        Tries the disk, then local archives, then single downloads, then remote archives, and stops
        once all are found.
        """
        found: dict[str, Path] = {}

        async def missing() -> list[str]:
            found.update(await asyncio.to_thread(self._on_disk, set(names) - set(found)))
            return [name for name in names if name not in found]

        async def unpack(archives: Iterable[str]) -> None:
            for archive in _rank_archives(archives, names[0]):
                if wanted := [safe_join(self.folder, name) for name in await missing()]:
                    await self._repo.extract(archive, wanted=wanted)

        if await missing():
            await unpack(await asyncio.to_thread(self._local_archives))
        if absent := await missing():
            listed = await self._listing()
            repo_paths = {path.partition("/")[2]: path for path in listed} | {p: p for p in listed}
            await self._repo.fetch([repo_paths[name] for name in absent if name in repo_paths])
            await unpack(filter(_is_archive, listed))
            await missing()
        return found

    async def _listing(self) -> list[str]:
        """The repository's file names. Empty if the Hub is unreachable but a local copy exists."""
        try:
            return list(await self._repo.list_files())
        except UnavailableError:
            if await asyncio.to_thread(self._entries):
                return []
            raise

    def _on_disk(self, names: set[str]) -> dict[str, Path]:
        found = {name: path for name in names if (path := safe_join(self.folder, name)).is_file()}
        if deeper := names - set(found):
            for wrapper in self._entries():
                found |= {n: path for n in deeper if (path := safe_join(wrapper, n)).is_file()}
        return found

    def _entries(self) -> list[Path]:
        return sorted(self.folder.glob("[!.]*"))

    def _local_archives(self) -> list[str]:
        depths = ("/".join(["[!.]*"] * depth) for depth in range(1, MAX_ARCHIVE_DEPTH + 1))
        patterns = (depth + suffix for depth, suffix in product(depths, ARCHIVE_SUFFIXES))
        paths = chain.from_iterable(map(self.folder.glob, patterns))
        return [path.relative_to(self.folder).as_posix() for path in paths]


def _is_archive(path: str) -> bool:
    return path.endswith(ARCHIVE_SUFFIXES) and path.count("/") < MAX_ARCHIVE_DEPTH


def _rank_archives(archives: Iterable[str], name: str) -> list[str]:
    """Sort archives by how likely they hold a file: `scannet.zip` first for `scannet/a.mp4`."""
    folders = {part.lower() for part in PurePosixPath(name).parent.parts}

    def is_unlikely(archive: str) -> bool:
        return PurePosixPath(archive).name.partition(".")[0].lower() not in folders

    return sorted(archives, key=lambda archive: (is_unlikely(archive), archive))


async def load_spatial_rows(
    entry: SpatialEntry, files: DatasetFiles
) -> tuple[list[Row], list[str]]:
    """Load a spatial benchmark's rows, and notices for the user about any missing tables."""
    tables, notices = await _find_tables(entry.table, entry, files), []
    if not tables and (fallback := entry.fallback_table):
        tables = await _find_tables(fallback, entry, files)
        notices.append(f"{files.folder} has no {entry.table}, so {fallback} is read.")
    if not tables:
        wanted = entry.table.format_map({entry.part: entry.parts[0]})
        raise NotOnHubError(f"the dataset {entry.repo} has no {wanted}; put it in {files.folder}")
    if absent := [part for part in entry.parts if part not in tables]:
        notices.append(f"{files.folder} lacks {', '.join(absent)}, so the score is partial.")
    if not (rows := await asyncio.to_thread(list, _read_rows(tables, entry))):
        raise InputError(f"{next(iter(tables.values()))[0]}: it has no rows")
    return _share_group_labels(_deduplicate_ids(rows), entry), notices


async def _find_tables(template: str, entry: SpatialEntry, files: DatasetFiles) -> TablesByPart:
    """Find each part's table files, in catalogue order, on which seeded sampling depends."""
    patterns = {part: template.format_map({entry.part: part}) for part in entry.parts}
    found = await (files.fetch_matching if "*" in template else files.find)(list(patterns.values()))
    return {
        part: paths
        for part, pattern in patterns.items()
        if (paths := [path for name, path in found.items() if fnmatchcase(name, pattern)])
    }


def _read_rows(tables: TablesByPart, entry: SpatialEntry) -> Iterator[Row]:
    required = (entry.question, entry.gold[-1])
    lazy_columns = (*entry.embedded, *entry.lazy_columns)
    for part, paths in tables.items():
        rows = chain.from_iterable(
            read_table(path, lazy_columns, required_columns=required, rows_key=entry.rows_key)
            for path in paths
        )
        for position, row in enumerate(rows):
            added = {entry.part: part} if part else {}
            numbered = {"row": position} if "row" in template_columns(entry.id) else {}
            cells = row.cells | added | numbered
            yield add_derived_cells(replace(row, cells=cells), entry, position)


def _deduplicate_ids(rows: Sequence[Row]) -> list[Row]:
    """Make row ids unique by adding the suffixes ~2, ~3 and so on to repeats."""
    seen, distinct = Counter[str](), []
    for row in rows:
        seen[row.id] += 1
        distinct.append(row if seen[row.id] == 1 else replace(row, id=f"{row.id}~{seen[row.id]}"))
    return distinct


def _share_group_labels(rows: list[Row], entry: SpatialEntry) -> list[Row]:
    """Give a group's rows the labels of its last row, so that no filter splits the group."""
    if not (key := entry.grouped_by):
        return rows
    labels = {row.text(key): {name: row.cell(name) for name in entry.columns} for row in rows}
    return [replace(row, cells=row.cells | labels[row.text(key)]) for row in rows]


class SpatialQuestionSource:
    """A spatial benchmark's row, with the means to load its media and word its question."""

    def __init__(
        self, row: Row, entry: SpatialEntry, answer_type: AnswerType, resources: BenchmarkResources
    ) -> None:
        self.row, self.entry, self.answer_type = row, entry, answer_type
        self.files, self.cache = DatasetFiles(entry, resources), resources.runtime.pixel_cache
        self.question = require_text(row, entry.question)

    def with_instructions(self, question: str) -> str:
        """Append the answer instruction and any separately stored options to a question."""
        is_choice = isinstance(self.answer_type, LetterAnswer)
        options = options_from_columns(self.row, self.entry) if is_choice else {}
        after = "\n".join(filter(None, (self.answer_type.instruction, *format_options(options))))
        return f"{question}\n\n{after}" if after else question

    async def images(self) -> list[Image]:
        paths = await self.files.require(self._paths(self.entry.images))
        images = [image for path in paths for image in await load_images(path, self.cache)]
        for column in self.entry.embedded:
            embedded = await load_cell_media(self.row, column, self.cache)
            images += [image for image in embedded if isinstance(image, Image)]
        return images

    async def videos(self) -> list[Video]:
        sources = await self.files.require(self._paths(self.entry.videos))
        return [await load_video(source, self.cache) for source in sources]

    def require_media(self, media: Sequence[Image | Video]) -> Sequence[Image | Video]:
        """Raise `MediaError` if a row has no media, since the answer would be a mere guess."""
        if not media:
            raise MediaError(f"row {self.row.id} names no image or video")
        return media

    def _paths(self, templates: Sequence[str]) -> list[str]:
        return [path for template in templates for path in expand_template(template, self.row)]


def _number_videos(videos: Sequence[Image | Video]) -> QuestionParts:
    """Label several videos "Video 1:", "Video 2:" and so on, as the questions refer to them."""
    if len(videos) == 1 or not isinstance(videos[0], Video):
        return list(videos)
    return [part for n, video in enumerate(videos, 1) for part in (f"Video {n}:", video)]


async def _media_then_text(source: SpatialQuestionSource) -> QuestionParts:
    media = source.require_media(await source.videos() or await source.images())
    return [*_number_videos(media), source.with_instructions(source.question)]


async def _images_at_offsets(source: SpatialQuestionSource) -> QuestionParts:
    row, images = source.row, await source.images()
    source.require_media(images)
    text = source.with_instructions(row.text("question"))
    return interleave_images(text, images, image_offsets(row))


async def _with_frame_numbers(source: SpatialQuestionSource) -> QuestionParts:
    """Build a video question, adding the true index and time of each frame that it mentions.

    The dataset's "frame 3 of 32" means the third of 32 evenly spaced samples.
    """
    videos, notes = await source.videos(), dict[str, None]()
    source.require_media(videos)
    for *numbers, total in FRAME_REFERENCE.findall(source.question):
        for number in (int(n) for n in numbers if n and 1 <= int(n) <= int(total)):
            index = round((number - 1) / max(1, int(total) - 1) * (videos[0].total_frames - 1))
            place = f"the video's frame {index}, at {videos[0].seconds(index):.2f} s"
            notes[f"Frame {number} of {total} is {place}."] = None
    question = "\n".join([source.question, *notes])
    return [*videos, source.with_instructions(question)]


async def _videos_from_frame_lists(source: SpatialQuestionSource) -> QuestionParts:
    """Build a question whose videos are lists of frame files, with numbered reference images."""
    row, videos = source.row, []
    clips = [c if isinstance(c, dict) else {} for c in parse_list_cell(row.cell("video_list"))]
    for number, frames in enumerate(parse_list_cell(row.cell("frames_list"))):
        clip = clips[number] if number < len(clips) else {}
        paths = await source.files.require([f"frames/{name}" for name in parse_list_cell(frames)])
        name = str(clip.get("path") or f"clip {number + 1}")
        fps = parse_finite_float(str(clip.get("base_fps")))
        videos.append(Video.from_frames(name, paths, fps=fps or None, cache=source.cache))
    parts = _number_videos(source.require_media(videos))
    images, question = await source.images(), source.question
    if question.count("<image>") == len(images):
        numbers = count(1)
        question = re.sub("<image>", lambda _: f"[reference image #{next(numbers)}]", question)
    for number, image in enumerate(images, 1):
        parts += [f"[reference image #{number}]:", image]
    return [*parts, source.with_instructions(question)]


# By the `layout` of a catalogue entry.
SPATIAL_LAYOUTS: dict[str, Callable[[SpatialQuestionSource], Awaitable[QuestionParts]]] = {
    "plain": _media_then_text,
    "at_offsets": _images_at_offsets,
    "with_frame_numbers": _with_frame_numbers,
    "frame_lists": _videos_from_frame_lists,
}
