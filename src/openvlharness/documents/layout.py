"""Building a page's structure from its text regions."""

from __future__ import annotations

from collections.abc import Sequence

from openvlharness.documents.blocks import find_blocks, page_text
from openvlharness.documents.checkboxes import find_checkboxes
from openvlharness.documents.fields import find_fields
from openvlharness.documents.tables import find_tables
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import DocumentPage
from openvlharness.media.image import Image


def build_page(image: Image, regions: Sequence[TextRegion]) -> DocumentPage:
    """Find the tables, form fields, tick boxes and text blocks of an upright page.

    It may render the page, so call it off the event loop.
    """
    tables = find_tables(regions)
    blocks = find_blocks(regions, tables)
    text = page_text(blocks, tables)
    checkboxes = find_checkboxes(regions, image.pixels())
    fields = find_fields(regions, image.pixels(), checkboxes)
    return DocumentPage(
        image,
        tuple(regions),
        text=text,
        blocks=blocks,
        tables=tables,
        fields=fields,
        checkboxes=checkboxes,
    )
