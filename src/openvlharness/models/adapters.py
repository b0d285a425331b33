"""Adapters between provider-neutral messages and the Chat Completions and Responses APIs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest
from typing import Any, ClassVar

import orjson

from openvlharness.base.text import Json, replace_surrogates
from openvlharness.media.image import Image, ImageLimits
from openvlharness.models.reply_parsing import (
    ParsedReply,
    deduplicate_call_ids,
    make_tool_call,
    parse_reply_text,
)
from openvlharness.models.types import (
    ChatMessage,
    FinishReason,
    MessagePart,
    ModelProfile,
    ModelReply,
    ModelRequest,
    NativeReply,
    flatten_parts,
)
from openvlharness.trajectory.events import ModelUsage, ToolCall

ImageUrlFactory = Callable[[Image], str]

FINISH_REASONS: dict[str, FinishReason] = {"length": "length", "content_filter": "refused"}
ABORTED_FINISH_REASONS = ("error", "abort")  # OpenRouter's and vLLM's, for an incomplete reply
FILTERED_CALL_REASON = "function_call_filter"  # Gemini withholds a call that it cannot parse
EMPTY_REPLY_PLACEHOLDER = "(no reply)"  # Anthropic and Moonshot reject an empty message
# All other fields of a reply are sent back unchanged, since they carry reasoning and signatures.
NON_PASSTHROUGH_FIELDS = frozenset({"content", "tool_calls", "refusal", "annotations", "index"})
RESPONSES_OPTIONS = ("temperature", "top_p", "service_tier")  # that API rejects any other option


@dataclass
class ApiAdapter(ABC):
    """Translates neutral messages into one HTTP API's JSON, and that API's replies back."""

    profile: ModelProfile
    owner: str
    """Identifies the endpoint and model, so that its private fields never reach another."""

    route: ClassVar[str]
    history_field: ClassVar[str]

    @abstractmethod
    def serialize_turn(self, turn: Sequence[ChatMessage], url: ImageUrlFactory) -> list[Json]:
        """Convert one turn from `group_turns` into entries of the request's history."""

    @abstractmethod
    def build_body(self, request: ModelRequest, options: Json) -> Json:
        """Build the request body, except for the history, from the neutral decoding `options`."""

    @abstractmethod
    def parse_reply(self, body: Json, request: ModelRequest) -> ModelReply:
        """Parse a response body. Raises LookupError, TypeError or AttributeError if incomplete."""

    def _native_data(self, message: ChatMessage) -> Any:
        """Return a message in the provider's own format, if this same model produced it."""
        native = message.native
        return native.data if native and native.owner == self.owner else None

    def _tool_fields(self, request: ModelRequest, schemas: list[Json], choice: str | Json) -> Json:
        if not schemas:
            return {}
        if self.profile.sends_tool_choice:
            return {"tools": schemas, "tool_choice": choice}
        return {} if request.tool_choice == "none" else {"tools": schemas}

    def _build_reply(
        self,
        parsed: ParsedReply,
        calls: Sequence[ToolCall],
        native: Any,
        *,
        reasoning: str,
        finish: FinishReason,
        usage: object,
    ) -> ModelReply:
        """Assemble a reply. Tool calls in the text are used only if the server parsed none."""
        in_text = bool(parsed.calls) and not calls
        message = ChatMessage(
            "assistant",
            (parsed.text,) if parsed.text else (),
            deduplicate_call_ids(calls or parsed.calls),
            native=None if in_text else NativeReply(self.owner, native),
        )
        reported = usage if isinstance(usage, dict) else {}
        thoughts = replace_surrogates(reasoning).strip(), parsed.reasoning
        return ModelReply(
            message,
            _parse_usage(reported),
            reasoning="\n".join(filter(None, thoughts)),
            finish=finish,
            calls_in_text=in_text,
            reported=reported,
        )


