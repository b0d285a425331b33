"""What a cell cannot do. Each attempt is aimed at something the test made, and works unconfined."""

import os
import re
import select
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from openvlharness.base.errors import ConfigError
from openvlharness.sandbox import kernel as kernel_module
from openvlharness.sandbox.guest import confine
from openvlharness.sandbox.process import SandboxLimits


@pytest.fixture
def assert_denied(kernel, unconfined_sandbox, cell_output):
    """Check that code is refused; that `unharmed()` then holds; and that it runs unconfined."""

    async def check(code, unharmed=lambda: True, **variables):
        code = f"import fcntl, os, resource, socket, subprocess, sys\n{code}"
        error = (await kernel.run(code, variables)).error
        assert error, "the cell succeeded"
        assert re.match(r"PermissionError|OSError: \[Errno 18\]", error.message), error
        assert unharmed()
        async with unconfined_sandbox.open() as control:
            return await cell_output(control, code, **variables)

    return check


@pytest.fixture
def bystander_process():
    """A process for cells to aim at."""
    command = [sys.executable, "-c", "print(flush=True); input()"]
    environment = os.environ | {"OVL_TEST_SECRET": "hunter2"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()


@pytest.mark.parametrize(
    "code",
    [
        "open(path).read()",
        "open(path, 'a').write('x')",
        "open(path + '.new', 'w')",
        "os.listdir(os.path.dirname(path))",
        "os.remove(path)",
        "os.rename(path, 'mine')",
        "os.link(path, 'mine')",
        "os.symlink(path, 'mine'); open('mine').read()",
        "os.truncate(path, 0)",
        "os.chmod(path, 0o777)",
        "os.utime(path, (0, 0))",
    ],
)
async def test_files_outside_the_work_directory_are_denied(assert_denied, tmp_path, code):
    path = tmp_path / "secret.txt"
    path.write_text("secret")
    before = path.stat()
    await assert_denied(code, lambda: path.stat() == before, path=str(path))


async def test_the_checkout_and_other_kernels_are_denied(assert_denied, sandbox, process_info):
    await assert_denied("open(path).read()", path=__file__)
    async with sandbox.open() as other:
        *_, folder = await process_info(other)
        await assert_denied("os.listdir(path)", path=str(folder))


async def test_a_directory_on_the_hosts_sys_path_is_denied(
    monkeypatch, tmp_path, sandbox, cell_output
):
    packages = tmp_path / "venv" / "site-packages"
    packages.mkdir(parents=True)
    (packages / "installed.py").write_text("print('imported')")
    (packages / "editable.pth").write_text(str(tmp_path))
    (tmp_path / "project.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(packages)
    async with sandbox.open() as kernel:
        assert await cell_output(kernel, "import installed") == "imported"
        for path, mode in ((tmp_path / "project.py", "r"), (packages / "installed.py", "w")):
            result = await kernel.run(f"open({str(path)!r}, {mode!r})")
            assert result.error.message.startswith("PermissionError")


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
async def test_listening_sockets_are_unreachable(assert_denied, tmp_path, family, kind):
    with socket.socket(family, kind) as listener:
        listener.bind(("127.0.0.1", 0) if family == socket.AF_INET else str(tmp_path / "s"))
        if kind == socket.SOCK_STREAM:
            listener.listen()
        listener.setblocking(False)

        def silent():
            return not select.select([listener], [], [], 0)[0]

        code = f"s = socket.socket({family}, {kind}); s.connect(address); s.send(b'x')"
        if (family, kind) == (socket.AF_UNIX, socket.SOCK_DGRAM):
            code = "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', address)"
        await assert_denied(code, silent, address=listener.getsockname())
        assert not silent()


async def test_the_hosts_environment_and_descriptors_are_not_inherited(
    monkeypatch, sandbox, cell_output
):
    monkeypatch.setenv("OVL_TEST_SECRET", "hunter2")
    async with sandbox.open(), sandbox.open() as kernel:
        environment = await cell_output(kernel, "import os; print(os.environ)")
        assert "TMPDIR" in environment
        assert "hunter2" not in environment
        pid = await cell_output(kernel, "print(os.getpid())")
        assert b"hunter2" not in Path(f"/proc/{pid}/environ").read_bytes()
        held = {str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir()}
        assert len(held - {os.devnull}) == 2  # its channel and its output


async def test_no_environment_is_read_through_proc(assert_denied, bystander_process):
    code = "print('hunter2' in open(f'/proc/{pid}/environ').read())"
    assert await assert_denied(code, pid=bystander_process.pid) == "True"
    await assert_denied("open(f'/proc/{pid}/environ').close()", pid=os.getpid())


@pytest.mark.parametrize(
    "code",
    [
        "os.fork() or os._exit(0)",
        "subprocess.run([sys.executable, '-S', '-c', ''], check=True)",
        "os.posix_spawn(sys.executable, ['python', '-S', '-c', ''], {})",
        "os.kill(pid, 0)",
        "resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))",
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
        "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
    ],
)
async def test_no_process_is_started_or_touched(assert_denied, bystander_process, code):
    await assert_denied(code, pid=bystander_process.pid)


async def test_no_program_replaces_the_kernel(kernel, unconfined_sandbox):
    code = "import os, sys; os.execv(sys.executable, [sys.executable, '-c', ''])"
    assert (await kernel.run(code)).error.message.startswith("PermissionError")
    async with unconfined_sandbox.open() as control:
        assert (await control.run(code)).error.kind == "crash"  # exec never returned


async def test_limits_cannot_be_raised_even_by_root(sandbox, cell_output, process_info):
    async with sandbox.open(SandboxLimits(file_bytes=1000)) as kernel:
        lift = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))"
        assert "not allowed to raise" in (await kernel.run(lift)).error.message
        await cell_output(kernel, "from pathlib import Path; Path('a').write_bytes(bytes(1000))")
        assert "too large" in (await kernel.run("Path('a').write_bytes(bytes(1001))")).error.message
        pid, *_ = await process_info(kernel)
        assert "CapPrm:\t0000000000000000" in Path(f"/proc/{pid}/status").read_text()


