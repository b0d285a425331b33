"""The chat endpoint, through the official client."""

import asyncio
import base64
import json
import subprocess
import sys
import threading
from contextlib import AsyncExitStack
from dataclasses import replace

import aiohttp
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from openvlharness.agents.types import Answer
from openvlharness.context import Context
from openvlharness.services.access import ListenAddress
from openvlharness.services.chat_api import create_chat_app
from openvlharness.services.serving import listen
from tests.support.http import Http, serve_http
from tests.support.images import BLUE, draw_red_blue_halves, file_bytes, is_near_colour, pdf_bytes
from tests.support.providers import ScriptedReply, request_images, text_of, zoom_reply

ANSWER = "<answer>2</answer>"
PNG = file_bytes(draw_red_blue_halves())
DATA_URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


def user_message(text="How many colours?", url=DATA_URL):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return {"role": "user", "content": parts if url else text}


def ask(client, *messages, **options):
    return client.chat.completions.create(
        model="any", messages=messages or [user_message()], **options
    )


@pytest.fixture
async def client_of():
    async def start(solver, keep_alive=30, token=""):
        app = create_chat_app(solver, Context, 1, keep_alive)
        url = await stack.enter_async_context(listen(app, ListenAddress(token=token)))
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="sesame", max_retries=0)
        return await stack.enter_async_context(client)

    async with AsyncExitStack() as stack:
        yield start


class BlockingSolver:
    """A solver that blocks until it is released."""

    def __init__(self, status="answered"):
        self.status = status
        self.started, self.go, self.cancelled = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def solve(self, question, context):
        self.started.set()
        try:
            await self.go.wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return Answer(self.status, "2", error="the model is down")


