"""Plain functions as tools: their schemas, arguments, results and errors, under each solver."""

import asyncio
import functools
import os
import sys
import threading
from collections.abc import Sequence
from datetime import date
from typing import Annotated, Literal

import numpy as np
import pytest
from PIL import Image as PIL
from PIL import ImageStat
from pydantic import BaseModel, Field

from openvlharness import Context, Evidence, Image, InputError, ToolError, build_agent
from openvlharness.tools.function import as_tool
from openvlharness.trajectory.events import ToolReturned, events_of_type
from tests.support.code_agent import cell_reply, needs_confinement, submit_reply
from tests.support.http import Http, serve_http
from tests.support.providers import call_reply, request_images, text_of
from tests.support.teams import replies_by_role, with_role_markers

ANSWER = "<answer>done</answer>"
BLACK, WHITE = PIL.new("RGB", (40, 20)), PIL.new("RGB", (30, 10), "white")


def brightness(photo: Image, scale: float = 1.0) -> float:
    """Measure how bright an image is.

    Args:
        photo: The image to measure.
        scale: A factor for the result,
            such as 0.5.

    Returns:
        The mean, from 0 to 255.
    """
    return ImageStat.Stat(photo.pixels().convert("L")).mean[0] * scale


@pytest.fixture
def result_of(provider, agent_for):
    """Have a scripted model call a function once, and return the recorded result."""

    def run(function, /, **arguments):
        server = provider(call_reply(as_tool(function).name, **arguments), ANSWER)
        answer = agent_for(server, tools=[function]).ask(BLACK, WHITE, "Which?")
        assert answer.text == "done"
        return events_of_type(answer.events, ToolReturned)[0]

    return run


def test_the_model_is_offered_the_signature_and_docstring(provider, agent_for):
    server = provider(call_reply("brightness", photo="input_image_2", scale=0.5), ANSWER)
    agent_for(server, tools=[brightness]).ask(BLACK, WHITE, "Which is brighter?")
    offered = server.requests[0]["tools"][0]["function"]
    assert offered["name"] == "brightness"
    assert (
        offered["description"]
        == "Measure how bright an image is. Returns: The mean, from 0 to 255."
    )
    assert offered["parameters"]["required"] == ["photo"]
    assert offered["parameters"]["properties"] == {
        "photo": {
            "type": "string",
            "description": "The image to measure. Given by image id, such as input_image_1.",
        },
        "scale": {
            "type": "number",
            "default": 1.0,
            "description": "A factor for the result, such as 0.5.",
        },
    }
    assert "127.5" in text_of(server.requests[1])


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    n: How many.",
        "Parameters\n----------\nn : int\n    How many.",
        ":param n: How many.",
    ],
)
def test_google_numpy_and_sphinx_docstrings_describe_arguments(section):
    def repeat(n: int): ...

    repeat.__doc__ = f"Repeat it.\n\nMore: detail.\n\n{section}"
    tool = as_tool(repeat)
    assert tool.description == "Repeat it. More: detail."
    assert tool.schema["properties"]["n"]["description"] == "How many."


def test_annotated_describes_and_constrains_arguments(result_of):
    def pick(a: Annotated[int, "First."], b: Annotated[int, Field(gt=0, description="Second.")]):
        """Pick.

        Args:
            a: Overridden.
        """

    properties = as_tool(pick).schema["properties"]
    assert [properties[key]["description"] for key in "ab"] == ["First.", "Second."]
    assert "b: " in result_of(pick, a=1, b=0).error.message


def test_an_optional_annotated_parameter_keeps_its_description():
    def paint(mask: Annotated[Image, "A mask."] | None = None, n: Annotated[int, "N."] | None = 1):
        """Paint."""

    properties = as_tool(paint).schema["properties"]
    assert properties["mask"]["description"].startswith("A mask. Given by image id")
    assert properties["n"] == {"type": "integer", "default": 1, "description": "N."}


class Point(BaseModel):
    x: int


def test_arguments_arrive_as_their_annotated_types(result_of):
    received = []

    def plan(json: date, /, context: Context, _at: Point, *, schema: Literal["a", "b"] = "a"):
        """Plan."""
        received.extend([json, _at, schema, context.memory.image("input_image_1").size])

    assert list(as_tool(plan).schema["properties"]) == ["json", "_at", "schema"]
    assert result_of(plan, json="2024-03-01", _at={"x": "3"}).text == "Done."
    assert received == [date(2024, 3, 1), Point(x=3), "a", (40, 20)]


def test_image_parameters_may_be_lists_optional_or_pillow(result_of):
    def sizes(views: "Sequence[Image]", drawn_on: PIL.Image, mask: Image | None = None):
        """List sizes."""
        drawn_on.paste("red", (0, 0, 30, 10))
        return [view.width for view in views], mask, views[0].pixels().getpixel((0, 0))

    both = ["input_image_2", "input_image_1"]
    result = result_of(sizes, views=both, drawn_on="input_image_2")
    assert result.text == "[[30, 40], null, [255, 255, 255]]"
    missing = result_of(sizes, views=both, drawn_on="input_image_9")
    assert missing.error.code == "unresolved_image_reference"