def group_turns(messages: Sequence[ChatMessage]) -> Iterator[tuple[ChatMessage, ...]]:
    """Group messages into turns: consecutive tool results together, and all others alone."""
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        run = tuple(group)
        yield from [run] if is_result else ((message,) for message in run)


def arguments_json(call: ToolCall) -> str:
    """Serialize a tool call's arguments as a valid JSON object, even if the model's were not.

    Some servers reject every later request if the history contains anything else.
    """
    return orjson.dumps(call.arguments).decode()


def _parse_usage(reported: Json) -> ModelUsage:
    """Read the token counts from a usage object of either API."""

    def count(chat: str, responses: str, detail: str | None = None) -> int:
        suffix = "_details" if detail else ""
        value = reported.get(chat + suffix) or reported.get(responses + suffix)
        if detail:
            value = value.get(detail) if isinstance(value, dict) else None
        return int(value) if isinstance(value, int | float) and 0 < value < 2**40 else 0

    prompt = count("prompt_tokens", "input_tokens")
    completion = count("completion_tokens", "output_tokens")
    # Gemini's thinking is billed as output, but shows only in the total.
    hidden = max(0, count("total_tokens", "total_tokens") - prompt - completion) if prompt else 0
    return ModelUsage(
        input_tokens=prompt,
        output_tokens=completion + hidden,
        cached_tokens=count("prompt_tokens", "input_tokens", "cached_tokens"),
        reasoning_tokens=count("completion_tokens", "output_tokens", "reasoning_tokens") or hidden,
    )


class ChatCompletionsAdapter(ApiAdapter):
    """Adapter for OpenAI's Chat Completions API, which most model servers also implement."""

    route = "/chat/completions"
    history_field = "messages"

    def serialize_turn(self, turn: Sequence[ChatMessage], url: ImageUrlFactory) -> list[Json]:
        first = turn[0]
        if first.role == "assistant":
            return [self._assistant_message(first)]
        if first.role != "tool":
            content = _chat_content(first.parts, url) if first.image_parts else first.text
            return [{"role": first.role, "content": content}]
        # A tool message holds only text, and nothing may come between those of one turn.
        items: list[Json] = [
            {"role": "tool", "tool_call_id": result.call_id, "content": result.text}
            for result in turn
        ]
        if images := [image for result in turn for image in result.image_parts]:
            items.append({"role": "user", "content": _chat_content(images, url)})
        return items

    def build_body(self, request: ModelRequest, options: Json) -> Json:
        options = dict(options)
        options[self.profile.max_tokens_field] = options.pop("max_tokens")
        if "enable_thinking" in options:
            options["chat_template_kwargs"] = {"enable_thinking": options.pop("enable_thinking")}
        schemas = [
            {"type": "function", "function": tool.to_function_schema()} for tool in request.tools
        ]
        tools = self._tool_fields(request, schemas, request.tool_choice)
        if request.json_schema and self.profile.sends_response_format:
            named = {"name": "answer", "schema": request.json_schema}
            options["response_format"] = {"type": "json_schema", "json_schema": named}
        if request.on_text and self.profile.streams:
            options |= {"stream": True, "stream_options": {"include_usage": True}}
        return {"model": self.profile.model_id, **options, **tools}

    def parse_reply(self, body: Json, request: ModelRequest) -> ModelReply:
        choice = body["choices"][0]
        reason = str(choice.get("finish_reason")).partition(":")[0]  # Gemini adds the cause
        if reason in ABORTED_FINISH_REASONS:
            raise LookupError(reason)
        is_cut = reason in (*FINISH_REASONS, FILTERED_CALL_REASON)
        message = (choice.get("message") or {}) if is_cut else choice["message"]
        content = message.get("content") or message.get("refusal") or ""
        if isinstance(content, list):
            content = "".join(part.get("text") or "" for part in content)
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        calls = []
        for call in message.get("tool_calls") or ():
            name, arguments = call["function"].get("name"), call["function"].get("arguments")
            calls.append(make_tool_call(call.get("id"), name, arguments))
        if reason == FILTERED_CALL_REASON and request.tools and not calls:
            empty_call = make_tool_call(None, None, {})
            calls = [empty_call.with_invalid_json("this call was not valid JSON")]
        finish = FINISH_REASONS.get(reason, "stop")
        reply = self._build_reply(
            parse_reply_text(content, request.tools),
            calls,
            message,
            reasoning=reasoning if isinstance(reasoning, str) else "",
            finish="refused" if message.get("refusal") else finish,
            usage=body.get("usage"),
        )
        prompt_ids, reply_ids = body.get("prompt_token_ids"), choice.get("token_ids")
        if isinstance(prompt_ids, list) and isinstance(reply_ids, list):
            return replace(reply, token_ids=(tuple(prompt_ids), tuple(reply_ids)))
        return reply

    def _assistant_message(self, message: ChatMessage) -> Json:
        native = self._native_data(message) or {}
        content = message.text or EMPTY_REPLY_PLACEHOLDER
        item = {**_passthrough_fields(native), "role": "assistant", "content": content}
        if not message.calls:
            return item
        originals = (native.get("tool_calls") or [])[: len(message.calls)]
        calls = [
            {
                **(_passthrough_fields(original) if original else self.profile.call_defaults),
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": arguments_json(call)},
            }
            for call, original in zip_longest(message.calls, originals)
        ]
        defaults = self.profile.calling_message_defaults
        return {**defaults, **item, "content": message.text or None, "tool_calls": calls}


