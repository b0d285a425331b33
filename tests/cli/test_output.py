"""What the commands print."""

import io
import json
import sys

from openvlharness.cli.main import run
from tests.support.evaluations import doubling_model, solver_flags, write_doubling_dataset


def test_json_stays_valid_in_a_pipe_with_a_code_page(provider, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(pipe := io.BytesIO(), "cp1252"))
    data = write_doubling_dataset(tmp_path / "d.jsonl", 1)
    flags = "--work-dir", str(tmp_path / "café 🙂"), *solver_flags(provider(doubling_model()))
    assert run(["eval", "--data", str(data), "--json", *flags]) == 0
    assert "café 🙂" in json.loads(pipe.getvalue())["summaries"][0]["folder"]
