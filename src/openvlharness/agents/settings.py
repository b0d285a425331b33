"""The `agent` section of the configuration."""

from __future__ import annotations

from typing import Any, Literal

from openvlharness.base.settings import ConfigSection, NonNegativeInt, PositiveFloat, PositiveInt

StrategyName = Literal["tools", "guided", "code", "direct"]


class AgentSection(ConfigSection):
    """An agent's model, strategy, limits and tool-calling options."""

    model_service: str | None = None
    """The entry of `services.models` that answers. Default: the only entry."""
    strategy: StrategyName | None = None
    """Who picks the tools. By default `code` for a video if the model can write code, otherwise
    `tools` if the model can call them, and `guided` if not."""
    checked_only: bool = False
    """Whether to give `no_answer` in place of an answer whose basis is `unchecked`."""
    max_iterations: PositiveInt = 15
    """The maximum number of tool-calling rounds for one question."""
    max_context_length: PositiveInt | None = None
    """The model's context window in tokens, by default learnt from the server. It must exceed
    `max_tokens` + 512."""
    max_total_tokens: PositiveInt | None = None
    """The token budget of one question, over all of its model calls."""
    max_seconds: PositiveFloat | None = None
    """The time limit of one question. A last request for the best answer may exceed it by 60 s."""
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    """The `tool_choice` parameter that is sent to the model."""
    parallel_tool_calls: bool = True
    """Whether a reply may make several tool calls. If false, such a reply runs none of them."""
    seed: NonNegativeInt | None = None
    """The sampling seed. Each request is sent this seed plus the request's number."""
    paired_sampling_seed: bool = False
    """Whether to derive the seed from `task_id` and `HARNESS_SEARCH_SAMPLE_INDEX`."""
    overview_pixels: PositiveInt | None = 1024 * 1024
    """Under `tools`, the size to which images are reduced if the model can zoom; over eight in a
    message share the pixels of eight. A document of over eight pages goes as its outline and best
    passages. None sends everything whole."""
    paper_prompts: bool = False
    """Whether the prompt and the list of tools are fixed, as in the OpenVLHarness paper. Otherwise
    both leave out tools that are off, that cannot run, or that the inputs give no use for."""
    prompt_bundle: Literal["v8_instruct", "openai_v1"] | None = None
    """The variant of the tool-calling prompt, by default that of the model's profile."""
