"""TIFF in the forms that scanners, microscopes, maps and cameras write."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

from openvlharness.base.errors import MediaError
from openvlharness.media.image import content_id
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.sources import open_media_source
from tests.support.images import file_bytes

COLOUR = np.random.default_rng(2).integers(0, 256, (40, 56, 3), np.uint8)
GREY = COLOUR[..., 0]


def tiff_bytes(*images, **options):
    """Each of `images` is an array with the options to write it with."""
    with tifffile.TiffWriter(file := io.BytesIO(), **options) as writer:
        for samples, own in images:
            writer.write(samples, **own)
    return file.getvalue()


def open_pages(data):
    return open_media_source(data, "a.tif", PixelCache(), None)


def assert_shows(image, expected):
    expected = np.asarray(Image.fromarray(expected).convert("RGB"))
    assert image.size == image.pixels().size == expected.shape[1::-1]
    assert np.abs(np.asarray(image.pixels(), int) - expected).max() <= 1


def high_bit_depth(levels, dtype):
    white = 1 if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max
    return (levels / 255 * white).astype(dtype)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "f2", "f4", "f8"])
@pytest.mark.parametrize(
    "options", [{}, {"compression": "lzw", "predictor": True, "tile": (16, 16)}]
)
@pytest.mark.parametrize("form", ["rgb", "planar", "minisblack", "miniswhite"])
def test_every_depth_and_layout(dtype, options, form):
    stored, own, expected = {
        "rgb": (COLOUR, {"photometric": "rgb"}, COLOUR),
        "planar": (np.moveaxis(COLOUR, 2, 0), {"photometric": "rgb", "planarconfig": 2}, COLOUR),
        "minisblack": (GREY, {}, GREY),
        "miniswhite": (255 - GREY, {"photometric": "miniswhite"}, GREY),
    }[form]
    (image,) = open_pages(
        tiff_bytes(
            (high_bit_depth(stored, dtype), own | options), byteorder=">", bigtiff=bool(options)
        )
    )
    assert_shows(image, expected)


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_packed_samples(bits):
    samples = np.rint(COLOUR / 255 * (2**bits - 1)).astype(int)
    packed = np.packbits(samples[..., None] >> np.arange(bits)[::-1] & 1).tobytes()
    data = tiff_bytes(
        (np.frombuffer(packed.ljust(2 * COLOUR.size), "u2").reshape(COLOUR.shape), {})
    )
    with tifffile.TiffFile(file := io.BytesIO(data)) as edited:
        edited.pages[0].tags["BitsPerSample"].overwrite((bits,) * 3)
        edited.pages[0].tags["StripByteCounts"].overwrite(len(packed))
    assert_shows(open_pages(file.getvalue())[0], COLOUR)


@pytest.mark.parametrize(("alpha", "level"), [("unassalpha", 100), ("assocalpha", 50)])
def test_16_bit_grey_with_alpha(alpha, level):
    samples = high_bit_depth(np.full((8, 8, 2), (level, 127.5)), "u2")
    data = tiff_bytes((samples, {"photometric": "minisblack", "extrasamples": [alpha]}))
    assert_shows(open_pages(data)[0], np.full((8, 8), 177, np.uint8))


@pytest.mark.parametrize("hole", [np.nan, np.inf, -9999, 3.4e38, -1e7, -500])
def test_a_map_with_no_data_keeps_its_contrast(hole):
    heights, expected = GREY.astype("f4") * 4 + 1500, GREY.copy()
    area = np.s_[0, 0] if hole == -1e7 else np.s_[:10]
    heights[area], expected[area] = hole, 0
    declared = [(42113, "s", 0, "-500")] if hole == -500 else []
    assert_shows(open_pages(tiff_bytes((heights, {"extratags": declared})))[0], expected)


def test_signed_samples():
    assert_shows(open_pages(tiff_bytes((GREY.astype("i2") * 8 - 1000, {})))[0], GREY)


def test_reduced_copies_are_not_pages_and_ids_stay():
    reduced, other = (COLOUR[::4, ::4], {"subfiletype": 1}), COLOUR[::-1]
    data = tiff_bytes(reduced, (COLOUR, {}), reduced, (other, {"subifds": 1}), reduced)
    first, second = open_pages(data)
    assert_shows(first, COLOUR)
    assert_shows(second, other)
    assert (second.name, second.id) == ("a.tif, page 2", content_id(content_id(data), "page 4"))


THUMBNAIL = COLOUR[::8, ::8], {"subfiletype": 1, "subifds": 2, "extratags": [(274, "H", 1, 6)]}
RAW = high_bit_depth(GREY, "u2"), {"photometric": "cfa"}


def test_a_raw_file_gives_its_large_preview_upright():
    (image,) = open_pages(tiff_bytes(THUMBNAIL, RAW, (COLOUR, {"subfiletype": 1})))
    assert_shows(image, np.rot90(COLOUR, -1))


def test_high_bit_depth_page_gets_orientation_and_aspect():
    options = {"extratags": [(274, "H", 1, 8)]}
    fax = GREY > 99, {"resolution": (200, 100)}
    turned, stretched = open_pages(tiff_bytes((high_bit_depth(COLOUR, "u2"), options), fax))
    assert_shows(turned, np.rot90(COLOUR))
    assert stretched.size == stretched.pixels().size == (56, 80)


@pytest.mark.parametrize("mode", ["1", "P", "CMYK", "LAB", "YCbCr"])
def test_reads_tiffs_written_by_pillow(mode):
    picture = Image.new("RGB", (32, 32), "white")
    picture.paste("black", (0, 0, 16, 32))
    pixels = open_pages(file_bytes(picture.convert(mode), "TIFF", compression="tiff_lzw"))[
        0
    ].pixels()
    assert np.abs(np.asarray(pixels, int) - picture).max() <= 2


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (tiff_bytes(THUMBNAIL, RAW, RAW), r"unsupported \(camera raw"),
        (tiff_bytes((GREY.astype("c8"), {})), r"unsupported \(TIFF with 64-bit COMPLEX"),
        (tiff_bytes((high_bit_depth(COLOUR, "u2"), {}))[:-999], "cut off"),
        (tiff_bytes((COLOUR, {}))[:-999], "cut off"),
        (tiff_bytes((COLOUR, {}), (GREY, {}))[:7000], "cut off"),
        (tiff_bytes((COLOUR, {}))[:20], "cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_and_damaged_files_get_different_errors(data, cause, capfd):
    with pytest.raises(MediaError, match=cause):
        open_pages(data)
    assert capfd.readouterr().err == ""


def test_jpeg_compression_in_a_form_that_pillow_cannot_open():
    orange = np.full((32, 32, 3), (220, 120, 20), np.uint8)
    (image,) = open_pages(
        tiff_bytes((orange, {"compression": "jpeg"}), byteorder=">", bigtiff=True)
    )
    assert image.pixels().getpixel((9, 9)) == pytest.approx((220, 120, 20), abs=4)


WITHOUT_IMAGECODECS = """
import json, pathlib, sys
sys.modules["imagecodecs"] = None
from openvlharness.base.errors import MediaError
from openvlharness.media.decode import decode_image
from openvlharness.media.pixel_cache import PixelCache
def corner(path):
    try:
        return decode_image(path.read_bytes(), "a.tif", PixelCache()).pixels().getpixel((0, 0))
    except MediaError as error:
        return str(error)
print(json.dumps([corner(pathlib.Path(name)) for name in sys.argv[1:]]))
"""


def test_only_uncommon_variants_need_the_tiff_extra(tmp_path):
    lzw, planar = {"compression": "lzw"}, {"photometric": "rgb", "planarconfig": 2}
    planes = np.moveaxis(high_bit_depth(COLOUR, "u2"), 2, 0)
    forms = [
        (high_bit_depth(COLOUR, "u2"), lzw),
        (planes, planar | {"compression": "zlib", "predictor": True}),
        (high_bit_depth(GREY, "u2"), lzw),
        (high_bit_depth(GREY, "f4"), lzw | {"predictor": True}),
        (planes, planar | lzw),
    ]
    paths = [tmp_path / f"{number}.tif" for number in range(len(forms))]
    for path, form in zip(paths, forms, strict=True):
        path.write_bytes(tiff_bytes(form))
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_IMAGECODECS, *paths])
    *corners, refusal = json.loads(output)
    assert corners == 2 * [COLOUR[0, 0].tolist()] + 2 * [3 * [GREY[0, 0]]]
    assert "unsupported" in refusal
    assert "openvlharness[tiff]" in refusal
