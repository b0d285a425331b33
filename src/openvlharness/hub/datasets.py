"""Hub datasets as plain files in the data folder, with resumable, verified downloads."""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import orjson

from openvlharness.base.concurrency import async_file_lock, backoff, run_concurrently
from openvlharness.base.errors import UnavailableError
from openvlharness.base.files import write_atomically
from openvlharness.base.http import MAX_RETRY_WAIT_SECONDS, HttpResponse
from openvlharness.base.text import pluralize
from openvlharness.hub.client import HubClient, NotOnHubError, RemoteFile, in_daemon_thread
from openvlharness.hub.files import (
    WORK_FOLDER,
    ProgressMeter,
    explain_disk_errors,
    extract_archive,
    extracted_members,
    require_free_space,
    safe_join,
    work_file,
)
from openvlharness.trajectory.events import ProgressUpdated

T = TypeVar("T")

MAX_CONCURRENT_DOWNLOADS = 6
MAX_ATTEMPTS = 6
INITIAL_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 8.0
MAX_RATE_LIMIT_WAIT_SECONDS = 3 * MAX_RETRY_WAIT_SECONDS  # the Hub's windows last 5 minutes
CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS = 15, 60
PROXY_ERRORS = (ImportError, ValueError)  # from httpx, for a proxy scheme that it cannot use
SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.\w+")


