"""Reading bar, line and pie charts into tables, from their pixels and their printed text."""

from __future__ import annotations

from collections.abc import Sequence

from PIL import Image as PIL

from openvlharness.base.errors import is_opencv_installed
from openvlharness.media.detections import TextRegion
from openvlharness.media.document import DocumentTable

MIN_REGIONS = 2


def find_charts(pixels: PIL.Image, regions: Sequence[TextRegion]) -> list[DocumentTable]:
    """Read the charts in a picture or a page, from top to bottom.

    Finds none without OpenCV, which the OCR engine brings and the core install lacks.
    """
    if len(regions) < MIN_REGIONS or not is_opencv_installed():
        return []
    from openvlharness.documents.charts.reading import read_charts

    return read_charts(pixels, regions)
