"""The host's side of `tools.SAM3`."""

from __future__ import annotations

import asyncio
import bisect
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from openvlharness.agents.code.kernel.calls import Calls
from openvlharness.agents.code.kernel.found import Found, unchecked
from openvlharness.agents.code.kernel.settings import Perception
from openvlharness.backends.tracking.by_detection import thinned
from openvlharness.base.errors import ToolError
from openvlharness.base.text import Json, counted, well_formed
from openvlharness.capabilities.grounding import detections_layer, with_masks
from openvlharness.capabilities.tool import Evidence
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.masks import Mask
from openvlharness.media.tracks import Seed, Sighting, sightings_in
from openvlharness.media.video.clip import Video, spread
from openvlharness.trajectory.events import Layer

T = TypeVar("T")
RECORDED_FRAMES = 4  # of a call that looks at many
BOXES_ONLY = "No model can make masks here, so each mask is its object's whole box."


class Objects:
    def __init__(self, calls: Calls, perception: Perception, max_frames: int) -> None:
        self._calls = calls
        self._backends = perception
        self._max_frames = max_frames

    async def segment_text(self, sent: object, phrase: str, label: str, threshold: float) -> Json:
        detector, least = _on(self._backends.detector, "finding things by text"), float(threshold)
        (image,) = await self._calls.pictures([sent])

        async def work(context: Context) -> tuple[Found, Evidence]:
            every = (await detector.detect(image, phrase, context)).left_to_right()
            kept = every.select(np.flatnonzero(every.scores >= least))
            found = Found({0: image}, notes=unchecked(every.unchecked))
            if below := len(every) - len(kept):
                found.notes.append(f"{below} more scored below the threshold of {least:g}.")
            found.add(str(label), [{0: sighting} for sighting in sightings_in(kept)])
            return found, self._evidence(found, f"{len(kept) or 'none'} found")

        args = {"image": self._calls.named(image), "prompt": _text(phrase)}
        return self._held(await self._calls.perform("SAM3.segment_image_by_text", args, work))

    async def segment_seed(self, sent: object, target: Json) -> Json:
        outliner = _on(self._backends.outliner, "segmenting by points or a box")
        (image,) = await self._calls.pictures([sent])
        seed = _seed(target, 0)

        async def work(context: Context) -> tuple[Found, Evidence]:
            outlined = sightings_in(await outliner.outline(image, [seed], context))
            kept = [{0: each} for each in outlined if each.mask and each.mask.area]
            found = Found({0: image})
            found.add(seed.label, kept)
            return found, self._evidence(found, "outlined" if kept else "an empty mask")

        name = f"SAM3.segment_image_by_{'box' if seed.box else 'points'}"
        args = {"image": self._calls.named(image), **_written(seed)}
        return self._held(await self._calls.perform(name, args, work))

    async def count(self, sent: Sequence[object], phrase: str) -> tuple[list[int], list[str]]:
        detector = _on(self._backends.detector, "finding things by text")
        if not 0 < len(sent) <= self._max_frames:
            raise ToolError(f"give 1 to {self._max_frames} images, not {len(sent)}")
        images = await self._calls.pictures(sent)

        async def work(context: Context) -> tuple[tuple[list[int], list[str]], Evidence]:
            each = [await detector.detect(image, phrase, context) for image in images]
            counts = [len(found) for found in each]
            evidence = Evidence(f"counts: {counts}", layers=self._layers(each))
            return (counts, unchecked(each[0].unchecked)), evidence

        args = {"images": len(images), "object_name": _text(phrase)}
        return await self._calls.perform("SAM3.is_object_exist", args, work)

    async def track(
        self,
        number: int,
        sent: Sequence[Json],
        prompt: int,
        wanted: Sequence[int] | None,
        start: int | None,
        end: int | None,
    ) -> Json:
        tracker, video = _on(self._backends.tracker, "tracking"), self._calls.inputs.video(number)
        window = _window(video, start, end)
        by_text = "phrase" in sent[0]
        if outside := [f for f in [window.start + prompt, *(wanted or ())] if f not in window]:
            raise ToolError(f"frame {outside[0]} is outside [{window.start}, {window.stop})")
        targets = [_text(t["phrase"]) if by_text else _seed(t, window[prompt]) for t in sent]
        labels = [_text(target["label"]) for target in sent]
        frames = self._frames(
            video, window, [*(wanted or ()), *([] if by_text else [window[prompt]])]
        )

        async def work(context: Context) -> tuple[Found, Evidence]:
            masks = self._backends.for_every_frame
            tracks = await tracker.track(video, frames, targets, context, masks=masks)
            if missed := set(wanted or ()) - set(tracks.frames):
                raise ToolError(f"the tracker did not look at the frames {sorted(missed)}")
            kept = sorted(set(wanted or tracks.frames))
            images = await asyncio.to_thread(video.pick, kept)
            found = Found(dict(zip(kept, images, strict=True)), notes=unchecked(tracks.unchecked))
            for label, target in zip(labels, targets, strict=True):
                name = target if isinstance(target, str) else target.label
                found.add(label, [track.seen for track in tracks.tracks if track.label == name])
            found.notes += [f"{c.label} was not found." for c in found.channels if not c.seen]
            summary = (
                f"{counted(len(tracks), 'object')} over {counted(len(tracks.frames), 'frame')}"
            )
            return found, self._evidence(found, summary)

        kind = "text" if by_text else "box" if "box" in sent[0] else "points"
        written = [t if isinstance(t, str) else _written(t) for t in targets]
        args = {"video": video.name, "prompts": written, "frames": [window.start, window.stop]}
        return self._held(await self._calls.perform(f"SAM3.segment_video_by_{kind}", args, work))

    async def masks(self, number: int, position: int) -> tuple[object, list[object], str]:
        """One frame's size, each channel's run lengths, and a note. Masks are made only now."""
        found = self._calls.held(number, Found)
        frame, segmenter = list(found.images)[position], self._backends.segmenter
        here = found.at(frame)
        if segmenter and here.masks is None:

            async def work(context: Context) -> tuple[Detections, Evidence]:
                masked = await with_masks(here, segmenter, context)
                text = counted(len(masked.masks or ()), "mask")
                return masked, Evidence(text, layers=self._layers([masked]))

            args = {"image": self._calls.named(here.image)}
            here = await self._calls.perform("SAM3.masks", args, work, counted=False)
            for channel, mask in zip(found.in_view(frame), here.masks or (), strict=False):
                channel.seen[frame] = replace(channel.seen[frame], mask=mask)

        def runs() -> list[object]:
            seen = (channel.seen.get(frame) for channel in found.channels)
            return [each and np.array(_mask(each, here.image.size).runs) for each in seen]

        return here.image.size, await asyncio.to_thread(runs), BOXES_ONLY * (here.masks is None)

    def _frames(self, video: Video, window: range, needed: Sequence[int]) -> list[int]:
        first, stop = (bisect.bisect_left(video.indices, f) for f in (window.start, window.stop))
        sampled = video.indices[first:stop] or [window.start]
        if not self._backends.for_every_frame:
            sampled = thinned(video, sampled)
        if len(frames := sorted({*sampled, *needed})) > self._max_frames:
            raise ToolError(
                f"that is {len(frames):,} frames, and a call follows at most "
                f"{self._max_frames:,}: narrow start_frame and end_frame"
            )
        return frames

    def _held(self, found: Found) -> Json:
        return {"number": self._calls.hold(found), **found.described()}

    def _evidence(self, found: Found, summary: str) -> Evidence:
        labels = [channel.label for channel in found.channels if channel.seen]
        frames = [frame for frame in found.images if found.in_view(frame)]
        layers = self._layers([found.at(frame) for frame in spread(frames, RECORDED_FRAMES)])
        text = " ".join([f"{summary}: {labels}", *found.notes])
        return Evidence(text, summary=summary, layers=layers, data={"labels": labels})

    def _layers(self, frames: Sequence[Detections]) -> list[Layer]:
        chosen = spread([at for at, found in enumerate(frames) if len(found)], RECORDED_FRAMES)
        for at in chosen:
            self._calls.named(frames[at].image)
        return [detections_layer(frames[at], "objects") for at in chosen]


