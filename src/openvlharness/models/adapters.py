"""Adapters between neutral messages and the Chat Completions and Responses APIs."""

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


@dataclass
class ApiAdapter(ABC):
    """Translates neutral messages to one protocol's JSON, and its replies back.

    `owner` names the model, so that one provider's private fields never reach another.
    """

    profile: ModelProfile
    owner: str

    route: ClassVar[str]
    history_field: ClassVar[str]

    @abstractmethod
    def serialize_turn(self, turn: Sequence[ChatMessage], url: ImageUrlFactory) -> list[Json]:
        """One of `turns(messages)` as entries of the history."""

    @abstractmethod
    def build_body(self, request: ModelRequest, options: Json) -> Json:
        """The body, less the history. `options` are the decoding options by their neutral names."""

    @abstractmethod
    def parse_reply(self, body: Json, request: ModelRequest) -> ModelReply:
        """Raises LookupError, TypeError or AttributeError if `body` is not a whole reply."""

    def _native_data(self, message: ChatMessage) -> Any:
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
        written: ParsedReply,
        calls: Sequence[ToolCall],
        native: Any,
        *,
        reasoning: str,
        finish: FinishReason,
        usage: object,
    ) -> ModelReply:
        """Calls found in the text count only if the server itself parsed none."""
        in_text = bool(written.calls) and not calls
        message = ChatMessage(
            "assistant",
            (written.text,) if written.text else (),
            deduplicate_call_ids(calls or written.calls),
            native=None if in_text else NativeReply(self.owner, native),
        )
        reported = usage if isinstance(usage, dict) else {}
        thoughts = "\n".join(
            filter(None, (replace_surrogates(reasoning).strip(), written.reasoning))
        )
        return ModelReply(message, _parse_usage(reported), thoughts, finish, in_text, reported)


def group_turns(messages: Sequence[ChatMessage]) -> Iterator[tuple[ChatMessage, ...]]:
    """Each message by itself, except that the results of one turn's calls stay together."""
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        run = tuple(group)
        yield from [run] if is_result else ((message,) for message in run)


def arguments_json(call: ToolCall) -> str:
    """Always a valid object: some servers reject every later request if the history has another."""
    return orjson.dumps(call.arguments).decode()


def _parse_usage(reported: Json) -> ModelUsage:
    def count(chat: str, responses: str, detail: str | None = None) -> int:
        suffix = "_details" if detail else ""
        value = reported.get(chat + suffix) or reported.get(responses + suffix)
        if detail:
            value = value.get(detail) if isinstance(value, dict) else None
        return int(value) if isinstance(value, int | float) and 0 < value < 2**40 else 0

    read = count("prompt_tokens", "input_tokens")
    written = count("completion_tokens", "output_tokens")
    # Gemini's thinking is paid for as output, but shows only in the total.
    unseen = max(0, count("total_tokens", "total_tokens") - read - written) if read else 0
    return ModelUsage(
        input_tokens=read,
        output_tokens=written + unseen,
        cached_tokens=count("prompt_tokens", "input_tokens", "cached_tokens"),
        reasoning_tokens=count("completion_tokens", "output_tokens", "reasoning_tokens") or unseen,
    )


FINISH_REASONS: dict[str, FinishReason] = {"length": "length", "content_filter": "refused"}
ABORTED_FINISH_REASONS = (
    "error",
    "abort",
)  # OpenRouter's and vLLM's words for a reply that is not whole
FILTERED_CALL_REASON = "function_call_filter"  # Gemini keeps back a call that it cannot parse
EMPTY_REPLY_PLACEHOLDER = (
    "(no reply)"  # Anthropic and Moonshot refuse a history with an empty message
)
# Every other field of a reply goes back as it came: reasoning and signatures travel in them.
NON_PASSTHROUGH_FIELDS = frozenset({"content", "tool_calls", "refusal", "annotations", "index"})


class ChatCompletionsAdapter(ApiAdapter):
    route = "/chat/completions"
    history_field = "messages"

    def serialize_turn(self, turn: Sequence[ChatMessage], url: ImageUrlFactory) -> list[Json]:
        first = turn[0]
        if first.role == "assistant":
            return [self._assistant_message(first)]
        if first.role != "tool":
            content = _chat_content(first.parts, url) if first.image_parts else first.text
            return [{"role": first.role, "content": content}]
        # A result holds only text, and nothing may come between the results of one turn.
        items: list[Json] = [
            {"role": "tool", "tool_call_id": result.call_id, "content": result.text}
            for result in turn
        ]
        if pictures := [picture for result in turn for picture in result.image_parts]:
            items.append({"role": "user", "content": _chat_content(pictures, url)})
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
        calls = [
            make_tool_call(
                call.get("id"), call["function"].get("name"), call["function"].get("arguments")
            )
            for call in message.get("tool_calls") or ()
        ]
        if reason == FILTERED_CALL_REASON and request.tools and not calls:
            calls = [
                make_tool_call(None, None, {}).with_invalid_json("this call was not valid JSON")
            ]
        finish = FINISH_REASONS.get(reason, "stop")
        reply = self._build_reply(
            parse_reply_text(content, request.tools),
            calls,
            message,
            reasoning=reasoning if isinstance(reasoning, str) else "",
            finish="refused" if message.get("refusal") else finish,
            usage=body.get("usage"),
        )
        read, written = body.get("prompt_token_ids"), choice.get("token_ids")
        if isinstance(read, list) and isinstance(written, list):
            return replace(reply, token_ids=(tuple(read), tuple(written)))
        return reply

    def _assistant_message(self, message: ChatMessage) -> Json:
        native = self._native_data(message) or {}
        item = {
            **_passthrough_fields(native),
            "role": "assistant",
            "content": message.text or EMPTY_REPLY_PLACEHOLDER,
        }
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
    return {
        key: value for key, value in native.items() if value and key not in NON_PASSTHROUGH_FIELDS
    }


