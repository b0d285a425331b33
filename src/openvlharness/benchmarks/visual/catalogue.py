"""The visual benchmarks by name."""

from __future__ import annotations

from openvlharness.base.packaged import packaged_yaml
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.visual.benchmark import VisualBenchmark
from openvlharness.benchmarks.visual.entry import Entry


def benchmarks() -> dict[str, Benchmark]:
    entries = packaged_yaml(__package__, "catalogue.yaml")
    return {name: VisualBenchmark(name, Entry(**entry)) for name, entry in entries.items()}
