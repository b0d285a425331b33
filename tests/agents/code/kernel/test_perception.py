import re

import numpy as np
import pytest

from openvlharness.backends.protocols import SpatialBackends
from openvlharness.backends.tracking import DetectionTracker
from openvlharness.base.errors import UnavailableError
from openvlharness.media.video import Video
from openvlharness.trajectory.events import NoteRecorded
from tests.conftest import ROOT
from tests.support.images import SquareFinder
from tests.support.moving_squares import square_box, squares_video
from tests.support.synthetic_blocks import BlockScene, block_bounds, camera_pose, rigid_transform

THINGS = {"red": block_bounds(-1, -4), "blue": block_bounds(1.5, -5)}


@pytest.fixture
def block_scene():
    return BlockScene()


def spatial_backends(block_scene, **changes):
    defaults = {
        "detector": block_scene,
        "segmenter": block_scene,
        "outliner": block_scene,
        "reconstructor": block_scene,
    }
    return SpatialBackends(**defaults | {"tracker": DetectionTracker(block_scene)} | changes)


@pytest.fixture
def photo_kernel(block_scene, kernel_for):
    poses = camera_pose(roll=8), camera_pose(x=1, left=20), camera_pose(x=-1, z=-1, left=-25)
    return kernel_for(
        *(block_scene.photo(pose, **THINGS) for pose in poses),
        backends=spatial_backends(block_scene),
    )


@pytest.fixture
def moving_scene(block_scene, kernel_for):
    """The camera and the green block both go right, at 4 frames a second."""
    frames = [
        block_scene.photo(camera_pose(x=0.05 * n), green=block_bounds(-0.8 + 0.2 * n, -3), **THINGS)
        for n in range(9)
    ]
    return kernel_for(
        Video.from_frames("moving_scene", frames, fps=4), backends=spatial_backends(block_scene)
    )


@pytest.mark.parametrize(
    "frame", [rigid_transform(), rigid_transform((3, -2, 5), 70, 40, -25), rigid_transform(up=180)]
)
def test_the_world_is_upright_whatever_frame_the_backend_used(block_scene, photo_kernel, frame):
    block_scene.reported_in = frame
    photo_kernel.ok("r = tools.Reconstruct.Reconstruct(InputImages)")
    poses = np.array(photo_kernel.value("r.extrinsics.camera_poses.tolist()"))
    assert poses[0] == pytest.approx(camera_pose(roll=8), abs=1e-3)
    assert poses[2] == pytest.approx(camera_pose(x=-1, z=-1, left=-25), abs=1e-3)
    photo_kernel.ok("p = SAM3.segment_image_by_text(InputImages[1], 'red').get_masked_points(r, 1)")
    corners = photo_kernel.value("[p.min(axis=0).tolist(), p.max(axis=0).tolist()]")
    assert np.array(corners) == pytest.approx(THINGS["red"], abs=0.04)


def test_a_reconstruction_has_every_member(block_scene, photo_kernel):
    block_scene.unplaced = {1}
    lens = {"fx": 240, "fy": 240, "cx": 159.5, "cy": 119.5}
    outcome = photo_kernel.ok(f"r = Reconstruct(InputImages, [10, 20, 30], intrinsics={lens})")
    assert "left out: [20]" in outcome.stdout
    assert [each[0, 0] for each in block_scene.intrinsics] == [240] * 3
    assert photo_kernel.value("r.frame_indices, r.num_frames, r.metric_scale") == ([10, 30], 2, 2)
    assert photo_kernel.value("r.intrinsics[30]") == lens
    arrays = "r.depth[30], r.depth.depth, r.points[30], r.points.points, r.points.confidence"
    assert photo_kernel.value(f"[(a.shape, a.dtype.name) for a in ({arrays})]") == [
        (shape, "float32")
        for shape in [(240, 320), (2, 240, 320), (240, 320, 3), (2, 240, 320, 3), (2, 240, 320)]
    ]
    camera = "r.extrinsics[30], **r.intrinsics[30]"
    pixel = f"Geometry.project_point_to_camera(r.points[30][200, 50], {camera})"
    assert photo_kernel.value(pixel) == pytest.approx((50, 200), abs=1e-3)
    assert photo_kernel.value("r.depth[10].fill(0) or bool(r.depth[10].any())")
    assert "the frames are [10, 30]" in photo_kernel.error("r.depth[0]")
    assert photo_kernel.error("list(r.points)").startswith("TypeError: this cannot be iterated")
    assert photo_kernel.error("Reconstruct([])").startswith("ValueError: Reconstruct takes 1 to 64")


