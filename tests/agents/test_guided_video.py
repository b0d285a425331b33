import pytest

from openvlharness import Transcript
from openvlharness.agents.types import ConversationTurn, Question
from openvlharness.trajectory.events import NoteRecorded, ToolCalled, ToolReturned, events_of_type
from tests.support.images import SquareFinder
from tests.support.moving_squares import square_box, squares_video
from tests.support.providers import request_images, text_of

TINY = {"calls_tools": False, "routing": "embeddings", "evidence_with_image": False, "brief": True}
LEFT, MIDDLE, RIGHT = square_box(20, 100), square_box(140, 100), square_box(260, 100)
# The middle one is away from 4 s to 12 s, and the left one from 8 s on.
SHELF = squares_video(
    [{"red": [LEFT, MIDDLE, RIGHT]}] * 4
    + [{"red": [LEFT, RIGHT]}] * 4
    + [{"red": [RIGHT]}] * 4
    + [{"red": [MIDDLE, RIGHT]}] * 4
)
# One crosses to the right in the first five seconds; later another rises.
ROAD = squares_video(
    [{"green": [square_box(10 + 50 * at, 20)]} for at in range(6)]
    + [{}] * 4
    + [{"green": [square_box(100, 135 - 40 * at)]} for at in range(4)]
)


class Clock:
    async def read(self, image, context):
        return Transcript(image, f"GATE {image.origin.seconds:g}")


@pytest.fixture
def ask(provider, agent_for):
    def guided(question, *media, profile=TINY, script=()):
        server = provider(*script, "<answer>x</answer>")
        agent = agent_for(
            server,
            {"capabilities": {"tools": {"grounding": {"tiling": "never"}}}},
            entry={"profile": profile},
            strategy="guided",
            tools=["grounding", "ocr"],
            backends={"grounding": SquareFinder(), "ocr": Clock()},
        )
        answer = agent.ask(*media, question)
        assert answer.status == "answered"
        notes = {note.kind: note.text for note in events_of_type(answer.events, NoteRecorded)}
        return notes, answer, server.requests[-1] if server.requests else None

    return guided


@pytest.mark.parametrize(
    ("video", "question", "conclusion"),
    [
        (SHELF, "How many red squares are there at 5 seconds?", "2"),
        (SHELF, "How many red squares are there at 1, 5 and 9 seconds?", "3, 2 and 1"),
        (SHELF, "Are there more red squares at the end than at the start?", "No"),
        (SHELF, "How many more red squares are there at 1 s than at 9 s?", "2"),
        (ROAD, "Is there a blue square or a green square?", "Yes"),
        (ROAD, "Is there a blue square and a green square?", "No"),
        (SHELF, "How many red squares are there?", "3"),
        (SHELF, "How many red squares are removed?", "2"),
        (SHELF, "Which red square is taken first?", "the middle square"),
        (SHELF, "How many red squares are there at 1:00?", "the video ends at 16 seconds"),
        (SHELF, "How long is this video?", "16 seconds"),
        (ROAD, "How many green squares pass?", "2"),
        (ROAD, "How many green squares pass in the first 7 seconds?", "1"),
        (ROAD, "How many green squares are visible at the same time?", "1"),
    ],
)
def test_counts_come_from_frames_and_tracks(ask, video, question, conclusion):
    notes, answer, request = ask(question, video)
    assert answer.text == conclusion
    assert "guided strategy over sampled frames" in notes["sampled_frames"]
    assert request is None


@pytest.mark.parametrize(
    ("video", "question", "conclusion"),
    [
        (ROAD, "Which way does the first square move?", "right"),
        (ROAD, "Which way does the last square go?", "up"),
        (ROAD, "In what direction is the square moving at 11 s?", "up"),
        (ROAD, "Which way do the squares move?", "right, then up"),
        (ROAD, "Does the first square move from right to left?", "No"),
        (ROAD, "Does the first square move to the left or to the right?", "right"),
        (SHELF, "Does the square on the right move?", "No"),
        (ROAD, "When does the second square appear?", "at about 10 seconds"),
        (SHELF, "When does the left square disappear?", "at about 8 seconds"),
        (SHELF, "When does a square come back?", "at about 12 seconds"),
        (SHELF, "When does the right square leave?", "never"),
    ],
)
def test_movement_and_events_come_from_tracks(ask, video, question, conclusion):
    _, answer, _ = ask(question, video)
    assert answer.text == conclusion
    assert [called.call.name for called in events_of_type(answer.events, ToolCalled)][
        -1
    ] == "Link_Tracks"


@pytest.mark.parametrize(
    ("question", "given"),
    [
        ("Which red square is taken first?\nA. left\nB. middle", "B"),
        ("Which red square is taken first?\nA. the tall one\nB. the wide one", "x"),
        ("How many red squares are there in each video?", "x"),
        ("How many red squares are on the shelf at 1 and 9 s?", "3 and 1"),
    ],
)
def test_the_model_is_asked_only_if_no_option_fits(ask, question, given):
    _, answer, request = ask(question, SHELF)
    assert (answer.text, request is not None) == (given, given == "x")


def test_a_condition_is_judged_once_on_each_tracked_object(ask):
    question = "How many squares wearing hats pass?"
    _, answer, request = ask(question, ROAD, script=["No", "Yes"])
    assert (answer.text, answer.usage["checker"].calls) == ("1", 2)
    assert "Is this square wearing a hat?" in text_of(request)


