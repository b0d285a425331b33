"""Conditions on each object's crop, as a model that calls the grounding tool gets them."""

import pytest

from openvlharness import Detections
from openvlharness.backends.crop_check import MAX_CROPS, ObjectCondition
from openvlharness.trajectory.events import ToolReturned, events_of_type
from tests.support.images import draw_squares
from tests.support.providers import call_reply, request_images, text_of

BOXES = [(100, 100, 200, 200), (400, 100, 500, 300), (700, 100, 800, 200)]
SCENE = draw_squares(red=BOXES[:2], blue=BOXES[2:])


class FixedBoxes:
    def __init__(self, boxes):
        self.boxes = boxes

    async def detect(self, image, phrase, context):
        count = len(self.boxes)
        return Detections(image, phrase, self.boxes, [0.99] * count, [phrase] * count)


@pytest.fixture
def ground(provider, agent_for):
    def call(conditions, *verdicts, boxes=BOXES, settings=()):
        first = call_reply("Visual_Grounding_Tool", query="boxes", conditions=conditions)
        server = provider(first, *verdicts, "<answer>x</answer>")
        config = {"capabilities": {"tools": {"grounding": {"tiling": "never", **dict(settings)}}}}
        agent = agent_for(
            server, config, tools=["grounding"], backends={"grounding": FixedBoxes(boxes)}
        )
        answer = agent.ask(SCENE, "Which?")
        (result,) = events_of_type(answer.events, ToolReturned)
        return answer, result, server.requests

    return call


@pytest.mark.parametrize(
    ("text", "question", "negated", "color"),
    [
        ("Red", "Is this car red?", False, "red"),
        ("is not wearing a blue hat", "Is this car wearing a blue hat?", True, "blue"),
        ("without a roof", "Does this car have a roof?", True, ""),
        ("red or green", "Is this car red or green?", False, ""),
    ],
)
def test_a_condition_becomes_a_question(text, question, negated, color):
    parsed = ObjectCondition.parse(text)
    assert (parsed.question("car"), parsed.negated, parsed.color) == (question, negated, color)


@pytest.mark.parametrize(("condition", "kept"), [("red", BOXES[:2]), ("not red", BOXES[2:])])
def test_pixels_settle_a_plain_colour_without_the_model(ground, condition, kept):
    answer, result, requests = ground([condition])
    assert [one.box for one in answer.detections[0]] == kept
    assert [layer.kind for layer in result.layers] == ["objects", "rejected"]
    assert len(requests) == 2


def test_the_model_sees_each_crop_that_has_not_failed_already(ground):
    answer, result, requests = ground(["red", "open"], "No.", "No.")
    assert all("Is this box open?" in text_of(request) for request in requests[1:3])
    assert {request_images(request)[0].size for request in requests[1:3]} == {
        (512, 512),
        (256, 512),
    }
    assert (answer.detections, result.layers[0].labels) == ([], ("not open", "not open", "not red"))


@pytest.mark.parametrize(
    ("boxes", "reply"),
    [
        (BOXES[:1], "Perhaps"),
        ([(100, 100, 120, 120)], "Yes"),
        ([(100, 100, 200, 200), (130, 100, 230, 200)], "Yes"),
    ],
    ids=["neither yes nor no", "tiny", "overlapping"],
)
def test_a_doubtful_verdict_is_marked(ground, boxes, reply):
    _, result, _ = ground(["open"], *[reply] * len(boxes), boxes=boxes)
    assert result.text.count("open?") == len(boxes)


def test_only_the_largest_objects_of_a_crowd_cost_a_request(ground):
    boxes = [(45 * n, 0, 45 * n + 40, 40 + n) for n in range(MAX_CROPS + 2)]
    answer, _, _ = ground(["open"], *["Yes"] * MAX_CROPS, boxes=boxes)
    assert [one.box for one in answer.detections[0]] == boxes[2:]


def test_the_argument_can_be_removed(ground):
    _, result, requests = ground(["red"], settings={"conditions": False})
    assert "conditions" not in str(requests[0]["tools"])
    assert "could not check this part, so check it: red" in result.text
