"""The host's side of `tools.SAM3` and `tools.Reconstruct`."""

from __future__ import annotations

import asyncio
import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from openvlharness.agents.code.kernel.calls import CellCalls, PerceptionBackends
from openvlharness.backends.tracking import subsample_frames
from openvlharness.base.errors import OvlError, ToolError
from openvlharness.base.text import Json, pluralize, replace_surrogates
from openvlharness.context import Context
from openvlharness.media.detections import Detections, RleMask
from openvlharness.media.geometry import as_boxes
from openvlharness.media.image import Image
from openvlharness.media.scene import FloatMap, ReconstructedScene, align_to_floor, as_intrinsics
from openvlharness.media.video import (
    ObjectPrompt,
    TrackObservation,
    Video,
    sample_evenly,
    to_observations,
)
from openvlharness.tools.base import Evidence
from openvlharness.tools.grounding import add_masks, detections_layer
from openvlharness.trajectory.events import EvidenceLayer


@dataclass
class TrackedObject:
    """One object. `phrase` is the label that it shares with others of its kind."""

    label: str
    phrase: str
    observations: dict[int, TrackObservation]


@dataclass
class MaskSet:
    """`images` go by frame index. A sighting has no mask until a cell reads one."""

    images: Mapping[int, Image]
    objects: list[TrackedObject] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, label: str, instances: Sequence[Mapping[int, TrackObservation]]) -> None:
        for number, seen in enumerate(instances or [{}]):
            name = f"{label}_{number}" if len(instances) > 1 else label
            self.objects.append(TrackedObject(name, label, dict(seen)))

    def visible_objects(self, frame: int) -> list[TrackedObject]:
        return [channel for channel in self.objects if frame in channel.observations]

    def detections_at(self, frame: int) -> Detections:
        """A row for each channel that is `in_view`."""
        channels = self.visible_objects(frame)
        seen = [channel.observations[frame] for channel in channels]
        masks = tuple(sighting.mask for sighting in seen if sighting.mask)
        return Detections(
            self.images[frame],
            ", ".join(dict.fromkeys(channel.phrase for channel in self.objects)),
            as_boxes([sighting.box for sighting in seen]),
            np.array([sighting.score for sighting in seen]),
            tuple(channel.label for channel in channels),
            masks=masks if len(masks) == len(seen) else None,
        )

    def to_dict(self) -> Json:
        boxes = np.full((len(self.images), len(self.objects), 4), np.nan)
        for row, frame in zip(boxes, self.images, strict=True):
            for k, channel in enumerate(self.objects):
                if frame in channel.observations:
                    row[k] = channel.observations[frame].box
        return {
            "frames": list(self.images),
            "size": next(iter(self.images.values())).size,
            "labels": [channel.label for channel in self.objects],
            "phrases": [channel.phrase for channel in self.objects],
            "boxes": boxes,
            "notes": self.notes,
        }


def unchecked_notes(part: str) -> list[str]:
    return [f"The detector could not check this part, so check it: {part}."] if part else []


T = TypeVar("T")
MAX_RECORDED_FRAMES = 4  # of a call that looks at many
BOXES_ONLY_NOTE = "No model can make masks here, so each mask is its object's whole box."


