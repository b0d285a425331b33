"""Each topology's calls, their order, and what each member sees."""

import re
import threading

import pytest

from openvlharness.agents.types import Question
from openvlharness.base.errors import ConfigError
from openvlharness.teams.formats import get_message_format
from openvlharness.teams.record import team_messages, team_record
from openvlharness.trajectory.events import HandedOff, events_of_type
from tests.support.http import Http
from tests.support.providers import ScriptedReply, call_reply, text_of
from tests.support.teams import (
    LetterFormat,
    Notebook,
    PatchFormat,
    replies_by_role,
    role_of,
    solve_with_team,
    tools_of,
)

QUESTION = Question(("Which is it?",), format=LetterFormat())
SIZES = pytest.mark.parametrize("size", [1, 2, 3, 4, 8, 10, 12])
FORMATS = pytest.mark.parametrize("form", ["freeform", "semi_structured", "structured_soft"])
MARKS = {"semi_structured": "[EVIDENCE_OR_TESTS]", "structured_soft": "END_JSON_REPORT"}
CONTRACT = "A program reads your answer"


def member_names(team):
    return [member.name for member in team.runtime.run(team.layout()).members]


def numbered_replies():
    """Replies that can each be found again."""
    numbers = iter(range(1000))
    return lambda body: f"reply-{next(numbers)}.\nAnswer: B"


def reply_numbers_in(body):
    return re.findall(r"reply-(\d+)\.\nAnswer", text_of(body))


def check_format(server, answer, form):
    for body in server.requests:
        system = body["messages"][0]["content"]
        assert {name: system.count(mark) for name, mark in MARKS.items()} == {
            name: int(name == form) for name in MARKS
        }
    for handed in events_of_type(answer.events, HandedOff):
        assert (
            handed.kind == "instructions"
            or not get_message_format(form).parse(handed.text).problems
        )


@SIZES
@FORMATS
def test_independent_members_run_concurrently_and_in_isolation(provider, build_team, size, form):
    everyone = threading.Barrier(size, timeout=60)
    server = provider(lambda body: (everyone.wait(), "Answer: B")[1])
    answer = solve_with_team(
        build_team(server, "independent", size, roles="gpqa", communication=form), QUESTION
    )
    assert (answer.value, len(server.requests)) == ("B", size)
    assert len({text_of(body) for body in server.requests}) == 1
    assert len({body["seed"] for body in server.requests}) == size
    assert CONTRACT in text_of(server.requests[0])
    assert not answer.degradations
    check_format(server, answer, form)


@SIZES
@FORMATS
def test_a_stage_reads_every_earlier_one_and_the_last_answers(provider, build_team, size, form):
    server = provider(numbered_replies())
    team = build_team(server, "sequential", size, roles="gpqa", communication=form)
    answer, stages = solve_with_team(team, QUESTION), member_names(team)
    assert [role_of(body) for body in server.requests] == [re.sub(r"_\d$", "", s) for s in stages]
    assert (len(stages), stages[-1], answer.member) == (size, "verifier", ("verifier",))
    for index, body in enumerate(server.requests):
        assert [message["role"] for message in body["messages"]] == ["system", "user"]
        assert reply_numbers_in(body) == [str(earlier) for earlier in range(index)]
        assert re.findall(r"## From (\w+)", text_of(body)) == stages[:index]
        is_last = index == size - 1
        assert (CONTRACT in text_of(body), LetterFormat.instruction in text_of(body)) == (
            is_last,
        ) * 2
    assert list(team_record(answer.events)["by_stage"]) == stages
    check_format(server, answer, form)


@SIZES
@FORMATS
@pytest.mark.parametrize("history", ["kept", "fresh"])
def test_a_debater_reads_only_the_round_before(provider, build_team, size, form, history):
    def reply(body):  # a seed counts up by one within a conversation, and by 1000 across them
        seed = body["seed"]
        peer = first.get(seed - 1, first.get(seed - 1000))
        return f"reply-{first.setdefault(seed, seed) if peer is None else 0}.\nAnswer: B"

    first = {}
    server = provider(reply)
    settings = {"roles": "gpqa", "communication": form, "debate_history": history}
    answer = solve_with_team(build_team(server, "decentralized", size, **settings), QUESTION)
    assert len(server.requests) == (2 * size if size > 1 else 1)
    assert [reply_numbers_in(body) for body in server.requests[:size]] == [[]] * size
    for body in server.requests[size:]:
        assert sorted(reply_numbers_in(body)) == sorted(map(str, first))
        roles = ["system", "user", *["assistant", "user"] * (history == "kept")]
        assert [message["role"] for message in body["messages"]] == roles
        assert text_of(body).count("## From") == size - 1
        assert "Which is it?" in str(body["messages"][-1])
    assert len(team_record(answer.events)["per_peer"]) == size
    check_format(server, answer, form)


