"""Depth maps from posed views: polar rectification, semi-global matching and depth fusion."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from openvlharness.media.geometry import fit_size
from openvlharness.media.scene import (
    FloatMap,
    Matrix,
    resize_intrinsics,
    unproject,
)

GrayImage = NDArray[np.uint8]
ViewPair = tuple[int, int]

# Choosing pairs of views, and fusing their depth.
PAIRS_PER_VIEW = 2
# Partners by rank of distance. Adjacent video frames alone give too little parallax.
NEIGHBOR_RANKS = 0, 1, 2, 3, 7, 15, 31
MAX_VIEW_ANGLE = math.radians(60)
MIN_BASELINE = 1e-6
DEPTH_TOLERANCE_PIXELS, DEPTH_TOLERANCE_FRACTION = 1.0, 0.02

# Matching one pair.
BLOCK_SIZE, CORRELATION_WINDOW = 5, 9  # in pixels, for matching and then for verifying
MAX_PARALLAX = math.radians(50)  # beyond this, two views of a surface no longer look alike
COARSE_SIDE = 192
MAX_DISPARITIES = 512
MAX_LEFT_RIGHT_ERROR = 1.5  # pixels
MIN_CONTRAST = 1.0  # grey levels; a plain surface matches anywhere
MIN_CORRELATION = 0.2
MIN_DISPARITY, FULL_CONFIDENCE_DISPARITY = 1.5, 12.0  # pixels; a match is accurate to about 0.25
MIN_MATCHED_FRACTION = 0.03


async def compute_depth_maps(
    views: Mapping[int, StereoView],
) -> dict[int, tuple[FloatMap, FloatMap]]:
    """Compute each view's depth and confidence by matching and fusing its best stereo pairs.

    Each pair is a separate call to a thread, so that cancelling is quick.
    """
    ranges: dict[ViewPair, ParallaxRange | None] = {}
    chosen: dict[ViewPair, ParallaxRange] = {}
    for index in views:
        pairs = [
            (min(index, other), max(index, other)) for other in _candidate_partners(index, views)
        ]
        for a, b in pairs:
            if (a, b) not in ranges:
                ranges[a, b] = await asyncio.to_thread(estimate_parallax_range, views[a], views[b])
        usable = [(pair, found) for pair in pairs if (found := ranges[pair])]
        chosen.update(sorted(usable, key=lambda each: -each[1].quality)[:PAIRS_PER_VIEW])
    fused = {index: _FusedDepth(view) for index, view in views.items()}

    def match(a: int, b: int) -> None:
        first, second = match_pair(views[a], views[b], chosen[a, b])
        fused[a].add(first)
        fused[b].add(second)

    for a, b in sorted(chosen, key=lambda pair: -chosen[pair].quality):
        await asyncio.to_thread(match, a, b)
    return {index: (each.depth, each.confidence) for index, each in fused.items()}


def _candidate_partners(index: int, views: Mapping[int, StereoView]) -> list[int]:
    """List views that face the same way as one view, at a spread of distances from it."""
    pose = views[index].pose
    distances = {
        other: distance
        for other, candidate in views.items()
        if (distance := float(np.linalg.norm(candidate.pose[:3, 3] - pose[:3, 3]))) > MIN_BASELINE
        and candidate.pose[:3, 2] @ pose[:3, 2] > math.cos(MAX_VIEW_ANGLE)
    }
    nearest = sorted(distances, key=distances.__getitem__)
    ranks = {min(rank, len(nearest) - 1) for rank in NEIGHBOR_RANKS if nearest}
    return [nearest[rank] for rank in sorted(ranks)]


class _FusedDepth:
    """A view's depth, fused from several stereo estimates.

    Estimates that agree are averaged and gain confidence. Estimates that conflict lose it.
    """

    def __init__(self, view: StereoView) -> None:
        self.depth, self.confidence, self._weight = np.zeros((3, *view.pixels.shape), np.float32)

    def add(self, new: StereoEstimate) -> None:
        weight = new.parallax**2  # the error falls as the parallax grows
        confidence = new.confidence
        both = (self.depth > 0) & (new.depth > 0)
        weaker = np.sqrt(np.minimum(weight, self._weight)).clip(min=1)
        tolerance = np.maximum(DEPTH_TOLERANCE_FRACTION, DEPTH_TOLERANCE_PIXELS / weaker)
        agree = both & (np.abs(self.depth - new.depth) <= tolerance * new.depth)
        better = (new.depth > 0) & (confidence >= self.confidence)
        total = weight + self._weight
        mean = (self.depth * self._weight + new.depth * weight) / total.clip(min=1e-6)
        combined = 1 - (1 - confidence) * (1 - self.confidence)
        self.depth = np.where(agree, mean, np.where(better, new.depth, self.depth))
        self._weight = np.where(agree, total, np.where(better, weight, self._weight))
        self.confidence = np.where(agree, combined, np.abs(confidence - self.confidence))


@dataclass(frozen=True, eq=False)
class StereoView:
    """A greyscale view with its camera pose, and intrinsics at its own resolution."""

    pixels: GrayImage
    intrinsics: Matrix
    pose: Matrix

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    def downscaled(self, side: int) -> StereoView:
        import cv2

        if (size := fit_size(self.size, side)) == self.size:
            return self
        pixels = cv2.resize(self.pixels, size, interpolation=cv2.INTER_AREA)
        matrix = resize_intrinsics(self.intrinsics, self.size, size)
        return StereoView(np.asarray(pixels, np.uint8), matrix, self.pose)


class PolarRectification:
    """A rectification of two views that puts each scene point in the same row of both.

    A row is an epipolar plane, and a column is an angle from the baseline. Unlike planar
    rectification, this also works for a camera that moves forward. The grid covers all that `view`
    sees, plus `extra_columns` on its left, since a point lies further left in `other` by its
    parallax. One column is `step` radians.
    """

    def __init__(self, view: StereoView, other: StereoView, extra_columns: int) -> None:
        baseline = view.pose[:3, 3] - other.pose[:3, 3]
        self._length = float(np.linalg.norm(baseline))
        along = baseline / self._length
        # Angles about the baseline count from the line of sight, so that their seam is behind it.
        sight = view.pose[:3, 2] if abs(view.pose[:3, 2] @ along) < 0.999 else view.pose[:3, 1]
        side = np.cross(along, sight)
        side /= np.linalg.norm(side)
        self._axes = np.array([along, side, np.cross(side, along)])

        turn = np.eye(4)
        turn[:3, :3] = self._axes @ view.pose[:3, :3]
        rays = unproject(np.ones(view.pixels.shape, np.float32), view.intrinsics, turn)
        self._stretch = np.linalg.norm(rays, axis=2)
        self._off_line = np.arccos((rays[..., 0] / self._stretch).clip(-1, 1))
        about = np.arctan2(rays[..., 1], rays[..., 2])

        self.step = pixel_angle(view)
        row_step = self.step / float(np.sin(self._off_line).max())
        self._columns = (self._off_line - self._off_line.min()) / self.step + extra_columns
        self._rows = (about - about.min()) / row_step
        steps = np.arange(int(self._columns.max()) + 2) - extra_columns
        self._column_angles = self._off_line.min() + steps * self.step
        self._row_angles = about.min() + np.arange(int(self._rows.max()) + 2) * row_step

    def warp(self, view: StereoView) -> tuple[GrayImage, NDArray[np.bool_]]:
        """Rectify either view of the pair. Also return a mask of the pixels that it covers."""
        import cv2

        toward = view.intrinsics @ view.pose[:3, :3].T @ self._axes.T
        rows, columns = self._row_angles, self._column_angles.astype(np.float32)
        x, y, z = (
            np.float32(a) * np.cos(columns)
            + np.outer((b * np.sin(rows) + c * np.cos(rows)).astype(np.float32), np.sin(columns))
            for a, b, c in toward
        )
        ahead = (z > 1e-6) & (columns > 0)
        x, y = (np.divide(v, z, out=np.full_like(v, -1), where=ahead) for v in (x, y))
        width, height = view.size
        covered = (x >= -0.5) & (x <= width - 0.5) & (y >= -0.5) & (y <= height - 0.5)
        x, y = x.clip(0, width - 1), y.clip(0, height - 1)
        return np.asarray(cv2.remap(view.pixels, x, y, cv2.INTER_LINEAR), np.uint8), covered

    def unwarp(self, values: FloatMap) -> FloatMap:
        """Map rectified values back to the first view's pixels, by nearest neighbour."""
        rows, columns = (np.rint(each).astype(np.intp) for each in (self._rows, self._columns))
        return np.asarray(values[rows, columns])

    def depth(self, parallax: FloatMap) -> FloatMap:
        """Triangulate depth from parallax in columns, by the law of sines. Unknown depth is 0."""
        angle = parallax * np.float32(self.step)
        far = self._length * np.sin(self._off_line - angle) / self._stretch
        depth = np.divide(far, np.sin(angle), out=np.zeros_like(far), where=angle > 0)
        return np.asarray(depth.clip(min=0), np.float32)


