"""Kernels on Linux: forks of a warm template. `guest/template.py` is the other end."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

from openvlharness.sandbox import launch
from openvlharness.sandbox.cells import Limits
from openvlharness.sandbox.guest import wire
from openvlharness.sandbox.process import LostError, Process

_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_PATIENCE = 10  # seconds, for a template that should answer at once


class Template:
    """A process with NumPy, Pillow and any extension loaded. It never sees a cell or a value."""

    def __init__(self, extension: Path | None) -> None:
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                launch.command("template", extension),
                env=launch.environment(),
                cwd="/",
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,  # away from the terminal and its Ctrl-C
            )
        self._control.setblocking(False)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    async def fork(self, folder: Path, limits: Limits) -> Process:
        """A new process. One call at a time, so that the request never has to wait for room."""
        with ExitStack() as undo:
            ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
            for end in (*ours, *theirs):
                undo.enter_context(end)
            try:
                socket.send_fds(self._control, [bytes(folder)], [end.fileno() for end in theirs])
                for end in theirs:
                    end.close()
                streams = []
                for end in ours:
                    streams.append(await asyncio.open_connection(sock=end))
                    undo.callback(streams[-1][1].close)
                leash, channel, printed = streams
                pid = await _number(leash[0])
            except (EOFError, ConnectionError) as error:
                raise LostError from error
            undo.pop_all()
        return _Fork(self, pid, leash, channel, printed, folder, limits)

    async def close(self) -> str:
        """End the template, which ends its forks. Returns the last line that it printed."""
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()
        overdue = asyncio.get_running_loop().call_later(_PATIENCE, self._process.kill)
        while self.alive:  # noqa: ASYNC110 (a thread could not start while the interpreter exits)
            await asyncio.sleep(0.005)
        overdue.cancel()
        assert self._process.stderr
        if self._process.stderr.closed:
            return ""
        with self._process.stderr as printed:
            os.set_blocking(printed.fileno(), False)
            return (printed.read() or b"").decode(errors="replace").strip().rpartition("\n")[2]


class _Fork(Process):
    def __init__(
        self,
        template: Template,
        pid: int,
        leash: _Streams,
        channel: _Streams,
        printed: _Streams,
        folder: Path,
        limits: Limits,
    ) -> None:
        super().__init__(*channel, printed[0], pid, folder, limits)
        self._template = template
        self._leash = leash
        self._writers = [writer for _, writer in (leash, channel, printed)]

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def freeze(self, frozen: bool) -> None:
        self._signal(signal.SIGSTOP if frozen else signal.SIGCONT)

    def _signal(self, number: int) -> None:
        # A live template reaps a fork only when told to, so until then the id is not reused.
        if self._stopping is None and self._template.alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def _kill(self) -> int | None:
        reader, writer = self._leash
        writer.write(b"kill")
        try:
            return await asyncio.wait_for(_number(reader), _PATIENCE)
        except (EOFError, OSError):  # the template died, and took its forks along
            return None

    def _disconnect(self) -> None:
        for writer in self._writers:
            writer.transport.abort()


async def _number(leash: asyncio.StreamReader) -> int:
    return int(wire.NUMBER.unpack(await leash.readexactly(wire.NUMBER.size))[0])
