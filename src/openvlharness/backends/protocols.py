"""The protocols of the vision backends, and the checks and limits that implementations share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from openvlharness.base.errors import InputError, ToolError
from openvlharness.context import Context
from openvlharness.media.cameras import CameraPoses, DepthMap
from openvlharness.media.detections import Detections, RleMask, Transcript
from openvlharness.media.document import DocumentPage, PageText
from openvlharness.media.geometry import Box, as_boxes
from openvlharness.media.image import Image
from openvlharness.media.scene import IntrinsicsList, ReconstructedScene, as_intrinsics
from openvlharness.media.sound import SoundTrack, SpeechTranscript
from openvlharness.media.video import ObjectPrompt, Video, VideoTracks

UNKNOWN_SCALE_CAVEAT = (
    "The scale is unknown: lengths are not metres, and only their ratios mean anything."
)

MAX_EXAMPLES = 16
UNNAMED_OBJECT = "object"
"""The label of what an `ObjectCounter` finds."""

DETECTOR_FALLBACK_NOTE = "detector_fallback"
"""The kind of note that says that a weaker detector replaced an unavailable one."""


class UnknownPhraseError(ToolError):
    """Raised when a detector cannot search for a phrase, so the object may or may not be there."""

    def __init__(self, phrase: str, detector: str) -> None:
        super().__init__(
            f"The detector does not know '{phrase}', so it could not look for it. "
            "That says nothing about whether it is in the image: look for it yourself. "
            "Other words for it will fail too: it knows people, animals, vehicles, furniture, "
            "tableware and a few foods. If the tool takes `examples`, a box around one finds its "
            "like.",
            "unknown_phrase",
        )
        self.phrase = phrase
        self.detector = detector


class Detector(Protocol):
    """A backend that finds the objects that a phrase describes."""

    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        """Find each confident instance of `phrase` once. May raise `UnknownPhraseError`."""
        ...


class ObjectCounter(Protocol):
    """A backend that finds objects by their likeness to each other, without knowing their name."""

    async def count(self, image: Image, examples: Sequence[Box], context: Context) -> Detections:
        """Find and segment the objects that look like those in the example boxes.

        With no examples, it finds the kind of object that stands out, or nothing if none does.
        """
        ...


class Transcriber(Protocol):
    """A backend that transcribes the speech in a recording."""

    async def transcribe(self, sound: SoundTrack, context: Context) -> SpeechTranscript: ...


class Segmenter(Protocol):
    """A backend that makes a mask for each detected box."""

    async def segment(self, found: Detections, context: Context) -> Detections:
        """Return the same detections with a mask for each box."""
        ...


class PromptedSegmenter(Protocol):
    """A backend that segments objects marked by points or boxes."""

    async def outline(
        self, image: Image, seeds: Sequence[ObjectPrompt], context: Context
    ) -> Detections:
        """Segment the object that each point or box prompt marks, ignoring the prompt's `frame`.

        The result has one row for each prompt, in order. A mask may be empty.
        """
        ...


class Tracker(Protocol):
    """A backend that follows objects through the frames of a video."""

    async def track(
        self,
        video: Video,
        frames: Sequence[int],
        targets: Sequence[str | ObjectPrompt],
        context: Context,
        *,
        masks: bool = False,
    ) -> VideoTracks:
        """Track each phrase's instances, and each prompted object, through ascending `frames`.

        The result's `frames` lists those that were examined. May raise `UnknownPhraseError`.
        """
        ...


class TextReader(Protocol):
    """An OCR backend."""

    async def read(self, image: Image, context: Context) -> Transcript: ...


class PageReader(Protocol):
    """A backend that reads a page, photo or screenshot as a document."""

    async def read_page(self, image: Image, context: Context) -> DocumentPage:
        """Read the text that the page visibly shows, and find its structure."""
        ...

    async def read_text(self, image: Image, context: Context) -> PageText:
        """Read only the page's text. A PDF page with a sound text layer is not rendered."""
        ...


class DepthEstimator(Protocol):
    """A backend that estimates the depth of each pixel of one image."""

    async def estimate(self, image: Image, context: Context) -> DepthMap: ...


class PoseEstimator(Protocol):
    """A backend that estimates the camera poses of several views of a scene."""

    async def locate(self, images: Sequence[Image], context: Context) -> CameraPoses:
        """Estimate the camera poses of two or more views. Some views may stay unregistered."""
        ...


class Reconstructor(Protocol):
    """A backend that reconstructs a 3D scene from one or more views."""

    async def reconstruct(
        self, images: Sequence[Image], context: Context, intrinsics: IntrinsicsList | None = None
    ) -> ReconstructedScene:
        """Estimate each view's depth and camera. Raises `ToolError` if they give no depth."""
        ...


class TextEmbedder(Protocol):
    """A backend that embeds texts for similarity search."""

    async def embed(self, texts: Sequence[str], context: Context) -> NDArray[np.float32]:
        """Return one L2-normalised embedding for each text."""
        ...