def test_a_missing_floor_is_reported_to_the_model(block_scene, kernel_for):
    kernel = kernel_for(
        block_scene.photo(camera_pose()),
        backends=spatial_backends(block_scene, detector=SquareFinder()),
    )
    assert "floor was not located" in kernel.ok("r = Reconstruct(InputImages)").stdout
    assert kernel.value("r.extrinsics[0][:3, 1].tolist()") == pytest.approx([0, -1, 0], abs=1e-6)


def test_masks_match_frames_by_absolute_index(photo_kernel):
    photo_kernel.ok(
        "r = Reconstruct(InputImages); m = SAM3.segment_image_by_text(InputImages[2], 'blue')"
    )
    x, _, z = photo_kernel.value("m.get_centroid_3d(r, 2, 'blue').tolist()")
    assert (x, z) == pytest.approx((1.5, -5), abs=0.31)
    assert parse_coordinates(photo_kernel.value("r.render_bev(m).description")) == pytest.approx(
        [x, -z], abs=0.05
    )
    assert "not among" in photo_kernel.error("Reconstruct(InputImages[:2]).render_bev(m)")
    assert "other pictures" in photo_kernel.error(
        "SAM3.segment_image_by_text(InputImages[2].copy(), 'blue').get_centroid_3d(r, 0)"
    )


def test_top_view_distinguishes_moving_from_static_objects(moving_scene):
    outcome = moving_scene.ok("""
        r = Reconstruct(InputImages[1::3])
        m = SAM3.segment_video_by_text(["green", "blue"], frame_indices=r.frame_indices)
        show(r.render_bev(m, ref_frame=4))
    """)
    green, blue = outcome.stdout.split("; ")[1:]
    assert "green: moves" in green
    assert parse_coordinates(green) == pytest.approx([-0.8, 3, 0.4, 3], abs=0.31)
    assert "blue: at" in blue
    assert parse_coordinates(blue) == pytest.approx([1.3, 5], abs=0.31)
    assert moving_scene.value("m.frame_indices, m.masks.shape") == ([1, 4, 7], (3, 2, 240, 320))
    assert "object_0: moves" in moving_scene.value("r.render_bev(m.masks).description")


def test_masks_are_computed_lazily_and_backend_calls_are_counted(block_scene, photo_kernel):
    outcome = photo_kernel.ok(
        "ms = [SAM3.segment_image_by_text(i, 'red') for i in InputImages[:2]]"
    )
    assert (outcome.tool_calls, block_scene.segmented) == (2, 0)
    outcome = photo_kernel.ok("show(ms[1].visualize(1)); Mask.area(ms[1][1][0])")
    assert (outcome.tool_calls, block_scene.segmented) == (0, 1)
    assert photo_kernel.called == ["SAM3.segment_image_by_text"] * 2 + ["SAM3.masks"]
    (layer,) = photo_kernel.returned[-1].layers
    assert (layer.labels, len(layer.masks)) == (("red",), 1)
    assert layer.image in photo_kernel.context.trajectory.images
    outcome = photo_kernel.run("while True: SAM3.is_object_exist(InputImages, 'red')", calls_left=3)
    assert (outcome.tool_calls, "no tool calls are left" in outcome.error.message) == (3, True)


def test_segments_by_points_and_boxes(photo_kernel):
    photo_kernel.ok("m = SAM3.segment_image_by_text(InputImages[1], 'red'); red = m.get_mask(1)")
    for prompt in ("points(InputImages[1], Mask.centroid(red), 1)", "box(InputImages[1], m.boxes)"):
        assert photo_kernel.value(f"Mask.iou(SAM3.segment_image_by_{prompt}.get_mask(1), red)") == 1
    empty = photo_kernel.error("SAM3.segment_image_by_points(InputImages[1], [[1, 1]], [1])")
    assert empty.startswith("RuntimeError: the mask is empty")


