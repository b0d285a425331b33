"""The identity of a run: the settings that can change an answer, and how two identities differ.

A run is resumed only if its stored identity equals the current one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from openvlharness.api.reasoner import Reasoner
from openvlharness.base.redact import REDACTED, is_secret_name, redact_settings
from openvlharness.base.text import Json, json_hash, one_line
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.rows import Row
from openvlharness.builders.models import ConfiguredModels
from openvlharness.config.load import IMPLIED_PAPER_SETTINGS, PAPER_VERSION
from openvlharness.config.models import ServedModelSpec, resolve_model
from openvlharness.config.schema import Config, TokenPrices
from openvlharness.config.validation import validate_as
from openvlharness.context import Context
from openvlharness.evaluation.store import RowResult
from openvlharness.trajectory.events import NoteRecorded, events_of_type

# Addresses, devices, prices, timeouts and retries are recorded, but cannot change an answer.
NON_IDENTITY_KEYS = re.compile(
    r"^(base|url|host|port|server|client|device|prices|retry|limits|discovery)$"
    r"|_urls?$|timeout|^(local_files_only|return_token_ids)$"
)
FALLBACK_SUFFIX = "_fallback"  # ends the `kind` of every note that records a fallback
MAX_DIFFERENCES_LISTED = 3
PROMPTS_VERSION = 2  # of the built-in prompts; runs of 0.1.0 have none


def apply_benchmark_defaults(benchmark: Benchmark, config: Config) -> Config:
    """Merge a benchmark's default settings into a configuration. The user's settings win."""
    defaults = dict(benchmark.defaults)
    if config.agent.strategy == "direct":
        defaults.pop("capabilities", None)
        if config.team.topology is None:
            defaults.pop("team", None)
    data = _merge_defaults(defaults, explicit_settings(config))
    if config.evaluation.save_raw_trace:
        data["services"]["models"][config.main_model]["return_token_ids"] = True
    return validate_as(Config, data)


def baseline_config(config: Config) -> Config:
    """The configuration of the baseline: the same model, with no tools and no team."""
    data = explicit_settings(config)
    data["agent"] = data.get("agent", {}) | {"strategy": "direct"}
    return validate_as(Config, {k: v for k, v in data.items() if k not in ("team", "capabilities")})


def explicit_settings(config: Config) -> Json:
    """The configuration as JSON, with only the keys that were set explicitly."""
    return config.model_dump(mode="json", exclude_unset=True, by_alias=True)


def solver_name(config: Config) -> str:
    """The solver's display name: its strategy, or its team's topology and size.

    Empty if the strategy is chosen automatically, because then only the results can tell.
    """
    if (team := config.team).topology in (None, "single"):
        return config.agent.strategy or ""
    return f"{team.topology} team" + (f" of {team.size}" if team.size else "")


def model_prices(config: Config) -> dict[str, TokenPrices]:
    """The configured token prices, keyed by the model name that appears in usage records."""
    prices = {}
    for name, entry in config.services.models.items():
        model = resolve_model(config, name)
        model_name = model.profile.model_id if isinstance(model, ServedModelSpec) else model.name
        if entry.prices and model_name:
            prices[model_name] = entry.prices
    return prices


def config_fingerprint(config: Config) -> Json:
    """The part of a configuration that can change an answer, as JSON.

    Default values are left out, so that a new setting in a later release changes no fingerprint.
    """
    data = config.model_dump(mode="json", exclude_defaults=True, exclude={"cache", "evaluation"})
    for path, value in IMPLIED_PAPER_SETTINGS.items():
        *sections, key = path.split(".")
        parent = reduce(lambda outer, name: outer.get(name) or {}, sections, data)
        if config.agent_config_version == PAPER_VERSION and parent.get(key, ...) == value:
            del parent[key]
    if len(models := data.get("services", {}).get("models", {})) == 1:  # the key is only a label
        data["services"]["models"] = {"main": models[config.main_model]}
    for section in ("services", "code"):
        data[section] = _drop_non_identity_keys(data.get(section, {}))
    data["capabilities"] = redact_settings(data.get("capabilities"))  # plug-in backends' options
    return {section: value for section, value in data.items() if value}


@dataclass(frozen=True, kw_only=True)
class ResolvedSolver:
    """The model, prompts and fallbacks that a configuration resolved to on this machine."""

    model: str
    profile: Json
    prompts: dict[str, str]
    fallbacks: dict[str, str]
    """The warning of each fallback that was taken while resolving, by note kind."""
    extras: tuple[str, ...] = ()
    """The names of the Python objects, such as tools, that were passed beside the configuration."""

    @property
    def identity(self) -> Json:
        return {
            "model": self.model,
            "prompts": {role: json_hash(text)[:16] for role, text in self.prompts.items()},
            "prompts_version": PROMPTS_VERSION,
            "fallbacks": sorted(self.fallbacks),
            "extras": list(self.extras),
        }


def solver_identity(config: Config, resolved: ResolvedSolver) -> Json:
    """The identity that all datasets of a run share: the model and the user's configuration."""
    return {"model": resolved.model, "configuration": config_fingerprint(config)}


async def resolve_solver(config: Config, solver: Reasoner, context: Context) -> ResolvedSolver:
    """Resolve a solver's model, profile and prompts without running inference.

    A local model is downloaded, but not loaded.
    """
    model = await ConfiguredModels(config, solver.runtime).download(context)
    profile = await model.profile(context)
    layout = await solver.layout(context)
    notes = events_of_type(context.trajectory, NoteRecorded)
    fallbacks = {note.kind: note.text for note in notes if note.kind.endswith(FALLBACK_SUFFIX)}
    return ResolvedSolver(
        model=model.name,
        profile=profile.model_dump(mode="json"),
        prompts=dict(layout.prompts),
        fallbacks=fallbacks,
        extras=solver.recipe.extras,
    )


