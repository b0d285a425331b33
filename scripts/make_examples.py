"""Draw the made-up receipts and the lease in `examples/`. Needs matplotlib.

Run `python scripts/make_examples.py`. Every name, address and figure is invented.
"""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

EXAMPLES = Path(__file__).parent.parent / "examples"
FONTS = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
LETTER = (612, 792)  # in points
MARGIN, LINE_HEIGHT = 72, 17

# In a receipt, "|" separates a label from its amount, and a line without one is centred.
RECEIPTS = {
    "bakery.png": """
        CORNER BAKERY
        48 Alder Street
        Portland, OR 97205

        03/07/2025 08:12 AM|Order 57

        Sourdough loaf|7.50
        2 x Croissant|7.80
        Flat white|4.25

        TOTAL|$19.55
        Cash|$20.00
        Change|$0.45

        Thank you!
    """,
    "grocery.png": """
        FERNHILL MARKET
        1200 Harbor Ave
        Tacoma, WA 98402

        Whole milk|4.29
        Free-range eggs|5.49
        Olive oil|12.99
        Paper towels|8.49

        Subtotal|31.26
        Sales tax|0.87
        TOTAL|$32.13
        VISA|$32.13

        03/14/2025 17:40
        Returns accepted until 04/13/2025
    """,
    # Its total is not the subtotal plus the tax, which an extraction must notice.
    "hardware.png": """
        Welcome to
        PINE RIDGE HARDWARE
        75 Mill Road
        Olympia, WA 98501

        Date: 03/21/2025|Till 2

        Wood screws|6.40
        Masking tape|3.95
        Paint roller|11.25

        Subtotal|21.60
        Sales tax|2.05
        TOTAL|$28.65
    """,
}

# In a PDF, a string is a paragraph, "# " starts a heading, and a tuple is a row of a table.
Paragraphs = Sequence[str | tuple[str, ...]]
INVOICE: Paragraphs = [
    "# Larkspur Printing LLC",
    "310 Cedar Avenue, Seattle, WA 98121",
    "# Invoice",
    "Invoice number: LP-2041",
    "Invoice date: March 28, 2025",
    "Due date: April 27, 2025",
    "Bill to: Quarry Lane Studio",
    ("Description", "Quantity", "Unit price", "Amount"),
    ("Business cards", "4", "$22.50", "$90.00"),
    ("Posters", "30", "$14.00", "$420.00"),
    ("Catalogues", "120", "$5.75", "$690.00"),
    "",
    ("", "", "Subtotal", "$1,200.00"),
    ("", "", "Sales tax", "$123.00"),
    ("", "", "Total", "$1,323.00"),
]
LEASE: list[Paragraphs] = [
    [
        "# Residential Lease Agreement",
        "Landlord: Alder Court Properties LLC",
        "Tenant: Quarry Lane Studio",
        "Premises: Apartment 4B, 18 Alder Court, Portland, OR 97205",
        "Start date: June 1, 2025",
        "End date: May 31, 2026",
        "The landlord lets the premises to the tenant on the terms that follow.",
    ],
    [
        "# 1. Rent",
        "The monthly rent is $1,850. It is due on the first day of each month, and is paid by bank "
        "transfer to the account that the landlord names in writing.",
        "If the rent is more than five days overdue, the tenant pays a late fee of $75.",
    ],
    [
        "# 2. Use of the premises",
        "The premises are used as a home, by at most three occupants. Smoking is not allowed "
        "indoors or on the balcony. Quiet hours run from 10 pm to 7 am.",
        "The tenant may not sublet any part of the premises without written consent.",
    ],
    [
        "# 3. Services",
        "The tenant pays for these services together with the rent.",
        ("Service", "Provider", "Monthly charge"),
        ("Water", "City Utilities", "$45"),
        ("Parking", "Alder Court", "$120"),
        ("Storage", "Alder Court", "$35"),
        ("Internet", "Northlink", "$60"),
    ],
    [
        "# 4. Repairs",
        "The landlord keeps the roof, the plumbing and the heating in working order. The tenant "
        "reports any damage promptly, and replaces light bulbs and batteries.",
        "Except in an emergency, the landlord gives 48 hours of notice before entering.",
    ],
    [
        "# 5. Insurance",
        "The landlord insures the building. That policy does not cover the belongings of the "
        "tenant, who is advised to take out a policy of their own.",
    ],
    [
        "# 6. Deposit",
        "The security deposit is $2,450. The landlord holds it in a separate account, and returns "
        "it within 21 days after the lease ends, less the cost of any damage beyond normal wear.",
    ],
    [
        "# 7. Ending the lease",
        "The notice period is 60 days. Notice is given in writing. On leaving, the tenant returns "
        "all keys and removes all belongings.",
        "This agreement is governed by the laws of Oregon.",
    ],
]


def draw_receipt(text: str, width: int = 460, step: int = 30) -> Image.Image:
    """Draw a till receipt. Its first line in capitals is larger and bold."""
    lines = textwrap.dedent(text).strip().splitlines()
    title = next((line for line in lines if line.isupper()), "")
    image = Image.new("L", (width, step * (len(lines) + 2)), "white")
    draw = ImageDraw.Draw(image)
    for number, line in enumerate(lines, 1):
        name, size = ("DejaVuSansMono-Bold", 26) if line == title else ("DejaVuSansMono", 20)
        font, top = ImageFont.truetype(FONTS / f"{name}.ttf", size), number * step
        label, bar, amount = line.partition("|")
        draw.text((24 if bar else width / 2, top), label, font=font, anchor="la" if bar else "ma")
        draw.text((width - 24, top), amount, font=font, anchor="ra")
    return image


def write_pdf(path: Path, pages: Sequence[Paragraphs]) -> None:
    """Write a PDF with a text layer, in a standard font so that the file is small."""
    style = {"pdf.use14corefonts": True, "text.parse_math": False, "font.weight": "medium"}
    with matplotlib.rc_context(style), PdfPages(path, metadata={"CreationDate": None}) as pdf:
        for paragraphs in pages:
            figure, top = Figure(figsize=(LETTER[0] / 72, LETTER[1] / 72)), MARGIN
            for paragraph in paragraphs:
                top = _draw_paragraph(figure, paragraph, top)
            pdf.savefig(figure)


def _draw_paragraph(figure: Figure, paragraph: str | tuple[str, ...], top: int) -> int:
    """Draw a heading, a paragraph or a table's row. Return the top of the next one."""

    def write(left: float, text: str, size: int = 11, weight: str = "medium") -> None:
        figure.text(left / LETTER[0], 1 - top / LETTER[1], text, size=size, weight=weight)

    if isinstance(paragraph, tuple):
        for column, cell in enumerate(paragraph):
            write(MARGIN + column * (LETTER[0] - 2 * MARGIN) / len(paragraph), cell)
        return top + LINE_HEIGHT + 3
    if paragraph.startswith("# "):
        write(MARGIN, paragraph[2:], 16, "bold")
        return top + 2 * LINE_HEIGHT
    for line in textwrap.wrap(paragraph, 88):
        write(MARGIN, line)
        top += LINE_HEIGHT
    return top + LINE_HEIGHT


def main() -> None:
    (receipts := EXAMPLES / "receipts").mkdir(exist_ok=True)
    for name, text in RECEIPTS.items():
        draw_receipt(text).quantize(16).save(receipts / name, optimize=True)
    write_pdf(receipts / "invoice.pdf", [INVOICE])
    write_pdf(EXAMPLES / "lease.pdf", LEASE)


if __name__ == "__main__":
    main()