@dataclass(frozen=True, kw_only=True)
class SpatialBackends:
    """The backends for finding, tracking and reconstructing. Each is None if its tool is off."""

    detector: Detector | None = None
    counter: ObjectCounter | None = None
    segmenter: Segmenter | None = None
    outliner: PromptedSegmenter | None = None
    tracker: Tracker | None = None
    reconstructor: Reconstructor | None = None
    tracks_every_frame: bool = False
    """If false, the tracker takes seconds for each frame, so give it only a sample of them."""
    max_track_frames: int = 1000
    max_views: int = 64


@dataclass(frozen=True)
class LimitedReconstructor:
    """A reconstructor wrapper that validates the views and adds the result's caveats."""

    backend: Reconstructor
    max_views: int

    async def reconstruct(
        self, images: Sequence[Image], context: Context, intrinsics: IntrinsicsList | None = None
    ) -> ReconstructedScene:
        if not 1 <= len(images) <= self.max_views:
            raise InputError(
                f"a reconstruction takes 1 to {self.max_views} views, not {len(images)}"
            )
        if intrinsics is not None:
            if len(intrinsics) != len(images):
                raise InputError(f"give intrinsics, or None, for each of the {len(images)} views")
            intrinsics = [None if each is None else as_intrinsics(each) for each in intrinsics]
        scene = await self.backend.reconstruct(images, context, intrinsics)
        caveats = [UNKNOWN_SCALE_CAVEAT] if scene.units == "unknown" else []
        if scene.unregistered:
            positions = ", ".join(map(str, scene.unregistered))
            caveats.append(f"Views that could not be placed, by position from 0: {positions}.")
        # A router may have added the same caveats already.
        return replace(scene, caveats=tuple(dict.fromkeys((*caveats, *scene.caveats))))


@dataclass(frozen=True)
class LimitedTracker:
    """A tracker wrapper that rejects calls with too many frames or no targets."""

    backend: Tracker
    max_frames: int

    async def track(
        self,
        video: Video,
        frames: Sequence[int],
        targets: Sequence[str | ObjectPrompt],
        context: Context,
        *,
        masks: bool = False,
    ) -> VideoTracks:
        if len(frames) > self.max_frames:
            raise InputError(
                f"tracking takes at most {self.max_frames} frames, not {len(frames)}; "
                "use a shorter window"
            )
        if not targets:
            raise InputError("say what to track")
        return await self.backend.track(video, frames, targets, context, masks=masks)


def check_object_prompt(prompt: ObjectPrompt, size: tuple[int, int]) -> None:
    """Raise `InputError` unless a point or box prompt is well formed and inside the image."""
    width, height = size
    name = f"'{prompt.label}'"
    if len(prompt.points) != len(prompt.point_labels) or set(prompt.point_labels) - {0, 1}:
        raise InputError(f"{name} needs a label for each point: 1 if it is on the object, else 0")
    if prompt.box is None and 1 not in prompt.point_labels:
        raise InputError(f"{name} needs a box, or a point that is on the object")
    left, top, right, bottom = prompt.box or (0, 0, width, height)
    if not (np.isfinite([left, top, right, bottom]).all() and left < right and top < bottom):
        raise InputError(f"the box of {name} has no area; give left, top, right, bottom")
    overlaps = left < width and top < height and right > 0 and bottom > 0
    if not (overlaps and all(0 <= x <= width and 0 <= y <= height for x, y in prompt.points)):
        raise InputError(f"{name} lies outside the image, which is {width}x{height} pixels")


async def count_examples(
    counter: ObjectCounter, image: Image, examples: Sequence[Box], name: str, context: Context
) -> Detections:
    """Validate example boxes, find the objects like them, and label those with `name`, if any."""
    if len(examples) > MAX_EXAMPLES:
        raise InputError(f"give at most {MAX_EXAMPLES} example boxes, not {len(examples)}")
    for number, box in enumerate(examples, 1):
        check_object_prompt(ObjectPrompt(f"example {number}", 0, box), image.size)
    found = await counter.count(image, examples, context)
    return replace(found, query=name, labels=(name,) * len(found)) if name else found


def detections_from_masks(
    image: Image,
    prompts: Sequence[ObjectPrompt],
    scored_masks: Sequence[tuple[RleMask, float]],
    model: str,
) -> Detections:
    """Build detections from one mask and score for each point or box prompt."""
    labels = tuple(prompt.label for prompt in prompts)
    masks = tuple(mask for mask, _ in scored_masks)
    scores = np.clip([score for _, score in scored_masks], 0, 1)
    boxes = as_boxes([mask.bounds for mask in masks])
    query = join_prompt_labels(prompts)
    return Detections(image, query, boxes, scores, labels, model=model, masks=masks)


def join_prompt_labels(prompts: Sequence[ObjectPrompt]) -> str:
    return ", ".join(dict.fromkeys(prompt.label for prompt in prompts))
