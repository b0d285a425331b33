"""Our DETR forward pass, compared with that of transformers on the real weights."""

import asyncio
import json

import numpy as np
import pytest

from openvlharness.backends.detection import detr
from openvlharness.backends.pretrained import to_imagenet_tensor
from openvlharness.hub import models
from openvlharness.media.geometry import scale_size

pytestmark = pytest.mark.weights
NAME = "facebook/detr-resnet-50"


def load_reference_detr(folder):
    """Load DETR in transformers, with its ResNet in place of timm's, which needs torchvision."""
    models.quiet_transformers()
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    names = {
        r"model\.conv1\.": "model.embedder.embedder.convolution.",
        r"model\.bn1\.": "model.embedder.embedder.normalization.",
        r"\.downsample\.0\.": ".shortcut.convolution.",
        r"\.downsample\.1\.": ".shortcut.normalization.",
        **{rf"model\.layer{n + 1}\.": f"model.encoder.stages.{n}.layers." for n in range(4)},
        **{rf"\.conv{n + 1}\.": f".layer.{n}.convolution." for n in range(3)},
        **{rf"\.bn{n + 1}\.": f".layer.{n}.normalization." for n in range(3)},
    }
    settings = json.loads((folder / "config.json").read_text())
    config = DetrConfig(
        backbone_config=ResNetConfig(out_features=["stage4"]),
        **{key: value for key, value in settings.items() if "backbone" not in key},
    )
    return DetrForObjectDetection.from_pretrained(folder, config=config, key_mapping=names).eval()


async def test_every_query_matches_transformers(coffee, context):
    import torch
    from safetensors.torch import load_file

    from openvlharness.backends.detection.detr_network import DetrNetwork

    folder = await models.fetch_model(NAME, context)
    pixels = to_imagenet_tensor(coffee.pixels(), scale_size(coffee.size, 0.55))
    ours = DetrNetwork(load_file(folder / "model.safetensors"), 8, "cpu", torch.float32)
    classes, boxes = ours(pixels)
    with torch.inference_mode():
        theirs = load_reference_detr(folder)(pixels)
    assert torch.allclose(classes, theirs.logits.softmax(-1), atol=1e-3)
    assert torch.allclose(boxes, theirs.pred_boxes, atol=1e-3)


async def test_images_of_one_size_go_as_a_batch(
    weights, coffee, context, enable_batching, monkeypatch
):
    monkeypatch.setattr(detr, "SHORT_SIDE", 300)
    detector, sizes = detr.DetrDetector(weights), enable_batching()
    await detector.detect(coffee.crop((0, 0, 9, 9)), "cup", context)  # loads it
    regions = (0, 0, 500, 400), (100, 0, 600, 400), (0, 0, 600, 390)
    found = await asyncio.gather(
        *(detector.detect(coffee.crop(r), "cup", context) for r in regions)
    )
    assert sizes == [1, 2, 1]
    assert np.allclose([each.boxes[0, 0] for each in found], [172, 72, 172], atol=8)
