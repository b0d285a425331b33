import pytest
from PIL import Image as PIL

from openvlharness.benchmarks.benchmark import Attempt
from openvlharness.benchmarks.custom.scorers import create_scorer
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.visual.documents import long_document_score
from tests.support.images import file_bytes, pdf_bytes
from tests.support.spatial_datasets import parquet_bytes

PEOPLE = ["two"] * 4 + ["3"] * 2 + ["a dog", "Don't know", "1,000", "many"]


def embedded(width):
    return {"bytes": file_bytes(PIL.new("RGB", (width, 20))), "path": None}


@pytest.mark.parametrize(
    ("scorer", "reply", "answers", "score"),
    [
        ("anls", "ITC  Limited", ["itc limited", "ITC"], 1),
        ("anls", "<answer>Dear Dr. Lobo</answer>", ["Dear Dr. Lobe"], 12 / 13),
        ("anls", "abxy", ["abcd"], 0.5),
        ("anls", "Paris", ["London"], 0),
        ("anls", "", ["x"], 0),
        ("relaxed_accuracy", "104.9", ["100"], 1),
        ("relaxed_accuracy", "105.1", ["100"], 0),
        ("relaxed_accuracy", "-98", ["-100"], 1),
        ("relaxed_accuracy", "12%", ["0.12"], 1),
        ("relaxed_accuracy", "0.01", ["0"], 0),
        ("relaxed_accuracy", "yes", ["Yes"], 1),
        ("vqa_accuracy", "2.", PEOPLE, 1),
        ("vqa_accuracy", "three", PEOPLE, 0.6),
        ("vqa_accuracy", "The dog!", PEOPLE, 0.3),
        ("vqa_accuracy", "dont know", PEOPLE, 0.3),
        ("vqa_accuracy", "1000", PEOPLE, 0.3),
        ("vqa_accuracy", "cat", PEOPLE, 0),
        ("vqa_accuracy", "cat", ["Cat", "kitten"], 1),
        ("auto", "Not found", ["Not answerable"], 1),
        ("auto", "Not found", ["Paris"], 0),
    ],
)
async def test_metrics_score_rows_that_list_several_answers(
    resources, scorer, reply, answers, score
):
    row = Row("1", {"question": "What?", "answers": answers})
    grade = await create_scorer(scorer).grade(row, Attempt(reply), resources)
    assert grade.score == pytest.approx(score)


@pytest.mark.parametrize(
    ("reply", "gold", "answer_format", "score"),
    [
        ("7.0", "7", "Int", 1),
        ("seven", "7", "Int", 0),
        ("0.183", "18.29%", "Float", 1),
        ("$18.6", "18.29", "Float", 0),
        ("'Berlin (Germany)'", "Berlin", "Str", 1),
        ("Berlim", "Berlin", "Str", 5 / 6),
        ("2021-02-09", "2021-02-08", "Str", 0),
        ('["pears", "apple"]', "['apples', 'pears']", "List", 5 / 6),
        ("[3, 12]", "['12', '3']", "List", 1),
        ('["apples"]', "['apples', 'pears']", "List", 0),
    ],
)
def test_long_document_answers_follow_their_format(reply, gold, answer_format, score):
    assert long_document_score(reply, gold, answer_format) == pytest.approx(score)


async def test_chartqa_and_docvqa_are_built_from_their_sources(hub, new_benchmark, resources):
    charts = [
        {"image": embedded(30), "query": "Peak?", "label": ["40"], "human_or_machine": kind}
        for kind in (0, 1)
    ]
    hub.add("HuggingFaceM4/ChartQA", {"data/test-00000-of-00001-e2.parquet": parquet_bytes(charts)})
    form = {"questionId": "49", "image": embedded(31), "question": "To?", "answers": ["Al", "al b"]}
    shards = {"DocVQA/validation-00000-of-00006.parquet": parquet_bytes([form])}
    hub.add("lmms-lab/DocVQA", shards | {"InfographicVQA/validation-0.parquet": b"other"})

    chartqa, docvqa = new_benchmark("ChartQA_TEST"), new_benchmark("DocVQA_VAL")
    rows = await chartqa.rows(resources)
    assert [chartqa.labels(row)["written_by"] for row in rows] == ["human", "machine"]
    assert len(list((resources.folder / "images/ChartQA_TEST").iterdir())) == 1
    assert (await chartqa.scorer.grade(rows[0], Attempt("41"), resources)).score == 1
    (row,) = await docvqa.rows(resources)
    question = await docvqa.question(row, resources)
    assert (question.id, question.images[0].width) == ("49", 31)
    assert (await docvqa.scorer.grade(row, Attempt("Al B"), resources)).score == 1


async def test_mmlongbench_gives_every_page_and_scores_not_found(
    hub, new_benchmark, resources, grade_reply, scripted_judge
):
    cells = {"doc_id": "a b.pdf", "doc_type": "Report", "question": "Who?", "evidence_pages": "[2]"}
    known = cells | {"answer": "Ada", "answer_format": "Str"}
    unknown = cells | {"answer": "Not answerable", "answer_format": "None"}
    files = {
        "data/train-00000-of-00001.parquet": parquet_bytes([known, unknown]),
        "documents/a b.pdf": pdf_bytes([PIL.new("RGB", (80, 80))] * 3),
    }
    hub.add("yubo2333/MMLongBench-Doc", files)
    benchmark = new_benchmark("MMLongBench_DOC")
    first, _ = await benchmark.rows(resources)
    pages = (await benchmark.question(first, resources)).images
    assert [page.origin.page for page in pages] == [1, 2, 3]

    judge = scripted_judge("<answer>Ada</answer>")
    graded = [
        await grade_reply(benchmark, known, "Page 2 names Ada as the author.", judge),
        await grade_reply(benchmark, known, "Not found"),
        await grade_reply(benchmark, unknown, "Not found"),
    ]
    assert [item.grade.score for item in graded] == [1, 0, 1]
    assert benchmark.scorer.summarise(graded).metrics["f1"] == pytest.approx(200 / 3)
