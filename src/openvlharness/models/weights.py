"""In-process model weights: device and dtype selection, loading once per process, and dynamic
batching.
"""

from __future__ import annotations

import asyncio
import logging
import os
import platform
import re
import shutil
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from openvlharness.base.errors import ConfigError
from openvlharness.base.text import one_line
from openvlharness.context import Context
from openvlharness.trajectory.events import ProgressUpdated

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
R = TypeVar("R")

GPU_DRIVER_FILES = (
    *("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"),  # CUDA, ROCm and WSL
    *("/dev/nvhost-gpu", "/dev/nvgpu"),  # Jetson
    "C:/Windows/System32/nvcuda.dll",
)
# These two are process-wide on purpose: agents on separate runtimes must not hold two copies of a
# model, and transformers patches torch's globals while it loads. The references are weak.
_LOADED_MODELS: weakref.WeakValueDictionary[Hashable, LoadedModel[Any]] = (
    weakref.WeakValueDictionary()
)
_LOAD_LOCKS = {True: threading.Lock(), False: threading.Lock()}  # by `exclusive`


class LoadedModel(Generic[T]):
    """A model in memory, whose calls run one at a time because each fills the CPU or GPU."""

    def __init__(self, model: T) -> None:
        self.model = model
        self._lock = threading.Lock()
        self._queues = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()

    async def run(self, work: Callable[[T], R]) -> R:
        """Run a function on the model in a thread, once the calls before it have finished."""

        def locked() -> R:
            with self._lock:
                return work(self.model)

        # Waiting here, not in a thread, keeps the thread pool free and allows cancellation.
        async with self._queues.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            return await asyncio.to_thread(locked)


class WeightsManager:
    """Loads each model once per process, and keeps those of one runtime in memory."""

    def __init__(self) -> None:
        self._models: dict[Hashable, LoadedModel[Any]] = {}
        self._load_locks = {True: asyncio.Lock(), False: asyncio.Lock()}

    async def load(
        self,
        key: Hashable,
        name: str,
        loader: Callable[[], T],
        context: Context,
        *,
        exclusive: bool = True,
    ) -> LoadedModel[T]:
        """Return the model cached under `key`, calling `loader` in a thread if there is none.

        `exclusive` loads run one at a time. A load that does not use transformers need not be
        exclusive.
        """

        def load_once() -> None:
            with _LOAD_LOCKS[exclusive]:
                if (loaded := _LOADED_MODELS.get(key)) is None:
                    context.record(ProgressUpdated(f"Loading {name}"))
                    try:
                        loaded = _LOADED_MODELS[key] = LoadedModel(loader())
                    finally:
                        context.record(ProgressUpdated(f"Loading {name}", finished=True))
                self._models[key] = loaded

        if key not in self._models:
            async with self._load_locks[exclusive]:
                await asyncio.to_thread(load_once)
        return self._models[key]

    def release(self) -> None:
        self._models.clear()


@dataclass(frozen=True, eq=False)
class _PendingCall:
    item: Any
    batch_key: Hashable
    future: asyncio.Future[Any]


class DynamicBatcher:
    """Groups concurrent calls into batches, without ever delaying a call to fill one.

    A batch is whatever arrived while the previous batch was running.
    """

    def __init__(self) -> None:
        self._waiting: list[_PendingCall] = []
        self._lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(
        self,
        work: Callable[[list[T]], Awaitable[Sequence[R]]],
        item: T,
        batch_key: Hashable,
        max_batch_size: int,
    ) -> R:
        """Process one item as part of a batch, and return its result.

        Items with the same `batch_key` may be passed together to the `work` of any of their
        callers.
        """
        if max_batch_size == 1:
            return (await work([item]))[0]
        call = _PendingCall(item, batch_key, asyncio.get_running_loop().create_future())
        self._waiting.append(call)
        # A separate task, so that cancelling one caller does not cancel the rest of its batch.
        task = asyncio.create_task(self._run_next_batch(work, call, max_batch_size))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await call.future  # type: ignore[no-any-return]

    async def _run_next_batch(self, work: Any, first: _PendingCall, max_size: int) -> None:
        async with self._lock:
            self._waiting = [call for call in self._waiting if not call.future.done()]
            if first in self._waiting:
                batch = [call for call in self._waiting if call.batch_key == first.batch_key]
                await _run_batch(work, batch[:max_size])