@SIZES
@FORMATS
def test_workers_act_on_the_whole_transcript(provider, build_team, size, form):
    def reply(body):
        if role_of(body) != "manager":
            return said(body)
        if (worker := next(waiting, None)) is None:
            return "Answer: C\nTERMINATE"
        return call_reply(f"delegate_to_{worker}", instructions=f"job for {worker}")

    server, said = provider(reply), numbered_replies()
    team = build_team(server, "centralized", size, roles="gpqa", communication=form, max_turns=30)
    workers = member_names(team)[1:]
    waiting = iter(workers)
    answer = solve_with_team(team, QUESTION)
    assert (answer.value, answer.member, answer.degradations) == ("C", ("manager",), [])
    assert [role_of(body) == "manager" for body in server.requests] == [
        *[True, False] * (size - 1),
        True,
    ]
    assert tools_of(server.requests[0]) == sorted(f"delegate_to_{worker}" for worker in workers)
    for index, body in enumerate(server.requests):
        assert reply_numbers_in(body) == [str(earlier) for earlier in range(index // 2)]
        if index % 2:
            assert re.findall(r"job for (\w+)", text_of(body)) == workers[: index // 2 + 1]
    check_format(server, answer, form)


def test_only_the_first_delegation_acts_and_a_plain_reply_is_not_the_end(provider, build_team):
    both = [(f"delegate_to_{w}_worker", {"instructions": "Go"}) for w in ("verifier", "solver")]
    server = provider(
        replies_by_role(manager=[ScriptedReply(calls=both), "Answer: A", "Answer: B\nTERMINATE"])
    )
    answer = solve_with_team(build_team(server, "centralized", roles="gpqa"), QUESTION)
    assert list(map(role_of, server.requests)) == ["manager", "verifier_worker", *["manager"] * 2]
    assert answer.text == "Answer: B"
    assert [(said.member, said.to) for said in team_messages(answer.events)][:2] == [
        ("manager", ("verifier_worker",)),
        ("verifier_worker", ("manager",)),
    ]


def test_terminate_comes_before_calls_and_the_latest_answer_stands_in(provider, build_team):
    job = [("delegate_to_solver_worker", {"instructions": "Go"})]
    manager = [ScriptedReply(calls=job), ScriptedReply("TERMINATE", calls=job)]
    server = provider(replies_by_role(manager=manager, solver_worker=["Answer: D"]))
    answer = solve_with_team(build_team(server, "centralized", roles="gpqa"), QUESTION)
    assert (answer.value, answer.member, len(server.requests)) == ("D", ("solver_worker",), 3)
    assert [note.kind for note in answer.degradations] == ["worker_answer"]


@pytest.mark.parametrize(("size", "turns"), [(2, 8), (4, 16), (10, 16)])
@pytest.mark.parametrize(
    "forever", ["Hmm.", "", call_reply("delegate_to_solver_worker", instructions="Go")]
)
def test_a_manager_that_never_finishes_is_stopped(provider, build_team, size, turns, forever):
    server = provider(replies_by_role(manager=[forever], solver_worker=["No idea."]))
    answer = solve_with_team(build_team(server, "centralized", size, roles="gpqa"), QUESTION)
    assert answer.status == "limit"
    assert f"had not finished at the limit of {turns} turns" in answer.error
    assert len(server.requests) == turns + isinstance(
        forever, ScriptedReply
    )  # the manager speaks last
    assert "last turn" in text_of(server.requests[-1])


@pytest.mark.parametrize(("form", "jobs"), [("freeform", 2), ("semi_structured", 3)])
def test_worker_tool_calls_enter_the_transcript_only_in_freeform(provider, build_team, form, jobs):
    def reply(body):
        if role_of(body) == "manager":
            return call_reply("delegate_to_solver_worker", instructions="Go")
        return "Done." if body["messages"][-1]["role"] == "tool" else call_reply("write", line="x")

    server = provider(reply)
    team = build_team(server, "centralized", roles="gpqa", communication=form, max_turns=7)
    solve_with_team(team, Question(("Which?",), format=LetterFormat(), toolkit=Notebook()))
    assert list(map(role_of, server.requests)).count("manager") == jobs + 1
    assert ("1 lines written" in text_of(server.requests[-1])) == (form == "freeform")


def test_a_model_can_choose_the_next_speaker(provider, build_team):
    roles = replies_by_role(manager=["Who knows?"], verifier_worker=["Answer: C\nTERMINATE"])
    choices = iter(["nobody", "I pick verifier_worker."])
    server = provider(lambda body: roles(body) if role_of(body) else next(choices))
    answer = solve_with_team(
        build_team(server, "centralized", roles="gpqa", next_speaker="model"), QUESTION
    )
    order = ["manager", None, "analyzer_worker", "manager", None, "verifier_worker"]
    assert list(map(role_of, server.requests)) == order
    assert not any(map(tools_of, server.requests))
    assert (answer.value, answer.usage["next_speaker"].calls) == ("C", 2)


@pytest.mark.parametrize(
    "why",
    [
        {"roles": "toolhop"},
        {"entry": {"profile": {"calls_tools": False}}},
        {"agent": {"strategy": "direct"}},
        {"takes_tools": False},
    ],
)
def test_without_delegation_every_worker_reports_once(provider, build_team, why):
    settings = dict(why)
    server = provider(
        replies_by_role(), takes_tools=settings.pop("takes_tools", True), may_refuse=True
    )
    answer = build_team(server, "centralized", **settings).ask("Which is it?")
    assert (answer.text, len(server.requests)) == ("manager", 4)
    assert ["said-by" in text_of(body) for body in server.requests] == [False] * 3 + [True]
    assert text_of(server.requests[-1]).count("said-by") == 3


def test_the_majority_wins_and_members_without_an_answer_abstain(provider, build_team):
    replies = {"a": ["Pass."], "b": ["Answer: A"], "c": ["Answer: b"], "d": ["Answer: B"]}
    roles = dict.fromkeys(replies, "Solve it.")
    answer = solve_with_team(
        build_team(provider(replies_by_role(**replies)), "independent", roles=roles), QUESTION
    )
    record = team_record(answer.events)
    assert (answer.value, record["winner"], record["tie"]) == ("b", 2, False)
    assert [ballot["bucket"] for ballot in record["per_agent"]] == [None, 0, 1, 1]
    assert [note.kind for note in answer.degradations] == ["abstained"]


def test_a_tie_goes_to_the_bucket_with_the_lowest_member(provider, build_team):
    said = {"a": "Two.", "b": "3", "c": "three", "d": "2.0"}
    server = provider(
        replies_by_role(**{name: [f"<answer>{text}</answer>"] for name, text in said.items()})
    )
    answer = build_team(server, "independent", roles=dict.fromkeys(said, "Count.")).ask("How many?")
    assert (answer.text, team_record(answer.events)["tie"]) == ("Two.", True)


def test_when_all_abstain_there_is_no_answer(provider, build_team):
    answer = solve_with_team(build_team(provider(""), "independent", 2), QUESTION)
    assert (answer.status, team_record(answer.events)["winner"]) == ("no_answer", None)


@pytest.mark.parametrize("topology", ["independent", "sequential", "centralized", "decentralized"])
def test_an_unreachable_server_is_no_abstention(provider, build_team, topology):
    lead = (
        [call_reply("delegate_to_b", instructions="Go")]
        if topology == "centralized"
        else ["Answer: A"]
    )
    server = provider(replies_by_role(a=lead, b=[Http(503, {})], c=["Answer: A"]))
    toolkit = Notebook()
    team = build_team(server, topology, roles=dict.fromkeys("abc", "Solve."), entry={"retry": 0})
    answer = solve_with_team(team, Question(("Which?",), format=LetterFormat(), toolkit=toolkit))
    assert (answer.status, "503" in answer.error) == ("unavailable", True)
    assert toolkit.closed == len(toolkit.opened) > 0


def test_a_failed_stage_is_skipped(provider, build_team):
    server = provider(replies_by_role(solver=[Http(400, {"error": {"message": "no"}})]))
    answer = build_team(server, "sequential", 2, roles="gpqa").ask("Which?")
    assert (answer.text, [note.kind for note in answer.degradations]) == ("verifier", ["no_report"])
    assert team_record(answer.events)["communication_missing_roles"] == ["solver"]


@pytest.mark.parametrize(
    ("topology", "off", "roles"),
    [
        ("sequential", ["solver", "verifier"], ["analyzer", "critic"]),
        ("independent", ["solver_1", "solver_3"], ["solver"] * 2),
        ("decentralized", ["debater_2", "debater_4"], ["debater"] * 4),
        ("centralized", ["analyzer_worker", "solver_worker", "verifier_worker"], ["manager"]),
        ("sequential", ["analyzer", "solver", "critic", "verifier"], []),
    ],
)
def test_disabled_members_make_no_requests(provider, build_team, topology, off, roles):
    server = provider("Answer: A")
    answer = solve_with_team(build_team(server, topology, roles="gpqa").variant(off=off), QUESTION)
    assert list(map(role_of, server.requests)) == roles
    assert answer.status == ("answered" if roles else "no_answer")
    assert not any(name in text_of(body) for name in off for body in server.requests)
    assert all(CONTRACT in text_of(body) for body in server.requests[-1:])


def test_the_layout_lists_prompts_and_optional_members(provider, build_team):
    team = build_team(provider(""), "centralized", 3, roles="gpqa")
    layout = team.runtime.run(team.layout())
    assert layout.edges == (("manager", "analyzer_worker"), ("manager", "solver_worker"))
    assert layout.optional == ("analyzer_worker", "solver_worker")
    for change, message in [
        ({"off": ["manager"]}, "cannot do without its manager"),
        ({"off": ["solver"]}, "did you mean 'solver_worker'"),
        ({"prompts": {"manger": "x"}}, "did you mean 'manager'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            team.variant(**change)


@pytest.mark.parametrize(
    ("topology", "opened"),
    [
        ("single", 1),
        ("sequential", 1),
        ("centralized", 1),
        ("independent", 3),
        ("decentralized", 3),
    ],
)
def test_a_toolkit_is_opened_for_each_replica_and_its_patch_is_the_answer(
    provider, build_team, topology, opened
):
    def reply(body):
        if "lines written" in text_of(body):
            return "Done. TERMINATE"
        return call_reply("write", line={"a": "odd"}.get(role_of(body), "fix"))

    server, toolkit = provider(reply), Notebook(is_answer=True)
    team = build_team(server, topology, roles=dict.fromkeys("abc", "Mend it."))
    answer = solve_with_team(team, Question(("Mend it.",), format=PatchFormat(), toolkit=toolkit))
    assert len(toolkit.opened) == toolkit.closed == opened
    patches = {"single": "+odd", "centralized": "+odd", "sequential": "+odd\n+fix\n+fix"}
    assert answer.artefact == answer.value == patches.get(topology, "+fix")
    assert ("What it submits:\n+" in text_of(server.requests[-1])) == (topology == "decentralized")


def test_an_artefact_that_is_not_the_answer_does_not_affect_the_vote(provider, build_team):
    def reply(body):
        role = role_of(body)
        if "lines written" in text_of(body):
            return "Answer: A" if role == "a" else "Answer: B"
        return call_reply("write", line="other" if role == "b" else "same")

    team = build_team(provider(reply), "independent", roles=dict.fromkeys("abc", "Solve."))
    answer = solve_with_team(team, Question(("Which?",), format=LetterFormat(), toolkit=Notebook()))
    assert (answer.value, answer.artefact) == ("B", "+other")


@pytest.mark.parametrize(
    ("topology", "native"),
    [("single", True), ("independent", True), ("sequential", False), ("decentralized", False)],
)
def test_topologies_that_share_messages_get_the_question_as_text(
    provider, build_team, topology, native
):
    server = provider("Answer: A")
    in_text = Question(("Schemas in text",), format=LetterFormat())
    question = Question(("Native",), format=LetterFormat(), toolkit=Notebook(), as_text=in_text)
    solve_with_team(build_team(server, topology, roles="bfcl"), question)
    for body in server.requests:
        assert (bool(tools_of(body)), "Schemas" in text_of(body)) == (native, not native)


@pytest.mark.parametrize(("topology", "calls"), [("sequential", 3), ("decentralized", 8)])
def test_one_budget_serves_the_whole_team(provider, build_team, topology, calls):
    server = provider("Answer: A")  # each call costs 110 tokens
    cap = {"max_total_tokens": 450}
    size = 8 if topology == "sequential" else calls
    answer = solve_with_team(build_team(server, topology, size, roles="gpqa", agent=cap), QUESTION)
    assert (answer.value, len(server.requests)) == ("A", calls)
    assert "the cap of 450 tokens" in answer.degradations[0].text


@pytest.mark.parametrize(("agent", "calls"), [({}, 8), ({"max_iterations": 2}, 2)])
def test_each_member_has_a_step_limit(provider, build_team, agent, calls):
    def reply(body):
        return "Answer: A" if "last turn" in text_of(body) else call_reply("write", line="x")

    server = provider(reply)
    question = Question(("Which?",), format=LetterFormat(), toolkit=Notebook())
    solve_with_team(build_team(server, "independent", 2, roles="gpqa", agent=agent), question)
    assert len(server.requests) == 2 * calls
    assert "<answer>" not in text_of(server.requests[-1])
