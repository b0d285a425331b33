"""Pose estimation with the real pycolmap. perf/camera.py runs the whole fountain dataset."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import pytest
from PIL import Image as PIL

from openvlharness.backends.geometry.colmap import ColmapPoseEstimator
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.sources import load_video
from tests.support.workers import extrinsics_matrix

pytest.importorskip("pycolmap")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield tmp_path
    assert list(tmp_path.iterdir()) == []
    assert capfd.readouterr() == ("", "")


async def test_a_fixed_camera_stays_put_though_hands_fill_one_view(shared_data, context):
    video = await load_video(shared_data / "video" / "bottles.mp4", PixelCache())
    cameras = await ColmapPoseEstimator().locate(
        video.get_frames([0, 170, 509, 849, 1188]), context
    )
    last = cameras.views[-1]
    assert (last.index, last.description) == (4, "stayed in place, and hardly turned")


async def test_an_unrelated_view_among_three_of_the_fountain_is_unregistered(
    shared_data, image_of, coffee, context
):
    folder = shared_data / "multiview" / "fountain"
    frames = json.loads((folder / "cameras.json").read_text())["frames"]
    frames = [frames[index] for index in (6, 4, 3)]
    views = [image_of(PIL.open(folder / frame["image"])) for frame in frames]
    cameras = await ColmapPoseEstimator().locate([views[0], coffee, *views[1:]], context)

    to_world = np.array([frame["camera_to_world"] for frame in frames])
    true = np.linalg.inv(to_world[0]) @ to_world
    assert (cameras.unregistered, cameras.units) == ([1], "unknown")
    yaws = np.degrees(np.arctan2(true[:, 0, 2], true[:, 2, 2]))
    assert [view.yaw for view in cameras.views] == pytest.approx(yaws, abs=1.5)
    offsets = true[:, :3, 3] / np.linalg.norm(true[-1, :3, 3])
    assert np.array([view.offset for view in cameras.views]) == pytest.approx(offsets, abs=0.03)
    assert cameras.intrinsics[0, 0, 0] == pytest.approx(690, rel=0.05)


async def test_two_views_a_short_step_apart(shared_data, image_of, context):
    folder = shared_data / "multiview" / "motorcycle"
    views = [image_of(PIL.open(folder / name)) for name in ("left.jpg", "right.jpg")]
    assert (
        (await ColmapPoseEstimator().locate(views, context))
        .views[1]
        .description.startswith("moved right,")
    )


async def test_a_step_straight_ahead(shared_data, image_of, context):
    folder = shared_data / "multiview" / "motorcycle"
    photo, depth = PIL.open(folder / "left.jpg"), np.asarray(PIL.open(folder / "depth_mm.png"))
    rows, columns = np.unravel_index(np.argsort(depth, axis=None)[::-1], depth.shape)
    shrink = depth[rows, columns] / (depth[rows, columns] + 500)  # seen from half a metre back
    before = np.zeros_like(photo)
    spots = np.rint([(rows - 250) * shrink + 250, (columns - 370) * shrink + 370]).astype(int)
    before[*spots] = np.asarray(photo)[rows, columns]
    cameras = await ColmapPoseEstimator().locate(
        [image_of(PIL.fromarray(before)), image_of(photo)], context
    )
    assert cameras.views[1].description == "moved forward, and hardly turned"


async def test_a_camera_that_only_turned(examples, image_of, context):
    photo = PIL.open(examples / "astronaut.png").convert("RGB")
    lens = np.array([[400, 0, 256], [0, 400, 256], [0, 0, 1]])
    back = lens @ extrinsics_matrix([0, 0, 0], yaw=-15, pitch=5)[:, :3].T @ np.linalg.inv(lens)
    terms = (back / back[2, 2]).ravel()[:8].tolist()
    turned = photo.transform(photo.size, PIL.Transform.PERSPECTIVE, terms, PIL.Resampling.BICUBIC)
    [_, second] = (
        await ColmapPoseEstimator().locate([image_of(photo), image_of(turned)], context)
    ).views
    assert (second.yaw, second.pitch) == pytest.approx((-15, 5), abs=0.5)
    assert second.offset == (0, 0, 0)


async def test_views_without_matches_get_no_pose(coffee, image_of, context):
    blank, sliver = image_of(PIL.new("RGB", (64, 64))), image_of(PIL.new("RGB", (3000, 1)))
    assert (await ColmapPoseEstimator().locate([blank, sliver, coffee], context)).registered == []
    still = await ColmapPoseEstimator().locate([coffee, coffee], context)
    assert still.views[1].description == "stayed in place, and hardly turned"


async def test_cancelling_ends_the_process(coffee, context, monkeypatch):
    started, start = asyncio.Queue(), asyncio.create_subprocess_exec

    async def watched(*command, **options):
        started.put_nowait(process := await start(*command, **options))
        return process

    monkeypatch.setattr(asyncio, "create_subprocess_exec", watched)
    task = asyncio.create_task(
        ColmapPoseEstimator().locate([coffee, coffee.crop((0, 0, 300, 300))], context)
    )
    process = await started.get()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert process.returncode not in (None, 0)


@pytest.mark.parametrize("order", [(4, 5), (5, 4)])
async def test_neighbours_turn_the_right_way(shared_data, image_of, context, order):
    folder = shared_data / "multiview" / "fountain"
    frames = [json.loads((folder / "cameras.json").read_text())["frames"][i] for i in order]
    views = [image_of(PIL.open(folder / frame["image"])) for frame in frames]
    true = np.linalg.solve(*(np.array(frame["camera_to_world"]) for frame in frames))
    second = (await ColmapPoseEstimator().locate(views, context)).views[1]
    assert second.yaw == pytest.approx(np.degrees(np.arctan2(true[0, 2], true[2, 2])), rel=0.5)
    assert np.sign(second.offset[0]) == np.sign(true[0, 3])


@pytest.mark.parametrize("shift", [(30, 0), (110, 0), (0, 60)])
async def test_a_slide_along_a_flat_wall_is_not_called_a_turn(examples, image_of, context, shift):
    photo = PIL.open(examples / "astronaut.png").convert("RGB")
    views = [image_of(photo.crop((x, y, x + 400, y + 400))) for x, y in ((0, 0), shift)]
    assert (await ColmapPoseEstimator().locate(views, context)).registered == []


HOST = """
import asyncio, sys
from openvlharness.backends.geometry.colmap import ColmapPoseEstimator
from openvlharness.context import Context
from openvlharness.media.decode import decode_image
from openvlharness.media.pixel_cache import PixelCache
photo = decode_image(open(sys.argv[1], "rb").read(), "photo", PixelCache())
views = [photo.crop((n, n, 500, 500)) for n in range(12)]
asyncio.run(ColmapPoseEstimator().locate(views, Context()))
"""


@pytest.mark.parametrize("sign", ["images", "features.db"])
def test_a_killed_host_leaves_no_images_behind(examples, scratch_folder, sign):
    def wait_until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    command = [sys.executable, "-c", HOST, examples / "astronaut.png"]
    with subprocess.Popen(command, env={**os.environ, "TMPDIR": str(scratch_folder)}) as host:
        try:
            wait_until(lambda: any(scratch_folder.glob(f"*/{sign}")))
        finally:
            host.kill()
    wait_until(lambda: not any(scratch_folder.iterdir()))
