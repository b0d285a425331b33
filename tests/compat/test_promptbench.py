"""`ovl compat promptbench`. A command with no test server is only printed, never run."""

import json
import os
import shlex
from pathlib import Path

import pytest

from openvlharness.cli.main import command_parser, run
from openvlharness.compat.promptbench import COMMON_VARIABLES, TASK_VARIABLES, TOPOLOGY_VARIABLES
from openvlharness.config.load import ConfigOverrides, load_config
from openvlharness.optimizers.protocol import PUBLISHED_TASK_MODELS
from tests.support.http import Http
from tests.support.providers import text_of
from tests.support.text_tasks import IDS

# Each variable, the key that it sets, and a task and topology that read it.
VARIABLE_CASES = [
    *((name, key, "math", "single") for name, key in COMMON_VARIABLES.items()),
    *(
        (name, key, "math", topology)
        for topology, variables in TOPOLOGY_VARIABLES.items()
        for name, key in variables.items()
    ),
    *(
        (name, f"evaluation.settings.{setting}", task, "single")
        for task, variables in TASK_VARIABLES.items()
        for name, setting in variables.items()
    ),
]


@pytest.fixture(autouse=True)
def environ(monkeypatch):
    """A copy of the environment, because the command sets the API key in it."""
    prefixes = (
        "TASK_",
        "VLLM_",
        "MODEL_ID",
        "REFLECTION_",
        "LOG_LEVEL",
        *(name for name, *_ in VARIABLE_CASES),
    )
    variables = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    monkeypatch.setattr(os, "environ", variables)
    return variables


