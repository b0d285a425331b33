"""Metadata is stripped from outgoing images, without re-encoding a JPEG or PNG."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from openvlharness.backends.remote.router import image_data_url
from openvlharness.backends.remote.wire import image_upload
from openvlharness.backends.web.search import encode_thumbnail, make_thumbnail
from openvlharness.media import image as media_image
from openvlharness.media.decode import decode_image, image_from_pil
from openvlharness.media.image import content_id
from openvlharness.media.pixel_cache import PixelCache
from tests.support.images import file_bytes

SECRET = b"12 Elm Street"
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8))
CLIP = b"\0\0\0\x18ftypmp42" + SECRET + b"\xff\xd9"


def jpeg_segment(marker, payload):
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def png_chunk(kind, payload):
    body = kind + payload
    return struct.pack(">I", len(payload)) + body + struct.pack(">I", zlib.crc32(body))


def exif_bytes(orientation=1):
    tags = Image.Exif()
    tags.update({0x013B: SECRET.decode(), 0x0112: orientation, 0x8825: {1: "N", 2: (51.0, 3, 0)}})
    return tags.tobytes()


def icc_profile():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return srgb + SECRET


def outgoing_files(image):
    """The files for a model, a small model, a worker, the router and an image host."""
    limits = media_image.ImageLimits(), media_image.ImageLimits(max_side=48)
    return [
        *(base64.b64decode(image.encoded(limit).base64) for limit in limits),
        image_upload(image).data,
        image_upload(image, png=True).data,
        base64.b64decode(image_data_url(image).partition(",")[2]),
        encode_thumbnail(image.pixels()),
    ]


JPEG_EXTRAS = {
    "exif": jpeg_segment(0xE1, exif_bytes()),
    "xmp": jpeg_segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0" + SECRET),
    "icc": jpeg_segment(0xE2, b"ICC_PROFILE\0\1\1" + icc_profile()),
    "c2pa": jpeg_segment(0xEB, b"JP\0\1jumb" + SECRET),
    "iptc": jpeg_segment(0xED, b"Photoshop 3.0\0" + SECRET),
    "comment": jpeg_segment(0xFE, SECRET),
    "jfxx thumbnail": jpeg_segment(0xE0, b"JFXX\0\x10" + file_bytes(NOISE, "JPEG")),
    "a maker's own": jpeg_segment(0xE7, b"\xff\xd9\xff\xda" + SECRET),
    "stray bytes": jpeg_segment(0xFE, b"") + SECRET,
}


@pytest.mark.parametrize("extra", JPEG_EXTRAS.values(), ids=JPEG_EXTRAS)
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}])
def test_a_jpeg_is_sent_as_the_same_file_without_its_metadata(extra, options):
    clean = file_bytes(NOISE, "JPEG", **options)
    between_scans = clean[20:-2].replace(b"\xff\xda", extra + b"\xff\xda")
    data = clean[:20] + extra + between_scans + jpeg_segment(0xFE, SECRET) + clean[-2:] + CLIP
    image = decode_image(data, "photo.jpg", PixelCache())
    assert outgoing_files(image)[0] == image_upload(image).data == clean
    assert not any(SECRET in file for file in outgoing_files(image))
    assert image.id == content_id(data)


def test_the_jfif_thumbnail_is_dropped():
    clean = file_bytes(NOISE, "JPEG")
    data = clean[:2] + jpeg_segment(0xE0, clean[6:18] + b"\2\2" + SECRET[:12]) + clean[20:]
    assert decode_image(data, "photo.jpg", PixelCache()).source == clean


def test_adobe_color_header_is_kept():
    clean = file_bytes(NOISE, "JPEG", keep_rgb=True)
    assert clean[2:11] == b"\xff\xee\0\x0eAdobe"
    data = clean[:2] + jpeg_segment(0xEE, clean[6:18] + SECRET) + clean[18:]
    assert decode_image(data, "photo.jpg", PixelCache()).source == clean


def test_the_second_picture_of_a_multi_picture_file_is_dropped():
    data = file_bytes(NOISE, "MPO", save_all=True, append_images=[NOISE.rotate(180)])
    assert decode_image(data, "photo.jpg", PixelCache()).source == file_bytes(NOISE, "JPEG")


@pytest.mark.parametrize(
    "extra",
    [
        png_chunk(b"tEXt", b"Author\0" + SECRET),
        png_chunk(b"zTXt", b"Author\0\0" + zlib.compress(SECRET)),
        png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + SECRET),
        png_chunk(b"eXIf", exif_bytes()[6:]),
        png_chunk(b"iCCP", SECRET + b"\0\0" + zlib.compress(icc_profile())),
        png_chunk(b"tIME", b"\x07\xe8\1\1\0\0\0"),
        png_chunk(b"caBX", SECRET),
    ],
    ids=lambda extra: extra[4:8].decode(),
)
def test_a_png_is_sent_as_the_same_file_without_its_metadata(extra):
    clean = file_bytes(NOISE)
    data = clean[:33] + extra + clean[33:-12] + extra + clean[-12:] + CLIP
    image = decode_image(data, "shot.png", PixelCache())
    assert outgoing_files(image)[0] == image_upload(image, png=True).data == clean


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF"])
def test_reencoding_drops_metadata(kind):
    data = file_bytes(NOISE, kind, exif=exif_bytes(6), comment=SECRET, icc_profile=icc_profile())
    assert SECRET in data
    mine = Image.open(io.BytesIO(data))
    files = [make_thumbnail(data, "photo"), media_image.save_to_bytes(mine.convert("RGB"), "JPEG")]
    for image in (
        decode_image(data, "photo", PixelCache()),
        image_from_pil(mine, "photo", PixelCache()),
    ):
        files += outgoing_files(image) + outgoing_files(image.crop((0, 0, 40, 40)))
    for file in files:
        assert SECRET not in file
        assert all(key.startswith("jfif") for key in Image.open(io.BytesIO(file)).info)


def test_video_appended_to_a_jpeg_without_end_marker_is_not_sent():
    data = file_bytes(NOISE, "JPEG")[:-2] + CLIP[:-2]
    assert not any(
        SECRET in file for file in outgoing_files(decode_image(data, "a.jpg", PixelCache()))
    )


def test_model_server_receives_no_metadata(provider, agent_for, tmp_path):
    clean, server = file_bytes(NOISE, "JPEG"), provider("<answer>noise</answer>")
    (photo := tmp_path / "a.jpg").write_bytes(clean[:20] + JPEG_EXTRAS["xmp"] + clean[20:] + CLIP)
    agent_for(server).ask(photo, "What is it?")
    assert f"base64,{base64.b64encode(clean).decode()}'" in str(server.requests[-1])
