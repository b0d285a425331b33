"""Asking questions in the web UI, in a real browser."""

import base64
import shlex
import threading

import pytest
from playwright.sync_api import expect

from tests.support.browser import assert_first_box_outlines
from tests.support.http import Http
from tests.support.images import RED, draw_red_blue_halves, draw_squares, file_bytes
from tests.support.providers import call_reply, request_images, text_of, zoom_reply
from tests.support.ui import MARKUP, assert_accessible

FIND = call_reply("Visual_Grounding_Tool", query="red square")


def attach(page, data=None, name="scene.png"):
    file = {"name": name, "mimeType": "", "buffer": data or file_bytes(draw_red_blue_halves())}
    page.locator("input[type=file]").set_input_files(file)


def ask(page, text):
    page.get_by_role("textbox", name="Question").fill(text)
    page.keyboard.press("Enter")


@pytest.fixture
def held_reply():
    """A scripted reply that comes only once `held.release()` is called."""
    gate = threading.Event()

    def reply(text):
        return lambda body: gate.wait(60) and text

    reply.release = gate.set
    yield reply
    gate.set()


def test_steps_stream_in_and_boxes_land_on_a_rotated_phone_photo(provider, ui, visit, held_reply):
    upright = draw_squares((1500, 2000), red=[(200, 1300, 700, 1700)])
    page = visit(ui(provider(FIND, held_reply("<answer>Low on the left</answer>"))))
    attach(page, file_bytes(upright.rotate(90, expand=True), "JPEG", orientation=6), "phone.jpg")
    expect(page.locator(".attachment")).to_contain_text("1500 × 2000")
    page.locator("summary", has_text="Tools").click()
    assert_accessible(page)
    ask(page, "Where is the square?")

    expect(page.locator(".step .summary")).to_have_text("1 found")
    expect(page.locator(".status")).to_have_text("Working")
    page.reload()  # the question goes on, and its address leads back to it
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    held_reply.release()
    expect(page.locator(".headline")).to_have_text("Low on the left")
    page.mouse.move(0, 0)
    assert_first_box_outlines(RED, page)
    assert_accessible(page)


def test_a_follow_up_keeps_the_memory_and_a_detection_in_a_crop_maps_back(provider, ui, visit):
    in_crop = call_reply(
        "Visual_Grounding_Tool", query="red square", image_id="tool_generated_image_1"
    )
    model = provider(
        zoom_reply(500, 300, 900, 900), "<answer>Yes</answer>", in_crop, "<answer>One</answer>"
    )
    page = visit(ui(model))
    attach(page, file_bytes(draw_squares((1000, 1000), red=[(600, 500, 700, 640)])))
    ask(page, "Is there something?")
    expect(page.locator(".headline")).to_have_text("Yes")
    ask(page, "How many squares?")

    expect(page.locator(".headline")).to_have_text(["Yes", "One"])
    assert "Zoom_In_Tool" in text_of(model.requests[2])
    assert_first_box_outlines(RED, page, ".turn:last-child .viewport .annotated-image")

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy command").click()
    expect(page.locator("#announcer")).to_have_text("Copied")
    command = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert command[:4] == ["ovl", "ask", "scene.png", "How many squares?"]
    with page.expect_download() as download:
        page.get_by_role("link", name="Save report").click()
    assert "How many squares?" in download.value.path().read_text()
    page.get_by_role("link", name="New question").click()
    expect(page.locator(".chats")).to_contain_text("Yes · 1 follow-up")


def test_a_stopped_question_keeps_its_steps_and_can_be_asked_again(provider, ui, visit, held_reply):
    reached = threading.Event()
    stuck = held_reply("<answer>Too late</answer>")
    model = provider(FIND, lambda body: reached.set() or stuck(body), "<answer>One</answer>")
    page = visit(ui(model))
    attach(page)
    ask(page, "How many?")
    expect(page.locator(".time").nth(2)).to_have_text("Running…")
    assert reached.wait(30)
    page.get_by_role("button", name="Stop").click()

    expect(page.locator(".status")).to_have_text("Stopped")
    expect(page.locator(".time").last).to_have_text("Did not finish")
    assert page.locator(".step .error-message").count() == 0
    expect(page.locator(".viewport .box-label")).to_have_text("1 · red square")
    expect(page.get_by_role("textbox")).to_have_value("How many?")
    page.keyboard.press("Enter")
    expect(page.locator(".headline")).to_have_text("One")
    assert len(request_images(model.requests[2])) == 1
    assert text_of(model.requests[2]).count("How many?") == 1


