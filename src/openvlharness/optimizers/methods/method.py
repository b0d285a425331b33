"""What every method is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Annotated, Any, ClassVar

from pydantic import Field

from openvlharness.base.errors import ConfigError, MissingExtraError
from openvlharness.base.settings import ConfigSection, FiniteFloat
from openvlharness.base.text import Json
from openvlharness.config.validation import validate_as
from openvlharness.optimizers.search import Search, SearchScope

Temperature = Annotated[FiniteFloat, Field(ge=0, le=2)]
UnitFraction = Annotated[FiniteFloat, Field(ge=0, le=1)]


class Method(ABC):
    """Its docstring's first line is what `ovl list optimizers` says of it.

    `needs` maps the modules that it imports to the extras that install them.
    """

    name: ClassVar[str]
    required_modules: ClassVar[Mapping[str, str]] = {}
    Settings: ClassVar[type[ConfigSection]] = ConfigSection
    settings: Any

    def __init__(self, settings: Mapping[str, object]) -> None:
        try:
            self.settings = validate_as(self.Settings, dict(settings))
        except ConfigError as error:
            raise ConfigError(f"the settings of {self.name}: {error}") from None
        for module, extra in self.required_modules.items():
            if find_spec(module) is None:
                raise MissingExtraError(self.name, extra)

    @property
    def changed_settings(self) -> Json:
        return dict(self.settings.model_dump(mode="json", exclude_defaults=True))

    def unsupported_reason(self, scope: SearchScope) -> str | None:
        """Why it cannot work here, as the rest of a sentence that starts with its name."""
        return None

    def min_useful_budget(self, scope: SearchScope) -> int:
        """The rollouts that it takes to judge one candidate in full."""
        return 0

    @abstractmethod
    def run(self, search: Search) -> str:
        """Hand each better bundle to `search.adopt`, and return why the search stopped."""
