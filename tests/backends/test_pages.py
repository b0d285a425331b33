import gc
import os
import weakref
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from PIL import Image as PIL
from PIL import ImageDraw, ImageFont, ImageOps

from openvlharness import Context, Source, Transcript
from openvlharness.backends.ocr import RapidOcr
from openvlharness.backends.pages import DefaultPageReader
from openvlharness.backends.remote import wire
from openvlharness.backends.tesseract import Tesseract
from openvlharness.base.errors import InputError, MissingExtraError
from openvlharness.media.detections import TextRegion
from openvlharness.memory.values import value_fields
from openvlharness.tools.ocr import PageReadingTool
from openvlharness.trajectory.events import find_degradations
from tests.support.pdf_syntax import SCALE, open_pdf, show

FONT = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
RUSSIAN = ["Счёт на оплату № 417", "Касса 3", "Итого к оплате: 8400 рублей"]
GREEK = ["Απόδειξη λιανικής πώλησης", "Σύνολο προς πληρωμή: 31,40 ευρώ"]
STATEMENT = [
    ("Date", "Paid out", "Paid in"),
    ("03 Mar", "14.20", ""),
    ("05 Mar", "", "250.00"),
    ("09 Mar", "310.00", ""),
]
STATEMENT_PDF = "".join(
    show(20 + 90 * column, 160 - 18 * row, text)
    for row, cells in enumerate(STATEMENT)
    for column, text in enumerate(cells)
)
PASTED = show(20, 170, "Receipt") + "160 0 0 40 20 60 cm /P Do"


def draw_lines(lines):
    pixels = PIL.new("RGB", (740, 30 + 50 * len(lines)), "white")
    for row, text in enumerate(lines):
        ImageDraw.Draw(pixels).text(
            (20, 20 + 50 * row), text, "black", ImageFont.truetype(FONT, 28)
        )
    return pixels


def rows(table):
    return [tuple(cell.text for cell in row) for row in (table.header, *table.rows)]


def warnings(context):
    return [note.text for note in find_degradations(context.trajectory)]


class FixedOcr:
    def __init__(self, *regions, unreadable=()):
        self.regions, self.unreadable, self.images = regions, unreadable, []

    async def read(self, image, context):
        self.images.append(image)
        text = "\n".join(region.text for region in self.regions)
        return Transcript(image, text, self.regions, "fixed", unreadable=self.unreadable)


class NoTesseract(Tesseract):
    languages = ()


@pytest.fixture
def tesseract():
    found = Tesseract()
    if not {"rus", "ell"} <= set(found.languages) and not os.environ.get("CI"):
        pytest.skip("needs Tesseract with its Russian and Greek packs")
    return found


async def test_a_text_page_needs_no_ocr_and_keeps_its_empty_cells(context):
    reader, (image,) = DefaultPageReader(ocr := FixedOcr()), open_pdf(STATEMENT_PDF)
    assert "250.00" in (await reader.read_text(image, context)).text
    assert image.cache.size == 0
    page = await reader.read_page(image, context)
    assert (rows(page.tables[0]), page.model, ocr.images) == (STATEMENT, "PDF text layer", [])


async def test_a_sideways_page_is_upright_and_cites_the_page_as_given(context):
    (image,) = open_pdf(STATEMENT_PDF, page="/Rotate 90")
    page = await DefaultPageReader(FixedOcr()).read_page(image, context)
    assert rows(page.tables[0]) == STATEMENT
    source = Source.in_image(page.image, page.tables[0].rows[1][2].box)
    assert (source.page, source.image) == (1, image.id)
    assert np.abs(np.array(source.box) / SCALE - (121, 200, 135, 237)).max() < 3
    assert page.to_dict()["tables"][0]["rows"][1][2] == {"text": "250.00", "box": list(source.box)}
    upright = open_pdf(STATEMENT_PDF)[0].pixels()
    inks = [ImageOps.invert(pixels).getbbox() for pixels in (page.image.pixels(), upright)]
    assert np.abs(np.subtract(*inks)).max() <= 1


