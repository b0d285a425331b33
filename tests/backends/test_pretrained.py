from openvlharness.backends.pretrained import LruCache


def test_lru_cache_evicts_the_least_recently_used_image(coffee):
    a, b, c = (coffee.crop((0, 0, side, side)) for side in (1, 2, 3))
    recent, made = LruCache(2), []
    for image in (a, b, a, c, a, b):
        assert recent.get(image, lambda image: made.append(image) or image.width) == image.width
    assert made == [a, b, c, b]
