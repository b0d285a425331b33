"""A tiny, model-written dataset for each of the nine text tasks, in its published layout."""

import base64
import csv
import io
import json
import os
import pickle
import subprocess
import zlib

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.providers import ScriptedReply

TASKS = ("gpqa", "hotpotqa", "math", "lcb", "apps", "swe", "bfcl", "apibank", "toolhop")
# The one row of each that `evaluation` chooses.
IDS = {
    "gpqa": "gpqa_163e232185",
    "hotpotqa": "5a713ea95542994082a3e6e4",
    "math": "math_b3c5359437",
    "lcb": "1873_A",
    "apps": "0",
    "swe": "astropy__astropy-7166",
    "bfcl": "simple_45",
    "apibank": "level-3::level-3.json::0::0",
    "toolhop": "0",
}
SUM = "```python\nprint(sum(map(int, input().split())))\n```"
FIX = """\
diff --git a/widgets.py b/widgets.py
--- a/widgets.py
+++ b/widgets.py
@@ -1,2 +1,2 @@
 def double(n):
-    return n + 2
+    return n * 2
"""
# A final reply that is right for that row.
RIGHT_REPLIES = {
    "gpqa": "Answer: A",
    "hotpotqa": "Answer: Salzburg",
    "math": "\\boxed{\\frac12}",
    "lcb": SUM,
    "apps": SUM,
    "swe": f"```diff\n{FIX}```",
    "bfcl": '```json\n[{"geometry.area": {"width": 4, "height": 6}}]\n```',
    "apibank": "[ToolSearcher(keywords='query meeting')]",
    "toolhop": "<answer>1907</answer>",
}
# A call of one of the task's tools that works. hotpotqa's need a server: `tests.support.web.Wiki`.
CALLS = {
    "gpqa": ("calculator", {"expression": "6 * 7"}),
    "math": ("calculator", {"expression": "sin(pi / 6)"}),
    "lcb": ("python_exec", {"code": "print(6 * 7)"}),
    "apps": ("python_exec", {"code": "print(6 * 7)"}),
    "swe": ("str_replace", {"path": "widgets.py", "old": "n + 2", "new": "n * 2"}),
    "bfcl": ("geometry_area", {"width": 4, "height": 6}),
    "toolhop": ("founding_year", {"town": "Velmor"}),
}
REPOSITORY = {
    "widgets.py": "def double(n):\n    return n + 2\n",
    "tests/test_widgets.py": "from widgets import double\n\n\ndef test_two():\n"
    "    assert double(2) == 4\n",
}
TEST_PATCH = """\
diff --git a/tests/test_widgets.py b/tests/test_widgets.py
--- a/tests/test_widgets.py
+++ b/tests/test_widgets.py
@@ -4,2 +4,6 @@
 def test_two():
     assert double(2) == 4
+
+
+def test_three():
+    assert double(3) == 6
"""
COMMIT = "ea44237c3b7dca81f692a38639f424debc1c739e"


