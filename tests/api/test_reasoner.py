"""The `Reasoner`: `ask`, `generate`, threads, cancellation and closing."""

import asyncio
import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import openvlharness
from openvlharness import Arguments, Capability, OvlError, Runtime, Trajectory, build_agent
from openvlharness.media.cameras import DepthMap
from openvlharness.trajectory.events import ModelReplied, events_of_type
from tests.support.http import Http
from tests.support.images import SquareFinder, draw_squares
from tests.support.providers import ScriptedReply, call_reply, request_images, text_of, zoom_reply

ANSWER = "<answer>1</answer>"


@pytest.fixture
def photo(tmp_path):
    draw_squares(red=[(600, 100, 700, 200)]).save(tmp_path / "a.png")
    return str(tmp_path / "a.png")


def test_the_question_may_be_a_keyword(provider, agent_for, photo):
    agent = agent_for(server := provider(ANSWER))
    assert agent.ask(photo, photo, question="How many?", output=int).value == 1
    assert len(request_images(server.requests[0])) == 2
    assert asyncio.run(agent.aask([photo], question="How many?", pages=None)).text == "1"
    assert agent.ask(question="One?", trajectory=Trajectory()).text == "1"
    assert agent.generate(message="One?", task_id="t")["prediction"]
    with pytest.raises(ValueError, match="the question is missing"):
        agent.ask(photo, question=" ")


def test_every_public_name_exists():
    assert all(getattr(openvlharness, name).__name__ for name in openvlharness.__all__)


@pytest.mark.parametrize("entry", [{}, {"alias": "gpt-5.5"}], ids=["chat", "responses"])
def test_generate_returns_the_published_dictionary(provider, agent_for, photo, entry):
    find = call_reply("Visual_Grounding_Tool", query="red square")
    server = provider(
        find, ScriptedReply(calls=[("Zoom_In_Tool", "{")]), f"<thinking>One.</thinking>{ANSWER}"
    )
    agent = agent_for(
        server, entry=entry, tools=["zoom", "grounding"], backends={"grounding": SquareFinder()}
    )
    message = [{"type": "image", "value": photo}, {"type": "text", "value": "How many?"}]
    result = agent.generate(message, dataset="ignored", task_id=3)
    assert json.loads(json.dumps(result)) == result

    records, trajectory = result["extra_records"], result["extra_records"]["trajectory"]
    assert (result["prediction"], trajectory["final_answer"], "error" in trajectory) == (
        "1",
        "1",
        False,
    )
    assert trajectory["input_messages"] == message
    assert records["tool_detections"] == [
        {
            "tool_name": "Visual_Grounding_Tool",
            "category_query": "red square",
            "boxes_xyxy_pixels": [[600, 100, 700, 200]],
            "scores": [0.9],
            "image_width": 1000,
            "image_height": 500,
            "tool_call_idx": 0,
        }
    ]
    assert records["usage"]["total"]["total_tokens"] == 330

    found, failed, last = trajectory["chat_history"]
    (output,), messages = found["memory_outputs"], trajectory["messages"]
    sent = server.requests[-1].get("messages") or server.requests[-1]["input"]
    assert messages[: len(sent)] == sent
    assert (
        output["canonical_result"]["rendered_image"]
        == output["image_refs"][0]
        == "tool_generated_image_1"
    )
    assert output["canonical_result"]["size"] == [500, 1000]
    assert "Found 1" in str(messages[output["immediate_message_indices"][0]])
    pointed = output["immediate_message_indices"] + output["deferred_message_indices"]
    assert len(request_images([messages[index] for index in pointed])) == 1
    assert messages[found["memory_turn_message_indices"][0]]["content"].startswith(
        "Environment Update"
    )
    assert failed["assistant"]["tool_calls"][0]["raw_arguments"] == "{"
    assert failed["tool_responses"][0]["error"]["code"] == "invalid_tool_arguments_json"
    assert (last["turn"], last["assistant"]["thinking"], last["final_answer"]) == (3, "One.", "1")


@pytest.mark.parametrize(
    ("step", "prediction"),
    [
        (Http(401, {"error": "no"}), "Error: Unable to get response from the server."),
        (zoom_reply(), "Error: Reached the iteration limit without a final answer."),
    ],
)
def test_generate_returns_the_published_error_predictions(
    provider, agent_for, photo, step, prediction
):
    result = agent_for(provider(step), {"agent": {"max_iterations": 1}}).generate(
        [photo, "How many?"]
    )
    assert result["prediction"] == prediction
    assert result["extra_records"]["trajectory"]["error"]


def test_generate_accepts_each_message_form(provider, agent_for, photo):
    server = provider(ANSWER)
    agent = agent_for(server)
    agent.generate("Why?")
    agent.generate({"type": "text", "value": "Why?"})
    agent.generate(
        ["Before", photo, "after", {"role": "system", "type": "text", "value": "Be terse."}]
    )
    assert [len(request_images(body)) for body in server.requests] == [0, 0, 1]
    system, asked, _ = server.requests[-1]["messages"]
    assert system["content"].endswith("Be terse.")
    assert [part.get("text") for part in asked["content"]] == ["Question: Before", None, "after"]


@pytest.mark.parametrize(
    "message", [[], " ", 7, [{"type": "audio", "value": "a"}], [{"type": "text"}], None]
)
def test_bad_items_are_value_errors(provider, agent_for, message):
    with pytest.raises(ValueError, match=r"message|item"):
        agent_for(provider(ANSWER)).generate(message)