async def test_an_answer_with_its_steps_and_the_usage_of_all_calls(provider, agent_for, client_of):
    server = provider(zoom_reply(600, 0, 1000, 1000), ANSWER)
    client = await client_of(agent_for(server))
    reply = await ask(client, temperature=0.25, seed=7, max_tokens=2)
    ChatCompletion.model_validate(reply.to_dict())
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("2", "stop")
    assert (reply.usage.total_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (220, 80)
    [step] = reply.openvlharness["steps"]
    assert (step["tool"], step["ok"]) == ("Zoom_In_Tool", True)
    assert reply.openvlharness["degradations"] == []
    assert is_near_colour(request_images(server.requests[1])[1].getpixel((5, 5)), BLUE)
    sent = server.requests[0]
    assert (sent["temperature"], sent["seed"], sent["max_tokens"]) == (0.25, 7, 4096)
    assert [model.id async for model in client.models.list()] == [reply.model]
    assert (await client.models.retrieve("owner/any")).id == reply.model


async def test_a_follow_up_can_use_the_earlier_image(provider, agent_for, client_of):
    server = provider(zoom_reply(image_id="input_image_1"), "<answer>Blue. END more</answer>")
    reply = await ask(
        await client_of(agent_for(server)),
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": [{"type": "text", "text": "Use English."}]},
        user_message(),
        {"role": "assistant", "content": "Two of them."},
        user_message("Which is on the right?", url=None),
        {"role": "assistant", "content": None},
        user_message("Look closely.", url=None),
        stop=[" END", "never"],
    )
    assert reply.choices[0].message.content == "Blue."
    assert reply.openvlharness["steps"][0]["ok"]
    prompt = text_of(server.requests[0])
    order = "Be brief.", "Use English.", "How many", "Two of them.", "Question: Which", "closely"
    assert sorted(order, key=prompt.index) == list(order)


async def test_typed_answers_and_documents(provider, agent_for, client_of):
    class Count(pydantic.BaseModel):
        colours: int

    server = provider('<answer>{"colours": "many"}</answer>', '<answer>{"colours": 2}</answer>')
    client = await client_of(agent_for(server))
    data = base64.b64encode(
        pdf_bytes([draw_red_blue_halves(), draw_red_blue_halves((300, 100))])
    ).decode()
    file = {"file_data": data, "filename": "scans/flags.pdf"}
    document = {"role": "user", "content": [{"type": "file", "file": file}]}
    reply = await client.chat.completions.parse(
        model="any", messages=[document, user_message(url=None)], response_format=Count
    )
    assert reply.choices[0].message.parsed == Count(colours=2)
    assert "flags.pdf, page 1" in text_of(server.requests[0])
    assert len(request_images(server.requests[0])) == 2
    reply = await ask(client, response_format={"type": "json_object"})
    assert json.loads(reply.choices[0].message.content) == {"colours": 2}


async def test_json_object_from_a_model_that_cannot_write_json(provider, agent_for, client_of):
    entry = {"profile": {"writes_json": False, "calls_tools": False}}
    client = await client_of(agent_for(provider("Red and blue"), entry=entry))
    reply = await ask(client, response_format={"type": "json_object"})
    assert json.loads(reply.choices[0].message.content) == {"answer": "Red and blue"}


async def test_a_long_integer_is_exact_in_the_schema_and_the_reply(provider, agent_for, client_of):
    serial = 10**22 + 1
    client = await client_of(agent_for(provider(f'<answer>{{"serial": {serial}}}</answer>')))
    reply = await ask(client, **schema_options({"properties": {"serial": {"enum": [serial]}}}))
    assert json.loads(reply.choices[0].message.content) == {"serial": serial}


async def test_degradations_are_reported(provider, agent_for, client_of):
    client = await client_of(agent_for(provider(ScriptedReply("<answer>It is", finish="length"))))
    reply = await ask(client, tools=[{"type": "function", "function": {"name": "weather"}}])
    assert reply.choices[0].finish_reason == "length"
    assert [n["kind"] for n in reply.openvlharness["degradations"]] == ["cut_off", "client_tools"]


async def test_streams_an_answer(provider, agent_for, client_of):
    client = await client_of(agent_for(provider(zoom_reply(), ANSWER)))
    stream = await ask(client, stream=True, stream_options={"include_usage": True})
    *chunks, last = [ChatCompletionChunk.model_validate(c.to_dict()) async for c in stream]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "2"
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert len(chunks[-1].openvlharness["steps"]) == 1
    assert (last.choices, last.usage.total_tokens) == ([], 220)
    async with client.chat.completions.stream(model="any", messages=[user_message()]) as stream:
        assert (await stream.get_final_completion()).choices[0].message.content == "2"


async def test_an_answer_is_streamed_before_it_is_whole(client_of):
    class WritingSolver(BlockingSolver):
        async def solve(self, question, context):
            context.on_answer("Two")
            return replace(await super().solve(question, context), text="Two cups")

    pieces = []
    async for chunk in await ask(await client_of(solver := WritingSolver()), stream=True):
        if piece := chunk.choices[0].delta.content:
            pieces.append(piece)
            solver.go.set()
    assert pieces == ["Two", " cups"]


async def test_a_slow_stream_is_kept_alive(client_of):
    client = await client_of(solver := BlockingSolver(), keep_alive=0.01)
    body, lines = {"messages": [user_message()], "stream": True}, []
    async with aiohttp.request("POST", f"{client.base_url}chat/completions", json=body) as reply:
        async for line in reply.content:
            lines += [line.strip()] if line.strip() else []
            if lines.count(b": working") == 2:
                solver.go.set()
    assert b'"content":"2"' in lines[-3]
    assert lines[-1] == b"data: [DONE]"


async def test_a_late_failure_ends_the_stream_with_an_error(client_of):
    stream = await ask(await client_of(solver := BlockingSolver("unavailable"), 0.01), stream=True)
    solver.go.set()
    with pytest.raises(openai.APIError, match="the model is down"):
        [chunk async for chunk in stream]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_cancels_the_question_and_frees_its_slot(client_of, stream):
    client = await client_of(solver := BlockingSolver(), keep_alive=0.01)
    call = asyncio.create_task(ask(client, stream=stream))
    await solver.started.wait()
    await (await call).close() if stream else call.cancel()
    await asyncio.wait_for(solver.cancelled.wait(), 30)
    solver.go.set()
    assert (await ask(client)).choices[0].message.content == "2"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("step", "status", "code"),
    [
        (Http(401, {"error": {"message": "wrong key"}}), 502, "unavailable"),
        (Http(400, {"error": {"message": "flagged by moderation"}}), 400, "rejected"),
        (ScriptedReply(""), 422, "no_answer"),
    ],
)
async def test_no_answer_is_an_error(provider, agent_for, client_of, step, status, code, stream):
    with pytest.raises(openai.APIStatusError) as caught:
        await ask(await client_of(agent_for(provider(step))), stream=stream)
    assert (caught.value.status_code, caught.value.code) == (status, code)


