"""A job as JSON for people's eyes, read from its folder at any moment, also while it runs.

The saved page and the web page both draw this. A field may be added; anything else needs a new
`VERSION`.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import orjson

from openvlharness.base.errors import InputError
from openvlharness.base.journal import Journal
from openvlharness.base.text import Json
from openvlharness.evaluation.runs import folders_with, is_locked
from openvlharness.evaluation.statistics import (
    difference_interval,
    in_points,
    mean_interval,
    sign_test,
)
from openvlharness.optimizers.bill import merged, summed
from openvlharness.optimizers.folder import SEALED, JobFolder, read_sealed
from openvlharness.optimizers.logbook import STEPS, bundle_file
from openvlharness.optimizers.status import PHASES
from openvlharness.optimizers.verdict import verdict

VERSION = 1
MOST_WORDS_TO_COMPARE = 20_000  # beyond this, lines are compared
SHOWN_OF_THE_JOB = (
    *("method", "method_settings", "cell", "cell_id", "optimizer_seed", "reflection_model"),
    *("split_sizes", "protocol_conformant", "deviations"),
)
SEALED_BY = dict(zip(PHASES, ("optimization", "selection", "test"), strict=True))


def find_jobs(root: Path) -> list[Path]:
    """The folders under `root` that hold a job, the newest first."""
    started: dict[Path, float] = {}
    for folder in folders_with("job.json", root):
        with suppress(OSError):
            started[folder] = (folder / "job.json").stat().st_mtime
    return sorted(started, key=started.__getitem__, reverse=True)


def job_view(path: Path, *, running: bool | None = None) -> Json:
    """Scores are from 0 to 100. `running` saves asking the folder's lock."""
    folder = JobFolder(path)
    running = is_locked(path) if running is None else running
    status = _status(folder)  # first: the file that seals a phase then takes its place
    files = {kind: folder.read(kind) for kind in reversed(SEALED)}
    if (job := files["job"]) is None:
        raise InputError(f"{path} holds no optimizer job")
    optimization, selection, test = files["optimization"], files["selection"], files["test"]
    steps = [line for _, line in Journal(folder.search / STEPS).lines()]
    bills = [phase["usage"] for phase in (optimization, selection, test) if phase]
    if status and files[SEALED_BY[status["phase"]]] is None:
        bills.append(status["usage"])
    usage = merged(bills)
    is_finished = bool(test and test["valid_for_aggregation"])
    spent = max((step["spent"] for step in steps), default=0)
    if status.get("phase") == "optimize":
        spent = max(spent, status["done"])
    view = {
        "version": VERSION,
        "state": "finished" if is_finished else "running" if running else "stopped",
        "error": None if running else status.get("error") or (test or {}).get("error"),
        "progress": {key: status[key] for key in ("phase", "doing", "done", "total") if status},
        **{key: job[key] for key in SHOWN_OF_THE_JOB},
        "budget": {"maximum": job["budget"], "charged": spent},
        "search": optimization and _picked(optimization, "stop_reason", "failure_kind", "error"),
        "steps": [step | {"score": 100 * step["score"]} for step in steps],
        "selection": selection and _selection(selection),
        "test": _test(test, selection) if test and selection and is_finished else None,
        "prompts": list(_prompts(job, _candidate(folder, job, optimization, steps))),
        "usage": usage | {"total": summed(usage.values())},
        "warnings": [text for phase in (optimization, test) if phase for text in phase["warnings"]],
    }
    return view | {"verdict": verdict(view)}


def _status(folder: JobFolder) -> Json:
    with suppress(OSError, ValueError):
        return dict(orjson.loads(folder.status.read_bytes()))
    return {}


def _picked(data: Json, *keys: str) -> Json:
    return {key: data[key] for key in keys}


def _selection(selection: Json) -> Json:
    scores = {side: selection[f"{side}_validation_score"] for side in ("baseline", "incumbent")}
    shown = {side: None if score is None else 100 * score for side, score in scores.items()}
    return shown | _picked(selection, "selected_candidate", "fallback_reason")


def _test(test: Json, selection: Json) -> Json:
    """If the seed was deployed, the difference is no estimate, and has no interval."""
    before, after = test["baseline_scores"], test["deployed_scores"]
    gains = [new - old for old, new in zip(before, after, strict=True)]
    won, lost = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    interval = difference_interval(gains) if selection["selected_candidate"] else None
    return {
        "rows": len(gains),
        "baseline": 100 * test["baseline_mean"],
        "baseline_interval": in_points(mean_interval(before)),
        "deployed": 100 * test["deployed_mean"],
        "deployed_interval": in_points(mean_interval(after)),
        "delta_pp": test["delta_pp"],
        "interval": in_points(interval),
        "won": won,
        "lost": lost,
        "p": sign_test(won, lost),
    }


def _candidate(folder: JobFolder, job: Json, optimization: Json | None, steps: list[Json]) -> Json:
    """The incumbent's prompts, or while the search runs those of the bundle that leads."""
    if optimization:
        return dict(optimization["incumbent_bundle"]["roles"])
    if leads := [step["bundle"] for step in steps if step["kind"] == "lead"]:
        return dict(read_sealed(bundle_file(folder.search, leads[-1]), "bundle")["roles"])
    return dict(job["seed_bundle"]["roles"])


def _prompts(job: Json, candidate: Json) -> Iterator[Json]:
    for role, before in job["seed_bundle"]["roles"].items():
        after = candidate.get(role, "")
        yield {"role": role, "changed": after != before, "diff": word_diff(before, after)}


def word_diff(before: str, after: str) -> list[tuple[str, str]]:
    """Runs of text that are the "same", "removed" or "added"."""
    old, new = (re.findall(r"\s+|\S+\s*", text) for text in (before, after))
    if len(old) + len(new) > MOST_WORDS_TO_COMPARE:
        old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
    matcher = difflib.SequenceMatcher(None, [w.strip() for w in old], [w.strip() for w in new])
    runs: list[tuple[str, str]] = []
    i = j = 0
    for start, new_start, size in matcher.get_matching_blocks():
        at_an_end = (start, new_start) == (0, 0) or start + size == len(old)
        if 0 < size < 3 and not at_an_end:  # a stray "the" in common would only shred the text
            continue
        runs += [("removed", "".join(old[i:start])), ("added", "".join(new[j:new_start]))]
        runs.append(("same", "".join(new[new_start : new_start + size])))
        i, j = start + size, new_start + size
    return [(kind, text) for kind, text in runs if text]
