"""The code strategy's settings, and the kernels that it runs in."""

from __future__ import annotations

from dataclasses import fields, replace
from functools import cache
from pathlib import Path

from openvlharness.agents.code.briefing import SECTIONS
from openvlharness.agents.code.kernel import Ask, KernelSettings, Perception, Session
from openvlharness.agents.code.settings import CodeSettings, Reflection, Roles, Show
from openvlharness.agents.code.workshop import Workshop
from openvlharness.base.errors import ConfigError
from openvlharness.base.files import read_text
from openvlharness.base.limits import MEGABYTE
from openvlharness.base.text import nearest
from openvlharness.bootstrap.parts import Parts
from openvlharness.capabilities.toolbox import Toolbox
from openvlharness.config.code import PromptsSection
from openvlharness.config.models import Served, resolve_model
from openvlharness.config.schema import Config
from openvlharness.context import Sampling
from openvlharness.sandbox import confinement_problem


def wire_code(parts: Parts) -> Workshop:
    """Unless the strategy was named, its backends are made only when a video needs them."""
    config, unconfined = parts.config, parts.backends.python_executor_local.unconfined
    perception = cache(lambda: _perception(parts))
    limits = KernelSettings(
        seconds=config.code.cell_seconds,
        memory_bytes=config.code.memory_megabytes * MEGABYTE,
        reconstruct_max_frames=parts.backends.reconstruct.max_frames,
        video_max_frames=parts.backends.tracking.max_frames,
    )

    def new_session(ask: Ask, toolbox: Toolbox) -> Session:
        sandbox = parts.runtime.sandbox(unconfined=unconfined)
        return Session(sandbox, perception(), limits, ask=ask, toolbox=toolbox)

    def obstacle() -> str | None:
        if not unconfined and (problem := confinement_problem()):
            return f"code cannot be confined here ({problem}); --unconfined-code allows it"
        return None

    if config.agent.strategy == "code":
        if problem := obstacle():
            raise ConfigError(problem)
        perception()
    return Workshop(code_settings(config), new_session, obstacle, config.code.baseline)


def code_settings(config: Config) -> CodeSettings:
    code = config.code
    settings = CodeSettings(
        reflection=Reflection(**dict(code.reflection)),
        show=Show(**dict(code.show)),
        roles=_roles(config),
        sections=_sections(code.prompts),
    )
    plain = {field.name for field in fields(settings)} - {"reflection", "show", "roles"}
    return replace(settings, **code.model_dump(include=plain))


def _roles(config: Config) -> Roles:
    """What a role was given goes over the model's entry, and that over the role's defaults.

    A profile's `max_tokens` counts as the entry's, since a hosted model refuses more than its cap.
    """
    usual, roles = Roles(), {}
    model = resolve_model(config)
    said = set(model.sampling.given())
    if isinstance(model, Served):
        said |= model.profile.model_fields_set & {"max_tokens"}
    for name, given in config.code.roles:
        defaults = usual.main if given else getattr(usual, name)
        roles[name] = replace(defaults, **dict.fromkeys(said)) | Sampling(**dict(given or {}))
    return Roles(**roles)


def _sections(prompts: PromptsSection) -> dict[str, str]:
    for key, names in prompts:
        for name in (name for name in names if name not in SECTIONS):
            hint = nearest(name, SECTIONS)
            raise ConfigError(f"code.prompts.{key}: there is no section '{name}'; {hint}")
    texts = {
        name: read_text(Path(file).expanduser(), ConfigError).strip()
        for name, file in prompts.override.items()
    }
    return texts | dict.fromkeys(prompts.exclude, "")


def _perception(parts: Parts) -> Perception:
    from openvlharness.bootstrap.spatial import wire_spatial  # its worker clients import aiohttp

    spatial, wanted = wire_spatial(parts), parts.config.code.tools
    reconstructor = spatial.reconstructor if "Reconstruct" in wanted else None
    if "SAM3" not in wanted:
        return Perception(reconstructor=reconstructor)
    return Perception(
        spatial.detector,
        spatial.segmenter,
        spatial.outliner,
        spatial.tracker,
        reconstructor,
        spatial.for_every_frame,
    )
