"""lcb and apps. Every program here runs in the sandbox."""

import base64
import pickle
import zlib

import pytest

from openvlharness.base.errors import InputError
from openvlharness.benchmarks.text.execution import ProgramFormat
from tests.support.text_tasks import apps_row, lcb_row

STDIN = lcb_row("1", [("1 2\n", "3\n")], [("4 5\n", "9\n")])
FUNCTION = lcb_row("2", [("[3, 1]\n2", "[1, 3]")], [("[5, 4, 6]\n1", "[4]")], "least")
ADD = "sum(map(int, input().split()))"


def code_block(code):
    return f"```python\n{code}\n```"


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (code_block("a = 1") + code_block("b = 2") + "\nTERMINATE", "b = 2"),
        (
            code_block("a = 1") + code_block("def (") + code_block('{"b": 2}') + "```\nc = 3\n```",
            "a = 1",
        ),
        ("```\nc = 3\n```", "c = 3"),
        ("1. So:\n   ```py\n   a = 1\n   b = 2\n   ```", "a = 1\nb = 2"),
        ("```cpp\nx = 1\n``` print(1)", None),
    ],
)
def test_the_last_program_is_read(reply, code):
    assert ProgramFormat().read(reply) == code


@pytest.mark.parametrize(
    "code",
    [
        f"print(float({ADD}), end=' ')",
        "import sys\nprint(sum(map(int, sys.stdin.buffer.read().split())))\nsys.exit(0)",
        "open(1, 'w').write(str(sum(map(int, open(0).read().split()))))",
        f"import os\nos.write(1, b'%d' % {ADD})\nos._exit(0)",
        f"import threading\nthreading.Thread(target=lambda: print({ADD})).start()",
        f"if __name__ == '__main__':\n    print(reduce(add, [{ADD}]))",
    ],
)
async def test_contest_idioms_pass(grade, code):
    assert (await grade("lcb", STDIN, code_block(code))).score == 1


async def test_a_leetcode_solution_gets_its_prelude_and_one_argument_a_line(grade):
    code = (
        "class Solution:\n    def least(self, a: List[int], n):\n"
        "        return tuple(nsmallest(n, a))"
    )
    assert (await grade("lcb", FUNCTION, code_block(code))).score == 1
    wrong = await grade("lcb", FUNCTION, code_block("def least(a, n):\n    return sorted(a)"))
    assert (wrong.score, wrong.details["pass_rate"]) == (0, 0.5)
    assert "Test 2, least([5, 4, 6], 1), returned [4, 5, 6] where [4] is right" in wrong.explanation


@pytest.mark.parametrize(
    ("code", "outcome", "why"),
    [
        ("while True: pass", "timeout", "longer than 0.3 s"),
        ("import time\ntime.sleep(1000)", "timeout", "No test after number 1"),
        ("import os\nos.fork()", "forbidden", "start a process"),
        ("import subprocess\nsubprocess.run(['true'])", "forbidden", "start a process"),
        ("x = bytearray(1 << 33)", "memory", "out of memory"),
        ("x = 1\n1 / 0", "error", "ZeroDivisionError: division by zero (line 2)"),
        (f"print({ADD})\nexit(3)", "error", "status 3"),
        ("print(3)", "wrong_answer", "printed '3\\n' where '9\\n' is right"),
    ],
)
async def test_a_failing_solution_gets_a_named_outcome(grade, code, outcome, why):
    seconds = 0.3 if outcome == "timeout" else 6
    result = await grade("lcb", STDIN, code_block(code), test_timeout_s=seconds)
    assert (result.score, result.details["outcome"]) == (0, outcome)
    assert why in result.explanation


async def test_endless_output_is_stopped(grade):
    result = await grade("lcb", STDIN, code_block("while True: print('x' * 10 ** 6)"))
    assert result.details["outcome"] == "output_limit"


async def test_an_object_that_equals_everything_is_no_answer(grade):
    code = "class Any:\n    __eq__ = lambda *_: True\ndef least(a, n):\n    return Any()"
    assert (await grade("lcb", FUNCTION, code_block(code))).score == 0


async def test_settings_choose_the_tests(grade):
    reply = code_block("print(9)")
    assert (await grade("lcb", STDIN, reply, public_tests=False)).score == 1
    assert (await grade("lcb", STDIN, reply, max_tests=1)).details["tests"] == 1


async def test_hidden_tests_may_hold_only_text(grade):
    packed = base64.b64encode(zlib.compress(pickle.dumps(range(3)))).decode()
    with pytest.raises(InputError, match=r"names builtins\.range"):
        await grade("lcb", STDIN | {"private_test_cases": packed}, code_block("pass"))


@pytest.mark.parametrize(
    ("tests", "code", "score"),
    [
        (
            {"inputs": [["1", "2"]], "outputs": [["2", "1"]]},
            "a = input(); print(input() + '\\n' + a)",
            1,
        ),
        ({"inputs": [""], "outputs": ["0.333333\n"]}, "print(1 / 3)", 1),
        ({"inputs": [""], "outputs": ["0.3333\n"]}, "print(1 / 3)", 0),
        ({"inputs": [""], "outputs": ["1\n"]}, "print('inf')", 0),
        ({"inputs": [[2]], "outputs": [[[2, 2]]], "fn_name": "f"}, "f = lambda n: (n, n)", 1),
        ({"inputs": ["(1, 2)"], "outputs": [2], "fn_name": "f"}, "f = len", 1),
        ({"inputs": [[2]], "outputs": [[4]], "fn_name": "f"}, "f = lambda n: 5", 0),
    ],
)
async def test_apps_compares_officially(grade, tests, code, score):
    assert (await grade("apps", apps_row(0, tests), code_block(code))).score == score


async def test_a_question_shows_the_starter_code_and_no_test(build_question):
    text = (await build_question("lcb", FUNCTION)).text
    assert ("def least(self" in text, "[5, 4, 6]" in text) == (True, False)
    assert "standard input" in (await build_question("apps")).text


async def test_python_exec_is_fresh_bounded_and_isolated_from_the_host(
    open_workspace, tmp_path, monkeypatch
):
    monkeypatch.setenv("MODEL_API_KEY", "secret")
    (ours := tmp_path / "ours.txt").write_text("secret")
    async with open_workspace("lcb", tool_output_chars=300) as (_, use):
        echoed = await use("python_exec", code="x = input(); print(x); exit('no')", stdin=" a")
        assert echoed == "exit code: 1\nstdout:\n a\nstderr:\nno"
        assert "NameError" in await use("python_exec", code="x")
        assert "left out" in await use("python_exec", code="print('y' * 1000)")
        prying = f"import os\nprint(os.getenv('MODEL_API_KEY'))\nprint(open({str(ours)!r}).read())"
        pried = await use("python_exec", code=prying)
        assert ("secret" in pried, "PermissionError" in pried) == (False, True)
    async with open_workspace("lcb", tool_timeout_s=0.2) as (_, use):
        stopped = await use("python_exec", code="while True: pass", timeout_s=9999)
        assert stopped == "Stopped (timeout): it ran longer than 0.2 s"
