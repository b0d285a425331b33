import base64
import csv
import hashlib
import io
import json
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image as PIL

from openvlharness.base.errors import InputError, MediaError, UnavailableError
from openvlharness.benchmarks.benchmark import Attempt
from openvlharness.benchmarks.visual.catalogue import benchmarks
from openvlharness.benchmarks.visual.loading import DATASET_REPO
from openvlharness.cli.main import run
from tests.support.http import HANG_UP, Http, serve_http
from tests.support.hub import zip_bytes
from tests.support.spatial_datasets import parquet_bytes

VECTORS = Path(__file__).parents[2] / "vectors"
ODINW = "ODinW13_bbox_val_qwen3"
FOLDERS = {
    **dict.fromkeys(["FSC147_val", "FSCD_147_bbox_val"], "FSC147"),
    **dict.fromkeys(["FREAK_MCQ", "FREAK_VQA"], "FREAK"),
    "FSCD_LVIS_bbox_val": "LVIS",
    ODINW: "ODinW",
    "MindCubeBench_tiny_raw_qa": "MindCube",
    "hle": "HLE",
    "SimpleVQA": "SimpleVQA",
    "SimpleVQA_300": "SimpleVQA",
    **{
        f"{name}_test{subset}": name
        for name in ("FVQA", "Infoseek_GDM", "EncyclopedicVQA")
        for subset in ("", "_300")
    },
    **{
        name: name
        for name in "MMSearch MMSearchPlus RealXBench BrowseCompVL MMBrowseComp VDRBench "
        "VisBrowseBench".split()
    },
}
EMBEDDED = (
    "RealWorldQA VStarBench MMSIBench_wo_circular ERQA EmbSpatialBench SparBench_tiny "
    "HallusionBench".split()
)
ENCRYPTED = {
    "MMSearchPlus": "alternative_gt_answers",
    "MMBrowseComp": "checklist",
    "VisBrowseBench": "ground_truth_list",
}
QUESTION, GOLD = 'Who built the "tower"\there?', "Gustave Eiffel, 埃菲尔"


def make_image(width=20):
    noise = PIL.frombytes("RGB", (width, 20), random.Random(width).randbytes(width * 60))
    noise.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def base64_image(width=20):
    return base64.b64encode(make_image(width)).decode()


def tsv_text(rows):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter="\t")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def encrypt(text):
    key = hashlib.sha256(b"canary 1").digest()
    return base64.b64encode(bytes(b ^ key[n % 32] for n, b in enumerate(text.encode()))).decode()


def first_row(name):
    if (vector := VECTORS / f"{name}.jsonl").exists():
        return json.loads(vector.read_text().splitlines()[0])
    row = {"index": 0, "image_path": "['a/1.jpg']", "question": QUESTION, "answer": GOLD}
    if name == "FREAK_VQA":
        return row | {"answer": None, "GT": GOLD, "prompt": f"{QUESTION} Be brief."}
    if name == "BrowseCompVL":
        return row | {"ground_truth_list": json.dumps([GOLD])}
    if name in ENCRYPTED:
        row |= {"question": encrypt(QUESTION), "answer": encrypt(GOLD), "canary": "canary 1"}
        row[ENCRYPTED[name]] = json.dumps([encrypt(GOLD)])
    return row


