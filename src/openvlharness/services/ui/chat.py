"""The state of a web UI chat: its uploaded files, and one session for each solver.

A question keeps running whether or not a page is open.
"""

from __future__ import annotations

import asyncio
import secrets
import shutil
import tempfile
import time
import weakref
from collections.abc import AsyncIterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from openvlharness.agents.agent import Agent
from openvlharness.agents.conversation import Conversation
from openvlharness.agents.types import Answer, ConversationTurn, Question, QuestionPart, Solver
from openvlharness.base.errors import MAX_IMAGES, MEGABYTE, MediaError, OvlError, UnavailableError
from openvlharness.base.text import Json, one_line, pluralize
from openvlharness.context import Context
from openvlharness.media.image import Image, PixelCache
from openvlharness.media.sources import open_media_source
from openvlharness.media.video import Video
from openvlharness.services.access import HttpError
from openvlharness.services.serving import log, too_large_error
from openvlharness.trajectory.events import (
    AnswerStatus,
    QuestionAnswered,
    QuestionAsked,
    events_of_type,
)

MAX_STORED_BYTES = 2048 * MEGABYTE


@dataclass(frozen=True)
class UploadedFile:
    """An uploaded image, document or video. Its temporary file is deleted with this object."""

    id: str
    name: str
    size: int
    parts: Sequence[Image | Video]

    @property
    def thumbnail(self) -> Image:
        first = self.parts[0]
        return first.frame(0) if isinstance(first, Video) else first

    def describe(self) -> Json:
        first = self.parts[0]
        if isinstance(first, Video):
            detail = f"video, {first.duration or 0:.0f} s"
        elif first.origin.page:
            detail = pluralize(len(self.parts), "page")
        else:
            detail = f"{first.width} × {first.height}"
        return {"id": self.id, "detail": detail}


class UploadStore:
    """A size-limited store of uploaded files that evicts the oldest first.

    The page keeps its files, and uploads an evicted one again.
    """

    def __init__(self, cache: PixelCache, limit: int) -> None:
        self.limit = limit
        self._cache = cache
        self._files: dict[str, UploadedFile] = {}
        self._folder = Path(tempfile.mkdtemp(prefix="ovl-ui-"))
        self.close = weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    def __getitem__(self, id: str) -> UploadedFile:
        if id not in self._files:
            raise HttpError(410, "the server no longer has that file; add it again")
        return self._files[id]

    async def add(self, name: str, chunks: AsyncIterable[bytes]) -> UploadedFile:
        """Store and decode an upload. `name` is only displayed; the file gets a random name."""
        name, path = one_line(name, 200) or "file", self._folder / secrets.token_hex(12)
        try:
            size = await self._write(path, chunks)
            parts = await asyncio.to_thread(self._open, path, name)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        upload = self._files[path.name] = UploadedFile(path.name, name, size, parts)
        weakref.finalize(upload, path.unlink, missing_ok=True)
        files = self._files
        while len(files) > MAX_IMAGES or sum(u.size for u in files.values()) > MAX_STORED_BYTES:
            del files[next(iter(files))]
        return upload

    def _open(self, path: Path, name: str) -> Sequence[Image | Video]:
        try:
            return open_media_source(path, name, self._cache, None)
        except MediaError as error:
            raise MediaError(str(error).replace(str(path), name)) from None

    async def _write(self, path: Path, chunks: AsyncIterable[bytes]) -> int:
        try:
            with path.open("wb") as file:
                async for chunk in chunks:
                    if file.tell() + len(chunk) > self.limit:
                        raise too_large_error(self.limit)
                    file.write(chunk)
                return file.tell()
        except ConnectionError:
            raise HttpError(400, "the upload was cut off") from None
        except OSError as error:
            message = f"cannot store the file in {self._folder}: {error.strerror}"
            raise HttpError(507, message) from None


