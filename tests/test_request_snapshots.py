"""The requests that each strategy, team and optimizer sends, compared with stored snapshots.

Prompts are assembled from text files, docstrings and class names, so a refactoring can change what
a model reads. After a deliberate change, run this file with `UPDATE_SNAPSHOTS=1`.
"""

import json
import os
import re
from pathlib import Path

import pytest
import yaml
from pydantic import BaseModel

from openvlharness import Transcript
from tests.support import numbered_videos, optimizer_models
from tests.support.code_agent import (
    cell_reply,
    needs_confinement,
    submit_reply,
    tool_call_reply,
    verdict_reply,
)
from tests.support.evaluations import run_command
from tests.support.images import SquareFinder, SquareMasker, draw_squares
from tests.support.providers import ScriptedReply, call_reply, request_images, text_of, zoom_reply

SNAPSHOTS = Path(__file__).with_name("snapshots")
SCENE = draw_squares(
    (320, 240), red=[(10, 10, 50, 50), (90, 20, 130, 60)], blue=[(200, 100, 260, 160)]
)
TINY_MODEL = {
    "calls_tools": False,
    "writes_json": False,
    "brief": True,
    "routing": "embeddings",
    "evidence_with_image": False,
}


class FixedOcr:
    async def read(self, image, context):
        return Transcript(image, "Corner Bakery\nTOTAL 14.20")


class Receipt(BaseModel):
    shop: str
    total: float


def serialize(body):
    """A request as JSON, without what varies between machines: image bytes and measured times."""
    sizes = (f'"<image {image.width}x{image.height}>"' for image in request_images(body))
    text = re.sub(r'"data:image/[^"]*"', lambda _: next(sizes), json.dumps(body, indent=1))
    return re.sub(r"\b\d+\.\d+ ?s\b", "<seconds>", text)


def assert_snapshot(name, text):
    path = SNAPSHOTS / f"{name}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(text, "utf-8")
    assert text == path.read_text("utf-8")


def assert_requests(name, server, *, concurrent=False):
    requests = [serialize(body) for body in server.requests]
    assert requests
    assert_snapshot(name, "\n".join(sorted(set(requests)) if concurrent else requests) + "\n")


@pytest.fixture
def agent(agent_for):
    def build(server, config=None, tools=("grounding", "ocr", "zoom"), **options):
        backends = {"grounding": SquareFinder(), "masks": SquareMasker(), "ocr": FixedOcr()}
        return agent_for(server, config, tools=tools, backends=backends, **options)

    return build


def test_direct_with_a_repaired_typed_answer(provider, agent):
    server = provider("A bakery.", '{"shop": "Corner Bakery", "total": 14.2}')
    answer = agent(server, strategy="direct").ask(SCENE, "Read the receipt.", output=Receipt)
    assert answer.value.total == 14.2
    assert_requests("direct", server)


@needs_confinement
def test_tools(provider, agent):
    server = provider(
        call_reply("Visual_Grounding_Tool", query="red square"),
        ScriptedReply(
            calls=[*zoom_reply().calls, ("OCR_Tool", {}), ("Zoom_In_Tool", "{oops"), ("Ruler", {})]
        ),
        call_reply("Python_Coding_Agent_Tool", objective="Count the boxes."),
        "```python\nprint(sorted(segment_red_square))\n```",
        "<answer>2</answer>",
    )
    tools = ("grounding", "ocr", "zoom", "coding")
    assert agent(server, tools=tools).ask(SCENE, "How many red squares are there?").text == "2"
    assert_requests("tools", server)


def test_guided_with_a_model_that_routes(provider, agent):
    server = provider("count: red square\nlocate: red square; blue square\nread", "2")
    assert agent(server, strategy="guided").ask(SCENE, "How many are alike?").text == "2"
    assert_requests("guided", server)


def test_guided_with_a_tiny_model(provider, agent):
    server = provider("2")
    tiny = agent(server, entry={"profile": TINY_MODEL})
    for question in ("How many red squares are there?", "Is it raining?"):
        assert tiny.ask(SCENE, question).status == "answered"
    assert_requests("guided_tiny", server)


@needs_confinement
def test_code_with_planning_and_reflection(provider, agent, tmp_path):
    cells = iter(
        [
            cell_reply("n = len(InputImages)\nprint(n)"),
            cell_reply("1 / 0"),
            "Hm.",
            submit_reply("done"),
        ]
    )

    def reply(body):
        if "checklist_ops" in text_of(body):
            return verdict_reply("ok")
        return next(cells) if "**Purpose**" in text_of(body) else "1. Count the frames."

    server, clip = provider(reply), numbered_videos.write_numbered_video(tmp_path / "clip.mp4", 10)
    config = {"code": {"reflection": {"enabled": True}}, "video": {"key_frames": 2}}
    tools = ("grounding", "ocr", "camera_pose")
    assert agent(server, config, tools, strategy="code").ask(clip, "How long?").text == "done"
    assert_requests("code", server)


@needs_confinement
def test_code_with_the_react_executor(provider, agent):
    server = provider(tool_call_reply("ReturnAnswer", "done"))
    config = {"code": {"planning": False, "executor": "react"}}
    assert agent(server, config, strategy="code").ask(SCENE, "What is it?").text == "done"
    assert_requests("code_react", server)


@pytest.mark.parametrize("topology", ["independent", "sequential", "centralized", "decentralized"])
def test_team(provider, agent, topology):
    def reply(body):
        tools = [tool["function"]["name"] for tool in body.get("tools", ())]
        delegates = [name for name in tools if name.startswith("delegate_to_")]
        if delegates and "## From" not in text_of(body):
            return call_reply(delegates[0], instructions="Count the squares.")
        return "I see three. <answer>3</answer>" + "\nTERMINATE" * bool(delegates)

    server = provider(reply)
    team = agent(server, tools=("zoom",), topology=topology)
    assert team.ask(SCENE, "How many squares are there?").text == "3"
    assert_requests(f"team_{topology}", server, concurrent=True)


def test_optimizer(provider, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server = provider(optimizer_models.ScriptedModels().over_http)
    optimizer_models.write_rows(Path("items.jsonl"), 4, 4, 4)
    Path("solver.yaml").write_text(
        yaml.safe_dump(optimizer_models.solver_config("single", server.url))
    )
    job = "--method gepa --dataset items.jsonl --budget 16 --config solver.yaml --out job"
    result = run_command(
        capsys,
        "optimize",
        "run",
        *job.split(),
        "--reflection-model",
        optimizer_models.REFLECTION_MODEL,
    )
    assert result.status == 0, result.err
    assert_requests("optimizer_gepa", server, concurrent=True)
