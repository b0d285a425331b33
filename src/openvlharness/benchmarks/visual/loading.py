"""A visual benchmark's rows, with whatever they need downloaded or built first."""

from __future__ import annotations

import asyncio
from pathlib import Path

from openvlharness.base.files import write_atomically
from openvlharness.benchmarks.hub import Repo
from openvlharness.benchmarks.hub.disk import locked, work_file, writing
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.visual import building, glip, tsv
from openvlharness.benchmarks.visual.entry import Entry

REPO = "uclanlp/OpenVLHarness-Evaluation-Datasets"


async def load_rows(name: str, entry: Entry, resources: Resources) -> list[Row]:
    images = resources.folder / "images" / (entry.folder or name)
    if entry.built_from:
        return await _built(name, entry.built_from, images, resources)
    repo = Repo(REPO, resources)
    rows = await asyncio.to_thread(tsv.read_rows, await repo.file(f"{name}.tsv"), images)
    if entry.folder and (wanted := _image_files(rows)):
        await repo.unpacked(f"images/{entry.folder}.zip", wanted=wanted)
    if entry.encrypted:
        return [tsv.decrypted(row, entry.encrypted) for row in rows]
    return await glip.with_annotations(rows, repo) if entry.labelled else rows


async def _built(name: str, source: str, images: Path, resources: Resources) -> list[Row]:
    """The table is written last, so one that exists is whole."""
    table = resources.folder / f"{name}.tsv"

    def whole() -> list[Row]:
        rows = tsv.read_rows(table, images) if table.is_file() else []
        return rows if all(path.is_file() for path in _image_files(rows)) else []

    if rows := await asyncio.to_thread(whole):
        return rows
    with writing(resources.folder):
        async with locked(work_file(resources.folder, name, "building")):
            if not await asyncio.to_thread(whole):
                repo = Repo(source, resources, f"sources/{name}")
                cells = await building.BUILDERS[source](repo, images)
                write_atomically(table, building.as_tsv(cells, source), private=False)
    return await asyncio.to_thread(tsv.read_rows, table, images)


def _image_files(rows: list[Row]) -> set[Path]:
    return {path for row in rows for path in tsv.image_files(row)}