def schema_options(body):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": body}}}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"messages": []}, "must be the user's"),
        ({"messages": "Hello"}, "messages"),
        (
            {"messages": [user_message(), {"role": "assistant", "content": "2"}]},
            "must be the user's",
        ),
        ({"messages": [{"role": "tool", "content": "2"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": 5}]}, "0.content: .* a string or a list"),
        ({"stop": 5}, "stop: .* a string or a list"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
        ({"messages": [{**user_message(), "role": "system"}, user_message()]}, "only a user's"),
        ({"messages": [user_message(url="data:image/png;base64,AAAA")]}, "messages.0.content.0"),
        ({"n": 2}, "n:"),
        ({"temperature": 3}, "temperature"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "json_schema is missing"),
        (schema_options({"type": "thing"}), "not a valid JSON Schema"),
        (schema_options({"$ref": "other.json"}), "not within it"),
    ],
)
async def test_bad_requests(client_of, change, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        await ask(await client_of(BlockingSolver()), extra_body=change)
    assert caught.value.type == "invalid_request_error"


async def test_a_caller_can_name_no_file_and_no_private_address(client_of, tmp_path):
    client, fetched = await client_of(BlockingSolver()), []
    (file := tmp_path / "a.png").write_bytes(PNG)
    for name in (str(file), file.as_uri()):
        with pytest.raises(openai.BadRequestError, match="as a data URL"):
            await ask(client, user_message(url=name))
    with serve_http(lambda received: fetched.append(received) or Http(200, PNG)) as url:  # noqa: SIM117
        with pytest.raises(openai.BadRequestError, match="not a public address"):
            await ask(client, user_message(url=f"{url}/a.png"))
    assert fetched == []


async def test_the_token_is_the_clients_key(client_of):
    client = await client_of(BlockingSolver(), token="sesame")
    assert (await client.models.list()).data
    with pytest.raises(openai.AuthenticationError) as caught:
        await ask(client.with_options(api_key="wrong"))
    assert caught.value.code == "invalid_api_key"


def test_the_serve_api_command_answers(provider):
    server = provider(zoom_reply(), ANSWER)
    solver = "--model", "m", "--base-url", server.url, "--tools", "zoom"
    command = sys.executable, "-m", "openvlharness", "serve", "api", "--port", "0", *solver
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        (watchdog := threading.Timer(120, process.kill)).start()
        try:
            url = process.stderr.readline().split()[-1]
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
                assert ask(client).choices[0].message.content == "2"
        finally:
            process.terminate()
            errors = process.stderr.read()
            watchdog.cancel()
    assert (process.returncode, errors) == (0, "")


@pytest.mark.parametrize(
    "refusal",
    [{"content": [{"type": "refusal", "refusal": "I will not."}]}, {"refusal": "I will not."}],
)
async def test_a_refusal_in_the_history_and_a_top_p_of_0(provider, agent_for, client_of, refusal):
    client = await client_of(agent_for(server := provider(ANSWER)))
    await ask(
        client,
        user_message(),
        {"role": "assistant", **refusal},
        user_message("Please.", None),
        top_p=0,
    )
    assert "I will not." in text_of(server.requests[0])
    assert 0 < server.requests[0]["top_p"] < 0.001
