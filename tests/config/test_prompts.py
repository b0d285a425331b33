import pytest

from openvlharness.base.errors import ConfigError
from openvlharness.config.documents import read_prompts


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
def test_a_role_without_a_prompt_is_named_as_such(tmp_path, text, cause):
    (path := tmp_path / "prompts.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        read_prompts(path)