def _passthrough_fields(native: Json) -> Json:
    return {k: value for k, value in native.items() if value and k not in NON_PASSTHROUGH_FIELDS}


def _chat_content(parts: Sequence[MessagePart], url: ImageUrlFactory) -> list[Json]:
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": url(part)}}
        for part in flatten_parts(parts)
    ]


class ResponsesAdapter(ApiAdapter):
    """Adapter for OpenAI's Responses API, used statelessly: each request has the full history."""

    route = "/responses"
    history_field = "input"

    def serialize_turn(self, turn: Sequence[ChatMessage], url: ImageUrlFactory) -> list[Json]:
        first = turn[0]
        if first.role == "assistant":
            return self._assistant_items(first)
        if first.role != "tool":
            return [{"role": first.role, "content": _responses_content(first, url)}]
        outputs = ((result.call_id, _responses_content(result, url)) for result in turn)
        return [{"type": "function_call_output", "call_id": id, "output": o} for id, o in outputs]

    def build_body(self, request: ModelRequest, options: Json) -> Json:
        body = {
            "model": self.profile.model_id,
            "store": False,
            "max_output_tokens": max(16, options["max_tokens"]),  # the API's minimum
            **{name: options[name] for name in RESPONSES_OPTIONS if name in options},
        }
        if self.profile.encrypts_reasoning:
            body["include"] = ["reasoning.encrypted_content"]
        if "reasoning_effort" in options:
            body["reasoning"] = {"effort": options["reasoning_effort"]}
        if request.json_schema and self.profile.sends_response_format:
            named = {"name": "answer", "schema": request.json_schema, "strict": False}
            body["text"] = {"format": {"type": "json_schema", **named}}
        if request.on_text and self.profile.streams:
            body["stream"] = True
        # In this API `strict` defaults to true, which makes every optional argument mandatory.
        schemas = [
            {"type": "function", **t.to_function_schema(), "strict": False} for t in request.tools
        ]
        choice = request.tool_choice
        if isinstance(choice, dict) and isinstance(choice.get("function"), dict):
            choice = {"type": "function", "name": choice["function"].get("name")}
        return {**body, **self._tool_fields(request, schemas, choice)}

    def parse_reply(self, body: Json, request: ModelRequest) -> ModelReply:
        output = body["output"]
        if body.get("status") not in (None, "completed", "incomplete"):
            raise LookupError(f"status {body['status']}")
        texts: list[str] = []
        all_reasoning: list[str] = []
        calls: list[ToolCall] = []
        finish: FinishReason = "stop"
        for item in output:
            parts = [*(item.get("summary") or ()), *(item.get("content") or ())]
            text = "\n".join(part.get("text") or part.get("refusal") or "" for part in parts)
            if item["type"] == "function_call":
                call = make_tool_call(item.get("call_id"), item["name"], item.get("arguments"))
                calls.append(call)
            elif item["type"] == "message" and item.get("phase") != "commentary":
                texts.append(text)
            else:
                all_reasoning.append(text)
            if any(part.get("type") == "refusal" for part in parts):
                finish = "refused"
        if body.get("status") == "incomplete":
            reason = (body.get("incomplete_details") or {}).get("reason")
            finish = "refused" if reason == "content_filter" else "length"
        return self._build_reply(
            parse_reply_text("\n".join(texts), request.tools),
            calls,
            output,
            reasoning="\n".join(filter(None, all_reasoning)),
            finish=finish,
            usage=body.get("usage"),
        )

    def _assistant_items(self, message: ChatMessage) -> list[Json]:
        if (output := self._native_data(message)) is None:
            texts: list[Json] = [{"role": "assistant", "content": message.text}]
            return [*(texts if message.text else []), *map(_function_call_item, message.calls)]
        calls = iter(message.calls)
        items = [
            _repair_call_item(item, next(calls)) if item["type"] == "function_call" else item
            for item in output
        ]
        while items and items[-1]["type"] == "reasoning":  # rejected unless an item follows it
            items.pop()
        if all(item.get("encrypted_content") for item in items if item["type"] == "reasoning"):
            return items
        # With `store` off, the server cannot resolve unencrypted reasoning or the ids tied to it.
        return self._assistant_items(ChatMessage("assistant", message.parts, message.calls))


