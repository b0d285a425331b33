"""A SWE-bench working copy, and the tools with which a solver reads and edits it.

Git's own data stays outside the working copy. An edit therefore cannot plant a hook or setting that
the host's git would obey, and later commits, which include the fix, cannot be read.
"""

from __future__ import annotations

import asyncio
import os
import re
import shutil
import tempfile
from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import Field

from openvlharness.agents.types import TaskWorkspace
from openvlharness.base.errors import InputError, ToolError, UnavailableError
from openvlharness.base.text import pluralize, replace_surrogates, truncate_middle
from openvlharness.benchmarks.text.commands import (
    TESTBED,
    CommandResult,
    SweContainer,
    git_download,
    git_environment,
    run_command,
)
from openvlharness.benchmarks.text.tools import ToolWorkspace, VerbatimArguments
from openvlharness.context import Context
from openvlharness.tools.base import Capability, Evidence

GIT_TIMEOUT_SECONDS = 300

MAX_RESULT_CHARS = 20_000
MAX_READ_BYTES = 16 << 20
SEARCH_TIMEOUT_SECONDS = 30
MAX_SHELL_SECONDS = 600


class CommitSource:
    """One commit of a repository, fetched once into `root` and checked out for each solver."""

    def __init__(self, base: str, repo: str, commit: str, root: Path) -> None:
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo, re.ASCII):
            raise InputError(f"'{repo}' is not a repository's owner/name")
        if not re.fullmatch("[0-9a-f]{40}", commit):
            raise InputError(f"'{commit}' is not the full hash of a commit")
        self.commit = commit
        self._url = f"{base.rstrip('/')}/{repo}"
        self._root = root
        self._store = root / f"{repo.replace('/', '__')}-{commit}.git"
        self._fetch_lock = asyncio.Lock()

    @asynccontextmanager
    async def clone(self) -> AsyncIterator[WorkingCopy]:
        """Check the commit out into a temporary working copy, which is deleted afterwards."""
        await self._fetch()
        folder = Path(tempfile.mkdtemp(dir=self._root, prefix="clone-"))
        try:
            clone = WorkingCopy(folder, self._store, self.commit)
            clone.folder.mkdir()
            await clone.git("read-tree", "-u", "--reset", self.commit)
            yield clone
        finally:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    async def _fetch(self) -> None:
        async with self._fetch_lock:
            if self._store.exists():
                return
            try:
                self._root.mkdir(parents=True, exist_ok=True)
                scratch = tempfile.TemporaryDirectory(dir=self._root, prefix=".fetch-")
            except OSError as error:
                cause = f"{self._root} cannot hold clones ({error.strerror})"
                raise UnavailableError(f"{cause}; set work_root to another folder") from None
            with scratch as name:
                source, store = f"{self._url} at {self.commit[:10]}", Path(name, "store")
                await git_download(source, "init", "--quiet", "--bare", store, cwd=Path(name))
                fetch = ("fetch", "--quiet", "--depth=1", "--", self._url, self.commit)
                await git_download(source, "--git-dir=.", *fetch, cwd=store)
                with suppress(OSError):  # another process was faster
                    await asyncio.to_thread(store.rename, self._store)


