import base64
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image as PIL

from openvlharness.base.errors import InputError, MediaError, MissingExtraError
from openvlharness.media import video_file as video_file
from openvlharness.media import video_file as video_timeline
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.sources import load_media_source, load_video, looks_like_media
from openvlharness.media.video import Video, sample_evenly
from openvlharness.media.video_file import open_video
from openvlharness.media.video_settings import VideoSettings

av = pytest.importorskip("av")

from tests.support.numbered_videos import (  # noqa: E402
    numbered_frame,
    read_frame_number,
    write_numbered_video,
    write_video,
)


def open_video_file(path):
    return open_video(path, path.name, PixelCache())


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_numbered_video(
        tmp_path_factory.mktemp("clips") / "clip.mp4", 100, movflags="faststart"
    )


@pytest.fixture
def decoded_timestamps(monkeypatch):
    """The timestamp of each decoded frame."""
    passes, frames = [], video_file._decode_frames

    def watched(container, stream):
        for frame in frames(container, stream):
            passes.append(frame.pts)
            yield frame

    monkeypatch.setattr(video_file, "_decode_frames", watched)
    return passes


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {}),
        ("fragments.mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mov", "mpeg4", {}),
        ("a.mkv", "libx264", {}),
        ("a.webm", "libvpx", {}),
        ("live.webm", "libvpx", {"live": "1"}),
        ("a.ts", "libx264", {}),
        ("a.mpg", "mpeg2video", {}),
        ("a.avi", "mjpeg", {}),
        ("b.avi", "mpeg4", {}),
        ("c.avi", "libx264", {}),
        ("a.flv", "libx264", {}),
        ("a.wmv", "wmv2", {}),
    ],
)
async def test_seeking_is_frame_accurate(tmp_path, name, codec, options):
    path = write_numbered_video(tmp_path / name, 40, codec=codec, **options)
    (video,) = await load_media_source(path, PixelCache())
    assert (video.total_frames, video.size) == (40, (160, 48))
    assert (video.fps, video.duration) == pytest.approx((25, 1.6))
    assert [video.seconds(i) for i in (0, 25, 39)] == pytest.approx([0, 1, 1.56])
    assert [read_frame_number(video.frame(i)) for i in range(39, -1, -1)] == [*range(39, -1, -1)]
    wanted = [38, 1, 2, 11, 13, 26, 1]
    assert [
        read_frame_number(frame) for frame in open_video_file(path).get_frames(wanted)
    ] == wanted


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_varying_rate_and_a_late_start_give_true_times(tmp_path, name):
    offsets = [*range(0, 600, 20), *range(600, 6600, 200)]
    video = open_video_file(
        write_numbered_video(tmp_path / name, 60, milliseconds=[5000 + t for t in offsets])
    )
    assert [video.seconds(i) for i in range(60)] == pytest.approx([t / 1000 for t in offsets])
    frame = video.frame(video.index_at(3.1))
    assert (read_frame_number(frame), frame.origin.seconds, frame.name) == (
        42,
        3.0,
        f"{name} at 3 s",
    )
    sampled = video.with_settings(VideoSettings(max_fps=1))
    assert [video.seconds(i) for i in sampled.indices] == pytest.approx(range(7), abs=0.06)


def test_frames_that_an_edit_hides_are_not_counted(tmp_path):
    video = open_video_file(
        write_numbered_video(tmp_path / "a.mp4", 30, milliseconds=[*range(-200, 1000, 40)])
    )
    assert (video.total_frames, video.seconds(0)) == (25, 0)
    assert [read_frame_number(frame) for frame in video.get_frames([0, 24])] == [5, 29]


