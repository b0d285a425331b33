"""Detection, segmentation and tracking for cells: `SAM3` and the `PerFrameMask` that it returns."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from .drawing import PALETTE, LabelPlacer
from .frames import (
    Bools,
    FrameImage,
    HostClient,
    HostResultHandle,
    Mask,
    PerFrameResult,
    VisualFeedback,
    as_image,
    as_list,
    erode,
    format_indices,
    image_key,
    to_host_image,
)
from .geometry import Reconstruction


class PerFrameMask(PerFrameResult):
    """K objects over T frames. `result[f]` is (K, H, W) for the absolute frame index `f`. An
    `object` is an index or a label; a phrase with several instances stands for all of them."""

    def __init__(
        self,
        handle: HostResultHandle,
        found: Mapping[str, Any],
        get_image: Callable[[int], Image.Image],
    ) -> None:
        super().__init__(found["frames"])
        self._handle = handle
        self._found = found
        self._get_image = get_image
        self._note = ""

    @property
    def labels(self) -> list[str]:
        return list(self._found["labels"])

    @property
    def object_ids(self) -> list[int]:
        return list(range(self.num_objects))

    @property
    def num_objects(self) -> int:
        return len(self._found["labels"])

    @property
    def boxes(self) -> NDArray[np.float64]:
        """(T, K, 4) as x1, y1, x2, y2; NaN where not seen. Much quicker than masks."""
        return np.array(self._found["boxes"])

    @cached_property
    def masks(self) -> Bools:
        """(T, K, H, W), by position in `frame_indices`, as are the boxes. Slow for many frames."""
        return self._stack(lambda position: self[self._frames[position]])

    def __getitem__(self, frame: int) -> Bools:
        return np.stack([self.get_mask(frame, k) for k in range(self.num_objects)])

    def get_mask(self, frame: int, object: int | str = 0) -> Bools:
        """(H, W), and empty where the object was not seen."""
        position, objects = self._position(frame), self._object_indices(object)
        (width, height), all_runs, note = self._handle.fetch("masks", position)
        if note and note != self._note:
            print(f"[SAM3] {note}")
            self._note = note
        mask = np.zeros((height, width), bool)
        for runs in (all_runs[k] for k in objects if all_runs[k] is not None):
            mask |= np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T
        return mask

    def get_masked_points(
        self, recon: Reconstruction, frame: int, object: int | str = 0
    ) -> NDArray[np.float32]:
        """(n, 3): the object's world points that are known."""
        return np.asarray(self._object_points(recon, frame, object)[0])

    def get_centroid_3d(
        self, recon: Reconstruction, frame: int, object: int | str = 0, conf_threshold: float = 0.3
    ) -> NDArray[np.float64]:
        """The median of its confident points, or of all if none is; NaNs if it has none."""
        points, confidence = self._object_points(recon, frame, object)
        if (confident := confidence > conf_threshold).any():
            points = points[confident]
        return np.median(points.astype(np.float64), axis=0) if len(points) else np.full(3, np.nan)

    def visualize(self, frame: int | None = None) -> VisualFeedback:
        """The frame with each object outlined and named. Slow, as it computes the masks."""
        frame = self._frames[0 if frame is None else self._position(frame)]
        canvas = self._get_image(frame).convert("RGB")
        unit = max(canvas.size) / 400
        lines, names = [], []
        for k, label in enumerate(self.labels):
            mask, colour = self.get_mask(frame, k), PALETTE[k % len(PALETTE)]
            if (box := Mask.bounding_box(mask)) is None:
                lines.append(f"{label}: not seen")
                continue
            # Only an outline, since a question may be about the object's colour.
            opacity = np.where(erode(mask, max(2, round(unit))), 0, 255 * mask)
            canvas.paste(colour, mask=Image.fromarray(opacity.astype(np.uint8)))
            names.append((label, (box[0] + box[2]) / 2, box[1] - 2, colour))
            lines.append(f"{label}: {Mask.area(mask):,} pixels in {list(box)}")
        tags = LabelPlacer(canvas, max(13, round(8 * unit)))
        for name in names:
            tags.put(*name)
        return VisualFeedback(canvas, "SAM3", f"Frame {frame}: {'; '.join(lines)}", frame)

    def sightings(self, recon: Reconstruction) -> list[tuple[str, Iterator[tuple[int, Bools]]]]:
        """Each object's label and lazily read masks, in the frames shared with a reconstruction."""
        matches = {f: recon.frame_of(image_key(self._get_image(f))) for f in self._frames}
        shared = [(f, scene_frame) for f, scene_frame in matches.items() if scene_frame is not None]
        if not shared:
            raise self._frame_mismatch_error(recon, self._frames)

        def seen(k: int) -> Iterator[tuple[int, Bools]]:
            return ((scene_frame, self.get_mask(f, k)) for f, scene_frame in shared)

        return [(label, seen(k)) for k, label in enumerate(self.labels)]

    def _object_points(
        self, recon: Reconstruction, frame: int, object: int | str
    ) -> tuple[Any, Any]:
        """An object's finite 3D points in one frame, and their confidences."""
        mask_frame = self._frames[self._position(frame)]
        if (scene_frame := recon.frame_of(image_key(self._get_image(mask_frame)))) is None:
            raise self._frame_mismatch_error(recon, [mask_frame])
        points, mask = recon.points[scene_frame], self.get_mask(mask_frame, object)
        mask &= np.isfinite(points).all(axis=-1)
        return points[mask], recon.confidence[scene_frame][mask]

    def _frame_mismatch_error(self, recon: Reconstruction, frames: list[int]) -> KeyError:
        return KeyError(
            f"the masks' frames {format_indices(frames)} are not among the reconstruction's "
            f"{format_indices(recon.frame_indices)}, or are other pictures: "
            "give both the same frames"
        )

    def _object_indices(self, object: int | str) -> list[int]:
        if isinstance(object, str):
            for names in (self.labels, self._found["phrases"]):
                if object in names:
                    return [k for k, name in enumerate(names) if name == object]
        elif -self.num_objects <= operator.index(object) < self.num_objects:
            return [object]
        raise KeyError(f"there is no object {object!r}; the labels are {self.labels}")

    def __repr__(self) -> str:
        return f"PerFrameMask(labels={self.labels}, frame_indices={format_indices(self._frames)})"


