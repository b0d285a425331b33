"""Both tools as a model calls them, on workers that follow the published contract."""

import numpy as np
import pytest
from PIL import Image as PIL

from openvlharness.backends.remote.wire import decode_depth, encode_depth_reply
from openvlharness.context import Context
from openvlharness.media.cameras import DepthMap, resize_depth
from openvlharness.media.decode import image_from_pil
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.memory.values import value_fields
from openvlharness.tools.base import Toolbox
from openvlharness.trajectory.events import ToolCall, ToolReturned, events_of_type
from tests.support.http import serve_http
from tests.support.workers import depth_worker, extrinsics_matrix, pose_worker

TOOLS = {
    "Depth_Estimation_Tool": ("depth", "depth_estimation"),
    "Camera_Trajectory_Tool": ("camera_pose", "camera_trajectory"),
}


def solid_image(shade, size=(100, 60)):
    return image_from_pil(PIL.new("RGB", size, (shade, 0, 0)), "view", PixelCache())


@pytest.fixture
def call_tool(runtime):
    """Calls a tool, and gives its record, its binding as code sees it, and its picture."""
    from openvlharness.builders.context import BuildContext
    from openvlharness.builders.models import ConfiguredModels
    from openvlharness.builders.tools import build_tools
    from openvlharness.config.load import load_config

    def call(name, respond, images, **arguments):
        context, (key, backend) = Context(), TOOLS[name]
        context.memory.images.add_inputs(images)
        with serve_http(respond) as url:
            config = load_config(
                {
                    "capabilities": {"tools": {key: {"backend": backend}}},
                    "services": {"tools": {backend: {"server_url": url}}},
                    "cache": {"mode": "off"},
                }
            )
            tools, _ = build_tools(
                BuildContext(config, runtime, ConfiguredModels(config, runtime), {})
            )
            runtime.run(Toolbox(tools).run([ToolCall("1", name, arguments)], context))
        [result] = events_of_type(context.trajectory, ToolReturned)
        if result.error:
            return result, None, None
        [binding], [drawn] = context.memory.values, result.images.values()
        seen = {
            key: f.value for key, f in value_fields(binding.value, context.memory.images).items()
        }
        return result, seen, context.trajectory.images[drawn].pixels()

    return call


@pytest.fixture
def trace(call_tool):
    def call(*poses, **options):
        views = [solid_image(shade) for shade in range(len(poses))]
        ids = [f"input_image_{number + 1}" for number in range(len(poses))]
        return call_tool(
            "Camera_Trajectory_Tool", pose_worker(poses, **options), views, image_ids=ids
        )

    return call


def test_a_box_in_the_source_image_reads_its_true_depth(call_tool, shared_data):
    folder = shared_data / "multiview" / "motorcycle"
    true = np.asarray(PIL.open(folder / "depth_mm.png")) / 1000
    photo = image_from_pil(PIL.open(folder / "left.jpg"), "left", PixelCache())
    result, seen, _ = call_tool(
        "Depth_Estimation_Tool", depth_worker(true), [photo], image_id="image_1"
    )
    assert (result.data["units"], result.data["size"]) == ("meters", [500, 741])
    for x, y in np.ndindex(7, 5):
        box = np.s_[y * 100 : y * 100 + 100, x * 105 : x * 105 + 105]
        assert np.median(seen["depth_meters"][box]) == pytest.approx(np.median(true[box]), rel=0.02)


@pytest.mark.parametrize(
    ("colormap", "ends"),
    [("inferno", [(0, 0, 4), (252, 255, 164)]), ("grayscale", [(0, 0, 0), (255, 255, 255)])],
)
def test_near_is_dark(call_tool, colormap, ends):
    worker, arguments = depth_worker(np.array([[1.0, 5.0]])), {"image_id": "image_1"}
    result, seen, map_ = call_tool(
        "Depth_Estimation_Tool", worker, [solid_image(0)], colormap=colormap, **arguments
    )
    assert [map_.getpixel((x, 30)) for x in (0, 99)] == ends
    assert (result.summary, seen["colormap"]) == ("from 1.0 to 5.0 m", colormap)
    assert (seen["depth_meters"].dtype, seen["size"]) == (np.float32, [60, 100])


