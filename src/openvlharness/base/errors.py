"""The package's exception types, and the size limits on input. Each error message is one line:
the cause, then the fix.
"""

from __future__ import annotations

import sys
from typing import Literal


class OvlError(Exception):
    """A failure with a known cause, as opposed to a bug."""


class InputError(OvlError, ValueError):
    """The caller's mistake: a wrong argument, file or setting."""


class MediaError(InputError, OSError):
    """A picture or document that cannot be read."""


class ConfigError(InputError):
    """A configuration that is invalid, or that asks for something that cannot run here."""


class MissingExtraError(ConfigError):
    """An optional dependency is not installed."""

    def __init__(self, what: str, extra: str) -> None:
        from importlib.metadata import distributions

        # By name, pip adds the extra to the copy that is installed, wherever that came from.
        is_installed = any(True for _ in distributions(name="openvlharness"))
        package, where = ("openvlharness", "") if is_installed else (".", " in its checkout")
        python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
        super().__init__(
            f"{what} needs the '{extra}' extra: "
            f'run {python} -m pip install "{package}[{extra}]"{where}'
        )


class UnavailableError(OvlError):
    """Infrastructure failed: a server, a key, a download. Other requests would fail as well."""


RejectionReason = Literal["too_long", "too_many_images", "tools_refused", "refused", "invalid"]


class RejectedError(OvlError):
    """This request was turned down, and another may pass. `limit` is the cap it ran into."""

    def __init__(
        self, message: str, reason: RejectionReason = "invalid", limit: int | None = None
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.limit = limit


class ToolError(OvlError):
    """A tool call failed in a way that the model can act on. `code` goes into the record."""

    def __init__(self, message: str, code: str = "tool_execution_error", **details: object) -> None:
        super().__init__(message)
        self.code = code
        self.details = details


MEGABYTE = 1024 * 1024

MAX_FILE_BYTES = 256 * MEGABYTE
MAX_PIXELS = 210_000_000  # a 200-megapixel phone photo passes
MAX_IMAGES = 2_000  # pictures and pages in one question
MAX_TEXT_CHARACTERS = 10_000_000  # of one question: a window of two million tokens passes
MAX_DOWNLOAD_BYTES = 64 * MEGABYTE
DOWNLOAD_TIMEOUT_SECONDS = 30.0
MAX_VIDEO_BYTES = 64 * 1024 * MEGABYTE  # on disk, where it stays
MAX_VIDEO_FRAMES = 3_000_000  # a day at 30 a second passes
MAX_VIDEO_PIXELS = 68_000_000  # 8K by 8K passes
MAX_VIDEO_DOWNLOAD_BYTES = 512 * MEGABYTE  # held in memory
VIDEO_DOWNLOAD_TIMEOUT_SECONDS = 300.0
MAX_REPLY_BYTES = 64 * MEGABYTE
MAX_SETTINGS_BYTES = 1 * MEGABYTE  # a configuration or schema file
MAX_SETTINGS_VALUES = 50_000  # after YAML aliases are expanded
MAX_NESTING_DEPTH = 32

PIXEL_CACHE_BYTES = 512 * MEGABYTE
