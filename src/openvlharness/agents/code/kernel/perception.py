"""The host's side of the kernel's `tools.SAM3` and `tools.Reconstruct`."""

from __future__ import annotations

import asyncio
import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from openvlharness.agents.code.kernel.calls import CellCalls
from openvlharness.backends.protocols import SpatialBackends, count_examples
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
from openvlharness.tools.grounding import (
    add_masks,
    detection_caveats,
    detections_layer,
    unchecked_notes,
)
from openvlharness.trajectory.events import EvidenceLayer, Trajectory

T = TypeVar("T")
MAX_RECORDED_FRAMES = 4  # per call, for the trajectory
BOXES_ONLY_NOTE = "No model can make masks here, so each mask is its object's whole box."
NO_FLOOR_CAVEAT = (
    "The floor was not located, so +Y is the first camera's own up and heights are only rough."
)


@dataclass
class TrackedObject:
    """One detected or tracked object, with its observation in each frame where it is visible."""

    label: str
    """A unique name, such as `cup_1`."""
    phrase: str
    """The name shared by all instances of the same prompt, such as `cup`."""
    observations: dict[int, TrackObservation]


@dataclass
class MaskSet:
    """The host's copy of a `SAM3` result: objects and their boxes over a set of frames.

    Masks are computed lazily, when a cell first reads one.
    """

    images: Mapping[int, Image]
    """The frames, by absolute frame index."""
    objects: list[TrackedObject] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unreliable: str = ""
    unchecked: str = ""
    """What is in doubt about the search, as in `Detections`."""

    @classmethod
    def for_search(cls, found: Detections) -> MaskSet:
        """An empty set for one image, with the doubts of the search that will fill it."""
        notes = detection_caveats(found)
        return cls({0: found.image}, [], notes, found.unreliable, found.unchecked)

    def add(self, label: str, instances: Sequence[Mapping[int, TrackObservation]]) -> None:
        for number, observations in enumerate(instances or [{}]):
            name = f"{label}_{number}" if len(instances) > 1 else label
            self.objects.append(TrackedObject(name, label, dict(observations)))

    def visible_objects(self, frame: int) -> list[TrackedObject]:
        return [obj for obj in self.objects if frame in obj.observations]

    def detections_at(self, frame: int) -> Detections:
        """The objects that are visible in one frame, as `Detections`."""
        objects = self.visible_objects(frame)
        observations = [obj.observations[frame] for obj in objects]
        masks = tuple(observation.mask for observation in observations if observation.mask)
        return Detections(
            self.images[frame],
            ", ".join(dict.fromkeys(obj.phrase for obj in self.objects)),
            as_boxes([observation.box for observation in observations]),
            np.array([observation.score for observation in observations]),
            tuple(obj.label for obj in objects),
            masks=masks if len(masks) == len(observations) else None,
            unreliable=self.unreliable,
            unchecked=self.unchecked,
        )

    def to_dict(self) -> Json:
        boxes = np.full((len(self.images), len(self.objects), 4), np.nan)
        for row, frame in zip(boxes, self.images, strict=True):
            for k, obj in enumerate(self.objects):
                if frame in obj.observations:
                    row[k] = obj.observations[frame].box
        return {
            "frames": list(self.images),
            "size": next(iter(self.images.values())).size,
            "labels": [obj.label for obj in self.objects],
            "phrases": [obj.phrase for obj in self.objects],
            "boxes": boxes,
            "notes": self.notes,
        }


