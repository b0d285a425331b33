"""Pixels as networks that descend from ImageNet classifiers take them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from PIL import Image as PIL

from openvlharness.media.geometry import Size

if TYPE_CHECKING:
    import torch

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def normalised(pixels: PIL.Image, size: Size) -> torch.Tensor:
    """A batch of one, resized to `size`."""
    import torch

    array = np.asarray(pixels.resize(size, PIL.Resampling.BILINEAR), np.float32)
    array /= 255
    array -= MEAN
    array /= DEVIATION
    # The channels stay last in memory, which is the faster layout for convolutions.
    return torch.from_numpy(array)[None].permute(0, 3, 1, 2)
