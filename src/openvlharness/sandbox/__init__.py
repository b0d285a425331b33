"""The sandbox: confined, persistent Python kernels for code written by a model or a dataset. See
docs/sandbox.md.
"""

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
"""A function that a cell calls and the host runs. Its arguments are untrusted."""


@dataclass(frozen=True)
class CellError:
    """Why a cell did not finish. `line` counts from 1 in the cell's own code."""

    kind: Literal["exception", "timeout", "memory", "crash"]
    message: str
    line: int | None = None


@dataclass(frozen=True)
class CellResult:
    """What a cell printed, drew (as PNGs) and bound (as short reprs), even if it failed.

    `restarted` says that the variables and files of earlier cells are gone. `seconds` is the time
    on the cell's clock, which stands still during host calls. `printed` is the true length of
    `output`. `report` is what the kernel's extension said after the cell, and is untrusted.
    """

    output: str = ""
    error: CellError | None = None
    figures: tuple[bytes, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    restarted: bool = False
    seconds: float = 0.0
    output_length: int = 0
    extension_report: object = None


_INTERRUPT_GRACE_SECONDS = 1.5  # seconds between interrupting a cell and killing it
_DISK_CHECK_SECONDS = 0.1


class _CellTimer:
    """A cell's time. It runs from the start, and calls `on_expiry` when `seconds` are spent."""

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


class CellExecution:
    """Serves a cell that the process has just begun."""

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
        self._clock = _CellTimer(limits.seconds, self._interrupt)

    async def run(self) -> CellResult:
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
            if not self._deadline.expired():  # a host call's own
                raise
            lost = ProcessLostError()
        finally:
            self._clock.stop()
            disk_monitor.cancel()
        if self._over_disk_limit:
            lost = ProcessLostError(
                f"its files took more than {self._limits.disk_bytes >> 20} MiB of disk"
            )
        if lost:
            error, variables = self._crash_error(await self._process.stop(), str(lost)), {}
        if self._timed_out:
            message = f"TimeoutError: the cell ran longer than {self._limits.seconds:g} s"
            error = CellError("timeout", message, error.line if error else None)
        figures = [await asyncio.to_thread(_encode_png, figure) for figure in self._figures]
        printed, output = self._process.output.length, self._process.output.take()
        seconds = self._clock.spent
        return CellResult(
            output, error, tuple(figures), variables, bool(lost), seconds, printed, self._report
        )

    async def _monitor_disk(self) -> None:
        """It runs during host calls too, since a cell's other threads go on writing."""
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
                case (str("done"), None, dict(bound)):
                    return None, _truncate_variables(bound)
                case (str("done"), (bool(memory), str(text), int() | None as line), dict(bound)):
                    message = replace_surrogates(text[: wire.MAX_ERROR_CHARS])
                    error = CellError("memory" if memory else "exception", message, line)
                    return error, _truncate_variables(bound)
                case _:
                    raise ProcessLostError("it sent an unexpected message")

    async def _handle_host_call(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[wire.Buffer]:
        """The reply to a host call. Refusals are on the cell's clock, so a loop of them ends."""
        if self._timed_out or self._host_seconds_left <= 0:
            return await encode_message(False, f"{name}(): this cell is out of time")
        if self._calls_left <= 0:
            return await encode_message(
                False, f"{name}(): a cell may make {self._limits.host_calls} calls"
            )
        self._calls_left -= 1
        began = time.monotonic()
        with self._clock.paused():
            try:
                return await encode_message(True, await self._call(name, args, kwargs))
            except (ToolError, InputError) as error:
                return await encode_message(False, str(error))
            finally:
                self._host_seconds_left -= time.monotonic() - began

    async def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self._calls[name]
        try:
            inspect.signature(call).bind(*args, **kwargs)
        except TypeError as error:
            raise ToolError(f"{name}(): {error}") from error
        try:
            async with asyncio.timeout(self._host_seconds_left) as allowance:
                return await call(*args, **kwargs)
        except InputError:
            raise
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            # Odd arguments cost the cell, not the question. The text may hold the host's secrets.
            logging.getLogger(__name__).debug("The host call %s failed", name, exc_info=True)
            raise ToolError(f"{name}(): {type(error).__name__}; check the arguments") from error
        except TimeoutError as error:
            if not allowance.expired():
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


def _truncate_variables(variables: dict[object, object]) -> dict[str, str]:
    return {
        replace_surrogates(name[: wire.MAX_REPR_CHARS]): replace_surrogates(
            text[: wire.MAX_REPR_CHARS]
        )
        for name, text in islice(variables.items(), wire.MAX_VARIABLES)
        if isinstance(name, str) and isinstance(text, str)
    }


def _encode_png(image: Image) -> bytes:
    """Not by `media.encode`, so that importing the sandbox loads neither Pillow nor NumPy."""
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    return file.getvalue()


START_TIMEOUT_SECONDS = 60  # for a process to start, or to take in a cell and its variables


class SandboxKernel:
    """Runs cells one after another, in one namespace. `Sandbox.open` makes it."""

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
        """Run a cell, with `variables` among its globals. Its failure is a result, not an error."""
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
        lost_unseen = False
        if not await self._send_cell(request):
            lost_unseen = not self._loss_reported
            await self._restart()
            await self._send_cell(request)  # if this fails too, the execution says why
        result = await CellExecution(self._process, self._limits, self._host_calls).run()
        self._loss_reported = result.restarted
        self._process.freeze(True)
        return replace(result, restarted=result.restarted or lost_unseen)

    async def _send_cell(self, request: list[wire.Buffer]) -> bool:
        """Whether the process took the cell. If not it is stopped, and has run none of it."""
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


async def _encode_cell(code: str, variables: Mapping[str, Any]) -> list[wire.Buffer]:
    try:
        return await encode_message(code, variables)
    except TypeError as error:
        raise InputError(f"A variable cannot enter the sandbox: {error}") from error


class Sandbox:
    """A source of kernels, for one event loop. Nothing starts before the first `open`."""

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
        """A kernel of its own for the caller, killed on leaving the context.

        `extension` is the folder of a package that furnishes the kernel: see `guest/extension.py`.
        It has a template of its own, so what it imports slows no other kernel.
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
        """Kill every kernel and template, and remove their folders."""
        self._closed = True
        async with self._creating:
            await asyncio.gather(*(process.stop() for process in self._processes))
            self._processes.clear()
            for extension in list(self._fork_servers):
                await self._drop_fork_server(extension)

    async def _start(
        self, limits: SandboxLimits, calls: list[str], extension: Path | None
    ) -> KernelProcess:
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
            process = await (self._fork if self._can_fork else spawn_process)(
                folder, limits, extension
            )
        except BaseException:
            confine.remove_work_dir(folder)
            raise
        self._processes = {other for other in self._processes if not other.stopped} | {process}
        return process

    async def _fork(
        self, folder: Path, limits: SandboxLimits, extension: Path | None
    ) -> KernelProcess:
        for _ in range(2):  # the template may have died since its last use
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


def _confinement_error(reason: str) -> ConfigError:
    return ConfigError(
        f"Code cannot be confined here ({reason}): "
        "pass --unconfined-code to run model-written code with all of your own access"
    )


def _startup_error(reason: str) -> UnavailableError:
    return UnavailableError(f"The code sandbox could not start: {reason}")
