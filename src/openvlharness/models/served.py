"""Models behind an HTTP API, including Ollama, and the classification of their errors."""

from __future__ import annotations

import asyncio
import math
import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import orjson

from openvlharness.base.errors import OvlError, RejectedError, UnavailableError
from openvlharness.base.http import (
    HttpClient,
    HttpEndpoint,
    HttpResponse,
    RetriesExhaustedError,
    TransientError,
)
from openvlharness.base.text import Json, one_line, parse_json_leniently
from openvlharness.context import Context, SamplingOptions
from openvlharness.media.image import Image, ImageLimits
from openvlharness.models.adapters import API_ADAPTERS, group_turns
from openvlharness.models.pool import EndpointPool
from openvlharness.models.types import (
    ChatMessage,
    ChatModel,
    ModelProfile,
    ModelReply,
    ModelRequest,
    WrapperModel,
)
from openvlharness.trajectory.events import has_note

# Each pattern is matched against the error's type, code, message and details, in lower case.
NO_CREDIT_PATTERN = (
    r"insufficient_quota|credit_balance_exhausted|billing_not_active|_spend_limit_exceeded"
    r"|organization_usage_limit_exceeded|exceeded_current_quota_error|credit balance is too low"
    r"|reached your specified (workspace )?api usage limits|key limit exceeded"
)
DAILY_QUOTA_PATTERN = r"free-models-per-day|perdayperproject"
INVALID_KEY_PATTERN = r"api[ _]key not valid|api_key_invalid|invalid_api_key|pass a valid api key"
UNKNOWN_MODEL_PATTERN = (
    r"model_not_found|not a valid model|invalid model|model .{0,100}(not found|not exist)"
)
MODERATION_PATTERN = r"moderation|flagged|content_policy|content_filter"
TOOLS_UNSUPPORTED_PATTERN = (
    r"enable-auto-tool-choice|tool-call-parser|not support (tools|function call)|support tool use"
    r"|tools param requires|(tools|tool use|function calling) (is|are) not (supported|enabled)"
)
CONTEXT_OVERFLOW_PATTERN = (
    r"context[ _](length|size|window|limit)|maximum (model|input) length|prompt is too long"
    r"|exceeds the maximum number of tokens|exceeded model token limit|payload size exceeds"
)
CONTEXT_WINDOW_PATTERN = (
    r"(?:maximum (?:context|model) length|context (?:length is|size)|tokens allowed|token limit)"
    r"\D{0,16}(\d+)|> (\d+) maximum|context limit: \d+ \+ \d+ > (\d+)"
)
IMAGE_LIMIT_PATTERN = (
    r"at most (\d+) image|too many images\D{0,60}(?:\d+\D{1,30})?(?:max\w*|limit)\D{0,30}(\d+)"
    r"|maximum of (\d+) images"
)
# OpenAI sends this as 429 when one request is more than a whole minute's allowance.
OVER_RATE_LIMIT_PATTERN = r"request too large for"
# llama.cpp and Ollama report these as 500, though no retry can help.
PERMANENT_ERROR_PATTERN = (
    r"image input is not supported|failed to parse tool call arguments"
    r"|missing data required for image input"
)
RETRY_DELAY_PATTERN = r"retrydelay\W{1,6}(\d+)"  # Gemini sends no Retry-After
STATUS_BY_ERROR_CODE = {"server_error": 500, "rate_limit_exceeded": 429, "slow_down": 429}
TOKENIZE_TIMEOUT_SECONDS = 10.0
# Errors that a differently formed request avoids, each with the profile change that does so.
PROFILE_FIXES_BY_ERROR: dict[str, Json] = {
    "max_completion_tokens": {"max_tokens_field": "max_completion_tokens"},
    "Encrypted content is not supported": {"encrypts_reasoning": False},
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
}
OLLAMA_WINDOW_NOTE = "ollama_window"
MIN_RECOMMENDED_WINDOW = 16_384  # the tools' schemas, a photo and a few rounds of evidence
RECOMMENDED_WINDOW = 32_768
WINDOW_TTL_SECONDS = 10.0  # Ollama may be restarted with another window while we run


