"""Asking questions in the web UI, in a real browser."""

import base64
import shlex

import pytest
from playwright.sync_api import expect

from openvlharness.builders import counting
from openvlharness.cli import main
from openvlharness.media.sound import SpeechTranscript, SpokenSegment
from tests.support.browser import assert_first_box_outlines, watched_page
from tests.support.http import Http
from tests.support.images import RED, draw_red_blue_halves, draw_squares, file_bytes
from tests.support.providers import call_reply, request_images, text_of, zoom_reply
from tests.support.trays import PILLS, PillCounter, draw_tray
from tests.support.ui import MARKUP, ask, assert_accessible, attach

FIND = call_reply("Visual_Grounding_Tool", query="red square")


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
    assert command[3:8] == ["Is there something?", "How many squares?", "|", "ovl", "chat"]
    with page.expect_download() as download:
        page.get_by_role("link", name="Save report").click()
    assert "How many squares?" in download.value.path().read_text()
    page.get_by_role("link", name="New question").click()
    expect(page.locator(".chats")).to_contain_text("Yes · 1 follow-up")


def test_a_stopped_question_keeps_its_steps_and_can_be_asked_again(provider, ui, visit, held_reply):
    model = provider(FIND, held_reply("<answer>Too late</answer>"), "<answer>One</answer>")
    page = visit(ui(model))
    attach(page)
    ask(page, "How many?")
    expect(page.locator(".time").nth(2)).to_have_text("Running…")
    assert held_reply.reached.wait(30)
    page.get_by_role("button", name="Stop").click()

    expect(page.locator(".status")).to_have_text("Stopped")
    expect(page.locator(".time").last).to_have_text("Did not finish")
    assert page.locator(".step .error-message").count() == 0
    expect(page.locator(".viewport .box-label")).to_have_text("1 · red square")
    expect(page.get_by_role("textbox")).to_have_value("How many?")
    expect(page.locator(".attachment")).to_contain_text("scene.png")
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


def test_advice_is_shown_if_the_failure_arrives_before_its_question_has_ended(provider, ui, visit):
    page = visit(ui(provider(Http(503, {"error": {"message": "overloaded"}}))))
    delayed = []

    def still_running(route):
        chat = route.fetch().json()
        for side in chat.get("sides", ()):
            if any(event["body"]["type"] == "answered" for event in side["events"]):
                side["running"] = True
                delayed.append(side)
        route.fulfill(json=chat)

    page.route("**/api/chats/*", still_running)
    ask(page, "How many colours?")
    expect(page.locator(".answer")).to_contain_text("Check that it is running")
    assert delayed
    page.unroute_all(behavior="ignoreErrors")  # the page still polls, and is about to be closed


def test_a_file_that_is_added_while_a_question_is_sent_stays_in_the_draft(provider, ui, visit):
    page = visit(ui(provider("<answer>One</answer>", "<answer>Two</answer>")))
    ask(page, "First?")
    expect(page.locator(".headline")).to_have_text("One")
    held = []
    page.route("**/api/questions*", lambda route: held.append(route))
    attach(page, name="sent.png")
    with page.expect_request("**/api/questions*"):
        ask(page, "Second?")
    attach(page, name="next.png")
    expect(page.locator(".attachment bdi")).to_have_text(["sent.png", "next.png"])
    held[0].continue_()
    expect(page.locator(".headline")).to_have_text(["One", "Two"])
    expect(page.locator(".attachment bdi")).to_have_text(["next.png"])
    page.unroute_all(behavior="ignoreErrors")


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
    expect(problem).to_contain_text("video")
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
    server.start(model="other")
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
    expect(page.locator(".headline")).to_have_text("Two")
    expect(text).to_have_value("And which?")


def test_a_stopped_questions_photo_can_be_taken_out_of_the_next(provider, ui, visit, held_reply):
    model = provider(held_reply("<answer>Too late</answer>"), "<answer>One</answer>")
    page = visit(ui(model))
    attach(page, name="wrong.png")
    ask(page, "How many?")
    expect(page.locator(".time").first).to_have_text("Running…")
    ask(page, "Too early")
    expect(page.locator(".composer .error-message")).to_contain_text("press Stop")
    page.get_by_role("button", name="Stop").click()
    page.get_by_role("button", name="Remove wrong.png").click()
    attach(page, file_bytes(draw_squares((90, 90))), "right.png")
    ask(page, "How many?")
    expect(page.locator(".headline")).to_have_text("One")
    assert [image.size for image in request_images(model.requests[-1])] == [(90, 90)]
    assert "wrong.png" not in text_of(model.requests[-1])


