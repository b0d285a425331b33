"""Telling printed matter from a photo of things."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from openvlharness.documents.print_detection import looks_printed

LINES = ["Corner Mart", *(f"{n} Article number {n}      {n}.50" for n in range(1, 14))]


def photo_of_sheet(ground, lines=LINES):
    """A sheet that lies askew on a ground, with uneven light and a camera's noise."""
    sheet = Image.new("RGBA", (420, 620), "white")
    font = ImageFont.load_default(24)
    ImageDraw.Draw(sheet).text((30, 30), "\n".join(lines), "black", font, spacing=16)
    sheet = sheet.rotate(5, Image.BICUBIC, expand=True)
    (ground := ground.resize((800, 1000))).paste(sheet, (160, 170), sheet)
    lit = np.asarray(ground) * np.linspace(0.6, 0.9, 800)[:, None]
    noisy = lit + np.random.default_rng(0).normal(0, 3, (1000, 800, 1))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def test_a_sheet_on_a_table_or_among_things_is_printed(examples):
    for ground in (Image.new("RGB", (8, 8), "saddlebrown"), Image.open(examples / "coffee.png")):
        assert looks_printed(photo_of_sheet(ground.convert("RGB")))


def test_a_blank_sheet_and_a_photo_of_things_are_not(examples):
    assert not looks_printed(photo_of_sheet(Image.new("RGB", (8, 8), "saddlebrown"), lines=[]))
    assert not looks_printed(Image.open(examples / "coffee.png"))
