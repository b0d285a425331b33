"""The router's HTTP routes, which serve the tools' backends to agents on other machines."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence

import orjson
import pydantic
from aiohttp import web

from openvlharness.backends.remote import router
from openvlharness.backends.remote.router import ExecuteError, ExecuteMeta, ExecuteResponse
from openvlharness.backends.remote.wire import (
    COUNT_ROUTE,
    OUTLINE_ROUTE,
    RECONSTRUCT_ROUTE,
    TRACK_ROUTE,
)
from openvlharness.backends.web.types import MAX_URLS, Degradation
from openvlharness.base.errors import InputError, OvlError, ToolError, UnavailableError
from openvlharness.base.http import HttpClient
from openvlharness.base.redact import redact_settings
from openvlharness.base.schemas import format_validation_errors
from openvlharness.base.text import Json, did_you_mean, one_line
from openvlharness.builders.models import backends_version, tool_versions
from openvlharness.config.schema import Config, RouterGroup
from openvlharness.config.tools import SummarizerSection
from openvlharness.context import Context
from openvlharness.services.access import HttpError
from openvlharness.services.router_tools import ServedTool, parse_call
from openvlharness.services.serving import RequestQueue, create_app, json_response, log, read_json
from openvlharness.services.worker import route_handler
from openvlharness.services.worker_requests import spatial_routes
from openvlharness.tools.base import BOX_FORMAT_PLACEHOLDER
from openvlharness.trajectory.events import find_degradations

DEFAULT_GROUP_LIMITS: dict[RouterGroup, int] = {
    "sam3": 1,
    "dino": 2,
    "ocr": 10,
    "depth": 1,
    "search": 4,
    "webpage": 8,
    "coding": 10,
}
UNGROUPED_LIMIT = 8  # zoom has no group, but decoding takes memory too
# The words that start the log line of each kind of degradation. Operators search logs for them.
LOG_TOKENS = {
    "summarize": "SUMMARIZE_DEGRADED",
    "extract": "EXTRACT_DEGRADED",
    "image_host": "IMAGE_HOST_UNREACHABLE",
    "serper_account": "SERPER ACCOUNT-LEVEL FAILURE",
}
LOGGED_ONCE = ("serper_account", "detector_fallback")


class DegradationCounter:
    """Counts and logs a router's degraded results, for its `/backend-status` route."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._last: dict[str, Json] = {}

    def add(self, tool: str, degradation: Degradation) -> None:
        kind, reason = degradation.kind, degradation.reason
        if not (kind in LOGGED_ONCE and self._counts[kind]):
            token = LOG_TOKENS.get(kind, kind.upper())
            log.warning("%s tool=%s reason=%s: %s", token, tool, reason, one_line(degradation.text))
        self._counts.update((kind, f"{kind}:{reason}"))
        self._last[kind] = {"tool": tool, "reason": reason, "at": time.time()}

    def to_json(self) -> Json:
        return {"counts": dict(self._counts), "last": self._last}


def create_router_app(config: Config, served_tools: Sequence[ServedTool]) -> web.Application:
    routes, app = _RouterRoutes(config, served_tools), create_app()
    app.router.add_get("/health", routes.health)
    app.router.add_get("/v1/models", routes.models)
    app.router.add_get("/tools", routes.tools)
    app.router.add_get("/llm-schema", routes.llm_schema)
    app.router.add_get("/env", routes.env)
    app.router.add_get("/backend-status", routes.backend_status)
    app.router.add_post("/execute", routes.execute)
    for path in (RECONSTRUCT_ROUTE, OUTLINE_ROUTE, COUNT_ROUTE, TRACK_ROUTE):
        app.router.add_post(path, routes.spatial)
    app.on_response_prepare.append(_add_extensions_header)
    return app


async def _add_extensions_header(_: web.Request, reply: web.StreamResponse) -> None:
    reply.headers[router.EXTENSIONS_HEADER] = "1"


