import numpy as np
import pytest
from PIL import Image as PIL
from PIL import ImageDraw

from openvlharness.backends.detection import sam
from openvlharness.backends.detection.sam import SamSegmenter
from openvlharness.hub import models
from openvlharness.media.detections import Detections
from openvlharness.media.video import ObjectPrompt


def make_detections(image, boxes):
    return Detections(image, "disc", boxes, [1.0] * len(boxes), ("disc",) * len(boxes))


async def test_no_boxes_need_no_weights(weights, coffee, context, monkeypatch):
    monkeypatch.setattr(models, "fetch_model", lambda *_: pytest.fail("it fetched weights"))
    assert (await SamSegmenter(weights).segment(make_detections(coffee, []), context)).masks == ()


@pytest.mark.weights
async def test_masks_follow_the_shapes_after_one_encoding(weights, image_of, context, monkeypatch):
    passes, encode = [], sam.SamNetwork._encode
    monkeypatch.setattr(sam.SamNetwork, "_encode", lambda *a: passes.append(1) or encode(*a))
    discs = [(x, y, x + 400, y + 300) for y in (100, 900) for x in range(100, 2900, 580)]
    pixels = PIL.new("RGB", (3001, 1501), "white")
    for disc in discs:
        ImageDraw.Draw(pixels).ellipse(disc, "firebrick")
    image = image_of(pixels)

    found = await SamSegmenter(weights).segment(make_detections(image, discs), context)
    assert len(found.masks) == len(discs) > sam.BOX_BATCH_SIZE
    for disc, mask in zip(discs, found.masks, strict=True):
        truth = PIL.new("1", image.size)
        ImageDraw.Draw(truth).ellipse(disc, 1)
        truth, array = np.asarray(truth), mask.array()
        assert (truth & array).sum() / (truth | array).sum() > 0.9  # the box itself scores 0.79

    corners = [(0, 0, 0, 0), (3001, 1501, 3001, 1501), (0, 0, 3001, 1501)]
    odd = await SamSegmenter(weights).segment(make_detections(image, corners), context)
    assert {(mask.width, mask.height) for mask in odd.masks} == {image.size}
    assert len(passes) == 1

    def centre(disc):
        return disc[0] + 200, disc[1] + 150

    seeds = [
        ObjectPrompt("click", 0, None, points=(centre(discs[0]),), point_labels=(1,)),
        ObjectPrompt(
            "clicks", 0, None, points=(centre(discs[6]), centre(discs[7])), point_labels=(1, 0)
        ),
        ObjectPrompt("box", 0, discs[9]),
    ]
    pointed = await SamSegmenter(weights).outline(image, seeds, context)
    assert pointed.labels == ("click", "clicks", "box")
    assert pointed.boxes == pytest.approx(np.array(discs)[[0, 6, 9]], abs=15)
    assert len(passes) == 1