def _merge_defaults(defaults: Json, given: Json) -> Json:
    """Deep-merge settings over their defaults. A given `tools` mapping replaces the default."""
    merged = defaults | given
    for key, default in defaults.items():
        if key != "tools" and isinstance(default, dict) and isinstance(given.get(key), dict):
            merged[key] = _merge_defaults(default, given[key])
    return merged


def _drop_non_identity_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    remaining = {
        key: _drop_non_identity_keys(item)
        for key, item in value.items()
        if not (NON_IDENTITY_KEYS.search(key) or is_secret_name(key))
    }
    return {key: item for key, item in remaining.items() if item != {}}


def dataset_identity(
    benchmark: Benchmark, rows: Sequence[Row], config: Config, resolved: ResolvedSolver
) -> Json:
    """The identity of one dataset within a run: solver, benchmark settings and selected rows.

    The judge is left out, because each verdict's fingerprint already covers it.
    """
    settings = benchmark.settings.model_dump(mode="json", exclude_defaults=True)
    return {
        **resolved.identity,
        "configuration": config_fingerprint(config),
        "settings": redact_settings(settings),
        "asking": benchmark.identity,
        "rows": {"count": len(rows), "ids": json_hash([row.id for row in rows])[:16]},
        "repeats": config.evaluation.repeats,
    }


def describe_differences(stored: Json, current: Json) -> str:
    """Describe how two identities differ, for an error message. Empty if they are equal."""
    if stored.get("prompts_version") != current.get("prompts_version"):
        # Only the built-in prompts changed: the user's own are part of the configuration.
        current = current | {key: stored.get(key) for key in ("prompts", "prompts_version")}
    differences = list(_iter_differences(stored, current, ""))
    listed, rest = differences[:MAX_DIFFERENCES_LISTED], differences[MAX_DIFFERENCES_LISTED:]
    return ", ".join(listed) + (f", and {len(rest)} more" if rest else "")


def changed_models(stored: Mapping[str, str], current: Mapping[str, str]) -> str:
    """Name the models whose version differs between two results of `model_versions`.

    A model that is missing from either is ignored. Empty if none has changed.
    """
    names = [name for name, version in current.items() if stored.get(name, version) != version]
    return f"{' and '.join(names)} changed" if names else ""


def _iter_differences(stored: Any, current: Any, path: str) -> Iterator[str]:
    if stored == current or current == REDACTED:
        return
    if isinstance(stored, str | list) and redact_settings(stored) == current:
        return  # an earlier version stored a value that is redacted now
    if stored is None and path.endswith("services.models.main.name"):
        return  # an earlier default model is now named; the models themselves are compared too
    before, after = stored or {}, current or {}
    if path == "rows":
        yield f"other rows were chosen ({stored['count']:,} then, {current['count']:,} now)"
    elif path == "prompts":
        yield "the prompts differ"
    elif isinstance(before, dict) and isinstance(after, dict) and (before or after):
        for key in before | after:
            inner = f"{path}.{key}".removeprefix(".").removeprefix("configuration.")
            yield from _iter_differences(before.get(key), after.get(key), inner)
    else:
        yield f"{path} was {_format_value(stored)} and is {_format_value(current)}"


def _format_value(value: object) -> str:
    if value is None:
        return "not set"
    return "on" if value == {} else one_line(repr(value), 50)


@dataclass
class FallbackTracker:
    """Detects a run that mixes rows answered with a fallback and rows answered without it.

    A backend or strategy falls back only when a row first needs it, so every row is checked.
    """

    notes: dict[str, str] = field(default_factory=dict)
    """The warning of each fallback seen so far, by note kind."""
    _used: set[str] = field(default_factory=set)
    """The models and strategies that rows have run with."""
    _replaced: dict[str, str] = field(default_factory=dict)
    """The models and strategies that a fallback has replaced, each with its warning."""

    def check_conflict(self, result: RowResult) -> str | None:
        """Describe the row's conflict with earlier rows. If it has none, record the row."""
        notes = {k: text for k, text in result.degradations.items() if k.endswith(FALLBACK_SUFFIX)}
        replaced = {
            name: text
            for kind, text in notes.items()
            for name in _replaced_by_fallback(kind, result.strategy)
        } | self._replaced
        used = self._used | {*result.models, result.strategy}
        if name := min(used & replaced.keys(), default=None):
            return f"some rows ran with {name} and others without ({replaced[name]})"
        self.notes, self._used, self._replaced = notes | self.notes, used, replaced
        return None


def _replaced_by_fallback(kind: str, strategy: str) -> tuple[str, ...]:
    """The models or the strategy that a fallback of this note kind replaces.

    `strategy` is the one that the row ran with. Results of every version store both values.
    """
    # Imported here because most runs never fall back.
    from openvlharness.backends.detection.grounding_dino import BASE_MODEL, TINY_MODEL
    from openvlharness.backends.protocols import DETECTOR_FALLBACK_NOTE
    from openvlharness.models.local import DEFAULT_GPU_MODEL, MODEL_FALLBACK_NOTE

    return {
        DETECTOR_FALLBACK_NOTE: (BASE_MODEL, TINY_MODEL),
        MODEL_FALLBACK_NOTE: (DEFAULT_GPU_MODEL,),
        "strategy_fallback": ("tools",) if strategy == "guided" else ("code",),
    }.get(kind, ())
