"""Wrappers that ask a model's server what it can do: images, tools and its context window.

Ollama and llama.cpp silently drop what they cannot use, so waiting for an error is not enough.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import orjson

from openvlharness.base.errors import OvlError, UnavailableError
from openvlharness.base.http import HttpResponse
from openvlharness.base.text import Json
from openvlharness.context import Context
from openvlharness.models.served import ServedModel
from openvlharness.models.types import ModelProfile, WrapperModel
from openvlharness.trajectory.events import has_note

INFO_TIMEOUT_SECONDS = 5.0
# The names under which vLLM, OpenRouter, Groq and Mistral list a model's context window.
WINDOW_FIELDS = ("max_model_len", "context_length", "context_window", "max_context_length")
OLLAMA_WINDOW_NOTE = "ollama_window"
MIN_RECOMMENDED_WINDOW = 16_384  # the tools' schemas, a photo and a few rounds of evidence
RECOMMENDED_WINDOW = 32_768
WINDOW_TTL_SECONDS = 10.0  # Ollama may be restarted with another window while we run


class ProbedModel(WrapperModel):
    """Wraps a served model, to complete its profile from what its server publishes.

    Fields that the user configured are kept.
    """

    model: ServedModel

    def __init__(self, model: ServedModel, configured: Collection[str]) -> None:
        super().__init__(model)
        self._configured = configured
        self._is_probed = False
        self._lock = asyncio.Lock()

    async def profile(self, context: Context) -> ModelProfile:
        if not self._is_probed:
            async with self._lock:
                if not self._is_probed and (base := await self.model.base_url(context)):
                    await self._probe(base)
        return await self.model.profile(context)

    async def _probe(self, base: str) -> None:
        """Read the published fields. A server that is down or loading is asked again later."""
        try:
            fields = await self._read_fields(base)
        except OvlError:
            return
        except (LookupError, TypeError, AttributeError):  # it publishes nothing in a known form
            fields = {}
        known = {name: value for name, value in fields.items() if value is not None}
        self.model.update_profile({k: v for k, v in known.items() if k not in self._configured})
        self._is_probed = True

    async def _read_fields(self, base: str) -> Json:
        cards = (await self._fetch(f"{base}/models"))["data"]
        # llama.cpp serves its one model under any name.
        if len(cards) == 1 and cards[0].get("owned_by") == "llamacpp":
            return _llama_cpp_fields(await self._fetch(base.removesuffix("/v1") + "/props"))
        by_name = {card["id"].removesuffix(":latest"): card for card in cards}
        card = by_name[self.name.removesuffix(":latest")]
        is_ollama = card.keys() == {"id", "object", "created", "owned_by"}
        if is_ollama and card["owned_by"] == "library":
            return _ollama_fields(await self._show(base))
        return _model_card_fields(card)

    async def _show(self, base: str) -> Json:
        return await self._fetch(base.removesuffix("/v1") + "/api/show", {"model": self.name})

    async def _fetch(self, url: str, body: Json | None = None) -> Json:
        def read(response: HttpResponse) -> Json:
            if response.status == 503:
                raise UnavailableError(f"{url} is not ready")
            return (response.status == 200 and response.json_object()) or {}

        endpoint = replace(self.model.endpoint, url=url, timeout=INFO_TIMEOUT_SECONDS, retries=0)
        if body is None:
            return await self.model.http.get(endpoint, {}, read)
        return await self.model.http.post(endpoint, [orjson.dumps(body)], read)


def _model_card_fields(card: Json) -> Json:
    """Read an entry of `/v1/models`, as vLLM, OpenRouter, Groq or Mistral writes it."""
    fields = {"context_window": _first_size(*map(card.get, WINDOW_FIELDS))}
    abilities: Json = {}
    if isinstance(listed := card.get("capabilities"), dict) and "function_calling" in listed:
        abilities = {"supports_images": listed.get("vision"), "strict_roles": True}
        abilities["calls_tools"] = listed["function_calling"]
    if isinstance(kinds := (card.get("architecture") or {}).get("input_modalities"), list):
        abilities["supports_images"] = "image" in kinds
    if parameters := card.get("supported_parameters"):
        abilities["calls_tools"] = "tools" in parameters
    return fields | abilities


def _llama_cpp_fields(props: Json) -> Json:
    template = props.get("chat_template_caps") or {}
    return {
        "supports_images": (props.get("modalities") or {}).get("vision"),
        "calls_tools": template.get("supports_tools"),
        "context_window": _first_size(
            (props.get("default_generation_settings") or {}).get("n_ctx")
        ),
        "strict_roles": "alternate" in (props.get("chat_template") or "") or None,
    }


def _ollama_fields(shown: Json) -> Json:
    if not (abilities := shown.get("capabilities")):  # an old Ollama
        return {}
    return {"supports_images": "vision" in abilities, "calls_tools": "tools" in abilities}


def _first_size(*values: Any) -> int | None:
    return next((value for value in values if type(value) is int and value > 0), None)


class OllamaModel(ProbedModel):
    """Wraps a model served by Ollama, to also set the context window that Ollama really uses.

    Only `/api/ps` reports that window: `/api/show` has the one that the model was trained for. A
    lower `max_window` takes precedence.
    """

    def __init__(
        self, model: ServedModel, configured: Collection[str], max_window: int | None
    ) -> None:
        super().__init__(model, configured)
        self._max_window = max_window
        self._window: int | None = None
        self._trained_window: int | None = None
        self._read_at = -math.inf

    async def profile(self, context: Context) -> ModelProfile:
        async with self._lock:
            if time.monotonic() - self._read_at > WINDOW_TTL_SECONDS:
                # A pool's servers are assumed to be configured alike.
                self._window = await self.model.send(self._loaded_window, context)
                self._read_at = time.monotonic()
        profile = await super().profile(context)
        known = [size for size in (self._window, self._max_window, profile.context_window) if size]
        if not has_note(context.trajectory, OLLAMA_WINDOW_NOTE):
            self._warn_about_window(context, bool(known))
        return profile.model_copy(update={"context_window": min(known, default=None)})

    async def count_tokens(self, text: str, context: Context) -> int | None:
        return None

    async def _read_fields(self, base: str) -> Json:
        shown = await self._show(base)
        details = (shown.get("model_info") or {}).items()
        self._trained_window = _first_size(
            *(v for k, v in details if k.endswith(".context_length"))
        )
        return _ollama_fields(shown)

    def _warn_about_window(self, context: Context, has_limit: bool) -> None:
        wanted = min(MIN_RECOMMENDED_WINDOW, self._trained_window or MIN_RECOMMENDED_WINDOW)
        if self._window and self._window < wanted:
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
        http, api = self.model.http, base.removesuffix("/v1") + "/api"
        generate, ps = (replace(self.model.endpoint, url=f"{api}/{r}") for r in ("generate", "ps"))
        await http.post(generate, [body], self._check_pulled)
        return await http.get(ps, {}, self._parse_window)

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
