"""The `code` section of the configuration: the settings of the code strategy and its kernel.

The configuration schema imports this module, so it must not import the strategy or the kernel.
"""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from openvlharness.base.settings import (
    ConfigSection,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SamplingSection,
)


class CodeRolesSection(ConfigSection):
    """Sampling parameters for each kind of model call that the code strategy makes.

    A value set on a role takes precedence over the model's entry, and that over the role's default.
    A role that is set starts from the defaults of `main`, not from its own.
    """

    main: SamplingSection | None = None
    """The calls that write steps (`solver` in usage). Defaults: `max_tokens` 16,384,
    `temperature` 0.6."""
    planning: SamplingSection | None = None
    """The calls that write the plan and the checklist (`planner` in usage). Defaults: `max_tokens`
    16,384, `temperature` 1.0."""
    vlm: SamplingSection | None = None
    """A cell's `vlm.ask_with_thinking` calls (`vlm` in usage). Defaults: `max_tokens` 16,384,
    `temperature` 0.1, `enable_thinking` true."""
    vlm_grounding: SamplingSection | None = None
    """A cell's `vlm.locate` calls (`vlm_grounding` in usage). Defaults: `max_tokens` 16,384,
    `temperature` 0.1, `enable_thinking` true."""
    general: SamplingSection | None = None
    """The forced answer at a limit, and the baselines (`solver` in usage). Defaults: `max_tokens`
    32,768, `temperature` 0.6, `enable_thinking` false."""
    reflection: SamplingSection | None = None
    """The reviews (`reviewer` in usage). Defaults: `max_tokens` 2,048, `temperature` 0.6,
    `enable_thinking` true."""


class ReflectionSection(ConfigSection):
    """Self-reflection: the same model reviews the code agent's steps and submitted answers."""

    enabled: bool = False
    """Whether the history is reviewed every few steps and after each submitted answer."""
    every_steps: PositiveInt = 5
    """The number of steps between reviews. The first step is never reviewed."""
    max_answer_attempts: PositiveInt | None = 5
    """The number of submissions after which an answer is accepted as it is. It also limits
    resubmissions for a wrong format. `null` lifts the limit."""
    min_steps_to_reject: NonNegativeInt | None = 3
    """A review rejects an answer only while more steps than this are left. `null` is 0."""


class ShowSection(ConfigSection):
    """What the model sees of the images that its cells pass to `show`."""

    enabled: bool = True
    """Whether the model is sent shown images. They reach the report either way."""
    per_step: PositiveInt | None = None
    """The maximum number of images shown in one step. `null` lifts the limit."""
    per_question: NonNegativeInt | None = 250
    """The maximum number of images shown for one question. `null` lifts the limit."""
    labels: bool = True
    """Whether the model is sent each shown image's label with it."""


class CodePromptsSection(ConfigSection):
    """Ablations of the code strategy's system prompt. They do not change what a cell can run."""

    exclude: tuple[str, ...] = ()
    """The names of the prompt sections to leave out."""
    override: dict[str, str] = Field(default_factory=dict)
    """Maps the name of a prompt section to a text file that replaces it."""


class CodeSection(ConfigSection):
    """Settings of the `code` strategy, in which the model writes and runs Python cells."""

    executor: Literal["code", "react", "single_pass"] = "code"
    """What a step is: a Python cell (`code`), one JSON tool call (`react`), or the only cell, with
    no plan and no review (`single_pass`)."""
    max_steps: PositiveInt = 30
    """The maximum number of steps for one question, including the one that submits the answer."""
    max_failures: PositiveInt = 30
    """The maximum number of malformed replies in a row. A cell's exception does not count."""
    max_tool_calls: PositiveInt | None = None
    """The maximum number of calls of backends, tools and `vlm` for one question. Each pass of a
    loop counts. `null` lifts the limit."""
    planning: bool = True
    """Whether the model writes a plan, without seeing the images, before the first step."""
    condense_errors: bool = True
    """Whether a failed step is shortened in the history to the code that ran and the error."""
    cell_seconds: PositiveFloat = 600
    """The time limit of one cell. The clock stops while a tool works."""
    vlm_seconds: PositiveFloat = 600
    """The time limit of one `vlm` call from a cell."""
    memory_megabytes: PositiveInt = 4096
    """The memory limit of the kernel."""
    max_variable_megabytes: PositiveFloat = 500
    """The model is warned of a kernel variable that is larger than this."""
    image_long_edge: PositiveInt | None = 1024
    """The maximum long side, in pixels, of the images that the model is sent. Cells work at full
    size. `null` lifts the limit."""
    tools: tuple[Literal["Reconstruct", "SAM3"], ...] = ("Reconstruct", "SAM3")
    """The kernel's perception tools. Leave one out to switch it off. The list can only narrow what
    `capabilities.tools` enables."""
    baseline: Literal["cot", "direct"] | None = None
    """With the `direct` strategy, one of SpatialClaw's baselines without tools: `cot` reasons and
    boxes its answer, and `direct` answers at once, with no system prompt."""
    reflection: ReflectionSection = Field(default_factory=ReflectionSection)
    """Reviews of the steps and answers by the same model."""
    show: ShowSection = Field(default_factory=ShowSection)
    """What the model sees of the images that its cells show."""
    roles: CodeRolesSection = Field(default_factory=CodeRolesSection)
    """Sampling parameters for each kind of model call."""
    prompts: CodePromptsSection = Field(default_factory=CodePromptsSection)
    """Sections of the system prompt to leave out or replace."""
