"""A benchmark: rows, a way to ask each, and a scorer."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from openvlharness.agents.question import Question
from openvlharness.base.text import Json
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.scoring import Scorer
from openvlharness.benchmarks.tables.cells import list_cell
from openvlharness.config.section import Section
from openvlharness.config.validation import validated

MEDIA_COLUMNS = ("image_path", "image", "video")


class Benchmark(ABC):
    """Making one reads and downloads nothing.

    `columns` are the breakdowns. `heavy` are the columns that are too large to hold or store.
    `split` is the one that is evaluated, if not all rows are. `published` has a paper's scores by
    preset name and then by "base" or "harness". `identity` is whatever changes its questions
    besides its rows and settings. `notices` are for the user, once `rows` has run.
    """

    name: str
    about: str = ""
    columns: Sequence[str] = ()
    heavy: Collection[str] = ("image",)
    split: str | None = None
    identity: str = ""
    notices: Sequence[str] = ()
    published: Mapping[str, Mapping[str, float]] = {}

    Settings: ClassVar[type[Section]] = Section

    @cached_property
    def settings(self) -> Any:
        """An instance of `Settings`. They are part of a run's identity."""
        return self.Settings()

    def configured(self, values: Mapping[str, object]) -> Self:
        """A copy with those of `values` that are settings of this benchmark."""
        mine = {key: value for key, value in values.items() if key in self.Settings.model_fields}
        other = copy.copy(self)
        other.settings = validated(self.Settings, self.settings.model_dump() | mine)
        return other

    @property
    @abstractmethod
    def scorer(self) -> Scorer | None:
        """None if there are no gold answers, so that a run only predicts."""

    @abstractmethod
    async def rows(self, resources: Resources) -> Sequence[Row]:
        """All of them in order, with distinct ids. Downloads what is missing."""

    @abstractmethod
    async def question(self, row: Row, resources: Resources) -> Question:
        """Raises `InputError` if the row is damaged, which fails that row alone."""

    @property
    def defaults(self) -> Json:
        """Configuration that goes under the user's own: web tools, a team, a frame rate."""
        return {}

    def check(self, resources: Resources) -> None:  # noqa: B027
        """Raise `ConfigError` before anything is spent if the rows cannot be asked here."""

    def adopt(self, row: Row, position: int) -> Row:
        """A row of a predictions file as `rows` would give it: with its id, at the least."""
        return row

    def asked(self, row: Row) -> Row:
        """The part of the row that its question is made of. Other edits leave an answer valid."""
        return row

    def input_files(self, row: Row) -> Sequence[Path] | None:
        """The files that the row's question is read from. It may block.

        None if only `question` can tell: those of its pictures and videos are then recorded.
        """
        return None

    def has_urls(self, row: Row) -> bool:
        """Whether the row's media come from URLs, which resuming then checks. It may block."""
        return False

    def gold(self, row: Row) -> str:
        """The right answer, for people to read."""
        return row.text("answer")

    def labels(self, row: Row) -> Mapping[str, str]:
        """The row's value for each breakdown. `--category` matches any of them."""
        return {column: value for column in self.columns if (value := row.text(column))}

    def has_media(self, row: Row) -> bool:
        return any(c in row.heavy or list_cell(row.cells.get(c)) for c in MEDIA_COLUMNS)

    def group(self, row: Row) -> str:
        """Rows of one group are sampled together, or not at all."""
        return row.id

    def splits(self, rows: Sequence[Row]) -> Mapping[str, Sequence[str]]:
        """The fixed ids of "train", "validation" and "test", if it has them."""
        return {}
