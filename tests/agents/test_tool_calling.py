"""The loop of the `tools` strategy."""

import asyncio
import json
import threading
from dataclasses import replace

import pytest

from openvlharness import Arguments, Capability, Evidence, ToolError
from openvlharness.agents.output import extract_prediction
from openvlharness.base.errors import UnavailableError
from openvlharness.base.text import to_json
from openvlharness.models.reply_parsing import make_tool_call
from openvlharness.trajectory.events import ModelReplied, NoteRecorded, ToolReturned, events_of_type
from tests.support.images import draw_red_blue_halves
from tests.support.providers import ScriptedReply, call_reply, request_images, text_of, zoom_reply

ANSWER = "<answer>7</answer>"
ZOOM_AS_TEXT = (
    '<tool_call>{"name": "Zoom_In_Tool", "arguments": {"coords": [0, 0, 9, 9]}}</tool_call>'
)


def note_kinds(notes):
    return [note.kind for note in notes]


def round_limit_config(limit, **more):
    return {"agent": {"max_iterations": limit, **more}}


class BarrierTool(Capability):
    """Returns only once two calls are in it, the first of them last."""

    name = "meet"

    class Args(Arguments):
        width: int

    def __init__(self):
        self.barrier = asyncio.Barrier(2)

    async def run(self, args, context):
        await asyncio.wait_for(self.barrier.wait(), 10)
        await asyncio.sleep(0.05 if args.width == 40 else 0)
        return Evidence("Met.", images=[context.memory.image().crop((0, 0, args.width, 40))])


class FailingTool(Capability):
    """Fails."""

    name = "fails"

    def __init__(self, error):
        self.error = error

    async def run(self, args, context):
        raise self.error


class HangingTool(Capability):
    """Never returns."""

    name = "hangs"

    async def run(self, args, context):
        await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<ANSWER> B </Answer> or <answer>C</answer>", "B"),
        ("<thinking>I will write <answer>A</answer>?</thinking><answer>B</answer>", "B"),
        ("I use the <answer> tag: <answer>B</answer>", "B"),
        ("<thinking>Sure. <answer>B</answer></thinking>", "B"),
        ("<thinking>I must end with <answer> tags.</thinking>\n3", "3"),
        ("<thinking>Maybe <answer>A</answer>? No.</thinking>\nB", "B"),
        ("<thinking>Then <answer> with the count</thinking>", ""),
        ("Perhaps A.</thinking>B", "B"),
        ("<answer>B", "B"),
        ("<thinking>Hmm.</thinking>\nB", "B"),
        ("<answer></answer>", ""),
        ("a < b", "a < b"),
    ],
)
def test_extracts_the_prediction_from_a_reply(reply, answer):
    assert extract_prediction(reply) == answer


def test_first_request_has_prompt_question_and_tools(provider, agent_for):
    server = provider(ANSWER)
    agent_for(server, tools=["zoom", "ocr", "coding", "grounding"]).ask(
        draw_red_blue_halves(), "How many?"
    )
    system, question, update = server.requests[0]["messages"]
    assert "<answer>" in system["content"]
    assert [part.get("text") for part in question["content"]] == [None, "Question: How many?"]
    assert update["content"].startswith("Environment Update")
    functions = [tool["function"] for tool in server.requests[0]["tools"]]
    assert [
        (f["name"], [*f["parameters"]["properties"]], f["parameters"].get("required"))
        for f in functions
    ] == [
        ("Box_Editing_Tool", ["query", "image_id", "keep", "drop", "add"], ["query"]),
        ("OCR_Tool", ["image_id", "positions"], None),
        ("Python_Coding_Agent_Tool", ["objective"], ["objective"]),
        ("Visual_Grounding_Tool", ["query", "image_id", "conditions", "examples"], ["query"]),
        ("Zoom_In_Tool", ["image_id", "coords", "padding"], ["coords"]),
    ]


@pytest.mark.parametrize(("policy", "updates"), [("always", 3), ("on_change", 2)])
def test_emit_policies(provider, agent_for, policy, updates):
    server = provider(zoom_reply(), zoom_reply(), call_reply("nonsense"), ANSWER)
    agent_for(server, {"memory": {"emit_policy": policy}}).ask(draw_red_blue_halves(), "How many?")
    assert text_of(server.requests[-1]).count('"Environment Update') == updates


def test_calls_run_concurrently_and_are_numbered_in_order(provider, agent_for):
    server = provider(
        ScriptedReply(calls=[("meet", {"width": 40}), ("meet", {"width": 50})]), ANSWER
    )
    answer = agent_for(server, tools=[BarrierTool()]).ask(draw_red_blue_halves(), "How many?")
    made = [
        pair
        for result in events_of_type(answer.events, ToolReturned)
        for pair in result.images.items()
    ]
    assert [(handle[-1], answer.trajectory.images[i].width) for handle, i in made] == [
        ("1", 40),
        ("2", 50),
    ]


