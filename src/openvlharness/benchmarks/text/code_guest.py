"""Sandbox script that runs a program on standard input, or calls one of its functions.

This file is sent to the sandbox as source text, so it must not import the package. The host also
uses `encode_value` and `decode_value`. The expected output never enters the sandbox.
"""

import atexit
import json
import linecache
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from types import ModuleType
from typing import Any

FILENAME = "program.py"
MAX_STDERR_BYTES = 1 << 16


def encode_value(value: object) -> bytes:
    """Serialize a value as JSON, keeping the tuples, sets and key types that affect equality."""

    def encode(item: Any) -> object:
        if item is None or isinstance(item, int | float | str):
            return item
        if isinstance(item, list):
            return [encode(each) for each in item]
        if isinstance(item, dict):
            return {"dict": [[encode(key), encode(each)] for key, each in item.items()]}
        if isinstance(item, tuple | set | frozenset):
            return {"tuple" if isinstance(item, tuple) else "set": [encode(each) for each in item]}
        if hasattr(item, "tolist"):  # NumPy's
            return encode(item.tolist())
        with suppress(Exception):  # a Fraction or a Decimal may equal a plain number
            return next(number for number in (int(item), float(item)) if number == item)
        return {"other": repr(item)[:200]}

    return json.dumps(encode(value)).encode()


def decode_value(data: bytes) -> Any:
    """Deserialize the output of `encode_value`."""

    def decode(tagged: dict[str, Any]) -> object:
        ((kind, items),) = tagged.items()
        constructors: dict[str, Any] = {"dict": dict, "tuple": tuple, "set": frozenset}
        return constructors[kind](items) if kind in constructors else {"an object": items}

    return json.loads(data, object_hook=decode, parse_int=parse_big_int)


def parse_big_int(digits: str) -> int:
    """Parse an integer, also beyond the 4,300 digits that `int` accepts by default."""
    if len(digits) > 100_000:
        raise ValueError("a number is too long")
    return int(digits if len(digits) < 600 else Decimal(digits))


def main(request: dict[str, Any], report: Callable[[object], None]) -> None:
    """Run the program, and report its exit status, stdout, stderr and encoded return value."""
    stdout, stderr = _open_streams(request["stdin"])
    streams, real_exit = (sys.stdout, sys.stderr), os._exit
    result = None

    def finish(status: int) -> None:
        stdout.seek(0)
        stderr.seek(max(0, os.fstat(stderr.fileno()).st_size - MAX_STDERR_BYTES))
        report((status & 0xFF, stdout.read(), stderr.read(), result))
        real_exit(0)

    os._exit = finish  # type: ignore[assignment]  # or its output would be lost
    atexit._clear()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    status = 0
    try:
        result = _run(request)
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        if not isinstance(stop.code, int | None):
            os.write(2, f"{stop.code}\n".encode(errors="replace"))
    except BaseException as error:
        status = 1
        traceback.clear_frames(error.__traceback__)
        _print_traceback(error)
    while busy := [t for t in threading.enumerate()[1:] if t.is_alive() and not t.daemon]:
        threading._shutdown()  # type: ignore[attr-defined]  # also ends idle pools
        for thread in busy:
            thread.join()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, *streams):
        with suppress(Exception):
            stream.flush()
    _flush_open_writers()
    finish(status)


def _open_streams(stdin: bytes) -> tuple[Any, Any]:
    """Redirect descriptors 0, 1 and 2 to real files, and return stdout and stderr for reading."""
    Path("stdin").write_bytes(stdin)
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        mode = os.O_WRONLY | os.O_CREAT if descriptor else os.O_RDONLY
        os.dup2(os.open(name, mode), descriptor)
        stream = os.fdopen(descriptor, "w" if descriptor else "r", encoding="utf-8", closefd=False)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    return Path("stdout").open("rb"), Path("stderr").open("rb")


def _run(request: dict[str, Any]) -> bytes | None:
    code, function = request["code"], request["function"]
    module = ModuleType("solution" if function else "__main__")
    module.__file__, sys.argv[:] = FILENAME, [FILENAME]
    sys.modules[module.__name__] = module
    linecache.cache[FILENAME] = (len(code), None, code.splitlines(True), FILENAME)
    names = vars(module)
    exec(request["prelude"], names)
    exec(compile(code, FILENAME, "exec", dont_inherit=True), names)
    if not function:
        return None
    if hasattr(names.get("Solution"), function):
        call = getattr(names["Solution"](), function)
    elif not callable(call := names.get(function)):
        raise NameError(f"the program defines no function {function}")
    value = call(*decode_value(request["arguments"]))
    return encode_value(list(value) if isinstance(value, tuple) else value)


def _flush_open_writers() -> None:
    """Flush files that the program left open, such as `open(1, "w")`, as Python does at exit."""
    for value in list(vars(sys.modules["__main__"]).values()):
        writer: Any = getattr(value, "__self__", value) if type(value) is type(len) else value
        if type(writer).__module__ == "_io":
            with suppress(Exception):
                writer.flush()


def _print_traceback(error: BaseException) -> None:
    """Print the program's traceback to stderr, without this script's own frames."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != FILENAME:
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames, limit=-20)
    with suppress(Exception):
        sys.stderr.flush()
    with suppress(OSError):
        os.write(2, "".join(lines).encode(errors="replace"))
