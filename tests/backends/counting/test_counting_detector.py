"""Counting as each strategy and server reaches it, with a scripted counter and model."""

import pytest

from openvlharness import build_agent
from openvlharness.backends.counting.detector import parse_listed_noun
from openvlharness.backends.protocols import UnknownPhraseError
from openvlharness.base.errors import ToolError, UnavailableError
from openvlharness.services.worker import WorkerBackends, create_worker_app
from openvlharness.trajectory.events import ToolReturned, events_of_type
from tests.support.code_agent import cell_reply, last_feedback, needs_confinement, submit_reply
from tests.support.providers import call_reply, text_of
from tests.support.routers import serve_app, serve_router
from tests.support.trays import PILLS, PillCounter, draw_tray

TRAY = draw_tray()


class KnowsNothing:
    async def detect(self, image, phrase, context):
        raise UnknownPhraseError(phrase, "this detector")


@pytest.fixture
def counting_agent(agent_for):
    def build(server, counter=None, **options):
        backends = {"grounding": KnowsNothing(), "counting": counter or PillCounter()}
        return agent_for(server, tools=["grounding"], backends=backends, **options)

    return build


@pytest.mark.parametrize(
    ("phrase", "parsed"),
    [
        ("the coins", ("coin", "")),
        ("Playing Cards", ("playing card", "")),
        ("dice", ("die", "")),
        ("red pills on the left", ("pill", "red, on the left")),
        ("face cards", ("card", "face")),
        ("aces", None),
        ("nuts and bolts", None),
    ],
)
def test_words_besides_a_listed_noun_are_unchecked(phrase, parsed):
    assert parse_listed_noun(phrase) == parsed


def test_a_confirmed_noun_labels_the_objects(provider, counting_agent):
    server = provider("Yes")
    found = counting_agent(server).find(TRAY, "pills")
    assert (found.labels, found.unchecked, found.unreliable) == (("pill",) * 5, "", "")
    assert "Is this a pill?" in text_of(server.requests[0])


@pytest.mark.parametrize(
    ("phrase", "reply", "counter", "doubt"),
    [
        ("pills", "Perhaps", PillCounter(), "not sure"),
        ("pills", "Yes", PillCounter(unreliable="it is dark"), "it is dark"),
        ("aspirins", "Yes", PillCounter(), "may not mean all"),
    ],
)
def test_any_doubt_reaches_the_model(provider, counting_agent, phrase, reply, counter, doubt):
    server = provider(
        call_reply("Visual_Grounding_Tool", query=phrase), reply, "<answer>5</answer>"
    )
    counting_agent(server, counter).ask(TRAY, "How many?")
    assert "The number may be wrong" in text_of(server.requests[-1])
    assert doubt in text_of(server.requests[-1])


class BrokenCounter:
    async def count(self, image, examples, context):
        raise UnavailableError("no weights")


@pytest.mark.parametrize(
    ("counter", "replies"),
    [(PillCounter(), ["No", "No"]), (PillCounter([]), []), (BrokenCounter(), [])],
)
def test_an_unconfirmed_noun_is_never_a_count_of_zero(provider, counting_agent, counter, replies):
    call = call_reply("Visual_Grounding_Tool", query="coins")
    answer = counting_agent(provider(call, *replies, "<answer>?</answer>"), counter).ask(TRAY, "N?")
    (result,) = events_of_type(answer.events, ToolReturned)
    assert (result.error.code, answer.detections) == ("unknown_phrase", [])


def test_a_model_counts_by_example_and_the_outlines_are_recorded(provider, counting_agent):
    call = call_reply("Visual_Grounding_Tool", query="pills", examples=[[100, 250, 200, 500]])
    counter = PillCounter()
    answer = counting_agent(provider(call, "<answer>5</answer>"), counter).ask(TRAY, "How many?")
    assert counter.calls == [[(34, 70, 68, 140)]]
    (found,) = answer.detections
    assert (found.labels, len(found.masks)) == (("pills",) * 5, 5)


@needs_confinement
def test_code_counts_by_example(provider, counting_agent):
    code = f"print(tools.SAM3.segment_image_by_examples(InputImages[0], {PILLS[0]}, 'pill').labels)"
    server = provider(cell_reply(code), submit_reply(5))
    config = {"code": {"planning": False}}
    assert counting_agent(server, strategy="code", config=config).ask(TRAY, "N?").text == "5"
    assert "pill_4" in last_feedback(server.requests[-1])


def test_a_worker_counts_and_its_results_are_cached(runtime):
    counter = PillCounter(unreliable="it is dark")
    worker = create_worker_app(WorkerBackends("counting", counter=counter, version="1"))
    with serve_app(runtime, worker) as url:
        config = {"services": {"tools": {"counting": {"server_url": url}}}}
        agent = build_agent(config, runtime=runtime)
        for box in (PILLS[0], PILLS[0], PILLS[1]):
            found = agent.find(TRAY, like=box)
            assert (len(found.masks), found.unreliable) == (5, "it is dark")
    assert counter.calls == [[PILLS[0]], [PILLS[1]]]


def test_a_router_counts_and_the_agents_model_confirms(runtime, provider, agent_for):
    backends = {"grounding": KnowsNothing(), "counting": PillCounter()}
    with serve_router(runtime, {"capabilities": {"tools": {"grounding": {}}}}, backends) as url:
        config = {"services": {"client": {"base_url": url}}}
        agent = agent_for(provider("Yes"), config, tools=["grounding"])
        assert agent.find(TRAY, "pills").labels == ("pill",) * 5


def test_with_nothing_standing_out_find_asks_for_an_example(provider, counting_agent):
    with pytest.raises(ToolError, match="give a box"):
        counting_agent(provider(), PillCounter([])).find(TRAY)


def test_a_noun_that_only_the_whole_group_confirms_is_counted_with_a_doubt(
    provider, counting_agent
):
    found = counting_agent(provider("No", "Yes")).find(TRAY, "pills")
    assert (len(found), found.unreliable) == (
        5,
        "the model was not sure that the objects are pills",
    )
