"""Reading whole files with no language model, for `Reasoner.read` and `ovl read`."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from openvlharness.backends.protocols import PageReader
from openvlharness.base.errors import InputError
from openvlharness.context import Context
from openvlharness.media.decode import PageSelection
from openvlharness.media.document import DocumentPage
from openvlharness.media.folders import list_media_files
from openvlharness.media.image import Image
from openvlharness.media.sources import load_media_source
from openvlharness.media.video_file import VIDEO_SUFFIXES
from openvlharness.trajectory.events import ProgressUpdated


async def list_sources(arguments: Iterable[Any], context: Context) -> list[Any]:
    """Flatten lists, and replace each folder by the images and documents under it."""
    sources = []
    for argument in arguments:
        if isinstance(argument, list | tuple):
            sources += await list_sources(argument, context)
        elif isinstance(argument, str | os.PathLike):
            sources += await asyncio.to_thread(_expand_folder, argument, context)
        else:
            sources.append(argument)
    if not sources:
        raise InputError("there is nothing to read; give an image, a PDF or a folder of them")
    return sources


def _expand_folder(source: str | os.PathLike[str], context: Context) -> list[Any]:
    if not os.path.isdir(os.path.expanduser(source)):  # noqa: PTH111, PTH112  these never raise
        return [source]
    notices: list[str] = []
    paths = [Path(source, name) for name in list_media_files(Path(source), notices)]
    videos = [path for path in paths if path.suffix.lower() in VIDEO_SUFFIXES]
    for notice in (*notices, *(f"Skipped {path}: it is a video." for path in videos)):
        context.degrade("files_skipped", notice)
    return [path for path in paths if path not in videos]


async def read_source(
    source: Any, pages: PageSelection, reader: PageReader, context: Context
) -> AsyncIterator[DocumentPage]:
    """Read the pages of one file in order, and record the progress."""
    parts = await load_media_source(source, context.memory.images.cache, pages)
    for done, part in enumerate(parts):
        if not isinstance(part, Image):
            raise InputError(f"{part.name}: this is a video; only images and documents can be read")
        progress = ProgressUpdated(f"Reading {part.file}", done, len(parts), unit="pages")
        context.record(progress)
        # The reader keeps a page for as long as the memory that it was read with.
        yield await reader.read_page(part, replace(context, memory=context.memory.empty_copy()))
    context.record(replace(progress, done=len(parts), finished=True))
