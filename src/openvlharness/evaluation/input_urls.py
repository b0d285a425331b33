"""Whether the URLs in a user's table still lead to what its stored results were made from."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from openvlharness.base.errors import InputError, UnavailableError
from openvlharness.base.tasks import for_each
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row
from openvlharness.evaluation.input_files import media_ids
from openvlharness.evaluation.results import Key, Result
from openvlharness.evaluation.store import Store

CONCURRENCY = 4


async def changed_downloads(
    store: Store, benchmark: Benchmark, rows: Sequence[Row], resources: Resources
) -> set[Key]:
    """The results whose URLs give other content now. A link that has expired changes nothing."""
    changed: set[Key] = set()

    def results_of(row: Row) -> list[Result]:
        stored = (store.result(Key(row.id, repeat)) for repeat in range(store.about["repeats"]))
        return [result for result in stored if result and (result.downloads or result.pictures)]

    def rows_to_check() -> list[Row]:
        entries = store.refresh().entries
        return [row for row in rows if Key(row.id) in entries and benchmark.has_urls(row)]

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

    await for_each(await asyncio.to_thread(rows_to_check), check, CONCURRENCY)
    return changed
