import gc
import io
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from openvlharness.media import decode, pixel_cache
from tests.support.images import file_bytes
from tests.support.providers import zoom_reply

REGIONS = [(0, 0, 90, 70), (13, 7, 41, 70), (89, 69, 90, 70)]


@pytest.fixture
def overfull_cache(monkeypatch, tmp_path):
    """Three large photo files, and their images in a cache that has room for only one."""
    monkeypatch.setattr(pixel_cache, "LARGE_IMAGE_PIXELS", 5000)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def fill():
        noise = np.random.default_rng(0).integers(0, 256, (3, 70, 90, 3), np.uint8)
        files = [file_bytes(Image.fromarray(each)) for each in noise]
        cache = pixel_cache.PixelCache(pixel_cache.LARGE_IMAGE_CAPACITY_DIVISOR * 30_000)
        return files, [decode.decode_image(file, "photo", cache) for file in files]

    return fill


def assert_crops_correct(files, photos):
    for file, photo in zip(files, photos, strict=True):
        whole = Image.open(io.BytesIO(file))
        for region in REGIONS:
            assert photo.crop(region).pixels().tobytes() == whole.crop(region).tobytes()
        assert photo.pixels().tobytes() == whole.tobytes()


def test_evicted_large_photos_are_spilled_to_disk(overfull_cache, monkeypatch, tmp_path):
    files, photos = overfull_cache()
    assert photos[0].cache.size == 90 * 70 * 4
    monkeypatch.setattr(decode, "open_image_file", None)
    assert_crops_correct(files, photos)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_photos_are_decoded_again_if_the_disk_is_full(overfull_cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    files, photos = overfull_cache()
    assert photos[0].cache.get(photos[0].id) is None
    assert_crops_correct(files, photos)


def test_pixels_are_freed_with_the_last_image():
    cache, file = pixel_cache.PixelCache(), file_bytes(Image.new("RGB", (10, 10)))
    one, other = (decode.decode_image(file, "photo", cache) for _ in range(2))
    del one
    assert cache.size == 400
    del other
    assert cache.size == 0


def test_dropping_an_answer_frees_its_images(provider, agent_for, runtime):
    agent, photo = agent_for(provider(zoom_reply(), "Red.")), Image.new("RGB", (333, 222), "red")
    gc.disable()
    try:
        (id, _) = agent.ask(file_bytes(photo), "Which colour?").trajectory.images
        agent.ask("And with no picture?")  # worker threads keep a reference to their last task
        assert runtime.pixel_cache.get(id) is None
    finally:
        gc.enable()
