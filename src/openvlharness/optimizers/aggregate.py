"""Aggregating finished jobs over their optimizer seeds, with bootstrap confidence intervals,
McNemar's test and Holm's correction.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Literal

import numpy as np

from openvlharness.base.errors import InputError
from openvlharness.base.text import Json, json_hash
from openvlharness.evaluation.significance import Interval, sign_test
from openvlharness.optimizers.folder import JobFolder
from openvlharness.optimizers.protocol import PUBLISHED_SEEDS
from openvlharness.optimizers.sealed import SealedResult, paired_scores, read_sealed

AGGREGATE_VERSION = 1
BOOTSTRAP_BATCH_SIZE = 10_000
CorrectionFamily = Literal["task", "method", "none"]
PER_SEED_KEYS = {"baseline_mean", "deployed_mean", "delta_pp", "valid_for_aggregation"}
STATISTIC_KEYS = (
    *("mean_delta_pp", "std_delta_pp", "macro_baseline", "macro_deployed"),
    *("confidence_interval_delta_pp", "per_seed_exact_mcnemar_p", "per_seed_mcnemar_p_holm"),
)


def read_results(
    roots: Sequence[Path], nonconformant: bool, warn: Callable[[str], object]
) -> list[SealedResult]:
    """Read each `result.json` under `roots` once, skipping with a warning those that fail checks.

    Jobs that depart from the published protocol are skipped too, unless `nonconformant`.
    """
    files: dict[Path, Path] = {}
    for root in roots:
        if not root.exists():
            raise InputError(f"{root}: no such file or folder")
        found = sorted(root.rglob("result.json")) if root.is_dir() else [root]
        files |= {file.resolve(): file for file in found}
    results = []
    for file in files.values():
        try:
            result = SealedResult.from_json(read_sealed(file, SealedResult.kind), file)
            if file.name == "result.json":
                JobFolder(file.parent).verify(whole=False)
        except InputError as error:
            warn(f"Skipping {file.parent}: {error}")
            continue
        if result.protocol_conformant or nonconformant:
            results.append(result)
        else:
            warn(f"Skipping {file.parent}, which is not conformant: {result.deviations[0]}")
    return results


def aggregate_jobs(
    results: Sequence[SealedResult], draws: int = 10_000, family: CorrectionFamily = "task"
) -> Json:
    """Group job results into cells that differ only in seed, and compute each cell's statistics.

    `family` says which cells' p-values are corrected together: those of one task and model, those
    of one method and model, or only each cell's own.
    """
    groups: dict[str, list[SealedResult]] = {}
    for result in sorted(results, key=lambda result: result.optimizer_seed):
        groups.setdefault(json_hash(_cell_identity(result)), []).append(result)
    cells = [_summarise_cell(jobs, draws) for jobs in groups.values()]
    cells.sort(key=lambda cell: [*map(str, cell["grid_cell"].values()), cell["condition_id"]])
    families: dict[object, list[Json]] = {}
    for number, cell in enumerate(cells):
        grid = cell["grid_cell"]
        key = number if family == "none" else (grid[family], grid["task_model"])
        families.setdefault(key, []).append(cell)
    for members in families.values():
        _apply_holm([cell for cell in members if cell["per_seed_exact_mcnemar_p"]])
    return {"version": AGGREGATE_VERSION, "bootstrap": draws, "family": family, "cells": cells}


def _cell_identity(result: SealedResult) -> Json:
    return {
        "grid_cell": result.grid_cell,
        "condition_id": result.condition_id,
        "method_settings": result.method_settings,
        "reflection_model": result.reflection_model,
        "budget": result.optimization.budget["maximum"],
    }


def _summarise_cell(jobs: Sequence[SealedResult], draws: int) -> Json:
    """One cell's per-seed results and statistics. An incomplete cell's statistics are None."""
    problems = list(_cell_problems(jobs))
    cell: Json = _cell_identity(jobs[0]) | dict.fromkeys(STATISTIC_KEYS)
    cell |= {
        "status": "incomplete" if problems else "complete",
        "problems": problems,
        "protocol_conformant": all(job.protocol_conformant for job in jobs),
        "per_seed": [
            {"seed": job.optimizer_seed, "cell_id": job.cell_id}
            | job.test.model_dump(include=PER_SEED_KEYS)
            | {"fallback_reason": job.selection.fallback_reason}
            for job in jobs
        ],
        "fallbacks": sum(job.selection.fallback_reason is not None for job in jobs),
    }
    if problems:
        return cell
    pairs = [paired_scores(job.test) for job in jobs]
    gains = [[new - old for old, new in zip(*pair, strict=True)] for pair in pairs]
    deltas = [seed["delta_pp"] for seed in cell["per_seed"]]
    p_values = [mcnemar_p(*pair) for pair in pairs]
    return cell | {
        "mean_delta_pp": fmean(deltas),
        "std_delta_pp": stdev(deltas),
        "macro_baseline": fmean(seed["baseline_mean"] for seed in cell["per_seed"]),
        "macro_deployed": fmean(seed["deployed_mean"] for seed in cell["per_seed"]),
        "confidence_interval_delta_pp": list(bootstrap_interval(gains, draws)),
        "per_seed_exact_mcnemar_p": None if None in p_values else p_values,
    }


def _cell_problems(jobs: Sequence[SealedResult]) -> Iterator[str]:
    """The reasons that a cell has no statistics. It needs seeds 0, 1 and 2 on the same rows."""
    seeds = Counter(job.optimizer_seed for job in jobs)
    for seed in sorted({*PUBLISHED_SEEDS, *seeds}):
        if seed not in PUBLISHED_SEEDS:
            yield f"seed {seed} is not one of 0, 1 and 2"
        elif seeds[seed] == 0:
            yield f"seed {seed} is missing"
        elif seeds[seed] > 1:
            yield f"seed {seed} is there {seeds[seed]} times"
    for job in jobs:
        if not job.test.valid_for_aggregation:
            yield f"the test of seed {job.optimizer_seed} has unusable rows"
    if any(job.test.example_ids != jobs[0].test.example_ids for job in jobs):
        yield "the seeds were tested on different rows"


def _apply_holm(family: Sequence[Json]) -> None:
    adjusted = iter(holm_adjust([p for cell in family for p in cell["per_seed_exact_mcnemar_p"]]))
    for cell in family:
        cell["per_seed_mcnemar_p_holm"] = [next(adjusted) for _ in PUBLISHED_SEEDS]


def bootstrap_interval(gains: Sequence[Sequence[float]], draws: int) -> Interval:
    """The 95% hierarchical bootstrap interval of the mean gain, in percentage points.

    `gains` has one list of per-row gains for each seed. Seeds are resampled, then rows within each.
    """
    generator, by_seed = np.random.default_rng(0), np.asarray(gains, dtype=float)
    seeds, rows = by_seed.shape
    # Resampling rows equals a multinomial draw over the distinct gains, which needs less memory.
    values = np.unique(by_seed)
    shares = (by_seed[:, :, None] == values).mean(axis=1)
    means = []
    for start in range(0, draws, BOOTSTRAP_BATCH_SIZE):
        drawn = generator.integers(seeds, size=(min(BOOTSTRAP_BATCH_SIZE, draws - start), seeds))
        means.append((generator.multinomial(rows, shares[drawn]) @ values).sum(axis=1))
    points = np.sort(np.concatenate(means)) * 100 / (rows * seeds)
    return float(points[draws * 25 // 1000]), float(points[math.ceil(draws * 975 / 1000) - 1])


def mcnemar_p(before: Sequence[float], after: Sequence[float]) -> float | None:
    """The p-value of McNemar's exact test on paired scores. None unless every score is 0 or 1."""
    if not {*before, *after} <= {0, 1}:
        return None
    pairs = list(zip(before, after, strict=True))
    return sign_test(pairs.count((0, 1)), pairs.count((1, 0)))


def holm_adjust(values: Sequence[float]) -> list[float]:
    """Apply the Holm-Bonferroni correction to one family of p-values, keeping their order."""
    adjusted, highest = [0.0] * len(values), 0.0
    for rank, index in enumerate(sorted(range(len(values)), key=values.__getitem__)):
        adjusted[index] = highest = max(highest, min(1.0, (len(values) - rank) * values[index]))
    return adjusted
