from pathlib import Path

import pytest
import yaml

from openvlharness import Context, Transcript
from openvlharness.agents.guided.query import Query
from openvlharness.agents.guided.routing import (
    ROUTES,
    EmbeddingRouter,
    parse_route_choices,
)
from openvlharness.backends.embedding import MiniLmEmbedder
from openvlharness.trajectory.events import (
    NoteRecorded,
    QuestionAnswered,
    ToolCalled,
    events_of_type,
)
from tests.support.http import Http
from tests.support.images import SquareFinder, draw_squares, pdf_bytes
from tests.support.providers import request_images, text_of

QUESTIONS = yaml.safe_load(Path(__file__).with_name("routing.yaml").read_text())
PHOTO = draw_squares(red=[(600, 100, 700, 200), (800, 100, 850, 150)], green=[(100, 300, 200, 400)])
ANSWER = "<answer>x</answer>"
TINY = {"calls_tools": False, "routing": "embeddings", "evidence_with_image": False, "brief": True}


class WidthReader:
    """Reads from each page a text that depends on its width."""

    def __init__(self, **texts):
        self.texts = texts

    async def read(self, image, context):
        return Transcript(image, self.texts.get(f"w{round(image.width, -2)}", ""))


@pytest.fixture
def ask(provider, agent_for):
    def guided(question, *script, media=(PHOTO,), profile=None, texts=None, **server_settings):
        server = provider(*script, ANSWER, **server_settings)
        agent = agent_for(
            server,
            {"capabilities": {"tools": {"grounding": {"tiling": "never"}}}},
            entry={"profile": {"calls_tools": False} if profile is None else profile},
            tools=["grounding", "ocr", "zoom"],
            backends={"grounding": SquareFinder(), "ocr": WidthReader(**(texts or {}))},
        )
        answer = agent.ask(*media, question)
        assert answer.text == "x"
        return answer, server.requests[-1]

    return guided


def call_arguments(answer):
    return [
        tuple(event.call.arguments.values()) for event in events_of_type(answer.events, ToolCalled)
    ]


@pytest.mark.weights
def test_real_embeddings_route_unseen_questions(runtime):
    router, wrong = EmbeddingRouter(MiniLmEmbedder(runtime.weights)), []
    routes = [route for route in ROUTES if route.name not in ("search", "identify")]
    for name, questions in QUESTIONS.items():
        expected = "none" if name in ("count", "exists", "locate") else name  # plans answer those
        for question in questions:
            choice = runtime.run(router.choose(Query.parse(question), routes, Context()))
            if (choice.route.name if choice else "none") != expected:
                wrong.append(question)
    assert len(wrong) <= 0.05 * sum(map(len, QUESTIONS.values())), wrong


@pytest.mark.weights
@pytest.mark.parametrize(
    "question",
    ["How many coins are there?", "Is there a coin?", "What does the sign say?", "Is it raining?"],
)
def test_without_evidence_the_model_sees_only_image_and_question(ask, question):
    answer, request = ask(question, profile=TINY)
    assert [part.get("text") for part in request["messages"][0]["content"]][:2] == [None, question]
    assert "no_evidence" in [note.kind for note in events_of_type(answer.events, NoteRecorded)]


@pytest.mark.weights
def test_pages_are_chosen_by_name_or_by_their_words(provider, agent_for):
    document = pdf_bytes([draw_squares((width, 100)) for width in (100, 200, 300)])
    reader = WidthReader(w100="Welcome", w200="The password is tarn", w300="Goodbye")
    server = provider(ANSWER)
    agent = agent_for(server, entry={"profile": TINY}, tools=["ocr"], backends={"ocr": reader})
    assert call_arguments(agent.ask(document, "What is written on page 3?")) == [("input_image_3",)]
    assert "tarn" in agent.ask(document, "What is the password?").text


def test_a_capable_model_names_the_tools_and_sees_image_and_evidence(ask):
    answer, request = ask("Any odd ones?", "count: red squares\ninspect: green square")
    assert [arguments[0] for arguments in call_arguments(answer)] == [
        "squares",
        "green square",
        "input_image_1",
    ]
    assert (answer.usage["router"].calls, len(request_images(request)), "tools" in request) == (
        1,
        2,
        False,
    )
    assert "The number of red squares in the image is 2." in text_of(request)


def test_each_image_is_counted(ask):
    media = PHOTO, draw_squares(red=[(0, 0, 50, 50)])
    _, request = ask("Which has more?", "count: red squares", media=media)
    assert "in image 2 is 1. The number in all is 3." in text_of(request)


