"""The images of a question, under the handles by which a model names them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from openvlharness.base.errors import MediaError, ToolError
from openvlharness.base.text import is_web_url, one_line
from openvlharness.media.geometry import BoxFormat, as_boxes
from openvlharness.media.image import Image
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.sources import is_data_url, load_images, load_images_from_url

USER_INPUT = "user_input"
SOLE_INPUT_ALIASES = ("image", "image.jpg", "image.jpeg", "image.png")
MAX_LISTED_INPUTS = 24


@dataclass
class ImageEntry:
    """An image in the working memory. If it has only a `url`, it is downloaded on first use."""

    handle: str
    source: str
    image: Image | None = None
    url: str | None = None
    region: list[float] | None = None
    """For a crop, its box in the original image, once it has been computed."""


class ImageMemory:
    """The input and tool-generated images of a question, looked up by handle or file name."""

    def __init__(self, cache: PixelCache) -> None:
        self.cache = cache
        self.inputs: list[ImageEntry] = []
        self.generated: list[ImageEntry] = []
        self._by_name: dict[str, ImageEntry | None] = {}  # None marks an ambiguous alias
        self._by_content: dict[str, ImageEntry] = {}  # by image id, or by URL

    def __iter__(self) -> Iterator[ImageEntry]:
        return iter([*self.inputs, *self.generated])

    @property
    def input_images(self) -> list[Image]:
        return [entry.image for entry in self.inputs if entry.image]

    def add_inputs(self, images: Sequence[Image]) -> list[str]:
        """Add a message's images and return their handles, reusing those of earlier messages."""
        earlier = {entry.image: entry.handle for entry in reversed(self.inputs)}
        return [earlier.get(image) or self.add_input(image) for image in images]

    def add_input(self, image: Image) -> str:
        """Add an input image. Handles go by position, so "the third image" is `input_image_3`."""
        number = len(self.inputs) + 1
        entry = ImageEntry(f"input_image_{number}", USER_INPUT, image)
        self.inputs.append(entry)
        self._by_content.setdefault(image.id, entry)
        for alias in {image.name.casefold(), re.split(r"[/\\]", image.name)[-1].casefold()}:
            known = self._by_name.setdefault(alias, entry)
            if known is not None and known.image != image:
                self._by_name[alias] = None
        self._by_name[entry.handle] = self._by_name[f"image_{number}"] = entry
        return entry.handle

    def add(self, image: Image, source: str) -> str:
        return self._add_generated(image.id, ImageEntry("", source, image)).handle

    def add_url(self, url: str) -> str:
        return self._add_generated(url, ImageEntry("", f"downloaded:{url}", url=url)).handle

    def handle_of(self, image: Image) -> str | None:
        entry = self._by_content.get(image.id)
        return entry.handle if entry else None

    def entry(self, reference: str | None) -> ImageEntry:
        """Look up an image by handle or alias, defaulting to the only image. Raises `ToolError`."""
        name = (reference or "").strip(" []<>\"'`").casefold()
        if entry := self._by_name.get(name):
            return entry
        candidates = self.inputs or self.generated
        if len(candidates) == 1 and name in ("", *SOLE_INPUT_ALIASES):
            return candidates[0]
        if not name:
            problem = "image_id is needed to say which image is meant"
        elif name in self._by_name:
            problem = f"'{reference}' fits several images"
        else:
            problem = f"there is no image '{one_line(reference or '', 80)}'"
        raise self._unresolved_error(problem)

    async def resolve(self, reference: str | None) -> ImageEntry:
        """Look up and load the image that a model named by handle, URL or data URL.

        The reference is untrusted, so it cannot name a local file or a private address.
        """
        try:
            if reference and reference.casefold() not in self._by_name:
                if is_data_url(reference):
                    image = (await load_images(reference, self.cache, [1]))[0]
                    return self.entry(self.add(image, "inline_data"))
                if is_web_url(reference) and reference not in self._by_content:
                    image = (await load_images_from_url(reference, self.cache, [1]))[0]
                    return self.entry(self.add(image, f"downloaded:{reference}"))
            entry = self._by_content.get(reference or "") or self.entry(reference)
            if entry.image is None and entry.url:
                entry.image = (await load_images_from_url(entry.url, self.cache, [1]))[0]
                self._by_content.setdefault(entry.image.id, entry)
            return entry
        except MediaError as error:
            raise self._unresolved_error(str(error)) from None

    def describe(self, box_format: BoxFormat | None = None) -> list[str]:
        """List the images for a prompt, one per line, abbreviating a long run of inputs.

        With a `box_format`, each has its size, and its file or the region that it was cut from.
        """
        if box_format is None:
            return [f"- {handles}: {source}" for handles, source in self._listing()]
        lines = []
        for _, group in groupby(self.inputs, lambda e: (e.image and e.image.container) or e.handle):
            first, *others = run = list(group)
            if len(others) > 1 and first.image and (last := others[-1].image):
                span = f"{_place(first.image)} to {_place(last)}"
                handles = f"{first.handle} to {others[-1].handle}"
                sizes = {_size(entry.image) for entry in run if entry.image}
                size = sizes.pop() if len(sizes) == 1 else "of several sizes"
                lines.append(f"- {handles}: {base_name(last.file)}, {span}, {size}")
            else:
                lines += [f"- {e.handle}: {self._origin(e, box_format)}" for e in run]
        if len(lines) > MAX_LISTED_INPUTS:
            lines[MAX_LISTED_INPUTS - 2 : -1] = ["- (and so on, numbered in order)"]
        return lines + [f"- {e.handle}: {self._origin(e, box_format)}" for e in self.generated]

    def _origin(self, entry: ImageEntry, box_format: BoxFormat) -> str:
        if (image := entry.image) is None:
            return entry.source
        if image.parent is None or entry.source == USER_INPUT:
            name = base_name(image.file) if entry.source == USER_INPUT else entry.source
            return ", ".join(filter(None, (name, _place(image), _size(image))))
        if image.origin.kind != "crop":
            return f"{image.origin.kind} of {self.handle_of(image.parent) or 'an image'}"
        if entry.region is None:  # it is listed again in every turn
            entry.region = image.to_original(as_boxes([(0, 0, *image.size)]))[0].tolist()
        box = box_format.from_pixels(entry.region, image.original.size)
        return f"crop {box} of {self.handle_of(image.original)}, {_size(image)}"

    def _listing(self) -> list[tuple[str, str]]:
        """Each image's handle and source. Many inputs share one row, with a range of handles."""
        rows = [(entry.handle, entry.source) for entry in self.inputs]
        if len(rows) > MAX_LISTED_INPUTS:
            first, last = self.inputs[MAX_LISTED_INPUTS - 2], self.inputs[-2]
            rows[MAX_LISTED_INPUTS - 2 : -1] = [(f"{first.handle} to {last.handle}", USER_INPUT)]
        return rows + [(entry.handle, entry.source) for entry in self.generated]

    def _add_generated(self, content: str, entry: ImageEntry) -> ImageEntry:
        if content not in self._by_content:
            entry.handle = f"tool_generated_image_{len(self.generated) + 1}"
            self.generated.append(entry)
            self._by_content[content] = self._by_name[entry.handle] = entry
        return self._by_content[content]

    def _unresolved_error(self, problem: str) -> ToolError:
        handles = ", ".join(handle for handle, _ in self._listing())
        hint = f"Available image ids: {handles}." if handles else "There are no images."
        return ToolError(
            f"{problem}. {hint}",
            "unresolved_image_reference",
            available_image_ids=[entry.handle for entry in self],
        )


def base_name(path: str) -> str:
    """The name of a file. Its folder is private, and is not for the model."""
    return one_line(re.split(r"[/\\]", path)[-1], 80)


def _place(image: Image) -> str:
    if image.origin.seconds is not None:
        return f"{image.origin.seconds:g} s"
    return f"page {image.origin.page}" if image.origin.page else ""


def _size(image: Image) -> str:
    return f"{image.width}×{image.height} px"
