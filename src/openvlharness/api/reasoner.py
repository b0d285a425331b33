"""The object that `build_agent` returns, and the conversion of its callers' arguments to a
Question.
"""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from openvlharness.agents.output import JsonFormat
from openvlharness.agents.types import Answer, Question, QuestionPart, Solver, SolverLayout
from openvlharness.api.generation import InputItem, to_generate_result
from openvlharness.base.errors import MAX_IMAGES, ConfigError, InputError
from openvlharness.base.text import Json, one_line
from openvlharness.config.schema import Config
from openvlharness.context import Context
from openvlharness.media.decode import PageSelection
from openvlharness.media.image import PixelCache
from openvlharness.media.sources import (
    is_data_url,
    load_images,
    load_media_source,
    load_video,
    looks_like_media,
)
from openvlharness.media.video import Video
from openvlharness.runtime import Runtime
from openvlharness.trajectory.events import Trajectory


def parse_ask_arguments(arguments: Sequence[object]) -> list[InputItem]:
    """`ask`'s arguments: pictures and videos, or lists of them, and last the question."""
    *media, question = arguments or [None]
    if not isinstance(question, str) or not question.strip():
        raise InputError("the question is missing; it comes last, after any pictures")
    if looks_like_media(question) or ("." in question and os.path.isfile(question)):  # noqa: PTH113
        raise InputError(f"{one_line(question, 80)} is a file; put a question after it")
    sources = (s for item in media for s in (item if isinstance(item, list | tuple) else [item]))
    return [*(InputItem("media", source) for source in sources), InputItem("text", question)]


def parse_message(message: object) -> list[InputItem]:
    """`generate`'s message: a string, an item, or a list of either."""
    given = message if isinstance(message, list | tuple) else [message]
    # Beside a question, "my cat.jpg" is a file even if it is missing. Alone, it may be prose.
    has_question = any(
        isinstance(s, str) and not looks_like_media(s, allow_spaces=True) for s in given
    )
    items = [_parse_item(item, has_question) for item in given]
    if not any(
        item.kind == "media" or (item.kind == "text" and item.value.strip()) for item in items
    ):
        raise InputError("the message is empty; give some text or an image")
    return items


async def build_question(
    items: Sequence[InputItem], cache: PixelCache, pages: PageSelection = None
) -> Question:
    parts: list[QuestionPart] = []
    at_least = sum(item.kind == "media" for item in items)  # a document adds its further pages
    if at_least <= MAX_IMAGES and len(items) > 2 * MAX_IMAGES:
        raise InputError(f"a message may have at most {2 * MAX_IMAGES:,} items")
    for item in items:
        _check_image_count(at_least)
        if item.is_video:
            parts.append(await _load_video_item(item.value, cache))
        elif item.kind == "media":
            parts += (loaded := await load_media_source(item.value, cache, pages))
            at_least += len(loaded) - 1
        elif item.kind == "text":
            parts.append(item.value)
    _check_image_count(at_least)
    question = Question(
        tuple(parts), system="\n\n".join(item.value for item in items if item.kind == "system")
    )
    if pages is not None and not any(image.origin.page for image in question.images):
        raise InputError(
            "pages were chosen, but there is no PDF or multi-page TIFF to take them from"
        )
    return question


def _check_image_count(pictures: int) -> None:
    if pictures > MAX_IMAGES:
        raise InputError(f"a question may have at most {MAX_IMAGES:,} images and pages")


@dataclass(frozen=True)
class _FrameList:
    images: Sequence[Any]
    fps: float | None


async def _load_video_item(source: Any, cache: PixelCache) -> Video:
    if not isinstance(source, _FrameList):
        return await load_video(source, cache)
    pictures = [
        picture if _is_path(picture) else (await load_images(picture, cache))[0]
        for picture in source.images
    ]
    video = Video.from_frames("video", pictures, fps=source.fps, cache=cache)
    await asyncio.to_thread(lambda: (video.id, video.size))  # a missing file fails now
    return video


def _is_path(source: object) -> bool:
    if isinstance(source, str):
        return not (is_data_url(source) or "://" in source)
    return isinstance(source, os.PathLike)


def _parse_item(item: object, has_question: bool) -> InputItem:
    if isinstance(item, str):
        return InputItem(
            "media" if looks_like_media(item, allow_spaces=has_question) else "text", item
        )
    if not isinstance(item, Mapping):
        raise InputError(f"a message holds strings or dictionaries, not {type(item).__name__}")
    kind, value, is_system = item.get("type"), item.get("value"), item.get("role") == "system"
    if kind == "image" and value is not None and not is_system:
        return InputItem("media", value)
    fps = item.get("fps")
    if kind == "video" and value is not None and not is_system:
        if not isinstance(value, list | tuple):
            return InputItem("media", value, is_video=True)
        if isinstance(fps, bool) or not isinstance(fps, int | float | None):
            raise InputError(f"a video's fps is a number, not {one_line(repr(fps), 40)}")
        return InputItem("media", _FrameList(value, fps), is_video=True)
    if kind == "text" and isinstance(value, str):
        return InputItem("system" if is_system else "text", value)
    raise InputError(
        f"cannot read the item {one_line(repr(dict(item)), 80)}; write "
        "{'type': 'text', 'value': TEXT} or {'type': 'image' or 'video', 'value': PATH_OR_URL}"
    )


