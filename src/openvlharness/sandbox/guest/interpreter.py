"""A kernel's main loop: receive a cell, run it, and report its error, variables and figures."""

from __future__ import annotations

import builtins
import dis
import faulthandler
import importlib
import importlib.util
import io
import linecache
import os
import reprlib
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from . import values, wire

_MATPLOTLIB_BACKEND = "sandbox_backend"
_EXTENSION_PACKAGE = "kernel_api"
RESERVE_BYTES = 64 << 20  # held back from a cell, so that a MemoryError can be reported
_ORPHAN_SECONDS = 10


class ToolError(Exception):
    """Raised in a cell when a function that runs in the host process fails."""


class Interrupted(BaseException):
    """Raised in a cell at its time limit. Not an `Exception`, so that ordinary handlers miss it."""


class CellInterpreter:
    """The loop inside a kernel process that runs the host's cells in one namespace."""

    def __init__(
        self,
        channel: HostChannel,
        setup: wire.KernelSetup,
        has_fork_server: bool,
        extend: ExtensionFactory | None,
    ) -> None:
        self._channel = channel
        self._setup = setup
        self._has_fork_server = has_fork_server
        self._channel_lock = threading.RLock()
        self._running = self._interruptible = self._timed_out = False
        self._cells = self._figures = 0
        sys.modules["__main__"] = ModuleType("__main__")
        self._globals = vars(sys.modules["__main__"])
        vars(builtins).update(exit=sys.exit, quit=sys.exit, ToolError=ToolError)
        self._display = FigureDisplay(self._send_figure, setup.figure_side)
        self._display.install()
        calls = {name: self._host_call(name) for name in setup.calls}
        self._extension = extend(self._globals, calls, self._display) if extend else None
        if not extend:
            # As builtins, these come back when a cell shadows one and then deletes its own.
            vars(builtins).update(calls)

    def serve(self) -> None:
        if hasattr(signal, "pthread_sigmask"):  # under a cluster's worker, SIGINT starts blocked
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        while True:
            self._run(self._receive_cell())

    def _receive_cell(self) -> str:
        code, variables = self._channel.receive()
        self._globals.update(variables)
        self._cells += 1
        self._figures = 0
        self._timed_out = False
        self._running = True
        signal.signal(signal.SIGINT, self._interrupt)
        self._channel.send(None)
        return str(code)

    def _run(self, source: str) -> None:
        """Run one cell, then send the host its figures, its variables and any error."""
        filename = f"<cell {self._cells}>"
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
        before = {name: id(value) for name, value in self._globals.items()}
        failure, assigned = None, set()
        self._set_watchdog(True)
        try:
            if self._extension:
                self._extension.begin()
            code = compile(source, filename, "exec", dont_inherit=True)
            self._execute(code)
            assigned = assigned_names(code)
        except BaseException as error:
            failure = describe_failure(error, filename)
        with suppress(Exception):
            sys.stdout.flush()
        self._channel.reset_output()
        try:
            self._display.show_open_figures(discard=self._timed_out)
        except Exception as error:
            failure = failure or describe_failure(error, filename)
        variables = {} if self._extension else describe_variables(self._globals, before, assigned)
        with self._channel_lock:
            if self._extension:
                self._channel.send(("report", self._extension.end()))
            self._running = False
            self._set_watchdog(False)
            self._channel.print(self._setup.marker)
            self._channel.send(("done", failure, variables))

    def _execute(self, code: CodeType) -> None:
        reserve = None
        with suppress(MemoryError):
            reserve = bytes(RESERVE_BYTES)  # address space only: its pages are never touched
        try:
            self._allow_interrupt()
            exec(code, self._globals)
        finally:
            del reserve
            self._interruptible = False

    def _interrupt(self, *_: object) -> None:
        self._timed_out = True
        if self._interruptible:
            raise Interrupted

    def _allow_interrupt(self) -> None:
        self._interruptible = True
        if self._timed_out:
            raise Interrupted

    @contextmanager
    def _exclusive_channel(self) -> Iterator[None]:
        """Lock the host channel for one thread, deferring interrupts so that no frame is cut."""
        defer_interrupt = (
            self._interruptible and threading.current_thread() is threading.main_thread()
        )
        with self._channel_lock:
            if not self._running:
                raise ToolError("the cell has ended")
            if defer_interrupt:
                self._interruptible = False
            try:
                yield
            finally:
                if defer_interrupt:
                    self._allow_interrupt()

    def _host_call(self, name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self._exclusive_channel():
                self._channel.send(("call", name, args, kwargs), self._setup.message_bytes)
                self._set_watchdog(False)
                succeeded, result = self._channel.receive()
                self._set_watchdog(True)
            if not succeeded:
                raise ToolError(result)
            return result

        call.__name__ = call.__qualname__ = name
        return call

    def _send_figure(self, render: Callable[[], object]) -> None:
        limit = self._setup.figures
        image = render() if self._figures < limit else None
        with self._exclusive_channel():
            if self._figures < limit:
                self._channel.send(("figure", image), self._setup.message_bytes)
            elif self._figures == limit:
                self._channel.print(f"[Only a cell's first {limit} figures are shown.]\n")
            self._figures += 1

    def _set_watchdog(self, armed: bool) -> None:
        """Arm or disarm a timer that exits a busy kernel whose host has died.

        It is needed only without a fork server, and fires even while the GIL is held.
        """
        if self._has_fork_server:
            return
        faulthandler.cancel_dump_traceback_later()
        if armed:
            seconds = self._setup.seconds + _ORPHAN_SECONDS
            faulthandler.dump_traceback_later(seconds, exit=True, file=2)


class FigureDisplay:
    """The implementation of `show()`, `Image.show()` and `plt.show()` inside a kernel.

    For each image, `emit` gets a function that renders it as RGB, at most `side` pixels each way.
    """

    def __init__(self, emit: Callable[[Callable[[], Image.Image]], None], side: int) -> None:
        self.emit = emit
        self._side = side

    def install(self) -> None:
        vars(builtins)["show"] = self.show
        Image.Image.show = lambda image, title=None: self.show(image)  # type: ignore[assignment,method-assign]
        # A matplotlib backend that loads nothing until a cell imports pyplot.
        sys.modules[_MATPLOTLIB_BACKEND] = ModuleType(_MATPLOTLIB_BACKEND)
        vars(sys.modules[_MATPLOTLIB_BACKEND]).update(
            __getattr__=_backend_getattr, show=lambda *_, **__: self.show_open_figures()
        )
        os.environ["MPLBACKEND"] = f"module://{_MATPLOTLIB_BACKEND}"
        if matplotlib := sys.modules.get("matplotlib"):  # an extension has loaded it
            matplotlib.rcParams["backend"] = os.environ["MPLBACKEND"]

    def show(self, *images: Any) -> None:
        """Show PIL images, arrays (H×W, H×W×3 or H×W×4) or matplotlib figures."""
        for image in images:
            if isinstance(image, list | tuple):
                self.show(*image)
                continue
            try:
                self.emit(partial(self.render, image))
            finally:
                if hasattr(image, "savefig") and (pyplot := sys.modules.get("matplotlib.pyplot")):
                    pyplot.close(image)  # or it would be shown again when the cell ends

    def show_open_figures(self, discard: bool = False) -> None:
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            try:
                for number in () if discard else pyplot.get_fignums():
                    if (figure := pyplot.figure(number)).get_children()[1:]:  # not an empty figure
                        self.show(figure)
            finally:
                pyplot.close("all")

    def render(self, value: Any) -> Image.Image:
        image = _as_image(value)
        if 0 in image.size:
            raise ValueError(f"show() got an empty image of size {image.size}")
        if image.has_transparency_data:
            backdrop = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(backdrop, image.convert("RGBA"))
        image = image.convert("RGB")
        image.thumbnail((self._side, self._side))
        return image


def _backend_getattr(name: str) -> Any:
    if name != "FigureCanvas":
        raise AttributeError(name)
    canvas = importlib.import_module("matplotlib.backends.backend_agg").FigureCanvasAgg
    # Stored on the module, because pyplot copies the backend module's names afterwards.
    vars(sys.modules[_MATPLOTLIB_BACKEND])[name] = canvas
    return canvas


def _as_image(value: Any) -> Image.Image:
    if isinstance(value, Image.Image):
        high_bit_depth = value.mode[0] in "IF"  # converting these would clip them
        return _array_to_image(np.asarray(value)) if high_bit_depth else value
    if isinstance(value, np.ndarray):
        return _array_to_image(value)
    if hasattr(value, "savefig"):
        file = io.BytesIO()
        value.savefig(file, format="png", bbox_inches="tight")
        return Image.open(file)
    raise TypeError(f"show() takes images, arrays and figures, not {type(value).__name__}")


def _array_to_image(array: NDArray[Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    valid_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if not valid_shape or not array.size or array.dtype.kind not in "biuf":
        raise ValueError(f"show() cannot draw a {array.dtype} array of shape {array.shape}")
    return Image.fromarray(array if array.dtype == np.uint8 else _to_uint8(array))


def _to_uint8(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Scale an array to 0..255 for display.

    Values in 0..1 and colours in 0..255 keep their meaning; others are min-max normalized.
    """
    numbers = array.astype(np.float64)
    finite = np.isfinite(numbers)
    low, high = (numbers[finite].min(), numbers[finite].max()) if finite.any() else (0, 1)
    if low >= 0 and high <= 1:
        low, high = 0, 1
    elif low >= 0 and high <= 255 and array.ndim == 3:
        low, high = 0, 255
    scaled = (np.where(finite, numbers, low) - low) * (255 / ((high - low) or 1))
    return np.asarray(scaled.round(), np.uint8)


def describe_failure(error: BaseException, filename: str) -> tuple[bool, str, int | None] | None:
    """Describe a cell's exception as (is out of memory, message, innermost line in the cell).

    A clean `sys.exit()` is not a failure, and gives None.
    """
    if isinstance(error, SystemExit) and error.code in (None, 0):
        return None
    line = None
    for frame, number in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_filename == filename:
            line = number
    try:
        detail = str(error)
    except Exception:
        detail = ""
    if isinstance(error, SyntaxError) and error.filename == filename:
        detail, line = error.msg, error.lineno
    memory = isinstance(error, MemoryError)
    name = "MemoryError" if memory else type(error).__name__
    return memory, (f"{name}: {detail}" if detail else name)[: wire.MAX_ERROR_CHARS], line


def assigned_names(code: CodeType) -> set[str]:
    """The global names that compiled code assigns.

    Comparing values would miss `n = 1` when `n` was already 1.
    """
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_NAME"}


def describe_variables(
    namespace: Mapping[str, object], ids_before: Mapping[str, int], assigned: set[str]
) -> dict[str, str]:
    """Short reprs of the public variables that a cell assigned or rebound."""
    bound = (
        (name, value)
        for name, value in list(namespace.items())
        if name in assigned or ids_before.get(name) != id(value)
        if isinstance(name, str) and not name.startswith("_") and not isinstance(value, ModuleType)
    )
    return {name: _short_repr(value) for name, value in islice(bound, wire.MAX_VARIABLES)}


def _short_repr(value: object) -> str:
    try:
        text = _ShortRepr().repr(value)
    except Exception:
        text = f"<{type(value).__name__}>"
    return text if len(text) <= wire.MAX_REPR_CHARS else text[: wire.MAX_REPR_CHARS - 3] + "..."


class _ShortRepr(reprlib.Repr):
    """A size-limited repr that describes large arrays, images and bytes by their shape."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 3
        self.maxstring = self.maxother = 120

    def repr_instance(self, value: object, level: int) -> str:
        match value:
            case np.ndarray() if value.size > 12:
                return f"array(shape={value.shape}, dtype={value.dtype})"
            case np.ndarray():
                return " ".join(repr(value).split())
            case Image.Image():
                return f"Image({value.mode}, {value.width}x{value.height})"
            case bytes() | bytearray() if len(value) > self.maxother:
                return f"<{len(value)} bytes>"
        return super().repr_instance(value, level)


class HostChannel:
    """A kernel's connection to the host process.

    It moves the host's streams off the standard descriptors, which cells may use or redirect.
    """

    def __init__(self) -> None:
        self._in = os.fdopen(os.dup(0), "rb")
        self._out = os.fdopen(os.dup(1), "wb")
        self._printed = os.dup(2)
        with open(os.devnull, "rb") as devnull:  # noqa: PTH123
            os.dup2(devnull.fileno(), 0)
        self.reset_output()

    def send(self, message: object, limit: int = sys.maxsize) -> None:
        text, buffers = values.encode_value(message)
        if wire.is_too_large(len(text), len(buffers), sum(map(len, buffers)), limit):
            raise ValueError("too large to pass to the host: send less, and numbers as arrays")
        self._out.writelines(wire.encode_frame(text, buffers))
        self._out.flush()

    def receive(self) -> Any:
        try:
            frame = wire.read_frame(self._in)
        except MemoryError:  # half a frame has been read, so the stream cannot be resumed
            os._exit(wire.OUT_OF_MEMORY_STATUS)
        return values.decode_value(*frame)

    def print(self, text: str) -> None:
        os.write(self._printed, text.encode())

    def reset_output(self) -> None:
        """Undo a cell's redirections of stdout and stderr.

        Both are unbuffered, so a killed cell loses no output.
        """
        for standard in (1, 2):
            os.dup2(self._printed, standard)
        sys.stdout, sys.stderr = _unbuffered_stream(1), _unbuffered_stream(2)


def _unbuffered_stream(descriptor: int) -> io.TextIOWrapper:
    raw = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(raw, "utf-8", "backslashreplace", newline="\n", write_through=True)


class KernelExtension(Protocol):
    """Hooks of a package that adds an API to a kernel's namespace.

    The package is loaded before confinement and under another name, so it must import all of itself
    at once, with relative imports. Its module `start` has `preload()`, which the fork server runs
    once for all its kernels, and `extend(namespace, host_calls, display)`, which each kernel runs
    to get these hooks.
    """

    def begin(self) -> None:
        """Called before each cell. It may call the host."""
        ...

    def end(self) -> object:
        """Called after each cell, even a failed one. The result is sent to the host."""
        ...


ExtensionFactory = Callable[
    [dict[str, Any], dict[str, Callable[..., Any]], FigureDisplay], KernelExtension
]


def load_extension(folder: Path) -> ExtensionFactory:
    spec = importlib.util.spec_from_file_location(_EXTENSION_PACKAGE, folder / "__init__.py")
    assert spec
    assert spec.loader
    sys.modules[_EXTENSION_PACKAGE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_EXTENSION_PACKAGE])
    start = importlib.import_module(f"{_EXTENSION_PACKAGE}.start")
    start.preload()
    return cast(ExtensionFactory, start.extend)
