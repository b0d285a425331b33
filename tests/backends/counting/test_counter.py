import itertools

import numpy as np
import pytest

from openvlharness.backends.counting import counter as counting
from openvlharness.backends.counting import grouping
from openvlharness.backends.counting.counter import SimilarityCounter
from openvlharness.backends.counting.proposals import MaskProposer
from openvlharness.backends.detection.sam import SamNetwork, SamSegmenter
from openvlharness.backends.embedding import PatchFeatures
from openvlharness.media.geometry import as_boxes, iou
from tests.support.images import as_image
from tests.support.trays import PILLS, draw_tray


@pytest.mark.weights
async def test_a_tray_is_counted_by_example_and_by_itself_after_one_encoding(
    weights, context, monkeypatch
):
    passes, encode = [], SamNetwork.encode_reduced
    monkeypatch.setattr(SamNetwork, "encode_reduced", lambda *a: passes.append(1) or encode(*a))
    counter, tray = SimilarityCounter(weights, SamSegmenter(weights)), as_image(draw_tray())
    for examples in ([PILLS[0]], [PILLS[3], PILLS[3], PILLS[1]], []):
        found = await counter.count(tray, examples, context)
        assert (len(found), found.unreliable) == (len(PILLS), "")
        assert iou(as_boxes(PILLS), found.boxes).max(axis=1).min() > 0.8
        assert [mask.area for mask in found.masks] == pytest.approx([1590] * 5, rel=0.15)
    assert len(passes) == 1


@pytest.mark.weights
async def test_an_ordinary_scene_is_ruled_out_before_sam_runs(weights, context, monkeypatch):
    from PIL import Image as PIL

    from tests.conftest import ROOT

    monkeypatch.setattr(SamNetwork, "encode_reduced", lambda *_: pytest.fail("SAM ran"))
    collage = PIL.new("RGB", (448, 448))
    files = sorted(p for p in (ROOT / "examples").rglob("*") if p.suffix in (".png", ".jpg"))
    for path, corner in zip(itertools.cycle(files), itertools.product((0, 149, 298), repeat=2)):
        collage.paste(PIL.open(path).convert("RGB").resize((150, 150)), corner)
    counter = SimilarityCounter(weights, SamSegmenter(weights))
    found = await counter.count(as_image(collage), [], context)
    assert (len(found), found.unreliable) == (0, "the scene is cluttered")


def ideal_proposer(features):
    """A proposer over a row of squares with these features, whose SAM outlines them exactly."""
    labels, tokens = np.zeros((40, 200), int), np.zeros((40, 200, 3), np.float32)
    tokens[..., 2] = 1
    for number, feature in enumerate(features, 1):
        square = np.s_[15:25, 20 * number : 20 * number + 10]
        labels[square], tokens[square] = number, feature

    def decode(prompts):
        centers = prompts.reshape(len(prompts), -1, 2).mean(axis=1).astype(int)
        logits = [np.where(labels == labels[y, x], 5, -5) for x, y in centers]
        return np.stack([logits] * 3, 1).astype(np.float32), np.full((len(prompts), 3), 0.95)

    patches = PatchFeatures(tokens, np.where(labels, 5, 0.5).astype(np.float32))
    return MaskProposer(patches, labels.shape, decode, np.zeros(3, np.float32))


@pytest.mark.parametrize(
    ("last", "count", "is_sure"),
    [((1, 0, 0), 4, True), ((0, 1, 0), 3, True), ((0.48, 0.877, 0), 3, False)],
    ids=["the same kind", "another kind", "nearly the same kind"],
)
def test_only_look_alikes_count_and_a_near_miss_is_a_doubt(last, count, is_sure):
    proposer = ideal_proposer([(1, 0, 0)] * 3 + [last])
    examples = [proposer.add_example((20, 15, 30, 25))]
    group = grouping.find_similar(proposer, grouping.ObjectPrototype.of(examples), 1, examples)
    assert (len(group.members), not group.doubt, group.complete) == (count, is_sure, True)


def test_the_commonest_salient_kind_is_the_example():
    proposer = ideal_proposer([(0, 1, 0), *[(1, 0, 0)] * 3])
    assert grouping.find_salient_example(proposer).feature.argmax() == 0


@pytest.mark.parametrize("size", [(4000, 3000), (900, 900), (6000, 400), (300, 5000)])
def test_every_object_of_the_examples_size_is_whole_in_some_tile(size):
    tiles = as_boxes(counting._tile_regions(size, as_boxes((5, 5, 35, 25))))
    assert 4 <= len(tiles) <= 12
    assert len({(x2 - x1, y2 - y1) for x1, y1, x2, y2 in tiles}) == 1
    corners = np.random.default_rng(0).uniform(0, np.subtract(size, 30), (2000, 1, 2))
    inside = ((tiles[:, :2] <= corners) & (corners + 30 <= tiles[:, 2:])).all(axis=2)
    assert inside.any(axis=1).all()
