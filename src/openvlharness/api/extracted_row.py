"""The result of extracting fields from one file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from openvlharness.trajectory.sources import DerivedAnswer

MAX_LISTED_DOUBTS = 8


@dataclass(frozen=True)
class ExtractedRow:
    """The fields that were extracted from one file."""

    file: str
    """The file's path: within the folder if one folder was given, and else as it was named."""
    values: dict[str, Any]
    """Each field's value, or None. A date is a `datetime.date`, and money a `Decimal`."""
    fields: Mapping[str, DerivedAnswer] = field(default_factory=dict, repr=False)
    """Each value's printed `text`, `basis`, `sources` and `explanation`, by its path, such as
    `total` or `items.0.price`."""
    doubts: Mapping[str, str] = field(default_factory=dict)
    """Why a value needs a look, by its path. The key "" is for the file as a whole."""
    error: str | None = None
    """Why the file gave no values, if it could not be read or the model failed."""

    @property
    def check(self) -> str:
        """The error and the doubts as one line. It is empty unless a value needs a look."""
        notes = [f"{path}: {why}" if path else why for path, why in self.doubts.items()]
        if len(notes) > MAX_LISTED_DOUBTS:
            notes[MAX_LISTED_DOUBTS:] = [f"and {len(notes) - MAX_LISTED_DOUBTS} more"]
        return self.error or "; ".join(notes)
