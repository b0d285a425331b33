"""The benchmark catalogue: looking up built-in and plug-in benchmarks by name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from importlib import import_module

from openvlharness.base.errors import ConfigError
from openvlharness.base.plugins import find_plugins, starting_plugin
from openvlharness.benchmarks.benchmark import Benchmark

BENCHMARK_ENTRY_POINT_GROUP = "openvlharness.benchmarks"
# Subpackages whose `catalogue.benchmarks()` returns their benchmarks by name.
BENCHMARK_FAMILIES = ("visual", "spatial", "text")


def load_family(name: str) -> Mapping[str, Benchmark]:
    """Import one family of built-in benchmarks ("visual", "spatial" or "text"), keyed by name."""
    return import_module(f"{__package__}.{name}.catalogue").benchmarks()  # type: ignore[no-any-return]


def benchmark_names() -> Iterator[str]:
    """The names of all built-in benchmarks, then those of installed plug-ins."""
    for family in BENCHMARK_FAMILIES:
        yield from load_family(family)
    yield from sorted(find_plugins(BENCHMARK_ENTRY_POINT_GROUP).names)


def find_benchmark(name: str) -> Benchmark | None:
    """Look up a built-in or plug-in benchmark by name, or return None.

    Names are case-sensitive, since some visual and spatial benchmarks share a dataset but not its
    layout, such as `SparBench_tiny` and `sparbench`.
    """
    for family in BENCHMARK_FAMILIES:
        if found := load_family(family).get(name):
            return found
    for entry in find_plugins(BENCHMARK_ENTRY_POINT_GROUP).select(name=name):
        with starting_plugin(entry):
            if isinstance(benchmark := entry.load()(), Benchmark):
                return benchmark
        raise ConfigError(f"the plug-in {entry.value} did not return a Benchmark")
    return None
