"""A chat whose questions, files and evidence are written to the store as they happen."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial

from openvlharness.agents.types import Answer, Question
from openvlharness.api.chat import Chat, exchange, remembered_reply
from openvlharness.api.reasoner import Reasoner
from openvlharness.base.concurrency import file_lock
from openvlharness.base.errors import MAX_IMAGES, InputError, OvlError, UnavailableError
from openvlharness.base.files import create_private_folder, write_atomically
from openvlharness.base.text import Json, parse_json, replace_surrogates, to_json
from openvlharness.evaluation.run_folder import LOCK_FILE, LOCK_TIMEOUT_SECONDS
from openvlharness.media.image import Image
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.video import Video
from openvlharness.services.chats.store import HistoryStore, StoredFile
from openvlharness.trajectory.events import (
    TRAJECTORY_VERSION,
    AnswerStatus,
    ImageAdded,
    QuestionAnswered,
    QuestionAsked,
    Trajectory,
    TrajectoryEvent,
    events_of_type,
)
from openvlharness.trajectory.report import export_images, restore_images

CHAT = "chat"
ANSWERING_ELSEWHERE = "this chat is answering in another window; wait for it, or stop it there"
LIST_CHATS = """
SELECT id, title, picture, updated,
    (SELECT max(number) FROM turns WHERE chat = id) AS follow_ups,
    (SELECT reply FROM turns WHERE chat = id AND number = 0 AND side = 0) AS answer
FROM items WHERE kind = 'chat' AND (?1 = '' OR instr(casefold(title), ?1)
    OR EXISTS (SELECT 1 FROM turns WHERE chat = id
        AND (instr(casefold(text), ?1) OR instr(casefold(reply), ?1)))
    OR EXISTS (SELECT 1 FROM uses JOIN files ON file = files.id
        WHERE item = items.id AND instr(casefold(name), ?1)))
