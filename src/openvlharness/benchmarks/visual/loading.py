"""Downloading a visual benchmark's rows, building the two counting datasets, and attaching
ODinW's COCO annotations.
"""

from __future__ import annotations

import asyncio
import csv
import io
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import orjson
import yaml

from openvlharness.base.concurrency import async_file_lock
from openvlharness.base.download import DownloadError, fetch
from openvlharness.base.errors import InputError, MediaError, UnavailableError
from openvlharness.base.files import open_input_file, read_text, write_atomically
from openvlharness.base.text import Json, pluralize
from openvlharness.benchmarks.benchmark import BenchmarkResources
from openvlharness.benchmarks.rows import Row, parse_list_cell
from openvlharness.benchmarks.tables import read_table
from openvlharness.benchmarks.visual import dataset
from openvlharness.benchmarks.visual.dataset import VisualEntry
from openvlharness.benchmarks.visual.detection import ANNOTATIONS_COLUMN
from openvlharness.hub.datasets import DatasetRepo
from openvlharness.hub.files import (
    ProgressMeter,
    explain_disk_errors,
    safe_join,
    work_file,
)
from openvlharness.media.decode import open_image_file
from openvlharness.trajectory.events import ProgressUpdated

INTEGER_INSTRUCTION = "Reply with a single integer."
# Many of the hosts refuse anything that does not look like a browser.
BROWSER_USER_AGENT = "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0"
MAX_CONCURRENT_DOWNLOADS = 16
# More hosts than this that give no answer at all mean that our own network is down.
MAX_UNREACHABLE_FRACTION, MIN_UNREACHABLE_LIMIT = 0.2, 5


async def build_countqa(repo: DatasetRepo, images: Path) -> list[Json]:
    """A row for each question of each photo."""
    files = await repo.fetch_matching("*test*.parquet")

    def rows() -> Iterator[Json]:
        for number, source in enumerate(_source_rows(files, "image", "questions", "answers")):
            name, image = f"{number:04d}.jpg", source.cell("image")
            if isinstance(data := image.get("bytes") if isinstance(image, dict) else image, bytes):
                write_atomically(images / name, data, private=False)
            questions, answers = (parse_list_cell(source.cell(c)) for c in ("questions", "answers"))
            for k, (question, answer) in enumerate(zip(questions, answers, strict=False)):
                yield {
                    "index": f"countqa_{number:04d}_q{k}",
                    "image_path": name,
                    "question": f"{question.strip()} {INTEGER_INSTRUCTION}",
                    "answer": answer,
                    **{c: source.cell(c) for c in ("objects", "categories", "is_focused")},
                }

    return await asyncio.to_thread(lambda: list(rows()))


async def build_pixmo_count(repo: DatasetRepo, images: Path) -> list[Json]:
    """Its photos stay on their owners' sites, and a row whose photo has gone is left out."""
    files, report = await repo.fetch_matching("*validation*.parquet"), repo.report
    needs = ("image_url", "image_sha256", "label", "count")
    sources = await asyncio.to_thread(lambda: list(_source_rows(files, *needs)))
    names = [f"{source.text('image_sha256')}.jpg" for source in sources]
    turns, silent = asyncio.Semaphore(MAX_CONCURRENT_DOWNLOADS), []

    async def obtained(source: Row, name: str) -> bool:
        async with turns:
            try:
                await _save_photo(source.text("image_url"), safe_join(images, name))
            except DownloadError as error:
                silent.extend([error] if error.status is None else [])
                return False
            except MediaError:
                return False
            finally:
                meter.add(1)
        return True

    with ProgressMeter("Downloading PixmoCount's photos", len(sources), report) as meter:
        have = await asyncio.gather(*map(obtained, sources, names))
    if not any(have) or len(silent) > max(
        MIN_UNREACHABLE_LIMIT, MAX_UNREACHABLE_FRACTION * len(have)
    ):
        raise UnavailableError(
            f"only {sum(have)} of PixmoCount's {len(have)} photos could be downloaded"
            f"{f' ({silent[0]})' if silent else ''}; check the network and run this again"
        )
    if gone := have.count(False):
        report(
            ProgressUpdated(
                f"Left out {pluralize(gone, 'row')} whose photo has gone", finished=True
            )
        )
    return [
        {
            "index": number,
            "image_path": names[number],
            "question": f"How many {source.text('label')} are there in the image? If the same one "
            f"appears more than once, count every appearance. {INTEGER_INSTRUCTION}",
            "answer": source.cell("count"),
        }
        for number, source in enumerate(sources)
        if have[number]
    ]


DATASET_BUILDERS = {
    "Jayant-Sravan/CountQA": build_countqa,
    "allenai/pixmo-count": build_pixmo_count,
}


def to_tsv(rows: Sequence[Json], source: str) -> bytes:
    if not rows:
        raise InputError(f"the data set {source} has no rows")
    writer = csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n")
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(json.dumps(v) if isinstance(v, list) else v for v in row.values())
    return text.getvalue().encode()


def _source_rows(files: Sequence[Path], *needs: str) -> Iterator[Row]:
    return (row for file in files for row in read_table(file, required_columns=needs))


