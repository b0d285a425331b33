"""Read-only indexes of the runs in a work directory and of their rows, including live runs."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Literal

from openvlharness.base.files import Journal, LineSpan
from openvlharness.base.text import Json, one_line, parse_json
from openvlharness.evaluation.compare import describe_differences
from openvlharness.evaluation.damage import DamageError, check_dataset, file_stamps, reading
from openvlharness.evaluation.run_folder import (
    CONFIG_SNAPSHOT_FILE,
    MANIFEST_FILE,
    RunFolder,
    enclosing_run,
    find_folders_with,
    is_locked,
)
from openvlharness.evaluation.store import ResultStore, RowKey, RowResult, RowVerdict, is_failure
from openvlharness.evaluation.summary import SUMMARY_FILE, Summary
from openvlharness.services.access import HttpError

RowOutcome = Literal["right", "partial", "wrong", "failed", "unscored"]
NO_TOOL = "none"
MAX_LABEL_VALUES = 200  # a column with more holds ids, not categories
MAX_EXCERPT_CHARS = 240
MAX_OPEN_DATASETS = 8
MAX_CHECKED_DATASETS = 4096
RUN_LIST_KEYS = (
    *("benchmark", "model", "solver", "state", "stopped", "rows", "done", "metric", "score"),
    *("row_mean", "interval", "failures", "cost", "tokens", "seconds", "tag", "created", "at"),
    *("error", "source", "identity"),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class _IndexedRow:
    """A result row's location in the journal file, and the fields that filters test."""

    span: LineSpan
    failed: bool
    labels: Mapping[str, str]
    tools: tuple[str, ...]
    search_text: str


@dataclass(frozen=True)
class RunRowFilter:
    """The conditions by which the web UI filters a run's rows. An empty field matches every row."""

    outcome: str = ""
    label: str = ""
    """A category, as "column=value"."""
    tool: str = ""
    text: str = ""


