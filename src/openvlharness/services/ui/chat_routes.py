"""The web UI's routes for chats. A question keeps running whether or not a page is open."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field

from openvlharness.api.reasoner import Reasoner
from openvlharness.base.errors import MEGABYTE
from openvlharness.config.validation import validate_as
from openvlharness.evaluation.run_folder import is_locked
from openvlharness.services.access import HttpError
from openvlharness.services.chats.store import HistoryStore, StoredFile
from openvlharness.services.chats.stored_chat import (
    ANSWERING_ELSEWHERE,
    CHAT,
    StoredChat,
    list_chats,
)
from openvlharness.services.serving import json_response, read_json
from openvlharness.services.ui.run_routes import image_response, query_int, report_response
from openvlharness.services.ui.snippets import to_python_code, to_shell_command
from openvlharness.services.ui.solvers import SolverChoice, SolverFactory
from openvlharness.trajectory.report import render_clip

MAX_OPEN_CHATS = 20
LISTED_CHATS = 10
MAX_QUESTION_BYTES = 4 * MEGABYTE
LONG_POLL_SECONDS = 20.0
OTHER_PROCESS_POLL_SECONDS = 1.0


class AskRequest(BaseModel):
    """The body of the web UI's request to ask a question."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    text: str = Field(min_length=1)
    choice: SolverChoice
    uploads: list[str] = []
    compare: bool = False
    """Whether a new chat also answers without tools, side by side."""
    chat: str | None = None
    """The id of the chat to continue, or None to start one."""


class RenameRequest(BaseModel):
    """The body of a request to give a chat another title."""

    title: str = Field(pattern=r"\S")


class LiveChat:
    """A stored chat with its running question. `revision` grows with each change, for polling."""

    def __init__(self, stored: StoredChat) -> None:
        self.stored, self.revision = stored, 0
        self._tasks: list[asyncio.Task[object]] = []
        self._changed = asyncio.Event()
        self.partial_answers = [""] * len(stored.trajectories)
        """What each side's model has written of its answer, while that reply is unfinished."""
        self._loop = asyncio.get_running_loop()
        stored.on_partial_answer = self._on_partial_answer
        for side, trajectory in enumerate(stored.trajectories):
            trajectory.follow(partial(self._on_event, side))

    @property
    def running(self) -> list[bool]:
        """Whether each side is still working on the last question."""
        return [not task.done() for task in self._tasks] or [False] * len(self.stored.trajectories)

    @property
    def runs_elsewhere(self) -> bool:
        """Whether another process, such as `ovl chat`, is answering the last question."""
        return not any(self.running) and is_locked(self.stored.store.item_folder(self.stored.id))

    def ask(self, agents: Sequence[Reasoner], files: Sequence[StoredFile], ask: AskRequest) -> None:
        if any(self.running):
            raise HttpError(409, "the last question is still running; wait for it, or stop it")
        with ExitStack() as stack:
            stack.enter_context(self.stored.lock())
            self.stored.add_turn(ask.text, files, choice=ask.choice.model_dump())
            lock = stack.pop_all()

        def on_done(_: object) -> None:
            if not any(self.running):
                lock.close()
            self._notify_change()

        self._tasks = [asyncio.create_task(self.stored.answer(*side)) for side in enumerate(agents)]
        for task in self._tasks:
            task.add_done_callback(on_done)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def close(self) -> None:
        await self.stop()
        await self.stored.close()

    async def wait_for_change(self, revision: int) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(LONG_POLL_SECONDS):
                while self.revision == revision and any(self.running):
                    await self._changed.wait()

    def _on_event(self, side: int, _: object) -> None:
        self.partial_answers[side] = ""
        self._loop.call_soon_threadsafe(self._notify_change)

    def _on_partial_answer(self, side: int, text: str) -> None:
        if text != self.partial_answers[side]:
            self.partial_answers[side] = text
            self._notify_change()

    def _notify_change(self) -> None:
        self.revision += 1
        self._changed.set()
        self._changed.clear()


