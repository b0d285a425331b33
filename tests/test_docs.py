"""The manual agrees with the product."""

import os
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import yaml

import openvlharness
from openvlharness.cli.main import COMMANDS, command_parser
from openvlharness.config.load import load_config
from openvlharness.services.access import ListenAddress
from openvlharness.services.chat_api import create_chat_app
from openvlharness.services.serving import listen
from tests.support.images import SquareFinder
from tests.support.providers import call_reply, text_of

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def page_id(page):
    return page.relative_to(ROOT).as_posix()


def find_example(page, language, which=0):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)[which]


def page_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in page_anchors(target), anchor


def page_commands(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
    for line in blocks.replace("\\\n", " ").splitlines():
        if command := re.match(r"[^#]*?\bovl (.*)", line.removesuffix("&")):
            yield shlex.split(command[1], comments=True)


@pytest.mark.parametrize("page", [p for p in PAGES if any(page_commands(p))], ids=page_id)
def test_the_commands_are_taken_as_written(page):
    for words in page_commands(page):
        length = 1 if words[0] in COMMANDS else 2
        assert command_parser(" ".join(words[:length])).parse_intermixed_args(words[length:]).run


@pytest.fixture
def checkout(monkeypatch, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", sorted((ROOT / "docs/guides").glob("*.md")), ids=page_id)
def test_a_guide_opens_with_a_task_a_command_and_its_output(page):
    opening = r"# .*\n\n(?:[^`\n].*\n)+\n```sh\n(?:[^`\n].*\n)+```\n\n```text\n"
    assert re.match(opening, page.read_text())


def test_the_guides_first_commands_run(provider, checkout, monkeypatch, capsys):
    def reply(body):
        return '<answer>{"cups": 1}</answer>' if '"cups"' in text_of(body) else "<answer>1</answer>"

    monkeypatch.setenv("OVL_MODEL", "m")
    monkeypatch.setenv("OVL_BASE_URL", provider(reply).url)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    guides = "images-and-documents structured-output teams your-data compare optimize".split()
    blocks = [find_example(f"guides/{name}.md", "sh") for name in guides]
    blocks += [
        find_example("start/quickstart.md", "sh"),
        find_example("guides/optimize.md", "sh", 1),
    ]
    result = subprocess.run(["sh", "-ec", "".join(blocks)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert '{"cups":1}' in result.stdout
    assert result.stdout.count("accuracy 42.86") == 3  # alone, with tools, and without
    created = {path.name for path in (checkout / "outputs").iterdir()}
    assert {"cups.html", "first", "tools_direct", "job"} <= created
    exec(find_example("guides/images-and-documents.md", "python"), {})
    assert capsys.readouterr().out == "astronaut.png 1\nchelsea.png 1\ncoffee.png 1\n"


@pytest.mark.parametrize("page", ["migrate/openvlharness.md", "guides/teams.md"])
def test_the_examples_with_a_served_model(provider, checkout, capsys, page):
    server = provider("<answer>1</answer>")
    exec(find_example(page, "python").replace("http://127.0.0.1:8000", server.url), {})
    assert capsys.readouterr().out == "1\n"


def test_the_readmes_python(provider, checkout, monkeypatch, capsys):
    server = provider(call_reply("Visual_Grounding_Tool", query="red cup"), "<answer>1</answer>")
    settings = {"model": "m", "base_url": server.url, "backends": {"grounding": SquareFinder()}}
    monkeypatch.setattr(
        openvlharness, "build_agent", partial(openvlharness.build_agent, **settings)
    )
    exec(find_example("../README.md", "python"), {})
    assert capsys.readouterr().out.startswith("1 [[")


def test_the_example_client(provider, agent_for, runtime, checkout, capsys):
    agent = agent_for(provider("<answer>1</answer>"))
    application = create_chat_app(agent, agent.new_context, 1)
    listening = listen(application, ListenAddress())
    url = runtime.run(listening.__aenter__())
    try:
        exec(
            find_example("deploy/api-and-mcp.md", "python").replace("http://127.0.0.1:8121", url),
            {},
        )
    finally:
        runtime.run(listening.__aexit__(None, None, None))
    assert capsys.readouterr().out == "1 []\n"


def test_the_example_benchmark(provider, checkout, capsys):
    code = find_example("extend/benchmarks.md", "python", -1)
    exec(code.replace("http://127.0.0.1:8000", provider("A tabby cat.").url), {})
    assert capsys.readouterr().out == "100.0\n"


def test_the_example_configuration():
    config = load_config(yaml.safe_load(find_example("reference/file-formats.md", "yaml")))
    assert [key for key, settings in config.capabilities.tools if settings] == ["grounding", "zoom"]


@pytest.mark.parametrize(
    ("block", "tool", "result"),
    [
        (0, call_reply("brightness", photo="input_image_1"), "103.6"),
        (1, call_reply("Brightness_Tool"), "is 104."),
    ],
)
def test_the_example_tools(provider, monkeypatch, capsys, block, tool, result):
    server = provider(tool, "<answer>No</answer>")
    monkeypatch.chdir(ROOT)
    exec(
        find_example("extend/tools.md", "python", block).replace(
            "http://127.0.0.1:8000", server.url
        ),
        {},
    )
    assert capsys.readouterr().out == "No\n"
    assert result in text_of(server.requests[1])


@pytest.mark.weights
def test_the_example_question(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("OVL_MODEL", "HuggingFaceTB/SmolVLM-256M-Instruct")
    exec(find_example("start/quickstart.md", "python"), {})
    assert capsys.readouterr().out.startswith("1 [[")
