import pytest
from PIL import Image

from openvlharness import Arguments, Capability, Evidence
from openvlharness.models.types import ModelProfile
from openvlharness.trajectory.events import ToolReturned, events_of_type
from tests.support.http import Http
from tests.support.images import RED, draw_red_blue_halves, is_near_colour, pdf_bytes
from tests.support.providers import call_reply, request_images, text_of, zoom_reply

ANSWER = "<answer>7</answer>"
PROTOCOLS = pytest.mark.parametrize("entry", [{}, {"alias": "gpt-5.5"}], ids=["chat", "responses"])


class VerboseTool(Capability):
    """Says a lot."""

    name = "ramble"

    class Args(Arguments):
        words: int

    async def run(self, args, context):
        return Evidence(f"START {'blah ' * args.words}END")


@pytest.mark.parametrize(
    ("size", "tokens"),
    [
        ((640, 480), 300),
        ((1920, 1080), 2040),
        ((4032, 3024), 11844),
        ((100, 50), 72),
        ((8000, 6000), 16170),
        ((80, 1000), 87),
    ],
)
def test_image_tokens_are_those_of_qwens_processor(size, tokens):
    assert ModelProfile().image_tokens(size) == tokens + 2


@PROTOCOLS
@pytest.mark.parametrize("known", [True, False], ids=["cap configured", "cap learnt"])
def test_old_images_are_dropped_but_stay_usable(provider, agent_for, entry, known):
    zooms = [zoom_reply(0, 0, 300, 100 * n) for n in range(1, 7)]
    again = zoom_reply(image_id="tool_generated_image_1")
    server = provider(*zooms, again, ANSWER, max_images=4, may_refuse=not known)
    entry = {**entry, "profile": {"max_images": 4} if known else {}}
    answer = agent_for(server, entry=entry).ask(draw_red_blue_halves((1000, 500)), "Which colour?")
    assert (answer.text, len(server.refusals)) == ("7", 0 if known else 1)
    assert all(result.error is None for result in events_of_type(answer.events, ToolReturned))
    shown = request_images(server.requests[-1])
    assert (len(shown), shown[0].size) == (4, (1000, 500))
    assert shown[-1].size == list(answer.trajectory.images.values())[-1].size
    assert "Not shown, for lack of room: tool_generated_image_1." in text_of(server.requests[-1])
    assert len(answer.trajectory.images) == 8


def test_with_room_for_one_image_the_newest_is_shown(provider, agent_for):
    server = provider(zoom_reply(0, 0, 300, 300), ANSWER, max_images=1, may_refuse=True)
    assert agent_for(server).ask(draw_red_blue_halves((1000, 500)), "Which colour?").text == "7"
    (crop,) = request_images(server.requests[-1])
    assert is_near_colour(crop.getpixel((crop.width - 1, 0)), RED)


def test_pages_past_the_image_limit_stay_usable_by_handle(provider, agent_for):
    document = pdf_bytes(
        [Image.new("RGB", (80, 60), "red" if n == 40 else "white") for n in range(1, 41)]
    )
    server = provider(zoom_reply(0, 0, 1000, 1000, image_id="input_image_40"), ANSWER, max_images=3)
    agent_for(server, entry={"profile": {"max_images": 3}}).ask(document, "What is on page 40?")
    assert "input_image_4 to input_image_40" in text_of(server.requests[0])
    assert is_near_colour(request_images(server.requests[1])[-1].getpixel((9, 9)), RED)


def test_inputs_that_no_tool_can_show_are_a_degradation(provider, agent_for):
    agent = agent_for(provider(ANSWER), entry={"profile": {"max_images": 1}}, strategy="direct")
    answer = agent.ask(draw_red_blue_halves(), draw_red_blue_halves((90, 90)), "Which is larger?")
    assert [note.kind for note in answer.degradations] == ["fitted"]


def test_the_window_counts_image_tokens(provider, agent_for):
    server = provider(*(zoom_reply(0, 0, 900, 800 + n) for n in range(5)), ANSWER, window=9000)
    agent = agent_for(
        server,
        {"agent": {"max_context_length": 9000, "overview_pixels": None}},
        entry={"max_tokens": 1000},
    )
    assert agent.ask(draw_red_blue_halves((1600, 1200)), "Which colour?").text == "7"
    assert 2 <= len(request_images(server.requests[-1])) < 6


def test_a_photo_larger_than_the_window_is_scaled_down_but_cropped_at_full_resolution(
    provider, agent_for
):
    server = provider(zoom_reply(50, 50, 150, 150), ANSWER, window=4096, may_refuse=True)
    assert agent_for(server).ask(draw_red_blue_halves((4000, 3000)), "Which colour?").text == "7"
    photo, crop = request_images(server.requests[-1])
    assert photo.width < 2000
    assert crop.size == (800, 600)


@PROTOCOLS
@pytest.mark.parametrize("chars_per_token", [4, 1.5], ids=["as estimated", "denser"])
def test_long_results_are_cut_and_the_format_survives(provider, agent_for, entry, chars_per_token):
    script = [call_reply("ramble", words=2000)] * 6
    server = provider(
        *script, ANSWER, window=6000, chars_per_token=chars_per_token, may_refuse=True
    )
    answer = agent_for(server, entry=entry, tools=[VerboseTool()]).ask("Count them.", output=int)
    assert answer.value == 7
    last = text_of(server.requests[-1])
    assert all(kept in last for kept in ("Count them.", "<answer>", '"integer"', "START", "END"))
    assert {len(result.text) for result in events_of_type(answer.events, ToolReturned)} == {10009}


def test_the_servers_tokenizer_is_used_near_the_limit(provider, agent_for):
    server = provider(call_reply("ramble", words=3000), ANSWER, chars_per_token=6, tokenizes=True)
    config = {"agent": {"max_context_length": 5000}}
    agent_for(server, config, entry={"max_tokens": 500}, tools=[VerboseTool()]).ask("Why?")
    assert text_of(server.requests[-1]).count("blah") == 3000  # the estimate would have cut it


def test_a_window_too_small_for_tools_gets_the_bare_question(provider, agent_for):
    def only_without_tools(body):
        too_long = Http(400, {"error": {"message": "Too long", "code": "context_length_exceeded"}})
        return too_long if "tools" in body else ANSWER

    server = provider(only_without_tools)
    answer = agent_for(server).ask(draw_red_blue_halves(), "Count them.", output=int)
    assert (answer.value, [note.kind for note in answer.degradations]) == (7, ["context_overflow"])
    assert all(kept in text_of(server.requests[-1]) for kept in ("<answer>", '"integer"'))


def test_a_question_that_can_never_fit_is_rejected(provider, agent_for):
    answer = agent_for(provider(ANSWER, window=2000, may_refuse=True)).ask("word " * 9000)
    assert answer.status == "rejected"
    assert "too long" in answer.error
