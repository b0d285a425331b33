"""Telling a scan, screenshot or chart from a photo by its pixels, before paying for OCR."""

from __future__ import annotations

import numpy as np
from PIL import Image as PIL
from PIL import ImageOps

THUMBNAIL_SIDE = 640
TILE_SIDE = 16
MIN_INK_CONTRAST = 40
MAX_BACKGROUND_DRIFT = 30


def looks_printed(pixels: PIL.Image) -> bool:
    """Whether an image is mostly thin marks on one plain background. It takes milliseconds."""
    if max(pixels.size) > THUMBNAIL_SIDE and min(pixels.size) >= 10 * TILE_SIDE:
        pixels = ImageOps.contain(pixels, (THUMBNAIL_SIDE, 4 * THUMBNAIL_SIDE))
    gray = np.asarray(pixels.convert("L"), np.int16)
    rows, columns = (side // TILE_SIDE for side in gray.shape)
    if not rows * columns:
        return False
    tiles = gray[: rows * TILE_SIDE, : columns * TILE_SIDE].reshape(rows, TILE_SIDE, columns, -1)
    tiles = np.sort(tiles.swapaxes(1, 2).reshape(rows * columns, -1))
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
