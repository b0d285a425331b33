"""Choosing the web backends, and the errors when none is set up. No server is contacted."""

import pytest

from openvlharness import build_agent
from openvlharness.base.errors import ConfigError
from openvlharness.builders.context import BuildContext
from openvlharness.builders.models import ConfiguredModels
from openvlharness.builders.web import serper_key, web_backend_name
from openvlharness.config.load import ConfigOverrides, load_config
from openvlharness.config.tools import SerperAccountSection

WEB = ["text_search", "image_search", "web_visit"]
MODEL = {"model": "unused", "base_url": "http://127.0.0.1:9"}
KEY = {"SERPER_API_KEY": "k"}


@pytest.mark.parametrize(
    ("variables", "tool", "backend"),
    [
        ({}, "text_search", "wikipedia"),
        ({"OVL_SEARXNG_URL": "http://127.0.0.1:9"}, "text_search", "searxng"),
        (KEY, "text_search", "serper_text_search"),
        ({}, "web_visit", "direct_fetch"),
        (KEY, "web_visit", "serper_webpage_visit"),
        (KEY, "image_search", "serper_image_search"),
        ({**KEY, "OVL_IMAGE_FOLDER": "guide"}, "image_search", "folder_search"),
    ],
)
def test_the_backend_follows_what_is_set(runtime, monkeypatch, variables, tool, backend):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    config = load_config({}, ConfigOverrides(tools=WEB, **MODEL))
    parts = BuildContext(config, runtime, ConfiguredModels(config, runtime), {})
    assert web_backend_name(getattr(config.capabilities.tools, tool), parts) == backend


def test_the_key_may_be_in_a_file(monkeypatch, tmp_path):
    (tmp_path / "key").write_text("\ufeffsecret\r\n")
    monkeypatch.setenv("SERPER_API_KEY_FILE", str(tmp_path / "key"))
    assert serper_key(SerperAccountSection()) == "secret"


@pytest.mark.parametrize(
    ("variables", "tool", "settings", "expected"),
    [
        ({}, "image_search", {}, "set OVL_IMAGE_FOLDER .* or set SERPER_API_KEY"),
        ({"OVL_IMAGE_FOLDER": "absent"}, "image_search", {}, "absent: no such folder"),
        (KEY, "image_search", {}, "set IMAGE_UPLOAD_PROVIDER"),
        ({**KEY, "IMAGE_UPLOAD_PROVIDER": "locale"}, "image_search", {}, "did you mean 'local'"),
        ({**KEY, "IMAGE_UPLOAD_PROVIDER": "local"}, "image_search", {}, "PUBLIC_BASE_URL"),
        ({**KEY, "IMAGE_UPLOAD_PROVIDER": "s3"}, "image_search", {}, "AWS_S3_BUCKET_NAME"),
        ({**KEY, "GCS_BUCKET_NAME": "b"}, "image_search", {}, "GOOGLE_APPLICATION_CREDENTIALS"),
        ({}, "text_search", {"backend": "serper_text_search"}, "set SERPER_API_KEY"),
        ({}, "text_search", {"backend": "searxng"}, "set OVL_SEARXNG_URL"),
        ({"OVL_SEARXNG_URL": "searx"}, "text_search", {}, "OVL_SEARXNG_URL: expected an address"),
        ({"SERPER_API_KEY": "a\nb"}, "web_visit", {}, "in SERPER_API_KEY holds characters"),
        ({"SERPER_API_KEY_FILE": "absent"}, "web_visit", {}, "KEY_FILE: absent: no such file"),
    ],
)
def test_a_tool_that_cannot_run_says_what_to_set(
    runtime, monkeypatch, variables, tool, settings, expected
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=expected):
        build_agent({"capabilities": {"tools": {tool: settings}}}, runtime=runtime, **MODEL)


def test_a_key_alone_turns_no_web_tool_on(provider, agent_for, monkeypatch):
    monkeypatch.setenv("SERPER_API_KEY", "k")
    server = provider("<answer>yes</answer>")
    agent_for(server, tools=None).ask("Is it on?")
    names = [tool["function"]["name"] for tool in server.requests[0]["tools"]]
    assert "Zoom_In_Tool" in names
    assert [name for name in names if "Search" in name or "Visit" in name] == []
