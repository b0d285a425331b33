import pytest

from openvlharness.base.errors import ConfigError
from openvlharness.benchmarks.benchmark import UnjudgedError
from openvlharness.benchmarks.text.apibank import ApiCall, ApiCallFormat, argument_mismatch

SECOND_DEPOSIT = "level-1::Deposit-level-2-1.jsonl::2"
SEARCH = "level-2::Deposit-level-3-1.jsonl::0"
MEETING = "level-3::level-3.json::0::1"


@pytest.fixture
async def rows(text_benchmark, code_resources):
    return {row.id: row for row in await text_benchmark("apibank").rows(code_resources)}


@pytest.mark.parametrize(
    ("reply", "call"),
    [
        ("[A(x=1)] or [B(x='a)]', y=bare)] or [C(1)]", ApiCall("B", {"x": "a)]", "y": "bare"})),
        ("[A(x=\"['a', 'b']\", f='(5+6)')]", ApiCall("A", {"x": ["a", "b"], "f": "(5+6)"})),
        ("[A(note='[B(x=1)]')]", ApiCall("A", {"note": "[B(x=1)]"})),
        ("[A(x=open('f'))] [A(**k)] A(x=1)", None),
    ],
)
def test_the_last_call_is_read(reply, call):
    assert ApiCallFormat().read(reply) == call


async def test_a_question_shows_only_what_came_before(text_benchmark, rows, code_resources):
    text = (await text_benchmark("apibank").question(rows[SECOND_DEPOSIT], code_resources)).text
    assert "API call: [Deposit(token='t0', amount='5')]\nAPI result: 15" in text
    assert ("The API Deposit." in text, "22" in text) == (True, False)
    text = (await text_benchmark("apibank").question(rows[SEARCH], code_resources)).text
    assert ("The API ToolSearcher." in text, "Deposit" in text) == (True, False)


@pytest.mark.parametrize(
    ("row", "reply", "replayed", "approximate"),
    [
        (SECOND_DEPOSIT, "[Deposit(token='t0', amount='7')]", 1, 1),
        (SECOND_DEPOSIT, "[Deposit(token='t0', amount=12)]", 0, 0),  # right, but for the first
        (SECOND_DEPOSIT, "[Deposit(token='t1', amount=7)]", 0, 0),
        (SECOND_DEPOSIT, "[Deposit(token='t0', amount=7, note='x')]", 0, 0),
        (SECOND_DEPOSIT, "[Deposit(token='t0', amount='UNKNOWN')]", 0, 0),
        (SECOND_DEPOSIT, "[Withdraw(token='t0', amount=7)]", 0, 0),
        (MEETING, "[QueryMeeting(name='IDA')]", 1, 0),
        (SEARCH, "[ToolSearcher(keywords=' pay  IN')]", 1, 1),
        (SEARCH, "[ToolSearcher(keywords='deposit')]", 0, 0),
    ],
)
async def test_a_call_is_replayed_or_else_compared(
    grade, rows, tiny_datasets, row, reply, replayed, approximate
):
    by_replay = await grade("apibank", rows[row], reply, root=str(tiny_datasets / "apibank"))
    assert (by_replay.score, (await grade("apibank", rows[row], reply)).score) == (
        replayed,
        approximate,
    )
    assert "failed" not in by_replay.details["judged_by"]


def test_only_a_replay_is_called_accuracy(text_benchmark, tiny_datasets, tmp_path, monkeypatch):
    scorer = text_benchmark("apibank").scorer
    assert (scorer.metric.split()[0], scorer.runs_code) == ("approximate", False)
    monkeypatch.setenv("APIBANK_ROOT", str(tiny_datasets / "apibank"))
    scorer = text_benchmark("apibank").scorer
    assert (scorer.metric, scorer.runs_code) == ("accuracy", True)
    monkeypatch.setenv("APIBANK_ROOT", str(tmp_path))
    with pytest.raises(ConfigError, match="set APIBANK_ROOT to the folder api-bank"):
        text_benchmark("apibank").check(None)


@pytest.mark.parametrize(
    ("api", "level", "given", "recorded", "differs"),
    [
        (
            "AddMeeting",
            1,
            {"meeting_topic": "big sales review"},
            {"meeting_topic": "Sales review"},
            False,
        ),
        (
            "AddMeeting",
            3,
            {"meeting_topic": "big sales review"},
            {"meeting_topic": "Sales review"},
            True,
        ),
        ("DeleteAgenda", 1, {"time": "9", "content": "a"}, {"time": "9", "content": "b"}, False),
        ("Calculator", 1, {"formula": "1 + 2"}, {"formula": "1+2"}, False),
        ("QueryRegistration", 1, {"date": "2023-3-5"}, {"date": "2023-03-05"}, False),
        ("AddAlarm", 1, {}, {"time": "9"}, True),
    ],
)
def test_the_approximation_is_as_lenient_as_upstream(api, level, given, recorded, differs):
    assert bool(argument_mismatch(api, level, given, recorded)) == differs


@pytest.mark.weights
async def test_other_keywords_are_searched_by_meaning(
    text_benchmark, grade, code_resources, shared_data
):
    settings = {
        "folder": str(shared_data / "text"),
        "toolsearcher_scorer": "official",
        "embedding_model": "sentence-transformers/all-MiniLM-L6-v2",
    }
    rows = await text_benchmark("apibank", **settings).rows(code_resources)
    (row,) = [row for row in rows if row.id == "level-2::BookHotel-level-3-1.jsonl::0"]
    for keywords, score in (("reserve a room in a hotel", 1), ("translate a text", 0)):
        result = await grade("apibank", row, f"[ToolSearcher(keywords='{keywords}')]", **settings)
        assert (result.score, result.details["judged_by"]) == (score, "search")


async def test_a_search_that_cannot_run_leaves_the_row_unjudged(grade, rows, tmp_path):
    settings = {"toolsearcher_scorer": "official", "embedding_model": str(tmp_path)}
    with pytest.raises(UnjudgedError, match="toolsearcher_scorer=keyword"):
        await grade("apibank", rows[SEARCH], "[ToolSearcher(keywords='deposit')]", **settings)
