"""A run where SpatialClaw would put it, with the file of predictions that it would write."""

from __future__ import annotations

from itertools import count
from pathlib import Path

from openvlharness.base.files import atomic_file
from openvlharness.base.json_text import to_json
from openvlharness.evaluation.results import total_usage
from openvlharness.evaluation.runs import is_run, safe_name
from openvlharness.evaluation.store import Store


def run_folder(work_dir: Path, name: str, resume: bool) -> Path:
    """An earlier run is never replaced: the next is `name_2`. `resume` takes the last of them."""
    last = None
    for number in count(1):
        folder = work_dir / (safe_name(name) + (f"_{number}" if number > 1 else ""))
        if is_run(folder):
            last = folder
        elif not (folder / "config.json").exists():  # which would make it SpatialClaw's own
            break
    return last if resume and last else folder


def write_predictions(folder: Path, benchmark: str) -> None:
    """Of the rows that are done, if the run began. `result` is a row's score, from 0 to 1."""
    if not Store.is_in(folder / benchmark):
        return
    with Store(folder / benchmark) as store, atomic_file(folder / "predictions.jsonl") as file:
        for result, verdict in store.refresh().results():
            if result.status != "unavailable":
                line = {
                    "sample_id": result.id,
                    "content": result.prediction,
                    "ground_truth": result.gold,
                    "result": verdict and verdict.grade.score,
                    "usage": total_usage(result.usage),
                }
                file.write(to_json(line) + b"\n")