def test_relative_depth_is_never_called_metres(call_tool):
    worker = depth_worker(np.array([[1.0, 5.0]]), "depth-anything/DA3-SMALL")
    result, seen, _ = call_tool(
        "Depth_Estimation_Tool", worker, [solid_image(0)], image_id="image_1"
    )
    reply = encode_depth_reply(DepthMap(solid_image(0), seen["depth_relative"], "relative"))
    said = f"{result} {list(seen)} {list(reply)}"
    assert "meter" not in said
    assert "metre" not in said
    assert decode_depth(reply, solid_image(0)).units == "relative"


def test_unknown_depth_stays_unknown_and_does_not_bleed():
    depth = resize_depth(np.array([[4, 0, np.nan, 4, np.inf]], np.float32), (50, 3))
    assert set(depth.round(4).ravel().tolist()) == {0, 4}
    assert not depth[:, 12:28].any()


def test_movement_is_relative_to_the_first_camera_whatever_the_world(trace):
    world = np.vstack([extrinsics_matrix([5, -2, 7], yaw=130, pitch=25), [0, 0, 0, 1]])
    result, seen, plot = trace(
        extrinsics_matrix([0, 0, 0]) @ world, extrinsics_matrix([1.5, -0.2, 0.9], -30, 4.2) @ world
    )
    [_, second] = seen["cameras"]
    assert second["camera_center_delta"] == pytest.approx([1.5, -0.2, 0.9], abs=1e-5)
    assert second["movement_summary"] == (
        "salient: right (+1.50); all: right (+1.50), up (-0.20), forward (+0.90)"
    )
    assert second["rotation_summary"] == (
        "salient: left (yaw -30.0°); all: left (yaw -30.0°), down (pitch +4.2°)"
    )
    assert result.summary == (
        "the camera moved 1.50 m right and 0.90 m forward, and turned 30° to the left and 4° down"
    )
    assert (seen["extrinsics"].shape, seen["intrinsics"].dtype) == ((2, 3, 4), np.float32)
    assert result.data["extrinsics"] == {
        "binding": "camera_trajectory_result",
        "field": "extrinsics",
    }

    red, _, blue = np.asarray(plot, int).transpose(2, 0, 1)
    star, dot = (np.argwhere(mask).mean(axis=0) for mask in (red > blue + 99, blue > red + 99))
    assert plot.size == (576, 576)
    assert np.sign(dot - star).tolist() == [-1, 1]  # up the page, and to the right


@pytest.mark.parametrize("length", [0.01, 100])
def test_an_unknown_scale_does_not_change_the_description(trace, length):
    result, seen, _ = trace(
        extrinsics_matrix([0, 0, 0]), extrinsics_matrix([-length, 0, length / 10]), model="DA3-BASE"
    )
    assert seen["cameras"][1]["movement_summary"].startswith("salient: left (-1.00);")
    assert result.summary == "the camera moved left, and hardly turned"
    assert "scale is unknown" in result.text
    assert "metres" not in result.text


def test_views_that_were_not_registered_are_named(trace):
    result, seen, _ = trace(
        None, extrinsics_matrix([0, 0, 0]), extrinsics_matrix([0, 0, 0], yaw=20)
    )
    assert (seen["reference_image_id"], len(seen["cameras"])) == ("input_image_2", 2)
    assert seen["unregistered_image_ids"] == ["input_image_1"]
    assert np.isnan(seen["extrinsics"][0]).all()
    assert "nothing is known of their cameras: input_image_1." in result.text
    assert "stayed in place, and turned 20° to the right" in result.summary

    result, *_ = trace(None, extrinsics_matrix([0, 0, 0]))
    assert result.error.code == "views_not_registered"
    assert trace(extrinsics_matrix([0, 0, 0]))[0].error.code == "invalid_tool_arguments"


@pytest.mark.parametrize("count", [2, 3])
def test_two_views_are_said_to_be_approximate(trace, count):
    result, *_ = trace(*(extrinsics_matrix([step, 0, 0]) for step in range(count)))
    assert ("approximate" in result.text) == (count == 2)
