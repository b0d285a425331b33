"""Finding and starting the plug-ins that installed packages offer as entry points."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from openvlharness.base.errors import ConfigError, OvlError
from openvlharness.base.text import one_line

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint, EntryPoints


def find_plugins(group: str) -> EntryPoints:
    from importlib.metadata import entry_points  # slow to import, and most runs name no plug-in

    return entry_points(group=group)


@contextmanager
def starting_plugin(entry: EntryPoint) -> Iterator[None]:
    """Turn whatever a plug-in raises while it is imported or built into a `ConfigError`."""
    try:
        yield
    except OvlError:
        raise
    except Exception as error:
        cause = one_line(f"{type(error).__name__}: {error}", 200)
        message = f"the plug-in '{entry.name}' ({entry.value}) cannot start: {cause}"
        raise ConfigError(message) from error