def publish_dataset(hub, name):
    row = first_row(name)
    prediction, _ = row.pop("prediction", GOLD), row.pop("expected_score", None)
    if name in EMBEDDED:
        row["image"] = base64_image()
    else:
        listed = row["image_path"].replace("'", '"')
        paths = json.loads(listed) if listed.startswith("[") else [listed]
        members = {f"{FOLDERS[name]}/{path}": make_image() for path in paths}
        hub.add(DATASET_REPO, {f"images/{FOLDERS[name]}.zip": zip_bytes(members)})
    if name == ODINW:
        note = {"image_id": 0, "category_id": 1, "bbox": [42, 31, 160, 142], "area": 9, "id": 0}
        notes = {"annotations": [note, note | {"bbox": [1, 1, 0, 5], "area": 0}]}
        config = 'DATASETS:\n  REGISTER:\n    val: {ann_file: odinw/x/v.json}\n  TEST: ("val",)\n'
        glip = {
            f"GLIP/configs/odinw_13/{row['domain']}.yaml": config,
            "GLIP/DATASET/odinw/x/v.json": json.dumps(notes),
        }
        hub.add(DATASET_REPO, {"GLIP.zip": zip_bytes(glip)})
    hub.add(DATASET_REPO, {f"{name}.tsv": tsv_text([row])})
    return prediction


@pytest.fixture
def question_parts(hub, new_benchmark, resources):
    """The parts of the first question, with each image as its width."""

    async def ask(name, cells, widths=(20,)):
        row = {"index": "007", "question": "Which?", **cells}
        hub.add(
            DATASET_REPO,
            {f"{name}.tsv": tsv_text([row | {"image": str([base64_image(w) for w in widths])}])},
        )
        (resources.folder / f"{name}.tsv").unlink(missing_ok=True)
        (row,) = await new_benchmark(name).rows(resources)
        question = await new_benchmark(name).question(row, resources)
        assert question.id == "007"
        return [part if isinstance(part, str) else part.size[0] for part in question.parts]

    return ask


def test_catalogue_has_35_benchmarks_and_the_published_means(catalogue):
    documents = {"ChartQA_TEST", "DocVQA_VAL", "MMLongBench_DOC"}
    assert set(catalogue) == {*FOLDERS, *EMBEDDED, "CountQA", "PixmoCount_val", *documents}
    assert len(catalogue) == 35
    scores = [
        each.published["qwen3_8b_paper"]
        for name, each in benchmarks().items()
        if each.published and name != "SimpleVQA_300"
    ]
    means = [sum(each[way] for each in scores) / 22 for way in ("base", "harness")]
    assert means == pytest.approx([34.24, 45.41], abs=0.005)
    assert sum(bool(each.defaults) for each in catalogue.values()) == 14


@pytest.mark.parametrize("name", [*FOLDERS, *EMBEDDED])
async def test_a_hosted_benchmark_downloads_builds_questions_and_scores(
    name, hub, new_benchmark, resources, scripted_judge
):
    prediction, benchmark = publish_dataset(hub, name), new_benchmark(name)
    (row,) = await benchmark.rows(resources)
    question = await benchmark.question(row, resources)
    assert question.images
    assert first_row(name)["question"] in question.text or name in ENCRYPTED
    assert question.format.same(*[question.format.extract(prediction)] * 2)
    assert question.format.extract("") in (None, [])

    judged = benchmark.scorer.judge == "required"
    marker = scripted_judge("A", '{"correct": "yes", "grade": "correct"}') if judged else None
    grade = await benchmark.scorer.grade(row, Attempt(prediction), replace(resources, judge=marker))
    assert grade.effective_score > 0.5
    if judged:
        assert QUESTION in question.text
        assert GOLD not in question.text
        assert QUESTION in marker.prompts[0]
        assert f"<reference>\n{GOLD}\n" in marker.prompts[0]

    hub.asked.clear()
    assert await benchmark.rows(resources) == [row]
    assert hub.asked == []


@pytest.mark.parametrize("name", ENCRYPTED)
async def test_decrypted_text_is_never_written_to_disk(name, hub, new_benchmark, resources):
    publish_dataset(hub, name)
    (row,) = await new_benchmark(name).rows(resources)
    assert (row.text("answer"), json.loads(row.text(ENCRYPTED[name]))) == (GOLD, [GOLD])
    assert "canary" not in row.cells
    question = await new_benchmark(name).question(row, resources)
    assert isinstance(question.parts[0], str) == (name == "MMBrowseComp")
    files = [path for path in resources.folder.rglob("*") if path.is_file()]
    assert not any(b"Eiffel" in path.read_bytes() for path in files)