async def _run_batch(work: Any, batch: Sequence[_PendingCall]) -> None:
    """Run a batch. If it fails, run its calls singly, so that only the bad one gets the error."""
    if not (batch := [call for call in batch if not call.future.done()]):
        return
    try:
        results = await work([call.item for call in batch])
    except Exception as error:
        if len(batch) == 1:
            if not batch[0].future.done():
                batch[0].future.set_exception(error)
            return
    else:
        for call, result in zip(batch, results, strict=True):
            if not call.future.done():
                call.future.set_result(result)
    for call in batch:
        await _run_batch(work, [call])


def has_gpu_driver() -> bool:
    """Whether this machine seems to have a GPU, judged without the slow import of torch."""
    if sys.platform == "darwin":
        return platform.machine() == "arm64"
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(map(os.path.exists, GPU_DRIVER_FILES))


def best_device(wanted: str = "auto") -> str:
    """Resolve "auto" to the fastest torch device, or check that the named device is present."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]{0,3}))?", wanted):
        raise ConfigError(
            f"'{one_line(wanted, 50)}' is not a device; choose from auto, cpu, mps, cuda, cuda:N"
        )
    if wanted == "cpu":
        return wanted
    lacks_gpu = sys.platform == "linux" and not has_gpu_driver()  # elsewhere, only torch can tell
    if wanted == "auto" and "torch" not in sys.modules and lacks_gpu:
        return "cpu"  # importing torch takes seconds, and the model may never be needed
    import torch

    if problem := gpu_problem():
        if wanted != "auto":
            raise ConfigError(f"'{wanted}' cannot be used: {problem}")
        _warn_once(f"Using the CPU: {problem}")
        return "cpu"
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = ["cuda", *(f"cuda:{index}" for index in range(gpus))] if gpus else []
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if wanted == "auto":
        return present[0]
    if wanted not in present:
        raise ConfigError(
            f"torch {torch.__version__} finds no device '{wanted}' here; "
            f"choose from auto, {', '.join(present)}"
        )
    return wanted


def gpu_problem() -> str:
    """Say why the installed torch cannot use this machine's NVIDIA GPU, or return ""."""
    import torch

    fix = "reinstall it with `uv pip install --reinstall torch --torch-backend auto`"
    if not torch.cuda.is_available():
        if not shutil.which("nvidia-smi"):
            return ""
        cuda = torch.version.cuda
        cause = f"needs a driver for CUDA {cuda}" if cuda else "is built without CUDA"
        return f"torch {torch.__version__} {cause}; {fix}"
    try:
        _run_cuda_kernel()
    except torch.cuda.OutOfMemoryError:
        return "the GPU's memory is full"
    except RuntimeError as error:  # such as "no kernel image", on a card that the build dropped
        return (
            f"torch {torch.__version__} cannot run on the GPU ({one_line(str(error), 80)}); {fix}"
        )
    return ""


def _run_cuda_kernel() -> None:
    import torch

    torch.ones(1, device="cuda").add(1).item()


@cache
def _warn_once(text: str) -> None:
    logging.getLogger(__name__).warning(text)


def default_batch_size(device: str) -> int:
    """Return a device's batch size: 1 on a CPU, which one item already saturates.

    Unbatched, a result also does not depend on the other items.
    """
    return 1 if device == "cpu" else 8


def best_dtype(device: str) -> torch.dtype:
    """Return a half-precision dtype if the device supports one natively, and else float32.

    Emulated half precision is several times slower.
    """
    import torch

    if device.startswith("cuda"):
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    if device == "mps":
        return torch.bfloat16 if torch.backends.mps.is_macos_or_newer(14, 0) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
