"""The coding tool: a model writes Python over the stored results, and the sandbox runs it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from PIL import Image as PIL
from pydantic import Field

from openvlharness.backends.coder import CodeWriter, FailedScript
from openvlharness.backends.protocols import Segmenter
from openvlharness.base.errors import OvlError, ToolError
from openvlharness.base.text import one_line
from openvlharness.context import Context
from openvlharness.media.decode import decode_image
from openvlharness.media.detections import Detections
from openvlharness.memory import WorkingMemory
from openvlharness.memory.catalog import describe_memory
from openvlharness.memory.values import MASKS_KEY, ValueBinding, value_fields
from openvlharness.tools.base import Arguments, Capability, Evidence
from openvlharness.tools.grounding import add_masks, detections_layer
from openvlharness.trajectory.events import CodeExecuted, EvidenceLayer

if TYPE_CHECKING:
    from openvlharness.sandbox.kernel import CellResult, Sandbox
    from openvlharness.sandbox.process import SandboxLimits


COORDINATES_NOTE = (
    "Whoever wrote the objective does not see pixels. Their boxes are {format}, and their points "
    "are in the same order and scale. Convert each with to_pixels(box_or_point, image_id), which "
    "returns whole pixels, x first. Print a position only after "
    "from_pixels(box_or_point, image_id)."
)


@dataclass
class PythonCodingTool(Capability):
    """Have Python written and run for an exact calculation: distances, areas, order, colours or
    arithmetic. The code can use every stored result and the pixels of every image, but it cannot
    recognise things, so gather those results first."""

    name = "Python_Coding_Agent_Tool"
    reads_results = True

    class Args(Arguments):
        objective: str = Field(min_length=1)
        """What to compute, in plain words, with any numbers it needs. No code or variable names."""

    coder: CodeWriter
    sandbox: Sandbox
    limits: SandboxLimits
    segmenter: Segmenter | None = None
    repair: bool = True
    """Whether a script that fails is rewritten once."""

    async def run(self, args: Args, context: Context) -> Evidence:
        available = describe_memory(context.memory, can_mask=self.segmenter is not None)
        if context.memory.settings.details:
            available += "\n\n" + COORDINATES_NOTE.format(format=context.box_format.description)
        failed: FailedScript | None = None
        layers: list[EvidenceLayer] = []
        transcript: list[str] = []
        for _ in range(2 if self.repair else 1):
            try:
                code = await self.coder.write(args.objective, available, context, failed)
            except OvlError as cause:
                if failed is None:
                    raise
                context.degrade("repair_failed", f"The failed script was not repaired: {cause}")
                break
            layers += await self._make_masks(code, context)
            result = await self._execute(code, context)
            failed = FailedScript(code, _format_result(result))
            transcript.append(f"```python\n{code}\n```\n{failed.observation}")
            if result.error is None:
                break
        cache = context.memory.images.cache
        figures = [
            await asyncio.to_thread(decode_image, png, "figure", cache) for png in result.figures
        ]
        error = result.error.message if result.error else None
        return Evidence(
            "\n\nSecond attempt:\n".join(transcript),
            images=figures,
            summary=one_line(f"failed: {error}" if error else result.output or "no output", 100),
            layers=layers,
            data={
                "generated_code": code,
                "execution_code": code,
                "printed_output": result.output,
                "variables": dict(result.variables),
                "execution_error": error,
                "generation_error": None,
                "images": [figure.id for figure in figures],
            },
        )

    async def _make_masks(self, code: str, context: Context) -> list[EvidenceLayer]:
        """Segment stored detections if the script reads masks, which take seconds on a CPU."""
        layers = []
        for binding in _bindings_needing_masks(code, context.memory):
            if self.segmenter and isinstance(found := binding.value, Detections):
                binding.value = masked = await add_masks(found, self.segmenter, context)
                if masked.masks and masked is not found:
                    layers.append(detections_layer(masked, "objects"))
        return layers

    async def _execute(self, code: str, context: Context) -> CellResult:
        async def open_image(image_id: str | None = None) -> PIL.Image:
            handle = None if image_id is None else str(image_id)
            # Only images already in memory: fetching a URL would let data leave the sandbox.
            entry = await context.memory.images.resolve(context.memory.images.entry(handle).handle)
            return await asyncio.to_thread(context.memory.image(entry.handle).pixels)

        async def to_pixels(place: Sequence[float], image_id: str | None = None) -> list[int]:
            box = context.box_format.to_pixels(_as_box(place), context.memory.image(image_id).size)
            return [round(value) for value in box[: len(place)]]

        async def from_pixels(place: Sequence[float], image_id: str | None = None) -> list[int]:
            size = context.memory.image(image_id).size
            return context.box_format.from_pixels(_as_box(place), size)[: len(place)]

        variables = await asyncio.to_thread(_script_variables, code, context.memory)
        functions: dict[str, Any] = {f.__name__: f for f in (to_pixels, from_pixels)}
        functions["open_image"] = open_image
        async with self.sandbox.open(self.limits, functions) as kernel:
            result = await kernel.run(code, variables)
        error = result.error.message if result.error else None
        context.record(CodeExecuted(code, result.output, result.seconds, error=error))
        return result


def _as_box(place: Sequence[float]) -> list[float]:
    if len(place) not in (2, 4):
        raise ToolError("give one point of two numbers, or one box of four")
    return [float(value) for value in (*place, *place)[:4]]


def _bindings_needing_masks(code: str, memory: WorkingMemory) -> list[ValueBinding]:
    if MASKS_KEY not in code and "num_masks" not in code:
        return []
    return [binding for binding in memory.values if binding.name in code] or list(memory.values)


def _script_variables(code: str, memory: WorkingMemory) -> dict[str, dict[str, Any]]:
    """Convert the stored tool results to the variables that a script starts with."""
    masked = {binding.name for binding in _bindings_needing_masks(code, memory)}
    variables = {}
    for binding in memory.values:
        fields = value_fields(binding.value, memory.images, masks=binding.name in masked)
        variables[binding.name] = {key: field.value for key, field in fields.items()}
    return variables


def _format_result(result: CellResult) -> str:
    lines = [f"Output:\n{result.output.rstrip()}"] if result.output.strip() else []
    if error := result.error:
        where = f" at line {error.line}" if error.line else ""
        lines.append(f"The script failed{where} ({error.kind}): {error.message}")
    return "\n".join(lines) or "The script printed nothing."
