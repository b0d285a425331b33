"""SAM 3's video tracker on the real transformers classes, with tiny random weights."""

import numpy as np
import pytest

from openvlharness.backends.detection.sam3 import Sam3VideoTracker
from openvlharness.base.errors import InputError
from openvlharness.builders.spatial import build_spatial_backends
from openvlharness.media.video import ObjectPrompt, Video
from openvlharness.services.worker import build_worker, create_worker_app
from tests.support.build_context import make_build_context
from tests.support.routers import serve_app
from tests.support.tiny_sam3 import SIDE, save_tiny_sam3

SEEDS = [
    ObjectPrompt("cup", 4, box=(15, 10, 75, 50)),
    ObjectPrompt("rim", 2, None, points=((30, 20), (60, 5)), point_labels=(1, 0)),
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = save_tiny_sam3(tmp_path_factory.mktemp("sam3"))
    with pytest.MonkeyPatch.context() as patch:  # or the library looks for a GPU kernel on the hub
        patch.setattr("transformers.models.sam3_video.modeling_sam3_video.cv_utils_kernel", False)
        yield folder


@pytest.fixture(scope="module")
def video(coffee):
    return Video.from_frames("pan", [coffee.crop((9 * n, 0, 9 * n + 150, 100)) for n in range(7)])


async def test_prompts_are_tracked_both_ways(checkpoint, weights, video, context, monkeypatch):
    from transformers import Sam3TrackerVideoModel

    forward, calls = Sam3TrackerVideoModel.forward, []

    def watched(self, session, frame_idx, reverse):
        calls.append((frame_idx, reverse, session.point_inputs_per_obj[0]))
        return forward(self, session, frame_idx, reverse=reverse)

    monkeypatch.setattr(Sam3TrackerVideoModel, "forward", watched)
    tracks = await Sam3VideoTracker(weights, checkpoint).track(video, [0, 2, 6], SEEDS, context)
    assert tracks.frames == (0, 2, 4, 6)
    assert [(t.id, t.label, list(t.observations)) for t in tracks.tracks] == [
        (1, "cup", [0, 2, 4, 6]),
        (2, "rim", [0, 2, 4, 6]),
    ]
    assert [call[:2] for call in calls[:4]] == [(2, False), (3, False), (1, True), (0, True)]
    box, clicks = calls[0][2][2], calls[4][2][1]
    assert box["point_coords"].ravel() / SIDE == pytest.approx([0.1, 0.1, 0.5, 0.5])
    assert (box["point_labels"].tolist(), clicks["point_labels"].tolist()) == (
        [[[2, 3]]],
        [[[1, 0]]],
    )
    seen = tracks.tracks[0].observations[6]
    rows, columns = np.nonzero(seen.mask.array())
    assert (seen.mask.width, seen.mask.height) == (150, 100)
    assert seen.box == (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)


async def test_each_phrase_has_its_own_tracks(checkpoint, weights, video, context):
    tracks = await Sam3VideoTracker(weights, checkpoint).track(
        video, [1, 3], ["cup", "spoon"], context
    )
    assert {track.label for track in tracks.tracks} == {"cup", "spoon"}
    assert [track.id for track in tracks.tracks] == list(range(1, len(tracks) + 1))
    assert {frame for track in tracks.tracks for frame in track.observations} == {1, 3}


@pytest.mark.parametrize(
    ("seed", "problem"),
    [
        (ObjectPrompt("a", 0), "needs a box, or a point"),
        (
            ObjectPrompt("a", 0, None, points=((5, 5),), point_labels=(0,)),
            "needs a box, or a point",
        ),
        (ObjectPrompt("a", 0, None, points=((5, 5),), point_labels=()), "a label for each point"),
        (
            ObjectPrompt("a", 0, None, points=((500, 5),), point_labels=(1,)),
            "outside the image, which is 150x100",
        ),
        (
            ObjectPrompt("a", 0, None, points=((np.nan, 5),), point_labels=(1,)),
            "outside the image, which is 150x100",
        ),
        (ObjectPrompt("a", 0, (9, 9, 9, 20)), "has no area"),
        (ObjectPrompt("a", 9, (1, 1, 9, 9)), "has no frame 9"),
    ],
)
async def test_an_invalid_prompt_is_rejected_before_weights_load(
    seed, problem, weights, video, context
):
    with pytest.raises(InputError, match=problem):
        await Sam3VideoTracker(weights, "/no/such/model").track(video, [0], [seed], context)


def test_through_a_worker(checkpoint, runtime, video, context):
    def wired(**entry):
        tools = {"grounding": {"backend": "sam3_segment"}}
        services = {"tools": {"sam3_segment": entry}}
        return build_spatial_backends(
            make_build_context({"capabilities": {"tools": tools}, "services": services}, runtime)
        )

    def results(spatial):
        assert spatial.tracks_every_frame
        found = runtime.run(spatial.outliner.outline(video.frame(0), SEEDS, context))
        tracks = runtime.run(spatial.tracker.track(video, [2, 6], ["cup", SEEDS[0]], context))
        assert [mask.area > 0 for mask in found.masks] == [True, True]
        return (
            found.labels,
            found.masks,
            tracks.frames,
            list(tracks.tracks[-1].observations),
            tracks.model,
        )

    worker = build_worker("sam3", {"model": checkpoint}, runtime)
    with serve_app(runtime, create_worker_app(worker)) as url:
        remote = results(wired(server_url=url))
    assert remote == results(wired(model=checkpoint))
    assert remote == results(wired(server_url=url)), "the cache answers for the stopped worker"
    assert remote[2:4] == ((2, 4, 6), [2, 4, 6])
