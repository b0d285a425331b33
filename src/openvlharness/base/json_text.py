"""JSON to and from text that need not be well formed."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import orjson

from openvlharness.base.text import Json, well_formed

LONG_INTEGER = re.compile(rb"[0-9]{19}")


def to_json(value: object, *, indent: bool = False) -> bytes:
    """Nothing that a data set or an outside tool holds can make this fail."""
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS | indent * orjson.OPT_INDENT_2
    try:
        return orjson.dumps(value, repr, options)
    except orjson.JSONEncodeError:  # half an emoji, or an integer of over 64 bits
        text = json.dumps(value, ensure_ascii=False, default=_fields, indent=2 if indent else None)
        lenient = json.loads(well_formed(text), parse_constant=lambda _: None)
        layout: Json = {"indent": 2} if indent else {"separators": (",", ":")}
        return json.dumps(lenient, ensure_ascii=False, **layout).encode()


def parse_json(data: bytes | bytearray | str) -> Any:
    """`orjson.loads`, but an integer of over 64 bits stays exact instead of becoming a float."""
    value = orjson.loads(data)
    if LONG_INTEGER.search(data.encode() if isinstance(data, str) else data):
        with suppress(RecursionError, ValueError):
            return json.loads(data)
    return value


def from_json(data: bytes) -> Any:
    """None if it is not JSON. A byte-order mark, half an emoji or a NaN does not spoil a reply."""
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(data)
    try:
        lenient = json.loads(data.decode("utf-8-sig", "replace"), parse_constant=lambda _: None)
        return orjson.loads(well_formed(json.dumps(lenient, ensure_ascii=False)))
    except (ValueError, RecursionError):
        return None


def json_values(
    text: str, attempts: int = 200, parse_float: Callable[[str], Any] = float
) -> Iterator[Any]:
    """Each outermost JSON object or array in a reply, whatever prose or fences surround it."""
    return (value for _, _, value in json_spans(text, attempts=attempts, parse_float=parse_float))


def json_spans(
    text: str, attempts: int = 200, parse_float: Callable[[str], Any] = float
) -> Iterator[tuple[int, int, Any]]:
    """The start, end and value of each of `json_values`."""
    decoder = json.JSONDecoder(strict=False, parse_float=parse_float)
    opening, position = re.compile(r"[{\[]"), 0
    for _ in range(attempts):
        if not (start := opening.search(text, position)):
            return
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            # Skipping the part that did parse keeps a broken object's insides from counting.
            position = max(error.pos, start.end())
        except (ValueError, RecursionError):
            return
        else:
            yield start.start(), position, value


def json_hash(value: object) -> str:
    """The SHA-256 of compact JSON with sorted keys: the same in every process and release."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, default=str)
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _fields(value: object) -> object:
    if tolist := getattr(value, "tolist", None):  # NumPy
        return tolist()
    names = getattr(value, "__dataclass_fields__", None)
    return {name: getattr(value, name) for name in names} if names else repr(value)
