"""Which images and tool results the members of a team see and share."""

import pytest

from openvlharness.trajectory.events import ToolCalled, events_of_type
from tests.support import numbered_videos
from tests.support.code_agent import needs_confinement, submit_reply
from tests.support.images import (
    BLUE,
    SquareFinder,
    draw_red_blue_halves,
    draw_squares,
    is_near_colour,
)
from tests.support.providers import call_reply, request_images, text_of, zoom_reply
from tests.support.teams import replies_by_role, role_of

ANSWER = "<answer>blue</answer>"


class CountingFinder(SquareFinder):
    calls = 0

    async def detect(self, image, phrase, context):
        self.calls += 1
        return await super().detect(image, phrase, context)


@pytest.mark.parametrize("topology", ["independent", "sequential", "centralized", "decentralized"])
def test_every_member_sees_the_image_once(provider, build_team, topology):
    lead = [call_reply("delegate_to_b", instructions="Look")] * (topology == "centralized")
    server = provider(replies_by_role(a=[*lead, f"{ANSWER} TERMINATE"], b=[ANSWER]))
    build_team(server, topology, roles=dict.fromkeys("ab", "Look.")).ask(
        draw_red_blue_halves(), "Which colour?"
    )
    assert set(map(role_of, server.requests)) == {"a", "b"}
    assert {tuple(image.size for image in request_images(b)) for b in server.requests} == {
        ((200, 100),)
    }


@pytest.mark.parametrize(
    ("topology", "shared"), [("sequential", True), ("centralized", True), ("decentralized", False)]
)
def test_a_crop_is_there_for_the_next_stage_or_worker_only(provider, build_team, topology, shared):
    again = zoom_reply(image_id="tool_generated_image_1")
    scripts = {"a": [zoom_reply(600, 0, 1000, 1000), "Cropped."], "b": [again, ANSWER]}
    if topology == "centralized":
        scripts["a"][1:] = [call_reply("delegate_to_b", instructions="Look"), f"{ANSWER} TERMINATE"]
    elif topology == "decentralized":  # b tries in the second round, when the crop has been made
        scripts["b"].insert(0, ANSWER)
    server = provider(replies_by_role(**scripts))
    roles = dict.fromkeys("ab", "Look.")
    build_team(server, topology, roles=roles, options={"tools": ["zoom"]}).ask(
        draw_red_blue_halves(), "Colour?"
    )
    last = [body for body in server.requests if role_of(body) == "b"][-1]
    assert is_near_colour(request_images(last)[-1].getpixel((5, 5)), BLUE) == shared


@pytest.mark.parametrize("topology", ["independent", "decentralized"])
def test_four_replicas_run_the_detector_once(provider, build_team, topology):
    def reply(body):
        if "Found 2" in text_of(body):
            return "<answer>2</answer>"
        return call_reply("Visual_Grounding_Tool", query="red square")

    finder = CountingFinder()
    options = {"tools": ["grounding"], "backends": {"grounding": finder}}
    team = build_team(provider(reply), topology, 4, options=options)
    answer = team.ask(draw_squares(red=[(0, 0, 50, 50), (100, 0, 150, 50)]), "How many?")
    assert (answer.text, len(events_of_type(answer.events, ToolCalled)), finder.calls) == (
        "2",
        4,
        1,
    )


@needs_confinement
@pytest.mark.parametrize("topology", ["independent", "sequential", "centralized", "decentralized"])
def test_members_answer_about_a_video_by_code(provider, build_team, topology, tmp_path):
    manages = topology == "centralized"
    lead = [call_reply("delegate_to_b", instructions="Look"), f"{ANSWER} TERMINATE"]
    server = provider(
        replies_by_role(a=lead if manages else [submit_reply("blue")], b=[submit_reply("blue")])
    )
    config = {"code": {"planning": False}}
    team = build_team(server, topology, roles=dict.fromkeys("ab", "Look."), config=config)
    answer = team.ask(
        numbered_videos.write_numbered_video(tmp_path / "clip.mp4", 8), "Which colour?"
    )
    assert (answer.text, answer.degradations) == ("blue", [])
    coding = [body for body in server.requests if not (manages and role_of(body) == "a")]
    assert len(coding) == {"centralized": 1, "decentralized": 4}.get(topology, 2)
    assert not any("Put the answer itself inside" in text_of(body) for body in coding)
    assert ("## From" in text_of(server.requests[-1])) == (topology != "independent")
