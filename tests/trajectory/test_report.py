import base64
import io
import itertools
import json
import re
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags
from PIL import Image as PIL

from openvlharness.backends.web.types import SearchEntry, SearchHit, format_entries
from openvlharness.context import Context
from openvlharness.media.decode import decode_image, image_from_pil
from openvlharness.media.detections import RleMask
from openvlharness.media.image import Image, ImageOrigin
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.trajectory import report
from openvlharness.trajectory.events import (
    CodeExecuted,
    EvidenceLayer,
    ModelCalled,
    ModelReplied,
    ModelUsage,
    NoteRecorded,
    ProgressUpdated,
    QuestionAnswered,
    QuestionAsked,
    ToolCall,
    ToolCalled,
    ToolFailure,
    ToolReturned,
    Trajectory,
)
from openvlharness.trajectory.sources import Source
from tests.support.browser import assert_first_box_outlines, chromium, offline_page, screenshot

RED = (220, 0, 0)
VIEWER_IMAGE = ".viewport .annotated-image"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_report(browser, tmp_path):
    numbers = itertools.count()

    def show(context, **options):
        file = tmp_path / f"{next(numbers)}.html"
        file.write_text(report.render_report(context.trajectory), "utf-8")
        return pages.enter_context(offline_page(browser, file, **options))

    with ExitStack() as pages:
        yield show


def canvas(size, *red_boxes):
    pixels = PIL.new("RGB", size, "white")
    for box in red_boxes:
        pixels.paste(RED, box)
    return pixels


def make_image(size=(400, 300), *red_boxes, name="scene.png"):
    return image_from_pil(canvas(size, *red_boxes), name, PixelCache())


def record_question(text, *images, context=None):
    context = context or Context()
    context.record(QuestionAsked(text, tuple(image.id for image in images)))
    for image in images:
        context.record_image(image, context.memory.images.add_input(image), "user_input")
    return context


def record_call(context, name, **arguments):
    return context.begin_event(ToolCalled(ToolCall("c1", name, arguments)))


def record_result(step, *layers, made=(), text="Done.", **fields):
    handles = {step.memory.images.add(image, "tool"): image for image in made}
    for handle, image in handles.items():
        step.record_image(image, handle, "tool")
    ids = {handle: image.id for handle, image in handles.items()}
    step.record(ToolReturned(text, 0.25, images=ids, layers=layers, **fields))


def record_grounding(context, image, query, *boxes, kind="objects", masks=()):
    overlay = image.derive_overlay(query, lambda pixels: pixels)
    labels, scores = (query,) * len(boxes), (0.9,) * len(boxes)
    layer = EvidenceLayer(kind, image.id, query, boxes, labels=labels, scores=scores, masks=masks)
    step = record_call(context, "Visual_Grounding_Tool", query=query)
    record_result(step, layer, made=[overlay], summary=f"{len(boxes)} found")
    return overlay


def record_zoom(context, image, region, scale):
    crop = image.crop(region, scale)
    record_result(
        record_call(context, "Zoom_In_Tool"),
        EvidenceLayer("crop", image.id, "crop", (region,)),
        made=[crop],
    )
    return crop


def record_reply(context, text, role="solver", **fields):
    usage = ModelUsage(calls=1, input_tokens=1200, output_tokens=30, seconds=1.5)
    context.begin_event(ModelCalled("m", role)).record(
        ModelReplied("m", role, usage, text=text, **fields)
    )


def embedded_images(context):
    html = report.render_report(context.trajectory)
    urls = json.loads(re.search(r'id="pictures">(.*?)</script>', html)[1])
    return {
        image: PIL.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
        for image, url in urls.items()
    }


def test_boxes_land_on_a_rotated_photo_that_is_scaled_down(open_report):
    box = (300, 1500, 900, 2100)
    exif = PIL.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = io.BytesIO()
    canvas((1800, 2400), box).rotate(90, expand=True).save(stored, "JPEG", exif=exif)
    photo = decode_image(stored.getvalue(), "phone.jpg", PixelCache())
    context = record_question("Where is it?", photo)
    record_grounding(context, photo, "square", box)

    assert embedded_images(context)[photo.id].size == (1200, 1600)
    assert_first_box_outlines(RED, open_report(context), VIEWER_IMAGE)


