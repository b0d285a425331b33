"""A checkpoint's configuration and chat template, read without torch or transformers."""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from openvlharness.base.errors import ConfigError, OvlError
from openvlharness.base.files import load_packaged_yaml
from openvlharness.base.text import Json, one_line, replace_surrogates
from openvlharness.hub.models import weight_bytes
from openvlharness.media.image import ImageLimits
from openvlharness.models.reply_parsing import parse_reply_text
from openvlharness.models.types import ModelProfile, ToolSpec

PROBE_MARKER = "zq7probe"
TILED_MODEL_TYPES = ("idefics3", "smolvlm")
MAX_TILES_PER_SIDE = 6  # their vocabulary has no tokens for more rows or columns


@dataclass(frozen=True, kw_only=True)
class ChatTemplate:
    """A model's Jinja chat template, and the features that it supports."""

    source: str
    accepts_string_content: bool
    """Whether a turn's content may be a string instead of a list of parts."""
    has_system_role: bool
    calls_tools: bool
    """Whether tools reach the prompt, and the calls that the template writes can be read back."""
    supports_tool_images: bool
    strict_roles: bool = False
    """Whether it rejects a user's turn straight after a tool's result."""

    @classmethod
    def probe(cls, source: str) -> ChatTemplate:
        """Detect a template's features by rendering test messages with it."""
        # Compiling is the slow part, and transformers' own renderer would take seconds to import.
        render = partial(_render_or_empty, _compile_template(source))
        plain_turns = [{"role": role, "content": PROBE_MARKER} for role in ("user", "assistant")]
        takes_strings = render(plain_turns).count(PROBE_MARKER) == 2

        def turn(role: str, text: str = "Hello") -> Json:
            parts = [{"type": "text", "text": text}]
            return {"role": role, "content": text if takes_strings else parts}

        function = {"name": PROBE_MARKER, "description": "", "parameters": {"properties": {}}}
        tools = [{"type": "function", "function": function}]
        call = {"id": "c12345678", "type": "function", "function": {"name": "f", "arguments": {}}}
        called = [turn("user"), {**turn("assistant"), "tool_calls": [call]}]

        def result(*parts: Json) -> str:
            content = [{"type": "text", "text": PROBE_MARKER}, *parts]
            return render([*called, {**returned, "content": content}])

        def writes_readable_calls() -> bool:
            function = {"name": "probe", "arguments": {"word": "a b"}}
            said = {**turn("assistant", ""), "tool_calls": [{**call, "function": function}]}
            written = render([turn("user", PROBE_MARKER), said]).partition(PROBE_MARKER)[2]
            calls = parse_reply_text(written, [ToolSpec("probe", "", {})]).calls
            return any((c.name, c.arguments) == ("probe", {"word": "a b"}) for c in calls)

        returned = {**turn("tool"), "tool_call_id": call["id"]}
        with_image = result({"type": "image"})
        dumped = re.search("type['\"]", with_image)  # the list itself was printed
        return cls(
            source=source,
            accepts_string_content=takes_strings,
            # A template that prints whatever role it gets was not trained on the system role.
            has_system_role="system" in source
            and PROBE_MARKER in render([turn("system", PROBE_MARKER), turn("user")]),
            calls_tools=PROBE_MARKER in render([turn("user")], tools) and writes_readable_calls(),
            strict_roles=bool(render([*called, returned]))
            and not render([*called, returned, turn("user")]),
            supports_tool_images=with_image not in ("", result()) and not dumped,
        )


