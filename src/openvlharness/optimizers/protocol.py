"""The constants of MAS-PromptBench's published protocol, and its framework variants.

A job that keeps to these constants is *conformant*: its result is comparable with the paper's.
"""

from __future__ import annotations

from openvlharness.base.errors import ConfigError
from openvlharness.base.text import Json, did_you_mean
from openvlharness.config.load import DEFAULT_MODEL_SERVICE

PROTOCOL_ID = "mas-promptbench"
PUBLISHED_BUDGET = 600
PUBLISHED_SEEDS = (0, 1, 2)  # each published cell was run with all three
PUBLISHED_TASK_MODELS = {"qwen": "Qwen/Qwen3.5-9B", "llama": "meta-llama/Llama-3.1-8B-Instruct"}
PUBLISHED_REFLECTION_MODEL = "Qwen/Qwen3.5-122B-A10B-FP8"
PUBLISHED_TEAM_SIZES = (2, 4, 8, 10)
SINGLE_AGENT_METHODS = ("gepa", "mipro", "identity")
INFRASTRUCTURE_FALLBACK = "infrastructure_invalid_optimization"
INVALID_BUNDLE_FALLBACK = "invalid_incumbent_bundle"
# The only topology that each framework variant supports. None means every topology.
FRAMEWORKS = {
    "langgraph": None,
    "crewai": "sequential",
    "autogen": "centralized",
    "openai_agents": "decentralized",
}
MAIN_MODEL_PATH = f"services.models.{DEFAULT_MODEL_SERVICE}"


def framework_settings(framework: str, topology: str, task: str) -> Json:
    """The configuration overrides that make a team behave as it does in `framework`.

    Keys are dotted paths, and a value of None unsets its key. LangGraph needs no override.
    """
    if framework not in FRAMEWORKS:
        hint = did_you_mean(framework, FRAMEWORKS)
        raise ConfigError(f"there is no framework '{framework}'; {hint}")
    if (only := FRAMEWORKS[framework]) not in (None, topology):
        raise ConfigError(f"{framework} is a variant of the {only} topology, not of {topology}")
    if framework == "autogen" and task not in ("toolhop", "apibank"):  # no change for these two
        return {"team.next_speaker": "model"}
    if framework == "openai_agents":
        return {
            "team.debate_history": "fresh",
            "team.vote_on": "text",
            "agent.max_iterations": 8,
            f"{MAIN_MODEL_PATH}.repetition_penalty": None,
        }
    return {}