def test_an_unreadable_image_is_an_os_error_before_any_call(provider, agent_for, photo):
    server = provider(ANSWER)
    with pytest.raises(OSError, match=r"missing\.jpg: no such file"):
        agent_for(server).generate([photo, "missing.jpg", "Why?"])
    assert server.received == []


def test_paired_seeds(provider, agent_for, photo, monkeypatch):
    monkeypatch.setenv("HARNESS_SEARCH_SAMPLE_INDEX", "2")
    server = provider(zoom_reply(), ANSWER)
    agent_for(server, {"agent": {"paired_sampling_seed": True}}).generate(
        [photo, "Why?"], task_id=1
    )
    first = 0xC4CA4238 % 10**9 + 2 * 1000003  # md5("1") begins with c4ca4238
    assert [body["seed"] for body in server.requests] == [first, first + 1]


def echo_question(body):
    return f"<answer>{text_of(body).partition('Question: ')[2].partition('?')[0]}</answer>"


async def test_from_threads_and_from_inside_a_loop(provider, agent_for):
    agent, names = agent_for(provider(echo_question)), [f"q{n}" for n in range(16)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda name: agent.ask(f"{name}?").text, names)) == names
    results = await asyncio.gather(*(agent.agenerate(f"{name}?") for name in names))
    assert [result["prediction"] for result in results] == names
    assert agent.generate("blocking?")["prediction"] == "blocking"


async def test_cancelling_stops_the_work_and_keeps_the_trajectory(provider, agent_for):
    started, stopped = threading.Event(), threading.Event()

    class Waits(Capability):
        """Waits."""

        name, Args = "waits", Arguments

        async def run(self, args, context):
            started.set()
            try:
                await asyncio.Event().wait()
            finally:
                stopped.set()

    agent, trajectory = agent_for(provider(call_reply("waits")), tools=[Waits()]), Trajectory()
    task = asyncio.create_task(agent.aask("Why?", trajectory=trajectory))
    assert await asyncio.to_thread(started.wait, 20)
    task.cancel()
    assert await asyncio.to_thread(stopped.wait, 20)
    assert len(events_of_type(Trajectory.from_json(trajectory.to_json()), ModelReplied)) == 1


def loop_threads():
    return {thread for thread in threading.enumerate() if thread.name == "ovl"}


def test_closing_or_garbage_collecting_an_agent_ends_its_thread(provider):
    server, before = provider(ANSWER), loop_threads()
    with build_agent(model="m", base_url=server.url, tools=[]) as agent:
        assert loop_threads() == before  # nothing starts until it is needed
        assert agent.ask("Why?").text == "1"
    with pytest.raises(OvlError, match="closed"):
        agent.ask("Why?")
    build_agent(model="m", base_url=server.url, tools=[]).ask("Why?")
    gc.collect()
    for thread in loop_threads() - before:
        thread.join(10)
    assert loop_threads() <= before


def test_a_shared_runtime_stays_open(provider, agent_for):
    agent_for(provider(ANSWER)).close()
    assert agent_for(provider(ANSWER)).ask("Why?").text == "1"


def test_a_missing_file_with_a_space_is_not_taken_for_prose(provider, agent_for, photo):
    agent = agent_for(provider(ANSWER))
    with pytest.raises(OSError, match=r"my holiday\.jpg: no such file"):
        agent.generate(["my holiday.jpg", "How many?"])
    assert agent.generate([photo, "Describe a.png"])["prediction"] == "1"


def test_use_after_fork_raises_and_does_not_hang(provider, agent_for, monkeypatch):
    agent = agent_for(provider(ANSWER))
    agent.ask("Why?")
    monkeypatch.setattr("openvlharness.runtime.os.getpid", lambda: -1)
    with pytest.raises(OvlError, match="fork"):
        agent.ask("Why?")


def test_a_repeated_result_is_reported_under_its_own_name(provider, agent_for, photo):
    class Flat:
        async def estimate(self, image, context):
            return DepthMap(image, np.ones(image.size[::-1], np.float32), "meters")

    server = provider(
        *[call_reply("Depth_Estimation_Tool")] * 2, ANSWER
    )  # image_id may be left out
    result = agent_for(server, tools=["depth"], backends={"depth": Flat()}).generate([photo, "?"])
    turns = result["extra_records"]["trajectory"]["chat_history"][:2]
    names = [turn["memory_outputs"][0]["canonical_result"]["binding"] for turn in turns]
    assert names == ["depth_result", "depth_result_2"]


def test_cancelled_work_cleans_up_before_resources_close():
    tidied, started = [], threading.Event()

    async def work():
        asked = asyncio.Event()
        helper = asyncio.create_task(asked.wait())
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            asked.set()
            tidied.append(await helper)

    with ThreadPoolExecutor() as pool, Runtime() as runtime:
        waiting = pool.submit(runtime.run, work())
        assert started.wait(30)
    assert (tidied, "closed while it worked" in str(waiting.exception())) == ([True], True)


@pytest.mark.parametrize(
    ("message", "cause"),
    [(["a.png"] * 2_001, "2,000 images"), (["Hi"] * 4_001, "4,000 items")],
    ids=["pictures", "items"],
)
def test_a_message_past_a_limit_is_refused_unread(provider, agent_for, message, cause):
    with pytest.raises(openvlharness.InputError, match=cause):
        agent_for(provider()).generate(message)
