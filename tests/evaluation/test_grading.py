import asyncio
from pathlib import Path

import pytest

from openvlharness import Grade, InputError, Scorer, evaluate
from tests.support.evaluations import (
    doubling_model,
    requested_row_numbers,
    row_number_in,
    write_doubling_dataset,
)
from tests.support.http import Http

RIGHT, WRONG = "verdict: correct", "verdict: incorrect"


@pytest.fixture
def four_row_dataset(tmp_path):
    return write_doubling_dataset(tmp_path / "four.jsonl", 4)


def judge_flags(server, key="empty"):
    Path("judge.yaml").write_text(
        f"{{model_name: wise, api_base: '{server.url}/v1/chat/completions', retry: 0, key: {key}}}"
    )
    return "--scorer", "judge", "--judge-config", "judge.yaml"


@pytest.mark.parametrize("failure", ["", Http(500, {"error": {"message": "oops"}})])
def test_a_judge_failure_is_counted_separately_and_retried(
    provider, run_eval, ovl, four_row_dataset, failure
):
    replies = [RIGHT, RIGHT, WRONG, failure]
    judge = provider(lambda body: replies[row_number_in(body)])
    ran = run_eval(provider(doubling_model()), four_row_dataset, *judge_flags(judge))
    assert "accuracy 50.00" in ran.out
    assert "Unjudged: 1 row, counted as wrong" in ran.out

    replies[3], judge.requests[:] = RIGHT, []
    again = ovl("eval", "--mode", "eval", "--data", four_row_dataset, "--json").summary
    assert (again["score"], again["unjudged"], requested_row_numbers(judge)) == (75, None, [3])


def test_a_dataset_with_no_score_fails_the_command(provider, run_eval, four_row_dataset):
    ran = run_eval(provider(doubling_model()), four_row_dataset, *judge_flags(provider("Hmm.")))
    assert ran.status == 1
    assert "four yields no score" in ran.err


def test_a_judge_from_the_environment_is_used_only_when_named(provider, run_eval, four_row_dataset):
    judge = provider(WRONG)
    Path(".env").write_text(f"JUDGE_MODEL=wise\nJUDGE_API_BASE={judge.url}\n")
    assert run_eval(provider(doubling_model()), four_row_dataset, "--json").summary["score"] == 100
    assert judge.requests == []
    summary = run_eval(
        provider(doubling_model()), four_row_dataset, "--scorer", "judge", "--json"
    ).summary
    assert (summary["score"], summary["judge"]) == (0, "wise")


def test_infer_mode_then_eval_mode(provider, run_eval, ovl, four_row_dataset):
    flags = judge_flags(provider(RIGHT, key="sk-judge-key"), key="sk-judge-key")
    ran = run_eval(
        provider(doubling_model()), four_row_dataset, *flags, "--mode", "infer", "--json"
    )
    assert (ran.status, ran.summary["metric"]) == (0, None)
    later = "eval", "--mode", "eval", "--run-dir", ran.folder.parent
    assert "is not stored; give --judge-config" in ovl(*later).err
    assert "accuracy 100.00" in ovl(*later, *flags[2:]).out


def test_scoring_later_does_not_guess_between_models(provider, run_eval, ovl, four_row_dataset):
    run_eval(provider(doubling_model(wrong={0})), four_row_dataset, "--mode", "infer")
    run_eval(provider(doubling_model()), four_row_dataset, "--mode", "infer", "--model", "other")
    later = "eval", "--mode", "eval", "--data", four_row_dataset
    assert "has runs of other and scripted" in ovl(*later).err
    assert "accuracy 75.00" in ovl(*later, "--model", "scripted").out


def test_a_fixed_scorer_rescores_the_stored_answers(provider, agent_for, four_row_dataset):
    class Mine(Scorer):
        worth = 0.0

        async def grade(self, row, attempt, resources):
            return Grade(self.worth)

    agent = agent_for(server := provider(doubling_model()))
    assert evaluate(four_row_dataset, agent, scorer=Mine()).score == 0
    Mine.worth = 1.0
    assert evaluate(four_row_dataset, agent, scorer=Mine(), resume=True).score == 100
    assert len(server.requests) == 4


@pytest.mark.parametrize(
    ("result", "is_async", "cause"),
    [
        (Grade(7), True, "gave 7; a score is from 0 to 1"),
        (1.0, True, "must return a Grade, not float"),
        (Grade(1), False, "must be an `async def`"),
    ],
)
def test_a_mistake_in_a_scorer_is_named(
    provider, agent_for, four_row_dataset, result, is_async, cause
):
    class Mine(Scorer):
        def grade(self, row, attempt, resources):
            return asyncio.sleep(0, result) if is_async else result

    agent = agent_for(provider(doubling_model()))
    with pytest.raises(InputError, match=f"Mine.grade {cause}"):
        evaluate(four_row_dataset, agent, scorer=Mine())
    with pytest.raises(InputError, match=r"pass an instance, Mine\(\)"):
        evaluate(four_row_dataset, agent, scorer=Mine)
    with pytest.raises(InputError, match="a name or a Scorer, not function"):
        evaluate(four_row_dataset, agent, scorer=lambda row, attempt: 1)


def test_a_rejected_judge_key_names_its_variable(provider, run_eval, four_row_dataset):
    judge = provider(RIGHT, key="right-key", may_refuse=True)
    model = provider(doubling_model())
    ran = run_eval(model, four_row_dataset, *judge_flags(judge, key="wrong-key"), "--json")
    assert (ran.status, model.requests) == (1, [])  # found before any inference
    assert "set JUDGE_API_KEY" in ran.err
