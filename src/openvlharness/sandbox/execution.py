"""One cell as the host follows it: its clock, its host calls and its result."""

from __future__ import annotations

import asyncio
import inspect
import io
import logging
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

from openvlharness.base.errors import InputError, ToolError
from openvlharness.base.text import well_formed
from openvlharness.sandbox.cells import CellError, CellResult, HostCall, Limits
from openvlharness.sandbox.disk import exceeds_disk_limit
from openvlharness.sandbox.guest import wire
from openvlharness.sandbox.process import LostError, Process, pack

if TYPE_CHECKING:
    from PIL.Image import Image

_GRACE = 1.5  # seconds between interrupting a cell and killing it
_DISK_CHECK_SECONDS = 0.1


class _Clock:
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


class Execution:
    """Serves a cell that the process has just begun."""

    def __init__(self, process: Process, limits: Limits, calls: Mapping[str, HostCall]) -> None:
        self._process = process
        self._limits = limits
        self._calls = calls
        self._calls_left = limits.host_calls
        self._host_seconds_left = limits.host_seconds
        self._figures: list[Image] = []
        self._report: object = None
        self._overdue = False
        self._over_disk_limit = False
        self._deadline = asyncio.timeout(None)
        self._clock = _Clock(limits.seconds, self._interrupt)

    async def finish(self) -> CellResult:
        lost: LostError | None = None
        error: CellError | None = None
        variables: dict[str, str] = {}
        disk_monitor = asyncio.create_task(self._monitor_disk())
        try:
            async with self._deadline:
                error, variables = await self._serve()
                await self._process.output.wait()
                await self._check_disk()
        except LostError as loss:
            lost = loss
        except TimeoutError:
            if not self._deadline.expired():  # a host call's own
                raise
            lost = LostError()
        finally:
            self._clock.stop()
            disk_monitor.cancel()
        if self._over_disk_limit:
            lost = LostError(
                f"its files took more than {self._limits.disk_bytes >> 20} MiB of disk"
            )
        if lost:
            error, variables = self._death(await self._process.stop(), str(lost)), {}
        if self._overdue:
            message = f"TimeoutError: the cell ran longer than {self._limits.seconds:g} s"
            error = CellError("timeout", message, error.line if error else None)
        figures = [await asyncio.to_thread(_png, figure) for figure in self._figures]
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
        self._overdue = True
        self._process.interrupt()
        self._deadline.reschedule(asyncio.get_running_loop().time() + _GRACE)

    async def _serve(self) -> tuple[CellError | None, dict[str, str]]:
        from PIL.Image import Image

        while True:
            # str(...) checks the type first: an array would compare element by element.
            match await self._process.receive():
                case (str("call"), str(name), tuple(args), dict(kwargs)) if name in self._calls:
                    await self._process.send(await self._answer(name, args, kwargs))
                case (str("figure"), Image(mode="RGB") as figure) if (
                    len(self._figures) < self._limits.figures
                    and max(figure.size) <= self._limits.figure_side
                ):
                    self._figures.append(figure)
                case (str("report"), report):
                    self._report = report
                case (str("done"), None, dict(bound)):
                    return None, _short(bound)
                case (str("done"), (bool(memory), str(text), int() | None as line), dict(bound)):
                    message = well_formed(text[: wire.ERROR_CHARS])
                    error = CellError("memory" if memory else "exception", message, line)
                    return error, _short(bound)
                case _:
                    raise LostError("it sent an unexpected message")

    async def _answer(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[wire.Buffer]:
        """The reply to a host call. Refusals are on the cell's clock, so a loop of them ends."""
        if self._overdue or self._host_seconds_left <= 0:
            return await pack(False, f"{name}(): this cell is out of time")
        if self._calls_left <= 0:
            return await pack(False, f"{name}(): a cell may make {self._limits.host_calls} calls")
        self._calls_left -= 1
        began = time.monotonic()
        with self._clock.paused():
            try:
                return await pack(True, await self._call(name, args, kwargs))
            except (ToolError, InputError) as error:
                return await pack(False, str(error))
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

    def _death(self, status: int | None, reason: str) -> CellError:
        if status == wire.OUT_OF_MEMORY:
            limit = self._limits.memory_bytes >> 20
            return CellError("memory", f"MemoryError: the kernel needed more than {limit} MiB")
        if reason:
            return CellError("crash", f"The kernel was stopped: {reason}")
        if status is None:
            return CellError("crash", "The kernel died")
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return CellError("crash", f"The kernel died ({cause})")


def _short(variables: dict[object, object]) -> dict[str, str]:
    return {
        well_formed(name[: wire.REPR_CHARS]): well_formed(text[: wire.REPR_CHARS])
        for name, text in islice(variables.items(), wire.VARIABLES)
        if isinstance(name, str) and isinstance(text, str)
    }


def _png(image: Image) -> bytes:
    """Not by `media.encode`, so that importing the sandbox loads neither Pillow nor NumPy."""
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    return file.getvalue()