def test_drafts_and_settings_stay_where_they_were_made(provider, ui, visit):
    server = ui(provider("<answer>Hi</answer>"))
    old = server.ask("Old?", strategy="direct")["chat"]
    page = visit(server)
    text, strategy = page.get_by_role("textbox", name="Question"), page.locator(".picker").nth(1)
    attach(page)
    ask(page, " ")
    expect(page.locator(".composer .error-message")).to_have_text("Type a question first.")
    text.fill("My draft")
    expect(page.locator(".attachment")).to_contain_text("200 × 100")
    page.get_by_role("button", name="How many cups are there?").click()
    expect(page.locator(".headline")).to_have_text("Hi")
    page.evaluate(f"location.hash = '#/chat?id={old}'")
    expect(page.locator("h1")).to_have_text("Old?")
    expect(text).to_have_value("")
    expect(page.locator(".attachment")).to_have_count(0)
    expect(strategy.locator("summary")).to_contain_text("Direct")
    page.get_by_role("link", name="New question").click()
    expect(strategy.locator("summary")).to_contain_text("Automatic")
    page.reload()
    expect(text).to_have_value("My draft")
    expect(page.locator(".attachment")).to_contain_text("scene.png")


def test_chats_are_searched_renamed_deleted_and_stay_current(provider, ui, visit):
    server = ui(provider("<answer>Прага</answer>", "<answer>Two</answer>"))
    first = server.ask("Which city?")["chat"]
    home, tab = visit(server), visit(server, f"/chat?id={first}", may_fail=True)
    server.ask("How many?")
    server.ask("Sure?", first)
    expect(tab.locator(".headline")).to_have_text(["Прага", "Two"])
    titles = home.locator(".chats .item-title")
    expect(titles).to_have_text(["Which city?", "How many?"])
    assert_accessible(home)
    home.get_by_label("Search chats").fill("ПРАГ")
    expect(titles).to_have_text(["Which city?"])
    home.on("dialog", lambda dialog: dialog.accept("Trip"))
    home.get_by_role("button", name="Rename Which city?").click()
    home.get_by_role("button", name="Delete Trip").click()
    expect(home.get_by_text("No chat matches.")).to_be_visible()
    expect(tab.locator(".composer .error-message")).to_contain_text("it may have been deleted")


def test_the_list_follows_a_question_and_pairs_it_with_its_own_answer(
    provider, ui, visit, held_reply
):
    server = ui(provider(held_reply("<answer>Too late</answer>"), "<answer>Two</answer>"))
    tab, home = visit(server), visit(server)
    ask(tab, "Which colour?")
    row = home.locator(".chats .item-text p")
    expect(row).to_have_text(["Which colour?", "Working…"])
    assert held_reply.reached.wait(30)
    tab.get_by_role("button", name="Stop").click()
    expect(tab.locator(".status")).to_have_text("Stopped")
    ask(tab, "How many?")
    expect(tab.locator(".headline")).to_have_text("Two")
    expect(row).to_have_text(["Which colour?", "No answer · 1 follow-up"])


def test_a_chat_is_compared_from_its_toolbar_and_both_sides_are_saved(provider, ui, visit):
    model = provider(lambda body: f"<answer>{'Seen' if body.get('tools') else 'Guessed'}</answer>")
    page = visit(ui(model), may_fail=True)
    page.locator("summary", has_text="Strategy").click()
    page.get_by_role("radio", name="Direct").check()
    attach(page)
    ask(page, "What is it?")
    expect(page.locator(".headline")).to_have_text("Guessed")
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".composer .error-message")).to_contain_text("side needs tools")

    page.get_by_role("button", name="Solver settings").click()
    page.locator("summary", has_text="Strategy").click()
    page.get_by_role("radio", name="Automatic").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".side .headline")).to_have_text(["Seen", "Guessed"])
    assert [len(request_images(request)) for request in model.requests] == [1] * 3
    for name, answer in {"Save report": "Seen", "Save without tools": "Guessed"}.items():
        with page.expect_download() as download:
            page.get_by_role("link", name=name).click()
        assert f'"text":"{answer}"' in download.value.path().read_text()


