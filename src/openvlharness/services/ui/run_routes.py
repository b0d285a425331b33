"""The web UI's routes for runs, rows, comparisons and optimizer jobs."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from openvlharness.base.errors import MAX_FILE_BYTES
from openvlharness.base.files import read_bytes
from openvlharness.base.text import Json
from openvlharness.evaluation.compare import compare_runs
from openvlharness.evaluation.damage import DamageError, reading
from openvlharness.evaluation.store import RowKey, RowResult
from openvlharness.media.decode import decode_image
from openvlharness.media.image import Image
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.optimizers.folder import JobFolder
from openvlharness.optimizers.report import find_jobs, job_report
from openvlharness.services.access import HttpError
from openvlharness.services.serving import json_response
from openvlharness.services.ui.run_index import RowIndex, RunIndex, RunRowFilter
from openvlharness.trajectory.events import Trajectory
from openvlharness.trajectory.report import (
    MAX_REPORT_IMAGE_SIDE,
    encode_webp,
    find_image_file,
    render_report,
    restore_images,
)

IMAGE_SIZES = {"small": 320, "usual": MAX_REPORT_IMAGE_SIDE, "large": 4096}
PAGE_SIZE = 50
PREVIEW_ROWS = 4 * PAGE_SIZE
NEARBY_JOBS = ("*/job.json", "jobs/*/job.json")
JOB_LIST_KEYS = ("method", "cell", "optimizer_seed", "verdict")


def query_int(request: web.Request, name: str, default: int = 0) -> int:
    text = request.query.get(name, "")
    if text and not (text.isascii() and text.isdigit() and len(text) < 12):
        raise HttpError(400, f"{name} must be a whole number")
    return int(text) if text else default


def threaded_json_handler(read: Callable[[web.Request], Json]) -> Handler:
    """Make a request handler that runs the blocking `read` in a thread and responds with JSON."""

    async def handler(request: web.Request) -> web.Response:
        return await asyncio.to_thread(lambda: json_response(read(request)))

    return handler


async def image_response(request: web.Request, image: Image) -> web.Response:
    """Respond with an image as WebP. It may be cached, since its id is a hash of its content."""
    side = IMAGE_SIZES.get(request.query.get("size", ""), MAX_REPORT_IMAGE_SIDE)
    return web.Response(
        body=await asyncio.to_thread(encode_webp, image, side),
        content_type="image/webp",
        headers={"Cache-Control": "private, max-age=86400"},
    )


async def report_response(trajectory: Trajectory) -> web.Response:
    page = await asyncio.to_thread(render_report, trajectory)
    return download_response(page.encode(), "report.html", "text/html")


def download_response(body: bytes, name: str, content_type: str) -> web.Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return web.Response(body=body, content_type=content_type, headers=headers)


@dataclass(frozen=True)
class RunRoutes:
    """The web UI's HTTP routes for evaluation runs, their rows, and comparisons."""

    index: RunIndex
    cache: PixelCache

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/runs", threaded_json_handler(self._runs)),
            web.get("/api/run", threaded_json_handler(self._run)),
            web.get("/api/row", threaded_json_handler(self._row)),
            web.get("/api/comparison", threaded_json_handler(self._comparison)),
            web.get("/api/changed", threaded_json_handler(self._changed_rows)),
            web.get("/api/row/pictures/{image}", self._serve_image),
            web.get("/api/row/report", self._report),
        ]

    def _runs(self, _: web.Request) -> Json:
        return {"folder": str(self.index.root), "runs": self.index.list_runs()}

    def _run(self, request: web.Request) -> Json:
        """One page of a run's rows. With `glance`, only a few more are indexed, so it is quick."""
        at = _at(request)
        description = self.index.describe(at, checked="glance" not in request.query)
        rows = self.index.row_index(at)
        is_whole = rows.refresh(PREVIEW_ROWS if "glance" in request.query else None)
        keys, counts = rows.filter(_parse_filter(request))
        last_page = max(0, len(keys) - 1) // PAGE_SIZE
        first = PAGE_SIZE * min(max(1, query_int(request, "page")) - 1, last_page)
        return {
            "about": description,
            "whole": is_whole and "glance" not in request.query,
            "counts": counts,
            "matching": len(keys),
            "first": first,
            "per_page": PAGE_SIZE,
            "rows": [rows.row_summary(key) for key in keys[first : first + PAGE_SIZE]],
            **rows.facets(),
        }

    def _row(self, request: web.Request) -> Json:
        """One row with its trajectory, and its neighbours among the rows that match the filter."""
        rows, result = self._find_row(request)
        trajectory, verdict = self._trajectory(request), rows.verdict(result.key)
        keys, _ = rows.filter(_parse_filter(request))
        index = keys.index(result.key) if result.key in keys else None

        def neighbour(step: int) -> Json | None:
            exists = index is not None and 0 <= index + step < len(keys)
            return keys[(index or 0) + step]._asdict() if exists else None

        names = ("id", "repeat", "status", "question", "prediction", "error", "gold", "labels")
        return {
            "about": self.index.describe(_at(request)),
            "row": {name: getattr(result, name) for name in (*names, "seconds")},
            "outcome": rows.outcome(result.key),
            "grade": verdict and verdict.grade,
            "events": list(trajectory),
            "pictures": list(trajectory.images),
            "index": index,
            "matching": len(keys),
            "per_page": PAGE_SIZE,
            "previous": neighbour(-1),
            "next": neighbour(1),
        }

    def _comparison(self, request: web.Request) -> Json:
        names = request.query.getall("at", [])
        (comparison,) = compare_runs([self.index.dataset_folder(at) for at in names])
        return {"comparison": comparison}

    def _changed_rows(self, request: web.Request) -> Json:
        """Some rows in two runs. Of repeats, the winner's best and the loser's worst are given."""
        tables = [self.index.row_index(at) for at in request.query.getall("at", [])[:2]]
        for rows in tables:
            rows.refresh()
        winner, ids = int("won" in request.query), request.query.getall("id", [])
        return {
            "rows": [
                [rows.repeat_summary(id, side == winner) for side, rows in enumerate(tables)]
                for id in ids
            ]
        }

    async def _serve_image(self, request: web.Request) -> web.Response:
        return await image_response(request, await asyncio.to_thread(self._load_image, request))

    async def _report(self, request: web.Request) -> web.Response:
        return await report_response(await asyncio.to_thread(self._trajectory, request))

    def _load_image(self, request: web.Request) -> Image:
        """Load a row's image from its file, or rebuild a crop from the row's trajectory."""
        id = request.match_info["image"]
        image_folder = self.index.dataset_folder(_at(request)) / "store" / "pictures"
        if file := find_image_file(image_folder, id):
            return decode_image(file.read_bytes(), file.name, self.cache)
        if "id" in request.query and (image := self._trajectory(request).images.get(id)):
            return image
        raise HttpError(404, "the run did not save this image")

    def _find_row(self, request: web.Request) -> tuple[RowIndex, RowResult]:
        rows = self.index.row_index(_at(request))
        rows.refresh()
        key = RowKey(request.query.get("id", ""), query_int(request, "repeat"))
        if (result := rows.result(key)) is None:
            raise HttpError(404, f"this run has no finished row '{key.id}'")
        return rows, result

    def _trajectory(self, request: web.Request) -> Trajectory:
        rows, result = self._find_row(request)
        trajectory = rows.store.trajectory(result)
        restore_images(trajectory, rows.store.image_folder, self.cache)
        return trajectory


