"""Images are sent to the model as an image viewer would show them."""

import io
import re
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from openvlharness.base.errors import MediaError
from openvlharness.media.decode import decode_image, image_from_pil
from openvlharness.media.image import content_id
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.video import ImageSequence
from tests.support.hdr import PATCHES, assert_patches, hdr_signal
from tests.support.images import (
    BLACK,
    BLUE,
    RED,
    WHITE,
    draw_red_blue_halves,
    draw_squares,
    file_bytes,
    image_as_sent,
    is_near_colour,
)

NOISE = Image.fromarray(np.random.default_rng(1).integers(0, 256, (64, 96, 3), np.uint8))


def display_pixels(data):
    return image_as_sent(decode_image(data, "picture", PixelCache())).convert("RGB")


def draw_marks(*colours):
    picture = Image.new("RGBA", (120, 40))
    for place, colour in enumerate(colours):
        picture.paste(colour, (40 * place + 8, 8, 40 * place + 32, 32))
    return picture


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF", "TIFF", "AVIF"])
@pytest.mark.parametrize(
    "colours", [["white"], ["#ffffcc"], ["white", "black"], ["navy", "red", "white"], ["black"]]
)
def test_content_on_transparency_stays_visible(kind, colours):
    picture = display_pixels(file_bytes(draw_marks(*colours), kind))
    for place in range(len(colours)):
        contrast = np.subtract(picture.getpixel((40 * place + 20, 20)), picture.getpixel((1, 1)))
        assert np.abs(contrast).max() > 100


def test_a_faint_white_watermark_can_be_seen():
    picture = display_pixels(file_bytes(draw_marks((255, 255, 255, 90))))
    assert (picture.getpixel((20, 20)), picture.getpixel((1, 1))) == ((90, 90, 90), BLACK)


def test_white_inside_a_dark_outline_stays_on_white():
    picture = draw_marks("black")
    picture.paste("white", (10, 10, 30, 30))
    assert display_pixels(file_bytes(picture)).getpixel((1, 1)) == WHITE


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "AVIF"])
@pytest.mark.parametrize("empty", [(0, 0, 0, 0), "white", "black"])
def test_an_animation_that_starts_empty_gives_its_fullest_frame(kind, empty):
    blank = Image.new("RGBA", (120, 40), empty)
    frames = [
        Image.alpha_composite(blank, m) for m in (draw_marks("red"), draw_marks("red", "red"))
    ]
    picture = display_pixels(
        file_bytes(blank, kind, save_all=True, append_images=[*frames, frames[0]])
    )
    assert is_near_colour(picture.getpixel((60, 20)), RED)


@pytest.mark.parametrize("first", [draw_marks("red"), Image.new("RGBA", (120, 40), "red")])
def test_animation_gives_its_first_frame(first):
    later = [Image.new("RGBA", (120, 40), "blue")]
    picture = display_pixels(file_bytes(first, "GIF", save_all=True, append_images=later))
    assert picture.getpixel((20, 20)) == RED


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "JPEG", "BMP"])
@pytest.mark.parametrize(
    ("dpi", "size"),
    [
        ((200, 100), (200, 200)),
        ((100, 150), (300, 100)),
        ((300, 299), (200, 100)),
        ((72, 1), (200, 100)),
    ],
)
def test_pixels_are_made_square(kind, dpi, size):
    assert display_pixels(file_bytes(draw_red_blue_halves(), kind, dpi=dpi)).size == size


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "JPEG"])
def test_pixel_aspect_follows_exif_rotation(kind, tmp_path):
    (path := tmp_path / "frame").write_bytes(
        file_bytes(draw_red_blue_halves(), kind, 6, dpi=(100, 150))
    )
    picture = display_pixels(path.read_bytes())
    assert picture.size == ImageSequence("clip", [path], None, 1).frame_info(0)[0] == (100, 300)
    assert is_near_colour(picture.getpixel((50, 20)), RED)