async def test_reused_missing_and_damaged_images(hub, new_benchmark, resources):
    images = {"1": "3", "2": "", "3": base64_image(30), "4": base64_image()[:-301], "5": "2"}
    rows = [{"index": index, "question": "Is it?", "image": cell} for index, cell in images.items()]
    hub.add(
        DATASET_REPO, {"HallusionBench.tsv": tsv_text(rows), "ERQA.tsv": tsv_text([rows[2]] * 2)}
    )
    benchmark = new_benchmark("HallusionBench")
    reusing, owner, cut, dangling = await benchmark.rows(resources)
    for row in (reusing, owner):
        assert (await benchmark.question(row, resources)).images[0].size == (30, 20)
        assert "image" not in row.cells
    with pytest.raises(MediaError, match="the image cell"):
        await benchmark.question(cut, resources)
    with pytest.raises(MediaError, match="reuses the image of row 2"):
        await benchmark.question(dangling, resources)
    with pytest.raises(InputError, match="index 3 appears twice"):
        await new_benchmark("ERQA").rows(resources)


async def test_options_that_look_like_missing_values_are_shown(question_parts):
    cells = {"hint": "Look.", "A": "None", "B": "NA", "C": "N/A", "D": "null", "E": ""}
    assert await question_parts("RealWorldQA", cells) == [
        20,
        "Hint: Look.\nWhich?\nOptions:\nA. None\nB. NA\nC. N/A\nD. null\nPick the right option.",
    ]
    _, text = await question_parts("MMSIBench_wo_circular", cells)
    assert "\nOptions: A: None, B: NA, C: N/A, D: null\n" in text
    assert text.endswith("inside backticks.")
    _, text = await question_parts("EmbSpatialBench", {"options": "['up', \"it's down\"]"})
    assert text.startswith("Which?\nA: up\nB: it's down\nReply with only the letter")


async def test_images_go_where_the_row_says(question_parts):
    cells, widths = {"question": " Is this that?", "visual_indices": "[8, 0, 8]"}, (21, 22, 23)
    assert await question_parts("ERQA", cells, widths) == [22, " Is this", 21, 23, " that?"]
    assert await question_parts("ERQA", cells, (21, 22)) == [21, 22, " Is this that?"]
    cells = {"input_prompt": "See <image>\n<image> Which? "}
    assert await question_parts("MindCubeBench_tiny_raw_qa", cells, (21, 22)) == [
        "See",
        21,
        22,
        "Which?",
    ]
    cells = {"input_prompt": "Which?"}
    assert await question_parts("MindCubeBench_tiny_raw_qa", cells, (21, 22)) == [21, 22, "Which?"]


@pytest.mark.parametrize(
    ("task", "lines"),
    [
        ("view_change_infer", []),
        ("depth_prediction_oo_mv", ["word or phrase"]),
        ("distance_infer_center_oo", ["letter"]),
        ("position_matching", ["0 to 1000", "letter"]),
    ],
)
async def test_spar_instructions_depend_on_the_task(question_parts, task, lines):
    _, *added = (await question_parts("SparBench_tiny", {"task": task}))[1].splitlines()
    assert all(words in line for words, line in zip(lines, added, strict=True))


async def test_realx_is_broken_down_by_its_flags(grade_reply, new_benchmark):
    rows = [{"perception": "1", "search": "0", "reason": 1}, {"perception": "0"}]
    rows = [(await grade_reply("RealXBench", row | {"answer": "x"}, "")).row for row in rows]
    labels = [new_benchmark("RealXBench").labels(row) for row in rows]
    assert labels == [{"skills": "perception+reason"}, {"skills": "none"}]


