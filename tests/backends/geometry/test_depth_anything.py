"""V2 is the library's own model with tiny random weights. Version 3's package is a mock."""

import asyncio
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from PIL import Image as PIL

from openvlharness.backends.geometry.depth_anything import DepthAnything
from openvlharness.backends.geometry.multiview import DepthAnything3
from openvlharness.base.errors import ConfigError, UnavailableError
from openvlharness.hub import models
from tests.support.workers import extrinsics_matrix, round_to_patches


def tiny_v2(folder, kind):
    models.quiet_transformers()
    import torch
    import transformers as library

    config = library.DepthAnythingConfig(
        backbone_config=library.Dinov2Config(
            hidden_size=32,
            num_hidden_layers=4,
            num_attention_heads=2,
            out_indices=[1, 2, 3, 4],
            reshape_hidden_states=False,
        ),
        reassemble_hidden_size=32,
        neck_hidden_sizes=[8] * 4,
        fusion_hidden_size=8,
        head_hidden_size=8,
        depth_estimation_type=kind,
        max_depth=20,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    model = library.DepthAnythingForDepthEstimation(config).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(("kind", "units"), [("metric", "meters"), ("relative", "relative")])
async def test_v2_agrees_with_the_library(
    tmp_path, weights, coffee, image_of, context, kind, units
):
    model = tiny_v2(tmp_path, kind)
    photo = coffee.crop((0, 0, 500, 400), 2)  # the library treats one under 518 pixels otherwise
    import torch
    from transformers import DPTImageProcessorPil

    processor = DPTImageProcessorPil(
        size={"height": 518, "width": 518},
        keep_aspect_ratio=True,
        ensure_multiple_of=14,
        image_mean=[0.485, 0.456, 0.406],
        image_std=[0.229, 0.224, 0.225],
    )
    with torch.inference_mode():
        theirs = model(**processor(photo.pixels(), return_tensors="pt")).predicted_depth[0].numpy()
    theirs = np.asarray(PIL.fromarray(theirs).resize(photo.size, PIL.Resampling.BILINEAR))

    estimator = DepthAnything(weights, str(tmp_path))
    depth = await estimator.estimate(photo, context)
    assert (depth.units, depth.depth.min() > 0) == (units, True)
    if kind == "metric":
        assert np.abs(depth.depth - theirs).max() < np.ptp(theirs) / 100
    else:  # the library's is inverse depth
        assert np.corrcoef(depth.depth.ravel(), theirs.ravel())[0, 1] < -0.999
    sliver = image_of(PIL.new("RGB", (4000, 1)))
    assert (await estimator.estimate(sliver, context)).depth.shape == (1, 4000)


async def test_unavailable_weights_are_an_outage(weights, coffee, context, monkeypatch):
    async def refuse(name, _):
        raise UnavailableError(f"cannot download {name}")

    monkeypatch.setattr(models, "fetch_model", refuse)
    with pytest.raises(UnavailableError, match=r"no depth model.*V2-Metric-Indoor-Small"):
        await DepthAnything(weights, device="cpu").estimate(coffee, context)


@pytest.fixture
def da3(tmp_path, weights, monkeypatch):
    """A mock of Depth Anything 3, with centred cameras whose focal length is the long side."""

    def install(*, metric, posed=True):
        class Model:
            @classmethod
            def from_pretrained(cls, name):
                assert name == str(tmp_path)
                return cls()

            def to(self, device):
                return self

            def eval(self):
                return self

            def inference(self, image, process_res=504, ref_view_strategy="saddle_balanced"):
                assert all(isinstance(view, PIL.Image) for view in image)
                sizes = [
                    round_to_patches(np.multiply(v.size, process_res / max(v.size))) for v in image
                ]
                w, h = np.min(sizes, axis=0)
                lens = [[process_res, 0, w / 2], [0, process_res, h / 2], [0, 0, 1]]
                poses = [
                    [*extrinsics_matrix([2 * n, 0, 0]), [0, 0, 0, 1]] for n in range(len(image))
                ]
                return SimpleNamespace(
                    depth=np.full((len(image), h, w), 3, np.float32),
                    is_metric=int(metric),
                    extrinsics=np.array(poses, np.float32) if posed else None,
                    intrinsics=np.array([lens] * len(image), np.float32) if posed else None,
                )

        for name in ("depth_anything_3", "depth_anything_3.api"):
            module = ModuleType(name)
            module.__spec__ = ModuleSpec(name, None)
            monkeypatch.setitem(sys.modules, name, module)
        module.DepthAnything3 = Model
        for file in ("config.json", "model.safetensors"):
            (tmp_path / file).touch()
        return DepthAnything3(weights, str(tmp_path), device="cpu")

    return install


async def test_da3_maps_back_to_each_source_image(da3, coffee, context):
    backend, square = da3(metric=True), coffee.crop((0, 0, 300, 300))
    depth = await backend.estimate(coffee, context)
    assert (depth.units, depth.depth.shape) == ("meters", (400, 600))
    assert depth.intrinsics[:2, 2] == pytest.approx([300, 200])
    cameras = await backend.locate([coffee, square], context)
    assert (cameras.units, cameras.views[1].offset) == ("meters", (2, 0, 0))
    assert cameras.intrinsics[:, :2, 2] == pytest.approx(np.array([[300, 200], [150, 150]]))
    assert cameras.intrinsics[:, 0, 0] == pytest.approx([600, 300], rel=0.01)


async def test_da3_checkpoints_without_metres_or_poses(da3, coffee, context):
    backend = da3(metric=False, posed=False)
    assert (await backend.estimate(coffee, context)).units == "relative"
    with pytest.raises(UnavailableError, match="gives no camera poses"):
        await backend.locate([coffee, coffee], context)


async def test_da3_says_how_to_install_it(weights, coffee, context):
    with pytest.raises(ConfigError, match="ovl serve worker depth-anything-3"):
        await DepthAnything3(weights).estimate(coffee, context)


async def test_a_batch_gives_what_single_calls_give(
    tmp_path, weights, coffee, context, enable_batching
):
    tiny_v2(tmp_path, "metric")
    estimator = DepthAnything(weights, str(tmp_path))
    strips = [coffee.crop((0, top, 600, top + 100)) for top in (0, 200)]
    alone = [await estimator.estimate(strip, context) for strip in strips]
    sizes = enable_batching()
    together = await asyncio.gather(*(estimator.estimate(strip, context) for strip in strips))
    assert sizes == [2]
    for one, other in zip(alone, together, strict=True):
        assert np.allclose(one.depth, other.depth, atol=1e-3)
