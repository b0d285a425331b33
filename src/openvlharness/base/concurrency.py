"""Doing many things at once."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


async def run_concurrently(
    items: Iterable[T], fn: Callable[[T], Awaitable[object]], concurrency: int
) -> None:
    """An item is taken only when there is room for it. The first error stops the rest."""
    waiting = iter(items)

    async def lane() -> None:
        for item in waiting:
            await fn(item)

    try:
        async with asyncio.TaskGroup() as lanes:
            for _ in range(concurrency):
                lanes.create_task(lane())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def gather_or_cancel(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """All at once. The first failure stops the others, and is raised as itself."""
    tasks = [asyncio.ensure_future(job) for job in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
