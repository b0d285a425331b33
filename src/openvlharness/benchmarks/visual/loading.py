"""Downloading or building a visual benchmark's rows, and attaching ODinW's COCO annotations."""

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
from openvlharness.benchmarks.visual import dataset, documents
from openvlharness.benchmarks.visual.dataset import VisualEntry
from openvlharness.benchmarks.visual.detection import ANNOTATIONS_COLUMN
from openvlharness.benchmarks.visual.documents import source_rows
from openvlharness.hub.datasets import DatasetRepo
from openvlharness.hub.files import ProgressMeter, explain_disk_errors, safe_join, work_file
from openvlharness.media.decode import open_image_file
from openvlharness.trajectory.events import ProgressUpdated

INTEGER_INSTRUCTION = "Reply with a single integer."
# Many of the hosts refuse anything that does not look like a browser.
BROWSER_USER_AGENT = "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0"
MAX_CONCURRENT_DOWNLOADS = 16
# If more hosts than this do not respond at all, assume that the local network is down.
MAX_UNREACHABLE_FRACTION, MIN_UNREACHABLE_LIMIT = 0.2, 5

DATASET_REPO = "uclanlp/OpenVLHarness-Evaluation-Datasets"


async def load_visual_rows(
    name: str, entry: VisualEntry, resources: BenchmarkResources
) -> list[Row]:
    """Load a visual benchmark's rows, first downloading or building its table and images."""
    images = resources.folder / "images" / (entry.folder or name)
    if entry.built_from:
        return await _load_or_build(name, entry.built_from, images, resources)
    repo = DatasetRepo(DATASET_REPO, resources.folder, resources.report)
    table = await repo.fetch_file(f"{name}.tsv")
    rows = await asyncio.to_thread(dataset.read_tsv_rows, table, images)
    if entry.folder and (wanted := _all_image_files(rows)):
        await repo.extract(f"images/{entry.folder}.zip", wanted=wanted)
    if entry.encrypted:
        return [dataset.decrypt_row(row, entry.encrypted) for row in rows]
    return await attach_coco_annotations(rows, repo) if entry.labelled else rows


async def _load_or_build(
    name: str, source: str, images: Path, resources: BenchmarkResources
) -> list[Row]:
    """Load a locally built table, building it from its source dataset if any part is missing.

    The table is written after the images, so an interrupted build leaves no table.
    """
    table = resources.folder / f"{name}.tsv"

    def complete_rows() -> list[Row]:
        rows = dataset.read_tsv_rows(table, images) if table.is_file() else []
        return rows if all(path.is_file() for path in _all_image_files(rows)) else []

    if rows := await asyncio.to_thread(complete_rows):
        return rows
    with explain_disk_errors(resources.folder):
        async with async_file_lock(work_file(resources.folder, name, "building")):
            if not await asyncio.to_thread(complete_rows):
                repo = DatasetRepo(source, resources.folder / "sources" / name, resources.report)
                cells = await DATASET_BUILDERS[source](repo, images)
                write_atomically(table, _to_tsv(cells, source), private=False)
    return await asyncio.to_thread(dataset.read_tsv_rows, table, images)


def _all_image_files(rows: list[Row]) -> set[Path]:
    return {path for row in rows for path in dataset.image_files(row)}


async def build_countqa(repo: DatasetRepo, images: Path) -> list[Json]:
    """Build CountQA's table, with a row for each question about each image, and save the images."""
    files = await repo.fetch_matching("*test*.parquet")

    def rows() -> Iterator[Json]:
        for number, source in enumerate(source_rows(files, "image", "questions", "answers")):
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
    """Build PixmoCount's table by downloading each image from its original site.

    Rows whose image is no longer online are left out.
    """
    files, report = await repo.fetch_matching("*validation*.parquet"), repo.report
    required_columns = ("image_url", "image_sha256", "label", "count")
    sources = await asyncio.to_thread(lambda: list(source_rows(files, *required_columns)))
    names = [f"{source.text('image_sha256')}.jpg" for source in sources]
    semaphore, unreachable = asyncio.Semaphore(MAX_CONCURRENT_DOWNLOADS), []

    async def download(source: Row, name: str) -> bool:
        async with semaphore:
            try:
                await _download_image(source.text("image_url"), safe_join(images, name))
            except DownloadError as error:
                unreachable.extend([error] if error.status is None else [])
                return False
            except MediaError:
                return False
            finally:
                meter.add(1)
        return True

    with ProgressMeter("Downloading PixmoCount's images", len(sources), report) as meter:
        downloaded = await asyncio.gather(*map(download, sources, names))
    max_unreachable = max(MIN_UNREACHABLE_LIMIT, MAX_UNREACHABLE_FRACTION * len(downloaded))
    if not any(downloaded) or len(unreachable) > max_unreachable:
        raise UnavailableError(
            f"only {sum(downloaded)} of PixmoCount's {len(downloaded)} images could be downloaded"
            f"{f' ({unreachable[0]})' if unreachable else ''}; check the network and run this again"
        )
    if missing := downloaded.count(False):
        notice = f"Left out {pluralize(missing, 'row')} whose image is no longer online"
        report(ProgressUpdated(notice, finished=True))
    return [
        {
            "index": number,
            "image_path": names[number],
            "question": f"How many {source.text('label')} are there in the image? If the same one "
            f"appears more than once, count every appearance. {INTEGER_INSTRUCTION}",
            "answer": source.cell("count"),
        }
        for number, source in enumerate(sources)
        if downloaded[number]
    ]


