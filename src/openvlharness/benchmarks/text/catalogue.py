"""The text benchmarks by name."""

from __future__ import annotations

from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.text.apibank import ApiBank
from openvlharness.benchmarks.text.bfcl import BfclBenchmark
from openvlharness.benchmarks.text.code_tasks import AppsBenchmark, LiveCodeBench
from openvlharness.benchmarks.text.competition_math import MathBenchmark
from openvlharness.benchmarks.text.gpqa import GpqaBenchmark
from openvlharness.benchmarks.text.hotpotqa import HotpotQa
from openvlharness.benchmarks.text.swe import SweBench
from openvlharness.benchmarks.text.toolhop import ToolHop

TASKS = (
    *(GpqaBenchmark, HotpotQa, MathBenchmark),  # reasoning
    *(LiveCodeBench, AppsBenchmark, SweBench),  # coding
    *(BfclBenchmark, ApiBank, ToolHop),  # tool use
)


def benchmarks() -> dict[str, Benchmark]:
    return {task.name: task() for task in TASKS}
