"""Members that write as real models do, under the tasks' real answer formats."""

import json

import pydantic
import pytest

from openvlharness.agents.types import Question
from openvlharness.benchmarks.text.gpqa import LetterFormat
from openvlharness.benchmarks.text.hotpotqa import ShortAnswerFormat
from openvlharness.teams.record import team_record
from tests.support.providers import call_reply, text_of
from tests.support.teams import replies_by_role, role_of, solve_with_team

LETTER_QUESTION = Question(("Which unit is it?",), format=LetterFormat())
SHORT_QUESTION = Question(("Where was he born?",), format=ShortAnswerFormat())
FIELDS = {"status": "completed", "summary": "s", "confidence": "high", "next": "n", "payload": {}}
REPORT = f"JSON_REPORT:\n{json.dumps(FIELDS)}\nEND_JSON_REPORT"


def delegate_call(worker):
    return call_reply(f"delegate_to_{worker}_worker", instructions="Go")


def requested_roles(server):
    return [role_of(body) for body in server.requests]


def test_a_terminating_manager_returns_the_teams_answer_without_a_retry(provider, build_team):
    manager = ["Let me plan.", delegate_call("solver"), "The team agrees. TERMINATE"]
    server = provider(replies_by_role(manager=manager, solver_worker=["Answer: D"]))
    answer = solve_with_team(build_team(server, "centralized", roles="gpqa"), LETTER_QUESTION)
    assert requested_roles(server) == ["manager", "manager", "solver_worker", "manager"]
    assert (answer.status, answer.value) == ("answered", "D")


@pytest.mark.parametrize(
    "mention",
    ['The sign reads "TERMINATE".', "I will write TERMINATE once it is checked.", "> TERMINATE"],
)
def test_mentioning_terminate_does_not_end_the_chat(provider, build_team, mention):
    server = provider(replies_by_role(manager=[f"Answer: A\n{mention}", "Answer: B\nTERMINATE"]))
    assert (
        solve_with_team(build_team(server, "centralized", roles="gpqa"), LETTER_QUESTION).value
        == "B"
    )


def test_a_workers_findings_need_no_answer(provider, build_team):
    manager = [delegate_call("verifier"), "Answer: B\nTERMINATE"]
    server = provider(replies_by_role(manager=manager, verifier_worker=["The sign is wrong."]))
    team = build_team(server, "centralized", roles="gpqa", communication="structured_soft")
    answer = solve_with_team(team, LETTER_QUESTION)
    assert (requested_roles(server), answer.degradations) == (
        ["manager", "verifier_worker", "manager"],
        [],
    )
    assert '"completed", "summary": "The sign is wrong."' in text_of(server.requests[-1])


def test_manager_instructions_reach_the_selected_speaker(provider, build_team):
    manager = ["Find the flux, solver.", "Agreed. TERMINATE"]
    roles = replies_by_role(manager=manager, solver_worker=["Answer: C"])
    choice = "The manager asked for it, so **solver_worker**."
    server = provider(lambda body: roles(body) if role_of(body) else choice)
    answer = solve_with_team(
        build_team(server, "centralized", roles="gpqa", next_speaker="model"), LETTER_QUESTION
    )
    assert requested_roles(server) == ["manager", None, "solver_worker", "manager"]
    assert "Find the flux, solver." in text_of(server.requests[2])
    assert answer.value == "C"


@pytest.mark.parametrize("end", ["That settles it. TERMINATE", "TERMINATE"])
@pytest.mark.parametrize(("last", "value"), [("Answer: A\nTERMINATE", "A"), ("No.", None)])
def test_a_manager_that_ends_with_no_answer_is_asked_once_with_the_transcript(
    provider, build_team, end, last, value
):
    manager = [delegate_call("solver"), end, last]
    server = provider(replies_by_role(manager=manager, solver_worker=["It is the weber."]))
    answer = solve_with_team(build_team(server, "centralized", roles="gpqa"), LETTER_QUESTION)
    assert (answer.value, len(server.requests)) == (value, 4)
    assert answer.status == ("answered" if value else "no_answer")
    assert "It is the weber." in text_of(server.requests[-1])


class Shelf(pydantic.BaseModel):
    cans: int = 0


def test_a_manager_repairs_its_own_typed_answer(provider, build_team):
    manager = [
        delegate_call("examiner"),
        "Not 4 but three. TERMINATE",
        '<answer>{"cans": 3}</answer>',
    ]
    server = provider(
        replies_by_role(manager=manager, examiner_worker=['<answer>{"cans": 4}</answer>'])
    )
    assert build_team(server, "centralized").ask("How many?", output=Shelf).value == Shelf(cans=3)


def test_a_peer_that_is_asked_again_keeps_its_reasons_and_its_report(provider, build_team):
    roles = replies_by_role(a=[f"{REPORT}\n\nFlux is in webers."], b=[f"{REPORT}\n\nAnswer: B"])
    server = provider(lambda body: roles(body) if role_of(body) else "Answer: A")
    settings = {"roles": dict.fromkeys("ab", "Solve."), "communication": "structured_soft"}
    answer = solve_with_team(build_team(server, "decentralized", **settings), LETTER_QUESTION)
    heard = [text_of(body) for body in server.requests if role_of(body) == "b"][-1]
    assert "Flux is in webers.\n\nAnswer: A" in heard
    assert team_record(answer.events)["communication_parse_rate"] == 1


@pytest.mark.parametrize("last", [REPORT, "I could not find where he was born, in any article."])
def test_a_closing_line_is_no_short_answer(provider, build_team, last):
    server = provider(last, "Answer: Salzburg")
    team = build_team(server, "single", roles="hotpotqa", communication="structured_soft")
    assert solve_with_team(team, SHORT_QUESTION).value == "Salzburg"


def test_a_report_is_not_read_as_the_answer(provider, build_team):
    doubt = json.dumps(FIELDS | {"next": "See whether the answer is A."})
    server = provider(f"Answer: Salzburg\nJSON_REPORT:\n{doubt}\nEND_JSON_REPORT")
    team = build_team(server, "single", roles="hotpotqa", communication="structured_soft")
    assert solve_with_team(team, SHORT_QUESTION).value == "Salzburg"


def test_a_report_is_not_read_as_a_typed_answer(provider, build_team):
    server = provider(f'{{"cans": 3}}\n\n{REPORT}')
    team = build_team(server, "single", communication="structured_soft")
    assert team.ask("How many?", output=Shelf).value == Shelf(cans=3)
