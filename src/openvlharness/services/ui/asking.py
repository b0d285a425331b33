"""The routes for asking: uploads, questions, and the events as they come."""

from __future__ import annotations

import asyncio

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field

from openvlharness.base.limits import MAX_IMAGES, MEGABYTE
from openvlharness.base.text import Json
from openvlharness.config.validation import validated
from openvlharness.services.serving import Refusal, json_reply, read_json
from openvlharness.services.ui.chat import Chat
from openvlharness.services.ui.choices import Choice, Choices
from openvlharness.services.ui.equivalents import as_command, as_python
from openvlharness.services.ui.replies import picture_reply, report_reply, whole_number
from openvlharness.services.ui.uploads import Uploads
from openvlharness.trajectory.events import Answered
from openvlharness.trajectory.record import bodies

KEPT_CHATS = 20
MAX_QUESTION_BYTES = 4 * MEGABYTE
WAITING_SECONDS = 20.0


class Posed(BaseModel):
    """With no `chat` it begins one, which has a second side if it is to `compare`."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    text: str = Field(min_length=1)
    choice: Choice
    uploads: list[str] = []
    compare: bool = False
    chat: str | None = None


class Asking:
    def __init__(self, choices: Choices, uploads: Uploads) -> None:
        self._choices = choices
        self._uploads = uploads
        self._chats: dict[str, Chat] = {}
        self._chosen: dict[str, Choice] = {}

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/menu", self._menu),
            web.post("/api/uploads", self._upload),
            web.get("/api/uploads/{upload}", self._cover),
            web.post("/api/questions", self._ask),
            web.get("/api/chats", self._list),
            web.get("/api/chats/{chat}", self._follow),
            web.post("/api/chats/{chat}/stop", self._stop),
            web.get("/api/chats/{chat}/pictures/{image}", self._picture),
            web.get("/api/chats/{chat}/report", self._report),
        ]

    async def close(self, _: web.Application) -> None:
        for chat in self._chats.values():
            await chat.close()
        self._uploads.close()

    async def _menu(self, _: web.Request) -> web.Response:
        menu = await asyncio.to_thread(lambda: self._choices.menu)
        return json_reply(menu | {"upload_limit": self._uploads.limit})

    async def _upload(self, request: web.Request) -> web.Response:
        upload = await self._uploads.add(request.query.get("name", ""), request.content.iter_any())
        return json_reply(upload.described())

    async def _cover(self, request: web.Request) -> web.Response:
        return await picture_reply(request, self._uploads[request.match_info["upload"]].cover)

    async def _ask(self, request: web.Request) -> web.Response:
        body = await read_json(request.clone(client_max_size=MAX_QUESTION_BYTES))
        posed = validated(Posed, body)
        chat = self._chat(posed.chat) if posed.chat else None
        uploads = [self._uploads[id] for id in posed.uploads]
        if sum(len(upload.parts) for upload in uploads) > MAX_IMAGES:
            raise Refusal(413, f"a question may have at most {MAX_IMAGES:,} images and pages")
        count = len(chat.sides) if chat else 1 + posed.compare
        sides = [
            await asyncio.to_thread(self._choices.wired, choice)
            for choice in (posed.choice, posed.choice.without_tools)[:count]
        ]
        chat = chat or Chat([side.new_context() for side in sides])
        chat.ask([side.solver for side in sides], uploads, posed.text)
        self._chats.pop(chat.id, None)  # so that it counts as the latest
        self._chats[chat.id], self._chosen[chat.id] = chat, posed.choice
        await self._forget_the_oldest()
        return json_reply({"chat": chat.id})

    async def _forget_the_oldest(self) -> None:
        for chat in list(self._chats.values())[:-KEPT_CHATS]:
            if not any(chat.running) and chat.id in self._chats:
                del self._chats[chat.id], self._chosen[chat.id]
                await chat.close()

    async def _list(self, _: web.Request) -> web.Response:
        return json_reply({"chats": [_listed(chat) for chat in reversed(self._chats.values())]})

    async def _follow(self, request: web.Request) -> web.Response:
        """Each side's events from `seen0` and `seen1` on, once the chat is past `revision`."""
        chat = self._chat(request.match_info["chat"])
        await chat.changed_since(whole_number(request, "revision", -1), WAITING_SECONDS)
        choice, files = self._chosen[chat.id], [upload.name for upload in chat.uploads]
        asked = self._choices.source, self._choices.options(choice), files, chat.questions[-1]
        sides = [
            {
                "running": running,
                "events": side.context.trajectory.since(whole_number(request, f"seen{number}")),
            }
            for number, (side, running) in enumerate(zip(chat.sides, chat.running, strict=True))
        ]
        return json_reply(
            {
                "revision": chat.revision,
                "sides": sides,
                "questions": chat.questions,
                "files": files,
                "choice": choice.model_dump(),
                "command": as_command(*asked),
                "python": as_python(*asked),
            }
        )

    async def _stop(self, request: web.Request) -> web.Response:
        await self._chat(request.match_info["chat"]).stop()
        return json_reply({})

    async def _picture(self, request: web.Request) -> web.Response:
        chat = self._chat(request.match_info["chat"])
        return await picture_reply(request, chat.image(request.match_info["image"]))

    async def _report(self, request: web.Request) -> web.Response:
        return await report_reply(
            self._chat(request.match_info["chat"]).sides[0].context.trajectory
        )

    def _chat(self, id: str) -> Chat:
        if id not in self._chats:
            kept = f"the server keeps its last {KEPT_CHATS} until it stops"
            raise Refusal(404, f"this chat is gone ({kept}); ask a new question")
        return self._chats[id]


def _listed(chat: Chat) -> Json:
    trajectory = chat.sides[0].context.trajectory
    answers = bodies((event for event in trajectory if not event.member), Answered)
    return {
        "id": chat.id,
        "question": chat.questions[0],
        "follow_ups": len(chat.questions) - 1,
        "answer": answers[0].text if answers else "",
        "running": any(chat.running),
        "picture": next(iter(trajectory.images), None),
    }
