"""Resuming reruns the rows whose input files changed, and only those."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from openvlharness import Benchmark, Question, Row, build_agent, evaluate
from openvlharness.base import digests
from openvlharness.evaluation.store import ResultStore, total_usage
from openvlharness.media.video import Video
from openvlharness.services.ui.run_index import RowIndex, RunRowFilter
from tests.support.evaluations import (
    doubling_model,
    requested_row_numbers,
    write_doubling_dataset,
    write_rows,
)
from tests.support.file_changes import overwrite_keeping_stat
from tests.support.http import Http, serve_http
from tests.support.images import file_bytes, pdf_bytes
from tests.support.providers import request_images
from tests.support.routers import serve_router

COLOURS = {"green": (0, 128, 0), "yellow": (255, 255, 0), "black": (0, 0, 0)}


def picture(colour):
    return Image.new("RGB", (64, 48), colour)


def write_solid_media(path, colour):
    """Write an image, a PDF or a video of one colour, as the suffix says."""
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".pdf":
        path.write_bytes(pdf_bytes([picture(colour)]))
    elif path.suffix == ".mp4":
        import numpy as np

        from tests.support.numbered_videos import write_video

        write_video(path, [np.asarray(picture(colour))] * 3)
    else:
        picture(colour).save(path)


def colour_of(body):
    pixel = request_images(body)[0].convert("RGB").getpixel((9, 9))
    name = min(
        COLOURS, key=lambda c: sum(abs(a - b) for a, b in zip(COLOURS[c], pixel, strict=True))
    )
    return f"<answer>{name}</answer>"


@pytest.fixture
def run_batch(provider, ovl):
    """Asks the colour of each file in a folder. Returns the number of calls, and the table."""

    def run(folder="photos", *flags):
        server = provider(colour_of)
        solver = "--model", "scripted", "--base-url", server.url, "--strategy", "direct"
        ran = ovl("eval", "--data", folder, "--question", "Colour?", *solver, "--json", *flags)
        assert ran.status == 0, ran.err
        lines = map(json.loads, (ran.folder / "scripted.jsonl").read_text().splitlines())
        return len(server.requests), {line["index"]: line["prediction"] for line in lines}

    return run


@pytest.mark.parametrize("name", ["b.webp", "b.pdf", "b.mp4"])
def test_only_a_replaced_file_is_rerun(run_batch, name):
    write_solid_media("photos/a.png", "green")
    write_solid_media(f"photos/{name}", "green")
    assert run_batch() == (2, {"a.png": "green", name: "green"})
    write_solid_media(f"photos/{name}", "yellow")
    assert run_batch("photos", "--resume") == (1, {"a.png": "green", name: "yellow"})
    os.utime(f"photos/{name}", (1, 1))
    shutil.copytree("photos", "backup/photos", copy_function=shutil.copyfile)
    assert run_batch("photos", "--resume")[0] == run_batch("backup/photos", "--resume")[0] == 0


def test_a_change_is_detected_despite_the_same_size_and_mtime(run_batch, monkeypatch):
    monkeypatch.setattr(digests, "TIMESTAMP_RESOLUTION_SECONDS", 0)  # so that digests are cached
    monkeypatch.setattr(digests, "MIN_DISK_CACHED_BYTES", 0)
    write_solid_media("photos/a.bmp", "green")
    run_batch("photos", "--run-dir", "run")
    overwrite_keeping_stat(Path("photos/a.bmp"), file_bytes(picture("black"), "BMP"))
    assert run_batch("photos", "--run-dir", "run") == (1, {"a.bmp": "black"})


def test_adding_or_removing_a_file_reruns_no_other_row(run_batch):
    write_solid_media("photos/b.png", "green")
    write_solid_media("photos/c.png", "yellow")
    run_batch("photos", "--run-dir", "run")
    write_solid_media("photos/a.png", "black")
    Path("photos/b.png").rename("b.png")
    assert run_batch("photos", "--run-dir", "run") == (1, {"a.png": "black", "c.png": "yellow"})
    (page := RowIndex(ResultStore(Path("run/photos")))).refresh()
    assert [key.id for key in page.filter(RunRowFilter())[0]] == ["a.png", "c.png"]
    Path("b.png").rename("photos/b.png")
    calls, table = run_batch("photos", "--run-dir", "run")
    assert (calls, list(table.values())) == (0, ["black", "green", "yellow"])


def test_a_run_within_its_folder_adds_no_rows(run_batch):
    write_solid_media("photos/a.png", "green")
    run_batch("photos", "--run-dir", "photos/run")
    assert run_batch("photos", "--run-dir", "photos/run") == (0, {"a.png": "green"})


def test_another_folder_of_the_same_name_does_not_take_over_a_run(run_batch):
    write_solid_media("may/photos/a.png", "green")
    write_solid_media("june/photos/b.png", "black")
    run_batch("may/photos", "--run-dir", "run")
    with pytest.raises(AssertionError, match="other rows were chosen"):
        run_batch("june/photos", "--run-dir", "run")


def test_appending_a_row_reruns_no_other_row(provider, run_eval, ten_row_dataset):
    run_eval(provider(doubling_model()), ten_row_dataset)
    summary = run_eval(
        server := provider(doubling_model([11])),
        write_doubling_dataset(ten_row_dataset, 12),
        "--resume",
        "--json",
    ).summary
    assert (requested_row_numbers(server), summary["done"], round(summary["score"])) == (
        [10, 11],
        12,
        92,
    )


@pytest.fixture
def table():
    write_solid_media("one.png", "green")
    write_solid_media("two.png", "green")
    cells = ["one.png", Path("two.png").absolute().as_uri()]
    rows = [{"question": "Colour?", "answer": "green", "image": cell} for cell in cells]
    return write_rows(Path("colours.jsonl"), rows)


def test_a_changed_file_is_neither_scored_nor_compared_by_its_old_answer(
    provider, run_eval, ovl, table
):
    run_eval(provider(colour_of), table, "--run-dir", "before")
    write_solid_media("two.png", "black")
    ran = ovl("eval", "--mode", "eval", "--run-dir", "before")
    assert (ran.status, "Leaving out 1 row" in ran.err) == (1, True)
    run_eval(provider(colour_of), table, "--run-dir", "after")
    assert "compared on 1 row " in ovl("compare", "before", "after").out
    run_eval(provider(colour_of), table, "--run-dir", "before", "--mode", "infer")
    assert "compared on 1 row " in ovl("compare", "before", "after").out  # its old grade is gone


def test_a_missing_file_fails_its_row_until_it_is_back(provider, run_eval, ovl, table):
    run_eval(server := provider(colour_of), table)
    Path("one.png").rename("away.png")
    assert ovl("eval", "--mode", "eval", "--data", table, "--json").summary["score"] == 100
    assert run_eval(server, table, "--resume", "--json").summary["score"] == 50
    Path("away.png").rename("one.png")
    assert run_eval(server, table, "--resume", "--json").summary["score"] == 100
    assert len(server.requests) == 2


class Sources(Benchmark):
    name, scorer = "sources", None

    async def rows(self, resources):
        return [Row("document", {}), Row("frames", {})]

    async def question(self, row, resources):
        if row.id == "document":
            return Question((*await resources.pictures("a.pdf"), "Colour?"))
        return Question((Video.from_frames("walk", sorted(Path("walk").iterdir())), "Colour?"))


@pytest.mark.parametrize("changed", ["a.pdf", "walk/1.png", "walk/2.png"])
def test_the_files_of_a_users_own_benchmark_are_followed(provider, runtime, changed):
    for name in ("a.pdf", "walk/0.png", "walk/1.png"):
        write_solid_media(name, "green")
    server = provider(colour_of)
    agent = build_agent(model="m", base_url=server.url, strategy="direct", runtime=runtime)
    for _ in range(2):
        evaluate(Sources(), agent, run_dir="run")
    assert len(server.requests) == 2
    write_solid_media(changed, "black")
    evaluate(Sources(), agent, run_dir="run")
    assert len(server.requests) == 3


def test_a_run_is_not_resumed_with_other_weights(provider, run_eval, ten_row_dataset):
    (weights := Path("detector/model.safetensors")).parent.mkdir()
    weights.write_bytes(b"first")
    Path("c.yaml").write_text("services: {tools: {detr: {model: ./detector}}}")
    server, flags = provider(doubling_model()), ("--config", "c.yaml", "--tools", "grounding")
    assert run_eval(server, ten_row_dataset, *flags, "--run-dir", "run").status == 0
    weights.touch()
    assert run_eval(server, ten_row_dataset, *flags, "--run-dir", "run").status == 0
    overwrite_keeping_stat(weights, b"later")
    ran = run_eval(server, ten_row_dataset, *flags, "--run-dir", "run")
    assert (ran.status, "the detr model changed" in ran.err, len(server.requests)) == (2, True, 10)


@pytest.mark.parametrize("routed", [False, True])
def test_a_run_is_not_resumed_with_another_model_at_a_workers_address(
    provider, run_eval, ten_row_dataset, runtime, routed
):
    card, server = {"id": "reader", "root": "/models/small"}, provider(doubling_model())
    with serve_http(lambda _: Http(body={"data": [card]})) as worker:
        services = {"tools": {"ocr": {"server_url": worker}}}
        tools = {"tools": {"ocr": {}}}
        with serve_router(runtime, {"services": services, "capabilities": tools}) as router:
            own = {"client": {"base_url": router}} if routed else services
            Path("c.json").write_text(json.dumps({"services": own}))
            flags = "--config", "c.json", "--tools", "ocr", "--run-dir", "run"
            assert [run_eval(server, ten_row_dataset, *flags).status for _ in range(2)] == [0, 0]
            card["root"] = "/models/large"
            ran = run_eval(server, ten_row_dataset, *flags)
    assert (ran.status, "ocr model changed" in ran.err, len(server.requests)) == (2, True, 10)


def test_rows_without_ids_keep_their_answers_when_they_move(provider, run_eval):
    def run(*colours):
        rows = [{"question": "Colour?", "answer": c, "image": f"{c}.png"} for c in colours]
        flags = "--run-dir", "run", "--json", "--scorer", "judge", "--judge-config", "judge.json"
        ran = run_eval(server, write_rows(Path("moved.jsonl"), rows), *flags)
        assert (ran.status, ran.summary["score"]) == (0, 100), ran.err
        for number, colour in enumerate(colours, 1):
            folder = ran.folder / "full_trajectories"
            record = json.loads((folder / f"{number}.json").read_text())
            assert (record["task_id"], record["prediction"]) == (str(number), colour)
            (shown,) = re.findall(r'"(images/[^"]+)"', json.dumps(record))
            assert Image.open(folder / shown).getpixel((9, 9)) == COLOURS[colour]
        paid = sum(total_usage(each).calls for each in ResultStore(ran.folder).all_usage())
        assert paid == len(server.requests) + len(judge.requests)
        return len(server.requests), len(judge.requests)

    for colour in COLOURS:
        write_solid_media(f"{colour}.png", colour)
    server, judge = provider(colour_of), provider("correct", model="j")
    Path("judge.json").write_text(json.dumps({"model_name": "j", "api_base": judge.url}))
    assert run("green", "yellow") == (2, 2)
    assert run("green", "black", "yellow") == (3, 3)
    assert run("yellow", "green", "black") == (3, 3)
    assert run("green", "black") == (3, 3)
    assert run("black", "black", "green") == (3, 3)


@pytest.mark.parametrize("name", ["today.png", "today.pdf", "today.mp4"])
def test_a_row_is_rerun_when_its_url_gives_other_content(provider, run_eval, name):
    def answer():
        ran = run_eval(server, table, "--run-dir", "run", "--json", "--strategy", "direct")
        assert ran.status == 0, ran.err
        stored = json.loads((ran.folder / "scripted.jsonl").read_text())
        return stored["prediction"], len(server.requests)

    write_solid_media(file := Path(name), "green")
    server = provider(colour_of)
    with serve_http(lambda _: Http(body=file.read_bytes()) if file.exists() else Http(404)) as site:
        table = write_rows(Path("web.jsonl"), [{"question": "Colour?", "image": f"{site}/{name}"}])
        assert answer() == answer() == ("green", 1)
        write_solid_media(file, "black")
        assert answer() == ("black", 2)
        file.unlink()
        assert answer() == ("black", 2)


def test_a_run_is_not_resumed_with_other_weights_under_the_served_name(ovl, ten_row_dataset):
    card = {"id": "mine", "root": "/checkpoints/500"}
    reply = {"choices": [{"message": {"role": "assistant", "content": "2"}}]}
    with serve_http(lambda _: Http(body={"data": [card], **reply})) as url:
        solver = "--model", "mine", "--base-url", f"{url}/v1", "--strategy", "direct"
        words = "eval", "--data", ten_row_dataset, *solver, "--run-dir", "run"
        assert [ovl(*words).status for _ in range(2)] == [0, 0]
        card["root"] = "/checkpoints/1000"
        ran = ovl(*words)
    assert (ran.status, "the weights served as mine changed" in ran.err) == (2, True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such names")
def test_files_whose_names_are_not_utf8_are_run_and_resumed(run_batch):
    write_solid_media("photos/\udce4.png", "green")
    write_solid_media("photos/\udcfc.png", "black")
    answers = {"\\udce4.png": "green", "\\udcfc.png": "black"}
    assert run_batch("photos", "--run-dir", "run") == (2, answers)
    assert run_batch("photos", "--run-dir", "run") == (0, answers)