@pytest.mark.parametrize(
    ("reply", "chosen"),
    [
        ("1. **Count**: red mugs.", [("count", ("red mugs",))]),
        ("- locate: cup; spoon\n- `read`", [("locate", ("cup", "spoon")), ("read", ())]),
        ("Sure!\nexists: t-shirt - whether there is one", [("exists", ("t-shirt",))]),
        ("none", []),
        ("count:", []),
        ("I would read it.", []),
    ],
)
def test_a_models_choices_are_read_leniently(reply, chosen):
    assert [
        (choice.route.name, choice.phrases) for choice in parse_route_choices(reply, ROUTES)
    ] == chosen


def test_a_server_that_refuses_tools_gets_guided_and_that_is_announced(provider, agent_for):
    server = provider("none", ANSWER, "none", ANSWER, takes_tools=False, may_refuse=True)
    agent = agent_for(server, tools=["ocr"], backends={"ocr": WidthReader()})
    for _ in range(2):
        answer = agent.ask(PHOTO, "Which?", output=str)
        assert (answer.value, [n.kind for n in answer.degradations]) == ("x", ["strategy_fallback"])
        assert '"string"' in text_of(server.requests[-1])
    assert len(server.refusals) == 1
    insisted = agent_for(server, strategy="tools").ask(PHOTO, "Which?")
    assert (insisted.status, "--strategy guided" in insisted.error) == ("rejected", True)


@pytest.mark.parametrize(
    ("question", "shown"),
    [
        ("What is in the second image?", 1),
        ("What changed between the first and second image?", 2),
        ("Is the thing in the first image also in the second?", 2),
        ("What differs in image 1 and 2?", 2),
        ("Which of the others looks like image 1?", 2),
    ],
)
def test_images_are_left_out_only_when_the_question_is_clearly_about_others(ask, question, shown):
    profile = {"calls_tools": False, "brief": True}
    _, request = ask(question, "none", media=(PHOTO, draw_squares()), profile=profile)
    assert len(request_images(request)) == shown


def test_strategy_fallback_is_tried_only_once(provider, agent_for):
    server = provider(Http(400, {"error": "this model does not support tools"}))
    assert (agent_for(server).ask(PHOTO, "Which?").status, len(server.requests)) == ("rejected", 2)


@pytest.fixture
def chat(provider, agent_for):
    """Sends each message to one conversation with a tiny model that always answers `reply`."""

    def talk(*messages, reply="x"):
        server = provider(*[reply] * len(messages))
        agent = agent_for(
            server,
            {"capabilities": {"tools": {"grounding": {"tiling": "never"}}}},
            entry={"profile": TINY},
            tools=["grounding"],
            backends={"grounding": SquareFinder()},
        )

        with agent.chat() as session:
            return [session.ask(*message).events for message in messages]

    return talk


def search_arguments(events):
    return [tuple(event.call.arguments.values()) for event in events_of_type(events, ToolCalled)]


def warning_kinds(events):
    return [note.kind for note in events_of_type(events, NoteRecorded) if note.degraded]


OTHER = draw_squares(red=[(100, 100, 200, 200)])


@pytest.mark.parametrize(
    ("question", "images"),
    [
        ("How many red squares are there?", [2]),
        ("How many red squares are in the first picture?", [1]),
        ("How many red squares are there in both pictures?", [1, 2]),
        ("How many red squares are in Old.png?", [1]),
    ],
)
def test_a_follow_up_finds_earlier_images_and_shows_its_own_evidence(
    chat, tmp_path, question, images
):
    PHOTO.save(old := tmp_path / "old.png")
    count = "How many red squares are there?"
    *_, events = chat((old, count), (OTHER, count), (question,))
    assert search_arguments(events) == [("squares", f"input_image_{n}", ["red"]) for n in images]


def test_follow_ups_carry_over_the_thing_and_the_condition(chat):
    asked = "And green ones?", "What about blue squares?", "And red?", "Which one is bigger?"
    turns = chat((PHOTO, "How many red squares are there?"), *((text,) for text in asked))
    answers = [events_of_type(events, QuestionAnswered)[0] for events in turns]
    assert [answer.text for answer in answers] == ["2", "1", "0", "2", "the left one"]
    assert {answer.basis for answer in answers} == {"measured"}


def test_warns_about_missing_images(chat):
    assert warning_kinds(*chat(("How many cups are there?",))) == ["no_picture"]
    assert warning_kinds(*chat(("How many legs does a spider have?",))) == []
    beyond = (PHOTO, OTHER, "How many red squares are there in picture 7?")
    assert warning_kinds(*chat(beyond)) == ["no_such_picture"]


def test_the_document_means_all_its_pages(chat):
    [events] = chat((PHOTO, OTHER, "Is there a green square in the document?"), reply="No")
    assert events_of_type(events, QuestionAnswered)[0].text == "Yes"