class ChatRoutes:
    """The web UI's HTTP routes for questions and chats."""

    def __init__(self, solvers: SolverFactory, store: HistoryStore, upload_limit: int) -> None:
        self._solvers, self._store, self._upload_limit = solvers, store, upload_limit
        self._open_chats: dict[str, LiveChat] = {}
        self._opening = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/menu", self._menu),
            web.post("/api/questions", self._ask),
            web.get("/api/chats", self._list),
            web.get("/api/chats/{chat}", self._poll),
            web.post("/api/chats/{chat}/stop", self._stop),
            web.post("/api/chats/{chat}/rename", self._rename),
            web.post("/api/chats/{chat}/delete", self._delete),
            web.get("/api/chats/{chat}/pictures/{image}", self._image),
            web.get("/api/chats/{chat}/report", self._report),
        ]

    async def close(self, _: web.Application) -> None:
        for chat in self._open_chats.values():
            await chat.close()

    async def _menu(self, _: web.Request) -> web.Response:
        menu = await asyncio.to_thread(lambda: self._solvers.menu)
        return json_response(menu | {"upload_limit": self._upload_limit})

    async def _ask(self, request: web.Request) -> web.Response:
        body = await read_json(request.clone(client_max_size=MAX_QUESTION_BYTES))
        ask = validate_as(AskRequest, body)
        files = [self._store.file(id) for id in ask.uploads]
        sides = len((await self._open(ask.chat)).running) if ask.chat else 1 + ask.compare
        if sides > 1 and (ask.choice.strategy == "direct" or not ask.choice.tools):
            raise HttpError(400, "one side needs tools; choose some, and a strategy that uses them")
        agents = [
            await asyncio.to_thread(self._solvers.get, choice)
            for choice in (ask.choice, ask.choice.without_tools)[:sides]
        ]
        cache = self._solvers.runtime.pixel_cache
        id = ask.chat or StoredChat.create(self._store, ask.text, sides, cache).id
        (await self._open(id)).ask(agents, files, ask)
        return json_response({"chat": id})

    async def _list(self, request: web.Request) -> web.Response:
        search, limit = request.query.get("search", ""), query_int(request, "limit", LISTED_CHATS)
        chats = await asyncio.to_thread(list_chats, self._store, search, limit + 1)
        for chat in (listed := chats[:limit]):
            chat["running"] = is_locked(self._store.item_folder(chat["id"]))
        return json_response({"chats": listed, "more": len(chats) > limit})

    async def _poll(self, request: web.Request) -> web.Response:
        """Return each side's new events. While it runs, wait until the chat is past `revision`.

        `seen0` and `seen1` are the numbers of events that the page already has.
        """
        chat = await self._chat(request)
        if (runs_elsewhere := chat.runs_elsewhere) and "seen0" in request.query:
            await asyncio.sleep(OTHER_PROCESS_POLL_SECONDS)
        await chat.wait_for_change(query_int(request, "revision", -1))
        stored, solvers = chat.stored, self._solvers
        choice = stored.settings.get("choice")  # a chat from the terminal has none
        choice = SolverChoice(**choice) if choice else solvers.initial
        export_args = solvers.source, solvers.options(choice), (turns := stored.turns())
        sides = [
            {
                "running": running or runs_elsewhere,
                "events": stored.trajectories[side].since(query_int(request, f"seen{side}")),
                "partial_answer": chat.partial_answers[side],
            }
            for side, running in enumerate(chat.running)
        ]
        return json_response(
            {
                "revision": chat.revision,
                "title": self._store.item(CHAT, stored.id)["title"],
                "sides": sides,
                "turns": [
                    {"text": t.text, "files": [f.as_json() for f in t.files], "reply": t.reply}
                    for t in turns
                ],
                "choice": choice.model_dump(),
                "command": to_shell_command(*export_args) if turns else "",
                "python": to_python_code(*export_args) if turns else "",
            }
        )

    async def _stop(self, request: web.Request) -> web.Response:
        if (chat := await self._chat(request)).runs_elsewhere:
            raise HttpError(409, ANSWERING_ELSEWHERE)
        await chat.stop()
        return json_response({})

    async def _rename(self, request: web.Request) -> web.Response:
        title = validate_as(RenameRequest, await read_json(request)).title
        self._store.rename(self._store.item(CHAT, request.match_info["chat"])["id"], title)
        return json_response({})

    async def _delete(self, request: web.Request) -> web.Response:
        id = self._store.item(CHAT, request.match_info["chat"])["id"]
        if chat := self._open_chats.pop(id, None):
            await chat.close()
        await asyncio.to_thread(self._store.delete, id)
        return json_response({})

    async def _image(self, request: web.Request) -> web.Response:
        """Respond with an image of the evidence, or with the clip of a cited moment."""
        id = request.match_info["image"]
        for trajectory in (await self._chat(request)).stored.trajectories:
            if image := trajectory.images.get(id):
                return await image_response(request, image)
            if clip := await asyncio.to_thread(render_clip, trajectory, id):
                return web.Response(body=clip, content_type="video/mp4")
        raise HttpError(404, "this chat has no such image")

    async def _report(self, request: web.Request) -> web.Response:
        sides = (await self._chat(request)).stored.trajectories
        return await report_response(sides[-1 if query_int(request, "side") else 0])

    async def _chat(self, request: web.Request) -> LiveChat:
        return await self._open(request.match_info["chat"])

    async def _open(self, id: str) -> LiveChat:
        """Return a chat from memory, or read it, and close those that were used longest ago."""
        async with self._opening:
            chat = self._open_chats.pop(id, None)
            if chat and not any(chat.running) and chat.stored.is_stale:
                await chat.close()
                chat = None
            cache = self._solvers.runtime.pixel_cache
            chat = chat or LiveChat(await asyncio.to_thread(StoredChat, self._store, id, cache))
            self._open_chats[id] = chat
            for old in list(self._open_chats.values())[:-MAX_OPEN_CHATS]:
                if not any(old.running):
                    await self._open_chats.pop(old.stored.id).close()
            return chat
