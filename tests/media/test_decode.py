"""Whatever the file, the model and every tool get the same upright RGB pixels."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from openvlharness.base.errors import MediaError
from openvlharness.media.decode import decode_image, image_from_pil
from openvlharness.media.image import ImageLimits
from openvlharness.media.pixel_cache import PixelCache
from tests.support.images import (
    BLACK,
    BLUE,
    RED,
    WHITE,
    draw_red_blue_halves,
    file_bytes,
    image_as_sent,
    is_near_colour,
)
from tests.support.providers import request_images, zoom_reply


def decode_bytes(data, name="picture"):
    return decode_image(data, name, PixelCache())


def test_a_rotated_photo_is_upright_for_the_model_and_for_zoom(provider, agent_for):
    server = provider(zoom_reply(50, 50, 950, 400), "<answer>red</answer>")
    agent_for(server).ask(
        file_bytes(draw_red_blue_halves(), "JPEG", orientation=6), "What is on top?"
    )
    photo, crop = request_images(server.requests[-1])
    assert photo.size == (100, 200)
    assert is_near_colour(photo.getpixel((50, 20)), RED)
    assert is_near_colour(photo.getpixel((50, 180)), BLUE)
    assert is_near_colour(np.asarray(crop).mean(axis=(0, 1)), RED)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation(kind, orientation):
    stored = draw_red_blue_halves()
    stored.paste("white", (0, 0, 40, 40))
    data = file_bytes(stored, kind, orientation)
    tagged = Image.open(io.BytesIO(file_bytes(stored, "PNG", orientation)))
    expected, picture = (
        np.asarray(ImageOps.exif_transpose(tagged)),
        image_as_sent(decode_bytes(data)),
    )
    assert np.abs(np.asarray(picture).astype(int) - expected).mean() < 4
    assert picture.getexif().get(0x0112, 1) == 1


def test_pillow_image_is_rotated_without_being_modified():
    mine = Image.open(io.BytesIO(file_bytes(draw_red_blue_halves(), "JPEG", orientation=6)))
    assert (image_from_pil(mine, "image", PixelCache()).size, mine.size) == ((100, 200), (200, 100))


def black_on_transparent(mode):
    picture = Image.new("RGBA", (64, 64), (0, 0, 0, 0))
    picture.paste((0, 0, 0, 255), (16, 16, 48, 48))
    if mode != "P":
        return picture.convert(mode)
    indexed = Image.new("P", (64, 64), 0)
    indexed.putpalette([0, 0, 0, 0, 0, 0])
    indexed.paste(1, (16, 16, 48, 48))
    indexed.info["transparency"] = 0
    return indexed


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "WEBP"), ("RGBA", "TIFF")],
)
def test_transparency_is_white(mode, kind):
    picture = image_as_sent(decode_bytes(file_bytes(black_on_transparent(mode), kind)))
    assert is_near_colour(picture.getpixel((2, 2)), WHITE)
    assert is_near_colour(picture.getpixel((32, 32)), BLACK)


@pytest.mark.parametrize(
    ("picture", "kind", "colour"),
    [
        (Image.new("CMYK", (64, 64), (0, 255, 255, 0)), "JPEG", RED),
        (Image.new("CMYK", (64, 64), (0, 255, 255, 0)), "TIFF", RED),
        (Image.new("1", (64, 64), 1), "PNG", WHITE),
        (Image.new("I;16", (64, 64), 32768), "PNG", (128, 128, 128)),
        (Image.new("RGB", (64, 64), "red").convert("P"), "GIF", RED),
        (Image.new("RGB", (64, 64), "red"), "AVIF", RED),
        (Image.new("RGB", (64, 64), "red"), "BMP", RED),
    ],
)
def test_unusual_pixel_formats(picture, kind, colour):
    assert is_near_colour(
        image_as_sent(decode_bytes(file_bytes(picture, kind))).getpixel((9, 9)), colour
    )


@pytest.mark.parametrize("samples", [np.uint16([[0, 32768, 65535]]), np.float32([[0, 0.5, 1]])])
def test_high_bit_depth_keeps_contrast(samples):
    pixels = decode_bytes(file_bytes(Image.fromarray(samples), "TIFF")).pixels()
    assert np.asarray(pixels)[0, :, 0].tolist() == [0, 128, 255]


def test_heic(request):
    image = decode_bytes((request.path.parent / "turned.heic").read_bytes(), "c.heic")
    picture = image_as_sent(image)
    assert (picture.format, picture.size) == ("JPEG", (100, 200))
    assert is_near_colour(picture.getpixel((50, 20)), RED)


def test_format_is_detected_from_content():
    assert (
        image_as_sent(decode_bytes(file_bytes(draw_red_blue_halves(), "WEBP"), "a.jpg")).format
        == "JPEG"
    )
    assert (
        image_as_sent(decode_bytes(file_bytes(draw_red_blue_halves(), "PNG"), "a.jpg")).format
        == "PNG"
    )


def test_file_within_limits_is_sent_unchanged_and_a_photo_crop_as_jpeg(examples):
    data = file_bytes(Image.open(examples / "coffee.png"))
    assert base64.b64decode(decode_bytes(data).encoded(ImageLimits()).base64) == data
    assert image_as_sent(decode_bytes(data).crop((0, 0, 300, 300))).format == "JPEG"
    assert (
        image_as_sent(decode_bytes(file_bytes(draw_red_blue_halves())).crop((0, 0, 99, 99))).format
        == "PNG"
    )


def test_a_models_limits_are_kept(examples):
    image = decode_bytes((examples / "coffee.png").read_bytes())
    assert image_as_sent(image, max_side=300).size == (300, 200)
    assert image_as_sent(image, max_pixels=150 * 100).size == (150, 100)
    assert len(base64.b64decode(image.encoded(ImageLimits(max_bytes=9000)).base64)) <= 9000


@pytest.mark.parametrize("size", [(1, 1), (9000, 4), (3, 70000), (10, 20)])
def test_tiny_and_thin_images_are_resized(size):
    picture = image_as_sent(decode_bytes(file_bytes(Image.new("RGB", size, "red"))))
    assert min(picture.size) >= 28
    assert max(picture.size) / min(picture.size) < 200


def png_with_declared_size(width, height):
    data = file_bytes(draw_red_blue_halves())
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"<!DOCTYPE html><title>403</title>", "web page"),
        (b'<?xml version="1.0"?><svg/>', "SVG"),
        (b"just some words", "not a picture"),
        (b"\0\0\0\x18ftypmp42" + bytes(99), "video"),
        (b"\0\0\0\x18ftypheic" + bytes(99), "damaged"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (file_bytes(draw_red_blue_halves(), "JPEG")[:-300], "cut off"),
        (file_bytes(draw_red_blue_halves(), "JPEG")[:30], "cut off"),
        (file_bytes(draw_red_blue_halves(), "PNG")[:200], "cut off"),
        (file_bytes(draw_red_blue_halves(), "WEBP")[:-20], "cut off"),
        (png_with_declared_size(90000, 90000), "megapixels"),
        (png_with_declared_size(15000, 15000), "megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("error")
def test_unreadable_file_error_gives_name_and_cause(data, cause):
    with pytest.raises(MediaError, match=rf"^b\.png: [^\n]*{cause}[^\n]*$"):
        decode_bytes(data, "b.png")


def test_evicted_pixels_are_rendered_again():
    cache = PixelCache(capacity=98_000)
    first = decode_image(file_bytes(draw_red_blue_halves()), "first", cache)
    crop = first.crop((90, 0, 110, 10), scale=2)
    before = crop.pixels().tobytes()
    second = decode_image(file_bytes(draw_red_blue_halves((201, 120))), "second", cache)
    assert (cache.get(first.id), cache.get(crop.id), cache.size) == (
        None,
        None,
        second.width * second.height * 4,
    )
    assert crop.pixels().tobytes() == before
