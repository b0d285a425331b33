"""Which run an evaluation belongs in."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from openvlharness.base.errors import InputError
from openvlharness.config.evaluation import Selection
from openvlharness.config.judge import JudgeConfig
from openvlharness.config.schema import Config
from openvlharness.evaluation.assignment import Assignment
from openvlharness.evaluation.identity import changed_models, differences
from openvlharness.evaluation.preparation import Prepared
from openvlharness.evaluation.runs import Run, find_runs, is_run, new_folder
from openvlharness.evaluation.solvers import solver_identity
from openvlharness.evaluation.store import Store
from openvlharness.evaluation.summary import Summary


def folder_for(assignment: Assignment, parts: Sequence[Prepared], judge: JudgeConfig) -> Path:
    config = assignment.config
    if folder := assignment.run_dir:
        visible = [] if is_run(folder) or not folder.exists() else list(folder.glob("[!.]*"))
        # A start that was cut short leaves only the snapshot of its configuration.
        if folder.is_file() or any(not path.name.endswith(".redacted.yaml") for path in visible):
            raise InputError(f"{folder} is not a run; name a run, or a new or empty folder")
        return folder
    if assignment.resume != "no":
        work_dir = Path(config.evaluation.work_dir).expanduser()
        runs = [run for run in find_runs(work_dir) if any(_has(run, part) for part in parts)]
        if alike := [run for run in runs if not _difference(run, config, parts)]:
            return min(alike, key=lambda run: _distance(run, parts)).folder
        if assignment.resume == "yes":
            names = ", ".join(part.benchmark.name for part in parts)
            nearest = min(runs, key=lambda run: len(_difference(run, config, parts)), default=None)
            why = f": in {nearest.folder}, {_difference(nearest, config, parts)}" if nearest else ""
            raise InputError(
                f"{work_dir} has no such run of {names} to resume{why}; "
                "leave out --resume to start one"
            )
    return new_folder(config, judge, parts[0].resolved.model)


def check_continues(run: Run, config: Config, parts: Sequence[Prepared]) -> None:
    if difference := _difference(run, config, parts):
        raise InputError(
            f"{run.folder} is another run: {difference}; use its settings, or start a new one"
        )


def _difference(run: Run, config: Config, parts: Sequence[Prepared]) -> str:
    """A data set that is new to the run must at least have the run's solver."""
    for part in parts:
        if _has(run, part):
            store = Store(part.folder_in(run))
            then, now = store.about["identity"], part.about["identity"]
            if _is_same_selection(store, part):
                now = now | {"rows": then["rows"]}
        else:
            then, now = run.manifest["solver"], solver_identity(config, part.resolved)
        versions = [Store(folder).about.get("model_versions", {}) for folder in run.datasets()]
        changed = (changed_models(each, part.about["model_versions"]) for each in versions)
        if found := differences(then, now) or next(filter(None, changed), ""):
            return found
    return ""


def update_store(store: Store, part: Prepared) -> None:
    """Record the rows that a continued run has now, and the models that are now known."""
    about, new = store.about, part.about
    current = {
        "source": new["source"] or about["source"],
        "identity": about["identity"] | {"rows": new["identity"]["rows"]},
        "model_versions": about.get("model_versions", {}) | new["model_versions"],
    }
    store.update(about | current, [row.id for row in part.rows])


def _is_same_selection(store: Store, part: Prepared) -> bool:
    """Whether the rows were chosen in the same way from the same data, which may have changed.

    Data at another path counts if it has all the run's rows, as a folder that was moved does.
    """
    then, now = store.about["evaluation"], part.about["evaluation"]
    if any(then.get(key) != now[key] for key in Selection.model_fields if key in then):
        return False
    is_same_place = store.about["source"] == part.about["source"]
    return is_same_place or {row.id for row in part.rows} >= set(store.ids())


def _distance(run: Run, parts: Sequence[Prepared]) -> tuple[bool, bool]:
    """A run of the data at this very path comes first, and then one that is unfinished."""
    held = [part for part in parts if _has(run, part)]
    moved = any(Store(p.folder_in(run)).about["source"] != p.about["source"] for p in held)
    return moved, all(_is_finished(run, part) for part in parts)


def _has(run: Run, part: Prepared) -> bool:
    return Store.is_in(part.folder_in(run))


def _is_finished(run: Run, part: Prepared) -> bool:
    with suppress(InputError):
        return Summary.read(part.folder_in(run)).state == "finished"
    return False
