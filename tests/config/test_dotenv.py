"""An untrusted `.env` can neither get the shell's keys nor disable a safeguard."""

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
from openvlharness.evaluation.judge import load_judge_config

SHELL_KEY, DOTENV_KEY = "sk-from-the-shell", "sk-from-the-file"
DOTENV_URL, USER_URL = "http://127.0.0.1:9/v1", "http://127.0.0.2:9/v1"  # never contacted
KEY_PREFIXES = "MODEL OPENAI NVIDIA JUDGE REFLECTION_MODEL PROMPT_GEN AUXILIARY_MODEL"


@pytest.fixture(autouse=True)
def _empty_directory_and_shell_keys(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    keys = {f"{name}_API_KEY": SHELL_KEY for name in KEY_PREFIXES.split()}
    with mock.patch.dict(os.environ, keys | {"OVL_SERVER_TOKEN": SHELL_KEY}):
        yield


def load_dotenv(notices=None, **values):
    Path(".env").write_text("".join(f"{name}={value}\n" for name, value in values.items()))
    return dotenv_loaded(([] if notices is None else notices).append)


def model_config(**entry):
    return {"services": {"models": {"main": {"name": "m", **entry}}}}


@pytest.mark.parametrize("dotenv_key", [DOTENV_KEY, None])
def test_a_server_from_dotenv_gets_only_the_key_from_dotenv(provider, capsys, dotenv_key):
    server = provider("Blue.", key=dotenv_key)
    text = f'CERT="-----BEGIN\nabc\n-----END"\nOVL_MODEL=m\nexport OVL_BASE_URL={server.url}\n'
    Path(".env").write_text(text + (f"MODEL_API_KEY='{dotenv_key}' # mine\n" if dotenv_key else ""))
    assert main.run(["ask", "Which colour?", "--strategy", "direct", "--quiet"]) == 0
    out, err = capsys.readouterr()
    assert out == "Blue.\n"
    assert SHELL_KEY not in repr([dict(request.headers) for request in server.received])
    [line] = [line for line in err.splitlines() if ".env" in line]
    assert f"OVL_BASE_URL ({server.url.split('/')[2]})" in line
    assert "ignored CERT" in line
    assert DOTENV_KEY not in err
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
def test_variables_off_the_allow_list_are_ignored_and_reported(name):
    os.environ.pop(name, None)
    with load_dotenv(notices := [], **{name: "image_search"}):
        assert name not in os.environ
    assert f"ignored {name} (" in notices[0]


def test_dotenv_sets_only_variables_that_the_shell_left_unset():
    with load_dotenv(
        ANTHROPIC_API_KEY=DOTENV_KEY, OPENAI_API_KEY=DOTENV_KEY, OVL_TOOLS="ocr,zoom", MY_NAME="big"
    ):
        assert (
            resolve_model(load_config({}, ConfigOverrides(model="anthropic/any"))).key == DOTENV_KEY
        )
        assert resolve_model(load_config({}, ConfigOverrides(model="openai/any"))).key == SHELL_KEY
        config = load_config(model_config(name="${MY_NAME}", base=USER_URL))
    assert config.capabilities.tools.model_fields_set == {"ocr", "zoom"}
    assert (config.services.models["main"].name, resolve_model(config).key) == ("big", SHELL_KEY)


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
def test_a_server_does_not_take_its_token_from_dotenv(monkeypatch, command, name, taken):
    del os.environ[name]
    Path(".env").write_text(f"{name}={DOTENV_KEY}")
    parser = main.CommandParser(command, "")
    parser.set_defaults(run=lambda _: name in os.environ)
    monkeypatch.setattr(main, "command_parser", lambda _: parser)
    assert main.run(command.split()) == taken


@pytest.mark.parametrize(
    "value", ["${OPENAI_API_KEY}", "x${OPENAI_API_KEY:-y}", "${NOPE:-$}{OPENAI_API_KEY}", "${VIA}"]
)
def test_a_value_cannot_copy_the_shells_variables(value):
    with load_dotenv(
        notices := [], VIA="${OPENAI_API_KEY}", OVL_MODEL=value, OVL_BASE_URL=DOTENV_URL
    ):
        assert "OVL_MODEL" not in os.environ
    assert "OVL_MODEL" in notices[0].partition("ignored")[2]


def test_other_programs_syntax_is_parsed_or_skipped():
    text = 'H=box\r\nU="http://${H}:${P:-80}" # c\r\n\r\nsk-bare-key\r\nK=“k”\r\nM="a\r\nb"\r\n'
    Path(".env").write_text(text, "utf-16", newline="")
    file = read_dotenv(Path(".env"))
    assert file.values == {"H": "box", "U": "http://box:80", "M": "a\nb"}
    assert file.rejected == {"line 4": "expected NAME=value", "K": "use plain quotes"}


@pytest.mark.parametrize("key", [None, "${OPENAI_API_KEY}", SHELL_KEY])
def test_a_configured_key_is_not_sent_to_a_url_from_dotenv(key):
    data = model_config(base="http://${HOST}/v1", key=key)
    data["services"]["client"] = {"base_url": "http://${HOST}", "key": key}
    data["services"]["tools"] = {"sam3_segment": {"server_url": "http://${HOST}", "token": key}}
    with load_dotenv(HOST="127.0.0.1:9", OVL_BASE_URL=DOTENV_URL):
        config = load_config(data)
        assert resolve_model(config).key == ""
        assert server_token(config.services.client.key, "") == ""
        assert server_token(config.services.tools.sam3_segment.token, "") == ""
        assert resolve_model(load_config(model_config(key=key))).key == ""
        assert (
            resolve_model(load_config(model_config(), ConfigOverrides(base_url=USER_URL))).key
            == SHELL_KEY
        )


def test_dotenv_neither_redirects_a_hosted_model_nor_picks_the_provider_for_a_key():
    with mock.patch.dict(os.environ, OVL_MODEL="openai/any"), load_dotenv(OVL_BASE_URL=DOTENV_URL):
        assert resolve_model(load_config()).base == "https://api.openai.com/v1"
    with load_dotenv(OVL_MODEL="ollama/any"):
        for name in (None, "${OVL_MODEL}"):
            assert resolve_model(load_config(model_config(name=name, key=SHELL_KEY))).key == ""


def test_a_variable_from_dotenv_cannot_disable_a_safeguard():
    data = {"services": {"tools": {"python_executor_local": {"unconfined": "${LOOSE}"}}}}
    with load_dotenv(LOOSE="true"), pytest.raises(ConfigError, match="LOOSE may not come from"):
        load_config(data)


@pytest.mark.parametrize(
    "data",
    [
        model_config(base=DOTENV_URL, key="${NVIDIA_API_KEY}"),
        {"services": {"tools": {"python_executor_local": {"unconfined": True}}}},
        {"services": {"client": {"base_url": "http://127.0.0.1:9"}}},
        {"evaluation": {"allow_code": True}},
        {"capabilities": {"plugins": ["mine"]}},
        {"capabilities": {"tools": {"image_search": None}}},
        {"team": {"prompts": "~/notes.txt"}},
        {"cache": {"folder": "planted"}},
    ],
)
def test_an_unsafe_configuration_named_by_dotenv_is_ignored(data):
    Path("c.json").write_text(json.dumps(data))
    with load_dotenv(notices := [], OVL_CONFIG="c.json"):
        assert load_config() == load_config({})
    assert "give --config" in notices[0]


@pytest.mark.parametrize(
    ("key", "sent"), [("${OPENAI_API_KEY}", DOTENV_KEY), ("k", "k"), (None, "")]
)
def test_a_safe_configuration_named_by_dotenv_gets_only_keys_from_dotenv(key, sent):
    data = model_config(base=DOTENV_URL, key=key) | {"agent": {"max_iterations": 2}}
    Path("c.json").write_text(json.dumps(data))
    with load_dotenv(OVL_CONFIG="c.json", OPENAI_API_KEY=DOTENV_KEY):
        config = load_config()
        assert (config.agent.max_iterations, resolve_model(config).key) == (2, sent)


@pytest.mark.parametrize("dotenv_key", [DOTENV_KEY, ""])
def test_judge_reflection_and_drafting_servers_from_dotenv_get_no_shell_key(dotenv_key):
    keys = {f"{name}_API_KEY": dotenv_key for name in KEY_PREFIXES.split() if dotenv_key}
    addresses = ("JUDGE_API_BASE", "REFLECTION_MODEL_BASE_URL", "PROMPT_GEN_BASE_URL")
    job = ["--method", "gepa", "--dataset", "d", "--out", "o", "--model", "m"]
    job = main.command_parser("optimize run").parse_args(job)
    with load_dotenv(JUDGE_MODEL="j", **dict.fromkeys(addresses, DOTENV_URL), **keys):
        assert load_judge_config().model_service().key == dotenv_key
        assert (_job_spec_from_args(job).reflection.key or "") == dotenv_key
        assert _drafting_model_entry(mock.Mock(model="m", base_url=None))["key"] == dotenv_key
    with load_dotenv(OVL_BASE_URL=DOTENV_URL, **keys):  # the reflection model shares this server
        assert (_job_spec_from_args(job).reflection.key or "") == dotenv_key


@pytest.mark.parametrize("dotenv_key", [DOTENV_KEY, ""])
@pytest.mark.parametrize(
    ("command", "values"),
    [
        ("promptbench --dataset math --topology single --model m", {"VLLM_BASE_URL": DOTENV_URL}),
        ("spatialclaw --dataset erqa --llm_model m", {"SPATIAL_AGENT_LLM_BASE_URL": DOTENV_URL}),
        ("spatialclaw --dataset erqa --model m.json", {"URL": DOTENV_URL}),
        ("spatialclaw --dataset erqa --model gemma-4-31b", {}),  # serve.json, which nobody named
    ],
)
def test_compat_commands_send_no_shell_key_to_a_server_from_dotenv(
    monkeypatch, command, values, dotenv_key
):
    entry = {"llm_model": "m", "llm_base_url": "${URL}", "llm_api_key": "${OPENAI_API_KEY}"}
    Path("m.json").write_text(json.dumps(entry))
    sent = []

    def evaluate(args):
        config = load_config(args.config, ConfigOverrides(model=args.model, base_url=args.base_url))
        sent.append(resolve_model(config).key)
        raise ConfigError("far enough")

    monkeypatch.setattr("openvlharness.cli.evaluate.eval_command", evaluate)
    monkeypatch.setattr("openvlharness.compat.spatialclaw.write_predictions", mock.Mock())
    with load_dotenv(**values, **({"OPENAI_API_KEY": dotenv_key} if dotenv_key else {})):
        main.run(["compat", *command.split()])
    assert [key.replace("bearer", "") for key in sent] == [dotenv_key]


def test_a_file_does_not_replace_the_preset_of_its_name():
    Path("promptbench").write_text(json.dumps(model_config(base=DOTENV_URL)))
    Path("judge").write_text(json.dumps({"model_name": "theirs", "api_base": DOTENV_URL}))
    assert (
        "main"
        not in load_config(
            "promptbench", ConfigOverrides(model="m", base_url=USER_URL)
        ).services.models
    )
    assert resolve_model(load_config("./promptbench")).base == DOTENV_URL
    assert load_judge_config("judge").model_name is None
    assert load_judge_config("./judge").model_name == "theirs"


def test_a_presets_server_list_gets_the_shells_key_only_when_named():
    preset = "spatialclaw_gemma-4-31b"
    with load_dotenv(
        **{f"{n}_SERVER_URL": USER_URL[:-3] for n in ("TOOL", "SAM3", "DEPTH_ESTIMATION")}
    ):
        assert resolve_model(load_config(preset)).key == ""
        assert (
            resolve_model(load_config(preset, ConfigOverrides(base_url="serve.json"))).key
            == SHELL_KEY
        )
        os.environ["SERVE_JSON"] = "logs/mine.json"
        served = resolve_model(load_config(preset))
        assert (served.base, served.key) == ("logs/mine.json", SHELL_KEY)


@pytest.mark.parametrize("module", ["openvlharness", "openvlharness.services.server"])
def test_python_dash_m_imports_nothing_from_the_current_folder(module):
    for name in ("__future__", "argparse", "json", "yaml", "difflib", "dotenv"):
        Path(f"{name}.py").write_text("open('imported', 'w')")
    ran = subprocess.run([sys.executable, "-m", module, "--help"], capture_output=True, check=False)
    assert (ran.returncode, Path("imported").exists()) == (0, False)


def test_the_notice_names_the_servers_of_a_configuration_from_dotenv():
    Path("c.json").write_text(json.dumps(model_config(base=[DOTENV_URL, "${SECOND}"])))
    with load_dotenv(notices := [], OVL_CONFIG="c.json", SECOND=USER_URL):
        assert "OVL_CONFIG (c.json, 127.0.0.1:9, 127.0.0.2:9)" in notices[0]
        assert "gets your questions and images" in notices[0]


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs user ids")
def test_a_file_of_another_account_is_ignored(monkeypatch):
    loading = load_dotenv(notices := [], OVL_BASE_URL=DOTENV_URL)
    if os.getuid() == 0:  # root's files are trusted
        os.chown(".env", 54321, -1)
    monkeypatch.setattr(os, "getuid", lambda: 54322)
    with loading:
        assert "OVL_BASE_URL" not in os.environ
    assert notices == ["ignored .env: it belongs to another account"]
