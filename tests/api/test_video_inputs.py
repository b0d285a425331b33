import base64

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image as PIL

from openvlharness.api.reasoner import build_question, parse_message
from openvlharness.base.errors import InputError, MediaError
from openvlharness.cli.main import run
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.services.chat_request import ChatCompletionRequest
from tests.support.providers import request_images

pytest.importorskip("av")

from tests.support.numbered_videos import numbered_frame, read_frame_number, write_numbered_video


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_numbered_video(tmp_path_factory.mktemp("clips") / "clip.mp4", 50)


@pytest.fixture
async def clip_url(clip):
    async def send(_):
        return web.FileResponse(clip)

    app = web.Application()
    app.router.add_get("/watch", send)
    async with TestServer(app) as server:
        yield str(server.make_url("/watch?key=secret"))


def parse_chat_request(url):
    parts = [{"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return ChatCompletionRequest.parse({"messages": [{"role": "user", "content": parts}]})


@pytest.mark.parametrize("strategy", ["direct", "tools"])
def test_a_model_sees_the_key_frames_of_each_video(provider, agent_for, clip, strategy):
    server = provider("<answer>x</answer>")
    agent = agent_for(server, {"video": {"key_frames": 3}}, strategy=strategy)
    pictures = [PIL.fromarray(numbered_frame(index)) for index in range(2)]
    videos = [{"type": "video", "value": str(clip)}, {"type": "video", "value": pictures, "fps": 4}]
    assert agent.generate([*videos, "What happens?"])["prediction"] == "x"
    assert len(request_images(server.requests[-1])) == 3 + 2
    assert "at 1.96 s" in str(server.requests[-1])
    assert "at 0.25 s" in str(server.requests[-1])


async def test_a_video_url_is_downloaded(clip_url):
    for item in ({"type": "video", "value": clip_url}, {"type": "image", "value": clip_url}):
        video, _ = (await build_question(parse_message([item, "What?"]), PixelCache())).parts
        assert (read_frame_number(video.frame(30)), "secret" in video.name) == (30, False)


@pytest.mark.parametrize(
    ("item", "said"),
    [
        ({"value": []}, "at least one frame"),
        ({"value": ["gone.png"]}, r"gone\.png"),
        ({"value": ["a.png"], "fps": "fast"}, "fps is a number"),
        ({"value": ["a.png"], "fps": 0}, "above 0"),
        ({"value": 7}, "int is not a video"),
    ],
)
async def test_a_wrong_item_is_explained(item, said):
    with pytest.raises(InputError, match=said):
        await build_question(parse_message([{"type": "video", **item}, "What?"]), PixelCache())


async def test_a_remote_caller_sends_a_video_but_names_no_local_one(clip, clip_url):
    inline = f"data:video/mp4;base64,{base64.b64encode(clip.read_bytes()).decode()}"
    video, _ = (await parse_chat_request(inline).to_question(PixelCache())).parts
    assert video.total_frames == 50
    for url, said in ((str(clip), "data URL"), (clip.as_uri(), "data URL"), (clip_url, "public")):
        with pytest.raises(MediaError, match=said):
            await parse_chat_request(url).to_question(PixelCache())


def test_the_command_gives_a_cut_off_file_one_line(provider, clip, tmp_path, capfd):
    (cut := tmp_path / "cut.mp4").write_bytes(clip.read_bytes()[:900])
    server = provider()
    assert run(["ask", str(cut), "What?", "--base-url", server.url, "--model", "m"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert "cut.mp4: the video is damaged or cut off" in line
    assert not server.requests
