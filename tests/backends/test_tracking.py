from dataclasses import replace

import numpy as np
import pytest

from openvlharness import Context
from openvlharness.backends.protocols import UnknownPhraseError
from openvlharness.backends.tracking import (
    DetectionTracker,
    TrackAssociator,
    associate_detections,
    detect_motion,
    subsample_frames,
)
from openvlharness.base.errors import ToolError
from openvlharness.media.detections import Detections
from openvlharness.media.video import ObjectPrompt, TrackObservation
from tests.support.images import SquareFinder, SquareMasker
from tests.support.moving_squares import square_box, squares_video


def track_left_edges(*frames, doubtful=None):
    """Each track's left edges by frame, given each frame's boxes."""
    video = squares_video([{}] * len(frames))

    def found(at, boxes, score):
        return Detections(video.frame(at), "x", boxes, [score] * len(boxes), ["x"] * len(boxes))

    searches = [found(at, boxes, 0.9) for at, boxes in enumerate(frames)]
    for at, guess in (doubtful or {}).items():
        searches[at] = replace(searches[at], best_guess=found(at, [guess], 0.2))
    tracks = associate_detections(video, range(len(frames)), searches).tracks
    return [{frame: seen.box[0] for frame, seen in track.observations.items()} for track in tracks]


def test_crossing_objects_keep_their_identities():
    frames = [[square_box(20 + 30 * at, 50), square_box(200 - 30 * at, 58)] for at in range(7)]
    rightward, leftward = track_left_edges(*frames)
    assert list(rightward.values()) == [*range(20, 201, 30)]
    assert list(leftward.values()) == [*range(200, 19, -30)]


def test_fast_and_stopping_objects_are_tracked():
    assert (
        len(
            track_left_edges(
                [square_box(0, 50)],
                [square_box(55, 50)],
                [square_box(110, 50)],
                [square_box(112, 50)],
            )
        )
        == 1
    )


def test_a_track_outlasts_a_few_misses_but_not_many():
    here = [square_box(100, 50)]
    assert track_left_edges(here, [], [], here) == [{0: 100, 3: 100}]
    assert len(track_left_edges(here, *[[]] * 6, here)) == 2


def test_an_entering_object_does_not_continue_one_that_left():
    assert (
        len(
            track_left_edges(
                [square_box(220, 50)], [square_box(275, 50)], [], [square_box(270, 50)]
            )
        )
        == 2
    )


def test_a_low_score_box_continues_a_track_but_starts_none():
    assert track_left_edges([square_box(50, 50)], [], doubtful={1: square_box(55, 50)}) == [
        {0: 50, 1: 55}
    ]
    assert track_left_edges([square_box(50, 50)], [], doubtful={1: square_box(200, 50)}) == [
        {0: 50}
    ]


class CountedFinder(SquareFinder):
    calls = 0

    async def detect(self, image, phrase, context):
        self.calls += 1
        return await super().detect(image, phrase, context)


async def test_phrases_get_identities_and_masks_and_a_still_scene_is_searched_once():
    moving = [
        {"red": [square_box(10 + 20 * at, 20)], "green": [square_box(250, 120)]} for at in range(3)
    ]
    video, finder = squares_video(moving + moving[-1:] * 3), CountedFinder()
    tracker = DetectionTracker(finder, SquareMasker())
    tracks = await tracker.track(video, range(6), ["red square", "green square"], Context())
    assert [(t.id, t.label, len(t.observations)) for t in tracks.tracks] == [
        (1, "red square", 6),
        (2, "green square", 6),
    ]
    assert (finder.calls, tracks.detections_at(5).masks) == (2 * 3, None)
    assert tracks.detections_at(5).labels == ("red square 1", "green square 2")
    masked = await tracker.track(video, [0, 2], ["red square"], Context(), masks=True)
    assert masked.tracks[0].observations[2].mask.array()[20:60, 50:90].all()
    with pytest.raises(UnknownPhraseError):
        await tracker.track(video, [0], ["unicorn"], Context())


@pytest.mark.parametrize(
    "seed",
    [
        ObjectPrompt("it", 2, square_box(80, 60)),
        ObjectPrompt("it", 2, points=((85, 65), (115, 95))),
    ],
)
async def test_a_prompt_is_tracked_both_ways_past_a_lookalike_until_it_disappears(seed):
    frames = [
        {"red": [square_box(40 + 20 * at, 40 + 10 * at), square_box(260, 20)]} for at in range(5)
    ]
    video = squares_video([*frames, {}])
    (track,) = (await DetectionTracker(None).track(video, range(6), [seed], Context())).tracks
    centres = [np.reshape(seen.box, (2, 2)).mean(axis=0) for seen in track.observations.values()]
    assert list(track.observations) == [0, 1, 2, 3, 4]
    assert np.allclose(centres, [(60 + 20 * at, 60 + 10 * at) for at in range(5)], atol=2)


async def test_an_invalid_prompt_is_rejected():
    with pytest.raises(ToolError, match="outside the 320x180 frame"):
        await DetectionTracker(None).track(
            squares_video([{}]), [0], [ObjectPrompt("x", 0, square_box(400, 0))], Context()
        )


def test_motion_is_found_without_a_detector():
    video = squares_video(
        [{"blue": [square_box(50 * at, 60)], "red": [square_box(270, 10)]} for at in range(5)]
    )
    found = detect_motion(video.frames, "thing")
    assert np.allclose(
        [one.boxes[0] for one in found], [square_box(50 * at, 60) for at in range(5)]
    )


def test_frames_are_subsampled_by_rate_and_count():
    video = squares_video([{}] * 101, fps=10)
    assert subsample_frames(video, video.indices) == [*range(0, 101, 5)]
    assert subsample_frames(video, video.indices, max_frames=3) == [0, 50, 100]


@pytest.mark.parametrize(("top", "trails"), [(0, 1), (100, 2)])
def test_an_object_entering_at_the_edge_keeps_one_track(top, trails):
    association = TrackAssociator((640, 360))
    association.update(0, [TrackObservation((160, top, 260, top + 20))], [])
    association.update(6, [TrackObservation((130, top, 280, top + 200))], [])
    assert len(association.tracks) == trails
