"""Building the code strategy's settings, kernel factory and perception backends."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from pathlib import Path

from openvlharness.agents.code.kernel.calls import AskVlm
from openvlharness.agents.code.kernel.session import KernelSession
from openvlharness.agents.code.prompt import PROMPT_SECTIONS
from openvlharness.agents.code.settings import CodePromptsSection
from openvlharness.agents.code.state import ResolvedCodeSettings, RoleSampling
from openvlharness.agents.code.strategy import CodeEnvironment
from openvlharness.backends.protocols import SpatialBackends
from openvlharness.base.errors import ConfigError
from openvlharness.base.files import read_text
from openvlharness.base.text import did_you_mean
from openvlharness.builders.context import BuildContext
from openvlharness.config.models import ServedModelSpec, resolve_model
from openvlharness.config.schema import Config
from openvlharness.sandbox.guest.confine import confinement_problem
from openvlharness.tools.base import Toolbox


def build_code_environment(build: BuildContext) -> CodeEnvironment:
    """Build what the code strategy needs. Its backends are lazy, unless it was chosen by name."""
    config, unconfined = build.config, build.backends.python_executor_local.unconfined
    perception = cache(lambda: _build_perception(build))

    def new_session(ask: AskVlm, toolbox: Toolbox) -> KernelSession:
        sandbox = build.runtime.sandbox(unconfined=unconfined)
        return KernelSession(sandbox, perception(), config.code, ask=ask, toolbox=toolbox)

    def unavailable_reason() -> str | None:
        if not unconfined and (problem := confinement_problem()):
            return f"code cannot be confined here ({problem}); --unconfined-code allows it"
        return None

    if config.agent.strategy == "code":
        if problem := unavailable_reason():
            raise ConfigError(problem)
        perception()
    return CodeEnvironment(resolve_code_settings(config), new_session, unavailable_reason)


def resolve_code_settings(config: Config) -> ResolvedCodeSettings:
    """Combine the `code` section with the model's sampling settings and the prompt files."""
    model = resolve_model(config)
    set_by_model = set(model.sampling.to_dict())
    if isinstance(model, ServedModelSpec):
        # A profile's `max_tokens` counts too, since a hosted model refuses more than its cap.
        set_by_model |= model.profile.model_fields_set & {"max_tokens"}
    return ResolvedCodeSettings.model_construct(
        **dict(config.code),
        sampling=RoleSampling.resolve(config.code.roles, set_by_model),
        prompt_overrides=_prompt_overrides(config.code.prompts),
    )


def _prompt_overrides(prompts: CodePromptsSection) -> dict[str, str]:
    """Return the replacement text of each overridden prompt section; empty if it is excluded."""
    for key, names in prompts:
        for name in (name for name in names if name not in PROMPT_SECTIONS):
            hint = did_you_mean(name, PROMPT_SECTIONS)
            raise ConfigError(f"code.prompts.{key}: there is no section '{name}'; {hint}")
    texts = {
        name: read_text(Path(file).expanduser(), ConfigError).strip()
        for name, file in prompts.override.items()
    }
    return texts | dict.fromkeys(prompts.exclude, "")


def _build_perception(build: BuildContext) -> SpatialBackends:
    # Imported here because its worker clients import aiohttp, which is slow.
    from openvlharness.builders.spatial import build_spatial_backends

    spatial, wanted = build_spatial_backends(build), build.config.code.tools
    if "Reconstruct" not in wanted:
        spatial = replace(spatial, reconstructor=None)
    if "SAM3" not in wanted:
        spatial = replace(spatial, detector=None, segmenter=None, outliner=None, tracker=None)
    return spatial
