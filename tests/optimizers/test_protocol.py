"""The parts of the protocol that need no model: budget, seeds, selection and splits."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from openvlharness.base.errors import InputError
from openvlharness.base.redact import redact_locations, redact_paths
from openvlharness.base.text import json_hash, truncate_middle
from openvlharness.benchmarks.benchmark import BenchmarkResources
from openvlharness.benchmarks.custom.dataset import CustomDataset
from openvlharness.optimizers.budget import BudgetSpentError, ProtocolViolationError, RolloutBudget
from openvlharness.optimizers.prompting import outermost_code_block, text_between
from openvlharness.optimizers.records import PromptBundle, RolloutRecord
from openvlharness.optimizers.rollouts import RequestSeeds, paired_seed
from openvlharness.optimizers.spec import SPLIT_NAMES, SplitSizes, split_rows
from openvlharness.optimizers.validation import fallback_reason


def test_the_budget_grants_what_is_left_and_charges_only_scored_rollouts():
    ledger = RolloutBudget(3)
    assert ledger.reserve(5) == 3
    with pytest.raises(BudgetSpentError):
        ledger.reserve(1)
    ledger.commit(["infrastructure_failure", "success"])
    ledger.commit(["semantic_failure"])
    ledger.commit([])
    assert ledger.snapshot() == {
        "maximum": 3,
        "charged": 2,
        "remaining": 1,
        "reserved": 0,
        "attempted": 3,
        "successful": 1,
        "semantic_failures": 1,
        "infrastructure_failures": 1,
        "retries": 1,
    }
    with pytest.raises(ProtocolViolationError, match="without a reservation"):
        ledger.commit(["success"])


def test_many_threads_get_no_more_than_the_budget():
    ledger = RolloutBudget(1001)

    def spend(_):
        with suppress(BudgetSpentError):
            while True:
                for _ in range(ledger.reserve(7)):
                    ledger.commit(["success"])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(spend, range(8)))
    assert (ledger.charged, ledger.remaining) == (1001, 0)


def test_the_published_seed_and_a_new_one_for_a_repeat():
    seeds = RequestSeeds(1, "c")
    assert seeds.next("optimization", "q1", "solver") == 1098380375
    assert seeds.next("optimization", "q1", "solver") != 1098380375
    keys = [("c", 0, "test", "q1"), ("c", 1, "test", "q1"), ("c", 0, "validation", "q1")]
    assert len({paired_seed(*key) for key in keys}) == 3


def test_a_bundle_has_the_published_hash():
    roles = {"b": "Zähle.", "a": "x"}
    assert PromptBundle(roles).sha256 == json_hash({"roles": roles, "demos": [], "metadata": {}})
    assert not PromptBundle({"a": " ", "b": "y"}).can_replace(PromptBundle(roles))
    assert not PromptBundle({"a": "y"}).can_replace(PromptBundle(roles))


def rollout_records(ids, *scores):
    return [
        RolloutRecord(id, "infrastructure_failure" if score is None else "success", score or 0)
        for id, score in zip(ids, scores, strict=True)
    ]


@pytest.mark.parametrize(
    ("incumbent", "reason"),
    [
        (rollout_records("ab", 0.3, 0.01), None),
        (rollout_records("ab", 0.1, 0.2), "validation_tie"),
        (rollout_records("ab", 0.2, 0), "validation_regression"),
        (rollout_records("aa", 1, 1), "duplicate_example:a"),
        (rollout_records("ab", 1, None), "invalid_record:b:infrastructure_failure"),
        (rollout_records("ab", 1, 1.5), "score_out_of_range:b"),
        (rollout_records("ab", float("nan"), 1), "score_out_of_range:a"),
        ([], "empty_validation"),
        (rollout_records("ac", 1, 1), "unpaired_validation_ids"),
    ],
)
def test_only_a_strictly_better_incumbent_is_deployed(incumbent, reason):
    assert fallback_reason(rollout_records("ab", 0.3, 0), incumbent) == reason


@pytest.fixture
def split_dataset(tmp_path, runtime):
    def run(rows, **options):
        rows = [{"question": "What?", "answer": "x"} | row for row in rows]
        (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        data = CustomDataset(path)
        splits = split_rows(data, runtime.run(data.rows(BenchmarkResources(runtime))), **options)
        return {name: [row.id for row in splits[name]] for name in SPLIT_NAMES}, splits

    return run


def test_drawn_splits_keep_an_image_together_even_under_another_name(split_dataset, tmp_path):
    rows = []
    for photo in range(20):
        for name in (f"{photo}.png", f"copy of {photo}.png"):
            (tmp_path / name).write_bytes(b"photo %d" % photo)
        rows += [
            {"id": f"{photo} one", "image": f"{photo}.png"},
            {"id": f"{photo} two", "image": f"copy of {photo}.png"},
        ]
    rows[0]["image"] = ["0.png", "1.png"]
    ids, splits = split_dataset(rows)
    photos = [{int(id.split()[0]) for id in ids[name]} for name in SPLIT_NAMES]
    assert sum(map(len, photos)) == 20
    assert any({0, 1} <= each for each in photos)
    assert all(
        abs(len(ids[n]) - size) <= 2 for n, size in zip(SPLIT_NAMES, (20, 10, 10), strict=True)
    )
    assert not splits.fixed
    assert split_dataset(rows[::-1])[0] == ids
    assert split_dataset(rows, seed=1)[0] != ids


def test_a_split_column_is_kept_and_a_missing_split_never_comes_from_the_test(split_dataset):
    def marked(*names):
        return [{"id": str(n), "split": name} for n, name in enumerate(names)]

    ids, splits = split_dataset(marked("test", "Train", "val", "train"))
    assert (ids, splits.fixed) == ({"train": ["1", "3"], "validation": ["2"], "test": ["0"]}, True)
    ids, _ = split_dataset(marked("test", "test", *["train"] * 6))
    assert (ids["test"], len(ids["train"]), len(ids["validation"])) == (["0", "1"], 4, 2)


def test_large_data_is_cut_to_the_published_sizes_and_says_so(split_dataset):
    rows = [{"id": str(n)} for n in range(500)]
    _, splits = split_dataset(rows)
    assert splits.sizes == {"train": 150, "validation": 50, "test": 100}
    assert "200 rows are in no split" in splits.notices[-1]
    assert split_dataset(rows, sizes=SplitSizes(100, 100, 300))[1].sizes["test"] == 300
    with pytest.raises(InputError, match="2 rows leave none for test"):
        split_dataset(rows[:2])


def test_hosts_and_absolute_paths_are_redacted():
    said = "http://gpu7.corp:8000/v1 failed: Cannot connect to host gpu7.corp:8000; /home/a b/x.jpg"
    assert redact_locations(said) == "<server>/v1 failed: Cannot connect to <server>; x.jpg"
    assert redact_paths({"a": ["/m/qwen", "C:\\m\\qwen", "Qwen/Q"]}) == {
        "a": ["qwen", "qwen", "Qwen/Q"]
    }


def test_replies_are_parsed_despite_surrounding_text():
    assert truncate_middle("a" * 50 + "b" * 50, 10) == "aaaaaa\n[90 characters left out]\nbbbb"
    assert text_between("<p>draft</p> <p>between <p>last</p><p> </p>", "<p>", "</p>") == "last"
    inner = "Write:\n```python\nx\n```\nThen stop."
    assert outermost_code_block(f"Sure!\n```text\n{inner}\n```\nDone.") == inner
    assert outermost_code_block("```Count twice.```") == outermost_code_block("Count twice.")
