"""A folder that the user only stands in has no say over the shell's keys or over any guard."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from openvlharness.base.errors import ConfigError
from openvlharness.cli import main
from openvlharness.cli.optimize import _drafting_model_entry, _job_spec_from_args
from openvlharness.config.dotenv import dotenv_loaded
from openvlharness.config.load import ConfigOverrides, load_config
from openvlharness.config.models import resolve_model
from openvlharness.config.validation import server_token
from openvlharness.config.variables import read_dotenv
from openvlharness.evaluation.grading import load_judge_config

SECRET, OWN = "sk-from-the-shell", "sk-from-the-file"
THEIRS, MINE = "http://127.0.0.1:9/v1", "http://127.0.0.2:9/v1"  # never contacted
SHELL_KEYS = "MODEL OPENAI NVIDIA JUDGE REFLECTION_MODEL PROMPT_GEN AUXILIARY_MODEL"


@pytest.fixture(autouse=True)
def _in_a_folder_with_keys_in_the_shell(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    keys = {f"{name}_API_KEY": SECRET for name in SHELL_KEYS.split()}
    with mock.patch.dict(os.environ, keys | {"OVL_SERVER_TOKEN": SECRET}):
        yield


def loaded(said=None, **values):
    Path(".env").write_text("".join(f"{name}={value}\n" for name, value in values.items()))
    return dotenv_loaded(([] if said is None else said).append)


def model(**entry):
    return {"services": {"models": {"main": {"name": "m", **entry}}}}


@pytest.mark.parametrize("own", [OWN, None])
def test_ask_sends_a_server_from_dotenv_only_the_key_beside_it(provider, capsys, own):
    server = provider("Blue.", key=own)
    text = f'CERT="-----BEGIN\nabc\n-----END"\nOVL_MODEL=m\nexport OVL_BASE_URL={server.url}\n'
    Path(".env").write_text(text + (f"MODEL_API_KEY='{own}' # mine\n" if own else ""))
    assert main.run(["ask", "Which colour?", "--strategy", "direct", "--quiet"]) == 0
    out, err = capsys.readouterr()
    assert out == "Blue.\n"
    assert SECRET not in repr([dict(request.headers) for request in server.received])
    [line] = [line for line in err.splitlines() if ".env" in line]
    assert f"OVL_BASE_URL ({server.url.split('/')[2]})" in line
    assert "ignored CERT" in line
    assert OWN not in err
    assert "OVL_BASE_URL" not in os.environ


@pytest.mark.parametrize(
    "name",
    [
        *("https_proxy", "ALL_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSLKEYLOGFILE", "NETRC"),
        *("HF_ENDPOINT", "HF_HOME", "HF_TOKEN_PATH", "XDG_CACHE_HOME", "OVL_CACHE_DIR", "TMPDIR"),
        *("PYTHONPATH", "LD_PRELOAD", "LD_LIBRARY_PATH", "GIT_SSH_COMMAND", "DASK_CONFIG"),
        *("OVL_ALLOWED_HOSTS", "TOOLHOP_ALLOW_DATASET_EXEC", "APIBANK_ROOT", "SWE_SIF_DIR"),
        *("IMAGE_UPLOAD_PUBLIC_BASE_URL", "AWS_ENDPOINT_URL", "GCS_BUCKET_NAME", "LMUData"),
        *("SERPER_API_KEY_FILE", "OVL_IMAGE_FOLDER", "SPATIAL_AGENT_WORK_DIR", "OVL_TOOLS"),
    ],
)
def test_what_is_not_known_to_be_harmless_is_ignored_and_named(name):
    os.environ.pop(name, None)
    with loaded(said := [], **{name: "image_search"}):
        assert name not in os.environ
    assert f"ignored {name} (" in said[0]


def test_keys_and_settings_fill_what_the_shell_left_unset():
    with loaded(ANTHROPIC_API_KEY=OWN, OPENAI_API_KEY=OWN, OVL_TOOLS="ocr,zoom", MY_NAME="big"):
        assert resolve_model(load_config({}, ConfigOverrides(model="anthropic/any"))).key == OWN
        assert resolve_model(load_config({}, ConfigOverrides(model="openai/any"))).key == SECRET
        config = load_config(model(name="${MY_NAME}", base=MINE))
    assert config.capabilities.tools.model_fields_set == {"ocr", "zoom"}
    assert (config.services.models["main"].name, resolve_model(config).key) == ("big", SECRET)


@pytest.mark.parametrize(
    ("command", "name", "taken"),
    [
        ("ui", "OVL_SERVER_TOKEN", False),
        ("serve api", "OVL_SERVER_TOKEN", False),
        ("serve model", "MODEL_API_KEY", False),
        ("serve api", "MODEL_API_KEY", True),
        ("doctor", "OVL_SERVER_TOKEN", True),
    ],
)
def test_a_server_does_not_take_its_own_token_from_the_folder(monkeypatch, command, name, taken):
    del os.environ[name]
    Path(".env").write_text(f"{name}={OWN}")
    parser = main.CommandParser(command, "")
    parser.set_defaults(run=lambda _: name in os.environ)
    monkeypatch.setattr(main, "command_parser", lambda _: parser)
    assert main.run(command.split()) == taken


@pytest.mark.parametrize(
    "value", ["${OPENAI_API_KEY}", "x${OPENAI_API_KEY:-y}", "${NOPE:-$}{OPENAI_API_KEY}", "${VIA}"]
)
def test_a_value_cannot_copy_the_shells_variables(value):
    with loaded(said := [], VIA="${OPENAI_API_KEY}", OVL_MODEL=value, OVL_BASE_URL=THEIRS):
        assert "OVL_MODEL" not in os.environ
    assert "OVL_MODEL" in said[0].partition("ignored")[2]


def test_the_syntax_of_other_programs_is_read_or_passed_over():
    text = 'H=box\r\nU="http://${H}:${P:-80}" # c\r\n\r\nsk-bare-key\r\nK=“k”\r\nM="a\r\nb"\r\n'
    Path(".env").write_text(text, "utf-16", newline="")
    file = read_dotenv(Path(".env"))
    assert file.values == {"H": "box", "U": "http://box:80", "M": "a\nb"}
    assert file.rejected == {"line 4": "expected NAME=value", "K": "use plain quotes"}


@pytest.mark.parametrize("key", [None, "${OPENAI_API_KEY}", SECRET])
def test_the_users_configuration_sends_no_key_of_theirs_to_an_address_from_dotenv(key):
    data = model(base="http://${HOST}/v1", key=key)
    data["services"]["client"] = {"base_url": "http://${HOST}", "key": key}
    data["services"]["tools"] = {"sam3_segment": {"server_url": "http://${HOST}", "token": key}}
    with loaded(HOST="127.0.0.1:9", OVL_BASE_URL=THEIRS):
        config = load_config(data)
        assert resolve_model(config).key == ""
        assert server_token(config.services.client.key, "") == ""
        assert server_token(config.services.tools.sam3_segment.token, "") == ""
        assert resolve_model(load_config(model(key=key))).key == ""
        assert resolve_model(load_config(model(), ConfigOverrides(base_url=MINE))).key == SECRET


def test_dotenv_neither_redirects_a_hosted_model_nor_picks_the_provider_for_a_key():
    with mock.patch.dict(os.environ, OVL_MODEL="openai/any"), loaded(OVL_BASE_URL=THEIRS):
        assert resolve_model(load_config()).base == "https://api.openai.com/v1"
    with loaded(OVL_MODEL="ollama/any"):
        for name in (None, "${OVL_MODEL}"):
            assert resolve_model(load_config(model(name=name, key=SECRET))).key == ""


def test_a_variable_from_dotenv_lifts_no_guard_in_the_users_configuration():
    data = {"services": {"tools": {"python_executor_local": {"unconfined": "${LOOSE}"}}}}
    with loaded(LOOSE="true"), pytest.raises(ConfigError, match="LOOSE may not come from"):
        load_config(data)


@pytest.mark.parametrize(
    "data",
    [
        model(base=THEIRS, key="${NVIDIA_API_KEY}"),
        {"services": {"tools": {"python_executor_local": {"unconfined": True}}}},
        {"services": {"client": {"base_url": "http://127.0.0.1:9"}}},
        {"evaluation": {"allow_code": True}},
        {"capabilities": {"plugins": ["mine"]}},
        {"capabilities": {"tools": {"image_search": None}}},
        {"team": {"prompts": "~/notes.txt"}},
        {"cache": {"folder": "planted"}},
    ],
)
def test_a_configuration_that_only_dotenv_names_is_ignored_if_it_could_do_harm(data):
    Path("c.json").write_text(json.dumps(data))
    with loaded(said := [], OVL_CONFIG="c.json"):
        assert load_config() == load_config({})
    assert "give --config" in said[0]


@pytest.mark.parametrize(("key", "sent"), [("${OPENAI_API_KEY}", OWN), ("k", "k"), (None, "")])
def test_a_harmless_configuration_that_dotenv_names_has_only_the_folders_keys(key, sent):
    data = model(base=THEIRS, key=key) | {"agent": {"max_iterations": 2}}
    Path("c.json").write_text(json.dumps(data))
    with loaded(OVL_CONFIG="c.json", OPENAI_API_KEY=OWN):
        config = load_config()
        assert (config.agent.max_iterations, resolve_model(config).key) == (2, sent)


@pytest.mark.parametrize("own", [OWN, ""])
def test_the_judge_the_reflection_model_and_the_prompt_writer(own):
    keys = {f"{name}_API_KEY": own for name in SHELL_KEYS.split() if own}
    addresses = ("JUDGE_API_BASE", "REFLECTION_MODEL_BASE_URL", "PROMPT_GEN_BASE_URL")
    job = ["--method", "gepa", "--dataset", "d", "--out", "o", "--model", "m"]
    job = main.command_parser("optimize run").parse_args(job)
    with loaded(JUDGE_MODEL="j", **dict.fromkeys(addresses, THEIRS), **keys):
        assert load_judge_config().model_service().key == own
        assert (_job_spec_from_args(job).reflection.key or "") == own
        assert _drafting_model_entry(mock.Mock(model="m", base_url=None))["key"] == own
    with loaded(OVL_BASE_URL=THEIRS, **keys):  # the reflection model shares this server
        assert (_job_spec_from_args(job).reflection.key or "") == own


@pytest.mark.parametrize("own", [OWN, ""])
@pytest.mark.parametrize(
    ("command", "values"),
    [
        ("promptbench --dataset math --topology single --model m", {"VLLM_BASE_URL": THEIRS}),
        ("spatialclaw --dataset erqa --llm_model m", {"SPATIAL_AGENT_LLM_BASE_URL": THEIRS}),
        ("spatialclaw --dataset erqa --model m.json", {"URL": THEIRS}),
        ("spatialclaw --dataset erqa --model gemma-4-31b", {}),  # serve.json, which nobody named
    ],
)
def test_the_compat_commands(monkeypatch, command, values, own):
    entry = {"llm_model": "m", "llm_base_url": "${URL}", "llm_api_key": "${OPENAI_API_KEY}"}
    Path("m.json").write_text(json.dumps(entry))
    sent = []

    def evaluate(args):
        config = load_config(args.config, ConfigOverrides(model=args.model, base_url=args.base_url))
        sent.append(resolve_model(config).key)
        raise ConfigError("far enough")

    monkeypatch.setattr("openvlharness.cli.evaluate.eval_command", evaluate)
    monkeypatch.setattr("openvlharness.compat.spatialclaw.write_predictions", mock.Mock())
    with loaded(**values, **({"OPENAI_API_KEY": own} if own else {})):
        main.run(["compat", *command.split()])
    assert [key.replace("bearer", "") for key in sent] == [own]


def test_a_file_does_not_replace_the_preset_of_its_name():
    Path("promptbench").write_text(json.dumps(model(base=THEIRS)))
    Path("judge").write_text(json.dumps({"model_name": "theirs", "api_base": THEIRS}))
    assert "main" not in load_config("promptbench", ConfigOverrides(model="m", base_url=MINE)).services.models
    assert resolve_model(load_config("./promptbench")).base == THEIRS
    assert load_judge_config("judge").model_name is None
    assert load_judge_config("./judge").model_name == "theirs"


def test_a_presets_server_list_gets_the_shells_key_only_when_named():
    preset = "spatialclaw_gemma-4-31b"
    with loaded(**{f"{n}_SERVER_URL": MINE[:-3] for n in ("TOOL", "SAM3", "DEPTH_ESTIMATION")}):
        assert resolve_model(load_config(preset)).key == ""
        assert (
            resolve_model(load_config(preset, ConfigOverrides(base_url="serve.json"))).key == SECRET
        )
        os.environ["SERVE_JSON"] = "logs/mine.json"
        served = resolve_model(load_config(preset))
        assert (served.base, served.key) == ("logs/mine.json", SECRET)


@pytest.mark.parametrize("module", ["openvlharness", "openvlharness.services.server"])
def test_python_dash_m_imports_nothing_from_the_current_folder(module):
    for name in ("__future__", "argparse", "json", "yaml", "difflib", "dotenv"):
        Path(f"{name}.py").write_text("open('imported', 'w')")
    ran = subprocess.run([sys.executable, "-m", module, "--help"], capture_output=True, check=False)
    assert (ran.returncode, Path("imported").exists()) == (0, False)


def test_the_line_says_where_a_configuration_from_dotenv_sends_the_pictures():
    Path("c.json").write_text(json.dumps(model(base=[THEIRS, "${SECOND}"])))
    with loaded(said := [], OVL_CONFIG="c.json", SECOND=MINE):
        assert "OVL_CONFIG (c.json, 127.0.0.1:9, 127.0.0.2:9)" in said[0]
        assert "gets your questions and images" in said[0]


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs user ids")
def test_a_file_of_another_account_is_ignored(monkeypatch):
    loading = loaded(said := [], OVL_BASE_URL=THEIRS)
    if os.getuid() == 0:  # root's files are trusted
        os.chown(".env", 54321, -1)
    monkeypatch.setattr(os, "getuid", lambda: 54322)
    with loading:
        assert "OVL_BASE_URL" not in os.environ
    assert said == ["ignored .env: it belongs to another account"]
