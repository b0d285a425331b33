# The public interface. Type checkers read this stub, and `__init__.py` imports each name from it
# on first use. The loader accepts only relative imports.

from .agents.types import Answer as Answer
from .agents.types import Question as Question
from .api.chat import Chat as Chat
from .api.extracted_row import ExtractedRow as ExtractedRow
from .api.reasoner import Reasoner as Reasoner
from .base.errors import InputError as InputError
from .base.errors import OvlError as OvlError
from .base.errors import ToolError as ToolError
from .benchmarks.benchmark import Attempt as Attempt
from .benchmarks.benchmark import Benchmark as Benchmark
from .benchmarks.benchmark import Grade as Grade
from .benchmarks.benchmark import Scorer as Scorer
from .benchmarks.rows import Row as Row
from .bootstrap import build_agent as build_agent
from .bootstrap import load_agent_config as load_agent_config
from .context import Context as Context
from .evaluation.run import evaluate as evaluate
from .evaluation.summary import Summary as Summary
from .media.detections import Detections as Detections
from .media.detections import Transcript as Transcript
from .media.image import Image as Image
from .runtime import Runtime as Runtime
from .tools.base import Arguments as Arguments
from .tools.base import Capability as Capability
from .tools.base import Evidence as Evidence
from .tools.base import ImageHandle as ImageHandle
from .trajectory.events import Trajectory as Trajectory
from .trajectory.sources import Source as Source

__version__: str
