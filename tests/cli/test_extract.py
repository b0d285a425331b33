import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import openpyxl
import pytest

from openvlharness import InputError
from openvlharness.api.extracted_row import ExtractedRow
from openvlharness.backends.pages import DefaultPageReader
from openvlharness.base.errors import UnavailableError
from openvlharness.benchmarks.custom.fields import parse_fields, score_value
from openvlharness.cli.main import run
from openvlharness.evaluation.extracted_rows import write_rows
from tests.support.web import text_pdf

TINY = {"calls_tools": False, "writes_json": False, "brief": True}
ITEM = {"description": {"type": "string"}, "amount": {"type": "number"}}
ITEMS = {"type": "array", "items": {"type": "object", "properties": ITEM, "required": [*ITEM]}}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, examples):
    monkeypatch.chdir(tmp_path)
    (folder := Path("scans")).mkdir()
    shutil.copy(examples / "receipts" / "invoice.pdf", folder)
    return folder


@pytest.fixture
def ovl(provider, capsys):
    """Runs a command with a tiny model that must not be asked, for its status and output."""
    model = {"name": "tiny", "base": (server := provider("?")).url, "profile": TINY}
    Path("tiny.json").write_text(json.dumps({"services": {"models": {"main": model}}}))

    def command(*words):
        status = run([*map(str, words), "--config", "tiny.json", "--tools", "ocr"])
        return status, *capsys.readouterr()

    yield command
    assert server.requests == []


def write_notes(**texts):
    Path("notes").mkdir(exist_ok=True)
    for name, text in texts.items():
        Path(f"notes/{name}.pdf").write_bytes(text_pdf(text))
    return "notes"


def read_csv(text):
    return [*csv.reader(io.StringIO(text.lstrip("\ufeff")))]


def test_a_folder_becomes_a_table_and_a_bad_file_fails_only_its_row(ovl, folder):
    (folder / "broken.jpg").write_bytes(b"not an image")
    status, out, err = ovl("extract", folder, "--fields", "merchant,date:date,total:money,tip")
    header, broken, invoice = read_csv(out)
    assert header == ["file", "merchant", "date", "total", "tip", "check"]
    assert invoice == ["invoice.pdf", "Larkspur Printing LLC", "2025-03-28", "1323.00", "", ""]
    assert broken[:5] == ["broken.jpg", "", "", "", ""]
    assert "broken.jpg" in broken[5]
    assert (status, err) == (0, "2 rows, 0 to check, 1 failed\n")
    assert not list(Path(os.environ["OVL_CACHE_DIR"], "extractions").iterdir())
    assert ovl("extract", folder / "broken.jpg", "--fields", "total")[0] == 1


@pytest.mark.parametrize(
    ("error", "is_left_to_resume"),
    [(RuntimeError("boom"), False), (UnavailableError("down"), True)],
)
def test_an_ocr_crash_fails_its_row_and_an_outage_leaves_it_to_resume(
    ovl, monkeypatch, error, is_left_to_resume
):
    read = DefaultPageReader.read_page

    async def fail_on_one_file(self, image, *arguments, **options):
        if "bad" in image.name:
            raise error
        return await read(self, image, *arguments, **options)

    monkeypatch.setattr(DefaultPageReader, "read_page", fail_on_one_file)
    notes = write_notes(bad="Code: A1", good="Code: B2")
    status, out, err = ovl("extract", notes, "--fields", "code")
    *failed, good = read_csv(out)[1:]
    assert good == ["good.pdf", "B2", ""]
    assert (status, "again to resume" in err) == (is_left_to_resume, is_left_to_resume)
    expected = [] if is_left_to_resume else [("bad.pdf", True)]
    assert [(file, "boom" in check) for file, _, check in failed] == expected


