import asyncio
import json

import numpy as np
import pytest
from PIL import Image as PIL

from openvlharness.backends.detection import detr
from openvlharness.backends.detection.detr import DetrDetector, coco_class_names
from openvlharness.backends.protocols import UnknownPhraseError
from openvlharness.base.errors import UnavailableError
from openvlharness.hub import models
from openvlharness.media.geometry import as_boxes, iou

LEFT, NEARLY_LEFT, RIGHT = (10, 10, 110, 110), (12, 12, 110, 110), (200, 10, 300, 110)


@pytest.fixture
def scripted_detector(weights, tmp_path, monkeypatch):
    """A detector whose network reports the given (class, probability, box) queries."""

    def make(*queries, **options):
        probabilities = np.zeros((len(queries), 80), np.float32)
        for row, (name, probability, _) in enumerate(queries):
            probabilities[row, coco_class_names().index(name)] = probability
        seen = detr._DetrPredictions(as_boxes([box for *_, box in queries]), probabilities)

        class Network:
            def __init__(self, folder, device):
                pass

            def predict(self, images):
                return [seen for _ in images]

        monkeypatch.setattr(detr, "_DetrRunner", Network)
        (tmp_path / "config.json").touch()
        (tmp_path / "model.safetensors").touch()
        return DetrDetector(weights, str(tmp_path), device="cpu", **options)

    return make


async def test_confident_boxes_count_once_each(scripted_detector, coffee, context):
    detector = scripted_detector(
        ("cup", 0.92, NEARLY_LEFT),
        ("cup", 0.99, LEFT),
        ("cup", 0.95, RIGHT),
        ("cup", 0.85, (400, 10, 500, 110)),
    )
    found = await detector.detect(coffee, "mugs", context)
    assert found.boxes.tolist() == [list(LEFT), list(RIGHT)]
    assert (found.labels, found.query, found.best_guess) == (("cup", "cup"), "mugs", None)


@pytest.mark.parametrize(
    ("best", "threshold", "count"), [(0.8, None, 1), (0.6, None, 0), (0.8, 0.85, 0)]
)
async def test_with_none_confident_the_best_is_a_guess(
    scripted_detector, coffee, context, best, threshold, count
):
    detector = scripted_detector(
        ("cup", best - 0.05, LEFT), ("cup", best, RIGHT), threshold=threshold
    )
    found = await detector.detect(coffee, "cup", context)
    assert found.boxes.tolist() == [list(RIGHT)] * count
    assert found.best_guess.boxes.tolist() == [list(RIGHT)]


@pytest.mark.parametrize(
    ("other", "score", "count"),
    [
        ((102, 20, 198, 150), 0.92, 1),  # the upper half again
        ((98, 18, 202, 395), 0.92, 1),  # the same with what is below it
        ((130, 150, 190, 260), 0.92, 2),  # a child in front
        ((100, 150, 160, 260), 0.92, 2),  # a child in front, at one side
        ((102, 20, 198, 150), 0.98, 2),  # the detector is sure that it is another
    ],
)
async def test_a_nested_box_is_a_duplicate_only_if_it_shares_three_edges(
    scripted_detector, coffee, context, other, score, count
):
    detector = scripted_detector(("person", 0.99, (100, 20, 200, 260)), ("person", score, other))
    assert len(await detector.detect(coffee, "people", context)) == count


@pytest.mark.parametrize(
    ("queries", "is_reliable"),
    [
        ([(0.99, LEFT), (0.85, NEARLY_LEFT), (0.4, RIGHT)], True),
        ([(0.99, LEFT), (0.85, RIGHT)], False),
        ([(0.99, LEFT), (0.92, RIGHT)], False),
        ([(0.99, (x, 0, x + 40, 90)) for x in range(0, 400, 50)], False),
        ([(0.1, LEFT)], True),
        ([(0.5, LEFT)], False),
    ],
)
async def test_a_count_near_the_threshold_is_unreliable(
    scripted_detector, coffee, context, queries, is_reliable
):
    detector = scripted_detector(*(("cup", *query) for query in queries))
    assert (not (await detector.detect(coffee, "cups", context)).unreliable) == is_reliable


