"""The base class of optimizer methods."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Annotated, Any, ClassVar

from pydantic import Field

from openvlharness.base.errors import MissingExtraError, config_errors_naming
from openvlharness.base.settings import ConfigSection, FiniteFloat
from openvlharness.base.text import Json
from openvlharness.config.validation import validate_as
from openvlharness.optimizers.search import Search, SearchScope

Temperature = Annotated[FiniteFloat, Field(ge=0, le=2)]
UnitFraction = Annotated[FiniteFloat, Field(ge=0, le=1)]


class Method(ABC):
    """The base class of prompt optimization algorithms. A subclass sets `name` and implements
    `run`.

    The first line of a subclass's docstring is its description in `ovl list optimizers`.

    Args:
        settings: The user's `--method-set` values, which are validated against `Settings`.
    """

    name: ClassVar[str]
    """The method's name for `--method`."""
    required_modules: ClassVar[Mapping[str, str]] = {}
    """The optional modules that the method imports, each with the extra that installs it."""
    Settings: ClassVar[type[ConfigSection]] = ConfigSection
    """The pydantic model of the method's settings. Every field needs a default."""
    settings: Any
    """The validated settings, an instance of `Settings`."""

    def __init__(self, settings: Mapping[str, object]) -> None:
        with config_errors_naming(f"the settings of {self.name}"):
            self.settings = validate_as(self.Settings, dict(settings))
        for module, extra in self.required_modules.items():
            if find_spec(module) is None:
                raise MissingExtraError(self.name, extra)

    @property
    def changed_settings(self) -> Json:
        """The settings that differ from their defaults."""
        return dict(self.settings.model_dump(mode="json", exclude_defaults=True))

    def unsupported_reason(self, scope: SearchScope) -> str | None:
        """Why the method cannot run on this solver and data, or None if it can.

        Args:
            scope: The solver's roles, the rows and the budget.

        Returns:
            The rest of an error message that starts with the method's name.
        """
        return None

    def min_useful_budget(self, scope: SearchScope) -> int:
        """The rollouts needed to evaluate one candidate. A smaller budget gets a warning.

        Args:
            scope: The solver's roles, the rows and the budget.
        """
        return 0

    @abstractmethod
    def run(self, search: Search) -> str:
        """Search for better prompts, and pass each new best bundle to `search.adopt`.

        Args:
            search: The interface for running rollouts and calling the reflection model.

        Returns:
            A short code for why the search stopped, such as "budget".
        """
