"""The public functions that build an agent, and load its configuration."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from openvlharness.api.extracted_row import ExtractedRow
from openvlharness.api.reasoner import Reasoner
from openvlharness.base.errors import ConfigError
from openvlharness.builders.solver import build_solver
from openvlharness.config.load import ConfigOverrides, ConfigSource, load_config, parse_tool_names
from openvlharness.config.models import ServedModelSpec, resolve_model
from openvlharness.runtime import Runtime
from openvlharness.tools.base import Tool
from openvlharness.tools.function import as_tool

__all__ = ["build_agent", "load_agent_config", "resolved_model_id"]


def build_agent(
    config: ConfigSource = None,
    *,
    model: str | None = None,
    base_url: str | None = None,
    strategy: str | None = None,
    tools: str | Sequence[str | Tool | Callable[..., Any]] | None = None,
    backends: Mapping[str, object] | None = None,
    max_total_tokens: int | None = None,
    max_seconds: float | None = None,
    checked_only: bool | None = None,
    language: str | None = None,
    unconfined_code: bool = False,
    topology: str | None = None,
    team_size: int | None = None,
    communication: str | None = None,
    prompts: str | os.PathLike[str] | Mapping[str, str] | None = None,
    runtime: Runtime | None = None,
) -> Reasoner:
    """Build an agent, or a team, that answers questions about images, documents and videos.

    Nothing is loaded or contacted until the first question. The keywords override `config`.

    Args:
        config: A YAML file's path, a preset's name, or a dictionary.
        model: The model's name: a registered model, a served one, or one to run in this process.
        base_url: The URL of an OpenAI-compatible server that serves `model`.
        strategy: Who picks the tools: `tools`, `guided`, `code` or `direct`. By default it
            depends on the model and the input.
        tools: The tools to enable, in place of the default ones: keys of built-in tools such as
            `"zoom"`, functions, and `Capability` instances. A function, sync or async, needs a
            docstring and annotated parameters. The model passes an `Image` parameter by handle,
            and a `Context` parameter gets the question's context. The function may return text,
            numbers, JSON values, images or `Evidence`.
        backends: Objects that do the work of built-in tools, by tool key.
        max_total_tokens: The token budget of one question.
        max_seconds: The time limit of one question.
        checked_only: Whether to give `no_answer` in place of an answer that is `unchecked`.
        language: The Tesseract language of scans in another alphabet, such as `rus` or `rus+ukr`.
        unconfined_code: Whether model-written code runs without the sandbox.
        topology: Builds a team: `single`, `independent`, `sequential`, `centralized` or
            `decentralized`.
        team_size: The number of team members.
        communication: The team's message format: `freeform`, `semi_structured` or
            `structured_soft`.
        prompts: System prompts by role, or the path of a file that holds them.
        runtime: A `Runtime` whose connections, weights and sandbox are shared with other agents.
            Closing the agent leaves it open.

    Raises:
        InputError: The configuration is invalid, or something in `tools` cannot be a tool.
    """
    if callable(tools) or isinstance(tools, Tool):
        raise ConfigError("tools takes a list; put the tool in brackets")
    chosen = parse_tool_names(tools) if isinstance(tools, str) else tools
    names = None if chosen is None else [tool for tool in chosen if isinstance(tool, str)]
    custom_tools = [as_tool(tool) for tool in chosen or () if not isinstance(tool, str)]
    options = ConfigOverrides(
        model=model,
        base_url=base_url,
        strategy=strategy,
        tools=names,
        max_total_tokens=max_total_tokens,
        max_seconds=max_seconds,
        checked_only=checked_only,
        language=language,
        unconfined_code=unconfined_code,
        topology=topology,
        team_size=team_size,
        communication=communication,
        prompts=prompts,
    )
    agent = build_solver(load_config(config, options), runtime, custom_tools, backends or {})
    return replace(agent, _extract=_extract_files)


def _extract_files(*arguments: Any) -> list[ExtractedRow]:
    from openvlharness.evaluation.extraction import extract_files  # slow to import

    return extract_files(*arguments)


def load_agent_config(config: ConfigSource, *, save_raw_trace: bool = False) -> dict[str, Any]:
    """Load and validate a configuration, and return it as a dictionary for `build_agent`.

    Args:
        config: A YAML file's path, a preset's name, or a dictionary. `${NAME}` is expanded.
        save_raw_trace: Whether to ask the server for token ids, so that `generate` returns a raw
            trace.
    """
    loaded = load_config(config)
    data = loaded.model_dump(mode="json", exclude_unset=True)
    if save_raw_trace:
        data["services"]["models"][loaded.main_model]["return_token_ids"] = True
        load_config(data)
    return data


def resolved_model_id(config: ConfigSource) -> str:
    """Return the name under which a configuration's main model is served or downloaded.

    Args:
        config: A YAML file's path, a preset's name, or a dictionary.
    """
    loaded = load_config(config)
    model = resolve_model(loaded)
    if isinstance(model, ServedModelSpec):
        return model.profile.model_id
    from openvlharness.models.local import DEFAULT_CPU_MODEL, DEFAULT_GPU_MODEL
    from openvlharness.models.weights import best_device

    device = loaded.services.models[loaded.main_model].device
    return model.name or (DEFAULT_CPU_MODEL if best_device(device) == "cpu" else DEFAULT_GPU_MODEL)
