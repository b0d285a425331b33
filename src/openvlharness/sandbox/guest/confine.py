"""Irreversible confinement of a kernel by resource limits, Landlock and seccomp, and the removal
of its work directory.
"""

from __future__ import annotations

import ctypes
import errno
import os
import secrets
import shutil
import struct
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


def call_libc(function: str, *arguments: int | bytes | ctypes.Array[ctypes.c_char] | None) -> int:
    """Call a libc function with integer or pointer arguments, raising `OSError` on failure."""
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def prctl(option: int, first: int, second: int | bytes | None = 0) -> None:
    call_libc("prctl", option, first, second, 0, 0)


_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # Landlock's, on any architecture

_WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_DIR, _REMOVE_FILE = (1 << bit for bit in range(1, 6))
_MAKE_DIR, _MAKE_FILE, _REFER, _TRUNCATE = 1 << 7, 1 << 8, 1 << 13, 1 << 14

_ON_FILES = _READ_FILE | _WRITE_FILE | _TRUNCATE
_READ = _READ_FILE | _READ_DIR
_WRITE = _READ | _ON_FILES | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_FILE | _REFER


def landlock_version() -> int:
    """The Linux kernel's Landlock ABI version, or 0 if Landlock is unavailable."""
    try:
        return call_libc("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def landlock_restrict(readable: Iterable[Path], writable: Iterable[Path], abi: int) -> None:
    """Use Landlock to deny this process all file access outside the given paths.

    TCP, signals and abstract sockets are denied too if the ABI can. The seccomp filter covers what
    older ABIs cannot.
    """
    files = (1 << {1: 13, 2: 14, 3: 15, 4: 15}.get(abi, 16)) - 1
    tcp = 0b11 if abi >= 4 else 0
    signals_and_abstract_sockets = 0b11 if abi >= 6 else 0
    handled = struct.pack("=QQQ", files, tcp, signals_and_abstract_sockets)
    ruleset = call_libc("syscall", _CREATE_RULESET, handled, len(handled), 0)
    try:
        for paths, rights in ((readable, _READ), (writable, _WRITE)):
            for path in paths:
                _add_landlock_rule(ruleset, path, rights & files)
        call_libc("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _add_landlock_rule(ruleset: int, path: Path, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError:  # not on this system
        return
    try:
        rule = struct.pack("=Qi", rights if path.is_dir() else rights & _ON_FILES, descriptor)
        call_libc("syscall", _ADD_RULE, ruleset, 1, rule, 0)
    finally:
        os.close(descriptor)


ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # the columns of syscalls.txt

_PR_SET_SECCOMP, _MODE_FILTER = 22, 2
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_KILL, _ERRNO, _ALLOW = 0x80000000, 0x00050000, 0x7FFF0000
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data
_FIRST_MODERN_CALL = 424


class _ArgumentFilter(NamedTuple):
    """A seccomp condition: a system call argument's low 32 bits, masked, must be in `values`."""

    argument: int
    values: tuple[int, ...]
    mask: int = 0xFFFFFFFF


def seccomp_available() -> bool:
    try:
        prctl(_PR_SET_SECCOMP, _MODE_FILTER, None)
    except OSError as error:  # a kernel with filters gets as far as reading the null pointer
        return error.errno == errno.EFAULT
    return False


def allowed_syscalls(machine: str) -> dict[str, int]:
    """The allowlist in `syscalls.txt`, as system call numbers by name for one architecture."""
    column = 1 + list(ARCHITECTURES).index(machine)
    lines = Path(__file__).with_name("syscalls.txt").read_text().splitlines()
    rows = [line.split() for line in lines if line and not line.startswith("#")]
    return {row[0]: int(row[column]) for row in rows if row[column] != "-"}


def build_seccomp_filter(machine: str, pid: int) -> bytes:
    """Compile the system call allowlist to a classic BPF program for the process `pid`."""
    conditions = _argument_filters(pid)
    steps = [
        _bpf_instruction(_LOAD, _ARCHITECTURE),
        _bpf_instruction(_IF_EQUAL, ARCHITECTURES[machine], then=1),
        _bpf_instruction(_RETURN, _KILL),
        _bpf_instruction(_LOAD, _NUMBER),
    ]
    for name, number in allowed_syscalls(machine).items():
        body = [
            step for only in conditions.get(name, ()) for step in _compile_argument_filter(only)
        ]
        body.append(_bpf_instruction(_RETURN, _ALLOW))
        steps += [_bpf_instruction(_IF_EQUAL, number, otherwise=len(body)), *body]
    # Told that clone3, openat2 and their like do not exist, libc falls back to the older calls.
    steps += [
        _bpf_instruction(_IF_AT_LEAST, _FIRST_MODERN_CALL, otherwise=1),
        _bpf_instruction(_RETURN, _ERRNO | errno.ENOSYS),
        _bpf_instruction(_RETURN, _ERRNO | errno.EPERM),
    ]
    return b"".join(steps)


def install_seccomp_filter(steps: bytes) -> None:
    held = ctypes.create_string_buffer(steps)
    header = struct.pack("HP", len(steps) // 8, ctypes.addressof(held))
    prctl(_PR_SET_SECCOMP, _MODE_FILTER, header)


def _argument_filters(pid: int) -> Mapping[str, list[_ArgumentFilter]]:
    """The system calls that seccomp allows only with certain arguments, and their conditions."""
    clone_thread, unix, stream = 0x10000, 1, 1
    to_itself = [_ArgumentFilter(0, (pid,))]
    on_itself = [_ArgumentFilter(0, (0, pid))]
    # Before ABI 3, Landlock lets a file be emptied by an open that does not ask to write.
    modes = (os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_WRONLY | os.O_TRUNC, os.O_RDWR | os.O_TRUNC)
    return {
        "clone": [_ArgumentFilter(0, (clone_thread,), clone_thread)],
        "kill": to_itself,
        "tkill": to_itself,
        "tgkill": to_itself,
        "prlimit64": on_itself,
        "sched_setaffinity": on_itself,
        "open": [_ArgumentFilter(1, modes, os.O_ACCMODE | os.O_TRUNC)],
        "openat": [_ArgumentFilter(2, modes, os.O_ACCMODE | os.O_TRUNC)],
        # asyncio needs a pair. A datagram one could be aimed at any other socket.
        "socketpair": [_ArgumentFilter(0, (unix,)), _ArgumentFilter(1, (stream,), 0xF)],
        # Duplicates, flags and locks; not F_SETOWN, which sends signals.
        "fcntl": [_ArgumentFilter(1, (*range(8), 1030))],
        # TCGETS, FIONREAD, FIONBIO, FIONCLEX, FIOCLEX
        "ioctl": [_ArgumentFilter(1, (0x5401, 0x541B, 0x5421, 0x5450, 0x5451))],
    }


def _compile_argument_filter(only: _ArgumentFilter) -> list[bytes]:
    count = len(only.values)
    return [
        _bpf_instruction(_LOAD, _ARGUMENTS + 8 * only.argument),
        _bpf_instruction(_AND, only.mask),
        *(
            _bpf_instruction(_IF_EQUAL, value, then=count - index)
            for index, value in enumerate(only.values)
        ),
        _bpf_instruction(_RETURN, _ERRNO | errno.EPERM),
    ]


def _bpf_instruction(code: int, operand: int, then: int = 0, otherwise: int = 0) -> bytes:
    """Encode one BPF instruction. `then` and `otherwise` are the jump offsets of a test."""
    return struct.pack("=HBBI", code, then, otherwise, operand)


_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
_MAX_OPEN_FILES = 256
_SYSTEM_PATHS = (
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/usr/local/lib",
    "/usr/share/fonts",
    "/usr/share/zoneinfo",
    "/etc/ld.so.cache",
    "/etc/localtime",
    "/etc/mime.types",
    "/dev/urandom",
    "/proc/cpuinfo",
    "/sys/devices/system/cpu",
)


def confinement_problem() -> str | None:
    """Return why code cannot be confined on this machine, or None if it can. Starts no process."""
    if sys.platform != "linux":
        return "confinement needs Linux"
    if os.uname().machine not in ARCHITECTURES or sys.maxsize < 1 << 32:
        return "confinement needs 64-bit Python on x86-64 or ARM"
    if not landlock_version():
        return "Landlock is off, or Linux is older than 5.13"
    if not seccomp_available():
        return "seccomp filters are off"
    return None


def set_resource_limits(memory_bytes: int, file_bytes: int) -> None:
    """Set this process's rlimits on memory, file size, open files and core dumps.

    The memory limit is added to what is already mapped. Limits that the platform lacks are skipped.
    """
    if sys.platform == "win32":
        return
    import resource

    limits = {
        resource.RLIMIT_FSIZE: file_bytes,
        resource.RLIMIT_NOFILE: _MAX_OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    if sys.platform == "linux":
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limits[resource.RLIMIT_AS] = pages * resource.getpagesize() + memory_bytes
        with suppress(OSError):  # if the machine runs out, a kernel should die before its host
            Path("/proc/self/oom_score_adj").write_text("1000")
    for kind, value in limits.items():
        _, ceiling = resource.getrlimit(kind)
        value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
        resource.setrlimit(kind, (value, value))


def confine_process(folder: Path) -> None:
    """Irreversibly drop this process's capabilities, and apply Landlock and seccomp.

    The process must have one thread. Raises `OSError` if any step fails.
    """
    calls = build_seccomp_filter(os.uname().machine, os.getpid())
    prctl(_PR_SET_NO_NEW_PRIVS, 1)
    call_libc("capset", struct.pack("=Ii", _CAPABILITY_VERSION_3, 0), bytes(24))
    landlock_restrict(_readable_paths(), [folder, Path(os.devnull)], landlock_version())
    install_seccomp_filter(calls)


def _readable_paths() -> list[Path]:
    """The library directories and system files that a confined kernel may read.

    Never a whole prefix or all of `sys.path`, since either may be a project or a home directory.
    """
    paths = [Path(path) for path in _SYSTEM_PATHS]
    paths += {
        Path(prefix, name)
        for prefix in (sys.base_prefix, sys.base_exec_prefix)
        for name in ("lib", sys.platlibdir)
    }
    for entry in map(Path, sys.path):
        if entry.name in ("site-packages", "dist-packages"):
            paths.append(entry)
        else:
            paths += [entry / name for name in ("numpy", "numpy.libs", "PIL", "pillow.libs")]
    return paths


def remove_work_dir(root: Path) -> None:
    """Delete a kernel's work directory, even if unreadable or too deep for `shutil.rmtree`."""
    if sys.platform == "win32":
        shutil.rmtree(root, ignore_errors=True)
        return
    pending = [root]
    with suppress(OSError):
        for folder in pending:
            for entry in list(folder.iterdir()):
                if entry.is_symlink() or not entry.is_dir():
                    entry.unlink()
                else:  # moved to the top, so that paths stay short
                    entry.chmod(0o700)
                    pending.append(entry.rename(root / secrets.token_hex(8)))
        for folder in reversed(pending):
            folder.rmdir()
