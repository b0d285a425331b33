"""Provider-neutral chat messages, requests and replies, the chat model protocol, and model profiles
with their registry.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cache, cached_property
from typing import Any, Literal, Protocol, get_args

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from openvlharness.base.files import load_packaged_yaml
from openvlharness.base.text import Json
from openvlharness.context import Context, SamplingOptions
from openvlharness.media.geometry import BoxFormat
from openvlharness.media.image import Image, ImageLimits
from openvlharness.trajectory.events import ModelUsage, ToolCall


@dataclass(frozen=True)
class ImagePart:
    """An image in a chat message."""

    image: Image
    handle: str = ""
    """The id by which the model and the tools refer to the image, such as `input_image_1`."""
    caption: str = ""
    """Text sent just before the image, and dropped with it if the request is truncated."""


class TruncatableText(str):
    """Text inside a question, such as a transcript, that may be cut to fit the context window."""


MessagePart = str | ImagePart


@dataclass(frozen=True)
class NativeReply:
    """A reply in its provider's own format, including signatures and reasoning."""

    owner: str
    """The endpoint and model that produced the reply. `data` is sent back to no other."""
    data: Any


@dataclass(frozen=True, eq=False)
class ChatMessage:
    """One turn of a conversation with a model."""

    role: Literal["system", "user", "assistant", "tool"]
    parts: tuple[MessagePart, ...] = ()
    calls: tuple[ToolCall, ...] = ()
    _: KW_ONLY
    call_id: str = ""
    purpose: Literal["question", "update", "result", "other"] = "other"
    """Decides what is truncated when the context window is full; a "question" never is. A "result"
    is a user turn that plays the part of a tool message.
    """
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
    """Return a message's text and images in reading order, with each caption as separate text."""
    flat: list[str | Image] = []
    for part in parts:
        flat += [part] if isinstance(part, str) else [part.caption, part.image]
    return [part for part in flat if part != ""]


@dataclass(frozen=True)
class ToolSpec:
    """A tool as declared to a model: its name, description and JSON Schema of arguments."""

    name: str
    description: str
    parameters: Json

    def to_function_schema(self) -> Json:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}


@dataclass(frozen=True)
class ModelRequest:
    """One request to a chat model: the messages, the tools on offer and the sampling options."""

    messages: tuple[ChatMessage, ...]
    tools: tuple[ToolSpec, ...] = ()
    _: KW_ONLY
    tool_choice: str | Json = "auto"
    role: str = "solver"
    """The purpose of the call, such as "solver" or "router". Usage is totalled by role."""
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    seed: int | None = None
    max_pixels: int | None = None
    """If set, every image is downscaled to at most this many pixels."""
    multi_turn: bool = False
    """Whether further turns will follow, so that its images must leave room for them."""
    json_schema: Json | None = None
    """The schema of a reply that is to be only JSON, for servers that can enforce one."""
    on_text: Callable[[str], None] | None = field(default=None, repr=False, compare=False)
    """If set, the reply is streamed, and this is called with its text so far."""
    choices: tuple[str, ...] = ()
    """The one-word replies that are expected, such as "yes" and "no", for `choice_logits`."""


FinishReason = Literal["stop", "length", "refused"]


