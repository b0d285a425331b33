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
    doubling_model,
    ovl_process_args,
    read_stored_results,
    requested_row_numbers,
    row_number_in,
    solver_flags,
    write_doubling_dataset,
)
from tests.support.http import HANG_UP, Http
from tests.support.providers import ScriptedReply

OUTPUTS = Path("outputs")


def start_eval_process(server, data, *flags, setup_code="pass", **options):
    """Start `ovl eval` in a subprocess, which first runs the Python in `setup_code`."""
    words = "eval", "--data", data, *solver_flags(server), "--run-dir", "outputs/run", *flags
    return subprocess.Popen(
        ovl_process_args(*words, setup_code=setup_code),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def test_a_truncated_journal_line_reruns_only_its_row(provider, run_eval, ten_row_dataset):
    folder = run_eval(provider(doubling_model()), ten_row_dataset, "--num-proc", 1, "--json").folder
    lines = (journal := folder / "store/rows.jsonl").read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines[:6]) + lines[6][:40])

    server = provider(doubling_model())  # at another port, which is no part of the run's identity
    assert run_eval(server, ten_row_dataset, "--resume").status == 0
    assert requested_row_numbers(server) == [6, 7, 8, 9]
    assert len({json.loads(line)["id"] for line in journal.read_text().splitlines()}) == 10
    assert "accuracy 100.00" in run_eval(server, ten_row_dataset, "--resume").out
    assert len(server.requests) == 4


def test_random_kills_lose_no_row_and_repeat_none(provider, tmp_path):
    data, chance = write_doubling_dataset(tmp_path / "many.jsonl", 120), random.Random(4)
    kept = set()
    for _ in range(4):
        enough = threading.Event()
        server = provider(
            *[doubling_model()] * chance.randint(6, 20),
            lambda b, e=enough: e.set() or doubling_model()(b),
        )
        with start_eval_process(server, data) as process:
            assert enough.wait(120)
            time.sleep(chance.uniform(0, 0.01))
            process.kill()
        now = set(read_stored_results(OUTPUTS))
        assert kept <= now
        assert kept.isdisjoint(f"r{n}" for n in requested_row_numbers(server))
        assert len(server.requests) - len(now - kept) <= 4  # those that were in flight
        kept = now
    with start_eval_process(server := provider(doubling_model()), data) as process:
        assert "accuracy 100.00" in process.communicate()[0]
    assert sorted([*kept, *(f"r{n}" for n in requested_row_numbers(server))]) == sorted(
        read_stored_results(OUTPUTS)
    )