def test_a_follow_up_changes_the_time(provider, agent_for):
    agent = agent_for(
        provider(),
        entry={"profile": TINY},
        tools=["grounding"],
        backends={"grounding": SquareFinder()},
    )
    earlier = (
        ConversationTurn("user", (SHELF, "How many squares are there at 9 seconds?")),
        ConversationTurn("assistant", ("1",)),
    )
    answer = agent.runtime.run(
        agent._solver.solve(Question(("And at 2 seconds?",), earlier=earlier))
    )
    assert (answer.text, answer.basis, answer.sources[0].time) == ("3", "measured", 2)


def test_motion_between_two_searched_frames_is_found(ask):
    rising = [{"red": [square_box(140, 100 - 30 * at)]} for at in range(1, 4)]
    video = squares_video([{"red": [MIDDLE]}] * 11 + rising + [{}] * 7, fps=10)
    _, answer, _ = ask("Which way does the square move?", video)
    assert answer.text == "up"


def test_one_frame_shows_no_movement(ask):
    _, answer, _ = ask(
        "Which way does the square move?", squares_video([{"red": [LEFT]}]), script=["Left"]
    )
    assert answer.text == "one frame shows no movement"


@pytest.mark.parametrize(("early", "late"), [("red", "green"), ("green", "red")])
def test_a_choice_between_colours_is_answered_with_one(ask, early, late):
    video = squares_video([{}, {early: [LEFT]}, {early: [LEFT], late: [RIGHT]}])
    _, answer, _ = ask("Which square appears first, the red one or the green one?", video)
    assert answer.text == f"the {early} square"


def test_a_colour_picks_the_track(ask):
    frames = [
        {"red": [square_box(10, 10 + 30 * t)], "green": [square_box(270 - 30 * t, 9)]}
        for t in range(4)
    ]
    for color, direction in (("red", "down"), ("green", "left")):
        _, answer, _ = ask(f"Which way does the {color} square move?", squares_video(frames))
        assert answer.text == direction


def test_object_unknown_to_the_detector_is_tracked_by_its_motion(ask):
    video = squares_video([{"yellow": [square_box(270 - 45 * at, 60)]} for at in range(6)])
    notes, answer, _ = ask("Which way does the puck slide?", video)
    assert (answer.text, answer.explanation) == ("left", "The puck moves to the left.")
    assert "whatever moves" in notes["low_confidence"]


def test_event_time_in_a_long_video_is_refined_by_bisection(ask):
    notes, answer, _ = ask(
        "When does a square appear?", squares_video([{}] * 137 + [{"red": [LEFT]}] * 63)
    )
    assert answer.text == "at about 137 seconds"
    assert "frames_sparse" not in notes  # every second was compared, and only one changed


@pytest.mark.parametrize("first", [31, 34, 39, 40, 47])
def test_an_arrival_is_never_timed_before_the_object_is_seen(ask, first):
    video = squares_video([{}] * first + [{"red": [LEFT]}] * (80 - first), fps=10)
    _, answer, _ = ask("When does a square appear?", video)
    seconds = float(answer.text.split()[2])
    assert first <= round(10 * seconds) <= first + 2
    assert answer.sources[0].time == pytest.approx(seconds)


def test_the_search_for_a_first_event_stops_at_it(ask):
    _, answer, _ = ask("Which square is taken first?", SHELF)
    assert answer.text == "the middle square"
    assert events_of_type(answer.events, ToolReturned)[-2].summary == "2 found at 4.0 s"


def test_presence_stops_at_the_first_sighting_and_a_failure_is_not_absence(ask):
    notes, answer, _ = ask("Is there ever a square in the clip?", ROAD)
    assert answer.text == "Yes"
    assert len(list(events_of_type(answer.events, ToolCalled))) == 1
    assert ask("Is there a blue square?", ROAD)[1].text == "No"
    notes, _, request = ask("Is there a unicorn in the video?", ROAD)
    assert "Is there a unicorn in the image?" in text_of(request)
    assert "evidence" not in notes
    assert len(request_images(request)) == 3


@pytest.mark.parametrize(
    "question", ["How many square stands are there?", "Which way does the square stand move?"]
)
def test_no_evidence_is_gathered_for_part_of_a_name(ask, question):
    notes, _, request = ask(question, ROAD)
    assert ("evidence" in notes, len(request_images(request))) == (False, 3)


def test_several_videos_are_told_apart(ask):
    _, answer, _ = ask("How many squares are there in the second video?", SHELF, ROAD)
    assert (answer.text, "in video 2 is 2." in answer.explanation) == ("2", True)
    notes, *_ = ask("How many squares are there?", SHELF, ROAD)
    assert "video 1 is 3." in notes["evidence"]
    assert "video 2 is 2." in notes["evidence"]


def test_other_questions_get_the_frame_at_their_time(ask):
    capable = {"calls_tools": False}
    notes, _, request = ask("What is written at 0:07?", SHELF, profile=capable, script=["read"])
    assert notes["evidence"].endswith("GATE 7")
    assert len(request_images(request)) == 1
    _, _, request = ask("What happens?", SHELF, profile=capable, script=["none"])
    assert len(request_images(request)) == 8
