"""No reply of a server, and no arguments of a call, make a question raise."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from openvlharness import Trajectory, build_agent
from tests.support.http import Http, serve_http
from tests.support.images import SquareFinder, draw_red_blue_halves
from tests.support.mutations import mutated_documents
from tests.support.parser_inputs import mutated_texts
from tests.support.providers import Provider, ScriptedReply

ARGUMENTS = {
    "Zoom_In_Tool": {"coords": [100, 100, 600, 600], "image_id": "input_image_1"},
    "Visual_Grounding_Tool": {"query": "red square", "image_id": "input_image_1"},
}
CALLING = ScriptedReply("Let me look.", [("Zoom_In_Tool", ARGUMENTS["Zoom_In_Tool"])], "Hm.")
RENDERERS = {"chat_completions": Provider([])._completion, "responses": Provider([])._response}


@pytest.fixture(scope="module")
def ask(runtime):
    """Asks through a server that sends `first` as its first reply."""
    waiting = []

    def respond(received):
        if received.method != "POST":
            return Http(404)
        render = RENDERERS[
            "responses" if received.path.endswith("responses") else "chat_completions"
        ]
        return Http(
            200, waiting.pop() if waiting else render(ScriptedReply("<answer>2</answer>"), 1)
        )

    def ask(first, api="chat_completions"):
        waiting[:] = [first]
        model = {"name": "m", "base": url, "profile": {"adapter": api}}
        settings = {"tools": ["zoom", "grounding"], "backends": {"grounding": SquareFinder()}}
        agent = build_agent({"services": {"models": {"main": model}}}, runtime=runtime, **settings)
        answer = agent.ask(draw_red_blue_halves(), "How many?")
        assert len(Trajectory.from_json(answer.trajectory.to_json())) == len(answer.trajectory)
        return answer

    with serve_http(respond) as url:
        yield ask


@pytest.mark.parametrize("api", RENDERERS)
@given(data=st.data())
def test_a_spoilt_reply_ends_in_an_answer_or_in_its_cause(ask, api, data):
    answer = ask(data.draw(mutated_documents(RENDERERS[api](CALLING, 0))), api)
    assert answer.text if answer.status == "answered" else answer.error


@pytest.mark.parametrize("tool", ARGUMENTS)
@given(data=st.data())
def test_a_call_with_any_arguments_leaves_the_model_to_answer(ask, tool, data):
    arguments = data.draw(
        mutated_documents(ARGUMENTS[tool]) | mutated_texts(json.dumps(ARGUMENTS[tool]))
    )
    answer = ask(RENDERERS["chat_completions"](ScriptedReply(calls=[(tool, arguments)]), 0))
    assert (answer.text, answer.degradations) == ("2", [])