class SegmentationHost:
    def __init__(self, calls: CellCalls, perception: PerceptionBackends, max_frames: int) -> None:
        self._calls = calls
        self._backends = perception
        self._max_frames = max_frames

    async def segment_text(self, sent: object, phrase: str, label: str, threshold: float) -> Json:
        detector, least = (
            _require_backend(self._backends.detector, "finding things by text"),
            float(threshold),
        )
        (image,) = await self._calls.resolve_images([sent])

        async def work(context: Context) -> tuple[MaskSet, Evidence]:
            every = (await detector.detect(image, phrase, context)).sort_left_to_right()
            kept = every[every.scores >= least]
            found = MaskSet({0: image}, notes=unchecked_notes(every.unchecked))
            if below := len(every) - len(kept):
                found.notes.append(f"{below} more scored below the threshold of {least:g}.")
            found.add(str(label), [{0: sighting} for sighting in to_observations(kept)])
            return found, self._evidence(found, f"{len(kept) or 'none'} found")

        args = {"image": self._calls.register_image(image), "prompt": _check_text(phrase)}
        return self._store(await self._calls.run_internal("SAM3.segment_image_by_text", args, work))

    async def segment_seed(self, sent: object, target: Json) -> Json:
        outliner = _require_backend(
            self._backends.prompted_segmenter, "segmenting by points or a box"
        )
        (image,) = await self._calls.resolve_images([sent])
        seed = _to_object_prompt(target, 0)

        async def work(context: Context) -> tuple[MaskSet, Evidence]:
            outlined = to_observations(await outliner.outline(image, [seed], context))
            kept = [{0: each} for each in outlined if each.mask and each.mask.area]
            found = MaskSet({0: image})
            found.add(seed.label, kept)
            return found, self._evidence(found, "outlined" if kept else "an empty mask")

        name = f"SAM3.segment_image_by_{'box' if seed.box else 'points'}"
        args = {"image": self._calls.register_image(image), **_prompt_arguments(seed)}
        return self._store(await self._calls.run_internal(name, args, work))

    async def count(self, sent: Sequence[object], phrase: str) -> tuple[list[int], list[str]]:
        detector = _require_backend(self._backends.detector, "finding things by text")
        if not 0 < len(sent) <= self._max_frames:
            raise ToolError(f"give 1 to {self._max_frames} images, not {len(sent)}")
        images = await self._calls.resolve_images(sent)

        async def work(context: Context) -> tuple[tuple[list[int], list[str]], Evidence]:
            each = [await detector.detect(image, phrase, context) for image in images]
            counts = [len(found) for found in each]
            evidence = Evidence(f"counts: {counts}", layers=self._layers(each))
            return (counts, unchecked_notes(each[0].unchecked)), evidence

        args = {"images": len(images), "object_name": _check_text(phrase)}
        return await self._calls.run_internal("SAM3.is_object_exist", args, work)

    async def track(
        self,
        number: int,
        sent: Sequence[Json],
        prompt: int,
        wanted: Sequence[int] | None,
        start: int | None,
        end: int | None,
    ) -> Json:
        tracker, video = (
            _require_backend(self._backends.tracker, "tracking"),
            self._calls.inputs.video(number),
        )
        window = _frame_window(video, start, end)
        by_text = "phrase" in sent[0]
        if outside := [f for f in [window.start + prompt, *(wanted or ())] if f not in window]:
            raise ToolError(f"frame {outside[0]} is outside [{window.start}, {window.stop})")
        targets = [
            _check_text(t["phrase"]) if by_text else _to_object_prompt(t, window[prompt])
            for t in sent
        ]
        labels = [_check_text(target["label"]) for target in sent]
        frames = self._select_frames(
            video, window, [*(wanted or ()), *([] if by_text else [window[prompt]])]
        )

        async def work(context: Context) -> tuple[MaskSet, Evidence]:
            masks = self._backends.tracks_every_frame
            tracks = await tracker.track(video, frames, targets, context, masks=masks)
            if missed := set(wanted or ()) - set(tracks.frames):
                raise ToolError(f"the tracker did not look at the frames {sorted(missed)}")
            kept = sorted(set(wanted or tracks.frames))
            images = await asyncio.to_thread(video.get_frames, kept)
            found = MaskSet(
                dict(zip(kept, images, strict=True)), notes=unchecked_notes(tracks.unchecked)
            )
            for label, target in zip(labels, targets, strict=True):
                name = target if isinstance(target, str) else target.label
                found.add(
                    label, [track.observations for track in tracks.tracks if track.label == name]
                )
            found.notes += [
                f"{c.label} was not found." for c in found.objects if not c.observations
            ]
            summary = (
                f"{pluralize(len(tracks), 'object')} over {pluralize(len(tracks.frames), 'frame')}"
            )
            return found, self._evidence(found, summary)

        kind = "text" if by_text else "box" if "box" in sent[0] else "points"
        written = [t if isinstance(t, str) else _prompt_arguments(t) for t in targets]
        args = {"video": video.name, "prompts": written, "frames": [window.start, window.stop]}
        return self._store(
            await self._calls.run_internal(f"SAM3.segment_video_by_{kind}", args, work)
        )

    async def masks(self, number: int, position: int) -> tuple[object, list[object], str]:
        """One frame's size, each channel's run lengths, and a note. Masks are made only now."""
        found = self._calls.get_result(number, MaskSet)
        frame, segmenter = list(found.images)[position], self._backends.segmenter
        here = found.detections_at(frame)
        if segmenter and here.masks is None:

            async def work(context: Context) -> tuple[Detections, Evidence]:
                masked = await add_masks(here, segmenter, context)
                text = pluralize(len(masked.masks or ()), "mask")
                return masked, Evidence(text, layers=self._layers([masked]))

            args = {"image": self._calls.register_image(here.image)}
            here = await self._calls.run_internal("SAM3.masks", args, work, counted=False)
            for channel, mask in zip(found.visible_objects(frame), here.masks or (), strict=False):
                channel.observations[frame] = replace(channel.observations[frame], mask=mask)

        def runs() -> list[object]:
            seen = (channel.observations.get(frame) for channel in found.objects)
            return [each and np.array(_mask_or_box(each, here.image.size).runs) for each in seen]

        return (
            here.image.size,
            await asyncio.to_thread(runs),
            BOXES_ONLY_NOTE * (here.masks is None),
        )

    def _select_frames(self, video: Video, window: range, needed: Sequence[int]) -> list[int]:
        first, stop = (bisect.bisect_left(video.indices, f) for f in (window.start, window.stop))
        sampled = video.indices[first:stop] or [window.start]
        if not self._backends.tracks_every_frame:
            sampled = subsample_frames(video, sampled)
        if len(frames := sorted({*sampled, *needed})) > self._max_frames:
            raise ToolError(
                f"that is {len(frames):,} frames, and a call follows at most "
                f"{self._max_frames:,}: narrow start_frame and end_frame"
            )
        return frames

    def _store(self, found: MaskSet) -> Json:
        return {"number": self._calls.store_result(found), **found.to_dict()}

    def _evidence(self, found: MaskSet, summary: str) -> Evidence:
        labels = [channel.label for channel in found.objects if channel.observations]
        frames = [frame for frame in found.images if found.visible_objects(frame)]
        layers = self._layers(
            [found.detections_at(frame) for frame in sample_evenly(frames, MAX_RECORDED_FRAMES)]
        )
        text = " ".join([f"{summary}: {labels}", *found.notes])
        return Evidence(text, summary=summary, layers=layers, data={"labels": labels})

    def _layers(self, frames: Sequence[Detections]) -> list[EvidenceLayer]:
        chosen = sample_evenly(
            [at for at, found in enumerate(frames) if len(found)], MAX_RECORDED_FRAMES
        )
        for at in chosen:
            self._calls.register_image(frames[at].image)
        return [detections_layer(frames[at], "objects") for at in chosen]


