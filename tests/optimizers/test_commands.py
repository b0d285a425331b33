"""`ovl optimize run`, against servers on loopback."""

import json
import os
import shutil
import subprocess
import sys
import threading
from importlib.resources import files
from pathlib import Path

import pytest
import yaml

from openvlharness.optimizers.report import job_report
from tests.conftest import ROOT
from tests.support.http import Http, serve_http
from tests.support.optimizer_models import (
    REFLECTION_MODEL,
    TASK_MODEL,
    WINNING_INSTRUCTION,
    ScriptedModels,
    read_files_without_timings,
    seeded_fraction,
    solver_config,
    write_rows,
)
from tests.support.providers import Provider, call_reply, image_urls, text_of
from tests.support.text_tasks import parquet_bytes, write_files

LINE = (
    *("status", "cell_id", "baseline_mean", "deployed_mean", "delta_pp"),
    *("valid_for_aggregation", "fallback_reason"),
)


def job_arguments(url, out="job", **model):
    """A small gepa job, whose files are put in the working folder."""
    write_rows(Path("items.jsonl"), 4, 4, 4)
    Path("solver.yaml").write_text(yaml.safe_dump(solver_config("single", url, **model)))
    job = "--method", "gepa", "--dataset", "items.jsonl", "--budget", "16", "--out", out
    return "optimize", "run", *job, "--config", "solver.yaml"


def test_a_job_prints_its_line_and_its_prompts_work_at_once(ovl, provider, monkeypatch):
    scripted_models = ScriptedModels()
    task, coach = (
        provider(scripted_models.over_http, key="task-key"),
        provider(scripted_models.over_http, key="other"),
    )
    environ = {"MODEL_API_KEY": "task-key", "REFLECTION_MODEL_API_KEY": "other"}
    environ |= {"REFLECTION_MODEL_ID": REFLECTION_MODEL, "REFLECTION_MODEL_BASE_URL": coach.url}
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    status, out, err = ovl(*job_arguments(task.url), "--prices", "2,10")
    assert status == 0, err
    line = json.loads(out)
    assert tuple(line) == LINE
    assert [line[key] for key in LINE[2:]] == [0.25, 1, 75, True, None]
    assert "0/16 rollouts of the budget" in err
    assert "Chance could explain the difference: +75.0 points" in err  # four rows prove nothing
    assert "cost 0.0096" in err  # 32 calls of 100 tokens in and 10 out
    assert (len(task.requests), len(coach.requests)) == (32, 1)
    assert task.requests[0]["chat_template_kwargs"] == {"enable_thinking": False}
    stored = "".join(read_files_without_timings(Path("job")).values())
    assert not any(secret in stored for secret in ("task-key", "127.0.0.1"))
    asking = "ask", "Name item 9.", "--config", "solver.yaml"
    assert ovl(*asking)[1] == "no\n"
    assert ovl(*asking, "--prompts", "job/prompts.yaml")[1] == "word9x\n"
    assert ovl(*job_arguments(task.url), "--quiet")[1:] == (out, "")


