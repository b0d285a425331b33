"""The web UI's routes for asking questions, and the solver settings that the page may change.

It also writes each question as an equivalent shell command and Python program.
"""

from __future__ import annotations

import asyncio
import json
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field

from openvlharness.agents.types import Solver
from openvlharness.base.errors import MAX_IMAGES, MEGABYTE, ConfigError
from openvlharness.base.redact import redact_settings
from openvlharness.base.text import Json
from openvlharness.builders.context import BuildContext
from openvlharness.builders.models import ConfiguredModels
from openvlharness.builders.solver import build_agent_or_team, create_context
from openvlharness.builders.tools import (
    TOOL_RECIPES,
    build_tools,
    enabled_tools,
    plugin_tool_names,
)
from openvlharness.config.load import ConfigOverrides, ConfigSource, load_config
from openvlharness.config.validation import validate_as
from openvlharness.context import Context
from openvlharness.models.local import DEFAULT_CPU_MODEL, DEFAULT_GPU_MODEL
from openvlharness.models.types import load_registry
from openvlharness.runtime import Runtime
from openvlharness.services.access import HttpError
from openvlharness.services.serving import json_response, read_json
from openvlharness.services.ui.chat import UiChat, UploadStore
from openvlharness.services.ui.run_routes import image_response, query_int, report_response
from openvlharness.trajectory.events import QuestionAnswered, events_of_type

MAX_CACHED_SOLVERS = 8
EXPORTED_OPTIONS = (
    *("model", "base_url", "strategy", "tools", "topology", "team_size", "communication"),
    *("prompts", "unconfined_code"),
)
MAX_CHATS = 20
MAX_QUESTION_BYTES = 4 * MEGABYTE
LONG_POLL_SECONDS = 20.0


class SolverChoice(BaseModel):
    """The solver settings that a user picks on the page.

    The model server's URL is not one of them, so that no request can send an API key elsewhere.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    model: str = ""
    strategy: str | None = None
    tools: tuple[str, ...] = ()
    topology: str = "none"
    team_size: int | None = None
    communication: str = "freeform"

    @property
    def without_tools(self) -> SolverChoice:
        return SolverChoice(model=self.model, strategy="direct")


@dataclass(frozen=True)
class BuiltSolver:
    """A solver built for the web UI, with the factory of its question contexts."""

    solver: Solver
    new_context: Callable[[], Context]


class SolverFactory:
    """Builds and caches a solver for each choice on the page, on top of the command's options.

    All solvers share `runtime`, and so its loaded weights.
    """

    def __init__(
        self,
        source: ConfigSource,
        options: ConfigOverrides,
        runtime: Runtime,
        backends: Mapping[str, object] | None = None,
    ) -> None:
        self.source = source
        self.runtime = runtime
        self.config = load_config(source, options)
        self._options = options
        self._backends = backends or {}
        self.get = lru_cache(MAX_CACHED_SOLVERS)(self._build)
        self.initial = self._initial_choice()

    def options(self, choice: SolverChoice) -> ConfigOverrides:
        """The command line's options, overridden by the settings that the page has changed."""
        chosen = choice.model_dump()
        changed = {k: v for k, v in chosen.items() if v != getattr(self.initial, k)}
        if not choice.model:
            changed.pop("model", None)
        if choice.topology == "none" and self.initial.topology != "none":
            changed["prompts"] = None  # they are for the team's roles
        if choice.topology in ("none", "single"):
            changed |= {"team_size": None, "communication": None}
        return replace(self._options, **changed)

    @cached_property
    def menu(self) -> Json:
        """The models and tools that the page offers. Blocking: it imports backends."""
        entry = self.config.services.models[self.config.main_model]
        without_flag = load_config(self.source, replace(self._options, strategy=None))
        tools = [(key, recipe.local) for key, recipe in TOOL_RECIPES.items()]
        tools += [(name, True) for name in plugin_tool_names()]
        return {
            "initial": self.initial.model_dump(),
            "server": redact_settings(entry.base),
            "models": [] if entry.base or entry.discovery else _known_models(),
            "automatic": without_flag.agent.strategy is None,
            "tools": [
                {"key": key, "local": local, "problem": self._unavailable_reason(key)}
                for key, local in tools
            ],
        }

    def _initial_choice(self) -> SolverChoice:
        config, build = self.config, self._build_context(self._options)
        entry = config.services.models[config.main_model]
        disabled_tools = build_agent_or_team(build).disabled_tools
        tools = [
            key for key, settings in enabled_tools(build) if settings and key not in disabled_tools
        ]
        return SolverChoice(
            model=entry.name or entry.alias or "",
            strategy=config.agent.strategy,
            tools=tuple(sorted([*tools, *config.capabilities.plugins])),
            topology=config.team.topology or "none",
            team_size=config.team.size,
            communication=config.team.communication,
        )

    def _unavailable_reason(self, tool: str) -> str | None:
        try:
            build_tools(self._build_context(replace(self._options, tools=[tool])))
        except ConfigError as error:
            return str(error)
        return None

    def _build(self, choice: SolverChoice) -> BuiltSolver:
        build_context = self._build_context(self.options(choice))
        new_context = partial(create_context, build_context.config, self.runtime.pixel_cache)
        return BuiltSolver(build_agent_or_team(build_context).solver, new_context)

    def _build_context(self, options: ConfigOverrides) -> BuildContext:
        config = load_config(self.source, options)
        models = ConfiguredModels(config, self.runtime)
        return BuildContext(config, self.runtime, models, self._backends)


