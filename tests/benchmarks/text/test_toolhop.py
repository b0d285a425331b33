import pytest

from openvlharness.base.errors import ConfigError, ToolError
from openvlharness.benchmarks.text.toolhop import AnswerTagFormat
from tests.support.code_agent import cell_reply, submit_reply
from tests.support.providers import call_reply, text_of
from tests.support.teams import solve_with_team, tools_of
from tests.support.text_tasks import toolhop_row


@pytest.mark.parametrize(
    ("gold", "reply", "last_result", "with_result", "without"),
    [
        ("289", "<answer>1</answer> no: <answer>289.0</answer>", None, 1, 1),
        ("289", "<answer>about 289</answer>", None, 0, 0),
        ("Ida Lund", "It is IDA LUND.", None, 1, 1),
        ("1", "<answer>2</answer>", '{"year": 1907}', 1, 0),
        ("1907", "", "1907", 0, 0),
    ],
)
async def test_the_last_tool_result_is_credited_apart(
    grade, gold, reply, last_result, with_result, without
):
    official = await grade("toolhop", toolhop_row(gold), reply, last_result)
    strict = await grade("toolhop", toolhop_row(gold), reply, last_result, credit_tool_result=False)
    assert (official.score, strict.score) == (with_result, without)
    assert official.details == {"with_tool_result": with_result, "answer_only": without}


def test_the_last_tag_votes_and_an_empty_one_does_not():
    form = AnswerTagFormat()
    assert form.same(form.read("<answer>1</answer><answer>1,907.0</answer>"), "1907")
    assert form.read("<answer> </answer>") is None


def test_the_functions_run_only_with_allow_code(text_benchmark, resources, monkeypatch):
    with pytest.raises(ConfigError, match="--allow-code, or set TOOLHOP_ALLOW_DATASET_EXEC=1"):
        text_benchmark("toolhop").check(resources)
    monkeypatch.setenv("TOOLHOP_ALLOW_DATASET_EXEC", "1")
    text_benchmark("toolhop").check(resources)


async def test_functions_with_the_same_name_keep_their_own_sources(open_workspace):
    dated = "def look(town):\n    return [datetime(2000, 1, 1) + timedelta(1), datetime.date.min]"
    row = toolhop_row("1", ("look", dated), ("look", "def look(town):\n    return town * 50"))
    async with open_workspace("toolhop", row, tool_result_chars=60) as (workspace, use):
        assert await use("look__1", town="ab") == '"' + ("ab" * 50)[:59] + " [cut]"
        assert await use("look__0", town="") == '["2000-01-02 00:00:00", "0001-01-01"]'
        assert "2000-01-02" in await workspace.artefact()


@pytest.mark.parametrize(
    ("body", "arguments", "why"),
    [
        ("return 1", {"city": "x"}, "TypeError: .*'city'"),
        ("raise ValueError('no such town')", {"town": "x"}, "ValueError: no such town"),
        ("while True: pass", {"town": "x"}, r"stopped: it ran longer than 0\.5 s"),
        ("import os; os.fork()", {"town": "x"}, "not permitted"),
    ],
)
async def test_a_failing_function_is_explained(open_workspace, body, arguments, why):
    row = toolhop_row("1", ("look", f"def look(town):\n    {body}"))
    async with open_workspace("toolhop", row, tool_timeout_s=0.5) as (_, use):
        with pytest.raises(ToolError, match=why):
            await use("look", **arguments)


async def test_sub_questions_are_hidden_and_a_missing_tag_is_retried(
    provider, agent_for, build_question
):
    server = provider(
        call_reply("founding_year", town="Velmor"), "In 1907.", "<answer>1907</answer>"
    )
    answer = solve_with_team(agent_for(server, tools=()), await build_question("toolhop"))
    assert (answer.value, answer.artefact, len(server.requests)) == ("1907", "1907", 3)
    assert "secret" not in str(server.requests)
    assert "In 1907." in text_of(server.requests[-1])
    assert tools_of(server.requests[-1]) == []


@pytest.mark.parametrize(
    ("strategy", "noted"), [("tools", []), ("direct", []), ("guided", ["tools_unused"])]
)
async def test_running_without_the_tools_is_recorded(
    provider, agent_for, build_question, strategy, noted
):
    agent = agent_for(provider("<answer>1</answer>"), tools=(), strategy=strategy)
    assert [
        note.kind for note in solve_with_team(agent, await build_question("toolhop")).degradations
    ] == noted


async def test_the_code_strategy_calls_them_from_a_cell(provider, agent_for, build_question):
    server = provider(
        cell_reply("print(founding_year(town='Velmor'))"), submit_reply("<answer>1907</answer>")
    )
    agent = agent_for(server, {"code": {"planning": False}}, tools=(), strategy="code")
    answer = solve_with_team(agent, await build_question("toolhop"))
    assert "Output:\n1907" in text_of(server.requests[1])
    assert (answer.value, answer.degradations, len(server.requests)) == ("1907", [], 2)