def test_a_20_percent_failure_rate_changes_no_result(ovl, provider):
    scripted_models, seen = ScriptedModels(), []

    def faulty(body):
        seen.append(key := (body["seed"], text_of(body)))
        attempt = seen.count(key)  # a third failure in a row would be an outage
        is_fault = (
            body["model"] == TASK_MODEL and attempt < 3 and seeded_fraction(key, attempt) < 0.2
        )
        return (
            Http(500, {"error": {"message": "oops"}})
            if is_fault
            else scripted_models.over_http(body)
        )

    command = (
        *job_arguments(provider(faulty).url, retry=0),
        "--reflection-model",
        REFLECTION_MODEL,
        "--num-proc",
        "32",
    )
    status, out, err = ovl(*command)
    ledger = json.loads(Path("job/optimization.json").read_text())["budget"]
    assert (status, json.loads(out)["delta_pp"]) == (0, 75), err
    assert ledger["infrastructure_failures"] > 0
    assert ledger["charged"] == len(scripted_models.calls(TASK_MODEL)) - 16 == 16


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_job_that_is_killed_in_each_phase_comes_to_the_same_result(ovl, provider):
    scripted_models, kills, turn = ScriptedModels(), [10, 20, 31], threading.Lock()
    running = []

    def deadly(body):
        with turn:
            if running and kills and len(scripted_models.asked) == kills[0]:
                del kills[0]
                running[-1].kill()
                running[-1].wait()
                return "too late"
            return scripted_models.over_http(body)

    url, more = provider(deadly).url, ("--reflection-model", REFLECTION_MODEL, "--num-proc", "1")
    assert ovl(*job_arguments(url, "whole"), *more)[0] == 0
    whole, scripted_models.asked = len(scripted_models.asked), []
    for phase in ("optimize", "validate", "test"):
        command = [sys.executable, "-m", "openvlharness", *job_arguments(url), *more, "--quiet"]
        with turn:
            running.append(subprocess.Popen(command))
        assert running[-1].wait(120) == -9
        view = job_report(Path("job"))
        assert (view["state"], view["progress"]["phase"]) == ("stopped", phase)
    assert ovl(*job_arguments(url), *more)[0] == 0
    assert read_files_without_timings(Path("job")) == read_files_without_timings(Path("whole"))
    assert len(scripted_models.asked) == whole


@pytest.mark.parametrize("sees", [True, False])
def test_reflection_sees_the_images_the_tool_calls_and_the_scorer(ovl, provider, sees):
    def solver(body):
        is_first = not any(message["role"] == "tool" for message in body["messages"])
        return (
            call_reply("Zoom_In_Tool", coords=[0, 0, 500, 500])
            if is_first
            else "<answer>2</answer>"
        )

    def coach(body):
        refusal = Http(400, {"error": {"message": "coach is not a multimodal model"}})
        return "```\nLook twice.\n```" if sees or not image_urls(body) else refusal

    shutil.copy(ROOT / "examples" / "coffee.png", "cup.png")
    rows = [f"cup.png,How many cups?,1,{split}" for split in ("train", "val", "test")]
    Path("rows.csv").write_text("\n".join(["image,question,answer,split", *rows]))
    task, reflection = provider(solver), provider(coach)
    status, _, err = ovl(
        *("optimize", "run", "--method", "gepa", "--dataset", "rows.csv", "--out", "job"),
        *("--budget", "5", "--model", TASK_MODEL, "--base-url", task.url, "--tools", "zoom"),
        *("--reflection-model", REFLECTION_MODEL, "--reflection-base-url", reflection.url),
    )
    assert status == 0, err
    assert "1 test row has an image that the search sees too" in err
    pictures = [len(image_urls(body)) for body in reflection.requests]
    assert pictures == ([1, 1] if sees else [1, 1, 0, 0])
    assert ("sent the text alone" in err) != sees
    said = text_of(reflection.requests[-1])
    assert all(text in said for text in ("Zoom_In_Tool(", "Expected: 1", "The scorer says: "))
    assert any("Look twice." in text_of(body) for body in task.requests)


@pytest.mark.parametrize("told_by", ["listing", "variable"])
def test_reflection_fits_a_small_window(ovl, provider, monkeypatch, told_by):
    def wordy(model, system, text, seed):
        return (
            "word " * 2000 + "<answer>no</answer>"
            if model == TASK_MODEL and WINNING_INSTRUCTION not in system
            else None
        )

    scripted_models = ScriptedModels(override=wordy)
    coach = Provider([scripted_models.over_http], window=2000)

    def listing(received):
        cards = {"data": [{"id": REFLECTION_MODEL, "max_model_len": 2000}] * (told_by == "listing")}
        return Http(200, cards) if received.method == "GET" else coach(received)

    if told_by == "variable":
        monkeypatch.setenv("REFLECTION_CONTEXT_LIMIT", "2000")
    with serve_http(listing) as url:
        reflection = "--reflection-model", REFLECTION_MODEL, "--reflection-base-url", url
        status, out, err = ovl(*job_arguments(provider(scripted_models.over_http).url), *reflection)
    assert (status, json.loads(out)["delta_pp"], coach.refusals) == (0, 100, [])
    [request] = coach.requests
    assert request["max_tokens"] == 500
    assert text_of(request).count("<answer>no</answer>") == 3  # the ends are kept
    assert "Reflection: Fitted the request to the model" in err


