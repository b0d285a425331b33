"""Hub datasets as plain files in the data folder: the HTTP client, resumable downloads and the
local copy of a repository.
"""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import quote

import aiohttp
import orjson
from yarl import URL

from openvlharness.base.concurrency import async_file_lock, backoff, run_concurrently
from openvlharness.base.download import MAX_REDIRECTS, REDIRECT_STATUSES, USER_AGENT
from openvlharness.base.errors import UnavailableError
from openvlharness.base.files import write_atomically
from openvlharness.base.http import (
    MAX_RETRY_WAIT_SECONDS,
    HttpResponse,
    TransientError,
    describe_connection_error,
    proxy_for,
)
from openvlharness.base.text import is_web_url, pluralize
from openvlharness.hub import files as hub_files
from openvlharness.hub.files import (
    WORK_FOLDER,
    ProgressMeter,
    explain_disk_errors,
    require_free_space,
    safe_join,
    work_file,
)
from openvlharness.trajectory.events import ProgressUpdated

T = TypeVar("T")

DEFAULT_ENDPOINT = "https://huggingface.co"
MAX_ATTEMPTS = 6
INITIAL_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 8.0
TIMEOUT = aiohttp.ClientTimeout(sock_connect=15, sock_read=60)


class NotOnHubError(UnavailableError):
    """The data set is there, and has no such file."""


@dataclass(frozen=True)
class RemoteFile:
    """`digest` is the SHA-256 of a large file, git's SHA-1 of a small one, or empty."""

    path: str
    revision: str
    size: int
    digest: str


class HubClient:
    """One data set, for the length of an `async with`. `folder` is for messages."""

    def __init__(self, name: str, revision: str, folder: Path) -> None:
        self._name, self._revision, self._folder = name, revision, folder
        self._endpoint = os.environ.get("HF_ENDPOINT", "").strip().rstrip("/") or DEFAULT_ENDPOINT
        self._token = _read_token()
        self._reached = False

    async def __aenter__(self) -> Self:
        if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
            raise self.download_error(
                f"offline mode is on; unset HF_HUB_OFFLINE, or put its files in {self._folder}"
            )
        if not is_web_url(self._endpoint):
            raise self.download_error("HF_ENDPOINT is not a web address; begin it with https://")
        # Sizes and ranges would refer to the compressed bytes.
        headers = {"User-Agent": USER_AGENT, "Accept-Encoding": "identity"}
        self._session = aiohttp.ClientSession(headers=headers, timeout=TIMEOUT)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def download_error(self, why: str) -> UnavailableError:
        return UnavailableError(f"cannot download the data set {self._name}: {why}")

    async def list_files(self) -> dict[str, int]:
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
                    raise self.download_error(
                        "the reply is no file list; check HF_ENDPOINT"
                    ) from None
                pages[:] = [URL(link["url"]) for link in reply.links.getall("next", [])]

        while pages:
            await self.with_retries(read_page)
        return sizes

    async def file_metadata(self, path: str) -> RemoteFile:
        async def ask() -> RemoteFile:
            async with self._request("HEAD", self._url(path, self._revision), path) as reply:
                headers = reply.headers
            size = headers.get("X-Linked-Size") or headers.get("Content-Length", "")
            # A login page or a proxy's notice comes without these, and must not pass for the file.
            if not size.isdigit() or "X-Repo-Commit" not in headers:
                raise self.download_error("the server is not a Hugging Face Hub; check HF_ENDPOINT")
            tag = headers.get("X-Linked-Etag") or headers.get("ETag", "")
            digest = re.fullmatch(r'(?:W/)?"?([0-9a-f]{64}|[0-9a-f]{40})"?', tag)
            return RemoteFile(
                path, headers["X-Repo-Commit"], int(size), digest[1] if digest else ""
            )

        return await self.with_retries(ask)

    @asynccontextmanager
    async def stream(
        self, remote: RemoteFile, start: int
    ) -> AsyncIterator[tuple[int, AsyncIterator[bytes]]]:
        """The offset that the server really starts at, and the bytes from there."""
        url = self._url(remote.path, remote.revision)
        async with self._request("GET", url, remote.path, start) as reply:
            yield (start if reply.status == 206 else 0), reply.content.iter_any()

    async def with_retries(
        self, attempt: Callable[[], Awaitable[T]], progress: Callable[[], int] = lambda: 0
    ) -> T:
        """Tries again after a passing fault. An attempt that makes headway is not counted."""
        failures, furthest = 0, progress()
        while True:
            try:
                return await attempt()
            except (TransientError, aiohttp.ClientError, TimeoutError) as error:
                cause = (
                    str(error)
                    if isinstance(error, TransientError)
                    else describe_connection_error(error)
                )
                failures = 0 if progress() > furthest else failures + 1
                furthest = max(furthest, progress())
            if failures == MAX_ATTEMPTS or not self._reached:
                raise self.download_error(
                    f"{cause}; check the network and run this again, which resumes, "
                    f"or put its files in {self._folder}"
                )
            if failures:
                await asyncio.sleep(backoff(failures, INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS))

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
                if (
                    reply.status in REDIRECT_STATUSES
                    and "Location" in reply.headers
                    and not described
                ):
                    # Quoting a signed link again would break its signature.
                    url = url.join(URL(reply.headers["Location"], encoded=True))
                    continue
                if reply.status >= 400:
                    raise await self._status_error(reply, path, at_hub)
                yield reply
                return
        raise self.download_error("too many redirects; check HF_ENDPOINT")

    async def _status_error(
        self, reply: aiohttp.ClientResponse, path: str, at_hub: bool
    ) -> Exception:
        code = reply.headers.get("X-Error-Code")
        response = HttpResponse(reply.status, reply.headers, b"")
        if response.is_transient or not at_hub:  # a signed link expires, and asking again renews it
            reset = re.search(r"\bt=(\d+)", reply.headers.get("RateLimit", ""))
            wait = response.retry_after or (int(reset[1]) if reset and reply.status == 429 else 0)
            await asyncio.sleep(min(wait, 3 * MAX_RETRY_WAIT_SECONDS))  # its windows last 5 minutes
            return TransientError(f"the server answered HTTP {reply.status}")
        if code == "GatedRepo":
            then = "with the account of your HF_TOKEN" if self._token else "and set HF_TOKEN"
            return self.download_error(
                f"it is gated; accept its terms at {DEFAULT_ENDPOINT}/datasets/{self._name} {then}"
            )
        if code == "EntryNotFound":
            return NotOnHubError(
                f"the data set {self._name} has no file {path}; put one in {self._folder}"
            )
        if code == "RevisionNotFound":
            return self.download_error(f"it has no revision {self._revision}")
        if reply.status in (401, 403, 404):
            return self.download_error(
                f"it is private or gone (HTTP {reply.status}); check HF_TOKEN, "
                f"or put its files in {self._folder}"
            )
        return self.download_error(f"the Hub answered HTTP {reply.status}; try again later")


