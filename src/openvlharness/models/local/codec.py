"""Converting requests to chat-template turns and tensors, and generated tokens to replies."""

from __future__ import annotations

import copy
import itertools
import json
import math
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image as PIL

from openvlharness.base.errors import RejectedError
from openvlharness.base.text import Json, one_line, replace_surrogates
from openvlharness.media.image import Image, ImageLimits
from openvlharness.models.local.checkpoint import ChatTemplate, ModelCheckpoint
from openvlharness.models.message_forms import alternate_roles
from openvlharness.models.reply_parsing import (
    CALL_CLOSINGS,
    CALL_OPENINGS,
    GEMMA_QUOTE,
    parse_reply_text,
)
from openvlharness.models.types import (
    ChatMessage,
    ModelReply,
    ModelRequest,
    ToolSpec,
    flatten_parts,
)
from openvlharness.trajectory.events import ModelUsage, ToolCall

TOOL_CALL_TAG, THINK_TAG = "<tool_call>", "<think>"
TOOL_CALL_OPENINGS = (TOOL_CALL_TAG, "[TOOL_CALLS]", *CALL_OPENINGS)
REPLY_MARKUP = (
    *(*TOOL_CALL_OPENINGS, "</tool_call>", *CALL_CLOSINGS, GEMMA_QUOTE, "[ARGS]", "[CALL_ID]"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *(THINK_TAG, "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"),
)
RESULT_MARKUP = ("<tool_response>", "</tool_response>")  # not special in Qwen's vocabulary


@dataclass(frozen=True)
class ChatInput:
    """A request in the form that a transformers chat template takes."""

    messages: list[Json]
    tools: list[Json]
    images: list[Image]
    """In the order of their placeholders in `messages`."""


@dataclass
class _ChatTurn:
    role: str
    parts: list[str | Image] = field(default_factory=list)
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""


class SpecialTokenEscaper:
    """Stops text from being read as special tokens, by putting a zero-width space inside each."""

    def __init__(self, tokens: Iterable[str]) -> None:
        pattern = "|".join(re.escape(token) for token in tokens if len(token.strip()) > 1)
        self._token_start = re.compile(f"(?={pattern or '(?!)'}).", re.DOTALL)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._token_start.sub("\\g<0>\u200b", replace_surrogates(value))
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value


def offered_tools(request: ModelRequest) -> tuple[ToolSpec, ...]:
    """Return the tools that a reply may call, given the request's `tool_choice`."""
    if isinstance(choice := request.tool_choice, dict):
        name = choice.get("function", choice).get("name")
        return tuple(tool for tool in request.tools if tool.name == name) or request.tools
    return () if choice == "none" else request.tools


def to_chat_input(
    request: ModelRequest, template: ChatTemplate, escape: SpecialTokenEscaper
) -> ChatInput:
    """Convert a request for a chat template, merging consecutive system or user turns."""
    turns: list[_ChatTurn] = []
    ordered = alternate_roles(request.messages) if template.strict_roles else request.messages
    for turn in _chat_turns(ordered, template):
        if turns and turn.role == turns[-1].role and turn.role in ("system", "user"):
            last = turns[-1].parts
            both_text = all(isinstance(part, str) for part in last[-1:] + turn.parts[:1])
            last += ["", *turn.parts] if both_text and last and turn.parts else turn.parts
        else:
            turns.append(turn)
    messages = [_chat_message(turn, template) for turn in turns]
    schemas = (tool.to_function_schema() for tool in offered_tools(request))
    tools = [{"type": "function", "function": schema} for schema in schemas]
    images = [part for turn in turns for part in turn.parts if isinstance(part, Image)]
    return ChatInput(escape(messages), escape(tools), images)


def _chat_turns(messages: Sequence[ChatMessage], template: ChatTemplate) -> Iterator[_ChatTurn]:
    """Map messages to the roles that a chat template supports, using "user" for those it lacks."""
    is_leading_system = template.has_system_role
    for role, run in itertools.groupby(messages, lambda message: message.role):
        images: list[str | Image] = []
        for message in run:
            parts = flatten_parts(message.parts)
            is_leading_system = is_leading_system and role == "system" and not message.image_parts
            if is_leading_system:
                yield _ChatTurn("system", parts)
            elif role == "assistant" and template.calls_tools:
                yield _ChatTurn(role, [message.text], message.calls)
            elif role == "assistant":
                calls = map(_call_as_text, message.calls)
                yield _ChatTurn(role, [*filter(None, [message.text]), *calls])
            elif role != "tool" or not template.calls_tools:
                yield _ChatTurn("user", parts)
            elif template.supports_tool_images:
                yield _ChatTurn(role, parts, call_id=message.call_id)
            else:
                yield _ChatTurn(role, [message.text], call_id=message.call_id)
                images += flatten_parts(message.image_parts)
        if images:  # after all of a turn's results, which nothing may separate
            yield _ChatTurn("user", images)


def _call_as_text(call: ToolCall) -> str:
    return f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})"


