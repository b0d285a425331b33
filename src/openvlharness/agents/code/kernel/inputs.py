"""The images and videos that cells can read. Each image is addressed by (group number, index)."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from PIL import Image as PIL

from openvlharness.base.errors import ToolError
from openvlharness.base.text import Json
from openvlharness.media.decode import image_from_pil
from openvlharness.media.image import Image
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.video import READ_AHEAD_FRAMES, Video

# The group numbers of reference images and of tools' output. Input groups count from 1.
REFERENCE_GROUP, GENERATED_GROUP = 0, -1


@dataclass
class InputGroup:
    """One list of frames in the kernel: a video, or still images indexed by position."""

    name: str
    video: Video | None = None
    images: list[Image] = field(default_factory=list)

    @property
    def indices(self) -> Sequence[int]:
        return self.video.indices if self.video else range(len(self.images))

    def image(self, index: int) -> Image:
        return self.get_images([index])[0]

    def get_images(self, indices: Sequence[int]) -> list[Image]:
        if self.video:
            return self.video.get_frames(indices)
        if wrong := [index for index in indices if not 0 <= index < len(self.images)]:
            raise ToolError(f"{self.name} has {len(self.images)} images, and no frame {wrong[0]}")
        return [self.images[index] for index in indices]


class KernelInputs:
    """The host's store of a kernel's input images and videos, which it sends to cells on demand."""

    def __init__(self) -> None:
        self.groups: list[InputGroup] = []
        self.references = InputGroup("RefImages")
        self.generated = InputGroup("The tools' output")
        self._first_was_alone = False
        self._last_read = GENERATED_GROUP, 0, 0  # group, index and stride

    def add(self, parts: Sequence[object], references: Sequence[Image]) -> None:
        known = {group.video.id for group in self.groups if group.video}
        videos = [
            part
            for part in parts
            if isinstance(part, Video) and part.has_pictures and part.id not in known
        ]
        self.groups += [InputGroup("", video) for video in videos]
        stills = next((group for group in self.groups if not group.video), InputGroup(""))
        new = [part for part in parts if isinstance(part, Image) and part not in stills.images]
        if new and not stills.images:
            self.groups.append(stills)
        stills.images += new
        self.references.images += [i for i in references if i not in self.references.images]
        self._first_was_alone |= len(self.groups) == 1
        for number, group in enumerate(self.groups, 1):
            group.name = "InputImages" if len(self.groups) == 1 else f"InputImages_{number}"

    def group_numbers(self) -> dict[str, int]:
        """Map each input variable, such as `InputImages_2`, to its group number.

        `InputImages` stays defined after a follow-up question adds a second group.
        """
        numbers = {group.name: number for number, group in enumerate(self.groups, 1)}
        if self._first_was_alone or not self.groups:
            numbers["InputImages"] = 1 if self.groups else GENERATED_GROUP
        return {**numbers, "RefImages": REFERENCE_GROUP}

    def to_dict(self) -> dict[str, tuple[int, int | Sequence[int], list[tuple[int, int]]]]:
        """Map each input variable to its group, frame indices (or their count) and frame sizes."""
        lists = {}
        for name, number in self.group_numbers().items():
            group = InputGroup(name) if number == GENERATED_GROUP else self.group(number)
            indices = len(group.indices) if isinstance(group.indices, range) else group.indices
            sizes = [group.video.size] if group.video else [image.size for image in group.images]
            lists[name] = number, indices, sizes
        return lists

    def metadata(self, reconstruct_max_frames: int) -> Json:
        """The value of the kernel's `Metadata` variable."""
        clips = [(group.name, group.video) for group in self.groups if group.video]
        only = clips[0][1] if len(clips) == 1 else None
        count = sum(len(group.indices) for group in self.groups)
        videos = [
            {
                "name": name,
                "fps": video.fps,
                "num_frames": len(video.indices),
                "total_frames": video.total_frames,
                "duration_sec": video.duration,
            }
            for name, video in clips
        ]
        return {
            "is_video": bool(clips),
            "fps": only.fps if only else None,
            "total_frames": sum(video.total_frames for _, video in clips) or count,
            "duration_sec": only.duration if only else None,
            "num_images": count,
            "video_source": only.name if only else None,
            "num_videos": len(clips),
            "reconstruct_max_frames": reconstruct_max_frames,
            "videos": videos if len(clips) > 1 else None,
        }

    def group(self, number: int) -> InputGroup:
        if not GENERATED_GROUP <= number <= len(self.groups):
            raise ToolError(f"there is no input number {number}")
        return [self.generated, self.references, *self.groups][number - GENERATED_GROUP]

    def video(self, number: int | None) -> Video:
        videos = {n: group.video for n, group in enumerate(self.groups, 1) if group.video}
        if not videos:
            raise ToolError("the inputs are still images, which have no times and no video")
        if number is None and len(videos) == 1:
            return next(iter(videos.values()))
        if number not in videos:
            raise ToolError(f"video_index must be one of {list(videos)}")
        return videos[number]

    async def resolve_images(self, references: Sequence[object], cache: PixelCache) -> list[Image]:
        """Turn a cell's image arguments, each a (group, index) pair or a PIL image, into images."""
        wanted: dict[int, list[int]] = defaultdict(list)
        for item in references:
            match item:
                case (int(number), int(index)):
                    wanted[number].append(index)
                case _ if not isinstance(item, PIL.Image):
                    raise TypeError("not an image")

        def work() -> list[Image]:
            picked = {n: iter(self.group(n).get_images(indices)) for n, indices in wanted.items()}
            return [
                image_from_pil(item, "a cell's image", cache)
                if isinstance(item, PIL.Image)
                else next(picked[item[0]])  # type: ignore[index]
                for item in references
            ]

        return await asyncio.to_thread(work)

    async def pixels(self, number: int, index: int) -> PIL.Image:
        """Decode one frame for a cell, and read ahead if the cell steps evenly through a video."""
        group, (last_number, last, last_step) = self.group(number), self._last_read
        step, batch = index - last, [index]
        if group.video and number == last_number and step > 0 and step == last_step:
            batch += range(index + step, group.video.total_frames, step)[: READ_AHEAD_FRAMES - 1]
        self._last_read = number, index, step
        return await asyncio.to_thread(lambda: group.get_images(batch)[0].pixels())

    async def size(self, number: int, index: int) -> tuple[int, int]:
        return (await asyncio.to_thread(self.group(number).image, index)).size

    async def seconds(self, number: int | None, index: int) -> float:
        """The timestamp of a video frame. The index after the last gives the video's duration."""
        video = self.video(number)
        is_end = index == video.total_frames
        return video.duration if is_end and video.duration else float(video.seconds(index))

    async def frame_at(self, number: int | None, seconds: float) -> int:
        video = self.video(number)
        around = video.index_at(seconds), min(video.index_at(seconds) + 1, video.total_frames - 1)
        return min(around, key=lambda index: abs(video.seconds(index) - seconds))
