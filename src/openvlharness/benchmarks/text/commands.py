"""Running git and container runtimes as subprocesses, with timeouts and bounded output."""

from __future__ import annotations

import asyncio
import os
import re
import secrets
import shutil
import signal
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

from openvlharness.base.errors import ConfigError, InputError, UnavailableError
from openvlharness.base.text import one_line

MAX_OUTPUT_BYTES = 64 << 20
DOWNLOAD_TIMEOUT_SECONDS = 3600

CONTAINER_RUNTIMES = ("docker", "podman", "apptainer", "singularity")
TESTBED = "/testbed"
STARTED_MARKER = "[container started]\n"
_PREAMBLE = f"printf '{STARTED_MARKER}'; . /opt/miniconda3/bin/activate testbed 2>/dev/null\n"
_CONTROL_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class CommandResult:
    """A subprocess's exit status and output."""

    status: int | None
    """None if the command timed out."""
    output: str

    @property
    def error_summary(self) -> str:
        if self.status is None:
            return "it took too long"
        return one_line(self.output[-600:]) or f"exit status {self.status}"


async def run_command(
    *command: str | Path,
    seconds: float,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    include_stderr: bool = True,
) -> CommandResult:
    """Run a command with a timeout, killing its process group if it does not finish.

    Output beyond `MAX_OUTPUT_BYTES` is dropped.
    """
    try:
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=STDOUT if include_stderr else DEVNULL,
            cwd=cwd,
            env=env,
            start_new_session=True,
        )
    except OSError as error:
        raise UnavailableError(f"{command[0]} cannot be run ({error.strerror})") from None
    assert process.stdout
    output, status = bytearray(), None
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while chunk := await process.stdout.read(1 << 16):
                    output += chunk[: MAX_OUTPUT_BYTES - len(output)]
                status = await process.wait()
    finally:
        if status is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
            with suppress(TimeoutError):
                await asyncio.wait_for(process.communicate(), 5)
    return CommandResult(status, output.decode(errors="replace"))


def git_environment() -> dict[str, str]:
    """The environment for git: the user's proxies, but no repository variables or prompts."""
    dropped = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")
    inherited = {name: value for name, value in os.environ.items() if name not in dropped}
    return inherited | {"GIT_TERMINAL_PROMPT": "0"}


async def git_download(source: str, *arguments: str | Path, cwd: Path) -> None:
    """Run a git command that downloads `source`. Raises `UnavailableError` if it fails."""
    result = await run_command(
        "git", *arguments, seconds=DOWNLOAD_TIMEOUT_SECONDS, cwd=cwd, env=git_environment()
    )
    if result.status != 0:
        raise UnavailableError(f"git could not fetch {source}: {result.error_summary}")


def find_container_runtime(setting: str) -> Path | None:
    """Locate the runtime for the `containers` setting: "auto", "none", a name or a path."""
    if setting in ("auto", "none"):
        names = CONTAINER_RUNTIMES if setting == "auto" else ()
        found = next(filter(None, map(shutil.which, names)), None)
    elif Path(setting).stem not in CONTAINER_RUNTIMES:
        raise ConfigError(f"containers: choose from auto, none, {', '.join(CONTAINER_RUNTIMES)}")
    elif not (found := shutil.which(Path(setting).expanduser())):
        raise ConfigError(f"{setting} is not installed; install it, or set containers to none")
    return Path(found) if found else None


@dataclass(frozen=True)
class SweContainer:
    """Runs scripts in a SWE-bench instance's image, with Docker, Podman or Singularity."""

    runtime: Path
    instance: str
    sif_folder: Path
    """The directory that caches Singularity's images, as `<instance>.sif`."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.instance, re.ASCII):
            raise InputError(f"'{self.instance}' is not the id of an instance")

    @property
    def image(self) -> str:
        name = self.instance.lower().replace("__", "_1776_")
        return f"docker.io/swebench/sweb.eval.x86_64.{name}:latest"

    async def run(
        self,
        script: str,
        mount: tuple[Path, str],
        seconds: float,
        *,
        as_user: bool = False,
        network: bool = False,
    ) -> CommandResult:
        """Run a bash script in a new container, which sees none of the host's variables.

        `mount` is the only shared directory, as (host path, container path). Raises
        `UnavailableError` if the container does not start.
        """
        volume, bash = f"{mount[0]}:{mount[1]}", ("bash", "-c", _PREAMBLE + script)
        if self.runtime.stem in ("docker", "podman"):
            result = await self._docker(volume, bash, seconds, as_user, network)
        else:
            result = await self._singularity(volume, bash, seconds, network)
        _, started, output = result.output.partition(STARTED_MARKER)
        if not started:
            cause = result.error_summary
            raise UnavailableError(f"{self.runtime.stem} started no container: {cause}")
        return CommandResult(result.status, output)

    async def _docker(
        self, volume: str, bash: tuple[str, ...], seconds: float, as_user: bool, network: bool
    ) -> CommandResult:
        """Run a command with Docker or Podman, pulling the image first if it is missing."""
        if (await self._call("image", "inspect", self.image)).status != 0:
            await self._pull(self.image)
        name = f"ovl-{secrets.token_hex(8)}"
        options = ["--rm", f"--name={name}", f"--volume={volume}", f"--workdir={TESTBED}"]
        options += ["--security-opt=no-new-privileges", "--pids-limit=2048", "--memory=8g"]
        options += ["--network=none"] * (not network)
        # Run as the user, so that written files can be deleted. Podman's root is the user already.
        if as_user and self.runtime.stem == "docker" and hasattr(os, "getuid"):
            options += [f"--user={os.getuid()}:{os.getgid()}", "--env=HOME=/tmp"]
        result = None
        try:
            result = await self._call("run", *options, self.image, *bash, seconds=seconds)
            return result
        finally:
            if result is None or result.status is None:  # killing the client leaves the container
                await self._call("rm", "--force", name)

    async def _singularity(
        self, volume: str, bash: tuple[str, ...], seconds: float, network: bool
    ) -> CommandResult:
        """Run a command with Singularity or Apptainer, building the `.sif` file if needed."""
        if not (sif := self.sif_folder / f"{self.instance}.sif").exists():
            self.sif_folder.mkdir(parents=True, exist_ok=True)
            part = sif.with_suffix(f".{secrets.token_hex(4)}.part")
            try:
                await self._pull(part, f"docker://{self.image}")
                part.replace(sif)
            finally:
                part.unlink(missing_ok=True)
        options = ["--containall", "--cleanenv", "--writable-tmpfs", f"--pwd={TESTBED}"]
        options += ["--no-mount=hostfs,bind-paths", f"--bind={volume}"]
        options += ["--net", "--network=none"] * (not network)
        # These would add mounts or variables, whatever the options say.
        is_override = re.compile("(SINGULARITY|APPTAINER)(ENV_|_BIND|_MOUNT)").match
        env = {name: value for name, value in os.environ.items() if not is_override(name)}
        command = ("exec", *options, str(sif), *bash)
        return await run_command(self.runtime, *command, seconds=seconds, env=env)

    async def _pull(self, *arguments: str | Path) -> None:
        result = await self._call("pull", *arguments, seconds=DOWNLOAD_TIMEOUT_SECONDS)
        if result.status != 0:
            cause = result.error_summary
            raise UnavailableError(f"{self.runtime.stem} could not get {self.image}: {cause}")

    async def _call(
        self, *arguments: str | Path, seconds: float = _CONTROL_TIMEOUT_SECONDS
    ) -> CommandResult:
        return await run_command(self.runtime, *arguments, seconds=seconds)
