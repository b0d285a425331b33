"""Small data sets, a model that knows their answers, and `ovl eval` on the two."""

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


def doubles(path, count, **cells):
    """Row n asks for twice n."""
    rows = [
        {"index": f"r{n}", "question": f"What is twice {n}?", "answer": 2 * n, **cells}
        | {"category": "odd" if n % 2 else "even"}
        for n in range(count)
    ]
    return write_rows(path, rows)


def number_in(body):
    return int(re.search(r"twice (\d+)", text_of(body))[1])


def doubler(wrong=()):
    return lambda body: f"<answer>{2 * (n := number_in(body)) + (n in wrong)}</answer>"


def asked(server):
    return sorted(map(number_in, server.requests))


def in_a_process(*words, first="pass"):
    """`ovl` as from a terminal, though CI may ignore SIGINT. `first` is Python to run before it.

    A `preexec_fn` would fork this process, whose threads can leave the copy deadlocked.
    """
    hears = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    script = f"{hears}; {first}; from openvlharness.cli.main import main; main()"
    return [sys.executable, "-c", script, *map(str, words)]


def solver_flags(server):
    return ["--model", "scripted", "--base-url", server.url, "--tools", "zoom"]


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def summary(self):
        return json.loads(self.out)["summaries"][0]

    @property
    def folder(self):
        return Path(self.summary["folder"])


def command(capsys, *words):
    status = run([str(word) for word in words])
    return Ran(status, *capsys.readouterr())


def stored(work_dir):
    """The results of the only run's only data set, by id."""
    (only,) = find_runs(work_dir)
    (folder,) = only.dataset_folders()
    return {result.id: result for result, _ in ResultStore(folder).refresh().results()}