@dataclass(frozen=True)
class SegmentationHost:
    """The host calls behind `tools.SAM3`: detection, prompted segmentation and tracking."""

    calls: CellCalls
    backends: SpatialBackends

    async def segment_text(
        self, reference: object, phrase: str, label: str, threshold: float
    ) -> Json:
        detector = _require_backend(self.backends.detector, "finding things by text")
        min_score = float(threshold)
        (image,) = await self.calls.resolve_images([reference])

        async def work(context: Context) -> tuple[MaskSet, Evidence]:
            detections = (await detector.detect(image, phrase, context)).sort_left_to_right()
            confident = detections[detections.scores >= min_score]
            found = MaskSet.for_search(detections)
            if below := len(detections) - len(confident):
                found.notes.append(f"{below} more scored below the threshold of {min_score:g}.")
            found.add(str(label), [{0: observation} for observation in to_observations(confident)])
            return found, self._evidence(found, f"{len(confident) or 'none'} found")

        args = {"image": self.calls.register_image(image), "prompt": _check_text(phrase)}
        return self._store(await self.calls.run_internal("SAM3.segment_image_by_text", args, work))

    async def segment_seed(self, reference: object, target: Json) -> Json:
        segmenter = _require_backend(self.backends.outliner, "segmenting by points or a box")
        (image,) = await self.calls.resolve_images([reference])
        object_prompt = _to_object_prompt(target, 0)

        async def work(context: Context) -> tuple[MaskSet, Evidence]:
            outlined = to_observations(await segmenter.outline(image, [object_prompt], context))
            instances = [{0: each} for each in outlined if each.mask and each.mask.area]
            found = MaskSet({0: image})
            found.add(object_prompt.label, instances)
            return found, self._evidence(found, "outlined" if instances else "an empty mask")

        name = f"SAM3.segment_image_by_{'box' if object_prompt.box else 'points'}"
        args = {"image": self.calls.register_image(image), **_prompt_arguments(object_prompt)}
        return self._store(await self.calls.run_internal(name, args, work))

    async def segment_examples(self, reference: object, targets: Sequence[Json]) -> Json:
        counter = _require_backend(self.backends.counter, "finding things by example")
        (image,) = await self.calls.resolve_images([reference])
        prompts = [_to_object_prompt(target, 0) for target in targets]
        boxes, label = [prompt.box for prompt in prompts if prompt.box], prompts[0].label

        async def work(context: Context) -> tuple[MaskSet, Evidence]:
            detections = await count_examples(counter, image, boxes, label, context)
            found = MaskSet.for_search(detections)
            found.add(label, [{0: o} for o in to_observations(detections.sort_left_to_right())])
            return found, self._evidence(found, f"{len(detections)} found")

        args = {"image": self.calls.register_image(image), "boxes": list(map(list, boxes))}
        name = "SAM3.segment_image_by_examples"
        return self._store(await self.calls.run_internal(name, args, work))

    async def count(self, references: Sequence[object], phrase: str) -> tuple[list[int], list[str]]:
        detector = _require_backend(self.backends.detector, "finding things by text")
        if not 0 < len(references) <= (limit := self.backends.max_track_frames):
            raise ToolError(f"give 1 to {limit} images, not {len(references)}")
        images = await self.calls.resolve_images(references)

        async def work(context: Context) -> tuple[tuple[list[int], list[str]], Evidence]:
            per_image = [await detector.detect(image, phrase, context) for image in images]
            counts = [len(found) for found in per_image]
            evidence = Evidence(f"counts: {counts}", layers=self._layers(per_image))
            return (counts, detection_caveats(per_image[0])), evidence

        args = {"images": len(images), "object_name": _check_text(phrase)}
        return await self.calls.run_internal("SAM3.is_object_exist", args, work)

    async def track(
        self,
        number: int,
        requests: Sequence[Json],
        prompt: int,
        wanted: Sequence[int] | None,
        start: int | None,
        end: int | None,
    ) -> Json:
        """Track objects through the frames [start, end) of a video.

        `prompt` is the position in that window of the frame that box and point prompts refer to.
        `wanted`, if given, lists the only frames to return.
        """
        tracker = _require_backend(self.backends.tracker, "tracking")
        video = self.calls.inputs.video(number)
        window = _frame_window(video, start, end)
        by_text = "phrase" in requests[0]
        if outside := [f for f in [window.start + prompt, *(wanted or ())] if f not in window]:
            raise ToolError(f"frame {outside[0]} is outside [{window.start}, {window.stop})")
        targets = [
            _check_text(t["phrase"]) if by_text else _to_object_prompt(t, window[prompt])
            for t in requests
        ]
        labels = [_check_text(target["label"]) for target in requests]
        needed = [*(wanted or ()), *([] if by_text else [window[prompt]])]
        frames = self._select_frames(video, window, needed)

        async def work(context: Context) -> tuple[MaskSet, Evidence]:
            masks = self.backends.tracks_every_frame
            tracks = await tracker.track(video, frames, targets, context, masks=masks)
            if missed := set(wanted or ()) - set(tracks.frames):
                raise ToolError(f"the tracker did not look at the frames {sorted(missed)}")
            indices = sorted(set(wanted or tracks.frames))
            images = await asyncio.to_thread(video.get_frames, indices)
            found = MaskSet(dict(zip(indices, images, strict=True)))
            for label, target in zip(labels, targets, strict=True):
                name = target if isinstance(target, str) else target.label
                found.add(
                    label, [each.observations for each in tracks.tracks if each.label == name]
                )
            missing = [f"{o.label} was not found." for o in found.objects if not o.observations]
            found.notes = unchecked_notes(tracks.unchecked) + missing
            found.unchecked = tracks.unchecked
            counts = pluralize(len(tracks), "object"), pluralize(len(tracks.frames), "frame")
            return found, self._evidence(found, " over ".join(counts))

        kind = "text" if by_text else "box" if "box" in requests[0] else "points"
        prompts = [t if isinstance(t, str) else _prompt_arguments(t) for t in targets]
        args = {"video": video.name, "prompts": prompts, "frames": [window.start, window.stop]}
        found = await self.calls.run_internal(f"SAM3.segment_video_by_{kind}", args, work)
        return self._store(found)

    async def masks(self, number: int, position: int) -> tuple[object, list[object], str]:
        """Return one frame's size, each object's run-length encoded mask, and a note for the model.

        The segmenter runs only now, the first time that a cell reads the frame's masks.
        """
        found = self.calls.get_result(number, MaskSet)
        frame, segmenter = list(found.images)[position], self.backends.segmenter
        detections = found.detections_at(frame)
        if segmenter and detections.masks is None:

            async def work(context: Context) -> tuple[Detections, Evidence]:
                masked = await add_masks(detections, segmenter, context)
                text = pluralize(len(masked.masks or ()), "mask")
                return masked, Evidence(text, layers=self._layers([masked]))

            args = {"image": self.calls.register_image(detections.image)}
            detections = await self.calls.run_internal("SAM3.masks", args, work, counted=False)
            visible = found.visible_objects(frame)
            for obj, mask in zip(visible, detections.masks or (), strict=False):
                obj.observations[frame] = replace(obj.observations[frame], mask=mask)

        size = detections.image.size

        def runs() -> list[object]:
            observations = (obj.observations.get(frame) for obj in found.objects)
            return [each and np.array(_mask_or_box(each, size).runs) for each in observations]

        note = BOXES_ONLY_NOTE if detections.masks is None else ""
        return size, await asyncio.to_thread(runs), note

    def _select_frames(self, video: Video, window: range, needed: Sequence[int]) -> list[int]:
        """Choose the frames to track: `needed`, and the window's, thinned for a slow tracker."""
        first, stop = (bisect.bisect_left(video.indices, f) for f in (window.start, window.stop))
        sampled = video.indices[first:stop] or [window.start]
        if not self.backends.tracks_every_frame:
            sampled = subsample_frames(video, sampled)
        if len(frames := sorted({*sampled, *needed})) > (limit := self.backends.max_track_frames):
            raise ToolError(
                f"that is {len(frames):,} frames, and a call follows at most "
                f"{limit:,}: narrow start_frame and end_frame"
            )
        return frames

    def _store(self, found: MaskSet) -> Json:
        return {"number": self.calls.store_result(found), **found.to_dict()}

    def _evidence(self, found: MaskSet, summary: str) -> Evidence:
        labels = [obj.label for obj in found.objects if obj.observations]
        frames = [frame for frame in found.images if found.visible_objects(frame)]
        recorded = sample_evenly(frames, MAX_RECORDED_FRAMES)
        layers = self._layers([found.detections_at(frame) for frame in recorded])
        text = " ".join([f"{summary}: {labels}", *found.notes])
        return Evidence(text, summary=summary, layers=layers, data={"labels": labels})

    def _layers(self, frames: Sequence[Detections]) -> list[EvidenceLayer]:
        non_empty = [position for position, found in enumerate(frames) if len(found)]
        chosen = [frames[position] for position in sample_evenly(non_empty, MAX_RECORDED_FRAMES)]
        for found in chosen:
            self.calls.register_image(found.image)
        return [detections_layer(found, "objects") for found in chosen]


