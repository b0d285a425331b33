"""Probe completions: text, an image and a tool call."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial

from openvlharness.backends.embedder import MiniLm
from openvlharness.base.errors import RejectedError, UnavailableError
from openvlharness.base.text import counted, nearest, one_line
from openvlharness.bootstrap.listed import listed_models
from openvlharness.bootstrap.parts import Parts
from openvlharness.config.models import Served, resolve_model
from openvlharness.context import Context
from openvlharness.models.messages import Message, Part, Picture, Reply, Request, ToolSpec
from openvlharness.models.pool import EndpointPool
from openvlharness.services.checks.findings import Caution, Checker, Finding, deadline
from openvlharness.services.checks.trials import sample

TOOL = ToolSpec(
    "read_gauge",
    "Read the gauge with the given number.",
    {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]},
)
TOOL_FLAGS = "start vLLM with --enable-auto-tool-choice and the model's --tool-call-parser"


def check_model(name: str, checker: Checker) -> Iterator[Finding]:
    """`name` is the model's key in `services.models`."""
    probes, config = _Probes(name, checker.parts), checker.parts.config
    yield checker.check(name, probes.text)
    if not probes.replied:
        return
    if pool := checker.parts.models.pool(name):
        yield checker.check(f"{name} servers", partial(_servers, pool))
    main, strategy = name == config.main_model, config.agent.strategy
    yield checker.check(f"{name} image", probes.image, optional=not main)
    if main and strategy in (None, "tools"):
        yield checker.check(f"{name} tools", probes.tool_call)
    if main and routes_by_embeddings(checker):
        yield checker.check("routing", probes.routing, optional=True)


def routes_by_embeddings(checker: Checker) -> bool:
    """For a main model that is known to be there."""
    parts = checker.parts
    profile = parts.runtime.run(parts.models.get().profile(Context()))
    usual = "tools" if profile.calls_tools else "guided"
    return profile.routing == "embeddings" and (parts.config.agent.strategy or usual) == "guided"


async def _servers(pool: EndpointPool, _: Context) -> str:
    health = await pool.health()
    if causes := list(filter(None, health.values())):
        raise Caution(f"{len(causes)} of {len(health)} cannot be used: {' | '.join(causes)}")
    return f"has {counted(len(health), 'server')} up"


class _Probes:
    def __init__(self, name: str, parts: Parts) -> None:
        self.replied = False
        self._name = name
        self._parts = parts
        self._main = name == parts.config.main_model

    async def text(self, context: Context) -> str:
        try:
            reply = await self._ask(context, "Say the word ready.")
        except UnavailableError as error:
            # Gateways leave names out of their lists, so this only explains a failure.
            served, names = self._served(), await self._listed()
            if served and names and served.profile.model_id not in names:
                hint = nearest(served.profile.model_id, list(names)[:500])
                raise UnavailableError(f"{error}; {one_line(hint, 200)}") from None
            raise
        if not reply.text.strip():
            raise UnavailableError("its reply has no text; if it reasons first, raise max_tokens")
        self.replied = True
        model, served = self._parts.models.get(self._name).name, self._served()
        wanted = self._parts.config.agent.max_context_length if self._main else None
        if wanted and (window := (await self._listed()).get(model)) and window < wanted:
            context.degrade(
                "window",
                f"Its window is {window:,} tokens; lower agent.max_context_length from {wanted:,}, "
                "or raise the server's --max-model-len",
            )
        return f"{model} replies {f'at {served.base}' if served else 'in this process'}"

    async def image(self, context: Context) -> str:
        question = "What colour is this picture? Answer in one word."
        try:
            reply = await self._ask(context, Picture(sample("red", "")), question)
        except RejectedError as error:
            raise UnavailableError(f"{error}; serve a vision model") from None
        if not re.search(r"\b(red|crimson|scarlet)\b", reply.text.lower()):
            raise UnavailableError(
                f"it called a red picture '{one_line(reply.text, 60)}', so it may not get images; "
                "serve a vision model"
            )
        return "sees a picture"

    async def tool_call(self, context: Context) -> str:
        insisted = self._parts.config.agent.strategy == "tools"
        if not (await self._parts.models.get().profile(context)).calls_tools:
            if insisted:
                raise UnavailableError("it cannot call tools; use --strategy guided")
            return "cannot call tools, so the harness picks them (the guided strategy)"
        try:
            reply = await self._ask(context, "Use your tool to read gauge 7.", tools=(TOOL,))
        except RejectedError as error:
            if error.why != "tools_refused":
                raise
            if insisted:
                raise UnavailableError(f"{error}; {TOOL_FLAGS}, or use --strategy guided") from None
            raise Caution(f"{error}, so the guided strategy is used; {TOOL_FLAGS}") from None
        if not any(call.name == TOOL.name and not call.problem for call in reply.message.calls):
            raise UnavailableError(
                f"it made no valid call when told to; {TOOL_FLAGS}, or use --strategy guided"
            )
        if reply.calls_in_text and self._served():
            raise Caution(f"the server leaves calls in the text, where we read them; {TOOL_FLAGS}")
        return "calls a tool"

    async def routing(self, context: Context) -> str:
        await MiniLm(self._parts.runtime.weights).embed(["How many?"], context)
        return "embedded a question"

    async def _ask(self, context: Context, *parts: Part, tools: tuple[ToolSpec, ...] = ()) -> Reply:
        request = Request((Message("user", parts, purpose="question"),), tools, role="probe")
        async with deadline(served.base if (served := self._served()) else None):
            return await self._parts.models.get(self._name).complete(request, context)

    def _served(self) -> Served | None:
        model = resolve_model(self._parts.config, self._name)
        return model if isinstance(model, Served) else None

    async def _listed(self) -> dict[str, int | None]:
        if served := self._served():
            pool = self._parts.models.pool(self._name)
            return await listed_models(served, pool, self._parts.runtime.http)
        return {}
