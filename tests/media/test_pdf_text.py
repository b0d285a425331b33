import numpy as np
import pytest
from PIL import Image as PIL
from PIL import ImageDraw, ImageFont, ImageOps

from openvlharness.base.errors import MediaError
from openvlharness.media.decode import read_pages
from openvlharness.media.pdf_text import read_text_layer, skim_text_layer
from openvlharness.media.pixel_cache import PixelCache
from tests.support.pdf_syntax import LOCKED, SCALE, open_pdf, show, write_pdf

SHOWN = show(20, 170, "Shown text")


def texts(*contents, **options):
    return [region.text for region in read_text_layer(open_pdf(*contents, **options)[0]).regions]


def printed_picture(text="Paid in full"):
    picture = PIL.new("L", (400, 100), "white")
    ImageDraw.Draw(picture).text((10, 20), text, "black", ImageFont.load_default(48))
    return picture


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
@pytest.mark.parametrize("crop", ["", "/CropBox [30 40 250 180]", "/UserUnit 2"])
def test_a_box_lies_on_its_ink(rotate, crop):
    (image,) = open_pdf(show(60, 100, "Happy Days"), page=f"/Rotate {rotate} {crop}")
    (region,) = read_text_layer(image).regions
    ink = ImageOps.invert(image.pixels()).getbbox()
    assert (region.text, region.angle % 360) == ("Happy Days", rotate)
    assert np.abs(np.subtract(region.box, ink)).max() < 8
    assert [word.text for word in region.words] == ["Happy", "Days"]


@pytest.mark.parametrize(
    "hidden",
    [
        show(20, 100, "secret", before="1 g"),
        show(20, 100, "secret", before="0.98 g"),
        show(20, 100, "secret") + "15 95 80 16 re f",
        "15 95 80 16 re f " + show(20, 100, "secret"),
        show(20, 100, "Tally") + "1 g 15 102 80 16 re f",
        show(20, 100, "secret") + "80 0 0 20 15 95 cm /P Do",
        show(320, 100, "secret"),
        show(20, 100, "secret", size=1),
        show(20, 100, "secret", before="3 Tr"),
        show(20, 100, "secret", before="7 Tr"),
        show(20, 100, "secret", before="/Clear gs"),
        show(20, 100, "secret", before="0 0 5 5 re W n"),
    ],
    ids=(
        "white,nearly white,redacted,black on black,feet showing,under a picture,off the page,tiny,"
        "invisible,clip only,transparent,clipped"
    ).split(","),
)
def test_text_that_is_not_shown_is_left_out(hidden):
    assert texts(SHOWN + hidden) == ["Shown text"]


def test_text_outside_the_crop_box_is_left_out():
    assert texts(SHOWN + show(20, 20, "secret"), page="/CropBox [0 100 300 200]") == ["Shown text"]


def test_a_redaction_takes_only_what_it_covers():
    assert texts(show(20, 100, "Card 1234567 ends") + "48 95 27.5 16 re f") == ["Card", "567 ends"]


def test_a_value_typed_over_a_white_out_replaces_the_old_one():
    white_out = "q 1 g 15 95 80 16 re f Q "
    page = show(20, 100, "9,800") + white_out + show(20, 100, "1,200")
    (image,) = open_pdf(
        show(20, 150, "This is the amount that the tenant has to pay by the first of May") + page
    )
    layer = read_text_layer(image)  # PDFium drops the characters that coincide, so OCR reads it
    assert ([r.text[:7] for r in layer.regions], len(layer.ocr_areas)) == (["This is"], 1)
    assert layer.ocr_areas[0][2] > 48 * SCALE


def test_a_watermark_neither_hides_nor_reveals_text():
    watermark = show(10, 90, "DRAFT", size=70, before="0.5 g")
    redacted = show(20, 100, "secret") + "15 95 60 16 re f "
    assert sorted(texts(redacted + watermark + show(120, 110, "Rent"))) == ["DRAFT", "Rent"]


@pytest.mark.parametrize(
    "content",
    [
        "0 0 300 200 re f " + show(20, 100, "Total: 1,250.00", before="1 g"),
        show(20, 100, "Total: 1,250.00", before="0.8 g"),
        show(20, 100, "Total: 1,250.00", size=4),
        show(20, 100, "Total: 1,250.00", before="1 Tr"),
        show(20, 100, "Total: 1,250.00") + show(20.3, 100, "Total: 1,250.00"),
        show(20, 100, "Total: 1,250.00") + "15 103 100 0.7 re f",
        show(55, 100, "1,250.00") + show(20, 100, "Total:"),
    ],
    ids=["white on black", "pale", "small", "outline", "double", "struck out", "out of order"],
)
def test_text_that_is_shown_is_read_once(content):
    assert texts(content) == ["Total: 1,250.00"]


def test_the_page_renders_the_same_after_it_was_read():
    (image,) = open_pdf(SHOWN)
    before = image.render().tobytes()
    read_text_layer(image)
    assert image.render().tobytes() == before