def test_the_check_says_why_a_labelled_value_is_in_doubt(ovl):
    Path("lease.pdf").write_bytes(text_pdf("Rent: $1,450", "Rent: $1,500"))
    assert read_csv(ovl("extract", "lease.pdf", "--fields", "rent")[1])[1][1:] == [
        "$1,450",
        'rent: Several values fit; this is the one at "Rent"',
    ]
    Path("lease.pdf").write_bytes(text_pdf("Rent increase: $50"))
    check = read_csv(ovl("extract", "lease.pdf", "--fields", "rent")[1])[1][2]
    assert check == 'rent: No label matches exactly; this is the value of "Rent increase"'


@pytest.mark.parametrize(
    ("field", "expected"),
    [("currency", ["$", "EUR", "CAD"]), ("currency:$|€", ["$", "€", "$"])],
)
def test_a_currency_is_a_code_or_else_needs_a_check(ovl, field, expected):
    notes = write_notes(a="Total $9.50", b="Total EUR 9.50", c="Total $9.50 CAD")
    rows = read_csv(ovl("extract", notes, "--fields", f"total,{field}")[1])[1:]
    assert [row[2] for row in rows] == expected
    assert ["Several currencies" in row[3] for row in rows] == [True, False, False]


def test_a_workbook_has_real_dates_and_numbers_and_a_sheet_of_items(ovl, folder):
    fields = {"date": {"type": "string", "format": "date"}, "total": {"type": "number"}}
    fields |= {"absent": {"type": "string"}, "items": ITEMS}
    Path("s.json").write_text(json.dumps({"properties": fields, "required": [*fields]}))
    assert ovl("extract", folder, "--schema", "s.json", "--out", "t.xlsx")[0] == 0
    book = openpyxl.load_workbook("t.xlsx")
    assert [*book["files"].values][1][:4] == ("invoice.pdf", datetime(2025, 3, 28), 1323, None)
    assert [*book["items"].values][:2] == [("file", *ITEM), ("invoice.pdf", "Business cards", 90)]
    ovl("extract", folder, "--schema", "s.json", "--out", "t.jsonl", "--sources")
    row = json.loads(Path("t.jsonl").read_text())
    assert (row["date"], row["items"][1]) == (
        "2025-03-28",
        {"description": "Posters", "amount": 420},
    )
    assert row["sources"][1].items() >= {"field": "total", "quote": "Total $1,323.00"}.items()


def test_text_never_becomes_a_formula_or_a_number(ovl):
    notes = write_notes(a="Comment: =SUM\\(A1\\)+1", b="Comment: 007")
    assert [row[1] for row in read_csv(ovl("extract", notes, "--fields", "comment")[1])[1:]] == [
        "'=SUM(A1)+1",
        "007",
    ]
    ovl("extract", notes, "--fields", "comment", "-o", "t.xlsx")
    cells = openpyxl.load_workbook("t.xlsx").active["B"][1:]
    assert [(cell.value, cell.data_type) for cell in cells] == [("=SUM(A1)+1", "s"), ("007", "s")]


@pytest.mark.parametrize(
    ("others", "options", "expected", "is_doubtful"),
    [
        (["03/25/2024"], [], "2024-03-04", False),
        (["25/03/2024"], [], "2024-04-03", False),
        (["25/03/2024", "03/25/2024"], [], "2024-04-03", True),
        (["March 25, 2024", "05/05/2024"], [], "2024-04-03", True),
        ([], ["--date-order", "month-first"], "2024-03-04", False),
        ([], ["--checked-only"], "", True),
    ],
)
def test_the_other_files_settle_day_or_month(ovl, others, options, expected, is_doubtful):
    texts = {f"b{number}": f"Date: {day}" for number, day in enumerate(others)}
    notes = write_notes(a="Date: 03/04/2024", **texts)
    _, day, check = read_csv(ovl("extract", notes, "--fields", "date", *options)[1])[1]
    assert (day, "03/04/2024 may be" in check) == (expected, is_doubtful)


