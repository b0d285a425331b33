"""A job's phases, and how it handles failures, kills and edited files."""

import json
import re

import pytest

from openvlharness.base.errors import (
    ConfigError,
    InputError,
    OvlError,
    RejectedError,
    UnavailableError,
)
from openvlharness.base.text import json_hash
from openvlharness.optimizers.budget import ProtocolViolationError
from openvlharness.optimizers.methods.identity import Identity
from openvlharness.optimizers.methods.mipro import Mipro
from openvlharness.optimizers.report import job_report
from tests.support.optimizer_models import (
    REFLECTION_MODEL,
    TASK_MODEL,
    WINNING_INSTRUCTION,
    ScriptedModels,
    read_files_without_timings,
)
from tests.support.providers import ScriptedReply

SMALL = {"rows": (4, 4, 4), "budget": 16}


def item_of(text):
    return int(re.search(r"Name item (\d+)", text)[1])


def failing_models(where, error=None):
    def override(model, system, text, seed):
        if where(model, system, text):
            raise error or UnavailableError("http://gpu7.example:8000/v1 failed (HTTP 503)")

    return ScriptedModels(override=override)


def test_the_phases_have_their_own_decoding_and_the_test_comes_last(run_scripted_job):
    done = run_scripted_job("gepa", **SMALL)
    asked = [
        (item_of(call["text"]), call["sampling"]) for call in done.scripted_models.calls(TASK_MODEL)
    ]
    assert [sampling.temperature for _, sampling in asked] == [0.2] * 16 + [0] * 16
    assert [item >= 8 for item, _ in asked] == [False] * 24 + [True] * 8
    assert {(s.top_p, s.max_tokens, s.enable_thinking) for _, s in asked} == {(0.9, 32768, False)}
    [reflection] = done.scripted_models.calls(REFLECTION_MODEL)
    assert reflection["sampling"].to_dict() == {
        "max_tokens": 48000,
        "temperature": 1.0,
        "top_p": 1.0,
        "enable_thinking": True,
    }
    seeds = [
        {item_of(c["text"]): c["seed"] for c in done.scripted_models.asked[at:][:4]}
        for at in (-8, -4)
    ]
    assert seeds[0] == seeds[1]
    for name in ("job", "optimization", "selection", "test", "result"):
        stored = done[name]
        assert stored.pop("sha256") == json_hash(stored)
    assert not any(
        str(done.path.parent) in text for text in read_files_without_timings(done.path).values()
    )


@pytest.mark.parametrize(
    ("misdeed", "message"),
    [
        (lambda s: s.run(s.best, ["r8"]), "neither a training nor a validation row"),
        (lambda s: s.question("r8"), "neither a training"),
        (lambda s: s.gold("r8"), "neither a training"),
        (lambda s: s.run(s.best, ["r0", "r0"]), "twice"),
        (lambda s: s.run(s.best | {"solver": " "}, ["r0"]), "a prompt for each role"),
    ],
)
def test_a_method_cannot_reach_the_test_rows(
    run_scripted_job, monkeypatch, tmp_path, misdeed, message
):
    monkeypatch.setattr(Identity, "run", lambda _, search: misdeed(search))
    with pytest.raises(ProtocolViolationError, match=message):
        run_scripted_job(
            "identity", scripted_models=(scripted_models := ScriptedModels()), out="j", **SMALL
        )
    assert not scripted_models.asked
    assert job_report(tmp_path / "j")["search"]["failure_kind"] == "contract_failure"


def test_an_incumbent_with_other_roles_is_not_deployed(run_scripted_job, monkeypatch):
    monkeypatch.setattr(Identity, "run", lambda _, search: search.adopt(search.best | {"x": "y"}))
    assert (
        run_scripted_job("identity", **SMALL)["selection"]["fallback_reason"]
        == "invalid_incumbent_bundle"
    )


