"""The registry of optimizer methods. Each method's module is imported only when it is used."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING

from openvlharness.base.errors import ConfigError
from openvlharness.base.text import did_you_mean

if TYPE_CHECKING:
    from openvlharness.optimizers.methods.method import Method

METHODS = {
    "gepa": "Gepa",
    "mamut_gepa": "MamutGepa",
    "mipro": "Mipro",
    "mapro": "Mapro",
    "maspo": "Maspo",
    "hivemind": "HiveMind",
    "maspob": "Maspob",
    "tavo": "Tavo",
    "identity": "Identity",
}
"""Maps each method's name, which is also its module's, to the name of its class."""


def method_class(name: str) -> type[Method]:
    if name not in METHODS:
        raise ConfigError(f"there is no method '{name}'; {did_you_mean(name, METHODS)}")
    kind: type[Method] = getattr(import_module(f"{__name__}.{name}"), METHODS[name])
    return kind


def create_method(name: str, settings: Mapping[str, object] | None = None) -> Method:
    """Create a method by name. Raises `ConfigError` for a bad setting or a missing library."""
    return method_class(name)(settings or {})