def _function_call_item(call: ToolCall) -> Json:
    return {
        "type": "function_call",
        "call_id": call.id,
        "name": call.name,
        "arguments": arguments_json(call),
    }


def _repair_call_item(item: Json, call: ToolCall) -> Json:
    """Return a `function_call` item, rewritten if the server would reject it in a history."""
    is_same = (item.get("call_id"), item["name"]) == (call.id, call.name)
    is_object = isinstance(item.get("arguments"), str) and call.raw.startswith("{")
    is_valid = is_object and not call.problem
    return item if is_same and is_valid else {**item, **_function_call_item(call)}


def _responses_content(message: ChatMessage, url: ImageUrlFactory) -> str | list[Json]:
    if not message.image_parts:
        return message.text
    return [
        {"type": "input_text", "text": part}
        if isinstance(part, str)
        else {"type": "input_image", "image_url": url(part), "detail": "auto"}
        for part in flatten_parts(message.parts)
    ]


API_ADAPTERS: dict[str, type[ApiAdapter]] = {
    "chat_completions": ChatCompletionsAdapter,
    "responses": ResponsesAdapter,
}


def native_history(
    request: ModelRequest,
    reply: ModelReply,
    profile: ModelProfile,
    url: Callable[[Image, ImageLimits], str] = lambda image, limits: image.encoded(limits).data_url,
) -> list[Json]:
    """Return a request's messages and its reply in the provider's JSON format.

    `url` gives the URL to write for each image, by default a data URL.
    """
    natives = (message.native for message in (reply.message, *request.messages[::-1]))
    adapter = API_ADAPTERS[profile.adapter](profile, next((n.owner for n in natives if n), ""))
    limits = profile.image_limits(request.max_pixels)
    return [
        item
        for turn in group_turns((*request.messages, reply.message))
        for item in adapter.serialize_turn(turn, lambda image: url(image, limits))
    ]