def extract_error(body: Any) -> dict[str, Any] | None:
    """Return the error object of a response body, in any of the shapes that servers use."""
    if isinstance(body, list) and body:
        body = body[0]
    if not isinstance(body, dict):
        return None
    error = body.get("error")
    if not error and isinstance(choices := body.get("choices"), list):
        return extract_error(choices)
    if isinstance(error, dict) and error:
        return error
    return {"message": str(error)} if error else None


def classify_error(
    response: HttpResponse, body: Any, endpoint: HttpEndpoint, key_source: str
) -> Exception:
    """Map a failed response to the exception that says whether to retry, shrink or give up.

    `body` is the response's parsed JSON, if any. `key_source` names the setting of the API key.
    """
    error = extract_error(body) or (body if isinstance(body, dict) else {})
    code, status, transient = error.get("code"), response.status, response.is_transient
    if status == 200:  # the error occurred after the headers were sent
        default = STATUS_BY_ERROR_CODE.get(str(code), 400 if code else 500)
        status = code if isinstance(code, int) else default
        transient = HttpResponse(status, response.headers, b"").is_transient
    description = error.get("message") or error.get("detail") or _strip_html(response.body)
    if isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw"):
        description = f"{description}: {metadata['raw']}"  # OpenRouter's own message says nothing
    message = one_line(endpoint.redact(str(description)))
    fields = error.get("type"), code, description, error.get("details") or ""
    text = " ".join(one_line(str(part), 2000) for part in fields).lower()
    url, summary = endpoint.url, f"HTTP {status}: {message}" if message else f"HTTP {status}"

    def matches(pattern: str) -> bool:
        return re.search(pattern, text) is not None

    if status == 402 or matches(NO_CREDIT_PATTERN):
        return UnavailableError(f"the account at {url} has no credit left ({summary})")
    if status == 429 and matches(DAILY_QUOTA_PATTERN):
        return UnavailableError(f"the account at {url} has spent today's quota ({summary})")
    if status == 429 and transient and not matches(OVER_RATE_LIMIT_PATTERN):
        delay = _extract_number(RETRY_DELAY_PATTERN, text)  # the server rounds it down
        return TransientError(summary, throttled=True, wait=None if delay is None else delay + 1)
    if matches(TOOLS_UNSUPPORTED_PATTERN):
        return RejectedError(f"the server does not take tools ({summary})", "tools_refused")
    if matches(IMAGE_LIMIT_PATTERN):
        return RejectedError(summary, "too_many_images", _extract_number(IMAGE_LIMIT_PATTERN, text))
    if status == 413 or matches(CONTEXT_OVERFLOW_PATTERN) or matches(OVER_RATE_LIMIT_PATTERN):
        if not isinstance(window := error.get("n_ctx"), int):
            window = _extract_number(CONTEXT_WINDOW_PATTERN, text)
        return RejectedError(f"the request is too long ({summary})", "too_long", window)
    if status in (400, 403) and matches(MODERATION_PATTERN):
        return RejectedError(f"the provider refused the request ({summary})", "refused")
    if status in (401, 403) or matches(INVALID_KEY_PATTERN):
        problem = "refused the key" if endpoint.key else "needs a key"
        return UnavailableError(f"{url} {problem} ({summary}); set {key_source}")
    if status < 500 and matches(UNKNOWN_MODEL_PATTERN):
        return UnavailableError(f"{url} has no such model ({summary}); check its name")
    if status in (404, 405) or 300 <= status < 400:
        return UnavailableError(f"{url} answered {summary}; check the URL and the model name")
    if transient and not matches(PERMANENT_ERROR_PATTERN):
        return TransientError(summary)
    if status >= 500 and not matches(PERMANENT_ERROR_PATTERN):
        return UnavailableError(f"{url} failed ({summary})")
    return RejectedError(f"the server rejected the request ({summary})")