def _read_token() -> str:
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


async def download_resumable(
    client: HubClient, remote: RemoteFile, folder: Path, meter: ProgressMeter
) -> None:
    """The caller holds the file's lock."""
    # The name has the version in it, so that the start of one is never joined to another's end.
    partial = work_file(folder, remote.path, f"{remote.digest or remote.size}.partial")
    for stale in set(partial.parent.glob(work_file(folder, remote.path, "*.partial").name)):
        if stale != partial:
            stale.unlink()
    for _ in range(2):
        partial.touch()
        require_free_space(folder, remote.size - partial.stat().st_size)
        meter.add(partial.stat().st_size)
        await client.with_retries(
            lambda: _download_remainder(client, remote, partial, meter),
            lambda: partial.stat().st_size,
        )
        if await asyncio.to_thread(_is_intact, partial, remote):
            target = safe_join(folder, remote.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(target)
            return
        meter.add(-partial.stat().st_size)
        partial.unlink()
    raise client.download_error(f"{remote.path} arrived damaged twice; check any proxy or mirror")


async def _download_remainder(
    client: HubClient, remote: RemoteFile, partial: Path, meter: ProgressMeter
) -> None:
    if (held := partial.stat().st_size) >= remote.size:  # noqa: ASYNC240
        return
    async with client.stream(remote, held) as (start, chunks):
        with partial.open("ab", buffering=0) as file:
            file.truncate(start)
            meter.add(start - held)
            async for chunk in chunks:
                rest = memoryview(chunk)
                while rest:
                    rest = rest[file.write(rest) :]
                meter.add(len(chunk))
                if (start := start + len(chunk)) > remote.size:
                    return
    if start < remote.size:
        raise TransientError("the connection was cut")


def _is_intact(partial: Path, remote: RemoteFile) -> bool:
    with partial.open("r+b") as file:
        os.fsync(file.fileno())
        if os.fstat(file.fileno()).st_size != remote.size:
            return False
        if not remote.digest:
            return True
        git = hashlib.sha1(b"blob %d\0" % remote.size, usedforsecurity=False)
        digest = hashlib.sha256() if len(remote.digest) == 64 else git
        return hashlib.file_digest(file, lambda: digest).hexdigest() == remote.digest


MAX_CONCURRENT_DOWNLOADS = 6
SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.\w+")


@dataclass(frozen=True)
class DatasetRepo:
    """`name` is like `owner/set`. Its files go under `subfolder` of the data folder.

    Paths and patterns are the repository's. In a pattern, `*` also matches `/`.
    """

    name: str
    folder: Path
    report: Callable[[ProgressUpdated], object] = lambda _: None
    revision: str = "main"

    async def fetch_file(self, path: str) -> Path:
        """Raises `NotOnHubError` if the data set has no such file."""
        return (await self.fetch([path]))[0]

    async def fetch_matching(self, *patterns: str) -> list[Path]:
        """All that match, sorted. Raises `NotOnHubError` if none does."""
        if not (paths := await self.glob(*patterns)):
            raise NotOnHubError(
                f"the data set {self.name} has no {' or '.join(patterns)}; "
                f"put its files in {self.folder}"
            )
        return await self.fetch(paths)

    async def glob(self, *patterns: str) -> list[str]:
        """The sorted paths that match. Files that the user put in place stand for the Hub's."""
        if (sizes := self._cached_listing()) is not None:
            return _filter_paths(sizes, patterns)
        here = await asyncio.to_thread(lambda: _filter_paths(self._local_files(), patterns))
        whole = bool(here) and _has_all_shards(here)
        if whole and not (self.folder / WORK_FOLDER).exists():
            return here
        try:
            return _filter_paths(await self.list_files(), patterns)
        except UnavailableError:
            if whole:
                return here
            raise

    async def list_files(self) -> dict[str, int]:
        """The size of every file, by path. The Hub is asked once, and its answer is kept."""
        if (sizes := self._cached_listing()) is None:
            async with self._client() as client:
                sizes = await client.list_files()
            with explain_disk_errors(self.folder):
                write_atomically(self._listing_file, orjson.dumps(sizes), private=False)
        return sizes

    async def fetch(self, paths: Sequence[str]) -> list[Path]:
        """These files, several at a time."""
        targets = [safe_join(self.folder, path) for path in paths]
        lacking = {path: None for path, to in zip(paths, targets, strict=True) if not to.is_file()}
        if lacking:
            with explain_disk_errors(self.folder), ExitStack() as stack:
                sizes, meter = self._cached_listing() or {}, None
                if len(lacking) > 1 and lacking.keys() <= sizes.keys():
                    task = f"Downloading {pluralize(len(lacking), 'file')} of {self.name}"
                    total = sum(sizes[path] for path in lacking)
                    meter = stack.enter_context(ProgressMeter(task, total, self.report))
                await self._download_all(list(lacking), meter)
        return targets

    async def extract(
        self, archive: str, into: Path | None = None, *, wanted: Collection[Path] = ()
    ) -> Path:
        """The folder with the archive's files, by default the one that it lies in.

        If all the `wanted` files are there, nothing is done. If one of them came from this archive
        and has gone, it is unpacked again. An archive that we fetched is deleted afterwards.
        """
        packed = safe_join(self.folder, archive)
        into = into or packed.parent
        missing = await asyncio.to_thread(lambda: [path for path in wanted if not path.is_file()])

        def settled() -> bool:
            if (members := hub_files.extracted_members(archive, into)) is None:
                return False
            ours = (p for p in missing if p.is_relative_to(into) and not p.is_file())
            return not any(path.relative_to(into).as_posix() in members for path in ours)

        if (wanted and not missing) or settled():
            return into
        with explain_disk_errors(self.folder):
            async with async_file_lock(work_file(self.folder, archive, "taking")):
                if not settled():
                    fetched = work_file(self.folder, archive, "fetched")
                    if not packed.is_file():
                        fetched.touch()
                    await self.fetch_file(archive)
                    report = self.report
                    await hub_files.extract_archive(packed, into, report, name=archive, force=True)
                    if fetched.exists():
                        packed.unlink()
                        fetched.unlink()
        return into

    async def _download_all(self, paths: list[str], meter: ProgressMeter | None) -> None:
        async with self._client() as client:
            await run_concurrently(
                paths, lambda path: self._download(client, path, meter), MAX_CONCURRENT_DOWNLOADS
            )

    async def _download(self, client: HubClient, path: str, meter: ProgressMeter | None) -> None:
        async with async_file_lock(work_file(self.folder, path, "lock")):
            if safe_join(self.folder, path).is_file():  # someone else had the lock first
                return
            remote = await client.file_metadata(path)
            with ExitStack() as stack:
                own = ProgressMeter(f"Downloading {path}", remote.size, self.report)
                await download_resumable(
                    client, remote, self.folder, meter or stack.enter_context(own)
                )

    def _client(self) -> HubClient:
        return HubClient(self.name, self.revision, self.folder)

    @property
    def _listing_file(self) -> Path:
        return work_file(self.folder, f"{self.name}@{self.revision}", "listing")

    def _cached_listing(self) -> dict[str, int] | None:
        with suppress(OSError, ValueError, TypeError):
            return dict(orjson.loads(self._listing_file.read_bytes()))
        return None

    def _local_files(self) -> list[str]:
        paths = []
        for parent, folders, files in os.walk(self.folder):
            folders[:] = [name for name in folders if name[0] != "."]
            within = Path(parent).relative_to(self.folder)
            paths += [(within / name).as_posix() for name in files if name[0] != "."]
        return paths


def _filter_paths(paths: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return sorted(path for path in paths if any(fnmatchcase(path, each) for each in patterns))


def _has_all_shards(paths: Sequence[str]) -> bool:
    """Whether names such as `test-00001-of-00004.parquet` have all their fellows."""
    shards = [shard.groups() for path in paths if (shard := SHARD.fullmatch(path))]
    return all(shards.count(shard) >= int(shard[1]) for shard in set(shards))