@pytest.mark.parametrize(("method", "topology"), [("tavo", "decentralized"), ("maspo", "single")])
def test_the_same_replies_give_the_same_files_at_any_concurrency(
    run_scripted_job, method, topology
):
    first, second = (run_scripted_job(method, topology, concurrency=n, **SMALL) for n in (1, 8))
    assert first["selection"]["selected_candidate"]
    assert read_files_without_timings(first.path) == read_files_without_timings(second.path)
    assert (first.path / "result.json").read_bytes() == (second.path / "result.json").read_bytes()
    assert run_scripted_job(method, topology, seed=1, **SMALL).lines("records") != first.lines(
        "records"
    )


@pytest.mark.parametrize(
    "method", ["gepa", "mipro", "mapro", "maspo", "maspob", "tavo", "hivemind"]
)
def test_an_interrupted_search_pays_for_nothing_twice(run_scripted_job, word_vectors, method):
    settings = {"variants": 3, "epochs": 5} if method == "maspob" else {}
    settings |= {"candidates": 2, "probe_rows": 1, "max_iters": 2} if method == "mapro" else {}
    options = SMALL | {"concurrency": 1, "method_settings": settings, "phase": "optimize"}
    cell = method, "independent" if method == "hivemind" else "single"
    whole = run_scripted_job(*cell, **options)
    cut = len(whole.scripted_models.asked) * 2 // 3
    first = failing_models(lambda *_: len(first.asked) > cut, ConfigError("stop"))
    with pytest.raises(OvlError, match="stop"):
        run_scripted_job(*cell, scripted_models=first, out="cut", **options)
    resumed = run_scripted_job(*cell, out="cut", **options)
    assert read_files_without_timings(resumed.path) == read_files_without_timings(whole.path)
    assert (
        len(resumed.scripted_models.asked) <= len(whole.scripted_models.asked) - cut + 1
    )  # a team's half-done row


def test_a_resumed_search_that_diverges_stays_within_budget(
    run_scripted_job, monkeypatch, tmp_path
):
    run_scripted_job("mipro", out="j", phase="optimize", **SMALL)
    (tmp_path / "j" / "optimization.json").unlink()
    monkeypatch.setattr(Mipro, "run", lambda _, s: s.run(s.best | {"solver": "new"}, ["r0"]))
    with pytest.raises(InputError, match="would exceed the budget"):
        run_scripted_job(
            "mipro", out="j", scripted_models=(scripted_models := ScriptedModels()), **SMALL
        )
    assert not scripted_models.asked


@pytest.mark.parametrize(
    "reply", ["", "```\n \n```", ScriptedReply("```\nConsult the", finish="length"), "long"]
)
def test_a_bad_candidate_loses_and_the_search_goes_on(run_scripted_job, reply):
    def override(model, system, text, seed):
        if "x" * 999 in system:
            raise RejectedError("the request is too long", "too_long")
        if model == REFLECTION_MODEL and len(scripted_models.calls(REFLECTION_MODEL)) == 1:
            return "x" * 1000 if reply == "long" else reply
        return None

    done = run_scripted_job(
        "gepa",
        scripted_models=(scripted_models := ScriptedModels(override=override)),
        rows=(4, 4, 4),
        budget=20,
    )
    assert WINNING_INSTRUCTION in done["selection"]["deployed_bundle"]["roles"]["solver"]
    assert done["optimization"]["budget"]["infrastructure_failures"] == 0
    assert any("too long" in text for text in job_report(done.path)["warnings"]) == (
        reply == "long"
    )


