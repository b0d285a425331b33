import runpy
from pathlib import Path

import pytest

from openvlharness.base.errors import ConfigError
from openvlharness.bootstrap import load_agent_config, resolved_model_id
from openvlharness.cli.main import run
from openvlharness.config.documents import PRESET_FOLDER, list_presets
from openvlharness.config.load import load_config

CONFIGS = Path(__file__).parents[2] / "configs"
ADDRESSES = "TOOL_SERVER SAM3_SERVER OCR_SERVER DEPTH_ESTIMATION_SERVER MODEL_BASE".split()
QWEN = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}
GPT = {"reasoning_effort": "medium"}
# The served name, the window, max_tokens, the model's and the router's timeouts, and options.
PUBLISHED = {
    "qwen3_8b": ("Qwen/Qwen3-VL-8B-Instruct", 168000, 12800, 600, 600, QWEN),
    "qwen3_32b": ("Qwen/Qwen3-VL-32B-Instruct", 168000, 12800, 600, 600, QWEN),
    "gpt5": ("gpt-5-2025-08-07", 168000, 16000, 600, 600, GPT),
    "gpt6_luna": ("gpt-6-luna", 168000, 16000, 600, 600, GPT),
    "gpt6_sol": ("gpt-6-sol", 168000, 16000, 600, 600, GPT),
    "gpt6_astra": ("gpt-6-astra", 168000, 16000, 1800, 1800, GPT),
    "kimi_k3": ("kimi-k3", 256000, 65536, 1800, 600, {"temperature": 0.6, "top_p": 0.95}),
}


@pytest.fixture
def variables(monkeypatch, tmp_path):
    """Nothing here contacts these addresses."""
    monkeypatch.chdir(tmp_path)
    for name in (*ADDRESSES, "AUXILIARY_MODEL_BASE"):
        monkeypatch.setenv(f"{name}_URL", f"http://{name.lower().replace('_', '-')}.invalid")
    for name in ("MODEL", "AUXILIARY_MODEL", "OPENAI"):
        monkeypatch.setenv(f"{name}_API_KEY", "dummy")


@pytest.mark.usefixtures("variables")
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_paper_preset_has_the_published_values_and_conditions(name):
    served, window, max_tokens, timeout, router_timeout, options = PUBLISHED[name]
    config = load_config(name)
    agent, tools, services = config.agent, config.capabilities.tools, config.services
    model = services.models["orchestrator"]
    assert resolved_model_id(f"{name}_paper") == served
    assert (agent.max_context_length, model.max_tokens) == (window, max_tokens)
    assert (model.timeout, services.client.timeout_seconds) == (timeout, router_timeout)
    assert model.model_dump(include=set(options)) == options
    assert services.models["auxiliary"].alias == "qwen3-vl-8b-instruct"
    assert [key for key, settings in tools if settings is None] == ["speech"]  # not in the paper
    assert (agent.strategy, agent.parallel_tool_calls) == ("tools", False)
    assert (tools.grounding.backend, tools.grounding.tiling) == ("sam3_segment", "never")
    assert (tools.zoom.enlarge, tools.coding.repair) == (False, False)
    assert services.tools.sam3_segment.postprocessing == "paper"


@pytest.mark.usefixtures("variables")
@pytest.mark.parametrize("name", list_presets())
def test_the_name_and_the_checkouts_path_give_one_configuration(name, monkeypatch):
    monkeypatch.setenv("SERVE_JSON", "serve.json")
    by_name = load_agent_config(name)
    assert load_agent_config(CONFIGS / "agent" / f"{name}.yaml") == by_name
    assert load_agent_config(f"./configs/agent/{name}.yaml") == by_name  # in another folder


@pytest.mark.usefixtures("variables")
def test_a_path_names_a_file_and_a_missing_one_is_not_replaced():
    Path("local").write_text("agent: {max_iterations: 3}")
    assert load_config("./local").agent.max_iterations == 3
    for missing in ("mine/local.yaml", "local.yaml", "../presets"):
        with pytest.raises(ConfigError, match="no such file"):
            load_config(missing)


def test_the_generated_files_are_up_to_date():
    wanted = runpy.run_path(str(CONFIGS / "generate.py"))["paper_presets"]()
    assert {file.name: file.read_text() for file in PRESET_FOLDER.glob("*_paper.yaml")} == wanted
    wanted = runpy.run_path(str(CONFIGS / "generate.py"))["spatialclaw_presets"]()
    assert {
        file.name: file.read_text() for file in PRESET_FOLDER.glob("spatialclaw_*.yaml")
    } == wanted


def test_list_presets_shows_every_preset(capsys):
    assert run(["list", "presets"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]]
    assert set(names) == {
        "local",
        "ollama",
        "hosted",
        "promptbench",
        *(f"{name}_paper" for name in PUBLISHED),
        *(
            f"spatialclaw_qwen3.{size}"
            for size in ("5-397b-a17b", "5-122b-a10b", "6-35b-a3b", "6-27b")
        ),
        *(f"spatialclaw_gemma-4-{size}" for size in ("31b", "26b-a4b")),
    }
