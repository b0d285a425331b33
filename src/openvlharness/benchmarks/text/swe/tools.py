"""The tools on a clone. None of them reaches outside it."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from openvlharness.agents.question import Workspace
from openvlharness.base.errors import ToolError
from openvlharness.base.text import clipped, counted, well_formed
from openvlharness.benchmarks.text.swe.clone import Clone, Origin
from openvlharness.benchmarks.text.swe.containers import TESTBED, Container
from openvlharness.benchmarks.text.tools.toolkit import Verbatim
from openvlharness.capabilities.tool import Capability, Evidence, Tool
from openvlharness.context import Context

SHOWN_CHARS = 20_000
FILE_BYTES = 16 << 20
SEARCH_SECONDS = 30
SHELL_SECONDS = 600


class RepositoryTool(Capability):
    def __init__(self, clone: Clone) -> None:
        self.clone = clone

    async def run(self, args: Any, context: Context) -> Evidence:
        async with self.clone.turn:
            try:
                return Evidence(await self.use(args))
            except OSError as error:
                raise ToolError(f"{getattr(args, 'path', '')}: {error.strerror}") from None

    @abstractmethod
    async def use(self, args: Any) -> str: ...

    async def content(self, name: str) -> bytes:
        if not (path := self.clone.path(name)).is_file():
            raise ToolError(f"there is no file {name}; list_dir and search_repo find files")
        if path.stat().st_size > FILE_BYTES:
            raise ToolError(f"{name} is too large to read")
        return await asyncio.to_thread(path.read_bytes)


class FileRead(RepositoryTool):
    """Read lines of a file in the repository, at most 20000 characters at a time."""

    name = "file_read"

    class Args(Verbatim):
        path: str
        """From the repository's root."""
        offset: int = Field(0, ge=0)
        """How many lines to skip."""
        limit: int | None = Field(None, ge=1)
        """How many lines to read."""

    async def use(self, args: Args) -> str:
        lines = (await self.content(args.path)).splitlines(keepends=True)
        text = b"".join(lines[args.offset :][: args.limit]).decode(errors="replace")
        if not text:
            return f"Nothing to show: the file has {counted(len(lines), 'line')}."
        shown = text
        if len(text) > SHOWN_CHARS:
            shown = text[: text.rfind("\n", 0, SHOWN_CHARS) + 1 or SHOWN_CHARS]
        end = args.offset + len(shown.encode().splitlines())
        # The heading also keeps the first line's indentation from being trimmed.
        return f"{args.path}, lines {args.offset + 1} to {end} of {len(lines)}:\n{shown}"


class ListDir(RepositoryTool):
    """List a folder of the repository. The names of folders end in a slash."""

    name = "list_dir"

    class Args(Verbatim):
        path: str = "."

    async def use(self, args: Args) -> str:
        entries = await asyncio.to_thread(sorted, self.clone.path(args.path).iterdir())
        names = [each.name + "/" * (not each.is_symlink() and each.is_dir()) for each in entries]
        return clipped("\n".join(names), SHOWN_CHARS) or "The folder is empty."


class SearchRepo(RepositoryTool):
    """Find the lines that match a regular expression. Gives file:line:text for each."""

    name = "search_repo"

    class Args(Verbatim):
        pattern: str = Field(min_length=1, max_length=1000, pattern=r"^[^\x00]*$")
        path: str = "."
        """A file or folder to search in."""
        max_matches: int = Field(50, ge=1, le=500)

    async def use(self, args: Args) -> str:
        if not (path := self.clone.path(args.path)).exists():
            raise ToolError(f"there is no file or folder {args.path}")
        wanted = ("-e", well_formed(args.pattern), "--", str(path.relative_to(self.clone.folder)))
        # Git follows no link, and unlike `re` it can be stopped. Some builds lack Perl's syntax.
        for syntax in ("--perl-regexp", "--extended-regexp"):
            done = await self.clone.try_git(
                "grep", "--untracked", "-In", syntax, *wanted, seconds=SEARCH_SECONDS
            )
            if done.status in (0, 1, None) or "LIBPCRE" not in done.output:
                break
        if done.status not in (0, 1):
            raise ToolError(f"the search failed: {done.complaint}")
        lines = done.output.split("\n")[:-1]
        shown = [line[:300] for line in lines[: args.max_matches]]
        if more := len(lines) - len(shown):
            shown.append(f"[{counted(more, 'more match', 'more matches')}]")
        return clipped("\n".join(shown), SHOWN_CHARS) or "No line matches."


class FileWrite(RepositoryTool):
    """Replace the whole content of a file. New files are not part of the submitted patch."""

    name = "file_write"

    class Args(Verbatim):
        path: str
        content: str

    async def use(self, args: Args) -> str:
        if (path := self.clone.path(args.path)).exists() and not path.is_file():
            raise ToolError(f"{args.path} is not a file")
        await asyncio.to_thread(_write, path, well_formed(args.content).encode())
        return f"Wrote {args.path}."


class StrReplace(RepositoryTool):
    """Replace a passage of a file. It must occur exactly once, white space included."""

    name = "str_replace"

    class Args(Verbatim):
        path: str
        old: str = Field(min_length=1)
        new: str

    async def use(self, args: Args) -> str:
        content = await self.content(args.path)
        old, new = (well_formed(text).encode() for text in (args.old, args.new))
        if b"\r\n" in content and content.count(b"\n") == content.count(b"\r\n"):
            old, new = (text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for text in (old, new))
        if (times := content.count(old)) != 1:
            advice = "include more lines around it" if times else "copy it from file_read"
            raise ToolError(f"'old' occurs {counted(times, 'time')} in {args.path}; {advice}")
        await asyncio.to_thread(_write, self.clone.path(args.path), content.replace(old, new))
        return f"Changed {args.path}."


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


class ShellExec(RepositoryTool):
    """Run a bash command at the repository's root, in the project's own environment. There is no
    network and no git history, and only changes to the repository's files last."""

    name = "shell_exec"

    class Args(Verbatim):
        command: str = Field(max_length=30_000, pattern=r"^[^\x00]*$")
        timeout_s: float = Field(60, gt=0)

    def __init__(self, clone: Clone, container: Container) -> None:
        super().__init__(clone)
        self._container = container

    async def use(self, args: Args) -> str:
        seconds, mount = min(args.timeout_s, SHELL_SECONDS), (self.clone.folder, TESTBED)
        done = await self._container.run(well_formed(args.command), mount, seconds, as_user=True)
        head = (
            f"Stopped after {seconds:g} s." if done.status is None else f"exit code: {done.status}"
        )
        return f"{head}\n{clipped(done.output, SHOWN_CHARS, even=True)}"


@dataclass(frozen=True)
class Repository:
    """Each opening gets a clone of its own. There is a shell only with a `container`."""

    origin: Origin
    container: Container | None

    is_answer = True

    @asynccontextmanager
    async def open(self, context: Context) -> AsyncIterator[Workspace]:
        async with self.origin.clone() as clone:
            kinds = (FileRead, ListDir, SearchRepo, FileWrite, StrReplace)
            tools: list[Tool] = [kind(clone) for kind in kinds]
            if self.container:
                tools.append(ShellExec(clone, self.container))
            yield _Edits(clone, tools)


@dataclass(frozen=True)
class _Edits:
    clone: Clone
    tools: Sequence[Tool]

    async def artefact(self) -> str | None:
        return await self.clone.patch() or None
