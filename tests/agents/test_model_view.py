"""What a capable model is given, what it can correct, and how its answer is checked."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
from PIL import Image

from openvlharness.base.errors import UnavailableError
from openvlharness.optimizers.prompting import proposed_prompt
from tests.support.code_agent import needs_confinement
from tests.support.documents import write_pdf as write_text_pdf
from tests.support.images import SquareFinder, draw_squares
from tests.support.pdf_syntax import show, write_pdf
from tests.support.providers import ScriptedReply, call_reply, request_images, text_of, zoom_reply

SCENE = draw_squares((1000, 500), red=[(100, 100, 200, 200), (600, 100, 700, 200)])
FIND = call_reply("Visual_Grounding_Tool", query="red square")


def tool_names(body):
    return [tool["function"]["name"] for tool in body.get("tools", ())]


@pytest.fixture
def grounded(agent_for):
    def build(server, tools=("grounding",), detector=None, **options):
        backends = {"grounding": detector or SquareFinder()}
        return agent_for(server, tools=tools, backends=backends, **options)

    return build


def test_a_large_photo_goes_as_an_overview_and_is_cropped_at_full_size(provider, agent_for):
    server = provider(zoom_reply(0, 0, 100, 100, padding=0), "<answer>7</answer>")
    agent_for(server).ask(Image.new("RGB", (6000, 4000), "red"), "What is on the tag?")
    overview, crop = request_images(server.requests[1])
    assert (overview.size, crop.size) == ((1200, 800), (600, 400))
    assert "crop [0, 0, 100, 100] of input_image_1" in text_of(server.requests[1])


def test_history_outlives_resolution_and_the_prefix_is_stable(provider, agent_for):
    steps = [
        ScriptedReply(
            f"Note {n}.", calls=zoom_reply(0, 0, 300, 200 + n, image_id=f"input_image_{n}").calls
        )
        for n in range(1, 5)
    ]
    server = provider(*steps, "<answer>7</answer>")
    pages = [Image.new("RGB", (1655, 2338), (n, 0, 0)) for n in range(8)]
    config = {"agent": {"max_context_length": 32768, "overview_pixels": None}}
    agent_for(server, config).ask(pages, "Which?")
    before, last = (body["messages"] for body in server.requests[-2:])
    assert last[: len(before)] == before
    assert all(f"Note {n}." in text_of(server.requests[-1]) for n in range(1, 5))


def test_a_long_document_goes_as_its_outline_and_best_pages(provider, agent_for):
    pages = [show(20, 150, f"Chapter on topic{chr(97 + n)}") for n in range(20)]
    pages[12] += show(20, 100, "The deposit is 2,450 euros.")
    server = provider(call_reply("Page_View_Tool", pages="3-4"), "<answer>€2,450</answer>")
    answer = agent_for(server, tools=["ocr"]).ask(write_pdf(*pages), "How much is the deposit?")
    first, second = server.requests
    assert [len(request_images(body)) for body in (first, second)] == [2, 4]
    assert "20: Chapter on topict" in text_of(first)
    assert "The deposit is 2,450 euros." in text_of(first)
    assert (answer.basis, answer.sources[0].page) == ("quoted", 13)


def test_an_unchecked_answer_names_the_pages_that_were_viewed_first(provider, agent_for):
    server = provider(call_reply("Page_View_Tool", pages="3-4"), "<answer>Blue</answer>")
    answer = agent_for(server, tools=["ocr"]).ask(report_pages(), "What colour are the costs?")
    assert (answer.basis, [source.page for source in answer.sources[:3]]) == (
        "unchecked",
        [3, 4, 7],
    )


def report_pages():
    """Twelve pages, whose printed numbers start on the third, after a version number."""
    pages = [show(20, 150, f"Notes on topic{chr(97 + n)}") for n in range(12)]
    for n in range(2, 12):
        pages[n] = show(20, 180, f"Version 1.3 {n - 1}") + pages[n]
    for n in (1, 4, 5, 7, 8, 9, 11):
        pages[n] += show(20, 120, f"See exhibit P-{n + 40} for this.")
    pages[6] += show(20, 90, "Table 2 shows the costs.") + show(20, 60, "Appendix B: Costs")
    return write_pdf(*pages)


def test_the_outline_has_numbered_headings_and_a_printed_page_number_is_followed(
    provider, agent_for
):
    server = provider("<answer>Costs</answer>")
    agent_for(server, tools=["ocr"]).ask(report_pages(), "What is on page 5?")
    sent = text_of(server.requests[0])
    assert "\n7: Appendix B: Costs\n8: Notes on topich" in sent
    assert re.findall(r"page (\d+) \(input_image", sent)[:2] in (["5", "7"], ["7", "5"])


@pytest.mark.parametrize(("line", "marks"), [(0, (0, 1)), (20, (1, 1)), (39, (1, 0))])
def test_a_passage_is_marked_where_its_page_goes_on(provider, agent_for, tmp_path, line, marks):
    lines = [f"Item {n} of the list is here, as are the others." for n in range(40)]
    lines[line] = "The walrus sleeps."
    file = write_text_pdf(tmp_path / "list.pdf", [" ".join(lines), "Nothing else."])
    server = provider(call_reply("Document_Search_Tool", query="walrus"), "<answer>Yes</answer>")
    agent_for(server, tools=["ocr"]).ask(file, "Does it sleep?")
    (result,) = (m["content"] for m in server.requests[-1]["messages"] if m["role"] == "tool")
    (passage,) = re.findall(r"\(input_image_1\):\n(.*?)(?:\n\n|\Z)", result, re.DOTALL)
    assert "walrus" in passage
    assert (passage.startswith("… "), passage.endswith(" …")) == marks


@needs_confinement
def test_a_search_lists_every_page_with_its_words_and_code_gets_all_the_text(provider, agent_for):
    search = call_reply("Document_Search_Tool", query="exhibits")
    compute = call_reply("Python_Coding_Agent_Tool", objective="Count the exhibits.")
    script = "print('found', sum(page['text'].count('P-') for page in document_text['pages']))"
    server = provider(search, compute, f"```python\n{script}\n```", "<answer>7</answer>")
    agent_for(server, tools=["ocr", "coding"]).ask(report_pages(), "How many are cited?")
    sent = text_of(server.requests[-1])
    assert re.search(r"All of the words are on 7 pages: [^:]+ 2, 5, 6, 8, 9, 10, 12\.", sent)
    assert "found 7" in sent
    assert "document_text_2" not in sent


@pytest.mark.parametrize("name", ["Fernhill", "NATO"])
def test_a_search_says_that_a_name_is_on_no_page(provider, agent_for, name):
    server = provider("<answer>None</answer>")
    agent_for(server, tools=["ocr"]).ask(report_pages(), f"What are the costs of {name}?")
    assert f"No page has the word '{name}'." in text_of(server.requests[0])


def test_tools_for_scenes_are_not_offered_for_a_pdf(provider, agent_for):
    server = provider("<answer>7</answer>")
    unused = SimpleNamespace(estimate=pytest.fail, locate=pytest.fail)
    backends = {"depth": unused, "camera_pose": unused}
    agent = agent_for(server, tools=["zoom", *backends], backends=backends)
    agent.ask(write_pdf(show(20, 150, "One"), show(20, 150, "Two")), "Which?")
    agent.ask([SCENE, SCENE.rotate(180)], "Which?")
    assert [len(tool_names(body)) for body in server.requests] == [1, 3]


@pytest.mark.parametrize("options", [{}, {"topology": "sequential", "team_size": 2}])
@pytest.mark.parametrize(
    ("reply", "basis"),
    [("2", "measured"), ("two", "measured"), ("3", "unchecked"), ("more than 2", "unchecked")],
)
def test_a_models_count_is_measured_only_if_its_search_says_the_same(
    provider, grounded, options, reply, basis
):
    def step(body):
        has_searched = any(message["role"] == "tool" for message in body["messages"])
        return (
            f"<answer>{reply}</answer>"
            if has_searched
            else call_reply("Visual_Grounding_Tool", query="square")
        )

    class Squares(SquareFinder):
        async def detect(self, image, phrase, context):
            return replace(await super().detect(image, "red square", context), query=phrase)

    answer = grounded(provider(step), detector=Squares(), **options).ask(
        SCENE, "How many squares are there?"
    )
    assert (answer.text, answer.basis) == (reply, basis)


def test_checked_only_withholds_an_unchecked_answer(provider, agent_for):
    answer = agent_for(provider("<answer>7</answer>"), checked_only=True).ask(SCENE, "How old?")
    assert (answer.status, answer.text) == ("no_answer", "")


@needs_confinement
def test_edited_boxes_are_what_code_and_the_answer_get(provider, grounded):
    edit = call_reply("Box_Editing_Tool", query="red square", drop=[1], add=[[800, 0, 900, 200]])
    compute = call_reply("Python_Coding_Agent_Tool", objective="List the left edges.")
    script = "```python\nprint(segment_red_square['pred_boxes'][:, 0].tolist())\n```"
    server = provider(FIND, edit, compute, script, "<answer>2</answer>")
    answer = grounded(server, ["grounding", "coding"]).ask(SCENE, "How many red squares are there?")
    (found,) = answer.detections
    assert found.boxes.tolist() == [[600, 100, 700, 200], [800, 0, 900, 100]]
    assert "[600.0, 800.0]" in text_of(server.requests[-1])
    assert "numbered anew" in text_of(server.requests[-1])
    assert answer.basis == "unchecked"


def test_editing_a_box_that_is_not_there_is_explained(provider, grounded):
    server = provider(FIND, call_reply("Box_Editing_Tool", query="red square", keep=[3]), "2")
    assert len(grounded(server).ask(SCENE, "How many?").detections[0]) == 2
    assert "its boxes are 1 to 2" in text_of(server.requests[-1])


@needs_confinement
@pytest.mark.parametrize(
    ("order", "box"), [("xyxy", [600, 200, 700, 400]), ("yxyx", [200, 600, 400, 700])]
)
def test_code_reads_boxes_as_the_model_wrote_them(provider, agent_for, order, box):
    script = f"```python\nb = to_pixels({box})\nprint(b, from_pixels(b))\n```"
    server = provider(call_reply("Python_Coding_Agent_Tool", objective="Where?"), script, "7")
    agent_for(server, entry={"profile": {"box_format": order}}, tools=["coding"]).ask(
        SCENE, "Where?"
    )
    assert "to_pixels" in text_of(server.requests[1])
    assert f"[600, 100, 700, 200] {box}" in text_of(server.requests[2])


def test_a_tool_that_cannot_run_leaves_the_list(provider, grounded):
    class NoWeights:
        async def detect(self, image, phrase, context):
            raise UnavailableError("its weights cannot be downloaded; set HF_TOKEN")

    server = provider(FIND, "<answer>2</answer>")
    grounded(server, ["grounding", "zoom"], NoWeights()).ask(SCENE, "How many?")
    assert ["Visual_Grounding_Tool" in tool_names(body) for body in server.requests] == [
        True,
        False,
    ]
    assert "HF_TOKEN" not in text_of(server.requests[1])


def test_the_prompt_speaks_only_of_the_tools_that_are_on(provider, agent_for):
    server = provider("<answer>2</answer>")
    agent_for(server, tools=["zoom"]).ask(SCENE, "How many?")
    system = server.requests[0]["messages"][0]["content"]
    assert [word in system for word in ("Zoom in", "overlay", "text tool")] == [True, False, False]


@pytest.mark.parametrize("topology", ["sequential", "centralized"])
def test_a_member_that_reports_is_not_told_to_give_only_the_answer(provider, agent_for, topology):
    def reply(body):
        if (jobs := [n for n in tool_names(body) if "reader" in n]) and "## From" not in text_of(
            body
        ):
            return call_reply(jobs[0], instructions="Read it.")
        return "Three. <answer>3</answer>\nTERMINATE" if "<answer>" in text_of(body) else "Three."

    server = provider(reply)
    answer = agent_for(server, topology=topology).ask(SCENE, "How many?")
    systems = [body["messages"][0]["content"] for body in server.requests]
    reporters = [system for system in systems if "state your findings in full" in system]
    assert reporters
    assert not any("<answer>" in system for system in reporters)
    assert not any("run together" in system for system in systems)
    assert (answer.text, answer.degradations) == ("3", [])


@pytest.mark.parametrize(
    ("reply", "prompt"),
    [
        (
            'It called:\n```\nzoom("42")\n```\nNew instructions:\n```\nCount twice.\n```',
            "Count twice.",
        ),
        ("```\nUse:\n```python\nx\n```\nDone.\n```", "Use:\n```python\nx\n```\nDone."),
        ("```json\n{}\n```\n````\nUse:\n```\nx\n```\n````", "Use:\n```\nx\n```"),
    ],
)
def test_only_the_proposed_prompt_is_taken_from_a_reflection(reply, prompt):
    assert proposed_prompt(reply) == prompt
