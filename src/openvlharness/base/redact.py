"""Redaction of secrets, local paths and host names from stored or displayed text."""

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
# A password may hold / ? and #, but a port number is not a password.
URL_USER = re.compile(r"(?<=\w://)(?:[^/?#\s]+|[^/?#\s:\[]+:(?!\d+\b)[^@\s]+)@")
SIGNATURE_PARAMETER = re.compile(r"(?i)(^|-)sig(nature)?$")  # of a signed URL
HEADER_LINE = re.compile(r"([\w-]+): .+")
URL_PARAMETER = re.compile(r"(?<=[?&])([\w.-]+)=[^&#\s'\"]+")
SERVER_ADDRESS = re.compile(
    r"https?://[^\s/'\"]+|\bhost [\w.-]+:\d+|\(?'?\b\d{1,3}(?:\.\d{1,3}){3}\b(?::\d+|', \d+\))?"
)
DIRECTORY_PREFIX = re.compile(r"(?<![\w.>/:~-])(?:~?/|[A-Za-z]:\\)(?:[^/\\\n:;,'\"()]+[/\\])+")
ABSOLUTE_PATH = re.compile(r"~?/|[A-Za-z]:\\")


def is_secret_name(name: object) -> bool:
    """Whether a setting is named like a secret: `api_key`, `X-API-Key`, `accessToken`."""
    return bool(SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", str(name)).lower()))


def redact_settings(value: Any) -> Any:
    """Return a copy of nested settings with secrets redacted, including those inside URLs."""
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
    """Redact a list item, which may be an HTTP header as a "Name: value" line or a pair."""
    if isinstance(item, str) and (line := HEADER_LINE.fullmatch(item)) and is_secret_name(line[1]):
        return f"{line[1]}: {REDACTED}"
    if isinstance(item, list | tuple) and len(item) == 2 and is_secret_name(item[0]):
        return [item[0], REDACTED]
    return redact_settings(item)


def redact_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Redact the given secrets from `text`, and the passwords and keys inside any URL in it."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_CHARS:
            text = text.replace(secret, REDACTED).replace(quote(secret, safe=""), REDACTED)
    if "://" not in text:
        return text
    return URL_PARAMETER.sub(_redact_parameter, URL_USER.sub(f"{REDACTED}@", text))


def _redact_parameter(match: re.Match[str]) -> str:
    is_secret = is_secret_name(match[1]) or SIGNATURE_PARAMETER.search(match[1])
    return f"{match[1]}={REDACTED}" if is_secret else match[0]


def redact_url(url: str) -> str:
    """Strip a URL's credentials and its whole query, where signed URLs keep their secrets."""
    scheme, separator, rest = url.partition("://")
    # A password may hold any character, but an @ in the path is not part of one.
    rest = re.sub(r"^(?:[^/?#]*|[^/?#]*:(?!\d+[/?#])[^@]*)@", "", rest)
    return re.split(r"[?#]", scheme + separator + rest)[0]


def redact_paths(value: Any) -> Any:
    """Return a copy of nested settings with each absolute path reduced to its base name."""
    if isinstance(value, Mapping):
        return {name: redact_paths(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_paths(item) for item in value]
    if isinstance(value, str) and ABSOLUTE_PATH.match(value):
        return PureWindowsPath(value).name  # accepts both kinds of slash
    return value


def redact_locations(text: str) -> str:
    """Remove host names and directories from a message, for files that users share."""
    return DIRECTORY_PREFIX.sub("", SERVER_ADDRESS.sub("<server>", text))
