"""The real libraries, on a drawn room with exact answers. perf/reconstruction.py has photos."""

import numpy as np
import pytest
from PIL import Image as PIL

from openvlharness.backends.geometry.colmap import ColmapPoseEstimator
from openvlharness.backends.geometry.stereo import StereoReconstructor
from openvlharness.base.errors import ToolError, UnavailableError
from openvlharness.media.cameras import DepthMap
from openvlharness.media.scene import pinhole_matrix
from openvlharness.trajectory.events import NoteRecorded, events_of_type
from tests.support.synthetic_room import (
    INTRINSICS,
    KnownPoses,
    camera_pose,
    render_room,
    true_depth,
)

pytest.importorskip("cv2")
pytest.importorskip("pycolmap")


class FlatDepth:
    def __init__(self, units="meters"):
        self.units = units

    async def estimate(self, image, context):
        if self.units is None:
            raise UnavailableError("its weights cannot be had")
        return DepthMap(image, np.full(image.size[::-1], 2, np.float32), self.units, model="flat")


async def reconstruct_views(cameras, context, depth=None, **options):
    images = [render_room(camera_pose() if each is None else each, **options) for each in cameras]
    return await StereoReconstructor(ColmapPoseEstimator(), KnownPoses(cameras), depth).reconstruct(
        images, context
    )


def depth_errors(view, truth, scale=1.0):
    """Return the depth errors of the confident pixels, and the fraction that is confident."""
    sure = view.confidence() > 0.3
    return np.abs(view.depth()[sure] * scale / truth[sure] - 1), sure.mean()


@pytest.mark.parametrize(
    ("other", "least_share"),
    [
        (camera_pose((0.3, 0, 0)), 0.8),
        (camera_pose((0, -0.3, 0), pitch=4), 0.8),
        (camera_pose((-0.8, 0.1, 0.3), yaw=14, pitch=-3), 0.6),
        (camera_pose((0, 0, 0.6)), 0.5),
        (camera_pose((0.1, 0, -0.6), yaw=5), 0.5),
    ],
    ids=["right", "up", "around", "forward", "backward"],
)
async def test_depth_from_a_move_in_any_direction(other, least_share, context):
    cameras = [camera_pose(), other]
    scene = await reconstruct_views(cameras, context)
    assert scene.units == "meters"
    for view, to_world in zip(scene.views, cameras, strict=True):
        off, share = depth_errors(view, true_depth(to_world)[0])
        assert np.median(off) < 0.015
        assert np.mean(off > 0.1) < 0.02
        assert share > least_share


async def test_there_is_no_depth_where_the_camera_is_heading(context):
    view = (await reconstruct_views([camera_pose(), camera_pose((0, 0, 0.6))], context)).first_view
    assert not view.depth()[115:125, 155:165].any()


async def test_there_is_no_depth_on_a_plain_surface(context):
    def plain(points):
        return np.abs(points[..., 0] - 0.8) < 0.8

    view = (
        await reconstruct_views([camera_pose(), camera_pose((0.3, 0, 0))], context, plain=plain)
    ).first_view
    across = true_depth(camera_pose())[1][..., 0]
    assert not view.depth()[np.abs(across - 0.8) < 0.65].any()
    assert np.mean(view.depth()[across < -0.2] > 0) > 0.6


async def test_close_frames_are_matched_with_farther_ones(context):
    cameras = [camera_pose((0.03 * step, 0, 0)) for step in range(7)]
    scene = await reconstruct_views([*cameras, None], context)
    off, share = depth_errors(scene.first_view, true_depth(cameras[0])[0])
    assert (scene.unregistered, np.median(off) < 0.015, share > 0.8) == ([7], True, True)


async def test_pycolmap_holds_given_intrinsics_fixed(context):
    cameras = [camera_pose(), camera_pose((0.6, 0, 0.1), yaw=-8)]
    lenses, sizes = [INTRINSICS, pinhole_matrix(330, 310, 200, 105)], [(320, 240), (360, 240)]
    images = list(map(render_room, cameras, lenses, sizes))
    scene = await StereoReconstructor(ColmapPoseEstimator(), None).reconstruct(
        images, context, lenses
    )
    first, second = scene.views
    assert scene.units == "unknown"
    assert second.intrinsics == pytest.approx(lenses[1])
    scale = np.linalg.norm(cameras[1][:3, 3])
    relative = np.linalg.inv(first.pose) @ second.pose
    assert relative[:3] * [1, 1, 1, scale] == pytest.approx(cameras[1][:3], abs=0.015)
    off, share = depth_errors(first, true_depth(cameras[0])[0], scale)
    assert (np.median(off) < 0.025, share > 0.6) == (True, True)


async def test_a_turn_on_the_spot_gives_the_turn_and_no_depth(context):
    cameras = [camera_pose(), camera_pose(yaw=12, pitch=3)]
    lenses = [INTRINSICS, pinhole_matrix(300, 300, 150, 125)]
    images = list(map(render_room, cameras, lenses))
    scene = await StereoReconstructor(ColmapPoseEstimator(), None).reconstruct(
        images, context, lenses
    )
    first, second = scene.views
    assert np.linalg.inv(first.pose) @ second.pose == pytest.approx(cameras[1], abs=0.005)
    assert not first.depth().any()
    assert "stayed in one place" in scene.caveats[0]


async def test_a_moving_object_is_not_taken_for_a_moving_camera(context, image_of):
    """The room is nearly plain, so most matches are on the moving object."""
    room = render_room(camera_pose(), plain=lambda points: points[..., 2] > 3.4).pixels()
    pictures = [room.copy(), room.copy()]
    for picture, step in zip(pictures, (0, 0.4), strict=True):
        thing = render_room(camera_pose((step, 0, 0))).pixels().crop((30, 110, 170, 240))
        picture.paste(thing, (150, 20))
    scene = await StereoReconstructor(ColmapPoseEstimator(), None).reconstruct(
        list(map(image_of, pictures)), context
    )
    assert scene.views[1].pose == pytest.approx(scene.first_view.pose)
    assert not scene.first_view.depth().any()


@pytest.mark.parametrize(("units", "depth"), [("meters", 2), ("relative", 0), (None, 0)])
async def test_only_metric_depth_is_a_fallback_for_a_static_camera(units, depth, context):
    scene = await reconstruct_views([camera_pose(), camera_pose(yaw=10)], context, FlatDepth(units))
    assert (scene.views[1].depth() == depth).all()
    assert scene.views[1].pose == pytest.approx(camera_pose(yaw=10))
    assert len(events_of_type(context.trajectory, NoteRecorded)) == (units is None)


async def test_one_view(context, image_of):
    views = [image_of(PIL.new("RGB", (40, 30)))]
    scene = await StereoReconstructor(ColmapPoseEstimator(), None, FlatDepth()).reconstruct(
        views, context
    )
    assert (scene.units, scene.model, scene.first_view.points()[..., 2].min()) == (
        "meters",
        "flat",
        2,
    )
    assert "lens is assumed" in scene.caveats[0]
    for depth, error in (
        (None, ToolError),
        (FlatDepth("relative"), ToolError),
        (FlatDepth(None), UnavailableError),
    ):
        with pytest.raises(error, match=r"One view holds no depth.*two or more views"):
            await StereoReconstructor(ColmapPoseEstimator(), None, depth).reconstruct(
                views, context
            )


async def test_views_that_share_nothing(context):
    with pytest.raises(ToolError, match="No two of these views"):
        await reconstruct_views([None, None], context)
