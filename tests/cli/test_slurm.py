"""The SLURM recipe: its real scripts and commands, on stand-ins for SLURM and vLLM."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from openvlharness.cli.main import run
from openvlharness.models.pool import read_discovered_servers
from tests.support.spatial_datasets import published_layout

pytestmark = pytest.mark.skipif(os.name != "posix" or not shutil.which("bash"), reason="needs bash")
ROOT = Path(__file__).parents[2]
SCRIPTS, SUPPORT = ROOT / "scripts" / "slurm", ROOT / "tests" / "support"


class Cluster:
    def __init__(self, folder):
        self.folder, self.queue, self.started = folder, folder / "queue.json", []
        self.queue.write_text("{}")
        self.environment = os.environ | {
            "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
            "FAKE_SLURM_QUEUE": str(self.queue),
            "SERVE_HOST": "127.0.0.1",
            "MODEL_API_KEY": "dummy",
            "LMUData": str(folder),
            "HF_HUB_OFFLINE": "1",
        }
        for name in ("sbatch", "squeue", "scancel"):
            self.install(name, f'-IS "{SUPPORT}/fake_slurm.py" {name}')
        self.install("vllm", f'-I "{SUPPORT}/fake_vllm.py"')
        self.install("ovl", "-m openvlharness")

    def install(self, name, arguments):
        (self.folder / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {arguments} "$@"\n')
        (self.folder / name).chmod(0o755)

    @property
    def jobs(self):
        return json.loads(self.queue.read_text())

    def chain(self, *words):
        command = ["bash", SCRIPTS / "chain", *words]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True)

    def start(self, id, *more):
        """Start a job in its own process group, which SLURM signals as a whole."""
        job = self.jobs[id]
        self.queue.write_text(json.dumps(self.jobs | {id: job | {"state": "RUNNING"}}))
        process = subprocess.Popen(
            ["bash", *job["command"], *more],
            env=self.environment | {"SLURM_JOB_ID": id, "OVL_CHAIN": job["chain"]},
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.started.append(process)
        return process

    def stop(self):
        for process in self.started:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    (deadline := threading.Timer(300, cluster.stop)).start()  # so that a fault fails, not hangs
    yield cluster
    deadline.cancel()
    cluster.stop()
    for process in cluster.started:
        process.stdout.close()
        process.wait()


def wait_for(process, words):
    said = []
    for line in process.stdout:
        if words in line:
            return
        said.append(line)
    pytest.fail(f"it ended without saying '{words}': {''.join(said)}")


def test_a_run_resumes_after_its_server_and_its_job_end(cluster):
    (cluster.folder / "MMSI-Bench").mkdir()
    for path, data in published_layout("mmsi")[1].items():
        (cluster.folder / "MMSI-Bench" / path).write_bytes(data)
    model = "--handover=220", "--gpus=2", SCRIPTS / "model.sbatch", "gemma-4-31b", "some/checkpoint"
    assert cluster.chain("gemma", "2", *model).stdout == "101\n"
    command = "ovl compat spatialclaw cot_baseline --dataset mmsi --model gemma-4-31b --resume"
    words = "--dependency=after:101", SCRIPTS / "run.sbatch", *command.split(), "--concurrency", "1"
    assert cluster.chain("mmsi", "4", *words).returncode == 0
    assert [job["dependency"] for job in cluster.jobs.values()] == [
        *(None, "after:101+220?afterany:101"),
        *("after:101", "afterany:103", "afterany:104", "afterany:105"),
    ]

    old, stretch = cluster.start("101", "--answers", "4"), cluster.start("103")
    for _ in range(5):
        wait_for(old, "asked")
    os.killpg(stretch.pid, signal.SIGTERM)  # the time limit, with the fifth row in flight
    assert stretch.wait() != 0
    assert cluster.jobs["104"]["state"] == "PENDING"
    new = cluster.start("102")
    wait_for(new, "is listed")
    assert len(read_discovered_servers(cluster.folder / "serve.json")["gemma-4-31b"]) == 2
    os.killpg(old.pid, signal.SIGTERM)
    assert old.wait() == 0
    assert len(read_discovered_servers(cluster.folder / "serve.json")["gemma-4-31b"]) == 1

    stretch = cluster.start("104")
    said = stretch.communicate()[0]
    assert stretch.returncode == 0, said
    assert "on 10 rows" in said
    assert [cluster.jobs[id]["state"] for id in ("105", "106")] == ["CANCELLED"] * 2
    new.terminate()  # to the wrapper alone, which must stop its server
    assert new.communicate()[0].count("asked") == 6
    assert read_discovered_servers(cluster.folder / "serve.json") == {"gemma-4-31b": []}


def test_vllm_gets_its_options_as_typed_and_a_failed_start_is_never_listed(cluster):
    cluster.install("vllm", '-c "import sys; print(sys.argv[1:5]); sys.exit(3)"')
    words = ["it's here", "--limit-mm-per-prompt", '{"video": 0, "a": "$b \\\\ &"}']
    cluster.chain("m", "1", SCRIPTS / "model.sbatch", "m", *words)
    job = cluster.start("101")
    said = job.communicate()[0].splitlines()
    assert (job.returncode, said[0]) == (1, str(["serve", *words]))
    assert "vllm ended with status 3 as it started" in said[1]
    assert read_discovered_servers(cluster.folder / "serve.json") == {"m": []}


def test_a_server_needs_a_key(cluster):
    del cluster.environment["MODEL_API_KEY"]
    cluster.chain("m", "1", SCRIPTS / "model.sbatch", "m", "checkpoint")
    assert "set MODEL_API_KEY" in cluster.start("101").communicate()[0]


@pytest.mark.parametrize(("status", "state"), [(1, "PENDING"), (2, "CANCELLED")])
def test_the_chain_continues_after_an_outage_but_not_a_usage_error(cluster, status, state):
    for name in ("mine", "other"):
        cluster.chain(name, "2", SCRIPTS / "run.sbatch", "sh", "-c", f"exit {status}")
    assert cluster.start("101").wait() == status
    assert [job["state"] for job in cluster.jobs.values()][1:] == [state, "PENDING", "PENDING"]


def test_chain_refuses_a_name_in_use_and_a_split_option(cluster):
    cluster.chain("a", "1", SCRIPTS / "run.sbatch", "true")
    assert "queued already" in cluster.chain("a", "1", SCRIPTS / "run.sbatch", "true").stderr
    assert "--option=VALUE" in cluster.chain("b", "1", "--gpus", "2", SCRIPTS / "run.sbatch").stderr
    assert len(cluster.jobs) == 1


def test_serve_model_rejects_arguments_that_would_list_a_wrong_address(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, message in [
            (["true"], "put {port} in the command"),
            (["true '{port}"], "no closing quotation"),
            (["true {port}", "--host", ""], "is what clients are told"),
            (["true", "--port", str(taken.getsockname()[1])], "cannot listen on 127.0.0.1"),
        ]:
            assert run(["serve", "model", "m", *words]) == 2
            assert message in capsys.readouterr().err
    assert not Path("serve.json").exists()
