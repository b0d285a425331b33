"""The guest's entry point, and the fork server that starts a kernel for each request and reaps
it.
"""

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

# MERGED The warm template: it forks a kernel for each request, and outlives every one of them.
# MERGED
# MERGED A request is a folder's path and three sockets: a leash, the kernel's channel and its output. The
# MERGED template writes the fork's id to the leash. When the host answers there, the fork is killed and its
# MERGED exit status sent. If the leash just drops, the host is gone, and the folder is removed as well.


_PR_SET_PDEATHSIG = 1


class _ChildProcess(NamedTuple):
    pid: int
    control: socket.socket
    folder: Path


def run_fork_server(kernel: Callable[[], NoReturn]) -> None:
    """Serve the control socket, which is standard input, until the host closes it or dies."""
    control, host = socket.socket(fileno=os.dup(0)), os.getppid()
    forks: dict[int, _ChildProcess] = {}
    gc.freeze()  # or each fork's first collection would copy the whole heap
    try:
        # The host's own forks may keep its sockets open after its death, hence the second test.
        while os.getppid() == host:
            watched = select.poll()
            for descriptor in (*forks, control.fileno()):
                watched.register(descriptor, select.POLLIN)
            for descriptor, _ in watched.poll(1000):
                if descriptor in forks:
                    _kill_child(forks.pop(descriptor))
                    continue
                folder, received, _, _ = socket.recv_fds(control, 4096, 3)
                if not folder:
                    return
                leash, channel, output = received
                pid = _fork_kernel(kernel, channel, output, close=[control.fileno(), leash, *forks])
                forks[leash] = _ChildProcess(
                    pid, socket.socket(fileno=leash), Path(os.fsdecode(folder))
                )
                _send_int(forks[leash], pid)
    finally:
        for fork in forks.values():
            _kill_child(fork)


def _fork_kernel(
    kernel: Callable[[], NoReturn], channel: int, output: int, close: list[int]
) -> int:
    template = os.getpid()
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
        if os.getppid() == template:
            kernel()
    finally:
        os._exit(1)


def _kill_child(fork: _ChildProcess) -> None:
    os.kill(fork.pid, signal.SIGKILL)
    with suppress(OSError):  # what unconfined code started
        os.killpg(fork.pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(fork.pid, 0)[1])
    try:
        asked = fork.control.recv(16, socket.MSG_DONTWAIT)
    except OSError:
        asked = b""
    if not asked:
        confine.remove_work_dir(fork.folder)
    _send_int(fork, status)
    fork.control.close()


def _send_int(fork: _ChildProcess, number: int) -> None:
    with suppress(OSError):
        fork.control.sendall(wire.STATUS_INT.pack(number))


_PRELOADED_MODULES = ("numpy.random", "PIL.ImageDraw", "PIL.ImageFont", "resource", "statistics")


def main(mode: str, extension_folder: str) -> None:
    os.environ.pop("LD_LIBRARY_PATH", None)
    del sys.argv[1:]
    extend = interpreter.load_extension(Path(extension_folder)) if extension_folder else None
    if mode == "kernel":
        _run_kernel(extend, watched=False)
    for name in _PRELOADED_MODULES:
        importlib.import_module(name)
    Image.preinit()
    run_fork_server(lambda: _run_kernel(extend, watched=True))


def _run_kernel(extend: interpreter.ExtensionFactory | None, watched: bool) -> NoReturn:
    """Talk on descriptors 0 and 1, and print to 2. `watched`: by a template, which ends it."""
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
            CellInterpreter(channel, setup, watched, extend).serve()
    except EOFError:
        status = 0
    except MemoryError:
        status = wire.OUT_OF_MEMORY_STATUS
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
