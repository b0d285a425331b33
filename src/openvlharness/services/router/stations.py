"""The tools that a router serves, made by the same recipes as in an agent's own process."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from openvlharness.backends.protocols import Segmenter
from openvlharness.backends.router.wire import DINO
from openvlharness.base.errors import ConfigError
from openvlharness.bootstrap.models import Models
from openvlharness.bootstrap.parts import Parts
from openvlharness.bootstrap.spatial import Spatial, wire_spatial
from openvlharness.bootstrap.tools import RECIPES, backend_of, for_each_tool
from openvlharness.bootstrap.web import chosen_backend
from openvlharness.capabilities.coding import Compute
from openvlharness.capabilities.tool import Capability
from openvlharness.capabilities.zoom import Zoom
from openvlharness.config.schema import Config, Group
from openvlharness.runtime import Runtime
from openvlharness.sandbox import Limits

GROUPS: dict[str, Group] = {
    "grounding": "dino",
    "ocr": "ocr",
    "depth": "depth",
    "camera_pose": "depth",
    "text_search": "search",
    "image_search": "search",
    "web_visit": "webpage",
    "coding": "coding",
}
SPATIAL = ("grounding", "depth", "camera_pose")


@dataclass(frozen=True)
class Station:
    """One tool. `key` is its name in a configuration, and `name` the one that callers use.

    A web tool that lacks its key or publisher has that `problem` in place of a backend.
    `uncached` is the same tool for callers whose cache is off, if ours is on.
    `spatial` has the backends of the code agent that this tool turns on.
    """

    key: str
    name: str
    group: Group | None
    tool: Capability
    backend: Any
    backend_name: str
    segmenter: Segmenter | None = None
    problem: str | None = None
    uncached: Station | None = None
    spatial: Spatial | None = None


def wire_stations(
    config: Config, runtime: Runtime, own_backends: Mapping[str, object] | None = None
) -> tuple[list[Station], dict[str, str]]:
    """The stations, and for each tool that cannot work, the reason."""
    config = config.without_router()
    parts = Parts(config, runtime, Models(config, runtime), own_backends or {})
    stations, off = _stations(parts)
    if not stations:
        raise ConfigError("there is no tool to serve; plug-ins run beside the agent")
    if config.cache.mode == "on":  # weights and models are shared, so this costs no memory
        twins, _ = _stations(replace(parts, config=config.without_cache()))
        stations = [replace(s, uncached=twin) for s, twin in zip(stations, twins, strict=True)]
    return stations, off | {s.key: s.problem for s in stations if s.problem}


def _stations(parts: Parts) -> tuple[list[Station], dict[str, str]]:
    stations, off = for_each_tool(_station, parts)
    spatial = wire_spatial(parts, optional=True)  # its callers may never run code
    return [replace(s, spatial=spatial) if s.key in SPATIAL else s for s in stations], off


def _station(key: str, settings: Any, parts: Parts) -> Station:
    backend: Any = None
    problem, name = None, getattr(settings, "backend", "")
    try:
        name = name if RECIPES[key].local else chosen_backend(settings, parts)
        backend = backend_of(key, settings, parts)
    except ConfigError as error:
        if RECIPES[key].local:
            raise
        problem = str(error)  # the paper's files name all nine tools, whatever accounts one has
    tool: Capability
    if key == "coding":  # the caller runs the script, so this machine need not confine it
        tool = Compute(backend, parts.runtime.sandbox(), Limits())
        name = getattr(settings, "outside", None) or settings.generator
    elif key == "zoom":  # only published agents ask for it, and they expect the bare crop
        tool = Zoom(enlarge=False)
    else:
        tool = cast(Capability, RECIPES[key].tool(settings, backend, parts))
    station = Station(key, tool.name, GROUPS.get(key), tool, backend, name, problem=problem)
    if key != "grounding":
        return station
    return replace(
        station,
        name=DINO if name == "grounding_dino" else tool.name,
        group="sam3" if name == "sam3_segment" else "dino",
        segmenter=None if settings.masks == "never" else parts.own_backends.get("masks"),
    )
