import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image

from openvlharness.agents.code.kernel.guest import drawing
from openvlharness.agents.code.kernel.guest.drawing import Draw, Graph
from openvlharness.agents.code.kernel.guest.frames import Mask
from openvlharness.agents.code.kernel.guest.geometry import Geometry
from openvlharness.media.scene import pinhole_matrix, unproject
from tests.support.synthetic_blocks import camera_pose, rigid_transform

always = settings(derandomize=True, deadline=None, database=None, max_examples=60)
vectors = st.tuples(*[st.floats(-10, 10)] * 3).map(np.array)
directions = vectors.filter(lambda v: np.linalg.norm(v) > 0.01)
angles = st.floats(-180, 180)
motions = st.builds(rigid_transform, vectors, angles, angles, angles)


@always
@given(motions, st.integers(0, 15), st.integers(0, 11), st.floats(0.5, 30), st.floats(10, 900))
def test_projecting_undoes_unprojecting(pose, u, v, depth, focal):
    lens = focal, focal * 1.1, 7.5, 4
    point = unproject(np.full((12, 16), depth, np.float32), pinhole_matrix(*lens), pose)[v, u]
    assert Geometry.project_point_to_camera(point, pose, *lens) == pytest.approx((u, v), abs=0.02)
    assert Geometry.project_point_to_camera(2 * pose[:3, 3] - point, pose, *lens) is None


@always
@given(motions, motions, vectors)
def test_left_and_right_do_not_depend_on_the_world_frame(pose, change, local):
    assume(local[2] > 0.1 and abs(local[0]) > 0.01)
    pose, point = change @ pose, Geometry.transform_points(local, change @ pose)
    u, _ = Geometry.project_point_to_camera(point, pose, 100, 100, 0, 0)
    assert (u > 0) == ((point - pose[:3, 3]) @ pose[:3, 0] > 0) == (local[0] > 0)


@settings(always, max_examples=15)
@given(vectors, angles, st.sampled_from([-90, -40, 0, 30]))
def test_the_top_view_does_not_depend_on_the_world_frame(shift, left, up):
    change = rigid_transform(shift, left)
    cloud = Geometry.transform_points([[1.25, 0, -3], [1.25, 1, -3]], change)
    view = drawing.render_top_view(
        {0: change @ camera_pose(up=up)}, 0, [("post", [cloud])], "wedges", "m"
    )
    assert view.description.endswith("post: at (1.25, 3.00)")


@always
@given(directions, directions, st.sampled_from(["any", "same", "opposite"]))
def test_a_rotation_is_the_smallest_that_turns_one_direction_into_another(a, b, kind):
    b = {"any": b, "same": 2 * a, "opposite": -3 * a}[kind]
    rotation = Geometry.rotation_matrix_from_vectors(a, b)
    assert rotation @ rotation.T == pytest.approx(np.eye(3), abs=1e-9)
    assert np.linalg.det(rotation) == pytest.approx(1)
    assert Geometry.angle_between_vectors(rotation @ a, b) < 1e-4
    cosine = np.cos(np.radians(Geometry.angle_between_vectors(a, b)))
    assert np.trace(rotation) == pytest.approx(1 + 2 * cosine, abs=1e-6)


@always
@given(motions, vectors, vectors)
def test_a_rigid_motion_keeps_distances(change, a, b):
    moved = Geometry.transform_points([[a, b]], change)
    assert moved.shape == (1, 2, 3)
    assert Geometry.euclidean_distance(*moved[0]) == pytest.approx(np.linalg.norm(a - b), abs=1e-9)