def test_detection_in_nested_crops_maps_to_the_original(open_report):
    scene = make_image((800, 600), (500, 300, 560, 380))
    context = record_question("Where is it?", scene)
    first = record_zoom(context, scene, (400, 200, 700, 500), 2)
    second = record_zoom(
        context, record_grounding(context, first, "nothing"), (100, 120, 400, 420), 3
    )
    record_grounding(context, second, "square", (300, 240, 660, 720))
    page = open_report(context)

    assert_first_box_outlines(RED, page, VIEWER_IMAGE)
    assert_first_box_outlines(RED, page, ".step:last-child .annotated-image")
    frame = page.locator(".viewport [data-kind=crop] .box").last
    sides = [float(frame.get_attribute(name)) for name in ("x", "y", "width", "height")]
    assert sides == [450, 260, 150, 150]


@pytest.mark.parametrize("region", [None, (20, 10, 36, 22)])
def test_a_mask_covers_exactly_its_pixels(open_report, region):
    scene = make_image((40, 30))
    context = record_question("Which pixels?", scene)
    image = record_zoom(context, scene, region, 2) if region else scene
    cells = np.random.default_rng(0).random((12, 16) if region else (30, 40)) < 0.5
    cells[0, 0] = cells[:, 5:8] = True  # a first run of nothing, and one across whole columns
    array = cells.repeat(2, 0).repeat(2, 1) if region else cells
    record_grounding(
        context, image, "noise", (0, 0, *image.size), masks=(RleMask.from_array(array).runs,)
    )
    page = open_report(context)
    page.evaluate("document.querySelectorAll('.box-label').forEach(label => label.remove())")

    centres = screenshot(page.locator(VIEWER_IMAGE)).resize(scene.size, PIL.Resampling.NEAREST)
    expected = np.zeros((30, 40), bool)
    expected[(slice(10, 22), slice(20, 36)) if region else ...] = cells
    assert ((np.asarray(centres)[..., 0] < 220) == expected).all()


def test_html_is_escaped(open_report):
    def markup(place):
        return f"{place}<!--<script></script></title><b id=x>&amp;{{{{1}}}}\u2028<img src=x>"

    scene = make_image(name="<img src=x onerror=alert(1)><!--.png")
    context = record_question(markup("question"), scene)
    layer = EvidenceLayer(
        "text", scene.id, "<b id=x>", ((1, 1, 50, 20),), labels=(markup("piece"),)
    )
    record_result(
        record_call(context, "OCR_Tool"), layer, text=markup("read"), data={"text": markup("ocr")}
    )
    step = record_call(context, "Python_Coding_Agent_Tool", objective=markup("objective"))
    step.record(CodeExecuted(markup("code"), markup("output"), 0.1, error=markup("error")))
    step.degrade("fallback", markup("note"))
    record_result(step, summary=markup("summary"))
    record_reply(context, markup("reply"), reasoning=markup("reasoning"))
    context.record(QuestionAnswered("answered", markup("answer"), 1.0))
    page = open_report(context)

    text = page.locator("main").text_content()
    places = "question piece read ocr objective code output error note summary reply reasoning"
    for place in [*places.split(), "answer"]:
        assert markup(place) in text
    assert page.locator(".caption bdi").inner_text() == scene.name
    assert page.title().startswith("question<!--<script></script></title>")
    assert page.locator("#x, img[src=x]").count() == 0

    without_script = open_report(context, java_script_enabled=False)
    assert markup("answer") in without_script.locator("noscript").text_content()
    assert without_script.locator("#x, img").count() == 0


def two_groundings_context():
    scene = make_image()
    context = record_question("What is there?", scene)
    record_grounding(context, scene, "cups", (40, 60, 120, 160))
    record_grounding(context, scene, "spoon", (240, 60, 320, 160), kind="guess")
    return context


