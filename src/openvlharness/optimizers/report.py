"""An optimizer job's report, as versioned JSON and as an HTML page.

The report can be read at any time, also while the job runs. The saved page and the web UI both
render the same JSON. A field may be added; any other change needs a new `REPORT_VERSION`.
"""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

import orjson

from openvlharness.base.errors import InputError
from openvlharness.base.files import Journal, write_atomically
from openvlharness.base.text import Json, pluralize, to_json
from openvlharness.evaluation.run_folder import find_folders_with, is_locked
from openvlharness.evaluation.significance import (
    SIGNIFICANCE_LEVEL,
    paired_difference_interval,
    sign_test,
    to_percentage_points,
    wilson_interval,
)
from openvlharness.optimizers.budget import JOB_PHASES, merge_usage, sum_usage
from openvlharness.optimizers.folder import JobFolder
from openvlharness.optimizers.protocol import INFRASTRUCTURE_FALLBACK
from openvlharness.optimizers.records import PromptBundle
from openvlharness.optimizers.sealed import (
    SealedJob,
    SealedResult,
    SealedSearch,
    SealedSelection,
    SealedTest,
    paired_scores,
    read_sealed,
)
from openvlharness.optimizers.search import STEPS_FILE, bundle_file
from openvlharness.trajectory.report import bundle_scripts, bundle_styles, render_standalone_page

REPORT_VERSION = 1
MAX_DIFF_WORDS = 20_000  # beyond this, lines are compared
REPORT_JOB_KEYS = (
    *("method", "method_settings", "cell", "cell_id", "optimizer_seed", "reflection_model"),
    *("split_sizes", "protocol_conformant", "deviations"),
)
PAGE_SCRIPTS = ("dom", "format", "comparison", "job")
PAGE_STYLES = ("base", "charts")
PAGE_ENTRY_SCRIPT = """const job = JSON.parse(document.getElementById("job").textContent);
document.getElementById("report").append(renderJob(job));"""


def find_jobs(root: Path) -> list[Path]:
    """The folders under `root` that hold a job, the newest first."""
    started: dict[Path, float] = {}
    for folder in find_folders_with("job.json", root):
        with suppress(OSError):
            started[folder] = (folder / "job.json").stat().st_mtime
    return sorted(started, key=started.__getitem__, reverse=True)


def job_report(path: Path, *, running: bool | None = None, shown_path: Path | None = None) -> Json:
    """Build the report of the job in a folder. Scores are from 0 to 100.

    Unless `running` is given, the folder's lock tells whether the job is running. `shown_path`
    replaces the folder's own path in the report's command.
    """
    folder = JobFolder(path)
    running = is_locked(path) if running is None else running
    # Read in reverse order of writing, so that a running job's files are seen consistently.
    status = _read_status(folder)
    folder.read(SealedResult)  # only to verify its checksum
    test, selection = folder.read(SealedTest), folder.read(SealedSelection)
    search, job = folder.read(SealedSearch), folder.read(SealedJob)
    if job is None:
        raise InputError(f"{path} holds no optimizer job")
    for earlier, later, name in ((search, selection, "search"), (selection, test, "selection")):
        if later and not earlier:
            raise InputError(f"{path}: the file of its {name} is missing")
    steps = [line for _, line in Journal(folder.search_folder / STEPS_FILE).lines()]
    phases = (search, selection, test)
    usages = [phase.usage for phase in phases if phase]
    if status and phases[JOB_PHASES.index(status["phase"])] is None:
        usages.append(status["usage"])
    usage = merge_usage(usages)
    is_finished = bool(test and test.valid_for_aggregation)
    unfinished_state = "running" if running else "stopped"
    spent = max((step["spent"] for step in steps), default=0)
    if status.get("phase") == "optimize":
        spent = max(spent, status["done"])
    candidate = search.incumbent_bundle if search else _leading_bundle(folder, steps)
    report = {
        "version": REPORT_VERSION,
        "state": "finished" if is_finished else unfinished_state,
        "error": None if running else status.get("error") or (test and test.error),
        "progress": {key: status[key] for key in ("phase", "doing", "done", "total") if status},
        **{key: getattr(job, key) for key in REPORT_JOB_KEYS},
        "budget": {"maximum": job.budget, "charged": spent},
        "search": search and search.model_dump(include={"stop_reason", "failure_kind", "error"}),
        "steps": [step | {"score": 100 * step["score"]} for step in steps],
        "selection": selection and _selection_section(selection),
        "test": _test_section(test, selection) if test and selection and is_finished else None,
        "prompts": list(_prompt_diffs(job.seed_bundle, candidate or job.seed_bundle)),
        "usage": usage | {"total": sum_usage(usage.values())},
        "command": _use_command(job, folder, shown_path or path.absolute()) if selection else None,
        "warnings": [text for phase in (search, test) if phase for text in phase.warnings],
    }
    outcome = _describe_finished(report) if is_finished else _describe_unfinished(report)
    return report | {"verdict": outcome._asdict()}


