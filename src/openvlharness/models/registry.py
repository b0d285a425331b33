"""The known models and providers, read from `registry.yaml`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from openvlharness.base.packaged import packaged_yaml
from openvlharness.base.text import Json


@dataclass(frozen=True)
class Provider:
    base: str
    family: str
    key_variable: str | None = None
    max_tokens: int | None = None


@dataclass(frozen=True)
class Registry:
    """Families and aliases map to `Profile` fields, which callers may layer more on top of."""

    families: Mapping[str, Json]
    providers: Mapping[str, Provider]
    aliases: Mapping[str, Json]

    def alias_of(self, name: str) -> str | None:
        """The alias that `name` is, or whose served name it is. Nothing is guessed by prefix."""
        served = {fields["model_id"]: alias for alias, fields in self.aliases.items()}
        return name if name in self.aliases else served.get(name)


@cache
def registry() -> Registry:
    data = packaged_yaml(__package__, "registry.yaml")
    families = data["families"]
    return Registry(
        families,
        {prefix: Provider(**fields) for prefix, fields in data["providers"].items()},
        {
            alias: {**families[fields.pop("family")], "model_id": alias, **fields}
            for alias, fields in data["aliases"].items()
        },
    )