def test_an_example_with_and_without_tools_and_as_a_team(provider, ui, visit):
    model = provider(lambda body: f"<answer>{'Seen' if body.get('tools') else 'Guessed'}</answer>")
    page = visit(ui(model))
    page.get_by_label("Compare without tools").check()
    page.locator("summary", has_text="Team").click()
    page.get_by_role("radio", name="Vote Members").check()
    page.get_by_label("Members", exact=True).fill("3")
    page.keyboard.press("Escape")
    page.get_by_role("button", name="How many cups are there?").click()

    expect(page.locator(".side .headline")).to_have_text(["Seen", "Guessed"])
    expect(page.locator(".vote .count")).to_have_text("3 of 3 · chosen")
    expect(page.locator(".vote .vote-bar")).to_have_css("position", "static")  # under the composer
    assert [len(request_images(request)) for request in model.requests] == [1] * 4
    assert_accessible(page)

    page.evaluate("sessionStorage.clear()")  # as in another tab: the chat still has its settings
    page.reload()
    ask(page, "Sure?")
    expect(page.locator(".side .headline")).to_have_text(["Seen", "Guessed"] * 2)
    expect(page.locator(".vote .count")).to_have_text(["3 of 3 · chosen"] * 2)


def test_dropped_and_pasted_files_and_markup_stay_text(provider, ui, visit):
    page = visit(ui(provider(f"<answer>{MARKUP}</answer>")))
    page.get_by_role("textbox").wait_for()
    page.evaluate(
        """([encoded, name]) => {
            const data = new DataTransfer();
            const bytes = Uint8Array.from(atob(encoded), (c) => c.charCodeAt(0));
            data.items.add(new File([bytes], name));
            document.dispatchEvent(new DragEvent("drop", {dataTransfer: data}));
            document.dispatchEvent(new ClipboardEvent("paste", {clipboardData: data}));
        }""",
        [base64.b64encode(file_bytes(draw_red_blue_halves())).decode(), f"{MARKUP}.png"],
    )
    expect(page.locator(".attachment bdi")).to_have_text([f"{MARKUP}.png"] * 2)
    ask(page, MARKUP)
    expect(page.locator(".headline")).to_have_text(MARKUP)
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator(".caption bdi")).to_have_text(f"{MARKUP}.png")
    page.go_back()
    expect(page.locator(".chats .item-text p")).to_have_text([MARKUP, MARKUP])
    assert page.locator("#x").count() == 0


def test_each_failure_says_what_to_do_and_keeps_what_was_typed(provider, ui, visit):
    model = provider(Http(503, {"error": {"message": "overloaded"}}), "<answer>Two</answer>")
    server = ui(model, upload_limit=2**20)
    page = visit(server, may_fail=True)
    problem, text = (
        page.locator(".composer .error-message"),
        page.get_by_role("textbox", name="Question"),
    )
    attach(page, bytes(2**21), "huge.mp4")
    expect(problem).to_contain_text("huge.mp4 is 2 MB, and this page takes up to 1 MB")
    attach(page, b"not a picture", "notes.png")
    expect(problem).to_contain_text("notes.png: ")
    expect(problem).not_to_contain_text("huge.mp4")
    files = [{"name": name, "mimeType": "image/png", "buffer": b"?"} for name in ("a.png", "b.png")]
    page.locator("input[type=file]").set_input_files(files)
    for file in files:
        expect(problem).to_contain_text(file["name"])
    attach(page)
    expect(page.locator(".attachment")).to_contain_text("200 × 100")

    server.stop()
    ask(page, "How many colours?")
    expect(page.locator("#connection")).to_contain_text("start it again")
    expect(text).to_have_value("How many colours?")
    server.start(model="other")  # and it knows nothing of the upload
    expect(page.locator("#connection")).to_be_empty()
    expect(page.locator("summary", has_text="Model")).to_contain_text("other")
    text.press("Enter")

    expect(page.locator(".status")).to_have_text("A service was unavailable")
    expect(page.locator(".answer")).to_contain_text("overloaded")
    expect(page.locator(".answer")).to_contain_text("Check that it is running")
    expect(text).to_have_value("How many colours?")
    text.press("Enter")
    expect(page.locator(".headline")).to_have_text("Two")
    assert len(request_images(model.requests[1])) == 1

    text.fill("And which?")
    server.stop()
    server.start()
    page.reload()
    page.get_by_role("link", name="Ask a new question").click()
    expect(text).to_have_value("And which?")
