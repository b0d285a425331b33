"""Building a page's structure from its text regions."""

from __future__ import annotations

from collections.abc import Sequence

from openvlharness.documents.blocks import arrange, page_text
from openvlharness.documents.boxes import outside
from openvlharness.documents.charts import find_charts
from openvlharness.documents.checkbox_text import with_marks
from openvlharness.documents.checkboxes import find_checkboxes
from openvlharness.documents.fields import find_fields
from openvlharness.documents.tables import find_tables
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import DocumentPage, TextBlock
from openvlharness.media.image import Image

MIN_PROSE_LINES = 4
MAX_FORM_PROSE = 0.6  # the fraction of a form's lines that may be in long paragraphs


def build_page(image: Image, regions: Sequence[TextRegion]) -> DocumentPage:
    """Find the charts, tables, form fields, tick boxes and text blocks of an upright page.

    It may render the page, so call it off the event loop.
    """
    pixels = image.pixels()
    charts = find_charts(pixels, regions)
    printed = outside(regions, [chart.box for chart in charts])
    tables = find_tables(printed)
    # A chart's table need not hold all its print, so that stays in the blocks too.
    parts = arrange(outside(regions, [table.box for table in tables]), (*tables, *charts))
    blocks = tuple(part for part in parts if isinstance(part, TextBlock))
    # Searching running text for controls and labels takes long, and finds none.
    continued = (line for b in blocks if len(b.lines) >= MIN_PROSE_LINES for line in b.lines[1:])
    prose = {id(line) for line in continued if ": " not in line.text}
    is_prose = len(prose) > MAX_FORM_PROSE * len(regions)
    candidates = [region for region in printed if not (is_prose and id(region) in prose)]
    checkboxes = find_checkboxes(candidates, pixels)
    return DocumentPage(
        image,
        tuple(regions),
        text=page_text([with_marks(part, checkboxes) for part in parts]),
        blocks=blocks,
        tables=(*tables, *charts),
        fields=() if is_prose else find_fields(printed, pixels, checkboxes),
        checkboxes=checkboxes,
    )