@dataclass(frozen=True)
class BuildRecipe:
    """How a solver was made, so that it can be made again with a benchmark's defaults.

    `extras` name what `wire` adds that `config` cannot say, such as the caller's own tools.
    """

    config: Config
    build: Callable[[Config], Reasoner]
    extras: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False, eq=False)
class Reasoner:
    """Made by `build_agent`. Safe to call from many threads, and from inside an event loop."""

    runtime: Runtime
    _solver: Solver
    new_context: Callable[[], Context]
    recipe: BuildRecipe
    _owns_runtime: bool = True
    tools_off: Mapping[str, str] = field(default_factory=dict)
    """The tools that would be on by default but cannot run here, each with the reason."""
    warnings: tuple[str, ...] = ()
    """What is doubtful in the set-up, for a run to say once."""

    def ask(
        self,
        *media_then_question: Any,
        question: str | None = None,
        output: Any = None,
        pages: PageSelection = None,
        trajectory: Trajectory | None = None,
    ) -> Answer:
        """Answer `question`, or else the last argument, about the pictures and documents.

        `output` is a pydantic type or a JSON Schema for `Answer.value`. `pages` chooses from
        documents. Pass a `trajectory` to follow the steps as they happen.
        """
        return self.runtime.run(
            self.aask(
                *media_then_question,
                question=question,
                output=output,
                pages=pages,
                trajectory=trajectory,
            )
        )

    async def aask(
        self,
        *media_then_question: Any,
        question: str | None = None,
        output: Any = None,
        pages: PageSelection = None,
        trajectory: Trajectory | None = None,
    ) -> Answer:
        """`ask`, to be awaited."""
        answer_format = None if output is None else JsonFormat(output)
        arguments = media_then_question if question is None else (*media_then_question, question)
        asked = await build_question(
            parse_ask_arguments(arguments), self.runtime.pixel_cache, pages
        )
        context = self.new_context()
        if trajectory is not None:
            context = replace(context, trajectory=trajectory)
        return await self.solve(replace(asked, format=answer_format), context)

    def generate(self, message: Any, *, dataset: Any = None, task_id: Any = None) -> Json:
        """OpenVLHarness's call, with its result dictionary. It ignores `dataset`, and so do we."""
        return self.runtime.run(self.agenerate(message, task_id=task_id))

    async def agenerate(self, message: Any, *, dataset: Any = None, task_id: Any = None) -> Json:
        """`generate`, to be awaited."""
        items = parse_message(message)
        question = await build_question(items, self.runtime.pixel_cache)
        question = replace(question, id=None if task_id is None else str(task_id))
        return await asyncio.to_thread(
            to_generate_result, await self.solve(question), items, question.id
        )

    async def solve(self, question: Question, context: Context | None = None) -> Answer:
        context = context or self.new_context()
        if self.recipe.config.agent.paired_sampling_seed and question.id is not None:
            context = replace(context, seed=_paired_seed(question.id))
        return await self.runtime.arun(self._solver.solve(question, context))

    async def layout(self, context: Context | None = None) -> SolverLayout:
        return await self.runtime.arun(self._solver.layout(context))

    def variant(
        self, *, prompts: Mapping[str, str] | None = None, off: Collection[str] = ()
    ) -> Self:
        solver = self._solver.variant(prompts=prompts, off=off)
        recipe = BuildRecipe(
            self.recipe.config,
            lambda config: self.recipe.build(config).variant(prompts=prompts, off=off),
            (
                *self.recipe.extras,
                *(f"a prompt for {role}" for role in sorted(prompts or ())),
                *(f"{member} switched off" for member in sorted(off)),
            ),
        )
        return replace(self, _solver=solver, recipe=recipe, _owns_runtime=False)

    def close(self) -> None:
        """Release connections, weights and processes, unless the runtime was lent to this agent."""
        if self._owns_runtime:
            self.runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _paired_seed(task_id: str) -> int:
    """The published rule, by which two configurations sample a row alike."""
    sample = os.environ.get("HARNESS_SEARCH_SAMPLE_INDEX", "").strip() or "0"
    if not sample.isdecimal():
        raise ConfigError("HARNESS_SEARCH_SAMPLE_INDEX must be a whole number")
    digest = hashlib.md5(task_id.encode(errors="replace"), usedforsecurity=False).hexdigest()
    return (int(digest[:8], 16) % 10**9 + 1000003 * int(sample)) % (2 * 10**9)
