"""Cells on real footage with true geometry, through the real kernel and backends."""

import json

import numpy as np
import pytest
from PIL import Image

from openvlharness.trajectory.events import CodeExecuted, events_of_type
from tests.support.code_agent import cell_reply, needs_confinement

pytestmark = needs_confinement

TURN = """
scene = tools.Reconstruct.Reconstruct(InputImages)
first, last = scene.extrinsics[0][:3, :3], scene.extrinsics[len(InputImages) - 1][:3, :3]
ReturnAnswer((first.T @ last).tolist())
"""
DEPTH = """
left = dict(fx=994.978, fy=994.978, cx=311.193, cy=254.877)
scene = tools.Reconstruct.Reconstruct(InputImages, intrinsics=[left, left | {"cx": 342.279}])
depth = scene.depth[0][::5, ::5].astype(float)  # as much as an answer can hold
ReturnAnswer(np.round(depth / np.median(depth[depth > 0]), 4).tolist())
"""
BOTTLES = """
end = tools.Time.seconds_to_frame(5)
tracks = tools.SAM3.segment_video_by_text(["bottle"], start_frame=0, end_frame=end)
middles = (tracks.boxes[..., 0] + tracks.boxes[..., 2]) / 2
ReturnAnswer({"frames": tracks.frame_indices, "x": np.nan_to_num(middles, nan=-1).tolist()})
"""


@pytest.fixture
def result_of(provider, agent_for):
    def ask(code, tool, *media):
        config = {"code": {"executor": "single_pass"}, "video": {"key_frames": 2}}
        if tool == "grounding":
            config["capabilities"] = {"tools": {"grounding": {"backend": "detr"}}}
        agent = agent_for(provider(cell_reply(code)), config, strategy="code", tools=[tool])
        answer = agent.ask(*media, "What is there?")
        assert [run.error for run in events_of_type(answer.events, CodeExecuted)] == [None]
        return json.loads(answer.text)

    return ask


def test_camera_rotations_match_the_fountain_ground_truth(result_of, shared_data):
    folder = shared_data / "multiview" / "fountain"
    views = json.loads((folder / "cameras.json").read_text())["frames"][3:6]
    first, *_, last = (np.array(view["camera_to_world"])[:3, :3] for view in views)
    turn = np.array(result_of(TURN, "camera_pose", *(folder / view["image"] for view in views)))
    error = np.degrees(np.arccos(min(1, (np.trace(turn.T @ first.T @ last) - 1) / 2)))
    assert error < 1.5


def test_depth_matches_the_motorcycle_ground_truth(result_of, shared_data):
    folder = shared_data / "multiview" / "motorcycle"
    truth = np.asarray(Image.open(folder / "depth_mm.png"), float)[::5, ::5]
    depth = np.array(result_of(DEPTH, "camera_pose", folder / "left.jpg", folder / "right.jpg"))
    both = (truth > 0) & (depth > 0)
    ratios = depth[both] / truth[both]
    assert both.sum() / (truth > 0).sum() >= 0.8
    assert np.median(np.abs(ratios / np.median(ratios) - 1)) < 0.02


@pytest.mark.weights
def test_three_bottles_keep_three_identities(result_of, shared_data):
    tracks = result_of(BOTTLES, "grounding", shared_data / "video" / "bottles.mp4")
    x = np.array(tracks["x"])
    assert (tracks["frames"][0], tracks["frames"][-1] > 130, x.shape) == (0, True, (11, 3))
    assert (x > 0).all()
    assert np.ptp(x, axis=0).max() < 10  # none takes another's place
