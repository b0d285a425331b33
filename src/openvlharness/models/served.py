"""A model behind a URL."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

import orjson

from openvlharness.base.errors import OvlError, RejectedError
from openvlharness.base.http import Endpoint, ExhaustedError, HttpClient, Response, TransientError
from openvlharness.base.json_text import from_json
from openvlharness.base.text import Json
from openvlharness.context import Context, Sampling
from openvlharness.media.encode import ImageLimits
from openvlharness.media.image import Image
from openvlharness.models.dialect import turns
from openvlharness.models.faults import error_in, fault
from openvlharness.models.history import DIALECTS
from openvlharness.models.messages import Message, Reply, Request
from openvlharness.models.pool import EndpointPool
from openvlharness.models.profile import Profile

TOKENIZE_SECONDS = 10.0
# Refusals that only ask for other wording, each with the change of profile that gives it.
REWORDINGS: dict[str, Json] = {
    "max_completion_tokens": {"max_tokens_field": "max_completion_tokens"},
    "Encrypted content is not supported": {"encrypts_reasoning": False},
}
# Fields that a request can do without, each with its option. Reasoning models refuse the first two.
# The rest are vLLM's, and a bare base URL may turn out to be a hosted API that refuses them.
DROPPABLE = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "chat_template_kwargs": "enable_thinking",
}


@dataclass(frozen=True)
class _Serialised:
    """A turn as body pieces. It is filed under its last message, so `earlier` holds the rest."""

    earlier: tuple[Message, ...]
    limits: ImageLimits
    pieces: list[bytes]


class ServedModel:
    """`endpoint.url` is the base that the protocol's route is added to, unless a `pool` picks."""

    def __init__(
        self,
        http: HttpClient,
        endpoint: Endpoint,
        profile: Profile,
        sampling: Sampling | None = None,
        key_source: str = "MODEL_API_KEY",
        pool: EndpointPool | None = None,
    ) -> None:
        self.name = profile.model_id
        self._http = http
        self._dialect = DIALECTS[profile.adapter](profile, f"{endpoint.url} {profile.model_id}")
        self._endpoint = endpoint
        self._pool = pool
        self._sampling = Sampling(profile.max_tokens, reasoning_effort=profile.default_effort)
        self._sampling |= sampling or Sampling()
        self._key_source = key_source
        self._marker = secrets.token_hex(16)  # stands for a picture, and is never sent
        self._serialised: WeakKeyDictionary[Message, _Serialised] = WeakKeyDictionary()

    async def profile(self, context: Context) -> Profile:
        return self._dialect.profile

    async def complete(self, request: Request, context: Context) -> Reply:
        history = await self._history(request)
        while True:
            profile = self._dialect.profile
            settings = self._dialect.settings(request, self._options(request, context))
            opening = orjson.dumps({**settings, self._dialect.history_field: []})[:-2]
            post = partial(self._post, [opening, *history, b"]}"], request, context)
            try:
                if self._pool:
                    return await self._pool.send(post, context)
                return await post(self._endpoint.url)
            except RejectedError as error:
                for clue, change in REWORDINGS.items():
                    if error.why == "invalid" and clue in str(error):
                        self._revise(change)
                self._drop_refused_options(settings, error, context)
                if self._dialect.profile == profile:
                    raise

    async def count_tokens(self, text: str, context: Context) -> int | None:
        """vLLM counts at `/tokenize`. A server that does not is never asked again."""
        if not self._dialect.profile.has_tokenize_route:
            return None
        if not (base := await self._pool.address(context) if self._pool else self._endpoint.url):
            return None
        url = base.removesuffix("/v1") + "/tokenize"
        endpoint = replace(self._endpoint, url=url, timeout=TOKENIZE_SECONDS, retries=0)
        body = orjson.dumps({"model": self.name, "prompt": text})
        try:
            return await self._http.post(
                endpoint, [body], lambda r: int(from_json(r.body)["count"])
            )
        except (OvlError, LookupError, TypeError, ValueError) as error:
            if not (self._pool and isinstance(error, ExhaustedError)):  # the next may be up
                self._revise({"has_tokenize_route": False})
            return None

    async def _post(
        self, pieces: list[bytes], request: Request, context: Context, base: str
    ) -> Reply:
        endpoint = replace(self._endpoint, url=base + self._dialect.route)
        return await self._http.post(
            endpoint,
            pieces,
            lambda response: self._read(response, request, endpoint),
            lambda cause: context.note("retry", cause),
        )

    def _drop_refused_options(self, sent: Json, error: RejectedError, context: Context) -> None:
        """An extension that the user configured stays, so that its refusal reaches them."""
        configured = self._sampling.given().keys() - {"temperature"}
        named = [o for field, o in DROPPABLE.items() if field in sent and field in str(error)]
        refused = [option for option in named if option not in configured]
        if refused[:2] == ["temperature", "top_p"]:  # Claude takes either, and the first says more
            del refused[0]
        for option in refused:
            allowed = tuple(o for o in self._dialect.profile.allowed_options if o != option)
            self._revise({"allowed_options": allowed})
            context.degrade("option_dropped", f"Sending no {option}, because {error}")

    def _revise(self, change: Json) -> None:
        self._dialect.profile = self._dialect.profile.model_copy(update=change)

    def _options(self, request: Request, context: Context) -> Json:
        options = (self._sampling | context.sampling | request.sampling).given()
        if request.seed is not None:
            options["seed"] = request.seed
        allowed = ("max_tokens", *self._dialect.profile.allowed_options)
        return {name: value for name, value in options.items() if name in allowed}

    async def _history(self, request: Request) -> list[bytes]:
        """The history's entries, comma-separated. Each turn is serialised only once."""
        limits = self._dialect.profile.image_limits(request.max_pixels)
        pieces: list[bytes] = []
        for turn in turns(request.messages):
            known = self._serialised.get(turn[-1])
            if known is None or (known.earlier, known.limits) != (turn[:-1], limits):
                if any(message.pictures for message in turn):
                    fresh = await asyncio.to_thread(self._serialise, turn, limits)
                else:
                    fresh = self._serialise(turn, limits)
                known = self._serialised[turn[-1]] = _Serialised(turn[:-1], limits, fresh)
            if known.pieces:
                pieces += [b",", *known.pieces]
        return pieces[1:]

    def _serialise(self, turn: Sequence[Message], limits: ImageLimits) -> list[bytes]:
        """Base64 needs no escaping, so it goes between the pieces of JSON without being copied."""
        marker, payloads = self._marker, []

        def url(image: Image) -> str:
            encoded = image.encoded(limits)
            payloads.append(encoded.base64)
            return f"data:{encoded.mime};base64,{marker}"

        first, *rest = orjson.dumps(self._dialect.items(turn, url))[1:-1].split(marker.encode())
        pieces = [first] if first else []
        for payload, text in zip(payloads, rest, strict=True):
            pieces += [payload, text]
        return pieces

    def _read(self, response: Response, request: Request, endpoint: Endpoint) -> Reply:
        body = from_json(response.body)
        if response.status != 200 or error_in(body):
            raise fault(response, body, endpoint, self._key_source)
        try:
            return self._dialect.reply(body, request)
        except (LookupError, TypeError, AttributeError):
            start = endpoint.redact(response.body[:4096].decode(errors="replace"))[:80]
            raise TransientError(f"the reply is cut off or not a completion: {start!r}") from None
