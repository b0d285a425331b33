"""Which backends the code agent gets: the caller's, a router's, or ours behind the cache."""

import json
import sys
from dataclasses import replace

import aiohttp
import numpy as np
import pytest
from aiohttp import web

from openvlharness.backends.protocols import detections_from_masks
from openvlharness.backends.remote import wire, workers
from openvlharness.base.errors import ConfigError, InputError, ToolError, UnavailableError
from openvlharness.builders import spatial
from openvlharness.builders.spatial import build_spatial_backends
from openvlharness.media.detections import RleMask
from openvlharness.media.video import (
    ObjectPrompt,
    ObjectTrack,
    TrackObservation,
    Video,
    VideoTracks,
)
from openvlharness.services.access import ListenAddress
from openvlharness.services.serving import listen
from openvlharness.services.worker import WorkerBackends, create_worker_app
from openvlharness.trajectory.events import NoteRecorded, events_of_type
from tests.support.build_context import make_build_context
from tests.support.images import as_image, draw_squares, file_bytes
from tests.support.routers import serve_app, serve_router
from tests.support.stub_backends import StubBackends
from tests.support.synthetic_room import INTRINSICS, camera_pose, exact_reconstruction

ROOM = exact_reconstruction([camera_pose(), camera_pose((1, 0, 0), yaw=9)], "unknown")
IMAGES = ROOM.images
VIDEO = Video.from_frames(
    "clip", [as_image(draw_squares(red=[(100 + 9 * n, 100, 200 + 9 * n, 200)])) for n in range(6)]
)
SEED = ObjectPrompt("lid", 3, (10, 20, 30, 50))


class StubSpatialBackends:
    """A stub of the spatial backends that counts calls. Its tracks stay on the prompt's box."""

    def __init__(self, scene=ROOM):
        self.scene, self.calls = scene, 0

    async def reconstruct(self, images, context, intrinsics=None):
        self.calls += 1
        if len(images) == 1:
            raise ToolError("One is too few.", "not_reconstructed")
        return self.scene

    async def outline(self, image, seeds, context):
        mask = RleMask.from_array(np.tri(image.height, image.width, dtype=bool))
        return detections_from_masks(image, seeds, [(mask, 0.5)] * len(seeds), "stand-in")

    async def track(self, video, frames, targets, context, *, masks=False):
        [seed] = targets
        mask = (await self.outline(video.frame(0), [seed], context)).masks[0] if masks else None
        seen = {
            frame: TrackObservation(seed.box, 0.5, mask) for frame in frames if frame >= seed.frame
        }
        return VideoTracks(
            video, tuple(frames), (ObjectTrack(1, seed.label, seen),), model="stand-in"
        )


def backend_config(*tools, backend="auto", **services):
    settings = {tool: {"backend": backend} if tool == "grounding" else {} for tool in tools}
    return {"capabilities": {"tools": settings}, "services": services}


def is_same_reconstruction(a, b):
    return all(
        np.array_equal(getattr(x, name), getattr(y, name))
        for x, y in zip(a.views, b.views, strict=True)
        for name in ("pose", "intrinsics", "depth_grid", "confidence_grid")
    )


@pytest.mark.parametrize(
    ("tool", "on"),
    [
        ("zoom", set()),
        ("grounding", {"detector", "segmenter", "outliner", "tracker", "counter"}),
        ("depth", {"reconstructor"}),
        ("camera_pose", {"reconstructor"}),
    ],
)
def test_each_tool_enables_only_its_own_backends(tool, on, runtime):
    wired = build_spatial_backends(make_build_context(backend_config(tool), runtime))
    assert {name for name, value in vars(wired).items() if value} - {
        "max_track_frames",
        "max_views",
    } == on


