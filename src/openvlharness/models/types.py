"""Provider-neutral messages, requests and replies, the model protocol, and model profiles with
their registry.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from openvlharness.base.files import load_packaged_yaml
from openvlharness.base.text import Json
from openvlharness.context import Context, SamplingOptions
from openvlharness.media.geometry import BoxFormat
from openvlharness.media.image import Image, ImageLimits
from openvlharness.trajectory.events import ModelUsage, ToolCall


@dataclass(frozen=True)
class ImagePart:
    """An image in a message. A `caption` is sent just before it, and leaves the request with it."""

    image: Image
    handle: str = ""
    caption: str = ""


class TruncatableText(str):
    """Text within a question that may be shortened to fit, such as a transcript."""


MessagePart = str | ImagePart


@dataclass(frozen=True)
class NativeReply:
    """A reply as its provider sent it, signatures and reasoning included. Only `owner` sees it."""

    owner: str
    data: Any


@dataclass(frozen=True, eq=False)
class ChatMessage:
    """One turn. `purpose` says what may be cut when the window is full: never a question.

    A "result" is a user turn that reports on the assistant's last, as a tool message would.
    """

    role: Literal["system", "user", "assistant", "tool"]
    parts: tuple[MessagePart, ...] = ()
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    purpose: Literal["question", "update", "result", "other"] = "other"
    native: NativeReply | None = field(default=None, repr=False)

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def is_result(self) -> bool:
        return self.role == "tool" or self.purpose == "result"

    @cached_property
    def image_parts(self) -> list[ImagePart]:
        return [part for part in self.parts if isinstance(part, ImagePart)]


def flatten_parts(parts: Sequence[MessagePart]) -> list[str | Image]:
    """The parts in the order that a model reads them, with captions as text."""
    flat: list[str | Image] = []
    for part in parts:
        flat += [part] if isinstance(part, str) else [part.caption, part.image]
    return [part for part in flat if part != ""]


@dataclass(frozen=True)
class ToolSpec:
    name: str
    description: str
    parameters: Json

    def to_function_schema(self) -> Json:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}


@dataclass(frozen=True)
class ModelRequest:
    """`role` is what the call is for; usage is summed by it. `max_pixels` shrinks every image."""

    messages: tuple[ChatMessage, ...]
    tools: tuple[ToolSpec, ...] = ()
    tool_choice: str | Json = "auto"
    role: str = "solver"
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    seed: int | None = None
    max_pixels: int | None = None


FinishReason = Literal["stop", "length", "refused"]


@dataclass(frozen=True)
class ModelReply:
    """`message` is ready to join the history: it holds neither reasoning nor call markup.

    `calls_in_text` says that the server left the calls in the text, and that we took them out.
    `reported` is the provider's own usage object. `request` is what was sent, after fitting.
    `token_ids` are those of the prompt and of the reply, if the server was asked for them.
    """

    message: ChatMessage
    usage: ModelUsage = field(default_factory=ModelUsage)
    reasoning: str = ""
    finish: FinishReason = "stop"
    calls_in_text: bool = False
    reported: Json = field(default_factory=dict)
    request: ModelRequest | None = field(default=None, repr=False)
    token_ids: tuple[tuple[int, ...], tuple[int, ...]] | None = field(default=None, repr=False)

    @property
    def text(self) -> str:
        return self.message.text


SamplingOptionName = Literal[
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "repetition_penalty",
    "reasoning_effort",
    "enable_thinking",
    "service_tier",
    "return_token_ids",
    "seed",
]


class ModelProfile(BaseModel):
    """The defaults describe an unknown model on a Chat Completions server."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    model_id: str = ""
    adapter: Literal["chat_completions", "responses"] = "chat_completions"
    prompt_bundle: Literal["v8_instruct", "openai_v1"] = "openai_v1"

    # What the model can do.
    calls_tools: bool = True
    writes_json: bool = True
    box_format: BoxFormat = BoxFormat.XYXY
    # For tiny models, which cannot name a tool, read evidence worse beside the image, and ramble.
    routing: Literal["model", "embeddings"] = "model"
    evidence_with_image: bool = True
    brief: bool = False

    # What fits in a request.
    context_window: PositiveInt | None = None
    max_tokens: PositiveInt = 4096
    max_images: PositiveInt = 64
    max_pixels: PositiveInt = ImageLimits.max_pixels
    max_side: PositiveInt = ImageLimits.max_side
    max_image_bytes: PositiveInt = ImageLimits.max_bytes
    image_patch: PositiveInt = 32  # an image costs a token for each square of this side...
    min_image_tokens: PositiveInt = 64  # ...within these bounds
    max_image_tokens: PositiveInt = 16384
    image_splitting: bool = False  # in-process models that can see an image as several tiles

    # How to word a request.
    allowed_options: tuple[SamplingOptionName, ...] = SamplingOptionName.__args__  # type: ignore[attr-defined]
    default_effort: str | None = None  # for models that do not reason unless they are told to
    rejected_efforts: tuple[str, ...] = ()
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    sends_tool_choice: bool = True
    encrypts_reasoning: bool = True
    has_tokenize_route: bool = True
    raw_trace: bool = False
    # Fields that a provider demands on past calls, for the calls that came without them.
    call_defaults: dict[str, Any] = Field(default_factory=dict)
    calling_message_defaults: dict[str, Any] = Field(default_factory=dict)

    @property
    def writes_code(self) -> bool:
        """Whether it can keep to the code strategy's reply format, which is harder than JSON."""
        return self.writes_json and not self.brief

    def image_limits(self, max_pixels: int | None = None) -> ImageLimits:
        pixels = min(self.max_pixels, max_pixels or self.max_pixels)
        return ImageLimits(pixels, self.max_side, self.max_image_bytes)

    def image_tokens(self, size: tuple[int, int]) -> int:
        """Exact for Qwen3-VL, whose rule this is, and close for other models that cut patches."""
        columns, rows = (side / self.image_patch for side in size)
        tokens = round(columns) * round(rows)
        if tokens > self.max_image_tokens:
            shrink = math.sqrt(columns * rows / self.max_image_tokens)
            tokens = max(1, math.floor(columns / shrink)) * max(1, math.floor(rows / shrink))
        elif tokens < self.min_image_tokens:
            grow = math.sqrt(self.min_image_tokens / (columns * rows))
            tokens = math.ceil(columns * grow) * math.ceil(rows * grow)
        return min(tokens, self.max_image_tokens) + 2  # the start and end markers


