import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openvlharness.benchmarks.benchmark import Attempt
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.spatial.answers import parse_letter, parse_number, parse_yes_no
from openvlharness.benchmarks.spatial.catalogue import benchmarks
from openvlharness.benchmarks.spatial.dataset import options_from_columns, options_from_text
from openvlharness.benchmarks.spatial.scorers import video_group_score
from openvlharness.cli.main import run
from tests.support.spatial_datasets import delimited_text, jsonl_text, read_vector_rows

CATALOGUE = benchmarks()
OPTIONS = dict(zip("ABCDEFGHI", "Left. right front back up down in out near".split(), strict=True))
STILL = "move_right:0,move_up:0,move_forward:0,rotate_down:10,rotate_left:30"


@pytest.fixture
def score_replies(tmp_path, capsys):
    def score(name, rows, *flags, suffix="jsonl"):
        path = tmp_path / f"rows.{suffix}"
        path.write_text((jsonl_text if suffix == "jsonl" else delimited_text)(rows), "utf-8")
        assert run(["score", name, str(path), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return score


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("(b).", "B"),
        ("**C**", "C"),
        ("The man is cooking. The answer is B", "B"),
        ("Answer: A. On reflection, the answer is (D)", "D"),
        ("Based on the video, C", "C"),
        ("It is a chair, as (A) says, or rather (B)", "B"),
        ("left", "A"),
        ("<think>The answer is A</think>B: right", "B"),
        ("<answer>A</answer> no: <answer>\\boxed{\\text{C}}</answer>", "C"),
        ("\\boxed{A}, or rather <answer>B</answer>", "B"),
        ("The answer is I", "I"),
        ("The answer I would give depends", None),
        ("It is a chair", None),
        ("A chair stands there.", None),
        ("It is not C", None),
        ("A or B", None),
        ("Answer: Chair", None),
        ("K", None),
        ("", None),
    ],
)
def test_letters(reply, letter):
    assert parse_letter(reply, OPTIONS) == letter


@pytest.mark.parametrize(
    ("reply", "first", "last"),
    [
        ("The closer one is 2.5 m away", 2.5, 2.5),
        ("-1.5", -1.5, -1.5),
        ("In view 2 it is .5 m^2", 2, 0.5),
        ("18 m2", 18, 18),
        ("1,200 cm", 1200, 1200),
        ("3-5", 3, 5),
        ("two, or perhaps twenty-one", 2, 21),
        ("someone often", None, None),
        ("nan", None, None),
        ("1e999", None, None),
    ],
)
def test_numbers(reply, first, last):
    assert (parse_number(reply), parse_number(reply, last=True)) == (first, last)


def test_yes_and_no_are_whole_words():
    assert parse_yes_no("I cannot know, nothing is noted by my eyes") is None
    assert (parse_yes_no("No... yes!"), parse_yes_no("No... yes!", last=True)) == ("no", "yes")


@pytest.mark.parametrize(
    ("text", "texts"),
    [
        (
            "A: Moving forward. Then on; B: Back; C: Still",
            ["Moving forward. Then on", "Back", "Still"],
        ),
        ("A. From B. to C.\nB. Near A. only\nC. None", ["From B. to C.", "Near A. only", "None"]),
        ("Is it at A. or B. Choices: A. left. B. right. C. up.", ["left.", "right.", "up."]),
        ("Which?\nOptions: A: Left, B: Right", ["Left", "Right"]),
        ("Which? (A) one (B) two", ["one", "two"]),
        ("How far is point A: the door?", []),
    ],
)
def test_options_in_a_text(text, texts):
    assert options_from_text(text) == dict(zip("ABC", texts, strict=False))


def test_only_labels_are_taken_off_listed_options():
    entry = CATALOGUE["videomme"].entry
    assert options_from_columns(Row("", {"options": ["B. x", "A. y"]}), entry) == {
        "A": "x",
        "B": "y",
    }
    assert options_from_columns(Row("", {"options": ["A.M.", "x"]}), entry) == {
        "A": "A.M.",
        "B": "x",
    }