DATASET_BUILDERS = {
    "Jayant-Sravan/CountQA": build_countqa,
    "allenai/pixmo-count": build_pixmo_count,
    "HuggingFaceM4/ChartQA": documents.build_chartqa,
    "lmms-lab/DocVQA": documents.build_docvqa,
    "yubo2333/MMLongBench-Doc": documents.build_mmlongbench,
}


def _to_tsv(rows: Sequence[Json], source: str) -> bytes:
    if not rows:
        raise InputError(f"the dataset {source} has no rows")
    writer = csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n")
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(json.dumps(v) if isinstance(v, list) else v for v in row.values())
    return text.getvalue().encode()


async def _download_image(url: str, path: Path) -> None:
    """Download an image unless it exists, retrying once after a network or server error."""
    if path.is_file():  # noqa: ASYNC240
        return
    try:
        response = await fetch(url, user_agent=BROWSER_USER_AGENT)
    except DownloadError as error:
        if error.status is not None and error.status < 500:
            raise
        response = await fetch(url, user_agent=BROWSER_USER_AGENT)

    def save() -> None:
        with open_image_file(response.body, url):  # a host may send a web page in its place
            pass
        write_atomically(path, response.body, private=False)

    await asyncio.to_thread(save)


async def attach_coco_annotations(rows: Sequence[Row], repo: DatasetRepo) -> list[Row]:
    """Add each ODinW row's exact ground-truth boxes from GLIP's COCO files.

    The boxes are stored in the row, so that a run can be rescored without those files.
    """
    files = {_odinw_location(row)[:2] for row in rows}
    configured = os.environ.get("GLIP_ROOT", "").strip()
    root = Path(os.path.expanduser(configured)) if configured else repo.folder / "GLIP"  # noqa: PTH111, ASYNC240
    if not configured:
        try:
            configs = [_glip_config_path(root, domain) for domain, _ in files]
            await repo.extract("GLIP.zip", wanted=configs)
            await repo.extract("GLIP.zip", wanted=[_coco_file(root, *file) for file in files])
        except UnavailableError as error:
            notice = f"Using the table's own rounded boxes, since GLIP's are unavailable ({error})"
            repo.report(ProgressUpdated(notice, finished=True))
            return list(rows)
    annotations = await asyncio.to_thread(
        lambda: {f: _annotations_by_image(_coco_file(root, *f)) for f in files}
    )

    def annotated(row: Row) -> Row:
        domain, split, image = _odinw_location(row)
        cell = orjson.dumps(annotations[domain, split][image]).decode()
        return replace(row, cells=row.cells | {ANNOTATIONS_COLUMN: cell})

    return [annotated(row) for row in rows]


def _odinw_location(row: Row) -> tuple[str, str, str]:
    """An ODinW row's domain, split and image id."""
    rest, _, image = row.id.rpartition("_")
    domain, _, split = rest.rpartition("_")
    return row.text("domain") or domain, row.text("split") or split, image


def _glip_config_path(root: Path, domain: str) -> Path:
    return safe_join(root / "configs" / "odinw_13", f"{domain}.yaml")


def _coco_file(root: Path, domain: str, split: str) -> Path:
    """The COCO annotation file that GLIP's configuration names for a domain and split."""
    path = _glip_config_path(root, domain)
    try:
        config = yaml.load(read_text(path), yaml.BaseLoader)  # all text, whatever its tags
        return safe_join(root / "DATASET", config["DATASETS"]["REGISTER"][split]["ann_file"])
    except (yaml.YAMLError, LookupError, TypeError, AttributeError):
        raise InputError(f"{path}: it has no DATASETS.REGISTER.{split}.ann_file") from None


def _annotations_by_image(path: Path) -> dict[str, list[Json]]:
    """Read a COCO annotation file into lists of non-empty boxes by image id."""
    with open_input_file(path) as file:
        data = file.read()
    annotations = defaultdict(list)
    try:
        for annotation in orjson.loads(data)["annotations"]:
            _, _, width, height = box = annotation["bbox"]
            if (area := annotation.get("area", width * height)) > 0 and width > 0 and height > 0:
                category, is_crowd = annotation["category_id"], annotation.get("iscrowd", 0)
                fields = {"category_id": category, "iscrowd": is_crowd, "bbox": box, "area": area}
                annotations[str(annotation["image_id"])].append(fields)
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{path}: this is not a complete COCO annotation file") from None
    return annotations
