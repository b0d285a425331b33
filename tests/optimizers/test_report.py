"""A job's JSON report, during and after the run, and its HTML page in a real browser."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openvlharness.optimizers.report import find_jobs, job_report, word_diff
from tests.support.browser import chromium, offline_page
from tests.support.optimizer_models import (
    REFLECTION_MODEL,
    WINNING_INSTRUCTION,
    ScriptedModels,
    reflection_reply,
)
from tests.support.ui import MARKUP

WORDS = st.lists(st.sampled_from(["a", "the", "cat", "sat", "on"]), max_size=12)


@given(WORDS, WORDS)
@settings(max_examples=60, deadline=None, database=None, derandomize=True)
def test_a_word_diff_reconstructs_both_texts(old, new):
    runs = word_diff(" ".join(old), " ".join(new))
    assert " ".join(text for kind, text in runs if kind != "added").split() == old
    assert "".join(text for kind, text in runs if kind != "removed") == " ".join(new)


def test_a_running_job_can_be_read(run_scripted_job, tmp_path):
    views = []
    scripted_models = ScriptedModels(override=lambda *_: views.append(job_report(tmp_path / "j")))
    done = run_scripted_job(
        "gepa", scripted_models=scripted_models, out="j", rows=(4, 4, 4), budget=20, concurrency=1
    )
    assert {view["state"] for view in views} == {"running"}
    phases = [view["progress"]["phase"] for view in views]
    assert phases == ["optimize"] * 21 + ["validate"] * 8 + ["test"] * 8
    assert views[20]["budget"]["charged"] >= 17
    assert views[20]["prompts"][0]["diff"][-1] == ("added", WINNING_INSTRUCTION)
    assert views[-1]["test"] is None
    view = job_report(done.path)
    assert (view["state"], view["usage"]["total"]["calls"]) == (
        "finished",
        len(scripted_models.asked),
    )
    assert find_jobs(tmp_path) == [done.path]


@pytest.mark.parametrize(
    ("rows", "turns", "label"),
    [(4, False, "Chance could explain the difference"), (12, False, "Better"), (24, True, "Worse")],
)
def test_the_verdict_claims_no_more_than_the_test_shows(run_scripted_job, rows, turns, label):
    def overfitted(model, system, text, seed):
        is_test = (
            model != REFLECTION_MODEL and int(text.partition("item ")[2].partition(".")[0]) >= 8
        )
        return (
            "<answer>no</answer>" if turns and is_test and WINNING_INSTRUCTION in system else None
        )

    done = run_scripted_job(
        "gepa", scripted_models=ScriptedModels(override=overfitted), rows=(4, 4, rows), budget=14
    )
    assert job_report(done.path)["verdict"]["label"] == label


def test_the_page_shows_the_difference_the_curve_the_diff_and_the_cost(run_scripted_job):
    def marked_up(model, system, text, seed):
        return (
            reflection_reply(text, seed).replace(
                WINNING_INSTRUCTION, f"{WINNING_INSTRUCTION} </script>{MARKUP}"
            )
            if model == REFLECTION_MODEL
            else None
        )

    better = run_scripted_job(
        "gepa",
        "sequential",
        scripted_models=ScriptedModels(override=marked_up),
        rows=(4, 4, 12),
        budget=24,
    )
    kept = run_scripted_job("identity")
    with chromium() as browser:
        with offline_page(browser, better.path / "report.html") as page:
            assert page.locator(".headline").inner_text() == "+75.0 points"
            assert page.locator("ins").inner_text() == f"{WINNING_INSTRUCTION} </script>{MARKUP}"
            assert page.locator("#x").count() == 0
            assert page.locator("summary").all_inner_texts() == [
                "reader, unchanged",
                "writer, unchanged",
            ]
            assert page.locator("circle.validation").count() == 2
            assert (
                page.locator(".interval-plot .track").last.get_attribute("title")
                == "+32.3 to +96.3"
            )
            calls = page.locator(".usage tr").last.locator("td").first.inner_text()
            assert calls == str(len(better.scripted_models.asked))
            page.set_viewport_size({"width": 360, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
        with offline_page(browser, kept.path / "report.html") as page:
            assert page.locator(".headline").inner_text() == "No change"
