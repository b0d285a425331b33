"""The recipe of the coding tool."""

from __future__ import annotations

from contextlib import suppress

from openvlharness.backends.coder import Coder, ModelCoder
from openvlharness.base.errors import ConfigError, MissingExtraError
from openvlharness.base.limits import MEGABYTE
from openvlharness.bootstrap import vision
from openvlharness.bootstrap.parts import Parts, ToolRecipe
from openvlharness.capabilities.coding import Compute
from openvlharness.capabilities.tool import Tool
from openvlharness.config.schema import CodingTool
from openvlharness.context import Sampling
from openvlharness.sandbox import Limits, confinement_problem

FIXED_SAMPLING = Sampling(max_tokens=4096, temperature=0)


def _coder(_: CodingTool, parts: Parts) -> Coder:
    generator = parts.backends.python_coding_agent
    sampling = FIXED_SAMPLING if generator.generation == "fixed" else None
    return ModelCoder(parts.models.get(generator.model_service), sampling)


def _coding(settings: CodingTool, coder: Coder, parts: Parts) -> Tool:
    executor, tools = parts.backends.python_executor_local, parts.config.capabilities.tools
    if not executor.unconfined and (problem := confinement_problem()):
        raise ConfigError(
            f"coding cannot be confined here ({problem}); --unconfined-code allows it"
        )
    segmenter = None
    if tools is None or (tools.grounding and tools.grounding.masks != "never"):
        with suppress(MissingExtraError):
            segmenter = vision.segmenter(parts)
    return Compute(
        coder,
        parts.runtime.sandbox(unconfined=executor.unconfined),
        Limits(seconds=executor.timeout_seconds, memory_bytes=executor.memory_megabytes * MEGABYTE),
        segmenter,
        repair=settings.repair,
    )


RECIPES = {"coding": ToolRecipe(Compute, _coder, _coding)}
