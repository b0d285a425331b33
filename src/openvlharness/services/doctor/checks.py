"""The checks of `ovl doctor`: models, router, backends, sandbox and plug-ins."""

from __future__ import annotations

import asyncio
import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

import orjson

from openvlharness.backends.embedding import MiniLmEmbedder
from openvlharness.backends.ocr import RapidOcr
from openvlharness.backends.probes import sample_image
from openvlharness.backends.tesseract import Tesseract
from openvlharness.backends.web.publishers import check_reachable
from openvlharness.backends.web.search import encode_thumbnail
from openvlharness.base.errors import ConfigError, RejectedError, UnavailableError
from openvlharness.base.http import HttpResponse
from openvlharness.base.text import did_you_mean, one_line, pluralize
from openvlharness.builders.backends import router_endpoint
from openvlharness.builders.context import BuildContext
from openvlharness.builders.models import list_served_models
from openvlharness.builders.tools import build_tools
from openvlharness.builders.web import WebToolSection, build_publisher, web_backend_name
from openvlharness.config.models import ServedModelSpec, resolve_model
from openvlharness.config.schema import Config, RouterClientSection, ToolsSection
from openvlharness.config.validation import TOKEN_VARIABLE
from openvlharness.context import Context
from openvlharness.models.pool import EndpointPool
from openvlharness.models.types import (
    ChatMessage,
    ImagePart,
    MessagePart,
    ModelReply,
    ModelRequest,
    ToolSpec,
)
from openvlharness.models.weights import best_device, gpu_problem
from openvlharness.runtime import Runtime
from openvlharness.services.doctor.probes import (
    CheckResult,
    CheckRunner,
    CheckStatus,
    ConfiguredBackend,
    ProbeWarning,
    backend_worker_url,
    configured_backends,
    probe_timeout,
)
from openvlharness.trajectory.events import EventListener

PROBE_TOOL = ToolSpec(
    "read_gauge",
    "Read the gauge with the given number.",
    {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]},
)
TOOL_CALLING_HINT = "start vLLM with --enable-auto-tool-choice and the model's --tool-call-parser"
PROBE_RETRY_SETTINGS = {"retry": 1}
ROUTER_TIMEOUT_SECONDS = 10.0


def run_checks(config: Config, runtime: Runtime, listener: EventListener) -> Iterator[CheckResult]:
    """Check every model, router, backend and plug-in of a configuration, downloading nothing."""
    with _hub_offline() as downloads_disabled:
        checker = CheckRunner.from_config(_with_few_retries(config), runtime, listener)
        checker = replace(checker, downloads_disabled=downloads_disabled)
        if importlib.util.find_spec("torch"):
            yield checker.check("device", _probe_device)
        for name in config.services.models:
            yield from check_model(name, checker)
        if client := config.services.client:
            yield (router := checker.check("router", partial(_probe_router, client, runtime)))
            if router.status == "failed":  # its backends can still be checked directly
                checker = checker.without_router()
        for configured in configured_backends(checker.build):
            yield from _check_backend(configured, checker)
        if config.capabilities.plugins:
            yield checker.check("plug-ins", partial(_probe_plugins, checker.build))


def check_model(name: str, checker: CheckRunner) -> Iterator[CheckResult]:
    """Check that the model `name` in `services.models` replies, sees images and calls tools."""
    probes, config = _ModelProbes(name, checker.build), checker.build.config
    yield checker.check(name, probes.text)
    if not probes.replied:
        return
    if pool := checker.build.models.pool(name):
        yield checker.check(f"{name} servers", partial(_probe_servers, pool))
    main, strategy = name == config.main_model, config.agent.strategy
    yield checker.check(f"{name} image", probes.image, optional=not main)
    if main and strategy in (None, "tools"):
        yield checker.check(f"{name} tools", probes.tool_call)
    if main and routes_by_embeddings(checker):
        yield checker.check("routing", probes.routing, optional=True)


def routes_by_embeddings(checker: CheckRunner) -> bool:
    """Whether the guided strategy will route questions by text embeddings.

    The main model must be available, since its profile is read.
    """
    build = checker.build
    profile = build.runtime.run(build.models.get().profile(Context()))
    default = "tools" if profile.calls_tools else "guided"
    return profile.routing == "embeddings" and (build.config.agent.strategy or default) == "guided"


async def _probe_device(_: Context) -> str:
    if problem := await asyncio.to_thread(gpu_problem):
        raise ProbeWarning(f"the CPU is used: {problem}")
    return f"in-process models run on {best_device()}"


