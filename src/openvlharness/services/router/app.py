"""The router's six published routes, and those that the code agent calls."""

from __future__ import annotations

from collections.abc import Sequence

import orjson
import pydantic
from aiohttp import web

from openvlharness.backends.router import wire
from openvlharness.backends.router.wire import Envelope, Execute, Meta, Problem
from openvlharness.backends.web.protocols import MAX_URLS, Shortfall
from openvlharness.backends.workers.spatial_wire import OUTLINE, RECONSTRUCT, TRACK
from openvlharness.base.errors import InputError, OvlError, ToolError, UnavailableError
from openvlharness.base.http import HttpClient
from openvlharness.base.redact import redact_settings
from openvlharness.base.schemas import validation_problems
from openvlharness.base.text import Json, nearest, one_line
from openvlharness.bootstrap.model_versions import backends_version, tool_versions
from openvlharness.capabilities.tool import BOX_FORMAT
from openvlharness.config.schema import Config, Group
from openvlharness.config.web import Summarised
from openvlharness.context import Context
from openvlharness.services.router.calls import resolve
from openvlharness.services.router.degradations import Degradations
from openvlharness.services.router.results import WORK
from openvlharness.services.router.stations import Station
from openvlharness.services.serving import Queue, Refusal, application, json_reply, log, read_json
from openvlharness.services.worker.app import route_handler
from openvlharness.services.worker.spatial import spatial_routes
from openvlharness.trajectory.record import degradations

LIMITS: dict[Group, int] = {
    "sam3": 1,
    "dino": 2,
    "ocr": 10,
    "depth": 1,
    "search": 4,
    "webpage": 8,
    "coding": 10,
}
UNGROUPED_LIMIT = 8  # zoom has no group, but decoding takes memory too


def router_app(config: Config, stations: Sequence[Station]) -> web.Application:
    routes, app = _Routes(config, stations), application()
    app.add_routes(
        [
            web.get("/health", routes.health),
            web.get("/v1/models", routes.models),
            web.get("/tools", routes.tools),
            web.get("/llm-schema", routes.llm_schema),
            web.get("/env", routes.env),
            web.get("/backend-status", routes.backend_status),
            web.post("/execute", routes.execute),
            *(web.post(path, routes.spatial) for path in (RECONSTRUCT, OUTLINE, TRACK)),
        ]
    )
    app.on_response_prepare.append(_sign)
    return app


async def _sign(_: web.Request, reply: web.StreamResponse) -> None:
    reply.headers[wire.OURS] = "1"