async def test_a_threshold_replaces_the_rule(scripted_detector, coffee, context):
    detector = scripted_detector(("cup", 0.6, LEFT), ("cup", 0.55, RIGHT), threshold=0.5)
    assert len(await detector.detect(coffee, "cup", context)) == 2


async def test_one_box_is_one_vehicle_but_may_be_two_things(scripted_detector, coffee, context):
    detector = scripted_detector(
        ("car", 0.95, LEFT), ("truck", 0.93, NEARLY_LEFT), ("person", 0.91, LEFT)
    )
    assert (await detector.detect(coffee, "vehicles", context)).labels == ("car",)
    assert (await detector.detect(coffee, "cars and people", context)).labels == ("car", "person")


async def test_finding_no_member_of_a_group_is_not_absence(scripted_detector, coffee, context):
    detector = scripted_detector(("apple", 0.99, LEFT))
    assert (await detector.detect(coffee, "fruit", context)).unchecked == "other kinds of fruit"
    assert len(await detector.detect(coffee, "puppies", context)) == 0
    with pytest.raises(UnknownPhraseError, match="animals"):
        await detector.detect(coffee, "animals", context)


async def test_an_unknown_phrase_needs_no_weights(weights, coffee, context, monkeypatch):
    monkeypatch.setattr(models, "fetch_model", lambda *_: pytest.fail("it fetched weights"))
    detector = DetrDetector(weights)
    with pytest.raises(UnknownPhraseError, match="coins"):
        await detector.detect(coffee, "coins", context)
    known = [
        detector.covers_phrase(phrase) for phrase in ("the cups", "red cups", "animals", "coins")
    ]
    assert known == [True, False, False, False]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "bert"}, "not DETR"),
        ({"model_type": "detr", "dilation": True}, "backbone"),
        ({"model_type": "detr", "id2label": {"0": "table"}}, "COCO"),
        ({"model_type": "detr", "id2label": dict(enumerate(coco_class_names()))}, "header"),
    ],
)
async def test_a_wrong_or_damaged_checkpoint_gets_one_line(
    weights, coffee, context, tmp_path, config, cause
):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").write_bytes(b"cut off")
    with pytest.raises(UnavailableError, match=rf"^cannot load {tmp_path}: .*{cause}.*$"):
        await DetrDetector(weights, str(tmp_path)).detect(coffee, "cup", context)


@pytest.mark.weights
async def test_one_pass_over_the_coffee_serves_every_phrase(weights, coffee, context, monkeypatch):
    passes, forward = [], detr._DetrRunner._forward
    monkeypatch.setattr(detr._DetrRunner, "_forward", lambda *a: passes.append(1) or forward(*a))
    image = coffee.crop((0, 0, *coffee.size))  # an id that no other test has shown it
    cups, spoons, forks, both = await asyncio.gather(
        *(
            DetrDetector(weights).detect(image, phrase, context)
            for phrase in ("red cups", "spoon", "forks", "cups and spoons")
        )
    )
    assert len(passes) == 1
    assert (len(cups), len(spoons), len(forks), len(both)) == (1, 1, 0, 2)
    assert iou(cups.boxes, as_boxes([172, 18, 411, 287])) > 0.9
    assert iou(spoons.boxes, as_boxes([325, 65, 426, 328])) > 0.9
    assert (cups.unchecked, cups.model) == ("red", "facebook/detr-resnet-50")
    assert forks.best_guess.scores[0] < 0.1


@pytest.mark.weights
@pytest.mark.parametrize("size", [(1, 5000), (5000, 1), (30, 1333)])
async def test_a_very_thin_image_has_no_detections(weights, image_of, context, size):
    assert (
        len(await DetrDetector(weights).detect(image_of(PIL.new("RGB", size)), "cat", context)) == 0
    )