def test_a_full_disk_stops_the_run_cleanly(provider, run_eval, tmp_path):
    small_files_only = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000,) * 2)"
    data, quiet = (
        write_doubling_dataset(tmp_path / "many.jsonl", 60),
        {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    limits = {"setup_code": small_files_only, "env": os.environ | quiet}
    with start_eval_process(provider(doubling_model()), data, **limits) as process:
        error = process.communicate()[1]
    assert process.returncode == 1
    assert "it would pass the file size limit" in error.splitlines()[-1]
    assert "Traceback" not in error
    assert 0 < (kept := len(read_stored_results(OUTPUTS))) < 60
    ran = run_eval(server := provider(doubling_model()), data, "--resume", "--json")
    assert (ran.summary["score"], len(server.requests)) == (100, 60 - kept)


def test_ctrl_c_keeps_finished_rows_and_explains_resuming(provider, ten_row_dataset):
    stuck, over = threading.Event(), threading.Event()
    server = provider(*[doubling_model()] * 3, lambda _: stuck.set() or (over.wait() and HANG_UP))
    with start_eval_process(server, ten_row_dataset, "--num-proc", 1) as process:
        assert stuck.wait(120)
        process.send_signal(signal.SIGINT)
        error = process.communicate()[1]
    over.set()
    assert (process.returncode, len(read_stored_results(OUTPUTS))) == (130, 3)
    assert "run the same command again" in error
    assert json.loads(Path("outputs/run/ten/summary.json").read_text())["state"] == "stopped"


def test_a_dead_server_stops_the_run_and_marks_nothing_wrong(
    provider, run_eval, ten_row_dataset, no_retry_flags
):
    server = provider(*[doubling_model()] * 4, Http(503, {"error": {"message": "down"}}))
    ran = run_eval(server, ten_row_dataset, *no_retry_flags, "--num-proc", 1)
    assert (ran.status, len(server.requests)) == (1, 7)
    assert "accuracy 100.00 (95%: 51.0 to 100.0) on only 4 of 10 rows" in ran.out
    assert "with --resume" in ran.err
    ran = run_eval(server := provider(doubling_model()), ten_row_dataset, "--resume", "--json")
    assert (requested_row_numbers(server), ran.summary["score"], ran.summary["failures"]) == (
        [*range(4, 10)],
        100,
        {},
    )


def test_failed_rows_are_rerun_only_on_request(provider, run_eval, ten_row_dataset):
    refusing = provider(
        lambda b: (
            ScriptedReply("", finish="content_filter")
            if row_number_in(b) == 2
            else doubling_model()(b)
        )
    )
    assert run_eval(refusing, ten_row_dataset, "--json").summary["score"] == 90
    server = provider(doubling_model())
    assert run_eval(server, ten_row_dataset, "--resume", "--json").summary["score"] == 90
    assert (
        run_eval(server, ten_row_dataset, "--resume", "--ignore-failed", "--json").summary["score"]
        == 100
    )
    assert requested_row_numbers(server) == [2]


def test_only_a_row_that_changed_is_rerun(provider, run_eval, ten_row_dataset):
    run_eval(provider(doubling_model()), ten_row_dataset)
    ten_row_dataset.write_text(ten_row_dataset.read_text().replace("twice 3?", "twice 33?"))
    assert (
        run_eval(
            server := provider(doubling_model()), ten_row_dataset, "--resume", "--json"
        ).summary["score"]
        == 90
    )
    assert requested_row_numbers(server) == [33]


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
def test_a_run_with_other_settings_is_not_resumed(
    provider, run_eval, ten_row_dataset, flags, difference
):
    server, sample = provider(doubling_model()), ("--num-examples", 4)
    run = run_eval(server, ten_row_dataset, *sample, "--json").folder.parent
    for way in (["--resume"], ["--run-dir", run]):
        ran = run_eval(server, ten_row_dataset, *sample, *way, *flags.split())
        assert (ran.status, len(server.requests)) == (2, 4)
        assert difference in ran.err


def test_a_dataset_joins_a_run_only_with_its_solver(provider, run_eval, ten_row_dataset, tmp_path):
    server, more = provider(doubling_model()), write_doubling_dataset(tmp_path / "more.jsonl", 2)
    run_eval(server, ten_row_dataset, "--run-dir", "run")
    assert run_eval(server, more, "--run-dir", "run", "--model", "other").status == 2
    assert run_eval(server, more, "--run-dir", "run").status == 0
    assert [folder.name for folder in find_runs(Path())[0].dataset_folders()] == ["more", "ten"]


def make_row_result(**fields):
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
    fell_back = make_row_result(
        degradations={kind: "Any wording"}, strategy=strategy, models=["org/other"]
    )
    for first, second in permutations([fell_back, make_row_result(**without)]):
        fallbacks = FallbackTracker()
        assert fallbacks.check_conflict(first) is None
        assert f"with {replaced} and others without (Any wording)" in fallbacks.check_conflict(
            second
        )
        assert fallbacks.check_conflict(first) is None


def test_a_live_run_is_refused(provider, run_eval, ten_row_dataset):
    with lock_folder(Path("run")):
        ran = run_eval(server := provider(doubling_model()), ten_row_dataset, "--run-dir", "run")
    assert (ran.status, server.requests) == (2, [])
    assert "another process is working on run" in ran.err


def test_a_store_from_a_later_release_is_refused(provider, run_eval, ten_row_dataset):
    about = (
        run_eval(provider(doubling_model()), ten_row_dataset, "--json").folder / "store/about.json"
    )
    about.write_text(json.dumps(json.loads(about.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="format version 99; upgrade"):
        ResultStore(about.parent.parent)


def test_a_row_that_crashed_is_rerun(provider, run_eval, ten_row_dataset, monkeypatch):
    question = CustomDataset.question
    with monkeypatch.context() as patch:
        patch.setattr(
            CustomDataset,
            "question",
            lambda d, row, r: question(d, row, 1 / (row.id != "r2") and r),
        )
        assert (
            run_eval(provider(doubling_model()), ten_row_dataset, "--json").summary["failures"][
                "crashed"
            ]["rows"]
            == 1
        )
    assert (
        run_eval(
            server := provider(doubling_model()), ten_row_dataset, "--resume", "--json"
        ).summary["score"]
        == 100
    )
    assert requested_row_numbers(server) == [2]


def test_a_fixed_gold_answer_is_rescored_without_inference(provider, run_eval, ten_row_dataset):
    server = provider(doubling_model(wrong={3}))
    before = run_eval(server, ten_row_dataset, "--json").summary
    ten_row_dataset.write_text(ten_row_dataset.read_text().replace('"answer": 6,', '"answer": 7,'))
    after = run_eval(server, ten_row_dataset, "--resume", "--json").summary
    assert (before["score"], after["score"], len(server.requests)) == (90, 100, 10)
    assert after["usage"] == before["usage"]


def test_a_run_is_scored_again_by_the_folder_that_it_printed(
    provider, run_eval, ovl, ten_row_dataset
):
    folder = run_eval(provider(doubling_model(wrong={3})), ten_row_dataset, "--json").folder
    moved = ten_row_dataset.rename(ten_row_dataset.parent.joinpath("old.jsonl"))
    assert "no longer there" in ovl("eval", "--mode", "eval", "--run-dir", folder).err
    moved.rename(ten_row_dataset)
    assert ovl("eval", "--mode", "eval", "--run-dir", folder, "--json").summary["score"] == 90


def test_scoring_again_takes_the_run_and_not_its_newer_baseline(
    provider, run_eval, ovl, ten_row_dataset
):
    right, wrong = doubling_model(), doubling_model(wrong=range(5))
    server = provider(lambda body: (right if body.get("tools") else wrong)(body))
    assert run_eval(server, ten_row_dataset, "--baseline").status == 0
    assert (
        ovl("eval", "--data", ten_row_dataset, "--mode", "eval", "--json").summary["score"] == 100
    )
    both = ovl("eval", "--data", ten_row_dataset, "--mode", "eval", "--baseline", "--json")
    assert [summary["score"] for summary in json.loads(both.out)["summaries"]] == [100, 50]
    assert len(server.requests) == 20