def _extract_number(pattern: str, text: str) -> int | None:
    match = re.search(pattern, text)
    return int(next(filter(None, match.groups()))[:12]) if match else None


def _strip_html(body: bytes) -> str:
    return re.sub(r"<[^<>]*>", " ", body[:2000].decode(errors="replace"))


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
        self._http = http
        self._adapter = API_ADAPTERS[profile.adapter](profile, f"{endpoint.url} {profile.model_id}")
        self._endpoint = endpoint
        self._pool = pool
        defaults = SamplingOptions(profile.max_tokens, reasoning_effort=profile.default_effort)
        self._sampling = defaults | (sampling or SamplingOptions())
        self._key_source = key_source
        self._image_marker = secrets.token_hex(16)  # a placeholder for image data, never sent
        self._serialized_turns = WeakKeyDictionary[ChatMessage, _SerializedTurn]()

    async def profile(self, context: Context) -> ModelProfile:
        return self._adapter.profile

    async def complete(self, request: ModelRequest, context: Context) -> ModelReply:
        history = await self._serialize_history(request)
        while True:
            profile = self._adapter.profile
            settings = self._adapter.build_body(request, self._options(request, context))
            prefix = orjson.dumps({**settings, self._adapter.history_field: []})[:-2]
            post = partial(self._post, [prefix, *history, b"]}"], request, context)
            try:
                if self._pool:
                    return await self._pool.send(post, context)
                return await post(self._endpoint.url)
            except RejectedError as error:
                for text, change in PROFILE_FIXES_BY_ERROR.items():
                    if error.reason == "invalid" and text in str(error):
                        self._update_profile(change)
                self._drop_rejected_options(settings, error, context)
                if self._adapter.profile == profile:
                    raise

    async def count_tokens(self, text: str, context: Context) -> int | None:
        """Count tokens with vLLM's `/tokenize` route. A server without it is not asked again."""
        if not self._adapter.profile.has_tokenize_route:
            return None
        base = await self._pool.healthy_url(context) if self._pool else self._endpoint.url
        if not base:
            return None
        url = base.removesuffix("/v1") + "/tokenize"
        endpoint = replace(self._endpoint, url=url, timeout=TOKENIZE_TIMEOUT_SECONDS, retries=0)
        body = orjson.dumps({"model": self.name, "prompt": text})
        try:
            return await self._http.post(
                endpoint, [body], lambda r: int(parse_json_leniently(r.body)["count"])
            )
        except (OvlError, LookupError, TypeError, ValueError) as error:
            if not (self._pool and isinstance(error, RetriesExhaustedError)):  # another may be up
                self._update_profile({"has_tokenize_route": False})
            return None

    async def _post(
        self, pieces: list[bytes], request: ModelRequest, context: Context, base: str
    ) -> ModelReply:
        endpoint = replace(self._endpoint, url=base + self._adapter.route)
        return await self._http.post(
            endpoint,
            pieces,
            lambda response: self._parse_response(response, request, endpoint),
            lambda cause: context.note("retry", cause),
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
            self._update_profile({"allowed_options": allowed})
            context.degrade("option_dropped", f"Sending no {option}, because {error}")

    def _update_profile(self, change: Json) -> None:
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
        limits = self._adapter.profile.image_limits(request.max_pixels)
        pieces: list[bytes] = []
        for turn in group_turns(request.messages):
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

        entries = orjson.dumps(self._adapter.serialize_turn(turn, url))[1:-1]
        first, *rest = entries.split(marker.encode())
        pieces = [first] if first else []
        for payload, text in zip(payloads, rest, strict=True):
            pieces += [payload, text]
        return pieces

    def _parse_response(
        self, response: HttpResponse, request: ModelRequest, endpoint: HttpEndpoint
    ) -> ModelReply:
        body = parse_json_leniently(response.body)
        if response.status != 200 or extract_error(body):
            raise classify_error(response, body, endpoint, self._key_source)
        try:
            return self._adapter.parse_reply(body, request)
        except (LookupError, TypeError, AttributeError):
            start = endpoint.redact(response.body[:4096].decode(errors="replace"))[:80]
            raise TransientError(f"the reply is cut off or not a completion: {start!r}") from None


class OllamaModel(WrapperModel):
    """Wraps a model served by Ollama, to set the context window that Ollama really uses.

    Only `/api/ps` reports that window: `/api/show` has the one that the model was trained for. A
    lower `max_window` takes precedence.
    """

    def __init__(
        self,
        model: ChatModel,
        http: HttpClient,
        endpoint: HttpEndpoint,
        max_window: int | None = None,
        pool: EndpointPool | None = None,
    ) -> None:
        super().__init__(model)
        self._http = http
        self._endpoint = endpoint
        self._pool = pool
        self._max_window = max_window
        self._window: int | None = None
        self._read_at = -math.inf
        self._lock = asyncio.Lock()

    async def profile(self, context: Context) -> ModelProfile:
        async with self._lock:
            if time.monotonic() - self._read_at > WINDOW_TTL_SECONDS:
                if self._pool:  # its servers are assumed to be configured alike
                    self._window = await self._pool.send(self._loaded_window, context)
                else:
                    self._window = await self._loaded_window(self._endpoint.url)
                self._read_at = time.monotonic()
        profile = await self.model.profile(context)
        known = [size for size in (self._window, self._max_window, profile.context_window) if size]
        if not has_note(context.trajectory, OLLAMA_WINDOW_NOTE):
            self._warn_about_window(context, bool(known))
        return profile.model_copy(update={"context_window": min(known, default=None)})

    async def count_tokens(self, text: str, context: Context) -> int | None:
        return None

    def _warn_about_window(self, context: Context, has_limit: bool) -> None:
        if self._window and self._window < MIN_RECOMMENDED_WINDOW:
            context.degrade(
                OLLAMA_WINDOW_NOTE,
                f"Ollama runs {self.name} with a window of only {self._window:,} tokens, so "
                "requests are cut to fit; restart it as "
                f"OLLAMA_CONTEXT_LENGTH={RECOMMENDED_WINDOW} ollama serve, "
                "or raise the context length in the app's settings",
            )
        elif not has_limit:
            context.note(
                OLLAMA_WINDOW_NOTE,
                f"Ollama does not say what window {self.name} has, and drops what does not fit; "
                "set agent.max_context_length to it",
            )

    async def _loaded_window(self, base: str) -> int | None:
        """Have Ollama load the model, and return the context window that it loaded it with."""
        # With no prompt this only loads the model. It is sent even if the model is loaded, since
        # another client may have chosen a window that our requests would not get.
        body = orjson.dumps({"model": self.name, "stream": False})
        await self._http.post(self._api_endpoint(base, "/api/generate"), [body], self._check_pulled)
        return await self._http.get(self._api_endpoint(base, "/api/ps"), {}, self._parse_window)

    def _api_endpoint(self, base: str, route: str) -> HttpEndpoint:
        return replace(self._endpoint, url=base.removesuffix("/v1") + route)

    def _check_pulled(self, response: HttpResponse) -> None:
        """Raise if Ollama lacks the model. Any other error is left to the completion."""
        if response.status == 404 and self.name.encode() in response.body:
            raise UnavailableError(f"Ollama has no model {self.name}; run ollama pull {self.name}")

    def _parse_window(self, response: HttpResponse) -> int | None:
        """Read the model's context window from `/api/ps`.

        Returns None for an old Ollama, a cloud model, or a proxy that hides this route.
        """
        names = self.name.lower(), f"{self.name.lower()}:latest"
        try:
            for loaded in orjson.loads(response.body)["models"]:
                if loaded["model"].lower() in names and type(loaded["context_length"]) is int:
                    return max(0, loaded["context_length"]) or None
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        return None