def _require_backend(backend: T | None, what: str) -> T:
    if backend is None:
        raise ToolError(f"{what} is not available here. This says nothing about the image.")
    return backend


def _frame_window(video: Video, start: int | None, end: int | None) -> range:
    total = video.total_frames
    window = range(start or 0, total if end is None else min(end, total))
    if not window or window.start < 0:
        raise ToolError(
            f"[{start}, {end}) is no window of a video with the frames 0 to {total - 1}"
        )
    return window


def _check_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("not text")
    return replace_surrogates(value[:300])


def _to_object_prompt(target: Json, frame: int) -> ObjectPrompt:
    if "box" in target:
        left, top, right, bottom = map(float, target["box"])
        return ObjectPrompt(_check_text(target["label"]), frame, (left, top, right, bottom))
    points = tuple((float(x), float(y)) for x, y in target["points"])
    marks = tuple(map(int, target["point_labels"]))
    return ObjectPrompt(_check_text(target["label"]), frame, None, points, marks)


def _prompt_arguments(seed: ObjectPrompt) -> Json:
    where = {"box": list(seed.box)} if seed.box else {"points": list(map(list, seed.points))}
    return {"label": seed.label, **where}


def _mask_or_box(sighting: TrackObservation, size: tuple[int, int]) -> RleMask:
    if sighting.mask:
        return sighting.mask
    left, top, right, bottom = (max(0, round(edge)) for edge in sighting.box)
    filled = np.zeros(size[::-1], bool)
    filled[top:bottom, left:right] = True
    return RleMask.from_array(filled)