def test_the_reflection_model_defaults_to_the_task_model(ovl, provider):
    scripted_models = ScriptedModels(
        override=lambda model, system, text, seed: "" if "## Your job" in text else None
    )
    status, out, err = ovl(
        *job_arguments(provider(scripted_models.over_http).url, profile={"brief": True})
    )
    assert "pupil is too small to write prompts" in err
    assert (status, json.loads(out)["fallback_reason"]) == (0, "validation_tie")
    assert {call["model"] for call in scripted_models.asked} == {TASK_MODEL}
    assert "The search tried no other prompts" in err
    assert "Reflection gave no usable reply to 4 of 4 requests" in err


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--method gpea", "did you mean 'gepa'?"),
        ("--method-set plateu=2", "did you mean 'plateau'?"),
        ("--method-set plateau=-1", "the settings of gepa: plateau"),
        ("--method hivemind", "choose a --topology"),
        ("--dataset nowhere.csv", "neither a benchmark nor a file"),
        ("--budget 0", "must be above 0"),
        ("--seed -1", "whole number"),
        ("--split-sizes 1,2", "three numbers"),
        ("--framework autogen", "variant of the centralized topology"),
        ("--phase validate", "optimization.json is missing"),
        ("--out items.jsonl", "cannot be written"),
        ("--out taken", "prompts.yaml is in the way"),
        ("--reflection-base-url ftp://x", "the reflection model: "),
    ],
)
def test_a_usage_error_is_refused_before_anything_is_made(ovl, provider, flags, said):
    write_files(Path("taken"), {"prompts.yaml": "solver: Mine."})
    server = provider("unused")
    status, out, err = ovl(*job_arguments(server.url), *flags.split())
    assert (status, out, server.requests) == (2, "", [])
    assert said in err.splitlines()[-1]
    assert not Path("job").exists()


def test_a_published_job_is_conformant_under_compat(ovl, provider, monkeypatch):
    splits = json.loads(
        (files("openvlharness.benchmarks.text") / "splits" / "hotpotqa.json").read_text()
    )
    rows = [{"id": ids[0], "question": "Where?", "answer": "Salzburg"} for ids in splits.values()]
    write_files(
        Path("data/hotpotqa"),
        {"distractor/validation-00000-of-00001.parquet": parquet_bytes(*rows)},
    )
    one, two = (provider("Answer: Salzburg", model="Qwen/Qwen3.5-9B") for _ in range(2))
    monkeypatch.setattr(os, "environ", os.environ | {"TASK_ENDPOINTS": f"{one.url},{two.url}"})
    os.environ["REFLECTION_MODEL_BASE_URL"] = provider("unused").url
    status, out, err = ovl(
        *("compat", "promptbench", "--method", "gepa", "--dataset", "hotpotqa", "--model", "qwen"),
        *("--topology", "independent", "--team-size", "2", "--seed", "2", "--out", "job"),
        *("--set", "folder=data"),
    )
    assert status == 0, err
    assert json.loads(out.splitlines()[-1])["baseline_mean"] == 1
    assert one.requests
    assert two.requests
    result = json.loads(Path("job/result.json").read_text())
    assert (result["protocol_conformant"], result["deviations"]) == (True, [])
    assert "seed 0 is missing" in ovl("optimize", "aggregate", ".")[2]


def test_the_optimizers_are_listed_with_their_settings(ovl):
    listed = json.loads(ovl("list", "optimizers", "--json")[1])["optimizers"]
    assert len(listed) == 9
    assert "plateau=3" in listed[0]["settings"]


def test_a_rejected_reflection_key_names_its_variable(ovl, provider):
    scripted_models = ScriptedModels()
    task, coach = (
        provider(scripted_models.over_http),
        provider(scripted_models.over_http, key="right-key", may_refuse=True),
    )
    flags = "--reflection-model", REFLECTION_MODEL, "--reflection-base-url", coach.url
    status, _, err = ovl(*job_arguments(task.url), *flags)
    assert status != 0
    assert "set REFLECTION_MODEL_API_KEY" in err