@dataclass(frozen=True)
class DatasetRepo:
    """The local copy of a Hub dataset, whose files are downloaded on demand.

    Paths and glob patterns are relative to the repository's root. In a pattern, `*` also matches
    `/`.
    """

    name: str
    """The dataset's id on the Hub: `owner/name`."""
    folder: Path
    report: Callable[[ProgressUpdated], object] = lambda _: None
    """The progress callback, which may be called from any thread."""
    revision: str = "main"

    async def fetch_file(self, path: str) -> Path:
        """Return a file's local path, downloading it if needed. Raises `NotOnHubError`."""
        return (await self.fetch([path]))[0]

    async def fetch_matching(self, *patterns: str) -> list[Path]:
        """Fetch the files that match any pattern, sorted. Raises `NotOnHubError` if none does."""
        if not (paths := await self.glob(*patterns)):
            raise NotOnHubError(
                f"the dataset {self.name} has no {' or '.join(patterns)}; "
                f"put its files in {self.folder}"
            )
        return await self.fetch(paths)

    async def glob(self, *patterns: str) -> list[str]:
        """Return the sorted repository paths that match any pattern.

        A complete set of files that the user put in the folder is used without asking the Hub.
        """
        if (sizes := self._cached_listing()) is not None:
            return _filter_paths(sizes, patterns)
        local = await asyncio.to_thread(lambda: _filter_paths(self._local_files(), patterns))
        is_complete = bool(local) and _has_all_shards(local)
        if is_complete and not (self.folder / WORK_FOLDER).exists():
            return local
        try:
            return _filter_paths(await self.list_files(), patterns)
        except UnavailableError:
            if is_complete:
                return local
            raise

    async def list_files(self) -> dict[str, int]:
        """Return the size of every file in the repository, by path. Cached on disk."""
        if (sizes := self._cached_listing()) is None:
            sizes = await asyncio.wrap_future(in_daemon_thread(self._request_listing))
            with explain_disk_errors(self.folder):
                write_atomically(self._listing_file, orjson.dumps(sizes), private=False)
        return sizes

    async def fetch(self, paths: Sequence[str]) -> list[Path]:
        """Return the local paths of files, downloading the missing ones concurrently."""
        targets = [safe_join(self.folder, path) for path in paths]
        missing = {p: None for p, file in zip(paths, targets, strict=True) if not file.is_file()}
        if not missing:
            return targets
        sizes, shared_meter = self._cached_listing() or {}, None
        if len(missing) > 1 and missing.keys() <= sizes.keys():
            task = f"Downloading {pluralize(len(missing), 'file')} of {self.name}"
            shared_meter = ProgressMeter(task, sum(sizes[path] for path in missing), self.report)
        with explain_disk_errors(self.folder), shared_meter or nullcontext():
            await self._download_all(list(missing), shared_meter)
        return targets

    async def extract(self, archive: str, *, wanted: Collection[Path] = ()) -> Path:
        """Fetch an archive and extract it beside itself, and return that folder.

        Nothing is done if all the `wanted` files exist. If one of them came from this archive and
        has been deleted, the archive is extracted again. An archive that was downloaded for this
        call is deleted afterwards.
        """
        packed = safe_join(self.folder, archive)
        into = packed.parent
        missing = await asyncio.to_thread(lambda: [path for path in wanted if not path.is_file()])

        def is_extracted() -> bool:
            if (members := extracted_members(archive, into)) is None:
                return False
            absent = (p for p in missing if p.is_relative_to(into) and not p.is_file())
            return not any(path.relative_to(into).as_posix() in members for path in absent)

        if (wanted and not missing) or is_extracted():
            return into
        with explain_disk_errors(self.folder):
            async with async_file_lock(work_file(self.folder, archive, "taking")):
                if not is_extracted():
                    download_marker = work_file(self.folder, archive, "fetched")
                    if not packed.is_file():
                        download_marker.touch()
                    await self.fetch_file(archive)
                    await extract_archive(packed, into, archive, self.report)
                    if download_marker.exists():
                        packed.unlink()
                        download_marker.unlink()
        return into

    def _request_listing(self) -> dict[str, int]:
        from huggingface_hub.utils import httpx

        client = HubClient(self.name, "dataset", self.folder)
        try:
            return client.list_files(self.revision, recursive=True)
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, *PROXY_ERRORS) as error:
            raise client.explain(error) from None

    async def _download_all(self, paths: list[str], shared_meter: ProgressMeter | None) -> None:
        """Download files concurrently, each with its own progress meter unless one is given."""
        client = HubClient(self.name, "dataset", self.folder)
        from huggingface_hub import get_async_session

        async def download(path: str) -> None:
            async with async_file_lock(work_file(self.folder, path, "lock")):
                if safe_join(self.folder, path).is_file():  # another task or process got it first
                    return
                remote = await downloader.file_metadata(path, self.revision)
                file_meter = ProgressMeter(f"Downloading {path}", remote.size, self.report)
                with nullcontext(shared_meter) if shared_meter else file_meter as meter:
                    await downloader.download(remote, meter)

        try:
            http = get_async_session()
        except PROXY_ERRORS as error:
            raise client.explain(error) from None
        async with http:
            downloader = _Downloader(client, http, self.folder)
            await run_concurrently(paths, download, MAX_CONCURRENT_DOWNLOADS)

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
    return sorted(path for path in paths if any(fnmatchcase(path, pattern) for pattern in patterns))


def _has_all_shards(paths: Sequence[str]) -> bool:
    """Whether every set of shards, such as `test-00001-of-00004.parquet`, is complete."""
    shards = [shard.groups() for path in paths if (shard := SHARD.fullmatch(path))]
    return all(shards.count(shard) >= int(shard[1]) for shard in set(shards))


