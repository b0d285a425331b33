"""What a model's server says that it serves."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from pathlib import Path

import orjson

from openvlharness.base.errors import OvlError
from openvlharness.base.http import Endpoint, HttpClient, Response
from openvlharness.config.models import Served
from openvlharness.context import Context
from openvlharness.models.discovery import servers_in
from openvlharness.models.pool import EndpointPool

LISTING_SECONDS = 10.0


async def served_weights(served: Served, http: HttpClient) -> str | None:
    """The weights behind the model's name, if its server says, as vLLM does in `root`."""

    def read(reply: Response) -> str | None:
        cards = orjson.loads(reply.body)["data"]
        return {card["id"]: card.get("root") for card in cards}.get(served.profile.model_id)

    bases = list(served.bases)
    if found := served.discovery:
        with suppress(OvlError):
            listed = await asyncio.to_thread(lambda: servers_in(Path(found.file).expanduser()))
            bases = list(listed.get(served.profile.model_id, ()))
    for base in bases:
        endpoint = Endpoint(f"{base}/models", served.key, LISTING_SECONDS, retries=0)
        with suppress(OvlError, ValueError, LookupError, TypeError, AttributeError):
            return await http.get(endpoint, {}, read)
    return None


async def listed_models(
    served: Served, pool: EndpointPool | None, http: HttpClient
) -> dict[str, int | None]:
    """Each with its window if the server says, as vLLM does. Empty if there is no listing."""

    def read(reply: Response) -> dict[str, int | None]:
        cards = orjson.loads(reply.body)["data"]
        return {str(c["id"]): int(c.get("max_model_len") or 0) or None for c in cards}

    if base := await pool.address(Context()) if pool else served.base:
        endpoint = Endpoint(f"{base}/models", served.key, LISTING_SECONDS, retries=0)
        with suppress(OvlError, ValueError, LookupError, TypeError, AttributeError):
            return await http.get(endpoint, {}, read)
    return {}
