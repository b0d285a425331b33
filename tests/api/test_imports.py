"""Strategies and the sandbox are imported only when they are used."""

import subprocess
import sys

import pytest

from tests.support.providers import zoom_reply

PROGRAM = """
import sys
from PIL import Image
from openvlharness import build_agent

url, strategy, tools = sys.argv[1:]
agent = build_agent(model="scripted", base_url=url, strategy=strategy or None, tools=tools or None)
with agent:
    assert agent.ask(Image.new("RGB", (64, 64)), "What is this?").text == "black"
print(*(name.removeprefix("openvlharness.") for name in sys.modules))
"""
# The configuration schema needs the code strategy's section.
ALWAYS_IMPORTED = {"agents.code", "agents.code.settings"}


@pytest.mark.parametrize(
    ("strategy", "tools", "expected"),
    [
        ("", "zoom,grounding", set()),
        ("", "", {"sandbox"}),  # the default tools include coding, which checks the sandbox
        ("guided", "zoom", {"agents.guided"}),
    ],
)
def test_a_question_imports_only_what_it_uses(provider, strategy, tools, expected):
    server = provider(*([] if strategy else [zoom_reply()]), "<answer>black</answer>")
    command = [sys.executable, "-c", PROGRAM, server.url, strategy, tools]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    modules = set(process.stdout.split()) - ALWAYS_IMPORTED
    packages = ("agents.code", "agents.guided", "agents.guided.documents", "sandbox")
    assert {each for each in packages if any(m.startswith(each) for m in modules)} == expected


def run_without_torch(*arguments):
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None)\n"
        "from openvlharness.cli.main import main; main()"
    )
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_extraction_needs_no_torch_and_no_model(examples):
    invoice = examples / "receipts" / "invoice.pdf"
    done = run_without_torch("extract", invoice, "--fields", "merchant,total:money")
    assert (done.returncode, "Larkspur Printing LLC,1323.00," in done.stdout) == (0, True), done
    assert done.stderr == "1 row, 0 to check\n"  # and nothing of the tools that need torch


def test_without_torch_a_question_for_the_model_names_the_extra():
    done = run_without_torch("ask", "Why is the sky blue?")
    assert done.returncode != 0
    assert "needs the 'local' extra" in done.stderr.splitlines()[-1]