async def test_odinw_uses_glip_annotations_or_reports_the_fallback(
    hub, new_benchmark, resources, monkeypatch, tmp_path
):
    async def true_boxes(resources):
        (row,) = await new_benchmark(ODINW).rows(resources)
        return (await new_benchmark(ODINW).scorer.grade(row, Attempt(""), resources)).details[
            "num_gt"
        ]

    publish_dataset(hub, ODINW)
    assert await true_boxes(resources) == 1
    (resources.folder / "GLIP").rename(tmp_path / "elsewhere")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    notices = []
    assert await true_boxes(replace(resources, report=notices.append)) == 2
    assert "GLIP's are unavailable" in notices[-1].task
    monkeypatch.setenv("GLIP_ROOT", str(tmp_path / "elsewhere"))
    assert await true_boxes(resources) == 1


async def test_count_qa_is_built_with_a_row_for_each_question(hub, new_benchmark, resources):
    def source(width, *answers):
        cells = {"questions": ["How many?"] * len(answers), "answers": answers, "is_focused": True}
        image = {"bytes": make_image(width), "path": None}
        return parquet_bytes([cells | {"image": image, "objects": ["mug"], "categories": ["home"]}])

    shard = "data/test-0000{}-of-00002.parquet".format
    hub.add("Jayant-Sravan/CountQA", {shard(0): source(21, "6", "2"), shard(1): source(22, "9")})
    benchmark = new_benchmark("CountQA")
    rows = await benchmark.rows(resources)
    assert [(row.id, row.text("image_path"), row.text("answer")) for row in rows] == [
        ("countqa_0000_q0", "0000.jpg", "6"),
        ("countqa_0000_q1", "0000.jpg", "2"),
        ("countqa_0001_q0", "0001.jpg", "9"),
    ]
    (resources.folder / "images/CountQA/0001.jpg").unlink()
    hub.asked.clear()
    question = await benchmark.question((await benchmark.rows(resources))[2], resources)
    assert question.text == "How many? Reply with a single integer."
    assert (question.images[0].size[0], hub.asked) == (22, [])


async def test_pixmo_drops_dead_links_but_fails_on_an_outage(
    hub, new_benchmark, resources, monkeypatch
):
    replies = {
        "/0": Http(404),
        "/1": Http(200, b"<html>Sold</html>"),
        "/2": Http(200, make_image()),
    }

    def host(request):
        browser = request.headers["User-Agent"].startswith("Mozilla/")
        return replies.get(request.path, HANG_UP) if browser else Http(403)

    with serve_http(host) as url:
        monkeypatch.setenv("OVL_ALLOWED_HOSTS", url.removeprefix("http://"))
        sources = [
            {"image_url": f"{url}/{n}", "image_sha256": f"{n}" * 64, "label": "dogs", "count": n}
            for n in range(9)
        ]
        files = {"data/validation-00000-of-00001.parquet": parquet_bytes(sources)}
        hub.add("allenai/pixmo-count", files | {"data/test-00000-of-00001.parquet": b"unused"})
        benchmark = new_benchmark("PixmoCount_val")
        with pytest.raises(UnavailableError, match="only 1 of PixmoCount's 9 images"):
            await benchmark.rows(resources)
        assert not (resources.folder / "PixmoCount_val.tsv").exists()
        replies |= {f"/{n}": Http(200, make_image()) for n in range(3, 8)}
        rows = await benchmark.rows(resources)
    assert [row.id for row in rows] == list("234567")
    assert rows[0].text("image_path") == "2" * 64 + ".jpg"
    question = await benchmark.question(rows[0], resources)
    assert question.images
    assert question.text.startswith("How many dogs")


def test_a_dataset_can_be_prefetched(hub, capsys):
    publish_dataset(hub, "ERQA")
    served = ["--model", "m", "--base-url", "http://127.0.0.1:1", "--tools", "zoom"]  # never called
    assert run(["fetch", "--data", "ERQA", *served]) == 0
    assert re.search(r"ok +ERQA +has \d+ rows? in", capsys.readouterr().out)
