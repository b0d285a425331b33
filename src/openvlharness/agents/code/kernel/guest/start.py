"""Installing the API in a kernel's namespace, and reporting and freeing its variables."""

from __future__ import annotations

import builtins
import gc
import importlib
import io
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image

from .drawing import Draw, Graph
from .frames import (
    FrameImage,
    Frames,
    HostClient,
    Mask,
    PerFrameResult,
    VisualFeedback,
    format_indices,
)
from .functions import AnswerSlot, ImageDisplay, Time, Vlm, make_tool_function
from .geometry import Geometry, Reconstruct, Reconstruction
from .sam3 import SAM3, PerFrameMask

_SIZE_SAMPLE_ITEMS = 16
_COLLECTIONS = (list, tuple, set, frozenset, dict)
PRELOADED_MODULES = {
    "np": "numpy",
    **{name: name for name in ("math", "collections", "itertools", "functools", "matplotlib")},
    "plt": "matplotlib.pyplot",
    "scipy": "scipy",
    **{name: f"scipy.{name}" for name in ("ndimage", "spatial", "signal", "optimize")},
}
MAX_REPORTED_VARIABLES = 100
MAX_STDERR_CHARS = 4000


def is_hidden_variable(name: object, value: object) -> bool:
    private = not isinstance(name, str) or name.startswith("_")
    return private or callable(value) or isinstance(value, ModuleType)


def summarize_variable(value: object) -> str:
    details = _variable_details(value)
    if (size := estimate_megabytes(value)) >= 1:
        details.append(f"{size:,.1f} MB")
    return ", ".join([type(value).__name__, *details])[:300]


def estimate_megabytes(value: object, depth: int = 3) -> float:
    """Estimate a value's memory use. A collection's is extrapolated from its first items."""
    if isinstance(value, np.ndarray):
        return value.nbytes / 2**20
    if isinstance(value, Image.Image) and not isinstance(value, FrameImage):
        return value.width * value.height * len(value.getbands()) / 2**20
    if isinstance(value, _COLLECTIONS) and value and depth:
        members = value.values() if isinstance(value, dict) else value
        items = list(islice(members, _SIZE_SAMPLE_ITEMS))
        mean = sum(estimate_megabytes(item, depth - 1) for item in items) / len(items)
        return sys.getsizeof(value) / 2**20 + len(value) * mean
    return sys.getsizeof(value) / 2**20


def _variable_details(value: object) -> list[str]:
    match value:
        case np.ndarray():
            return [f"shape={value.shape}", f"dtype={value.dtype}"]
        case FrameImage():
            return [f"size={value.size}", f"frame_index={value.frame_index}"]
        case Image.Image():
            return [f"size={value.size}", f"mode={value.mode}"]
        case Frames():
            return [f"len={len(value)}", f"frame_indices={format_indices(value.frame_indices)}"]
        case PerFrameResult():
            labels = [f"labels={value.labels[:8]}"] if hasattr(value, "labels") else []
            return [f"frame_indices={format_indices(value.frame_indices)}", *labels]
        case dict():
            return [f"len={len(value)}", f"keys={[str(key)[:30] for key in islice(value, 5)]}"]
        case list() | tuple() | set() | frozenset() | str() | bytes() | bytearray():
            return [f"len={len(value)}"]
    return []


def preload() -> None:
    """Import the modules that cells start with, once, in the fork server.

    Matplotlib gets a temporary configuration directory, so that it reads none of the user's
    settings.
    """
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MPLCONFIGDIR=folder, MPL_IGNORE_SYSTEM_FONTS="1")
        for name in (*PRELOADED_MODULES.values(), "matplotlib.backends.backend_agg"):
            with suppress(ImportError):
                importlib.import_module(name)
        del os.environ["MPLCONFIGDIR"]


