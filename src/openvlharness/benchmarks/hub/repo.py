"""A data set's files in a folder. What is there is used with no network; the rest is fetched."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import orjson

from openvlharness.base.errors import UnavailableError
from openvlharness.base.files import write_atomically
from openvlharness.base.tasks import for_each
from openvlharness.base.text import counted
from openvlharness.benchmarks.hub import archives
from openvlharness.benchmarks.hub.client import Client, NotOnHubError
from openvlharness.benchmarks.hub.disk import WORK_FOLDER, inside, locked, work_file, writing
from openvlharness.benchmarks.hub.meter import Meter
from openvlharness.benchmarks.hub.transfer import transfer
from openvlharness.benchmarks.resources import Resources

AT_ONCE = 6
SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.\w+")


@dataclass(frozen=True)
class Repo:
    """`name` is like `owner/set`. Its files go under `subfolder` of the data folder.

    Paths and patterns are the repository's. In a pattern, `*` also matches `/`.
    """

    name: str
    resources: Resources
    subfolder: str = ""
    revision: str = "main"

    @property
    def folder(self) -> Path:
        return self.resources.folder / self.subfolder

    async def file(self, path: str) -> Path:
        """Raises `NotOnHubError` if the data set has no such file."""
        return (await self.fetch([path]))[0]

    async def files(self, *patterns: str) -> list[Path]:
        """All that match, sorted. Raises `NotOnHubError` if none does."""
        if not (paths := await self.matching(*patterns)):
            raise NotOnHubError(
                f"the data set {self.name} has no {' or '.join(patterns)}; "
                f"put its files in {self.folder}"
            )
        return await self.fetch(paths)

    async def matching(self, *patterns: str) -> list[str]:
        """The sorted paths that match. Files that the user put in place stand for the Hub's."""
        if (sizes := self._kept_listing()) is not None:
            return _matches(sizes, patterns)
        here = await asyncio.to_thread(lambda: _matches(self._present(), patterns))
        whole = bool(here) and _all_shards(here)
        if whole and not (self.folder / WORK_FOLDER).exists():
            return here
        try:
            return _matches(await self.listing(), patterns)
        except UnavailableError:
            if whole:
                return here
            raise

    async def listing(self) -> dict[str, int]:
        """The size of every file, by path. The Hub is asked once, and its answer is kept."""
        if (sizes := self._kept_listing()) is None:
            async with self._client() as client:
                sizes = await client.listing()
            with writing(self.folder):
                write_atomically(self._listing_file, orjson.dumps(sizes), private=False)
        return sizes

    async def fetch(self, paths: Sequence[str]) -> list[Path]:
        """These files, several at a time."""
        targets = [inside(self.folder, path) for path in paths]
        lacking = {path: None for path, to in zip(paths, targets, strict=True) if not to.is_file()}
        if lacking:
            with writing(self.folder), ExitStack() as stack:
                sizes, meter = self._kept_listing() or {}, None
                if len(lacking) > 1 and lacking.keys() <= sizes.keys():
                    task = f"Downloading {counted(len(lacking), 'file')} of {self.name}"
                    total = sum(sizes[path] for path in lacking)
                    meter = stack.enter_context(Meter(task, total, self.resources.report))
                await self._download_all(list(lacking), meter)
        return targets

    async def unpacked(
        self, archive: str, into: Path | None = None, *, wanted: Collection[Path] = ()
    ) -> Path:
        """The folder with the archive's files, by default the one that it lies in.

        If all the `wanted` files are there, nothing is done. If one of them came from this archive
        and has gone, it is unpacked again. An archive that we fetched is deleted afterwards.
        """
        packed = inside(self.folder, archive)
        into = into or packed.parent
        missing = await asyncio.to_thread(lambda: [path for path in wanted if not path.is_file()])

        def settled() -> bool:
            if (members := archives.members(archive, into)) is None:
                return False
            ours = (p for p in missing if p.is_relative_to(into) and not p.is_file())
            return not any(path.relative_to(into).as_posix() in members for path in ours)

        if (wanted and not missing) or settled():
            return into
        with writing(self.folder):
            async with locked(work_file(self.folder, archive, "taking")):
                if not settled():
                    fetched = work_file(self.folder, archive, "fetched")
                    if not packed.is_file():
                        fetched.touch()
                    await self.file(archive)
                    report = self.resources.report
                    await archives.unpack(packed, into, report, name=archive, again=True)
                    if fetched.exists():
                        packed.unlink()
                        fetched.unlink()
        return into

    async def _download_all(self, paths: list[str], meter: Meter | None) -> None:
        async with self._client() as client:
            await for_each(paths, lambda path: self._download(client, path, meter), AT_ONCE)

    async def _download(self, client: Client, path: str, meter: Meter | None) -> None:
        async with locked(work_file(self.folder, path, "lock")):
            if inside(self.folder, path).is_file():  # someone else had the lock first
                return
            remote = await client.describe(path)
            with ExitStack() as stack:
                own = Meter(f"Downloading {path}", remote.size, self.resources.report)
                await transfer(client, remote, self.folder, meter or stack.enter_context(own))

    def _client(self) -> Client:
        return Client(self.name, self.revision, self.folder)

    @property
    def _listing_file(self) -> Path:
        return work_file(self.folder, f"{self.name}@{self.revision}", "listing")

    def _kept_listing(self) -> dict[str, int] | None:
        with suppress(OSError, ValueError, TypeError):
            return dict(orjson.loads(self._listing_file.read_bytes()))
        return None

    def _present(self) -> list[str]:
        paths = []
        for parent, folders, files in os.walk(self.folder):
            folders[:] = [name for name in folders if name[0] != "."]
            within = Path(parent).relative_to(self.folder)
            paths += [(within / name).as_posix() for name in files if name[0] != "."]
        return paths


def _matches(paths: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return sorted(path for path in paths if any(fnmatchcase(path, each) for each in patterns))


def _all_shards(paths: Sequence[str]) -> bool:
    """Whether names such as `test-00001-of-00004.parquet` have all their fellows."""
    shards = [shard.groups() for path in paths if (shard := SHARD.fullmatch(path))]
    return all(shards.count(shard) >= int(shard[1]) for shard in set(shards))