class WorkingCopy:
    """A checkout of one commit, whose git data is kept outside its directory.

    Hold `lock` while using `folder`, or a shell command could replace a checked path with a
    symbolic link.
    """

    def __init__(self, parent: Path, store: Path, commit: str) -> None:
        self.folder = parent.resolve() / "repository"
        self.lock = asyncio.Lock()
        self._commit = commit
        self._environment = git_environment() | {
            "GIT_DIR": str(store),
            "GIT_WORK_TREE": str(self.folder),
            "GIT_INDEX_FILE": str(parent / "index"),
            # The user's settings could colour a patch, or change its prefixes or line ends.
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_LITERAL_PATHSPECS": "1",
        }

    def resolve_path(self, name: str) -> Path:
        """Resolve a path from the model, rejecting any in `.git` or outside the working copy."""
        try:
            path = (self.folder / re.sub("^/testbed(/+|$)", "", name)).resolve()
        except (OSError, ValueError, RuntimeError):
            raise ToolError(f"{name!r} is not a usable path") from None
        if not path.is_relative_to(self.folder):
            raise ToolError(f"{name} is outside the repository; give a path from its root")
        if ".git" in (part.lower() for part in path.relative_to(self.folder).parts):
            raise ToolError(f"{name} is git's own, and not a part of the code")
        return path

    async def patch(self) -> str | None:
        """The diff of the tracked files against the original commit. None if it is empty."""
        async with self.lock:
            result = await self.git("diff", "--binary", "--no-ext-diff", self._commit, quiet=True)
        return result.output or None

    async def try_git(
        self, *arguments: str, seconds: float = GIT_TIMEOUT_SECONDS, quiet: bool = False
    ) -> CommandResult:
        return await run_command(
            "git",
            *arguments,
            seconds=seconds,
            cwd=self.folder,
            env=self._environment,
            include_stderr=not quiet,
        )

    async def git(self, *arguments: str, quiet: bool = False) -> CommandResult:
        if (result := await self.try_git(*arguments, quiet=quiet)).status != 0:
            raise UnavailableError(f"git {arguments[0]} failed in a clone: {result.error_summary}")
        return result


class RepositoryTool(Capability):
    """Base class for tools that act on a working copy, one call at a time."""

    def __init__(self, clone: WorkingCopy) -> None:
        self.clone = clone

    async def run(self, args: Any, context: Context) -> Evidence:
        async with self.clone.lock:
            try:
                return Evidence(await self.execute(args))
            except OSError as error:
                raise ToolError(f"{getattr(args, 'path', '')}: {error.strerror}") from None

    @abstractmethod
    async def execute(self, args: Any) -> str: ...

    async def read_file(self, name: str) -> bytes:
        if not (path := self.clone.resolve_path(name)).is_file():
            raise ToolError(f"there is no file {name}; list_dir and search_repo find files")
        if path.stat().st_size > MAX_READ_BYTES:
            raise ToolError(f"{name} is too large to read")
        return await asyncio.to_thread(path.read_bytes)


class FileRead(RepositoryTool):
    """Read lines of a file in the repository, at most 20000 characters at a time."""

    name = "file_read"

    class Args(VerbatimArguments):
        path: str
        """From the repository's root."""
        offset: int = Field(0, ge=0)
        """How many lines to skip."""
        limit: int | None = Field(None, ge=1)
        """How many lines to read."""

    async def execute(self, args: Args) -> str:
        lines = (await self.read_file(args.path)).splitlines(keepends=True)
        text = b"".join(lines[args.offset :][: args.limit]).decode(errors="replace")
        if not text:
            return f"Nothing to show: the file has {pluralize(len(lines), 'line')}."
        visible = text
        if len(text) > MAX_RESULT_CHARS:
            visible = text[: text.rfind("\n", 0, MAX_RESULT_CHARS) + 1 or MAX_RESULT_CHARS]
        end = args.offset + len(visible.encode().splitlines())
        # The heading also keeps the first line's indentation from being trimmed.
        return f"{args.path}, lines {args.offset + 1} to {end} of {len(lines)}:\n{visible}"


class ListDir(RepositoryTool):
    """List a folder of the repository. The names of folders end in a slash."""

    name = "list_dir"

    class Args(VerbatimArguments):
        path: str = "."

    async def execute(self, args: Args) -> str:
        entries = await asyncio.to_thread(sorted, self.clone.resolve_path(args.path).iterdir())
        names = [each.name + "/" * (not each.is_symlink() and each.is_dir()) for each in entries]
        return truncate_middle("\n".join(names), MAX_RESULT_CHARS) or "The folder is empty."


