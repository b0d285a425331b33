"""A real `ovl serve mcp` process, through the official client."""

import base64
import io
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from mcp import Client, StdioServerParameters, stdio_client
from PIL import Image

from openvlharness.cli.main import run
from openvlharness.sandbox.guest.confine import confinement_problem
from tests.support.http import Http, serve_http
from tests.support.images import BLUE, draw_red_blue_halves, file_bytes, is_near_colour, pdf_bytes
from tests.support.numbered_videos import write_numbered_video

COMMAND = "-m", "openvlharness", "serve", "mcp"
OWN = {"Load_Image_Tool", "List_Memory_Tool", "Clear_Memory_Tool"}
PNG = file_bytes(draw_red_blue_halves())
DATA_URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


def connect(*options, mode="auto", **environment):
    arguments, env = [*COMMAND, *map(str, options)], {**os.environ, **environment}
    server = StdioServerParameters(command=sys.executable, args=arguments, env=env)
    return Client(stdio_client(server, sys.__stderr__), mode=mode)


def result_text(result):
    return "\n".join(block.text for block in result.content if block.type == "text")


def result_images(result):
    blocks = [block for block in result.content if block.type == "image"]
    opened = [Image.open(io.BytesIO(base64.b64decode(block.data))) for block in blocks]
    assert [block.mime_type for block in blocks] == [Image.MIME[p.format] for p in opened]
    return opened


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_tools_share_one_memory_and_return_images(mode, tmp_path):
    (tmp_path / "doc.pdf").write_bytes(
        pdf_bytes([draw_red_blue_halves((100 * n, 100)) for n in (1, 2, 3)])
    )
    noise = np.random.default_rng(0).integers(0, 256, (1500, 2000, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "large.jpg")
    async with connect("--tools", "zoom", "--folder", tmp_path, mode=mode) as client:
        assert {tool.name for tool in (await client.list_tools()).tools} == {
            "Zoom_In_Tool",
            "Frame_View_Tool",
            *OWN,
        }
        loaded = await client.call_tool("Load_Image_Tool", {"source": DATA_URL})
        assert "input_image_1: 200 wide by 100 high" in result_text(loaded)
        zoomed = await client.call_tool("Zoom_In_Tool", {"coords": [600, 0, 1000, 1000]})
        assert is_near_colour(result_images(zoomed)[0].getpixel((5, 5)), BLUE)
        assert (
            "- tool_generated_image_1: crop [550, 0, 1000, 1000] of input_image_1"
            in result_text(zoomed)
        )

        pages = await client.call_tool("Load_Image_Tool", {"source": "doc.pdf", "pages": "2-"})
        assert len(result_images(pages)) == 2
        assert "input_image_3 (page 3)" in result_text(pages)
        large = await client.call_tool("Load_Image_Tool", {"source": str(tmp_path / "large.jpg")})
        assert "2000 wide by 1500 high" in result_text(large)
        assert len(large.model_dump_json()) < 1_000_000
        assert "input_image_4" in result_text(await client.call_tool("List_Memory_Tool"))

        await client.call_tool("Clear_Memory_Tool")
        assert "no images" in result_text(await client.call_tool("List_Memory_Tool"))
        for name, arguments, words in [
            ("Zoom_In_Tool", {"coords": [0, 0, 9, 9]}, "There are no images"),
            ("Zoom_In_Tool", {"coords": "left"}, "invalid_tool_arguments"),
            ("Zoom_Tool", {}, "did you mean 'Zoom_In_Tool'"),
            ("Load_Image_Tool", {"source": "missing.png"}, "no such file"),
        ]:
            failed = await client.call_tool(name, arguments)
            assert failed.is_error
            assert words in result_text(failed)


async def test_only_the_allowed_folder_and_public_addresses_are_read(tmp_path):
    (allowed := tmp_path / "photos").mkdir()
    (outside := tmp_path / "photos-private.png").write_bytes(PNG)
    (allowed / "link.png").symlink_to(outside)
    fetched = []
    with serve_http(lambda received: fetched.append(received) or Http(200, PNG)) as url:
        async with connect("--tools", "zoom", "--folder", allowed) as client:
            for source in (outside, outside.as_uri(), f"../{outside.name}", "link.png", "a\0"):
                result = await client.call_tool("Load_Image_Tool", {"source": str(source)})
                assert result.is_error
                assert f"only under {allowed}" in result_text(result)
            result = await client.call_tool("Load_Image_Tool", {"source": f"{url}/a.png"})
    assert (result.is_error, fetched) == (True, [])


async def test_with_no_model_nothing_is_downloaded_and_there_is_no_coding(tmp_path):
    async with connect(HF_HOME=str(tmp_path), HF_HUB_OFFLINE="1") as client:
        names = {tool.name for tool in (await client.list_tools()).tools}
        refused = await client.call_tool("Load_Image_Tool", {"source": "a.png"})
    assert names >= {"Zoom_In_Tool", *OWN}
    assert "Python_Coding_Agent_Tool" not in names
    assert "--folder" in result_text(refused)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(bool(confinement_problem()), reason="code cannot be confined here")
async def test_with_a_model_code_computes_on_memory_and_a_slow_call_reports(provider):
    def slowly(_):
        deadline = time.monotonic() + 60
        while not beats and time.monotonic() < deadline:
            time.sleep(0.05)
        return "```python\nprint(open_image('input_image_1').width * 3)\n```"

    async def on_progress(progress, total, message):
        beats.append(progress)

    beats, server = [], provider(slowly)
    async with connect("--tools", "coding", "--model", "m", "--base-url", server.url) as client:
        await client.call_tool("Load_Image_Tool", {"source": DATA_URL})
        result = await client.call_tool(
            "Python_Coding_Agent_Tool", {"objective": "Triple it"}, progress_callback=on_progress
        )
    assert "Output:\n600" in result_text(result)
    assert beats[0] == 1


@pytest.mark.parametrize("ending", ["end of input", signal.SIGTERM])
def test_the_server_exits_quietly(ending):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    client = {"protocolVersion": "2025-06-18", "capabilities": {}}
    client["clientInfo"] = {"name": "test", "version": "1"}
    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": client}
    with subprocess.Popen([sys.executable, *COMMAND, "--tools", "zoom"], **pipes) as process:
        try:
            print(json.dumps(hello), file=(stdin := io.TextIOWrapper(process.stdin)), flush=True)
            assert json.loads(process.stdout.readline())["result"]["instructions"]
            stdin.close() if ending == "end of input" else process.send_signal(ending)
            assert process.wait(60) == (0 if ending == "end of input" else 130)
        finally:
            process.kill()
        assert b"Traceback" not in process.stderr.read()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--tools", "coding", "--unconfined-code"], "give --model"),
        (["--folder", "nowhere"], "no such directory"),
        (["--strategy", "guided"], "leave --strategy out"),
    ],
)
def test_bad_input_gives_a_clear_error(options, words, capsys):
    assert run(["serve", "mcp", *options]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.weights
async def test_boxes_come_as_structured_content_and_a_video_is_viewed(examples, tmp_path):
    write_numbered_video(tmp_path / "clip.mp4", 75)
    folders = "--folder", examples, "--folder", tmp_path
    async with connect("--tools", "grounding,zoom", *folders) as client:
        await client.call_tool("Load_Image_Tool", {"source": str(examples / "coffee.png")})
        found = await client.call_tool("Visual_Grounding_Tool", {"query": "cup"})
        (region,) = found.structured_content["regions"]
        assert region["box_pixels"] == pytest.approx([172, 18, 411, 287], abs=5)
        await client.call_tool("Load_Image_Tool", {"source": str(tmp_path / "clip.mp4")})
        viewed = await client.call_tool("Frame_View_Tool", {"seconds": [1, 2]})
        assert len(result_images(viewed)) == 2