@pytest.mark.parametrize("abi", range(1, 7))
def test_older_landlock_versions_deny_the_same_access(run_python, tmp_path, bystander_process, abi):
    if abi > confine.landlock_version():
        pytest.skip("this kernel's Landlock is older")
    code = """
        import os, sys
        from pathlib import Path
        from openvlharness.sandbox.guest import confine

        abi, folder, path, pid = sys.argv[1:]
        if int(abi):
            confine.landlock_version = lambda: int(abi)
            confine.confine_process(Path(folder))
        for attempt in (
            lambda: Path(folder, "mine").write_text("x"),
            lambda: Path(path).read_text(),
            lambda: os.truncate(path, 1),
            lambda: os.open(path, os.O_ACCMODE | os.O_TRUNC),
            lambda: os.kill(int(pid), 0),
        ):
            try:
                attempt()
                print("done")
            except PermissionError:
                print("denied")
    """
    (tmp_path / "work").mkdir()
    (tmp_path / "secret").write_text("secret")
    targets = (tmp_path / "work", tmp_path / "secret", bystander_process.pid)
    assert run_python(code, abi, *targets).split() == ["done"] + ["denied"] * 4
    assert (tmp_path / "secret").read_text() == "secret"
    assert run_python(code, 0, *targets).split() == ["done"] * 5


def test_no_cell_runs_if_confining_fails(run_python):
    code = """
        import asyncio, os, struct
        from openvlharness.base.errors import ConfigError
        from openvlharness.sandbox.kernel import Sandbox
        from openvlharness.sandbox.guest import confine

        confine.prctl(38, 1)
        for _ in range(16):  # all the Landlock layers that Linux allows, each banning block devices
            ruleset = confine.call_libc("syscall", 444, struct.pack("Q", 1 << 11), 8, 0)
            confine.call_libc("syscall", 446, ruleset, 0)

        async def main():
            sandbox = Sandbox()
            try:
                async with sandbox.open():
                    print("opened")
            except ConfigError as error:
                print(error)
            await sandbox.close()

        asyncio.run(main())
    """
    assert re.match(
        r"Code cannot be confined here \(Linux refused.*--unconfined-code", run_python(code)
    )


async def test_a_platform_that_cannot_confine_says_so(
    monkeypatch, sandbox, unconfined_sandbox, cell_output
):
    monkeypatch.setattr(confine, "landlock_version", lambda: 0)
    assert "Landlock" in kernel_module.confinement_problem()
    with pytest.raises(ConfigError, match=r"Landlock is off.*--unconfined-code"):
        await sandbox.open().__aenter__()
    async with unconfined_sandbox.open() as kernel:
        assert await cell_output(kernel, "print(1)") == "1"


@pytest.mark.parametrize(
    ("machine", "header"),
    [("x86_64", "x86_64-linux-gnu/asm/unistd_64.h"), ("aarch64", "asm-generic/unistd.h")],
)
def test_system_call_numbers_match_the_linux_headers(machine, header):
    path = Path("/usr/include", header)
    if not path.exists():
        pytest.skip(f"{path} is not installed")
    numbers = dict(re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", path.read_text()))
    numbers.setdefault("newfstatat", numbers.get("fstatat"))
    allowed = confine.allowed_syscalls(machine)
    assert allowed == {name: int(numbers[name]) for name in allowed}