def _known_models() -> list[str]:
    registry = load_registry()
    prefixes = [f"{provider}/" for provider in registry.providers]
    hosted = [a for a, fields in registry.aliases.items() if fields.get("adapter") == "responses"]
    return [DEFAULT_CPU_MODEL, DEFAULT_GPU_MODEL, *prefixes, *(f"openai/{a}" for a in hosted)]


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


class ChatRoutes:
    """The web UI's HTTP routes for uploads, questions and chats."""

    def __init__(self, solvers: SolverFactory, uploads: UploadStore) -> None:
        self._solvers = solvers
        self._uploads = uploads
        self._chats: dict[str, UiChat] = {}
        self._choice_by_chat: dict[str, SolverChoice] = {}

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/menu", self._menu),
            web.post("/api/uploads", self._upload),
            web.get("/api/uploads/{upload}", self._thumbnail),
            web.post("/api/questions", self._ask),
            web.get("/api/chats", self._list),
            web.get("/api/chats/{chat}", self._poll),
            web.post("/api/chats/{chat}/stop", self._stop),
            web.get("/api/chats/{chat}/pictures/{image}", self._image),
            web.get("/api/chats/{chat}/report", self._report),
        ]

    async def close(self, _: web.Application) -> None:
        for chat in self._chats.values():
            await chat.close()
        self._uploads.close()

    async def _menu(self, _: web.Request) -> web.Response:
        menu = await asyncio.to_thread(lambda: self._solvers.menu)
        return json_response(menu | {"upload_limit": self._uploads.limit})

    async def _upload(self, request: web.Request) -> web.Response:
        upload = await self._uploads.add(request.query.get("name", ""), request.content.iter_any())
        return json_response(upload.describe())

    async def _thumbnail(self, request: web.Request) -> web.Response:
        return await image_response(request, self._uploads[request.match_info["upload"]].thumbnail)

    async def _ask(self, request: web.Request) -> web.Response:
        body = await read_json(request.clone(client_max_size=MAX_QUESTION_BYTES))
        ask = validate_as(AskRequest, body)
        chat = self._find_chat(ask.chat) if ask.chat else None
        uploads = [self._uploads[id] for id in ask.uploads]
        if sum(len(upload.parts) for upload in uploads) > MAX_IMAGES:
            raise HttpError(413, f"a question may have at most {MAX_IMAGES:,} images and pages")
        count = len(chat.sessions) if chat else 1 + ask.compare
        sides = [
            await asyncio.to_thread(self._solvers.get, choice)
            for choice in (ask.choice, ask.choice.without_tools)[:count]
        ]
        chat = chat or UiChat([side.new_context() for side in sides])
        chat.ask([side.solver for side in sides], uploads, ask.text)
        self._chats.pop(chat.id, None)  # so that it counts as the latest
        self._chats[chat.id], self._choice_by_chat[chat.id] = chat, ask.choice
        await self._evict_old_chats()
        return json_response({"chat": chat.id})

    async def _evict_old_chats(self) -> None:
        for chat in list(self._chats.values())[:-MAX_CHATS]:
            if not any(chat.running) and chat.id in self._chats:
                del self._chats[chat.id], self._choice_by_chat[chat.id]
                await chat.close()

    async def _list(self, _: web.Request) -> web.Response:
        return json_response({"chats": list(map(_chat_summary, reversed(self._chats.values())))})

    async def _poll(self, request: web.Request) -> web.Response:
        """Long poll: wait until a chat is past `revision`, then return each session's new events.

        `seen0` and `seen1` are the numbers of events that the page already has.
        """
        chat = self._chat(request)
        await chat.wait_for_change(query_int(request, "revision", -1), LONG_POLL_SECONDS)
        choice, files = self._choice_by_chat[chat.id], [upload.name for upload in chat.uploads]
        export_args = self._solvers.source, self._solvers.options(choice), files, chat.questions[-1]
        sides = [
            {
                "running": running,
                "events": side.context.trajectory.since(query_int(request, f"seen{number}")),
            }
            for number, (side, running) in enumerate(zip(chat.sessions, chat.running, strict=True))
        ]
        return json_response(
            {
                "revision": chat.revision,
                "sides": sides,
                "questions": chat.questions,
                "files": files,
                "choice": choice.model_dump(),
                "command": to_shell_command(*export_args),
                "python": to_python_code(*export_args),
            }
        )

    async def _stop(self, request: web.Request) -> web.Response:
        await self._chat(request).stop()
        return json_response({})

    async def _image(self, request: web.Request) -> web.Response:
        chat = self._chat(request)
        return await image_response(request, chat.image(request.match_info["image"]))

    async def _report(self, request: web.Request) -> web.Response:
        return await report_response(self._chat(request).sessions[0].context.trajectory)

    def _chat(self, request: web.Request) -> UiChat:
        return self._find_chat(request.match_info["chat"])

    def _find_chat(self, id: str) -> UiChat:
        if id not in self._chats:
            reason = f"the server keeps its last {MAX_CHATS} until it stops"
            raise HttpError(404, f"this chat is gone ({reason}); ask a new question")
        return self._chats[id]