def test_a_receipt_from_another_country_is_not_settled_by_the_folder(provider, agent_for):
    write_notes(uk="Date: 25/03/2024 VAT included", us="Date: 03/04/2024 paid in USD")
    agent = agent_for(provider("?"), entry={"profile": TINY}, tools=["ocr"])
    _, row = agent.extract("notes", fields="date")
    assert (row.values, [*row.doubts]) == ({"date": date(2024, 3, 4)}, ["date"])


def test_python_gets_each_row_as_it_finishes_with_its_sources(provider, agent_for, folder):
    write_notes(a="Date: 03/04/2024", b="Date: 03/25/2024")
    agent, seen = agent_for(provider("?"), entry={"profile": TINY}, tools=["ocr"]), []
    rows = agent.extract("notes", folder, fields=["date", "total"], on_row=seen.append)
    assert [row.file for row in rows] == ["notes/a.pdf", "notes/b.pdf", "scans/invoice.pdf"]
    assert rows[2].values == {"date": date(2025, 3, 28), "total": Decimal("1323.00")}
    (source,) = rows[2].fields["total"].sources
    assert (source.page, source.quote, len(source.box)) == (1, "Total $1,323.00", 4)
    assert (len(seen), seen[-1], rows[0].check) == (4, rows[0], "")  # again, once it is settled


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_job_resumes(provider, capsys, stop):
    notes = write_notes(**{name: f"Colour: {name}" for name in ("blue", "green", "red")})
    reached, over = threading.Event(), threading.Event()
    first = provider('{"colour": "blue"}', lambda _: (reached.set(), over.wait(60), "{}")[2])
    words = ["extract", notes, "--fields", "colour", "-o", "t.csv", "--num-proc", "1"]
    words += ["--tools", "ocr", "--model", "m", "--base-url", first.url]
    with subprocess.Popen([sys.executable, "-m", "openvlharness", *words]) as process:
        assert reached.wait(120)
        process.send_signal(stop)
    over.set()
    if stop == signal.SIGTERM:
        assert read_csv(Path("t.csv").read_text())[1:] == [["blue.pdf", "blue", ""]]
    second = provider('{"colour": "green"}', '{"colour": "pink"}')
    assert run([*words[:-1], second.url]) == 0
    checks = [row[1:] for row in read_csv(Path("t.csv").read_text())[1:]]
    assert checks == [["blue", ""], ["green", ""], ["pink", "colour: The page has red"]]
    assert len(second.requests) == 2


def test_dask_workers_give_the_same_rows(ovl, folder):
    words = "extract", folder, "--fields", "merchant,total", "--quiet"
    assert ovl(*words, "--workers", 1)[:2] == ovl(*words)[:2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["scans"], "give either fields"),
        (["scans", "--fields", "total:mony"], "did you mean 'money'"),
        (["scans", "--fields", "total:mony"], "text, date, money, number, integer, bool"),
        (["scans", "--fields", "state:paid/open"], "or choices such as Paid|Open"),
        (["scans", "--fields", "total,Total"], "named twice"),
        (["scans", "--fields", "check"], "rename that field"),
        (["absent", "--fields", "total"], "absent: no such file"),
        (["scans", "--fields", "total", "-o", "scans/invoice.pdf"], ".csv, .xlsx, .jsonl"),
    ],
)
def test_wrong_usage(ovl, words, message):
    status, out, err = ovl("extract", *words)
    assert (status, out, message in err) == (2, "", True)


def test_fields_as_people_type_them():
    assert parse_fields(" shop ; Total : Money,\n") == parse_fields(["shop:text", "Total"])
    assert parse_fields("plan:Free|Team")["properties"]["plan"] == {"enum": ["Free", "Team", None]}
    with pytest.raises(InputError, match="no fields"):
        parse_fields(" , ")


def test_an_evaluation_scores_each_field(ovl):
    Path("labels.csv").write_text(
        "image,Merchant,date,total,tip\n"
        'scans/invoice.pdf,LARKSPUR PRINTING LLC.,28 Mar 2025,"$1,300",'
    )
    fields = "merchant,date,total,tip"
    (summary,) = json.loads(ovl("eval", "--data", "labels.csv", "--fields", fields, "--json")[1])[
        "summaries"
    ]
    expected = {"merchant": 100, "date": 100, "total": 0, "tip": 100, "all fields": 0}
    assert (summary["score"], summary["metrics"]) == (75, expected)
    assert (
        "total is '1323', but expected '$1,300'" in next(Path().rglob("*_per_row.csv")).read_text()
    )


