"""Objects followed through a video, whichever tracker followed them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from openvlharness.media.detections import Detections
from openvlharness.media.geometry import Box, as_boxes
from openvlharness.media.masks import Mask
from openvlharness.media.video.clip import Video


@dataclass(frozen=True)
class Seed:
    """One object, pointed out in one frame by a box, or by points on it (1) and off it (0)."""

    label: str
    frame: int
    box: Box | None = None
    points: tuple[tuple[float, float], ...] = ()
    point_labels: tuple[int, ...] = ()


@dataclass(frozen=True)
class Sighting:
    """In the pixels of the video's frames."""

    box: Box
    score: float = 1.0
    mask: Mask | None = field(default=None, repr=False)


def sightings_in(found: Detections) -> list[Sighting]:
    masks = found.masks or [None] * len(found)
    rows = zip(found.boxes.tolist(), found.scores.tolist(), masks, strict=True)
    return [Sighting(tuple(box), score, mask) for box, score, mask in rows]


@dataclass(frozen=True)
class Track:
    """One object. `label` is the phrase or the seed's label, and `seen` goes by frame index."""

    id: int
    label: str
    seen: Mapping[int, Sighting]

    @property
    def first(self) -> int:
        return min(self.seen)

    @property
    def last(self) -> int:
        return max(self.seen)


@dataclass(frozen=True, eq=False)
class Tracks:
    """What `model` followed through `frames`, which are all the frames that it looked at.

    `unchecked` is the part of the phrases that it could not tell apart, as in `Detections`.
    """

    video: Video
    frames: tuple[int, ...]
    tracks: tuple[Track, ...]
    model: str = ""
    unchecked: str = ""

    def __len__(self) -> int:
        return len(self.tracks)

    def at(self, frame: int) -> Detections:
        """The objects seen in one frame, each labelled with its identity."""
        here = [(track, track.seen[frame]) for track in self.tracks if frame in track.seen]
        masks = tuple(seen.mask for _, seen in here if seen.mask is not None)
        return Detections(
            self.video.frame(frame),
            ", ".join(dict.fromkeys(track.label for track in self.tracks)),
            as_boxes([seen.box for _, seen in here]),
            np.array([seen.score for _, seen in here]),
            tuple(f"{track.label} {track.id}" for track, _ in here),
            self.model,
            masks if masks and len(masks) == len(here) else None,
            self.unchecked,
        )
