"""A model on Ollama, which drops the oldest messages of a long request without a word."""

from __future__ import annotations

import asyncio
import math
import time
from dataclasses import replace

import orjson

from openvlharness.base.errors import UnavailableError
from openvlharness.base.http import Endpoint, HttpClient, Response
from openvlharness.context import Context
from openvlharness.models.messages import Reply, Request
from openvlharness.models.model import Model
from openvlharness.models.pool import EndpointPool
from openvlharness.models.profile import Profile
from openvlharness.trajectory.record import has_note

NOTE = "ollama_window"
SMALLEST_GOOD_WINDOW = 16_384  # the tools' schemas, a photo and a few rounds of evidence
ADVISED_WINDOW = 32_768
FRESH_SECONDS = 10.0  # Ollama may be restarted with another window while we run


class OllamaModel:
    """Gives `model` the window that Ollama has loaded it with, or the user's `cap` if lower.

    Only `/api/ps` knows that window: `/api/show` has the one that the weights were trained for.
    """

    def __init__(
        self,
        model: Model,
        http: HttpClient,
        endpoint: Endpoint,
        cap: int | None = None,
        pool: EndpointPool | None = None,
    ) -> None:
        self.name = model.name
        self._model = model
        self._http = http
        self._endpoint = endpoint
        self._pool = pool
        self._cap = cap
        self._window: int | None = None
        self._read_at = -math.inf
        self._reading = asyncio.Lock()

    async def profile(self, context: Context) -> Profile:
        async with self._reading:
            if time.monotonic() - self._read_at > FRESH_SECONDS:
                if self._pool:  # its servers are taken to be set up alike
                    self._window = await self._pool.send(self._loaded_window, context)
                else:
                    self._window = await self._loaded_window(self._endpoint.url)
                self._read_at = time.monotonic()
        profile = await self._model.profile(context)
        known = [size for size in (self._window, self._cap, profile.context_window) if size]
        if not has_note(context.trajectory, NOTE):
            self._advise(context, bool(known))
        return profile.model_copy(update={"context_window": min(known, default=None)})

    async def complete(self, request: Request, context: Context) -> Reply:
        return await self._model.complete(request, context)

    async def count_tokens(self, text: str, context: Context) -> int | None:
        return None

    def _advise(self, context: Context, has_limit: bool) -> None:
        if self._window and self._window < SMALLEST_GOOD_WINDOW:
            context.degrade(
                NOTE,
                f"Ollama runs {self.name} with a window of only {self._window:,} tokens, so "
                f"requests are cut to fit; restart it as OLLAMA_CONTEXT_LENGTH={ADVISED_WINDOW} "
                "ollama serve, or raise the context length in the app's settings",
            )
        elif not has_limit:
            context.note(
                NOTE,
                f"Ollama does not say what window {self.name} has, and drops what does not fit; "
                "set agent.max_context_length to it",
            )

    async def _loaded_window(self, base: str) -> int | None:
        # With no prompt this only loads the model. It is sent even if the model is loaded, since
        # another client may have chosen a window that our requests would not get.
        body = orjson.dumps({"model": self.name, "stream": False})
        await self._http.post(self._at(base, "/api/generate"), [body], self._check_pulled)
        return await self._http.get(self._at(base, "/api/ps"), {}, self._window_in)

    def _at(self, base: str, route: str) -> Endpoint:
        return replace(self._endpoint, url=base.removesuffix("/v1") + route)

    def _check_pulled(self, response: Response) -> None:
        """Any other fault is left for the completion, which explains it."""
        if response.status == 404 and self.name.encode() in response.body:
            raise UnavailableError(f"Ollama has no model {self.name}; run ollama pull {self.name}")

    def _window_in(self, response: Response) -> int | None:
        """None from an old Ollama, for a cloud model, and from a proxy that hides this route."""
        names = self.name.lower(), f"{self.name.lower()}:latest"
        try:
            for loaded in orjson.loads(response.body)["models"]:
                if loaded["model"].lower() in names and type(loaded["context_length"]) is int:
                    return max(0, loaded["context_length"]) or None
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        return None
