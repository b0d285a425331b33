"""Depth, cameras and the web under `guided`, routed by real embeddings."""

import math

import numpy as np
import pytest

from openvlharness.backends.web.types import SearchResult, VisitResult
from openvlharness.media.cameras import CameraPoses, DepthMap
from tests.support.images import SquareFinder, draw_squares
from tests.support.providers import request_images, text_of

pytestmark = pytest.mark.weights

PHOTO = draw_squares(red=[(600, 100, 700, 200)], green=[(100, 300, 200, 400)])
TINY = {"calls_tools": False, "routing": "embeddings", "evidence_with_image": False, "brief": True}


class FloorDepth:
    """Depth that falls from 6 at the top of the picture to 1 at the bottom."""

    def __init__(self, units):
        self.units = units

    async def estimate(self, image, context):
        rows = np.linspace(6, 1, image.height, dtype=np.float32)[:, None]
        return DepthMap(image, np.repeat(rows, image.width, axis=1), self.units)


class StepsLeftTurnsRight:
    async def locate(self, views, context):
        cos, sin = math.cos(0.3), math.sin(0.3)
        rotation = np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]])
        second = np.column_stack([rotation, -rotation @ [-1, 0, 0]])
        return CameraPoses(
            tuple(views), np.stack([np.eye(3, 4), second]), np.stack([np.eye(3)] * 2), "unknown"
        )


class StubWeb:
    async def search(self, query, search_type, context):
        return SearchResult(f"Searched: {query}")

    async def match(self, image, context):
        return SearchResult(f"Matched a picture {image.width} wide")

    async def visit(self, urls, goal, context):
        return VisitResult(f"Visited {urls[0]}")


@pytest.fixture
def get_model_input(provider, agent_for):
    """Returns what the model is sent, or else the answer that code derived."""

    def ask(*media_then_question, **backends):
        server, backends = provider("x"), {"grounding": SquareFinder(), **backends}
        agent = agent_for(server, entry={"profile": TINY}, tools=list(backends), backends=backends)
        answer = agent.ask(*media_then_question)
        if not server.requests:
            return f"{answer.basis}: {answer.text}"
        return "the image" if request_images(server.requests[0]) else text_of(server.requests[0])

    return ask


@pytest.mark.parametrize(
    ("question", "evidence"),
    [
        ("Which is closer, the red square or the green square?", "measured: the green square"),
        ("Is the red square farther away than the green square?", "measured: Yes"),
        ("How far away is the red square?", "unchecked: about 4.5 metres"),
    ],
)
def test_distances(get_model_input, question, evidence):
    assert evidence in get_model_input(PHOTO, question, depth=FloorDepth("meters"))


def test_relative_depth_gives_an_order_but_no_distance(get_model_input):
    order = get_model_input(
        PHOTO, "Is the red square closer than the green square?", depth=FloorDepth("relative")
    )
    assert order == "measured: No"
    assert (
        get_model_input(PHOTO, "How far away is the red square?", depth=FloorDepth("relative"))
        == "the image"
    )


@pytest.mark.parametrize(
    ("verb", "side"), [("rotate", "right"), ("turn", "right"), ("pan", "right"), ("move", "left")]
)
def test_a_turn_is_told_from_a_step(get_model_input, verb, side):
    question = f"Did the camera {verb} to the left or to the right?"
    assert f": {side}" in get_model_input(
        PHOTO, draw_squares(), question, camera_pose=StepsLeftTurnsRight()
    )


@pytest.mark.parametrize(
    ("question", "text"), [("Did the camera move at all?", "Yes"), ("Is the camera still?", "No")]
)
def test_whether_the_camera_moved(provider, agent_for, question, text):
    agent = agent_for(
        provider("camera"),  # the model chooses the route
        entry={"profile": {"calls_tools": False, "evidence_with_image": False}},
        tools=["camera_pose"],
        backends={"camera_pose": StepsLeftTurnsRight()},
    )
    assert agent.ask(PHOTO, draw_squares(), question).text == text


def test_web_tools_are_used_when_they_are_on(get_model_input):
    web = dict.fromkeys(("text_search", "image_search", "web_visit"), StubWeb())
    assert "Searched: Who designed the Forth Bridge?" in get_model_input(
        "Who designed the Forth Bridge?", **web
    )
    assert "Matched a picture 1000 wide" in get_model_input(
        PHOTO, "What species of bird is that?", **web
    )
    assert "Visited" in get_model_input("When does https://shop.example/hours say it opens?", **web)
    assert get_model_input(PHOTO, "What species of bird is that?") == "the image"