def test_cells_are_separate_regions():
    assert texts(show(20, 100, "Paid out") + show(80, 100, "Paid in")) == ["Paid out", "Paid in"]


def test_right_to_left_text_is_in_reading_order():
    # From left to right on the page: 8400, then two words with their last letters first.
    letters = dict(zip("abcdefg", "שלוםעיר", strict=True))
    content = "BT /U 12 Tf 20 100 Td (8400 gfe dcba) Tj ET"
    assert texts(content, unicode=letters) == ["שלום עיר 8400"]


def test_ligatures_are_expanded_and_other_characters_kept():
    content = "BT /U 12 Tf 20 100 Td (ane 5 mb c) Tj ET"
    (image,) = open_pdf(content, unicode={"a": "\ufb01", "b": "²", "c": "½"})
    assert read_text_layer(image).regions[0].text == skim_text_layer(image).text == "fine 5 m² ½"


def test_form_fields_are_read_where_they_are_shown():
    box = "/FT /Btn /AP << /N << /Yes 5 0 R >> >>"
    fields = [
        "/FT /Tx /T (name) /V (Ada Byron) /Rect [80 160 200 178]",
        "/FT /Tx /T (phone) /Rect [80 140 200 158]",
        "/FT /Tx /T (hidden) /V (secret) /F 2 /Rect [80 120 200 138]",
        "/FT /Tx /T (pin) /V (secret) /Ff 8192 /Rect [80 100 200 118]",
        "/FT /Tx /T (white) /V (secret) /DA (/F 12 Tf 1 g) /Rect [80 80 200 98]",
        "/FT /Ch /T (c) /Ff 131072 /Opt [[(DE) (Germany)]] /V (DE) /Rect [80 60 200 78]",
        f"{box} /T (yes) /V /Yes /AS /Yes /Rect [80 40 90 50]",
        f"{box} /T (no) /V /Off /AS /Off /Rect [80 20 90 30]",
    ]
    (image,) = open_pdf(show(20, 165, "Name:"), fields=fields)
    regions = read_text_layer(image).regions
    assert [region.text for region in regions] == ["Name:", "Ada Byron", "Germany", "☑", "☐"]
    assert np.abs(np.array(regions[1].box) / SCALE - (81, 25, 137, 38)).max() < 4
    assert "Ada Byron" in skim_text_layer(image).text


def test_a_pasted_picture_is_left_for_ocr():
    (image,) = open_pdf(SHOWN + "160 0 0 40 20 60 cm /P Do", picture=printed_picture())
    (area,) = read_text_layer(image).ocr_areas
    assert np.abs(np.array(area) / SCALE - (20, 100, 180, 140)).max() < 4
    assert (skim_text_layer(image).text, skim_text_layer(image).complete) == ("Shown text", False)


def test_a_plain_background_is_not_left_for_ocr():
    (image,) = open_pdf("q 300 0 0 200 0 0 cm /P Do Q" + SHOWN, picture=PIL.linear_gradient("L"))
    assert read_text_layer(image).ocr_areas == ()


def test_a_scan_with_a_stamp_needs_ocr():
    (image,) = open_pdf("q 300 0 0 200 0 0 cm /P Do Q" + SHOWN, picture=printed_picture())
    assert skim_text_layer(image) is None
    assert read_text_layer(image).ocr_areas == ((0, 0, *image.size),)


def test_garbled_text_is_left_for_ocr():
    private = {letter: chr(0xE000 + ord(letter)) for letter in "Heading"}
    heading = "BT /U 14 Tf 20 20 Td (Heading) Tj ET "
    (image,) = open_pdf(heading, unicode=private)
    assert (skim_text_layer(image), read_text_layer(image)) == (None, None)
    body = "".join(show(20, y, "A line of sound body text") for y in (180, 160, 140, 120))
    layer = read_text_layer(open_pdf(heading + body, unicode=private)[0])
    assert {region.text for region in layer.regions} == {"A line of sound body text"}
    assert layer.remainder.crop(*layer.ocr_areas).convert("L").getextrema()[0] < 50


def test_skimming_renders_nothing():
    (image,) = open_pdf(SHOWN)
    assert (skim_text_layer(image).complete, image.cache.size) == (True, 0)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (write_pdf(SHOWN, trailer=LOCKED), "needs a password"),
        (write_pdf(SHOWN, trailer="/Encrypt << /Filter /Adobe.PubSec >>"), "certificate or DRM"),
        (write_pdf(), "has no pages"),
        (write_pdf(SHOWN)[:300], "damaged or cut off"),
        (b"%PDF-1.7\n", "damaged or cut off"),
        (
            write_pdf(SHOWN, root="/NeedsRendering true /AcroForm << /XFA 3 0 R >>"),
            "dynamic XFA form",
        ),
    ],
    ids=["password", "certificate", "no pages", "cut off", "header only", "XFA"],
)
def test_a_bad_pdf_is_an_error_that_names_the_cause(data, cause):
    with pytest.raises(MediaError, match=f"bad.pdf: .*{cause}"):
        read_pages(data, "bad.pdf", PixelCache(), None)
