"""The HTTP client for endpoints that the user configured: one pool, retries and shared pacing."""

from __future__ import annotations

import asyncio
import random
import secrets
import time
import urllib.request
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlsplit

from openvlharness.base.concurrency import backoff
from openvlharness.base.errors import MAX_REPLY_BYTES, MEGABYTE, UnavailableError
from openvlharness.base.redact import redact_text
from openvlharness.base.text import Json, from_json, one_line, pluralize

if TYPE_CHECKING:
    import aiohttp

T = TypeVar("T")

CHUNK_BYTES = 256 * 1024
FIRST_CONNECT_TIMEOUT_SECONDS = 5.0
MAX_FIRST_CONNECT_ATTEMPTS = 4  # for an address that only hangs up, or only serves a web page
MAX_RETRY_WAIT_SECONDS = 120.0
MAX_BACKOFF_FACTOR = 16  # times the initial backoff


@dataclass(frozen=True)
class HttpEndpoint:
    """Where to send requests, and how patient to be. `retries` counts the extra attempts.

    `key` goes as a bearer token. `headers` may hold keys too, so they are kept as secret as it is.
    """

    url: str
    key: str = field(default="", repr=False)
    timeout: float = 600.0
    retries: int = 8
    headers: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    max_response_bytes: int = MAX_REPLY_BYTES

    def redact(self, text: str) -> str:
        """`text` without this endpoint's keys, since servers echo what they were sent."""
        return redact_text(text, (self.key, *self.headers.values()))


@dataclass(frozen=True)
class FileUpload:
    """A file in a multipart form."""

    filename: str
    mime: str
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class _HttpRequest:
    method: str
    body_parts: Sequence[bytes] = ()
    content_type: str = ""
    query: Mapping[str, str | int] | None = None


@dataclass(frozen=True)
class HttpResponse:
    status: int
    headers: Mapping[str, str]
    body: bytes

    def json_object(self) -> Json | None:
        """The body, if it is one JSON object."""
        value = from_json(self.body)
        return value if isinstance(value, dict) else None

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later, going by the status and headers alone."""
        advice = self.headers.get("x-should-retry")
        if advice in ("true", "false"):
            return advice == "true"
        return self.status in (408, 409, 429) or self.status >= 500

    @property
    def retry_after(self) -> float | None:
        """The seconds that the server asked us to wait."""
        for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
            try:
                return max(0.0, float(self.headers[header]) * unit)
            except (KeyError, ValueError):
                continue
        try:
            moment = parsedate_to_datetime(self.headers["retry-after"])
        except (KeyError, ValueError):
            return None
        return max(0.0, moment.timestamp() - time.time())


class TransientError(Exception):
    """Raised by a reader of responses to ask for another attempt, after `wait` if it knows."""

    def __init__(self, cause: str, *, throttled: bool = False, wait: float | None = None) -> None:
        super().__init__(cause)
        self.throttled = throttled
        self.wait = wait


class RetriesExhaustedError(UnavailableError):
    """The server was away or failing for as long as we tried, as opposed to refusing us."""


@dataclass
class _EndpointState:
    """What all callers of one endpoint know about it."""

    proxy: str | None
    has_connected: bool = False  # it has spoken HTTP
    has_succeeded: bool = False  # it has given a reply that could be used
    throttled_until: float = 0.0

    async def wait_if_throttled(self) -> None:
        while (pause := self.throttled_until - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(pause + random.uniform(0, pause / 4))  # no stampede afterwards


class HttpClient:
    """Posts what the caller has already serialised, so that images are never copied.

    Each request is repeated until `read` returns, or raises anything but `TransientError`.
    """

    def __init__(self, initial_backoff: float = 0.5) -> None:
        self._initial_backoff = initial_backoff
        self._session: aiohttp.ClientSession | None = None
        self._endpoint_states: dict[str, _EndpointState] = {}

    async def post(
        self,
        endpoint: HttpEndpoint,
        body_parts: Sequence[bytes],
        read: Callable[[HttpResponse], T],
        on_retry: Callable[[str], object] = lambda _: None,
    ) -> T:
        """Send `pieces` as one JSON body."""
        request = _HttpRequest("POST", body_parts, "application/json")
        return await self._send_with_retries(endpoint, request, read, on_retry)

    async def post_form(
        self,
        endpoint: HttpEndpoint,
        fields: Sequence[tuple[str, str | FileUpload]],
        read: Callable[[HttpResponse], T],
        on_retry: Callable[[str], object] = lambda _: None,
    ) -> T:
        """Send a multipart form, in which a name may come more than once."""
        return await self._send_with_retries(endpoint, _multipart_request(fields), read, on_retry)

    async def get(
        self,
        endpoint: HttpEndpoint,
        query: Mapping[str, str | int],
        read: Callable[[HttpResponse], T],
        on_retry: Callable[[str], object] = lambda _: None,
    ) -> T:
        """The `query` stays apart from the address, which errors name and pacing goes by."""
        return await self._send_with_retries(
            endpoint, _HttpRequest("GET", query=query), read, on_retry
        )

    async def _send_with_retries(
        self,
        endpoint: HttpEndpoint,
        request: _HttpRequest,
        read: Callable[[HttpResponse], T],
        on_retry: Callable[[str], object],
    ) -> T:
        if (peer := self._endpoint_states.get(endpoint.url)) is None:
            peer = self._endpoint_states[endpoint.url] = _EndpointState(proxy_for(endpoint.url))
        attempt = 0
        while True:
            await peer.wait_if_throttled()
            response = None
            try:
                response = await self._send(endpoint, peer, request)
                result = read(response)
                peer.has_succeeded = True
                return result
            except TransientError as error:
                cause, throttled = one_line(endpoint.redact(str(error))), error.throttled
                wait = response.retry_after if response and error.wait is None else error.wait
            attempt += 1
            is_page = response and response.status == 200 and response.body.lstrip()[:1] == b"<"
            if (
                attempt == MAX_FIRST_CONNECT_ATTEMPTS
                and not peer.has_succeeded
                and (is_page or not peer.has_connected)
            ):
                raise UnavailableError(
                    f"{endpoint.url} has never given a usable reply ({cause}); check the address"
                )
            if wait is None:
                wait = backoff(
                    attempt, self._initial_backoff, self._initial_backoff * MAX_BACKOFF_FACTOR
                )
            if wait > MAX_RETRY_WAIT_SECONDS:
                raise RetriesExhaustedError(f"{endpoint.url} asks to wait {wait:.0f} s: {cause}")
            if throttled:
                peer.throttled_until = max(peer.throttled_until, time.monotonic() + wait)
            if attempt > endpoint.retries:
                raise RetriesExhaustedError(
                    f"{endpoint.url} failed after {pluralize(attempt, 'attempt')}: {cause}"
                )
            on_retry(f"{cause}; trying again in {wait:.1f} s")
            await asyncio.sleep(wait)

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()
            self._session = None

    async def _send(
        self, endpoint: HttpEndpoint, peer: _EndpointState, request: _HttpRequest
    ) -> HttpResponse:
        import aiohttp  # slow to import, and of no use to those whose models are local

        if self._session is None:
            self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        headers = dict(endpoint.headers)
        if request.content_type:
            headers["Content-Type"] = request.content_type
            headers["Content-Length"] = str(sum(map(len, request.body_parts)))
        if endpoint.key:
            headers["Authorization"] = f"Bearer {endpoint.key}"
        connect = None if peer.has_connected else FIRST_CONNECT_TIMEOUT_SECONDS
        try:
            async with self._session.request(
                request.method,
                endpoint.url,
                params=request.query,
                data=_iter_chunks(request.body_parts) if request.content_type else None,
                headers=headers,
                proxy=peer.proxy,
                allow_redirects=False,  # the key is for this address alone
                timeout=aiohttp.ClientTimeout(total=endpoint.timeout, sock_connect=connect),
            ) as reply:
                peer.has_connected = True
                body = await read_capped(reply, endpoint.max_response_bytes)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            if peer.has_connected:  # a restart, most likely
                raise TransientError(describe_connection_error(error)) from None
            raise RetriesExhaustedError(
                f"cannot reach {endpoint.url}: {describe_connection_error(error)}; "
                "check the address, and that the server is running"
            ) from None
        except TimeoutError:
            raise TransientError(f"no reply within {endpoint.timeout:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error, aiohttp.ClientResponseError) and not peer.has_connected:
                raise UnavailableError(f"{endpoint.url} does not speak HTTP") from None
            raise TransientError(
                f"the connection broke ({describe_connection_error(error)})"
            ) from None
        if body is None:
            raise UnavailableError(
                f"{endpoint.url} sent over {endpoint.max_response_bytes // MEGABYTE} MB"
            )
        return HttpResponse(reply.status, reply.headers, body)


async def read_capped(reply: aiohttp.ClientResponse, limit: int) -> bytes | None:
    """The body, or None once it passes `limit` bytes (after decompression)."""
    if (reply.content_length or 0) > limit:
        return None
    body = bytearray()
    async for chunk in reply.content.iter_any():
        body += chunk
        if len(body) > limit:
            return None
    return bytes(body)


def proxy_for(url: str) -> str | None:
    """The proxy that the environment names for `url`. This machine needs none."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    if host in ("localhost", "::1") or host.startswith("127.") or urllib.request.proxy_bypass(host):
        return None
    return urllib.request.getproxies().get(parts.scheme)


