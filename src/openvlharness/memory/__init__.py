"""A question's working memory: the images, tool results and URLs that the model refers to.

Each has a short handle, such as `input_image_1`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from openvlharness.base.errors import ToolError
from openvlharness.base.text import one_line, pluralize
from openvlharness.media.cameras import DepthMap
from openvlharness.media.detections import Detections, Transcript
from openvlharness.media.geometry import BoxFormat
from openvlharness.media.image import Image
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.video import Video
from openvlharness.memory.images import ImageMemory, base_name
from openvlharness.memory.urls import UrlMemory
from openvlharness.memory.values import ValueBinding, ValueMemory, value_fields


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
        named = named or [r for r in self.recordings if name == base_name(r.name)]
        if len(self.recordings) == 1 or named:
            return (named or self.recordings)[-1]
        listed = ", ".join(base_name(each.name) for each in self.recordings)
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


def _describe_recording(video: Video) -> str:
    length = f"{video.duration:.1f} s" if video.duration else pluralize(video.total_frames, "frame")
    sound = "no sound" if not video.sound else "with sound" if video.has_pictures else "sound only"
    return f"- {base_name(video.name)}: {length}, {sound}"