NO_FLOOR_CAVEAT = (
    "The floor was not located, so +Y is the first camera's own up and heights are only rough."
)


class ReconstructionHost:
    def __init__(self, calls: CellCalls, perception: PerceptionBackends, max_frames: int) -> None:
        self._calls = calls
        self._backends = perception
        self._max_frames = max_frames

    async def max_views(self) -> int:
        return self._max_frames

    async def reconstruct(
        self, sent: Sequence[object], indices: Sequence[int], intrinsics: Sequence[object] | None
    ) -> Json:
        if (reconstructor := self._backends.reconstructor) is None:
            raise ToolError("Reconstruct is not available here")
        if not 0 < len(sent) == len(indices) <= self._max_frames:
            raise ToolError(f"Reconstruct takes 1 to {self._max_frames} frames")
        if intrinsics is not None and len(intrinsics) != len(sent):
            raise ToolError(f"there are {len(sent)} frames, but {len(intrinsics)} intrinsics")
        lenses = None
        if intrinsics is not None:
            lenses = [None if lens is None else as_intrinsics(lens) for lens in intrinsics]
        images, frames = await self._calls.resolve_images(sent), [int(index) for index in indices]

        async def work(context: Context) -> tuple[Json, Evidence]:
            scene = await reconstructor.reconstruct(images, context, lenses)
            floor = await self._floor_mask(scene.first_view.image, context)
            scene = await asyncio.to_thread(align_to_floor, scene, floor)
            caveats = [*scene.caveats, *([NO_FLOOR_CAVEAT] if floor is None else [])]
            if scene.unregistered:
                caveats.append(
                    f"These frames are left out: {[frames[i] for i in scene.unregistered]}."
                )
            described = {
                **_scene_to_dict(scene),
                "caveats": caveats,
                "number": self._calls.store_result(scene),
            }
            summary = f"{len(scene.registered)} of {len(images)} views placed"
            data = {
                "model_id": scene.model,
                "units": scene.units,
                "frame_indices": [frames[at] for at in scene.registered],
                "camera_poses": described["poses"].round(4).tolist(),
            }
            return described, Evidence(
                " ".join([f"{summary}.", *caveats]), (), {}, summary, (), data
            )

        return await self._calls.run_internal("Reconstruct", {"frame_indices": frames}, work)

    async def map(self, number: int, kind: str, position: int) -> FloatMap:
        view = [view for view in self._calls.get_result(number, ReconstructedScene).views if view][
            position
        ]
        maps = {"depth": view.depth, "points": view.points, "confidence": view.confidence}
        return await asyncio.to_thread(maps[kind])

    async def _floor_mask(self, image: Image, context: Context) -> NDArray[np.bool_] | None:
        detector, segmenter = self._backends.detector, self._backends.segmenter
        if detector is None:
            return None
        try:
            found = await detector.detect(image, "floor", context)
            if len(found) and found.masks is None and segmenter:
                found = await segmenter.segment(found, context)
        except ToolError:  # a detector that does not know the word
            return None
        except OvlError as error:
            context.degrade("floor_unavailable", f"The floor could not be looked for: {error}")
            return None
        masks = [mask.array() for mask in found.masks or ()]
        return np.logical_or.reduce(masks) if masks else None


def _scene_to_dict(scene: ReconstructedScene) -> Json:
    views = [view for view in scene.views if view]
    lenses = (view.intrinsics[(0, 1, 0, 1), (0, 1, 2, 2)].tolist() for view in views)
    return {
        "placed": scene.registered,
        "poses": np.array([view.pose for view in views]),
        "intrinsics": [dict(zip(("fx", "fy", "cx", "cy"), lens, strict=True)) for lens in lenses],
        "units": scene.units,
        "metric_scale": scene.metric_scale,
        "video": all(image.origin.kind == "frame" for image in scene.images),
    }
