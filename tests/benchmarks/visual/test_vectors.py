import json
from pathlib import Path

import pytest

from openvlharness.benchmarks.benchmark import Attempt, GradedRow
from openvlharness.benchmarks.tables import read_table
from openvlharness.benchmarks.visual.catalogue import benchmarks

VECTORS = Path(__file__).parents[2] / "vectors"
WITHOUT_VECTORS = ("judged", "anls", "relaxed_accuracy", "long_document")  # see test_documents.py
UNJUDGED = [name for name, each in benchmarks().items() if each.entry.scorer not in WITHOUT_VECTORS]


def test_fifteen_need_no_judge():
    assert len(UNJUDGED) == 15


@pytest.mark.parametrize("name", UNJUDGED)
async def test_rows_and_headline_are_as_published(name, resources):
    benchmark, graded = benchmarks()[name], []
    for position, row in enumerate(read_table(VECTORS / f"{name}.jsonl")):
        row, attempt = benchmark.normalize_row(row, position), Attempt(row.text("prediction"))
        graded.append(
            GradedRow(row, attempt, await benchmark.scorer.grade(row, attempt, resources))
        )
    assert [item.grade.score for item in graded] == pytest.approx(
        [item.row.cell("expected_score") for item in graded]
    )
    expected = json.loads((VECTORS / f"{name}.expected.json").read_text())
    assert benchmark.scorer.summarise(graded).score == pytest.approx(expected["score"], abs=1e-4)
    assert benchmark.scorer.metric == expected["metric"]
    assert all(item.grade.explanation and 0 <= item.grade.effective_score <= 1 for item in graded)
