"""The work folder as the page may see it: its runs, and nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from pydantic import ValidationError

from openvlharness.base.errors import InputError
from openvlharness.base.text import Json
from openvlharness.evaluation.runs import Run, find_runs, is_run
from openvlharness.evaluation.store import Store
from openvlharness.evaluation.summary import FILE, Summary
from openvlharness.services.intake import Refusal
from openvlharness.services.ui.rows import Rows

OPEN_DATA_SETS = 8
LISTED = (
    *("benchmark", "model", "solver", "state", "stopped", "rows", "done", "metric", "score"),
    *("row_mean", "interval", "failures", "cost", "tokens", "seconds", "tag", "created", "at"),
    "error",
)


class Shelf:
    """A data set within a run is named by `at`, its folder's path from `root`. It blocks."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        self._rows = lru_cache(OPEN_DATA_SETS)(lambda folder, _: Rows(Store(folder)))

    def listing(self) -> Iterator[Json]:
        for run in find_runs(self.root):
            for folder in run.datasets():
                with suppress(InputError, Refusal):
                    about = self.about(self.name_of(folder))
                    yield {name: about[name] for name in LISTED}

    def name_of(self, folder: Path) -> str:
        return folder.relative_to(self.root).as_posix()

    def inside(self, at: str, *patterns: str) -> Path:
        """The folder, if it is in the work folder and no file that `patterns` match is a link.

        A run may come from someone else, with links to any file of ours.
        """
        with suppress(OSError, ValueError, RuntimeError):
            folder = (self.root / at).resolve()
            links = (file.is_symlink() for pattern in patterns for file in folder.glob(pattern))
            if folder.is_relative_to(self.root) and folder.is_dir() and not any(links):
                return folder
        raise self.missing(at)

    def missing(self, at: str) -> Refusal:
        return Refusal(404, f"there is no run at '{at}' in {self.root}")

    def folder(self, at: str) -> Path:
        if not Store.is_in(folder := self.inside(at, FILE, "store", "store/*")):
            raise self.missing(at)
        return folder

    def rows(self, at: str) -> Rows:
        folder = self.folder(at)
        made = (folder / "store" / "ids.json").stat().st_mtime_ns  # a folder may be used again
        return self._rows(folder, made)

    def about(self, at: str) -> Json:
        """Its summary, with what only the run knows."""
        folder = self.folder(at)
        home = next(filter(is_run, folder.parents[:2]), None)
        run = Run(home) if home else None
        is_live = run is not None and run.is_live  # first: the run writes its summary, then ends
        try:
            summary = Summary.read(folder)
        except (InputError, ValidationError):
            summary = Summary.blank(Store(folder))
        if summary.state == "running" and not is_live:
            summary.state, summary.stopped = "stopped", "its process ended without finishing"
        manifest = run.manifest if run else {}
        settings = manifest.get("config_snapshot_redacted", {}).get("agent", {})
        return summary.as_json() | {
            "at": at,
            "folder": str(folder),
            "tokens": summary.tokens,
            "created": manifest.get("created_at_utc"),
            "tag": settings.get("evaluation", {}).get("run_tag"),
        }
