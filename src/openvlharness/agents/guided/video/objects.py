"""Tracks as things that a person would name: which one is meant, and what to call it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from openvlharness.agents.guided.video.asking import Asking
from openvlharness.base.numbers import ORDINALS
from openvlharness.media.geometry import Boxes, as_boxes, iou
from openvlharness.media.tracks import Track, Tracks

SAME_PLACE = 0.6  # IoU
LEAST_COLOURED = 0.2  # of a box
HUES = {
    "red": (335, 15),
    "orange": (15, 42),
    "yellow": (42, 70),
    "green": (70, 170),
    "blue": (170, 255),
    "purple": (255, 300),
    "pink": (300, 350),
}
GREYS = {"black": (0, 0.2), "grey": (0.3, 0.75), "gray": (0.3, 0.75), "white": (0.8, 1)}


def boxes_of(track: Track) -> Boxes:
    return as_boxes([track.seen[frame].box for frame in sorted(track.seen)])


def rejoined(tracks: Tracks) -> Tracks:
    """What comes to rest where a departed thing rested is taken to be that thing, put back."""
    joined: list[Track] = []
    for track in tracks.tracks:
        for at, earlier in enumerate(joined):
            overlaps = iou(_rests(earlier), _rests(track))
            if earlier.last < track.first and (overlaps > SAME_PLACE).any():
                joined[at] = replace(earlier, seen={**earlier.seen, **track.seen})
                break
        else:
            joined.append(replace(track, id=len(joined) + 1))
    return replace(tracks, tracks=tuple(joined))


def meant(tracks: Tracks, asking: Asking) -> list[Track]:
    """Those that fit the question's colour and side, in order of arrival. May decode frames."""
    fitting = list(tracks.tracks)
    if asking.colour:
        shares = [_share_of(asking.colour, track, tracks) for track in fitting]
        least = max([LEAST_COLOURED, *(share / 2 for share in shares)])
        fitting = [track for track, share in zip(fitting, shares, strict=True) if share >= least]
    if asking.side and fitting:
        row = sorted(fitting, key=_across)
        fitting = [row[{"left": 0, "right": -1}.get(asking.side, len(row) // 2)]]
    return fitting


def likeliest_colour(track: Track, tracks: Tracks, colours: list[str]) -> str:
    """Decodes a frame."""
    return max(colours, key=lambda colour: _share_of(colour, track, tracks))


def called(track: Track, tracks: Tracks) -> str:
    """By its place among those that came with it, or else by when it came."""
    noun = "one" if track.label.endswith("s") else track.label
    row = sorted((t for t in tracks.tracks if t.first == track.first), key=_across)
    if len(tracks) == 1:
        return f"the {track.label}"
    if len(row) == 1:
        return f"the {_nth(tracks.tracks.index(track))} {noun}"
    at = row.index(track)
    sides = {len(row) // 2: "middle"} if len(row) == 3 else {}
    side = (sides | {0: "left", len(row) - 1: "right"}).get(at)
    return f"the {side} {noun}" if side else f"the {_nth(at)} {noun} from the left"


def _nth(position: int) -> str:
    return ORDINALS[position] if position < len(ORDINALS) else f"no. {position + 1}"


def _across(track: Track) -> float:
    return float(np.median(boxes_of(track)[:, ::2].mean(axis=1)))


def _rests(track: Track) -> Boxes:
    boxes = boxes_of(track)
    return boxes[1:][iou(boxes[:-1], boxes[1:]).diagonal() > SAME_PLACE]


def _share_of(colour: str, track: Track, tracks: Tracks) -> float:
    """How much of its box has that colour, where it is seen best."""
    frame = max(track.seen, key=lambda frame: track.seen[frame].score)
    left, top, right, bottom = np.rint(track.seen[frame].box).astype(int).tolist()
    crop = tracks.video.frame(frame).pixels().crop((left, top, right + 1, bottom + 1))
    hue, saturation, value = np.asarray(crop.resize((32, 32)).convert("HSV")).T / 255
    if colour in GREYS:
        darkest, lightest = GREYS[colour]
        plain = (saturation < 0.12) | (value < 0.2)
        return float((plain & (darkest <= value) & (value <= lightest)).mean())
    start, stop = HUES[colour]
    in_range = (hue * 360 - start) % 360 < (stop - start) % 360
    return float((in_range & (saturation > 0.25) & (value > 0.2)).mean())
