"""Search by picture in a folder of the user's own labelled pictures. It needs no key."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from openvlharness.backends.web.folder.index import FolderIndex
from openvlharness.backends.web.folder.labels import Labels
from openvlharness.backends.web.hits import Hit, labelled
from openvlharness.backends.web.listing import (
    IMAGE_SEARCH_HEADER,
    Entry,
    numbered,
    paragraphs,
    pictures_in,
)
from openvlharness.backends.web.pictures import preview
from openvlharness.backends.web.protocols import Findings
from openvlharness.base.errors import ConfigError, MediaError, UnavailableError
from openvlharness.base.files import read_bytes
from openvlharness.base.limits import MAX_FILE_BYTES
from openvlharness.base.text import counted, well_formed
from openvlharness.context import Context
from openvlharness.media.decode import decode
from openvlharness.media.image import Image
from openvlharness.media.pixels import PixelCache

LISTED = 5
SHOWN = 3
CAUTION = (
    "Similarity is 1 for the same picture. The nearest need not show the same thing, "
    "so compare the pictures before you trust a label."
)


class FolderSearch:
    def __init__(self, index: FolderIndex, table: Path | None = None) -> None:
        self._index = index
        self._table = table

    async def match(self, image: Image, context: Context) -> Findings:
        ranked = await self._index.ranked(await asyncio.to_thread(image.pixels), context)
        if not ranked:
            raise UnavailableError(f"{self._index.folder} holds no picture that can be read")
        try:  # the table is read each time, since it may be edited
            paths = [path for path, _ in ranked]
            labels = await asyncio.to_thread(Labels, self._index.folder, paths, self._table)
        except ConfigError as error:  # not the model's mistake, so it has to show on the answer
            raise UnavailableError(str(error)) from None
        if labels.warning:
            context.note("folder_search", labels.warning)
        cache = context.memory.images.cache
        entries = await asyncio.to_thread(self._entries, ranked[:LISTED], labels, cache)
        scope = f"The nearest of {counted(len(ranked), 'picture')} in the user's own collection."
        text = paragraphs(IMAGE_SEARCH_HEADER, scope, *numbered(entries), CAUTION)
        return Findings(text, pictures_in(entries))

    def _entries(
        self, ranked: Sequence[tuple[str, float]], labels: Labels, cache: PixelCache
    ) -> list[Entry]:
        entries = []
        for rank, (path, similarity) in enumerate(ranked):
            label, picture = labels.of(path), None
            if rank < SHOWN:
                with suppress(MediaError):  # it may have gone since it was indexed
                    data = read_bytes(self._index.folder / path, MAX_FILE_BYTES, MediaError)
                    picture = decode(preview(data, path), well_formed(path), cache)
            facts = labelled(similarity=f"{similarity:.2f}", file=path)
            entries.append(Entry(Hit(label.name, details=(*facts, *label.details)), picture))
        return entries