class Metadata(dict[str, Any]):
    """The kernel's `Metadata` variable: a dict whose keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"Metadata has no {name}, only {', '.join(self)}")
        return self[name]


class _TruncatingBuffer(io.StringIO):
    """A text buffer that keeps only the first `MAX_STDERR_CHARS` characters written to it."""

    def write(self, text: str) -> int:
        super().write(text[: max(0, MAX_STDERR_CHARS - self.tell())])
        return len(text)

    def close(self) -> None:
        pass


class KernelNamespace:
    """The sandbox extension that installs the API and reports on each cell's variables.

    The API's names are builtins, so a cell that shadows one does not destroy it.
    """

    def __init__(
        self, namespace: dict[str, Any], calls: Mapping[str, Callable[..., Any]], display: Any
    ) -> None:
        self._namespace = namespace
        self._host = HostClient(calls)
        self._display = ImageDisplay(self._host, display.render)
        self._answer_slot = AnswerSlot()
        self._stderr = _TruncatingBuffer()
        self._version = -1
        self._reserved: list[str] = []
        self._headroom = 0
        self._summaries: dict[str, str] = {}
        self._before: dict[str, int] = {}
        display.emit = self._display.send
        namespace |= {k: sys.modules[v] for k, v in PRELOADED_MODULES.items() if v in sys.modules}

    def begin(self) -> None:
        self._answer_slot.submitted = None
        self._display.dropped = 0
        sys.stderr = self._stderr = _TruncatingBuffer()
        self._display.images_left, dropped, setup = self._host.call("begin", self._version)
        for name in dropped:
            self._namespace.pop(name, None)
            self._summaries.pop(name, None)
        if setup is not None:
            self._install_api(setup)
        self._before = {name: id(value) for name, value in self._namespace.items()}

    def end(self) -> dict[str, Any]:
        for name in self._reserved:
            if self._namespace.pop(name, api := getattr(builtins, name, None)) is not api:
                print(f"[{name} belongs to the API and was restored: use another name.]")
        self._free_memory()
        return {
            "stderr": self._stderr.getvalue(),
            "variables": self._changed_variables()[:MAX_REPORTED_VARIABLES],
            "answer": self._answer_slot.submitted,
            "not_shown": self._display.dropped,
        }

    def _install_api(self, setup: Mapping[str, Any]) -> None:
        """Add the tools, inputs and functions that the host's `setup` names to the builtins."""
        host = self._host
        known = {"Reconstruct": Reconstruct(host), "SAM3": SAM3(host), "Time": Time(host)}
        known |= {kind.__name__: kind for kind in (Geometry, Mask, Draw, Graph)}
        offered = {name: known[name] for name in setup["tools"]}
        offered |= {spec["name"]: make_tool_function(host, spec) for spec in setup["others"]}
        kinds = (FrameImage, PerFrameMask, Reconstruction, VisualFeedback)
        offered |= {kind.__name__: kind for kind in kinds}
        tools = sys.modules["tools"] = ModuleType("tools")
        vars(tools).update(offered)
        names = {
            **offered,
            "tools": tools,
            "show": self._display.show,
            "ReturnAnswer": self._answer_slot.ReturnAnswer,
            "vlm": Vlm(host),
            "Metadata": Metadata(setup["metadata"]),
        }
        for name, (group, indices, sizes) in setup["inputs"].items():
            sampled = range(indices) if isinstance(indices, int) else indices
            names[name] = Frames(host, group, sampled, sizes)
        vars(builtins).update({name: names[name] for name in setup["bare"]})
        self._reserved, self._headroom = setup["reserved"], setup["headroom"]
        self._version = setup["version"]

    def _changed_variables(self) -> list[tuple[str, str, float, bool]]:
        before, self._summaries, changed = self._summaries, {}, []
        for name, value in list(self._namespace.items()):
            if is_hidden_variable(name, value):
                continue
            try:
                text, size = summarize_variable(value), estimate_megabytes(value)
            except Exception:  # a class of the cell's own
                text, size = type(value).__name__, 0.0
            self._summaries[name] = text
            if before.get(name) != text:
                changed.append((name[:200], text, size, name not in before))
        return changed

    def _free_memory(self) -> None:
        """If memory is nearly full, delete variables, large and new first, so that cells run on."""
        if self._has_free_memory():
            return
        gc.collect()
        sizes = {name: estimate_megabytes(value) for name, value in self._namespace.items()}
        large = sorted((name for name in sizes if sizes[name] >= 16), key=lambda k: -sizes[k])
        new = [k for k, value in self._namespace.items() if self._before.get(k) != id(value)]
        for name in dict.fromkeys([*(k for k in large if k in new), *large, *new]):
            if self._has_free_memory():
                return
            del self._namespace[name]
            gc.collect()
            print(f"[{name} was deleted, since the memory was nearly full.]")

    def _has_free_memory(self) -> bool:
        try:
            bytes(self._headroom)  # address space only: its pages are never touched
        except MemoryError:
            return False
        return True


extend = KernelNamespace
