"""Parsing questions about images and videos into queries."""

from operator import attrgetter
from pathlib import Path

import pytest
import yaml

from openvlharness.agents.guided.query import Query
from openvlharness.agents.guided.routing import ROUTES
from openvlharness.agents.guided.video_query import TimeReferences, VideoQuery
from tests.support.moving_squares import squares_video

CASES = yaml.safe_load(Path(__file__).with_name("queries.yaml").read_text("utf-8"))
QUESTIONS = yaml.safe_load(Path(__file__).with_name("routing.yaml").read_text("utf-8"))
TWO_MINUTES = squares_video([{}] * 2, fps=1 / 60)


def query_field(query, name):
    """A query's field in the form that YAML gives."""
    value = query.is_unconditional() if name == "unconditional" else attrgetter(name)(query)
    if isinstance(value, frozenset):
        return sorted(value)
    return list(value) if isinstance(value, tuple) else value


@pytest.mark.parametrize(("question", "expected"), CASES["image"].items(), ids=[*CASES["image"]])
def test_image_query(question, expected):
    query = Query.parse(question)
    assert {name: query_field(query, name) for name in expected} == expected


@pytest.mark.parametrize(("question", "expected"), CASES["video"].items(), ids=[*CASES["video"]])
def test_video_query(question, expected):
    query = VideoQuery.parse(question, TWO_MINUTES)
    assert {name: query_field(query, name) for name in expected} == expected


@pytest.mark.parametrize("question", QUESTIONS["distance"])
def test_route_arguments_are_found_without_a_class_list(question):
    (route,) = (route for route in ROUTES if route.name == "distance")
    assert route.arguments(Query.parse(question)) == tuple(QUESTIONS["distance"][question])


@pytest.mark.parametrize(
    ("when", "moments"),
    [
        ("at 3 seconds", [3]),
        ("at 3.5s", [3.5]),
        ("at around 9 sec", [9]),
        ("at 1:05", [65]),
        ("at 00:01:05.5", [65.5]),
        ("at 1m05s", [65]),
        ("at 1 minute and 10 seconds", [70]),
        ("at one and a half minutes", [90]),
        ("after half a minute", [30]),
        ("at 500 ms", [0.5]),
        ("at t=4", [4]),
        ("at t = 4 s", [4]),
        ("at second 20", [20]),
        ("in the 3rd second", [3]),
        ("at the twenty-five-second mark", [25]),
        ("nine seconds into the video", [9]),
        ("10 seconds in", [10]),
        ("at 3, 9, and 20 seconds", [3, 9, 20]),
        ("at 0:03 and at 0:09", [3, 9]),
        ("at the start and at the end of the clip", [0, 120]),
        ("in the last frame", [120]),
        ("in frame 1", [60]),
        ("halfway through", [60]),
        ("5 seconds before the end", [115]),
    ],
)
def test_times_are_parsed_in_any_notation(when, moments):
    for question in (f"How many cups are there {when}?", f"{when}, how many cups are there?"):
        times = TimeReferences.parse(question, TWO_MINUTES)
        assert (list(times.moments), times.remaining_text) == (
            moments,
            "how many cups are there?",
        )


@pytest.mark.parametrize(
    ("when", "window"),
    [
        ("between 3 and 9 seconds", (3, 9)),
        ("from 0:10 to 1:00", (10, 60)),
        ("during 3-9 s", (3, 9)),
        ("in the first five seconds", (0, 5)),
        ("in the last minute of the video", (60, 120)),
        ("before 0:30", (0, 30)),
        ("in the second half", (60, 120)),
    ],
)
def test_time_ranges_are_parsed(when, window):
    times = TimeReferences.parse(f"How many cars drive by {when}?", TWO_MINUTES)
    assert (times.window, times.remaining_text) == (window, "how many cars drive by?")


@pytest.mark.parametrize(
    "question",
    [
        "Is a second car at the end of the road?",
        "Is the pole 3 m from the people in their 20s?",
        "Does the shop open at 9:30 am?",
        "When does it stop?\nA. 3 seconds\nB. 0:09",
    ],
)
def test_other_numbers_are_not_times(question):
    assert TimeReferences.parse(question, TWO_MINUTES) == TimeReferences(question)
