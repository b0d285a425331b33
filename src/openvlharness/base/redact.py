"""Redaction: removing secrets, and local paths and hosts, from what is stored or shown."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import PureWindowsPath
from typing import Any
from urllib.parse import quote

REDACTED = "<REDACTED>"
PLACEHOLDER_KEYS = (None, "", "empty", "EMPTY", "none")
MIN_SECRET_CHARS = 6  # a shorter key, such as `x`, is a placeholder and would match any text
SECRET_NAME = re.compile(
    r"api_?key|access_key|secret|passw(or)?d|passphrase"
    r"|(^|_)(key|token|auth|authorization|pwd|cookie|credentials?)$"
)
# A password may hold / ? and #, but a host's port is no password.
URL_USER = re.compile(r"(?<=\w://)(?:[^/?#\s]+|[^/?#\s:\[]+:(?!\d+\b)[^@\s]+)@")
SIGNATURE = re.compile(r"(?i)(^|-)sig(nature)?$")  # the parameter that makes a signed link work
HEADER_LINE = re.compile(r"([\w-]+): .+")
URL_PARAMETER = re.compile(r"(?<=[?&])([\w.-]+)=[^&#\s'\"]+")
ADDRESS = re.compile(
    r"https?://[^\s/'\"]+|\bhost [\w.-]+:\d+|\(?'?\b\d{1,3}(?:\.\d{1,3}){3}\b(?::\d+|', \d+\))?"
)
FOLDERS = re.compile(r"(?<![\w.>/:~-])(?:~?/|[A-Za-z]:\\)(?:[^/\\\n:;,'\"()]+[/\\])+")
ABSOLUTE_PATH = re.compile(r"~?/|[A-Za-z]:\\")


def is_secret_name(name: object) -> bool:
    """Whether a setting is named like a secret: `api_key`, `X-API-Key`, `accessToken`."""
    return bool(SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", str(name)).lower()))


def redact_settings(value: Any) -> Any:
    """A copy of nested settings without the secrets, whether in a setting or inside a URL."""
    if isinstance(value, Mapping):
        return {
            name: REDACTED
            if is_secret_name(name) and item not in PLACEHOLDER_KEYS
            else redact_settings(item)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_redact_header(item) for item in value]
    return redact_text(value) if isinstance(value, str) else value


def _redact_header(item: Any) -> Any:
    """An item of a list, which may be a header written as a line or as a pair."""
    if isinstance(item, str) and (line := HEADER_LINE.fullmatch(item)) and is_secret_name(line[1]):
        return f"{line[1]}: {REDACTED}"
    if isinstance(item, list | tuple) and len(item) == 2 and is_secret_name(item[0]):
        return [item[0], REDACTED]
    return redact_settings(item)


def redact_text(text: str, secrets: Iterable[str] = ()) -> str:
    """`text` without the given secrets, or the passwords and keys inside any URL."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_CHARS:
            text = text.replace(secret, REDACTED).replace(quote(secret, safe=""), REDACTED)
    if "://" not in text:
        return text
    return URL_PARAMETER.sub(
        lambda match: (
            f"{match[1]}={REDACTED}"
            if is_secret_name(match[1]) or SIGNATURE.search(match[1])
            else match[0]
        ),
        URL_USER.sub(f"{REDACTED}@", text),
    )


def redact_url(url: str) -> str:
    """A URL for a message. All of its query goes, since a signed link's has no usual names."""
    scheme, separator, rest = url.partition("://")
    # A password may hold any character, but an @ in the path is no password.
    rest = re.sub(r"^(?:[^/?#]*|[^/?#]*:(?!\d+[/?#])[^@]*)@", "", rest)
    return re.split(r"[?#]", scheme + separator + rest)[0]


def redact_paths(value: Any) -> Any:
    """A copy of nested settings with each absolute path cut down to its last part."""
    if isinstance(value, Mapping):
        return {name: redact_paths(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_paths(item) for item in value]
    if isinstance(value, str) and ABSOLUTE_PATH.match(value):
        return PureWindowsPath(value).name  # which takes both kinds of slash
    return value


def redact_locations(text: str) -> str:
    """A message without its hosts and folders, for files that get shared."""
    return FOLDERS.sub("", ADDRESS.sub("<server>", text))
