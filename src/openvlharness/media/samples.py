"""Samples of more than 8 bits, integer or floating-point, scaled to 8 bits."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

SENSOR_MAX = 2**12 - 1
NO_DATA_VALUES = (-9999, -99999, -32767, -32768)  # customary in maps, and often not declared
NO_DATA_MAGNITUDE = 1e30
OUTLIER_SPANS = 20
OVERSHOOT = 0.05  # filters and resampling leave values a little outside the nominal range
MAX_SAMPLES_MEASURED = 4_000_000
STRIP_ROWS = 256


def to_8_bit(
    samples: NDArray[Any], bits: int | None = None, no_data: float | None = None
) -> NDArray[np.uint8]:
    """Rows of samples as levels from 0 to 255. Samples that hold no data are black.

    Args:
        bits: How many bits of an unsigned sample are used, if the file says so.
        no_data: The value that the file declares to mean "no data".
    """
    black, white = _display_range(samples, bits, no_data)
    levels = np.empty(samples.shape, np.uint8)
    for top in range(0, len(samples), STRIP_ROWS):
        strip = samples[top : top + STRIP_ROWS]
        values = np.where(_has_data(strip, no_data), strip, np.float64(black)).clip(black, white)
        levels[top : top + STRIP_ROWS] = np.rint((values - black) * (255 / (white - black)))
    return levels


def _display_range(
    samples: NDArray[Any], bits: int | None, no_data: float | None
) -> tuple[float, float]:
    """The values shown as black and white.

    A fixed range is used wherever one fits, so that the brighter of two pictures stays brighter.
    """
    # Many cameras and scanners store 12 bits in 16. At full scale such a scene is black.
    may_be_sensor_data = bits is None and samples.dtype.kind == "u" and samples.itemsize == 2
    if may_be_sensor_data and 2 * int(samples.min()) < int(samples.max()) <= SENSOR_MAX:
        return 0, SENSOR_MAX
    bits = bits or 8 * samples.itemsize
    if samples.dtype.kind == "u" and bits <= 16:
        return 0, 2**bits - 1
    low_value, high_value = _data_range(samples, no_data)
    scales = (1, 255) if samples.dtype.kind == "f" else (255, 2**16 - 1, 2**bits - 1)
    for scale in scales:
        fits = -OVERSHOOT * scale <= low_value and high_value <= (1 + OVERSHOOT) * scale
        if fits and (high_value > scale / 16 or low_value == high_value):
            return 0, scale
    return (low_value, high_value) if low_value < high_value else (0, abs(high_value))


def _data_range(samples: NDArray[Any], no_data: float | None) -> tuple[float, float]:
    """The least and greatest value, leaving out a few that lie far from all others."""
    step = int((samples.size / MAX_SAMPLES_MEASURED) ** 0.5) + 1
    measured = samples[::step, ::step]
    values = measured[_has_data(measured, no_data)].astype(np.float64)
    if not values.size:
        return 0, 0
    low, high = np.percentile(values, (1, 99))
    if margin := OUTLIER_SPANS * (high - low):
        values = values[(low - margin <= values) & (values <= high + margin)]
    return float(values.min()), float(values.max())


def _has_data(samples: NDArray[Any], no_data: float | None) -> NDArray[np.bool_]:
    declared = () if no_data is None else (no_data,)
    is_finite = np.abs(samples) < np.float64(NO_DATA_MAGNITUDE)
    valid: NDArray[np.bool_] = is_finite & ~np.isin(samples, (*NO_DATA_VALUES, *declared))
    return valid
