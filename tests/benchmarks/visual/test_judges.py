import pytest

from openvlharness.base.errors import ConfigError
from openvlharness.benchmarks.benchmark import UnjudgedError
from openvlharness.benchmarks.visual.judging import VERDICT_PARSERS

CHOICE = {"question": "Which?", "A": "red", "B": "blue", "answer": "B"}
OPEN = {"question": "Who $gold?", "answer": "Ada Lovelace", "alternative_gt_answers": "['Ada']"}


@pytest.mark.parametrize(
    ("protocol", "reply", "grade"),
    [
        ("judge_vdr", "**Correct:** yes\nreasoning: no conflict", "correct"),
        ("judge_vdr", "No.\nIt says yes to another.", "incorrect"),
        ("judge_vdr", "Yes, with no doubt", "correct"),
        ("judge_vdr", "Let me see.\nSo, yes.", "correct"),
        ("judge_vdr", "Maybe yes, maybe no", None),
        ("hle", '```json\n{"reasoning": "correct: yes?", "correct": "no"}\n```', "incorrect"),
        ("hle", '{"correct": true}', "correct"),
        ("hle", '{"reasoning": "same", "correct": "yes", "confid', "correct"),
        ("hle", '{"correct": "yes or no"}', None),
        ("judge_rs", "<judge> Yes </judge><reason>no gap</reason>", "correct"),
        ("judge_rs", "Yes", None),
        ("simplevqa", '{"grade": "NOT ATTEMPTED"}', "not_attempted"),
        ("simplevqa", '{"grade": "incorrect"}', "incorrect"),
        ("simplevqa", '{"grade": "partly correct"}', None),
        ("abc", "**A**", "correct"),
        ("abc", "INVALID", "invalid"),
        ("abc", "INCORRECT", "incorrect"),
        ("abc", "A different animal is named.", None),
        ("realxbench", "correct: no", "incorrect"),
        ("vbb", '{"matches": ["no", "yes"]}', "correct"),
        ("vbb", '{"matches": ["no", "perhaps"]}', None),
        ("mmbrowsecomp", '{"correct": "no", "checklist": [1]}', "incorrect"),
        *((protocol, "", None) for protocol in VERDICT_PARSERS),
    ],
)
def test_verdicts(protocol, reply, grade):
    verdict = VERDICT_PARSERS[protocol](reply)
    assert (verdict and verdict.grade) == grade


async def test_a_fallback_judge_reads_only_what_the_rules_cannot_and_never_guesses(
    grade_reply, scripted_judge
):
    reader = scripted_judge("hmm", "B")
    assert (await grade_reply("VStarBench", CHOICE, "A", reader)).grade.score == 0
    assert (await grade_reply("VStarBench", CHOICE, "", reader)).grade.score == 0
    assert reader.prompts == []
    assert (await grade_reply("VStarBench", CHOICE, "like the sky", reader)).grade.score == 1
    await grade_reply("VStarBench", CHOICE | {"answer": "A"}, "like the sky", reader)
    assert reader.prompts[0] == reader.prompts[1]  # so it holds no gold
    assert (await grade_reply("VStarBench", CHOICE, "loud", scripted_judge("Z"))).grade.read is None
    with pytest.raises(UnjudgedError):
        await grade_reply("VStarBench", CHOICE, "like the sky", scripted_judge("hmm"))


async def test_a_judge_settles_an_unclear_yes_or_no(grade_reply, scripted_judge):
    cells = {"index": "0_VD_ocr_1_0_0", "question": "Is it?", "answer": "Yes"}
    patient = scripted_judge(*["?"] * 4, "Yes")
    assert (await grade_reply("HallusionBench", cells, "It is.", patient)).grade.score == 1
    assert (
        await grade_reply("HallusionBench", cells, "Hard to say", scripted_judge("Unknown"))
    ).grade.score == 0


async def test_a_judge_replaces_the_spatial_rules(grade_reply, scripted_judge):
    assert (await grade_reply("ERQA", CHOICE, "B", scripted_judge("C\tB"))).grade.score == 0
    assert (await grade_reply("ERQA", CHOICE, "the sky's", scripted_judge("A\tB"))).grade.score == 1
    cells = {"task": "depth_prediction_oc", "answer": "2.0"}
    assert (
        await grade_reply("SparBench_tiny", cells, "7", scripted_judge("B\t2.19"))
    ).grade.score == 0.9
    assert (
        await grade_reply("SparBench_tiny", cells, "2", scripted_judge("C\t2"))
    ).grade.score == 0