def _chat_message(turn: _ChatTurn, template: ChatTemplate) -> Json:
    content: list[Json] = []
    for is_text, parts in itertools.groupby(turn.parts or [""], lambda part: isinstance(part, str)):
        if is_text:
            content.append({"type": "text", "text": "\n".join(map(str, parts))})
        else:
            content += [{"type": "image"} for _ in parts]
    only_text = len(content) == 1 and "text" in content[0]
    message: Json = {
        "role": turn.role,
        "content": content[0]["text"] if only_text and template.accepts_string_content else content,
    }
    if turn.call_id:
        message["tool_call_id"] = turn.call_id
    if turn.calls:
        message["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in turn.calls
        ]
    return message


@dataclass(frozen=True)
class RenderedPrompt:
    """A request rendered by the chat template, ready to be tokenized."""

    chat: ChatInput
    text: str
    prefill: str
    """The start of the reply that `text` already contains, such as `<think>`."""
    limits: ImageLimits

    @property
    def cache_key(self) -> tuple[list[Json], list[Hashable]]:
        images = self.chat.images
        return self.chat.messages, [(image.id, self.limits.fit(image.size)) for image in images]

    def pixels(self, first: int = 0) -> list[PIL.Image]:
        """Return the prompt's images from index `first` on, scaled to the model's limits."""
        return [
            image.pixels().resize(size, PIL.Resampling.LANCZOS, reducing_gap=3.0)
            if (size := self.limits.fit(image.size)) != image.size
            else image.pixels()
            for image in self.chat.images[first:]
        ]