def test_several_calls_are_rejected_when_parallel_calls_are_off(provider, agent_for):
    server = provider(ScriptedReply(calls=[*zoom_reply().calls] * 2), ANSWER)
    answer = agent_for(server, round_limit_config(5, parallel_tool_calls=False)).ask(
        draw_red_blue_halves(), "How many?"
    )
    codes = [result.error.code for result in events_of_type(answer.events, ToolReturned)]
    assert codes == ["multiple_tool_calls_not_allowed"] * 2


@pytest.mark.parametrize(
    ("error", "degraded"),
    [
        (ToolError("try again"), []),
        (UnavailableError("down"), ["tool_unavailable"]),
        (KeyError(1), ["tool_unavailable"]),
        (SystemExit(1), ["tool_unavailable"]),
    ],
)
def test_a_failing_tool_fails_one_call_and_an_outage_is_a_degradation(
    provider, agent_for, error, degraded
):
    answer = agent_for(provider(call_reply("fails"), ANSWER), tools=[FailingTool(error)]).ask(
        "How many?"
    )
    assert (answer.text, note_kinds(answer.degradations)) == ("7", degraded)


def test_a_call_left_in_the_text_is_run_and_noted(provider, agent_for):
    server = provider(f"Let me look. {ZOOM_AS_TEXT}", ANSWER)
    answer = agent_for(server).ask(draw_red_blue_halves(), "How many?")
    assert (answer.text, note_kinds(events_of_type(answer.events, NoteRecorded))) == (
        "7",
        ["call_in_text"],
    )
    assert events_of_type(answer.events, ToolReturned)[0].error is None
    assert "<tool_call>" not in text_of(server.requests[1])


@pytest.mark.parametrize("strategy", ["tools", "direct"])
@pytest.mark.parametrize("markup", [ZOOM_AS_TEXT, ZOOM_AS_TEXT[:50]])
def test_markup_is_never_the_prediction(provider, agent_for, strategy, markup):
    answer = agent_for(
        provider(f"Let me look. {markup}"), round_limit_config(2), strategy=strategy
    ).ask(draw_red_blue_halves(), "How many?")
    assert answer.text == ""
    assert answer.status in ("limit", "no_answer")


@pytest.mark.parametrize("entry", [{}, {"alias": "gpt-5.5"}], ids=["chat", "responses"])
def test_malformed_arguments_leave_a_valid_history(provider, agent_for, entry):
    server = provider(ScriptedReply(calls=[("Zoom In", '{"query": "red mug')]), ANSWER)
    answer = agent_for(server, entry=entry).ask(draw_red_blue_halves(), "How many?")
    assert answer.text == "7"
    assert "not valid JSON" in text_of(server.requests[1])
    assert events_of_type(answer.events, ModelReplied)[0].calls[0].raw == '{"query": "red mug'


@pytest.mark.parametrize("strategy", ["tools", "direct", "guided"])
def test_reasoning_is_not_the_answer(provider, agent_for, strategy):
    server = provider("Perhaps A. No, the sign is blue.</think>\n\nB")
    answer = agent_for(server, strategy=strategy).ask(draw_red_blue_halves(), "Which?")
    assert answer.text == "B"
    assert (
        events_of_type(answer.events, ModelReplied)[-1].reasoning
        == "Perhaps A. No, the sign is blue."
    )


def test_an_untagged_or_cut_answer_is_kept_and_flagged(provider, agent_for):
    answer = agent_for(provider(ScriptedReply("Seven, I th", finish="length"))).ask("How many?")
    assert (answer.text, note_kinds(answer.degradations)) == (
        "Seven, I th",
        ["untagged_answer", "cut_off"],
    )


def test_empty_replies(provider, agent_for):
    assert agent_for(provider("", "<thinking>Hmm.</thinking>", ANSWER)).ask("How many?").text == "7"
    server = provider(ScriptedReply(reasoning="Hmm", finish="length"))
    answer = agent_for(server, entry={"max_tokens": 500}).ask("How many?")
    assert (answer.status, len(server.requests)) == ("no_answer", 3)
    assert "max_tokens" in answer.error


def test_answers_after_a_call_in_the_last_round(provider, agent_for):
    server = provider(lambda body: ANSWER if body["tool_choice"] == "none" else zoom_reply())
    answer = agent_for(server, round_limit_config(2)).ask(draw_red_blue_halves(), "How many?")
    assert (answer.text, note_kinds(answer.degradations)) == ("7", ["limit"])
    assert len(events_of_type(answer.events, ToolReturned)) == 2
    assert "last turn" in server.requests[1]["messages"][-1]["content"]