class ChatModel(Protocol):
    """Failures are `RejectedError` (this request) or `UnavailableError` (any request)."""

    @property
    def name(self) -> str: ...

    async def profile(self, context: Context) -> ModelProfile:
        """Asked at run time, since an in-process model knows itself only once it is downloaded."""
        ...

    async def complete(self, request: ModelRequest, context: Context) -> ModelReply: ...

    async def count_tokens(self, text: str, context: Context) -> int | None:
        """By the model's own tokenizer, or None where that cannot be had."""
        ...


@contextmanager
def warm_up_in_background(model: ChatModel, context: Context) -> Iterator[None]:
    """Meanwhile a model with `warm_up` loads its weights. If that fails, `complete` will say."""

    async def warm_up() -> None:
        with suppress(Exception):
            await model.warm_up(context)  # type: ignore[attr-defined]

    task = asyncio.create_task(warm_up()) if hasattr(model, "warm_up") else None
    try:
        yield
    finally:
        if task:
            task.cancel()  # a load that has begun goes on in its thread


@dataclass(frozen=True)
class ModelProvider:
    base: str
    family: str
    key_variable: str | None = None
    max_tokens: int | None = None


@dataclass(frozen=True)
class ModelRegistry:
    """Families and aliases map to `Profile` fields, which callers may layer more on top of."""

    families: Mapping[str, Json]
    providers: Mapping[str, ModelProvider]
    aliases: Mapping[str, Json]

    def alias_of(self, name: str) -> str | None:
        """The alias that `name` is, or whose served name it is. Nothing is guessed by prefix."""
        served = {fields["model_id"]: alias for alias, fields in self.aliases.items()}
        return name if name in self.aliases else served.get(name)


@cache
def load_registry() -> ModelRegistry:
    data = load_packaged_yaml(__package__, "registry.yaml")
    families = data["families"]
    return ModelRegistry(
        families,
        {prefix: ModelProvider(**fields) for prefix, fields in data["providers"].items()},
        {
            alias: {**families[fields.pop("family")], "model_id": alias, **fields}
            for alias, fields in data["aliases"].items()
        },
    )