def test_a_pillow_image_that_its_owner_resized_is_not_stretched_again():
    mine = Image.open(io.BytesIO(file_bytes(draw_red_blue_halves(), dpi=(200, 100))))
    assert image_from_pil(mine, "image", PixelCache()).size == (200, 200)
    assert image_from_pil(mine.resize((200, 200)), "image", PixelCache()).size == (200, 200)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM", "JPEG2000"])
def test_16_bit_greys_keep_their_brightness(kind):
    values = [300, 3000, 5000, 12000, 20000, 65535]
    greys = [
        display_pixels(file_bytes(Image.new("I;16", (40, 40), value), kind)) for value in values
    ]
    assert [grey.getpixel((9, 9))[0] for grey in greys] == [round(v / 257) for v in values]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_wide_gamut_profile_is_applied(kind):
    adobe_rgb = imagecodecs.cms_profile("adobergb")
    picture = display_pixels(
        file_bytes(Image.new("RGB", (40, 40), (144, 200, 60)), kind, icc_profile=adobe_rgb)
    )
    assert picture.getpixel((9, 9)) == pytest.approx((113, 201, 40), abs=5)


def test_a_profile_that_cannot_be_read_is_ignored():
    assert (
        display_pixels(file_bytes(draw_red_blue_halves(), icc_profile=b"not a profile")).getpixel(
            (9, 9)
        )
        == RED
    )


def test_a_png_in_linear_light_is_not_too_dark():
    info = PngImagePlugin.PngInfo()
    info.add(b"gAMA", struct.pack(">I", 100_000))
    assert (
        display_pixels(file_bytes(Image.new("L", (40, 40), 55), pnginfo=info)).getpixel((9, 9))[0]
        == 127
    )


@pytest.mark.parametrize("transfer", [16, 18], ids=["pq", "hlg"])
def test_an_hdr_png_is_tone_mapped(transfer):
    data = imagecodecs.png_encode(hdr_signal(PATCHES, transfer))
    tag = b"cICP" + bytes((9, transfer, 0, 1))
    assert_patches(
        display_pixels(data[:33] + b"\0\0\0\4" + tag + zlib.crc32(tag).to_bytes(4) + data[33:])
    )


@pytest.mark.parametrize("transfer", [16, 18], ids=["pq", "hlg"])
def test_an_hdr_avif_is_tone_mapped(transfer):
    samples = hdr_signal(PATCHES, transfer) >> 6
    data = imagecodecs.avif_encode(
        samples, level=95, speed=10, bitspersample=10, primaries=9, transfer=transfer, matrix=9
    )
    assert_patches(display_pixels(bytes(data)))


def resized_boxes(data, names, growth):
    for name in names:
        at = data.index(name) - 4
        data[at : at + 4] = (int.from_bytes(data[at : at + 4]) + growth).to_bytes(4)


def test_an_avif_whose_alpha_has_a_property_box_of_its_own():
    clean = file_bytes(draw_marks("blue"), "AVIF")
    data, start = bytearray(clean), clean.index(b"ipma") - 4
    end, second = start + int.from_bytes(data[start : start + 4]), start + 19 + data[start + 18]
    entries = data[start + 16 : second], data[second:end]
    data[start:end] = b"".join(
        struct.pack(">I4sII", 16 + len(e), b"ipma", 0, 1) + e for e in entries
    )
    resized_boxes(data, [b"meta", b"iprp"], 16)
    for item in range(2):
        at = data.index(b"iloc") + 18 + 14 * item
        data[at : at + 4] = (int.from_bytes(data[at : at + 4]) + 16).to_bytes(4)
    with pytest.raises(OSError, match="cannot identify"):
        Image.open(io.BytesIO(data))
    assert display_pixels(bytes(data)).tobytes() == display_pixels(clean).tobytes()