@dataclass(frozen=True)
class ModelReply:
    """A chat model's parsed response to one request."""

    message: ChatMessage
    """The assistant turn, ready to append to the history: no reasoning or tool-call markup."""
    usage: ModelUsage = field(default_factory=ModelUsage)
    _: KW_ONLY
    reasoning: str = ""
    finish: FinishReason = "stop"
    calls_in_text: bool = False
    """Whether the tool calls were parsed from the text because the server left them there."""
    reported: Json = field(default_factory=dict)
    """The provider's own usage object."""
    request: ModelRequest | None = field(default=None, repr=False)
    """The request as it was sent, after truncation."""
    token_ids: tuple[tuple[int, ...], tuple[int, ...]] | None = field(default=None, repr=False)
    """The token ids of the prompt and of the reply, if the server was asked for them."""
    choice_logits: dict[str, float] = field(default_factory=dict)
    """The logit of each of the request's `choices`. Only in-process models give them."""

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
    """A model's capabilities, request limits and API quirks, as data.

    The defaults describe an unknown model on a Chat Completions server.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    model_id: str = ""
    """The server's name for the model. Defaults to the model's configured name."""
    adapter: Literal["chat_completions", "responses"] = "chat_completions"
    """The API that the server speaks: `chat_completions` or `responses`."""
    prompt_bundle: Literal["v8_instruct", "openai_v1"] = "openai_v1"
    """The set of prompts to use: `openai_v1`, or `v8_instruct`, which asks for brief `<thinking>`
    in each turn.
    """

    supports_images: bool = True
    """Whether the model can see images. If not, a request with one is never sent."""
    calls_tools: bool = True
    """Whether the model can call tools."""
    writes_json: bool = True
    """Whether the model can write JSON."""
    box_format: BoxFormat = BoxFormat.XYXY
    """The coordinate order of boxes: `xyxy` or `yxyx`. Coordinates always run from 0 to 1000."""
    routing: Literal["model", "embeddings"] = "model"
    """How the guided strategy chooses tools: by asking the `model`, or by `embeddings` of the
    question, which suits tiny models that cannot name a tool.
    """
    evidence_with_image: bool = True
    """Whether the image is sent along with evidence that already settles the question. False suits
    tiny models, which read evidence worse beside the image.
    """
    brief: bool = False
    """Whether to use short prompts that ask for a short answer. True suits tiny models."""

    context_window: PositiveInt | None = None
    """The size of the context window, in tokens. Unknown by default."""
    max_tokens: PositiveInt = 4096
    """The maximum length of a reply, in tokens, unless another is configured."""
    max_images: PositiveInt = 64
    """The maximum number of images in a request."""
    max_pixels: PositiveInt = ImageLimits.max_pixels
    """The maximum area of an image (16.8 MP by default). Larger images are scaled down for the
    model, but not for tools.
    """
    max_side: PositiveInt = ImageLimits.max_side
    """The maximum width or height of an image, in pixels. Larger images are scaled down for the
    model, but not for tools.
    """
    max_image_bytes: PositiveInt = ImageLimits.max_bytes
    """The maximum size of an encoded image (15 MB by default). Larger images are scaled down for
    the model, but not for tools.
    """
    image_patch: PositiveInt = 32
    """The side, in pixels, of the square patch of an image that costs one token."""
    min_image_tokens: PositiveInt = 64
    """The minimum number of tokens that an image costs."""
    max_image_tokens: PositiveInt = 16384
    """The maximum number of tokens that an image costs."""
    image_splitting: bool = False
    """Whether an in-process SmolVLM sees an image as several tiles, up to `max_side`."""

    allowed_options: tuple[SamplingOptionName, ...] = get_args(SamplingOptionName)
    """The decoding options that may be sent to the server. All of them by default."""
    default_effort: str | None = None
    """The reasoning effort to send if none is configured, for models that reason only when asked
    to.
    """
    rejected_efforts: tuple[str, ...] = ()
    """Reasoning efforts that the model does not accept. Configuring one is an error."""
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    """The request field that limits the reply's length: `max_tokens` or `max_completion_tokens`."""
    strict_roles: bool = False
    """Whether the user's and the assistant's turns must alternate, as for Mistral and Gemma."""
    has_system_role: bool = True
    """Whether the chat template takes a system message."""
    sends_response_format: bool = True
    """Whether a typed answer's schema is sent as `response_format`, in requests without tools."""
    streams: bool = True
    """Whether the server may be asked to stream a reply."""
    sends_tool_choice: bool = True
    """Whether requests include `tool_choice`. False for servers that reject the field."""
    encrypts_reasoning: bool = True
    """Whether to ask the Responses API for encrypted reasoning, to send back in later turns."""
    publishes_limits: bool = True
    """Whether to ask the server for the model's abilities and context window."""
    has_tokenize_route: bool = True
    """Whether to try vLLM's `/tokenize` route for exact token counts."""
    raw_trace: bool = False
    """Whether token ids may be requested from the model, to save raw traces."""
    call_defaults: dict[str, Any] = Field(default_factory=dict)
    """Fields that the provider requires on each earlier tool call, added where they are missing."""
    calling_message_defaults: dict[str, Any] = Field(default_factory=dict)
    """Fields that the provider requires on each earlier message with tool calls, added where they
    are missing.
    """

    @property
    def writes_code(self) -> bool:
        """Whether the model can follow the code strategy's format, which is harder than JSON."""
        return self.writes_json and not self.brief

    def image_limits(self, max_pixels: int | None = None) -> ImageLimits:
        """Return the model's image size limits, with the area further capped by `max_pixels`."""
        pixels = min(self.max_pixels, max_pixels or self.max_pixels)
        return ImageLimits(pixels, self.max_side, self.max_image_bytes)

    def image_tokens(self, size: tuple[int, int]) -> int:
        """Estimate the token cost of an image of the given width and height.

        The formula is Qwen3-VL's, and is close for other patch-based models.
        """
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
    """Protocol for a multimodal chat model, served or in-process.

    Methods raise `RejectedError` if this request cannot succeed, and `UnavailableError` if no
    request can.
    """

    @property
    def name(self) -> str: ...

    async def profile(self, context: Context) -> ModelProfile:
        """Return the model's capabilities and limits.

        Asynchronous because an in-process model knows them only from its downloaded configuration.
        """
        ...

    async def complete(self, request: ModelRequest, context: Context) -> ModelReply: ...

    async def count_tokens(self, text: str, context: Context) -> int | None:
        """Count tokens with the model's own tokenizer, or return None if it is unavailable."""
        ...