def test_geometry_functions_match_known_values():
    assert Geometry.euclidean_distance([1, 2, 3], [4, 6, 3]) == 5
    assert Geometry.angle_between_vectors([1, 0, 0], [1, 1, 0]) == pytest.approx(45)
    assert Geometry.project_point_to_camera([1, 2, 4], np.eye(4), 100, 200, 10, 20) == (35, 120)
    assert Geometry.normalized_to_pixel([500, 250, 1000, 0], 640, 480) == [320, 120, 640, 0]


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: Geometry.angle_between_vectors([0, 0, 0], [1, 0, 0]), "zero vector"),
        (lambda: Geometry.euclidean_distance([1, 2], [1, 2, 3]), "one length"),
        (lambda: Geometry.transform_points([1, 2, 3], np.eye(3)), "4x4"),
        (lambda: Geometry.normalized_to_pixel([1, 2, 3], 9, 9), "pairs"),
        (lambda: Mask.area(np.ones((2, 3, 3))), "get_mask"),
        (lambda: Draw.draw_point(Image.new("RGB", (9, 9)), [np.nan, 1]), "NaN"),
        (lambda: Graph.plot([np.nan]), "no valid value"),
    ],
)
def test_a_bad_argument_gives_a_clear_error(call, says):
    with pytest.raises(ValueError, match=says):
        call()


def test_the_ground_plane_is_found_among_outliers_and_unknown_points():
    random, tilt = np.random.default_rng(0), rigid_transform((1, 2, 3), 30, 20)
    floor = random.uniform(-3, 3, (600, 3)) * (1, 0.001, 1)
    clutter = random.uniform(0.5, 3, (400, 3))
    points = Geometry.transform_points([*floor, *clutter, [np.nan] * 3, [0, 0, 0]], tilt)
    normal, inliers = Geometry.fit_ground_plane_ransac(points, [1] * 1001 + [0.1])
    assert Geometry.angle_between_vectors(normal, tilt[:3, 1]) < 0.05
    assert inliers.tolist() == [True] * 600 + [False] * 401
    assert Geometry.fit_ground_plane_ransac(floor[:99], np.ones(99)) == (None, None)
    assert Geometry.fit_ground_plane_ransac(clutter * 50, np.ones(400)) == (None, None)


def test_masks_are_measured():
    small, large, empty = np.zeros((3, 100, 200), bool)
    small[10:15, 20:31] = large[10:30, 20:42] = large[99, 199] = True
    assert (Mask.area(small), Mask.centroid(small)) == (55, (25, 12))
    assert Mask.bounding_box(small) == (20, 10, 30, 14)
    assert Mask.mask_to_bbox(large).tolist() == [20, 10, 41, 29]
    assert Mask.iou(small, large) == 55 / 441
    assert (Mask.iou(empty, empty), Mask.bounding_box(empty)) == (0, None)
    assert np.array_equal(Mask.centroids([small, empty]), [[25, 12], [np.nan] * 2], equal_nan=True)


def test_drawing_takes_one_shape_or_many_and_leaves_the_original():
    paper = Image.new("RGB", (100, 100), "white")
    assert Draw.draw_bbox(paper, [50, 50, 10, 10]).getpixel((10, 30)) == (255, 0, 0)
    assert Draw.draw_line(paper, [(0, 5), (99, 5)], (1, 2, 3)).getpixel((50, 5)) == (1, 2, 3)
    dots = Draw.draw_point(np.asarray(paper), [[20, 20], [70, 70]], ["orange", (9, 9, 9)])
    assert [dots.getpixel((at, at)) for at in (20, 70)] == [(255, 165, 0), (9, 9, 9)]
    assert paper.getcolors() == [(10000, (255, 255, 255))]


@pytest.mark.parametrize(
    ("values", "trend"),
    [([1, 2, 4], "increasing"), ([4, 2, 1], "decreasing"), ([1, 5, 1], "none"), ([3], "none")],
)
def test_a_graph_names_its_trend(values, trend):
    assert f"trend: {trend}" in Graph.plot(values).description


def test_a_graph_leaves_out_what_is_not_valid():
    described = Graph.plot([1, 99, np.nan, 3], [1, 0, 1, 1], y_label="Gap").description
    assert described.startswith("Gap: 2 of 4 values are valid; min 1 at position 0, max 3 at")
    assert "mean 2, first 1, last 3" in described