def _compile_template(source: str) -> Any:
    """Compile a chat template in Jinja's sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = json.dumps
    # `raise_exception` stays undefined, so that calling it raises.
    environment.globals.update(strftime_now=time.strftime, bos_token="", eos_token="")
    return environment.from_string(re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", source))


def _render_or_empty(template: Any, messages: list[Json], tools: list[Json] | None = None) -> str:
    try:
        return str(template.render(messages=messages, tools=tools, add_generation_prompt=True))
    except Exception:  # a template is a program, and can raise anything
        return ""


@dataclass(frozen=True, kw_only=True)
class ModelCheckpoint:
    """The description of a model, read from its configuration files alone."""

    name: str
    folder: Path
    template: ChatTemplate
    supports_images: bool
    profile: ModelProfile
    image_options: Json
    """Extra arguments for the image processor."""

    @classmethod
    def read(cls, name: str, folder: Path, overrides: Mapping[str, Any]) -> ModelCheckpoint:
        try:
            return cls._read(name, folder, overrides)
        except OvlError:
            raise
        except Exception as error:  # these files are untrusted, and can be wrong in any way
            raise ConfigError(
                f"{name}: its configuration cannot be parsed ({one_line(str(error), 150)}); "
                "save or download the model again"
            ) from error

    @classmethod
    def _read(cls, name: str, folder: Path, overrides: Mapping[str, Any]) -> ModelCheckpoint:
        config = _read_json_config(folder / "config.json")
        template = ChatTemplate.probe(_template_source(name, folder))
        processor = _read_json_config(folder / "processor_config.json")
        image_config = processor.get("image_processor") or _read_json_config(
            folder / "preprocessor_config.json"
        )
        text = config.get("text_config") or config
        dtype = config.get("dtype") or config.get("torch_dtype")
        parameters = weight_bytes(folder) / (4 if dtype == "float32" else 2)
        fields = {
            "model_id": name,
            "calls_tools": template.calls_tools,
            "supports_images": "vision_config" in config,
            "context_window": text.get("max_position_embeddings") or text.get("n_positions"),
            **profile_from_rules(config.get("model_type"), parameters),
        }
        options: Json = {}
        if config.get("model_type") in TILED_MODEL_TYPES:
            image_fields, options = _tile_profile_fields(processor, image_config, overrides)
        else:
            image_fields = _patch_profile_fields(image_config)
        profile = ModelProfile(**{**fields, **image_fields, **overrides})
        return cls(
            name=name,
            folder=folder,
            template=template,
            supports_images="vision_config" in config,
            profile=profile,
            image_options=options,
        )

    def count_tokens(self, text: str) -> int | None:
        if self._tokenizer is None:
            return None
        return len(self._tokenizer.encode(replace_surrogates(text), add_special_tokens=False))

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer  # type: ignore[import-untyped,unused-ignore]

        try:
            tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        except Exception:  # the library raises nothing narrower
            return None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


def _read_json_config(file: Path) -> Json:
    if not file.is_file():
        return {}
    # Not orjson, which refuses the `Infinity` that Python writes into some configurations.
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError):
        raise ValueError(f"{file.name} is not a JSON object") from None


def _template_source(name: str, folder: Path) -> str:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text("utf-8")
    for file_name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        source = _read_json_config(folder / file_name).get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if source:
            return str(source)
    raise ConfigError(f"{name} has no chat template; name an instruction-tuned model")


def profile_from_rules(model_type: str | None, parameters: float) -> Json:
    """Return the profile fields that `profiles.yaml` sets for a model's type and size."""
    fields: Json = {}
    for rule in load_packaged_yaml(__package__, "profiles.yaml"):
        small_enough = parameters < rule.get("below_parameters", math.inf)
        if model_type in rule["model_types"] and small_enough:
            fields |= rule["profile"]
    return fields


def _patch_profile_fields(image_config: Json) -> Json:
    """Return the image cost fields for a patch-based processor such as Qwen's.

    Its two `size` "edges" are really areas in pixels.
    """
    if "patch_size" not in image_config or "merge_size" not in image_config:
        return {}
    side = image_config["patch_size"] * image_config["merge_size"]
    size = image_config.get("size") or {}
    areas = {
        "min_image_tokens": image_config.get("min_pixels") or size.get("shortest_edge"),
        "max_image_tokens": image_config.get("max_pixels") or size.get("longest_edge"),
    }
    bounds = {field: max(1, area // side**2) for field, area in areas.items() if area}
    return {"image_patch": side, **bounds}


def _tile_profile_fields(
    processor: Json, image_config: Json, overrides: Mapping[str, Any]
) -> tuple[Json, Json]:
    """Return profile fields and processor options for a model that resizes images to tiles."""
    profile = ModelProfile(**{"max_side": image_config["size"]["longest_edge"], **overrides})
    tile, tile_tokens = image_config["max_image_size"]["longest_edge"], processor["image_seq_len"]
    options: Json = {"do_image_splitting": profile.image_splitting}
    tokens = tile_tokens + 1  # the whole image and its tag
    if profile.image_splitting:
        longest = min(profile.max_side, MAX_TILES_PER_SIDE * tile)
        options["size"] = {"longest_edge": longest}
        across = math.ceil(longest / tile)
        tokens += across**2 * (tile_tokens + 2) + across  # a square, which costs the most
    image_fields = {
        "max_side": profile.max_side,
        "image_patch": ImageLimits.max_side,  # larger than any image, so that the cost is constant
        "min_image_tokens": tokens,
        "max_image_tokens": tokens,
    }
    return image_fields, options
