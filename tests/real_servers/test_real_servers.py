"""Real llama.cpp and Ollama servers on loopback, with SmolVLM-256M converted to GGUF.

These run only if `LLAMA_CPP_SOURCE` is set; see docs/project/contributing.md.
"""

import os
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from openvlharness import Context, build_agent, evaluate
from openvlharness.hub.models import fetch_model
from openvlharness.media.sources import load_images
from openvlharness.models.local import FALLBACK_MODEL
from openvlharness.models.local.checkpoint import ChatTemplate
from openvlharness.models.types import ChatMessage, ImagePart, ModelRequest, ToolSpec
from openvlharness.trajectory.events import ToolCall
from tests.support.http import closed_port

SOURCE = Path(os.environ.get("LLAMA_CPP_SOURCE", ""))
TEMPLATES = SOURCE / "models" / "templates"
STRICT = [
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "google-gemma-2-2b-it",
    "google-gemma-4-31B-it",
]
pytestmark = pytest.mark.skipif(
    not SOURCE.name, reason="set LLAMA_CPP_SOURCE to start real servers"
)


@pytest.fixture(scope="module")
def gguf(runtime, tmp_path_factory):
    """The language model's file, and the image projector's."""
    weights, folder = (
        runtime.run(fetch_model(FALLBACK_MODEL, Context())),
        tmp_path_factory.mktemp("gguf"),
    )
    files = folder / "model.gguf", folder / "mmproj-model.gguf"
    for file, flags in zip(files, ([], ["--mmproj"]), strict=True):
        convert = [sys.executable, SOURCE / "convert_hf_to_gguf.py", weights, "--outtype", "q8_0"]
        subprocess.run([*convert, "--outfile", file, *flags], check=True, capture_output=True)
    return files


@contextmanager
def serving(command, url, health, **variables):
    output = subprocess.DEVNULL
    with subprocess.Popen(
        command, env=os.environ | variables, stdout=output, stderr=output
    ) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(url + health, timeout=5):
                    break
                time.sleep(0.2)
            assert process.returncode is None, f"{command[0]} did not start"
            yield url
        finally:
            process.terminate()


def free_port():
    with closed_port() as url:
        return url.rpartition(":")[2]


def llama_server(gguf, *flags):
    port = free_port()
    command = [
        "llama-server",
        "-m",
        gguf[0],
        "--mmproj",
        gguf[1],
        "--port",
        port,
        "-c",
        "8192",
        "-np",
        "1",
    ]
    return serving([*command, *flags], f"http://127.0.0.1:{port}", "/health")


def small_agent(runtime, **entry):
    config = {"services": {"models": {"main": {"max_tokens": 24, "temperature": 0, **entry}}}}
    return build_agent(config | {"agent": {"max_iterations": 2}}, tools=["zoom"], runtime=runtime)


def test_llama_cpp_is_guided_without_tools_in_its_template_and_evaluates(
    gguf, runtime, examples, tmp_path
):
    rows = tmp_path / "rows.csv"
    rows.write_text(f"image,question,answer\n{examples / 'chelsea.png'},What animal is this?,cat\n")
    with llama_server(gguf) as url:
        agent = small_agent(runtime, name="any", base=url)
        answer = agent.ask(examples / "chelsea.png", "What animal is this?")
        assert (answer.events[-1].body.strategy, "cat" in answer.text.lower()) == ("guided", True)
        summary = evaluate(rows, agent, work_dir=str(tmp_path / "runs"))
        assert (summary.done, summary.error) == (1, None)


@pytest.mark.parametrize("template", STRICT)
def test_llama_cpp_takes_a_question_and_a_tool_round_in_a_strict_template(
    gguf, runtime, examples, template
):
    with llama_server(gguf, "--chat-template-file", TEMPLATES / f"{template}.jinja") as url:
        agent = small_agent(runtime, name="any", base=url)
        answer = agent.ask("What is the capital of France?")
        assert answer.status in ("answered", "no_answer"), (
            answer.error
        )  # the weights know another template
        assert answer.usage["solver"].output_tokens
        image = runtime.run(load_images(examples / "chelsea.png", runtime.pixel_cache))[0]
        history = (
            ChatMessage("system", ("Be brief.",)),
            ChatMessage("user", ("What is it?",)),
            ChatMessage("user", ("Environment Update",)),
            ChatMessage("assistant", (), (ToolCall("c12345678", "zoom", {}),)),
            ChatMessage("tool", ("Cropped.", ImagePart(image)), call_id="c12345678"),
            ChatMessage("user", ("Environment Update",)),
        )
        tools = (ToolSpec("zoom", "Zoom.", {"type": "object", "properties": {}}),)
        model, has_tools = agent._solver.model, template != "google-gemma-2-2b-it"
        assert runtime.run(model.profile(Context())).calls_tools == has_tools
        if not has_tools:  # it gets the guided strategy, which sends no tool round
            history, tools = (*history[:3], ChatMessage("user", (ImagePart(image),))), ()
        reply = runtime.run(model.complete(ModelRequest(history, tools), Context()))
        assert reply.usage.input_tokens > 64


@pytest.mark.parametrize("template", [STRICT[0], STRICT[3], "GLM-4.6", "LFM2.5-VL", "Qwen3.5-4B"])
def test_the_calls_that_real_templates_write_are_read(template):
    assert ChatTemplate.probe((TEMPLATES / f"{template}.jinja").read_text()).calls_tools


def test_ollama_refuses_a_text_model_by_name_and_answers_with_a_vision_model(
    gguf, runtime, examples, tmp_path, monkeypatch
):
    host = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("OLLAMA_HOST", host)
    variables = {"HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": "32768"}
    with serving(["ollama", "serve"], f"http://{host}", "/api/version", **variables):
        for name, files in (("blind", gguf[:1]), ("eyes", gguf)):
            template = 'TEMPLATE "<|im_start|>User:{{ .Prompt }}<end_of_utterance>\nAssistant:"'
            (tmp_path / name).write_text("".join(f"FROM {file}\n" for file in files) + template)
            subprocess.run(
                ["ollama", "create", name, "-f", tmp_path / name], check=True, capture_output=True
            )
        blind, eyes = (
            small_agent(runtime, name=f"ollama/{name}").ask(
                examples / "chelsea.png", "What animal is this?"
            )
            for name in ("blind", "eyes")
        )
    assert (blind.status, blind.error[:21]) == ("rejected", "blind reads only text")
    assert "cat" in eyes.text.lower(), eyes
    assert "ollama_window" not in [
        note.kind for note in eyes.degradations
    ]  # it was trained for less
