"""The reviewer and its checklist."""

import pytest

from tests.support.code_agent import (
    cell_reply,
    last_feedback,
    needs_confinement,
    submit_reply,
    verdict_reply,
)
from tests.support.http import Http
from tests.support.providers import text_of

pytestmark = needs_confinement
ITEMS = '[{"priority": "HIGH", "description": "The mask is right"}]'
PLAN = f"Measure.\n### CHECKLIST\n{ITEMS}"
OK, DOUBT = verdict_reply("ok"), verdict_reply("concern", "Wrong axis.")


@pytest.fixture
def ask_with_review(code_agent_for):
    def ask(server, max_steps=30, **reflection):
        reflection = {"enabled": True, **reflection}
        return code_agent_for(
            server, planning=True, max_steps=max_steps, reflection=reflection
        ).ask("Why?")

    return ask


def test_periodic_review_updates_the_checklist(provider, ask_with_review):
    ticked = verdict_reply(
        "concern", "A loop.", {"op": "verify", "item_id": "chk_001", "note": "seen"}
    )
    server = provider(
        PLAN, cell_reply("1"), cell_reply("2"), ticked, cell_reply("3"), submit_reply("x"), OK
    )
    answer = ask_with_review(server, every_steps=2)
    assert (answer.text, answer.usage["reviewer"].calls) == ("x", 2)
    assert "chk_001 [HIGH, PENDING] The mask is right" in last_feedback(server.requests[1])
    assert (
        server.requests[3]["max_tokens"],
        "Review the work" in last_feedback(server.requests[3]),
    ) == (*(2048, True),)
    assert "A reviewer warns: A loop." in last_feedback(server.requests[4])
    assert "Review the work" not in text_of(server.requests[4])
    assert "chk_001 [HIGH, VERIFIED] The mask is right (seen)" in last_feedback(server.requests[5])


def test_the_first_step_is_not_reviewed(provider, ask_with_review):
    answer = ask_with_review(provider(PLAN, cell_reply("1"), submit_reply("x"), OK), every_steps=1)
    assert (answer.text, answer.usage["reviewer"].calls) == ("x", 1)


@pytest.mark.parametrize("review", [DOUBT, "No idea.", Http(400, {"error": "no"})])
def test_a_concern_or_a_failed_review_rejects_the_answer(provider, ask_with_review, review):
    server = provider(PLAN, submit_reply("left"), review, submit_reply("right"), OK)
    assert ask_with_review(server).text == "right"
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
    provider, ask_with_review, settings, stands
):
    server = provider(PLAN, *(reply for n in "123" for reply in (submit_reply(n), DOUBT)))
    answer = ask_with_review(server, **settings)
    assert (answer.text, [note.kind for note in answer.degradations]) == (stands, ["doubted"])


def test_forced_answer_is_the_last_rejected_submission(provider, ask_with_review):
    server = provider(PLAN, submit_reply("left"), DOUBT, cell_reply("1"))
    answer = ask_with_review(server, max_steps=3, min_steps_to_reject=0)
    assert (answer.text, answer.termination_reason) == ("left", "max_steps")
    assert len(server.requests) == 5


@pytest.mark.parametrize("listed", ["", "\n### CHECKLIST\n[{priority: HIGH"])
def test_a_missing_or_malformed_checklist_is_retried(provider, ask_with_review, listed):
    server = provider(f"Measure.{listed}", ITEMS, submit_reply("x"), OK)
    assert ask_with_review(server).usage["planner"].calls == 2
    assert ("does not parse" in text_of(server.requests[1])) == bool(listed)
    assert "chk_001 [HIGH, PENDING]" in last_feedback(server.requests[2])


def test_without_reflection_there_is_no_checklist(provider, code_agent_for):
    server = provider(PLAN, submit_reply("x"))
    code_agent_for(server, planning=True).ask("Why?")
    assert "checklist" not in "".join(map(text_of, server.requests)).lower()
