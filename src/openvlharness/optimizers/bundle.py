"""The only thing that an optimizer may change: a prompt for each role."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from openvlharness.base.json_text import json_hash
from openvlharness.base.text import Json


@dataclass(frozen=True)
class Bundle:
    """Demonstrations are part of a prompt's text, so equal prompts are always equal bundles."""

    roles: Mapping[str, str]

    @classmethod
    def from_json(cls, stored: Json) -> Bundle:
        return cls(dict(stored["roles"]))

    def __getitem__(self, role: str) -> str:
        return self.roles[role]

    def __or__(self, prompts: Mapping[str, str]) -> Bundle:
        return Bundle({**self.roles, **prompts})

    @cached_property
    def sha256(self) -> str:
        return json_hash(self._content)

    def as_json(self) -> Json:
        return {**self._content, "bundle_sha256": self.sha256}

    def can_replace(self, seed: Bundle) -> bool:
        return self.roles.keys() == seed.roles.keys() and all(map(str.strip, self.roles.values()))

    @property
    def _content(self) -> Json:
        return {"roles": dict(self.roles), "demos": [], "metadata": {}}
