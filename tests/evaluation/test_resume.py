import json
import os
import random
import signal
import subprocess
import threading
import time
from itertools import permutations
from pathlib import Path

import pytest

from openvlharness.backends.detection.grounding_dino import TINY_MODEL
from openvlharness.benchmarks.custom.dataset import CustomDataset
from openvlharness.evaluation.identity import FallbackTracker
from openvlharness.evaluation.run_folder import find_runs, lock_folder
from openvlharness.evaluation.store import ResultStore, RowResult
from openvlharness.models.local import DEFAULT_GPU_MODEL
from tests.support.evaluations import (
    asked,
    doubler,
    doubles,
    in_a_process,
    number_in,
    solver_flags,
    stored,
)
from tests.support.http import HANG_UP, Http
from tests.support.providers import Say

OUTPUTS = Path("outputs")


def started(server, data, *flags, first="pass", **options):
    words = "eval", "--data", data, *solver_flags(server), "--run-dir", "outputs/run", *flags
    return subprocess.Popen(
        in_a_process(*words, first=first),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def test_a_truncated_journal_line_reruns_only_its_row(provider, evaluated, ten):
    folder = evaluated(provider(doubler()), ten, "--num-proc", 1, "--json").folder
    lines = (journal := folder / "store/rows.jsonl").read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines[:6]) + lines[6][:40])

    server = provider(doubler())  # at another port, which is no part of the run's identity
    assert evaluated(server, ten, "--resume").status == 0
    assert asked(server) == [6, 7, 8, 9]
    assert len({json.loads(line)["id"] for line in journal.read_text().splitlines()}) == 10
    assert "accuracy 100.00" in evaluated(server, ten, "--resume").out
    assert len(server.requests) == 4


def test_random_kills_lose_no_row_and_repeat_none(provider, tmp_path):
    data, chance = doubles(tmp_path / "many.jsonl", 120), random.Random(4)
    kept = set()
    for _ in range(4):
        enough = threading.Event()
        server = provider(
            *[doubler()] * chance.randint(6, 20), lambda b, e=enough: e.set() or doubler()(b)
        )
        with started(server, data) as process:
            assert enough.wait(120)
            time.sleep(chance.uniform(0, 0.01))
            process.kill()
        now = set(stored(OUTPUTS))
        assert kept <= now
        assert kept.isdisjoint(f"r{n}" for n in asked(server))
        assert len(server.requests) - len(now - kept) <= 4  # those that were in flight
        kept = now
    with started(server := provider(doubler()), data) as process:
        assert "accuracy 100.00" in process.communicate()[0]
    assert sorted([*kept, *(f"r{n}" for n in asked(server))]) == sorted(stored(OUTPUTS))


def test_a_full_disk_stops_the_run_cleanly(provider, evaluated, tmp_path):
    small_files_only = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000,) * 2)"
    data, quiet = doubles(tmp_path / "many.jsonl", 60), {"PYTHONDONTWRITEBYTECODE": "1"}
    limits = {"first": small_files_only, "env": os.environ | quiet}
    with started(provider(doubler()), data, **limits) as process:
        error = process.communicate()[1]
    assert process.returncode == 1
    assert "it would pass the file size limit" in error.splitlines()[-1]
    assert "Traceback" not in error
    assert 0 < (kept := len(stored(OUTPUTS))) < 60
    ran = evaluated(server := provider(doubler()), data, "--resume", "--json")
    assert (ran.summary["score"], len(server.requests)) == (100, 60 - kept)


def test_ctrl_c_keeps_finished_rows_and_explains_resuming(provider, ten):
    stuck, over = threading.Event(), threading.Event()
    server = provider(*[doubler()] * 3, lambda _: stuck.set() or (over.wait() and HANG_UP))
    with started(server, ten, "--num-proc", 1) as process:
        assert stuck.wait(120)
        process.send_signal(signal.SIGINT)
        error = process.communicate()[1]
    over.set()
    assert (process.returncode, len(stored(OUTPUTS))) == (130, 3)
    assert "run the same command again" in error
    assert json.loads(Path("outputs/run/ten/summary.json").read_text())["state"] == "stopped"


def test_a_dead_server_stops_the_run_and_marks_nothing_wrong(provider, evaluated, ten, impatient):
    server = provider(*[doubler()] * 4, Http(503, {"error": {"message": "down"}}))
    ran = evaluated(server, ten, *impatient, "--num-proc", 1)
    assert (ran.status, len(server.requests)) == (1, 7)
    assert "accuracy 100.00 (95%: 51.0 to 100.0) on only 4 of 10 rows" in ran.out
    assert "with --resume" in ran.err
    ran = evaluated(server := provider(doubler()), ten, "--resume", "--json")
    assert (asked(server), ran.summary["score"], ran.summary["failures"]) == (
        [*range(4, 10)],
        100,
        {},
    )


def test_failed_rows_are_rerun_only_on_request(provider, evaluated, ten):
    refusing = provider(
        lambda b: Say("", finish="content_filter") if number_in(b) == 2 else doubler()(b)
    )
    assert evaluated(refusing, ten, "--json").summary["score"] == 90
    server = provider(doubler())
    assert evaluated(server, ten, "--resume", "--json").summary["score"] == 90
    assert evaluated(server, ten, "--resume", "--ignore-failed", "--json").summary["score"] == 100
    assert asked(server) == [2]


