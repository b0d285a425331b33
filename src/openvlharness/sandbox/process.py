"""A kernel's process as the host sees it: a channel, printed text, a folder, and an end."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from pathlib import Path

from openvlharness.sandbox.cells import Limits
from openvlharness.sandbox.guest import folders, wire
from openvlharness.sandbox.output import Output

_CHUNK = 1 << 18


class LostError(Exception):
    """The process died, or said something that makes no sense, and is of no more use."""


async def pack(*message: object) -> list[wire.Buffer]:
    """A message, ready to send. Raises `TypeError` for a value that cannot cross."""

    def work() -> list[wire.Buffer]:
        from openvlharness.sandbox.guest import values  # brings NumPy

        return wire.frame(*values.encode(message))

    return await asyncio.to_thread(work)


class Process(ABC):
    """What forked and spawned processes have in common."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        printed: asyncio.StreamReader,
        pid: int,
        folder: Path,
        limits: Limits,
    ) -> None:
        self.pid = pid
        self.folder = folder
        self.output = Output(printed, limits.output_chars)
        self._reader = reader
        self._writer = writer
        self._limits = limits
        self._stopping: asyncio.Task[int | None] | None = None

    @property
    def stopped(self) -> bool:
        return self._stopping is not None and self._stopping.done()

    async def send(self, parts: list[wire.Buffer]) -> None:
        try:
            for part in parts:
                for start in range(0, len(part), _CHUNK):
                    if self._writer.is_closing():
                        raise LostError
                    self._writer.write(memoryview(part)[start : start + _CHUNK])
                    await self._writer.drain()
        except OSError as error:
            raise LostError from error

    async def receive(self) -> object:
        """The next message. Nothing about it is believed before it is checked."""
        from openvlharness.sandbox.guest import values

        text_size, count = wire.PREFIX.unpack(await self._read(wire.PREFIX.size))
        if wire.too_large(text_size, count, 0, self._limits.message_bytes):
            raise LostError("it sent a message that is too large")
        sizes = [
            size for (size,) in wire.SIZE.iter_unpack(await self._read(count * wire.SIZE.size))
        ]
        if wire.too_large(text_size, count, sum(sizes), self._limits.message_bytes):
            raise LostError("it sent a message that is too large")
        text = await self._read(text_size)
        buffers = [await self._read(size) for size in sizes]
        try:
            if text_size + sum(sizes) < _CHUNK:
                return values.decode(text, buffers)
            return await asyncio.to_thread(values.decode, text, buffers)
        except ValueError as error:
            raise LostError("it sent a malformed message") from error

    async def stop(self) -> int | None:
        """Kill the process and remove its folder, even if the caller is cancelled meanwhile.

        Returns the exit status (minus a signal's number), where it is known.
        """
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        return await asyncio.shield(self._stopping)

    async def _stop(self) -> int | None:
        status = await self._kill()
        # Its last words are still on their way. Only unconfined code can hold the stream open.
        await asyncio.wait([self.output.draining], timeout=2)
        self._disconnect()
        await self.output.draining
        try:
            await asyncio.to_thread(folders.remove, self.folder)
        except RuntimeError:  # no thread starts while the interpreter exits
            folders.remove(self.folder)
        return status

    async def _read(self, size: int) -> bytearray:
        data = bytearray()
        try:
            while len(data) < size:
                data += await self._reader.readexactly(min(size - len(data), _CHUNK))
        except (EOFError, OSError) as error:
            raise LostError from error
        return data

    @abstractmethod
    def interrupt(self) -> None:
        """Ask the running cell to end."""

    @abstractmethod
    def freeze(self, frozen: bool) -> None:
        """Suspend or resume, so that threads which a cell left behind run only during cells."""

    @abstractmethod
    async def _kill(self) -> int | None: ...

    @abstractmethod
    def _disconnect(self) -> None: ...
