"""A solver with its runtime, callable from anywhere."""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from openvlharness.agents.answer import Answer
from openvlharness.agents.question import Question
from openvlharness.agents.solver import Layout, Solver
from openvlharness.agents.typed import JsonFormat
from openvlharness.api.generation import generation
from openvlharness.api.inputs import asked_items, message_items, question_from
from openvlharness.base.errors import ConfigError
from openvlharness.base.text import Json
from openvlharness.config.schema import Config
from openvlharness.context import Context
from openvlharness.media.pages import Pages
from openvlharness.runtime import Runtime
from openvlharness.trajectory.record import Trajectory


@dataclass(frozen=True)
class Recipe:
    """How a solver was made, so that it can be made again with a benchmark's defaults.

    `extras` name what `wire` adds that `config` cannot say, such as the caller's own tools.
    """

    config: Config
    wire: Callable[[Config], Reasoner]
    extras: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False, eq=False)
class Reasoner:
    """Made by `build_agent`. Safe to call from many threads, and from inside an event loop."""

    runtime: Runtime
    _solver: Solver
    new_context: Callable[[], Context]
    recipe: Recipe
    _owns_runtime: bool = True
    tools_off: Mapping[str, str] = field(default_factory=dict)
    """The tools that would be on by default but cannot run here, each with the reason."""
    warnings: tuple[str, ...] = ()
    """What is doubtful in the set-up, for a run to say once."""

    def ask(
        self,
        *media_then_question: Any,
        question: str | None = None,
        output: Any = None,
        pages: Pages = None,
        trajectory: Trajectory | None = None,
    ) -> Answer:
        """Answer `question`, or else the last argument, about the pictures and documents.

        `output` is a pydantic type or a JSON Schema for `Answer.value`. `pages` chooses from
        documents. Pass a `trajectory` to follow the steps as they happen.
        """
        return self.runtime.run(
            self.aask(
                *media_then_question,
                question=question,
                output=output,
                pages=pages,
                trajectory=trajectory,
            )
        )

    async def aask(
        self,
        *media_then_question: Any,
        question: str | None = None,
        output: Any = None,
        pages: Pages = None,
        trajectory: Trajectory | None = None,
    ) -> Answer:
        """`ask`, to be awaited."""
        answer_format = None if output is None else JsonFormat(output)
        arguments = media_then_question if question is None else (*media_then_question, question)
        asked = await question_from(asked_items(arguments), self.runtime.pixels, pages)
        context = self.new_context()
        if trajectory is not None:
            context = replace(context, trajectory=trajectory)
        return await self.solve(replace(asked, format=answer_format), context)

    def generate(self, message: Any, *, dataset: Any = None, task_id: Any = None) -> Json:
        """OpenVLHarness's call, with its result dictionary. It ignores `dataset`, and so do we."""
        return self.runtime.run(self.agenerate(message, task_id=task_id))

    async def agenerate(self, message: Any, *, dataset: Any = None, task_id: Any = None) -> Json:
        """`generate`, to be awaited."""
        items = message_items(message)
        question = await question_from(items, self.runtime.pixels)
        question = replace(question, id=None if task_id is None else str(task_id))
        return await asyncio.to_thread(generation, await self.solve(question), items, question.id)

    async def solve(self, question: Question, context: Context | None = None) -> Answer:
        context = context or self.new_context()
        if self.recipe.config.agent.paired_sampling_seed and question.id is not None:
            context = replace(context, seed=_paired_seed(question.id))
        return await self.runtime.arun(self._solver.solve(question, context))

    async def layout(self, context: Context | None = None) -> Layout:
        return await self.runtime.arun(self._solver.layout(context))

    def variant(
        self, *, prompts: Mapping[str, str] | None = None, off: Collection[str] = ()
    ) -> Self:
        solver = self._solver.variant(prompts=prompts, off=off)
        recipe = Recipe(
            self.recipe.config,
            lambda config: self.recipe.wire(config).variant(prompts=prompts, off=off),
            (
                *self.recipe.extras,
                *(f"a prompt for {role}" for role in sorted(prompts or ())),
                *(f"{member} switched off" for member in sorted(off)),
            ),
        )
        return replace(self, _solver=solver, recipe=recipe, _owns_runtime=False)

    def close(self) -> None:
        """Release connections, weights and processes, unless the runtime was lent to this agent."""
        if self._owns_runtime:
            self.runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _paired_seed(task_id: str) -> int:
    """The published rule, by which two configurations sample a row alike."""
    sample = os.environ.get("HARNESS_SEARCH_SAMPLE_INDEX", "").strip() or "0"
    if not sample.isdecimal():
        raise ConfigError("HARNESS_SEARCH_SAMPLE_INDEX must be a whole number")
    digest = hashlib.md5(task_id.encode(errors="replace"), usedforsecurity=False).hexdigest()
    return (int(digest[:8], 16) % 10**9 + 1000003 * int(sample)) % (2 * 10**9)
