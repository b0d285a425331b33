"""Concurrency helpers: running tasks in parallel, retry backoff and inter-process file locks."""

from __future__ import annotations

import asyncio
import random
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import IO, TypeVar

from openvlharness.base.errors import OvlError, UnavailableError

T = TypeVar("T")

LOCK_POLL_SECONDS = 0.02
MAX_BACKOFF_EXPONENT = 16  # keeps the power from overflowing after many retries


async def run_concurrently(
    items: Iterable[T], fn: Callable[[T], Awaitable[object]], concurrency: int
) -> None:
    """Await `fn` on each item, at most `concurrency` at a time.

    `items` is read lazily. The first error cancels the other calls, and is raised.
    """
    pending = iter(items)

    async def worker() -> None:
        for item in pending:
            await fn(item)

    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(concurrency):
                workers.create_task(worker())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def gather_or_cancel(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first error cancels the other tasks before it is raised."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def backoff(retry: int, initial: float, maximum: float) -> float:
    """Exponential backoff with jitter: the seconds to wait before retry number `retry`, from 1."""
    delay: float = initial * 2 ** min(retry - 1, MAX_BACKOFF_EXPONENT)
    return min(delay, maximum) * random.uniform(0.75, 1)


def try_lock(file: IO[bytes]) -> bool:
    """Try to lock an open file exclusively, without blocking, and return whether that worked.

    The operating system releases the lock when the file is closed or the process dies.
    """
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


@contextmanager
def file_lock(path: Path, timeout: float, on_timeout: OvlError | None = None) -> Iterator[None]:
    """Hold an exclusive inter-process lock on a lock file, which is created if it is missing.

    After waiting `timeout` seconds it raises `on_timeout`, or else an `UnavailableError`.
    """
    deadline = time.monotonic() + timeout
    with _open_lock_file(path) as file:
        while not try_lock(file):
            if time.monotonic() > deadline:
                raise on_timeout or UnavailableError(
                    f"{path} stays locked; stop the process that holds it"
                )
            time.sleep(LOCK_POLL_SECONDS)
        yield


@asynccontextmanager
async def async_file_lock(path: Path) -> AsyncIterator[None]:
    """Hold a lock file against other tasks and processes, waiting for it without a timeout."""
    with _open_lock_file(path) as file:
        while not try_lock(file):  # noqa: ASYNC110  another process cannot set an event
            await asyncio.sleep(LOCK_POLL_SECONDS)
        yield


def _open_lock_file(path: Path) -> IO[bytes]:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("ab")