def test_a_layer_switches_off_and_on_by_keyboard(open_report):
    page = open_report(two_groundings_context())
    cups, spoon = page.locator(".viewport .layer").all()
    switch = page.get_by_role("checkbox", name="cups")

    switch.press("Space")
    assert (cups.is_visible(), spoon.is_visible()) == (False, True)
    page.keyboard.press("Space")
    assert cups.is_visible()
    dashes = "box => getComputedStyle(box).strokeDasharray"
    assert cups.locator(".box").evaluate(dashes) == "none"
    assert spoon.locator(".box").evaluate(dashes) != "none"


def test_hover_or_focus_highlights_a_steps_evidence(open_report):
    page = open_report(two_groundings_context())

    def bright():
        shot = screenshot(page.locator(VIEWER_IMAGE))
        return [shot.getpixel((shot.width * x, shot.height * 0.4))[0] > 240 for x in (0.2, 0.7)]

    page.get_by_role("heading", name="Find “cups”").hover()
    assert bright() == [True, False]
    page.mouse.move(0, 0)
    assert bright() == [True, True]
    page.locator(".step button").last.focus()
    assert bright() == [False, True]


def test_step_image_opens_and_closes_in_the_viewer(open_report):
    page = open_report(two_groundings_context())
    page.locator(".thumbnail").first.press("Enter")
    assert page.locator("dialog .annotated-image").bounding_box()["width"] > 900
    assert page.locator("dialog .box-label").all_inner_texts() == ["1 · cups"]
    page.keyboard.press("Escape")
    page.locator("dialog").wait_for(state="detached")


def make_document(total, rendered):
    def page(number):
        def render():
            rendered.add(number)
            return canvas((170, 220))

        name, origin = f"long.pdf, page {number}", ImageOrigin("page", page=number)
        return Image(
            f"page{number}", 170, 220, name, render=render, cache=PixelCache(), origin=origin
        )

    return [page(number) for number in range(1, total + 1)]


def test_pages_of_several_files_have_distinct_numbers(open_report):
    first, second = make_document(2, set())
    pages = first, second, replace(first, id="other", name="other.pdf, page 1")
    page = open_report(record_question("Which?", *pages))
    assert page.locator(".thumbnail-strip button").all_inner_texts() == ["1", "2", "3"]


def test_only_the_first_and_referenced_pages_are_rendered(open_report):
    rendered = set()
    pages = make_document(300, rendered)
    context = record_question("Who signed?", *pages)
    record_grounding(context, pages[149], "signature", (10, 10, 90, 40))
    record_grounding(
        context, record_zoom(context, pages[199], (0, 0, 80, 80), 1), "stamp", (5, 5, 40, 40)
    )
    record_result(record_call(context, "OCR_Tool", image_id="input_image_250"))
    page = open_report(context)

    assert rendered == {1, 2, 3, 4, 150, 200, 250}
    assert page.locator(".thumbnail-strip button").count() == 7
    assert "293 other pages not shown" in page.locator(".thumbnail-strip").inner_text()
    caption = page.locator(".caption bdi")
    assert caption.inner_text() == "long.pdf, page 150"
    page.get_by_role("heading", name="Find “stamp”").hover()
    assert caption.inner_text() == "long.pdf, page 200"
    page.get_by_role("button", name="long.pdf, page 2", exact=True).click()
    assert caption.inner_text() == "long.pdf, page 2"
    assert page.locator(".viewport .layer").count() == 0


def test_overlays_and_photo_metadata_are_not_embedded():
    exif = PIL.Exif()
    exif[ExifTags.Base.Artist] = "Somebody"
    stored = io.BytesIO()
    canvas((400, 300)).save(stored, "JPEG", exif=exif)
    photo = decode_image(stored.getvalue(), "a.jpg", PixelCache())
    context = record_question("What is it?", photo)
    record_grounding(context, photo, "cups", (1, 1, 9, 9))

    pictures = embedded_images(context)
    assert list(pictures) == [photo.id]
    assert not pictures[photo.id].getexif()


