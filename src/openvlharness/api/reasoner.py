"""The object that `build_agent` returns, and turning its callers' arguments into a `Question`."""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from openvlharness.agents.output import JsonFormat
from openvlharness.agents.types import Answer, Question, QuestionPart, Solver, SolverLayout
from openvlharness.api.chat import Chat
from openvlharness.api.extracted_row import ExtractedRow
from openvlharness.api.finding import ImageFinder, parse_examples
from openvlharness.api.generation import InputItem, to_generate_result
from openvlharness.api.reading import FileReader, list_sources
from openvlharness.base.dates import DateOrder
from openvlharness.base.errors import MAX_IMAGES, ConfigError, InputError
from openvlharness.base.text import Json, one_line
from openvlharness.config.schema import Config
from openvlharness.context import Context
from openvlharness.media.decode import PageSelection
from openvlharness.media.detections import Detections
from openvlharness.media.document import DocumentPage
from openvlharness.media.folders import expand_folder
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.sound import SpeechTranscript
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

if TYPE_CHECKING:
    from openvlharness.api.tracking import IndividualTracker, TrackedIndividual


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Reasoner:
    """An agent or a team that answers questions about images, documents and videos.

    `build_agent` creates it. It can be called from many threads and from inside an event loop,
    such as Jupyter's. Close it, or use it in a `with` block, to release its resources.
    """

    runtime: Runtime
    """The event loop, connections, weights and sandbox that the agent uses."""
    _solver: Solver
    new_context: Callable[[], Context]
    """Creates the context of a new question: empty memory and a full budget."""
    recipe: BuildRecipe
    """The configuration, and a way to build the agent again from another one."""
    _reader: FileReader
    _load_tracker: Callable[[], IndividualTracker]
    _finder: ImageFinder
    _extract: Callable[..., list[ExtractedRow]] | None = None
    """Set by `build_agent`, since extraction uses the evaluation runner, a higher layer."""
    _owns_runtime: bool = True
    disabled_tools: Mapping[str, str] = field(default_factory=dict)
    """The tools that would be on by default but cannot run here, each with the reason."""
    warnings: tuple[str, ...] = ()
    """Warnings about the configuration, which an evaluation prints once."""

    def ask(
        self,
        *media_then_question: Any,
        question: str | None = None,
        output: Any = None,
        pages: PageSelection = None,
        trajectory: Trajectory | None = None,
    ) -> Answer:
        """Answer a question about images, documents or videos.

        Args:
            *media_then_question: Paths, folders, URLs, data URLs, bytes or Pillow images, or lists
                of them, and then the question.
            question: The question, if it is not the last positional argument.
            output: A JSON Schema, or any type that pydantic can validate, for `Answer.value`. A
                reply that does not fit gets one retry; after that the status is `no_answer`.
            pages: The pages to take from each PDF or multi-page TIFF, such as `"1-3,7,10-"`.
            trajectory: The log to record the steps in. To follow them live, call its
                `follow(listener)` first.

        Returns:
            The answer. A failure of the model or its server is a status on it.

        Raises:
            InputError: An argument is wrong, or a file cannot be read.
        """
        arguments = media_then_question if question is None else (*media_then_question, question)
        answering = self.aask(*arguments, output=output, pages=pages, trajectory=trajectory)
        return self.runtime.run(answering)

    async def aask(
        self,
        *media_then_question: Any,
        question: str | None = None,
        output: Any = None,
        pages: PageSelection = None,
        trajectory: Trajectory | None = None,
    ) -> Answer:
        """Answer a question without blocking the event loop. Takes the arguments of `ask`."""
        answer_format = None if output is None else JsonFormat(output)
        arguments = media_then_question if question is None else (*media_then_question, question)
        loaded = await self._load(arguments, pages)
        return await self.solve(replace(loaded, format=answer_format), self._context(trajectory))

    def _context(self, trajectory: Trajectory | None) -> Context:
        context = self.new_context()
        return context if trajectory is None else replace(context, trajectory=trajectory)

    async def _load(self, arguments: Sequence[Any], pages: PageSelection = None) -> Question:
        """Turn the arguments of `ask` into a question, with each folder replaced by its files."""
        *media, text = parse_ask_arguments(arguments)
        items, notices = list[InputItem](), list[str]()
        for item in media:
            sources = await asyncio.to_thread(expand_folder, item.value, notices)
            items += [InputItem("media", source) for source in sources]
        question = await build_question([*items, text], self.runtime.pixel_cache, pages)
        return replace(question, skipped=tuple(notices))

    def chat(self, *media: Any) -> Chat:
        """Start a conversation, whose `ask` takes follow-ups such as "And the red ones?".

        Args:
            *media: The files of its first question, as `ask` takes them.
        """
        return Chat(self, media)

    def read(
        self, *files: Any, pages: PageSelection = None
    ) -> list[DocumentPage | SpeechTranscript]:
        """Read the text of images, documents or speech, with no language model.

        Args:
            *files: Paths, folders, URLs, bytes or Pillow images, or lists of them.
            pages: The pages to read of each PDF or multi-page TIFF, such as `"1-3,7,10-"`.

        Returns:
            One page for each page or image, with its `text`, `blocks`, `tables`, `fields` and
            `checkboxes`. Each part has its box. For a recording, one transcript with its `text`
            and timed `segments`.

        Raises:
            InputError: A file cannot be read.
        """

        async def read_all() -> list[DocumentPage | SpeechTranscript]:
            sources = await list_sources(files, context := self.new_context())
            return [p for s in sources async for p in self._reader.read(s, pages, context)]

        return self.runtime.run(read_all())

    def extract(
        self,
        *paths: str | os.PathLike[str],
        fields: str | Sequence[str] | None = None,
        schema: Any = None,
        date_order: DateOrder | None = None,
        on_row: Callable[[ExtractedRow], object] | None = None,
    ) -> list[ExtractedRow]:
        """Extract the same fields from many files. An interrupted call resumes when it is repeated.

        Args:
            *paths: Images and PDFs, or folders of them.
            fields: The fields' names, each with an optional type: `"merchant,total:money"`.
            schema: In place of `fields`, a JSON Schema or a pydantic type, which may have lists.
            date_order: `day_first` or `month_first`. By default, as the other files' dates show.
            on_row: Called with each row as it finishes, and again if its date is settled later.

        Returns:
            One row for each file. A file that cannot be read has an `error`.

        Raises:
            InputError: An argument is wrong.
            OvlError: The job stopped early, as when the model's server is down.
        """
        assert self._extract
        return self._extract(self, paths, fields, schema, date_order, on_row)

    def find(
        self,
        image: Any,
        phrase: str | None = None,
        *,
        like: Any = None,
        page: int | None = None,
        trajectory: Trajectory | None = None,
    ) -> Detections:
        """Find and count objects, or printed words, in one image.

        Args:
            image: A path, URL, data URL, bytes or Pillow image.
            phrase: An object, such as `"people in red shirts"`, or printed words. In quotation
                marks it is always words. With `like`, it is only the label of what is found. With
                neither, the kind of object that stands out is found.
            like: A box around one example, as `(left, top, right, bottom)` in pixels, or a list of
                boxes. Another search of a recent image reuses its features.
            page: The page to search, if the file has several.
            trajectory: The log to record progress and warnings in.

        Returns:
            What was found, whose `len` is the count. Its `unreliable` and `unchecked` say what is
            in doubt.

        Raises:
            InputError: An argument is wrong, or the file cannot be read.
            ToolError: The phrase could not be looked for, which does not show that it is absent.
        """
        finding = self.afind(image, phrase, like=like, page=page, trajectory=trajectory)
        return self.runtime.run(finding)

    async def afind(
        self,
        image: Any,
        phrase: str | None = None,
        *,
        like: Any = None,
        page: int | None = None,
        trajectory: Trajectory | None = None,
    ) -> Detections:
        """Search an image without blocking the event loop. Takes the arguments of `find`."""
        if not isinstance(phrase, str | None):
            raise InputError("the phrase is text; pass example boxes as like=")
        examples, context = parse_examples(like), self._context(trajectory)
        pages = None if page is None else [page]
        images = await load_images(image, self.runtime.pixel_cache, pages)
        if len(images) > 1:
            raise InputError(
                f"the file has {len(images)} pages; choose one with --page, or page= in Python"
            )
        return await self.runtime.arun(
            self._finder.find(images[0], phrase or "", examples, context)
        )

    def track(
        self, video: Any, phrase: str, *, line: Any = None, trajectory: Trajectory | None = None
    ) -> list[TrackedIndividual]:
        """Follow people or objects through a video.

        Args:
            video: A path, URL or bytes.
            phrase: What to follow, such as `"person"` or `"people in red shirts"`.
            line: `(x1, y1, x2, y2)` in pixels. Each individual's crossings of it are listed.
            trajectory: The log to record progress and warnings in.

        Returns:
            One row for each individual, in order of arrival.

        Raises:
            InputError: An argument is wrong, or the file cannot be read.
            ToolError: The phrase could not be looked for.
        """
        lines, context = parse_examples(line), self._context(trajectory)
        if len(lines) > 1 or any(each[:2] == each[2:] for each in lines):
            raise InputError("a line is two different points: x1, y1, x2, y2")
        if not (isinstance(phrase, str) and phrase.strip()):
            raise InputError("say what to follow, such as person")

        async def follow() -> list[TrackedIndividual]:
            loaded = await load_video(video, self.runtime.pixel_cache)
            loaded = loaded.with_settings(self.recipe.config.video)
            return await self._load_tracker().track(
                loaded, phrase, next(iter(lines), None), context
            )

        return self.runtime.run(follow())

    def generate(self, message: Any, *, dataset: Any = None, task_id: Any = None) -> Json:
        """Answer a message in upstream OpenVLHarness's format, and return its result dictionary.

        Args:
            message: A string, or a list of strings and `{"type": "text" | "image" | "video",
                "value": ...}` items. A text item with `"role": "system"` extends the system prompt.
            dataset: Ignored, as in OpenVLHarness.
            task_id: The question's id, for the trajectory and `agent.paired_sampling_seed`.

        Returns:
            `prediction`, which is the answer or a sentence that begins "Error:", and
            `extra_records`, with the status, usage, detections and trajectory.
        """
        return self.runtime.run(self.agenerate(message, task_id=task_id))

    async def agenerate(self, message: Any, *, dataset: Any = None, task_id: Any = None) -> Json:
        """Answer a message without blocking the event loop. Takes the arguments of `generate`."""
        items = parse_message(message)
        question = await build_question(items, self.runtime.pixel_cache)
        question = replace(question, id=None if task_id is None else str(task_id))
        answer = await self.solve(question)
        return await asyncio.to_thread(to_generate_result, answer, items, question.id)

    async def solve(self, question: Question, context: Context | None = None) -> Answer:
        """Answer a `Question` whose media are already loaded, such as a benchmark's row.

        Args:
            question: The question.
            context: Its memory, budget and trajectory; by default, new ones.
        """
        context = context or self.new_context()
        if self.recipe.config.agent.paired_sampling_seed and question.id is not None:
            context = replace(context, seed=_paired_seed(question.id))
        return await self.runtime.arun(self._solver.solve(question, context))

    async def layout(self, context: Context | None = None) -> SolverLayout:
        """Describe the agent's members, the hand-offs between them, and each role's prompt.

        Args:
            context: Where to record progress, such as a model's download.
        """
        return await self.runtime.arun(self._solver.layout(context))

    def variant(
        self, *, prompts: Mapping[str, str] | None = None, off: Collection[str] = ()
    ) -> Self:
        """Return a copy of the agent with other prompts, which shares its models and runtime.

        Args:
            prompts: System prompts by role. A single agent's role is `solver`.
            off: The names of team members to disable.
        """
        solver = self._solver.variant(prompts=prompts, off=off)
        extras = [f"a prompt for {role}" for role in sorted(prompts or ())]
        extras += [f"{member} switched off" for member in sorted(off)]
        recipe = BuildRecipe(
            self.recipe.config,
            lambda config: self.recipe.build(config).variant(prompts=prompts, off=off),
            (*self.recipe.extras, *extras),
        )
        return replace(self, _solver=solver, recipe=recipe, _owns_runtime=False)

    def close(self) -> None:
        """Release connections, weights and processes, unless the runtime is a shared one."""
        if self._owns_runtime:
            self.runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True)