class SearchRepo(RepositoryTool):
    """Find the lines that match a regular expression. Gives file:line:text for each."""

    name = "search_repo"

    class Args(VerbatimArguments):
        pattern: str = Field(min_length=1, max_length=1000, pattern=r"^[^\x00]*$")
        path: str = "."
        """A file or folder to search in."""
        max_matches: int = Field(50, ge=1, le=500)

    async def execute(self, args: Args) -> str:
        if not (path := self.clone.resolve_path(args.path)).exists():
            raise ToolError(f"there is no file or folder {args.path}")
        pattern, where = replace_surrogates(args.pattern), path.relative_to(self.clone.folder)
        wanted = ("-e", pattern, "--", str(where))
        # Git follows no link, and unlike `re` it can be stopped. Some builds lack Perl's syntax.
        for syntax in ("--perl-regexp", "--extended-regexp"):
            result = await self.clone.try_git(
                "grep", "--untracked", "-In", syntax, *wanted, seconds=SEARCH_TIMEOUT_SECONDS
            )
            if result.status in (0, 1, None) or "LIBPCRE" not in result.output:
                break
        if result.status not in (0, 1):
            raise ToolError(f"the search failed: {result.error_summary}")
        lines = result.output.split("\n")[:-1]
        visible = [line[:300] for line in lines[: args.max_matches]]
        if more := len(lines) - len(visible):
            visible.append(f"[{pluralize(more, 'more match', 'more matches')}]")
        return truncate_middle("\n".join(visible), MAX_RESULT_CHARS) or "No line matches."


class FileWrite(RepositoryTool):
    """Replace the whole content of a file. New files are not part of the submitted patch."""

    name = "file_write"

    class Args(VerbatimArguments):
        path: str
        content: str

    async def execute(self, args: Args) -> str:
        if (path := self.clone.resolve_path(args.path)).exists() and not path.is_file():
            raise ToolError(f"{args.path} is not a file")
        await asyncio.to_thread(_write, path, replace_surrogates(args.content).encode())
        return f"Wrote {args.path}."


class StrReplace(RepositoryTool):
    """Replace a passage of a file. It must occur exactly once, white space included."""

    name = "str_replace"

    class Args(VerbatimArguments):
        path: str
        old: str = Field(min_length=1)
        new: str

    async def execute(self, args: Args) -> str:
        content = await self.read_file(args.path)
        old, new = (replace_surrogates(text).encode() for text in (args.old, args.new))
        if b"\r\n" in content and content.count(b"\n") == content.count(b"\r\n"):
            old, new = (text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for text in (old, new))
        if (times := content.count(old)) != 1:
            advice = "include more lines around it" if times else "copy it from file_read"
            raise ToolError(f"'old' occurs {pluralize(times, 'time')} in {args.path}; {advice}")
        path = self.clone.resolve_path(args.path)
        await asyncio.to_thread(_write, path, content.replace(old, new))
        return f"Changed {args.path}."


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


class ShellExec(RepositoryTool):
    """Run a bash command at the repository's root, in the project's own environment. There is no
    network and no git history, and only changes to the repository's files last."""

    name = "shell_exec"

    class Args(VerbatimArguments):
        command: str = Field(max_length=30_000, pattern=r"^[^\x00]*$")
        timeout_s: float = Field(60, gt=0)

    def __init__(self, clone: WorkingCopy, container: SweContainer) -> None:
        super().__init__(clone)
        self._container = container

    async def execute(self, args: Args) -> str:
        seconds, mount = min(args.timeout_s, MAX_SHELL_SECONDS), (self.clone.folder, TESTBED)
        command = replace_surrogates(args.command)
        result = await self._container.run(command, mount, seconds, as_user=True)
        timed_out = result.status is None
        head = f"Stopped after {seconds:g} s." if timed_out else f"exit code: {result.status}"
        return f"{head}\n{truncate_middle(result.output, MAX_RESULT_CHARS, even=True)}"


@asynccontextmanager
async def open_repository(
    origin: CommitSource, container: SweContainer | None
) -> AsyncIterator[TaskWorkspace]:
    """Open SWE-bench's tools on a fresh working copy. The shell needs a `container`."""
    async with origin.clone() as clone:
        tools = [kind(clone) for kind in (FileRead, ListDir, SearchRepo, FileWrite, StrReplace)]
        shell = [ShellExec(clone, container)] if container else []
        yield ToolWorkspace([*tools, *shell], clone.patch)