def test_parent_of_an_input_crop_is_not_embedded(open_report):
    part = make_image((800, 600), (450, 250, 550, 350)).crop((400, 200, 700, 500))
    context = record_question("What is it?", part)
    record_grounding(context, part, "square", (50, 50, 150, 150))

    assert list(embedded_images(context)) == [part.id]
    assert_first_box_outlines(RED, open_report(context), VIEWER_IMAGE)


def test_failed_image_does_not_break_the_report(open_report, caplog):
    broken = Image("broken", 400, 300, "torn.pdf", render=lambda: 1 / 0, cache=PixelCache())
    context = record_question("What is it?", broken)
    record_grounding(context, broken, "cups", (40, 60, 120, 160))
    context.record(QuestionAnswered("answered", "A cup", 1.0))
    page = open_report(context)

    assert "torn.pdf" in caplog.text
    assert "could not be shown" in page.locator(".viewport").inner_text()
    assert page.locator(".viewport .box").is_visible()
    assert page.locator(".headline").inner_text() == "A cup"


def test_interleaved_calls_keep_their_own_events(open_report):
    context = record_question("How large?", make_image())
    record_reply(context, "<thinking>Measure it.</thinking>", calls=(ToolCall("a", "x", {}),) * 2)
    coding = record_call(context, "Python_Coding_Agent_Tool", objective="area")
    outside = record_call(context, "weigh_parcel", unit="kg", limits={"most": [1, 2]})
    record_reply(coding, "print(aera)", role="coder")
    coding.record(CodeExecuted("print(aera)", "", 0.1, error="NameError: aera"))
    outside.note("retry", "The scales were busy.")
    record_result(outside, text="It weighs 3 kg.")
    coding.record(CodeExecuted("print(area)", "42\n", 0.1))
    record_result(
        coding, made=[make_image((200, 100), name="figure.png")], text="stdout: 42", summary="Ran"
    )
    record_reply(context, "<thinking>So.</thinking><answer>42</answer>")
    context.record(QuestionAnswered("answered", "42", 5.0, strategy="tools"))
    page = open_report(context)

    assert page.locator(".step h3").all_inner_texts() == [
        *("The model asks for 2 tools", "Compute with code", "Weigh parcel", "The model replies")
    ]
    first, code, weigh, last = (step.inner_text() for step in page.locator(".step").all())
    assert "Measure it." not in first
    for shown in ("Attempt 1 failed: NameError: aera", "Repaired code", "print(area)", "42"):
        assert shown in code
    assert "stdout: 42" not in code
    for shown in ("weigh_parcel", "It weighs 3 kg.", '{"most": [1, 2]}', "The scales were busy."):
        assert shown in weigh
    assert "<answer>" not in last
    assert page.locator(".figures img").evaluate("img => img.naturalWidth") == 200
    page.get_by_text("Reasoning").first.click()
    assert page.get_by_text("Measure it.").is_visible()
    rows = [row.split() for row in page.locator(".usage tbody tr").all_inner_texts()]
    assert rows == [
        ["Solver", "m", "2", "2,400", "60", "3.0", "s"],
        ["Coder", "m", "1", "1,200", "30", "1.5", "s"],
    ]


def test_a_killed_run_shows_what_did_not_finish(open_report):
    context = two_groundings_context()
    record_call(context, "OCR_Tool")
    context.begin_event(ModelCalled("m", "solver"))
    page = open_report(context)

    assert page.locator(".status").inner_text() == "Interrupted"
    assert page.locator(".time").all_inner_texts() == ["250 ms"] * 2 + ["Did not finish"] * 2


def test_a_failed_run_gives_the_causes(open_report):
    context = record_question("What is 2 + 2?")
    step = context.begin_event(
        ToolCalled(ToolCall("c", "Zoom_In_Tool", {}, raw="{coords: [1", problem="not JSON"))
    )
    record_result(step, error=ToolFailure("invalid_arguments", "the arguments are not valid JSON"))
    for _ in range(2):
        context.degrade("outage", "Search is down.")
    record_reply(context, "", error="HTTP 503")
    context.record(
        QuestionAnswered("unavailable", "", 2.0, strategy="tools", error="nothing is listening")
    )
    page = open_report(context)

    assert page.locator(".status").inner_text() == "A service was unavailable"
    assert page.locator(".error-message").all_inner_texts() == [
        *("nothing is listening", "the arguments are not valid JSON", "HTTP 503")
    ]
    assert page.locator(".warnings li").all_inner_texts() == ["Search is down."]
    assert page.get_by_text("{coords: [1").is_visible()
    assert page.locator(".viewer").count() == 0


