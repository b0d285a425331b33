"""Kernel processes, descriptors and directories are created lazily and never leaked."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from openvlharness.base.errors import UnavailableError
from openvlharness.sandbox import process
from openvlharness.sandbox.kernel import Sandbox
from openvlharness.sandbox.process import SandboxLimits

SPIN = "open('began', 'w').close()\nsum(range(10**15))"


@pytest.fixture
def scratch_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def count_open_descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


async def test_close_leaves_nothing(
    scratch_folder, process_info, cell_output, process_state, wait_until
):
    before = count_open_descriptors()
    sandbox = Sandbox()
    async with sandbox.open() as idle, sandbox.open() as busy:
        mess = "os.mkdir('shut', 0)\nfor _ in range(1500): os.mkdir('deep'); os.chdir('deep')"
        first, template, _ = await process_info(idle)
        second, _, folder = await process_info(busy)
        await cell_output(idle, mess)
        running = asyncio.create_task(busy.run(SPIN))
        await wait_until((folder / "began").exists)
        await sandbox.close()
        assert [process_state(pid) for pid in (first, second, template)] == [None] * 3
        assert not list(scratch_folder.iterdir())
        assert count_open_descriptors() <= before
        assert (await running).error.kind == "crash"
        with pytest.raises(RuntimeError, match="closed"):
            await idle.run("pass")
    await sandbox.close()


async def test_cancelling_kills_the_cell(kernel, process_info, process_state, wait_until):
    pid, _, folder = await process_info(kernel)
    running = asyncio.create_task(kernel.run(SPIN))
    await wait_until((folder / "began").exists)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert process_state(pid) is None
    result = await kernel.run("print(1)")
    assert (result.output, result.restarted) == ("1\n", True)


async def test_cancelling_at_any_moment_leaves_nothing(scratch_folder, cell_output):
    async def use():
        async with sandbox.open() as kernel:
            await cell_output(kernel, "pass")

    before = count_open_descriptors()
    sandbox = Sandbox()
    for step in range(60):
        if step == 10:
            await use()
        task = asyncio.create_task(use())
        await asyncio.sleep(step / 3000)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.exception() is None
    await use()
    await sandbox.close()
    assert not list(scratch_folder.iterdir())
    assert count_open_descriptors() <= before


async def test_a_dead_fork_server_is_restarted(kernel, process_info, process_state, wait_until):
    pid, template, folder = await process_info(kernel)
    os.kill(template, signal.SIGKILL)
    await wait_until(lambda: process_state(pid) is None)
    result = await kernel.run("print(1)")
    assert (result.output, result.error, result.restarted) == ("1\n", None, True)
    assert not folder.exists()


async def test_a_fork_server_that_cannot_start_reports_why(monkeypatch, scratch_folder, sandbox):
    monkeypatch.setattr(process, "_library_paths", list)
    with pytest.raises(UnavailableError, match="No module named 'numpy'"):
        await sandbox.open().__aenter__()
    assert not list(scratch_folder.iterdir())


async def test_nothing_outlives_a_killed_host(process_state, wait_until):
    code = f"""if True:
        import asyncio
        from openvlharness.sandbox.kernel import Sandbox

        async def main():
            async with Sandbox().open() as kernel:
                where = await kernel.run("import os; print(os.getpid(), os.getppid(), os.getcwd())")
                print(where.output, flush=True)
                await kernel.run({SPIN!r})

        asyncio.run(main())
    """
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as host:
        try:
            pid, template, folder = host.stdout.readline().strip().split(maxsplit=2)
            await wait_until(Path(folder, "began").exists)
        finally:
            host.kill()
    await wait_until(lambda: process_state(pid) is None and process_state(template) is None)
    assert not Path(folder).exists()


def test_closing_works_while_the_interpreter_exits(run_python):
    code = """
        import asyncio, atexit, os, threading
        from openvlharness.sandbox.kernel import Sandbox

        loop, sandbox = asyncio.new_event_loop(), Sandbox()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        wait = lambda work: asyncio.run_coroutine_threadsafe(work, loop).result(60)
        opened = sandbox.open()
        folder = wait(wait(opened.__aenter__()).run("import os; print(os.getcwd())")).output.strip()
        atexit.register(lambda: print(wait(sandbox.close()), os.path.exists(folder)))
    """
    assert run_python(code) == "None False"


async def test_child_processes_of_unconfined_code_are_killed(
    unconfined_sandbox, cell_output, process_state, wait_until
):
    async with unconfined_sandbox.open() as kernel:
        pid = await cell_output(
            kernel, "import subprocess; print(subprocess.Popen(['sleep', '99']).pid)"
        )
        assert process_state(pid)
    await wait_until(lambda: process_state(pid) is None)


async def test_spawned_kernels_work_as_on_macos_and_windows(
    unconfined_sandbox, process_info, process_state
):
    async def double(array):
        return 2 * array

    unconfined_sandbox._can_fork = False
    async with unconfined_sandbox.open(SandboxLimits(seconds=1), {"double": double}) as kernel:
        pid, parent, folder = await process_info(kernel)
        assert parent == os.getpid()
        result = await kernel.run("import numpy as np; a = np.eye(2); show(a); print(double(a)[0])")
        assert (result.output, len(result.figures)) == ("[2. 0.]\n", 1)
        for code, killed in (("while True: pass", False), (SPIN, True)):
            result = await kernel.run(code)
            assert (result.error.kind, result.restarted) == ("timeout", killed)
        assert process_state(pid) is None
        assert not folder.exists()
        assert (await kernel.run("print(1)")).output == "1\n"


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_importing_is_light_and_needs_no_linux(run_python, platform):
    code = """
        import asyncio, ctypes, secrets, shutil, sys, tempfile
        sys.platform = sys.argv[1]
        sys.modules["resource"] = sys.modules["fcntl"] = None
        from openvlharness.sandbox.guest.confine import confinement_problem
        print(confinement_problem(), {"numpy", "PIL"} & set(sys.modules))
    """
    assert run_python(code, platform) == "confinement needs Linux set()"
