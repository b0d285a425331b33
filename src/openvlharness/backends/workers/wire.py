"""Each worker's reply to and from JSON, for clients, workers and the router alike.

Our replies add what the published ones lack, so that nothing is lost on the way; a plain published
reply is read as well. All of this may be slow, so call it off the event loop. A reader raises
`ValueError` for a reply that breaks its contract.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from openvlharness.base.http import Upload
from openvlharness.base.text import Json
from openvlharness.media.cameras import CalibratedDepth, Cameras, Scale, rescaled
from openvlharness.media.depth import DepthMap, DepthUnits, resampled
from openvlharness.media.detections import Detections
from openvlharness.media.draw import overlay
from openvlharness.media.encode import file_bytes, mime_of
from openvlharness.media.geometry import GRID, as_boxes
from openvlharness.media.image import Image
from openvlharness.media.masks import Mask
from openvlharness.media.transcript import TextRegion, Transcript

SEGMENT, BOXES, CHAT = "/v1/segment", "/v1/grounding_dino", "/v1/chat/completions"
DEPTH, POSE = "/v1/depth", "/v1/pose"
SAM3 = "sam3-image"
# A published worker says metres whichever checkpoint it was started with.
NOT_METRIC = re.compile(r"DA3(MONO|METRIC)?-(GIANT|LARGE|BASE|SMALL)", re.IGNORECASE)


def upload(image: Image, *, png: bool = False) -> Upload:
    """The image as a file with exactly its pixels: its own file, unless it has to be a `png`."""
    data = image.source
    if not data or (png and mime_of(data) != "image/png"):
        data = _png(image)
    mime = mime_of(data)
    return Upload(f"image.{mime.removeprefix('image/')}", mime, data)


def segment_reply(found: Detections) -> Json:
    """SAM 3's reply. `pred_masks` is null if there are only boxes."""
    return {
        "model": SAM3,
        "prompt": found.query,
        "pred_boxes": found.boxes.tolist(),
        "pred_scores": found.scores.tolist(),
        "pred_masks": None if found.masks is None else [mask.counts for mask in found.masks],
        "orig_img_h": found.image.height,
        "orig_img_w": found.image.width,
        "num_masks": None if found.masks is None else len(found),
        "rendered_image_b64": _base64(_png(overlay(found))) if len(found) else "",
        "detections": _whole(found),
    }


def read_segment(reply: Json, image: Image, phrase: str) -> Detections:
    with contract():
        _check_size([reply["orig_img_h"], reply["orig_img_w"]], image)
        if "detections" in reply:
            found = _read_whole(reply["detections"], image, phrase)
        else:
            boxes, model = as_boxes(reply["pred_boxes"]), str(reply.get("model") or SAM3)
            labels = (phrase,) * len(boxes)
            found = Detections(image, phrase, boxes, reply["pred_scores"], labels, model)
        if (masks := reply["pred_masks"]) is None:
            return found
        return replace(found, masks=tuple(Mask.from_counts(mask, *image.size) for mask in masks))


def boxes_reply(found: Detections) -> Json:
    """Grounding DINO's reply."""
    return {
        "boxes": found.boxes.round(2).tolist(),
        "boxes_normalized": (found.boxes * GRID / (found.image.size * 2)).round(2).tolist(),
        "scores": found.scores.round(3).tolist(),
        "labels": list(found.labels),
        "size": [found.image.height, found.image.width],
        "model_id": found.model,
        "detections": _whole(found),
    }


def read_boxes(reply: Json, image: Image, phrase: str) -> Detections:
    with contract():
        _check_size(reply["size"], image)
        return _read_whole(reply.get("detections", reply), image, phrase)


def text_reply(page: Transcript) -> Json:
    """The router's result. An OCR worker sends its `regions` beside the chat completion."""
    regions = [{"text": r.text, "box": list(r.box), "score": r.score} for r in page.regions]
    return {"text": page.text, "model_id": page.model, "regions": regions}


def read_text(reply: Json, image: Image) -> Transcript:
    with contract():
        if not isinstance(text := reply["text"], str):
            raise ValueError("its text is not a string")
        regions = tuple(
            TextRegion(str(r["text"]), tuple(as_boxes(r["box"])[0].tolist()), float(r["score"]))
            for r in reply.get("regions") or ()
        )
        return Transcript(image, text, regions, str(reply.get("model_id") or ""))


def depth_reply(depth: DepthMap) -> Json:
    """Relative depth goes as `depth_relative_b64`, so that no client can take it for metres."""
    return {
        f"depth_{depth.units}_b64": _base64(depth.depth.astype("<f4").tobytes()),
        "depth_shape": list(depth.depth.shape),
        "depth_map_base64": _base64(_png(depth.coloured())),
        **calibration(depth),
        "colormap": depth.colormap,
        "model_id": depth.model,
        "device": depth.device,
        "size": list(depth.depth.shape),
        "units": depth.units,
    }