@pytest.mark.parametrize(
    "value", [{"serial": 2**63 - 1, "cans": [{"brand": "x" * 60}], "none": []}, 0, False]
)
def test_a_typed_answer_is_shown_exactly_and_once(open_report, value):
    context = record_question("Count")
    context.record(QuestionAnswered("answered", json.dumps(value), 1.0, value=value))
    shown = open_report(context).locator(".answer :is(.value, .prose)").all_inner_texts()
    assert [json.loads(text) for text in shown] == [value]


def test_follow_ups_members_and_notes_before_the_question(open_report):
    scene = make_image()
    context = Context()
    context.note("tools", "Depth is off.")
    record_grounding(
        record_question("First?", scene, context=context), scene, "cups", (1, 1, 50, 50)
    )
    context.record(QuestionAnswered("answered", "One", 1.0))
    member = record_question("Second?", context=context).child("critic")
    record_grounding(record_question("Check it.", context=member), scene, "spoons", (1, 1, 50, 50))
    member.record(QuestionAnswered("answered", "Three", 1.0))
    context.record(QuestionAnswered("limit", "Two", 1.0))
    page = open_report(context)

    assert page.locator("h1").all_inner_texts() == ["First?", "Second?"]
    assert page.locator(".headline").all_inner_texts() == ["One", "Two"]
    assert page.locator(".viewport .box-label").all_inner_texts() == ["1 · cups", "1 · spoons"]
    assert page.locator(".member").all_inner_texts() == ["critic", "critic"]
    assert page.get_by_text("Depth is off.").is_visible()


def test_overlapping_downloads_count_once(open_report):
    context = record_question("Hello?")
    step = context.begin_event(ModelCalled("m", "solver"))
    for task, finished in [("a", False), ("b", False), ("a", True), ("b", True)] * 2:
        step.record(ProgressUpdated(task, finished=finished))
    timed = Trajectory(replace(event, time=event.id) for event in context.trajectory)
    page = open_report(Context(trajectory=timed))

    assert page.locator(".step").count() == 1
    assert "Includes 6.0 s of downloading" in page.locator(".step").inner_text()


def test_a_live_page_keeps_the_readers_state_as_events_arrive(open_report):
    context = two_groundings_context()
    record_result(record_call(context, "OCR_Tool"))
    context.record(NoteRecorded("later", "becomes an event of an unknown type"))
    context.record(QuestionAnswered("answered", "Cups", 1.0))
    page = open_report(context)
    page.evaluate("""() => {
        const read = (id) => JSON.parse(document.getElementById(id).textContent);
        const [{events}, pictures] = [read("trajectory"), read("pictures")];
        events.at(-2).body = {type: "invented"};
        const imageUrl = (id) => pictures[id];
        const view = ovlReport.mount(document.querySelector("main"), {imageUrl});
        window.feed = (end) => view.update(events.slice(0, end), {live: true});
        for (let end = 0; end <= 6; end++) feed(end);
    }""")
    assert page.locator(".status").inner_text() == "Working"
    assert page.locator(".time").all_inner_texts() == ["250 ms", "Running…"]
    page.get_by_role("checkbox", name="cups").uncheck()
    page.get_by_text("Tool output").click()

    page.evaluate("feed()")
    assert page.locator(".headline").inner_text() == "Cups"
    assert page.locator(".step").count() == 3
    assert [layer.is_visible() for layer in page.locator(".viewport .layer").all()] == [False, True]
    assert page.locator("details[open] > summary:focus").count() == 1


