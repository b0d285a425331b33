"""A job's report as versioned JSON and as an HTML page, readable while the job runs."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import orjson

from openvlharness.base.errors import InputError
from openvlharness.base.files import Journal, write_atomically
from openvlharness.base.text import Json, pluralize, to_json
from openvlharness.evaluation.run_folder import find_folders_with, is_locked
from openvlharness.evaluation.summary import (
    SIGNIFICANCE_LEVEL,
    paired_difference_interval,
    sign_test,
    to_percentage_points,
    wilson_interval,
)
from openvlharness.optimizers.budget import JOB_PHASES, merge_usage, sum_usage
from openvlharness.optimizers.folder import SEALED_FILES, JobFolder, read_sealed
from openvlharness.optimizers.search import STEPS_FILE, bundle_file
from openvlharness.optimizers.validation import INFRASTRUCTURE_FALLBACK
from openvlharness.trajectory.report import bundle_scripts, bundle_styles, render_standalone_page


def describe_outcome(view: Json) -> Json:
    """A `tone` (good, bad, warn, idle or busy), a `label`, a `headline` and a `detail`."""
    words = _describe_finished(view) if view["state"] == "finished" else _describe_unfinished(view)
    return dict(zip(("tone", "label", "headline", "detail"), words, strict=True))


def _describe_unfinished(view: Json) -> tuple[str, str, str, str]:
    budget, progress = view["budget"], view["progress"]
    spent = f"{budget['charged']:,} of {pluralize(budget['maximum'], 'rollout')}"
    if view["state"] == "stopped":
        cause = f"It stopped because: {view['error']}. " if view["error"] else ""
        return "warn", "Not finished", spent, f"{cause}Run the same command again to go on."
    if progress.get("phase", "optimize") != "optimize":
        spent = f"{progress['done']:,} of {pluralize(progress['total'], 'row')}"
    return "busy", progress.get("doing") or "Starting", spent, "The test rows decide at the end."


def _describe_finished(view: Json) -> tuple[str, str, str, str]:
    test, rows = view["test"], pluralize(view["test"]["rows"], "test row")
    if not view["selection"]["selected_candidate"]:
        detail = f"{_explain_fallback(view)} The seed scores {test['baseline']:.1f} on {rows}."
        return (
            "warn" if view["search"]["failure_kind"] else "idle",
            "The seed stays",
            "No change",
            detail,
        )
    low, high = test["interval"]
    detail = (
        f"From {test['baseline']:.1f} to {test['deployed']:.1f} on {rows} (95% interval of the "
        f"difference: {low:+.1f} to {high:+.1f}). The new prompts won "
        f"{pluralize(test['won'], 'row')} and lost {test['lost']:,}."
    )
    headline = f"{test['delta_pp']:+.1f} points"
    if low <= 0 <= high or test["p"] >= SIGNIFICANCE_LEVEL:
        return "idle", "Chance could explain the difference", headline, detail
    return ("good", "Better", headline, detail) if low > 0 else ("bad", "Worse", headline, detail)


def _explain_fallback(view: Json) -> str:
    selection, reason = view["selection"], view["selection"]["fallback_reason"]
    if reason == INFRASTRUCTURE_FALLBACK:
        return f"The search ended early, on {view['search']['error']}."
    if not reason.startswith("validation_"):
        return f"The candidate could not be validated ({reason})."
    if not any(prompt["changed"] for prompt in view["prompts"]):
        has_tried = len({step["bundle"] for step in view["steps"]}) > 1
        return f"The search {'found no better' if has_tried else 'tried no other'} prompts."
    scores = f"{selection['incumbent']:.1f} against {selection['baseline']:.1f}"
    return f"The best candidate did not beat it on the validation rows: {scores}."


REPORT_VERSION = 1
MAX_DIFF_WORDS = 20_000  # beyond this, lines are compared
REPORT_JOB_KEYS = (
    *("method", "method_settings", "cell", "cell_id", "optimizer_seed", "reflection_model"),
    *("split_sizes", "protocol_conformant", "deviations"),
)
SEALED_FILE_BY_PHASE = dict(zip(JOB_PHASES, ("optimization", "selection", "test"), strict=True))


def find_jobs(root: Path) -> list[Path]:
    """The folders under `root` that hold a job, the newest first."""
    started: dict[Path, float] = {}
    for folder in find_folders_with("job.json", root):
        with suppress(OSError):
            started[folder] = (folder / "job.json").stat().st_mtime
    return sorted(started, key=started.__getitem__, reverse=True)


def job_report(path: Path, *, running: bool | None = None) -> Json:
    """Scores are from 0 to 100. `running` saves asking the folder's lock."""
    folder = JobFolder(path)
    running = is_locked(path) if running is None else running
    status = _read_status(folder)  # first: the file that seals a phase then takes its place
    files = {kind: folder.read(kind) for kind in reversed(SEALED_FILES)}
    if (job := files["job"]) is None:
        raise InputError(f"{path} holds no optimizer job")
    optimization, selection, test = files["optimization"], files["selection"], files["test"]
    steps = [line for _, line in Journal(folder.search_folder / STEPS_FILE).lines()]
    bills = [phase["usage"] for phase in (optimization, selection, test) if phase]
    if status and files[SEALED_FILE_BY_PHASE[status["phase"]]] is None:
        bills.append(status["usage"])
    usage = merge_usage(bills)
    is_finished = bool(test and test["valid_for_aggregation"])
    spent = max((step["spent"] for step in steps), default=0)
    if status.get("phase") == "optimize":
        spent = max(spent, status["done"])
    view = {
        "version": REPORT_VERSION,
        "state": "finished" if is_finished else "running" if running else "stopped",
        "error": None if running else status.get("error") or (test or {}).get("error"),
        "progress": {key: status[key] for key in ("phase", "doing", "done", "total") if status},
        **{key: job[key] for key in REPORT_JOB_KEYS},
        "budget": {"maximum": job["budget"], "charged": spent},
        "search": optimization and _pick(optimization, "stop_reason", "failure_kind", "error"),
        "steps": [step | {"score": 100 * step["score"]} for step in steps],
        "selection": selection and _selection_section(selection),
        "test": _test_section(test, selection) if test and selection and is_finished else None,
        "prompts": list(_prompt_diffs(job, _candidate_prompts(folder, job, optimization, steps))),
        "usage": usage | {"total": sum_usage(usage.values())},
        "warnings": [text for phase in (optimization, test) if phase for text in phase["warnings"]],
    }
    return view | {"verdict": describe_outcome(view)}


