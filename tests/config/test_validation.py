import pytest

from openvlharness.base.errors import ConfigError
from openvlharness.config.validation import server_token


@pytest.mark.parametrize("stray", ["\n", "é", "\u200b"])
def test_an_invalid_token_is_rejected_without_being_shown(monkeypatch, stray):
    monkeypatch.setenv("OVL_SERVER_TOKEN", f"open{stray}sesame")
    assert server_token(" own\n", "the file") == "own"
    with pytest.raises(ConfigError, match="OVL_SERVER_TOKEN") as caught:
        server_token(None, "the file")
    assert "sesame" not in str(caught.value)
