"""What an answer rests on, as the web UI shows it in a real browser."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.browser import assert_first_box_outlines
from tests.support.images import RED, draw_squares, file_bytes
from tests.support.numbered_videos import write_video
from tests.support.providers import request_images
from tests.support.ui import ask, assert_accessible, attach
from tests.support.web import text_pdf

pytestmark = pytest.mark.weights
TINY = {"calls_tools": False, "routing": "embeddings", "evidence_with_image": False, "brief": True}


def test_a_long_pdf_opens_on_the_cited_page_with_its_line_marked(provider, ui, visit):
    lines = [f"Clause {number} concerns the garden." for number in range(1, 38)]
    lines[35] = "Door code: 7419"
    page = visit(ui(provider("1"), tools=["ocr"], profile=TINY))
    page.set_viewport_size({"width": 1280, "height": 800})
    attach(page, text_pdf(*lines), "long.pdf")
    ask(page, "What is the door code?")

    expect(page.locator(".headline")).to_have_text("7419")
    expect(page.locator(".status")).to_have_text("Quoted")
    expect(page.locator(".citations li")).to_contain_text(["long.pdf, page 36"])
    expect(page.locator(".caption")).to_contain_text("page 36")
    expect(page.locator('.viewport [data-kind="source"] .box')).to_have_count(1)
    assert_accessible(page)


def test_the_composer_leaves_the_strip_of_pages_in_view(provider, ui, visit, examples):
    page = visit(ui(provider("1"), tools=["ocr"], profile=TINY))
    page.set_viewport_size({"width": 1280, "height": 800})
    attach(page, (examples / "lease.pdf").read_bytes(), "lease.pdf")
    ask(page, "How much is the security deposit?")
    expect(page.locator(".status")).to_have_text("Quoted")
    strip, composer = (page.locator(s).bounding_box() for s in (".thumbnail-strip", ".composer"))
    assert strip["y"] + strip["height"] <= composer["y"]


def test_a_follow_up_after_a_stop_is_measured_and_an_opinion_looks_different(
    provider, ui, visit, held_reply
):
    page = visit(ui(provider(held_reply("Too late"), "Cheerful"), profile=TINY))
    blue = [(200, 20, 240, 60), (300, 200, 340, 240)]
    attach(page, file_bytes(draw_squares((400, 300), red=[(40, 100, 140, 200)], blue=blue)))
    ask(page, "How many blue squares are there?")
    expect(page.locator(".headline")).to_have_text("2")
    ask(page, "What mood does it convey?")
    expect(page.locator(".time").last).to_have_text("Running…")
    assert held_reply.reached.wait(30)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".status").last).to_have_text("Stopped")
    ask(page, "And red squares?")
    expect(page.locator(".headline")).to_have_text(["2", "1"])
    page.mouse.move(0, 0)
    assert_first_box_outlines(RED, page, ".turn:last-child .viewport .annotated-image")
    ask(page, "What mood does it convey?")

    status = page.locator(".status")
    expect(status).to_have_text(["Measured", "Stopped", "Measured", "Unchecked"])
    expect(page.locator(".answer").last).to_contain_text("No tool has confirmed")
    measured = status.first.evaluate("node => getComputedStyle(node).color")
    expect(status.last).not_to_have_css("color", measured)


def test_the_frames_that_were_searched_or_shown_are_marked(provider, ui, visit, tmp_path):
    frames = [np.asarray(draw_squares((160, 96), blue=[(n, 30, n + 20, 50)])) for n in range(100)]
    video = write_video(tmp_path / "clip.mp4", frames, fps=10).read_bytes()
    page = visit(ui(model := provider("A square"), profile=TINY))
    marked = page.locator(".turn:last-child .filmstrip .has-evidence")
    attach(page, video, "clip.mp4")
    ask(page, "What is this video about?")
    expect(page.locator(".headline")).to_have_text("A square")
    expect(marked).to_have_count(len(request_images(model.requests[-1])))
    expect(marked.and_(page.locator("[aria-pressed=true]"))).to_have_count(1)

    ask(page, "Is there a red square at 6 seconds?")
    expect(page.locator(".headline").last).to_have_text("No")
    expect(marked.and_(page.locator("[aria-pressed=true]"))).to_have_text("6.0 s")
