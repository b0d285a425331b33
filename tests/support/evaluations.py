"""Helpers for `ovl eval` tests: a "what is twice n?" dataset, its scripted model, and runners."""

import base64
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from openvlharness.cli.main import run
from openvlharness.evaluation.run_folder import find_runs
from openvlharness.evaluation.store import ResultStore
from tests.support.images import file_bytes
from tests.support.providers import text_of

PICTURE = base64.b64encode(file_bytes(Image.new("RGB", (48, 36), "navy"))).decode()


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_doubling_dataset(path, count, **cells):
    """Write a JSONL dataset in which row n asks "What is twice n?"."""
    rows = [
        {"index": f"r{n}", "question": f"What is twice {n}?", "answer": 2 * n, **cells}
        | {"category": "odd" if n % 2 else "even"}
        for n in range(count)
    ]
    return write_rows(path, rows)


def row_number_in(body):
    """Return the number of the dataset row that a request body asks about."""
    return int(re.search(r"twice (\d+)", text_of(body))[1])


def doubling_model(wrong=()):
    """Return a scripted model that answers correctly, except on the rows in `wrong`."""
    return lambda body: f"<answer>{2 * (n := row_number_in(body)) + (n in wrong)}</answer>"


def requested_row_numbers(server):
    """Return the sorted row numbers of all the requests that `server` received."""
    return sorted(map(row_number_in, server.requests))


def ovl_process_args(*words, setup_code="pass"):
    """Arguments that run `setup_code` and then `ovl` in a subprocess, with SIGINT enabled.

    CI may ignore SIGINT. A `preexec_fn` would fork this process, whose threads can leave the
    copy deadlocked.
    """
    enable_sigint = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    script = f"{enable_sigint}; {setup_code}; from openvlharness.cli.main import main; main()"
    return [sys.executable, "-c", script, *map(str, words)]


def solver_flags(server):
    return ["--model", "scripted", "--base-url", server.url, "--tools", "zoom"]


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def summary(self):
        return json.loads(self.out)["summaries"][0]

    @property
    def folder(self):
        return Path(self.summary["folder"])


def run_command(capsys, *words):
    """Run `ovl` in this process, and return its exit status and output."""
    status = run([str(word) for word in words])
    return CommandResult(status, *capsys.readouterr())


def read_stored_results(work_dir):
    """The results of the only run's only data set, by id."""
    (only,) = find_runs(work_dir)
    (folder,) = only.dataset_folders()
    return {result.id: result for result, _ in ResultStore(folder).refresh().results()}
