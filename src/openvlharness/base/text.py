"""Text helpers: sanitizing and truncating strings, and lenient JSON and Python literal parsing."""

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

LONG_INTEGER = re.compile(rb"[0-9]{19}")  # may not fit in 64 bits
MAX_JSON_ATTEMPTS = 200  # opening brackets tried in one text
SINGULAR_ENDINGS = {
    "people": "person",
    "children": "child",
    "men": "man",
    "mice": "mouse",
    "geese": "goose",
    "knives": "knife",
    "(?<=cal|car)ves": "f",
    r"(?<=\w\w)(?<!hood|cook|bean|bowt|coll|eckt)ies": "y",
    "(?:(?<=ss|ch|sh)es|(?<=x)es|(?<=bus)es|(?<![su])s)": "",
}
_PYTHON_FILE_NAME = "<text read as Python>"
PARSE_ERRORS = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, OverflowError)


def one_line(text: str, limit: int = 300) -> str:
    """Collapse `text` to one line of at most `limit` characters, without control characters."""
    line = " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text[: limit * 8]).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def strip_control_characters(text: str) -> str:
    """Remove control characters other than tab and newline, so that text is safe in a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates with `?`, so that the text can be encoded as UTF-8."""
    return text if text.isascii() else text.encode("utf-8", "replace").decode()


def escape_surrogates(name: str) -> str:
    """Write lone surrogates as escapes, so that file names that are not UTF-8 stay distinct."""
    return name.encode("utf-8", "backslashreplace").decode()


def unescape_surrogates(name: str) -> str:
    """Reverse `escape_surrogates`."""
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda escape: chr(int(escape[1], 16)), name)


