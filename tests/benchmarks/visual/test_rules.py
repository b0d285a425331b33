import pytest

from openvlharness.base.errors import InputError
from openvlharness.benchmarks.metrics import mean_relative_accuracy, view_change_score
from openvlharness.benchmarks.visual.answers import (
    parse_choice,
    parse_count,
    parse_spar_number,
    parse_spatial_choice,
)

OPTIONS = {"A": "red", "B": "light blue", "C": "green", "D": "a wooden bench"}
MOVES = "move_right:1,move_up:0,move_backward:2,rotate_down:0,rotate_left:0"


@pytest.mark.parametrize(
    ("reply", "count"),
    [
        ("3-5", 5),
        ("total--4", 4),
        ("about -4", None),
        ("1,234,567", 1234567),
        ("1,2345", 2345),
        ("12, 345", 345),
        (r"\boxed{1} or \boxed{2}, not 3", 2),
        (r"\boxed{none} of the 3", None),
        (r"\boxed{\text{4}} of 6", 6),
        ("5.0", 5),
        ("2.5", None),
        ("NaN", None),
        ("7 Failed to obtain answer via API.", None),
        ("9" * 5000, None),
    ],
    ids=range(14),
)
def test_counts(reply, count):
    assert parse_count(reply) == count


async def test_an_unparsed_count_is_zero_in_the_errors_and_is_never_right(
    grade_reply, new_benchmark
):
    pairs = [(0, "none"), (100, "96"), (10, "11"), (3, "3")]
    rows = [await grade_reply("CountQA", {"answer": gold}, reply) for gold, reply in pairs]
    assert new_benchmark("CountQA").scorer.summarise(rows).metrics == pytest.approx(
        {"acc": 25, "mae": 1.25, "rmse": 4.25**0.5, "RA@5": 50, "RA@10": 75, "unparsed": 1}
    )


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("Based on the shadow, the answer is (C).", "C"),
        ("I cannot tell.", None),
        ("It is A or B.", None),
        ("b", None),
        ("E", None),
        ("A cat sits on the mat today.", None),
        ("It is GREEN", "C"),
        ("red or green", None),
        ("It is green, " + "I think, " * 9, None),
        ("`A` is wrong, so it has to be B", "B"),
        ("A. red: it is not\nB. light blue: it might well be", None),
        ("A. Wait, that is the mirror, so the answer is B after all that", None),
        # What the published rules miss:
        ("<answer>B</answer>", "B"),
        ("A dog. <answer>B</answer>", "B"),
        ("I pick `C`", "C"),
        ("B. It is certainly not red.", "B"),
        ("D. A wooden bench stands by the path under the trees, next to the pond.", "D"),
        ("**C**\n\nThe leaves give it away, and so does the grass around it.", "C"),
        ("The answer is C. The leaves give it away, and so does the grass around it.", "C"),
    ],
)
def test_choices(reply, letter):
    assert parse_choice(reply, OPTIONS) == letter


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("<answer>c. lamp</answer> D", "C"),
        ("<answer>it is B</answer>\nC", "B"),
        ("<think>so it is D</think>", "D"),
        ("B\nOption C: too far", "B"),
        ("C is wrong\n[b]", "B"),
        ("C) not A or B", "C"),
        ("Based on the shadow, the answer is (C).", "C"),
        ("D. A wooden bench", "D"),
        ("Not A: the final answer is B, not C", "B"),
        ("The answer is b, I think", "B"),
        ("B\n" + "more\n" * 6 + "", "B"),
        ("A\nB\n" + "more\n" * 6, None),
        ("A or B", None),
        ("G", None),
        ("I cannot tell in 3D.", None),
        ("A is correct", "A"),
        ("A seems closest", "A"),
        ("Answer: A because it is near", "A"),
        ("I choose A today", "A"),
        ("The answer is a", "A"),
        ("A lamp", "A"),  # it is that option's text
        # What the published rules misread:
        ("<answer>behind</answer>", None),
        ("<answer>a chair</answer>", None),
        ("A chair is behind you.", None),
        ("A glass stands there. So B", "B"),
        ("the answer is a chair", None),
    ],
)
def test_spatial_letters(reply, letter):
    assert parse_spatial_choice(reply, option_a="lamp") == letter


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("<answer>1.5 or 2</answer> 3", 1.5),
        ("<think>4</think> 1 or 2 m", 2),
        ("<think>4</think> unsure", 4),
        ("Three metres for someone", 3),
        ("[1.5, 2.5]", 1.5),
        ("-0.5", -0.5),
        ("about .5", 0.5),
        ("2-3", 3),
        ("1,200", 1200),
        ("1e999", None),
        ("far", None),
    ],
)
def test_distances(reply, number):
    assert parse_spar_number(reply) == number


def test_partial_credit():
    assert [mean_relative_accuracy(*pair) for pair in [(1.24, 1), (4, 5), (0.12, 0), (-1, 1)]] == [
        0.6,
        0.6,
        0.8,
        0,
    ]
    assert view_change_score("move_right:3, move_left:2,move_backward:two,junk", MOVES) == 0.8
    assert view_change_score("", MOVES) == view_change_score("I cannot tell.", MOVES) == 0


async def test_spar_averages_tasks_and_then_levels(grade_reply, new_benchmark):
    cases = [("depth_prediction_oc", "2", "2")] * 3 + [
        ("distance_prediction_oo_mv", "2", "9"),
        ("view_change_infer", MOVES, "Error: Unable to get response from the server."),
        ("distance_infer_center_oo", "B", "B"),
    ]
    rows = [await grade_reply("SparBench_tiny", {"task": t, "answer": a}, r) for t, a, r in cases]
    scores = new_benchmark("SparBench_tiny").scorer.summarise(rows)
    assert [scores.score, *map(scores.metrics.get, ("Low", "Middle", "High"))] == [50, 50, 0, 100]


@pytest.mark.parametrize(
    ("reply", "score"),
    [("**Yes**", 1), ("Answer:yes", 1), ("Yes, there is a notice.", 1), ("Yes and no", 0)],
)
async def test_yes_or_no(grade_reply, reply, score):
    cells = {"index": "0_VD_ocr_1_0_0", "answer": "Yes"}
    assert (await grade_reply("HallusionBench", cells, reply)).grade.score == score


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("CountQA", {"answer": "many"}),
        ("RealWorldQA", {"A": "x", "B": "y", "answer": "C"}),
        ("ERQA", {}),
        ("SparBench_tiny", {"answer": "2"}),
        ("HallusionBench", {"index": "7", "answer": "Yes"}),
        ("FSCD_147_bbox_val", {"index": "val_1_1", "answer": "[]"}),
        ("MMSearch", {"question": "Who?"}),
    ],
)
async def test_a_row_without_usable_gold_is_an_error_and_not_a_zero(grade_reply, name, cells):
    with pytest.raises(InputError, match="row "):
        await grade_reply(name, cells, "A")
