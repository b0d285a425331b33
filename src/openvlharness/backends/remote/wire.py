"""The JSON formats of backend results, shared by workers, the router and the cache.

This package's replies add fields to the published formats, so that nothing is lost in transit, and
the decoders also accept plain published replies. Decoders raise `ValueError` for a malformed reply.
Encoding and decoding may be slow, so call them off the event loop.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from openvlharness.base.http import FileUpload
from openvlharness.base.text import Json
from openvlharness.media.cameras import (
    CalibratedDepth,
    CameraPoses,
    DepthMap,
    DepthUnits,
    LengthUnits,
    rescale_intrinsics,
    resize_depth,
)
from openvlharness.media.detections import Detections, RleMask, TextRegion, Transcript
from openvlharness.media.draw import draw_detections
from openvlharness.media.geometry import NORMALIZED_SCALE, Box, as_boxes
from openvlharness.media.image import Image, save_to_bytes, sniff_mime_type
from openvlharness.media.scene import (
    CONFIDENCE_LEVELS,
    ReconstructedScene,
    SceneView,
    resize_intrinsics,
)
from openvlharness.media.video import (
    ObjectPrompt,
    ObjectTrack,
    TrackObservation,
    Video,
    VideoTracks,
)

SEGMENT_ROUTE = "/v1/segment"
GROUNDING_DINO_ROUTE = "/v1/grounding_dino"
CHAT_ROUTE = "/v1/chat/completions"
DEPTH_ROUTE = "/v1/depth"
POSE_ROUTE = "/v1/pose"
# No published worker has these routes.
RECONSTRUCT_ROUTE = "/v1/reconstruct"
OUTLINE_ROUTE = "/v1/outline"
COUNT_ROUTE = "/v1/count"
TRACK_ROUTE = "/v1/track"

SAM3_MODEL_NAME = "sam3-image"
# The published worker reports metres even with these checkpoints, which are not metric.
NON_METRIC_MODELS = re.compile(r"DA3(MONO|METRIC)?-(GIANT|LARGE|BASE|SMALL)", re.IGNORECASE)


def image_upload(image: Image, *, png: bool = False) -> FileUpload:
    """Return an image as a lossless upload: its original file if possible, and otherwise a PNG."""
    data = image.source
    if not data or (png and sniff_mime_type(data) != "image/png"):
        data = _encode_png(image)
    mime = sniff_mime_type(data)
    return FileUpload(f"image.{mime.removeprefix('image/')}", mime, data)


def data_url(file: FileUpload) -> str:
    return f"data:{file.mime};base64,{_base64(file.data)}"


def encode_segment_reply(found: Detections) -> Json:
    """Encode detections as the published SAM 3 worker's reply. `pred_masks` may be null."""
    is_other_model = found.model and "sam3" not in found.model.lower()
    return {
        "model": found.model if is_other_model else SAM3_MODEL_NAME,
        "prompt": found.query,
        "pred_boxes": found.boxes.tolist(),
        "pred_scores": found.scores.tolist(),
        "pred_masks": None if found.masks is None else [mask.counts for mask in found.masks],
        "orig_img_h": found.image.height,
        "orig_img_w": found.image.width,
        "num_masks": None if found.masks is None else len(found),
        "rendered_image_b64": _base64(_encode_png(draw_detections(found))) if len(found) else "",
        "detections": _encode_full_detections(found),
    }


def decode_segment_reply(reply: Json, image: Image, phrase: str) -> Detections:
    with wrap_decode_errors():
        _check_size([reply["orig_img_h"], reply["orig_img_w"]], image)
        if "detections" in reply:
            found = _decode_full_detections(reply["detections"], image, phrase)
        else:
            boxes, model = as_boxes(reply["pred_boxes"]), str(reply.get("model") or SAM3_MODEL_NAME)
            labels = (phrase,) * len(boxes)
            found = Detections(image, phrase, boxes, reply["pred_scores"], labels, model=model)
        return _with_masks(found, reply["pred_masks"])


def encode_boxes_reply(found: Detections) -> Json:
    """Encode detections as the published Grounding DINO worker's reply, which has no masks."""
    normalized = found.boxes * NORMALIZED_SCALE / (found.image.size * 2)
    return {
        "boxes": found.boxes.round(2).tolist(),
        "boxes_normalized": normalized.round(2).tolist(),
        "scores": found.scores.round(3).tolist(),
        "labels": list(found.labels),
        "size": [found.image.height, found.image.width],
        "model_id": found.model,
        "detections": _encode_full_detections(found),
    }


def decode_boxes_reply(reply: Json, image: Image, phrase: str) -> Detections:
    with wrap_decode_errors():
        _check_size(reply["size"], image)
        return _decode_full_detections(reply.get("detections", reply), image, phrase)