def is_web_url(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def url_host(url: str) -> str:
    return re.split(r"[/?#]", url.partition("://")[2], maxsplit=1)[0].rpartition("@")[2]


def pluralize(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def singularize(phrase: str) -> str:
    """Make the last word of a lower-case English phrase singular, by the common rules."""
    for plural, singular in SINGULAR_ENDINGS.items():
        if (changed := re.sub(f"{plural}$", singular, phrase)) != phrase:
            return changed
    return phrase


def plural_of(phrase: str) -> str:
    """Make the last word of a lower-case English phrase plural, by the common rules."""
    for plural, singular in SINGULAR_ENDINGS.items():
        if plural.isalpha() and phrase.endswith(singular):
            return phrase.removesuffix(singular) + plural
    if phrase.endswith(("sheep", "skis", "scissors")):
        return phrase
    return phrase + ("es" if phrase.endswith(("s", "x", "ch", "sh")) else "s")


def with_article(phrase: str) -> str:
    return f"{'an' if phrase.startswith(tuple('aeiou')) else 'a'} {phrase}"


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """Build the hint for an unknown name: the closest valid name, or else a list of them all."""
    by_folded = {choice.casefold(): choice for choice in valid}
    if close := difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.55):
        return f"did you mean '{by_folded[close[0]]}'?"
    return f"choose from {', '.join(by_folded.values())}" if by_folded else "none is expected"


def truncate_middle(text: str, limit: int, *, even: bool = False) -> str:
    """Shorten text by cutting out its middle, since answers tend to come at the end.

    60% of `limit` goes to the start and 40% to the end, or half to each if `even`.
    """
    if len(text) <= limit:
        return text
    head, tail = (limit // 2, limit // 2) if even else (limit * 6 // 10, limit * 4 // 10)
    end = len(text) - tail
    return f"{text[:head]}\n[{end - head:,} characters left out]\n{text[end:]}"


def to_json(value: object, *, indent: bool = False) -> bytes:
    """Serialize any value to JSON bytes, using `repr` for values that JSON cannot represent."""
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS | indent * orjson.OPT_INDENT_2
    try:
        return orjson.dumps(value, repr, options)
    except orjson.JSONEncodeError:  # a lone surrogate, or an integer of over 64 bits
        text = json.dumps(
            value, ensure_ascii=False, default=_json_default, indent=2 if indent else None
        )
        lenient = json.loads(replace_surrogates(text), parse_constant=lambda _: None)
        layout: Json = {"indent": 2} if indent else {"separators": (",", ":")}
        return json.dumps(lenient, ensure_ascii=False, **layout).encode()


def parse_json(data: bytes | bytearray | str) -> Any:
    """Parse JSON strictly, like `orjson.loads`, but keep integers of over 64 bits exact."""
    value = orjson.loads(data)
    if LONG_INTEGER.search(data.encode() if isinstance(data, str) else data):
        with suppress(RecursionError, ValueError):
            return json.loads(data)
    return value


def parse_json_leniently(data: bytes) -> Any:
    """Parse JSON leniently, allowing a BOM, lone surrogates and NaN. Returns None if invalid."""
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(data)
    try:
        lenient = json.loads(data.decode("utf-8-sig", "replace"), parse_constant=lambda _: None)
        return orjson.loads(replace_surrogates(json.dumps(lenient, ensure_ascii=False)))
    except (ValueError, RecursionError):
        return None


def describe_json_error(error: json.JSONDecodeError) -> str:
    """Explain a JSON syntax error by the usual editing mistakes, to follow the words "line N"."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if error.msg.startswith("Unterminated") or not after.strip():
        return "ends in the middle of a value; the file may be cut off"
    if after.startswith("```"):
        return "has ```, which was copied with the text; take those lines out"
    if after.startswith(("//", "/*", "#")):
        return "has a comment, which JSON does not allow"
    if "trailing comma" in error.msg or (before.endswith(",") and after.startswith(("}", "]"))):
        return "has a comma after the last item, which JSON does not allow"
    if "escape" in error.msg:
        return "has a lone backslash; in JSON, write \\\\ or /"
    if error.msg.startswith("Invalid control"):
        return "has a quote that is not closed, or a tab or line break inside quotes"
    return f"is not valid JSON ({error.msg[0].lower()}{error.msg[1:]})"


def find_json_values(text: str) -> Iterator[Any]:
    """Yield each top-level JSON object or array embedded in text, such as a model's reply."""
    return (value for _, _, value in json_spans(text))


def json_spans(
    text: str, parse_float: Callable[[str], Any] = float
) -> Iterator[tuple[int, int, Any]]:
    """Yield the start index, end index and value of each JSON object or array embedded in text."""
    decoder = json.JSONDecoder(strict=False, parse_float=parse_float)
    opening, position = re.compile(r"[{\[]"), 0
    for _ in range(MAX_JSON_ATTEMPTS):
        if not (start := opening.search(text, position)):
            return
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            # Skip the part that did parse, so that values inside a broken object are ignored.
            position = max(error.pos, start.end())
        except (ValueError, RecursionError):
            return
        else:
            yield start.start(), position, value


def json_hash(value: object) -> str:
    """Return the SHA-256 of a value's canonical JSON, which is stable across releases."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, default=str)
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _json_default(value: object) -> object:
    if tolist := getattr(value, "tolist", None):  # NumPy
        return tolist()
    names = getattr(value, "__dataclass_fields__", None)
    return {name: getattr(value, name) for name in names} if names else repr(value)


def parse_python(source: str, mode: str = "exec") -> Any:
    """Parse Python source to an AST without running it, or return None if it is invalid."""
    # Silence warnings about invalid escapes and literals. `catch_warnings` is not thread-safe.
    warnings.filterwarnings("ignore", module=_PYTHON_FILE_NAME)
    try:
        return ast.parse(source, _PYTHON_FILE_NAME, mode)
    except PARSE_ERRORS:
        return None


def parse_python_literal(source: str | ast.AST, default: object = None) -> Any:
    """Evaluate a Python literal with `ast.literal_eval`, or return `default` if it is not one."""
    tree = parse_python(source.strip(), "eval") if isinstance(source, str) else source
    try:
        return default if tree is None else ast.literal_eval(tree)
    except PARSE_ERRORS:
        return default