class SAM3:
    """Coordinates are pixels, and prompts are short noun phrases. An image method raises
    RuntimeError if it finds nothing. A ToolError means that it could not look, which says nothing
    about what is there."""

    def __init__(self, host: HostClient) -> None:
        self._host = host

    def segment_image_by_text(
        self, image: Any, prompt: str, label: str | None = None, confidence_threshold: float = 0.3
    ) -> PerFrameMask:
        """Every instance, from left to right, named label_0, label_1... if there are several."""
        image, phrase = as_image(image), _check_phrase(prompt)
        found = self._host.call(
            "segment_text", to_host_image(image), phrase, str(label or phrase), confidence_threshold
        )
        advice = "try a simpler phrase or another frame, or point at it with a box or points"
        return self._image_result(image, found, f"nothing was found for {phrase!r}: {advice}")

    def segment_image_by_points(
        self, image: Any, points: ArrayLike, point_labels: ArrayLike, label: str = "object"
    ) -> PerFrameMask:
        """`points` are [[x, y], ...], each labelled 1 (on the object) or 0 (off it)."""
        return self._segment_prompt(as_image(image), _point_prompt(label, points, point_labels))

    def segment_image_by_box(
        self, image: Any, box: ArrayLike, label: str = "object"
    ) -> PerFrameMask:
        """`box` is [x1, y1, x2, y2]."""
        return self._segment_prompt(as_image(image), _box_prompt(label, box))

    def segment_image_by_examples(
        self, image: Any, boxes: ArrayLike, label: str = "object"
    ) -> PerFrameMask:
        """Every object that looks like those in `boxes`, [[x1, y1, x2, y2], ...]; to count them."""
        image, examples = as_image(image), [_box_prompt(label, b) for b in np.atleast_2d(boxes)]
        found = self._host.call("segment_examples", to_host_image(image), examples)
        return self._image_result(image, found, "nothing was found: check that you gave pixels")

    def segment_video_by_text(
        self,
        prompts: str | Sequence[str],
        labels: Sequence[str] | None = None,
        prompt_frame_idx: int = 0,
        frame_indices: Sequence[int] | None = None,
        start_frame: int | None = None,
        end_frame: int | None = None,
        video_index: int = 1,
    ) -> PerFrameMask:
        """Follow every instance through the absolute frames [start_frame, end_frame). Each keeps
        a channel; a prompt that is never found has an empty one. The result has the frames that
        were looked at (two a second, and 48 at most), or exactly `frame_indices` (pass a
        reconstruction's to use the two together). `prompt_frame_idx` counts from the window's
        start."""
        phrases = [_check_phrase(prompt) for prompt in as_list(prompts)]
        named = zip(_check_labels(labels or phrases, len(phrases)), phrases, strict=True)
        targets = [{"label": name, "phrase": phrase} for name, phrase in named]
        window = prompt_frame_idx, frame_indices, start_frame, end_frame
        return self._track(targets, video_index, *window)

    def segment_video_by_points(
        self,
        points_per_object: Any,
        point_labels_per_object: Any,
        labels: Sequence[str],
        prompt_frame_idx: int = 0,
        frame_indices: Sequence[int] | None = None,
        start_frame: int | None = None,
        end_frame: int | None = None,
        video_index: int = 1,
    ) -> PerFrameMask:
        """The same, for objects pointed at in the prompt frame."""
        points, point_marks = points_per_object, point_labels_per_object
        if len(as_list(labels)) == 1:  # however deeply they are nested, all are this object's
            points, point_marks = [points], [point_marks]
        if len(points) != len(point_marks):
            raise ValueError(
                f"{len(points)} objects have points, but {len(point_marks)} point labels"
            )
        targets = list(map(_point_prompt, _check_labels(labels, len(points)), points, point_marks))
        window = prompt_frame_idx, frame_indices, start_frame, end_frame
        return self._track(targets, video_index, *window)

    def segment_video_by_box(
        self,
        boxes: ArrayLike,
        labels: Sequence[str],
        prompt_frame_idx: int = 0,
        frame_indices: Sequence[int] | None = None,
        start_frame: int | None = None,
        end_frame: int | None = None,
        video_index: int = 1,
    ) -> PerFrameMask:
        """The same, for objects boxed in the prompt frame."""
        rows = np.atleast_2d(boxes)
        targets = list(map(_box_prompt, _check_labels(labels, len(rows)), rows))
        window = prompt_frame_idx, frame_indices, start_frame, end_frame
        return self._track(targets, video_index, *window)

    def is_object_exist(self, images: Any, object_name: str) -> dict[str, Any]:
        """{"exists": [bool], "counts": [int], "summary": str}, with an entry for each image."""
        references = [to_host_image(image) for image in as_list(images)]
        counts, notes = self._host.call("count", references, _check_phrase(object_name))
        seen = sum(count > 0 for count in counts)
        headline = f"{object_name!r} was found in {seen} of {len(counts)} images."
        summary = " ".join([headline, *notes])
        return {"exists": [count > 0 for count in counts], "counts": counts, "summary": summary}

    def _segment_prompt(self, image: Image.Image, prompt: dict[str, Any]) -> PerFrameMask:
        found = self._host.call("segment_seed", to_host_image(image), prompt)
        if_empty = "the mask is empty: check that you gave pixels, x first"
        return self._image_result(image, found, if_empty)

    def _image_result(
        self, image: Image.Image, found: dict[str, Any], if_empty: str
    ) -> PerFrameMask:
        handle = self._make_handle(found)
        if np.isnan(found["boxes"]).all():
            raise RuntimeError(if_empty)
        found["frames"] = [getattr(image, "frame_index", 0)]
        if isinstance(image, FrameImage) and image.readonly:
            return PerFrameMask(handle, found, self._frame_getter(image.group, image.size))
        snapshot = image if isinstance(image, FrameImage) else image.copy()
        return PerFrameMask(handle, found, lambda _: snapshot)

    def _track(
        self, targets: list[dict[str, Any]], video: int, prompt: int, frames: Any, *window: Any
    ) -> PerFrameMask:
        wanted = None if frames is None else [operator.index(frame) for frame in frames]
        start, end = (None if edge is None else operator.index(edge) for edge in window)
        video, prompt = operator.index(video), operator.index(prompt)
        found = self._host.call("track", video, targets, prompt, wanted, start, end)
        get_frame = self._frame_getter(video, found["size"])
        return PerFrameMask(self._make_handle(found), found, get_frame)

    def _frame_getter(self, group: int, size: tuple[int, int]) -> Any:
        return lambda frame: FrameImage(self._host, group, frame, size)

    def _make_handle(self, found: Mapping[str, Any]) -> HostResultHandle:
        for note in found["notes"]:
            print(f"[SAM3] {note}")
        return HostResultHandle(self._host, found["number"])


