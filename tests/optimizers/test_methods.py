"""Each optimizer method's algorithm and rollout counts, against its published description."""

import itertools
import random
import re

import numpy as np
import pytest

from openvlharness.base.errors import ConfigError
from openvlharness.optimizers.methods import gepa
from openvlharness.optimizers.methods.hivemind import CoalitionGame
from openvlharness.optimizers.methods.mamut_gepa import parse_proposed_prompt
from openvlharness.optimizers.methods.mapro import LogFactor, map_assignment, parse_rating
from openvlharness.optimizers.methods.maspo import PairwiseWins, joint_score
from openvlharness.optimizers.methods.maspob import is_valid_variant, linucb_bonus
from openvlharness.optimizers.methods.tavo import without_overlay
from tests.support.optimizer_models import (
    REFLECTION_MODEL,
    TASK_MODEL,
    WINNING_INSTRUCTION,
    ScriptedModels,
    seed_prompt,
    seeded_fraction,
)

PUBLISHED = {"rows": (150, 50, 1), "phase": "optimize", "budget": 600}


def models_right_when(is_right):
    """Scripted models whose task model is right where `is_right(system, item)`."""

    def override(model, system, text, seed):
        if model == TASK_MODEL and "Reply with one number" not in text:
            item = int(text.partition("Name item ")[2].partition(".")[0])
            return f"<answer>{f'word{item}x' if is_right(system, item) else 'no'}</answer>"
        return None

    return ScriptedModels(override=override)


def test_gepa_pays_106_for_one_accepted_child(run_scripted_job):
    done = run_scripted_job("gepa", **PUBLISHED | {"budget": 112})
    assert [(step["spent"], step["parents"]) for step in done.steps("candidate")] == [
        (50, []),
        (106, [0]),
    ]
    assert (done.charged, done.stop_reason) == (112, "rollout_budget_spent")


def test_gepa_scores_the_rows_past_the_budget_as_wrong(run_scripted_job):
    done = run_scripted_job("gepa", budget=15, phase="optimize")
    assert [step["validation"] for step in done.steps("candidate")] == [0.25, 1 / 8]
    assert (done.charged, done.kept_the_seed) == (15, True)


def test_gepa_stops_on_a_plateau_or_after_five_passes(run_scripted_job):
    scripted_models = models_right_when(lambda system, item: False)
    assert (
        run_scripted_job(
            "gepa", scripted_models=scripted_models, rows=(3, 1, 1), phase="optimize"
        ).stop_reason
        == "max_full_evals"
    )
    counter = itertools.count()

    def newest_is_right(model, system, text, seed):
        if model == REFLECTION_MODEL:
            return f"```\nversion {next(counter)}.\n```"
        item, asked = (
            int(text.partition("item ")[2].partition(".")[0]),
            len(scripted_models.calls(TASK_MODEL)),
        )
        is_child = item < 12 and (asked - 9) % 14 >= 3  # 3 of the parent, 3 of the child, and 8
        return f"<answer>{f'word{item}x' if is_child else 'no'}</answer>"

    scripted_models = ScriptedModels(override=newest_is_right)
    done = run_scripted_job(
        "gepa", scripted_models=scripted_models, phase="optimize", concurrency=1
    )
    assert (done.stop_reason, done.charged) == ("full_eval_plateau", 8 + 3 * 14)


def test_gepa_merges_even_if_the_common_ancestor_scored_nothing(run_scripted_job, monkeypatch):
    def lottery(model, system, text, seed):
        """Each pair of prompts knows other items, and the seeds know none."""
        if model == REFLECTION_MODEL:
            return f"```\nversion {len(scripted_models.calls(REFLECTION_MODEL))}\n```"
        versions = re.findall(r"version \d+", system + text)
        item = re.search(r"Name item (\d+)", text)[1]
        is_right = versions and seeded_fraction(6, versions, item) < 0.5
        return f"{' '.join(versions)} <answer>{f'word{item}x' if is_right else 'no'}</answer>"

    options = {"roles": ["a", "b"], "rows": (6, 6, 1), "phase": "optimize", "budget": 90}
    options["method_settings"] = {"plateau": None, "max_full_evals": None}
    done = run_scripted_job(
        "gepa",
        "sequential",
        scripted_models=(scripted_models := ScriptedModels(override=lottery)),
        **options,
    )
    assert any(len(step["parents"]) == 2 for step in done.steps("candidate"))
    monkeypatch.setattr(gepa, "SCORE_OFFSET", 0)
    with pytest.raises(ValueError, match="weights"):  # the library's bug, which SCORE_OFFSET avoids
        run_scripted_job(
            "gepa",
            "sequential",
            scripted_models=(scripted_models := ScriptedModels(override=lottery)),
            **options,
        )