@pytest.mark.parametrize(
    ("value", "text", "image_count"),
    [
        ("café", "café", 0),
        (0, "0", 0),
        (False, "false", 0),
        ([], "[]", 0),
        (2**70, str(2**70), 0),
        ({"né": np.float32(0.5), "at": np.arange(2)}, '{"né": 0.5, "at": [0, 1]}', 0),
        (Point(x=1), '{"x": 1}', 0),
        (Evidence("As is."), "As is.", 0),
        (PIL.new("RGB", (9, 9), "red"), "Attached: tool_generated_image_1", 1),
        (("Look.", PIL.new("L", (9, 9))), "Look.\nAttached: tool_generated_image_1", 1),
    ],
)
def test_return_values_become_evidence(result_of, value, text, image_count):
    async def fetch():
        """Fetch."""
        return value

    result = result_of(fetch)
    assert (result.text, len(result.images), result.error) == (text, image_count, None)


def test_a_returned_image_is_shown_and_a_value_is_stored(provider, agent_for):
    def corner(photo: Image):
        """Crop a corner."""
        return photo.crop((0, 0, 10, 10)), {"side": 10}

    server = provider(call_reply("corner", photo="input_image_1"), ANSWER)
    answer = agent_for(server, tools=[corner]).ask(BLACK, "What is there?")
    assert len(request_images(server.requests[1])) == 2
    assert events_of_type(answer.events, ToolReturned)[0].values == ("corner_result",)


def test_failures_are_reported_to_the_model(result_of):
    def fail(politely: bool):
        """Fail."""
        if politely:
            raise ToolError("no such part")
        return {"lock": threading.Lock()}

    assert result_of(fail, politely=True).error.message == "no such part"
    assert "return text, JSON values, images" in result_of(fail, politely=False).error.message


def test_a_sync_function_runs_off_the_event_loop(result_of):
    def where():
        """Say where this runs."""
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        return "in a thread"

    assert result_of(where).text == "in a thread"


def test_methods_partials_and_decorated_functions_are_tools(result_of):
    class Shop:
        async def price(self, item: str, key: str):
            """Look up a price."""
            return f"{item} {key}"

    bound = functools.partial(Shop().price, key="hidden-key")
    assert "key" not in str(as_tool(bound).schema)
    assert result_of(bound, item="tea").text == "tea hidden-key"
    assert result_of(functools.cache(brightness), photo="input_image_1").text == "0.0"


def undocumented(n: int): ...
def untyped(n):
    "Go."


def variadic(*names: str):
    "Go."


def array(values: np.ndarray):
    "Go."


def nested(views: dict[str, Image]):
    "Go."


def unresolved(value: "Missing"):  # noqa: F821
    "Go."


def generator():
    """Go."""
    yield 1


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([lambda: 1], "define it with def"),
        ([undocumented], "undocumented cannot be a tool: give it a docstring"),
        ([untyped], "give its parameter 'n' a type annotation"),
        ([variadic], r"cannot fill \*names"),
        ([array], "cannot be written as JSON .*ndarray"),
        ([nested], "make 'views' an Image, or a list of them"),
        ([unresolved], "'value' must be imported at module level"),
        ([generator], "it is a generator"),
        ([max], "max cannot be a tool"),
        ([Point], "is not a tool: give a function"),
        ([brightness, brightness], "two tools are named brightness"),
        (brightness, "tools takes a list"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_at_once(runtime, tools, message):
    with pytest.raises(InputError, match=message):
        build_agent(tools=tools, runtime=runtime)


@needs_confinement
def test_a_cell_calls_a_function_with_an_image(provider, agent_for):
    server = provider(
        cell_reply("ReturnAnswer(tools.brightness(InputImages[0], scale=2).data['value'])")
    )
    config = {"code": {"planning": False}}
    agent = agent_for(server, config, strategy="code", tools=[brightness])
    assert float(agent.ask(WHITE, "How bright?").text) == 510


@needs_confinement
def test_a_cell_cannot_pass_a_url_as_an_image(provider, agent_for):
    with serve_http(Http()) as url:
        server = provider(cell_reply(f"tools.brightness('{url}/a.png')"), submit_reply("x"))
        config = {"code": {"planning": False}}
        agent_for(server, config, strategy="code", tools=[brightness]).ask(WHITE, "How bright?")
    assert "brightness() takes a picture, not an address" in text_of(server.requests[1])


def test_team_members_call_a_function(provider, agent_for):
    server = provider(
        replies_by_role(solver=[call_reply("brightness", photo="input_image_1"), ANSWER])
    )
    team = with_role_markers(agent_for(server, tools=[brightness], topology="single"))
    assert team.ask(WHITE, "How bright?").text == "done"
    assert "255.0" in text_of(server.requests[1])


PLUGIN = '''
from openvlharness import Image

def width(photo: Image) -> int:
    """Measure an image's width."""
    return photo.width

def factory():
    return width
'''


@pytest.mark.parametrize("target", ["width", "factory"])
async def test_an_mcp_client_calls_a_function_from_an_entry_point(tmp_path, target):
    from mcp import Client, StdioServerParameters, stdio_client

    (tmp_path / "ruler.py").write_text(PLUGIN)
    (metadata := tmp_path / "ruler-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: ruler\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[openvlharness.tools]\nruler = ruler:{target}\n")
    WHITE.save(tmp_path / "white.png")
    server = StdioServerParameters(
        command=sys.executable,
        args=["-m", "openvlharness", "serve", "mcp", "--tools", "ruler", "--folder", str(tmp_path)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
    )
    async with Client(stdio_client(server, sys.__stderr__)) as client:
        await client.call_tool("Load_Image_Tool", {"source": "white.png"})
        result = await client.call_tool("width", {"photo": "input_image_1"})
    assert (result.is_error, result.content[0].text) == (False, "30")
