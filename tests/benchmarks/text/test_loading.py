import json
from importlib.resources import files

import pytest

from openvlharness.base.errors import InputError, OvlError
from openvlharness.benchmarks.benchmark import Attempt
from openvlharness.benchmarks.text.catalogue import benchmarks
from tests.support.hub import TOKEN
from tests.support.text_tasks import IDS, RIGHT_REPLIES, TASKS, commit_files, published_files

BFCL = ("multiple_999", "parallel_999", "parallel_multiple_999")
ON_THE_HUB = {
    "gpqa": ("Idavidrein/gpqa", ()),
    "hotpotqa": ("hotpotqa/hotpot_qa", ("unlisted",)),
    "math": ("qwedsacf/competition_math", ()),
    "lcb": ("livecodebench/code_generation_lite", ("92", "93", "94", "95", "96")),
    "apps": ("codeparrot/apps", ()),
    "swe": ("princeton-nlp/SWE-bench_Verified", ()),
    "bfcl": ("gorilla-llm/Berkeley-Function-Calling-Leaderboard", BFCL),
    "toolhop": ("bytedance-research/ToolHop", ()),
}
SIZES = dict.fromkeys(TASKS, (150, 50, 100)) | {
    "gpqa": (48, 50, 100),
    "lcb": (150, 50, 50),
    "apps": (150, 50, 50),
    "swe": (146, 50, 30),
}


def read_split_file(name):
    return json.loads((files("openvlharness.benchmarks.text") / f"splits/{name}.json").read_bytes())


@pytest.mark.parametrize("name", ON_THE_HUB)
async def test_a_task_is_downloaded_once_from_its_published_files(
    name, hub, resources, monkeypatch
):
    repo, others = ON_THE_HUB[name]
    hub.add(repo, published_files(name), gated=name == "gpqa")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert [row.id for row in await benchmarks()[name].rows(resources)] == [IDS[name], *others]
    hub.asked.clear()
    assert len(await benchmarks()[name].rows(resources)) == 1 + len(others)
    assert hub.asked == []


async def test_the_gated_task_says_how_to_get_it(hub, resources):
    hub.add("Idavidrein/gpqa", published_files("gpqa"), gated=True)
    with pytest.raises(OvlError, match="HF_TOKEN"):
        await benchmarks()["gpqa"].rows(resources)


async def test_apibank_is_fetched_from_its_git_repository(resources, tmp_path):
    upstream = {f"api-bank/{name}": content for name, content in published_files("apibank").items()}
    commit_files(tmp_path / "upstream", upstream | {"other/paper.txt": "large"})
    task = benchmarks()["apibank"].with_settings({"git_url": (tmp_path / "upstream").as_uri()})
    assert [row.id for row in await task.rows(resources)] == [
        "level-1::Deposit-level-2-1.jsonl::0",
        "level-1::Deposit-level-2-1.jsonl::2",
        "level-2::Deposit-level-3-1.jsonl::0",
        "level-2::Deposit-level-3-1.jsonl::2",
        "level-3::level-3.json::0::0",
        "level-3::level-3.json::0::1",
    ]
    assert [path.name for path in resources.folder.iterdir()] == ["apibank"]


@pytest.mark.parametrize("name", TASKS)
async def test_the_right_reply_scores_1_and_none_scores_0(name, text_benchmark, code_resources):
    benchmark = text_benchmark(name)
    (row,) = [row for row in await benchmark.rows(code_resources) if row.id == IDS[name]]
    question = await benchmark.question(row, code_resources)
    assert (question.as_text or question).format.extract(RIGHT_REPLIES[name])
    grades = [
        await benchmark.scorer.grade(row, Attempt(t), code_resources)
        for t in (RIGHT_REPLIES[name], "")
    ]
    assert [grade.score for grade in grades] == ([None, None] if name == "swe" else [1, 0])


@pytest.mark.parametrize("name", TASKS)
async def test_a_folder_without_the_data_is_named(name, text_benchmark, resources, tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        with pytest.raises(InputError, match=folder.name):
            await text_benchmark(name, folder=str(folder)).rows(resources)


@pytest.mark.parametrize("name", TASKS)
def test_splits_have_the_published_sizes_and_share_no_id(name):
    splits = [read_split_file(name)[split] for split in ("train", "validation", "test")]
    assert tuple(map(len, splits)) == SIZES[name]
    assert len(set().union(*splits)) == sum(SIZES[name])


@pytest.mark.parametrize("name", TASKS)
def test_splits_are_the_published_lists(name, shared_data):
    theirs = json.loads((shared_data / f"text/splits/{name}_splits.json").read_bytes())
    for split in ("train", "validation", "test"):
        assert read_split_file(name)[split] == theirs[split]
    ids = json.loads((shared_data / f"text/eval_ids/{name}_eval_ids.json").read_bytes())["ids"]
    assert set(read_split_file(name)["test"]) == set(map(str, ids))


def _allowed_call(call):
    def first(options):
        return plain(next(option for option in options if option != ""))

    def plain(value):
        if isinstance(value, dict):
            return {key: first(options) for key, options in value.items() if options != [""]}
        return [plain(item) for item in value] if isinstance(value, list) else value

    return {name: plain(arguments) for name, arguments in call.items()}


GOLD_REPLIES = {
    "hotpotqa": lambda task, row: f"Answer: {task.gold(row)}",
    "math": lambda task, row: row.text("solution"),
    "bfcl": lambda _, row: f"```\n{json.dumps([*map(_allowed_call, row.cell('ground_truth'))])}```",
    "apibank": lambda task, row: task.gold(row),
    "toolhop": lambda task, row: f"<answer>{task.gold(row)}</answer>",
}


@pytest.mark.parametrize(
    ("name", "count", "in_splits"),
    [
        ("hotpotqa", 30, 6),
        ("math", 12, 12),
        ("bfcl", 40, 40),
        ("apibank", 145, 39),
        ("toolhop", 20, 16),
    ],
)
async def test_real_rows_load_and_their_gold_scores_1(
    name, count, in_splits, text_benchmark, code_resources, shared_data
):
    benchmark = text_benchmark(name, folder=str(shared_data / "text"))
    rows = await benchmark.rows(code_resources)
    assert len(rows) == count
    assert len(set().union(*benchmark.splits(rows).values())) >= in_splits
    for row in rows:
        assert (await benchmark.question(row, code_resources)).text
        reply = Attempt(GOLD_REPLIES[name](benchmark, row))
        grade = await benchmark.scorer.grade(row, reply, code_resources)
        assert grade.score == 1, (row.id, grade.explanation)
