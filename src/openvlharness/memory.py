"""A question's working memory: the images, tool results and URLs that the model refers to.

Each has a short handle, such as `input_image_1`.
"""

from __future__ import annotations

import builtins
import keyword
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import numpy as np

from openvlharness.base.errors import MediaError, ToolError
from openvlharness.base.text import Json, is_web_url, one_line, pluralize, url_host
from openvlharness.media.cameras import CameraPoses, DepthMap
from openvlharness.media.detections import Detections, Transcript
from openvlharness.media.document import DocumentPage
from openvlharness.media.geometry import Boxes, BoxFormat, as_boxes
from openvlharness.media.image import Image, PixelCache
from openvlharness.media.sound import SpeechTranscript
from openvlharness.media.sources import is_data_url, load_images, load_images_from_url
from openvlharness.media.video import Video

USER_INPUT = "user_input"
SOLE_INPUT_ALIASES = ("image", "image.jpg", "image.jpeg", "image.png")
MAX_LISTED_INPUTS = 24

ToolValue = Detections | Transcript | DepthMap | CameraPoses | SpeechTranscript | Mapping[str, Any]

MAX_SLUG_LENGTH = 30
# Names that are predefined in model-written scripts.
RESERVED_NAMES = frozenset(
    {
        "np",
        "numpy",
        "math",
        "json",
        "re",
        "plt",
        "PIL",
        "show",
        "open_image",
        "to_pixels",
        "from_pixels",
    }
)

MASKS_KEY = "pred_masks"
BOXES_DESCRIPTION = "(N, 4) array of [x1, y1, x2, y2] in the pixels of"
DEPTH_DESCRIPTIONS = {
    "meters": "(H, W) array of metres, indexed [y, x]; 0 is unknown",
    "relative": "(H, W) array indexed [y, x]; larger is farther, but ratios mean nothing",
}
CAMERA_DESCRIPTIONS = {
    "cameras": "a dict per registered image, relative to the reference: image_id, image_index, "
    "camera_center_delta [x, y, z], forward_direction, yaw_deg (+ right), pitch_deg (+ down)",
    "units": "of positions: 'meters', or 'unknown', when only directions and ratios hold",
}

# Parentheses count as part of a URL only in pairs, as in Wikipedia's titles.
URL_PATTERN = re.compile(
    r"""(https?://(?:[^\s<>"'`()\[\]]|\([^\s<>()]*\))+(?<![.,;:!?]))( <img>)?"""
)
IMAGE_URL_PATTERN = re.compile(r"\.(jpe?g|png|webp|gif|bmp|svg|tiff?|ico)($|[?#])", re.IGNORECASE)
IMAGE_PLACEHOLDER_PATTERN = re.compile(r"<image ([0-9a-f]+)>")
HANDLE_PATTERN = re.compile(r"(webpage_url|tool_generated_image|input_image)_\d+")


@dataclass(frozen=True)
class MemorySettings:
    """Which kinds of item the working memory stores, and when the model is told its contents.

    Images are always stored. Tool results and URLs are stored only if `values` and `urls` are on.
    """

    values: bool = True
    urls: bool = True
    listed_pages: int | None = 20
    emit_policy: Literal["always", "on_change"] = "always"
    details: bool = True
    """Whether the model is told each image's size and origin, and what each result is of."""


