import pytest

from openvlharness.base.errors import ConfigError
from openvlharness.config.validation import server_token


@pytest.mark.parametrize("stray", ["\n", "é", "\u200b"])
def test_a_badly_pasted_token_is_refused_by_its_source_and_not_shown(monkeypatch, stray):
    monkeypatch.setenv("OVL_SERVER_TOKEN", f"open{stray}sesame")
    assert server_token(" own\n", "the file") == "own"
    with pytest.raises(ConfigError, match="OVL_SERVER_TOKEN") as caught:
        server_token(None, "the file")
    assert "sesame" not in str(caught.value)