@pytest.mark.parametrize(
    ("value", "gold", "score"),
    [
        (6.3, "6,30 €", 1),
        (-6.3, "6.30", 0),
        ("1.5", "15", 0),
        (0, "", 0),
        (False, "no", 1),
        ("2024-03-28", "03/27/2024", 0),
        ([{"a": 1, "b": 2}, {"a": 3, "b": 4}], '[{"a": 3, "b": 4}, {"a": 1, "b": 9}]', 0.75),
        (["x", "y"], ["x"], 0.5),
    ],
)
def test_how_values_are_compared(value, gold, score):
    assert score_value(value, gold) == score


def test_a_date_with_points_does_not_settle_one_with_slashes(ovl):
    notes = write_notes(a="Date: 03.04.2025", b="Date: 04/05/2025")
    _, dotted, slashed = read_csv(ovl("extract", notes, "--fields", "date:date")[1])
    assert (dotted[1:], "may be" in slashed[2]) == (["2025-04-03", ""], True)


@pytest.mark.parametrize(
    ("first", "is_settled"), [("Date: 27.04.2025", True), ("Date: 03.04.2025 for $5", False)]
)
def test_points_settle_no_date_in_dollars_but_a_day_over_12_settles_all(ovl, first, is_settled):
    notes = write_notes(a=first, b="Date: 04/05/2025")
    _, *rows = read_csv(ovl("extract", notes, "--fields", "date:date")[1])
    assert ["may be" not in row[2] for row in rows] == [is_settled] * 2


def test_objects_with_open_keys_keep_their_values_under_their_own_columns():
    values = {"extra": None, "total": 1}, {"extra": {"vat": 5, "tip": 6}, "total": 2}
    write_rows(file := io.BytesIO(), ".csv", [*map(ExtractedRow, "ab", values)])
    assert read_csv(file.getvalue().decode()) == [
        ["file", "extra", "total", "extra.vat", "extra.tip", "check"],
        ["a", "", "1", "", "", ""],
        ["b", "", "2", "5", "6", ""],
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such names")
def test_files_whose_names_are_not_utf8_each_get_a_row(ovl):
    first, second = os.fsdecode(b"B\xe4ro"), os.fsdecode(b"B\xfcro")
    notes = write_notes(**{first: "Total: $1.00", second: "Total: $2.00"})
    rows = read_csv(ovl("extract", notes, "--fields", "total:money")[1])
    assert rows[1:] == [["B\\udce4ro.pdf", "1.00", ""], ["B\\udcfcro.pdf", "2.00", ""]]


def test_names_that_differ_only_in_a_leading_space_are_refused(ovl):
    notes = write_notes(**{"a": "Total: $1.00", " a": "Total: $2.00"})
    status, _, err = ovl("extract", notes, "--fields", "total")
    assert (status, "two files would both be the row 'a.pdf'" in err) == (2, True)


def test_an_empty_cell_is_flagged_if_a_sentence_has_the_fields_main_word(ovl):
    notes = write_notes(a="Your balance has not changed since May.")
    _, out, _ = ovl("extract", notes, "--fields", "closing_balance:money,fax")
    check = 'closing_balance: Not found, but the page mentions "balance"'
    assert read_csv(out)[1] == ["a.pdf", "", "", check]


def test_a_value_that_does_not_fit_its_type_is_flagged(ovl):
    notes = write_notes(a="Code: A1 Guests: 2.5")
    _, out, _ = ovl("extract", notes, "--fields", "code,guests:integer")
    check = "guests: '2.5' does not fit the field's type"
    assert read_csv(out)[1] == ["a.pdf", "A1", "", check]
