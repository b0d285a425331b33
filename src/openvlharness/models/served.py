"""Models behind an OpenAI-compatible HTTP API."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

import orjson

from openvlharness.base.errors import OvlError, RejectedError
from openvlharness.base.http import (
    HttpClient,
    HttpEndpoint,
    HttpResponse,
    RetriesExhaustedError,
    TransientError,
)
from openvlharness.base.text import Json, parse_json_leniently
from openvlharness.context import Context, SamplingOptions
from openvlharness.media.image import Image, ImageLimits
from openvlharness.models.adapters import API_ADAPTERS, group_turns
from openvlharness.models.message_forms import alternate_roles, escape_control_tokens
from openvlharness.models.pool import EndpointPool
from openvlharness.models.reply_parsing import make_tool_call, parse_reply_text
from openvlharness.models.server_errors import classify_error, extract_error
from openvlharness.models.streaming import ReplyStream, assemble_response
from openvlharness.models.types import (
    ChatMessage,
    ModelProfile,
    ModelReply,
    ModelRequest,
)

T = TypeVar("T")

TOKENIZE_TIMEOUT_SECONDS = 10.0
# Errors that a differently formed request avoids, each with the profile change that does so.
PROFILE_FIXES_BY_ERROR: dict[str, Json] = {
    "max_completion_tokens": {"max_tokens_field": "max_completion_tokens"},
    "Encrypted content is not supported": {"encrypts_reasoning": False},
    "System role not supported": {"has_system_role": False},
}
# Optional request fields, each with its option's name. Reasoning models reject the first two.
# The rest are vLLM's, and a bare base URL may turn out to be a hosted API that rejects them.
DROPPABLE_OPTIONS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "chat_template_kwargs": "enable_thinking",
    "seed": "seed",
}


@dataclass(frozen=True)
class _SerializedTurn:
    """The cached JSON bytes of one turn of a history, stored under the turn's last message."""

    earlier: tuple[ChatMessage, ...]
    """The turn's other messages. A change in these or in `limits` invalidates the entry."""
    limits: ImageLimits
    pieces: list[bytes]