@pytest.mark.parametrize(
    ("name", "position", "cells", "reply", "score"),
    [
        ("omnispatial", -1, {}, "", 0),
        ("omnispatial", -1, {}, "I cannot tell", 0),
        ("perceptioncomp", 0, {}, "It is a sofa", 0),
        ("sparbench", -1, {"answer": STILL}, "", 0),
        ("sparbench", -1, {"answer": STILL}, "move_right: 0, rotate_up: 10, rotate_left: 30.", 0.8),
        ("sparbench", 0, {"answer": "0"}, "0.25", 0.6),
        ("sparbench", 0, {"task": "depth_prediction_oc_mv"}, "In view 1 it is 2.0", 1),
        ("spbench", 0, {"ground_truth": "5"}, "4", 0.6),
        ("spbench", 0, {"ground_truth": "3"}, "-3", 0),
        ("spbench", 0, {"ground_truth": "0"}, "0", 0),
        ("omni3d", 0, {}, "2.5", 0.5),
        ("omni3d", 0, {"answer_type": "str", "answer": "Yes"}, '"yes"', 1),
        ("osibench", -1, {"answer": "0"}, "0", 1),
        ("osibench", -1, {"answer": "0"}, "0.1", 0),
        ("osibench", -1, {"answer": "0", "category": "absolute_speed"}, "0.29", 1),
        ("osibench", -1, {"answer": "0", "category": "trajectory_length"}, "2.5", 0.6),
        ("spatialtree", 0, {"question_type": "judge", "answer": "no"}, "Nothing to note", 0),
        ("spatialtree", 0, {"question_type": "open", "answer": "4"}, "About 5 m", 0.6),
        ("spatialtree", 0, {"question_type": "open", "answer": "Room 4"}, "room 5", 0),
        ("erqa_spatial", 0, {}, "\\boxed{A}", 1),
        ("vstibench", -1, {}, "B. Right", 1),
        ("vsibench", -1, {}, "The answer is B", 1),
    ],
)
async def test_row_scores(name, position, cells, reply, score):
    benchmark = CATALOGUE[name]
    row = benchmark.normalize_row(Row("", read_vector_rows(name)[position] | cells), 0)
    assert (await benchmark.scorer.grade(row, Attempt(reply), None)).score == pytest.approx(score)


@pytest.mark.parametrize(
    ("name", "position", "reply"),
    [
        ("erqa_spatial", 0, "A. left"),
        ("vstibench", -1, "The answer is B"),
        ("vsibench", 0, "about 7"),
    ],
)
def test_a_strict_benchmark_also_reports_the_lenient_score(score_replies, name, position, reply):
    rows = [read_vector_rows(name)[position] | {"prediction": reply}]
    official = score_replies(name, rows)
    assert (official["score"], official["metrics"]["read leniently"]) == (0, 100)
    assert score_replies(name, rows, "--set", "strict=false")["score"] == 100


@pytest.mark.parametrize(
    ("answers", "kind", "structure", "score"),
    [
        ("0111", "relevance", [1, 2, 3, 4], 9 / 16),
        ("1101", "logic", [1, 2, 3, 4], 4 / 16),
        ("1011", "logic", [1, [2, 3], 4], 4 / 12),
        ("1110", "logic", [1, [2, 3], 4], 7 / 12),
        ("0111", "logic", [[1, 2], 3, 4], 1 / 10),
        ("0011", "logic", [[1, 2], 3, 4], 0),
    ],
)
def test_video_group_scores(answers, kind, structure, score):
    assert video_group_score([mark == "1" for mark in answers], kind, structure) == score


def test_groups_survive_shuffling_and_an_incomplete_one_is_left_out(score_replies):
    rows = read_vector_rows("videommev2")
    whole, first_three = score_replies("videommev2", rows), score_replies("videommev2", rows[:12])
    assert score_replies("videommev2", random.Random(0).sample(rows, 16))["score"] == pytest.approx(
        whole["score"]
    )
    cut = score_replies("videommev2", rows[:14])
    assert (cut["score"], cut["metrics"]["incomplete groups"]) == (first_three["score"], 1)


def test_the_row_mean_is_reported_beside_the_headline(tmp_path, capsys):
    rows = read_vector_rows("vsibench")
    (tmp_path / "rows.jsonl").write_text(jsonl_text(rows))
    assert run(["score", "vsibench", str(tmp_path / "rows.jsonl")]) == 0
    text, mean = capsys.readouterr().out, 10 * sum(row["expected_score"] for row in rows)
    assert "63.57 on 10 rows" in text
    assert f"Mean over rows: {mean:.2f}" in text


@pytest.mark.parametrize(
    "name", ["paibench", "spatialtree", "cvbench", "perceptioncomp", "vstibench"]
)
def test_a_spreadsheet_scores_the_same(score_replies, name):
    assert score_replies(name, read_vector_rows(name), suffix="csv") == score_replies(
        name, read_vector_rows(name)
    )


FORMS = [
    (form, form.parse_gold(benchmark.gold(row)))
    for name in ("sparbench", "omni3d", "spatialtree", "cvbench", "osibench")
    for benchmark in [CATALOGUE[name]]
    for row in (benchmark.normalize_row(Row("", cells), 0) for cells in read_vector_rows(name))
    for form in [benchmark.scorer.answer_type(row)]
]
PIECES = [
    "<answer>",
    "\\boxed{",
    "}",
    "answer ",
    "ß",
    "²",
    "٣",
    "İ",
    "-",
    "1e308",
    ",",
    ":",
    "move_up",
    "A",
    " ",
]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=8).map("".join))
def test_no_reply_makes_an_answer_type_raise(reply):
    for form, truth in FORMS:
        for read in (form.parse(reply), form.parse_strict(reply)):
            assert read is None or 0 <= form.score(read, truth) <= 1
