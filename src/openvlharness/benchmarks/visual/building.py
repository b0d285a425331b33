"""The two counting sets whose tables are built here, from other data sets on the Hub."""

from __future__ import annotations

import asyncio
import csv
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from openvlharness.base.download import DownloadError, fetch
from openvlharness.base.errors import InputError, MediaError, UnavailableError
from openvlharness.base.files import write_atomically
from openvlharness.base.text import Json, counted
from openvlharness.benchmarks.hub import Repo
from openvlharness.benchmarks.hub.disk import inside
from openvlharness.benchmarks.hub.meter import Meter
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables.cells import list_cell
from openvlharness.benchmarks.tables.reader import read_table
from openvlharness.media.decode import opened
from openvlharness.trajectory.events import Progress

ONE_INTEGER = "Reply with a single integer."
# Many of the hosts refuse anything that does not look like a browser.
BROWSER = "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0"
AT_ONCE = 16
# More hosts than this that give no answer at all mean that our own network is down.
SILENT_SHARE, SILENT_AT_LEAST = 0.2, 5


async def count_qa(repo: Repo, images: Path) -> list[Json]:
    """A row for each question of each photo."""
    files = await repo.files("*test*.parquet")

    def rows() -> Iterator[Json]:
        for number, source in enumerate(_source_rows(files, "image", "questions", "answers")):
            name, image = f"{number:04d}.jpg", source.cell("image")
            if isinstance(data := image.get("bytes") if isinstance(image, dict) else image, bytes):
                write_atomically(images / name, data, private=False)
            questions, answers = (list_cell(source.cell(c)) for c in ("questions", "answers"))
            for k, (question, answer) in enumerate(zip(questions, answers, strict=False)):
                yield {
                    "index": f"countqa_{number:04d}_q{k}",
                    "image_path": name,
                    "question": f"{question.strip()} {ONE_INTEGER}",
                    "answer": answer,
                    **{c: source.cell(c) for c in ("objects", "categories", "is_focused")},
                }

    return await asyncio.to_thread(lambda: list(rows()))


async def pixmo_count(repo: Repo, images: Path) -> list[Json]:
    """Its photos stay on their owners' sites, and a row whose photo has gone is left out."""
    files, report = await repo.files("*validation*.parquet"), repo.resources.report
    needs = ("image_url", "image_sha256", "label", "count")
    sources = await asyncio.to_thread(lambda: list(_source_rows(files, *needs)))
    names = [f"{source.text('image_sha256')}.jpg" for source in sources]
    turns, silent = asyncio.Semaphore(AT_ONCE), []

    async def obtained(source: Row, name: str) -> bool:
        async with turns:
            try:
                await _save_photo(source.text("image_url"), inside(images, name))
            except DownloadError as error:
                silent.extend([error] if error.status is None else [])
                return False
            except MediaError:
                return False
            finally:
                meter.add(1)
        return True

    with Meter("Downloading PixmoCount's photos", len(sources), report) as meter:
        have = await asyncio.gather(*map(obtained, sources, names))
    if not any(have) or len(silent) > max(SILENT_AT_LEAST, SILENT_SHARE * len(have)):
        raise UnavailableError(
            f"only {sum(have)} of PixmoCount's {len(have)} photos could be downloaded"
            f"{f' ({silent[0]})' if silent else ''}; check the network and run this again"
        )
    if gone := have.count(False):
        report(Progress(f"Left out {counted(gone, 'row')} whose photo has gone", finished=True))
    return [
        {
            "index": number,
            "image_path": names[number],
            "question": f"How many {source.text('label')} are there in the image? If the same one "
            f"appears more than once, count every appearance. {ONE_INTEGER}",
            "answer": source.cell("count"),
        }
        for number, source in enumerate(sources)
        if have[number]
    ]


BUILDERS = {"Jayant-Sravan/CountQA": count_qa, "allenai/pixmo-count": pixmo_count}


def as_tsv(rows: Sequence[Json], source: str) -> bytes:
    if not rows:
        raise InputError(f"the data set {source} has no rows")
    writer = csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n")
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(json.dumps(v) if isinstance(v, list) else v for v in row.values())
    return text.getvalue().encode()


def _source_rows(files: Sequence[Path], *needs: str) -> Iterator[Row]:
    return (row for file in files for row in read_table(file, needs=needs))


async def _save_photo(url: str, path: Path) -> None:
    if path.is_file():  # noqa: ASYNC240
        return
    try:
        got = await fetch(url, user_agent=BROWSER)
    except DownloadError as error:
        if error.status is not None and error.status < 500:
            raise
        got = await fetch(url, user_agent=BROWSER)

    def save() -> None:
        with opened(got.body, url):  # a host may send a web page in its place
            pass
        write_atomically(path, got.body, private=False)

    await asyncio.to_thread(save)