class BuildRecipe:
    """How a solver was built, so that it can be rebuilt with a benchmark's default settings."""

    config: Config
    build: Callable[[Config], Reasoner]
    extras: tuple[str, ...] = ()
    """Descriptions of what `build` adds beyond `config`, such as the caller's own tools."""


def _paired_seed(task_id: str) -> int:
    """Derive a row's seed by upstream OpenVLHarness's rule, so that two configurations sample it
    alike.
    """
    sample = os.environ.get("HARNESS_SEARCH_SAMPLE_INDEX", "").strip() or "0"
    if not sample.isdecimal():
        raise ConfigError("HARNESS_SEARCH_SAMPLE_INDEX must be a whole number")
    digest = hashlib.md5(task_id.encode(errors="replace"), usedforsecurity=False).hexdigest()
    return (int(digest[:8], 16) % 10**9 + 1000003 * int(sample)) % (2 * 10**9)


def parse_ask_arguments(arguments: Sequence[object]) -> list[InputItem]:
    """Parse the arguments of `ask`: images and videos, or lists of them, and then the question."""
    *media, question = arguments or [None]
    if not isinstance(question, str) or not question.strip():
        raise InputError("the question is missing; it comes last, after any images")
    if looks_like_media(question) or ("." in question and os.path.isfile(question)):  # noqa: PTH113
        raise InputError(f"{one_line(question, 80)} is a file; put a question after it")
    sources = (s for item in media for s in (item if isinstance(item, list | tuple) else [item]))
    return [*(InputItem("media", source) for source in sources), InputItem("text", question)]


