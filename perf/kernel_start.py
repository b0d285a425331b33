"""Measures kernel start-up time against ipykernel's, and checks 32 concurrent kernels.

    python perf/kernel_start.py [--ipykernel-python PYTHON]

ipykernel is not a dependency of this project: install it here, or name an interpreter that has it.
Start-up ends when the first cell returns. By then our kernel is sandboxed and has its whole API,
with NumPy, SciPy and Matplotlib. ipykernel loads nothing extra, and is started by jupyter_client
over local sockets.
"""

from __future__ import annotations

import argparse
import asyncio
import statistics
import subprocess
import sys
import time

from PIL import Image as PIL

from openvlharness.agents.code.kernel.session import KernelSession
from openvlharness.agents.code.settings import CodeSection
from openvlharness.backends.protocols import SpatialBackends
from openvlharness.context import Context
from openvlharness.media.decode import image_from_pil
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.sandbox.kernel import Sandbox

MOST_RATIO = 0.1
AT_ONCE = 32
IPYKERNEL = """
import tempfile, time
from jupyter_client import KernelManager

with tempfile.TemporaryDirectory() as folder:
    started = time.perf_counter()
    manager = KernelManager(transport="ipc", ip=f"{folder}/socket")
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(60)
    client.execute_interactive("x = 1")
    print(time.perf_counter() - started)
    client.stop_channels()
    manager.shutdown_kernel(now=True)
"""
MARK = """
assert "mine" not in globals() and not hasattr(np, "mine")
mine = np.mine = InputImages[0].getpixel((0, 0))[0]
with open("mine.txt", "x") as file:
    file.write(str(mine))
"""
RECALL = "ReturnAnswer([mine, np.mine, int(open('mine.txt').read())])"


def session_with(shade: int, sandbox: Sandbox) -> KernelSession:
    session = KernelSession(sandbox, SpatialBackends(), CodeSection())
    session.add([image_from_pil(PIL.new("RGB", (640, 360), (shade,) * 3), "input", PixelCache())])
    return session


async def time_our_kernel(sandbox: Sandbox) -> float:
    async with session_with(0, sandbox) as session:
        started = time.perf_counter()
        outcome = await session.run("x = 1", Context())
        assert outcome.new_names == ["x"], outcome
        return time.perf_counter() - started


async def time_ipykernel(python: str) -> float:
    ran = await asyncio.to_thread(subprocess.run, [python, "-c", IPYKERNEL], capture_output=True)
    if ran.returncode:
        sys.exit(f"{python} cannot start ipykernel: {ran.stderr.decode().splitlines()[-1]}")
    return float(ran.stdout)


async def is_isolated(shade: int, sandbox: Sandbox, all_marked: asyncio.Barrier) -> bool:
    async with session_with(shade, sandbox) as session:
        await session.run(MARK, Context())
        await all_marked.wait()
        answer = (await session.run(RECALL, Context())).answer
        return answer is not None and answer.value == [shade] * 3


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ipykernel-python", default=sys.executable)
    parser.add_argument("--runs", type=int, default=9)
    args, sandbox = parser.parse_args(), Sandbox()
    try:
        print(
            f"the first kernel, which starts the template: {await time_our_kernel(sandbox):.2f} s"
        )
        await time_ipykernel(args.ipykernel_python)  # compiles its modules
        runs = [
            (await time_our_kernel(sandbox), await time_ipykernel(args.ipykernel_python))
            for _ in range(args.runs)
        ]
        own, other = (statistics.median(column) for column in zip(*runs, strict=True))
        print(f"ours {own * 1000:.0f} ms, ipykernel {other * 1000:.0f} ms: ratio {own / other:.3f}")

        started, barrier = time.perf_counter(), asyncio.Barrier(AT_ONCE)
        kept = await asyncio.gather(*(is_isolated(n, sandbox, barrier) for n in range(AT_ONCE)))
        seconds = time.perf_counter() - started
        print(f"{sum(kept)} of {AT_ONCE} kernels at once kept their own state, in {seconds:.2f} s")
    finally:
        await sandbox.close()
    return int(own / other >= MOST_RATIO or not all(kept))


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
