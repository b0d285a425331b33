import json
import re

import pytest

from openvlharness.trajectory.events import ToolReturned, events_of_type
from tests.support.images import WHITE, SquareFinder, SquareMasker, draw_squares, is_near_colour
from tests.support.providers import call_reply, request_images, zoom_reply

ANSWER = "<answer>2</answer>"
PHOTO = draw_squares(red=[(600, 100, 700, 200), (100, 300, 150, 400)])
GEMINI = {"profile": {"family": "gemini"}}


def grounding_call(query, **arguments):
    return call_reply("Visual_Grounding_Tool", query=query, **arguments)


@pytest.fixture
def run_agent(provider, agent_for):
    def ask(*steps, photo=PHOTO, tools=None, entry=None):
        server = provider(*steps, ANSWER)
        config = {"capabilities": {"tools": {"grounding": {"tiling": "never"}, **(tools or {})}}}
        backends = {"grounding": SquareFinder(), "masks": SquareMasker()}
        agent = agent_for(
            server, config, entry=entry, tools=["zoom", "grounding"], backends=backends
        )
        answer = agent.ask(photo, "How many?")
        assert answer.text == "2"
        return answer, events_of_type(answer.events, ToolReturned), server.requests[-1]

    return ask


def test_the_published_crop_and_its_enlargement(run_agent):
    *_, request = run_agent(zoom_reply(400, 400, 600, 600), tools={"zoom": {"enlarge": False}})
    assert request_images(request)[-1].size == (300, 150)
    *_, request = run_agent(zoom_reply(400, 400, 600, 600))
    assert request_images(request)[-1].size == (448, 224)


@pytest.mark.parametrize(
    ("coords", "region"),
    [
        ((0, 500, 1000, 504), (0, 450, 2000, 554)),
        ((500, 500, 500, 500), (900, 450, 1100, 550)),
        ((600, 600, 400, 400), (700, 350, 1300, 650)),
        ((-300, 900, 200, 4000), (0, 850, 500, 1000)),
        ((1000, 1000, 1e300, 1e300), (1900, 950, 2000, 1000)),
    ],
    ids=["sliver", "empty", "reversed", "out of range", "enormous"],
)
def test_odd_boxes_still_give_a_crop(run_agent, coords, region):
    _, (result,), _ = run_agent(zoom_reply(*coords), photo=draw_squares((2000, 1000)))
    assert result.layers[0].boxes == (region,)


@pytest.mark.parametrize("size", [(9000, 5), (1, 1)])
def test_a_very_thin_nested_crop_is_accepted_by_the_server(run_agent, size):
    *_, request = run_agent(zoom_reply(0, 990, 1000, 995), photo=draw_squares(size))
    assert len(request_images(request)) == 2


@pytest.mark.parametrize(
    ("step", "code", "hint"),
    [
        (zoom_reply(1500, 1500, 1900, 1900), "invalid_tool_arguments", "outside the image"),
        (zoom_reply(1, 2, 3), "invalid_tool_arguments", "coords"),
        (zoom_reply(1, 2, 3, "NaN"), "invalid_tool_arguments", "finite"),
        (zoom_reply(padding=-1), "invalid_tool_arguments", "padding"),
        (zoom_reply(bbox=[1]), "invalid_tool_arguments", "takes: image_id, coords, padding"),
        (zoom_reply(image_id="crop_1"), "unresolved_image_reference", "input_image_1"),
        (call_reply("Zoom_Tool"), "tool_not_found", "did you mean 'Zoom_In_Tool'"),
        (grounding_call(" "), "invalid_tool_arguments", "query"),
    ],
)
def test_a_wrong_call_is_explained_and_the_question_goes_on(run_agent, step, code, hint):
    _, (result,), request = run_agent(step)
    assert result.error.code == code
    assert hint in request["messages"][-1]["content"]


def test_sloppy_but_clear_arguments_are_accepted(run_agent):
    _, (result,), _ = run_agent(
        call_reply("Zoom_In_Tool", coords="[400, 400, 600, 600]", padding=None, image_id=None)
    )
    assert result.layers[0].boxes == ((350, 175, 650, 325),)


def test_grounding_gives_boxes_in_overlay_order(run_agent):
    _, (result,), request = run_agent(grounding_call("red square"))
    assert json.loads(re.search(r"```json(.*)```", result.text, re.DOTALL)[1]) == [
        {"bbox_2d": [100, 600, 150, 800], "label": "red square", "number": 1, "score": 0.9},
        {"bbox_2d": [600, 200, 700, 400], "label": "red square", "number": 2, "score": 0.9},
    ]
    assert request_images(request)[-1].size == PHOTO.size
    assert (
        '- segment_red_square: 2 boxes for "red square" in input_image_1'
        in request["messages"][-1]["content"]
    )


def test_the_profile_sets_the_box_convention_both_ways(run_agent):
    steps = grounding_call("red square"), zoom_reply(200, 100, 600, 500)
    _, (found, zoomed), request = run_agent(
        *steps, photo=PHOTO.resize((2000, 1000), 0), entry=GEMINI
    )
    assert '{"box_2d":[600,100,800,150]' in found.text
    assert zoomed.layers[0].boxes == ((100, 150, 1100, 650),)
    assert "[y1, x1, y2, x2]" in json.dumps(request["tools"])


def test_absent_objects_and_unknown_classes_are_distinguished(run_agent):
    _, (absent, unknown), request = run_agent(grounding_call("blue square"), grounding_call("coin"))
    assert (absent.summary, absent.images, len(request_images(request))) == ("none found", {}, 1)
    assert (unknown.error.code, unknown.values) == ("unknown_phrase", ())
    assert "says nothing about whether" in unknown.text


def test_detections_in_a_crop_come_back_in_the_photos_pixels(run_agent):
    steps = (
        zoom_reply(600, 200, 700, 400),
        grounding_call("red square", image_id="tool_generated_image_1"),
    )
    answer, *_ = run_agent(*steps, tools={"grounding": {"tiling": "never", "masks": "always"}})
    (found,) = answer.detections
    assert (found.query, found.model, found.image.size) == ("red square", "squares", PHOTO.size)
    assert found.boxes[0] == pytest.approx([600, 100, 700, 200], abs=1)
    assert found.masks[0].area == pytest.approx(100 * 100, rel=0.03)


def test_tools_use_the_original_image_under_an_overlay(run_agent):
    *_, request = run_agent(
        grounding_call("red square"),
        zoom_reply(600, 200, 700, 400, image_id="tool_generated_image_1"),
    )
    crop = request_images(request)[-1]
    assert is_near_colour(
        crop.getpixel((crop.width // 4 + 8, crop.height // 6 - 12)), WHITE
    )  # its number's place
