"""The solver settings that the web page may change, and the solvers that are built from them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache

from pydantic import BaseModel, ConfigDict

from openvlharness.api.reasoner import Reasoner
from openvlharness.base.errors import ConfigError
from openvlharness.base.redact import redact_settings
from openvlharness.base.text import Json
from openvlharness.builders.context import BuildContext
from openvlharness.builders.models import ConfiguredModels
from openvlharness.builders.solver import build_agent_or_team, build_solver
from openvlharness.builders.tools import (
    TOOL_RECIPES,
    build_tools,
    enabled_tools,
    plugin_tool_names,
)
from openvlharness.config.load import ConfigOverrides, ConfigSource, load_config
from openvlharness.models.local import DEFAULT_CPU_MODEL, DEFAULT_GPU_MODEL
from openvlharness.models.types import load_registry
from openvlharness.runtime import Runtime

MAX_CACHED_SOLVERS = 8


class SolverChoice(BaseModel):
    """The solver settings that a user picks on the page.

    The model server's URL is not one of them, so that no request can send an API key elsewhere.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    model: str = ""
    strategy: str | None = None
    tools: tuple[str, ...] = ()
    topology: str = "none"
    team_size: int | None = None
    communication: str = "freeform"

    @property
    def without_tools(self) -> SolverChoice:
        return SolverChoice(model=self.model, strategy="direct")


class SolverFactory:
    """Builds and caches a solver for each choice on the page, on top of the command's options.

    All solvers share `runtime`, and so its loaded weights.
    """

    def __init__(
        self,
        source: ConfigSource,
        options: ConfigOverrides,
        runtime: Runtime,
        backends: Mapping[str, object] | None = None,
    ) -> None:
        self.source = source
        self.runtime = runtime
        self.config = load_config(source, options)
        self._options = options
        self._backends = backends or {}
        self.get = lru_cache(MAX_CACHED_SOLVERS)(self._build)
        self.initial = self._initial_choice()

    def options(self, choice: SolverChoice) -> ConfigOverrides:
        """The command line's options, overridden by the settings that the page has changed."""
        chosen = choice.model_dump()
        changed = {k: v for k, v in chosen.items() if v != getattr(self.initial, k)}
        if not choice.model:
            changed.pop("model", None)
        if choice.topology == "none" and self.initial.topology != "none":
            changed["prompts"] = None  # they are for the team's roles
        if choice.topology in ("none", "single"):
            changed |= {"team_size": None, "communication": None}
        return replace(self._options, **changed)

    @cached_property
    def menu(self) -> Json:
        """The models and tools that the page offers. Blocking: it imports backends."""
        entry = self.config.services.models[self.config.main_model]
        without_flag = load_config(self.source, replace(self._options, strategy=None))
        tools = [(key, recipe.local) for key, recipe in TOOL_RECIPES.items()]
        tools += [(name, True) for name in plugin_tool_names()]
        return {
            "initial": self.initial.model_dump(),
            "server": redact_settings(entry.base),
            "models": [] if entry.base or entry.discovery else _known_models(),
            "automatic": without_flag.agent.strategy is None,
            "tools": [
                {"key": key, "local": local, "problem": self._unavailable_reason(key)}
                for key, local in tools
            ],
        }

    def _initial_choice(self) -> SolverChoice:
        config, build = self.config, self._build_context(self._options)
        entry = config.services.models[config.main_model]
        disabled_tools = build_agent_or_team(build).disabled_tools
        tools = [
            key for key, settings in enabled_tools(build) if settings and key not in disabled_tools
        ]
        return SolverChoice(
            model=entry.name or entry.alias or "",
            strategy=config.agent.strategy,
            tools=tuple(sorted([*tools, *config.capabilities.plugins])),
            topology=config.team.topology or "none",
            team_size=config.team.size,
            communication=config.team.communication,
        )

    def _unavailable_reason(self, tool: str) -> str | None:
        try:
            build_tools(self._build_context(replace(self._options, tools=[tool])))
        except ConfigError as error:
            return str(error)
        return None

    def _build(self, choice: SolverChoice) -> Reasoner:
        config = load_config(self.source, self.options(choice))
        return build_solver(config, self.runtime, (), self._backends)

    def _build_context(self, options: ConfigOverrides) -> BuildContext:
        config = load_config(self.source, options)
        models = ConfiguredModels(config, self.runtime)
        return BuildContext(config, self.runtime, models, self._backends)


def _known_models() -> list[str]:
    registry = load_registry()
    prefixes = [f"{provider}/" for provider in registry.providers]
    hosted = [a for a, fields in registry.aliases.items() if fields.get("adapter") == "responses"]
    return [DEFAULT_CPU_MODEL, DEFAULT_GPU_MODEL, *prefixes, *(f"openai/{a}" for a in hosted)]