def _chat_summary(chat: UiChat) -> Json:
    trajectory = chat.sessions[0].context.trajectory
    answers = events_of_type((event for event in trajectory if not event.member), QuestionAnswered)
    return {
        "id": chat.id,
        "question": chat.questions[0],
        "follow_ups": len(chat.questions) - 1,
        "answer": answers[0].text if answers else "",
        "running": any(chat.running),
        "picture": next(iter(trajectory.images), None),
    }


def to_shell_command(
    source: ConfigSource, options: ConfigOverrides, files: Sequence[str], text: str
) -> str:
    """The `ovl ask` command that asks the same question with the same settings."""
    flags = []
    for name, value in (_given_options(source, options) | {"cache": options.cache}).items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, list):
            flags += [flag, ",".join(value) or "none"]
        elif value is not None:
            flags += [flag] if value is True else [flag, str(value)]
    words = [*files, text]
    looks_like_a_flag = any(word.startswith("-") for word in words)
    rest = [*flags, "--", *words] if looks_like_a_flag else [*words, *flags]
    return shlex.join(["ovl", "ask", *rest])


def to_python_code(
    source: ConfigSource, options: ConfigOverrides, files: Sequence[str], text: str
) -> str:
    """The Python program that asks the same question with the same settings."""
    given = _given_options(source, options)
    settings = (f"{name}={_python_literal(value)}" for name, value in given.items())
    return (
        "from openvlharness import build_agent\n\n"
        f"agent = build_agent({', '.join(settings)})\n"
        f"answer = agent.ask({', '.join(map(_python_literal, [*files, text]))})\n"
        "print(answer)\n"
    )


def _given_options(source: ConfigSource, options: ConfigOverrides) -> Json:
    values: Json = {"config": os.fspath(source) if isinstance(source, str | os.PathLike) else None}
    values |= {name: getattr(options, name) for name in EXPORTED_OPTIONS}
    return {name: redact_settings(v) for name, v in values.items() if v not in (None, False)}


def _python_literal(value: object) -> str:
    return repr(value) if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)