def test_a_failed_detection_does_not_report_absence(block_scene, photo_kernel):
    found = photo_kernel.value("SAM3.is_object_exist(InputImages[:2], 'green')")
    assert (found["exists"], found["counts"]) == ([False, False], [0, 0])
    nothing = photo_kernel.error("SAM3.segment_image_by_text(InputImages[0], 'green')")
    assert nothing.startswith("RuntimeError: nothing was found")

    async def down(*_):
        raise UnavailableError("the worker is down")

    for phrase, detect in (("unicorn", block_scene.detect), ("red", down)):
        block_scene.detect = detect
        for method in ("is_object_exist", "segment_image_by_text"):
            message = photo_kernel.error(f"SAM3.{method}(InputImages[0], {phrase!r})")
            assert message.startswith("ToolError")
            assert "says nothing about" in message
    assert [note.degraded for note in photo_kernel.events(NoteRecorded)] == [True, True]


def test_each_instance_has_a_track_and_a_missed_prompt_an_empty_one(kernel_for):
    frames = [
        {"red": [square_box(10 + 4 * n, 20), square_box(200, 90)][: 2 - n // 8]} for n in range(12)
    ]
    finder = SquareFinder()
    kernel = kernel_for(
        squares_video(frames, fps=4),
        backends=SpatialBackends(detector=finder, tracker=DetectionTracker(finder)),
    )
    outcome = kernel.ok("m = SAM3.segment_video_by_text(['red', 'blue'], ['r', 'b'], end_frame=11)")
    assert "b was not found" in outcome.stdout
    assert kernel.value("m.labels, m.frame_indices") == (["r_0", "r_1", "b"], [0, 2, 4, 6, 8, 10])
    assert "whole box" in kernel.ok("m[0]").stdout
    assert kernel.value("m.masks.sum(axis=(2, 3))[[0, -1]].tolist()") == [
        [1600, 1600, 0],
        [1600, 0, 0],
    ]
    assert kernel.value("Mask.area(m.get_mask(2, 'r')), m.boxes[-1, 0].tolist()") == (
        3200,
        [50, 20, 90, 60],
    )
    kernel.ok("m = SAM3.segment_video_by_box([26, 20, 66, 60], ['it'], 2, start_frame=2)")
    assert kernel.value("m.boxes[[0, -1], 0, 0].tolist()") == pytest.approx([18, 54], abs=2)
    assert "outside [2, 12)" in kernel.error("SAM3.segment_video_by_text('red', None, 0, [1], 2)")
    assert "video_index" in kernel.error("SAM3.segment_video_by_text('red', video_index=2)")


def test_a_quick_tracker_gets_every_frame_up_to_the_limit(kernel_for):
    quick = SpatialBackends(
        tracker=DetectionTracker(SquareFinder()), tracks_every_frame=True, max_track_frames=4
    )
    video = squares_video([{"red": [square_box(10, 20)]}] * 6, fps=30)
    kernel = kernel_for(video, backends=quick)
    assert kernel.value("SAM3.segment_video_by_text('red', start_frame=2).frame_indices") == [
        2,
        3,
        4,
        5,
    ]
    assert "at most 4" in kernel.error("SAM3.segment_video_by_text('red')")


def test_host_releases_a_result_when_the_kernel_drops_it(photo_kernel):
    photo_kernel.ok("for _ in range(3): depth = Reconstruct(InputImages[:1]).depth")
    assert photo_kernel.value("depth[0].shape") == (240, 320)
    assert len(photo_kernel.session._calls._results) == 1


def parse_coordinates(description):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", description)]


@pytest.mark.parametrize(("thing", "side"), [("red", "left"), ("blue", "right")])
def test_the_documented_example_runs(photo_kernel, thing, side):
    page = (ROOT / "docs/guides/code-agent.md").read_text()
    [code] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert photo_kernel.ok(code.replace("chair", thing)).answer == side
