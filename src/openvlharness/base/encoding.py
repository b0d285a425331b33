"""Text encoding detection with `charset-normalizer`. An ambiguous encoding is an error."""

from __future__ import annotations

import codecs
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# The encodings that editors and spreadsheets save in. Rarer code pages only add wrong matches.
ENCODINGS = (
    "utf_16_le utf_16_be cp1252 cp1250 cp1251 cp1253 cp1254 cp1255 cp1256 cp1257 cp874 cp932 "
    "gb18030 cp950 cp949"
).split()
WESTERN = "cp1252"
SIMILAR_TO_WESTERN = {"cp1250", "cp1254"}
MAX_SAMPLE_BYTES = 100_000
SAVE_AS_UTF8 = 'save it as UTF-8 (in Excel, as "CSV UTF-8" or .xlsx)'


class EncodingError(ValueError):
    """A file's text encoding cannot be determined. The message gives the cause and the fix."""


def best_matches(data: bytes) -> list[CharsetMatch]:
    """Return the most likely decodings of `data`: one, or several that tie with different text."""
    from charset_normalizer import from_bytes

    matches = from_bytes(data, steps=1, chunk_size=len(data), cp_isolation=ENCODINGS)
    tied = [match for match in matches if not matches[0] < match]
    # Windows-1252 is by far the most common, so it wins a tie except against similar code pages.
    western = [match for match in tied if WESTERN in match.could_be_from_charset]
    similar = [match for match in tied if SIMILAR_TO_WESTERN & set(match.could_be_from_charset)]
    return western + [match for match in similar if match not in western] if western else tied


def detect_encoding(file: BinaryIO) -> tuple[str, int]:
    """Return a seekable file's text encoding and the length of its byte-order mark."""
    head = file.read(1024)
    mark = next((mark for mark in BYTE_ORDER_MARKS if head.startswith(mark)), b"")
    if mark and mark != codecs.BOM_UTF8:
        return BYTE_ORDER_MARKS[mark], len(mark)
    file.seek(0)
    # NUL bytes suggest UTF-16 or a binary file, but some exports leave a few in ordinary text.
    is_wide = b"\0" in head and all("utf_16" in match.encoding for match in best_matches(head))
    if not (sample := head if is_wide else _non_utf8_lines(file)):
        return "utf-8", len(mark)
    if not (matches := best_matches(sample)):
        cause = ", as it holds NUL bytes" if is_wide else ""
        raise EncodingError(f"this is not a text file in a known encoding{cause}; {SAVE_AS_UTF8}")
    if len(matches) > 1:
        words = zip(str(matches[0]).split(" "), str(matches[1]).split(" "), strict=False)
        one, other = next(pair for pair in words if pair[0] != pair[1])
        raise EncodingError(
            f"it is not UTF-8, and can be read in two ways, as {one[:30]!r} or as "
            f"{other[:30]!r}; {SAVE_AS_UTF8}"
        )
    return matches[0].encoding, 0


def _non_utf8_lines(file: BinaryIO) -> bytes:
    """Sample the lines of a file that are not valid UTF-8. Raises if the file mixes encodings."""
    sample, first_utf8, first_other = bytearray(), 0, 0
    for number, line in enumerate(file, 1):
        if line.isascii():
            continue
        try:
            line.decode()
            first_utf8 = first_utf8 or number
        except UnicodeDecodeError:
            first_other = first_other or number
            if len(sample) < MAX_SAMPLE_BYTES:
                sample += line
        if first_utf8 and first_other:
            raise EncodingError(
                f"it mixes encodings: line {first_utf8} is UTF-8, and line {first_other} is not; "
                "retype the line that looks wrong in an editor, and save the file as UTF-8"
            )
    return bytes(sample)
