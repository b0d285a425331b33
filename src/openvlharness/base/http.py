"""The HTTP client for configured endpoints, with connection pooling, retries and throttling."""

from __future__ import annotations

import asyncio
import random
import secrets
import time
import urllib.request
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlsplit

from openvlharness.base.concurrency import backoff
from openvlharness.base.errors import MAX_REPLY_BYTES, MEGABYTE, UnavailableError
from openvlharness.base.redact import redact_text
from openvlharness.base.text import Json, one_line, parse_json_leniently, pluralize

if TYPE_CHECKING:
    import aiohttp

T = TypeVar("T")

CHUNK_BYTES = 256 * 1024
FIRST_CONNECT_TIMEOUT_SECONDS = 5.0
MAX_FIRST_CONNECT_ATTEMPTS = 4  # for a URL that only drops connections, or only serves HTML
MAX_RETRY_WAIT_SECONDS = 120.0
MAX_BACKOFF_FACTOR = 16  # times the initial backoff


@dataclass(frozen=True)
class HttpEndpoint:
    """A URL to send requests to, with its credentials, timeout and retry limit."""

    url: str
    key: str = field(default="", repr=False)
    """The API key, sent as a bearer token."""
    _: KW_ONLY
    timeout: float = 600.0
    retries: int = 8
    """The number of attempts after the first."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    """Extra request headers. They may hold keys, so their values are treated as secrets."""
    max_response_bytes: int = MAX_REPLY_BYTES

    def redact(self, text: str) -> str:
        """Remove this endpoint's keys from `text`, since servers may echo them in errors."""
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
    on_body: Callable[[bytearray], None] | None = None


@dataclass(frozen=True)
class HttpResponse:
    """An HTTP response whose body has been read in full."""

    status: int
    headers: Mapping[str, str]
    body: bytes

    def json_object(self) -> Json | None:
        """Parse the body as a JSON object, or return None if it is anything else."""
        value = parse_json_leniently(self.body)
        return value if isinstance(value, dict) else None

    @property
    def is_transient(self) -> bool:
        """Whether the status and headers indicate that a retry may succeed."""
        should_retry = self.headers.get("x-should-retry")
        if should_retry in ("true", "false"):
            return should_retry == "true"
        return self.status in (408, 409, 429) or self.status >= 500

    @property
    def retry_after(self) -> float | None:
        """The delay in seconds from the `Retry-After` headers, or None if there is none."""
        for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
            try:
                return max(0.0, float(self.headers[header]) * unit)
            except (KeyError, ValueError):
                continue
        try:
            retry_at = parsedate_to_datetime(self.headers["retry-after"])
        except (KeyError, ValueError):
            return None
        return max(0.0, retry_at.timestamp() - time.time())


class TransientError(Exception):
    """Raised by a response parser to make `HttpClient` retry the request.

    If `throttled`, all requests to the endpoint pause. `wait` overrides the backoff delay.
    """

    def __init__(self, cause: str, *, throttled: bool = False, wait: float | None = None) -> None:
        super().__init__(cause)
        self.throttled = throttled
        self.wait = wait


class RetriesExhaustedError(UnavailableError):
    """The server stayed unreachable or kept failing, as opposed to rejecting the request."""


@dataclass
class _EndpointState:
    """Connection and rate-limit state shared by all requests to one URL."""

    proxy: str | None
    has_connected: bool = False  # it has sent an HTTP response
    has_succeeded: bool = False  # it has sent a usable response
    throttled_until: float = 0.0


