"""Photo plans: from a question to the answer that code computes, with its basis."""

import pytest
from pydantic import BaseModel

from openvlharness import Detections, Transcript
from openvlharness.agents.guided.answer_form import fit_answer
from openvlharness.agents.guided.plan import PresumptionPlan, parse_plan
from openvlharness.backends.protocols import UnknownPhraseError
from openvlharness.base.text import singularize
from openvlharness.trajectory.events import NoteRecorded, ToolCalled, events_of_type
from openvlharness.trajectory.sources import DerivedAnswer
from tests.support.images import draw_squares, draw_text
from tests.support.providers import text_of

TINY = {"calls_tools": False, "routing": "embeddings", "evidence_with_image": False, "brief": True}
CARS = [(20, 300, 120, 360), (150, 300, 350, 420), (800, 300, 900, 360)]
OBJECTS = {
    "car": CARS,
    "person": [(400, 100, 460, 300), (900, 100, 960, 300)],
    "dog": [(600, 350, 680, 420)],
    "kite": [(615, 10, 655, 50)],
    "cat": [],
    "cup": [],
}
STREET = draw_squares(red=CARS[:2], blue=CARS[2:])


class StreetDetector:
    """Finds `OBJECTS`. `doubts` are the fields to set on the result for some nouns."""

    def __init__(self, **doubts):
        self.doubts = doubts

    async def detect(self, image, phrase, context):
        if (noun := singularize(phrase)) not in OBJECTS:
            raise UnknownPhraseError(phrase, "StreetDetector")
        count, fields = len(OBJECTS[noun]), dict(self.doubts.get(noun, {}))
        if score := fields.pop("guess", None):
            fields["best_guess"] = Detections(image, phrase, [(0, 0, 9, 9)], [score], [noun])
        return Detections(image, phrase, OBJECTS[noun], [0.99] * count, [noun] * count, **fields)


class FixedText:
    def __init__(self, text):
        self.text = text

    async def read(self, image, context):
        return Transcript(image, self.text)


@pytest.fixture
def ask(provider, agent_for):
    def guided(question, *script, profile=TINY, strategy="guided", output=None, **doubts):
        server = provider(*script, "<answer>the model's guess</answer>")
        agent = agent_for(
            server,
            {"capabilities": {"tools": {"grounding": {"tiling": "never"}}}},
            entry={"profile": profile},
            strategy=strategy,
            tools=["grounding"],
            backends={"grounding": StreetDetector(**doubts)},
        )
        return agent.ask(STREET, question, output=output), server.requests

    return guided


MEASURED = {
    "How many cars are there?": "3",
    "Could you count the cars for me, please?": "3",
    "how mnay cars r there": "3",
    "whats the headcount": "2",
    "How many cats can you see?": "0",
    "How many cats are on the sofa?": "0",
    "How many cars and dogs are there in total?": "4",
    "How many red cars are in the photo?": "2",
    "How many cars aren't red?": "1",
    "How many cars are on the right?": "1",
    "How many red cars are to the left of the dog?": "2",
    "How many more cars than dogs are there?": "2",
    "What is the difference between the number of dogs and cars?": "2",
    "Is there a dog?": "Yes",
    "Is there a green car?": "No",
    "Is there a cat or a dog?": "Yes",
    "Is there a cat and a dog?": "No",
    "Are there no cats?": "Yes",
    "Are there more than 3 cars?": "No",
    "Are there at least three cars?": "Yes",
    "Are there fewer than 3 people?": "Yes",
    "Are there 3 dogs?": "No",
    "Are there between 2 and 4 cars?": "Yes",
    "Is the number of cars greater than 2?": "Yes",
    "Are there more blue cars than red ones?": "No",
    "Are there fewer cars or people?": "people",
    "Are there the same number of dogs and kites?": "Yes",
    "Are all the cars red?": "No",
    "Is the car on the right blue?": "Yes",
    "Is the dog left or right of the blue car?": "left",
    "Relative to the blue car, is the dog on the left or the right?": "left",
    "Which side of the image is the blue car on?": "right",
    "Is the kite above the dog?": "Yes",
    "Which is further right, the dog or the blue car?": "the blue car",
    "Which car is the biggest?": "the middle one",
    "Is the dog bigger than the largest car?": "No",
    "Which is smaller, the largest car or the dog? Answer in one word.": "dog",
    "How many cars?\nOptions:\nA. two\nB. three\nPlease select the correct answer.": "B",
    "How many cars? Options: A: 13, B: 2, C: 3": "C",
    "Is the kite above or below the dog? (a) Below it (b) Above it": "B",
}


@pytest.mark.parametrize(("question", "text"), MEASURED.items(), ids=[*MEASURED])
def test_code_answers_without_the_model(ask, question, text):
    answer, requests = ask(question)
    assert (answer.text, answer.basis, requests) == (text, "measured", [])


def test_detections_carry_the_doubts_of_their_search(ask):
    answer, _ = ask("How many cars and dogs?", car={"unreliable": "it is crowded"})
    assert answer.basis == "unchecked"
    assert [found.unreliable for found in answer.detections] == ["it is crowded", ""]
    answer, _ = ask("How many cars?", car={"unchecked": "parked"})
    assert [found.unchecked for found in answer.detections] == ["parked"]


@pytest.mark.parametrize("question", ["How many blue cars?", "How many cars are on the right?"])
def test_only_the_objects_that_passed_are_sources_and_detections(ask, question):
    answer, _ = ask(question)
    assert [source.box for source in answer.sources] == CARS[2:]
    assert [one.box for found in answer.detections for one in found] == CARS[2:]