@pytest.fixture(autouse=True)
def no_task_variables(monkeypatch):
    for name in ("APIBANK_ROOT", "TOOLHOP_ALLOW_DATASET_EXEC"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def tiny_datasets(tmp_path_factory):
    return write_datasets(tmp_path_factory.mktemp("text-tasks"))


def write_datasets(folder):
    """Writes all nine under `folder`, with the git repository that swe clones."""
    for task in TASKS:
        write_files(folder / task, published_files(task))
    assert commit_files(folder / "git" / "octo" / "widgets", REPOSITORY) == COMMIT
    return folder


def offline_settings(task, folder):
    """Settings with which a task uses neither the network nor a container runtime."""
    own = {
        "swe": {"git_base": str(folder / "git"), "containers": "none"},
        "apibank": {"toolsearcher_scorer": "keyword"},
    }
    return {"folder": str(folder), **own.get(task, {})}


def evaluation_section(task, folder):
    """The `evaluation` section that runs the task's one row."""
    chosen = {"data": [task], "ids": [IDS[task]], "allow_code": True}
    return chosen | {"settings": offline_settings(task, folder)}


def solving_model(task):
    """A scripted model that solves the task in any role, with one tool call if it is offered."""

    def reply(body):
        offered = [tool["function"]["name"] for tool in body.get("tools", ())]
        called = any(message["role"] == "tool" for message in body["messages"])
        if task in CALLS and CALLS[task][0] in offered and not called:
            return ScriptedReply(calls=[CALLS[task]])
        return RIGHT_REPLIES[task] + "\nTERMINATE" * any(
            n.startswith("delegate_to_") for n in offered
        )

    return reply


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def commit_files(folder, files):
    """Commit `files` to a new repository, and return the hash, which depends only on them."""
    write_files(folder, files)
    who = {"NAME": "Test", "EMAIL": "test@example.org", "DATE": "2024-01-01T00:00:00Z"}
    env = {f"GIT_{role}_{key}": v for role in ("AUTHOR", "COMMITTER") for key, v in who.items()}
    env |= {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    for command in ("init -q", "add .", "commit -q -m Change", "rev-parse HEAD"):
        done = subprocess.run(
            ["git", *command.split()], cwd=folder, env=env, check=True, capture_output=True
        )
    return done.stdout.decode().strip()


def jsonl_text(*rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def parquet_bytes(*rows):
    packed = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), packed)
    return packed.getvalue()


def published_files(task):
    """Each file's content, by its path in the published repository."""
    makers = (_gpqa, _hotpotqa, _math, _lcb, _apps, _swe, _bfcl, _apibank, _toolhop)
    return makers[TASKS.index(task)]()


def _gpqa():
    wrong = [f"Incorrect Answer {number}" for number in (1, 2, 3)]
    table = io.StringIO()
    csv.writer(table).writerows(
        [
            ["Pre-Revision Question", "Question", "Correct Answer", *wrong, "Explanation"],
            [
                "",
                "What is the SI unit of magnetic flux?\n",
                "weber\n",
                " tesla",
                "henry",
                "gauss",
                "Wb",
            ],
            ["", "Which row lacks an answer?", "this", "that", "", "none", ""],
        ]
    )
    return {"gpqa_diamond.csv": table.getvalue(), "gpqa_main.csv": "Question\n"}


def _hotpotqa():
    row = {
        "id": IDS["hotpotqa"],
        "question": "In which city was the composer of The Magic Flute born?",
        "answer": "Salzburg",
        "type": "bridge",
        "level": "hard",
        "supporting_facts": {"title": ["Mozart"], "sent_id": [0]},
        "context": {"title": ["Mozart"], "sentences": [["He was born in Salzburg."]]},
    }
    return {
        "distractor/validation-00000-of-00001.parquet": parquet_bytes(
            row, row | {"id": "unlisted"}
        ),
        "distractor/train-00000-of-00002.parquet": parquet_bytes(row | {"id": "train"}),
        "fullwiki/validation-00000-of-00001.parquet": parquet_bytes(row | {"id": "fullwiki"}),
    }


def _math():
    row = {
        "problem": "Compute $\\sin 30^\\circ$.",
        "level": "Level 5",
        "type": "Precalculus",
        "solution": "It is $\\boxed{\\frac{1}{2}}$.",
    }
    others = [
        row | {"problem": "An easier one.", "level": "Level 4"},
        row | {"problem": "Another subject.", "type": "Algebra"},
        row | {"problem": "No box.", "solution": "It is a half."},
    ]
    return {"data/train-00000-of-00001-7320a6f3aba8ebd2.parquet": parquet_bytes(row, *others)}


def lcb_row(question_id, public, private, function=None):
    """A LiveCodeBench row whose tests are (input, output) pairs."""
    kind = "functional" if function else "stdin"
    shown, hidden = (
        json.dumps(
            [{"input": given, "output": wanted, "testtype": kind} for given, wanted in tests]
        )
        for tests in (public, private)
    )
    return {
        "question_title": "Sum",
        "question_content": "Add the two numbers.",
        "platform": "leetcode" if function else "codeforces",
        "question_id": question_id,
        "contest_id": "1873",
        "contest_date": "2023-08-21T00:00:00",
        "starter_code": f"class Solution:\n    def {function}(self, a, b):\n" if function else "",
        "difficulty": "easy",
        "public_test_cases": shown,
        "private_test_cases": base64.b64encode(zlib.compress(pickle.dumps(hidden))).decode(),
        "metadata": json.dumps({"func_name": function} if function else {}),
    }


def _lcb():
    later = {
        f"test{n}.jsonl": jsonl_text(lcb_row(f"9{n}", [("1\n2", "3")], [("4\n5", "9")], "add"))
        for n in range(2, 7)
    }
    first = lcb_row(IDS["lcb"], [("1 2\n", "3\n")], [("4 5\n", "9\n")])
    return {"test.jsonl": jsonl_text(first), **later, "code_generation_lite.py": "raise SystemExit"}


def apps_row(number, tests):
    return {
        "id": number,
        "question": "Read two numbers and print their sum.",
        "solutions": '["print(eval(input().replace(chr(32), chr(43))))"]',
        "input_output": tests and json.dumps(tests),
        "difficulty": "interview",
        "url": "",
        "starter_code": "",
    }


def _apps():
    tests = {"inputs": ["1 2\n", "4 5\n"], "outputs": ["3\n", "9\n"]}
    rows = apps_row(0, tests), apps_row(1, ""), apps_row(2, {"inputs": [], "outputs": []})
    return {"test.jsonl": jsonl_text(*rows), "train.jsonl": jsonl_text(apps_row(9, tests))}


def _swe():
    row = {
        "repo": "octo/widgets",
        "instance_id": IDS["swe"],
        "base_commit": COMMIT,
        "patch": FIX,
        "test_patch": TEST_PATCH,
        "problem_statement": "double(3) gives 5.",
        "hints_text": "Look in widgets.py.",
        "version": "1.0",
        "FAIL_TO_PASS": '["tests/test_widgets.py::test_three"]',
        "PASS_TO_PASS": '["tests/test_widgets.py::test_two"]',
        "difficulty": "<15 min fix",
    }
    return {"data/test-00000-of-00001.parquet": parquet_bytes(row)}


def _bfcl():
    sides = {side: {"type": "integer", "description": side} for side in ("width", "height")}
    properties = sides | {"scale": {"type": "float", "description": "scale"}}
    parameters = {"type": "dict", "properties": properties, "required": list(sides)}
    schema = {"name": "geometry.area", "description": "An area.", "parameters": parameters}
    asked = {"question": [[{"role": "user", "content": "Area of 4 by 6?"}]], "function": [schema]}
    truth = {"geometry.area": {"width": [4], "height": [6], "scale": ["", 1.0]}}
    files = {}
    for category in ("simple", "multiple", "parallel", "parallel_multiple"):
        row_id = IDS["bfcl"] if category == "simple" else f"{category}_999"
        answer = {"id": row_id, "ground_truth": [truth] * (1 + ("parallel" in category))}
        files[f"BFCL_v3_{category}.json"] = json.dumps({"id": row_id, **asked})
        files[f"possible_answer/BFCL_v3_{category}.json"] = json.dumps(answer)
    return files


def _api_class(name, parameters, body="return None", database=None):
    """The source of an API class in API-Bank's style."""
    declared = {key: {"type": kind, "description": key} for key, kind in parameters.items()}
    return f"""\
from apis.api import API

class {name}(API):
    description = "The API " "{name}."
    input_parameters = {declared!r}
    output_parameters = {{}}
    database_name = {database!r}

    def __init__(self, init_database=None, token_checker=None):
        self.database, self.token_checker = init_database, token_checker

    def act(self, {", ".join(parameters)}):
        {body}
"""


API = """\
class API:
    def call(self, **given):
        result = {"api_name": type(self).__name__, "input": given, "exception": None}
        try:
            return result | {"output": self.act(**given)}
        except Exception as error:
            return result | {"output": None, "exception": str(error)}

    def check_api_call_correctness(self, response, groundtruth):
        return all(response[key] == groundtruth[key] for key in ("output", "exception"))
"""


def _apibank():
    def called(name, output, /, **given):
        result = {"api_name": name, "input": given, "output": output, "exception": None}
        written = {key: str(value) for key, value in given.items()}
        return {"role": "API", "api_name": name, "param_dict": written, "result": result}

    def planned(line):
        return {"api_name": line["api_name"], "input": line["param_dict"], "output": line["result"]}

    said = {"role": "User", "text": "Pay in 5, and then 7. My token is t0."}
    deposits = [called("Deposit", total, token="t0", amount=n) for n, total in ((5, 15), (7, 22))]
    found = [{"name": "GetUserToken"}, {"name": "Deposit"}]
    plan = [
        called("ToolSearcher", {"name": "QueryMeeting"}, keywords="query meeting"),
        called("QueryMeeting", "noon", name="Ida"),
    ]
    deposit = (
        "user = self.token_checker.act(token); self.database[user] += amount; "
        "return self.database[user]"
    )
    searcher = "import no_such_package\n" + _api_class("ToolSearcher", {"keywords": "str"})
    return {
        "apis/__init__.py": "from apis.tool_search import ToolSearcher\n",
        "apis/api.py": API,
        "apis/tool_search.py": searcher,
        "apis/get_user_token.py": _api_class("GetUserToken", {"username": "str"}),
        "apis/check_token.py": _api_class(
            "CheckToken", {"token": "str"}, "return self.database[token]", "Account"
        ),
        "apis/deposit.py": _api_class(
            "Deposit", {"token": "str", "amount": "int"}, deposit, "Bank"
        ),
        "lv3_apis/tool_search.py": searcher,
        "lv3_apis/query_meeting.py": _api_class(
            "QueryMeeting", {"name": "str"}, "return {'ida': 'noon'}[name.lower()]"
        ),
        "init_database/Account.json": '{"t0": "ida"}',
        "init_database/Bank.json": '{"ida": 10}',
        "lv1-lv2-samples/level-1-given-desc/Deposit-level-2-1.jsonl": jsonl_text(said, *deposits),
        "lv1-lv2-samples/level-2-toolsearcher/Deposit-level-3-1.jsonl": jsonl_text(
            said, called("ToolSearcher", found, keywords="Pay in"), deposits[0]
        ),
        "test_data/level-3.json": json.dumps(
            [
                {
                    "requirement": " When is Ida's meeting?",
                    "response": "At noon.",
                    "apis": [*map(planned, plan)],
                }
            ]
        ),
    }


def toolhop_row(answer, *functions):
    """A ToolHop row. Each function is a (name, source) pair, and takes a `town`."""
    parameters = {"type": "object", "properties": {"town": {"type": "string"}}}
    return {
        "id": 0,
        "question": "In which year was Velmor founded?",
        "answer": answer,
        "sub_task": {"The secret plan?": answer},
        "tools": {
            f"The secret plan, step {step}?": {
                "name": name,
                "description": "Look it up.",
                "parameters": parameters,
            }
            for step, (name, _) in enumerate(functions)
        },
        "functions": [source for _, source in functions],
        "domain": "History",
        "answer_type": "number",
        "previous_answer_type": "place",
    }


def _toolhop():
    source = "def founding_year(town):\n    return {'Velmor': 1907}[town]\n\nfounding_year('x')\n"
    return {
        "data/ToolHop.json": json.dumps([toolhop_row("1907", ("founding_year", source))], indent=4)
    }