class ChatSession:
    """One solver's side of a web UI chat, which continues an agent's conversation across questions.

    After a stop, a failure or a change of solver, and always for a team, a new conversation starts
    with the earlier turns as its history. The working memory is kept.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self._solver: Solver | None = None
        self._conversation: Conversation | None = None
        self._history: tuple[ConversationTurn, ...] = ()
        self._pending_media: list[QuestionPart] = []  # media that the next question inherits

    async def ask(self, solver: Solver, media: Sequence[QuestionPart], text: str) -> None:
        """Answer a question. Any outcome except cancellation is recorded in the trajectory."""
        self._pending_media += [part for part in media if part not in self._pending_media]
        question, answer = Question((*self._pending_media, text)), None
        first, started = len(self.context.trajectory), time.monotonic()
        self.context.budget.restart()
        try:
            answer = await self._solve(solver, question)
        except Exception as error:
            if not events_of_type(self.context.trajectory.since(first), QuestionAsked):
                self.context.record(QuestionAsked(text))
            status, cause = _classify_error(error)
            seconds = time.monotonic() - started
            self.context.record(QuestionAnswered(status, "", seconds, error=cause))
        finally:
            if answer and answer.text:
                self._history += (
                    ConversationTurn("user", question.parts),
                    ConversationTurn("assistant", (answer.text,)),
                )
                self._pending_media = []
            else:
                await asyncio.shield(self.close())

    async def close(self) -> None:
        conversation, self._conversation = self._conversation, None
        if conversation:
            await conversation.close()

    async def _solve(self, solver: Solver, question: Question) -> Answer:
        if solver is not self._solver:
            await self.close()
            self._solver = solver
        if self._conversation is None:
            question = replace(question, earlier=self._history)
            if not isinstance(solver, Agent):
                return await solver.solve(question, self.context)
            self._conversation = solver.start(self.context)
        self._conversation.add(question)
        return await self._conversation.run()


def _classify_error(error: Exception) -> tuple[AnswerStatus, str]:
    if isinstance(error, OvlError):
        return "unavailable" if isinstance(error, UnavailableError) else "rejected", str(error)
    log.error("a question failed", exc_info=error)
    return "no_answer", f"the solver failed ({type(error).__name__}); the terminal says more"


class UiChat:
    """A chat in the web UI, with one session, or two that answer with and without tools.

    `revision` increases with each change, for long polling.
    """

    def __init__(self, contexts: Sequence[Context]) -> None:
        self.id = secrets.token_hex(6)
        self.sessions = [ChatSession(context) for context in contexts]
        self.uploads: list[UploadedFile] = []
        self.questions: list[str] = []
        self.revision = 0
        self._tasks: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()
        loop = asyncio.get_running_loop()
        for context in contexts:
            context.trajectory.follow(lambda _: loop.call_soon_threadsafe(self._notify_change))

    @property
    def running(self) -> list[bool]:
        """Whether each session is still working on the last question."""
        return [not task.done() for task in self._tasks]

    def ask(self, solvers: Sequence[Solver], uploads: Sequence[UploadedFile], text: str) -> None:
        if any(self.running):
            raise HttpError(409, "the last question is still running; wait for it, or stop it")
        self.uploads += [upload for upload in uploads if upload not in self.uploads]
        self.questions.append(text)
        media = [part for upload in uploads for part in upload.parts]
        self._tasks = [
            asyncio.create_task(session.ask(solver, media, text))
            for session, solver in zip(self.sessions, solvers, strict=True)
        ]
        for task in self._tasks:
            task.add_done_callback(lambda _: self._notify_change())

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def close(self) -> None:
        await self.stop()
        for session in self.sessions:
            await session.close()

    async def wait_for_change(self, revision: int, timeout_seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                while self.revision == revision and any(self.running):
                    await self._changed.wait()

    def image(self, id: str) -> Image:
        for session in self.sessions:
            if image := session.context.trajectory.images.get(id):
                return image
        raise HttpError(404, "this chat has no such image")

    def _notify_change(self) -> None:
        self.revision += 1
        self._changed.set()
        self._changed.clear()
