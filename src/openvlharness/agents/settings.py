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
    prompt_bundle: Literal["v8_instruct", "openai_v1"] | None = None
    """The variant of the tool-calling prompt, by default that of the model's profile."""
