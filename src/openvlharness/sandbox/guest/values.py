"""Serialization of values between host and kernel, as JSON and raw buffers.

Unlike pickle, decoding builds only plain data, so it is safe on untrusted input. Any value that is
not a JSON scalar becomes a list that starts with a tag. Buffers are used in order and once each, so
a small message cannot expand into a large value.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from .wire import Buffer


def encode_value(value: object) -> tuple[bytes, list[Buffer]]:
    """Serialize a value as JSON and raw buffers. Raises `TypeError` for an unsupported type."""
    buffers: list[Buffer] = []
    try:
        return json.dumps(_flatten(value, buffers), separators=(",", ":")).encode(), buffers
    except RecursionError:
        raise TypeError("a value contains itself, or is nested too deeply") from None


def decode_value(text: bytearray, buffers: list[bytearray]) -> Any:
    """Deserialize the output of `encode_value`. Raises `ValueError` for malformed input."""
    try:
        return _unflatten(json.loads(text), iter(buffers))
    except (TypeError, OverflowError, RecursionError, StopIteration) as error:
        raise ValueError("malformed value") from error


def _flatten(value: object, buffers: list[Buffer]) -> object:
    match value:
        case np.number() | np.bool_():  # before float, which np.float64 also is
            return ["scalar", _check_numeric_dtype(value.dtype.str), value.tobytes().hex()]
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple():
            tag = "list" if isinstance(value, list) else "tuple"
            return [tag, [_flatten(item, buffers) for item in value]]
        case Mapping():
            return ["dict", [_flatten(part, buffers) for pair in value.items() for part in pair]]
        case bytes() | bytearray():
            buffers.append(value)
            return ["bytes"]
        case np.ndarray():
            dtype = _check_numeric_dtype(value.dtype.str)
            buffers.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            return ["array", dtype, value.shape]
        case Image.Image() if 0 in value.size:
            raise TypeError("an image has no pixels")
        case Image.Image():
            buffers.append(value.tobytes())
            return ["image", value.mode, *value.size, value.getpalette()]
    raise TypeError(f"values of type {type(value).__name__} cannot be passed")


def _unflatten(node: object, buffers: Iterator[bytearray]) -> Any:
    match node:
        case None | bool() | int() | float() | str():
            return node
        case ["list", list(items)]:
            return [_unflatten(item, buffers) for item in items]
        case ["tuple", list(items)]:
            return tuple([_unflatten(item, buffers) for item in items])
        case ["dict", list(items)]:
            parts = [_unflatten(item, buffers) for item in items]
            return dict(zip(parts[::2], parts[1::2], strict=True))
        case ["bytes"]:
            return bytes(next(buffers))
        case ["scalar", str(dtype), str(digits)]:
            return np.frombuffer(bytes.fromhex(digits), _check_numeric_dtype(dtype)).reshape(())[()]
        case ["array", str(dtype), list(shape)]:
            return np.frombuffer(next(buffers), _check_numeric_dtype(dtype)).reshape(shape)
        case ["image", str(mode), int(width), int(height), list() | None as palette]:
            return _decode_image(mode, width, height, palette, next(buffers))
    raise ValueError("unknown tag")


def _check_numeric_dtype(dtype: str) -> str:
    if not re.fullmatch(r"[<>|][biufc][0-9]{1,2}", dtype):
        raise TypeError(f"arrays must hold numbers or booleans, not {dtype}")
    return dtype


def _decode_image(
    mode: str, width: int, height: int, palette: list[int] | None, pixels: bytearray
) -> Image.Image:
    bits = len(Image.new(mode, (8, 1)).tobytes())
    if min(width, height) < 1 or len(pixels) != (width * bits + 7) // 8 * height:
        raise ValueError("the pixels do not fill the image")
    image = Image.frombytes(mode, (width, height), pixels)
    if palette:
        image.putpalette(palette)
    return image
