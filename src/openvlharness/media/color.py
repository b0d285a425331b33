"""Colour conversion to sRGB, which models assume, from ICC profiles, wide gamuts and HDR."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL
from PIL import ImageCms

Floats = NDArray[np.floating[Any]]

# Code points of ITU-T H.273, which video, AVIF, HEIC and PNG all use.
BT2020, DCI_P3, DISPLAY_P3 = 9, 11, 12
UNSPECIFIED, LINEAR, PQ, HLG = 2, 8, 16, 18
# From linear light in these primaries to linear light in sRGB's.
_P3_TO_SRGB = ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0982))
TO_SRGB = {
    BT2020: ((1.6605, -0.5876, -0.0729), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1188)),
    DCI_P3: _P3_TO_SRGB,
    DISPLAY_P3: _P3_TO_SRGB,
}
BT2020_LUMINANCE = (0.2627, 0.6780, 0.0593)
REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
HLG_PEAK_NITS, HLG_SYSTEM_GAMMA = 1000, 1.2
KNEE = 0.8  # of reference white; brighter light is compressed into the range that is left
SRGB_LEVELS = 2**14
STRIP_PIXELS = 2**16
SRGB_TOLERANCE = 10  # of 255; gamma 2.2 differs from sRGB by 9 in the shadows
PNG_GAMMA, GAMMA_TOLERANCE = 1 / 2.2, 0.05


@dataclass(frozen=True)
class ColorSpace:
    """A colour space, given as the ITU-T H.273 code points of its primaries and transfer curve."""

    primaries: int
    transfer: int

    @property
    def is_srgb(self) -> bool:
        """Whether this space is so close to sRGB that viewers do not convert it."""
        return self.primaries not in TO_SRGB and self.transfer not in (LINEAR, PQ, HLG)

    def to_srgb(self, samples: NDArray[Any]) -> NDArray[np.uint8]:
        """Convert an 8-bit or 16-bit RGB array to 8-bit sRGB, tone-mapping HDR."""
        is_hdr = self.transfer in (PQ, HLG)
        primaries = BT2020 if is_hdr and self.primaries == UNSPECIFIED else self.primaries
        matrix = np.array(TO_SRGB.get(primaries, np.eye(3)), np.float32)
        signal = np.linspace(0, 1, np.iinfo(samples.dtype).max + 1)
        linear = _to_linear(signal, self.transfer).astype(np.float32)
        levels = np.linspace(0, 1, SRGB_LEVELS)
        curve = np.where(levels <= 0.0031308, 12.92 * levels, 1.055 * levels ** (1 / 2.4) - 0.055)
        encoded = np.rint(255 * curve).astype(np.uint8)
        pixels = samples.reshape(-1, 3)
        result = np.empty(pixels.shape, np.uint8)
        for start in range(0, len(pixels), STRIP_PIXELS):
            light = linear.take(pixels[start : start + STRIP_PIXELS].T)
            if self.transfer == HLG:
                light *= (np.array(BT2020_LUMINANCE, np.float32) @ light) ** (HLG_SYSTEM_GAMMA - 1)
                light *= HLG_PEAK_NITS / REFERENCE_WHITE_NITS
            light = matrix @ light
            if is_hdr:
                light *= _highlight_gain(light.max(axis=0))
            index = (light.clip(0, 1) * (SRGB_LEVELS - 1) + 0.5).astype(np.uint16)
            result[start : start + STRIP_PIXELS] = encoded.take(index).T
        return result.reshape(samples.shape)


def is_srgb(image: PIL.Image) -> bool:
    """Return whether an image is already sRGB, so that its colour tags can be ignored."""
    return _srgb_conversion(image) is None


def convert_to_srgb(image: PIL.Image) -> PIL.Image:
    """Convert an 8-bit image to sRGB by its colour tags. The input may be modified."""
    if (conversion := _srgb_conversion(image)) is None:
        return image
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    mode = _profile_mode(image) if isinstance(conversion, ImageCms.ImageCmsTransform) else "RGB"
    image.info.pop("transparency", None)
    if image.mode != mode:
        image = image.convert(mode)
    if isinstance(conversion, ColorSpace):
        image = PIL.fromarray(conversion.to_srgb(np.asarray(image)))
    elif isinstance(conversion, float):
        image = image.point([round(255 * (v / 255) ** conversion) for v in range(256)] * 3)
    else:
        image = conversion.apply(image, image if mode == "RGB" else None)
    if alpha:
        image.putalpha(alpha)
    return image


def _srgb_conversion(image: PIL.Image) -> ColorSpace | ImageCms.ImageCmsTransform | float | None:
    """Return what converts an image to sRGB: a colour space, ICC transform, exponent or None."""
    space: ColorSpace | None = image.info.get("color_space")
    profile = image.info.get("icc_profile")
    if space and not space.is_srgb:
        return space
    if profile and isinstance(profile, bytes):
        # An ICC profile cannot describe HDR, so it names the code points in a tag of its own.
        if tag := re.search(rb"cicp\0{4}(.)([\x10\x12])", profile, re.DOTALL):
            return ColorSpace(ord(tag[1]), ord(tag[2]))
        return _icc_transform(profile, _profile_mode(image))
    gamma = None if space or "srgb" in image.info else image.info.get("gamma")
    return PNG_GAMMA / gamma if gamma and abs(gamma - PNG_GAMMA) > GAMMA_TOLERANCE else None


def _profile_mode(image: PIL.Image) -> str:
    return {"CMYK": "CMYK", "1": "L", "L": "L", "LA": "L"}.get(image.mode, "RGB")


@lru_cache(maxsize=8)
def _icc_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build an ICC transform to sRGB. None if the profile is effectively sRGB, or is invalid.

    Viewers ignore invalid profiles too.
    """
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # threads share it
        )
    except ImageCms.PyCMSError:
        return None
    colors = list(product(range(0, 256, 51), repeat=len(mode)))
    probe = PIL.frombytes(mode, (len(colors), 1), np.array(colors, np.uint8).tobytes())
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > SRGB_TOLERANCE else None


def _to_linear(signal: Floats, transfer: int) -> Floats:
    """Apply an inverse transfer function, giving linear light in which 1 is reference white.

    For HLG the result is scene light, in which 1 is the peak (ITU-R BT.2100).
    """
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        return ratio ** (1 / 0.1593017578125) * (10_000 / REFERENCE_WHITE_NITS)
    if transfer == HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, bright)
    if transfer == LINEAR:
        return signal
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _highlight_gain(brightest: Floats) -> Floats:
    """Compute the Reinhard tone-mapping gain above `KNEE`. One gain per pixel preserves hue."""
    excess = np.maximum(brightest - KNEE, 0)
    gain: Floats = (KNEE + (1 - KNEE) * excess / (excess + 1 - KNEE)) / (KNEE + excess)
    return gain