def _check_phrase(prompt: object) -> str:
    if not isinstance(prompt, str) or not 0 < len(prompt.strip()) <= 300:
        raise ValueError('a prompt is one short noun phrase, such as "red mug"')
    return prompt.strip()


def _check_labels(labels: Any, count: int) -> list[str]:
    names = [str(label) for label in as_list(labels)]
    if not 0 < len(set(names)) == len(names) == count:
        raise ValueError(f"each of the {count} objects needs a label of its own, not {names}")
    return names


def _box_prompt(label: str, box: ArrayLike) -> dict[str, Any]:
    corners = np.asarray(box, np.float64).ravel()
    if len(corners) != 4 or not np.isfinite(corners).all():
        raise ValueError(f"a box is four numbers, x1, y1, x2 and y2, not {corners.tolist()}")
    return {"label": str(label), "box": np.sort(corners.reshape(2, 2), axis=0).ravel().tolist()}


def _point_prompt(label: str, points: ArrayLike, point_labels: ArrayLike) -> dict[str, Any]:
    coordinates = np.asarray(points, np.float64).ravel()
    point_marks = np.ravel(point_labels).tolist()
    if len(coordinates) != 2 * len(point_marks) or not np.isfinite(coordinates).all():
        raise ValueError("each point is [x, y], and needs one point label")
    if 1 not in point_marks or not set(point_marks) <= {0, 1}:
        raise ValueError("point labels are 1 (on the object, at least once) or 0 (off it)")
    pairs = coordinates.reshape(-1, 2).tolist()
    return {"label": str(label), "points": pairs, "point_labels": point_marks}
