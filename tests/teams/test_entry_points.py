"""Teams through the command line, the Python API, the servers and the report."""

import json
import subprocess
import sys

import openai
import pydantic
import pytest

from openvlharness.config.documents import read_prompts
from tests.support.browser import chromium, offline_page
from tests.support.providers import ScriptedReply, call_reply, text_of
from tests.support.teams import replies_by_role

ANSWER = "<answer>2</answer>"


def server_flags(server):
    return "--model", "m", "--base-url", server.url


def test_ask_shows_who_says_what_and_the_vote(provider, ovl):
    server = provider(ANSWER, "<answer>two</answer>", "<answer>5</answer>")
    team = "--topology", "independent", "--team-size", "3", "--communication", "structured_soft"
    status, out, err = ovl(
        "ask", "How many?", *server_flags(server), *team, "--tools", "none", "--json"
    )
    record = json.loads(out)["extra_records"]["team"]
    assert (status, record["team_size"], record["communication_parse_rate"]) == (0, 3, 0)
    assert "Team (independent): solver_1, solver_2, solver_3" in err
    assert "1 for “5”" in err


def test_a_size_needs_a_topology(provider, ovl):
    status, _, err = ovl("ask", "How many?", *server_flags(provider("")), "--team-size", "3")
    assert (status, "choose a topology too (--topology)" in err) == (2, True)


@pytest.mark.parametrize(("temperature", "warned"), [(0, True), (0.7, False), (None, False)])
def test_identical_members_at_temperature_0_get_a_warning(provider, agent_for, temperature, warned):
    team = agent_for(provider(ANSWER), entry={"temperature": temperature}, topology="independent")
    notes = [getattr(event.body, "kind", None) for event in team.ask("How many?").events]
    assert (bool(team.warnings), "copies" in notes) == (warned, warned)


def test_typed_answers_vote_by_value(provider, build_team):
    class Shelf(pydantic.BaseModel):
        cans: int
        boxes: int

    said = {"a": '{"cans":1,"boxes":1}', "b": '{"cans":2,"boxes":0}', "c": '{"boxes":0, "cans":2}'}
    server = provider(
        replies_by_role(**{k: [f"<answer>{text}</answer>"] for k, text in said.items()})
    )
    team = build_team(server, "independent", roles=dict.fromkeys(said, "Count."))
    assert team.ask("What is there?", output=Shelf).value == Shelf(cans=2, boxes=0)


def test_the_chat_endpoint_serves_a_team(provider):
    server = provider(ANSWER)
    options = *server_flags(server), "--tools", "none", "--port", "0", "--topology", "decentralized"
    command = [sys.executable, "-m", "openvlharness", "serve", "api", *options, "--team-size", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "http://" in line)
            url = next(word for word in line.split() if word.startswith("http://"))
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
                messages = [{"role": "user", "content": "How many?"}]
                reply = client.chat.completions.create(model="any", messages=messages)
        finally:
            process.kill()
    assert (reply.choices[0].message.content, reply.usage.total_tokens) == ("2", 4 * 110)
    assert reply.openvlharness["team"]["topology"] == "decentralized"


@pytest.mark.parametrize(
    "options", [("--topology", "sequential"), ("--team-size", "2"), ("--prompts", "p.yaml")]
)
def test_mcp_rejects_a_team(ovl, options):
    status, _, err = ovl("serve", "mcp", *options)
    assert (status, f"no team or prompts; leave {options[0]} out" in err) == (2, True)


def test_the_report_shows_who_said_what_to_whom(provider, build_team, tmp_path):
    manager = [
        call_reply("delegate_to_b", instructions="Count <b>cups</b>"),
        f"{ANSWER}\nTERMINATE",
    ]
    server = provider(replies_by_role(a=manager, b=["Two cups."]))
    answer = build_team(server, "centralized", roles=dict.fromkeys("ab", "Count.")).ask("How many?")
    answer.save_report(file := tmp_path / "team.html")
    with chromium() as browser, offline_page(browser, file) as page:
        heads = page.locator(".message header").all_inner_texts()
        texts = page.locator(".message .prose").all_inner_texts()
    assert heads == ["a → b\ninstructions", "b → a", "a"]
    assert texts == ["Count <b>cups</b>", "Two cups.", "2"]


def test_drafted_prompts_are_ready_for_use(provider, ovl, monkeypatch, tmp_path):
    def draft(body):
        role = text_of(body).partition("The role: ")[2].split()[0]
        return f"<think>hm</think><prompt>You are the chart {role}.</prompt>"

    writer, server = provider(draft, key="secret", model="big"), provider(ANSWER)
    for name, value in {"MODEL": "big", "BASE_URL": writer.url, "API_KEY": "secret"}.items():
        monkeypatch.setenv(f"PROMPT_GEN_{name}", value)
    team = "--topology", "sequential", "--team-size", "2"
    assert ovl("draft-prompts", "Read charts", *team, "--out", "p.yaml")[:2] == (0, "p.yaml\n")
    assert list(read_prompts("p.yaml")) == ["examiner", "verifier"]
    assert all("Read charts" in text_of(body) for body in writer.requests)
    assert (
        ovl("ask", "?", *server_flags(server), *team, "--tools", "none", "--prompts", "p.yaml")[0]
        == 0
    )
    assert "You are the chart verifier." in text_of(server.requests[1])

    status, _, err = ovl("draft-prompts", "Read charts", "--out", "p.yaml")
    assert (status, "exists already" in err) == (2, True)
    other = provider("<prompt>Solve.</prompt>")
    assert ovl("draft-prompts", "Read charts", *server_flags(other), "--out", "q.yaml")[0] == 0
    assert "Authorization" not in other.received[-1].headers


def test_a_draft_that_is_cut_off_writes_nothing(provider, ovl, tmp_path):
    server = provider(ScriptedReply("<prompt>You are", finish="length"))
    status, _, err = ovl("draft-prompts", "Read charts", *server_flags(server), "--out", "p.yaml")
    assert (status, "raise its max_tokens" in err, list(tmp_path.iterdir())) == (1, True, [])