def pixel_angle(view: StereoView) -> float:
    """Return the angle that one pixel of a view subtends, in radians."""
    return 1 / float(max(view.intrinsics[0, 0], view.intrinsics[1, 1]))


@dataclass(frozen=True, eq=False)
class StereoEstimate:
    """One view's depth from one stereo pair. All three maps are 0 where the depth is unknown."""

    depth: FloatMap
    parallax: FloatMap
    """The disparity, in pixels."""
    correlation: FloatMap

    @property
    def confidence(self) -> FloatMap:
        weight = np.minimum(1, self.parallax / FULL_CONFIDENCE_DISPARITY)
        return np.asarray(self.correlation * weight, np.float32)

    def masked(self, valid: NDArray[np.bool_]) -> StereoEstimate:
        return StereoEstimate(self.depth * valid, self.parallax * valid, self.correlation * valid)


@dataclass(frozen=True)
class ParallaxRange:
    """A stereo pair's range of parallax in radians, and a score of how useful the pair is."""

    min_parallax: float
    max_parallax: float
    quality: float


def estimate_parallax_range(a: StereoView, b: StereoView) -> ParallaxRange | None:
    """Match a pair at low resolution to bound the search range. None if too little matches."""
    a, b = a.downscaled(COARSE_SIDE), b.downscaled(COARSE_SIDE)
    found, _ = _match_both_ways(a, b, 0, MAX_PARALLAX)
    angles = found.parallax[found.correlation > 0.6] * pixel_angle(a)
    if (fraction := len(angles) / found.depth.size) < MIN_MATCHED_FRACTION:
        return None
    low, median, high = np.percentile(angles, [0.2, 50, 99.8]).tolist()
    margin = 0.15 * (high - low) + 3 * pixel_angle(a)
    quality = fraction * min(1, median / math.radians(6))
    return ParallaxRange(max(0, low - margin), min(MAX_PARALLAX, high + margin), quality)