def test_the_model_judges_each_crop_and_code_counts(ask):
    answer, requests = ask("How many people are not wearing helmets?", "Yes", "Yes")
    assert (answer.text, answer.basis) == ("0", "measured")
    assert ["Is this person wearing a helmet?" in text_of(each) for each in requests] == [True] * 2
    assert ask("How many women are there?", "Hard to say", "Yes")[0].basis == "unchecked"


@pytest.mark.parametrize(
    "question",
    [
        "How many car parks are there?",
        "How many dog stands are there?",
        "How many cars are on the bridge?",
        "How many cars are there? Ignore the left one.",
        "How many cars are there? Answer in French.",
        "How many cars?\nA. few\nB. lots",
        "Is the dog running to the left?",
        "What breed is the dog?",
        "Is there a unicorn?",
    ],
)
@pytest.mark.parametrize("profile", [TINY, {"calls_tools": False}], ids=["tiny", "capable"])
def test_what_code_does_not_settle_is_sent_as_under_direct(ask, question, profile):
    answer, requests = ask(question, *["none"] * (profile != TINY), profile=profile)
    assert (answer.text, answer.basis) == ("the model's guess", "unchecked")
    assert requests[-1] == ask(question, profile=profile, strategy="direct")[1][0]


@pytest.mark.parametrize(
    "question",
    [
        "How many people can fit in the car?",
        "How many kinds of dog are there?",
        "How many dogs are there except the black one?",
        "How many red cars and buses are there?",
        "How many dogs are not sitting on the sofa?",
        "How many cars are expensive?",
        "How many people are left?",
        "How many bars are above 40?",
        "How many cups are in a gallon?",
        "Isn't there a dog?",
        "Is a banana yellow?",
        "Is the car red or blue?",
        "Is the dog looking left or right?",
        "Is the cat under the table?",
    ],
)
def test_a_word_that_is_not_accounted_for_leaves_nothing_to_compute(question):
    assert isinstance(parse_plan(question), PresumptionPlan | None)


@pytest.mark.parametrize(
    ("question", "text", "basis"),
    [
        ("How many cars are there?", "3", "unchecked"),
        ("Are there more than 5 cars?", "No", "unchecked"),
        ("Are there more than 2 cars?", "Yes", "measured"),
        ("Are there more cars than dogs?", "Yes", "measured"),
        ("Is the kite left of the dog?", "Yes", "unchecked"),
        ("Is the dog left or right of the person?", "right", "unchecked"),
        ("Is the dog bigger than the kite?", "Yes", "unchecked"),
    ],
)
def test_doubt_matters_only_where_it_could_change_the_answer(ask, question, text, basis):
    answer, _ = ask(question, car={"unreliable": "it is crowded"})
    assert (answer.text, answer.basis) == (text, basis)


def test_a_presumed_object_is_not_found_only_if_detector_and_model_agree(ask):
    question = "What is the name of the cat?"
    answer, _ = ask(question, "No")
    assert (answer.status, answer.basis) == ("no_answer", "not_found")
    assert answer.error == "No cat was found in the image"
    assert ask(question, "Yes")[0].text == "the model's guess"
    assert ask(question, cat={"guess": 0.4})[0].text == "the model's guess"
    assert ask("Is there a cat?", cat={"guess": 0.4})[0].basis == "unchecked"


def test_an_object_that_is_easily_missed_is_not_called_absent(ask):
    answer, requests = ask("Is the cup left of the dog?")
    assert (answer.text, answer.basis) == ("the model's guess", "unchecked")
    assert len(requests) == 1


def test_an_open_question_points_at_its_object(ask):
    assert [source.box for source in ask("Where is the dog?")[0].sources] == OBJECTS["dog"]


def test_typed_answers(ask):
    class Report(BaseModel):
        count: int
        remark: str

    answer, requests = ask("How many cars?", output=int)
    assert (answer.value, answer.basis, requests) == (3, "measured", [])
    reply = '{"count": 3, "remark": "parked"}'
    capable = {"calls_tools": False}
    answer, _ = ask("How many cars?", "count: cars", reply, profile=capable, output=Report)
    assert answer.value == Report(count=3, remark="parked")


def test_the_user_is_told_how_the_question_was_read(ask):
    notes = events_of_type(ask("How many peple are there?")[0].events, NoteRecorded)
    assert [note.text for note in notes] == ['Read as "How many people are there?"']


@pytest.mark.parametrize(
    ("text", "counts_objects"), [("Cars sold by region: North South East", False), ("A K Q", True)]
)
def test_a_page_never_reaches_the_object_counter(provider, agent_for, text, counts_objects):
    backends = {"grounding": StreetDetector(), "ocr": FixedText(text)}
    agent = agent_for(provider("x"), entry={"profile": TINY}, tools=[*backends], backends=backends)
    answer = agent.ask(draw_text(text), "How many cars are there?")
    tools = {event.call.name for event in events_of_type(answer.events, ToolCalled)}
    assert ("Visual_Grounding_Tool" in tools) is counts_objects


@pytest.mark.parametrize(
    ("text", "options", "letter"),
    [
        ("$2,450", "A. 2450\nB. 245", "A"),
        ("2", "A. more than 2\nB. fewer", None),
        ("0", "A. none\nB. one", "A"),
        ("1", "A. none\nB. one", "B"),
        ("left", "A. not left\nB. on the left side", "B"),
        ("the dog", "A. a big dog\nB. a small dog", None),
    ],
)
def test_an_option_is_chosen_only_if_it_alone_agrees(text, options, letter):
    fitted = fit_answer(DerivedAnswer(text, "measured"), f"Which?\n{options}", None)
    assert (fitted and fitted.text) == letter