def _chat_content(parts: Sequence[MessagePart], url: ImageUrlFactory) -> list[Json]:
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": url(part)}}
        for part in flatten_parts(parts)
    ]


RESPONSES_OPTIONS = (
    "temperature",
    "top_p",
    "service_tier",
)  # the rest are unknown here, which is an error


class ResponsesAdapter(ApiAdapter):
    route = "/responses"
    history_field = "input"

    def serialize_turn(self, turn: Sequence[ChatMessage], url: ImageUrlFactory) -> list[Json]:
        first = turn[0]
        if first.role == "assistant":
            return self._assistant_items(first)
        if first.role != "tool":
            return [{"role": first.role, "content": _responses_content(first, url)}]
        return [
            {
                "type": "function_call_output",
                "call_id": m.call_id,
                "output": _responses_content(m, url),
            }
            for m in turn
        ]

    def build_body(self, request: ModelRequest, options: Json) -> Json:
        body = {
            "model": self.profile.model_id,
            "store": False,
            "max_output_tokens": max(16, options["max_tokens"]),  # the least that is accepted
            **{name: options[name] for name in RESPONSES_OPTIONS if name in options},
        }
        if self.profile.encrypts_reasoning:
            body["include"] = ["reasoning.encrypted_content"]
        if "reasoning_effort" in options:
            body["reasoning"] = {"effort": options["reasoning_effort"]}
        # Left unsaid, `strict` is on here, and makes every optional argument mandatory.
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
        said: list[str] = []
        thoughts: list[str] = []
        calls: list[ToolCall] = []
        finish: FinishReason = "stop"
        for item in output:
            parts = [*(item.get("summary") or ()), *(item.get("content") or ())]
            text = "\n".join(part.get("text") or part.get("refusal") or "" for part in parts)
            if item["type"] == "function_call":
                calls.append(
                    make_tool_call(item.get("call_id"), item["name"], item.get("arguments"))
                )
            elif item["type"] == "message" and item.get("phase") != "commentary":
                said.append(text)
            else:
                thoughts.append(text)
            if any(part.get("type") == "refusal" for part in parts):
                finish = "refused"
        if body.get("status") == "incomplete":
            reason = (body.get("incomplete_details") or {}).get("reason")
            finish = "refused" if reason == "content_filter" else "length"
        return self._build_reply(
            parse_reply_text("\n".join(said), request.tools),
            calls,
            output,
            reasoning="\n".join(filter(None, thoughts)),
            finish=finish,
            usage=body.get("usage"),
        )

    def _assistant_items(self, message: ChatMessage) -> list[Json]:
        if (output := self._native_data(message)) is None:
            said: list[Json] = [{"role": "assistant", "content": message.text}]
            return (said if message.text else []) + [
                _function_call_item(call) for call in message.calls
            ]
        calls = iter(message.calls)
        items = [
            _repair_call_item(item, next(calls)) if item["type"] == "function_call" else item
            for item in output
        ]
        while items and items[-1]["type"] == "reasoning":  # refused without what followed it
            items.pop()
        if all(item.get("encrypted_content") for item in items if item["type"] == "reasoning"):
            return items
        # The server stored nothing, so bare reasoning and the ids tied to it lead nowhere.
        return self._assistant_items(ChatMessage("assistant", message.parts, message.calls))


def _function_call_item(call: ToolCall) -> Json:
    return {
        "type": "function_call",
        "call_id": call.id,
        "name": call.name,
        "arguments": arguments_json(call),
    }


def _repair_call_item(item: Json, call: ToolCall) -> Json:
    """The item unchanged, unless it was a call that the server would not take back."""
    same = (item.get("call_id"), item["name"]) == (call.id, call.name)
    sound = isinstance(item.get("arguments"), str) and call.raw.startswith("{") and not call.problem
    return item if same and sound else {**item, **_function_call_item(call)}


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
    """A request's history and its reply as the provider's own JSON. `url` stands for each image."""
    natives = (message.native for message in (reply.message, *request.messages[::-1]))
    dialect = API_ADAPTERS[profile.adapter](profile, next((n.owner for n in natives if n), ""))
    limits = profile.image_limits(request.max_pixels)
    return [
        item
        for turn in group_turns((*request.messages, reply.message))
        for item in dialect.serialize_turn(turn, lambda image: url(image, limits))
    ]
