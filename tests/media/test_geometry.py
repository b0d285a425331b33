import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from openvlharness.context import Context
from openvlharness.media.detections import Detections, RleMask
from openvlharness.media.draw import draw_detections
from openvlharness.media.geometry import BoxFormat
from openvlharness.media.video import Video
from tests.support.images import (
    SquareFinder,
    SquareMasker,
    as_image,
    draw_red_blue_halves,
    draw_squares,
)


@pytest.mark.parametrize(
    ("convention", "written", "size", "pixels"),
    [
        (BoxFormat.XYXY, [100, 200, 500, 600], (2000, 1000), (200, 200, 1000, 600)),
        (BoxFormat.YXYX, [200, 100, 600, 500], (2000, 1000), (200, 200, 1000, 600)),
        (BoxFormat.XYXY, [100, 200, 500, 600], (800, 640), (80, 128, 400, 384)),
        (BoxFormat.XYXY, [0, 0, 1, 1], (2000, 1000), (0, 0, 2, 1)),
    ],
)
def test_box_format_is_not_guessed_from_values(convention, written, size, pixels):
    assert convention.to_pixels(written, size) == pixels
    assert convention.from_pixels(pixels, size) == written


async def test_detections_in_nested_crops_map_to_the_original():
    photo = as_image(draw_squares(red=[(620, 210, 660, 240)]))
    crop = photo.crop((500, 100, 900, 400), scale=2).crop((200, 200, 400, 320), scale=3)
    found = await SquareFinder().detect(crop, "red square", Context())
    mapped = (await SquareMasker().segment(found, Context())).to_original_image()
    assert mapped.image is photo
    assert mapped.boxes[0] == pytest.approx([620, 210, 660, 240], abs=0.6)
    assert mapped.masks[0].array()[210:240, 620:660].sum() == mapped.masks[0].area
    assert mapped.masks[0].area == pytest.approx(1200, rel=0.05)


@settings(derandomize=True, deadline=None)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2)))
def test_masks_round_trip(array):
    mask = RleMask.from_array(array)
    assert np.array_equal(mask.array(), array)
    assert mask.area == array.sum()


def test_rle_counts_match_pycocotools():
    array = np.zeros((40, 60), bool)
    array[5:30, 10:20] = array[0:3, 40:60] = array[0, 0] = True
    counts = "01d<h0kC00000000000000000kh0ZOkWO00000000000000000000000000000000000000"
    assert RleMask.from_array(array).counts == counts


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.lists(st.floats(-50, 300), min_size=4, max_size=4), max_size=12))
def test_drawing_is_deterministic(boxes):
    def drawn():
        image = as_image(draw_red_blue_halves())
        before = image.pixels().tobytes()
        found = Detections(image, "q", boxes, [1] * len(boxes), ["q"] * len(boxes))
        pixels = draw_detections(found).pixels().tobytes()
        assert image.pixels().tobytes() == before
        assert (pixels != before) == bool(boxes)
        return pixels

    assert drawn() == drawn()


@pytest.mark.parametrize(("box", "scores"), [([0, 0, 1, np.nan], [1]), ([0, 0, 1, 1], [])])
def test_malformed_detections_are_refused(box, scores):
    with pytest.raises(ValueError, match=r"must (be finite|have the same length)"):
        Detections(as_image(draw_red_blue_halves()), "q", [box], scores, ["q"])


def test_equal_frames_at_different_times_are_different_images():
    first, second = Video.from_frames(
        "clip", [as_image(draw_red_blue_halves())] * 2, [0, 1.5]
    ).frames
    assert (first != second, second.origin.seconds, second.name) == (True, 1.5, "clip at 1.5 s")


def three_detections():
    boxes = [(0, 0, 10, 10), (1, 0, 11, 10), (20, 0, 30, 10)]
    masks = tuple(RleMask.from_array(np.ones((1, width), bool)) for width in (1, 2, 3))
    return Detections(
        as_image(draw_red_blue_halves()), "q", boxes, [0.5, 0.9, 0.7], "abc", masks=masks
    )


@pytest.mark.parametrize(
    ("index", "labels"),
    [(slice(1, None), "bc"), ([2, 0], "ca"), ([], ""), (np.array([True, False, True]), "ac")],
)
def test_detections_are_indexed_like_an_array(index, labels):
    detections = three_detections()
    by_label = {each.label: each for each in detections}
    assert list(detections[index]) == [by_label[label] for label in labels]


def test_an_integer_index_gives_one_object():
    detections = three_detections()
    assert detections[-1] == ((20, 0, 30, 10), 0.7, "c", detections.masks[2])
    assert detections[detections.scores.argmax()].label == "b"
    for index in (3, [True, False]):
        with pytest.raises(IndexError):
            detections[index]


@pytest.mark.parametrize(("threshold", "labels"), [(0.5, "bc"), (0.9, "bca")])
def test_nms_keeps_the_best_of_overlapping_boxes(threshold, labels):
    assert three_detections().nms(threshold).labels == tuple(labels)
    assert len(three_detections()[:0].nms(threshold)) == 0