class WorkingMemory:
    """The images, tool results and URLs of one question, each under a handle for the model."""

    def __init__(
        self, settings: MemorySettings | None = None, cache: PixelCache | None = None
    ) -> None:
        self.settings = settings or MemorySettings()
        self.images = ImageMemory(cache or PixelCache())
        self.values = ValueMemory()
        self.urls = UrlMemory(self.images, self.settings.listed_pages)
        self.recordings: list[Video] = []
        """The videos and sound files of the question."""
        self.shared_results: dict[str, object] | None = None
        """The cache of tool results that a team's members share. None outside a team."""

    @property
    def is_empty(self) -> bool:
        return not (
            self.images.describe() or self.recordings or len(self.values) or self.urls.describe()
        )

    def empty_copy(self) -> WorkingMemory:
        memory = WorkingMemory(self.settings, self.images.cache)
        memory.shared_results = self.shared_results
        return memory

    def image(self, reference: str | None = None) -> Image:
        """Return the image with a given handle, without any overlay that a tool drew on it.

        Args:
            reference: A handle such as `input_image_1`. None means the only image.
        """
        entry = self.images.entry(reference)
        if entry.image is None:
            raise ToolError(f"{entry.handle} has not been downloaded", "unresolved_image_reference")
        return entry.image.without_overlays

    def add_recording(self, recording: Video) -> None:
        self.recordings = [*(r for r in self.recordings if r.id != recording.id), recording]

    def recording(self, name: str | None = None) -> Video:
        """Return the video or sound file with a given name, or the only one."""
        named = [r for r in self.recordings if name == r.name]
        named = named or [r for r in self.recordings if name == _base_name(r.name)]
        if len(self.recordings) == 1 or named:
            return (named or self.recordings)[-1]
        listed = ", ".join(_base_name(each.name) for each in self.recordings)
        raise ToolError(f"name one of these files: {listed}" if listed else "there is no recording")

    def environment_update(
        self, previous: str | None, box_format: BoxFormat = BoxFormat.XYXY
    ) -> str | None:
        """Build the "Environment Update" message that lists the memory's contents for the model.

        Returns None if the policy is `on_change` and the text equals `previous`.
        """
        sections = ["Environment Update (the state of your workspace, not a new question)"]
        details = self.settings.details
        if images := self.images.describe(box_format if details else None):
            sections.append("\n".join(["Images. Use exactly these ids, and no others:", *images]))
        else:
            sections.append("There are no images. Tools that take only text still work.")
        if details and (recordings := list(map(_describe_recording, self.recordings))):
            sections.append("\n".join(["Recordings:", *recordings]))
        if bindings := [f"- {each.name}: {self._describe_value(each)}" for each in self.values]:
            sections.append("\n".join(["Stored results, which code can compute on:", *bindings]))
        if pages := self.urls.describe():
            sections.append("\n".join(["Web pages:", *pages]))
        text = "\n\n".join(sections)
        return None if self.settings.emit_policy == "on_change" and text == previous else text

    def _describe_value(self, binding: ValueBinding) -> str:
        value = binding.value
        if not self.settings.details:
            return f"dict (keys: {', '.join(value_fields(value, self.images))})"
        if isinstance(value, Detections):
            what = f'{pluralize(len(value), "box", "boxes")} for "{one_line(value.query, 60)}"'
        elif isinstance(value, Transcript | DepthMap):
            what = "the text" if isinstance(value, Transcript) else "the depth"
        else:
            return f"from {binding.tool}"
        handle = self.images.handle_of(value.image) or self.images.handle_of(value.image.original)
        return f"{what} in {handle}"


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
                lines.append(f"- {handles}: {_base_name(last.file)}, {span}, {size}")
            else:
                lines += [f"- {e.handle}: {self._origin(e, box_format)}" for e in run]
        if len(lines) > MAX_LISTED_INPUTS:
            lines[MAX_LISTED_INPUTS - 2 : -1] = ["- (and so on, numbered in order)"]
        return lines + [f"- {e.handle}: {self._origin(e, box_format)}" for e in self.generated]

    def _origin(self, entry: ImageEntry, box_format: BoxFormat) -> str:
        if (image := entry.image) is None:
            return entry.source
        if image.parent is None or entry.source == USER_INPUT:
            name = _base_name(image.file) if entry.source == USER_INPUT else entry.source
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


def _base_name(path: str) -> str:
    """The name of a file. Its folder is private, and is not for the model."""
    return one_line(re.split(r"[/\\]", path)[-1], 80)


def _describe_recording(video: Video) -> str:
    length = f"{video.duration:.1f} s" if video.duration else pluralize(video.total_frames, "frame")
    sound = "no sound" if not video.sound else "with sound" if video.has_pictures else "sound only"
    return f"- {_base_name(video.name)}: {length}, {sound}"


def _place(image: Image) -> str:
    if image.origin.seconds is not None:
        return f"{image.origin.seconds:g} s"
    return f"page {image.origin.page}" if image.origin.page else ""


def _size(image: Image) -> str:
    return f"{image.width}×{image.height} px"


@dataclass
class ValueBinding:
    """A tool result stored under a variable name, with the tool and arguments that produced it."""

    name: str
    value: ToolValue
    tool: str
    arguments: Json


