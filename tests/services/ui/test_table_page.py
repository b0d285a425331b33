"""Extraction in the web UI, in a real browser with real OCR."""

import io
import json
import shlex
from datetime import datetime

import openpyxl
import pytest
from playwright.sync_api import expect

from openvlharness.backends.pages import DefaultPageReader
from openvlharness.cli import main
from tests.support.providers import text_of
from tests.support.ui import MARKUP, assert_accessible, attach
from tests.support.web import text_pdf

pytestmark = pytest.mark.weights


def test_a_table_is_filled_checked_corrected_and_measured(ui, visit, examples, capsys, tmp_path):
    page = visit(ui(model=None, tools=["ocr"]), "/extract", may_fail=True)
    names = {"bakery.png": f"={MARKUP}.png", "hardware.png": "hardware.png"}
    files = [
        {"name": name, "mimeType": "", "buffer": (examples / "receipts" / file).read_bytes()}
        for file, name in names.items()
    ]
    page.locator("input[type=file]").set_input_files(files)
    page.get_by_label("Fields").fill("merchant, total:dosh")
    page.keyboard.press("Enter")
    expect(page.locator(".error-message")).to_contain_text("unknown type 'dosh'")
    assert_accessible(page)
    page.get_by_label("Fields").fill("merchant, date:date, total:money")
    page.keyboard.press("Enter")

    expect(page.locator(".heading [role=status]")).to_have_text("2 files · 1 cell to check")
    expect(page.locator("tbody th")).to_have_text([*reversed(names.values())])
    page.get_by_label(f"total of {names['bakery.png']}").focus()
    expect(page.locator(".cell-source > p")).to_contain_text("19.55")
    expect(page.locator(".cell-source rect.box")).to_have_count(1)
    assert_accessible(page)
    total = page.locator("input.doubtful")
    total.fill("about lunch")
    total.press("Enter")
    expect(page.locator(".error-message")).to_contain_text("total")
    total.fill("$1,204.5")
    total.press("Enter")
    expect(page.locator(".heading [role=status]")).to_have_text("2 files · 0 cells to check")
    page.reload()
    expect(page.get_by_label("total of hardware.png")).to_have_value("1204.50")

    with page.expect_download() as download:
        page.get_by_role("link", name="xlsx").click()
    sheet = openpyxl.load_workbook(io.BytesIO(download.value.path().read_bytes())).active
    _, first, second = sheet.values
    assert first == (names["bakery.png"], "CORNER BAKERY", datetime(2025, 3, 7), 19.55, None)
    assert (sheet["A2"].data_type, second[3:]) == ("s", (1204.5, None))

    page.get_by_role("button", name="Save as dataset").click()
    measure, improve = (
        shlex.split(page.locator(".command pre").nth(n).inner_text()) for n in (0, 1)
    )
    assert main.command_parser("optimize run").parse_args(improve[3:]).fields
    assert main.run([*measure[1:], "--json", "--work-dir", str(tmp_path)]) == 0
    (summary,) = json.loads(capsys.readouterr().out)["summaries"]
    assert summary["score"] == pytest.approx(100 * 5 / 6)  # all but the corrected total


def test_a_table_fills_row_by_row_is_stopped_and_resumes_after_a_restart(
    provider, ui, visit, held_reply
):
    def reply(body):
        if "A1" in text_of(body) or not is_held:
            return json.dumps({"code": "A1" if "A1" in text_of(body) else "B2"})
        return held_reply("{}")(body)

    is_held = True
    server = ui(provider(reply), tools=["ocr"])
    page = visit(server, "/extract", may_fail=True)
    for code in ("A1", "B2"):
        attach(page, text_pdf(f"Code: {code}"), f"{code}.pdf")
    page.get_by_label("Fields").fill("code")
    page.keyboard.press("Enter")
    status = page.locator(".heading [role=status]")
    expect(status).to_contain_text("1 of 2 files read")
    expect(page.get_by_label("code of A1.pdf")).to_have_value("A1")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Resume")).to_be_visible()

    is_held = False
    server.stop()
    server.start()
    page.get_by_role("link", name="Extract").first.click()
    page.get_by_role("link", name="code from 2 files").click()
    page.get_by_role("button", name="Resume").click()
    expect(status).to_have_text("2 files · 0 cells to check")
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    lines = download.value.path().read_text("utf-8-sig").splitlines()
    assert lines == ["file,code,check", "A1.pdf,A1,", "B2.pdf,B2,"]


def test_a_recording_is_refused_and_an_ocr_crash_marks_its_row(ui, visit, examples, monkeypatch):
    async def crash(*_):
        raise RuntimeError("boom")

    monkeypatch.setattr(DefaultPageReader, "read_page", crash)
    page = visit(ui(model=None, tools=["ocr"]), "/extract", may_fail=True)
    attach(page, text_pdf("Total: 3.00"), "bill.pdf")
    attach(page, (examples / "meeting.ogg").read_bytes(), "meeting.ogg")
    page.get_by_role("button", name="Extract").click()
    expect(page.locator(".error-message")).to_contain_text("meeting.ogg is a recording")
    page.get_by_role("button", name="Remove meeting.ogg").click()
    page.get_by_role("button", name="Extract").click()
    expect(page.locator(".heading [role=status]")).to_have_text("1 file · 3 cells to check")
    page.get_by_label("total of bill.pdf").focus()
    expect(page.locator(".cell-source > p")).to_contain_text("boom")