class _RouterRoutes:
    """The handlers of the router's HTTP routes."""

    def __init__(self, config: Config, served_tools: Sequence[ServedTool]) -> None:
        self._config, server = config, config.services.server
        self._served_tools = {s.name: s for s in sorted(served_tools, key=lambda s: s.name)}
        limits = {**DEFAULT_GROUP_LIMITS, **server.limits}
        self._queues: dict[str, RequestQueue] = {
            group: RequestQueue(limit, server.max_waiting, f"the {group} group")
            for group, limit in limits.items()
        }
        self._ungrouped = RequestQueue(UNGROUPED_LIMIT, server.max_waiting)
        self._degradations = DegradationCounter()

    async def health(self, _: web.Request) -> web.Response:
        return json_response({"status": "ok", "tools": len(self._served_tools)})

    async def models(self, _: web.Request) -> web.Response:
        """List the tools' models, so that a resumed run can detect that one was replaced."""
        http = HttpClient()
        try:
            versions = await tool_versions(self._config, http)
        finally:
            await http.close()
        versions["choice of backends"] = backends_version(self._config)
        cards = [{"id": name, "object": "model", "root": root} for name, root in versions.items()]
        return json_response({"object": "list", "data": cards})

    async def tools(self, _: web.Request) -> web.Response:
        tools = self._served_tools.items()
        return json_response({n: {"tool_name": n, "backend": s.backend_name} for n, s in tools})

    async def llm_schema(self, _: web.Request) -> web.Response:
        functions = (
            {"name": name, "description": s.tool.description, "parameters": s.tool.schema}
            for name, s in self._served_tools.items()
        )
        schema = orjson.dumps([{"type": "function", "function": f} for f in functions]).decode()
        boxes = Context().box_format.description
        return json_response(orjson.loads(schema.replace(BOX_FORMAT_PLACEHOLDER, boxes)))

    async def env(self, _: web.Request) -> web.Response:
        sections, tools = dict(self._config.services.tools), self._served_tools.values()
        searches = (sections.get(tool.backend_name) for tool in tools if tool.group == "search")
        summarizes = any(isinstance(s, SummarizerSection) and s.summarize for s in searches)
        search = {"num_results": 10, "keep_k": 3, "max_tokens": 4096, "thinking": False}
        services = self._config.services.model_dump(mode="json", exclude_unset=True)
        return json_response(
            {
                "config": redact_settings(services),
                "scope": "The services that this router was started with, without their secrets.",
                "search": {"summarize": summarizes, "multimodal": True, **search},
                "webpage": {"max_urls": MAX_URLS, "max_tokens": 16384},
            }
        )

    async def backend_status(self, _: web.Request) -> web.Response:
        groups: Json = {
            group: {"limit": queue.limit, "in_flight": queue.in_flight}
            for group, queue in self._queues.items()
        }
        return json_response({**groups, "degradations": self._degradations.to_json()})

    async def execute(self, request: web.Request) -> web.Response:
        """Run one tool call in its group's queue, and reply with the result or the error."""
        try:
            call = router.ExecuteRequest.model_validate(await read_json(request))
        except pydantic.ValidationError as error:
            raise HttpError(422, format_validation_errors(error)) from None
        envelope = ExecuteResponse(
            ok=False, tool_name=call.tool_name, tool_call_id=call.tool_call_id
        )
        if (served := self._find_tool(call.tool_name)) is None:
            name = one_line(call.tool_name, 100)
            message = f"there is no tool {name}; {did_you_mean(name, self._served_tools)}"
            envelope.error = ExecuteError(code="tool_not_found", message=message)
            return json_response(envelope.to_json(), 404)

        context, status, meta = Context(), 200, ExecuteMeta()
        if _bypasses_cache(request):
            served = served.uncached or served
            if self._config.cache.mode == "replay":
                context.note("cache", "The router only replays its cache, so it cannot be off")
        async with (self._queues[served.group] if served.group else self._ungrouped).slot():
            try:
                if served.setup_error:
                    raise UnavailableError(f"{served.key} is not set up: {served.setup_error}")
                native = router.EXTENSIONS_HEADER in request.headers
                parsed = await parse_call(served, call.args, context, native_client=native)
                assert served.operation.serve is not None
                reply = await served.operation.serve(parsed)
                envelope.ok, envelope.result, meta = True, reply.result, reply.meta
            except Exception as error:  # a failing backend must not take the router down
                status, envelope.error = _error_response(served, error)
        meta.backend, envelope.meta = served.backend_name, meta
        relayed = [e for e in context.trajectory if isinstance(e.body, router.RELAYED_EVENTS)]
        meta.events = relayed or None
        notes = find_degradations(context.trajectory)
        for degradation in meta.shortfalls or [Degradation(n.kind, "noted", n.text) for n in notes]:
            self._degradations.add(served.name, degradation)
        return json_response(envelope.to_json(), status)

    async def spatial(self, request: web.Request) -> web.StreamResponse:
        """Serve a reconstruct, outline, count or track request in the enabling tool's queue."""
        for served in self._served_tools.values():
            if _bypasses_cache(request):
                served = served.uncached or served
            if (backends := served.spatial) is None or served.group is None:
                continue
            routes = spatial_routes(
                backends.reconstructor, backends.outliner, backends.tracker, backends.counter
            )
            enables_route = (request.path == RECONSTRUCT_ROUTE) != (served.key == "grounding")
            if enables_route and (route := routes.get(request.path)):
                return await route_handler(route, self._queues[served.group])(request)
        advice = "start the router with the agent's configuration"
        raise HttpError(404, f"its tool is off here; {advice}")

    def _find_tool(self, name: str) -> ServedTool | None:
        """Look up a served tool. Grounding DINO also takes the general grounding tool's name."""
        dino = self._served_tools.get(router.DINO_TOOL) if name == router.GROUNDING_TOOL else None
        return self._served_tools.get(name, dino)


def _bypasses_cache(request: web.Request) -> bool:
    return router.NO_CACHE in request.headers.get(router.CACHE_HEADER, "")


def _error_response(served: ServedTool, error: Exception) -> tuple[int, ExecuteError]:
    """Map a tool's exception to an HTTP status and error. Tracebacks go only to the log."""
    detail = {"exception_type": type(error).__name__}
    if isinstance(error, ToolError):
        detail["code"] = error.code
    if isinstance(error, ToolError | InputError):
        return 400, ExecuteError(message=str(error), detail=detail)
    known = isinstance(error, OvlError)
    message = str(error) if known else f"{type(error).__name__}; the router's log says more"
    log.error("%s failed: %s", served.name, message, exc_info=None if known else error)
    return 500, ExecuteError(message=message, detail=detail)
