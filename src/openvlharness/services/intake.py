"""How much a server takes in: the size of bodies, their total in memory, and queues."""

from __future__ import annotations

import asyncio
import ctypes
import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager

import orjson
from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from openvlharness.base.json_text import parse_json
from openvlharness.base.limits import MAX_IMAGES, MEGABYTE
from openvlharness.base.text import Json, one_line

HELD_BYTES = 64 * MEGABYTE
READING_SECONDS = 120.0
M_ARENA_MAX = -8


class Refusal(Exception):
    """Raised by a handler to answer with an error status."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers or {}


def _busy(what: str) -> Refusal:
    return Refusal(503, f"{what} is busy; try again shortly", {"Retry-After": "1"})


def too_large(limit: int) -> Refusal:
    return Refusal(413, f"the request is larger than the limit of {limit / MEGABYTE:g} MB")


class Queue:
    """`limit` calls run at once and `waiting` more stand in line. Any others get a 503."""

    def __init__(self, limit: int, waiting: int = 64, name: str = "the server") -> None:
        self.limit = limit
        self.in_flight = 0
        self.waiting = 0
        self._room = limit + waiting
        self._name = name
        self._turns = asyncio.Semaphore(limit)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        if self.in_flight + self.waiting >= self._room:
            raise _busy(self._name)
        self.waiting += 1
        try:
            await self._turns.acquire()
        finally:
            self.waiting -= 1
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1
            self._turns.release()


class Intake:
    """Turns requests away unread once the bodies in hand fill `HELD_BYTES`.

    Small bodies always have a quarter as much to themselves, so large ones cannot shut them out.
    """

    def __init__(self, max_body: int) -> None:
        self._max_body = max_body
        self._held = self._held_small = 0

    @contextmanager
    def room_for(self, request: web.Request) -> Iterator[None]:
        if request.headers.get("Content-Encoding", "identity").lower() != "identity":
            raise Refusal(415, "send the body uncompressed")
        size = request.content_length or 0
        if size > self._max_body:
            raise too_large(self._max_body)
        if request.body_exists and not size:  # chunked, so this is a guess
            size = min(self._max_body, HELD_BYTES // 16)
        small = size if size <= HELD_BYTES // 32 else 0
        reserved = small and self._held_small < HELD_BYTES // 4
        if size and self._held >= HELD_BYTES and not reserved:
            raise _busy("the server")
        self._held += size
        self._held_small += small
        try:
            yield
        finally:
            self._held -= size
            self._held_small -= small


def share_one_heap() -> None:
    """glibc gives each thread a heap, and each keeps the room that its last image took."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(M_ARENA_MAX, 1)


async def read_json(request: web.Request) -> Json:
    """The body, which must be one JSON object."""
    body = bytearray()
    async with _reading():
        async for chunk in request.content.iter_any():
            body += chunk
            if len(body) > request.client_max_size:
                raise too_large(request.client_max_size)
    try:
        value = parse_json(body)
    except orjson.JSONDecodeError as error:
        raise Refusal(400, f"the body is not JSON: {one_line(str(error))}") from None
    if not isinstance(value, dict):
        raise Refusal(400, "the body must be a JSON object")
    return value


async def read_form(request: web.Request) -> dict[str, list[bytes]]:
    """A multipart body: for each field name, its values in order. Nothing is written to disk."""
    if request.content_type != "multipart/form-data":
        raise Refusal(400, "send the body as multipart/form-data")
    fields: dict[str, list[bytes]] = {}
    size = parts = 0
    async with _reading():
        async for part in await request.multipart():
            if not isinstance(part, BodyPartReader) or not part.name:
                raise Refusal(400, "each part of the form needs a name")
            if (parts := parts + 1) > MAX_IMAGES:
                raise Refusal(413, f"the form has more than {MAX_IMAGES:,} parts")
            chunks = []
            while not part.at_eof():
                chunks.append(await part.read_chunk(256 * 1024))
                if (size := size + len(chunks[-1])) > request.client_max_size:
                    raise too_large(request.client_max_size)
            fields.setdefault(part.name, []).append(b"".join(chunks))
    return fields


@asynccontextmanager
async def _reading() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(READING_SECONDS):
            yield
    except TimeoutError:
        raise Refusal(408, f"the body did not arrive within {READING_SECONDS:g} s") from None
    # aiohttp's multipart parser reports some faults by assertion.
    except (ValueError, AssertionError, HttpProcessingError, web.RequestPayloadError) as error:
        raise Refusal(400, f"the body is malformed: {one_line(str(error))}") from None
