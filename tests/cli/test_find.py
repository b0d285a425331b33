import json

import pytest
from PIL import Image as PIL

from openvlharness import build_agent
from openvlharness.backends.protocols import UnknownPhraseError
from openvlharness.base.errors import InputError, ToolError
from openvlharness.builders import counting
from openvlharness.cli.main import run
from openvlharness.media.detections import TextRegion, Transcript
from tests.support.images import SquareFinder, draw_squares, pdf_bytes
from tests.support.trays import PILLS, PillCounter, draw_tray


@pytest.fixture
def find(capsys, tmp_path, monkeypatch):
    draw_tray().save(tmp_path / "tray.png")
    (tmp_path / "two.pdf").write_bytes(pdf_bytes([draw_tray()] * 2))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(counting, "build_counter", lambda *_: PillCounter(unreliable="it is dark"))
    return lambda *arguments: (run(["find", *arguments]), *capsys.readouterr())


def test_the_count_comes_first_and_doubts_go_to_stderr(find):
    status, out, err = find("tray.png", "pills", "--like", "30,40,74,84")
    assert (status, out.splitlines()[:2]) == (0, ["5", "30,40,74,84\t0.90\tpills"])
    assert err == "The count may be wrong: it is dark\n"


def test_json_and_the_drawing(find):
    status, out, _ = find("tray.png", "--like", "30,40,74,84", "--json", "--draw", "out.png")
    result = json.loads(out)
    assert (status, result["count"], result["labels"]) == (0, 5, ["object"] * 5)
    assert result["boxes"] == sorted(map(list, PILLS))
    assert PIL.open("out.png").getpixel((30, 62)) == (0, 229, 255)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tray.png", "--like", "1,2,3"], "four numbers"),
        (["tray.png", "--like", "50,50,10,10"], "no area"),
        (["tray.png", "--like", "nan,0,10,10"], "no area"),
        (["tray.png", "--like", "500,500,600,600"], "340x280"),
        (["tray.png", "--draw", "tray.png"], "overwrite"),
        (["tray.png", "--draw", "notes.txt"], ".png"),
        (["two.pdf", "rent"], "2 pages"),
        (["missing.jpg", "cups"], "missing.jpg"),
    ],
)
def test_wrong_input_is_named(find, arguments, cause):
    status, out, err = find(*arguments)
    assert (status, out) == (2, "")
    assert cause in err


class Screen:
    """A detector that knows only squares, and OCR that reads the given lines."""

    def __init__(self, *lines):
        self.regions = tuple(
            TextRegion(text, (0, 40 * row, 10 * len(text), 40 * row + 20), 0.9)
            for row, text in enumerate(lines)
        )

    async def detect(self, image, phrase, context):
        if "square" not in phrase:
            raise UnknownPhraseError(phrase, "this detector")
        return await SquareFinder().detect(image, phrase, context)

    async def read(self, image, context):
        return Transcript(image, "\n".join(each.text for each in self.regions), self.regions)


@pytest.mark.parametrize(
    ("phrase", "labels"),
    [
        ("save changes", ("Save changes",)),
        ("the Save changes button", ("Save changes",)),
        ("total", ("Total", "TOTAL")),
        ("the word cup", ("cup",)),
        ("$5.00 (net)", ("$5.00 (net)",)),
        ("合計", ("合計",)),
        ("Tesla", ()),
    ],
)
def test_printed_words_are_found_whole(runtime, phrase, labels):
    screen = Screen("Save changes", "Subtotal Total", "TOTAL $5.00 (net)", "a cup", "税込合計金額")
    agent = build_agent(backends={"grounding": screen, "ocr": screen}, runtime=runtime)
    found = agent.find(draw_squares(), phrase)
    assert found.labels == labels
    if phrase == "total":
        assert found.boxes[0].tolist() == pytest.approx([90, 40, 140, 60])


def test_in_a_photo_an_unknown_phrase_is_not_absent(runtime):
    agent = build_agent(backends={"grounding": Screen(), "ocr": Screen()}, runtime=runtime)
    with pytest.raises(ToolError, match="may be there"):
        agent.find(draw_squares(), "unicorns")


@pytest.mark.parametrize("like", [[1, 2, 3], "1,2,3,4", [[1, 2, 3, 4], [5]], list(range(8))])
def test_malformed_examples_are_refused(runtime, like):
    with pytest.raises(InputError, match="like takes boxes"):
        build_agent(runtime=runtime).find(draw_tray(), like=like)