def result_line(path: Path) -> Json:
    """The JSON that `ovl optimize run` prints last, for a job whose search has ended."""
    folder = JobFolder(path)
    search, selection = folder.read(SealedSearch), folder.read(SealedSelection)
    test, result = folder.read(SealedTest), folder.read(SealedResult)
    assert search is not None
    search_status = "failed" if search.failure_kind else "optimized"
    so_far = "selected" if selection else search_status
    return {
        "status": result.status if result else so_far,
        "cell_id": search.cell_id,
        "baseline_mean": test and test.baseline_mean,
        "deployed_mean": test and test.deployed_mean,
        "delta_pp": test and test.delta_pp,
        "valid_for_aggregation": bool(test and test.valid_for_aggregation),
        "fallback_reason": selection and selection.fallback_reason,
    }


def write_job_page(folder: JobFolder) -> None:
    """Write a job's report as a self-contained HTML page, `report.html`."""
    # The page may be shared or moved, so it holds no path of this machine.
    report = job_report(folder.path, running=False, shown_path=Path("JOB"))
    title = f"{report['method']} on {report['cell']['task']}"
    text_lines = [title, "{label}: {headline}. {detail}".format(**report["verdict"])]
    script, style = bundle_scripts(PAGE_SCRIPTS, PAGE_ENTRY_SCRIPT), bundle_styles(PAGE_STYLES)
    page = render_standalone_page(title, {"job": to_json(report)}, script, style, text_lines)
    write_atomically(folder.report_file, page.encode())


class JobOutcome(NamedTuple):
    """A job's result or progress in words, for the top of its report."""

    tone: Literal["good", "bad", "warn", "idle", "busy"]
    label: str
    headline: str
    detail: str


def _use_command(job: SealedJob, folder: JobFolder, shown_path: Path) -> str:
    """Return the command that asks with a job's prompts and its solver's options."""
    flags = ["--model", job.cell["task_model"]]  # all that is known of a job made in Python
    if folder.flags_file.exists():
        flags = orjson.loads(folder.flags_file.read_bytes())
    prompts = "--prompts", str(shown_path / folder.prompts_file.name)
    return shlex.join(["ovl", "ask", "FILE", "QUESTION", *prompts, *flags])


def _describe_unfinished(report: Json) -> JobOutcome:
    budget, progress = report["budget"], report["progress"]
    spent = f"{budget['charged']:,} of {pluralize(budget['maximum'], 'rollout')}"
    if report["state"] == "stopped":
        cause = f"It stopped because: {report['error']}. " if report["error"] else ""
        detail = f"{cause}Run the same command again to go on."
        if report["search"] and not cause:
            detail = "The search is done. Run the same command without --phase to test its result."
        return JobOutcome("warn", "Not finished", spent, detail)
    if progress.get("phase", "optimize") != "optimize":
        spent = f"{progress['done']:,} of {pluralize(progress['total'], 'row')}"
    label = progress.get("doing") or "Starting"
    return JobOutcome("busy", label, spent, "The test rows decide at the end.")


def _describe_finished(report: Json) -> JobOutcome:
    """Call a gain better or worse only if both its interval and the sign test rule out chance."""
    test, rows = report["test"], pluralize(report["test"]["rows"], "test row")
    if not report["selection"]["selected_candidate"]:
        detail = f"{_explain_fallback(report)} The seed scores {test['baseline']:.1f} on {rows}."
        tone: Literal["warn", "idle"] = "warn" if report["search"]["failure_kind"] else "idle"
        return JobOutcome(tone, "The seed stays", "No change", detail)
    low, high = test["interval"]
    detail = (
        f"From {test['baseline']:.1f} to {test['deployed']:.1f} on {rows} (95% interval of the "
        f"difference: {low:+.1f} to {high:+.1f}). The new prompts won "
        f"{pluralize(test['won'], 'row')} and lost {test['lost']:,}."
    )
    headline = f"{test['delta_pp']:+.1f} points"
    if low <= 0 <= high or test["p"] >= SIGNIFICANCE_LEVEL:
        return JobOutcome("idle", "Chance could explain the difference", headline, detail)
    if low > 0:
        return JobOutcome("good", "Better", headline, detail)
    return JobOutcome("bad", "Worse", headline, detail)


