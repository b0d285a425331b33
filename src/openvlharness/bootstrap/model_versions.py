"""The versions of the models that a configuration names only by a folder or an address."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

from openvlharness.base.digests import model_digest
from openvlharness.base.http import Endpoint, HttpClient
from openvlharness.base.json_text import json_hash
from openvlharness.bootstrap.listed import served_weights
from openvlharness.config.keys import server_token
from openvlharness.config.load import backends_of
from openvlharness.config.models import InProcess, Served, resolve_model
from openvlharness.config.schema import Config
from openvlharness.config.vision import Worker
from openvlharness.runtime import Runtime


async def model_versions(config: Config, runtime: Runtime) -> dict[str, str]:
    """A value for each folder of weights and each server, which changes when its model does.

    A server that is down, or that names no model, has no entry.
    """
    versions = {}
    for service, entry in config.services.models.items():
        model = resolve_model(config, service)
        if isinstance(model, InProcess) and (digest := await _digest(model.name)):
            versions[f"the weights in {model.name}"] = digest
        if not isinstance(model, Served) or not (entry.base or entry.discovery):
            continue
        if root := await served_weights(model, runtime.http):
            versions[f"the weights served as {model.profile.model_id}"] = json_hash(root)[:16]
    if config.agent.strategy != "direct":
        tools = await tool_versions(config, runtime.http)
        versions |= {f"the {name}": version for name, version in tools.items()}
    return versions


async def tool_versions(config: Config, http: HttpClient) -> dict[str, str]:
    """The part of `model_versions` that is about the tools' backends."""
    # Imported here because they bring in aiohttp, which is slow to import.
    from openvlharness.backends.workers.connection import Connection
    from openvlharness.backends.workers.identity import described, served_models
    from openvlharness.bootstrap.routed import router_endpoint

    if client := config.services.client:
        behind = await served_models(Connection(http, router_endpoint(client))) or {}
        return {f"router's {name}": root for name, root in behind.items()}
    versions, used = {}, set(_backends_in_use(config))
    for name, entry in config.services.tools:
        if name not in used:
            continue
        if isinstance(entry, Worker) and entry.server_url:
            endpoint = Endpoint(entry.server_url, server_token(entry.token, "a worker's token"))
            version = described(await served_models(Connection(http, endpoint)) or {})
        else:
            version = await _digest(getattr(entry, "model", None)) or ""
        if version:
            versions[f"{name} model"] = version
    return versions


def backends_version(config: Config) -> str:
    """A hash of the models and engines that the configuration chooses for its tools."""
    sections = [*config.services.tools, *(config.capabilities.tools or ())]
    keys = {"backend", "engine", "model", "threshold", "postprocessing"}
    chosen = {
        name: choice
        for name, section in sections
        if section and (choice := section.model_dump(include=keys, exclude_defaults=True))
    }
    return json_hash(chosen)[:16]


def _backends_in_use(config: Config) -> Iterable[str]:
    if (named := config.capabilities.tools) is None:
        return [name for name, _ in config.services.tools]
    chosen = {key: settings.model_dump() for key, settings in named if settings is not None}
    geometry = ["reconstruct"] if chosen.keys() & {"depth", "camera_pose"} else []
    return [*geometry, *(name for key in chosen for name in backends_of(key, chosen[key]))]


async def _digest(name: str | None) -> str | None:
    return await asyncio.to_thread(model_digest, name)
