"""A record of the services that a run's tools used."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from openvlharness.base.errors import OvlError, UnavailableError
from openvlharness.base.files import write_atomically
from openvlharness.base.json_text import to_json
from openvlharness.base.redact import redact_settings
from openvlharness.base.text import Json
from openvlharness.config.schema import Config, RouterClient
from openvlharness.evaluation.solvers import as_given
from openvlharness.runtime import Runtime

FILE = "tool_env_snapshot.json"
SECONDS = 5.0


async def snapshot_tools(folder: Path, config: Config, runtime: Runtime) -> None:
    snapshot: Json = {"configured": as_given(config).get("services", {}), "server": None}
    if client := config.services.client:
        try:
            snapshot["server"] = await _router_environment(client, runtime)
        except OvlError as error:
            snapshot["server_error"] = str(error)
    write_atomically(folder / FILE, to_json(redact_settings(snapshot), indent=True))


async def _router_environment(client: RouterClient, runtime: Runtime) -> Json:
    from openvlharness.bootstrap.routed import router_endpoint

    url = f"{client.base_url}/env"
    endpoint = replace(router_endpoint(client), url=url, timeout=SECONDS, retries=0)
    reply = await runtime.http.get(endpoint, {}, lambda reply: reply)
    if reply.status != 200 or (environment := reply.json_object()) is None:
        raise UnavailableError(f"{url} answered with HTTP {reply.status}")
    return environment