def test_answers_at_the_limit_when_the_server_ignores_tool_choice(provider, agent_for):
    server = provider(lambda body: zoom_reply() if "tools" in body else ANSWER)
    assert (
        agent_for(server, round_limit_config(2)).ask(draw_red_blue_halves(), "How many?").text
        == "7"
    )
    assert "Cropped" in text_of(server.requests[-1])


def test_an_answer_beside_a_call_waits_for_the_result_but_is_not_lost(provider, agent_for):
    hasty = ScriptedReply("<answer>6</answer>", zoom_reply().calls)
    assert agent_for(provider(hasty, ANSWER)).ask(draw_red_blue_halves(), "How many?").text == "7"
    assert (
        agent_for(provider(hasty, zoom_reply()), round_limit_config(2))
        .ask(draw_red_blue_halves(), "How many?")
        .text
        == "6"
    )


def test_the_token_cap_ends_in_an_answer(provider, agent_for):
    server = provider(lambda body: ANSWER if body["tool_choice"] == "none" else zoom_reply())
    answer = agent_for(server, max_total_tokens=600).ask(draw_red_blue_halves(), "How many?")
    assert (answer.text, note_kinds(answer.degradations)) == ("7", ["limit"])
    assert 300 < answer.usage["solver"].tokens <= 600


def test_the_time_cap_stops_a_tool_and_ends_in_an_answer(provider, agent_for):
    server = provider(lambda body: ANSWER if body["tool_choice"] == "none" else call_reply("hangs"))
    answer = agent_for(server, tools=[HangingTool()], max_seconds=0.5).ask("How many?")
    assert answer.text == "7"
    assert "0.5 seconds" in answer.degradations[-1].text


def test_the_time_cap_stops_a_slow_reply_and_ends_in_an_answer(provider, agent_for):
    released = threading.Event()
    server = provider(
        lambda body: ANSWER if body["tool_choice"] == "none" else released.wait(20) and "late"
    )
    assert agent_for(server, max_seconds=0.5).ask(draw_red_blue_halves(), "How many?").text == "7"
    released.set()


def test_a_model_that_never_replies_times_out(provider, agent_for, monkeypatch):
    monkeypatch.setattr("openvlharness.context.QuestionBudget.GRACE_SECONDS", 0.2)
    released = threading.Event()
    server = provider(lambda _: released.wait(20) and "late")
    assert agent_for(server, max_seconds=0.2).ask("How many?").status == "limit"
    released.set()


def test_the_token_cap_bounds_the_first_request_too(provider, agent_for):
    server = provider(ANSWER)
    agent_for(server, max_total_tokens=3000).ask(draw_red_blue_halves((4000, 3000)), "How many?")
    (photo,) = request_images(server.requests[0])
    assert photo.width * photo.height / 32**2 < 3000
    assert server.requests[0]["max_tokens"] == 1500


def test_a_bare_call_at_the_limit_is_not_the_prediction(provider, agent_for):
    server = provider('{"name": "Zoom_In_Tool", "arguments": {"coords": [0, 0, 9, 9]}}')
    assert (
        agent_for(server, round_limit_config(1)).ask(draw_red_blue_halves(), "How many?").status
        == "limit"
    )


@pytest.mark.parametrize(
    ("result", "works"),
    [
        (Evidence("Made.", images=[draw_red_blue_halves((50, 50))], values={"n": 3}), True),
        (Evidence(3), False),
        (Evidence("Made.", images=["a.png"]), False),
        ("plain text", False),
    ],
)
def test_a_custom_tools_bad_result_does_not_fail_the_question(provider, agent_for, result, works):
    class Gives(Capability):
        """Gives."""

        name = "gives"

        async def run(self, args, context):
            return result

    server = provider(call_reply("gives"), ANSWER)
    assert agent_for(server, tools=[Gives()]).ask("How many?").text == "7"
    last = server.requests[-1]
    assert (len(request_images(last)), "- n: from " in text_of(last)) == (works, works)


@pytest.mark.parametrize(("arguments", "kind"), [('{"coords": [1,', "json"), ("[1]", "type")])
def test_malformed_json_and_a_wrong_type_have_their_own_error_codes(arguments, kind):
    tool_call = make_tool_call("c1", "Zoom_In_Tool", arguments)
    assert replace(tool_call, problem="reworded").problem_code == f"invalid_tool_arguments_{kind}"
    assert list(json.loads(to_json(tool_call))) == ["id", "name", "arguments", "raw", "problem"]
