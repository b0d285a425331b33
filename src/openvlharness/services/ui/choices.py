"""The solver settings that the page may change, and the solvers that they lead to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

from pydantic import BaseModel, ConfigDict

from openvlharness.agents.solver import Solver
from openvlharness.base.errors import ConfigError
from openvlharness.base.redact import redact_settings
from openvlharness.base.text import Json
from openvlharness.bootstrap.agent import fresh_context
from openvlharness.bootstrap.models import Models
from openvlharness.bootstrap.parts import Parts
from openvlharness.bootstrap.solver import agent_or_team
from openvlharness.bootstrap.tools import RECIPES, chosen_tools, plugin_names, wire_tools
from openvlharness.config.load import ConfigSource, load_config
from openvlharness.config.options import Options
from openvlharness.context import Context
from openvlharness.models.local.model import CPU_MODEL, GPU_MODEL
from openvlharness.models.registry import registry
from openvlharness.runtime import Runtime

KEPT_SOLVERS = 8


class Choice(BaseModel):
    """The server's address is not among them, so that no request can send a key elsewhere."""

    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    model: str = ""
    strategy: str | None = None
    tools: tuple[str, ...] = ()
    topology: str = "none"
    team_size: int | None = None
    communication: str = "freeform"

    @property
    def without_tools(self) -> Choice:
        return Choice(model=self.model, strategy="direct")


@dataclass(frozen=True)
class Wired:
    solver: Solver
    new_context: Callable[[], Context]


class Choices:
    """`source` and `options` are the command's. All solvers share `runtime`, and so its weights."""

    def __init__(
        self,
        source: ConfigSource,
        options: Options,
        runtime: Runtime,
        backends: Mapping[str, object] | None = None,
    ) -> None:
        self.source = source
        self.runtime = runtime
        self.config = load_config(source, options)
        self._options = options
        self._backends = backends or {}
        self.wired = lru_cache(KEPT_SOLVERS)(self._wire)
        self.initial = self._as_started()

    def options(self, choice: Choice) -> Options:
        """The command's options, with what the page has changed."""
        given = choice.model_dump()
        changed = {k: v for k, v in given.items() if v != getattr(self.initial, k)}
        if not choice.model:
            changed.pop("model", None)
        if choice.topology == "none" and self.initial.topology != "none":
            changed["prompts"] = None  # they are for the team's roles
        if choice.topology in ("none", "single"):
            changed |= {"team_size": None, "communication": None}
        return replace(self._options, **changed)

    @cached_property
    def menu(self) -> Json:
        """What the page offers. It imports the tools' backends, so read it off the event loop."""
        entry = self.config.services.models[self.config.main_model]
        unflagged = load_config(self.source, replace(self._options, strategy=None))
        tools = [(key, recipe.local) for key, recipe in RECIPES.items()]
        tools += [(name, True) for name in plugin_names()]
        return {
            "initial": self.initial.model_dump(),
            "server": redact_settings(entry.base),
            "models": [] if entry.base or entry.discovery else _known_models(),
            "automatic": unflagged.agent.strategy is None,
            "tools": [
                {"key": key, "local": local, "problem": self._obstacle(key)} for key, local in tools
            ],
        }

    def _as_started(self) -> Choice:
        config, parts = self.config, self._parts(self._options)
        entry, off = config.services.models[config.main_model], agent_or_team(parts)[1]
        tools = [key for key, settings in chosen_tools(parts) if settings and key not in off]
        return Choice(
            model=entry.name or entry.alias or "",
            strategy=config.agent.strategy,
            tools=tuple(sorted([*tools, *config.capabilities.plugins])),
            topology=config.team.topology or "none",
            team_size=config.team.size,
            communication=config.team.communication,
        )

    def _obstacle(self, tool: str) -> str | None:
        try:
            wire_tools(self._parts(replace(self._options, tools=[tool])))
        except ConfigError as error:
            return str(error)
        return None

    def _wire(self, choice: Choice) -> Wired:
        parts = self._parts(self.options(choice))
        new_context = partial(fresh_context, parts.config, self.runtime.pixels)
        return Wired(agent_or_team(parts)[0], new_context)

    def _parts(self, options: Options) -> Parts:
        config = load_config(self.source, options)
        return Parts(config, self.runtime, Models(config, self.runtime), self._backends)


def _known_models() -> list[str]:
    hosted = (a for a, fields in registry().aliases.items() if fields.get("adapter") == "responses")
    prefixes = (f"{provider}/" for provider in registry().providers)
    return [CPU_MODEL, GPU_MODEL, *prefixes, *(f"openai/{alias}" for alias in hosted)]