def test_an_animated_avif_whose_alpha_refers_to_item_0():
    clean = file_bytes(draw_marks("blue"), "AVIF", save_all=True, append_images=[draw_marks("red")])
    at = clean.index(b"auxl") + 8
    picture = display_pixels(clean[:at] + b"\0\0" + clean[at + 2 :])
    assert is_near_colour(picture.getpixel((20, 20)), BLUE)
    assert is_near_colour(picture.getpixel((100, 20)), WHITE)


JPEG_FORMS = [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"optimize": True}]


@pytest.mark.parametrize("options", JPEG_FORMS, ids=str)
@pytest.mark.parametrize("missing", [1, 2])
def test_jpeg_without_end_marker_is_read(options, missing):
    for picture in NOISE, draw_squares((64, 64), red=[(0, 0, 9, 9)]):
        data = file_bytes(picture, "JPEG", **options)
        pixels = decode_image(data[:-missing], "a.jpg", PixelCache()).pixels()
        assert pixels.tobytes() == Image.open(io.BytesIO(data)).tobytes()


@pytest.mark.parametrize("options", JPEG_FORMS, ids=str)
def test_truncated_jpeg_is_rejected_at_any_length(options):
    data = file_bytes(NOISE, "JPEG", **options)
    markers = [found.start() for found in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", data)]
    for end in [*markers, *range(700, len(data) - 9, 97), len(data) - 9]:
        with pytest.raises(MediaError, match="cut off"):
            decode_image(data[:end], "a.jpg", PixelCache())


@pytest.mark.parametrize(
    ("data", "form"),
    [
        (
            imagecodecs.jpeg8_encode(np.full((8, 8), 900, np.uint16), bitspersample=12),
            "12-bit JPEG",
        ),
        (imagecodecs.jpegls_encode(np.zeros((8, 8), np.uint8)), "JPEG-LS"),
        (imagecodecs.jpegxl_encode(np.zeros((8, 8, 3), np.uint8)), "JPEG XL"),
        (b"\0\0\0\x18ftypcrx " + bytes(99), "camera raw"),
        (b"8BPS\0\1" + bytes(99), "Photoshop"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_format_is_not_reported_as_damaged(data, form):
    with pytest.raises(MediaError, match=rf"^a: this form of picture is unsupported \({form}\)"):
        decode_image(bytes(data), "a", PixelCache())


@pytest.mark.parametrize("kind", ["PNG", "PPM", "JPEG2000", "TIFF"])
def test_the_brighter_of_two_dark_16_bit_scenes_stays_brighter(kind):
    scenes = [np.tile(np.linspace(0, top, 64).astype(np.uint16), (64, 1)) for top in (3800, 4800)]
    greys = [display_pixels(file_bytes(Image.fromarray(scene), kind)) for scene in scenes]
    assert [grey.getpixel((63, 9))[0] for grey in greys] == pytest.approx([15, 19], abs=1)


@pytest.mark.parametrize(
    ("data", "is_adjusted"),
    [
        (file_bytes(draw_red_blue_halves()), False),
        (file_bytes(draw_red_blue_halves(), "TIFF"), False),
        (file_bytes(draw_red_blue_halves().convert("RGBA"), "PNG"), False),
        (file_bytes(draw_marks("black"), "PNG"), False),
        (file_bytes(draw_marks("white"), "PNG"), True),
        (file_bytes(draw_marks("white"), "GIF"), True),
        (file_bytes(draw_marks("white"), "TIFF"), True),
        (file_bytes(draw_red_blue_halves(), "TIFF", dpi=(204, 98)), True),
        (file_bytes(Image.new("I;16", (9, 9), 9000), "PNG"), True),
        (file_bytes(Image.new("F", (9, 9), 0.5), "TIFF"), True),
        (file_bytes(draw_marks(), "GIF", save_all=True, append_images=[draw_marks("red")]), True),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else None,
)
def test_display_version_changes_only_the_ids_of_adjusted_images(data, is_adjusted):
    assert (decode_image(data, "picture", PixelCache()).id != content_id(data)) == is_adjusted