@pytest.mark.parametrize(
    ("degrees", "mirrored", "size", "red_corner"),
    [
        (0, False, (128, 64), (0, 0)),
        (-90, False, (64, 128), (1, 0)),
        (90, False, (64, 128), (0, 1)),
        (180, False, (128, 64), (1, 1)),
        (0, True, (128, 64), (1, 0)),
        (-90, True, (64, 128), (0, 0)),
        (90, True, (64, 128), (1, 1)),
    ],
)
def test_frames_are_upright(tmp_path, degrees, mirrored, size, red_corner):
    pixels = np.zeros((64, 128, 3), np.uint8)
    pixels[:32, :64, 0] = 255

    def turn(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    video = open_video_file(write_video(tmp_path / "a.mp4", [pixels] * 2, prepare=turn))
    shown = video.frame(1).pixels()
    assert video.size == video.frame(1).size == shown.size == size
    corners = shown.resize((2, 2), PIL.Resampling.BOX)
    reds = [(x, y) for x in (0, 1) for y in (0, 1) if corners.getpixel((x, y))[0] > 200]
    assert reds == [red_corner]


def test_wide_pixels_are_made_square(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    frame = open_video_file(write_numbered_video(tmp_path / "a.mp4", 8, prepare=widen)).frame(5)
    assert (frame.size, frame.pixels().size, read_frame_number(frame)) == ((240, 48), (240, 48), 5)


def test_one_frame_is_a_video(tmp_path):
    video = open_video_file(write_video(tmp_path / "a.mp4", [numbered_frame(7)])).with_settings(
        VideoSettings(max_fps=2)
    )
    assert (video.total_frames, video.duration, video.index_at(9)) == (1, 0.04, 0)
    assert [read_frame_number(frame) for frame in video.frames] == [7]


def test_settings_choose_and_scale_the_frames(clip):
    video = open_video_file(clip)
    sampled = video.with_settings(VideoSettings(key_frames=3, max_fps=2, short_edge=24))
    assert list(sampled.indices) == [0, 13, 25, 38, 50, 63, 75, 88]
    assert (
        [read_frame_number(frame) for frame in sampled.frames] == sampled.key_indices == [0, 50, 88]
    )
    assert sampled.size == sampled.frames[0].pixels().size == (80, 24)
    assert video.frame(0).pixels().size == (160, 48)  # the cache keeps the two sizes apart
    assert video.with_settings(VideoSettings(short_edge=999)).size == (160, 48)
    assert video.with_settings(VideoSettings(key_frames=0)).frames == ()
    assert (sample_evenly(range(9), 1), sample_evenly(range(2), 5)) == ([4], [0, 1])
    with pytest.raises(InputError, match="no frame 100; its frames are 0 to 99"):
        video.frame(100)


def test_only_what_is_needed_is_decoded(clip, decoded_timestamps):
    video = open_video_file(clip)
    far, near = video.get_frames([2, 98]), video.get_frames(range(48, 58))
    assert len(decoded_timestamps) == 1
    assert [read_frame_number(frame) for frame in far] == [2, 98]
    assert len(decoded_timestamps) == 1 + 3 + 3
    assert [read_frame_number(frame) for frame in near] == [*range(48, 58)]
    assert len(decoded_timestamps) == 1 + 6 + 10


def test_threads_share_a_video_under_a_tiny_cache_and_leave_nothing_open(clip):
    video = open_video(clip, "clip", PixelCache(capacity=300_000))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(read_frame_number, video.get_frames(range(0, 100, 3)))) == [
            *range(0, 100, 3)
        ]
    if Path("/proc/self/fd").exists():
        assert str(clip) not in {os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()}
    assert list(clip.parent.iterdir()) == [clip]


async def test_every_source_type_gives_the_same_video(clip, tmp_path):
    data = clip.read_bytes()
    (misnamed := tmp_path / "concat: no ending").write_bytes(data)
    inline = f"data:video/mp4;base64,{base64.b64encode(data).decode()}"
    given = (clip, str(clip), clip.as_uri(), data, inline, misnamed)
    videos = [(await load_media_source(source, PixelCache()))[0] for source in given]
    assert len({video.id for video in videos}) == 1
    assert {read_frame_number(video.frame(77)) for video in videos} == {77}
    assert looks_like_media("holiday.MOV")
    assert not looks_like_media("What is in holiday.mov")


def test_file_modified_while_in_use_is_detected(tmp_path):
    before = open_video_file(write_numbered_video(tmp_path / "a.mp4", 10))
    assert open_video_file(write_numbered_video(tmp_path / "a.mp4", 20)).id != before.id
    with pytest.raises(MediaError, match="changed or removed while in use"):
        before.frame(3).pixels()


def first_part(path, **options):
    data = write_numbered_video(path, 200, **options).read_bytes()
    return data[: len(data) * 2 // 3]


def unknown_codec(path):
    return (
        write_numbered_video(path, 5)
        .read_bytes()
        .replace(b"avc1", b"zzzz")
        .replace(b"avcC", b"zzzC")
    )


@pytest.mark.parametrize(
    ("name", "make", "said"),
    [
        ("a.mp4", first_part, "cut off"),
        ("a.mp4", lambda path: first_part(path, movflags="faststart"), "cut off"),
        ("a.mkv", first_part, "cut off"),
        ("a.mp4", unknown_codec, "codec is unknown"),
        ("a.mp4", lambda _: b"", "empty"),
        ("a.mp4", lambda _: b"some notes\n" * 99, "not a video"),
        ("a.mp4", lambda _: b"<html>Sign in</html>", "web page"),
        ("a.mp4", lambda _: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
async def test_bad_file_gives_a_one_line_error(tmp_path, capfd, name, make, said):
    (path := tmp_path / name).write_bytes(make(path))
    capfd.readouterr()
    for attempt in (
        load_media_source(path, PixelCache()),
        load_video(path.read_bytes(), PixelCache()),
    ):
        with pytest.raises(MediaError, match=said) as caught:
            await attempt
        assert "\n" not in str(caught.value)
    assert capfd.readouterr().err == ""


async def test_a_playlist_does_not_open_the_files_that_it_names(tmp_path):
    write_numbered_video(tmp_path / "other.mp4", 3)
    (path := tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(MediaError, match="not a video"):
        await load_video(path, PixelCache())


async def test_errors_name_missing_files_and_limits(clip, tmp_path, monkeypatch):
    with pytest.raises(MediaError, match=r"gone\.mp4: no such file"):
        await load_media_source(tmp_path / "gone.mp4", PixelCache())
    with pytest.raises(MediaError, match="this is a directory"):
        await load_video(tmp_path, PixelCache())
    monkeypatch.setattr(video_timeline, "MAX_VIDEO_FRAMES", 50)
    with pytest.raises(MediaError, match="more than 50 frames"):
        open_video_file(clip)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(MissingExtraError, match="'spatial' extra"):
        await load_media_source(clip, PixelCache())


def test_frame_files_are_decoded_only_when_used(tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(200)]
    for path in paths:
        path.write_text("not read")
    PIL.fromarray(numbered_frame(150)).save(paths[150])
    video = Video.from_frames("walk", paths, fps=10)
    frame = video.frame(video.index_at(15))
    assert (video.duration, read_frame_number(frame), frame.name) == (20, 150, "walk at 15 s")
    with pytest.raises(MediaError, match=r"7\.png"):
        video.frame(7)


def test_frames_without_times_are_given_none(tmp_path):
    PIL.fromarray(numbered_frame(1)).save(path := tmp_path / "a.jpg")
    video = Video.from_frames("walk", [path] * 3).with_settings(VideoSettings(max_fps=1))
    assert (video.fps, video.duration, video.frames[2].origin.seconds) == (None, None, None)
    with pytest.raises(InputError, match="without times"):
        video.seconds(1)
    with pytest.raises(InputError, match="one time for each frame"):
        Video.from_frames("walk", [path] * 2, [1, 0])