async def test_form_fields_get_their_labels(context):
    fields = [
        "/FT /Tx /T (a) /V (Ada Byron) /Rect [70 160 200 178]",
        "/FT /Btn /T (b) /V /Yes /AS /Yes /AP << /N << /Yes 5 0 R >> >> /Rect [20 119 30 129]",
        "/FT /Btn /T (c) /V /Off /AS /Off /AP << /N << /Yes 5 0 R >> >> /Rect [20 99 30 109]",
    ]
    labels = show(20, 165, "Name:") + show(36, 120, "Send email") + show(36, 100, "Send post")
    page = await DefaultPageReader(FixedOcr()).read_page(*open_pdf(labels, fields=fields), context)
    assert [(field.label.text, field.value.text) for field in page.fields] == [
        ("Name", "Ada Byron")
    ]
    ticks = [(box.label.text, box.checked) for box in page.checkboxes]
    assert ticks == [("Send email", True), ("Send post", False)]


async def test_only_a_pasted_picture_goes_to_ocr(context):
    ocr = FixedOcr(TextRegion("Paid", (6, 6, 106, 46), 0.9))
    (image,) = open_pdf(PASTED, picture=draw_lines(["Paid in full"]))
    page = await DefaultPageReader(ocr).read_page(image, context)
    assert (page.text, page.model) == ("Receipt\nPaid", "PDF text layer, fixed")
    assert ocr.images[0].width < 0.6 * image.width
    assert np.abs(np.array(page.regions[1].box[:2]) / SCALE - (20, 100)).max() < 1


async def test_a_scans_own_layer_is_used_only_for_a_script_that_we_cannot_read(context):
    layer = "BT 3 Tr /U 12 Tf 30 100 Td (abc) Tj 0 -60 Td (cba) Tj 100 60 Td (7000) Tj ET"
    (image,) = open_pdf(
        f"q 300 0 0 200 0 0 cm /P Do Q {layer}",
        picture=draw_lines(["Paid in full"]),
        unicode=dict(zip("abc", "дом", strict=True)),
    )
    ocr = FixedOcr(unreadable=((60, 230, 200, 300), (340, 230, 500, 300)))
    page = await DefaultPageReader(ocr).read_page(image, context)
    assert (page.text, page.unreadable) == ("дом", ((340, 230, 500, 300),))


async def test_without_ocr_the_text_layer_is_read_and_pictures_are_reported(context):
    class MissingOcr:
        async def read(self, image, context):
            raise MissingExtraError("OCR", "local")

    (image,) = open_pdf(PASTED, picture=draw_lines(["Paid in full"]))
    page = await DefaultPageReader(MissingOcr()).read_page(image, context)
    assert (page.text, len(page.unreadable)) == ("Receipt", 1)
    assert "pictures were not read" in warnings(context)[0]


async def test_text_in_a_missing_font_is_read_or_reported(context):
    (image,) = open_pdf(show(20, 170, "No. 5521") + "BT /K 12 Tf 20 100 Td <d55cae00> Tj ET")
    page = await DefaultPageReader(FixedOcr()).read_page(image, context)
    if image.pixels().crop((0, 200, 300, 350)).convert("L").getextrema()[0] < 255:
        assert page.text == "No. 5521\n한글"  # this machine has a Korean font
    else:
        assert (page.text, len(page.unreadable)) == ("No. 5521", 1)
        assert "the font NoSuchFont" in warnings(context)[0]


async def test_a_page_is_read_once_and_freed_with_its_conversation(image_of):
    reader, context = DefaultPageReader(ocr := FixedOcr(unreadable=((0, 0, 9, 3),))), Context()
    image = image_of(PIL.new("RGB", (20, 20)))
    page = weakref.ref(await reader.read_page(image, context))
    assert await reader.read_page(image, context) is page()
    assert (len(ocr.images), len(warnings(context))) == (1, 1)
    assert not (await reader.read_text(image, context)).complete
    del context
    gc.collect()
    assert page() is None


