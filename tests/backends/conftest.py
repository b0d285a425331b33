import pytest
from PIL import Image as PIL

from openvlharness.context import Context
from openvlharness.media.decode import image_from_pil
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.models.weights import WeightsManager


@pytest.fixture(scope="module")
def weights():
    held = WeightsManager()
    yield held
    held.release()


@pytest.fixture
def context():
    return Context()


@pytest.fixture(scope="session")
def image_of():
    return lambda pixels: image_from_pil(pixels, "test image", PixelCache())


@pytest.fixture(scope="session")
def coffee(examples, image_of):
    with PIL.open(examples / "coffee.png") as pixels:
        return image_of(pixels.convert("RGB"))
