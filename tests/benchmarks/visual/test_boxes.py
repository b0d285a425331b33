import csv
import json
import random
from dataclasses import replace

import pytest

from openvlharness.benchmarks.benchmark import Grade
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.visual.coco import (
    GroundTruthBox,
    PredictedBox,
    average_precisions,
    match_boxes,
)
from openvlharness.benchmarks.visual.detection import DetectionSample

FSCD, ODINW = "FSCD_147_bbox_val", "ODinW13_bbox_val_qwen3"
SIZE = {"image_width": "2000", "image_height": "1000"}
ONE = {"index": "val_1_1", "answer": "[[100, 100, 200, 200]]", **SIZE}
BOX = [200, 100, 200, 100]


def labelled_row(index="sea_life_val_1", classes=("Fish", "boat")):
    truth = [{"category_id": 1, "bbox_norm1k": [100, 100, 200, 200]}]
    listed = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    return {"index": index, "answer": json.dumps(truth), "dataset_classes": listed, **SIZE}


@pytest.mark.parametrize("seed", range(6))
def test_every_figure_equals_pycocotools(seed):
    coco = pytest.importorskip("pycocotools.coco")
    from pycocotools.cocoeval import COCOeval

    chance, notes, results, matches = random.Random(seed), [], [], []

    def box():  # on a coarse grid, so that overlaps and areas tie with each other and the limits
        return [16.0 * chance.randrange(low, high) for low, high in [(0, 4)] * 2 + [(1, 9)] * 2]

    for image in range(8):
        truths = [
            GroundTruthBox(chance.randrange(3), b := box(), b[2] * b[3], chance.random() < 0.1)
            for _ in range(chance.choice([0, 5, 30]))
        ]
        found = [
            PredictedBox(
                chance.choice([0, 0, 0, 1, 3]), box(), chance.choice([0.5, 1, chance.random()])
            )
            for _ in range(chance.choice([0, 10, 200]))
        ]
        matches += match_boxes(found, truths)
        for category, bbox, area, crowd in truths:
            note = {"category_id": category, "bbox": bbox, "area": area, "iscrowd": int(crowd)}
            notes.append(note | {"id": len(notes) + 1, "image_id": image})
        results += [
            {"image_id": image, "category_id": c, "bbox": b, "score": s} for c, b, s in found
        ]
    truth = coco.COCO()
    ids = {"images": [{"id": n} for n in range(8)], "categories": [{"id": n} for n in range(4)]}
    truth.dataset = {"info": {}, "annotations": notes, **ids}
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    expected = [None if value < 0 else 100 * value for value in evaluation.stats[:6]]
    assert list(average_precisions(matches).values()) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("reply", "boxes"),
    [
        ("[100, 100, 200, 200]", [BOX]),
        ("[[200, 200, 100, 100, 0.9], [5, 5, 5, 9]]", [BOX]),
        ('[{"bounding_box": [0.1, 0.1, 0.2, 0.2], "label": "other"}]', [BOX]),
        ("2 things: [100 100 200 200]", [BOX]),
        ("(100, 100) to (200, 200), and 7", [BOX]),
        ("[[200, 100, 400, 200], [0, 0, 1025, 2000]]", [BOX, [0, 0, 1025, 1000]]),
        ("[[-9, 0, 1024, 10]]", [[0, 0, 2000, 10]]),
        ("[[NaN, 1, 2, 3]]", []),
        ("[" * 5000, []),
    ],
    ids=range(9),
)
def test_boxes_of_one_class(reply, boxes):
    assert [
        found.box
        for found in DetectionSample.from_row(Row("val_1_1", ONE), False).parse_boxes(reply)
    ] == boxes


