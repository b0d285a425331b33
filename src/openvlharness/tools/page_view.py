"""The page view tool, which shows pages of a document that were left out of the question."""

from __future__ import annotations

from pathlib import PurePath

from pydantic import Field

from openvlharness.base.errors import ToolError
from openvlharness.base.text import pluralize
from openvlharness.context import Context
from openvlharness.media.decode import select_pages
from openvlharness.memory import WorkingMemory
from openvlharness.tools.base import Arguments, Capability, Evidence

MAX_VIEWED_PAGES = 24


class PageViewTool(Capability):
    """Look at whole pages of a document, for figures, photos and layout. Up to eight come large
    enough to read; more come smaller, to skim."""

    name = "Page_View_Tool"

    class Args(Arguments):
        pages: str = Field(min_length=1, max_length=200)
        """Positions in the file, such as "3" or "5-8,12"; at most 24."""
        file: str | None = None
        """The file's name, if there are several."""

    def applies_to(self, memory: WorkingMemory) -> bool:
        return sum(bool(image.origin.page) for image in memory.images.input_images) > 1

    async def run(self, args: Args, context: Context) -> Evidence:
        pages = [image for image in context.memory.images.input_images if image.origin.page]
        names = {PurePath(image.file).name for image in pages}
        wanted = {PurePath(args.file).name} & names if args.file and len(names) > 1 else names
        if len(wanted) != 1:
            raise ToolError(f"name one of these files: {', '.join(sorted(names)) or 'none'}")
        by_number = {i.origin.page or 0: i for i in pages if PurePath(i.file).name in wanted}
        numbers = select_pages(args.pages, max(by_number), min(wanted))
        if not 0 < len(chosen := [n for n in numbers if n in by_number]) <= MAX_VIEWED_PAGES:
            raise ToolError(f"choose 1 to {MAX_VIEWED_PAGES} of the pages that the user gave")
        images = [by_number[number] for number in chosen]
        listed = (f"page {i.origin.page} is {context.memory.images.handle_of(i)}" for i in images)
        summary = pluralize(len(images), "page")
        return Evidence(f"{', '.join(listed).capitalize()}.", images=images, summary=summary)
