"""The one place where a configuration becomes objects."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from openvlharness.api.reasoner import Reasoner
from openvlharness.base.errors import ConfigError
from openvlharness.bootstrap.solver import build_solver
from openvlharness.config.load import ConfigOverrides, ConfigSource, load_config, parse_tool_names
from openvlharness.config.models import ServedModelSpec, resolve_model
from openvlharness.runtime import Runtime
from openvlharness.tools.base import Tool

__all__ = ["build_agent", "load_agent_config", "resolved_model_id"]


def build_agent(
    config: ConfigSource = None,
    *,
    model: str | None = None,
    base_url: str | None = None,
    strategy: str | None = None,
    tools: str | Sequence[str | Tool] | None = None,
    backends: Mapping[str, object] | None = None,
    max_total_tokens: int | None = None,
    max_seconds: float | None = None,
    unconfined_code: bool = False,
    topology: str | None = None,
    team_size: int | None = None,
    communication: str | None = None,
    prompts: str | os.PathLike[str] | Mapping[str, str] | None = None,
    runtime: Runtime | None = None,
) -> Reasoner:
    """An agent from a YAML file or a dictionary, which the other arguments override.

    `tools` holds tool keys and tool objects. `backends` maps a tool's key to an object that does
    its work. With a `topology` the agent is a team. `prompts` are by role, or a file of them.
    Agents that are given one `runtime` share its connections and sandbox. Nothing is loaded or
    contacted until the first question.
    """
    chosen = parse_tool_names(tools) if isinstance(tools, str) else tools
    names = None if chosen is None else [tool for tool in chosen if isinstance(tool, str)]
    objects = [tool for tool in chosen or () if not isinstance(tool, str)]
    for tool in objects:
        if not isinstance(tool, Tool) or isinstance(tool, type):
            raise ConfigError(f"{tool!r} is not a tool: give an instance of a Capability")
    options = ConfigOverrides(
        model=model,
        base_url=base_url,
        strategy=strategy,
        tools=names,
        max_total_tokens=max_total_tokens,
        max_seconds=max_seconds,
        unconfined_code=unconfined_code,
        topology=topology,
        team_size=team_size,
        communication=communication,
        prompts=prompts,
    )
    return build_solver(load_config(config, options), runtime, objects, backends or {})


def load_agent_config(config: ConfigSource, *, save_raw_trace: bool = False) -> dict[str, Any]:
    """The checked configuration, with its variables expanded, as `build_agent` takes it."""
    loaded = load_config(config)
    data = loaded.model_dump(mode="json", exclude_unset=True)
    if save_raw_trace:
        data["services"]["models"][loaded.main_model]["return_token_ids"] = True
        load_config(data)
    return data


def resolved_model_id(config: ConfigSource) -> str:
    """The name under which the agent's model is served or downloaded."""
    loaded = load_config(config)
    model = resolve_model(loaded)
    if isinstance(model, ServedModelSpec):
        return model.profile.model_id
    from openvlharness.models.local import DEFAULT_CPU_MODEL, DEFAULT_GPU_MODEL
    from openvlharness.models.weights import best_device

    device = loaded.services.models[loaded.main_model].device
    return model.name or (DEFAULT_CPU_MODEL if best_device(device) == "cpu" else DEFAULT_GPU_MODEL)
