"""Tracks as a step of the record, with their paths drawn."""

from __future__ import annotations

from functools import partial

import orjson

from openvlharness.agents.guided.video.watch import Watch
from openvlharness.base.text import counted
from openvlharness.capabilities.tool import Evidence, OneOff
from openvlharness.capabilities.toolbox import Toolbox
from openvlharness.context import Context
from openvlharness.media.tracks import Tracks
from openvlharness.media.video.paths import paths_picture
from openvlharness.trajectory.events import Call

LINK_TRACKS = "Link_Tracks"


async def record_tracks(watch: Watch, tracks: Tracks) -> None:
    if not len(tracks):
        return
    arguments = {"query": tracks.tracks[0].label}
    context = watch.bench.dialogue.context
    call_id = f"guided_tracks_{len(context.trajectory)}"
    call = Call(call_id, LINK_TRACKS, arguments, orjson.dumps(arguments).decode())
    await Toolbox([OneOff(LINK_TRACKS, partial(_linked, watch, tracks))]).run([call], context)


async def _linked(watch: Watch, tracks: Tracks, _: Context) -> Evidence:
    lines = [
        f"{track.id}: seen from {watch.said(watch.seconds(track.first))} "
        f"to {watch.said(watch.seconds(track.last))}"
        for track in tracks.tracks
    ]
    rows = [
        {"id": track.id, "frame": frame, "box": [round(side, 1) for side in seen.box]}
        for track in tracks.tracks
        for frame, seen in track.seen.items()
    ]
    return Evidence(
        "\n".join(lines),
        images=[paths_picture(tracks)],
        summary=f"{counted(len(tracks), 'track')} in {counted(len(tracks.frames), 'frame')}",
        data={"model_id": tracks.model, "frames": list(tracks.frames), "sightings": rows},
    )