class HttpClient:
    """An async HTTP client that retries with exponential backoff and honours `Retry-After`.

    Each method passes the response to `read`, and retries while that raises `TransientError`.
    Bodies are sent as already serialized byte strings, so that images are never copied.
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
        on_body: Callable[[bytearray], None] | None = None,
    ) -> T:
        """POST the concatenation of `body_parts` as JSON. `on_body` sees the response so far."""
        request = _HttpRequest("POST", body_parts, "application/json", on_body=on_body)
        return await self._send_with_retries(endpoint, request, read, on_retry)

    async def post_form(
        self,
        endpoint: HttpEndpoint,
        fields: Sequence[tuple[str, str | FileUpload]],
        read: Callable[[HttpResponse], T],
        on_retry: Callable[[str], object] = lambda _: None,
    ) -> T:
        """POST a multipart form. A field name may be repeated."""
        return await self._send_with_retries(endpoint, _multipart_request(fields), read, on_retry)

    async def get(
        self,
        endpoint: HttpEndpoint,
        query: Mapping[str, str | int],
        read: Callable[[HttpResponse], T],
        on_retry: Callable[[str], object] = lambda _: None,
    ) -> T:
        """Send a GET request. `query` is kept out of the URL that errors and throttling use."""
        request = _HttpRequest("GET", query=query)
        return await self._send_with_retries(endpoint, request, read, on_retry)

    async def _send_with_retries(
        self,
        endpoint: HttpEndpoint,
        request: _HttpRequest,
        read: Callable[[HttpResponse], T],
        on_retry: Callable[[str], object],
    ) -> T:
        if (state := self._endpoint_states.get(endpoint.url)) is None:
            state = self._endpoint_states[endpoint.url] = _EndpointState(proxy_for(endpoint.url))
        attempt = 0
        while True:
            while (pause := state.throttled_until - time.monotonic()) > 0:
                jitter = random.uniform(0, pause / 4)  # avoids a thundering herd
                await asyncio.sleep(pause + jitter)
            response = None
            try:
                response = await self._send(endpoint, state, request)
                result = read(response)
                state.has_succeeded = True
                return result
            except TransientError as error:
                cause, throttled = one_line(endpoint.redact(str(error))), error.throttled
                wait = response.retry_after if response and error.wait is None else error.wait
            attempt += 1
            is_html = response and response.status == 200 and response.body.lstrip()[:1] == b"<"
            seems_wrong_url = not state.has_succeeded and (is_html or not state.has_connected)
            if seems_wrong_url and attempt == MAX_FIRST_CONNECT_ATTEMPTS:
                raise UnavailableError(
                    f"{endpoint.url} has never given a usable reply ({cause}); check the address"
                )
            if wait is None:
                initial = self._initial_backoff
                wait = backoff(attempt, initial, initial * MAX_BACKOFF_FACTOR)
            if wait > MAX_RETRY_WAIT_SECONDS:
                raise RetriesExhaustedError(f"{endpoint.url} asks to wait {wait:.0f} s: {cause}")
            if throttled:
                state.throttled_until = max(state.throttled_until, time.monotonic() + wait)
            if attempt > endpoint.retries:
                attempts = pluralize(attempt, "attempt")
                raise RetriesExhaustedError(f"{endpoint.url} failed after {attempts}: {cause}")
            on_retry(f"{cause}; trying again in {wait:.1f} s")
            await asyncio.sleep(wait)

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()
            self._session = None

    async def _send(
        self, endpoint: HttpEndpoint, state: _EndpointState, request: _HttpRequest
    ) -> HttpResponse:
        import aiohttp  # slow to import, and not needed with local models

        if self._session is None:
            self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        headers = dict(endpoint.headers)
        if request.content_type:
            headers["Content-Type"] = request.content_type
            headers["Content-Length"] = str(sum(map(len, request.body_parts)))
        if endpoint.key:
            headers["Authorization"] = f"Bearer {endpoint.key}"
        connect_timeout = None if state.has_connected else FIRST_CONNECT_TIMEOUT_SECONDS
        try:
            async with self._session.request(
                request.method,
                endpoint.url,
                params=request.query,
                data=_iter_chunks(request.body_parts) if request.content_type else None,
                headers=headers,
                proxy=state.proxy,
                allow_redirects=False,  # the key must not be sent to another URL
                timeout=aiohttp.ClientTimeout(total=endpoint.timeout, sock_connect=connect_timeout),
            ) as reply:
                state.has_connected = True
                body = await read_capped(reply, endpoint.max_response_bytes, request.on_body)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            if state.has_connected:  # the server is probably restarting
                raise TransientError(describe_connection_error(error)) from None
            raise RetriesExhaustedError(
                f"cannot reach {endpoint.url}: {describe_connection_error(error)}; "
                "check the address, and that the server is running"
            ) from None
        except TimeoutError:
            raise TransientError(f"no reply within {endpoint.timeout:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error, aiohttp.ClientResponseError) and not state.has_connected:
                raise UnavailableError(f"{endpoint.url} does not speak HTTP") from None
            cause = describe_connection_error(error)
            raise TransientError(f"the connection broke ({cause})") from None
        if body is None:
            limit = endpoint.max_response_bytes // MEGABYTE
            raise UnavailableError(f"{endpoint.url} sent over {limit} MB")
        return HttpResponse(reply.status, reply.headers, body)


async def read_capped(
    reply: aiohttp.ClientResponse, limit: int, on_body: Callable[[bytearray], None] | None = None
) -> bytes | None:
    """Read a response body, or return None if it exceeds `limit` bytes after decompression."""
    if (reply.content_length or 0) > limit:
        return None
    body = bytearray()
    if on_body:
        on_body(body)
    async for chunk in reply.content.iter_any():
        body += chunk
        if len(body) > limit:
            return None
        if on_body:
            on_body(body)
    return bytes(body)


def proxy_for(url: str) -> str | None:
    """Return the proxy that the environment sets for `url`. Loopback hosts never use one."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    if host in ("localhost", "::1") or host.startswith("127.") or urllib.request.proxy_bypass(host):
        return None
    return urllib.request.getproxies().get(parts.scheme)


def describe_connection_error(error: BaseException) -> str:
    """Describe an aiohttp connection error in a short phrase for the user."""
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
    boundary, parts = secrets.token_hex(16), []
    for name, value in fields:
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"'
        if isinstance(value, FileUpload):
            head += f'; filename="{value.filename}"\r\nContent-Type: {value.mime}'
        content = value.data if isinstance(value, FileUpload) else value.encode(errors="replace")
        parts += [f"{head}\r\n\r\n".encode(), content, b"\r\n"]
    parts.append(f"--{boundary}--\r\n".encode())
    return _HttpRequest("POST", parts, f"multipart/form-data; boundary={boundary}")


async def _iter_chunks(parts: Sequence[bytes]) -> AsyncIterator[bytes | memoryview]:
    """Regroup a request body into chunks of up to `CHUNK_BYTES`, to keep send buffers small."""
    buffer, buffered = list[bytes](), 0
    for part in parts:
        if buffer and buffered + len(part) > CHUNK_BYTES:
            yield b"".join(buffer)
            buffer, buffered = [], 0
        if len(part) <= CHUNK_BYTES:
            buffer.append(part)
            buffered += len(part)
            continue
        for start in range(0, len(part), CHUNK_BYTES):
            yield memoryview(part)[start : start + CHUNK_BYTES]
    if buffer:
        yield b"".join(buffer)
