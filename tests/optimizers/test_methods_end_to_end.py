"""Every method end to end, against a scripted model with and without a better prompt to find."""

import pytest

from openvlharness.config.documents import read_prompts
from openvlharness.optimizers.methods import METHODS
from tests.support.optimizer_models import TASK_MODEL, WINNING_INSTRUCTION, ScriptedModels

pytestmark = pytest.mark.usefixtures("word_vectors")

SEARCHING = [name for name in METHODS if name != "identity"]
QUICK = {
    "maspob": {"variants": 4, "epochs": 30, "warm_up": 6},
    "hivemind": {"train_batch": 2, "validation_batch": 2},
    "maspo": {"batch_size": 4, "steps_per_turn": 1},
    "mapro": {"candidates": 2, "probe_rows": 1},
}
BUDGETS = {"maspob": 40, "mipro": 24, "mapro": 8, "tavo": 14}
# perf/optimizer_worlds.py runs every topology, at the published sizes and settings.
TEAMS = {
    "gepa": ["sequential"],
    "mamut_gepa": ["decentralized"],
    "mipro": ["sequential"],
    "mapro": ["centralized", "decentralized"],
    "maspo": ["sequential", "centralized"],
    "hivemind": ["centralized", "independent"],
    "maspob": ["sequential"],
    "tavo": ["centralized"],
}
CELLS = [(method, topology) for method, teams in TEAMS.items() for topology in teams]
CELLS += [(method, "single") for method in SEARCHING if method != "hivemind"]


def smallest_topology(method):
    return "independent" if method == "hivemind" else "single"


@pytest.mark.parametrize(("method", "topology"), CELLS)
def test_the_best_prompt_is_found(run_scripted_job, method, topology):
    done = run_scripted_job(
        method,
        topology,
        method_settings=QUICK.get(method, {}),
        budget=BUDGETS.get(method, 30),
        rows=(4, 4, 4),
    )
    deployed = read_prompts(done.path / "prompts.yaml")
    assert WINNING_INSTRUCTION in deployed.get("looker", next(iter(deployed.values())))
    assert done["selection"]["fallback_reason"] is None
    assert (done["test"]["baseline_mean"], done["test"]["delta_pp"]) == (0.25, 75)


@pytest.mark.parametrize("method", METHODS)
def test_the_seed_stays_where_prompts_make_no_difference(run_scripted_job, method):
    scripted_models, settings = ScriptedModels(improvable=False), QUICK.get(method, {})
    done = run_scripted_job(
        method,
        smallest_topology(method),
        scripted_models=scripted_models,
        method_settings=settings,
        budget=30,
        rows=(4, 4, 8),
    )
    assert done["selection"]["fallback_reason"] == "validation_tie"
    assert read_prompts(done.path / "prompts.yaml") == done["job"]["seed_bundle"]["roles"]
    assert done["result"]["test"]["delta_pp"] == 0
    assert 0 < done["test"]["baseline_mean"] < 1
    assert len(done["test"]["evaluation_ids"]) == 1


@pytest.mark.parametrize(
    ("method", "concurrency"), [*zip(SEARCHING, [1, 3, 32, 7] * 2, strict=True)]
)
def test_the_budget_holds_when_a_fifth_of_the_calls_fail(run_scripted_job, method, concurrency):
    options = {"budget": 37, "phase": "optimize", "concurrency": concurrency, "faults": 0.2}
    done = run_scripted_job(
        method, smallest_topology(method), method_settings=QUICK.get(method, {}), **options
    )
    tries = [line["record"]["status"] for line in done.lines("attempts")]
    ledger = done["optimization"]["budget"]
    assert tries.count("infrastructure_failure") == ledger["infrastructure_failures"] > 0
    assert len(tries) - ledger["infrastructure_failures"] == ledger["charged"] <= 37


@pytest.mark.parametrize("method", [name for name in SEARCHING if name != "mapro"])
def test_a_tiny_budget_is_kept(run_scripted_job, method):
    settings = QUICK.get(method, {})
    done = run_scripted_job(
        method, smallest_topology(method), method_settings=settings, budget=1, phase="optimize"
    )
    assert done["optimization"]["status"] == "completed"
    assert len(done.scripted_models.calls(TASK_MODEL)) <= 1
