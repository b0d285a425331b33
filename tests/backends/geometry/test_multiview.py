"""Multi-view reconstruction against mocks of three packages whose weights cannot run here."""

import numpy as np
import pytest
from PIL import Image as PIL

from openvlharness.backends.geometry.multiview import MultiViewReconstructor
from openvlharness.backends.remote import workers as sending
from openvlharness.base.errors import ConfigError, ToolError, UnavailableError
from openvlharness.builders.spatial import RECONSTRUCTION_ENGINES, build_spatial_backends
from openvlharness.media.scene import pinhole_matrix
from openvlharness.services.worker import build_worker, create_worker_app
from tests.support import reconstructors
from tests.support.build_context import make_build_context
from tests.support.routers import serve_app

each_engine = pytest.mark.parametrize(
    "engine", RECONSTRUCTION_ENGINES.values(), ids=RECONSTRUCTION_ENGINES
)


@pytest.fixture
def checkpoint(monkeypatch, tmp_path):
    return reconstructors.install_mock_packages(monkeypatch, tmp_path)


def depth_ramp(width, height):
    """Depth grows to the right and downwards, and the top tenth is sky."""
    rows, columns = np.indices((height, width))
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[..., 0] = 120 * columns / width + 80 * rows / height
    pixels[: height // 10] = (0, 0, 255)
    return PIL.fromarray(pixels)


@each_engine
async def test_views_of_any_shape_come_back_whole(engine, checkpoint, weights, image_of, context):
    images = [image_of(depth_ramp(*size)) for size in ((640, 480), (180, 320), (900, 300))]
    scene = await MultiViewReconstructor(weights, engine, checkpoint, device="cpu").reconstruct(
        images, context
    )
    assert (scene.units, scene.metric_scale, scene.model) == ("meters", 2.5, checkpoint)
    for number, view in enumerate(scene.views):
        (width, height), sky = view.image.size, view.image.height // 10
        truth = 1 + np.asarray(view.image.pixels())[..., 0] / 100
        ground = np.s_[sky + 8 :]
        assert np.abs(view.depth() - truth)[ground].max() < 0.03
        assert view.confidence()[ground].mean() == pytest.approx(0.75, abs=0.005)
        assert not view.confidence()[: sky - 4].any()
        assert view.pose == pytest.approx(reconstructors.camera_of(number), abs=1e-5)
        assert view.intrinsics[:2, 2] == pytest.approx([width / 2 - 0.5, height / 2 - 0.5], abs=1.1)
        assert view.intrinsics[0, 0] == pytest.approx(view.intrinsics[1, 1], rel=0.04)
    assert scene.first_view.intrinsics[0, 0] == pytest.approx(640, rel=0.001)


@each_engine
def test_through_a_worker_with_shrunk_views(
    engine, checkpoint, runtime, image_of, context, monkeypatch
):
    monkeypatch.setattr(sending, "MAX_UPLOAD_BYTES", 1)
    images, lens = (
        [image_of(depth_ramp(1200, 800)), image_of(depth_ramp(120, 80))],
        pinhole_matrix(900, 910, 610, 390),
    )
    worker = build_worker(engine.worker, {"model": checkpoint, "device": "cpu"}, runtime)
    runtime.run(worker.warm_up(context))
    with serve_app(runtime, create_worker_app(worker)) as url:
        entry = {"reconstruct": {"server_url": url}}
        client = build_spatial_backends(
            make_build_context({"services": {"tools": entry}}, runtime)
        ).reconstructor
        scene = runtime.run(client.reconstruct(images, context, [lens, None]))
    assert (scene.units, scene.metric_scale, scene.first_view.depth().shape) == (
        "meters",
        2.5,
        (800, 1200),
    )
    assert scene.views[1].intrinsics[0, 0] == pytest.approx(120, rel=0.001)
    if engine.worker == "depth-anything-3":
        assert scene.first_view.intrinsics[0, 0] == pytest.approx(1200)
        assert "those that were given are not used" in scene.caveats[0]
    else:
        assert scene.first_view.intrinsics == pytest.approx(lens, abs=0.01)


@pytest.mark.parametrize("name", RECONSTRUCTION_ENGINES)
def test_a_missing_package_is_named_before_any_question(name, runtime):
    parts = make_build_context({"services": {"tools": {"reconstruct": {"engine": name}}}}, runtime)
    with pytest.raises(
        ConfigError, match=f"ovl serve worker {RECONSTRUCTION_ENGINES[name].worker}"
    ):
        build_spatial_backends(parts)


async def test_local_files_only(checkpoint, weights, coffee, context, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    network = MultiViewReconstructor(
        weights, RECONSTRUCTION_ENGINES["pi3"], "some/model", device="cpu", local_files_only=True
    )
    with pytest.raises(UnavailableError, match="some/model is not on this machine"):
        await network.reconstruct([coffee], context)
    home = tmp_path / "models--some--model"
    for file in ("refs/main", "snapshots/c1/config.json", "snapshots/c1/model.safetensors"):
        (home / file).parent.mkdir(parents=True, exist_ok=True)
        (home / file).write_text("c1")
    assert (await network.reconstruct([coffee], context)).model == "some/model"


async def test_running_out_of_memory_asks_for_fewer_views(
    checkpoint, weights, coffee, context, monkeypatch
):
    def full(*_, **__):
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(reconstructors.Pi3X, "__call__", full)
    with pytest.raises(ToolError, match="use fewer views"):
        await MultiViewReconstructor(
            weights, RECONSTRUCTION_ENGINES["pi3"], checkpoint, device="cpu"
        ).reconstruct([coffee], context)