class RowIndex:
    """An in-memory index of one dataset's result rows, for filtering and paging in the web UI.

    It holds only what filters need, and reads a whole row from disk on demand. Its methods block.
    """

    def __init__(self, store: ResultStore) -> None:
        self.store = store
        self._positions = {id: position for position, id in enumerate(store.ids())}
        self._rows: dict[RowKey, _IndexedRow] = {}
        self._grades: dict[RowKey, tuple[LineSpan, float | None]] = {}
        self._offsets: dict[Journal, int] = {store.rows: 0, store.grades: 0}
        self._lock = threading.Lock()

    def refresh(self, max_rows: int | None = None) -> bool:
        """Index up to `max_rows` newly written rows, and return whether none are left."""
        with self._lock:
            count = 0
            for span, line in self._new_lines(self.store.rows, max_rows):
                count += 1
                texts = (line.get(name) or "" for name in ("id", "question", "prediction", "gold"))
                self._rows[RowKey(line["id"], line["repeat"])] = _IndexedRow(
                    span=span,
                    failed=is_failure(line["status"], line.get("basis")),
                    labels=line.get("labels", {}),
                    tools=tuple(line.get("tools") or [NO_TOOL]),
                    search_text="\n".join([*texts, line.get("error") or ""]).casefold(),
                )
            for span, line in self._new_lines(self.store.grades, max_rows):
                verdict = RowVerdict.from_json(line)
                self._grades[verdict.key] = span, verdict.score
            return count != max_rows

    def filter(self, row_filter: RunRowFilter) -> tuple[list[RowKey], Counter[RowOutcome]]:
        """The matching rows in dataset order, and each outcome's count under the other filters."""
        column, _, value = row_filter.label.partition("=")
        words = row_filter.text.casefold().split()
        with self._lock:
            outcomes = {
                key: self.outcome(key)
                for key, row in self._rows.items()
                if key.id in self._positions  # a row may have left the dataset since
                and (not column or row.labels.get(column) == value)
                and (not row_filter.tool or row_filter.tool in row.tools)
                and (not words or all(word in row.search_text for word in words))
            }
        keys = [key for key, outcome in outcomes.items() if row_filter.outcome in ("", outcome)]
        keys.sort(key=lambda key: (self._positions[key.id], key.repeat))
        return keys, Counter(outcomes.values())

    def recount(self) -> Json:
        """Return the figures that a stopped run's summary may have behind or left out."""
        self.refresh()
        keys, counts = self.filter(RunRowFilter())
        scores = [score for key in keys if (score := self._score(key)) is not None]
        failed = [self.result(key) for key in keys if self._rows[key].failed]
        failures = {
            result.status: {"rows": sum(r.status == result.status for r in failed if r)}
            | {"example": f"row {result.id}: {result.error}"}
            for result in {each.status: each for each in failed if each}.values()
        }
        has_score = scores and counts["failed"] < len(keys)
        mean = 100 * fmean(scores) if has_score else None
        return {"done": len(keys), "failures": failures, "row_mean": mean, "score": None}

    def repeat_summary(self, id: str, highest: bool) -> Json | None:
        """Return a row's best or worst repeat, with how many of its repeats were right."""
        keys = [RowKey(id, repeat) for repeat in range(self.store.about["repeats"])]
        if not (keys := [key for key in keys if key in self._rows]):
            return None
        shown = (max if highest else min)(keys, key=lambda key: self._score(key) or 0)
        right = sum(self.outcome(key) == "right" for key in keys)
        return (self.row_summary(shown) or {}) | {"right": right, "repeats": len(keys)}

    def facets(self) -> Json:
        """The label values and tool names that a filter can select.

        A label with more than `MAX_LABEL_VALUES` values is left out.
        """
        with self._lock:
            pairs = {pair for row in self._rows.values() for pair in row.labels.items()}
            tools = {tool for row in self._rows.values() for tool in row.tools}
        labels: dict[str, list[str]] = {}
        for column, value in sorted(pairs):
            labels.setdefault(column, []).append(value)
        categories = {k: values for k, values in labels.items() if len(values) <= MAX_LABEL_VALUES}
        return {"labels": categories, "tools": sorted(tools)}

    def outcome(self, key: RowKey) -> RowOutcome:
        """Classify a row. As in the run's summary, an unanswered row failed whatever it scored."""
        if self._rows[key].failed:
            return "failed"
        if (score := self._score(key)) is None:
            return "unscored"
        if score >= 1:
            return "right"
        return "partial" if score > 0 else "wrong"

    def result(self, key: RowKey) -> RowResult | None:
        row = self._rows.get(key)
        return self.store.result_at(row.span) if row else None

    def verdict(self, key: RowKey) -> RowVerdict | None:
        if key not in self._grades:
            return None
        return RowVerdict.from_json(parse_json(self.store.grades.read(self._grades[key][0])))

    def row_summary(self, key: RowKey) -> Json | None:
        """The fields of a row that the page's list displays."""
        if (result := self.result(key)) is None:
            return None
        return {
            "id": result.id,
            "repeat": result.repeat,
            "outcome": self.outcome(key),
            "merit": self._score(key),
            "question": one_line(result.question, MAX_EXCERPT_CHARS),
            "prediction": one_line(result.prediction, MAX_EXCERPT_CHARS),
            "gold": one_line(result.gold, MAX_EXCERPT_CHARS),
            "error": one_line(result.error or "", MAX_EXCERPT_CHARS),
            "labels": result.labels,
            "tools": list(result.tools),
            "seconds": result.seconds,
            "picture": next(iter(result.pictures), None),
        }

    def _score(self, key: RowKey) -> float | None:
        return self._grades[key][1] if key in self._grades else None

    def _new_lines(
        self, journal: Journal, max_lines: int | None
    ) -> Iterator[tuple[LineSpan, Json]]:
        for span, line in islice(journal.lines(self._offsets[journal]), max_lines):
            self._offsets[journal] = sum(span)
            yield span, line