def _explain_fallback(report: Json) -> str:
    selection, reason = report["selection"], report["selection"]["fallback_reason"]
    if reason == INFRASTRUCTURE_FALLBACK:
        return f"The search ended early, on {report['search']['error']}."
    if not reason.startswith("validation_"):
        return f"The candidate could not be validated ({reason})."
    if not any(prompt["changed"] for prompt in report["prompts"]):
        has_tried = len({step["bundle"] for step in report["steps"]}) > 1
        return f"The search {'found no better' if has_tried else 'tried no other'} prompts."
    scores = f"{selection['incumbent']:.1f} against {selection['baseline']:.1f}"
    return f"The best candidate did not beat it on the validation rows: {scores}."


def _read_status(folder: JobFolder) -> Json:
    with suppress(OSError, ValueError):
        return dict(orjson.loads(folder.status_file.read_bytes()))
    return {}


def _selection_section(selection: SealedSelection) -> Json:
    before, after = selection.baseline_validation_score, selection.incumbent_validation_score
    return {
        "baseline": None if before is None else 100 * before,
        "incumbent": None if after is None else 100 * after,
        "selected_candidate": selection.selected_candidate,
        "fallback_reason": selection.fallback_reason,
    }


def _test_section(test: SealedTest, selection: SealedSelection) -> Json:
    """The test's scores and statistics.

    If the seed was deployed, the difference is exactly 0 and has no confidence interval.
    """
    before, after = paired_scores(test)
    gains = [new - old for old, new in zip(before, after, strict=True)]
    won, lost = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    interval = paired_difference_interval(gains) if selection.selected_candidate else None
    return {
        "rows": len(gains),
        "baseline": 100 * fmean(before),
        "baseline_interval": to_percentage_points(wilson_interval(before)),
        "deployed": 100 * fmean(after),
        "deployed_interval": to_percentage_points(wilson_interval(after)),
        "delta_pp": test.delta_pp,
        "interval": to_percentage_points(interval),
        "won": won,
        "lost": lost,
        "p": sign_test(won, lost),
    }


def _leading_bundle(folder: JobFolder, steps: list[Json]) -> PromptBundle | None:
    """The incumbent of a search that has not ended. None if no bundle has been scored yet."""
    if not (leads := [step["bundle"] for step in steps if step["kind"] == "lead"]):
        return None
    stored = read_sealed(bundle_file(folder.search_folder, leads[-1]), "bundle")
    return PromptBundle(stored["roles"])


def _prompt_diffs(seed: PromptBundle, candidate: PromptBundle) -> Iterator[Json]:
    for role, before in seed.roles.items():
        after = candidate.roles.get(role, "")
        yield {"role": role, "changed": after != before, "diff": word_diff(before, after)}


def word_diff(before: str, after: str) -> list[tuple[str, str]]:
    """A word-level diff of two texts, as runs labelled "same", "removed" or "added"."""
    old, new = (re.findall(r"\s+|\S+\s*", text) for text in (before, after))
    if len(old) + len(new) > MAX_DIFF_WORDS:
        old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
    matcher = difflib.SequenceMatcher(None, [w.strip() for w in old], [w.strip() for w in new])
    runs: list[tuple[str, str]] = []
    i = j = 0
    for start, new_start, size in matcher.get_matching_blocks():
        at_an_end = (start, new_start) == (0, 0) or start + size == len(old)
        if 0 < size < 3 and not at_an_end:  # a tiny match, such as "the", fragments the diff
            continue
        runs += [("removed", "".join(old[i:start])), ("added", "".join(new[j:new_start]))]
        runs.append(("same", "".join(new[new_start : new_start + size])))
        i, j = start + size, new_start + size
    return [(kind, text) for kind, text in runs if text]