class _Routes:
    def __init__(self, config: Config, stations: Sequence[Station]) -> None:
        self._config, server = config, config.services.server
        self._services = redact_settings(
            config.services.model_dump(mode="json", exclude_unset=True)
        )
        self._stations = {s.name: s for s in sorted(stations, key=lambda s: s.name)}
        limits = {**LIMITS, **server.limits}
        self._queues = {
            group: Queue(limit, server.max_waiting, f"the {group} group")
            for group, limit in limits.items()
        }
        self._ungrouped = Queue(UNGROUPED_LIMIT, server.max_waiting)
        self._degradations = Degradations()
        self._replays = config.cache.mode == "replay"
        searches = (
            dict(config.services.tools).get(s.backend_name) for s in stations if s.group == "search"
        )
        self._summarises = any(isinstance(s, Summarised) and s.summarize for s in searches)

    async def health(self, _: web.Request) -> web.Response:
        return json_reply({"status": "ok", "tools": len(self._stations)})

    async def models(self, _: web.Request) -> web.Response:
        """The models behind the tools, so that a run can tell when one has been replaced."""
        http = HttpClient()
        try:
            versions = await tool_versions(self._config, http)
        finally:
            await http.close()
        versions["choice of backends"] = backends_version(self._config)
        cards = [{"id": name, "object": "model", "root": root} for name, root in versions.items()]
        return json_reply({"object": "list", "data": cards})

    async def tools(self, _: web.Request) -> web.Response:
        listed = self._stations.items()
        return json_reply({n: {"tool_name": n, "backend": s.backend_name} for n, s in listed})

    async def llm_schema(self, _: web.Request) -> web.Response:
        functions = (
            {"name": name, "description": s.tool.description, "parameters": s.tool.schema}
            for name, s in self._stations.items()
        )
        written = orjson.dumps([{"type": "function", "function": f} for f in functions]).decode()
        boxes = Context().box_format.description
        return json_reply(orjson.loads(written.replace(BOX_FORMAT, boxes)))

    async def env(self, _: web.Request) -> web.Response:
        search = {"num_results": 10, "keep_k": 3, "max_tokens": 4096, "thinking": False}
        return json_reply(
            {
                "config": self._services,
                "scope": "The services that this router was started with, without their secrets.",
                "search": {"summarize": self._summarises, "multimodal": True, **search},
                "webpage": {"max_urls": MAX_URLS, "max_tokens": 16384},
            }
        )

    async def backend_status(self, _: web.Request) -> web.Response:
        groups: Json = {
            group: {"limit": queue.limit, "in_flight": queue.in_flight}
            for group, queue in self._queues.items()
        }
        return json_reply({**groups, "degradations": self._degradations.to_json()})

    async def execute(self, request: web.Request) -> web.Response:
        try:
            call = Execute.model_validate(await read_json(request))
        except pydantic.ValidationError as error:
            raise Refusal(422, validation_problems(error)) from None
        envelope = Envelope(ok=False, tool_name=call.tool_name, tool_call_id=call.tool_call_id)
        if (station := self._station(call.tool_name)) is None:
            name = one_line(call.tool_name, 100)
            message = f"there is no tool {name}; {nearest(name, self._stations)}"
            envelope.error = Problem(code="tool_not_found", message=message)
            return json_reply(envelope.to_json(), 404)

        context, status, meta = Context(), 200, Meta()
        if wire.NO_CACHE in request.headers.get(wire.CACHE_HEADER, ""):
            station = station.uncached or station
            if self._replays:
                context.note("cache", "The router only replays its cache, so it cannot be off")
        async with (self._queues[station.group] if station.group else self._ungrouped).slot():
            try:
                if station.problem:
                    raise UnavailableError(f"{station.key} is not set up: {station.problem}")
                ours = wire.OURS in request.headers
                resolved = await resolve(station, call.args, context, ours=ours)
                envelope.result, meta = await WORK[station.key](resolved)
                envelope.ok = True
            except Exception as error:  # no backend's failure may be the router's
                status, envelope.error = _problem(station, error)
        meta.backend, envelope.meta = station.backend_name, meta
        meta.events = [e for e in context.trajectory if isinstance(e.body, wire.RELAYED)] or None
        noted = degradations(context.trajectory)
        for shortfall in meta.shortfalls or [Shortfall(n.kind, "noted", n.text) for n in noted]:
            self._degradations.add(station.name, shortfall)
        return json_reply(envelope.to_json(), status)

    async def spatial(self, request: web.Request) -> web.StreamResponse:
        """They take their turns in the group of the tool that turns them on."""
        for station in self._stations.values():
            if wire.NO_CACHE in request.headers.get(wire.CACHE_HEADER, ""):
                station = station.uncached or station
            if (has := station.spatial) is None or station.group is None:
                continue
            routes = spatial_routes(has.reconstructor, has.outliner, has.tracker)
            is_its = (request.path == RECONSTRUCT) != (station.key == "grounding")
            if is_its and (route := routes.get(request.path)):
                return await route_handler(route, self._queues[station.group])(request)
        raise Refusal(404, "its tool is off here; start the router with the agent's configuration")

    def _station(self, name: str) -> Station | None:
        """An agent that names no detector asks for grounding by its usual name."""
        dino = self._stations.get(wire.DINO) if name == wire.GROUNDING else None
        return self._stations.get(name, dino)


def _problem(station: Station, error: Exception) -> tuple[int, Problem]:
    detail = {"exception_type": type(error).__name__}
    if isinstance(error, ToolError):
        detail["code"] = error.code
    if isinstance(error, ToolError | InputError):
        return 400, Problem(message=str(error), detail=detail)
    known = isinstance(error, OvlError)
    message = str(error) if known else f"{type(error).__name__}; the router's log says more"
    log.error("%s failed: %s", station.name, message, exc_info=None if known else error)
    return 500, Problem(message=message, detail=detail)
