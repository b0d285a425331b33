import base64
import io

import pypdfium2
import pytest
from PIL import Image

from openvlharness.base.errors import InputError, MediaError
from openvlharness.media.decode import select_pages
from openvlharness.media.pdf import PdfPage
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.sources import load_images, looks_like_media
from tests.support.http import Http, serve_http
from tests.support.images import (
    BLUE,
    GREEN,
    RED,
    draw_red_blue_halves,
    file_bytes,
    is_near_colour,
    pdf_bytes,
)

PNG = file_bytes(draw_red_blue_halves())
SHEETS = [
    Image.new("RGB", (200, 100 * n), colour) for n, colour in enumerate((RED, GREEN, BLUE), 1)
]
TIFF = file_bytes(SHEETS[0], "TIFF", save_all=True, append_images=SHEETS[1:])


async def test_every_source_type_gives_the_same_image(tmp_path):
    path = tmp_path / "my café.png"
    path.write_bytes(PNG)
    wrapped = base64.encodebytes(PNG).decode()
    unpadded = base64.urlsafe_b64encode(PNG).decode().rstrip("=")
    with serve_http(lambda _: Http(200, PNG)) as url:
        sources = [path, str(path), path.as_uri(), PNG, f"{url}/p?token=secret"]
        sources += [f"data:image/png;base64,{wrapped}", f"data:image/jpeg;base64,{unpadded}"]
        loaded = [image for source in sources for image in await load_images(source, PixelCache())]
    assert len({image.id for image in loaded}) == 1
    assert loaded[4].name == f"{url}/p"


@pytest.mark.parametrize("cut", [1, 2, 3, 4])
async def test_truncated_base64(cut):
    with pytest.raises(MediaError, match=r"data URL: .*cut off"):
        await load_images(
            "data:image/png;base64," + base64.b64encode(PNG).decode()[: 100 + cut], PixelCache()
        )


@pytest.mark.parametrize(
    ("text", "is_media"),
    [
        ("a.JPG", True),
        ("photos/my cat.heic", True),
        ("https://example.org/a.png?size=2", True),
        ("data:image/png;base64,AAAA", True),
        ("What is in a.jpg", False),
        ("Is it red/blue in a.jpg", False),
        ("data: 1, 2 and 3. What is the sum?", False),
        ("https://example.org/", False),
    ],
)
def test_prose_is_not_taken_for_a_file(text, is_media):
    assert looks_like_media(text) is is_media


@pytest.mark.parametrize("document", [pdf_bytes(SHEETS), TIFF], ids=["pdf", "tiff"])
async def test_pages(document):
    third, first = await load_images(document, PixelCache(), "3, 1")
    assert (third.origin.page, third.name) == (3, "image bytes, page 3")
    assert [page.pixels().size for page in (third, first)] == [third.size, first.size]
    assert third.size == pytest.approx((200, 300), abs=1)
    assert is_near_colour(third.pixels().getpixel((9, 9)), BLUE)
    assert is_near_colour(first.pixels().getpixel((9, 9)), RED)


async def test_pages_are_rendered_lazily(monkeypatch):
    rendered, render = [], PdfPage.render
    monkeypatch.setattr(PdfPage, "render", lambda p: rendered.append(p.number) or render(p))
    pages = await load_images(pdf_bytes(SHEETS), PixelCache())
    pages[1].pixels(), pages[1].pixels()
    assert (len(pages), rendered) == (3, [2])


async def test_rotated_and_huge_pages():
    document, buffer = pypdfium2.PdfDocument(pdf_bytes([draw_red_blue_halves()])), io.BytesIO()
    document[0].set_rotation(90)
    document.new_page(14400, 14400)
    document.save(buffer)
    turned, poster = await load_images(buffer.getvalue(), PixelCache())
    assert turned.height > turned.width
    assert is_near_colour(turned.pixels().getpixel((50, 20)), RED)
    assert poster.size == (6000, 6000)
    tiff = file_bytes(
        draw_red_blue_halves(), "TIFF", 6, save_all=True, append_images=[draw_red_blue_halves()]
    )
    page, _ = await load_images(tiff, PixelCache())
    assert page.size == page.pixels().size == (100, 200)


@pytest.mark.parametrize("data", [pdf_bytes(SHEETS)[:300], TIFF[:-5000]], ids=["pdf", "tiff"])
async def test_truncated_document_fails_on_open(data):
    with pytest.raises(MediaError, match="cut off"):
        await load_images(data, PixelCache())


@pytest.mark.parametrize(
    ("written", "numbers"),
    [("2", [2]), ("1-2,5-", [1, 2, 5, 6]), (" 4 – 99,", [4, 5, 6]), ([3, 3], [3])],
)
def test_choosing_pages(written, numbers):
    assert select_pages(written, 6, "a.pdf") == numbers


@pytest.mark.parametrize("written", ["0", "7", "7-", "3-1", "one", "", "1-2-3", [], [-1]])
def test_invalid_page_selection(written):
    with pytest.raises(InputError, match="page"):
        select_pages(written, 6, "a.pdf")
