"""The ways in which a row's text, pictures and videos are put together."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import count

from openvlharness.base.errors import MediaError
from openvlharness.benchmarks.rows import Row, required
from openvlharness.benchmarks.spatial.entry import Entry
from openvlharness.benchmarks.spatial.files import Files
from openvlharness.benchmarks.spatial.forms import Form, Letter
from openvlharness.benchmarks.spatial.options import listed_options
from openvlharness.benchmarks.spatial.replies import finite
from openvlharness.benchmarks.spatial.templates import filled
from openvlharness.benchmarks.tables.cells import list_cell
from openvlharness.benchmarks.tables.media import load_media
from openvlharness.benchmarks.visual.asking import Parts, interleaved, offsets_of
from openvlharness.benchmarks.visual.readings import option_lines
from openvlharness.media.image import Image
from openvlharness.media.pixels import PixelCache
from openvlharness.media.sources import load, load_video
from openvlharness.media.video.clip import Video

FRAME = re.compile(r"\bframe ([0-9]{1,6})(?: (?:and|to) frame ([0-9]{1,6}))? of ([0-9]{1,6})", re.I)


@dataclass(frozen=True)
class Asked:
    """A row, with what it takes to put it to a solver."""

    row: Row
    entry: Entry
    form: Form
    files: Files
    cache: PixelCache

    @property
    def question(self) -> str:
        return required(self.row, self.entry.question)

    def worded(self, question: str) -> str:
        options = listed_options(self.row, self.entry) if isinstance(self.form, Letter) else {}
        after = "\n".join(filter(None, (self.form.request, *option_lines(options))))
        return f"{question}\n\n{after}" if after else question

    async def images(self) -> list[Image]:
        sources = await self.files.require(self._paths(self.entry.images))
        images = [image for source in sources for image in await load(source, self.cache)]
        for column in self.entry.embedded:
            embedded = await load_media(self.row, column, self.cache)
            images += [image for image in embedded if isinstance(image, Image)]
        return images

    async def videos(self) -> list[Video]:
        sources = await self.files.require(self._paths(self.entry.videos))
        return [await load_video(source, self.cache) for source in sources]

    def some(self, media: Sequence[Image | Video]) -> Sequence[Image | Video]:
        """Asking without them would pass a guess off as an answer."""
        if not media:
            raise MediaError(f"row {self.row.id} names no picture or video")
        return media

    def _paths(self, templates: Sequence[str]) -> list[str]:
        return [path for template in templates for path in filled(template, self.row)]


def _numbered(videos: Sequence[Image | Video]) -> Parts:
    """Questions about several videos name them by number."""
    if len(videos) == 1 or not isinstance(videos[0], Video):
        return list(videos)
    return [part for n, video in enumerate(videos, 1) for part in (f"Video {n}:", video)]


async def _plain(asked: Asked) -> Parts:
    media = asked.some(await asked.videos() or await asked.images())
    return [*_numbered(media), asked.worded(asked.question)]


async def _at_offsets(asked: Asked) -> Parts:
    row, images = asked.row, await asked.images()
    asked.some(images)
    return interleaved(asked.worded(row.text("question")), images, offsets_of(row))


async def _with_frame_numbers(asked: Asked) -> Parts:
    """A question's "frame 3 of 32" is one of 32 even samples, and not the frame of that index."""
    videos, notes = await asked.videos(), dict[str, None]()
    asked.some(videos)
    for *numbers, total in FRAME.findall(asked.question):
        for number in (int(n) for n in numbers if n and 1 <= int(n) <= int(total)):
            index = round((number - 1) / max(1, int(total) - 1) * (videos[0].total_frames - 1))
            place = f"the video's frame {index}, at {videos[0].seconds(index):.2f} s"
            notes[f"Frame {number} of {total} is {place}."] = None
    question = "\n".join([asked.question, *notes])
    return [*videos, asked.worded(question)]


async def _frame_lists(asked: Asked) -> Parts:
    row, videos = asked.row, []
    clips = [clip if isinstance(clip, dict) else {} for clip in list_cell(row.cell("video_list"))]
    for number, frames in enumerate(list_cell(row.cell("frames_list"))):
        clip = clips[number] if number < len(clips) else {}
        paths = await asked.files.require([f"frames/{name}" for name in list_cell(frames)])
        name, fps = str(clip.get("path") or f"clip {number + 1}"), finite(str(clip.get("base_fps")))
        videos.append(Video.from_frames(name, paths, fps=fps or None, cache=asked.cache))
    parts, images, question = _numbered(asked.some(videos)), await asked.images(), asked.question
    if question.count("<image>") == len(images):
        numbers = count(1)
        question = re.sub("<image>", lambda _: f"[reference image #{next(numbers)}]", question)
    for number, image in enumerate(images, 1):
        parts += [f"[reference image #{number}]:", image]
    return [*parts, asked.worded(question)]


WAYS: dict[str, Callable[[Asked], Awaitable[Parts]]] = {
    "plain": _plain,
    "at_offsets": _at_offsets,
    "with_frame_numbers": _with_frame_numbers,
    "frame_lists": _frame_lists,
}