class TokenCodec:
    """Converts requests to a model's input tensors, and its generated tokens to replies."""

    def __init__(self, processor: Any, supports_images: bool, network: Any) -> None:
        self._processor, self._dtype = processor, network.dtype
        self._tokenizer = tokenizer = processor.tokenizer if supports_images else processor
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        added = tokenizer.added_tokens_decoder
        special = {id_: token.content for id_, token in added.items() if token.special}
        placeholders = getattr(processor, "all_special_multimodal_tokens", [])
        self._escape = SpecialTokenEscaper({*special.values(), *placeholders, *RESULT_MARKUP})
        self.tool_call_token_ids = [
            id_ for id_, token in added.items() if token.content in TOOL_CALL_OPENINGS
        ]
        eos = network.generation_config.eos_token_id
        self.eos_token_ids = {*(eos if isinstance(eos, list) else [eos]), tokenizer.eos_token_id}
        self.eos_token_ids.discard(None)
        self._skipped_token_ids = self.eos_token_ids | {
            i for i, text in special.items() if text not in REPLY_MARKUP
        }

    def render_prompt(self, checkpoint: ModelCheckpoint, request: ModelRequest) -> RenderedPrompt:
        """Apply the chat template, and prefill `<tool_call>` if the request forces a call."""
        chat, prefill = to_chat_input(request, checkpoint.template, self._escape), ""
        text = self._render(checkpoint, chat, request.sampling.enable_thinking)
        forces_call = chat.tools and request.tool_choice != "auto"
        if text.rstrip().endswith(THINK_TAG):
            prefill = THINK_TAG
        elif forces_call and TOOL_CALL_TAG in checkpoint.template.source:
            text += (prefill := TOOL_CALL_TAG)
        limits = checkpoint.profile.image_limits(request.max_pixels)
        return RenderedPrompt(chat, text, prefill, limits)

    def encode_inputs(self, checkpoint: ModelCheckpoint, prompts: Sequence[RenderedPrompt]) -> Any:
        """Tokenize a batch of prompts, left-padded so that all replies start at one position."""
        texts = [prompt.text for prompt in prompts]
        # Some vision templates leave the BOS token to the tokenizer. Text templates never do.
        bos = self._tokenizer.bos_token or ""
        has_bos = not checkpoint.supports_images or texts[0].startswith(bos)
        options: Json = {"return_tensors": "pt", "add_special_tokens": not has_bos}
        if len(texts) > 1:
            options |= {"padding": True, "padding_side": "left"}
        if not checkpoint.supports_images:
            return self._tokenizer(texts, return_token_type_ids=False, **options)
        processor = self._processor
        if prompts[0].chat.images:
            processor, image_options = self._image_processing(checkpoint, prompts[0].limits)
            options |= {"images": [p.pixels() for p in prompts], **image_options}
        return processor(text=texts, **options).to(self._dtype)

    def _image_processing(
        self, checkpoint: ModelCheckpoint, limits: ImageLimits
    ) -> tuple[Any, Json]:
        """Return the processor and its options. A one-tile model's tile shrinks to the limits.

        Such a model would otherwise enlarge a small image again, and take as long over it.
        """
        processor, options = self._processor, checkpoint.image_options
        if options.get("do_image_splitting") is not False:
            return processor, options
        tokens_across = math.isqrt(processor.image_seq_len)
        token_side = processor.image_processor.max_image_size["longest_edge"] // tokens_across
        if (fewer := max(1, math.isqrt(limits.max_pixels) // token_side)) >= tokens_across:
            return processor, options
        processor, tile = copy.copy(processor), {"longest_edge": fewer * token_side}
        processor.image_seq_len = fewer**2
        return processor, {**options, "size": tile, "max_image_size": tile}

    def first_token_ids(self, word: str) -> list[int]:
        """Return the tokens that a reply can begin with if it is `word`, in any usual spelling."""
        spellings = (space + form for space in ("", " ") for form in (word, word.capitalize()))
        encoded = (self._tokenizer.encode(text, add_special_tokens=False) for text in spellings)
        return sorted({ids[0] for ids in encoded if self._tokenizer.decode(ids[:1]).strip()})

    def encode_images(self, checkpoint: ModelCheckpoint, prompt: RenderedPrompt, first: int) -> Any:
        """Preprocess a prompt's images from index `first` on into tensors."""
        processor, options = self._image_processing(checkpoint, prompt.limits)
        tensors = processor.image_processor([prompt.pixels(first)], return_tensors="pt", **options)
        return tensors.to(self._dtype)

    def decode_text(self, prompt: RenderedPrompt, tokens: list[int]) -> str:
        kept = [token for token in tokens if token not in self._skipped_token_ids]
        text: str = self._tokenizer.decode(kept, clean_up_tokenization_spaces=False)
        return prompt.prefill + text

    def decode_reply(
        self,
        request: ModelRequest,
        prompt: RenderedPrompt,
        tokens: list[int],
        prompt_tokens: int,
        cached_tokens: int,
    ) -> ModelReply:
        """Decode generated tokens into a reply, with its reasoning, tool calls and usage."""
        end = next((i for i, token in enumerate(tokens) if token in self.eos_token_ids), None)
        tokens = tokens if end is None else tokens[: end + 1]
        tools = offered_tools(request)
        parsed = parse_reply_text(self.decode_text(prompt, tokens), tools)
        reasoning_ids = self._tokenizer.encode(parsed.reasoning, add_special_tokens=False)
        usage = ModelUsage(
            input_tokens=prompt_tokens,
            output_tokens=len(tokens),
            cached_tokens=cached_tokens,
            reasoning_tokens=min(len(reasoning_ids), len(tokens)),
        )
        parts = (parsed.text,) if parsed.text else ()
        return ModelReply(
            ChatMessage("assistant", parts, parsed.calls if tools else ()),
            usage,
            reasoning=parsed.reasoning,
            finish="length" if end is None else "stop",
            reported={
                "prompt_tokens": usage.input_tokens,
                "completion_tokens": usage.output_tokens,
                "total_tokens": usage.tokens,
                "prompt_tokens_details": {"cached_tokens": cached_tokens},
                "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            },
        )

    def _render(self, checkpoint: ModelCheckpoint, chat: ChatInput, thinking: bool | None) -> str:
        from jinja2 import TemplateError

        variables = {} if thinking is None else {"enable_thinking": thinking}
        try:
            text: str = self._tokenizer.apply_chat_template(
                chat.messages,
                tools=chat.tools or None,
                chat_template=checkpoint.template.source,
                add_generation_prompt=True,
                tokenize=False,
                **variables,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise RejectedError(
                f"the chat template of {checkpoint.name} refused the messages: "
                f"{one_line(str(error))}"
            ) from error
        return text
