"""The methods by name. Each is imported only when it is used."""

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


def method_class(name: str) -> type[Method]:
    if name not in METHODS:
        raise ConfigError(f"there is no method '{name}'; {did_you_mean(name, METHODS)}")
    kind: type[Method] = getattr(import_module(f"{__name__}.{name}"), METHODS[name])
    return kind


def create_method(name: str, settings: Mapping[str, object] | None = None) -> Method:
    """Raises `ConfigError` if a setting is wrong, or if a library that it needs is missing."""
    return method_class(name)(settings or {})