def test_an_examples_copied_command_and_code_give_its_answer(
    provider, ui, visit, capsys, monkeypatch, tmp_path
):
    page = visit(ui(provider(lambda body: f"<answer>{request_images(body)[0].size}</answer>")))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.locator("summary", has_text="Strategy").click()
    page.get_by_role("radio", name="Direct").check()
    page.keyboard.press("Escape")
    page.get_by_role("button", name="How many cups are there?").click()
    answer = page.locator(".headline").inner_text()

    def copy(label):
        page.evaluate("announcer.textContent = ''")
        page.get_by_role("button", name=label).click()
        expect(page.locator("#announcer")).to_have_text("Copied")
        return page.evaluate("navigator.clipboard.readText()")

    monkeypatch.chdir(tmp_path)
    assert main.run(shlex.split(copy("Copy command"))[1:]) == 0
    exec(copy("Copy Python"), {})
    assert capsys.readouterr().out == f"{answer}\n" * 2


def test_a_long_chat_opens_at_its_last_turn_and_has_large_buttons_on_a_phone(provider, ui, visit):
    server, chat = ui(provider("<answer>Yes</answer>")), None
    for number in range(6):
        chat = server.ask(f"Question {number}?", chat)["chat"]
    page = visit(server, f"/chat?id={chat}")
    expect(page.get_by_role("heading", name="Question 5?")).to_be_in_viewport()
    page.set_viewport_size({"width": 360, "height": 740})
    boxes = [button.bounding_box() for button in page.locator(".toolbar .button").all()]
    assert min(min(box["width"], box["height"]) for box in boxes) >= 44


def test_markdown_is_rendered_and_its_html_stays_text(provider, ui, visit):
    lines = "**Two** cups, 2*3*4:", "", "- *one*", f"- {MARKUP}", "", "| a | b |", "|---|---|"
    reply = "\n".join([*lines, "| 1 | [x](javascript:alert()) ![y](https://a.example/y.png) |"])
    page = visit(ui(provider(f"<answer>{reply}</answer>")))
    ask(page, "What?")
    answer = page.locator(".answer .markdown")
    expect(answer.locator("p")).to_have_text("Two cups, 2*3*4:")
    expect(answer.locator("li")).to_have_text(["one", MARKUP])
    expect(answer.locator("th")).to_have_text(["a", "b"])
    assert answer.locator("a, img").count() == 0


def test_a_cited_moment_plays_with_its_sound_also_in_the_report(
    provider, ui, visit, examples, tmp_path
):
    class Listener:
        async def transcribe(self, sound, context):
            return SpeechTranscript(sound.name, (SpokenSegment(4.5, 7, "The budget is $4,000."),))

    model = provider(call_reply("Speech_Tool"), "<answer>$4,000</answer>")
    page = visit(ui(model, backends={"speech": Listener()}))
    attach(page, (examples / "meeting.ogg").read_bytes(), "meeting.ogg")
    ask(page, "What is the budget?")
    expect(page.locator(".status")).to_have_text("Quoted")
    with page.expect_download() as download:
        page.get_by_role("link", name="Save report").click()
    download.value.save_as(tmp_path / "report.html")
    with watched_page(page.context.browser, (tmp_path / "report.html").as_uri()) as report:
        for each in (page, report):
            each.get_by_role("button", name="Play meeting.ogg, 4.5 s").click()
            each.wait_for_function(
                "() => document.querySelector('video').webkitAudioDecodedByteCount"
            )
            assert each.locator("video").evaluate("v => v.duration") == pytest.approx(5, abs=0.3)


def test_objects_are_counted_by_pointing_and_by_keyboard(ui, visit, monkeypatch):
    monkeypatch.setattr(counting, "build_counter", lambda *_: PillCounter())
    page = visit(ui(), "/count")
    attach(page, file_bytes(tray := draw_tray()))
    area, count = page.locator(".annotated-image").bounding_box(), page.locator(".headline")

    def at(x, y):
        scale = area["width"] / tray.width
        return area["x"] + x * scale, area["y"] + y * scale

    left, top, right, bottom = PILLS[0]
    page.mouse.move(*at(left, top))
    page.mouse.down()
    page.mouse.move(*at(right, bottom))
    page.mouse.up()
    expect(count).to_have_text("5")
    page.mouse.click(*at((left + right) / 2, (top + bottom) / 2))
    expect(count).to_have_text("4")
    for _ in range(2):
        page.mouse.click(*at(2, 2))
    page.mouse.click(*at(tray.width - 2, 2))
    page.reload()
    expect(count).to_have_text("5")
    expect(page.locator(".answer")).to_contain_text("You added 2 and dropped 2.")
    assert_accessible(page)
    page.get_by_role("button", name="Start again").click()
    page.get_by_role("application").press("Enter")
    expect(count).to_be_visible()
