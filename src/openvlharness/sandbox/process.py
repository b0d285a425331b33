"""The host's handle on a kernel process: starting it, exchanging messages and capturing output.

On Linux a kernel is forked from a fork server, and elsewhere it is spawned.
"""

from __future__ import annotations

import asyncio
import codecs
import math
import os
import secrets
import signal
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from asyncio.subprocess import SubprocessStreamProtocol
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from openvlharness.base.errors import InputError
from openvlharness.sandbox.guest import confine, wire

_CHUNK_BYTES = 1 << 18
_FORK_SERVER_TIMEOUT_SECONDS = 10  # a healthy fork server answers at once
_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
# The guest is imported as a package of its own, so that none of the host's code is in it.
_BOOTSTRAP_SCRIPT = """\
import sys
mode, extension, home, *libraries = sys.argv[1:]
sys.path += [*libraries, home]
from guest.start import main
sys.path.pop()
main(mode, extension)
"""


@dataclass(frozen=True, kw_only=True)
class SandboxLimits:
    """The resource limits of a sandboxed kernel.

    Memory and disk are for the whole kernel; the others are for each cell, file or message.
    """

    seconds: float = 30
    memory_bytes: int = 2 << 30
    file_bytes: int = 64 << 20
    disk_bytes: int = 512 << 20
    output_chars: int = 65536
    figures: int = 8
    figure_side: int = 2048
    host_calls: int = 1000
    host_seconds: float = 600
    message_bytes: int = 256 << 20

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < math.inf:
                raise InputError(f"The sandbox limit {name} must be positive and finite: {value}")


class OutputCapture:
    """A reader of a kernel's printed output that keeps the head and tail of each cell's text.

    Output and results travel on separate streams, so the kernel prints `marker` where a cell's
    output ends.
    """

    def __init__(self, stream: asyncio.StreamReader, limit: int) -> None:
        self.marker = f"\0{secrets.token_hex(8)}\0"
        self._limit = limit
        self._head = self._tail = self._pending = ""
        self._length = 0
        self._complete = asyncio.Event()
        self.drain_task = asyncio.create_task(self._drain(stream))

    async def wait(self) -> None:
        """Wait until all of the current cell's output has arrived."""
        await self._complete.wait()

    @property
    def length(self) -> int:
        """The number of characters printed since the last `take`, before truncation."""
        return self._length + len(self._pending)

    def take(self) -> str:
        """Return and clear the captured output. Past `limit` characters, its middle is cut out."""
        self._append(self._pending)
        text, left_out = self._head, self._length - self._limit
        if left_out > 0:
            half = self._limit // 2
            text = f"{text[:half]}\n[... {left_out:,} characters left out ...]\n{self._tail[half:]}"
        self._head = self._tail = self._pending = ""
        self._length = 0
        if not self.drain_task.done():
            self._complete.clear()
        return text

    async def _drain(self, stream: asyncio.StreamReader) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        try:
            while chunk := await stream.read(1 << 18):
                text = self._pending + decoder.decode(chunk)
                if self.marker in text:
                    text = text.replace(self.marker, "")
                    self._complete.set()
                # The last few characters may be the start of a marker.
                self._append(text[: -len(self.marker)])
                self._pending = text[-len(self.marker) :]
        except ConnectionError:
            pass
        finally:
            self._complete.set()

    def _append(self, text: str) -> None:
        self._length += len(text)
        self._head += text[: self._limit - len(self._head)]
        self._tail = (self._tail + text)[-self._limit :]


class ProcessLostError(Exception):
    """A kernel process died or broke the wire protocol, and cannot be used again."""


async def encode_message(*message: object) -> list[wire.Buffer]:
    """Encode a message for a kernel in a thread. Raises `TypeError` for an unsupported value."""

    def work() -> list[wire.Buffer]:
        from openvlharness.sandbox.guest import values  # imports NumPy

        return wire.encode_frame(*values.encode_value(message))

    return await asyncio.to_thread(work)