class ServedModel:
    """A chat model behind an OpenAI-compatible HTTP API.

    Requests go to the base URL `endpoint.url`, or to a server chosen by `pool`. If the server
    rejects an optional field, the profile is adjusted and the request is sent again.
    """

    def __init__(
        self,
        http: HttpClient,
        endpoint: HttpEndpoint,
        profile: ModelProfile,
        sampling: SamplingOptions | None = None,
        key_source: str = "MODEL_API_KEY",
        pool: EndpointPool | None = None,
    ) -> None:
        self.name = profile.model_id
        self.http, self.endpoint, self.pool = http, endpoint, pool
        self._adapter = API_ADAPTERS[profile.adapter](profile, f"{endpoint.url} {profile.model_id}")
        defaults = SamplingOptions(profile.max_tokens, reasoning_effort=profile.default_effort)
        self._sampling = defaults | (sampling or SamplingOptions())
        self._key_source = key_source
        self._image_marker = secrets.token_hex(16)  # a placeholder for image data, never sent
        self._serialized_turns = WeakKeyDictionary[ChatMessage, _SerializedTurn]()

    async def profile(self, context: Context) -> ModelProfile:
        return self._adapter.profile

    async def base_url(self, context: Context) -> str | None:
        """Return a server's base URL, for a request whose failure should not count against it."""
        return await self.pool.healthy_url(context) if self.pool else self.endpoint.url

    async def send(self, attempt: Callable[[str], Awaitable[T]], context: Context) -> T:
        """Call `attempt` with a server's base URL. A pool fails over to its other servers."""
        return await (self.pool.send(attempt, context) if self.pool else attempt(self.endpoint.url))

    async def complete(self, request: ModelRequest, context: Context) -> ModelReply:
        while True:
            profile = self._adapter.profile
            history = await self._serialize_history(request)
            settings = self._adapter.build_body(request, self._options(request, context))
            prefix = orjson.dumps({**settings, self._adapter.history_field: []})[:-2]
            post = partial(self._post, [prefix, *history, b"]}"], request, context)
            try:
                return await self.send(post, context)
            except RejectedError as error:
                self._drop_rejected_options(settings, error, context)
                self._adapt_to(error, request, is_explained=self._adapter.profile != profile)
                if self._adapter.profile == profile:
                    raise

    def _adapt_to(self, error: RejectedError, request: ModelRequest, *, is_explained: bool) -> None:
        """Change the form of later requests, so that they avoid an error."""
        if error.reason == "role_order":
            self.update_profile({"strict_roles": True})
        elif error.reason != "invalid":
            return
        changes = [change for text, change in PROFILE_FIXES_BY_ERROR.items() if text in str(error)]
        if request.on_text and "stream" in str(error).lower():
            changes.append({"streams": False})
        # Servers reject a schema for many reasons, in many words. The prompt has it too.
        elif request.json_schema and not (changes or is_explained or error.reason != "invalid"):
            changes.append({"sends_response_format": False})
        for change in changes:
            self.update_profile(change)

    async def count_tokens(self, text: str, context: Context) -> int | None:
        """Count tokens with vLLM's `/tokenize` route. A server without it is not asked again."""
        if not (
            self._adapter.profile.has_tokenize_route and (base := await self.base_url(context))
        ):
            return None
        url = base.removesuffix("/v1") + "/tokenize"
        endpoint = replace(self.endpoint, url=url, timeout=TOKENIZE_TIMEOUT_SECONDS, retries=0)
        body = orjson.dumps({"model": self.name, "prompt": text})
        try:
            return await self.http.post(
                endpoint, [body], lambda r: int(parse_json_leniently(r.body)["count"])
            )
        except (OvlError, LookupError, TypeError, ValueError) as error:
            if not (self.pool and isinstance(error, RetriesExhaustedError)):  # another may be up
                self.update_profile({"has_tokenize_route": False})
            return None

    async def _post(
        self, pieces: list[bytes], request: ModelRequest, context: Context, base: str
    ) -> ModelReply:
        endpoint = replace(self.endpoint, url=base + self._adapter.route)
        return await self.http.post(
            endpoint,
            pieces,
            lambda response: self._parse_response(response, request, endpoint),
            lambda cause: context.note("retry", cause),
            ReplyStream(request.on_text) if request.on_text else None,
        )

    def _drop_rejected_options(self, sent: Json, error: RejectedError, context: Context) -> None:
        """Stop sending the optional fields that a server's error names.

        An option that the user configured is kept, other than the temperature, so that they see the
        error.
        """
        configured = self._sampling.to_dict().keys() - {"temperature"}
        named = [field for field in DROPPABLE_OPTIONS if field in sent and field in str(error)]
        rejected = [DROPPABLE_OPTIONS[f] for f in named if DROPPABLE_OPTIONS[f] not in configured]
        if rejected[:2] == ["temperature", "top_p"]:  # Claude accepts either, but not both
            del rejected[0]
        for option in rejected:
            allowed = tuple(o for o in self._adapter.profile.allowed_options if o != option)
            self.update_profile({"allowed_options": allowed})
            record = context.note if option == "seed" else context.degrade
            record("option_dropped", f"Sending no {option}, because {error}")

    def update_profile(self, change: Json) -> None:
        self._adapter.profile = self._adapter.profile.model_copy(update=change)

    def _options(self, request: ModelRequest, context: Context) -> Json:
        """Merge the model's, context's and request's decoding options, and keep those allowed."""
        options = (self._sampling | context.sampling | request.sampling).to_dict()
        if request.seed is not None:
            options["seed"] = request.seed
        allowed = ("max_tokens", *self._adapter.profile.allowed_options)
        return {name: value for name, value in options.items() if name in allowed}

    async def _serialize_history(self, request: ModelRequest) -> list[bytes]:
        """Serialize a request's messages as comma-separated JSON entries, caching each turn."""
        profile, messages = self._adapter.profile, request.messages
        if profile.strict_roles or not profile.has_system_role:
            messages = tuple(alternate_roles(messages, system=profile.has_system_role))
        limits = profile.image_limits(request.max_pixels)
        pieces: list[bytes] = []
        for turn in group_turns(messages):
            known = self._serialized_turns.get(turn[-1])
            if known is None or (known.earlier, known.limits) != (turn[:-1], limits):
                if any(message.image_parts for message in turn):
                    fresh = await asyncio.to_thread(self._serialize_turn, turn, limits)
                else:
                    fresh = self._serialize_turn(turn, limits)
                known = self._serialized_turns[turn[-1]] = _SerializedTurn(turn[:-1], limits, fresh)
            if known.pieces:
                pieces += [b",", *known.pieces]
        return pieces[1:]

    def _serialize_turn(self, turn: Sequence[ChatMessage], limits: ImageLimits) -> list[bytes]:
        """Serialize one turn as pieces of JSON, with its base64 images spliced in uncopied."""
        marker, payloads = self._image_marker, []

        def url(image: Image) -> str:
            encoded = image.encoded(limits)
            payloads.append(encoded.base64)
            return f"data:{encoded.mime};base64,{marker}"

        escaped = [escape_control_tokens(message) for message in turn]
        entries = orjson.dumps(self._adapter.serialize_turn(escaped, url))[1:-1]
        first, *rest = entries.split(marker.encode())
        pieces = [first] if first else []
        for payload, text in zip(payloads, rest, strict=True):
            pieces += [payload, text]
        return pieces

    def _parse_response(
        self, response: HttpResponse, request: ModelRequest, endpoint: HttpEndpoint
    ) -> ModelReply:
        is_stream = "text/event-stream" in response.headers.get("Content-Type", "")
        body = (assemble_response if is_stream else parse_json_leniently)(response.body)
        if (error := extract_error(body)) and error.get("code") == "tool_use_failed":
            return _failed_call_reply(str(error.get("failed_generation")), request)
        if response.status != 200 or error:
            raise classify_error(response, body, endpoint, self._key_source)
        try:
            return self._adapter.parse_reply(body, request)
        except (LookupError, TypeError, AttributeError):
            start = endpoint.redact(response.body[:4096].decode(errors="replace"))[:80]
            raise TransientError(f"the reply is cut off or not a completion: {start!r}") from None


def _failed_call_reply(written: str, request: ModelRequest) -> ModelReply:
    """Turn Groq's rejection of a malformed call into that call, which costs only one round."""
    calls = parse_reply_text(written, request.tools).calls or (
        make_tool_call(None, None, {}).with_invalid_json("this call was not valid JSON"),
    )
    return ModelReply(ChatMessage("assistant", (), calls))
