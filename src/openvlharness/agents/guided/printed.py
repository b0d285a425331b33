"""The way into the document code, which is large, and is imported only for printed matter."""

from __future__ import annotations

import asyncio

from openvlharness.agents.guided.query import Query
from openvlharness.agents.guided.session import GuidedFinding, ToolSession
from openvlharness.base.errors import ToolError
from openvlharness.documents.print_detection import looks_printed
from openvlharness.media.image import Image


async def is_printed(image: Image) -> bool:
    """Whether an image is a document's page, or looks like a scan, a screenshot or a chart."""
    if image.origin.page or image.origin.seconds is not None:
        return image.origin.page is not None
    return await asyncio.to_thread(lambda: looks_printed(image.pixels()))


async def handle_document(session: ToolSession, query: Query) -> GuidedFinding | None:
    """Answer from the text of the query's pages. Returns None if they have no text to speak of."""
    from openvlharness.agents.guided.documents import DocumentHandler

    try:
        return await DocumentHandler(session, query).run()
    except ToolError:  # the failed call is in the trajectory
        return None
