"""Whether the URLs in a user's table still lead to what its stored results were made from."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from openvlharness.base.concurrency import run_concurrently
from openvlharness.base.errors import InputError, UnavailableError
from openvlharness.benchmarks.benchmark import Benchmark, BenchmarkResources
from openvlharness.benchmarks.rows import Row
from openvlharness.evaluation.identity import media_ids
from openvlharness.evaluation.store import ResultStore, RowKey, RowResult

CONCURRENCY = 4


async def changed_downloads(
    store: ResultStore, benchmark: Benchmark, rows: Sequence[Row], resources: BenchmarkResources
) -> set[RowKey]:
    """The results whose URLs give other content now. A link that has expired changes nothing."""
    changed: set[RowKey] = set()

    def results_of(row: Row) -> list[RowResult]:
        stored = (store.result(RowKey(row.id, repeat)) for repeat in range(store.about["repeats"]))
        return [result for result in stored if result and (result.downloads or result.pictures)]

    def rows_to_check() -> list[Row]:
        entries = store.refresh().entries
        return [row for row in rows if RowKey(row.id) in entries and benchmark.has_urls(row)]

    async def check(row: Row) -> None:
        if not (results := results_of(row)):
            return
        with suppress(InputError, UnavailableError):
            question = await benchmark.question(row, resources)
            ids = await asyncio.to_thread(media_ids, question)
            for result in results:
                # Version 0.1.0 recorded only the ids of pictures, so a video is asked again.
                if ids != (result.downloads or result.pictures):
                    changed.add(result.key)

    await run_concurrently(await asyncio.to_thread(rows_to_check), check, CONCURRENCY)
    return changed