def slugify(query: str) -> str:
    """Turn a query into a short suffix for a Python identifier, keeping letters of any script."""
    # Python normalizes identifiers to NFKC, so a name in any other form could not be used.
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", query).lower())
    sanitized = "".join(c if f"a{c}".isidentifier() else "_" for c in folded)
    slug = re.sub(r"_+", "_", sanitized).strip("_")
    slug = f"q_{slug}" if slug[:1].isdigit() else slug
    return slug[:MAX_SLUG_LENGTH].rstrip("_") or "result"


class ValueMemory:
    """The tool results of a question, stored as variables that model-written code can read."""

    def __init__(self) -> None:
        self._bindings: dict[str, ValueBinding] = {}

    def __iter__(self) -> Iterator[ValueBinding]:
        return iter(list(self._bindings.values()))

    def __len__(self) -> int:
        return len(self._bindings)

    def add(self, preferred_name: str, value: ToolValue, tool: str, arguments: Json) -> str:
        """Store a tool result and return its variable name, with a number added if it is taken."""
        if preferred_name.isidentifier():
            stem = unicodedata.normalize("NFKC", preferred_name)
        else:
            stem = slugify(preferred_name)
        stem = stem if stem.isidentifier() else f"q_{stem}"
        name, number = stem, 1
        while self._is_taken(name):
            number += 1
            name = f"{stem}_{number}"
        self._bindings[name] = ValueBinding(name, value, tool, arguments)
        return name

    def _is_taken(self, name: str) -> bool:
        in_python = keyword.iskeyword(name) or hasattr(builtins, name)
        return in_python or name in RESERVED_NAMES or name in self._bindings


def image_placeholder(image: Image) -> str:
    """Return a marker for an image in a tool's text, which is later replaced by its handle."""
    return f"<image {image.id}>"


@dataclass(frozen=True)
class UrlEntry:
    handle: str
    url: str
    source: str


class UrlMemory:
    """The web pages seen during a question. Short handles replace their URLs in prompts."""

    def __init__(self, images: ImageMemory, max_listed: int | None) -> None:
        self._images = images
        self._max_listed = max_listed
        self._pages: dict[str, UrlEntry] = {}

    def __len__(self) -> int:
        return len(self._pages)

    def replace_with_handles(self, text: str, source: str) -> str:
        """Replace each URL and image placeholder in a tool's text with a short handle."""

        def handle(match: re.Match[str]) -> str:
            url = match[1]
            if match[2] or IMAGE_URL_PATTERN.search(url):
                return f"[{self._images.add_url(url)}]"
            entry = UrlEntry(f"webpage_url_{len(self._pages) + 1}", url, source)
            return f"[{self._pages.setdefault(url, entry).handle}]"

        known = {entry.image.id: f"[{entry.handle}]" for entry in self._images if entry.image}
        return IMAGE_PLACEHOLDER_PATTERN.sub(
            lambda match: known.get(match[1], match[0]), URL_PATTERN.sub(handle, text)
        )

    def resolve(self, reference: str) -> str:
        """Return the URL for a handle. Text that does not look like a handle is returned as is."""
        name = reference.strip(" []<>\"'`").casefold()
        if not HANDLE_PATTERN.fullmatch(name):
            return reference
        # The URL of a page about an image may end in .jpg, and then has an image handle.
        urls = {entry.handle: entry.url for entry in self._images}
        urls |= {page.handle: page.url for page in self._pages.values()}
        if url := urls.get(name):
            return url
        raise ToolError(
            f"there is no web page '{one_line(name, 80)}'. "
            "Give a handle from a search result, or a whole address.",
            "invalid_tool_arguments",
        )

    def describe(self) -> list[str]:
        """List the most recent pages for a prompt. The handles of older pages still resolve."""
        pages = list(self._pages.values())[-(self._max_listed or 0) :]
        return [f"- {page.handle}: {page.source} ({url_host(page.url)})" for page in pages]


@dataclass(frozen=True)
class ValueField:
    """One key of a stored tool result: its value, and a description for the model."""

    value: Any
    description: str = ""