async def _probe_servers(pool: EndpointPool, _: Context) -> str:
    health = await pool.health()
    if causes := list(filter(None, health.values())):
        raise ProbeWarning(f"{len(causes)} of {len(health)} cannot be used: {' | '.join(causes)}")
    return f"has {pluralize(len(health), 'server')} up"


class _ModelProbes:
    """The health probes of one configured language model."""

    def __init__(self, name: str, build: BuildContext) -> None:
        self.replied = False
        self._name = name
        self._build = build
        self._main = name == build.config.main_model

    async def text(self, context: Context) -> str:
        try:
            reply = await self._ask(context, "Say the word ready.")
        except UnavailableError as error:
            # Gateways omit models from their lists, so the list only serves to explain a failure.
            served, names = self._served, await self._list_models()
            if served and names and served.profile.model_id not in names:
                hint = did_you_mean(served.profile.model_id, list(names)[:500])
                raise UnavailableError(f"{error}; {one_line(hint, 200)}") from None
            raise
        if not reply.text.strip():
            raise UnavailableError("its reply has no text; if it reasons first, raise max_tokens")
        self.replied = True
        model, served = self._build.models.get(self._name).name, self._served
        limit = self._build.config.agent.max_context_length if self._main else None
        if limit and (window := (await self._list_models()).get(model)) and window < limit:
            context.degrade(
                "window",
                f"Its window is {window:,} tokens; lower agent.max_context_length from {limit:,}, "
                "or raise the server's --max-model-len",
            )
        return f"{model} replies {f'at {served.base}' if served else 'in this process'}"

    async def image(self, context: Context) -> str:
        question = "What colour is this picture? Answer in one word."
        try:
            reply = await self._ask(context, ImagePart(sample_image("red", "")), question)
        except RejectedError as error:
            raise UnavailableError(f"{error}; serve a vision model") from None
        if not re.search(r"\b(red|crimson|scarlet)\b", reply.text.lower()):
            raise UnavailableError(
                f"it called a red image '{one_line(reply.text, 60)}', so it may not get images; "
                "serve a vision model"
            )
        return "sees an image"

    async def tool_call(self, context: Context) -> str:
        required = self._build.config.agent.strategy == "tools"
        advice = f"{TOOL_CALLING_HINT}, or use --strategy guided"
        if not (await self._build.models.get().profile(context)).calls_tools:
            if required:
                raise UnavailableError("it cannot call tools; use --strategy guided")
            return "cannot call tools, so the harness picks them (the guided strategy)"
        try:
            reply = await self._ask(context, "Use your tool to read gauge 7.", tools=(PROBE_TOOL,))
        except RejectedError as error:
            if error.reason != "tools_refused":
                raise
            if required:
                raise UnavailableError(f"{error}; {advice}") from None
            fallback = f"{error}, so the guided strategy is used"
            raise ProbeWarning(f"{fallback}; {TOOL_CALLING_HINT}") from None
        calls = reply.message.calls
        if not any(call.name == PROBE_TOOL.name and not call.problem for call in calls):
            raise UnavailableError(f"it made no valid call when told to; {advice}")
        if reply.calls_in_text and self._served:
            raise ProbeWarning(
                f"the server leaves calls in the text, where the client parses them; "
                f"{TOOL_CALLING_HINT}"
            )
        return "calls a tool"

    async def routing(self, context: Context) -> str:
        await MiniLmEmbedder(self._build.runtime.weights).embed(["How many?"], context)
        return "embedded a question"

    async def _ask(
        self, context: Context, *parts: MessagePart, tools: tuple[ToolSpec, ...] = ()
    ) -> ModelReply:
        message = ChatMessage("user", parts, purpose="question")
        request = ModelRequest((message,), tools, role="probe")
        async with probe_timeout(self._served.base if self._served else None):
            return await self._build.models.get(self._name).complete(request, context)

    @cached_property
    def _served(self) -> ServedModelSpec | None:
        model = resolve_model(self._build.config, self._name)
        return model if isinstance(model, ServedModelSpec) else None

    async def _list_models(self) -> dict[str, int | None]:
        if self._served:
            pool = self._build.models.pool(self._name)
            return await list_served_models(self._served, pool, self._build.runtime.http)
        return {}


