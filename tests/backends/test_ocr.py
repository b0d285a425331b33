import json
import sys

import pytest
from PIL import Image as PIL
from PIL import ImageDraw, ImageFont

from openvlharness.backends import ocr
from openvlharness.backends.ocr import RapidOcr
from openvlharness.base.errors import MissingExtraError, UnavailableError
from openvlharness.media.geometry import as_boxes, iou

BILL = [("Coffee", "3.50"), ("Walnut cake", "4.25"), ("Water", "1.00"), ("Total", "8.75")]


def draw_page(size, *pieces, letters=28):
    """Draw each (x, y, text) on a page, and return the image and the boxes."""
    pixels, font = PIL.new("RGB", size, "white"), ImageFont.load_default(letters)
    pen = ImageDraw.Draw(pixels)
    for x, y, text in pieces:
        pen.text((x, y), text, "black", font)
    return pixels, as_boxes([pen.textbbox((x, y), text, font) for x, y, text in pieces])


@pytest.fixture
def run_ocr(weights, image_of, context):
    return lambda pixels: RapidOcr(weights).read(image_of(pixels), context)


@pytest.mark.weights
@pytest.mark.parametrize("degrees", [0, -7, 93, 180])
async def test_rows_stay_together_on_a_turned_page(run_ocr, degrees, capfd):
    pieces = [
        (x, 60 + 40 * row, text)
        for row, cells in enumerate(BILL)
        for x, text in zip((40, 640), cells, strict=True)
    ]
    pixels, _ = draw_page((760, 280), *pieces)
    transcript = await run_ocr(
        pixels.rotate(degrees, PIL.Resampling.BICUBIC, True, fillcolor="white")
    )
    assert transcript.text == "\n".join(" ".join(cells) for cells in BILL)
    assert [region.text for region in transcript.regions] == [text for *_, text in pieces]
    assert transcript.model == "RapidOCR"
    assert capfd.readouterr() == ("", "")


@pytest.mark.weights
@pytest.mark.parametrize(
    ("size", "x", "y", "letters"),
    [
        ((56, 14), 1, 0, 12),
        ((4000, 24), 3500, 0, 20),
        ((6000, 4000), 4000, 3000, 90),
        ((1000, 330), 20, 0, 260),
    ],
    ids=["tiny", "sliver", "lone word", "huge letters"],
)
async def test_regions_are_in_the_pixels_of_the_image(run_ocr, size, x, y, letters):
    pixels, boxes = draw_page(size, (x, y, "Gate 42"), letters=letters)
    transcript = await run_ocr(pixels)
    assert transcript.text == "Gate 42"
    found = as_boxes([region.box for region in transcript.regions])
    assert iou(as_boxes([*found[:, :2].min(axis=0), *found[:, 2:].max(axis=0)]), boxes) > 0.4


@pytest.mark.weights
async def test_a_shrunk_image_keeps_its_own_pixels(run_ocr, monkeypatch):
    monkeypatch.setattr(ocr, "MAX_PASS_PIXELS", 200_000)
    pixels, boxes = draw_page((4000, 3000), (300, 400, "North"), (3000, 2500, "South"), letters=160)
    transcript = await run_ocr(pixels)
    assert transcript.text == "North\nSouth"
    found = as_boxes([region.box for region in transcript.regions])
    assert (iou(found, boxes).diagonal() > 0.4).all()


@pytest.mark.weights
async def test_a_tall_image_keeps_each_line_once(run_ocr, monkeypatch):
    monkeypatch.setattr(ocr, "MAX_PASS_PIXELS", 600_000)  # strips, at a fraction of the cost
    monkeypatch.setattr(ocr, "TARGET_SHORT_SIDE", 0)
    lines = [(20, y, f"Line {y}") for y in (5, 700, 1485, 1730, 2400, 2960)]
    pixels, boxes = draw_page((240, 3000), *lines)
    transcript = await run_ocr(pixels)
    assert transcript.text.splitlines() == [text for *_, text in lines]
    found = as_boxes([region.box for region in transcript.regions])
    assert (iou(found, boxes).diagonal() > 0.4).all()


@pytest.mark.weights
@pytest.mark.parametrize("size", [(1, 1), (2, 3000), (30_000, 1), (150, 50)])
async def test_an_image_without_text_reads_as_empty(run_ocr, size):
    transcript = await run_ocr(PIL.radial_gradient("L").resize(size).convert("RGB"))
    assert (transcript.text, transcript.regions) == ("", ())


@pytest.mark.weights
async def test_a_real_receipt_has_its_total_in_one_row(run_ocr, shared_data):
    folder = shared_data / "text_images"
    receipt = json.loads((folder / "labels.jsonl").read_text().splitlines()[0])
    with PIL.open(folder / receipt["image"]) as pixels:
        rows = (await run_ocr(pixels.convert("RGB"))).text.upper().splitlines()
    assert any("TOTAL" in row and receipt["fields"]["total"] in row for row in rows)


def test_the_engine_gets_bgr_pixels():
    assert ocr._pad_to_bgr(PIL.new("RGB", (4, 4), (255, 0, 9)))[17, 17].tolist() == [9, 0, 255]


def test_missing_models_are_not_downloaded(tmp_path):
    with pytest.raises(UnavailableError, match="reinstall rapidocr"):
        ocr._bundled_model_path(tmp_path, "Det")


async def test_without_the_package_the_extra_is_named(run_ocr, monkeypatch):
    assert ocr.is_rapid_ocr_installed()
    monkeypatch.setitem(sys.modules, "rapidocr", None)
    assert not ocr.is_rapid_ocr_installed()
    with pytest.raises(MissingExtraError, match="documents"):
        await run_ocr(PIL.new("RGB", (9, 9)))
