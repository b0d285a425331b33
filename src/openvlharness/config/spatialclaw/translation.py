"""SpatialClaw's settings as a configuration of ours."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path

from openvlharness.base.files import is_file
from openvlharness.base.text import Json
from openvlharness.config.keys import KEY_VARIABLE
from openvlharness.config.schema import FORMAT_VERSION
from openvlharness.config.spatialclaw.fields import DISCOVER, KEY_FALLBACKS, NO_KEY, Fields
from openvlharness.config.spatialclaw.layers import Warn
from openvlharness.config.urls import is_discovery_file
from openvlharness.models.registry import registry

IN_A_CHECKOUT = Path("spatial_agent/logs/serve.json")
WAIT_SECONDS = 4 * 3600
VLLM_IMAGES = 999  # the usual cap of 64 is below the key frames of three videos
STANDARD_OPTIONS = ("temperature", "top_p", "presence_penalty")


def translated(fields: Fields, baseline: str | None, warn: Warn) -> Json:
    """It holds no key: `llm_api_key` is to be in MODEL_API_KEY. Rows are chosen by flags."""
    if fields.max_answer_blocks is not None:
        warn("max_answer_blocks has no effect, as in SpatialClaw; see max_total_answer_attempts")
    code, services = _code(fields), {"models": {"orchestrator": _model(fields, warn)}}
    if baseline:
        code = {"baseline": baseline} | {key: code[key] for key in ("image_long_edge", "roles")}
    capabilities, backends = ({"tools": {}}, {}) if baseline else _perception(fields, warn)
    return {
        "format_version": FORMAT_VERSION,
        "agent": {"strategy": "direct" if baseline else "code"},
        "code": code,
        "video": {
            "key_frames": fields.num_key_frames,
            "max_fps": fields.video_max_fps,
            "short_edge": fields.video_frame_resize_short_edge,
        },
        **({"capabilities": capabilities} if capabilities else {}),
        "services": services | backends,
        "evaluation": {
            "draw": "shuffle",
            "save_html": "all" if fields.generate_report else 0,
            "save_images": "files" if fields.enable_logging else "none",
        },
    }


def _code(fields: Fields) -> Json:
    return {
        "executor": fields.executor_type,
        "max_steps": fields.max_steps,
        "max_failures": fields.max_failures,
        "max_tool_calls": fields.max_tool_calls,
        "planning": fields.enable_planning,
        "condense_errors": fields.condense_errors,
        "cell_seconds": fields.timeout_sec,
        "vlm_seconds": fields.vlm_query_timeout_sec,
        "max_variable_megabytes": fields.max_variable_size_mb,
        "image_long_edge": fields.image_max_long_edge,
        "tools": list(fields.tools_to_use),
        "reflection": {
            "enabled": fields.enable_reflection,
            "every_steps": fields.reflect_every_n_steps,
            "max_answer_attempts": fields.max_total_answer_attempts,
            "min_steps_to_reject": fields.min_budget_for_answer_reject,
        },
        "show": {
            "enabled": fields.enable_sighted_feedback,
            "per_step": fields.max_show_images_per_step,
            "per_question": fields.max_show_images_per_session,
            "labels": fields.show_image_labels,
        },
        "roles": fields.roles.model_dump(exclude_none=True),
        "prompts": fields.prompt_section_ablations.model_dump(mode="json", exclude_defaults=True),
    }


def _model(fields: Fields, warn: Warn) -> Json:
    """With no base URL, the name means what it does to --model."""
    entry: Json = {"name": fields.llm_model} if fields.llm_model else {}
    if not (base := fields.llm_base_url):
        return entry
    if base == DISCOVER:
        usual = IN_A_CHECKOUT if IN_A_CHECKOUT.parents[1].is_dir() else IN_A_CHECKOUT.name
        base = fields.serve_json or str(usual)
    if fields.llm_base_url == DISCOVER or is_discovery_file(base):
        entry["discovery"] = {"file": base, "wait_seconds": WAIT_SECONDS}
        entry["profile"] = {"max_images": VLLM_IMAGES}
        if not is_file(base):
            warn(f"there is no {base} yet; the run waits up to 4 hours for a server to be listed")
    else:
        entry["base"] = base
        if not registry().alias_of(fields.llm_model):  # hosted APIs refuse vLLM's own options
            entry["profile"] = {"allowed_options": list(STANDARD_OPTIONS)}
    return entry | {"key": _key(fields, warn)}


def _key(fields: Fields, warn: Warn) -> str:
    if fields.llm_api_key == NO_KEY:
        return NO_KEY
    if fields.llm_api_key or os.environ.get(KEY_VARIABLE):
        return f"${{{KEY_VARIABLE}}}"
    for variable in filter(os.environ.get, KEY_FALLBACKS):
        warn(f"no llm_api_key is set, so the model's server is sent {variable}")
        return f"${{{variable}}}"
    return NO_KEY


def _perception(fields: Fields, warn: Warn) -> tuple[Json, Json]:
    """The `capabilities` section, and the backends' part of `services`.

    SpatialClaw's backends are used if they were named or can run. Otherwise ours stand in.
    """
    name = fields.reconstruct_backend
    reconstruct: Json = {"max_frames": fields.reconstruct_max_frames}
    tools = {"reconstruct": reconstruct, "tracking": {"max_frames": fields.sam3_max_video_frames}}
    with_sam3 = {"tools": {"grounding": {"backend": "sam3_segment"}, "depth": {}}}
    if fields.gpu_server:
        if "reconstruct_backend" in fields.model_fields_set:
            warn("reconstruct_backend has no effect: the router at gpu_server has its own engine")
        client = {"base_url": fields.gpu_server, "retry": fields.gpu_tool_max_retries}
        return with_sam3, {"client": client, "tools": tools}

    named = {"reconstruct_backend", f"{name}_model_id", f"{name}_device"} & fields.model_fields_set
    has_network = bool(named or find_spec("depth_anything_3"))
    if has_network and "Reconstruct" in fields.tools_to_use:
        reconstruct["engine"] = "depth_anything_3" if name == "da3" else name
        own = {"model": "model_id", "device": "device", "local_files_only": "local_files_only"}
        given = fields.model_dump(exclude_unset=True)
        reconstruct |= {k: given[field] for k in own if (field := f"{name}_{own[k]}") in given}
    has_sam3 = has_network and all(map(find_spec, ("torchvision", "transformers")))
    present = {"Reconstruct": has_network, "SAM3": has_sam3}
    if lacking := [f"tools.{tool}" for tool in fields.tools_to_use if not present[tool]]:
        warn(
            f"the default backends stand in for the paper's in {' and '.join(lacking)}; "
            "for those, set gpu_server to a router that has them"
        )
    return with_sam3 if has_sam3 else {}, {"tools": tools}
