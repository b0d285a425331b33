from pathlib import Path

import pytest

from openvlharness import Grade, Scorer, evaluate
from tests.support.evaluations import asked, doubler, doubles, number_in
from tests.support.http import Http

RIGHT, WRONG = "verdict: correct", "verdict: incorrect"


@pytest.fixture
def four(tmp_path):
    return doubles(tmp_path / "four.jsonl", 4)


def judged_by(server, key="empty"):
    Path("judge.yaml").write_text(
        f"{{model_name: wise, api_base: '{server.url}/v1/chat/completions', retry: 0, key: {key}}}"
    )
    return "--scorer", "judge", "--judge-config", "judge.yaml"


@pytest.mark.parametrize("failure", ["", Http(500, {"error": {"message": "oops"}})])
def test_a_judge_failure_is_counted_separately_and_retried(provider, evaluated, ovl, four, failure):
    replies = [RIGHT, RIGHT, WRONG, failure]
    judge = provider(lambda body: replies[number_in(body)])
    ran = evaluated(provider(doubler()), four, *judged_by(judge))
    assert "accuracy 50.00" in ran.out
    assert "Unjudged: 1 row, counted as wrong" in ran.out

    replies[3], judge.requests[:] = RIGHT, []
    again = ovl("eval", "--mode", "eval", "--data", four, "--json").summary
    assert (again["score"], again["unjudged"], asked(judge)) == (75, None, [3])


def test_a_dataset_with_no_score_fails_the_command(provider, evaluated, four):
    ran = evaluated(provider(doubler()), four, *judged_by(provider("Hmm.")))
    assert ran.status == 1
    assert "four yields no score" in ran.err


def test_a_judge_from_the_environment_is_used_only_when_named(provider, evaluated, four):
    judge = provider(WRONG)
    Path(".env").write_text(f"JUDGE_MODEL=wise\nJUDGE_API_BASE={judge.url}\n")
    assert evaluated(provider(doubler()), four, "--json").summary["score"] == 100
    assert judge.requests == []
    summary = evaluated(provider(doubler()), four, "--scorer", "judge", "--json").summary
    assert (summary["score"], summary["judge"]) == (0, "wise")


def test_infer_mode_then_eval_mode(provider, evaluated, ovl, four):
    flags = judged_by(provider(RIGHT, key="sk-judge-key"), key="sk-judge-key")
    ran = evaluated(provider(doubler()), four, *flags, "--mode", "infer", "--json")
    assert (ran.status, ran.summary["metric"]) == (0, None)
    later = "eval", "--mode", "eval", "--run-dir", ran.folder.parent
    assert "is not stored; give --judge-config" in ovl(*later).err
    assert "accuracy 100.00" in ovl(*later, *flags[2:]).out


def test_scoring_later_does_not_guess_between_models(provider, evaluated, ovl, four):
    evaluated(provider(doubler(wrong={0})), four, "--mode", "infer")
    evaluated(provider(doubler()), four, "--mode", "infer", "--model", "other")
    later = "eval", "--mode", "eval", "--data", four
    assert "has runs of other and scripted" in ovl(*later).err
    assert "accuracy 75.00" in ovl(*later, "--model", "scripted").out


def test_a_fixed_scorer_rescores_the_stored_answers(provider, agent_for, four):
    class Mine(Scorer):
        worth = 0.0

        async def grade(self, row, attempt, resources):
            return Grade(self.worth)

    agent = agent_for(server := provider(doubler()))
    assert evaluate(four, agent, scorer=Mine()).score == 0
    Mine.worth = 1.0
    assert evaluate(four, agent, scorer=Mine(), resume=True).score == 100
    assert len(server.requests) == 4


def test_a_rejected_judge_key_names_its_variable(provider, evaluated, four):
    judge = provider(RIGHT, key="right-key", may_refuse=True)
    ran = evaluated(provider(doubler()), four, *judged_by(judge, key="wrong-key"), "--json")
    assert ran.summary["unjudged"]["example"].endswith("set JUDGE_API_KEY")
