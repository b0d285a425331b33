"""The spatial benchmarks by name."""

from __future__ import annotations

from openvlharness.base.packaged import packaged_yaml
from openvlharness.benchmarks.spatial.benchmark import SpatialBenchmark
from openvlharness.benchmarks.spatial.entry import Entry


def benchmarks() -> dict[str, SpatialBenchmark]:
    entries = packaged_yaml(__package__, "catalogue.yaml")
    return {name: SpatialBenchmark(name, Entry(**entry)) for name, entry in entries.items()}
