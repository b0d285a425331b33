"""The package's exception types and input size limits.

Every error message is one line that gives the cause and then the fix.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

MEGABYTE = 1024 * 1024

MAX_FILE_BYTES = 256 * MEGABYTE
MAX_PIXELS = 210_000_000  # enough for a 200-megapixel phone photo
MAX_IMAGES = 2_000  # images and pages in one question
MAX_TEXT_CHARACTERS = 10_000_000  # in one question; enough for a 2M-token context window
MAX_DOWNLOAD_BYTES = 64 * MEGABYTE
DOWNLOAD_TIMEOUT_SECONDS = 30.0
MAX_VIDEO_BYTES = 64 * 1024 * MEGABYTE  # a local file is never read into memory
MAX_VIDEO_FRAMES = 3_000_000  # enough for 24 hours at 30 fps
MAX_VIDEO_PIXELS = 68_000_000  # per frame; enough for 8K by 8K
MAX_VIDEO_DOWNLOAD_BYTES = 512 * MEGABYTE  # a download is held in memory
VIDEO_DOWNLOAD_TIMEOUT_SECONDS = 300.0
MAX_REPLY_BYTES = 64 * MEGABYTE
MAX_SETTINGS_BYTES = 1 * MEGABYTE  # a configuration or schema file
MAX_SETTINGS_VALUES = 50_000  # after YAML aliases are expanded
MAX_NESTING_DEPTH = 32

PIXEL_CACHE_BYTES = 512 * MEGABYTE


class OvlError(Exception):
    """Base class of the package's errors: a failure with a known cause, as opposed to a bug."""


class InputError(OvlError, ValueError):
    """The caller gave an invalid argument, file or setting."""


class MediaError(InputError, OSError):
    """An image, document or video cannot be read."""


class ConfigError(InputError):
    """The configuration is invalid, or asks for something that cannot run on this machine."""


@contextmanager
def config_errors_naming(source: object) -> Iterator[None]:
    """Context manager that puts `source`, if it is not empty, before a `ConfigError`'s message."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}" if source else str(error)) from None


def is_opencv_installed() -> bool:
    try:
        return importlib.util.find_spec("cv2") is not None
    except ValueError:  # another thread is importing it, and it is replacing its own module
        return True


class MissingExtraError(ConfigError):
    """An optional dependency is not installed."""

    def __init__(self, feature: str, extra: str) -> None:
        from importlib.metadata import distributions

        # Given the package name, pip adds the extra to the installed copy, whatever its origin.
        is_installed = any(True for _ in distributions(name="openvlharness"))
        package, location = ("openvlharness", "") if is_installed else (".", " in its checkout")
        python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
        super().__init__(
            f"{feature} needs the '{extra}' extra: "
            f'run {python} -m pip install "{package}[{extra}]"{location}'
        )


class UnavailableError(OvlError):
    """A server, API key or download failed, so other requests would fail too."""


RejectionReason = Literal[
    "too_long", "too_many_images", "tools_refused", "role_order", "refused", "invalid"
]


class RejectedError(OvlError):
    """The server rejected this particular request; a different request may succeed.

    Args:
        message: The error message.
        reason: The category of the rejection.
        limit: The server's limit that the request exceeded, if the server reported one.
    """

    def __init__(
        self, message: str, reason: RejectionReason = "invalid", limit: int | None = None
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.limit = limit


class ToolError(OvlError):
    """A tool call failed in a way that the model can correct. Raise it from a tool.

    Args:
        message: The text that the model receives as the tool's result.
        code: A machine-readable error code, recorded in the trajectory.
        **details: Extra JSON data, recorded with the code.
    """

    def __init__(self, message: str, code: str = "tool_execution_error", **details: object) -> None:
        super().__init__(message)
        self.code = code
        self.details = details
