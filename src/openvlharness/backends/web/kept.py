"""Providers whose raw replies are cached, so that a failed summary costs no second search."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import ClassVar, Generic, TypeVar

from openvlharness.backends.cache.results import Codec, NotCachedError, ResultCache
from openvlharness.backends.web.hits import (
    Hit,
    Hits,
    ProviderError,
    ReverseSearchEngine,
    SearchEngine,
)
from openvlharness.backends.web.pages import Page, PageSource
from openvlharness.backends.web.protocols import SearchType
from openvlharness.base.text import Json
from openvlharness.context import Context
from openvlharness.media.image import Image

P = TypeVar("P")
T = TypeVar("T")


def _hits(stored: Json) -> Hits:
    entries = (
        Hit(entry["title"], entry["url"], tuple(entry["details"]), tuple(entry["pictures"]))
        for entry in stored["entries"]
    )
    return Hits(tuple(entries), stored["notice"])


HITS = Codec[Hits](asdict, _hits, lambda hits: not hits.shortfalls)
PAGE = Codec[Page](asdict, lambda stored: Page(**stored))


@dataclass(frozen=True)
class Kept(Generic[P]):
    """The backend's `name` and its `identity` tell this provider's results from any other's."""

    provider: P
    cache: ResultCache
    name: str
    identity: object
    key_prefix: ClassVar[str]
    """Part of every stored key, so it stays the same if the class is renamed."""
    kind: ClassVar[str] = "search"

    async def _get(
        self,
        arguments: Sequence[object],
        make: Callable[[Context], Awaitable[T]],
        codec: Codec[T],
        context: Context,
    ) -> T:
        key = self.key_prefix, self.name, self.identity, *arguments
        try:
            return await self.cache.get(key, make, context, codec, expires=True)
        except NotCachedError as error:
            # `auto` goes by the keys that are set, so it may have meant another when recording.
            hint = f"it was looked up for {self.name}, so name the backend if another recorded it"
            raise ProviderError(f"{error} ({hint})", "not_cached", self.kind) from None


class KeptSearches(Kept[SearchEngine]):
    key_prefix = "KeptSearches"

    async def hits(self, query: str, search_type: SearchType, context: Context) -> Hits:
        make = partial(self.provider.hits, query, search_type)
        return await self._get((search_type, query), make, HITS, context)


class KeptLookalikes(Kept[ReverseSearchEngine]):
    key_prefix = "KeptLookalikes"

    async def lookalikes(self, image: Image, context: Context) -> Hits:
        return await self._get((image.id,), partial(self.provider.lookalikes, image), HITS, context)


class KeptPages(Kept[PageSource]):
    key_prefix = "KeptPages"
    kind = "fetch"

    async def page(self, url: str, context: Context) -> Page:
        return await self._get((url,), partial(self.provider.page, url), PAGE, context)
