"""The sandbox's interface: `Sandbox` opens confined, persistent Python kernels, which run cells."""

from __future__ import annotations

import asyncio
import inspect
import io
import logging
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from openvlharness.base.errors import ConfigError, InputError, ToolError, UnavailableError
from openvlharness.base.text import replace_surrogates
from openvlharness.sandbox.disk import exceeds_disk_limit
from openvlharness.sandbox.guest import confine, wire
from openvlharness.sandbox.guest.confine import confinement_problem
from openvlharness.sandbox.process import (
    ForkServer,
    KernelProcess,
    ProcessLostError,
    SandboxLimits,
    encode_message,
    spawn_process,
)

if TYPE_CHECKING:
    from PIL.Image import Image

HostCall = Callable[..., Awaitable[Any]]
"""A function that a cell calls and the host process runs. Its arguments are untrusted."""
_INTERRUPT_GRACE_SECONDS = 1.5  # between interrupting a cell and killing it
_DISK_CHECK_SECONDS = 0.1
START_TIMEOUT_SECONDS = 60  # for a process to start, or to receive a cell and its variables


@dataclass(frozen=True)
class CellError:
    """The reason that a cell did not finish: an exception, a time or memory limit, or a crash."""

    kind: Literal["exception", "timeout", "memory", "crash"]
    message: str
    line: int | None = None
    """The line at which the cell stopped, counting from 1 in the cell's own code."""


@dataclass(frozen=True, kw_only=True)
class CellResult:
    """The output, figures and variables that a cell produced, even if it then failed."""

    output: str = ""
    error: CellError | None = None
    figures: tuple[bytes, ...] = ()
    """The images that the cell showed, as PNG files."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """A short repr of each variable that the cell assigned."""
    restarted: bool = False
    """Whether the kernel was lost, and with it the variables and files of earlier cells."""
    seconds: float = 0.0
    """The cell's running time, not counting host calls."""
    output_length: int = 0
    """The length of the output before its middle was truncated."""
    extension_report: object = None
    """The value that the kernel's extension returned after the cell. It is untrusted."""


