"""From what a caller passes to a `Question`, with every file read before any model is called."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from openvlharness.agents.question import Question, QuestionPart
from openvlharness.base.errors import InputError
from openvlharness.base.limits import MAX_IMAGES
from openvlharness.base.text import one_line
from openvlharness.media.pages import Pages
from openvlharness.media.pixels import PixelCache
from openvlharness.media.sources import is_data_url, load, load_any, load_video, names_media
from openvlharness.media.video.clip import Video


@dataclass(frozen=True)
class Item:
    kind: Literal["text", "media", "system"]
    value: Any
    is_video: bool = False  # as declared; other media may turn out to be one


def asked_items(arguments: Sequence[object]) -> list[Item]:
    """`ask`'s arguments: pictures and videos, or lists of them, and last the question."""
    *media, question = arguments or [None]
    if not isinstance(question, str) or not question.strip():
        raise InputError("the question is missing; it comes last, after any pictures")
    if names_media(question) or ("." in question and os.path.isfile(question)):  # noqa: PTH113
        raise InputError(f"{one_line(question, 80)} is a file; put a question after it")
    sources = (s for item in media for s in (item if isinstance(item, list | tuple) else [item]))
    return [*(Item("media", source) for source in sources), Item("text", question)]


def message_items(message: object) -> list[Item]:
    """`generate`'s message: a string, an item, or a list of either."""
    given = message if isinstance(message, list | tuple) else [message]
    # Beside a question, "my cat.jpg" is a file even if it is missing. Alone, it may be prose.
    has_question = any(isinstance(s, str) and not names_media(s, spaces=True) for s in given)
    items = [_item(item, has_question) for item in given]
    if not any(
        item.kind == "media" or (item.kind == "text" and item.value.strip()) for item in items
    ):
        raise InputError("the message is empty; give some text or an image")
    return items


async def question_from(items: Sequence[Item], cache: PixelCache, pages: Pages = None) -> Question:
    parts: list[QuestionPart] = []
    at_least = sum(item.kind == "media" for item in items)  # a document adds its further pages
    if at_least <= MAX_IMAGES and len(items) > 2 * MAX_IMAGES:
        raise InputError(f"a message may have at most {2 * MAX_IMAGES:,} items")
    for item in items:
        _check_count(at_least)
        if item.is_video:
            parts.append(await _video(item.value, cache))
        elif item.kind == "media":
            parts += (loaded := await load_any(item.value, cache, pages))
            at_least += len(loaded) - 1
        elif item.kind == "text":
            parts.append(item.value)
    _check_count(at_least)
    question = Question(
        tuple(parts), system="\n\n".join(item.value for item in items if item.kind == "system")
    )
    if pages is not None and not any(image.origin.page for image in question.images):
        raise InputError(
            "pages were chosen, but there is no PDF or multi-page TIFF to take them from"
        )
    return question


def _check_count(pictures: int) -> None:
    if pictures > MAX_IMAGES:
        raise InputError(f"a question may have at most {MAX_IMAGES:,} images and pages")


@dataclass(frozen=True)
class _Frames:
    pictures: Sequence[Any]
    fps: float | None


async def _video(source: Any, cache: PixelCache) -> Video:
    if not isinstance(source, _Frames):
        return await load_video(source, cache)
    pictures = [
        picture if _is_path(picture) else (await load(picture, cache))[0]
        for picture in source.pictures
    ]
    video = Video.from_frames("video", pictures, fps=source.fps, cache=cache)
    await asyncio.to_thread(lambda: (video.id, video.size))  # a missing file fails now
    return video


def _is_path(source: object) -> bool:
    if isinstance(source, str):
        return not (is_data_url(source) or "://" in source)
    return isinstance(source, os.PathLike)


def _item(item: object, has_question: bool) -> Item:
    if isinstance(item, str):
        return Item("media" if names_media(item, spaces=has_question) else "text", item)
    if not isinstance(item, Mapping):
        raise InputError(f"a message holds strings or dictionaries, not {type(item).__name__}")
    kind, value, is_system = item.get("type"), item.get("value"), item.get("role") == "system"
    if kind == "image" and value is not None and not is_system:
        return Item("media", value)
    fps = item.get("fps")
    if kind == "video" and value is not None and not is_system:
        if not isinstance(value, list | tuple):
            return Item("media", value, is_video=True)
        if isinstance(fps, bool) or not isinstance(fps, int | float | None):
            raise InputError(f"a video's fps is a number, not {one_line(repr(fps), 40)}")
        return Item("media", _Frames(value, fps), is_video=True)
    if kind == "text" and isinstance(value, str):
        return Item("system" if is_system else "text", value)
    raise InputError(
        f"cannot read the item {one_line(repr(dict(item)), 80)}; write "
        "{'type': 'text', 'value': TEXT} or {'type': 'image' or 'video', 'value': PATH_OR_URL}"
    )
