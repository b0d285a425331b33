"""Turn any multimodal model into a visual reasoner that works from evidence.

What is exported here is the public interface. Each name is imported on first use, so that the
command line starts quickly.
"""

import sys

# `python -m` puts the current folder first on the import path, where its files would replace the
# libraries. This comes before any other import, `__future__` included.
if (
    sys.argv[:1] == ["-m"]
    and not sys.flags.safe_path
    and sys.orig_argv[-len(sys.argv)].removeprefix("-m").partition(".")[0] == __name__
):
    del sys.path[0]

from importlib import import_module
from typing import TYPE_CHECKING, Any

from openvlharness.base.version import __version__ as __version__

if TYPE_CHECKING:
    from openvlharness.agents.types import Answer as Answer
    from openvlharness.agents.types import Question as Question
    from openvlharness.api.reasoner import Reasoner as Reasoner
    from openvlharness.base.errors import InputError as InputError
    from openvlharness.base.errors import OvlError as OvlError
    from openvlharness.base.errors import ToolError as ToolError
    from openvlharness.benchmarks.benchmark import Attempt as Attempt
    from openvlharness.benchmarks.benchmark import Benchmark as Benchmark
    from openvlharness.benchmarks.benchmark import Grade as Grade
    from openvlharness.benchmarks.benchmark import Scorer as Scorer
    from openvlharness.benchmarks.rows import Row as Row
    from openvlharness.bootstrap import build_agent as build_agent
    from openvlharness.bootstrap import load_agent_config as load_agent_config
    from openvlharness.context import Context as Context
    from openvlharness.evaluation.run import evaluate as evaluate
    from openvlharness.evaluation.summary import Summary as Summary
    from openvlharness.media.detections import Detections as Detections
    from openvlharness.media.detections import Transcript as Transcript
    from openvlharness.media.image import Image as Image
    from openvlharness.runtime import Runtime as Runtime
    from openvlharness.tools.base import Arguments as Arguments
    from openvlharness.tools.base import Capability as Capability
    from openvlharness.tools.base import Evidence as Evidence
    from openvlharness.tools.base import ImageHandle as ImageHandle
    from openvlharness.trajectory.events import Trajectory as Trajectory

_HOMES = {
    "Answer": "agents.types",
    "Arguments": "tools.base",
    "Attempt": "benchmarks.benchmark",
    "Benchmark": "benchmarks.benchmark",
    "Capability": "tools.base",
    "Context": "context",
    "Detections": "media.detections",
    "Evidence": "tools.base",
    "Grade": "benchmarks.benchmark",
    "Image": "media.image",
    "ImageHandle": "tools.base",
    "InputError": "base.errors",
    "OvlError": "base.errors",
    "Question": "agents.types",
    "Reasoner": "api.reasoner",
    "Row": "benchmarks.rows",
    "Runtime": "runtime",
    "Scorer": "benchmarks.benchmark",
    "Summary": "evaluation.summary",
    "ToolError": "base.errors",
    "Trajectory": "trajectory.events",
    "Transcript": "media.detections",
    "build_agent": "bootstrap",
    "evaluate": "evaluation.run",
    "load_agent_config": "bootstrap",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
