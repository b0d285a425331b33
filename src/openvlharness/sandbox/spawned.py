"""Unconfined kernels on macOS and Windows, where forking is unsafe or absent: fresh processes."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
from asyncio.subprocess import SubprocessStreamProtocol
from contextlib import suppress
from pathlib import Path

from openvlharness.sandbox import launch
from openvlharness.sandbox.cells import Limits
from openvlharness.sandbox.process import Process


async def spawn(folder: Path, limits: Limits, extension: Path | None) -> Process:
    loop = asyncio.get_running_loop()
    transport, streams = await loop.subprocess_exec(
        lambda: SubprocessStreamProtocol(1 << 16, loop),
        *launch.command("kernel", extension),
        env=launch.environment(),
        start_new_session=True,
    )
    return _Spawn(transport, streams, folder, limits)


class _Spawn(Process):
    def __init__(
        self,
        transport: asyncio.SubprocessTransport,
        streams: SubprocessStreamProtocol,
        folder: Path,
        limits: Limits,
    ) -> None:
        assert streams.stdout
        assert streams.stdin
        assert streams.stderr
        pid = transport.get_pid()
        super().__init__(streams.stdout, streams.stdin, streams.stderr, pid, folder, limits)
        self._transport = transport

    def interrupt(self) -> None:
        if sys.platform != "win32":  # there, an overdue cell can only be killed
            self._signal(signal.SIGINT)

    def freeze(self, frozen: bool) -> None:
        """Left running: with no template to end it, a frozen process could outlive the host."""

    def _signal(self, number: int) -> None:
        if self._transport.get_returncode() is None:
            with suppress(OSError):
                os.killpg(self.pid, number)

    async def _kill(self) -> int | None:
        if sys.platform == "win32":
            with suppress(OSError):
                self._transport.kill()
        else:
            self._signal(signal.SIGKILL)
        # asyncio's own wait() also waits for the pipes, which unconfined code may have handed on.
        while self._transport.get_returncode() is None:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        return self._transport.get_returncode()

    def _disconnect(self) -> None:
        self._transport.close()
