"""Exported tables are safe to open in a spreadsheet, and round-trip their text."""

import codecs
import csv
import json
import zipfile
from pathlib import Path

import openpyxl
import pytest

from openvlharness.base.delimited import escape_formula, unescape_formula
from openvlharness.benchmarks.tables import read_table
from openvlharness.evaluation.xlsx import write_workbook
from tests.support.evaluations import row_number_in, write_rows

TEXTS = ["@SUM(A1)", "+cmd|calc", "'=quoted", "-7", "Łódź 서울"]


@pytest.fixture
def exported_run(provider, run_eval, monkeypatch):
    monkeypatch.setenv("PRED_FORMAT", "tsv")
    rows = [{"question": f"twice {n}", "answer": text} for n, text in enumerate(TEXTS)]
    server = provider(lambda body: f"<answer>{TEXTS[row_number_in(body)]}</answer>")
    return run_eval(server, write_rows(Path("texts.jsonl"), rows), "--json").folder


def test_tsv_runs_no_formula_and_names_its_encoding(exported_run):
    with (exported_run / "scripted.tsv").open(encoding="utf-8-sig", newline="") as file:
        cells = [row["prediction"] for row in csv.DictReader(file, delimiter="\t")]
    assert cells == ["'@SUM(A1)", "'+cmd|calc", "''=quoted", "-7", "Łódź 서울"]
    for name in ("scripted.tsv", "scripted_per_row.csv"):
        assert (exported_run / name).read_bytes().startswith(codecs.BOM_UTF8)
    assert (exported_run / "scripted_acc.csv").read_bytes().startswith(b"breakdown,")


def test_an_exported_tsv_round_trips(exported_run, ovl):
    rows = list(read_table(exported_run / "scripted.tsv"))
    assert [(row.text("answer"), row.text("prediction")) for row in rows] == [(t, t) for t in TEXTS]
    assert (
        json.loads(ovl("score", "auto", exported_run / "scripted.tsv", "--json").out)["score"]
        == 100
    )


@pytest.mark.parametrize("text", ["=A1", " =A1", "\t1", "''-x", "'tis", "-1e3", "a=b", ""])
def test_formula_escaping_round_trips(text):
    assert unescape_formula(escape_formula(text)) == text


def test_xlsx_keeps_line_ends_and_text_that_looks_like_an_escape():
    cells = ["plain", "id_x00e9_x0042_", "one\r\ntwo\rthree", "<b>&_x263A_"]
    with Path("book.xlsx").open("wb") as file:
        write_workbook(file, [("sheet", [cells])])
    assert list(openpyxl.load_workbook("book.xlsx").active.values) == [tuple(cells)]
    with zipfile.ZipFile("book.xlsx") as archive:
        assert b"id_x005F_x00e9_x005F_x0042_" in archive.read("xl/sharedStrings.xml")
