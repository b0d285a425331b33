"""The code strategy's settings. Null lifts a limit."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from openvlharness.config.section import Count, Positive, SamplingSection, Section, Whole


class RolesSection(Section):
    """A role that is given starts from the defaults of `main`, not from its own."""

    main: SamplingSection | None = None
    planning: SamplingSection | None = None
    vlm: SamplingSection | None = None
    vlm_grounding: SamplingSection | None = None
    general: SamplingSection | None = None
    reflection: SamplingSection | None = None


class ReflectionSection(Section):
    enabled: bool = False
    every_steps: Count = 5
    max_answer_attempts: Count | None = 5
    min_steps_to_reject: Whole | None = 3


class ShowSection(Section):
    enabled: bool = True
    per_step: Count | None = None
    per_question: Whole | None = 250
    labels: bool = True


class PromptsSection(Section):
    """Sections of the system prompt to leave out, and the files that replace others."""

    exclude: tuple[str, ...] = ()
    override: dict[str, str] = Field(default_factory=dict)


class CodeSection(Section):
    """`tools` can only take away from what `capabilities.tools` enables."""

    executor: Literal["code", "react", "single_pass"] = "code"
    max_steps: Count = 30
    max_failures: Count = 30
    max_tool_calls: Count | None = None
    planning: bool = True
    condense_errors: bool = True
    cell_seconds: Positive = 600
    vlm_seconds: Positive = 600
    memory_megabytes: Count = 4096
    max_variable_megabytes: Positive = 500
    image_long_edge: Count | None = 1024
    tools: tuple[Literal["Reconstruct", "SAM3"], ...] = ("Reconstruct", "SAM3")
    baseline: Literal["cot", "direct"] | None = None
    reflection: ReflectionSection = Field(default_factory=ReflectionSection)
    show: ShowSection = Field(default_factory=ShowSection)
    roles: RolesSection = Field(default_factory=RolesSection)
    prompts: PromptsSection = Field(default_factory=PromptsSection)