@pytest.mark.parametrize(
    ("reply", "classes"),
    [
        ("[{'bbox': X, 'name': 'FISH'}, {'bbox': X, 'class': 'rock'}, {'bbox': X}]", [1]),
        ('{"boat": [X, {"bbox_2d": X, "label": "fish"}, {"bbox_2d": X, "label": "?"}]}', [2, 1, 2]),
        ('{"found": [{"bbox_2d": [X, X], "category": "boat"}]}', [2, 2]),
        ("[X]", []),
        ("[" * 5000, []),
        # What the published reader misses:
        ('It\'s at X, so: [{"bbox_2d": X, "label": "boat"}]. Done [1].', [2]),
        ('```json\n[{"bbox_2d": X, "label": "fish"}, {"bbox_2d": [1, 2, 3', [1]),
        ('{"boat": [X, [300, 300, 400, 400], [1, 2', [2, 2]),
    ],
    ids=range(8),
)
def test_labelled_boxes(reply, classes):
    picture = DetectionSample.from_row(Row("sea_life_val_1", labelled_row()), True)
    found = picture.parse_boxes(reply.replace("X", "[100, 100, 200, 200]"))
    assert [each.category for each in found] == classes


async def test_an_empty_or_ungraded_answer_counts_as_misses(grade_reply, new_benchmark):
    right = await grade_reply(ODINW, labelled_row("a_val_1", ["fish"]), "[[100, 100, 200, 200]]")
    empty = await grade_reply(ODINW, labelled_row("a_val_2", ["fish"]), "")
    bare = await grade_reply(ODINW, labelled_row("b_val_1") | {"answer": "[]"}, "[]")
    assert [item.grade.proxy for item in (right, empty, bare)] == [1, 0, 1]
    for missed in (empty, replace(empty, grade=Grade(0))):
        scores = new_benchmark(ODINW).scorer.summarise([right, missed, bare])
        assert scores.score == pytest.approx(100 * 51 / 101)


async def test_ties_are_broken_by_image_id_not_file_order(grade_reply, new_benchmark):
    wrong = await grade_reply(FSCD, ONE | {"index": "val_10_1"}, "[[500, 500, 600, 600]]")
    right = await grade_reply(FSCD, ONE | {"index": "val_9_1"}, ONE["answer"])
    assert new_benchmark(FSCD).scorer.summarise([wrong, right]).score == pytest.approx(
        100 * 51 / 101
    )


async def test_recorded_detections_supply_scores_and_boxes(grade_reply, new_benchmark, monkeypatch):
    calls = [{"boxes_xyxy_pixels": [[200, 100, 400, 200]], "scores": [0.9]}, {"scores": None}]
    row = await grade_reply(
        FSCD, ONE, "[[500, 500, 600, 600], [100, 100, 200, 172]]", detections=calls
    )
    row = replace(row, grade=replace(row.grade, details=json.loads(json.dumps(row.grade.details))))
    scores = new_benchmark(FSCD).scorer.summarise([row])
    assert (scores.score, scores.metrics["AP_constant"]) == (100, 25)
    assert scores.metrics["sidecar"] == {"rows": 1, "hits": 1, "misses": 1}
    assert scores.metrics["counting"]["MAE"] == 1

    files = new_benchmark(FSCD).scorer.files([row], "m")
    assert json.loads(files["m_metrics.json"])["score_mode"] == "original"
    assert json.loads(files["m_metrics_constant.json"])["detection"]["AP50"] == 50
    (line,) = csv.DictReader(files["m_per_row_constant.csv"].decode().splitlines())
    assert list(line.values()) == ["val_1_1", "1", "2", "1", "1", "1", "0", "0.72"]

    monkeypatch.setenv("SCORE_MODE", "constant")
    assert (
        new_benchmark(FSCD).with_settings({"score_mode": None}).scorer.summarise([row]).score == 25
    )
    assert (
        new_benchmark(FSCD).with_settings({"score_mode": "original"}).scorer.summarise([row]).score
        == 100
    )


def test_answers_with_the_same_objects_vote_together(new_benchmark):
    reading = new_benchmark(FSCD).scorer.answer_format(Row("val_1_1", ONE))
    a, b, c = (reading.extract(f"[[100, 100, 200, {bottom}]]") for bottom in (200, 210, 900))
    assert (reading.same(a, b), reading.same(a, c), reading.same(a, a + b)) == (True, False, False)
