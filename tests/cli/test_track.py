import csv
import json

import av
import numpy as np
import pytest

from openvlharness import build_agent
from openvlharness.builders import tools
from openvlharness.cli.main import run
from tests.support.images import SquareFinder
from tests.support.moving_squares import square_box, squares_video
from tests.support.numbered_videos import write_video

# One crosses to the right in two seconds, and a second later another crosses to the left.
ROAD = [
    *({"green": [square_box(20 + 12 * at, 20)]} for at in range(20)),
    *[{}] * 10,
    *({"green": [square_box(260 - 12 * at, 120)]} for at in range(20)),
]


@pytest.fixture
def track(capsys, tmp_path, monkeypatch):
    video = squares_video(ROAD)
    frames = (np.asarray(frame.pixels()) for frame in video.get_frames(range(len(ROAD))))
    write_video(tmp_path / "road.mp4", frames, fps=10)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tools, "resolve_backend", lambda *_: SquareFinder())
    return lambda *arguments: (run(["track", "road.mp4", *arguments]), *capsys.readouterr())


def test_each_individual_has_a_row_with_its_crossings(track):
    status, out, err = track("square", "--line", "160,0,160,180", "--json")
    first, second = json.loads(out)
    assert (status, err.splitlines()[-1]) == (0, "2 individuals; crossings: 1 right, 1 left")
    assert (first["entry"], first["exit"], second["entry"]) == pytest.approx((0, 1.9, 3), abs=0.6)
    assert first["crossings"] == [{"time": pytest.approx(1, abs=0.1), "direction": "right"}]


def test_a_line_that_ends_short_is_not_crossed(track):
    _, out, _ = track("square", "--line", "160,0,160,90", "--json")
    assert [len(row["crossings"]) for row in json.loads(out)] == [1, 0]


def test_the_table_has_thumbnails_and_the_marked_video_plays(track, tmp_path):
    assert track("square", "--out", "rows.csv", "--draw", "marked.mp4")[:2] == (0, "")
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert [(tmp_path / row["thumbnail"]).is_file() for row in rows] == [True, True]
    with av.open("marked.mp4") as marked, av.open("road.mp4") as plain:
        frames = [
            [f.to_ndarray(format="rgb24") for f in c.decode(video=0)] for c in (marked, plain)
        ]
    assert np.abs(frames[0][len(frames[0]) // 5].astype(int) - frames[1][10]).max() > 60


@pytest.mark.parametrize(
    ("options", "words"),
    [(("--draw", "road.mp4"), "overwrite the input"), (("--line", "5,5,5,5"), "two different")],
)
def test_wrong_usage_is_explained(track, options, words):
    status, _, err = track("square", *options)
    assert (status, words in err) == (2, True)


def test_two_that_rest_in_one_place_in_turn_are_two_and_one_that_returns_is_one(runtime):
    class AnySquareFinder(SquareFinder):
        async def detect(self, image, phrase, context):
            colour = "red" if image.pixels().getpixel((160, 100))[0] > 200 else "blue"
            return await super().detect(image, f"{colour} square", context)

    red, blue = ([{colour: [square_box(140, 80)]}] * 4 + [{}] * 4 for colour in ("red", "blue"))
    agent = build_agent(runtime=runtime, backends={"grounding": AnySquareFinder()})
    rows = agent.track(squares_video(red + blue + red), "square")
    assert [row.visits for row in rows] == [((0, 3), (16, 19)), ((8, 11),)]
