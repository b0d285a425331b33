"""A cell that exceeds a limit or crashes its process fails alone, and the kernel recovers."""

import asyncio
import json
import struct

import pytest

from openvlharness.sandbox.process import SandboxLimits

SWALLOW = "while True:\n    try:\n        while True: time.sleep(9)\n    except BaseException: pass"


@pytest.mark.parametrize(
    "code", ["while True: pass", "time.sleep(999)", "while True: print('x' * 999)"]
)
async def test_a_timeout_interrupts_and_keeps_the_variables(sandbox, cell_output, code):
    async with sandbox.open(SandboxLimits(seconds=0.5)) as kernel:
        result = await kernel.run(f"import time; kept = 4; print('began', end='')\n{code}")
        assert (result.error.kind, result.error.line, result.restarted) == ("timeout", 2, False)
        assert result.output.startswith("began")
        assert await cell_output(kernel, "print(kept)") == "4"


async def test_a_cell_that_does_not_yield_is_killed(
    sandbox, kernel, cell_output, process_info, process_state
):
    async def run_away(code):
        async with sandbox.open(SandboxLimits(seconds=0.5)) as victim:
            pid, _, folder = await process_info(victim)
            result = await victim.run(f"import time; print('began', end='')\n{code}")
            assert (result.error.kind, result.restarted, result.output) == (
                "timeout",
                True,
                "began",
            )
            assert process_state(pid) is None
            assert not folder.exists()
            after = await victim.run("print('time' in globals())")
            assert (after.output, after.restarted) == ("False\n", False)

    await cell_output(kernel, "mine = 1")
    stubborn = [SWALLOW, "sum(range(10**15))", "import os; os.kill(os.getpid(), 19)"]
    async with asyncio.timeout(60):
        await asyncio.gather(*map(run_away, stubborn))
    assert await cell_output(kernel, "print(mine)") == "1"


async def test_a_huge_power_times_out(sandbox, cell_output, process_info, process_state):
    async with sandbox.open(SandboxLimits(seconds=0.5)) as kernel, asyncio.timeout(60):
        pid, *_ = await process_info(kernel)
        assert (await kernel.run("print(10**10**9)")).error.kind == "timeout"
        assert await cell_output(kernel, "print(2)") == "2"
    assert process_state(pid) is None


async def test_a_leftover_thread_is_suspended_between_cells(
    kernel, cell_output, process_info, process_state, wait_until
):
    await cell_output(kernel, "import threading; threading.Timer(0, exec, ['while 1: 0']).start()")
    pid, *_ = await process_info(kernel)
    await wait_until(lambda: process_state(pid) == "T")
    assert await cell_output(kernel, "print(threading.active_count())") == "2"


async def test_the_clock_stops_during_host_calls(sandbox):
    async def wait():
        await asyncio.sleep(1.2)

    async with sandbox.open(SandboxLimits(seconds=1), {"wait": wait}) as kernel:
        assert (await kernel.run("wait()")).error is None


async def test_endless_host_calls_end(sandbox):
    made = []

    async def ping(seconds=0):
        made.append(seconds)
        await asyncio.sleep(seconds)

    limits = SandboxLimits(seconds=1, host_calls=5, host_seconds=1)
    async with sandbox.open(limits, {"ping": ping}) as kernel, asyncio.timeout(60):
        assert "may make 5 calls" in (await kernel.run("while True: ping()")).error.message
        assert "may take 1 s" in (await kernel.run("ping(999)")).error.message
        result = await kernel.run("while True:\n    try: ping()\n    except Exception: pass")
        assert (result.error.kind, result.restarted) == ("timeout", False)
    assert len(made) == 11


async def test_printing_a_gigabyte(kernel):
    result = await kernel.run("print('a')\nfor _ in range(1000): print('x' * 10**6)\nprint('z')")
    assert result.error is None
    assert (result.output[:3], result.output[-4:]) == ("a\nx", "x\nz\n")
    assert f"{1000 * (10**6 + 1) + 4 - 65536:,} characters left out" in result.output
    assert len(result.output) < 65536 + 100


@pytest.mark.parametrize(
    "code", ["import numpy; numpy.ones(10**9)", "hoard = []\nwhile True: hoard.append([0] * 50)"]
)
async def test_running_out_of_memory(sandbox, cell_output, code):
    async with sandbox.open(SandboxLimits(memory_bytes=64 << 20)) as kernel:
        await cell_output(kernel, "kept = len(bytearray(32 << 20))")
        result = await kernel.run(code)
        assert (result.error.kind, result.restarted) == ("memory", False)
        assert await cell_output(kernel, "hoard = None; print(kept >> 20)") == "32"


