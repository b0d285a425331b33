"""sRGB colours encoded as HDR by ITU-R BT.2100 and BT.2087, with white at 203 nits."""

import numpy as np
import pytest

PATCHES = [(200, 30, 120), (30, 150, 190), (128, 128, 128), (210, 170, 30), (255, 255, 255)]
TO_BT2020 = [(0.6274, 0.3293, 0.0433), (0.0691, 0.9195, 0.0114), (0.0164, 0.0880, 0.8956)]


def hdr_signal(colours, transfer, gain=1):
    """16-bit RGB with a square of 32 pixels for each colour. `transfer` is 16 (PQ) or 18 (HLG)."""
    nits = 203 * gain * ((np.array(colours) / 255 + 0.055) / 1.055) ** 2.4 @ np.transpose(TO_BT2020)
    if transfer == 16:
        power = (nits / 10_000) ** (2610 / 16384)
        signal = ((3424 + 77216 * power) / (4096 + 76544 * power)) ** (2523 / 32)
    else:
        luminance = nits @ (0.2627, 0.6780, 0.0593) / 1000
        scene = nits / 1000 / luminance[:, None] ** (1 / 6)
        bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    return np.rint(signal * 65535).astype(np.uint16)[None].repeat(32, 0).repeat(32, 1)


def assert_patches(picture):
    """Assert that `picture` shows the colours of `PATCHES`, within a tolerance."""
    *colours, white = (picture.getpixel((32 * place + 16, 16)) for place in range(len(PATCHES)))
    assert np.array(colours) == pytest.approx(np.array(PATCHES[:-1]), abs=12)
    assert min(white) >= 238
