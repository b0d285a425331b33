"""Text handling: sanitising and truncating strings, lenient JSON and Python literals, and
validation error messages.
"""

from __future__ import annotations

import ast
import difflib
import hashlib
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import orjson

Json = dict[str, Any]


def one_line(text: str, limit: int = 300) -> str:
    """`text` on one line of at most `limit` characters, with no control characters."""
    line = " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text[: limit * 8]).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def strip_control_characters(text: str) -> str:
    """`text` without the control characters by which it could command a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def replace_surrogates(text: str) -> str:
    """`text` without lone surrogates, which no encoder accepts."""
    return text if text.isascii() else text.encode("utf-8", "replace").decode()


def is_web_url(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def url_host(url: str) -> str:
    return re.split(r"[/?#]", url.partition("://")[2], maxsplit=1)[0].rpartition("@")[2]


def pluralize(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """The end of an error about a wrong name: the nearest valid one, or else all of them."""
    by_folded = {choice.casefold(): choice for choice in valid}
    if close := difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.55):
        return f"did you mean '{by_folded[close[0]]}'?"
    return f"choose from {', '.join(by_folded.values())}" if by_folded else "none is expected"


def truncate_middle(text: str, limit: int, *, even: bool = False) -> str:
    """The start and the end stay, since answers come last. Unless `even`, more of the start."""
    if len(text) <= limit:
        return text
    head, tail = (limit // 2, limit // 2) if even else (limit * 6 // 10, limit * 4 // 10)
    end = len(text) - tail
    return f"{text[:head]}\n[{end - head:,} characters left out]\n{text[end:]}"


LONG_INTEGER = re.compile(rb"[0-9]{19}")


def to_json(value: object, *, indent: bool = False) -> bytes:
    """Nothing that a data set or an outside tool holds can make this fail."""
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS | indent * orjson.OPT_INDENT_2
    try:
        return orjson.dumps(value, repr, options)
    except orjson.JSONEncodeError:  # half an emoji, or an integer of over 64 bits
        text = json.dumps(
            value, ensure_ascii=False, default=_json_default, indent=2 if indent else None
        )
        lenient = json.loads(replace_surrogates(text), parse_constant=lambda _: None)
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
        return orjson.loads(replace_surrogates(json.dumps(lenient, ensure_ascii=False)))
    except (ValueError, RecursionError):
        return None


def find_json_values(
    text: str, max_attempts: int = 200, parse_float: Callable[[str], Any] = float
) -> Iterator[Any]:
    """Each outermost JSON object or array in a reply, whatever prose or fences surround it."""
    return (
        value for _, _, value in json_spans(text, attempts=max_attempts, parse_float=parse_float)
    )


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


def _json_default(value: object) -> object:
    if tolist := getattr(value, "tolist", None):  # NumPy
        return tolist()
    names = getattr(value, "__dataclass_fields__", None)
    return {name: getattr(value, name) for name in names} if names else repr(value)


_PYTHON_FILE_NAME = "<text read as Python>"
PARSE_ERRORS = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, OverflowError)


def parse_python(source: str, mode: str = "exec") -> Any:
    """None if it does not parse."""
    # About odd escapes and numbers. `catch_warnings` would undo other threads' filters.
    warnings.filterwarnings("ignore", module=_PYTHON_FILE_NAME)
    try:
        return ast.parse(source, _PYTHON_FILE_NAME, mode)
    except PARSE_ERRORS:
        return None


def parse_python_literal(source: str | ast.AST, default: object = None) -> Any:
    tree = parse_python(source.strip(), "eval") if isinstance(source, str) else source
    try:
        return default if tree is None else ast.literal_eval(tree)
    except PARSE_ERRORS:
        return default