def _at(request: web.Request) -> str:
    """The folder that a request is about, relative to the work directory."""
    return request.query.get("at", "")


def _parse_filter(request: web.Request) -> RunRowFilter:
    return RunRowFilter(*(request.query.get(field.name, "") for field in fields(RunRowFilter)))


@dataclass(frozen=True)
class JobRoutes:
    """The web UI's HTTP routes for optimizer jobs."""

    index: RunIndex
    home: Path
    """The directory that the server was started in."""

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/jobs", threaded_json_handler(self._jobs)),
            web.get("/api/job", threaded_json_handler(self._job)),
            web.get("/api/job/prompts", self._prompts),
        ]

    def _jobs(self, _: web.Request) -> Json:
        jobs = []
        for at in self._find():
            try:
                with reading("a file of the job"):
                    report = job_report(self._folder(at).path)
                jobs.append({"at": at} | {name: report[name] for name in JOB_LIST_KEYS})
            except DamageError as error:
                jobs.append({"at": at, "damage": str(error)})
            except HttpError:
                continue
        return {"jobs": jobs}

    def _find(self) -> list[str]:
        """Name the jobs in the work directory, and those that `--out` put beside it."""
        beside = (path.parent for pattern in NEARBY_JOBS for path in self.home.glob(pattern))
        names = [*map(self.index.relative_name, find_jobs(self.index.root))]
        nearby = (path for path in beside if not path.resolve().is_relative_to(self.index.root))
        return names + sorted(f"./{path.relative_to(self.home).as_posix()}" for path in nearby)

    def _job(self, request: web.Request) -> Json:
        folder = self._folder(_at(request))
        with reading("a file of the job"):
            return {"job": job_report(folder.path), "has_prompts": folder.prompts_file.is_file()}

    async def _prompts(self, request: web.Request) -> web.Response:
        def read() -> bytes:
            return read_bytes(self._folder(_at(request)).prompts_file, MAX_FILE_BYTES)

        return download_response(await asyncio.to_thread(read), "prompts.yaml", "application/yaml")

    def _folder(self, at: str) -> JobFolder:
        index = RunIndex(self.home) if at.startswith("./") else self.index
        folder = JobFolder(index.safe_folder(at, "*", "optimization/*", "optimization/*/*"))
        if not folder.file("job").is_file():
            raise self.index.not_found_error(at)
        return folder
