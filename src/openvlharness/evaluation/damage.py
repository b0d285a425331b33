"""Checking that a dataset's stored results are whole, before they are shown or compared."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from openvlharness.base.errors import InputError
from openvlharness.base.text import one_line, pluralize
from openvlharness.evaluation.store import ResultStore
from openvlharness.evaluation.summary import SUMMARY_FILE, Summary

STORE_FILES = ("about.json", "ids.json", "rows.jsonl", "grades.jsonl", "events.jsonl")


class DamageError(InputError):
    """A file of a run or a job is missing, cut off or not as it was written."""


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn whatever goes wrong in reading a stored file into a `DamageError` that names it."""
    try:
        yield
    except InputError as error:
        raise DamageError(str(error)) from None
    except FileNotFoundError as error:
        raise DamageError(f"{Path(error.filename or name).name} is missing") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamageError(f"{name} is damaged ({one_line(repr(error), 80)})") from None


def file_stamps(folder: Path) -> tuple[tuple[int, int] | None, ...]:
    """Return the size and time of each file that `check_dataset` reads, as a cache key."""
    paths = folder / SUMMARY_FILE, *(folder / "store" / name for name in STORE_FILES)
    stats = (path.stat() if path.is_file() else None for path in paths)
    return tuple(stat and (stat.st_size, stat.st_mtime_ns) for stat in stats)


def check_dataset(folder: Path) -> None:
    """Raise `DamageError` if a dataset's files are unreadable, or hold less than its summary says.

    Call it only on a run that no process is writing.
    """
    with reading("store/about.json"):
        Summary.empty(store := ResultStore(folder))
    with reading("store/ids.json"):
        keys = store.keys()
    with reading("store/rows.jsonl"):
        store.refresh()
    done = [key for key in keys if key in store.entries]
    if not (folder / SUMMARY_FILE).exists():
        if done and len(done) == len(keys):
            raise DamageError(f"{SUMMARY_FILE} is missing")
        return
    with reading(SUMMARY_FILE):
        summary = Summary.read(folder)
    if len(done) < summary.done and (summary.state == "finished" or not done):
        rows = pluralize(summary.done, "row")
        raise DamageError(f"store/rows.jsonl has only {len(done):,} of its {rows}")
    is_graded = summary.state == "finished" and summary.score is not None
    if is_graded and (ungraded := sum(not store.has_verdict(key) for key in done)):
        raise DamageError(f"store/grades.jsonl lacks {pluralize(ungraded, 'row')}")
    if not store.has_trajectories():
        raise DamageError("store/events.jsonl is missing or cut off")
