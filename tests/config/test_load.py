# ruff: noqa: E501 - one case to a line
from pathlib import Path

import pytest
import yaml

from openvlharness import InputError, build_agent, load_agent_config
from openvlharness.bootstrap import resolved_model_id
from openvlharness.config.load import ConfigOverrides, ensure_section, load_config
from openvlharness.config.models import LocalModelSpec, resolve_model
from openvlharness.models.types import ModelProfile, load_registry

PUBLISHED = Path(__file__).with_name("published.yaml")
BASE = "http://127.0.0.1:8000"


@pytest.fixture(autouse=True)
def _variables(monkeypatch):
    for name in ("TOOL_SERVER_URL", "WORKER_URL", "MODEL_BASE_URL"):
        monkeypatch.setenv(name, BASE)
    monkeypatch.setenv("MODEL_API_KEY", "model-key")


def main_model(source=None, **options):
    config = load_config(source, ConfigOverrides(**options))
    return resolve_model(config)


def test_the_whole_published_schema_loads_and_round_trips():
    data = load_agent_config(PUBLISHED)
    assert data["services"]["models"]["orchestrator"]["key"] == "model-key"
    assert len(data["capabilities"]["tools"]) == 9
    assert load_config(data) == load_config(PUBLISHED)
    assert resolved_model_id(data) == "Qwen/Qwen3-VL-8B-Instruct"
    traced = load_agent_config(PUBLISHED, save_raw_trace=True)
    assert main_model(traced).sampling.return_token_ids is True


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("agnet", {}, "agnet: unknown key; did you mean 'agent'"),
        ("agent.max_iteration", 3, "agent.max_iteration: unknown key; did you mean 'max_iterations'"),
        ("agent.max_iterations", 0, "agent.max_iterations: should be greater than 0"),
        ("agent.max_iterations", True, "agent.max_iterations: expected a number"),
        ("agent.max_context_length", 13000, "agent.max_context_length: must be above 13312"),
        ("agent.model_service", "orchestrater", "did you mean 'orchestrator'"),
        ("agent.model_service", None, "agent.model_service: this key is required"),
        ("agent.strategy", "guide", "did you mean 'guided'"),
        ("agent", [1], "agent: expected keys with values"),
        ("agent_name", "Other", "agent_name: 'Other' is not valid"),
        ("format_version", 2, "needs a newer"),
        ("memory.modules", [{"name": "url"}], "memory.modules: list image"),
        ("memory.modules", [{"name": "image"}] * 2, "memory.modules: list image"),
        ("memory.modules", [{"nam": "image"}], "memory.modules.0.nam: unknown key; did you mean 'name'"),
        ("memory.emit_policy", "onchange", "did you mean 'on_change'"),
        ("capabilities.registries", ["extensions"], "must include paper"),
        ("capabilities.tools.zooom", {}, "capabilities.tools.zooom: unknown key; did you mean 'zoom'"),
        ("capabilities.tools.coding.backend", "x", "capabilities.tools.coding.backend: unknown key"),
        ("services.client.base_url", f"{BASE}/execute", "without /execute"),
        ("services.server.limits", {"sam": 1}, "did you mean 'sam3'"),
        ("services.tools.ocr.server_url", f"{BASE}/v1", "services.tools.ocr.server_url: give"),
        ("services.tools.ocr.serverurl", BASE, "did you mean 'server_url'"),
        ("services.tools.serper_text_search.model_service", "aux", "'aux' is not in services.models"),
        ("services.tools.python_executor_local.timeout_seconds", float("inf"), "finite"),
        ("services.models.auxiliary.temprature", 1, "auxiliary.temprature: unknown key; did you mean 'temperature'"),
        ("services.models.auxiliary.temperature", 3, "less than or equal to 2"),
        ("services.models.auxiliary.alias", "qwen3-vl-8b", "did you mean 'qwen3-vl-8b-instruct'"),
        ("services.models.auxiliary.base", None, "auxiliary.base: this key is required"),
        ("services.models.auxiliary.base", "127.0.0.1:8000", "expected an address"),
        ("services.models.auxiliary.base", "http://me:model-key@host", "no password"),
        ("services.models.auxiliary.key", ["model-key"], "auxiliary.key: should be a valid string"),
        ("services.models.auxiliary.reasoning_effort", "low", "takes only max_tokens, temperature"),
        ("services.models.auxiliary.profile", {"max_image": 1}, "profile.max_image: unknown key; did you mean 'max_images'"),
        ("services.models.auxiliary", {"alias": "gpt-6-astra", "base": BASE, "reasoning_effort": "none"}, "rejects 'none'"),
        ("services.models.auxiliary", {"alias": "qwen3-vl-2b-instruct", "base": BASE, "return_token_ids": True}, "only for"),
    ],
)  # fmt: skip
def test_an_error_names_the_file_the_path_and_the_nearest_key(tmp_path, path, value, message):
    data, (*parents, key) = yaml.safe_load(PUBLISHED.read_text()), path.split(".")
    ensure_section(data, *parents)[key] = value
    (file := tmp_path / "agent.yaml").write_text(yaml.safe_dump(data))
    with pytest.raises(ValueError, match=f"^{file}: ") as error:
        load_config(file)
    assert message in str(error.value)
    assert "model-key" not in str(error.value)
    assert "\n" not in str(error.value)