def match_pair(
    a: StereoView, b: StereoView, search_range: ParallaxRange
) -> tuple[StereoEstimate, StereoEstimate]:
    first, second = _match_both_ways(a, b, search_range.min_parallax, search_range.max_parallax)
    first = first.masked(first.parallax >= MIN_DISPARITY)
    return first, second.masked(second.parallax >= MIN_DISPARITY)


def _match_both_ways(
    a: StereoView, b: StereoView, min_parallax: float, max_parallax: float
) -> tuple[StereoEstimate, StereoEstimate]:
    """Match each view of a pair against the other, and keep the left-right consistent pixels."""
    first = _match_one_way(a, b, min_parallax, max_parallax)
    second = _match_one_way(b, a, min_parallax, max_parallax)
    return (
        first.masked(_left_right_consistent(a, first, b, second)),
        second.masked(_left_right_consistent(b, second, a, first)),
    )


def _match_one_way(
    view: StereoView, other: StereoView, min_parallax: float, max_parallax: float
) -> StereoEstimate:
    """Estimate one view's depth by semi-global block matching against another view."""
    import cv2

    start = int(min_parallax / pixel_angle(view))
    needed = max_parallax / pixel_angle(view) - start + 1
    count = min(MAX_DISPARITIES, 16 * math.ceil(needed / 16))
    rectification = PolarRectification(view, other, extra_columns=start + count)
    (left, _), (right, covered) = rectification.warp(view), rectification.warp(other)
    matcher = cv2.StereoSGBM.create(
        minDisparity=start,
        numDisparities=count,
        blockSize=BLOCK_SIZE,
        P1=8 * BLOCK_SIZE**2,
        P2=32 * BLOCK_SIZE**2,
        disp12MaxDiff=-1,
        preFilterCap=31,
        uniquenessRatio=5,
        speckleWindowSize=60,
        speckleRange=2,
        mode=cv2.STEREO_SGBM_MODE_SGBM_3WAY,
    )
    parallax = np.asarray(matcher.compute(left, right) / 16, np.float32)
    # A match at either end of the range means that the true one lies outside it.
    inside = (parallax > start) & (parallax < start + count - 1)
    grid = np.indices(left.shape, dtype=np.float32)
    rows, columns = grid[0], grid[1] - np.where(inside, parallax, np.float32(start))
    aligned = np.asarray(cv2.remap(right, columns, rows, cv2.INTER_LINEAR))
    correlation = _window_correlation(left, aligned)
    inside &= cv2.remap(covered.view(np.uint8), columns, rows, cv2.INTER_NEAREST) > 0
    valid = inside & (correlation > MIN_CORRELATION)
    parallax = rectification.unwarp(parallax * valid)
    correlation = rectification.unwarp(correlation * valid)
    return StereoEstimate(rectification.depth(parallax), parallax, correlation)