def test_a_missing_extra_is_an_error_only_for_a_named_tool(runtime, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert build_spatial_backends(make_build_context({}, runtime)).reconstructor is None
    with pytest.raises(ConfigError, match="'spatial' extra"):
        build_spatial_backends(make_build_context(backend_config("depth"), runtime))


def test_limits_and_caveats(runtime, context):
    limits = {"reconstruct": {"max_frames": 2}, "tracking": {"max_frames": 3}}
    own = StubSpatialBackends(replace(ROOM, views=(ROOM.first_view, None)))
    wired = build_spatial_backends(
        make_build_context({"services": {"tools": limits}}, runtime, reconstruct=own)
    )
    reconstruct = wired.reconstructor.reconstruct
    scale, unplaced = runtime.run(reconstruct(IMAGES, context)).caveats
    assert ("scale is unknown" in scale, unplaced.endswith(": 1.")) == (True, True)
    for call, problem in (
        (reconstruct([], context), "1 to 2 views, not 0"),
        (reconstruct(IMAGES * 2, context), "1 to 2 views, not 4"),
        (reconstruct(IMAGES, context, [INTRINSICS]), "each of the 2 views"),
        (reconstruct(IMAGES, context, [INTRINSICS.T, None]), "intrinsics must be"),
        (wired.tracker.track(VIDEO, range(4), ["cup"], context), "at most 3 frames"),
    ):
        with pytest.raises(InputError, match=problem):
            runtime.run(call)


def test_a_reconstruction_is_cached_by_views_and_intrinsics(runtime, context, monkeypatch):
    ours = StubSpatialBackends()
    monkeypatch.setattr(spatial, "StereoReconstructor", lambda *_: ours)

    def calls(lenses=None):
        wired = build_spatial_backends(make_build_context(backend_config("camera_pose"), runtime))
        assert is_same_reconstruction(
            runtime.run(wired.reconstructor.reconstruct(IMAGES, context, lenses)), ROOM
        )
        return ours.calls

    assert [calls(), calls([None, None]), calls([INTRINSICS, None]), calls([INTRINSICS, None])] == [
        1,
        1,
        2,
        2,
    ]


def test_through_a_router(runtime, context, monkeypatch):
    monkeypatch.setattr(workers, "MAX_FRAME_SIDE", 200)
    data = backend_config("grounding", "depth", backend="sam3_segment")
    own = dict.fromkeys(("reconstruct", "outlines", "tracking"), StubSpatialBackends())
    with serve_router(
        runtime, data, own | dict.fromkeys(("grounding", "depth"), StubBackends())
    ) as url:
        wired = build_spatial_backends(
            make_build_context({**data, "services": {"client": {"base_url": url}}}, runtime)
        )
        scene = runtime.run(wired.reconstructor.reconstruct(IMAGES, context))
        found = runtime.run(wired.outliner.outline(VIDEO.frame(0), [SEED], context))
        tracks = runtime.run(wired.tracker.track(VIDEO, [1, 5], [SEED], context, masks=True))
        with pytest.raises(ToolError, match="One is too few"):
            runtime.run(wired.reconstructor.reconstruct(IMAGES[:1], context))
    assert is_same_reconstruction(scene, ROOM)
    assert (scene.units, len(scene.caveats), found.labels) == ("unknown", 1, ("lid",))
    assert tracks.frames == (1, 3, 5)
    assert tracks.tracks[0].observations == dict.fromkeys(
        (3, 5), TrackObservation(SEED.box, 0.5, found.masks[0])
    )


def test_a_worker_without_the_routes(runtime, context):
    """A published worker lacks these routes. Tracking can fall back, but reconstruction cannot."""
    worker = WorkerBackends(
        "published", detector=lambda _: StubBackends(), segmenter=StubBackends()
    )
    with serve_app(runtime, create_worker_app(worker)) as url:
        entries = {name: {"server_url": url} for name in ("sam3_segment", "reconstruct")}
        data = backend_config("grounding", "depth", backend="sam3_segment", tools=entries)
        wired = build_spatial_backends(make_build_context(data, runtime))
        tracks = runtime.run(wired.tracker.track(VIDEO, [0, 2], ["red squares"], context))
        with pytest.raises(UnavailableError, match="check that server_url is a worker of this"):
            runtime.run(wired.reconstructor.reconstruct(IMAGES, context))
    assert [list(track.observations) for track in tracks.tracks] == [[0, 2]]
    assert [(n.kind, n.degraded) for n in events_of_type(context.trajectory, NoteRecorded)] == [
        ("route_missing", True)
    ]


@pytest.mark.parametrize(
    "damage",
    [
        {"views": [None, None]},
        {"views": []},
        {"views": 3},
        {"depth_shape": [2, 2]},
        {"camera_to_world": np.zeros((4, 4)).tolist()},
        {"intrinsics": [1, 2]},
        {"size": [0, 0]},
    ],
)
def test_a_damaged_reply_is_an_outage(damage, runtime, context):
    async def respond(request):
        await request.read()
        reply = wire.encode_scene(ROOM)
        (reply if "views" in damage else reply["views"][0]).update(damage)
        return web.json_response(reply)

    (app := web.Application()).router.add_post(wire.RECONSTRUCT_ROUTE, respond)
    with serve_app(runtime, app) as url:
        data = backend_config("depth", tools={"reconstruct": {"server_url": url}})
        with pytest.raises(UnavailableError, match="cannot be used"):
            runtime.run(
                build_spatial_backends(make_build_context(data, runtime)).reconstructor.reconstruct(
                    IMAGES, context
                )
            )


@pytest.mark.parametrize(
    ("route", "picture", "fields", "problem"),
    [
        ("reconstruct", "image", {}, "images: send from 1"),
        ("reconstruct", "images", {"intrinsics": [None, None]}, "a JSON list of 1"),
        ("reconstruct", "images", {"intrinsics": [[1]]}, "intrinsics must be"),
        ("outline", "image", {"seeds": [{"box": [1, 2, 3, 4]}]}, "lacks 'label'"),
        ("outline", "image", {"seeds": [{"label": "a", "box": [1]}]}, "seeds: "),
        ("track", "frames", {"targets": "cup"}, "a JSON list of 1 to"),
        ("track", "frames", {"targets": ["cup"], "sizes": [[10**6, 5]]}, "a side is not"),
    ],
)
async def test_a_worker_refuses_a_bad_request(route, picture, fields, problem):
    worker = WorkerBackends(
        "all",
        reconstructor=StubSpatialBackends(),
        outliner=StubSpatialBackends(),
        tracker=StubSpatialBackends(),
    )
    form = aiohttp.FormData({name: json.dumps(value) for name, value in fields.items()})
    form.add_field(picture, file_bytes(draw_squares()), filename="a.png")
    async with (
        listen(create_worker_app(worker), ListenAddress()) as url,
        aiohttp.request("POST", f"{url}/v1/{route}", data=form) as reply,
    ):
        assert reply.status == 400
        assert problem in (await reply.json())["detail"]