def test_mamut_gepa_tries_one_child_with_56(run_scripted_job):
    done = run_scripted_job("mamut_gepa", **PUBLISHED | {"budget": 56})
    assert (done.charged, done.stop_reason, done.kept_the_seed) == (56, "metric_call_cap", True)
    [call] = done.scripted_models.calls(REFLECTION_MODEL)
    assert call["sampling"].temperature == 0.7


@pytest.mark.parametrize(
    ("reply", "prompt"),
    [
        ("```\nno\n```\n<prompt>yes</prompt>", "yes"),
        ("```\nno\n```\n```\nyes\n```\n<prompt>no", "yes"),
        ("Here: <prompt> yes", "yes"),
        ("<prompt></prompt> Sorry.", ""),
        ("I cannot.", ""),
    ],
)
def test_mamut_gepa_reads_markers_then_fences_then_an_open_marker(reply, prompt):
    assert parse_proposed_prompt(reply) == prompt


def test_mipro_pays_for_its_demos_and_four_passes(run_scripted_job):
    done = run_scripted_job(
        "mipro", scripted_models=models_right_when(lambda *_: True), **PUBLISHED
    )
    assert 205 <= done.charged <= 208
    assert (done.kept_the_seed, done.stop_reason) == (True, "num_trials_complete")
    [none, some, first] = done.steps("demos")[0]["rows"]
    assert (none, len(some), first) == ([], done.charged - 204, ["r0", "r1", "r2", "r3"])
    assert set(done.steps("trial")[0]["choice"].values()) == {0}
    assert any(
        '"answer": "word' in call["system"] for call in done.scripted_models.calls(TASK_MODEL)
    )
    assert (
        sum(call["purpose"] == "notes" for call in done.scripted_models.calls(REFLECTION_MODEL))
        == 10
    )


def test_mapro_solves_the_published_chain():
    nodes, edges = (
        [[0.9, 0.6], [0.8, 0.7], [0.5, 0.9]],
        [[[0.2, 0.5], [0.9, 0.8]], [[0.9, 0.3], [0.4, 0.8]]],
    )
    factors = [LogFactor((name,), np.log(g)) for name, g in zip("abc", nodes, strict=True)]
    factors += [
        LogFactor(tuple(pair), np.log(g)) for pair, g in zip(("ab", "bc"), edges, strict=True)
    ]
    assert (best := map_assignment(factors)) == {"a": 1, "b": 1, "c": 1}
    assert np.exp(total_score(factors, best)) == pytest.approx(0.24192)
    assert map_assignment([LogFactor(("a", "b"), np.zeros((3, 3)))]) == {"a": 0, "b": 0}


def total_score(factors, assignment):
    return sum(f.table[tuple(assignment[name] for name in f.variables)] for f in factors)


def test_mapro_equals_brute_force_on_random_graphs():
    generator = np.random.default_rng(0)
    for _ in range(40):
        sizes = {name: generator.integers(1, 4) for name in "abcde"[: generator.integers(1, 6)]}
        pairs = [pair for pair in itertools.permutations(sizes, 2) if generator.random() < 0.35]
        factors = [
            LogFactor(names, np.log(generator.random([sizes[name] for name in names])))
            for names in (*((name,) for name in sizes), *pairs)
        ]
        every = (dict(zip(sizes, v, strict=True)) for v in np.ndindex(*sizes.values()))
        assert map_assignment(factors) == max(every, key=lambda each: total_score(factors, each))


def test_mapro_reads_ratings_on_any_scale():
    replies = ("0.8", "Score: 7/10", "85%", ".5", "-1", "900", "none")
    assert list(map(parse_rating, replies)) == [0.8, 0.7, 0.85, 0.5, 0, 1, None]


