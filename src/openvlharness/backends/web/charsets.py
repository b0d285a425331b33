"""A downloaded page's bytes as text, although what it and its server declare may be wrong."""

from __future__ import annotations

import codecs
import re

from openvlharness.base.encoding import BYTE_ORDER_MARKS, WESTERN, best_matches

DECLARED = re.compile(rb"""<(?:meta|\?xml)[^>]+(?:charset|encoding)\s*=\s*["']?([\w-]+)""", re.I)
# Pages that name these are written in the wider sets, which is how browsers read them.
WIDER = {
    "ascii": WESTERN,
    "iso8859-1": WESTERN,
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "shift_jis": "cp932",
    "euc_kr": "cp949",
}
UTF8_DAMAGE = 0.2  # of the characters beyond ASCII; other encodings, read as UTF-8, lose most


def decoded(body: bytes, server_says: str | None) -> str:
    """By its byte order mark, as UTF-8 if it is that, by what is declared, or else as detected."""
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if body.startswith(mark):
            return body[len(mark) :].decode(encoding, "replace")
    text = body.decode("utf-8", "replace")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    if text.count("\ufffd") < UTF8_DAMAGE * beyond_ascii:
        return text
    in_page = DECLARED.search(body[:4096])
    names = filter(None, (server_says, in_page and in_page[1].decode()))
    if declared := list(filter(None, map(_legacy, names))):
        # Western is many a server's default, whatever the page is written in.
        return body.decode(min(declared, key=lambda name: name == WESTERN), "replace")
    sample = b"".join(line for line in body.splitlines(keepends=True) if not line.isascii())
    matches = best_matches(sample) if sample else []
    return body.decode(matches[0].encoding if matches else WESTERN, "replace")


def _legacy(name: str) -> str | None:
    """None for UTF-8, which was tried, and for those such as UTF-16 that markup cannot be in."""
    try:
        encoding = codecs.lookup(name).name
        readable = b"<p>a+b".decode(encoding, "replace") == "<p>a+b"
    except (LookupError, ValueError):
        return None
    return WIDER.get(encoding, encoding) if readable and not encoding.startswith("utf") else None