def test_grounding_dino_is_an_extension():
    capabilities = {"registries": ["paper"], "tools": {"grounding": {"backend": "grounding_dino"}}}
    with pytest.raises(InputError, match="add extensions"):
        load_config({"capabilities": capabilities})


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("agent:\n\tseed: 1", "line 2: .*not tabs"),
        ("agent: {seed: 1}\nagent: {seed: 2}", "line 2: .*'agent' appears twice"),
        ("agent: [", "not valid YAML"),
        ("# only a comment", "found nothing"),
        ("- agent", "found a list"),
        ("agent: !!python/name:os.system ''", "not valid YAML"),
        ("agent: &a {x: *a}", "nested"),
        ("[" * 5000, "nested"),
        (ALIAS_BOMB, "more than"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_files_are_rejected(tmp_path, text, message):
    (file := tmp_path / "agent.yaml").write_text(text)
    with pytest.raises(InputError, match=f"^{file}.*{message}"):
        load_config(file)


def test_one_error_lists_every_unset_variable_in_use(monkeypatch):
    monkeypatch.delenv("WORKER_URL")
    monkeypatch.delenv("MODEL_API_KEY")
    with pytest.raises(ValueError, match="set these") as error:
        load_config(PUBLISHED)
    assert "MODEL_API_KEY (for services.models.orchestrator.key)" in str(error.value)
    assert "services.tools.ocr.server_url" in str(error.value)
    assert "UNUSED" not in str(error.value)


def test_precedence_is_option_file_environment(monkeypatch):
    monkeypatch.setenv("OVL_STRATEGY", "direct")
    monkeypatch.setenv("OVL_MODEL", "from-environment")
    monkeypatch.setenv("OVL_BASE_URL", BASE)
    file = {"agent": {"strategy": "guided"}, "services": {"models": {"m": {"name": "from-file"}}}}
    cases = [({}, {}), (file, {}), (file, {"strategy": "tools", "model": "from-option"})]
    assert [load_config(s, ConfigOverrides(**o)).agent.strategy for s, o in cases] == [
        "direct",
        "guided",
        "tools",
    ]
    names = [main_model(source, **options).profile.model_id for source, options in cases]
    assert names == ["from-environment", "from-file", "from-option"]


def test_the_registry_has_the_33_published_aliases():
    profiles = [ModelProfile.model_validate(fields) for fields in load_registry().aliases.values()]
    assert (len(profiles), sum(p.adapter == "responses" for p in profiles)) == (33, 20)
    moe = load_registry().aliases["qwen3-vl-235b-a22b-instruct-fp8"]
    assert moe["model_id"] == "Qwen/Qwen3-VL-235B-A22B-Instruct-FP8"


@pytest.mark.parametrize(
    ("written", "base", "adapter"),
    [
        (BASE, f"{BASE}/v1", "chat_completions"),
        (f"{BASE}/v1/", f"{BASE}/v1", "chat_completions"),
        (f"{BASE}/v1/chat/completions", f"{BASE}/v1", "chat_completions"),
        (f"{BASE}/v1/responses", f"{BASE}/v1", "responses"),
        (f"{BASE}/v1beta/openai/", f"{BASE}/v1beta/openai", "chat_completions"),
    ],
)
def test_base_urls_are_normalized(written, base, adapter):
    model = main_model(model="any", base_url=written)
    assert (model.base, model.profile.adapter, model.key) == (base, adapter, "model-key")


@pytest.mark.parametrize(
    ("name", "served", "host", "key"),
    [
        ("openai/gpt-9", "gpt-9", "api.openai.com", "OPENAI_API_KEY"),
        ("anthropic/claude", "claude", "api.anthropic.com", "ANTHROPIC_API_KEY"),
        ("gemini/flash", "flash", "googleapis.com", "GEMINI_API_KEY"),
        ("openrouter/qwen/vl", "qwen/vl", "openrouter.ai", "OPENROUTER_API_KEY"),
    ],
)
def test_a_providers_key_goes_to_that_provider_alone(monkeypatch, name, served, host, key):
    with pytest.raises(InputError, match=f"set {key}"):
        main_model(model=name)
    monkeypatch.setenv(key, "provider-key")
    model = main_model(PUBLISHED, model=name)
    assert (model.profile.model_id, host in model.base, model.key) == (served, True, "provider-key")
    elsewhere = main_model(model=name, base_url=BASE)
    assert (elsewhere.profile.model_id, elsewhere.key) == (name, "model-key")


def test_other_names_run_in_this_process():
    assert main_model(model="ollama/qwen3-vl:8b").key == ""
    assert main_model().name is None
    assert isinstance(main_model(model="someone/model"), LocalModelSpec)
    assert main_model(model="qwen3-vl-2b-instruct").name == "Qwen/Qwen3-VL-2B-Instruct"
    with pytest.raises(InputError, match=r"--model openai/gpt-5\.5"):
        main_model(model="gpt-5.5")


def test_an_alias_defined_inline():
    entry = {"alias": "mine", "base": BASE, "profile": {"family": "qwen", "model_id": "me/Mine"}}
    profile = main_model({"services": {"models": {"m": entry}}}).profile
    assert (profile.model_id, profile.prompt_bundle) == ("me/Mine", "v8_instruct")


def test_a_default_tool_that_cannot_run_is_off_but_a_named_one_is_an_error(monkeypatch):
    monkeypatch.setattr("openvlharness.backends.ocr.is_rapid_ocr_installed", lambda: False)
    assert "pip install" in build_agent(model="m", base_url=BASE).disabled_tools["ocr"]
    with pytest.raises(InputError, match="ocr needs the 'documents' extra"):
        build_agent(model="m", base_url=BASE, tools=["ocr"])
    with pytest.raises(InputError, match="no tool 'zom'; did you mean 'zoom'"):
        build_agent(model="m", base_url=BASE, tools="zom")


def test_a_configured_key_is_dropped_when_base_url_changes_the_host(monkeypatch):
    def file(**entry):
        return {"services": {"models": {"m": {"key": "file-key", **entry}}}}

    served, hosted = file(name="m", base="http://gpu-box:8000"), file(name="openai/gpt-9")
    assert main_model(served, base_url="http://gpu-box:9000").key == "file-key"
    assert main_model(served, base_url=BASE).key == "model-key"
    assert main_model(hosted, model="m", base_url=BASE).key == "model-key"
    monkeypatch.setenv("OVL_BASE_URL", BASE)
    assert main_model(hosted).base == "https://api.openai.com/v1"


def test_a_misspelt_backend_is_not_ignored():
    with pytest.raises(InputError, match="did you mean 'python_executor_local'"):
        load_config({"services": {"tools": {"python_executor_locl": {"timeout_seconds": 2}}}})


def test_a_secret_after_a_colon_with_no_space_is_not_in_the_error():
    with pytest.raises(InputError, match=r"models\.m\.key:…: unknown key") as error:
        load_config(yaml.safe_load("services: {models: {m: {key:sk-secret}}}"))
    assert "secret" not in str(error.value)