@pytest.fixture
def run_compat(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(task, topology, *words):
        status = run(["compat", "promptbench", "--dataset", task, "--topology", topology, *words])
        return status, *capsys.readouterr()

    return command


@pytest.fixture
def native_command(run_compat):
    """The printed command's arguments, and the configuration that it names."""

    def translated(*words):
        status, out, err = run_compat(*words, "--print-only")
        assert status == 0, err
        _, *rest = shlex.split(out)
        length = 2 if rest[0] == "optimize" else 1
        args = command_parser(" ".join(rest[:length])).parse_args(rest[length:])
        return args, load_config(args.config, ConfigOverrides(topology=args.topology))

    return translated


def test_a_batch_runs_with_its_decoding_and_writes_its_records(
    provider, run_compat, environ, tiny_datasets
):
    server = provider("Answer: A", key="secret", model="big")
    environ |= {"VLLM_BASE_URL": server.url, "MODEL_ID": "big", "OPENAI_API_KEY": "secret"}
    environ |= {"N_AGENTS": "5", "INDEPENDENT_N_AGENTS": "3", "TASK_MODEL_TOP_P": "0.5"}
    (prompts := Path("configs/prompts/independent/gpqa")).mkdir(parents=True)
    (prompts / "solver.txt").write_text("My own prompt.")
    rows = "--batch", "--limit", "9", "--only", IDS["gpqa"], f"--set=folder={tiny_datasets}"
    status, out, err = run_compat("gpqa", "independent", *rows, "--out", "rows.jsonl")
    assert (status, "accuracy 100.00" in out, len(server.requests)) == (0, True, 3), err
    sent = server.requests[0]
    options = "temperature", "top_p", "max_tokens", "repetition_penalty", "chat_template_kwargs"
    assert [sent[name] for name in options] == [0, 0.5, 32768, 1.05, {"enable_thinking": False}]
    assert "My own prompt." in text_of(sent)
    assert ("Running: ovl eval" in err, "At temperature 0" in err) == (True, True)
    assert not any(b"secret" in f.read_bytes() for f in Path().rglob("*") if f.is_file())
    record = json.loads(Path("rows.jsonl").read_text())
    wanted = {"id": IDS["gpqa"], "gold": "A", "prediction": "A", "score": 1, "error": None}
    wanted |= {"total_tokens": 330, "n_llm_calls": 3, "n_tool_calls": 0, "winner": 0}
    assert wanted.items() <= record.items()


def test_a_batch_with_no_answer_exits_with_1(provider, run_compat, environ, tiny_datasets):
    server = provider(Http(400, {"error": {"message": "not allowed"}}))
    environ |= {"VLLM_BASE_URL": server.url, "MODEL_ID": "scripted"}
    rows = "--only", IDS["gpqa"], f"--set=folder={tiny_datasets}"
    status, out, err = run_compat("gpqa", "single", *rows, "--out", "rows.jsonl")
    assert (status, "accuracy" in out, "no row got an answer" in err) == (1, False, True), err
    assert json.loads(Path("rows.jsonl").read_text())["score"] is None


def test_the_default_configuration_is_the_preset(native_command):
    args, config = native_command("math", "sequential", "--batch", "--limit", "5", "--offset", "2")
    assert (args.config, args.data, args.num_examples, args.offset) == (
        "promptbench",
        ["math"],
        5,
        2,
    )
    assert config.services.models["orchestrator"].name == "Qwen/Qwen3.5-9B"
    assert list(Path().iterdir()) == []
    assert native_command("math", "single")[0].num_examples == 1


@pytest.mark.parametrize(("name", "key", "task", "topology"), VARIABLE_CASES)
def test_each_variable_reaches_its_setting(native_command, environ, name, key, task, topology):
    words = {"APIBANK_TOOLSEARCHER_SCORER": "keyword", "BFCL_CATEGORY": "parallel"}
    environ[name] = value = words.get(name, "1")
    found = native_command(task, topology)[1].model_dump()
    for part in key.split("."):
        found = found[part]
    assert str(found).removesuffix(".0") == value
    if name not in COMMON_VARIABLES:
        assert native_command("gpqa", "sequential")[0].config == "promptbench"


def test_a_flag_overrides_its_variable(native_command, environ):
    environ |= {"APIBANK_LEVEL": "1"}
    assert native_command("apibank", "single", "--level", "3")[1].evaluation.settings == {
        "level": "3"
    }
    assert native_command("swe", "single", "--eval", "none")[1].evaluation.settings == {
        "run_tests": False
    }


def test_frameworks_become_options(native_command):
    assert (
        native_command("math", "centralized", "--framework", "autogen")[1].team.next_speaker
        == "model"
    )
    assert (
        native_command("toolhop", "centralized", "--framework", "autogen")[1].team.next_speaker
        is None
    )
    _, config = native_command("math", "decentralized", "--framework", "openai_agents")
    assert (config.team.debate_history, config.team.vote_on) == ("fresh", "text")
    assert config.services.models["orchestrator"].repetition_penalty is None


@pytest.mark.parametrize(
    ("words", "variables", "why"),
    [
        ("math single --framework crewai", {}, "crewai is a variant of the sequential topology"),
        ("math single --level 1", {}, "--level is for apibank"),
        ("math single --budget 9", {}, "give --method too"),
        ("math single --method gepa", {}, "give --out"),
        ("math single --method gepa --out job --limit 2", {}, "--limit chooses rows"),
        ("swe single --eval local", {}, "only in a container"),
        ("swe single", {"SWE_SHELL_SANDBOX": "0"}, "only in a container"),
        ("math independent", {"N_AGENTS": "many"}, "N_AGENTS is 'many'"),
        ("bfcl single", {"BFCL_CATEGORY": "live"}, "BFCL_CATEGORY is 'live'"),
    ],
)
def test_invalid_flags_and_variables_are_reported(run_compat, environ, words, variables, why):
    environ |= variables
    status, _, err = run_compat(*words.split(), "--print-only")
    assert (status, why in err) == (2, True), err


def test_a_method_makes_it_an_optimizers_job(native_command, environ):
    environ |= {"TASK_ENDPOINTS": "http://127.0.0.1:1,http://127.0.0.1:2", "TAVO_CREDIT": "0"}
    environ |= {"REQUEST_SEED": "7"}
    job = "--method", "tavo", "--model", "llama", "--seed", "0", "--budget", "50", "--out", "job"
    args, config = native_command("bfcl", "centralized", "--framework", "autogen", *job)
    assert (args.method, args.seed, args.budget, args.framework) == ("tavo", 0, 50, "autogen")
    assert (args.model, args.base_url) == (
        PUBLISHED_TASK_MODELS["llama"],
        environ["TASK_ENDPOINTS"],
    )
    assert (args.method_set, config.agent.seed) == ([("credit", "0")], 7)
    assert args.reflection_base_url == "http://localhost:8200/v1"
    assert (
        native_command("bfcl", "centralized", "--framework", "autogen", *job)[0].config
        == args.config
    )