class KernelProcess(ABC):
    """Base class of the host's handles on a kernel process, forked or spawned."""

    def __init__(
        self,
        channel: _Streams,
        output: asyncio.StreamReader,
        pid: int,
        folder: Path,
        limits: SandboxLimits,
    ) -> None:
        self.pid = pid
        self.folder = folder
        self.output = OutputCapture(output, limits.output_chars)
        self._reader, self._writer = channel
        self._limits = limits
        self._stopping: asyncio.Task[int | None] | None = None

    @property
    def stopped(self) -> bool:
        return self._stopping is not None and self._stopping.done()

    async def send(self, parts: list[wire.Buffer]) -> None:
        try:
            for part in parts:
                for start in range(0, len(part), _CHUNK_BYTES):
                    if self._writer.is_closing():
                        raise ProcessLostError
                    self._writer.write(memoryview(part)[start : start + _CHUNK_BYTES])
                    await self._writer.drain()
        except OSError as error:
            raise ProcessLostError from error

    async def receive(self) -> object:
        """Read and decode the kernel's next message, checking its size before allocating for it."""
        from openvlharness.sandbox.guest import values

        text_size, count = wire.FRAME_HEADER.unpack(await self._read(wire.FRAME_HEADER.size))
        if wire.is_too_large(text_size, count, 0, self._limits.message_bytes):
            raise ProcessLostError("it sent a message that is too large")
        packed_sizes = await self._read(count * wire.BUFFER_SIZE.size)
        sizes = [size for (size,) in wire.BUFFER_SIZE.iter_unpack(packed_sizes)]
        if wire.is_too_large(text_size, count, sum(sizes), self._limits.message_bytes):
            raise ProcessLostError("it sent a message that is too large")
        text = await self._read(text_size)
        buffers = [await self._read(size) for size in sizes]
        try:
            if text_size + sum(sizes) < _CHUNK_BYTES:
                return values.decode_value(text, buffers)
            return await asyncio.to_thread(values.decode_value, text, buffers)
        except ValueError as error:
            raise ProcessLostError("it sent a malformed message") from error

    async def stop(self) -> int | None:
        """Kill the process and remove its work directory, even if the caller is cancelled.

        Returns the exit status (negative for a signal), or None if it is unknown.
        """
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        return await asyncio.shield(self._stopping)

    async def _stop(self) -> int | None:
        status = await self._kill()
        # Its last output may still be in the pipe. Only unconfined code can hold the stream open.
        await asyncio.wait([self.output.drain_task], timeout=2)
        self._disconnect()
        await self.output.drain_task
        try:
            await asyncio.to_thread(confine.remove_work_dir, self.folder)
        except RuntimeError:  # no thread starts while the interpreter exits
            confine.remove_work_dir(self.folder)
        return status

    async def _read(self, size: int) -> bytearray:
        data = bytearray()
        try:
            while len(data) < size:
                data += await self._reader.readexactly(min(size - len(data), _CHUNK_BYTES))
        except (EOFError, OSError) as error:
            raise ProcessLostError from error
        return data

    @abstractmethod
    def interrupt(self) -> None:
        """Interrupt the running cell with SIGINT."""

    @abstractmethod
    def freeze(self, frozen: bool) -> None:
        """Suspend or resume the process, so that leftover threads run only during cells."""

    @abstractmethod
    async def _kill(self) -> int | None: ...

    @abstractmethod
    def _disconnect(self) -> None: ...


def guest_command(mode: Literal["fork_server", "kernel"], extension: Path | None) -> list[str]:
    """The command line that starts a fork server or a kernel.

    Python runs isolated and without `site`, so it sees no working directory, `.pth` file or
    editable install.
    """
    arguments = [mode, str(extension or ""), str(Path(__file__).parent), *_library_paths()]
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", _BOOTSTRAP_SCRIPT, *arguments]


def guest_environment() -> dict[str, str]:
    """The environment of a fork server or kernel, which inherits almost none of the host's."""
    # Some interpreters cannot start without these. The guest unsets the first after starting.
    needed = {
        key: os.environ[key] for key in ("LD_LIBRARY_PATH", "SYSTEMROOT") if key in os.environ
    }
    # A process with threads cannot be forked safely, and each thread costs address space.
    single = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "MALLOC_ARENA_MAX")
    return needed | dict.fromkeys(single, "1")


def _library_paths() -> list[str]:
    """The host's `site-packages` directories, and any others that hold NumPy or Pillow."""
    found = [Path(entry) for entry in sys.path if str(entry).endswith("-packages")]
    for spec in map(find_spec, ("numpy", "PIL")):
        if spec and spec.origin:
            found.append(Path(spec.origin).parent.parent)
    return list(dict.fromkeys(str(folder.absolute()) for folder in found))


