"""The reviewer and its checklist."""

import pytest

from tests.support.code_agent import cell, confined, last_feedback, submit, verdict
from tests.support.http import Http
from tests.support.providers import text_of

pytestmark = confined
ITEMS = '[{"priority": "HIGH", "description": "The mask is right"}]'
PLAN = f"Measure.\n### CHECKLIST\n{ITEMS}"
OK, DOUBT = verdict("ok"), verdict("concern", "Wrong axis.")


@pytest.fixture
def reviewed(coder):
    def ask(server, max_steps=30, **reflection):
        reflection = {"enabled": True, **reflection}
        return coder(server, planning=True, max_steps=max_steps, reflection=reflection).ask("Why?")

    return ask


def test_periodic_review_updates_the_checklist(provider, reviewed):
    ticked = verdict("concern", "A loop.", {"op": "verify", "item_id": "chk_001", "note": "seen"})
    server = provider(PLAN, cell("1"), cell("2"), ticked, cell("3"), submit("x"), OK)
    answer = reviewed(server, every_steps=2)
    assert (answer.text, answer.usage["reviewer"].calls) == ("x", 2)
    assert "chk_001 [HIGH, PENDING] The mask is right" in last_feedback(server.requests[1])
    assert (
        server.requests[3]["max_tokens"],
        "Review the work" in last_feedback(server.requests[3]),
    ) == (*(2048, True),)
    assert "A reviewer warns: A loop." in last_feedback(server.requests[4])
    assert "Review the work" not in text_of(server.requests[4])
    assert "chk_001 [HIGH, VERIFIED] The mask is right (seen)" in last_feedback(server.requests[5])


def test_the_first_step_is_not_reviewed(provider, reviewed):
    answer = reviewed(provider(PLAN, cell("1"), submit("x"), OK), every_steps=1)
    assert (answer.text, answer.usage["reviewer"].calls) == ("x", 1)


@pytest.mark.parametrize("review", [DOUBT, "No idea.", Http(400, {"error": "no"})])
def test_a_concern_or_a_failed_review_rejects_the_answer(provider, reviewed, review):
    server = provider(PLAN, submit("left"), review, submit("right"), OK)
    assert reviewed(server).text == "right"
    assert "Your answer was not accepted" in last_feedback(server.requests[3])


@pytest.mark.parametrize(
    ("settings", "stands"),
    [
        ({"max_answer_attempts": 2}, "2"),
        ({"max_steps": 4}, "1"),
        ({"max_steps": 5}, "2"),
        ({"max_steps": 3, "min_steps_to_reject": None, "max_answer_attempts": None}, "3"),
    ],
)
def test_an_answer_is_accepted_when_no_attempts_or_steps_are_left(
    provider, reviewed, settings, stands
):
    server = provider(PLAN, *(reply for n in "123" for reply in (submit(n), DOUBT)))
    answer = reviewed(server, **settings)
    assert (answer.text, [note.kind for note in answer.degradations]) == (stands, ["doubted"])


def test_forced_answer_is_the_last_rejected_submission(provider, reviewed):
    server = provider(PLAN, submit("left"), DOUBT, cell("1"))
    answer = reviewed(server, max_steps=3, min_steps_to_reject=0)
    assert (answer.text, answer.termination_reason) == ("left", "max_steps")
    assert len(server.requests) == 5


@pytest.mark.parametrize("listed", ["", "\n### CHECKLIST\n[{priority: HIGH"])
def test_a_missing_or_malformed_checklist_is_retried(provider, reviewed, listed):
    server = provider(f"Measure.{listed}", ITEMS, submit("x"), OK)
    assert reviewed(server).usage["planner"].calls == 2
    assert ("does not parse" in text_of(server.requests[1])) == bool(listed)
    assert "chk_001 [HIGH, PENDING]" in last_feedback(server.requests[2])


def test_without_reflection_there_is_no_checklist(provider, coder):
    server = provider(PLAN, submit("x"))
    coder(server, planning=True).ask("Why?")
    assert "checklist" not in "".join(map(text_of, server.requests)).lower()