@pytest.mark.parametrize(
    "error", [None, RejectedError("bad field"), RejectedError("long", "too_long")]
)
def test_a_dead_reflection_model_stops_the_job_until_it_is_back(run_scripted_job, tmp_path, error):
    scripted_models = failing_models(lambda model, *_: model == REFLECTION_MODEL, error)
    with pytest.raises(OvlError, match=f"the reflection model .*: .*{error or 'HTTP 503'}"):
        run_scripted_job("gepa", scripted_models=scripted_models, out="j", rows=(4, 4, 4))
    assert len(scripted_models.calls(TASK_MODEL)) == 4 + 3
    view = job_report(tmp_path / "j")
    assert (view["state"], view["budget"]["charged"]) == ("stopped", 7)
    assert not any("gpu7" in text for text in read_files_without_timings(tmp_path / "j").values())
    assert run_scripted_job("gepa", out="j", rows=(4, 4, 4))["test"]["delta_pp"] == 75


def test_a_task_model_that_refuses_everything_does_not_burn_the_budget(run_scripted_job):
    scripted_models = failing_models(lambda *_: True, RejectedError("unknown field"))
    with pytest.raises(OvlError, match="no row could be put to the model: unknown field"):
        run_scripted_job("gepa", scripted_models=scripted_models, out="j", **SMALL)
    assert len(scripted_models.asked) == 4
    assert run_scripted_job("gepa", out="j", **SMALL)["test"]["delta_pp"] == 75


def test_a_baseline_that_was_refused_throughout_is_not_kept(run_scripted_job):
    with pytest.raises(OvlError, match="no row could be put to the model"):
        run_scripted_job(
            "identity",
            scripted_models=failing_models(lambda *_: True, RejectedError("no")),
            out="j",
            **SMALL,
        )
    assert (
        run_scripted_job("identity", out="j", **SMALL)["selection"]["baseline_validation_score"]
        == 0.25
    )


def test_an_unusable_rollout_ends_the_search_and_the_seed_stays(run_scripted_job):
    scripted_models = failing_models(
        lambda model, system, text: WINNING_INSTRUCTION in system and item_of(text) == 5
    )
    done = run_scripted_job("gepa", scripted_models=scripted_models, **SMALL)
    tries = [line["record"] for line in done.lines("attempts") if line["record"]["error"]]
    assert (len(tries), len({record["request_seed"] for record in tries})) == (3, 1)
    assert done["optimization"]["failure_kind"] == "infrastructure_invalid"
    assert done["selection"]["fallback_reason"] == "infrastructure_invalid_optimization"
    assert done["test"]["delta_pp"] == 0


def test_an_outage_leaves_a_search_that_can_be_resumed(run_scripted_job, tmp_path):
    options = SMALL | {"evaluation_cache": tmp_path / "shared"}
    run_scripted_job("identity", **options)
    scripted_models = failing_models(lambda *_: len(scripted_models.asked) > 9)
    with pytest.raises(OvlError, match="no rollout can be scored: <server>/v1 failed"):
        run_scripted_job("gepa", scripted_models=scripted_models, out="j", **options)
    assert run_scripted_job("gepa", out="j", **options)["test"]["delta_pp"] == 75


def test_a_job_with_no_model_output_can_be_replaced(run_scripted_job):
    wrong = {"services": {"models": {"main": {"name": "typo", "base": "http://127.0.0.1:1/v1"}}}}
    with pytest.raises(OvlError, match="no rollout can be scored"):
        run_scripted_job(
            "gepa", scripted_models=failing_models(lambda *_: True), config=wrong, out="j", **SMALL
        )
    assert read_files_without_timings(
        run_scripted_job("gepa", out="j", **SMALL).path
    ) == read_files_without_timings(run_scripted_job("gepa", **SMALL).path)


def test_a_test_with_unusable_rows_is_completed_on_resume(run_scripted_job):
    scripted_models = failing_models(
        lambda model, system, text: WINNING_INSTRUCTION in system and item_of(text) == 9
    )
    done = run_scripted_job("gepa", scripted_models=scripted_models, out="j", **SMALL)
    assert (done["result"]["status"], done["test"]["delta_pp"]) == ("incomplete", None)
    assert not done["result"]["test"]["valid_for_aggregation"]
    [partial] = done.path.glob("evaluations/*.partial.jsonl")
    partial.write_bytes(partial.read_bytes() + b'{"example_id": "r9", "sta')
    done = run_scripted_job("gepa", out="j", **SMALL)
    assert [item_of(call["text"]) for call in done.scripted_models.asked] == [9]
    assert (done["result"]["status"], done["test"]["delta_pp"]) == ("completed", 75)
    assert not partial.exists()