def test_mapro_scores_three_new_bundles_with_four_passes_of_budget(run_scripted_job):
    def prefers_the_newest(model, system, text, seed):
        if "Reply with one number" in text:
            return str(min(9, text.partition("The output to rate")[2].count("more")) / 10 + 0.05)
        if model == TASK_MODEL:
            return f"{'more ' * (system.count('.') - 1)}<answer>no</answer>"
        return None

    options = {
        "rows": (15, 1, 1),
        "phase": "optimize",
        "method_settings": {"patience": 4, "candidates": 2},
    }
    done = run_scripted_job(
        "mapro", scripted_models=ScriptedModels(override=prefers_the_newest), budget=60, **options
    )
    assert (done.charged, len(done.steps("round")), done.stop_reason) == (60, 3, "budget")
    assert done["optimization"]["usage"]["judge"]["calls"] == 3 * (2 * 3 + 2 * 3)
    scripted_models = ScriptedModels()
    with pytest.raises(ConfigError, match="raise --budget to 30"):
        run_scripted_job("mapro", scripted_models=scripted_models, budget=14, **options)
    assert not scripted_models.asked


def test_mapro_propagates_blame_and_stops_early(run_scripted_job):
    settings = {"candidates": 2, "probe_rows": 1}
    options = {
        "scripted_models": ScriptedModels(improvable=False),
        "rows": (4, 1, 1),
        "phase": "optimize",
    }
    done = run_scripted_job("mapro", "sequential", method_settings=settings, **options)
    assert (done.stop_reason, done.charged, len(done.steps("round"))) == ("patience", 4, 3)
    mutations = [
        call["text"]
        for call in done.scripted_models.calls(REFLECTION_MODEL)
        if call["purpose"] == "mutate"
    ]
    assert ["It looked nothing up." in text for text in mutations[:3]] == [False, True, False]


def test_maspo_weighs_its_three_win_rates():
    assert joint_score(0.6, local=0.8, lookahead=0.5) == 0.14
    assert joint_score(0.6, local=0.8) == 0.24
    assert joint_score(0.5, 0.5, 0.5) == joint_score(0.5, 0.5) == joint_score(0.5) == 0
    metric, ahead = (
        {"g": 0, "n": 1, "both": 0, "fine": 1, "lost": 0},
        {"n": 0, "both": 0, "lost": 0},
    )
    wins = PairwiseWins(metric, dict.fromkeys(metric, 1) | {"lost": 0}, ahead)
    assert wins.hard_rows() == ["both", "n", "g"]


def test_maspo_cancels_the_judges_position_bias(run_scripted_job):
    def biased(model, system, text, seed):
        if model == TASK_MODEL:
            return f"I was told {system[:90]} <answer>no</answer>"
        return "A" if "<answer>A</answer>" in text else None

    options = {"roles": ["looker", "writer"], "rows": (2, 1, 1), "phase": "optimize"}
    done = run_scripted_job(
        "maspo",
        "sequential",
        scripted_models=ScriptedModels(override=biased),
        method_settings={"max_depth": 1},
        **options,
    )
    assert (done.kept_the_seed, done.stop_reason) == (True, "maximum_search_depth")
    shown = [
        c["text"].partition("Output A:")[2] for c in done.scripted_models.calls(REFLECTION_MODEL)
    ]
    firsts = [WINNING_INSTRUCTION in text.partition("Output B:")[0] for text in shown if text]
    assert firsts.count(True) == firsts.count(False) == 2
    seeds = [line["record"]["request_seed"] for line in done.lines("records")]
    assert seeds[:2] == seeds[2:4]


def test_shapley_values_are_the_published_ones_and_add_up():
    named = dict(
        zip(
            ["", *"abc", "ab", "ac", "bc", "abc"], [0, 0.2, 0.4, 0, 0.8, 0.2, 0.2, 0.8], strict=True
        )
    )
    values = CoalitionGame("abc").shapley_values(
        {frozenset(name): value for name, value in named.items()}
    )
    assert values == pytest.approx({"a": 11 / 30, "b": 14 / 30, "c": -1 / 30})
    for size, orders in ((5, 0), (7, 6), (9, 4)):
        game = CoalitionGame.with_limit("abcdefghi"[:size], 40, generator := random.Random(0))
        assert (len(game.permutations), len(game.coalitions) <= 40) == (orders, True)
        worth = {coalition: generator.random() for coalition in game.coalitions}
        whole = worth[frozenset(game.players)] - worth[frozenset()]
        assert sum(game.shapley_values(worth).values()) == pytest.approx(whole)


@pytest.mark.parametrize(("roles", "cost"), [("abcd", 90), ("abc", 50)])
def test_hivemind_pays_for_whole_cycles_and_a_masked_member_never_speaks(
    run_scripted_job, roles, cost
):
    done = run_scripted_job(
        "hivemind", "sequential", roles=list(roles), budget=cost + 49, phase="optimize"
    )
    assert (done.charged, done.stop_reason) == (cost, "budget")
    for line in done.lines("records"):
        speakers = {said["member"] for said in line["record"]["messages"]}
        assert speakers == set(roles) - set(line["off"])
    calls = sum(len(line["record"]["messages"]) for line in done.lines("records"))
    assert len(done.scripted_models.calls(TASK_MODEL)) == calls