class Sandbox:
    """A factory of sandboxed Python kernels, for use on one event loop.

    No process starts before the first call of `open`.
    """

    def __init__(self, *, unconfined: bool = False) -> None:
        self._confined = not unconfined
        self._can_fork = sys.platform == "linux"
        self._fork_servers: dict[Path | None, ForkServer] = {}
        self._processes: set[KernelProcess] = set()
        self._creating = asyncio.Lock()
        self._closed = False

    @asynccontextmanager
    async def open(
        self,
        limits: SandboxLimits = SandboxLimits(),  # noqa: B008 (immutable)
        host_calls: Mapping[str, HostCall] | None = None,
        extension: Path | None = None,
    ) -> AsyncIterator[SandboxKernel]:
        """Start a new kernel, which is killed on leaving the context.

        `extension` is the directory of a package that adds an API to the kernel (see
        `guest.interpreter.KernelExtension`). Each extension has its own fork server, so its imports
        slow no other kernel.
        """
        if self._confined and (problem := confinement_problem()):
            raise _confinement_error(problem)
        calls = dict(host_calls or {})

        async def start() -> KernelProcess:
            return await self._start(limits, list(calls), extension)

        kernel = SandboxKernel(await start(), start, limits, calls)
        try:
            yield kernel
        finally:
            await kernel.close()

    async def close(self) -> None:
        """Kill every kernel and fork server, and remove their work directories."""
        self._closed = True
        async with self._creating:
            await asyncio.gather(*(process.stop() for process in self._processes))
            self._processes.clear()
            for extension in list(self._fork_servers):
                await self._drop_fork_server(extension)

    async def _start(
        self, limits: SandboxLimits, calls: list[str], extension: Path | None
    ) -> KernelProcess:
        """Create a kernel process, send it its limits, and wait until it has confined itself."""
        try:
            async with self._creating, asyncio.timeout(START_TIMEOUT_SECONDS):
                process = await self._create(limits, extension)
        except OSError as error:
            raise _startup_error(str(error) or "it took too long") from error
        try:
            setup = wire.KernelSetup(
                confined=self._confined,
                folder=str(process.folder),
                marker=process.output.marker,
                calls=calls,
                seconds=limits.seconds,
                memory_bytes=int(limits.memory_bytes),
                file_bytes=int(limits.file_bytes),
                message_bytes=limits.message_bytes,
                figures=limits.figures,
                figure_side=limits.figure_side,
            )
            message = await encode_message(*setup)
            async with asyncio.timeout(START_TIMEOUT_SECONDS):
                await process.send(message)
                problem = await process.receive()
            if problem is not None:
                raise _confinement_error(str(problem))
        except BaseException as error:
            await process.stop()
            if isinstance(error, ProcessLostError | TimeoutError):
                last_line = process.output.take().strip().rpartition("\n")[2]
                raise _startup_error(last_line or "it did not answer") from error
            raise
        return process

    async def _create(self, limits: SandboxLimits, extension: Path | None) -> KernelProcess:
        if self._closed:
            raise RuntimeError("The sandbox is closed")
        folder = Path(tempfile.mkdtemp(prefix="ovl-kernel-"))
        try:
            create = self._fork if self._can_fork else spawn_process
            process = await create(folder, limits, extension)
        except BaseException:
            confine.remove_work_dir(folder)
            raise
        self._processes = {other for other in self._processes if not other.stopped} | {process}
        return process

    async def _fork(
        self, folder: Path, limits: SandboxLimits, extension: Path | None
    ) -> KernelProcess:
        for _ in range(2):  # the fork server may have died since its last use
            if extension not in self._fork_servers:
                self._fork_servers[extension] = ForkServer(extension)
            try:
                return await self._fork_servers[extension].fork(folder, limits)
            except ProcessLostError:
                last_line = await self._drop_fork_server(extension)
        raise _startup_error(last_line or "its process died")

    async def _drop_fork_server(self, extension: Path | None) -> str:
        last_line = await self._fork_servers[extension].close()
        del self._fork_servers[extension]
        return last_line


class SandboxKernel:
    """A sandboxed Python process that runs cells one after another in one namespace.

    If the process dies, the next cell starts a new one. `Sandbox.open` creates a kernel.
    """

    def __init__(
        self,
        process: KernelProcess,
        start: Callable[[], Awaitable[KernelProcess]],
        limits: SandboxLimits,
        host_calls: Mapping[str, HostCall],
    ) -> None:
        self._process = process
        self._start = start
        self._limits = limits
        self._host_calls = host_calls
        self._lock = asyncio.Lock()
        self._loss_reported = False
        self._closed = False

    async def run(self, code: str, variables: Mapping[str, Any] | None = None) -> CellResult:
        """Run a cell with `variables` added to its globals. A failure is returned, not raised."""
        async with self._lock:
            try:
                return await self._run(await _encode_cell(code, variables or {}))
            except InputError:  # nothing was sent, so nothing is lost
                raise
            except BaseException:
                await self._process.stop()
                raise

    async def close(self) -> None:
        self._closed = True
        await self._process.stop()

    async def _run(self, request: list[wire.Buffer]) -> CellResult:
        lost_between_cells = False
        if not await self._send_cell(request):
            lost_between_cells = not self._loss_reported
            await self._restart()
            await self._send_cell(request)  # if this fails too, `CellExecution` reports why
        result = await CellExecution(self._process, self._limits, self._host_calls).run()
        self._loss_reported = result.restarted
        self._process.freeze(True)
        return replace(result, restarted=result.restarted or lost_between_cells)

    async def _send_cell(self, request: list[wire.Buffer]) -> bool:
        """Send a cell to the kernel process, and return whether the process accepted it.

        A process that does not is stopped, and has run none of the cell.
        """
        self._process.freeze(False)
        try:
            async with asyncio.timeout(START_TIMEOUT_SECONDS):
                await self._process.send(request)
                if await self._process.receive() is None:
                    return True
        except (ProcessLostError, TimeoutError):
            pass
        await self._process.stop()
        return False

    async def _restart(self) -> None:
        if not self._closed:
            self._process = await self._start()
            self._loss_reported = False
        if self._closed:  # perhaps while the new process started
            raise RuntimeError("The kernel is closed")


