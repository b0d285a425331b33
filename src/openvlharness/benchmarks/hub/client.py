"""The Hub's HTTP interface: what a data set holds, what a file is, and the file's bytes."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import quote

import aiohttp
import orjson
from yarl import URL

from openvlharness.base.download import MAX_REDIRECTS, REDIRECTS, USER_AGENT
from openvlharness.base.errors import UnavailableError
from openvlharness.base.http import (
    LONGEST_WAIT_SECONDS,
    Response,
    TransientError,
    connection_fault,
    proxy_for,
)
from openvlharness.base.text import is_web_url

T = TypeVar("T")

HUB = "https://huggingface.co"
ATTEMPTS = 6
FIRST_WAIT_SECONDS = 0.5
TIMEOUT = aiohttp.ClientTimeout(sock_connect=15, sock_read=60)


class NotOnHubError(UnavailableError):
    """The data set is there, and has no such file."""


@dataclass(frozen=True)
class Remote:
    """`digest` is the SHA-256 of a large file, git's SHA-1 of a small one, or empty."""

    path: str
    revision: str
    size: int
    digest: str


class Client:
    """One data set, for the length of an `async with`. `folder` is for messages."""

    def __init__(self, name: str, revision: str, folder: Path) -> None:
        self._name, self._revision, self._folder = name, revision, folder
        self._endpoint = os.environ.get("HF_ENDPOINT", "").strip().rstrip("/") or HUB
        self._token = _token()
        self._reached = False

    async def __aenter__(self) -> Self:
        if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
            raise self.failure(
                f"offline mode is on; unset HF_HUB_OFFLINE, or put its files in {self._folder}"
            )
        if not is_web_url(self._endpoint):
            raise self.failure("HF_ENDPOINT is not a web address; begin it with https://")
        # Sizes and ranges would refer to the compressed bytes.
        headers = {"User-Agent": USER_AGENT, "Accept-Encoding": "identity"}
        self._session = aiohttp.ClientSession(headers=headers, timeout=TIMEOUT)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def failure(self, why: str) -> UnavailableError:
        return UnavailableError(f"cannot download the data set {self._name}: {why}")

    async def listing(self) -> dict[str, int]:
        """The size of every file, by path."""
        revision = quote(self._revision, safe="")
        first = f"{self._endpoint}/api/datasets/{self._name}/tree/{revision}?recursive=true"
        pages, sizes = [URL(first)], {}

        async def read_page() -> None:
            async with self._request("GET", pages[-1]) as reply:
                try:
                    entries = orjson.loads(await reply.read())
                    sizes.update({e["path"]: e["size"] for e in entries if e["type"] == "file"})
                except (ValueError, LookupError, TypeError):
                    raise self.failure("the reply is no file list; check HF_ENDPOINT") from None
                pages[:] = [URL(link["url"]) for link in reply.links.getall("next", [])]

        while pages:
            await self.patiently(read_page)
        return sizes

    async def describe(self, path: str) -> Remote:
        async def ask() -> Remote:
            async with self._request("HEAD", self._url(path, self._revision), path) as reply:
                headers = reply.headers
            size = headers.get("X-Linked-Size") or headers.get("Content-Length", "")
            # A login page or a proxy's notice comes without these, and must not pass for the file.
            if not size.isdigit() or "X-Repo-Commit" not in headers:
                raise self.failure("the server is not a Hugging Face Hub; check HF_ENDPOINT")
            tag = headers.get("X-Linked-Etag") or headers.get("ETag", "")
            digest = re.fullmatch(r'(?:W/)?"?([0-9a-f]{64}|[0-9a-f]{40})"?', tag)
            return Remote(path, headers["X-Repo-Commit"], int(size), digest[1] if digest else "")

        return await self.patiently(ask)

    @asynccontextmanager
    async def content(
        self, remote: Remote, start: int
    ) -> AsyncIterator[tuple[int, AsyncIterator[bytes]]]:
        """The offset that the server really starts at, and the bytes from there."""
        url = self._url(remote.path, remote.revision)
        async with self._request("GET", url, remote.path, start) as reply:
            yield (start if reply.status == 206 else 0), reply.content.iter_any()

    async def patiently(
        self, attempt: Callable[[], Awaitable[T]], headway: Callable[[], int] = lambda: 0
    ) -> T:
        """Tries again after a passing fault. An attempt that makes headway is not counted."""
        failures, furthest = 0, headway()
        while True:
            try:
                return await attempt()
            except (TransientError, aiohttp.ClientError, TimeoutError) as error:
                cause = str(error) if isinstance(error, TransientError) else connection_fault(error)
                failures = 0 if headway() > furthest else failures + 1
                furthest = max(furthest, headway())
            if failures == ATTEMPTS or not self._reached:
                raise self.failure(
                    f"{cause}; check the network and run this again, which resumes, "
                    f"or put its files in {self._folder}"
                )
            await asyncio.sleep(FIRST_WAIT_SECONDS * (2**failures - 1) / 2)

    def _url(self, path: str, revision: str) -> URL:
        revision = quote(revision, safe="")
        return URL(f"{self._endpoint}/datasets/{self._name}/resolve/{revision}/{quote(path)}")

    @asynccontextmanager
    async def _request(
        self, method: str, url: URL, path: str = "", start: int = 0
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        for _ in range(MAX_REDIRECTS):
            headers = {"Range": f"bytes={start}-"} if start else {}
            at_hub = url.origin() == URL(self._endpoint).origin()
            if self._token and at_hub:  # the CDN's links are signed, and it gets no token
                headers["Authorization"] = f"Bearer {self._token}"
            async with self._session.request(
                method, url, headers=headers, proxy=proxy_for(str(url)), allow_redirects=False
            ) as reply:
                self._reached = True
                described = method == "HEAD" and "X-Linked-Size" in reply.headers
                if reply.status in REDIRECTS and "Location" in reply.headers and not described:
                    # Quoting a signed link again would break its signature.
                    url = url.join(URL(reply.headers["Location"], encoded=True))
                    continue
                if reply.status >= 400:
                    raise await self._refusal(reply, path, at_hub)
                yield reply
                return
        raise self.failure("too many redirects; check HF_ENDPOINT")

    async def _refusal(self, reply: aiohttp.ClientResponse, path: str, at_hub: bool) -> Exception:
        code = reply.headers.get("X-Error-Code")
        response = Response(reply.status, reply.headers, b"")
        if response.transient or not at_hub:  # a signed link expires, and asking again renews it
            reset = re.search(r"\bt=(\d+)", reply.headers.get("RateLimit", ""))
            wait = response.retry_after or (int(reset[1]) if reset and reply.status == 429 else 0)
            await asyncio.sleep(min(wait, 3 * LONGEST_WAIT_SECONDS))  # its windows last 5 minutes
            return TransientError(f"the server answered HTTP {reply.status}")
        if code == "GatedRepo":
            then = "with the account of your HF_TOKEN" if self._token else "and set HF_TOKEN"
            return self.failure(
                f"it is gated; accept its terms at {HUB}/datasets/{self._name} {then}"
            )
        if code == "EntryNotFound":
            return NotOnHubError(
                f"the data set {self._name} has no file {path}; put one in {self._folder}"
            )
        if code == "RevisionNotFound":
            return self.failure(f"it has no revision {self._revision}")
        if reply.status in (401, 403, 404):
            return self.failure(
                f"it is private or gone (HTTP {reply.status}); check HF_TOKEN, "
                f"or put its files in {self._folder}"
            )
        return self.failure(f"the Hub answered HTTP {reply.status}; try again later")


def _token() -> str:
    """HF_TOKEN, or the one that `hf auth login` saved."""
    if token := os.environ.get("HF_TOKEN", "").strip():
        return token
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    home = Path(os.environ.get("HF_HOME") or cache / "huggingface")
    with suppress(OSError, ValueError, RuntimeError):
        return (
            Path(os.environ.get("HF_TOKEN_PATH") or home / "token").expanduser().read_text().strip()
        )
    return ""
