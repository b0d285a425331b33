import pytest

from openvlharness.base.errors import ConfigError
from openvlharness.config.documents import read_document, read_prompts
from openvlharness.config.load import load_config


def test_yaml_scalars_are_not_coerced_to_booleans_octals_or_dates(tmp_path):
    (file := tmp_path / "a.yaml").write_text(
        "agent_config_version: 1.10\n"
        "agent: {max_iterations: 010, parallel_tool_calls: no}\n"
        "services: {models: {m: {name: 2024-01-01, key: 012345, temperature: 0.50}}}\n"
    )
    config = load_config(file)
    model = config.services.models["m"]
    assert (config.agent_config_version, config.agent.max_iterations) == ("1.10", 10)
    assert (model.name, model.key, model.temperature) == ("2024-01-01", "012345", 0.5)
    assert config.agent.parallel_tool_calls is False
    file.write_text("enum: [yes, no, true, 7]")
    assert read_document(file) == {"enum": ["yes", "no", True, 7]}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "```yaml\na: 1\n```\n", "take out the ``` lines"),
        ("a.json", '// mine\n{"a": 1}', "line 1 has a comment, which JSON does not allow"),
        ("a.json", r'{"cache": {"folder": "C:\Users"}}', "line 1 has a lone backslash"),
        ("a.json", '{"a": [1, 2,]}', "comma"),
    ],
)
def test_code_fences_comments_and_trailing_commas_get_specific_errors(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=cause):
        read_document(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("solver:\n", "solver: the prompt is empty"),
        ("critic: Check it.\nplanner: ~\n", "planner: the prompt is empty"),
        ("prompts:\n  solver:\n", "solver: the prompt is empty"),
        ("solver: '  '\n", "solver: the prompt is empty"),
        ("solver:\n  - Look.\n", "solver: .*(string|text)"),
    ],
)
def test_a_role_without_a_prompt_is_an_error(tmp_path, text, cause):
    (path := tmp_path / "prompts.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        read_prompts(path)