def parse_message(message: object) -> list[InputItem]:
    """Parse the message of `generate`: a string, a typed dictionary, or a list of either."""
    entries = message if isinstance(message, list | tuple) else [message]
    # Beside a question, "my cat.jpg" is a file even if it is missing. Alone, it may be prose.
    has_question = any(
        isinstance(s, str) and not looks_like_media(s, allow_spaces=True) for s in entries
    )
    items = [_parse_item(item, has_question) for item in entries]
    has_text = any(item.kind == "text" and item.value.strip() for item in items)
    if not has_text and not any(item.kind == "media" for item in items):
        raise InputError("the message is empty; give some text or an image")
    return items


async def build_question(
    items: Sequence[InputItem], cache: PixelCache, pages: PageSelection = None
) -> Question:
    """Load the media that the input items name, and assemble them into a `Question`."""
    parts: list[QuestionPart] = []
    image_count = sum(item.kind == "media" for item in items)  # grows as documents are loaded
    if image_count <= MAX_IMAGES and len(items) > 2 * MAX_IMAGES:
        raise InputError(f"a message may have at most {2 * MAX_IMAGES:,} items")
    for item in items:
        _check_image_count(image_count)
        if item.is_video:
            parts.append(await _load_video_item(item.value, cache))
        elif item.kind == "media":
            parts += (loaded := await load_media_source(item.value, cache, pages))
            image_count += len(loaded) - 1
        elif item.kind == "text":
            parts.append(item.value)
    _check_image_count(image_count)
    system = "\n\n".join(item.value for item in items if item.kind == "system")
    question = Question(tuple(parts), system=system)
    if pages is not None and not any(image.origin.page for image in question.images):
        raise InputError(
            "pages were chosen, but there is no PDF or multi-page TIFF to take them from"
        )
    return question


def _check_image_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"a question may have at most {MAX_IMAGES:,} images and pages")


@dataclass(frozen=True)
class _FrameList:
    """A video that was given as a list of images."""

    images: Sequence[Any]
    fps: float | None


async def _load_video_item(source: Any, cache: PixelCache) -> Video:
    if not isinstance(source, _FrameList):
        return await load_video(source, cache)
    frames = [
        frame if _is_path(frame) else (await load_images(frame, cache))[0]
        for frame in source.images
    ]
    video = Video.from_frames("video", frames, fps=source.fps, cache=cache)
    await asyncio.to_thread(lambda: (video.id, video.size))  # a missing file fails now
    return video


def _is_path(source: object) -> bool:
    if isinstance(source, str):
        return not (is_data_url(source) or "://" in source)
    return isinstance(source, os.PathLike)


def _parse_item(item: object, has_question: bool) -> InputItem:
    if isinstance(item, str):
        is_media = looks_like_media(item, allow_spaces=has_question)
        return InputItem("media" if is_media else "text", item)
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