def calibration(depth: DepthMap) -> Json:
    """The camera's matrices, which are null unless the model gave them."""
    known = isinstance(depth, CalibratedDepth)
    matrices = {key: getattr(depth, key) if known else None for key in ("intrinsics", "extrinsics")}
    return {key: None if matrix is None else matrix.tolist() for key, matrix in matrices.items()}


def read_depth(reply: Json, image: Image) -> DepthMap:
    with contract():
        data = base64.b64decode(reply.get("depth_relative_b64") or reply["depth_meters_b64"])
        height, width = reply["depth_shape"]
        if min(height, width) < 1 or len(data) != 4 * height * width:
            raise ValueError(f"its depth does not have the shape {height}x{width}")
        depth = resampled(np.frombuffer(data, "<f4").reshape(height, width), image.size)
        metric = "depth_relative_b64" not in reply and _is_metric(reply)
        units: DepthUnits = "meters" if metric else "relative"
        lens, pose = reply.get("intrinsics"), reply.get("extrinsics")
        if not (lens or pose):
            return DepthMap(image, depth, units, *_maker(reply))
        lens = rescaled(np.array(lens, np.float64), (width, height), image.size) if lens else None
        pose = np.array(pose, np.float64) if pose else None
        return CalibratedDepth(
            image, depth, units, *_maker(reply), intrinsics=lens, extrinsics=pose
        )


def pose_reply(cameras: Cameras) -> Json:
    """The matrices of a view that could not be placed are null."""
    placed = cameras.placed

    def listed(matrices: NDArray[np.float64]) -> list[Any]:
        return [m.tolist() if index in placed else None for index, m in enumerate(matrices)]

    return {
        "intrinsics": listed(cameras.intrinsics),
        "extrinsics": listed(cameras.extrinsics),
        "num_images": len(cameras.images),
        "image_sizes": [[image.height, image.width] for image in cameras.images],
        "model_id": cameras.model,
        "device": cameras.device,
        "units": cameras.units,
    }


def read_pose(reply: Json, images: Sequence[Image]) -> Cameras:
    with contract():
        extrinsics = _matrices(reply["extrinsics"], 4)
        intrinsics = _matrices(reply["intrinsics"], 3)
        units: Scale = "meters" if _is_metric(reply) else "unknown"
        cameras = Cameras(tuple(images), extrinsics, intrinsics, units, *_maker(reply))
        for index, (height, width) in enumerate(reply.get("image_sizes") or ()):
            intrinsics[index] = rescaled(intrinsics[index], (width, height), images[index].size)
        return cameras


def _matrices(listed: list[Any], columns: int) -> NDArray[np.float64]:
    """Three rows of each, since extrinsics may come with a fourth."""
    unknown = np.full((3, columns), np.nan)
    return np.array([unknown if rows is None else rows[:3] for rows in listed], np.float64)


def _is_metric(reply: Json) -> bool:
    if "units" in reply:
        return bool(reply["units"] == "meters")
    return not NOT_METRIC.search(str(reply.get("model_id")))


def _maker(reply: Json) -> tuple[str, str | None]:
    device = reply.get("device")
    return str(reply.get("model_id") or ""), None if device is None else str(device)


def _whole(found: Detections) -> Json:
    return {
        "boxes": found.boxes.tolist(),
        "scores": found.scores.tolist(),
        "labels": list(found.labels),
        "model_id": found.model,
        "unchecked": found.unchecked,
        "best_guess": None if found.best_guess is None else _whole(found.best_guess),
    }


def _read_whole(data: Json, image: Image, phrase: str) -> Detections:
    guess = data.get("best_guess")
    return Detections(
        image,
        phrase,
        data["boxes"],
        data["scores"],
        tuple(str(label or phrase) for label in data["labels"]),
        str(data.get("model_id") or ""),
        unchecked=str(data.get("unchecked") or ""),
        best_guess=_read_whole({**guess, "best_guess": None}, image, phrase) if guess else None,
    )


def _check_size(size: Sequence[int], image: Image) -> None:
    if list(size) != [image.height, image.width]:
        raise ValueError(f"it is for an image of size {size}, not [{image.height}, {image.width}]")


@contextmanager
def contract() -> Iterator[None]:
    """Whatever goes wrong in reading a reply becomes a `ValueError`."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from None
    except (TypeError, IndexError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"a field has the wrong form ({error})") from None


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _png(image: Image) -> bytes:
    return file_bytes(image.pixels(), "PNG", compress_level=1)
