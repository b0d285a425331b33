"""SpatialClaw's settings, with its names and defaults."""

from __future__ import annotations

import json
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from openvlharness.config.code import PromptsSection, RolesSection
from openvlharness.config.section import Count, Device, Positive, Section, Whole, WorkerUrl

DISCOVER = "vllm"
KEY_FALLBACKS = ("NVIDIA_API_KEY", "OPENAI_API_KEY")
NO_KEY = "bearer"
TRUE, FALSE = ("true", "1", "yes"), ("false", "0", "no")


def _listed(value: object) -> object:
    if isinstance(value, str | int):
        return [item.strip() for item in str(value).split(",") if item.strip()]
    return value


def _switch(value: object) -> object:
    """SpatialClaw takes any other word for false, which would hide a slip."""
    if isinstance(value, str) and value.strip().lower() not in TRUE + FALSE:
        raise ValueError(f"expected one of {', '.join(TRUE + FALSE)}")
    return value.strip().lower() in TRUE if isinstance(value, str) else value


def _from_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


def _lifted(value: int | None) -> int | None:
    return None if value is None or value < 0 else value


Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Switch = Annotated[bool, BeforeValidator(_switch)]
Limit = Annotated[int | None, Field(ge=-1), AfterValidator(_lifted)]


class Fields(Section):
    """A `Limit` of -1 becomes None. The last group has only variables in SpatialClaw."""

    benchmark: str = "erqa"
    question_type: Names = ()
    limit: Count | None = None
    sample_ids: Names = ()

    llm_model: str = ""
    llm_base_url: str = ""
    llm_api_key: str = Field("", repr=False)
    roles: RolesSection = Field(default_factory=RolesSection)
    vlm_query_timeout_sec: Positive = 600

    max_steps: Count = 30
    max_failures: Count = 30
    max_tool_calls: Limit = None
    timeout_sec: Positive = 600
    executor_type: Literal["code", "react", "single_pass"] = "code"
    enable_planning: Switch = True
    condense_errors: Switch = True
    max_variable_size_mb: Positive = 500

    enable_reflection: Switch = False
    reflect_every_n_steps: Count = 5
    max_total_answer_attempts: Limit = 5
    min_budget_for_answer_reject: Limit = 3
    max_answer_blocks: Limit = None

    tools_to_use: Annotated[
        tuple[Literal["Reconstruct", "SAM3"], ...], BeforeValidator(_listed)
    ] = ("Reconstruct", "SAM3")
    reconstruct_backend: Literal["da3", "pi3", "mapanything"] = "da3"
    reconstruct_max_frames: Count = 64
    sam3_max_video_frames: Count = 1000
    gpu_tool_max_retries: Whole = 3
    gpu_server: Annotated[
        WorkerUrl | None, BeforeValidator(lambda url: None if url == "auto" else url)
    ] = None

    video_max_fps: Positive | None = None
    video_frame_resize_short_edge: Count | None = None
    image_max_long_edge: Count = 768
    num_key_frames: Whole = 32

    enable_sighted_feedback: Switch = True
    max_show_images_per_step: Limit = None
    max_show_images_per_session: Limit = 250
    show_image_labels: Switch = True

    concurrency: Count = 8
    work_dir: str = "work_dir"
    enable_logging: Switch = True
    generate_report: Switch = True
    serve_json: str | None = None  # a fixed path in SpatialClaw

    prompt_section_ablations: Annotated[PromptsSection, BeforeValidator(_from_json)] = Field(
        default_factory=PromptsSection
    )

    da3_model_id: str | None = None
    da3_device: Device = "auto"
    da3_local_files_only: Switch = False
    mapanything_model_id: str | None = None
    mapanything_device: Device = "auto"
    mapanything_local_files_only: Switch = False