async def test_variables_that_do_not_fit(sandbox, cell_output):
    async with sandbox.open(SandboxLimits(memory_bytes=16 << 20)) as kernel:
        result = await kernel.run("pass", {"data": bytes(200 << 20)})
        assert (result.error.kind, result.restarted) == ("memory", True)
        assert await cell_output(kernel, "print(1)") == "1"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("os.kill(os.getpid(), 9)", "Killed"),
        ("os._exit(0)", "exit status 0"),
        ("import ctypes; ctypes.string_at(0)", "Segmentation fault"),
        ("os.closerange(0, 99)", "died"),
    ],
)
async def test_a_crash_is_reported_and_the_kernel_restarts(kernel, cell_output, code, cause):
    result = await kernel.run(f"import os; print('last words', end='')\n{code}")
    assert (result.error.kind, result.restarted, result.output) == ("crash", True, "last words")
    assert cause in result.error.message
    assert await cell_output(kernel, "print(1)") == "1"


def encode_frame(value, *buffers):
    text = value if isinstance(value, bytes) else json.dumps(value).encode()
    sizes = struct.pack(f"<II{len(buffers)}Q", len(text), len(buffers), *map(len, buffers))
    return sizes + text + b"".join(buffers)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\xff" * 8, "too large"),
        (struct.pack("<IIQ", 2, 1, 1 << 60), "too large"),
        (encode_frame(b"\x80not json"), "malformed"),
        (encode_frame(b"[" * 100_000), "malformed"),
        (encode_frame(["array", "|O", [1]], bytes(8)), "malformed"),
        (encode_frame(["array", "<f8", [10**6, 10**6]], bytes(8)), "malformed"),
        (encode_frame(["image", "RGB", 10**5, 10**5, None], bytes(3)), "malformed"),
        (encode_frame(["image", "?", 1, 1, None], bytes(1)), "malformed"),
        (encode_frame(["list", [["bytes"], ["bytes"]]], b"once"), "malformed"),
        (encode_frame(["dict", [["list", []], 1]]), "malformed"),
        (encode_frame(["tuple", ["call", "absent", ["tuple", []], ["dict", []]]]), "unexpected"),
        (encode_frame(["tuple", ["figure", ["bytes"]]], b"<script>"), "unexpected"),
        (encode_frame(["tuple", ["done", 5, ["dict", []]]]), "unexpected"),
        (encode_frame(["tuple", [["array", "|u1", [2]], 1]], b"ab"), "unexpected"),
    ],
    ids=lambda value: value if isinstance(value, str) else "frame",
)
async def test_a_malformed_message_stops_the_kernel(kernel, cell_output, data, reason):
    code = "out = show.__self__.emit.__self__._channel._out; out.write(data); out.flush()"
    result = await kernel.run(code, {"data": data})
    assert (result.error.kind, result.restarted) == ("crash", True)
    assert reason in result.error.message
    assert await cell_output(kernel, "print(1)") == "1"


KEEP_MAPPED = (
    "f = open(str(n), 'w+b'); f.write(block); f.flush(); os.unlink(str(n));"
    "libc.mmap(None, 4096, 1, 1, f.fileno(), 0); f.close()"
)


@pytest.mark.parametrize(
    "step",
    [
        "open(str(n), 'wb').write(block)",
        "os.mkdir('d'); os.chdir('d'); open('f', 'wb').write(block)",
        "kept.append(tempfile.TemporaryFile(buffering=0)); kept[-1].write(block)",
        "[open(f'{n}-{k}', 'w').close() for k in range(64)]",
        KEEP_MAPPED,
    ],
)
async def test_a_kernel_that_fills_the_disk_is_stopped(sandbox, cell_output, process_info, step):
    start = "import ctypes, os, tempfile, time; kept, block = [], b'x' * 2**20"
    code = f"{start}; libc = ctypes.CDLL(None)\nfor n in range(12): {step}\ntime.sleep(20)"
    async with sandbox.open(SandboxLimits(disk_bytes=8 << 20)) as kernel:
        *_, folder = await process_info(kernel)
        result = await kernel.run(code)
        assert "more than 8 MiB of disk" in result.error.message
        assert result.restarted
        assert not folder.exists()
        assert await cell_output(kernel, "print(1)") == "1"


async def test_disk_use_adds_up_over_cells_but_not_over_rewrites(sandbox):
    write = "open({!r}, 'wb').write(bytes(3 << 20))".format
    async with sandbox.open(SandboxLimits(disk_bytes=8 << 20)) as kernel:
        errors = [(await kernel.run(write(name))).error for name in "aaaabc"]
    assert errors[:5] == [None] * 5
    assert "8 MiB of disk" in errors[5].message