def test_long_words_do_not_widen_a_narrow_page(open_report):
    word = "w" * 300
    scene = make_image((3000, 200), name=word)
    context = record_question(word, scene, *make_document(11, set()))
    record_grounding(context, scene, word, (2900, 0, 3000, 200))
    step = record_call(context, word, **{word: word})
    step.record(CodeExecuted(word, word, 0.1))
    record_result(step, made=[make_image((2000, 100))], summary=word)
    context.record(QuestionAnswered("answered", word, 1.0, strategy=word, value=[word]))
    page = open_report(context, viewport={"width": 320, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_an_empty_trajectory_is_a_page(open_report):
    assert open_report(Context()).locator("main").inner_text() == "Nothing was recorded."


def test_zooming_keeps_the_point_under_the_pointer_and_the_box_on_its_pixels(open_report):
    scene = make_image((800, 600), (500, 300, 560, 380))
    context = record_question("Where is it?", scene)
    record_grounding(context, scene, "square", (500, 300, 560, 380))
    page = open_report(context)
    box = page.locator(".viewport .box")

    def middle():
        place = box.bounding_box()
        return place["x"] + place["width"] / 2, place["y"] + place["height"] / 2

    (x, y), width = middle(), box.bounding_box()["width"]
    page.mouse.dblclick(x, y)
    assert middle() == pytest.approx((x, y), abs=3)
    assert box.bounding_box()["width"] == pytest.approx(2.5 * width, abs=4)
    page.mouse.down()
    page.mouse.move(x - 60, y + 40)
    page.mouse.up()
    assert middle() == pytest.approx((x - 60, y + 40), abs=3)
    assert_first_box_outlines(RED, page, ".viewport")
    page.locator(".viewport").press("0")
    assert middle() == pytest.approx((x, y), abs=1)


def test_video_shows_a_filmstrip_and_collapses_per_frame_searches(open_report):
    frames = [
        replace(
            make_image((160, 90), (at, 10, at + 9, 30)),
            origin=ImageOrigin("frame", seconds=at * 2.5),
        )
        for at in range(29)
    ]
    context = record_question("How many pass?", *frames)
    for frame in frames[:5]:
        record_grounding(context, frame, "cars", (1, 1, 9, 9))
    page = open_report(context)

    times = page.locator(".filmstrip button").all_inner_texts()
    assert times[:6] == ["0.0 s", "2.5 s", "5.0 s", "7.5 s", "10.0 s", "20.0 s"]
    assert times[-1] == "1:10"
    page.locator(".filmstrip button").first.press("ArrowRight")
    assert page.locator(".filmstrip :focus[aria-pressed=true]").inner_text() == "2.5 s"
    assert page.locator("h3:visible").count() == 1
    page.get_by_text("4 more like it, steps 2 to 5").click()
    assert page.locator("h3:visible").count() == 5


def test_requested_frame_is_placed_at_its_timestamp(open_report):
    def frame(video, at, shade):
        drawn = make_image((160, 90), (shade, 10, shade + 9, 30))
        return replace(drawn, name=f"{video} at {at} s", origin=ImageOrigin("frame", seconds=at))

    sampled = [frame(video, at, at + len(video)) for video in ("a", "bc") for at in (0, 4)]
    context = record_question("How many?", *sampled)
    record_grounding(context, frame("a", 3, 50), "cars", (1, 1, 9, 9))
    times = open_report(context).locator(".filmstrip button").all_inner_texts()
    assert times == ["0.0 s", "3.0 s", "4.0 s", "0.0 s", "4.0 s"]


def test_identical_detections_of_two_members_are_drawn_once(open_report):
    scene = make_image()
    context = record_question("How many?", scene)
    for name in "ab":
        record_grounding(context.child(name), scene, "cups", (40, 60, 120, 160))
    page = open_report(context)

    assert page.locator(".viewport .box-label").all_inner_texts() == ["1 · cups"]
    page.locator(".step h3").last.hover()
    assert page.locator(".viewport .highlighted").count() == 1


def test_an_object_that_is_found_and_then_outlined_shows_one_label(open_report):
    scene = make_image()
    context = record_question("How large?", scene)
    record_grounding(context, scene, "cups", (40, 60, 120, 160))
    mask = RleMask.from_array(np.ones((300, 400), bool)).runs
    record_grounding(context, scene, "cups", (42, 61, 120, 158), masks=(mask,))
    record_grounding(context, scene, "cups", (240, 60, 320, 160))
    page = open_report(context)

    found, outlined, other = (
        label.bounding_box() for label in page.locator(".viewport .box-label").all()
    )
    assert found == outlined != other
    assert page.get_by_role("checkbox", name="cups outline").count() == 1
    assert page.locator(".arguments").count() == 0  # the step's title has the query


def test_results_and_pages_link_to_their_sources_if_those_are_on_the_web(open_report):
    context = record_question("Who built it?")
    hit = SearchHit("<b id=x>Eiffel</b>", "https://example.org/tower?a=1", ("Built in 1889.",))
    text = "\n\n".join(format_entries([SearchEntry(hit), SearchEntry(SearchHit("No address", ""))]))
    record_result(record_call(context, "Text_Search_Tool", query="tower"), data={"text": text})
    pages = [{"url": "javascript:alert(1)", "summary": "<img src=x>", "error": "not a web page"}]
    record_result(record_call(context, "Webpage_Visit_Tool"), data={"pages": pages})
    page = open_report(context)

    (link,) = page.locator(".sources a").all()
    assert (link.inner_text(), link.get_attribute("href")) == (hit.title, hit.url)
    first, second, third = page.locator(".sources li").all_inner_texts()
    assert "example.org" in first
    assert "Built in 1889." in first
    assert second == "No address"
    assert third.split("\n\n") == ["javascript:alert(1)", "<img src=x>", "not a web page"]


def test_a_cell_is_shown_once_with_its_own_calls_under_it(open_report):
    context = record_question("How far?")
    record_reply(context, "**Code**: print(far)")
    cell = record_call(context, "Run_Cell", purpose="Measure")
    record_result(record_call(cell, "SAM3.segment_by_text"))
    cell.record(CodeExecuted("print(far)", "2.5", 0.1))
    record_result(cell)
    page = open_report(context)

    titles = ["The model writes a cell", "Measure", "SAM3.segment_by_text"]
    assert page.locator(".step h3").all_inner_texts() == titles
    assert page.locator(".nested h3").all_inner_texts() == titles[2:]
    assert page.locator(".steps").inner_text().count("print(far)") == 1


def test_a_download_shows_its_progress(open_report):
    context = record_question("Hello?")
    context.record(ProgressUpdated("Downloading m", 50 * 2**20, 200 * 2**20))
    page = open_report(context)
    page.evaluate("""() => ovlReport.mount(document.querySelector("main"), {}).update(
        JSON.parse(document.getElementById("trajectory").textContent).events, {live: true})""")

    bar = page.get_by_role("progressbar", name="Downloading m")
    assert bar.get_attribute("aria-valuenow") == "25"
    assert "25% of 200 MB" in page.locator(".answer").inner_text()


def test_the_report_opens_on_the_cited_page_with_its_line_marked(open_report):
    pages = [
        replace(
            make_image((400, 300 + number), (40, 100, 240, 130), name=f"lease.pdf, page {number}"),
            origin=ImageOrigin("page", page=number),
            container="lease.pdf",
        )
        for number in range(1, 21)
    ]
    context = record_question("How much is the deposit?", *pages)
    sources = (
        Source.in_image(pages[16], (40, 100, 240, 130), "Deposit: <b>2,450</b>"),
        Source.in_image(pages[8]),
    )
    context.record(QuestionAnswered("answered", "2,450", 1.0, basis="quoted", sources=sources))
    page = open_report(context)
    assert page.locator(".status").inner_text() == "Quoted"
    assert page.locator(".citations q").inner_text() == "Deposit: <b>2,450</b>"
    assert "page 17" in page.locator(".caption").inner_text()
    assert page.locator('.viewport [data-kind="source"] .box').count() == 1
    page.get_by_role("list", name="Sources").get_by_role("button", name="page 9").click()
    assert "page 9" in page.locator(".caption").inner_text()
    assert page.locator(".viewport img").count() == 1