ORDER BY updated DESC LIMIT ?2
"""


def list_chats(store: HistoryStore, search: str, limit: int) -> list[Json]:
    """List the latest chats whose title, questions, answers or file names hold some text."""
    return list(map(dict, store.execute(LIST_CHATS, search.strip().casefold(), limit)))


@dataclass(frozen=True)
class ChatTurn:
    """One question of a chat, with the files that came with it."""

    text: str
    files: list[StoredFile]
    reply: str | None
    """None if the question is running, was stopped or failed."""


class StoredChat:
    """One chat of the store. It has one side, or two that answer with and without tools.

    The constructor reads the chat, and blocks.
    """

    def __init__(self, store: HistoryStore, id: str, cache: PixelCache) -> None:
        self.store, self.id, self._cache = store, id, cache
        self.settings: Json = parse_json(store.item(CHAT, id)["settings"])
        self._media: dict[str, Sequence[Image | Video]] = {}
        self._chats: dict[int, Chat] = {}
        self.on_partial_answer: Callable[[int, str], None] | None = None
        """Called with a side and its answer so far. If it is set, the model's reply is streamed."""
        self.trajectories = [self._load(side) for side in range(self.settings["sides"])]

    @classmethod
    def create(cls, store: HistoryStore, title: str, sides: int, cache: PixelCache) -> StoredChat:
        return cls(store, store.add_item(CHAT, title, to_json({"sides": sides}).decode()), cache)

    def turns(self, side: int = 0) -> list[ChatTurn]:
        query = "SELECT * FROM turns WHERE chat = ? AND side = ? ORDER BY number"
        return [
            ChatTurn(row["text"], [*map(self.store.file, parse_json(row["files"]))], row["reply"])
            for row in self.store.execute(query, self.id, side)
        ]

    @property
    def is_stale(self) -> bool:
        """Whether another process has added to the chat since it was read."""
        ((count,),) = self.store.execute("SELECT count(*) FROM events WHERE chat = ?", self.id)
        return bool(count != sum(map(len, self.trajectories)))

    def lock(self) -> AbstractContextManager[None]:
        """Return the lock to hold from `add_turn` until every side has answered."""
        create_private_folder(folder := self.store.item_folder(self.id))
        return file_lock(folder / LOCK_FILE, LOCK_TIMEOUT_SECONDS, InputError(ANSWERING_ELSEWHERE))

    def add_turn(self, text: str, files: Sequence[StoredFile], **settings: object) -> None:
        """Store a question before it is asked. It blocks."""
        self.store.use_files(self.id, files)
        self.settings |= settings
        number, ids = len(self.turns()), to_json([file.id for file in files]).decode()
        with self.store.transaction() as database:
            for side in range(len(self.trajectories)):
                values = self.id, number, side, replace_surrogates(text), ids
                database.execute("INSERT INTO turns VALUES (?,?,?,?,?,NULL)", values)
            database.execute(
                "UPDATE items SET updated = ?, settings = ?, picture = coalesce(picture, ?) "
                "WHERE id = ?",
                (time.time(), to_json(self.settings), files[0].id if files else None, self.id),
            )

    async def answer(self, side: int, agent: Reasoner) -> Answer:
        """Answer the last question. Any outcome except cancellation is stored as an answer."""
        trajectory, started = self.trajectories[side], time.monotonic()
        first, (*earlier, turn) = len(trajectory), self.turns(side)
        try:
            if side not in self._chats:
                self._chats[side] = await asyncio.to_thread(self._resume, agent, side, earlier)
            question = Question((*await asyncio.to_thread(self._open, turn.files), turn.text))
            answer = await self._chats[side].solve(question, agent)
        except (Exception, asyncio.CancelledError) as error:
            if not events_of_type(trajectory.since(first), QuestionAsked):
                trajectory.add(QuestionAsked(replace_surrogates(turn.text)))
            if isinstance(error, asyncio.CancelledError):
                raise
            status, cause = _classify_error(error)
            trajectory.add(QuestionAnswered(status, "", time.monotonic() - started, error=cause))
            return Answer(status, error=cause)
        finally:
            await asyncio.shield(asyncio.to_thread(self._save_images, trajectory))
        update = "UPDATE turns SET reply = ? WHERE chat = ? AND number = ? AND side = ?"
        self.store.execute(update, remembered_reply(answer), self.id, len(earlier), side)
        return answer

    async def close(self) -> None:
        for chat in self._chats.values():
            await chat.aclose()

    def _resume(self, agent: Reasoner, side: int, turns: Sequence[ChatTurn]) -> Chat:
        chat = agent.chat()
        on_answer = self.on_partial_answer and partial(self.on_partial_answer, side)
        chat.context = replace(
            chat.context, trajectory=self.trajectories[side], on_answer=on_answer
        )
        for turn in turns:
            if turn.reply is not None:
                chat.history += exchange([*self._open(turn.files), turn.text], turn.reply)
        return chat

    def _open(self, files: Sequence[StoredFile]) -> list[Image | Video]:
        for file in files:
            if file.id not in self._media:
                self._media[file.id] = file.open(self._cache)
        parts = list(dict.fromkeys(part for file in files for part in self._media[file.id]))
        if len(parts) > MAX_IMAGES:
            raise InputError(f"a question may have at most {MAX_IMAGES:,} images and pages")
        return parts

    def _load(self, side: int) -> Trajectory:
        """Read one side's events, find their images again, and store each event from now on."""
        query = "SELECT version, event FROM events WHERE chat = ? AND side = ? ORDER BY number"
        rows = self.store.execute(query, self.id, side)
        version = max((row["version"] for row in rows), default=TRAJECTORY_VERSION)
        events = b",".join(row["event"] for row in rows)
        trajectory = Trajectory.from_json(b'{"version":%d,"events":[%b]}' % (version, events))
        trajectory.images.update(self._input_images(trajectory))
        restore_images(trajectory, self.store.item_folder(self.id), self._cache)
        trajectory.follow(partial(self._save_event, side, len(trajectory)))
        return trajectory

    def _input_images(self, trajectory: Trajectory) -> Iterator[tuple[str, Image]]:
        """Yield the pages and frames of the chat's files by the ids that its events give them."""
        for file in (file for turn in self.turns() for file in turn.files):
            with suppress(InputError):  # the page shows a placeholder; a follow-up names the cause
                for part in self._open([file]):
                    if isinstance(part, Video):
                        trajectory.recordings[part.name] = part
                    else:
                        yield part.id, part
        for added in events_of_type(trajectory, ImageAdded):
            if added.origin.kind == "frame" and (seconds := added.origin.seconds) is not None:
                for name, video in trajectory.recordings.items():
                    if added.name.startswith(name):
                        yield added.image, video.frame(video.index_at(seconds))

    def _save_event(self, side: int, first_new: int, event: TrajectoryEvent) -> None:
        if event.id >= first_new:
            values = self.id, side, event.id, TRAJECTORY_VERSION, to_json(event)
            self.store.execute("INSERT INTO events VALUES (?,?,?,?,?)", *values)

    def _save_images(self, trajectory: Trajectory) -> None:
        """Store the images that the chat's files cannot give again, such as plots."""
        folder = self.store.item_folder(self.id)
        known = {part.id for parts in self._media.values() for part in parts}
        known |= {id for id, image in trajectory.images.items() if image.origin.kind == "frame"}
        known |= {path.stem for path in folder.glob("*")}
        for name, data in export_images(trajectory, skip=known).items():
            write_atomically(folder / name, data)


def _classify_error(error: Exception) -> tuple[AnswerStatus, str]:
    if isinstance(error, OvlError):
        return "unavailable" if isinstance(error, UnavailableError) else "rejected", str(error)
    logging.getLogger(__name__).error("a question failed", exc_info=error)
    return "no_answer", f"the solver failed ({type(error).__name__}); the terminal says more"