def _on(backend: T | None, what: str) -> T:
    if backend is None:
        raise ToolError(f"{what} is not available here. This says nothing about the image.")
    return backend


def _window(video: Video, start: int | None, end: int | None) -> range:
    total = video.total_frames
    window = range(start or 0, total if end is None else min(end, total))
    if not window or window.start < 0:
        raise ToolError(
            f"[{start}, {end}) is no window of a video with the frames 0 to {total - 1}"
        )
    return window


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("not text")
    return well_formed(value[:300])


def _seed(target: Json, frame: int) -> Seed:
    if "box" in target:
        left, top, right, bottom = map(float, target["box"])
        return Seed(_text(target["label"]), frame, (left, top, right, bottom))
    points = tuple((float(x), float(y)) for x, y in target["points"])
    marks = tuple(map(int, target["point_labels"]))
    return Seed(_text(target["label"]), frame, None, points, marks)


def _written(seed: Seed) -> Json:
    where = {"box": list(seed.box)} if seed.box else {"points": list(map(list, seed.points))}
    return {"label": seed.label, **where}


def _mask(sighting: Sighting, size: tuple[int, int]) -> Mask:
    if sighting.mask:
        return sighting.mask
    left, top, right, bottom = (max(0, round(edge)) for edge in sighting.box)
    filled = np.zeros(size[::-1], bool)
    filled[top:bottom, left:right] = True
    return Mask.from_array(filled)