@pytest.mark.parametrize(
    ("name", "sent"),
    [
        ("MMSearch", "Grace"),
        ("VDRBench", "Ada King"),
        ("FVQA_test", "My Answer: Ada King\nAnswer: Grace\nDone"),
    ],
)
async def test_each_benchmark_sends_the_judge_its_part_of_the_reply(
    grade_reply, scripted_judge, name, sent
):
    marker = scripted_judge("correct: yes\nreasoning: It names her.")
    grade = (
        await grade_reply(name, OPEN, "My Answer: Ada King\nAnswer: Grace\nDone", marker)
    ).grade
    assert f"<response>\n{sent}\n</response>" in marker.prompts[0]
    assert "Who $gold?" in marker.prompts[0]
    assert "Ada Lovelace | Ada" in marker.prompts[0]
    assert (grade.score, "It names her." in grade.explanation) == (1, True)


async def test_long_replies_and_preambles_are_truncated_as_the_catalogue_says(
    grade_reply, scripted_judge, new_benchmark
):
    marker = scripted_judge('{"correct": "yes", "checklist": [1, 0, 1]}')
    await grade_reply("MMSearch", OPEN, "x" * 3000, marker)
    assert f"\n{'x' * 2000}\n" in marker.prompts[0]
    cells = OPEN | {"question": "Rules. Question: Who?", "checklist": '["find", "read"]'}
    benchmark = new_benchmark("MMBrowseComp").with_settings({"judge_prompt": "mmbrowsecomp"})
    row = await grade_reply(benchmark, cells, "Ada", marker)
    assert "<question>\nWho?\n" in marker.prompts[1]
    assert "1. find\n2. read" in marker.prompts[1]
    assert benchmark.scorer.summarise([row]).metrics["checklist"] == 50


async def test_side_metrics(grade_reply, scripted_judge, new_benchmark):
    rows = [
        await grade_reply("VDRBench", OPEN, r, scripted_judge("no"))
        for r in ("ADA.", "Lady Lovelace", "")
    ]
    scores = new_benchmark("VDRBench").scorer.summarise(rows)
    assert (scores.score, scores.metrics["f1"]) == (0, 50)
    assert scores.metrics["exact_match"] == pytest.approx(100 / 3)

    grades = ["correct", "incorrect", "not_attempted", "not_attempted"]
    rows = [
        await grade_reply("SimpleVQA", OPEN, "x", scripted_judge(f'{{"grade": "{g}"}}'))
        for g in grades
    ]
    scores = new_benchmark("SimpleVQA").scorer.summarise(rows)
    assert (scores.score, scores.metrics["correct_given_attempted"]) == (25, 50)
    assert scores.metrics["f_score"] == pytest.approx(100 / 3)


def test_the_protocol_comes_from_the_variable_then_the_setting_then_the_catalogue(
    new_benchmark, monkeypatch
):
    def protocol(name, **settings):
        return new_benchmark(name).with_settings(settings).scorer.protocol

    assert [protocol(name) for name in ("hle", "SimpleVQA_300")] == ["judge_vdr", "hle"]
    assert protocol("MMSearch", judge_prompt="hle") == "hle"
    assert protocol("VisBrowseBench", judge_prompt="hle") == "vbb"
    with pytest.raises(ConfigError, match="MMSearch has no judge_prompt 'vbb'"):
        protocol("MMSearch", judge_prompt="vbb")
    monkeypatch.setenv("MMDR_JUDGE_PROMPT", "judge_rs")
    assert protocol("MMSearch", judge_prompt="hle") == "judge_rs"
    assert [protocol(name) for name in ("SimpleVQA", "FREAK_VQA")] == ["simplevqa", "abc"]
    monkeypatch.setenv("MMDR_JUDGE_PROMPT", "kind")
    with pytest.raises(ConfigError, match="judge_prompt"):
        protocol("MMSearch")
