"""The configuration that a benchmark is run with, and what identifies it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from openvlharness.api.reasoner import Reasoner
from openvlharness.base.json_text import json_hash
from openvlharness.base.redact import is_secret_name, redact_settings
from openvlharness.base.text import Json
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.bootstrap.models import Models
from openvlharness.config.evaluation import Prices
from openvlharness.config.models import Served, resolve_model
from openvlharness.config.schema import Config
from openvlharness.config.validation import validated
from openvlharness.context import Context
from openvlharness.trajectory.events import Noted
from openvlharness.trajectory.record import bodies

# Where things run, how patient we are, and how many at once: recorded, but no part of an identity.
CIRCUMSTANCE = re.compile(
    r"^(base|url|host|port|server|client|device|prices|retry|limits|discovery)$"
    r"|_urls?$|timeout|^(local_files_only|return_token_ids)$"
)
FALLBACK = "_fallback"  # how the kind of such a note ends


def config_for(benchmark: Benchmark, config: Config) -> Config:
    """With the benchmark's defaults under the user's own choices."""
    defaults = dict(benchmark.defaults)
    if config.agent.strategy == "direct":
        defaults.pop("capabilities", None)
        if config.team.topology is None:
            defaults.pop("team", None)
    data = _over(defaults, as_given(config))
    if config.evaluation.save_raw_trace:
        data["services"]["models"][config.main_model]["return_token_ids"] = True
    return validated(Config, data)


def baseline_of(config: Config) -> Config:
    """The same model alone: no tools, no team and no prompts of ours to tune."""
    data = as_given(config)
    data["agent"] = data.get("agent", {}) | {"strategy": "direct"}
    return validated(Config, {k: v for k, v in data.items() if k not in ("team", "capabilities")})


def as_given(config: Config) -> Json:
    return config.model_dump(mode="json", exclude_unset=True, by_alias=True)


def solver_name(config: Config) -> str:
    """Empty if the strategy is left to the model, since only its answers can tell."""
    if (team := config.team).topology in (None, "single"):
        return config.agent.strategy or ""
    return f"{team.topology} team" + (f" of {team.size}" if team.size else "")


def prices_of(config: Config) -> dict[str, Prices]:
    """By the name under which each model is called."""
    prices = {}
    for name, entry in config.services.models.items():
        model = resolve_model(config, name)
        called = model.profile.model_id if isinstance(model, Served) else model.name
        if entry.prices and called:
            prices[called] = entry.prices
    return prices


def essence(config: Config) -> Json:
    """All that can change an answer. Defaults are left out, since each release adds some."""
    data = config.model_dump(mode="json", exclude_defaults=True, exclude={"cache", "evaluation"})
    if len(models := data.get("services", {}).get("models", {})) == 1:  # its key is only a label
        data["services"]["models"] = {"main": models[config.main_model]}
    for section in ("services", "code"):
        data[section] = _without_circumstances(data.get(section, {}))
    data["capabilities"] = redact_settings(data.get("capabilities"))  # outside backends' options
    return {section: value for section, value in data.items() if value}


@dataclass(frozen=True)
class Resolved:
    """What a configuration turned out to mean on this machine."""

    model: str
    profile: Json
    prompts: dict[str, str]
    fallbacks: dict[str, str]
    extras: tuple[str, ...] = ()

    @property
    def identity(self) -> Json:
        return {
            "model": self.model,
            "prompts": {role: json_hash(text)[:16] for role, text in self.prompts.items()},
            "fallbacks": sorted(self.fallbacks),
            "extras": list(self.extras),
        }


def solver_identity(config: Config, resolved: Resolved) -> Json:
    """What all the data sets of a run share, whatever their own defaults."""
    return {"model": resolved.model, "configuration": essence(config)}


async def resolve(config: Config, solver: Reasoner, context: Context) -> Resolved:
    """No served model is asked anything. A local one is downloaded, but not loaded."""
    model = Models(config, solver.runtime).get()
    profile = await model.profile(context)
    layout = await solver.layout(context)
    notes = bodies(context.trajectory, Noted)
    fallbacks = {note.kind: note.text for note in notes if note.kind.endswith(FALLBACK)}
    return Resolved(
        model.name,
        profile.model_dump(mode="json"),
        dict(layout.prompts),
        fallbacks,
        solver.recipe.extras,
    )


def _over(defaults: Json, given: Json) -> Json:
    """A choice of tools is one choice: it is not added to."""
    merged = defaults | given
    for key, default in defaults.items():
        if key != "tools" and isinstance(default, dict) and isinstance(given.get(key), dict):
            merged[key] = _over(default, given[key])
    return merged


def _without_circumstances(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    kept = {
        key: _without_circumstances(item)
        for key, item in value.items()
        if not (CIRCUMSTANCE.search(key) or is_secret_name(key))
    }
    return {key: item for key, item in kept.items() if item != {}}