def test_validation_rows_that_keep_failing_can_be_accepted(run_scripted_job):
    run_scripted_job("gepa", out="j", phase="optimize", **SMALL)
    scripted_models = failing_models(
        lambda model, system, text: WINNING_INSTRUCTION in system and item_of(text) == 5
    )
    with pytest.raises(OvlError, match=r"1 validation row could not .* --accept-unusable"):
        run_scripted_job("gepa", scripted_models=scripted_models, out="j", **SMALL)
    done = run_scripted_job(
        "gepa", scripted_models=scripted_models, out="j", accept_unusable=True, **SMALL
    )
    assert done["selection"]["fallback_reason"] == "invalid_record:r5:infrastructure_failure"
    assert done["test"]["delta_pp"] == 0


def test_the_phases_run_one_by_one_and_baselines_are_shared(run_scripted_job, tmp_path):
    options = SMALL | {"evaluation_cache": tmp_path / "shared"}
    with pytest.raises(InputError, match=r"selection\.json is missing"):
        run_scripted_job("gepa", out="j", phase="test", **options)
    phases = ("optimize", "validate", "test", "all")
    done = [run_scripted_job("gepa", out="j", phase=phase, **options) for phase in phases]
    assert [len(each.scripted_models.calls(TASK_MODEL)) for each in done] == [16, 8, 8, 0]
    other = run_scripted_job("identity", **options)
    assert (other.scripted_models.asked, other.stop_reason) == ([], "identity_no_search")
    assert other["job"]["condition_id"] == done[0]["job"]["condition_id"]
    assert run_scripted_job("identity", seed=1, **options).scripted_models.asked


def test_a_changed_or_missing_file_is_refused_by_name(run_scripted_job):
    done = run_scripted_job("gepa", out="j", **SMALL)
    files = [path for path in done.path.rglob("*.*") if path.suffix in (".json", ".jsonl", ".yaml")]
    assert len(files) > 15
    for path in files:
        original = path.read_text()
        path.write_text(re.sub(r'ROLE|(?<="cell_id": ")|(?<=:)\d|(?<=: )\d', "7", original))
        with pytest.raises(InputError, match=re.escape(str(path))):
            run_scripted_job("gepa", out="j", **SMALL)
        path.unlink()
        if path.name not in ("result.json", "prompts.yaml"):  # they follow from the rest
            with pytest.raises(InputError, match=f"{path.name} is missing"):
                run_scripted_job("gepa", out="j", **SMALL)
        path.write_text(original)
    stored = done["optimization"] | {"stop_reason": "edited"}
    del stored["sha256"]
    (done.path / "optimization.json").write_text(json.dumps(stored | {"sha256": json_hash(stored)}))
    with pytest.raises(InputError, match=r"optimization\.json has changed since the selection"):
        run_scripted_job("gepa", out="j", **SMALL)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"budget": 17}, "budget was 16 and is 17"),
        ({"method_settings": {"plateau": 9}}, "method_settings.plateau was not set and is 9"),
        ({"rows": (5, 4, 4)}, "split_sizes.train was 4 and is 5"),
        ({"config": {"team": {"prompts": {"solver": "Other."}}}}, "the prompts differ"),
    ],
)
def test_another_job_is_refused_with_the_difference(run_scripted_job, change, said):
    run_scripted_job("gepa", out="j", phase="optimize", **SMALL)
    with pytest.raises(InputError, match=rf"job\.json is another job \({said}"):
        run_scripted_job("gepa", out="j", **SMALL | change)
