"""The spatial benchmarks, built from the entries of `catalogue.yaml`."""

from __future__ import annotations

from collections.abc import Sequence

from openvlharness.agents.types import Question
from openvlharness.base.files import load_packaged_yaml
from openvlharness.base.text import Json
from openvlharness.benchmarks.benchmark import Benchmark, BenchmarkResources
from openvlharness.benchmarks.replies import LenientFormat
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.spatial import loading
from openvlharness.benchmarks.spatial.dataset import (
    SpatialBenchmarkSettings,
    SpatialEntry,
    add_derived_cells,
)
from openvlharness.benchmarks.spatial.scorers import SPATIAL_SCORERS, RowMeanScorer


class SpatialBenchmark(Benchmark):
    """A spatial or video benchmark, defined by its entry in `catalogue.yaml`."""

    Settings = SpatialBenchmarkSettings

    def __init__(self, name: str, entry: SpatialEntry) -> None:
        self.name, self.about, self.entry = name, entry.about, entry
        self.columns, self.lazy_columns = entry.columns, (*entry.embedded, *entry.lazy_columns)

    @property
    def scorer(self) -> RowMeanScorer:
        return SPATIAL_SCORERS[self.entry.scorer](self.entry, self.settings.strict)

    @property
    def defaults(self) -> Json:
        return {"video": dict(self.entry.video)} if self.entry.video else {}

    async def rows(self, resources: BenchmarkResources) -> Sequence[Row]:
        files = loading.DatasetFiles(self.entry, resources)
        rows, self.notices = await loading.load_spatial_rows(self.entry, files)
        return rows

    async def question(self, row: Row, resources: BenchmarkResources) -> Question:
        answer_type = self.scorer.answer_type(row)
        source = loading.SpatialQuestionSource(row, self.entry, answer_type, resources)
        parts = await loading.SPATIAL_LAYOUTS[self.entry.layout](source)
        return Question(tuple(parts), row.id, format=LenientFormat(answer_type.parse))

    def normalize_row(self, row: Row, position: int) -> Row:
        return add_derived_cells(row, self.entry, position)

    def has_media(self, row: Row) -> bool:
        return True

    def gold(self, row: Row) -> str:
        return self.scorer.gold(row)

    def group(self, row: Row) -> str:
        return row.text(self.entry.grouped_by) or row.id


def benchmarks() -> dict[str, SpatialBenchmark]:
    entries = load_packaged_yaml(__package__, "catalogue.yaml")
    return {name: SpatialBenchmark(name, SpatialEntry(**entry)) for name, entry in entries.items()}
