import asyncio

from PIL import Image as PIL

from openvlharness.base.errors import UnavailableError
from openvlharness.media.detections import TextRegion, Transcript
from openvlharness.tools.base import Evidence, Toolbox
from openvlharness.tools.ocr import TextRecognitionTool
from openvlharness.tools.zoom import ZoomInTool
from tests.support.images import as_image


def make_photos(count):
    return [as_image(PIL.new("RGB", (40, 30), (shade, 0, 0))) for shade in range(count)]


class SizeReader:
    async def read(self, image, context):
        text = f"{image.width} wide"
        return Transcript(image, text, (TextRegion(text, (1, 2, 3, 4), 0.9),), "sizes")


class Open:
    """A question's own tool, with the name of a builtin."""

    name, description = "open", "Opens a drawer."

    @property
    def schema(self):
        properties = {"force": {"type": "number", "default": 1}, "drawer": {"type": "integer"}}
        return {"type": "object", "properties": properties, "required": ["drawer"]}

    async def run(self, args, context):
        return Evidence("A sock.", [PIL.new("RGB", (5, 6), "blue")], data=args)


def test_vlm_asks_without_history_in_the_right_role(kernel_for):
    asked = []

    async def ask(role, messages, context):
        asked.append(
            (role, [m.role for m in messages], len(messages[1].image_parts), messages[1].text)
        )
        return " (10, 20) "

    kernel = kernel_for(*make_photos(10), ask=ask)
    outcome = kernel.ok(
        "a = vlm.locate(InputImages, 'Cup?'); vlm.ask_with_thinking(InputImages[0], 'Why?')"
    )
    turns = ["system", "user"]
    assert asked == [("vlm_grounding", turns, 8, "Cup?"), ("vlm", turns, 1, "Why?")]
    assert "first 8 of 10" in outcome.stdout
    assert "Q: Cup?\n[vlm.locate] A: (10, 20)" in outcome.stdout
    assert (outcome.tool_calls, kernel.value("a")) == (2, "(10, 20)")
    assert kernel.called == ["vlm.locate", "vlm.ask_with_thinking"]


def test_a_failed_vlm_call_returns_an_error_and_the_call_limit_raises(kernel_for):
    async def ask(*_):
        raise UnavailableError("the server is down")

    kernel = kernel_for(*make_photos(1), ask=ask)
    reply = kernel.value("vlm.locate(InputImages, 'Cup?')")
    assert reply.startswith("[VLM Error]")
    assert "the server is down" in reply
    assert "no tool calls" in kernel.error("while 1: vlm.locate(InputImages, 'Cup?')", calls_left=2)


def test_the_cells_clock_stops_during_a_host_call(kernel_for):
    async def ask(*_):
        await asyncio.sleep(1.3)
        return "late"

    assert (
        kernel_for(*make_photos(1), ask=ask, cell_seconds=1).value("vlm.locate(InputImages, '?')")
        == "late"
    )


def test_ocr_reads_inputs_and_images_that_a_cell_made(kernel_for):
    kernel = kernel_for(
        *make_photos(2), toolbox=Toolbox([TextRecognitionTool(SizeReader()), ZoomInTool()])
    )
    assert "- tools.OCR(image): Read the text" in kernel.session.sections()["other_tools"]
    assert "tools.Zoom" not in kernel.session.sections()["other_tools"]
    outcome = kernel.ok(
        "a, b = OCR(InputImages[1]), tools.OCR(image=InputImages[0].crop((0, 0, 9, 9)))"
    )
    assert outcome.tool_calls == 2
    assert kernel.value("a, b, b.boxes, b.labels") == (
        "40 wide",
        "9 wide",
        [(1, 2, 3, 4)],
        ["9 wide"],
    )
    assert kernel.called == ["OCR_Tool"] * 2
    assert "not an address" in kernel.error("OCR('http://127.0.0.1:1/a.png')")


def test_a_questions_own_tool_is_a_function(kernel_for):
    kernel = kernel_for(toolbox=Toolbox([Open()]))
    assert "- tools.open(drawer, force=1): Opens" in kernel.session.sections()["other_tools"]
    outcome = kernel.ok("r = tools.open(np.int64(2), force=0.5); show(r.images); open('f', 'w')")
    assert outcome.shown[0].image.size == (5, 6)
    assert kernel.value("r.splitlines()[0], r.data") == ("A sock.", {"drawer": 2, "force": 0.5})
    assert "drawer" in kernel.error("tools.open('top')")
