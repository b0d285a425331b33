"""Video frames have the colours, shape and timestamps that a player would show."""

from fractions import Fraction

import av
import numpy as np
import pytest

from openvlharness.media.image import content_id
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.video_file import VideoFile, open_video
from tests.support.hdr import PATCHES, assert_patches, hdr_signal
from tests.support.numbered_videos import read_frame_number, write_numbered_video


def open_video_file(path):
    return open_video(path, path.name, PixelCache())


def write_one_frame_video(path, frame, codec, **settings):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25)
        stream.codec_context.thread_count = 1
        stream.width, stream.height, stream.pix_fmt = frame.width, frame.height, frame.format.name
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        container.mux(stream.encode(frame) + stream.encode())
    return open_video_file(path).frame(0).pixels()


def write_ten_bit_video(path, signal, transfer, codec="libx264", primaries=9):
    frame = av.VideoFrame.from_ndarray(signal, "rgb48le").reformat(
        format="yuv420p10le", dst_colorspace="ITU709", dst_color_range="MPEG"
    )
    tags = {"color_trc": transfer, "color_primaries": primaries, "colorspace": 1, "color_range": 1}
    return write_one_frame_video(path, frame, codec, **tags)


@pytest.mark.parametrize("transfer", [16, 18], ids=["pq", "hlg"])
@pytest.mark.parametrize(("name", "codec"), [("a.mov", "libx264"), ("a.mkv", "ffv1")])
def test_hdr_is_tone_mapped(tmp_path, transfer, name, codec):
    assert_patches(
        write_ten_bit_video(tmp_path / name, hdr_signal(PATCHES, transfer), transfer, codec)
    )


def test_highlights_keep_their_order_and_hue(tmp_path):
    lamps = [hdr_signal([(255, 255, 255), (255, 128, 30)], 16, gain) for gain in (1, 2, 8)]
    row = np.asarray(write_ten_bit_video(tmp_path / "a.mp4", np.hstack(lamps), 16), int)[16, 16::32]
    assert row[0, 1] < row[2, 1] < row[4, 1]
    assert row[5] == pytest.approx([255, 128, 30], abs=14)


def test_a_wide_gamut_without_hdr(tmp_path):
    srgb_red_in_p3 = np.full((32, 32, 3), np.multiply((234, 51, 35), 257), np.uint16)
    pixels = write_ten_bit_video(tmp_path / "a.mp4", srgb_red_in_p3, 13, primaries=12)
    assert pixels.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=12)


def test_a_white_title_on_transparency_can_be_seen(tmp_path):
    title = np.full((32, 32, 4), (255, 255, 255, 0), np.uint8)
    title[8:24, 8:24, 3] = 255
    pixels = write_one_frame_video(
        tmp_path / "a.mov", av.VideoFrame.from_ndarray(title, "rgba"), "png"
    )
    assert (pixels.getpixel((1, 1)), pixels.getpixel((16, 16))) == ((0, 0, 0), (255, 255, 255))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.flv"])
def test_pixels_are_square_in_every_container(tmp_path, name):
    def anamorphic(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    video = open_video_file(write_numbered_video(tmp_path / name, 12, prepare=anamorphic))
    assert video.frame(0).pixels().size == (240, 48)


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
@pytest.mark.parametrize("options", [{"fps": 4}, {"milliseconds": range(0, 7500, 250)}])
@pytest.mark.parametrize("count", [28, 29, 30])  # so that it ends on each kind of frame
def test_avi_with_reordered_frames_starts_at_zero(tmp_path, codec, options, count):
    video = open_video_file(write_numbered_video(tmp_path / "a.avi", count, codec=codec, **options))
    assert [video.seconds(i) for i in range(count)] == pytest.approx(np.arange(count) / 4)
    backwards = [*range(count)][::-1]
    assert [read_frame_number(video.frame(i)) for i in backwards] == backwards


@pytest.mark.parametrize(("code", "is_adjusted"), [(1, False), (16, True)], ids=["sdr", "pq"])
def test_display_version_changes_only_the_ids_of_adjusted_videos(tmp_path, code, is_adjusted):
    write_ten_bit_video(path := tmp_path / "a.mp4", hdr_signal(PATCHES, 16), code, primaries=1)
    assert (VideoFile(path, "a.mp4").id != content_id(path.read_bytes())) == is_adjusted