def test_only_a_row_that_changed_is_rerun(provider, evaluated, ten):
    evaluated(provider(doubler()), ten)
    ten.write_text(ten.read_text().replace("twice 3?", "twice 33?"))
    assert (
        evaluated(server := provider(doubler()), ten, "--resume", "--json").summary["score"] == 90
    )
    assert asked(server) == [33]


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        ("--num-examples 5", "other rows were chosen (4 then, 5 now)"),
        ("--shuffle", "other rows were chosen"),
        ("--model other", "model was 'scripted' and is 'other'"),
        ("--strategy direct", "the prompts differ"),
        ("--repeats 2", "repeats was 1 and is 2"),
    ],
)
def test_a_run_with_other_settings_is_not_resumed(provider, evaluated, ten, flags, difference):
    server, sample = provider(doubler()), ("--num-examples", 4)
    run = evaluated(server, ten, *sample, "--json").folder.parent
    for way in (["--resume"], ["--run-dir", run]):
        ran = evaluated(server, ten, *sample, *way, *flags.split())
        assert (ran.status, len(server.requests)) == (2, 4)
        assert difference in ran.err


def test_a_dataset_joins_a_run_only_with_its_solver(provider, evaluated, ten, tmp_path):
    server, more = provider(doubler()), doubles(tmp_path / "more.jsonl", 2)
    evaluated(server, ten, "--run-dir", "run")
    assert evaluated(server, more, "--run-dir", "run", "--model", "other").status == 2
    assert evaluated(server, more, "--run-dir", "run").status == 0
    assert [folder.name for folder in find_runs(Path())[0].dataset_folders()] == ["more", "ten"]


def result(**fields):
    return RowResult(id="1", repeat=0, digest="", status="answered", **fields)


@pytest.mark.parametrize(
    ("kind", "strategy", "without", "replaced"),
    [
        ("detector_fallback", "tools", {"models": [TINY_MODEL]}, TINY_MODEL),
        ("model_fallback", "guided", {"models": [DEFAULT_GPU_MODEL]}, DEFAULT_GPU_MODEL),
        ("strategy_fallback", "guided", {"strategy": "tools"}, "tools"),
        ("strategy_fallback", "tools", {"strategy": "code"}, "code"),
    ],
)
def test_rows_with_and_without_a_fallback_do_not_mix(kind, strategy, without, replaced):
    fell_back = result(degradations={kind: "Any wording"}, strategy=strategy, models=["org/other"])
    for first, second in permutations([fell_back, result(**without)]):
        fallbacks = FallbackTracker()
        assert fallbacks.check_conflict(first) is None
        assert f"with {replaced} and others without (Any wording)" in fallbacks.check_conflict(
            second
        )
        assert fallbacks.check_conflict(first) is None


def test_a_live_run_is_refused(provider, evaluated, ten):
    with lock_folder(Path("run")):
        ran = evaluated(server := provider(doubler()), ten, "--run-dir", "run")
    assert (ran.status, server.requests) == (2, [])
    assert "another process is working on run" in ran.err


def test_a_store_from_a_later_release_is_refused(provider, evaluated, ten):
    about = evaluated(provider(doubler()), ten, "--json").folder / "store/about.json"
    about.write_text(json.dumps(json.loads(about.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="format version 99; upgrade"):
        ResultStore(about.parent.parent)


def test_a_row_that_crashed_is_rerun(provider, evaluated, ten, monkeypatch):
    question = CustomDataset.question
    with monkeypatch.context() as patch:
        patch.setattr(
            CustomDataset,
            "question",
            lambda d, row, r: question(d, row, 1 / (row.id != "r2") and r),
        )
        assert (
            evaluated(provider(doubler()), ten, "--json").summary["failures"]["crashed"]["rows"]
            == 1
        )
    assert (
        evaluated(server := provider(doubler()), ten, "--resume", "--json").summary["score"] == 100
    )
    assert asked(server) == [2]


def test_a_fixed_gold_answer_is_rescored_without_inference(provider, evaluated, ten):
    server = provider(doubler(wrong={3}))
    before = evaluated(server, ten, "--json").summary
    ten.write_text(ten.read_text().replace('"answer": 6,', '"answer": 7,'))
    after = evaluated(server, ten, "--resume", "--json").summary
    assert (before["score"], after["score"], len(server.requests)) == (90, 100, 10)
    assert after["usage"] == before["usage"]


def test_a_run_is_scored_again_by_the_folder_that_it_printed(provider, evaluated, ovl, ten):
    folder = evaluated(provider(doubler(wrong={3})), ten, "--json").folder
    moved = ten.rename(ten.parent.joinpath("old.jsonl"))
    assert "no longer there" in ovl("eval", "--mode", "eval", "--run-dir", folder).err
    moved.rename(ten)
    assert ovl("eval", "--mode", "eval", "--run-dir", folder, "--json").summary["score"] == 90


def test_scoring_again_takes_the_run_and_not_its_newer_baseline(provider, evaluated, ovl, ten):
    right, wrong = doubler(), doubler(wrong=range(5))
    server = provider(lambda body: (right if body.get("tools") else wrong)(body))
    assert evaluated(server, ten, "--baseline").status == 0
    assert ovl("eval", "--data", ten, "--mode", "eval", "--json").summary["score"] == 100
    both = ovl("eval", "--data", ten, "--mode", "eval", "--baseline", "--json")
    assert [summary["score"] for summary in json.loads(both.out)["summaries"]] == [100, 50]
    assert len(server.requests) == 20
