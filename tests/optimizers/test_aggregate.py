"""The statistics over seeds, against examples that were worked with scipy and statsmodels."""

import json
from pathlib import Path

import pytest

from openvlharness.optimizers.aggregate import holm_adjust, mcnemar_p
from openvlharness.optimizers.sealed import write_sealed

# Supplies the fields that aggregation does not use.
RELEASED = json.loads((Path(__file__).parents[1] / "releases/0.1.0/job/result.json").read_text())
del RELEASED["sha256"]


def write_result(folder, seed, rows, won, lost, method="gepa", task="math", **changes):
    before = [0] * won + [1] * lost + [n % 2 for n in range(rows - won - lost)]
    after = [1] * won + [0] * lost + before[won + lost :]
    test = {
        "example_ids": [f"r{n}" for n in range(rows)],
        "baseline_scores": before,
        "deployed_scores": after,
        "baseline_mean": sum(before) / rows,
        "deployed_mean": sum(after) / rows,
        "delta_pp": 100 * (won - lost) / rows,
        "valid_for_aggregation": True,
    }
    cell = {"method": method, "task": task, "topology": "single", "framework": "langgraph"}
    cell |= {"communication": "freeform", "team_size": 1, "task_model": "m"}
    result = {
        "protocol_conformant": True,
        "grid_cell": cell,
        "cell_id": f"{method}{seed}",
        "optimizer_seed": seed,
        "condition_id": task,
        "method_settings": {},
        "reflection_model": "r",
        "optimization": RELEASED["optimization"] | {"budget": {"maximum": 600}},
        "selection": RELEASED["selection"]
        | {"fallback_reason": None if won or lost else "validation_tie"},
        "test": test | changes,
    }
    write_sealed(Path("jobs", folder, "result.json"), "result", RELEASED | result)


def write_cell(rows, changed, **names):
    for seed, (won, lost) in enumerate(changed):
        write_result(f"{'-'.join(names.values())}-{seed}", seed, rows, won, lost, **names)


@pytest.fixture
def aggregate_cells(ovl):
    def aggregated(*flags):
        status, _, err = ovl("optimize", "aggregate", "jobs", "--out", "all.json", *flags)
        assert status == 0, err
        return json.loads(Path("all.json").read_text())["cells"]

    return aggregated


@pytest.mark.parametrize(
    ("rows", "changed", "mean", "spread", "interval", "exact", "adjusted"),
    [
        (
            *(100, [(15, 3), (9, 3), (6, 0)], 8, 3.4641, [3.667, 13.333]),
            *([0.0075378, 0.1459961, 0.03125], [0.0226135, 0.1459961, 0.0625]),
        ),
        (
            10,
            [(4, 1), (0, 0), (2, 1)],
            13.3333,
            15.2753,
            [-6.667, 36.667],
            [0.375, 1, 1],
            [1, 1, 1],
        ),
    ],
)
def test_the_worked_examples(
    aggregate_cells, rows, changed, mean, spread, interval, exact, adjusted
):
    write_cell(rows, changed)
    [cell] = aggregate_cells()
    assert (cell["status"], cell["fallbacks"]) == ("complete", changed.count((0, 0)))
    assert [cell["mean_delta_pp"], cell["std_delta_pp"]] == pytest.approx([mean, spread], abs=1e-4)
    step = 100 / (3 * rows) + 1e-3
    assert cell["confidence_interval_delta_pp"] == pytest.approx(interval, abs=step)
    assert cell["per_seed_exact_mcnemar_p"] == pytest.approx(exact, abs=1e-7)
    assert cell["per_seed_mcnemar_p_holm"] == pytest.approx(adjusted, abs=1e-7)


def test_holm_is_monotonic_and_mcnemar_needs_binary_scores():
    assert holm_adjust([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert mcnemar_p([0, 0.5], [1, 1]) is None


@pytest.mark.parametrize(
    ("family", "sizes"), [("task", [6, 3, 6]), ("method", [6, 6, 3]), ("none", [3] * 3)]
)
def test_a_family_is_adjusted_together(aggregate_cells, family, sizes):
    for method, task in (("gepa", "apps"), ("gepa", "math"), ("tavo", "apps")):
        write_cell(20, [(10, 0)] * 3, method=method, task=task)
    adjusted = [cell["per_seed_mcnemar_p_holm"][0] for cell in aggregate_cells("--family", family)]
    assert adjusted == [size * 2 / 2**10 for size in sizes]


@pytest.mark.parametrize(
    ("folder", "seed", "changes", "problem"),
    [
        ("-2", 3, {}, "seed 2 is missing"),
        ("again", 1, {}, "seed 1 is there 2 times"),
        ("-2", 2, {"example_ids": ["r7"]}, "the seeds were tested on different rows"),
        ("-2", 2, {"valid_for_aggregation": False, "delta_pp": None}, "seed 2 has unusable rows"),
    ],
)
def test_an_incomplete_cell_has_no_statistics(aggregate_cells, folder, seed, changes, problem):
    write_cell(10, [(1, 0)] * 3)
    write_result(folder, seed, 10, 1, 0, **changes)
    [cell] = aggregate_cells()
    assert (cell["status"], cell["mean_delta_pp"]) == ("incomplete", None)
    assert problem in cell["problems"][0]


def test_real_jobs_are_summed_up_and_a_broken_seal_is_skipped(ovl, run_scripted_job):
    done = [run_scripted_job("gepa", seed=seed, rows=(4, 4, 4), budget=16) for seed in range(3)]
    status, out, err = ovl("optimize", "aggregate", ".")
    assert (status, out, err.count("not conformant")) == (1, "", 3)
    command = "optimize", "aggregate", ".", "job0", "--include-nonconformant"
    header, cell, *seeds = (line.split("\t") for line in ovl(*command)[1].splitlines())
    shown = dict(zip(header, cell, strict=True))
    assert [shown[key] for key in ("seeds", "base", "delta_pp")] == ["0,1,2", "0.2500", "+75.00"]
    assert [len(line) for line in seeds] == [12] * 3
    (file := done[1].path / "test.json").write_text(file.read_text().replace("75", "99"))
    status, _, err = ovl(*command)
    assert (status, "job1/test.json has changed" in err, "seed 1 is missing" in err) == (
        0,
        True,
        True,
    )
    assert ovl(*command, "--bootstrap", "99")[0] == ovl(*command[:2], "nowhere")[0] == 2