class ForkServer:
    """A process that preloads NumPy, Pillow and any extension, and forks kernels quickly.

    It never receives a cell or a value, so nothing passes from one kernel to another through it.
    """

    def __init__(self, extension: Path | None) -> None:
        self._control, guest_ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with guest_ends:
            self._process = subprocess.Popen(
                guest_command("fork_server", extension),
                env=guest_environment(),
                cwd="/",
                stdin=guest_ends.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,  # away from the terminal and its Ctrl-C
            )
        self._control.setblocking(False)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    async def fork(self, folder: Path, limits: SandboxLimits) -> KernelProcess:
        """Fork a new kernel process. Calls must not overlap, so that the send never blocks."""
        with ExitStack() as undo:
            host_ends, guest_ends = zip(*(socket.socketpair() for _ in range(3)), strict=True)
            for end in (*host_ends, *guest_ends):
                undo.enter_context(end)
            try:
                descriptors = [end.fileno() for end in guest_ends]
                socket.send_fds(self._control, [bytes(folder)], descriptors)
                for end in guest_ends:
                    end.close()
                streams = []
                for end in host_ends:
                    streams.append(await asyncio.open_connection(sock=end))
                    undo.callback(streams[-1][1].close)
                control, channel, output = streams
                pid = await _read_int(control[0])
            except (EOFError, ConnectionError) as error:
                raise ProcessLostError from error
            undo.pop_all()
        return _ForkedProcess(self, pid, (control, channel, output), folder, limits)

    async def close(self) -> str:
        """Stop the fork server and its kernels, and return the last line of its stderr."""
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()
        loop = asyncio.get_running_loop()
        kill_timer = loop.call_later(_FORK_SERVER_TIMEOUT_SECONDS, self._process.kill)
        while self.alive:  # noqa: ASYNC110 (a thread could not start while the interpreter exits)
            await asyncio.sleep(0.005)
        kill_timer.cancel()
        assert self._process.stderr
        if self._process.stderr.closed:
            return ""
        with self._process.stderr as output:
            os.set_blocking(output.fileno(), False)
            return (output.read() or b"").decode(errors="replace").strip().rpartition("\n")[2]


class _ForkedProcess(KernelProcess):
    """A kernel forked by a `ForkServer`, which also kills and reaps it on request."""

    def __init__(
        self,
        fork_server: ForkServer,
        pid: int,
        streams: tuple[_Streams, _Streams, _Streams],
        folder: Path,
        limits: SandboxLimits,
    ) -> None:
        control, channel, output = streams
        super().__init__(channel, output[0], pid, folder, limits)
        self._fork_server = fork_server
        self._control = control
        self._writers = [writer for _, writer in streams]

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def freeze(self, frozen: bool) -> None:
        self._signal(signal.SIGSTOP if frozen else signal.SIGCONT)

    def _signal(self, number: int) -> None:
        # A live fork server reaps a kernel only on request, so until then its pid is not reused.
        if self._stopping is None and self._fork_server.alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def _kill(self) -> int | None:
        reader, writer = self._control
        writer.write(b"kill")
        try:
            return await asyncio.wait_for(_read_int(reader), _FORK_SERVER_TIMEOUT_SECONDS)
        except (EOFError, OSError):  # the fork server died, which kills its kernels
            return None

    def _disconnect(self) -> None:
        for writer in self._writers:
            writer.transport.abort()


async def _read_int(control: asyncio.StreamReader) -> int:
    return int(wire.STATUS_INT.unpack(await control.readexactly(wire.STATUS_INT.size))[0])


async def spawn_process(
    folder: Path, limits: SandboxLimits, extension: Path | None
) -> KernelProcess:
    """Start a kernel as a new Python subprocess, on platforms that have no fork server."""
    loop = asyncio.get_running_loop()
    transport, streams = await loop.subprocess_exec(
        lambda: SubprocessStreamProtocol(1 << 16, loop),
        *guest_command("kernel", extension),
        env=guest_environment(),
        start_new_session=True,
    )
    return _SpawnedProcess(transport, streams, folder, limits)


class _SpawnedProcess(KernelProcess):
    """A kernel that runs as a direct subprocess of the host."""

    def __init__(
        self,
        transport: asyncio.SubprocessTransport,
        streams: SubprocessStreamProtocol,
        folder: Path,
        limits: SandboxLimits,
    ) -> None:
        assert streams.stdout
        assert streams.stdin
        assert streams.stderr
        pid = transport.get_pid()
        super().__init__((streams.stdout, streams.stdin), streams.stderr, pid, folder, limits)
        self._transport = transport

    def interrupt(self) -> None:
        if sys.platform != "win32":  # there, an overdue cell can only be killed
            self._signal(signal.SIGINT)

    def freeze(self, frozen: bool) -> None:
        """Do nothing: with no fork server to kill it, a suspended kernel could outlive the host."""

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
        # asyncio's own wait() also waits for the pipes, which unconfined code may have passed on.
        while self._transport.get_returncode() is None:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        return self._transport.get_returncode()

    def _disconnect(self) -> None:
        self._transport.close()