def _check_backend(configured: ConfiguredBackend, checker: CheckRunner) -> Iterator[CheckResult]:
    build, routed = checker.build, checker.build.config.services.client is not None
    try:
        backend = configured.resolve(build)
    except ConfigError as error:
        status: CheckStatus = "warning" if configured.optional else "failed"
        yield CheckResult(configured.key, status, str(error))
        return
    location = "the router" if routed else backend_worker_url(backend)
    if location:  # `ovl fetch` cannot download another server's weights
        checker = replace(checker, downloads_disabled=False)
    if not routed and isinstance(configured.settings, WebToolSection):
        location = web_backend_name(configured.settings, build)
    if location == "serper_image_search":
        yield (published := checker.check("publisher", partial(_probe_publisher, build)))
        if published.status != "ok":
            return

    async def probe(context: Context) -> str:
        assert configured.operation.probe is not None
        async with probe_timeout(None if location == "folder_search" else location):
            outcome = await configured.operation.probe(backend, context)
        return f"{outcome}, through {location}" if location else outcome

    # Without a router the coder is one of the models, which were probed already.
    if configured.operation.probe and (routed or configured.key != "coding"):
        yield checker.check(configured.key, probe, optional=configured.optional)
    if isinstance(engine := getattr(backend, "backend", backend), RapidOcr):
        yield checker.check("ocr languages", partial(_probe_languages, engine.tesseract))
    if configured.key == "coding":
        yield checker.check("sandbox", partial(_probe_sandbox, build), optional=configured.optional)


async def _probe_languages(tesseract: Tesseract, _: Context) -> str:
    built_in = "Latin letters, Chinese and Japanese are built in"
    if packs := [pack for pack in tesseract.languages if pack not in ("eng", "osd")]:
        return f"{built_in}; Tesseract adds {one_line(', '.join(packs), 200)}"
    # Most users need no other alphabet, so this is no warning.
    missing = "a Tesseract language" if tesseract.languages else "Tesseract"
    example = "apt install tesseract-ocr tesseract-ocr-rus"
    return f"{built_in}; scans in other alphabets need {missing}, as in: {example}"


async def _probe_router(client: RouterClientSection, runtime: Runtime, _: Context) -> str:
    endpoint, url = router_endpoint(client), client.base_url

    def read(reply: HttpResponse) -> str:
        if reply.status == 401:
            raise UnavailableError(f"{url} wants its token; set {TOKEN_VARIABLE}")
        try:
            names = [tool["tool_name"] for tool in orjson.loads(reply.body).values()]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UnavailableError(
                f"{url} is not a router (HTTP {reply.status}); check services.client.base_url"
            ) from None
        return f"serves {pluralize(len(names), 'tool')} at {url}"

    listing = replace(endpoint, url=f"{url}/tools", timeout=ROUTER_TIMEOUT_SECONDS, retries=0)
    return await runtime.http.get(listing, {}, read)


async def _probe_publisher(build: BuildContext, _: Context) -> str:
    jpeg = encode_thumbnail(sample_image().pixels())
    url = await build_publisher(build.backends.serper_image_search.publisher).publish(jpeg)
    await check_reachable(url, jpeg)
    return "published an image, and fetched it back"


async def _probe_sandbox(build: BuildContext, context: Context) -> str:
    unconfined = build.backends.python_executor_local.unconfined
    async with build.runtime.sandbox(unconfined=unconfined).open() as kernel:
        result = await kernel.run("import numpy\nprint(numpy.prod([6, 7]))")
    if result.output.strip() != "42":
        cause = result.error.message if result.error else "its output is wrong"
        raise UnavailableError(f"a script failed ({cause}); reinstall numpy and openvlharness")
    if unconfined:
        context.degrade("unconfined", "It had all your rights, as asked")
    return "ran a script" if unconfined else "ran a script, confined"


async def _probe_plugins(build: BuildContext, _: Context) -> str:
    capabilities = build.config.capabilities.model_copy(update={"tools": ToolsSection()})
    config = build.config.model_copy(update={"capabilities": capabilities})
    tools = build_tools(replace(build, config=config))[0]
    return f"loaded {', '.join(tool.name for tool in tools)}"


def _with_few_retries(config: Config) -> Config:
    """Limit retries, so that a failing server is reported at once and not after minutes."""
    services = config.services
    models = {
        name: entry.model_copy(update=PROBE_RETRY_SETTINGS)
        for name, entry in services.models.items()
    }
    client = services.client and services.client.model_copy(update=PROBE_RETRY_SETTINGS)
    services = services.model_copy(update={"models": models, "client": client})
    return config.model_copy(update={"services": services})


@contextmanager
def _hub_offline() -> Iterator[bool]:
    """Put the model hub in offline mode, and yield whether it was online before.

    If the user had set offline mode, missing weights are an error, since no run will download them.
    """
    if importlib.util.find_spec("huggingface_hub") is None:
        yield False
        return
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield not before
    finally:
        constants.HF_HUB_OFFLINE = before