async def test_the_tool_names_the_page_and_gives_code_its_structure(context):
    context.memory.images.add_inputs(open_pdf("", STATEMENT_PDF))
    tool = PageReadingTool(DefaultPageReader(FixedOcr()))
    evidence = await tool.run(tool.Args(image_id="input_image_2", positions=True), context)
    assert evidence.text.startswith("test.pdf, page 2 of 2:\n\n| Date | Paid out | Paid in |\n")
    assert "| 05 Mar |  | 250.00 |" in evidence.text
    assert "\n[667, 323, 789, 394] 250.00" in evidence.text
    fields = value_fields(evidence.values["ocr_result"], context.memory.images)
    assert fields["tables"].value == [list(map(list, STATEMENT))]


async def test_the_tool_tells_the_model_what_is_doubtful_or_missing(context, image_of):
    context.memory.images.add_input(image_of(PIL.new("RGB", (100, 100), "white")))
    ocr = FixedOcr(TextRegion("Tota1", (0, 0, 50, 10), 0.7), unreadable=((0, 50, 90, 60),))
    tool = PageReadingTool(DefaultPageReader(ocr))
    text = (await tool.run(tool.Args(), context)).text
    assert "could not be read and is missing here: [0, 500, 900, 600]" in text
    assert '"Tota1" (0.70)' in text


def test_words_angles_and_unreadable_places_survive_the_cache(image_of):
    image, word = image_of(PIL.new("RGB", (9, 9))), TextRegion("a", (0, 0, 2, 2), 0.9, angle=90)
    sent = Transcript(image, "a", (TextRegion.from_words([word]),), unreadable=((1, 2, 3, 4),))
    got = wire.decode_transcript(wire.encode_transcript(sent), image)
    assert (got, got.regions[0].words, got.regions[0].angle) == (sent, (word,), 90)


@pytest.mark.weights
@pytest.mark.parametrize("degrees", [6, 184, 270])
async def test_a_turned_scan_gives_the_table_of_its_pdf(weights, context, image_of, degrees):
    pixels = open_pdf(STATEMENT_PDF)[0].pixels().crop((0, 40, 750, 320))
    scan = image_of(pixels.rotate(degrees, PIL.Resampling.BICUBIC, True, fillcolor="white"))
    page = await DefaultPageReader(RapidOcr(weights)).read_page(scan, context)
    assert rows(page.tables[0]) == STATEMENT


@pytest.mark.weights
@pytest.mark.parametrize(
    ("lines", "degrees", "language"),
    [(RUSSIAN, 180, None), (GREEK, 0, None), (["Касса 3", "Invoice No. 417"], 0, "rus")],
    ids=["upside down", "Greek", "named"],
)
async def test_other_alphabets_are_read(
    weights, tesseract, context, image_of, lines, degrees, language
):
    reader = DefaultPageReader(RapidOcr(weights, tesseract, language))
    page = await reader.read_page(image_of(draw_lines(lines).rotate(degrees)), context)
    assert ([region.text for region in page.regions], warnings(context)) == (lines, [])


@pytest.mark.weights
@pytest.mark.parametrize(
    "lines",
    [RUSSIAN[::2], GREEK, ["חשבונית מס 417", "סך הכל לתשלום 8400"], ["Tổng cộng đã thanh toán"]],
    ids=["Russian", "Greek", "Hebrew", "Vietnamese"],
)
async def test_without_tesseract_they_are_reported_and_not_passed_on(
    weights, context, image_of, lines
):
    reader = DefaultPageReader(RapidOcr(weights, NoTesseract()))
    page = await reader.read_page(image_of(draw_lines(lines)), context)
    assert (page.text, len(page.unreadable)) == ("", len(lines))
    assert "could not be read" in warnings(context)[0]


def test_a_missing_language_names_its_package():
    with pytest.raises(InputError, match=r"not installed.*apt install .* tesseract-ocr-chi-tra"):
        NoTesseract().require("chi_tra")
