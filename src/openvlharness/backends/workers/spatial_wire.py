"""Scenes, seeds and tracks to and from JSON, for our workers, the router and the cache alike.

No published worker has these routes. A reader raises `ValueError` for what breaks the contract.
"""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from openvlharness.backends.workers.wire import contract
from openvlharness.base.text import Json
from openvlharness.media.geometry import Box
from openvlharness.media.image import Image
from openvlharness.media.masks import Mask
from openvlharness.media.scene import STEPS, Scene, SceneView, resized_lens
from openvlharness.media.tracks import Seed, Sighting, Track, Tracks
from openvlharness.media.video.clip import Video

RECONSTRUCT, OUTLINE, TRACK = "/v1/reconstruct", "/v1/outline", "/v1/track"


def scene_reply(scene: Scene) -> Json:
    return {
        "views": [view and _view_json(view) for view in scene.views],
        "units": scene.units,
        "metric_scale": scene.metric_scale,
        "caveats": list(scene.caveats),
        "model_id": scene.model,
        "device": scene.device,
    }


def read_scene(reply: Json, images: Sequence[Image]) -> Scene:
    """The views may have been sent smaller than `images` are."""
    with contract():
        if len(reply["views"]) != len(images):
            raise ValueError(f"it has {len(reply['views'])} views, not {len(images)}")
        rows, scale = zip(reply["views"], images, strict=True), reply.get("metric_scale")
        return Scene(
            tuple(images),
            tuple(None if data is None else _read_view(data, image) for data, image in rows),
            "meters" if reply["units"] == "meters" else "unknown",
            str(reply.get("model_id") or ""),
            reply.get("device"),
            None if scale is None else float(scale),
            tuple(map(str, reply.get("caveats") or ())),
        )


def _view_json(view: SceneView) -> Json:
    return {
        "camera_to_world": view.pose.tolist(),
        "intrinsics": view.intrinsics.tolist(),
        "size": [view.image.height, view.image.width],
        "depth_shape": list(view.depth_grid.shape),
        "depth_b64": _packed(view.depth_grid.astype("<f4")),
        "confidence_b64": _packed(np.rint(view.confidence_grid * STEPS).astype("u1")),
    }


def _read_view(data: Json, image: Image) -> SceneView:
    depth, confidence = (
        np.frombuffer(base64.b64decode(data[key]), kind).reshape(data["depth_shape"])
        for key, kind in (("depth_b64", "<f4"), ("confidence_b64", "u1"))
    )
    height, width = data["size"]
    lens = resized_lens(np.array(data["intrinsics"], np.float64), (width, height), image.size)
    pose = np.array(data["camera_to_world"], np.float64)
    return SceneView(image, pose, lens, depth, np.asarray(confidence / STEPS, np.float32))


def _packed(values: NDArray[Any]) -> str:
    return base64.b64encode(values.tobytes()).decode()


def targets_json(targets: Sequence[str | Seed]) -> list[str | Json]:
    """A seed's numbers may be NumPy's."""
    return [
        target
        if isinstance(target, str)
        else {
            "label": target.label,
            "frame": int(target.frame),
            "box": None if target.box is None else _box(target.box),
            "points": [[float(x), float(y)] for x, y in target.points],
            "point_labels": [int(label) for label in target.point_labels],
        }
        for target in targets
    ]


def read_seed(data: Json) -> Seed:
    with contract():
        return Seed(
            str(data["label"]),
            int(data.get("frame", 0)),
            None if data.get("box") is None else _box(data["box"]),
            tuple((float(x), float(y)) for x, y in data.get("points") or ()),
            tuple(int(label) for label in data.get("point_labels") or ()),
        )


def tracks_reply(tracks: Tracks) -> Json:
    def sighting(frame: int, seen: Sighting) -> Json:
        mask = seen.mask and seen.mask.counts
        return {"frame": int(frame), "box": _box(seen.box), "score": seen.score, "mask": mask}

    return {
        "frames": [int(frame) for frame in tracks.frames],
        "tracks": [
            {"id": t.id, "label": t.label, "seen": [sighting(*each) for each in t.seen.items()]}
            for t in tracks.tracks
        ],
        "model_id": tracks.model,
        "unchecked": tracks.unchecked,
    }


def read_tracks(reply: Json, video: Video, sent: Sequence[int] | None = None) -> Tracks:
    """If only some frames were `sent`, the reply counts by position among those."""
    indices = dict(enumerate(sent)) if sent is not None else None

    def frame_of(number: int) -> int:
        return int(number) if indices is None else indices[number]

    def sighting(data: Json) -> Sighting:
        size = video.frame(frame_of(data["frame"])).size
        mask = None if data["mask"] is None else Mask.from_counts(data["mask"], *size)
        return Sighting(_box(data["box"]), float(data["score"]), mask)

    with contract():
        tracks = tuple(
            Track(int(t["id"]), str(t["label"]), {frame_of(s["frame"]): sighting(s) for s in seen})
            for t in reply["tracks"]
            if (seen := t["seen"])
        )
        model, unchecked = (str(reply.get(key) or "") for key in ("model_id", "unchecked"))
        return Tracks(video, tuple(map(frame_of, reply["frames"])), tracks, model, unchecked)


def _box(values: Sequence[float]) -> Box:
    left, top, right, bottom = map(float, values)
    return left, top, right, bottom
