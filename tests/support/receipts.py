"""Receipts and invoices as text: "|" starts a new column, and the last column is on the right."""

import textwrap

from PIL import Image as PIL

from openvlharness.documents.layout import build_page
from openvlharness.documents.receipts import PrintedDocument
from openvlharness.media.detections import TextRegion
from tests.support.images import as_image

WIDTH, STEP, LETTER = 900, 26, 10

RECEIPTS = {
    "us_diner": """
        Joe's Diner
        412 W Main St
        Austin, TX 78701
        Server: Amy|Table 4
        11/23/24 7:45 PM
        2 Cheeseburger|25.00
        1 Gift card|10.00
        Subtotal|35.00
        Tax 8.25%|2.89
        Total|37.89
        Tip|7.00
        Grand Total|$44.89
        VISA ****4421|$44.89
        Suggested tip 20%|7.58
    """,
    "us_store": """
        BIG VALLEY FOODS
        Store #1182 (555) 201-3344
        BANANAS 000000004011|1.24 N
        COLGATE TOTAL 003500074126|4.97 X
        COUPON|1.00-
        SUBTOTAL|5.21
        TAX 1 7.000 %|0.35
        **** BALANCE|5.56
        CASH TEND|10.00
        CHANGE DUE|4.44
        TOTAL NUMBER OF ITEMS SOLD = 2
        TOTAL SAVINGS|1.00
        01/19/25 14:02:11
    """,
    "uk": """
        Harwood & Sons Ltd
        14 High Street, Leeds LS1 4DY
        VAT No: GB 123 4567 89
        Semi Skimmed Milk|£1.45
        Hovis Loaf|£1.40
        2 x Baked Beans @ £0.85|£1.70
        3 BALANCE DUE|£4.55
        Mastercard|£4.55
        Change|£0.00
        Clubcard points|4
        23/11/2024 09:15
    """,
    "german": """
        Bäckerei Sonnenschein GmbH
        Hauptstraße 12
        80331 München
        Brezel|2,40 B
        Kaffee groß|3,90 A
        SUMME EUR|6,30
        Geg. BAR EUR|10,00
        Rückgeld EUR|3,70
        MwSt|Netto|Steuer|Brutto
        A 19%|3,28|0,62|3,90
        B 7%|2,24|0,16|2,40
        Datum: 05.03.2024 Uhrzeit: 08:31
    """,
    "french": """
        FACTURE
        Atelier Moreau SARL
        8 rue des Lilas, 69003 Lyon
        Facture n° F-2024-118
        Date : 12 février 2024
        Date d'échéance : 13 mars 2024
        Désignation|Qté|Prix unitaire|Montant
        Table en chêne|1|1 200,00 €|1 200,00 €
        Chaise|4|150,00 €|600,00 €

        Total HT|1 800,00 €
        TVA 20 %|360,00 €
        Total TTC|2 160,00 €
    """,
    "part_paid": """
        Northgate Plumbing Inc.|INVOICE
        77 Dock Road, Erie, PA 16507
        Bill To:|Invoice #: 10457
        Maple School District|Date: Jan 8, 2025
        9 Elm Street|Due: Feb 7, 2025

        Description|Hours|Rate|Amount
        Boiler repair|6|$95.00|$570.00
        Call-out|1|$80.00|$80.00

        Subtotal|$650.00
        Total|$650.00
        Deposit paid|-$200.00
        Balance due|$450.00
    """,
    "rounded": """
        KEDAI SERI MAJU SDN BHD (123456-X)
        NO 5, JALAN MAWAR 2
        Date 25/12/2018 8:13:39 PM
        PAINT BRUSH
        9556 2|12.46|24.92
        Total Qty:|2
        Total Sales (Inclusive of GST)|24.92
        Rounding|-0.02
        TOTAL|24.90
        CASH|50.00
        CHANGE|25.10
        GST SUMMARY|Amount|Tax
        SR 6%|23.51|1.41
        Total|23.51|1.41
    """,
}


def text_regions(text):
    for number, line in enumerate(textwrap.dedent(text).strip().splitlines(), 1):
        cells = line.split("|")
        for column, cell in enumerate(cells):
            is_right = column and column == len(cells) - 1
            left = WIDTH - 20 - LETTER * len(cell) if is_right else 20 + column * WIDTH / len(cells)
            box = (left, number * STEP, left + LETTER * len(cell), number * STEP + 18)
            if cell:
                yield TextRegion(cell, box, 1.0)


def printed(*texts):
    """Return the document whose pages have these texts."""
    blank = as_image(PIL.new("RGB", (WIDTH, 30 * STEP), "white"), "receipt.png")
    return PrintedDocument([build_page(blank, list(text_regions(text))) for text in texts])