def describe_connection_error(error: BaseException) -> str:
    import aiohttp

    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "the host name is unknown"
    if isinstance(error, aiohttp.ClientSSLError):
        return f"TLS failed ({one_line(str(error.os_error), 120)})"
    if isinstance(error, TimeoutError):
        return "the connection timed out"
    if isinstance(getattr(error, "os_error", None), ConnectionRefusedError):
        return "nothing is listening there"
    return one_line(str(getattr(error, "os_error", error)), 120) or type(error).__name__


def _multipart_request(fields: Sequence[tuple[str, str | FileUpload]]) -> _HttpRequest:
    boundary, pieces = secrets.token_hex(16), []
    for name, value in fields:
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"'
        if isinstance(value, FileUpload):
            head += f'; filename="{value.filename}"\r\nContent-Type: {value.mime}'
        content = value.data if isinstance(value, FileUpload) else value.encode(errors="replace")
        pieces += [f"{head}\r\n\r\n".encode(), content, b"\r\n"]
    pieces.append(f"--{boundary}--\r\n".encode())
    return _HttpRequest("POST", pieces, f"multipart/form-data; boundary={boundary}")


async def _iter_chunks(pieces: Sequence[bytes]) -> AsyncIterator[bytes | memoryview]:
    """Small pieces joined and large ones sliced: few writes, and bounded send buffers."""
    small, held = list[bytes](), 0
    for piece in pieces:
        if small and held + len(piece) > CHUNK_BYTES:
            yield b"".join(small)
            small, held = [], 0
        if len(piece) <= CHUNK_BYTES:
            small.append(piece)
            held += len(piece)
            continue
        for start in range(0, len(piece), CHUNK_BYTES):
            yield memoryview(piece)[start : start + CHUNK_BYTES]
    if small:
        yield b"".join(small)
