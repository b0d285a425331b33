import subprocess
import sys
from pathlib import Path

from tests.support.evaluations import write_rows
from tests.support.providers import ScriptedReply, text_of

CONFIG = "capabilities: {plugins: [colour], tools: {ocr: {backend: labels}}}"


def test_an_installed_package_adds_a_tool_a_backend_a_scorer_and_a_benchmark(
    provider, ovl, tmp_path, monkeypatch
):
    offline = "--no-index --no-build-isolation --no-deps --disable-pip-version-check --quiet"
    package, site = Path(__file__).with_name("plugin"), tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", *offline.split(), "--target", site, package]
    subprocess.run(install, check=True)
    monkeypatch.syspath_prepend(site)
    Path("agent.yaml").write_text(CONFIG)

    def reply(body):
        if "64 pixels wide" not in (heard := text_of(body)):
            return ScriptedReply(calls=[("colour", {}), ("OCR_Tool", {})])
        return "ruby" if "It is (255, 0, 0)." in heard else "navy"

    solver = "--config", "agent.yaml", "--model", "m", "--base-url", provider(reply).url
    summary = ovl("eval", "--data", "Colours", *solver, "--json").summary
    assert (summary["score"], summary["tools"]) == (50, {"colour": 2, "OCR_Tool": 2})
    assert "Plain fields of colour" in ovl("list", "benchmarks").out
    mine = write_rows(tmp_path / "mine.jsonl", [{"answer": "green", "prediction": "grey"}])
    assert "accuracy 100.00" in ovl("score", "auto", mine, "--scorer", "first_letter").out