def test_hivemind_teaches_the_manager_every_third_cycle_and_needs_a_team(run_scripted_job):
    settings = {"train_batch": 1, "validation_batch": 1, "max_cycles": 3}
    done = run_scripted_job("hivemind", "centralized", method_settings=settings, phase="optimize")
    assert [step["target"] == "manager" for step in done.steps("cycle")] == [False, False, True]
    assert done.stop_reason == "max_cycles"
    scripted_models = ScriptedModels()
    with pytest.raises(ConfigError, match="single agent has none; choose a --topology"):
        run_scripted_job("hivemind", scripted_models=scripted_models)
    assert not scripted_models.asked


def test_maspob_exploration_bonus_shrinks_with_pulls():
    x = np.eye(12)[[0, 3, 6, 9]].sum(axis=0, keepdims=True)
    assert linucb_bonus(x, x[:0], 10) == pytest.approx([2])
    assert linucb_bonus(x, x, 10) == pytest.approx([0.312348], abs=1e-6)
    pulled = np.random.default_rng(0).normal(size=(5, 12))
    direct = x @ np.linalg.inv(np.eye(12) + 10 * pulled.T @ pulled) @ x.T
    assert linucb_bonus(x, pulled, 10) == pytest.approx(np.sqrt(direct[0]))


def test_maspob_makes_5_and_115_pulls(run_scripted_job, word_vectors, monkeypatch):
    fitted = []

    def fit(embedded, *_, **__):
        fitted.append(len(embedded))
        return lambda combinations: np.zeros(len(combinations))

    monkeypatch.setattr("openvlharness.optimizers.methods.maspob_surrogate.fit_surrogate", fit)
    done = run_scripted_job("maspob", **PUBLISHED)
    assert (fitted, done.charged) == (list(range(5, 121)), 600)
    [pool] = done.steps("variants")[0]["pools"].values()
    assert (len(set(pool)), pool[0]) == (20, seed_prompt("solver"))
    assert len({step["combination"][0] for step in done.steps("pull")}) == 20


@pytest.mark.weights
def test_maspob_finds_the_best_prompt_with_the_real_embedder(run_scripted_job):
    done = run_scripted_job(
        "maspob", method_settings={"variants": 5, "epochs": 60}, budget=45, phase="optimize"
    )
    assert WINNING_INSTRUCTION in done.incumbent["solver"]


def test_maspob_takes_only_variants_with_the_same_interface():
    seed = "Call OCR_Tool on {image}, tell the checker, and put `total` inside <answer></answer>."
    assert is_valid_variant(f"Be careful. {seed}", seed, ["checker", "writer"])
    for old, new in [
        *[("OCR_Tool", "OCR"), ("{image}", "it"), ("checker", "writer"), ("`total`", "total")],
        *[("</answer>", ""), ("Call", "```python\nCall"), ("Call", "x" * 8000)],
    ]:
        assert not is_valid_variant(seed.replace(old, new), seed, ["checker", "writer"])


def test_tavo_pays_274_for_constant_scores(run_scripted_job):
    done = run_scripted_job(
        "tavo", scripted_models=models_right_when(lambda *_: False), **PUBLISHED
    )
    assert (done.charged, done.stop_reason, done.kept_the_seed) == (274, "native_patience", True)


@pytest.mark.parametrize("mode", ["overlay", "hybrid", "paper"])
def test_tavo_overlay_can_be_removed(run_scripted_job, mode):
    settings = {"mode": mode, "rounds": 1, "credit": mode == "paper"}
    options = {"roles": ["looker", "writer"], "rows": (2, 4, 1), "phase": "optimize"}
    done = run_scripted_job("tavo", "sequential", method_settings=settings, **options)
    for role, prompt in done.incumbent.items():
        bare = seed_prompt(role) + ("" if mode == "overlay" else f" {WINNING_INSTRUCTION}")
        assert (without_overlay(prompt), prompt == bare) == (bare, mode == "paper")
    purposes = {call["purpose"] for call in done.scripted_models.calls(REFLECTION_MODEL)}
    assert ("credit" in purposes) == (mode == "paper")
