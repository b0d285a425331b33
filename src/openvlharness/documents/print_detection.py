"""Telling printed matter from a photo of things by its pixels, before paying for OCR."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image as PIL
from PIL import ImageOps

Tiles = NDArray[np.int16]
"""The grey values of square tiles, sorted along the last axis."""

THUMBNAIL_SIDE = 640
TILE_SIDE = 16
MIN_INK_CONTRAST = 40
MAX_BACKGROUND_DRIFT = 30
MIN_PAPER_BRIGHTNESS = 110
MAX_SHADE_STEP = 24
MIN_PRINTED_TILES, MIN_PRINTED_SHARE = 40, 0.1  # of the tiles that are paper


def looks_printed(pixels: PIL.Image) -> bool:
    """Whether an image is mostly print, or a photo of a printed sheet. It takes milliseconds."""
    if max(pixels.size) > THUMBNAIL_SIDE and min(pixels.size) >= 10 * TILE_SIDE:
        pixels = ImageOps.contain(pixels, (THUMBNAIL_SIDE, 4 * THUMBNAIL_SIDE))
    gray = np.asarray(pixels.convert("L"), np.int16)
    rows, columns = (side // TILE_SIDE for side in gray.shape)
    if not rows * columns:
        return False
    tiles = gray[: rows * TILE_SIDE, : columns * TILE_SIDE].reshape(rows, TILE_SIDE, columns, -1)
    tiles = np.sort(tiles.swapaxes(1, 2).reshape(rows, columns, -1))
    return _fills_image(tiles.reshape(rows * columns, -1)) or _has_sheet(tiles)


def _fills_image(tiles: Tiles) -> bool:
    """Whether a list of tiles is mostly thin marks on one plain background."""
    medians, contrast = tiles[:, TILE_SIDE**2 // 2], tiles[:, -2] - tiles[:, 1]
    background = np.median(medians)
    # In a tile of print, about half of the pixels or more have exactly the paper's shade.
    is_paper = np.abs(tiles - medians[:, None]) <= np.maximum(4, 0.12 * contrast)[:, None]
    is_print = (is_paper.mean(axis=1) >= 0.45) & (abs(medians - background) <= MAX_BACKGROUND_DRIFT)
    if not (has_marks := contrast >= MIN_INK_CONTRAST).any():
        return False
    print_share = is_print[has_marks].mean()
    if (contrast <= 2).mean() < 0.2:  # few tiles are free of noise, so a camera or scanner made it
        return bool(print_share >= 0.7 and background >= 160)
    return bool(print_share >= (0.35 if background >= 225 else 0.6))


def _has_sheet(tiles: Tiles) -> bool:
    """Whether a grid of tiles has an area of light paper with dark marks, under any lighting."""
    paper, darkest = tiles[..., 3 * TILE_SIDE**2 // 4], tiles[..., 1]
    depth = paper - darkest
    # Ink only darkens, and leaves the lighter half of a tile nearly even.
    spread = tiles[..., -4] - tiles[..., TILE_SIDE**2 // 2]
    is_paper = (paper >= MIN_PAPER_BRIGHTNESS) & (spread <= np.maximum(10, 0.25 * depth))
    # Inside a sheet, the eight neighbours are paper of nearly the same shade. At an edge, not.
    shades = sliding_window_view(np.pad(paper, 1, "edge"), (3, 3))
    is_even = np.ptp(shades, axis=(2, 3)) <= MAX_SHADE_STEP
    is_inside = is_even & sliding_window_view(np.pad(is_paper, 1), (3, 3)).all(axis=(2, 3))
    printed = int((is_inside & (depth >= MIN_INK_CONTRAST)).sum())
    return printed >= max(MIN_PRINTED_TILES, MIN_PRINTED_SHARE * int(is_inside.sum()))
