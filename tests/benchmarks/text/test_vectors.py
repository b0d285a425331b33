import json
from pathlib import Path

import pytest

from openvlharness.cli.main import run

VECTORS = Path(__file__).parents[2] / "vectors"


@pytest.mark.parametrize("name", ["gpqa", "hotpotqa", "math", "lcb", "apps", "bfcl", "toolhop"])
def test_ovl_score_agrees_with_the_official_scorer(name, capsys):
    file = VECTORS / f"{name}.jsonl"
    assert run(["score", name, str(file), "--json", "--allow-code"]) == 0
    scored = json.loads(capsys.readouterr().out)
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    assert [row["score"] for row in scored["rows"]] == [row["expected_score"] for row in rows]
    expected = json.loads((VECTORS / f"{name}.expected.json").read_text())
    assert scored["metric"] == expected["metric"]
    assert scored["score"] == pytest.approx(expected["score"], abs=1e-4)
    for metric, value in expected.get("secondary", {}).items():
        assert scored["metrics"][metric] == pytest.approx(value, abs=1e-4)


@pytest.mark.parametrize("name", ["lcb", "apps"])
def test_no_program_runs_without_allow_code(name, capsys):
    assert run(["score", name, str(VECTORS / f"{name}.jsonl")]) == 2
    assert "--allow-code" in capsys.readouterr().err