def encode_detections(found: Detections) -> Json:
    """Encode detections with their masks, for the cache and for this package's own clients."""
    masks = None if found.masks is None else [mask.counts for mask in found.masks]
    return {**encode_boxes_reply(found), "masks": masks}


def decode_detections(data: Json, image: Image, phrase: str) -> Detections:
    """Decode the output of `encode_detections`, or either published detector's reply."""
    if "pred_boxes" in data:
        return decode_segment_reply(data, image, phrase)
    return _with_masks(decode_boxes_reply(data, image, phrase), data.get("masks"))


def _with_masks(found: Detections, counts: list[str] | None) -> Detections:
    if counts is None:
        return found
    return replace(found, masks=tuple(RleMask.from_counts(c, *found.image.size) for c in counts))


def encode_transcript(transcript: Transcript) -> Json:
    """Encode OCR output as the router's result. An OCR worker adds it to its chat completion."""
    regions = list(map(_encode_region, transcript.regions))
    unreadable = {"unreadable": list(transcript.unreadable)} if transcript.unreadable else {}
    return {"text": transcript.text, "model_id": transcript.model, "regions": regions, **unreadable}


def _encode_region(region: TextRegion) -> Json:
    optional = {"words": list(map(_encode_region, region.words)), "angle": region.angle}
    encoded = {"text": region.text, "box": list(region.box), "score": region.score}
    return encoded | {key: value for key, value in optional.items() if value}


def _decode_region(encoded: Json) -> TextRegion:
    words = tuple(map(_decode_region, encoded.get("words") or ()))
    box, angle = tuple(as_boxes(encoded["box"])[0].tolist()), float(encoded.get("angle") or 0)
    return TextRegion(str(encoded["text"]), box, float(encoded["score"]), words, angle)


def decode_transcript(reply: Json, image: Image) -> Transcript:
    with wrap_decode_errors():
        if not isinstance(text := reply["text"], str):
            raise ValueError("its text is not a string")
        regions = tuple(map(_decode_region, reply.get("regions") or ()))
        unreadable = tuple(map(tuple, as_boxes(reply.get("unreadable") or []).tolist()))
        model = str(reply.get("model_id") or "")
        return Transcript(image, text, regions, model, unreadable=unreadable)


def encode_depth(depth: DepthMap) -> Json:
    """Encode a depth map, under a key that names its units so that no client assumes metres."""
    return {
        f"depth_{depth.units}_b64": _base64(depth.depth.astype("<f4").tobytes()),
        "depth_shape": list(depth.depth.shape),
        "units": depth.units,
        "model_id": depth.model,
        "device": depth.device,
    }


def encode_depth_reply(depth: DepthMap) -> Json:
    """Encode a depth map as the published worker's reply, with a colour image and the camera."""
    return {
        **encode_depth(depth),
        "depth_map_base64": _base64(_encode_png(depth.colorize())),
        **encode_calibration(depth),
        "colormap": depth.colormap,
        "size": list(depth.depth.shape),
    }


def encode_calibration(depth: DepthMap) -> Json:
    """Encode a depth map's camera matrices, which are null unless the model estimated them."""
    known = isinstance(depth, CalibratedDepth)
    matrices = {key: getattr(depth, key) if known else None for key in ("intrinsics", "extrinsics")}
    return {key: None if matrix is None else matrix.tolist() for key, matrix in matrices.items()}


def decode_depth(reply: Json, image: Image) -> DepthMap:
    with wrap_decode_errors():
        data = base64.b64decode(reply.get("depth_relative_b64") or reply["depth_meters_b64"])
        height, width = reply["depth_shape"]
        if min(height, width) < 1 or len(data) != 4 * height * width:
            raise ValueError(f"its depth does not have the shape {height}x{width}")
        depth = resize_depth(np.frombuffer(data, "<f4").reshape(height, width), image.size)
        metric = "depth_relative_b64" not in reply and _is_metric(reply)
        units: DepthUnits = "meters" if metric else "relative"
        intrinsics, pose = reply.get("intrinsics") or None, reply.get("extrinsics")
        if not (intrinsics or pose):
            return DepthMap(image, depth, units, *_model_and_device(reply))
        if intrinsics:
            matrix = np.array(intrinsics, np.float64)
            intrinsics = rescale_intrinsics(matrix, (width, height), image.size)
        pose = np.array(pose, np.float64) if pose else None
        return CalibratedDepth(
            image, depth, units, *_model_and_device(reply), intrinsics=intrinsics, extrinsics=pose
        )


