"""The guest's entry point, and the fork server that forks a kernel for each request."""

from __future__ import annotations

import gc
import importlib
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
from PIL import Image

from . import confine, interpreter, wire
from .interpreter import RESERVE_BYTES, CellInterpreter, HostChannel

_PR_SET_PDEATHSIG = 1
_PRELOADED_MODULES = ("numpy.random", "PIL.ImageDraw", "PIL.ImageFont", "resource", "statistics")


class _ChildProcess(NamedTuple):
    """The fork server's record of a kernel that it forked."""

    pid: int
    control: socket.socket
    folder: Path


def main(mode: str, extension_folder: str) -> None:
    """Run as a fork server or, if `mode` is "kernel", as a single kernel."""
    os.environ.pop("LD_LIBRARY_PATH", None)
    del sys.argv[1:]
    extend = interpreter.load_extension(Path(extension_folder)) if extension_folder else None
    if mode == "kernel":
        _run_kernel(extend, has_fork_server=False)
    for name in _PRELOADED_MODULES:
        importlib.import_module(name)
    Image.preinit()
    run_fork_server(lambda: _run_kernel(extend, has_fork_server=True))


def run_fork_server(kernel: Callable[[], NoReturn]) -> None:
    """Fork a kernel for each request on standard input, until the host closes it or dies.

    A request is a work directory's path and three sockets: control, the kernel's channel, and its
    output. The server writes the kernel's pid to the control socket. When the host writes there,
    the kernel is killed and its exit status is sent. If the socket just closes, the host is gone,
    so the work directory is removed as well.
    """
    control, host = socket.socket(fileno=os.dup(0)), os.getppid()
    children: dict[int, _ChildProcess] = {}
    gc.freeze()  # or each fork's first collection would copy the whole heap
    try:
        # The host's own forks may keep its sockets open after its death, hence the second test.
        while os.getppid() == host:
            poller = select.poll()
            for descriptor in (*children, control.fileno()):
                poller.register(descriptor, select.POLLIN)
            for descriptor, _ in poller.poll(1000):
                if descriptor in children:
                    _kill_child(children.pop(descriptor))
                    continue
                folder, received, _, _ = socket.recv_fds(control, 4096, 3)
                if not folder:
                    return
                child_control, channel, output = received
                pid = _fork_kernel(
                    kernel, channel, output, close=[control.fileno(), child_control, *children]
                )
                children[child_control] = _ChildProcess(
                    pid, socket.socket(fileno=child_control), Path(os.fsdecode(folder))
                )
                _send_int(children[child_control], pid)
    finally:
        for child in children.values():
            _kill_child(child)


def _fork_kernel(
    kernel: Callable[[], NoReturn], channel: int, output: int, close: list[int]
) -> int:
    """Fork a child that runs `kernel` on the given descriptors and dies with the fork server."""
    server_pid = os.getpid()
    if pid := os.fork():
        os.close(channel)
        os.close(output)
        return pid
    try:
        os.setsid()
        confine.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for standard, descriptor in enumerate((channel, channel, output)):
            os.dup2(descriptor, standard)
        for descriptor in (*close, channel, output):
            os.close(descriptor)
        if os.getppid() == server_pid:
            kernel()
    finally:
        os._exit(1)


def _kill_child(child: _ChildProcess) -> None:
    os.kill(child.pid, signal.SIGKILL)
    with suppress(OSError):  # processes that unconfined code started
        os.killpg(child.pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
    try:
        request = child.control.recv(16, socket.MSG_DONTWAIT)
    except OSError:
        request = b""
    if not request:
        confine.remove_work_dir(child.folder)
    _send_int(child, status)
    child.control.close()


def _send_int(child: _ChildProcess, number: int) -> None:
    with suppress(OSError):
        child.control.sendall(wire.STATUS_INT.pack(number))


def _run_kernel(extend: interpreter.ExtensionFactory | None, has_fork_server: bool) -> NoReturn:
    """Confine this process, then run the host's cells until the host disconnects.

    Messages use descriptors 0 and 1, and printed output goes to descriptor 2.
    """
    status = 1
    try:
        channel = HostChannel()
        setup = wire.KernelSetup(*channel.receive())
        os.chdir(setup.folder)
        for name in ("HOME", "USERPROFILE", "TMPDIR"):
            os.environ[name] = setup.folder
        np.random.seed()  # `random` reseeds itself in a fork; NumPy does not
        try:
            confine.set_resource_limits(setup.memory_bytes + RESERVE_BYTES, setup.file_bytes)
            if setup.confined:
                confine.confine_process(Path(setup.folder))
        except OSError as error:
            channel.send(f"Linux refused: {error}")
        else:
            channel.send(None)
            CellInterpreter(channel, setup, has_fork_server, extend).serve()
    except EOFError:
        status = 0
    except MemoryError:
        status = wire.OUT_OF_MEMORY_STATUS
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