@dataclass(eq=False)
class WrapperModel:
    """Base class for a chat model that wraps another one. Every method forwards to `model`."""

    model: ChatModel

    @property
    def name(self) -> str:
        return self.model.name

    async def profile(self, context: Context) -> ModelProfile:
        return await self.model.profile(context)

    async def complete(self, request: ModelRequest, context: Context) -> ModelReply:
        return await self.model.complete(request, context)

    async def count_tokens(self, text: str, context: Context) -> int | None:
        return await self.model.count_tokens(text, context)


@dataclass(eq=False)
class PlaceholderModel:
    """A stand-in for a chat model that is not available. It fails only when it is asked."""

    name: str
    fixed_profile: ModelProfile
    make_error: Callable[[], Exception]

    async def profile(self, context: Context) -> ModelProfile:
        return self.fixed_profile

    async def complete(self, request: ModelRequest, context: Context) -> ModelReply:
        raise self.make_error()

    async def count_tokens(self, text: str, context: Context) -> int | None:
        return None


@dataclass(frozen=True)
class ModelProvider:
    """A hosted API that `--model PREFIX/NAME` selects, with its profile family and key variable."""

    base: str
    family: str
    key_variable: str | None = None
    base_variable: str | None = None
    """The variable by which the provider's own client is given another address."""
    max_tokens: int | None = None


@dataclass(frozen=True)
class ModelRegistry:
    """The built-in model families, providers and aliases of `registry.yaml`.

    Families and aliases map to `ModelProfile` fields, which the configuration may override.
    """

    families: Mapping[str, Json]
    providers: Mapping[str, ModelProvider]
    aliases: Mapping[str, Json]

    def alias_of(self, name: str) -> str | None:
        """Return the alias whose name or served model id is exactly `name`, if there is one."""
        served = {fields["model_id"]: alias for alias, fields in self.aliases.items()}
        return name if name in self.aliases else served.get(name)

    def fields_of(self, name: str) -> Json:
        """Return the profile fields of a served model: its alias's, or else those of its family."""
        if alias := self.alias_of(name):
            return dict(self.aliases[alias])
        return dict(self.families["gpt"]) if re.match(r"gpt-[5-9]\b", name) else {}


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