async def _save_photo(url: str, path: Path) -> None:
    if path.is_file():  # noqa: ASYNC240
        return
    try:
        got = await fetch(url, user_agent=BROWSER_USER_AGENT)
    except DownloadError as error:
        if error.status is not None and error.status < 500:
            raise
        got = await fetch(url, user_agent=BROWSER_USER_AGENT)

    def save() -> None:
        with open_image_file(got.body, url):  # a host may send a web page in its place
            pass
        write_atomically(path, got.body, private=False)

    await asyncio.to_thread(save)


async def attach_coco_annotations(rows: Sequence[Row], repo: DatasetRepo) -> list[Row]:
    """Each row carries its own, so that a run can be scored again without these files."""
    files = {_odinw_location(row)[:2] for row in rows}
    named = os.environ.get("GLIP_ROOT", "").strip()
    root = Path(os.path.expanduser(named)) if named else repo.folder / "GLIP"  # noqa: PTH111, ASYNC240
    if not named:
        try:
            await repo.extract(
                "GLIP.zip", wanted=[_glip_config_path(root, domain) for domain, _ in files]
            )
            await repo.extract("GLIP.zip", wanted=[_coco_file(root, *file) for file in files])
        except UnavailableError as error:
            notice = f"Using the table's own rounded boxes, for want of GLIP's ({error})"
            repo.report(ProgressUpdated(notice, finished=True))
            return list(rows)
    notes = await asyncio.to_thread(
        lambda: {f: _annotations_by_image(_coco_file(root, *f)) for f in files}
    )

    def annotated(row: Row) -> Row:
        domain, split, image = _odinw_location(row)
        cell = orjson.dumps(notes[domain, split][image]).decode()
        return replace(row, cells=row.cells | {ANNOTATIONS_COLUMN: cell})

    return [annotated(row) for row in rows]


def _odinw_location(row: Row) -> tuple[str, str, str]:
    rest, _, image = row.id.rpartition("_")
    domain, _, split = rest.rpartition("_")
    return row.text("domain") or domain, row.text("split") or split, image


def _glip_config_path(root: Path, domain: str) -> Path:
    return safe_join(root / "configs" / "odinw_13", f"{domain}.yaml")


def _coco_file(root: Path, domain: str, split: str) -> Path:
    path = _glip_config_path(root, domain)
    try:
        config = yaml.load(read_text(path), yaml.BaseLoader)  # all text, whatever its tags
        return safe_join(root / "DATASET", config["DATASETS"]["REGISTER"][split]["ann_file"])
    except (yaml.YAMLError, LookupError, TypeError, AttributeError):
        raise InputError(f"{path}: it has no DATASETS.REGISTER.{split}.ann_file") from None


def _annotations_by_image(path: Path) -> dict[str, list[Json]]:
    with open_input_file(path) as file:
        data = file.read()
    notes = defaultdict(list)
    try:
        for note in orjson.loads(data)["annotations"]:
            _, _, width, height = box = note["bbox"]
            if (area := note.get("area", width * height)) > 0 and width > 0 and height > 0:
                own = {"category_id": note["category_id"], "iscrowd": note.get("iscrowd", 0)}
                notes[str(note["image_id"])].append(own | {"bbox": box, "area": area})
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{path}: this is not a whole COCO annotation file") from None
    return notes


DATASET_REPO = "uclanlp/OpenVLHarness-Evaluation-Datasets"


async def load_visual_rows(
    name: str, entry: VisualEntry, resources: BenchmarkResources
) -> list[Row]:
    images = resources.folder / "images" / (entry.folder or name)
    if entry.built_from:
        return await _load_or_build(name, entry.built_from, images, resources)
    repo = DatasetRepo(DATASET_REPO, resources.folder, resources.report)
    rows = await asyncio.to_thread(
        dataset.read_tsv_rows, await repo.fetch_file(f"{name}.tsv"), images
    )
    if entry.folder and (wanted := _all_image_files(rows)):
        await repo.extract(f"images/{entry.folder}.zip", wanted=wanted)
    if entry.encrypted:
        return [dataset.decrypt_row(row, entry.encrypted) for row in rows]
    return await attach_coco_annotations(rows, repo) if entry.labelled else rows


async def _load_or_build(
    name: str, source: str, images: Path, resources: BenchmarkResources
) -> list[Row]:
    """The table is written last, so one that exists is whole."""
    table = resources.folder / f"{name}.tsv"

    def whole() -> list[Row]:
        rows = dataset.read_tsv_rows(table, images) if table.is_file() else []
        return rows if all(path.is_file() for path in _all_image_files(rows)) else []

    if rows := await asyncio.to_thread(whole):
        return rows
    with explain_disk_errors(resources.folder):
        async with async_file_lock(work_file(resources.folder, name, "building")):
            if not await asyncio.to_thread(whole):
                repo = DatasetRepo(source, resources.folder / "sources" / name, resources.report)
                cells = await DATASET_BUILDERS[source](repo, images)
                write_atomically(table, to_tsv(cells, source), private=False)
    return await asyncio.to_thread(dataset.read_tsv_rows, table, images)


def _all_image_files(rows: list[Row]) -> set[Path]:
    return {path for row in rows for path in dataset.image_files(row)}