@dataclass(frozen=True)
class _Downloader:
    """Downloads dataset files with HTTP range requests, resuming after an error or a kill.

    `huggingface_hub`'s own download starts a file again once its process has been killed.
    """

    client: HubClient
    http: Any
    """The library's asynchronous HTTP client, which does not pass the token on to the CDN."""
    folder: Path

    async def file_metadata(self, path: str, revision: str) -> RemoteFile:
        request = partial(self.client.file_metadata, path, revision)
        return await self._with_retries(lambda: asyncio.wrap_future(in_daemon_thread(request)))

    async def download(self, remote: RemoteFile, meter: ProgressMeter) -> None:
        """Download and verify a file, and move it into place. The caller holds the file's lock."""
        # The name includes the version, so that one version's start never gets another's end.
        part = work_file(self.folder, remote.path, f"{remote.digest or remote.size}.partial")
        versions = part.parent.glob(work_file(self.folder, remote.path, "*.partial").name)
        for stale in set(versions) - {part}:
            stale.unlink()
        for _ in range(2):
            part.touch()
            require_free_space(self.folder, remote.size - part.stat().st_size)
            meter.add(part.stat().st_size)
            await self._with_retries(
                lambda: self._append_remainder(remote, part, meter), lambda: part.stat().st_size
            )
            if await asyncio.to_thread(_is_intact, part, remote):
                target = safe_join(self.folder, remote.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                part.replace(target)
                return
            meter.add(-part.stat().st_size)
            part.unlink()
        raise self.client.error(f"{remote.path} arrived damaged twice; check any proxy or mirror")

    async def _append_remainder(self, remote: RemoteFile, part: Path, meter: ProgressMeter) -> None:
        """Request the bytes that a partial file lacks, and append them as they arrive."""
        from huggingface_hub.utils import hf_raise_for_status, httpx

        if (offset := part.stat().st_size) >= remote.size:  # noqa: ASYNC240
            return
        url = self.client.url(remote.path, remote.commit)
        headers = self.client.headers() | ({"Range": f"bytes={offset}-"} if offset else {})
        timeout = httpx.Timeout(READ_TIMEOUT_SECONDS, connect=CONNECT_TIMEOUT_SECONDS)
        async with self.http.stream("GET", url, headers=headers, timeout=timeout) as reply:
            if reply.is_error:
                await reply.aread()
                hf_raise_for_status(reply)
            size = offset if reply.status_code == 206 else 0  # a server may ignore the range
            meter.add(size - offset)
            with part.open("ab") as file:
                file.truncate(size)
                async for chunk in reply.aiter_bytes():
                    file.write(chunk)
                    file.flush()
                    meter.add(len(chunk))
                    if (size := size + len(chunk)) > remote.size:
                        return
        if size < remote.size:
            raise httpx.ReadError("the connection was cut")

    async def _with_retries(
        self, attempt: Callable[[], Awaitable[T]], progress: Callable[[], int] = lambda: 0
    ) -> T:
        """Retry transient errors with exponential backoff, unless the Hub has never answered.

        An attempt that increases `progress` resets the count of failures.
        """
        from huggingface_hub.utils import httpx

        failures, best = 0, progress()
        while True:
            try:
                return await attempt()
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                failures = 0 if progress() > best else failures + 1
                best = max(best, progress())
                wait = _retry_wait(getattr(error, "response", None))
                if wait is None or failures == MAX_ATTEMPTS or not self.client.reached:
                    raise self.client.explain(error) from None
            delay = failures and backoff(failures, INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)
            await asyncio.sleep(wait + delay)


def _retry_wait(reply: Any) -> float | None:
    """Return the seconds that a failed response asks to wait, or None if no retry can help."""
    from huggingface_hub.utils import parse_ratelimit_headers

    if reply is None:  # a network error
        return 0
    response = HttpResponse(reply.status_code, reply.headers, b"")
    # The CDN's signed links expire, and asking the Hub again renews them.
    from_cdn = reply.history and reply.url.netloc != reply.history[0].url.netloc
    if not (response.is_transient or from_cdn):
        return None
    limit = parse_ratelimit_headers(reply.headers) if reply.status_code == 429 else None
    wait = response.retry_after or (limit.reset_in_seconds if limit else 0)
    return min(wait, MAX_RATE_LIMIT_WAIT_SECONDS)


def _is_intact(part: Path, remote: RemoteFile) -> bool:
    """Flush a downloaded file to disk, and check its size and digest."""
    with part.open("r+b") as file:
        os.fsync(file.fileno())
        if os.fstat(file.fileno()).st_size != remote.size:
            return False
        if not remote.digest:
            return True
        git = hashlib.sha1(b"blob %d\0" % remote.size, usedforsecurity=False)
        digest = hashlib.sha256() if len(remote.digest) == 64 else git
        return hashlib.file_digest(file, lambda: digest).hexdigest() == remote.digest
