"""The web UI's routes for extractions: starting them, correcting their cells and saving them."""

from __future__ import annotations

import asyncio
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web
from pydantic import BaseModel, Field

from openvlharness.config.flags import solver_flags
from openvlharness.config.validation import validate_as
from openvlharness.services.access import HttpError
from openvlharness.services.chats.store import HistoryStore
from openvlharness.services.chats.stored_table import EXTRACTION, StoredTable
from openvlharness.services.serving import json_response, read_json, to_http_error
from openvlharness.services.ui.run_routes import PAGE_SIZE, download_response, query_int
from openvlharness.services.ui.solvers import SolverChoice, SolverFactory

TABLE_ROWS = 25
CONTENT_TYPES = {
    "csv": "text/csv",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
}


class ExtractRequest(BaseModel):
    """The body of a request to start an extraction."""

    fields: str
    uploads: list[str] = Field(min_length=1)
    choice: SolverChoice


class CorrectionRequest(BaseModel):
    """The body of a request to confirm or change one cell."""

    row: int = Field(ge=0, lt=2**31)
    field: str
    text: str = Field(max_length=10_000)


@dataclass
class TableRoutes:
    """The web UI's HTTP routes under `/api/tables`."""

    solvers: SolverFactory
    store: HistoryStore
    work_dir: Path
    _tasks: dict[str, asyncio.Task[str]] = field(default_factory=dict)
    """Each extraction that was started. It ends with why it stopped, or with nothing."""

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/tables", self._list),
            web.post("/api/tables", self._create),
            web.get("/api/tables/{id}", self._page),
            web.get("/api/tables/{id}/table.{format:csv|xlsx}", self._download),
            web.post("/api/tables/{id}/resume", self._resume),
            web.post("/api/tables/{id}/stop", self._stop),
            web.post("/api/tables/{id}/delete", self._delete),
            web.post("/api/tables/{id}/cells", self._correct),
            web.post("/api/tables/{id}/dataset", self._save_dataset),
        ]

    async def close(self, _: web.Application) -> None:
        for id in list(self._tasks):
            await self._cancel(id)

    async def _list(self, request: web.Request) -> web.Response:
        query = "SELECT id, title, updated FROM items WHERE kind = ? ORDER BY updated DESC LIMIT ?"
        limit = query_int(request, "limit", PAGE_SIZE)
        rows = self.store.execute(query, EXTRACTION, limit + 1)
        return json_response({"tables": [*map(dict, rows[:limit])], "more": len(rows) > limit})

    async def _create(self, request: web.Request) -> web.Response:
        body = validate_as(ExtractRequest, await read_json(request))
        await asyncio.to_thread(self.solvers.get, body.choice)  # a wrong choice is refused now
        files = [self.store.file(id) for id in body.uploads]
        for file in (file for file in files if file.is_recording):
            raise HttpError(400, f"{file.name} is a recording; extraction reads images and PDFs")
        table = StoredTable.create(self.store, body.fields, files, body.choice.model_dump())
        self._start(table)
        return json_response({"table": table.id})

    def _start(self, table: StoredTable) -> None:
        async def run() -> str:
            try:
                await table.run(await asyncio.to_thread(self.solvers.get, _choice(table)))
            except Exception as error:
                return str(to_http_error(error))
            return ""

        if table.id not in self._tasks or self._tasks[table.id].done():
            self._tasks[table.id] = asyncio.create_task(run())

    async def _page(self, request: web.Request) -> web.Response:
        table, first = self._table(request), TABLE_ROWS * max(0, query_int(request, "page") - 1)
        task = self._tasks.get(table.id)
        state = {"running": bool(task and not task.done())}  # first: it ends after its last row
        error = task.result() if task and task.done() else ""
        page = await asyncio.to_thread(table.page, first, TABLE_ROWS)
        return json_response(
            page | state | {"error": error, "first": first, "per_page": TABLE_ROWS}
        )

    async def _download(self, request: web.Request) -> web.Response:
        kind = request.match_info["format"]
        data = await asyncio.to_thread(self._table(request).export, f".{kind}")
        return download_response(data, f"table.{kind}", CONTENT_TYPES[kind])

    async def _resume(self, request: web.Request) -> web.Response:
        self._start(self._table(request))
        return json_response({})

    async def _stop(self, request: web.Request) -> web.Response:
        await self._cancel(self._table(request).id)
        return json_response({})

    async def _delete(self, request: web.Request) -> web.Response:
        await self._cancel(id := self._table(request).id)
        await asyncio.to_thread(self.store.delete, id)
        return json_response({})

    async def _correct(self, request: web.Request) -> web.Response:
        cell = validate_as(CorrectionRequest, await read_json(request))
        self._table(request).correct(cell.row, cell.field, cell.text)
        return json_response({})

    async def _save_dataset(self, request: web.Request) -> web.Response:
        table = self._table(request)
        folder = self.work_dir / "datasets" / f"extraction-{table.id}"
        path, rows = await asyncio.to_thread(table.save_dataset, folder)
        flags = solver_flags(self.solvers.source, self.solvers.options(_choice(table)))
        shared = [str(path), "--fields", table.settings["fields"], *flags]
        search = "--method", "gepa", "--out", str(self.work_dir / f"job-{table.id}")
        commands = ["ovl", "eval", "--data"], ["ovl", "optimize", "run", *search, "--dataset"]
        return json_response(
            {"rows": rows, "commands": [shlex.join([*start, *shared]) for start in commands]}
        )

    async def _cancel(self, id: str) -> None:
        if task := self._tasks.pop(id, None):
            task.cancel()
            await asyncio.wait([task])

    def _table(self, request: web.Request) -> StoredTable:
        return StoredTable(self.store, request.match_info["id"])


def _choice(table: StoredTable) -> SolverChoice:
    return SolverChoice(**table.settings["choice"])