def encode_poses(cameras: CameraPoses) -> Json:
    """Encode camera poses, with null matrices for unregistered views."""
    registered = cameras.registered

    def to_lists(matrices: NDArray[np.float64]) -> list[Any]:
        return [m.tolist() if index in registered else None for index, m in enumerate(matrices)]

    return {
        "intrinsics": to_lists(cameras.intrinsics),
        "extrinsics": to_lists(cameras.extrinsics),
        "num_images": len(cameras.images),
        "image_sizes": [[image.height, image.width] for image in cameras.images],
        "model_id": cameras.model,
        "device": cameras.device,
        "units": cameras.units,
    }


def decode_poses(reply: Json, images: Sequence[Image]) -> CameraPoses:
    with wrap_decode_errors():
        extrinsics = _decode_matrices(reply["extrinsics"], 4)
        intrinsics = _decode_matrices(reply["intrinsics"], 3)
        units: LengthUnits = "meters" if _is_metric(reply) else "unknown"
        model, device = _model_and_device(reply)
        cameras = CameraPoses(tuple(images), extrinsics, intrinsics, units, model, device)
        for row, (height, width) in enumerate(reply.get("image_sizes") or ()):
            intrinsics[row] = rescale_intrinsics(intrinsics[row], (width, height), images[row].size)
        return cameras


def _decode_matrices(matrices: list[Any], columns: int) -> NDArray[np.float64]:
    """Stack the top three rows of each matrix (extrinsics may have four), with NaN for nulls."""
    unknown = np.full((3, columns), np.nan)
    return np.array([unknown if rows is None else rows[:3] for rows in matrices], np.float64)


def _is_metric(reply: Json) -> bool:
    if "units" in reply:
        return bool(reply["units"] == "meters")
    return not NON_METRIC_MODELS.search(str(reply.get("model_id")))


def _model_and_device(reply: Json) -> tuple[str, str | None]:
    device = reply.get("device")
    return str(reply.get("model_id") or ""), None if device is None else str(device)


def _encode_full_detections(found: Detections) -> Json:
    guess = found.best_guess
    return {
        "boxes": found.boxes.tolist(),
        "scores": found.scores.tolist(),
        "labels": list(found.labels),
        "model_id": found.model,
        "unchecked": found.unchecked,
        "best_guess": None if guess is None else _encode_full_detections(guess),
        # Only when set, since this encoding is part of the key of cached masks.
        **({"unreliable": found.unreliable} if found.unreliable else {}),
        **({"coarse_scene": True} if found.coarse_scene else {}),
    }


def _decode_full_detections(data: Json, image: Image, phrase: str) -> Detections:
    best_guess = None
    if guess := data.get("best_guess"):
        best_guess = _decode_full_detections({**guess, "best_guess": None}, image, phrase)
    return Detections(
        image,
        phrase,
        data["boxes"],
        data["scores"],
        tuple(str(label or phrase) for label in data["labels"]),
        model=str(data.get("model_id") or ""),
        unchecked=str(data.get("unchecked") or ""),
        best_guess=best_guess,
        unreliable=str(data.get("unreliable") or ""),
        coarse_scene=bool(data.get("coarse_scene")),
    )


def _check_size(size: Sequence[int], image: Image) -> None:
    if list(size) != [image.height, image.width]:
        raise ValueError(f"it is for an image of size {size}, not [{image.height}, {image.width}]")


@contextmanager
def wrap_decode_errors(make_error: Callable[[str], Exception] = ValueError) -> Iterator[None]:
    """Turn any error from decoding malformed JSON into the one that `make_error(cause)` returns."""
    try:
        yield
    except KeyError as error:
        raise make_error(f"it lacks {error}") from None
    except (TypeError, IndexError, AttributeError, ArithmeticError) as error:
        raise make_error(f"a field has the wrong form ({error})") from None
    except ValueError as error:
        raise make_error(str(error)) from None


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _encode_png(image: Image) -> bytes:
    return save_to_bytes(image.pixels(), "PNG", compress_level=1)


def encode_scene(scene: ReconstructedScene) -> Json:
    return {
        "views": [view and _encode_view(view) for view in scene.views],
        "units": scene.units,
        "metric_scale": scene.metric_scale,
        "caveats": list(scene.caveats),
        "model_id": scene.model,
        "device": scene.device,
    }


