from dataclasses import replace

import numpy as np
import pytest

from openvlharness.base.errors import InputError
from openvlharness.media.scene import (
    align_to_floor,
    as_intrinsics,
    fit_plane_ransac,
    resize_nearest,
)
from tests.support.synthetic_room import (
    FLOOR,
    INTRINSICS,
    camera_pose,
    exact_reconstruction,
    true_depth,
)

CAMERAS = [camera_pose(yaw=20, pitch=25), camera_pose((1, -0.2, 0.5), yaw=-10)]


def floor_mask(to_world):
    return np.abs(true_depth(to_world)[1][..., 1] - FLOOR) < 1e-6


def test_unprojection_recovers_the_rendered_points():
    for to_world, view in zip(CAMERAS, exact_reconstruction(CAMERAS).views, strict=True):
        assert np.abs(view.points() - true_depth(to_world)[1]).max() < 1e-4


def test_a_small_grid_covers_the_whole_image():
    view = exact_reconstruction(CAMERAS).first_view
    depth = view.depth().reshape(60, 4, 80, 4).mean(axis=(1, 3))
    depth[0, 0] = np.inf
    small = replace(view, depth_grid=depth, confidence_grid=np.full_like(depth, 2))
    assert np.isnan(small.points()[:4, :4]).all()
    assert np.isfinite(small.points()).all(axis=2).sum() == 320 * 240 - 16
    assert (small.confidence() == (small.depth() > 0)).all()
    on_floor = resize_nearest(floor_mask(CAMERAS[0]), (80, 60))
    assert np.median(np.abs(small.grid_points()[on_floor][:, 1] - FLOOR)) < 1e-3


@pytest.mark.parametrize("units", ["meters", "unknown"])
@pytest.mark.parametrize("world", [np.eye(4), camera_pose((5, -3, 2), yaw=130, pitch=70)])
def test_the_floor_ends_at_zero_whatever_the_world_frame(world, units):
    mask = floor_mask(CAMERAS[0])
    spilt = mask | (np.arange(240) < 20)[:, None]
    first, second = align_to_floor(
        exact_reconstruction(CAMERAS, units).transformed(world), spilt
    ).views
    assert np.abs(first.points()[mask][:, 1]).max() < 0.01
    assert first.pose[:3, 3] == pytest.approx([0, FLOOR, 0], abs=0.01)
    down, ahead = np.sin(np.radians(25)), np.cos(np.radians(25))
    assert first.pose[:3, 2] == pytest.approx([0, -down, -ahead], abs=0.005)
    assert first.pose[:3, 0] == pytest.approx([1, 0, 0], abs=0.005)
    assert second.pose[1, 3] == pytest.approx(FLOOR + 0.2, abs=0.01)
    assert second.pose[0, 3] > 0


@pytest.mark.parametrize("mask", [None, np.zeros((240, 320), bool)])
def test_with_no_floor_the_camera_is_level_and_the_lowest_points_are_at_zero(mask):
    first = align_to_floor(exact_reconstruction([camera_pose(yaw=20)]), mask).first_view
    assert first.pose[:3, :3] == pytest.approx(np.diag([1, -1, -1]), abs=1e-6)
    assert first.pose[1, 3] == pytest.approx(FLOOR, abs=1e-3)


def test_a_camera_that_looks_straight_down():
    to_world = camera_pose(pitch=90)
    first = align_to_floor(exact_reconstruction([to_world]), floor_mask(to_world)).first_view
    expected = [[1, 0, 0, 0], [0, 0, -1, FLOOR], [0, 1, 0, 0], [0, 0, 0, 1]]
    assert first.pose == pytest.approx(np.array(expected), abs=1e-3)


def test_plane_fit_rejects_too_few_or_collinear_points():
    assert fit_plane_ransac(np.random.default_rng(0).random((99, 3))) is None
    assert fit_plane_ransac(np.outer(np.arange(200.0), [1, 0, 0])) is None


def test_intrinsics_are_checked():
    assert (as_intrinsics({"fx": 280, "fy": 280, "cx": 159.5, "cy": 119.5}) == INTRINSICS).all()
    for wrong in (
        INTRINSICS.T,
        -INTRINSICS,
        INTRINSICS[:2],
        INTRINSICS * np.nan,
        {"fx": 1},
        "wide",
        None,
        [[1], [1, 2]],
    ):
        with pytest.raises(InputError, match="intrinsics must be"):
            as_intrinsics(wrong)
