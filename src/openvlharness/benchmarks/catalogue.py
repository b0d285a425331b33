"""The benchmark catalogue: looking up built-in and plug-in benchmarks by name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.metadata import entry_points

from openvlharness.base.errors import ConfigError
from openvlharness.benchmarks.benchmark import Benchmark

BENCHMARK_ENTRY_POINT_GROUP = "openvlharness.benchmarks"
# Each has `catalogue.benchmarks()`, which gives its entries by name.
BENCHMARK_FAMILIES = ("visual", "spatial", "text")


def load_family(name: str) -> Mapping[str, Benchmark]:
    return import_module(f"{__package__}.{name}.catalogue").benchmarks()  # type: ignore[no-any-return]


def benchmark_names() -> Iterator[str]:
    for each in BENCHMARK_FAMILIES:
        yield from load_family(each)
    yield from sorted(entry_points(group=BENCHMARK_ENTRY_POINT_GROUP).names)


def find_benchmark(name: str) -> Benchmark | None:
    """Case counts: `ERQA` and `SparBench_tiny` have namesakes in another layout."""
    for each in BENCHMARK_FAMILIES:
        if found := load_family(each).get(name):
            return found
    for entry in entry_points(group=BENCHMARK_ENTRY_POINT_GROUP, name=name):
        if isinstance(made := entry.load()(), Benchmark):
            return made
        raise ConfigError(f"the plug-in {entry.value} did not make a benchmark")
    return None