def _require_backend(backend: T | None, feature: str) -> T:
    if backend is None:
        raise ToolError(f"{feature} is not available here. This says nothing about the image.")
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
    label = _check_text(target["label"])
    if "box" in target:
        left, top, right, bottom = map(float, target["box"])
        return ObjectPrompt(label, frame, (left, top, right, bottom))
    points = tuple((float(x), float(y)) for x, y in target["points"])
    point_labels = tuple(map(int, target["point_labels"]))
    return ObjectPrompt(label, frame, None, points=points, point_labels=point_labels)


def _prompt_arguments(prompt: ObjectPrompt) -> Json:
    if prompt.box:
        return {"label": prompt.label, "box": list(prompt.box)}
    return {"label": prompt.label, "points": list(map(list, prompt.points))}


def _mask_or_box(observation: TrackObservation, size: tuple[int, int]) -> RleMask:
    """An observation's mask, or its filled box if no backend could make a mask."""
    if observation.mask:
        return observation.mask
    left, top, right, bottom = (max(0, round(edge)) for edge in observation.box)
    filled = np.zeros(size[::-1], bool)
    filled[top:bottom, left:right] = True
    return RleMask.from_array(filled)


@dataclass(frozen=True)
class ReconstructionHost:
    """The host calls behind `tools.Reconstruct`: 3D reconstruction and its per-view maps."""

    calls: CellCalls
    backends: SpatialBackends

    async def max_views(self) -> int:
        return self.backends.max_views

    async def reconstruct(
        self,
        references: Sequence[object],
        indices: Sequence[int],
        intrinsics: Sequence[object] | None,
    ) -> Json:
        """Reconstruct a scene and level it on its floor. The dense maps stay in the host."""
        if (reconstructor := self.backends.reconstructor) is None:
            raise ToolError("Reconstruct is not available here")
        if not 0 < len(references) == len(indices) <= (limit := self.backends.max_views):
            raise ToolError(f"Reconstruct takes 1 to {limit} frames")
        if intrinsics is not None and len(intrinsics) != len(references):
            raise ToolError(f"there are {len(references)} frames, but {len(intrinsics)} intrinsics")
        matrices = None
        if intrinsics is not None:
            matrices = [None if matrix is None else as_intrinsics(matrix) for matrix in intrinsics]
        images = await self.calls.resolve_images(references)
        frames = [int(index) for index in indices]

        async def work(context: Context) -> tuple[Json, Evidence]:
            scene = await reconstructor.reconstruct(images, context, matrices)
            floor = await self._floor_mask(scene.first_view.image, context)
            scene = await asyncio.to_thread(align_to_floor, scene, floor)
            caveats = [*scene.caveats, *([NO_FLOOR_CAVEAT] if floor is None else [])]
            if scene.unregistered:
                left_out = [frames[position] for position in scene.unregistered]
                caveats.append(f"These frames are left out: {left_out}.")
            number = self.calls.store_result(scene)
            described = {**_scene_to_dict(scene), "caveats": caveats, "number": number}
            summary = f"{len(scene.registered)} of {len(images)} views placed"
            data = {
                "model_id": scene.model,
                "units": scene.units,
                "frame_indices": [frames[at] for at in scene.registered],
                "camera_poses": described["poses"].round(4).tolist(),
            }
            text = " ".join([f"{summary}.", *caveats])
            return described, Evidence(text, summary=summary, data=data)

        return await self.calls.run_internal("Reconstruct", {"frame_indices": frames}, work)

    async def map(self, number: int, kind: str, position: int) -> FloatMap:
        """The depth, point or confidence map of one view of a stored reconstruction."""
        scene = self.calls.get_result(number, ReconstructedScene)
        view = [view for view in scene.views if view][position]
        maps = {"depth": view.depth, "points": view.points, "confidence": view.confidence}
        return await asyncio.to_thread(maps[kind])

    async def _floor_mask(self, image: Image, context: Context) -> NDArray[np.bool_] | None:
        """Segment the floor in an image, to level the scene by it. None if it cannot be found."""
        detector, segmenter = self.backends.detector, self.backends.segmenter
        if detector is None:
            return None
        try:
            # A fallback here is no degradation: the caveat on the scene says what it means.
            found = await detector.detect(image, "floor", replace(context, trajectory=Trajectory()))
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
    matrices = (view.intrinsics[(0, 1, 0, 1), (0, 1, 2, 2)].tolist() for view in views)
    return {
        "placed": scene.registered,
        "poses": np.array([view.pose for view in views]),
        "intrinsics": [dict(zip(("fx", "fy", "cx", "cy"), row, strict=True)) for row in matrices],
        "units": scene.units,
        "metric_scale": scene.metric_scale,
        "video": all(image.origin.kind == "frame" for image in scene.images),
    }
