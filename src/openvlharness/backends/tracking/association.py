"""Which of a frame's boxes continue which tracks, after ByteTrack (Zhang et al., 2022).

Confident boxes are matched first. Doubtful ones may then carry a track on, but never start one.
Frames here are often a second apart, so a box that overlaps nothing may still be matched by being
near and of the same size.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from openvlharness.media.geometry import Boxes, areas, as_boxes, clip, iou
from openvlharness.media.tracks import Sighting

LEAST_OVERLAP = 0.2
LEAST_OVERLAP_IF_DOUBTFUL = 0.3
REACH = 1.5  # in the object's own diagonals, and half that once its course is known
MOST_GROWTH = 3.0  # in area, between two looks
EDGE = 2  # pixels
PATIENCE = 4  # looks without a match, after which a track has ended
SMOOTHING = 0.7  # the weight of the latest step in the velocity


@dataclass
class Trail:
    """A track while it is being followed. `velocity` is of its centre, in pixels a frame."""

    seen: dict[int, Sighting] = field(default_factory=dict)
    velocity: NDArray[np.float64] = field(default_factory=lambda: np.zeros(2))
    missed: int = 0

    def latest(self) -> tuple[int, NDArray[np.float64]]:
        frame = next(reversed(self.seen))
        return frame, np.array(self.seen[frame].box)

    def expected(self, frame: int) -> NDArray[np.float64]:
        then, box = self.latest()
        return box + np.tile(self.velocity * (frame - then), 2)

    def add(self, frame: int, sighting: Sighting) -> None:
        if self.seen:
            then, box = self.latest()
            step = (_centres(as_boxes(sighting.box)) - _centres(as_boxes(box)))[0] / (frame - then)
            weight = SMOOTHING if len(self.seen) > 1 else 1.0
            self.velocity = weight * step + (1 - weight) * self.velocity
        self.seen[frame], self.missed = sighting, 0


class Association:
    def __init__(self, size: tuple[int, int]) -> None:
        self.trails: list[Trail] = []
        self._size = size

    def update(self, frame: int, confident: list[Sighting], doubtful: list[Sighting]) -> None:
        """Frames must come in rising order."""
        free = [trail for trail in self.trails if self._may_return(trail, frame)]
        for trail in self.trails:
            trail.missed += 1
        new = self._match(frame, free, confident, LEAST_OVERLAP)
        new = self._match(frame, free, new, None)
        self._match(frame, free, doubtful, LEAST_OVERLAP_IF_DOUBTFUL)
        self.trails += [Trail({frame: sighting}) for sighting in new]

    def _may_return(self, trail: Trail, frame: int) -> bool:
        """Not if it was lost on its way out of the picture."""
        centre = _centres(as_boxes(trail.expected(frame)))[0]
        is_inside = bool((centre >= 0).all() and (centre <= self._size).all())
        return not trail.missed or (trail.missed <= PATIENCE and is_inside)

    def _match(
        self, frame: int, free: list[Trail], sightings: list[Sighting], overlap: float | None
    ) -> list[Sighting]:
        """Best pairs first, by overlap or else by nearness. Returns the sightings left over."""
        trails, boxes = list(free), as_boxes([sighting.box for sighting in sightings])
        expected = as_boxes([trail.expected(frame) for trail in trails])
        if overlap is None:
            fit = _nearness(expected, boxes, [REACH / min(len(t.seen), 2) for t in trails])
            fit[[trail.missed > 2 for trail in trails]] = 0  # by now it could be anywhere
        else:
            # Things also stop, so the place where each was counts too, if a little less.
            still = self._overlap(as_boxes([trail.latest()[1] for trail in trails]), boxes)
            fit = np.maximum(iou(clip(expected, self._size), boxes), still / 2 * (still >= overlap))
            fit[np.maximum(fit, still) < overlap] = 0
        left = dict(enumerate(sightings))
        while fit.size and fit.max() > 0:
            row, column = divmod(int(fit.argmax()), len(sightings))
            trails[row].add(frame, left.pop(column))
            free[:] = [trail for trail in free if trail is not trails[row]]
            fit[row], fit[:, column] = 0, 0
        return list(left.values())

    def _overlap(self, before: Boxes, now: Boxes) -> NDArray[np.float64]:
        """IoU, or for a sliver that is coming in at the edge, half the share that is covered."""
        plain = iou(before, now)
        shared = plain * (areas(before)[:, None] + areas(now)) / (1 + plain)
        at_edge = (np.minimum(before[:, :2], self._size - before[:, 2:]) <= EDGE).any(axis=1)
        covered = shared * (at_edge / np.maximum(areas(before), 1))[:, None]
        return np.asarray(np.maximum(plain, covered / 2))


def _nearness(expected: Boxes, boxes: Boxes, reach: list[float]) -> NDArray[np.float64]:
    """From 1 for the same centre to 0 at its `reach`, and 0 for a box of quite another size."""
    apart = np.linalg.norm(_centres(expected)[:, None] - _centres(boxes)[None], axis=-1)
    diagonals = np.maximum(np.linalg.norm(expected[:, 2:] - expected[:, :2], axis=-1), 1)
    growth = np.maximum(areas(boxes), 1)[None] / np.maximum(areas(expected), 1)[:, None]
    alike = np.maximum(growth, 1 / growth) <= MOST_GROWTH
    return np.asarray(np.maximum(0, 1 - apart / (diagonals * reach)[:, None]) * alike)


def _centres(boxes: Boxes) -> NDArray[np.float64]:
    return (boxes[:, :2] + boxes[:, 2:]) / 2