def decode_scene(reply: Json, images: Sequence[Image]) -> ReconstructedScene:
    """Decode a reconstruction, scaling it to `images`, which may have been uploaded smaller."""
    with wrap_decode_errors():
        if len(reply["views"]) != len(images):
            raise ValueError(f"it has {len(reply['views'])} views, not {len(images)}")
        rows, scale = zip(reply["views"], images, strict=True), reply.get("metric_scale")
        return ReconstructedScene(
            tuple(images),
            tuple(None if data is None else _decode_view(data, image) for data, image in rows),
            "meters" if reply["units"] == "meters" else "unknown",
            model=str(reply.get("model_id") or ""),
            device=reply.get("device"),
            metric_scale=None if scale is None else float(scale),
            caveats=tuple(map(str, reply.get("caveats") or ())),
        )


def _encode_view(view: SceneView) -> Json:
    confidence = np.rint(view.confidence_grid * CONFIDENCE_LEVELS)
    return {
        "camera_to_world": view.pose.tolist(),
        "intrinsics": view.intrinsics.tolist(),
        "size": [view.image.height, view.image.width],
        "depth_shape": list(view.depth_grid.shape),
        "depth_b64": _base64(view.depth_grid.astype("<f4").tobytes()),
        "confidence_b64": _base64(confidence.astype("u1").tobytes()),
    }


def _decode_view(data: Json, image: Image) -> SceneView:
    depth, confidence = (
        np.frombuffer(base64.b64decode(data[key]), dtype).reshape(data["depth_shape"])
        for key, dtype in (("depth_b64", "<f4"), ("confidence_b64", "u1"))
    )
    height, width = data["size"]
    pose, matrix = (np.array(data[key], np.float64) for key in ("camera_to_world", "intrinsics"))
    intrinsics = resize_intrinsics(matrix, (width, height), image.size)
    confidence = np.asarray(confidence / CONFIDENCE_LEVELS, np.float32)
    return SceneView(image, pose, intrinsics, depth, confidence)


def encode_targets(targets: Sequence[str | ObjectPrompt]) -> list[str | Json]:
    """Encode phrases and point or box prompts, converting any NumPy numbers to Python ones."""
    return [each if isinstance(each, str) else _encode_object_prompt(each) for each in targets]


def _encode_object_prompt(prompt: ObjectPrompt) -> Json:
    return {
        "label": prompt.label,
        "frame": int(prompt.frame),
        "box": None if prompt.box is None else to_box(prompt.box),
        "points": [[float(x), float(y)] for x, y in prompt.points],
        "point_labels": [int(label) for label in prompt.point_labels],
    }


def decode_object_prompt(data: Json) -> ObjectPrompt:
    with wrap_decode_errors():
        return ObjectPrompt(
            str(data["label"]),
            int(data.get("frame", 0)),
            None if data.get("box") is None else to_box(data["box"]),
            points=tuple((float(x), float(y)) for x, y in data.get("points") or ()),
            point_labels=tuple(int(label) for label in data.get("point_labels") or ()),
        )


def encode_tracks(tracks: VideoTracks) -> Json:
    def encode_observation(frame: int, seen: TrackObservation) -> Json:
        mask = seen.mask and seen.mask.counts
        return {"frame": int(frame), "box": to_box(seen.box), "score": seen.score, "mask": mask}

    def encode_track(track: ObjectTrack) -> Json:
        seen = [encode_observation(*each) for each in track.observations.items()]
        return {"id": track.id, "label": track.label, "seen": seen}

    return {
        "frames": [int(frame) for frame in tracks.frames],
        "tracks": [encode_track(track) for track in tracks.tracks],
        "model_id": tracks.model,
        "unchecked": tracks.unchecked,
    }


def decode_tracks(reply: Json, video: Video, sent: Sequence[int] | None = None) -> VideoTracks:
    """Decode tracks. Given the frames that were `sent`, the reply indexes into that list."""
    indices = dict(enumerate(sent)) if sent is not None else None

    def frame_of(number: int) -> int:
        return int(number) if indices is None else indices[number]

    def decode_observation(data: Json) -> TrackObservation:
        size = video.frame(frame_of(data["frame"])).size
        mask = None if data["mask"] is None else RleMask.from_counts(data["mask"], *size)
        return TrackObservation(to_box(data["box"]), float(data["score"]), mask)

    def decode_track(data: Json) -> ObjectTrack:
        observations = {frame_of(each["frame"]): decode_observation(each) for each in data["seen"]}
        return ObjectTrack(int(data["id"]), str(data["label"]), observations)

    with wrap_decode_errors():
        tracks = tuple(decode_track(data) for data in reply["tracks"] if data["seen"])
        model, unchecked = (str(reply.get(key) or "") for key in ("model_id", "unchecked"))
        frames = tuple(map(frame_of, reply["frames"]))
        return VideoTracks(video, frames, tracks, model=model, unchecked=unchecked)


def to_box(values: Sequence[float]) -> Box:
    left, top, right, bottom = map(float, values)
    return left, top, right, bottom
