"""Reading whole files with no language model, for `Reasoner.read` and `ovl read`."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from openvlharness.backends.protocols import PageReader, Transcriber
from openvlharness.base.errors import InputError
from openvlharness.context import Context
from openvlharness.media.decode import PageSelection
from openvlharness.media.document import DocumentPage
from openvlharness.media.folders import list_media_files
from openvlharness.media.image import Image
from openvlharness.media.sound import SpeechTranscript
from openvlharness.media.sources import load_media_source
from openvlharness.media.video import Video
from openvlharness.trajectory.events import ProgressUpdated


async def list_sources(arguments: Iterable[Any], context: Context) -> list[Any]:
    """Flatten lists, and replace each folder by the files under it."""
    sources = []
    for argument in arguments:
        if isinstance(argument, list | tuple):
            sources += await list_sources(argument, context)
        elif isinstance(argument, str | os.PathLike):
            sources += await asyncio.to_thread(_expand_folder, argument, context)
        else:
            sources.append(argument)
    if not sources:
        raise InputError(
            "there is nothing to read; give an image, a PDF, a recording or a folder of them"
        )
    return sources


def _expand_folder(source: str | os.PathLike[str], context: Context) -> list[Any]:
    if not os.path.isdir(os.path.expanduser(source)):  # noqa: PTH111, PTH112  these never raise
        return [source]
    notices: list[str] = []
    paths = [Path(source, name) for name in list_media_files(Path(source), notices)]
    for notice in notices:
        context.degrade("files_skipped", notice)
    return paths


@dataclass(frozen=True)
class FileReader:
    """Reads a file's pages, or hears its speech. Each backend is built when it is first needed."""

    load_page_reader: Callable[[], PageReader]
    load_transcriber: Callable[[], Transcriber]

    async def read(
        self, source: Any, pages: PageSelection, context: Context
    ) -> AsyncIterator[DocumentPage | SpeechTranscript]:
        """Read the pages of one file in order, and record the progress."""
        parts = await load_media_source(source, context.memory.images.cache, pages)
        if isinstance(recording := parts[0], Video):
            if recording.sound is None:
                raise InputError(f"{recording.name}: this video has no sound")
            yield await self.load_transcriber().transcribe(recording.sound, context)
            return
        reader, progress = self.load_page_reader(), ProgressUpdated(f"Reading {recording.file}")
        for done, part in enumerate(part for part in parts if isinstance(part, Image)):
            context.record(replace(progress, done=done, total=len(parts), unit="pages"))
            # The reader keeps a page for as long as the memory that it was read with.
            yield await reader.read_page(part, replace(context, memory=context.memory.empty_copy()))
        context.record(replace(progress, finished=True))
