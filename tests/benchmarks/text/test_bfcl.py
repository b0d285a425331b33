import jsonschema
import pytest

from openvlharness.benchmarks.text.bfcl import FunctionCallsFormat, check_calls, format_calls
from openvlharness.benchmarks.text.tools import sanitize_function_names
from openvlharness.context import Context
from tests.support.providers import ScriptedReply
from tests.support.teams import solve_with_team, tools_of


@pytest.mark.parametrize(
    ("schema", "allowed", "value", "problem"),
    [
        ({"type": "string"}, ["New York, NY"], "new york ny", ""),
        ({"type": "string"}, ["Paris"], "Rome", 'must be "Paris"'),
        ({"type": "integer"}, [1], 1.0, "type must be integer"),
        ({"type": "integer"}, [1], True, "type must be integer"),
        ({"type": "float"}, [2.0], 2, ""),
        ({"type": "array", "items": {"type": "float"}}, [[1.0]], [1], "its items must be float"),
        ({"type": "array", "items": {"type": "string"}}, [["A", "B"]], ["a", "b"], ""),
        ({"type": "array", "items": {"type": "string"}}, [["A", "B"]], ["b", "a"], "must be"),
        ({"type": "array"}, ["my_data"], "my_data", ""),
        ({"type": "array"}, ["my_data"], "my data", "must be"),
        ({"type": "dict"}, [{"a": ["X"], "b": ["", 1]}], {"a": "x"}, ""),
        ({"type": "dict"}, [{"a": ["X"], "b": [1]}], {"a": "x"}, "must be"),
        ({"type": "dict"}, [{"a": ["X"]}], {"a": "x", "c": 1}, "must be"),
        ({"type": "array", "items": {"type": "dict"}}, [[{"a": [1]}]], [{"a": 1}], ""),
    ],
)
def test_a_value_is_checked_officially(schema, allowed, value, problem):
    schemas = [{"name": "f", "parameters": {"properties": {"x": schema}}}]
    found = check_calls([{"f": {"x": value}}], [{"f": {"x": allowed}}], schemas)
    assert (bool(found), problem in found) == (bool(problem), True)


@pytest.mark.parametrize(
    ("calls", "problem"),
    [
        ([{"f": {"x": 2, "y": 0}}, {"f": {"x": 1}}], ""),
        ([{"f": {"x": 1}}], "made 1 call, but the request needs 2"),
        ([{"f": {"x": 1}}, {"f": {"x": 1}}], "'x' is 1, but it must be 2"),
        ([{"f": {"x": 1}}, {"f": {"x": 2}}], "'y' was left out"),
        ([{"f": {"x": 1}}, {"f": {"y": 0}}], "required parameter 'x'"),
        ([{"f": {"x": 1}}, {"f": {"x": 2, "z": 0}}], "'z' should not be given"),
        ([{"f": {"x": 1}}, {"g": {}}], "f should have been called, not g"),
        ([{"f": {"x": 1}}, {"f": [2]}], "not a JSON object"),
    ],
)
def test_calls_are_matched_in_any_order(calls, problem):
    parameters = {"properties": dict.fromkeys("xy", {"type": "integer"}), "required": ["x"]}  # noqa: RUF024
    expected = [{"f": {"x": [1], "y": ["", 0]}}, {"f": {"x": [2], "y": [0]}}]
    found = check_calls(calls, expected, [{"name": "f", "parameters": parameters}])
    assert (bool(found), problem in found) == (bool(problem), True)


def test_calls_are_read_in_any_spelling_and_vote_in_any_order():
    form, calls = FunctionCallsFormat(), [{"f": {"a": 1, "b": "``` TERMINATE"}}, {"g": {}}]
    assert form.read(format_calls(calls)) == calls
    spelt = '```\n[{"name": "f", "arguments": "{\\"a\\": 1}"}, {"fn_name": "g", "args": {}}]\n```'
    assert form.same(form.read(spelt + "```json\n[]\n```"), [{"g": {}}, {"f": {"a": 1}}])


def test_names_are_made_legal_and_distinct():
    assert sanitize_function_names(["a.b", "a_b", "a_b__0", "c"]) == [
        "a_b__1",
        "a_b__2",
        "a_b__0",
        "c",
    ]
    assert [len(name) for name in set(sanitize_function_names(["x" * 70] * 2))] == [64, 64]


@pytest.mark.parametrize("name", ["bfcl", "toolhop"])
async def test_real_schemas_become_json_schema(name, text_benchmark, code_resources, shared_data):
    benchmark = text_benchmark(name, folder=str(shared_data / "text"))
    for row in await benchmark.rows(code_resources):
        async with (await benchmark.question(row, code_resources)).toolkit.open(
            Context()
        ) as workspace:
            for tool in workspace.tools:
                jsonschema.Draft202012Validator.check_schema(tool.schema)


async def test_the_first_native_calls_are_the_answer(provider, agent_for, build_question):
    calls = [("geometry_area", {"width": "4"}), ("invented", {})]
    server = provider(ScriptedReply("Calling.", calls), kind="openai")
    entry = {"profile": {"family": "gpt", "adapter": "chat_completions"}}
    answer = solve_with_team(agent_for(server, tools=(), entry=entry), await build_question("bfcl"))
    assert list(map(tools_of, server.requests)) == [["geometry_area"]]
    assert answer.value == [{"geometry.area": {"width": "4"}}, {"invented": {}}]
