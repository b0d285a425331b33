"""Whatever is found in a crop of a crop lands on the same pixels of the photo."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from openvlharness.media.geometry import NORMALIZED_SCALE, BoxFormat, as_boxes
from tests.support.images import as_image

SIDE = 256
# Each pixel's red and green say where it is.
PHOTO = as_image(
    Image.fromarray(
        np.dstack([*np.mgrid[:SIDE, :SIDE][::-1], np.zeros((SIDE, SIDE))]).astype(np.uint8)
    )
)


@st.composite
def regions(draw, size):
    left, top = (draw(st.integers(0, side - 1)) for side in size)
    return left, top, draw(st.integers(left + 1, size[0])), draw(st.integers(top + 1, size[1]))


@given(st.data(), st.lists(st.floats(1, 2), min_size=1, max_size=3))
def test_a_pixel_of_nested_crops_maps_back_to_where_it_was_cut_from(data, scales):
    image = PHOTO
    for scale in scales:
        image = image.crop(data.draw(regions(image.size)), scale)
    x, y, *_ = data.draw(regions(image.size))
    [[left, top, right, bottom]] = image.to_original(as_boxes([x, y, x + 1, y + 1]))
    centre = (left + right - 1) / 2, (top + bottom - 1) / 2
    assert image.pixels().getpixel((x, y))[:2] == pytest.approx(centre, abs=2)


@given(st.data(), st.sampled_from(BoxFormat), st.tuples(*[st.integers(1, 20_000)] * 2))
def test_a_box_that_a_model_repeats_is_off_by_half_a_step_of_its_grid_at_most(data, form, size):
    box = data.draw(regions(size))
    written = form.from_pixels(box, size)
    assert all(0 <= value <= NORMALIZED_SCALE for value in written)
    errors = np.abs(np.subtract(form.to_pixels(written, size), box))
    assert (errors <= np.array(size * 2) / NORMALIZED_SCALE / 2 + 1e-9).all()
