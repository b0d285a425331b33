"""Asking a worker which model it serves, since its address alone does not say."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from openvlharness.backends.workers.connection import Connection
from openvlharness.base.errors import UnavailableError
from openvlharness.base.http import Response
from openvlharness.base.text import Json
from openvlharness.context import Context
from openvlharness.memory.store import Memory

PROBE_SECONDS = 10


async def served_models(connection: Connection) -> dict[str, str] | None:
    """What each served name stands for. Empty if the server does not say, and None if it is down.

    vLLM and our own servers list models at `/v1/models`, with the weights in `root`. Other workers
    may name theirs at `/health`.
    """
    try:
        listed = (await _get(connection, "/v1/models")).get("data")
        cards = [c for c in listed if isinstance(c, dict)] if isinstance(listed, list) else []
        if cards:
            return {str(card.get("id")): str(card.get("root") or "") for card in cards}
        health = await _get(connection, "/health")
    except UnavailableError:
        return None
    keys = ("model", "model_id", "model_name", "model_path", "checkpoint")
    return {name: "" for key in keys if isinstance(name := health.get(key), str)}


def described(models: dict[str, str]) -> str:
    return ", ".join(f"{name} {root}".strip() for name, root in sorted(models.items()))


class WorkerIdentity:
    """Tells the cache which models are behind some workers. It asks once for each question."""

    def __init__(self, connections: Sequence[Connection]) -> None:
        self._connections = connections
        self._known: WeakKeyDictionary[Memory, str | None] = WeakKeyDictionary()

    async def __call__(self, context: Context) -> str | None:
        """None if one is down. A worker that names no model gets a new value for each question."""
        if context.memory not in self._known:
            served = [await served_models(connection) for connection in self._connections]
            names = [described(models or {}) or secrets.token_hex(8) for models in served]
            self._known.setdefault(context.memory, None if None in served else "; ".join(names))
        return self._known[context.memory]


async def _get(connection: Connection, route: str) -> Json:
    url = connection.endpoint.url + route
    endpoint = replace(connection.endpoint, url=url, timeout=PROBE_SECONDS, retries=0)
    return await connection.http.get(endpoint, {}, _body)


def _body(response: Response) -> Json:
    return (response.status == 200 and response.json_object()) or {}