def _window_correlation(left: GrayImage, right: GrayImage) -> FloatMap:
    """Compute the normalised cross-correlation around each pixel, or 0 without texture."""
    import cv2

    def mean(values: FloatMap) -> FloatMap:
        return np.asarray(cv2.blur(values, (CORRELATION_WINDOW, CORRELATION_WINDOW)), np.float32)

    a, b = (image.astype(np.float32) - 128 for image in (left, right))
    mean_a, mean_b = mean(a), mean(b)
    spread_a, spread_b = mean(a * a) - mean_a**2, mean(b * b) - mean_b**2
    textured = np.minimum(spread_a, spread_b) > MIN_CONTRAST**2
    shared = mean(a * b) - mean_a * mean_b
    scale = np.sqrt(np.abs(spread_a * spread_b))
    return np.asarray(np.divide(shared, scale, out=np.zeros_like(a), where=textured).clip(0, 1))


def _left_right_consistent(
    view: StereoView, estimate: StereoEstimate, other: StereoView, other_estimate: StereoEstimate
) -> NDArray[np.bool_]:
    """Return a mask of the pixels for which the other view found the same parallax."""
    points = unproject(estimate.depth, view.intrinsics, np.linalg.inv(other.pose) @ view.pose)
    x, y, z = np.moveaxis(np.nan_to_num(points) @ other.intrinsics.T.astype(np.float32), 2, 0)
    ahead = z > 0
    columns, rows = (
        np.rint(np.divide(v, z, out=np.zeros_like(v), where=ahead).clip(0, side - 1)).astype(int)
        for v, side in zip((x, y), other.size, strict=True)
    )
    back = other_estimate.parallax[rows, columns] * (pixel_angle(other) / pixel_angle(view))
    agree = np.abs(back - estimate.parallax) <= MAX_LEFT_RIGHT_ERROR
    return np.asarray(ahead & (back > 0) & agree)
