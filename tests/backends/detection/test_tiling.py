"""Tiling around a detector that sees known boxes exactly, unless they shrink too far."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openvlharness.backends.detection.tiling import TiledDetector, tile_regions
from openvlharness.backends.protocols import UnknownPhraseError
from openvlharness.context import Context
from openvlharness.media.detections import Detections, RleMask
from openvlharness.media.geometry import as_boxes, box_areas, clip_boxes
from openvlharness.media.image import Image
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.trajectory.events import NoteRecorded, events_of_type

PHONE = 4000, 3000  # its tiles are 1600 by 1200, and start every 1200 and 900


def blank_image(size):
    return Image(
        str(size), *size, "blank", render=lambda: pytest.fail("decoded"), cache=PixelCache()
    )


def box_mask(box, size):
    array = np.zeros(size[::-1], bool)
    left, top, right, bottom = (int(edge) for edge in box)
    array[top:bottom, left:right] = True
    return RleMask.from_array(array)


class ExactDetector:
    """Misses whatever is under 12 pixels thick once the image is 800 high."""

    def __init__(self, *boxes, labels=None, masks=False, score=0.99, model="exact"):
        self.boxes, self.labels = as_boxes(boxes), labels or ["thing"] * len(boxes)
        self.masks, self.score, self.model, self.passes = masks, score, model, 0

    async def detect(self, image, phrase, context):
        self.passes += 1
        place = image.to_original
        boxes = clip_boxes(self.boxes - [place.left, place.top] * 2, image.size)
        thick = (self.boxes[:, 2:] - self.boxes[:, :2]).min(axis=1) * 800 / min(image.size) >= 12
        rows = np.flatnonzero(thick & (box_areas(boxes) > 0))
        masks = tuple(box_mask(boxes[row], image.size) for row in rows) if self.masks else None
        labels, scores = [self.labels[row] for row in rows], [self.score] * len(rows)
        return Detections(
            image,
            phrase,
            boxes[rows],
            scores,
            labels,
            model=self.model,
            masks=masks,
            unchecked="red",
        )


async def detect_tiled(detector, size=PHONE, mode="auto"):
    return await TiledDetector(detector, mode).detect(blank_image(size), "things", Context())


def has_same_boxes(found, detector):
    return sorted(found.boxes.tolist()) == sorted(detector.boxes.tolist())


def row_of(count):
    return [(10 + 60 * n, 200, 50 + 60 * n, 260) for n in range(count)]


@pytest.mark.parametrize(
    ("size", "objects", "mode", "passes"),
    [
        ((640, 480), 0, "auto", 1),
        ((640, 480), 5, "auto", 1),
        ((1280, 960), 5, "auto", 1),
        ((640, 480), 10, "auto", 5),
        ((640, 480), 1, "always", 5),
        ((1920, 1080), 1, "auto", 5),
        (PHONE, 1, "auto", 10),
        ((3000, 1000), 0, "auto", 9),  # four by two
    ],
)
async def test_only_large_or_crowded_images_cost_more_passes(size, objects, mode, passes, context):
    detector = ExactDetector(*row_of(objects))
    found = await TiledDetector(detector, mode).detect(blank_image(size), "things", context)
    assert has_same_boxes(found, detector)
    assert detector.passes == passes
    notes = [
        (note.kind, note.degraded) for note in events_of_type(context.trajectory, NoteRecorded)
    ]
    assert notes == [("tiled", False)] * (passes > 1)


@pytest.mark.parametrize(
    "boxes",
    [
        pytest.param([(100, 100, 130, 130), (3970, 2970, 4000, 3000)], id="small"),
        pytest.param([(1400, 1000, 1430, 1030)], id="small, in four tiles"),
        pytest.param([(1585, 1185, 1615, 1215)], id="small, cut by a corner"),
        pytest.param([(300, 200, 3700, 2800)], id="large, in parts"),
        pytest.param([(200, 1000, 3800, 1030)], id="thin, only ever in parts"),
        pytest.param([(200, 500, 3800, 530), (200, 535, 3800, 565)], id="two thin"),
        pytest.param([(1540 + 30 * n, 500, 1570 + 30 * n, 530) for n in range(5)], id="touching"),
        pytest.param([(1400, 500, 1430, 560), (1410, 500, 1440, 560)], id="overlapping"),
        pytest.param([(300, 200, 3700, 2800), (900, 700, 930, 730)], id="small before large"),
    ],
)
async def test_each_object_counts_once(boxes):
    detector = ExactDetector(*boxes)
    found = await detect_tiled(detector)
    assert has_same_boxes(found, detector)
    assert (found.image, found.query) == (blank_image(PHONE), "things")
    assert (found.model, found.unchecked, found.masks) == ("exact", "red", None)


@settings(deadline=None, max_examples=40)
@given(
    st.dictionaries(
        st.tuples(st.integers(0, 12), st.integers(0, 9)),
        st.tuples(st.integers(20, 295), st.integers(20, 295)),
        max_size=25,
    )
)
async def test_any_layout_of_separate_objects_is_found_exactly(cells):
    boxes = [(305 * x, 299 * y, 305 * x + w, 299 * y + h) for (x, y), (w, h) in cells.items()]
    detector = ExactDetector(*boxes)
    assert has_same_boxes(await detect_tiled(detector), detector)


async def test_one_kind_of_thing_may_lie_on_another():
    detector = ExactDetector((500, 500, 560, 560), (505, 505, 540, 540), labels=["bowl", "apple"])
    assert sorted((await detect_tiled(detector)).labels) == ["apple", "bowl"]


async def test_masks_and_boxes_are_in_the_pixels_of_the_crop_that_was_asked_about(context):
    crop = blank_image(PHONE).crop((100, 200, 2000, 1400))
    boxes = [(900, 700, 915, 715), (200, 300, 1900, 315), (300, 800, 800, 1300)]
    found = await TiledDetector(ExactDetector(*boxes, masks=True)).detect(crop, "things", context)
    assert sorted(found.to_original_image().boxes.tolist()) == sorted(map(list, boxes))
    assert found.masks == tuple(box_mask(box, crop.size) for box in found.boxes)


@pytest.mark.parametrize(
    ("model", "score", "count"),
    [("facebook/detr-resnet-50", 0.92, 0), ("facebook/detr-resnet-50", 0.96, 1), ("dino", 0.45, 1)],
)
async def test_detr_needs_a_higher_score_in_tiles(model, score, count):
    assert (
        len(await detect_tiled(ExactDetector((100, 100, 130, 130), score=score, model=model)))
        == count
    )


async def test_best_guesses_of_tiles_are_not_detections():
    class Guessing:
        async def detect(self, image, phrase, context):
            guess = (image, phrase, [100, 100, 130, 130], [0.75], ("thing",))
            return Detections(*guess, best_guess=Detections(*guess))

    found = await detect_tiled(Guessing())
    assert found.boxes.tolist() == found.best_guess.boxes.tolist() == [[100, 100, 130, 130]]


async def test_a_group_is_unknown_only_if_no_tile_shows_a_member():
    class Grouping(ExactDetector):
        async def detect(self, image, phrase, context):
            if found := await super().detect(image, phrase, context):
                return found
            raise UnknownPhraseError(phrase, "exact")

    detector = Grouping((100, 100, 130, 130))
    assert has_same_boxes(await detect_tiled(detector), detector)
    with pytest.raises(UnknownPhraseError):
        await detect_tiled(Grouping())


@settings(deadline=None)
@given(st.tuples(st.integers(1, 50_000), st.integers(1, 50_000)))
def test_a_few_tiles_cover_any_image(size):
    regions = tile_regions(size)
    assert 1 <= len(regions) <= 9
    for axis, length in enumerate(size):
        reached = 0
        for start, end in sorted({(region[axis], region[axis + 2]) for region in regions}):
            assert start <= reached < end <= length
            reached = end
        assert reached == length