def value_fields(
    value: ToolValue, images: ImageMemory, *, masks: bool = False
) -> dict[str, ValueField]:
    """Convert a tool result to the dictionary fields that model-written code sees.

    Masks are large, so they are decoded only if `masks` is true.
    """
    match value:
        case Detections():
            unpacked = None
            if masks and value.masks is not None:
                unpacked = np.zeros((len(value), value.image.height, value.image.width), bool)
                for index, mask in enumerate(value.masks):
                    unpacked[index] = mask.array()
            return {
                "pred_boxes": ValueField(
                    value.boxes, f"{BOXES_DESCRIPTION} image_id, numbered as in the overlay"
                ),
                "pred_scores": ValueField(value.scores, "(N,) array of confidences from 0 to 1"),
                "labels": ValueField(list(value.labels), "what the detector called each object"),
                **_caveat_fields(value),
                MASKS_KEY: ValueField(
                    unpacked, "(N, H, W) bool array, or None if there are no masks"
                ),
                "num_masks": ValueField(None if value.masks is None else len(value), "N, or None"),
                **_source_fields(value.image, "pixels", images),
                **_original_image_fields(value.image, value.boxes, images),
            }
        case Transcript():
            structure = _page_fields(value) if isinstance(value, DocumentPage) else {}
            value = value.on_input_image() if isinstance(value, DocumentPage) else value
            pieces = [region.text for region in value.regions]
            boxes = as_boxes([region.box for region in value.regions])
            return {
                "text": ValueField(value.text, "all the text, a row to a line"),
                "pieces": ValueField(pieces, "the N separate pieces of text"),
                "boxes": ValueField(boxes, f"where each piece is: {BOXES_DESCRIPTION} image_id"),
                **structure,
                **_source_fields(value.image, "pixels", images),
                **_original_image_fields(value.image, boxes, images),
            }
        case DepthMap():
            return {
                f"depth_{value.units}": ValueField(value.depth, DEPTH_DESCRIPTIONS[value.units]),
                "depth_shape": ValueField(list(value.depth.shape), "[H, W]"),
                "colormap": ValueField(value.colormap),
                "size": ValueField(list(value.depth.shape), "[H, W]"),
                **_source_fields(value.image, value.units, images),
            }
        case CameraPoses():
            described = value.to_dict([images.handle_of(image) for image in value.images])
            return {
                "intrinsics": ValueField(
                    value.intrinsics.astype(np.float32), "(N, 3, 3) array, in each image's pixels"
                ),
                "extrinsics": ValueField(
                    value.extrinsics.astype(np.float32),
                    "(N, 3, 4) array of world-to-camera [R|t]; NaN for an unregistered image",
                ),
                **{k: ValueField(v, CAMERA_DESCRIPTIONS.get(k, "")) for k, v in described.items()},
            }
        case SpeechTranscript():
            spoken = value.to_dict()
            return {
                "text": ValueField(spoken["text"], "all that is said"),
                "segments": ValueField(
                    spoken["segments"], "dicts of start, end (seconds) and text"
                ),
            }
        case _:
            return {str(key): ValueField(item) for key, item in value.items()}


def _caveat_fields(found: Detections) -> dict[str, ValueField]:
    meaning = "words of the query that the boxes were not checked for; do not assume that they hold"
    return {"unchecked": ValueField(found.unchecked, meaning)} if found.unchecked else {}


def _page_fields(page: DocumentPage) -> dict[str, ValueField]:
    """Return the parts of a page's structure that it has."""
    tables = [
        [[cell.text for cell in row] for row in (table.header, *table.rows)]
        for table in page.tables
    ]
    filled = [[field.label.text, field.value and field.value.text] for field in page.fields]
    ticks = [[box.label.text, box.checked] for box in page.checkboxes]
    fields = {
        "scores": ValueField([r.score for r in page.regions], "each piece's confidence, 0 to 1"),
        "tables": ValueField(tables, "each table's rows of strings; row 0 is its header, or []"),
        "fields": ValueField(filled, "[label, value] pairs of a form; None if it is empty"),
        "checkboxes": ValueField(ticks, "[label, ticked] pairs; None if that is unclear"),
    }
    return {name: field for name, field in fields.items() if field.value}


def _source_fields(image: Image, units: str, images: ImageMemory) -> dict[str, ValueField]:
    return {
        "image_id": ValueField(images.handle_of(image), "the image that was examined"),
        "orig_img_h": ValueField(image.height, "H, its height in pixels"),
        "orig_img_w": ValueField(image.width, "W, its width in pixels"),
        "units": ValueField(units),
    }


def _original_image_fields(
    image: Image, boxes: Boxes, images: ImageMemory
) -> dict[str, ValueField]:
    if image.parent is None:
        return {}
    handle, boxes = images.handle_of(image.original), image.to_original(boxes)
    return {
        "original_image_id": ValueField(handle, "what image_id was cut from"),
        "original_boxes": ValueField(boxes, f"{BOXES_DESCRIPTION} original_image_id"),
    }
