"""Operation records: a new built-in tool needs only its tool, backend, record and settings."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import openvlharness
from openvlharness.backends.cache import CacheStore, ResultCache
from openvlharness.backends.operations import GROUNDING
from openvlharness.context import Context
from tests.support.images import as_image, draw_red_blue_halves
from tests.support.providers import call_reply
from tests.support.routers import server_process
from tests.support.stub_backends import StubBackends

TOOL = '''
from openvlharness.tools.base import Arguments, Capability, Evidence, ImageHandle

class WidthTool(Capability):
    """Measure an image's width."""

    name = "Width_Tool"

    class Args(Arguments):
        image_id: ImageHandle

    def __init__(self, ruler):
        self._ruler = ruler

    async def run(self, args, context):
        width = await self._ruler.measure(context.memory.image(args.image_id), context)
        return Evidence(f"The width is {width}.")
'''
BACKEND = """
import os

class Ruler:
    def __init__(self, unit):
        self._unit = unit

    async def measure(self, image, context):
        with open(os.environ["RULER_LOG"], "a") as log:
            print(os.getpid(), file=log)
        return f"{image.width} {self._unit}"

async def probe_ruler(ruler, context):
    from openvlharness.backends.probes import sample_image

    return f"measured {await ruler.measure(sample_image(), context)}"
"""
RECORD = """
from openvlharness.backends.ruler import Ruler, probe_ruler
from openvlharness.tools.width import WidthTool

WIDTH = operations.image_operation("width", "measure", str, lambda text, _: text, probe=probe_ruler)
VISION_RECIPES += (ToolRecipe(WidthTool, WIDTH, lambda _, build: Ruler(build.backends.ruler.unit)),)
"""
SETTINGS = """
from typing import Literal
from openvlharness.config.tools import ToolSection

class WidthToolSection(ToolSection):
    backend: Literal["ruler"] = "ruler"

class RulerSection(ConfigSection):
    unit: str = "px"

"""


def copy_package_with_new_tool(directory):
    package = shutil.copytree(Path(openvlharness.__file__).parent, directory / "openvlharness")
    (package / "tools/width.py").write_text(TOOL)
    (package / "backends/ruler.py").write_text(BACKEND)
    with (package / "builders/vision.py").open("a") as recipes:
        recipes.write(RECORD)
    source = (schema := package / "config/schema.py").read_text("utf-8")
    for pattern, replacement in (
        (
            r"^class ToolsSection\(.*\n",
            rf"{SETTINGS}\g<0>    width: WidthToolSection | None = None\n",
        ),
        (r"^class BackendsSection\(.*\n", r"\g<0>    ruler: RulerSection = RulerSection()\n"),
    ):
        source, count = re.subn(pattern, replacement, source, flags=re.MULTILINE)
        assert count == 1
    schema.write_text(source, "utf-8")


def test_a_new_built_in_tool_is_cached_routed_and_probed(tmp_path, provider):
    copy_package_with_new_tool(tmp_path / "source")
    (log := tmp_path / "calls.txt").touch()
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "source"), "RULER_LOG": str(log)}
    draw_red_blue_halves((300, 200)).save(photo := tmp_path / "photo.png")

    def config(**services):
        settings = {"capabilities": {"tools": {"width": {}}}, "services": services}
        (file := tmp_path / "config.json").write_text(json.dumps(settings))
        return "--config", file

    def ovl(*arguments):
        command = [sys.executable, "-m", "openvlharness", *map(str, arguments)]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)

    def ask(**services):
        """Return what the model was sent after it called the tool."""
        server = provider(
            call_reply("Width_Tool", image_id="input_image_1"), "<answer>wide</answer>"
        )
        models = {"main": {"name": "scripted", "base": server.url}}
        done = ovl("ask", photo, "How wide?", *config(models=models, **services))
        assert (done.returncode, done.stdout) == (0, "wide\n"), done.stderr
        return str(server.requests[-1])

    inches = {"ruler": {"unit": "in"}}
    with server_process("serve", "router", "--port", 0, *config(tools=inches), env=env) as router:
        assert "The width is 300 in." in ask(client={"base_url": router.url})
    assert log.read_text().split() == [str(router.pid)]

    assert "The width is 300 in." in ask(tools=inches)  # the router's result, from the cache
    assert log.read_text().split() == [str(router.pid)]
    assert "The width is 300 px." in ask()  # the backend's settings are in the cache key

    models = {"main": {"name": "scripted", "base": provider("").url}}
    assert re.search(r"ok +width +measured 448 px", ovl("doctor", *config(models=models)).stdout)


async def test_a_cached_backend_takes_arguments_by_position_or_keyword(tmp_path):
    scene, image = StubBackends(), as_image(draw_red_blue_halves())
    detector = GROUNDING.cached(scene, ResultCache(CacheStore(tmp_path, 10**8)), ["scene"])
    first = await detector.detect(image, phrase="red", context=Context())
    second = await detector.detect(image, "red", Context())
    assert scene.calls == ["detect"]
    assert second.boxes.tolist() == first.boxes.tolist()