def result_line(path: Path) -> Json:
    job, search, selection, test, result = (
        JobFolder(path).read(kind) or {} for kind in SEALED_FILES
    )
    so_far = "selected" if selection else "failed" if search["failure_kind"] else "optimized"
    return {
        "status": result.get("status", so_far),
        "cell_id": job["cell_id"],
        **{key: test.get(key) for key in ("baseline_mean", "deployed_mean", "delta_pp")},
        "valid_for_aggregation": test.get("valid_for_aggregation", False),
        "fallback_reason": selection.get("fallback_reason"),
    }


def _read_status(folder: JobFolder) -> Json:
    with suppress(OSError, ValueError):
        return dict(orjson.loads(folder.status_file.read_bytes()))
    return {}


def _pick(data: Json, *keys: str) -> Json:
    return {key: data[key] for key in keys}


def _selection_section(selection: Json) -> Json:
    scores = {side: selection[f"{side}_validation_score"] for side in ("baseline", "incumbent")}
    shown = {side: None if score is None else 100 * score for side, score in scores.items()}
    return shown | _pick(selection, "selected_candidate", "fallback_reason")


def _test_section(test: Json, selection: Json) -> Json:
    """If the seed was deployed, the difference is no estimate, and has no interval."""
    before, after = test["baseline_scores"], test["deployed_scores"]
    gains = [new - old for old, new in zip(before, after, strict=True)]
    won, lost = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    interval = paired_difference_interval(gains) if selection["selected_candidate"] else None
    return {
        "rows": len(gains),
        "baseline": 100 * test["baseline_mean"],
        "baseline_interval": to_percentage_points(wilson_interval(before)),
        "deployed": 100 * test["deployed_mean"],
        "deployed_interval": to_percentage_points(wilson_interval(after)),
        "delta_pp": test["delta_pp"],
        "interval": to_percentage_points(interval),
        "won": won,
        "lost": lost,
        "p": sign_test(won, lost),
    }


def _candidate_prompts(
    folder: JobFolder, job: Json, optimization: Json | None, steps: list[Json]
) -> Json:
    """The incumbent's prompts, or while the search runs those of the bundle that leads."""
    if optimization:
        return dict(optimization["incumbent_bundle"]["roles"])
    if leads := [step["bundle"] for step in steps if step["kind"] == "lead"]:
        return dict(read_sealed(bundle_file(folder.search_folder, leads[-1]), "bundle")["roles"])
    return dict(job["seed_bundle"]["roles"])


def _prompt_diffs(job: Json, candidate: Json) -> Iterator[Json]:
    for role, before in job["seed_bundle"]["roles"].items():
        after = candidate.get(role, "")
        yield {"role": role, "changed": after != before, "diff": word_diff(before, after)}


def word_diff(before: str, after: str) -> list[tuple[str, str]]:
    """Runs of text that are the "same", "removed" or "added"."""
    old, new = (re.findall(r"\s+|\S+\s*", text) for text in (before, after))
    if len(old) + len(new) > MAX_DIFF_WORDS:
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


PAGE_SCRIPTS = ("dom", "format", "comparison", "job")
PAGE_STYLES = ("base", "charts")
PAGE_ENTRY_SCRIPT = """const job = JSON.parse(document.getElementById("job").textContent);
document.getElementById("report").append(renderJob(job));"""


def write_job_page(folder: JobFolder) -> None:
    view = job_report(folder.path, running=False)
    title = f"{view['method']} on {view['cell']['task']}"
    plain = [title, "{label}: {headline}. {detail}".format(**view["verdict"])]
    page = render_standalone_page(
        title,
        {"job": to_json(view)},
        bundle_scripts(PAGE_SCRIPTS, PAGE_ENTRY_SCRIPT),
        bundle_styles(PAGE_STYLES),
        plain,
    )
    write_atomically(folder.report_file, page.encode())