class RunIndex:
    """Finds and describes the evaluation runs under a work directory. Its methods block.

    One dataset of a run is named by `at`, its directory's path relative to `root`.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        self._rows = lru_cache(MAX_OPEN_DATASETS)(lambda folder, _: RowIndex(ResultStore(folder)))
        self._check = lru_cache(MAX_CHECKED_DATASETS)(lambda folder, _: check_dataset(folder))

    def list_runs(self) -> list[Json]:
        """List each dataset of each run, newest first. A damaged one has only `at` and `damage`."""
        listed: list[Json] = []
        for run in find_folders_with(MANIFEST_FILE, self.root, CONFIG_SNAPSHOT_FILE):
            for folder in _dataset_folders(run):
                at = self.relative_name(folder)
                try:
                    description = self.describe(at)
                    listed.append({name: description[name] for name in RUN_LIST_KEYS})
                except DamageError as error:
                    listed.append({"at": at, "damage": str(error)})
                except HttpError:  # it is a link, or was deleted just now
                    continue
        alike: dict[object, list[Json]] = {}
        for run_item in (each for each in listed if "damage" not in each):
            key = run_item["source"], run_item["model"], run_item["solver"]
            alike.setdefault(key, []).append(run_item)
        for group in alike.values():
            names = describe_differences([each.pop("identity") for each in group])
            for run_item, name in zip(group, names, strict=True):
                run_item["differs"] = name
        return sorted(listed, key=lambda each: str(each.get("created")), reverse=True)

    def relative_name(self, folder: Path) -> str:
        return folder.relative_to(self.root).as_posix()

    def safe_folder(self, at: str, *patterns: str) -> Path:
        """Resolve `at` to a directory under `root` where no file matching `patterns` is a symlink.

        A run may come from someone else, with symlinks to this user's private files.
        """
        with suppress(OSError, ValueError, RuntimeError):
            folder = (self.root / at).resolve()
            links = (file.is_symlink() for pattern in patterns for file in folder.glob(pattern))
            if folder.is_relative_to(self.root) and folder.is_dir() and not any(links):
                return folder
        raise self.not_found_error(at)

    def not_found_error(self, at: str) -> HttpError:
        return HttpError(404, f"there is no run at '{at}' in {self.root}")

    def dataset_folder(self, at: str) -> Path:
        folder = self.safe_folder(at, SUMMARY_FILE, "store", "store/*")
        if not ResultStore.exists_in(folder):
            raise self.not_found_error(at)
        return folder

    def row_index(self, at: str) -> RowIndex:
        folder = self.dataset_folder(at)
        with reading("store"):
            created = (folder / "store" / "ids.json").stat().st_mtime_ns  # a folder may be reused
            # Only a live run's files are sure to have changed by appending alone.
            stamps = None if is_locked(enclosing_run(folder)) else file_stamps(folder)
            return self._rows(folder, (created, stamps))

    def describe(self, at: str, *, checked: bool = True) -> Json:
        """One dataset's summary, with its run's state and settings. May raise `DamageError`."""
        folder = self.safe_folder(at, SUMMARY_FILE, "store", "store/*")
        ancestors = (each for each in folder.parents[:2] if each.is_relative_to(self.root))
        run = next((each for each in ancestors if _looks_like_run(each)), None)
        if not ResultStore.exists_in(folder):
            if run is None or folder not in _dataset_folders(run) or is_locked(run):
                raise self.not_found_error(at)
            raise DamageError("store/about.json is missing")
        is_live = run is not None and is_locked(run)  # first: a run ends after its summary
        with reading(MANIFEST_FILE):
            manifest = RunFolder(run).manifest if run else {}
            settings = manifest.get("config_snapshot_redacted", {}).get("agent", {})
        if checked and not is_live:
            self._check(folder, file_stamps(folder))
        with reading(SUMMARY_FILE):
            store, has_summary = ResultStore(folder), (folder / SUMMARY_FILE).exists()
            summary = Summary.read(folder) if has_summary else Summary.empty(store)
            summary.rows = summary.rows or len(store.keys())
            state = "waiting" if is_live and not has_summary else summary.state
            if state == "running" and not is_live:
                state, summary.stopped = "stopped", "its process ended without finishing"
            recount = self.row_index(at).recount() if state == "stopped" else {}
        return (summary.as_json() | recount) | {
            "at": at,
            "state": state,
            "folder": str(folder),
            "run": str(run or folder),
            "source": store.about.get("source") or summary.benchmark,
            "identity": store.about.get("identity", {}),
            "repeat_count": store.about.get("repeats", 1),
            "tokens": summary.tokens,
            "created": manifest.get("created_at_utc"),
            "tag": settings.get("evaluation", {}).get("run_tag"),
            "saves_images": settings.get("evaluation", {}).get("save_images") != "none",
        }


def _looks_like_run(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).is_file() or (folder / CONFIG_SNAPSHOT_FILE).is_file()


def _dataset_folders(run: Path) -> list[Path]:
    """The datasets of a run, also those that have lost their store."""
    folders = sorted([*run.glob("*/"), *run.glob("sample_filter=*/*/")])
    return [
        each for each in folders if (each / "store").is_dir() or (each / SUMMARY_FILE).is_file()
    ]