class CellExecution:
    """The host's side of one running cell.

    It answers the cell's host calls, collects its figures, and enforces the time and disk limits.
    """

    def __init__(
        self, process: KernelProcess, limits: SandboxLimits, calls: Mapping[str, HostCall]
    ) -> None:
        self._process = process
        self._limits = limits
        self._calls = calls
        self._calls_left = limits.host_calls
        self._host_seconds_left = limits.host_seconds
        self._figures: list[Image] = []
        self._report: object = None
        self._timed_out = False
        self._over_disk_limit = False
        self._deadline = asyncio.timeout(None)
        self._timer = _CellTimer(limits.seconds, self._interrupt)

    async def run(self) -> CellResult:
        """Serve the cell until it ends, and stop the kernel if it is lost or over a limit."""
        lost: ProcessLostError | None = None
        error: CellError | None = None
        variables: dict[str, str] = {}
        disk_monitor = asyncio.create_task(self._monitor_disk())
        try:
            async with self._deadline:
                error, variables = await self._serve()
                await self._process.output.wait()
                await self._check_disk()
        except ProcessLostError as loss:
            lost = loss
        except TimeoutError:
            if not self._deadline.expired():  # a host call raised it
                raise
            lost = ProcessLostError()
        finally:
            self._timer.stop()
            disk_monitor.cancel()
        if self._over_disk_limit:
            limit = self._limits.disk_bytes >> 20
            lost = ProcessLostError(f"its files took more than {limit} MiB of disk")
        if lost:
            error, variables = self._crash_error(await self._process.stop(), str(lost)), {}
        if self._timed_out:
            message = f"TimeoutError: the cell ran longer than {self._limits.seconds:g} s"
            error = CellError("timeout", message, error.line if error else None)
        figures = [await asyncio.to_thread(_encode_png, figure) for figure in self._figures]
        output_length = self._process.output.length  # `take` resets it
        return CellResult(
            output=self._process.output.take(),
            error=error,
            figures=tuple(figures),
            variables=variables,
            restarted=bool(lost),
            seconds=self._timer.spent,
            output_length=output_length,
            extension_report=self._report,
        )

    async def _monitor_disk(self) -> None:
        """Poll the kernel's disk use, even in host calls, when a cell's threads can still write."""
        while not self._over_disk_limit:
            await asyncio.sleep(_DISK_CHECK_SECONDS)
            await self._check_disk()

    async def _check_disk(self) -> None:
        process = self._process
        if await asyncio.to_thread(exceeds_disk_limit, process.folder, process.pid, self._limits):
            self._over_disk_limit = True
            await process.stop()

    def _interrupt(self) -> None:
        self._timed_out = True
        self._process.interrupt()
        self._deadline.reschedule(asyncio.get_running_loop().time() + _INTERRUPT_GRACE_SECONDS)

    async def _serve(self) -> tuple[CellError | None, dict[str, str]]:
        """Handle the kernel's messages until the cell ends, and return its error and variables."""
        from PIL.Image import Image

        while True:
            # str(...) checks the type first: an array would compare element by element.
            match await self._process.receive():
                case (str("call"), str(name), tuple(args), dict(kwargs)) if name in self._calls:
                    await self._process.send(await self._handle_host_call(name, args, kwargs))
                case (str("figure"), Image(mode="RGB") as figure) if (
                    len(self._figures) < self._limits.figures
                    and max(figure.size) <= self._limits.figure_side
                ):
                    self._figures.append(figure)
                case (str("report"), report):
                    self._report = report
                case (str("done"), None, dict(variables)):
                    return None, _truncate_variables(variables)
                case (str("done"), (bool(memory), str(text), int() | None as line), dict(names)):
                    message = replace_surrogates(text[: wire.MAX_ERROR_CHARS])
                    error = CellError("memory" if memory else "exception", message, line)
                    return error, _truncate_variables(names)
                case _:
                    raise ProcessLostError("it sent an unexpected message")

    async def _handle_host_call(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[wire.Buffer]:
        """Run a host call within the cell's limits, and return the encoded reply.

        The timer keeps running for a rejected call, so that a loop of rejected calls times out.
        """
        if self._timed_out or self._host_seconds_left <= 0:
            return await encode_message(False, f"{name}(): this cell is out of time")
        if self._calls_left <= 0:
            limit = self._limits.host_calls
            return await encode_message(False, f"{name}(): a cell may make {limit} calls")
        self._calls_left -= 1
        started = time.monotonic()
        with self._timer.paused():
            try:
                return await encode_message(True, await self._call(name, args, kwargs))
            except (ToolError, InputError) as error:
                return await encode_message(False, str(error))
            finally:
                self._host_seconds_left -= time.monotonic() - started

    async def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one host call, turning bad arguments and timeouts into a `ToolError` for the cell."""
        call = self._calls[name]
        try:
            inspect.signature(call).bind(*args, **kwargs)
        except TypeError as error:
            raise ToolError(f"{name}(): {error}") from error
        try:
            async with asyncio.timeout(self._host_seconds_left) as time_limit:
                return await call(*args, **kwargs)
        except InputError:
            raise
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            # Bad arguments fail the cell, not the question. The error's text is withheld, since
            # it may contain the host's secrets.
            logging.getLogger(__name__).debug("The host call %s failed", name, exc_info=True)
            raise ToolError(f"{name}(): {type(error).__name__}; check the arguments") from error
        except TimeoutError as error:
            if not time_limit.expired():
                raise
            seconds = self._limits.host_seconds
            raise ToolError(f"{name}(): a cell's calls may take {seconds:g} s in all") from error

    def _crash_error(self, status: int | None, reason: str) -> CellError:
        if status == wire.OUT_OF_MEMORY_STATUS:
            limit = self._limits.memory_bytes >> 20
            return CellError("memory", f"MemoryError: the kernel needed more than {limit} MiB")
        if reason:
            return CellError("crash", f"The kernel was stopped: {reason}")
        if status is None:
            return CellError("crash", "The kernel died")
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return CellError("crash", f"The kernel died ({cause})")


class _CellTimer:
    """A pausable countdown of a cell's time limit, which calls `on_expiry` when it runs out."""

    def __init__(self, seconds: float, on_expiry: Callable[[], None]) -> None:
        self.spent = 0.0
        self._seconds = seconds
        self._on_expiry = on_expiry
        self._start()

    def _start(self) -> None:
        self._since = time.monotonic()
        left = self._seconds - self.spent
        self._alarm = asyncio.get_running_loop().call_later(left, self._on_expiry)

    def stop(self) -> None:
        self._alarm.cancel()
        self.spent += time.monotonic() - self._since

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.stop()
        try:
            yield
        finally:
            self._start()


def _truncate_variables(variables: dict[object, object]) -> dict[str, str]:
    limit = wire.MAX_REPR_CHARS
    return {
        replace_surrogates(name[:limit]): replace_surrogates(text[:limit])
        for name, text in islice(variables.items(), wire.MAX_VARIABLES)
        if isinstance(name, str) and isinstance(text, str)
    }


def _encode_png(image: Image) -> bytes:
    """Encode an image as PNG without `media`, whose import would load Pillow and NumPy."""
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    return file.getvalue()


async def _encode_cell(code: str, variables: Mapping[str, Any]) -> list[wire.Buffer]:
    try:
        return await encode_message(code, variables)
    except TypeError as error:
        raise InputError(f"A variable cannot enter the sandbox: {error}") from error


def _confinement_error(reason: str) -> ConfigError:
    return ConfigError(
        f"Code cannot be confined here ({reason}): "
        "pass --unconfined-code to run model-written code with all of your own access"
    )


def _startup_error(reason: str) -> UnavailableError:
    return UnavailableError(f"The code sandbox could not start: {reason}")
