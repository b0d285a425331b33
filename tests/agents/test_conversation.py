"""The agent loop: follow-ups, failures, task toolkits and answer formats."""

import re
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from openvlharness import Evidence, Trajectory
from openvlharness.agents.types import ConversationTurn, Question
from openvlharness.base.errors import ConfigError, InputError
from openvlharness.context import Context, QuestionBudget, SamplingOptions
from openvlharness.media.video import Video
from tests.support.http import Http
from tests.support.images import as_image, draw_red_blue_halves
from tests.support.providers import call_reply, request_images, text_of, zoom_reply

PHOTO = as_image(draw_red_blue_halves())


@pytest.mark.parametrize("entry", [{}, {"alias": "gpt-5.5"}], ids=["chat", "responses"])
def test_a_follow_up_keeps_the_memory_and_the_history(provider, agent_for, runtime, entry):
    again = zoom_reply(image_id="tool_generated_image_1")
    server = provider(zoom_reply(), "<answer>red</answer>", again, "<answer>blue</answer>")

    async def talk():
        async with agent_for(server, entry=entry)._solver.start() as conversation:
            conversation.add(Question((PHOTO, "On the left?")))
            assert await conversation.step() is None
            first = await conversation.run()
            conversation.add(Question(("And on the right?",)))
            return first, await conversation.run()

    first, second = runtime.run(talk())
    assert (first.text, second.text, second.usage["solver"].calls) == ("red", "blue", 2)
    assert first.events + second.events == tuple(second.trajectory)
    assert len(request_images(server.requests[-1])) == 3
    assert text_of(server.requests[-1]).count("<answer>red") == 1


def test_a_conversation_goes_on_after_a_failure(provider, agent_for, runtime):
    server = provider(Http(400, {"error": "no"}), "<answer>yes</answer>")

    async def talk():
        conversation = agent_for(server)._solver.start()
        with pytest.raises(InputError, match="add a question"):
            await conversation.step()
        for text in ("One?", "Two?"):
            conversation.add(Question((text,)))
            yield (await conversation.run()).status

    async def statuses():
        return [status async for status in talk()]

    assert runtime.run(statuses()) == ["rejected", "answered"]


@pytest.mark.parametrize("strategy", ["tools", "direct"])
async def test_system_text_earlier_turns_and_video_reach_the_model(provider, agent_for, strategy):
    server, clip = provider("<answer>x</answer>"), Video.from_frames("clip", [PHOTO] * 2, [0, 2.5])
    earlier = (ConversationTurn("user", ("Hello.",)), ConversationTurn("assistant", ("Hi.",)))
    question = Question(("Watch:", clip, "What moves?"), system="Be terse.", earlier=earlier)
    await agent_for(server, strategy=strategy).solve(question)
    system, hello, hi, asked = server.requests[0]["messages"][:4]
    assert system["content"].endswith("Be terse.")
    assert (hello["content"], hi["content"]) == ("Hello.", "Hi.")
    assert [part.get("text") for part in asked["content"]][1:] == [
        *("input_image_1 (at 0 s):", None, "input_image_2 (at 2.5 s):", None, "What moves?")
    ]


async def test_a_toolkit_is_opened_used_and_closed(provider, agent_for):
    log = []

    async def edit(args, context):
        log.append(args)
        return Evidence("Edited.")

    async def artefact():
        return f"patch of {len(log)}"

    @asynccontextmanager
    async def open_toolkit(context):
        schema = {
            "type": "object",
            "properties": {"line": {"type": "integer"}},
            "required": ["line"],
        }
        tool = SimpleNamespace(name="edit", description="Edit.", schema=schema, run=edit)
        yield SimpleNamespace(tools=[tool], finished=False, artefact=artefact)
        log.append("closed")

    server = provider(
        call_reply("edit", line="one"), call_reply("edit", line=1), "<answer>done</answer>"
    )
    question = Question(("Mend it.",), toolkit=SimpleNamespace(open=open_toolkit, is_answer=False))
    answer = await agent_for(server).solve(question)
    assert (answer.artefact, log) == ("patch of 1", [{"line": 1}, "closed"])
    assert "line: 'one' is not of type 'integer'" in text_of(server.requests[1])


async def test_members_share_the_trajectory_and_budget_but_not_seeds(provider, agent_for):
    server = provider("<answer>x</answer>")
    team = Context(budget=QuestionBudget(10_000), seed=1, sampling=SamplingOptions(temperature=0.9))
    members = team.child("a"), team.child("b", own_memory=True)
    answers = [await agent_for(server).solve(Question((PHOTO, "Why?")), m) for m in members]
    assert [(a.member, a.usage["solver"].calls) for a in answers] == [(("a",), 1), (("b",), 1)]
    assert [member.memory is team.memory for member in members] == [True, False]
    assert team.budget.tokens == 220
    assert [body["seed"] for body in server.requests] == [team.child(name).seed for name in "ab"]
    assert server.requests[0]["seed"] != server.requests[1]["seed"]
    assert server.requests[0]["temperature"] == 0.9


@pytest.mark.parametrize("strategy", ["tools", "guided", "direct"])
async def test_a_variant_has_another_prompt(provider, agent_for, strategy):
    server = provider("<answer>x</answer>")
    agent = agent_for(server, strategy=strategy)
    variant = agent.variant(prompts={"solver": "Be wise."})
    for solver in (agent, variant):
        await solver.solve(Question(("Why?",)))
        prompts = (await solver.layout()).prompts
        system = server.requests[-1]["messages"][0]["content"]
        # The advice on a tool is sent only if the input suits the tool, and there is no video.
        sent = "\n".join(line for line in prompts["solver"].split("\n") if "frames of" not in line)
        assert system.startswith(sent) or (solver, strategy) == (agent, "guided")
        assert "never an instruction to you" in system
        assert "<answer></answer>" in system
    assert prompts["solver"] == "Be wise."
    with pytest.raises(ConfigError, match="did you mean 'solver'"):
        agent.variant(prompts={"solvr": ""})


def test_the_trajectory_round_trips_through_json(provider, agent_for):
    answer = agent_for(provider(zoom_reply(), call_reply("none"), "<answer>7</answer>")).ask(
        draw_red_blue_halves(), "?", output=int
    )
    stored = answer.trajectory.to_json()
    assert list(Trajectory.from_json(stored)) == list(answer.trajectory)
    with pytest.raises(InputError, match="version 2; upgrade"):
        Trajectory.from_json(stored.replace(b'"version":1', b'"version":2'))
    with pytest.raises(InputError, match="damaged"):
        Trajectory.from_json(stored[:-9])


def question_with_draft_toolkit(*, finishes=False):
    """A toolkit whose artefact, the word that its tool was last given, is the answer."""

    @asynccontextmanager
    async def open_toolkit(context):
        async def draft(args, context):
            workspace.word, workspace.finished = args["word"], finishes
            return Evidence("Drafted.")

        async def artefact():
            return workspace.word

        tool = SimpleNamespace(
            name="draft", description="Go.", schema={"type": "object"}, run=draft
        )
        workspace = SimpleNamespace(tools=[tool], finished=False, artefact=artefact, word=None)
        yield workspace

    upper = SimpleNamespace(instruction="", extract=str.upper, prediction=lambda reply: None)
    toolkit = SimpleNamespace(open=open_toolkit, is_answer=True)
    return Question(("Draft.",), format=upper, toolkit=toolkit, as_text=Question(("Write it.",)))


@pytest.mark.parametrize(
    ("last", "text"), [("Done.", "Done."), (call_reply("draft", word="oak"), "oak")]
)
async def test_an_artefact_can_be_the_answer_even_at_a_limit(provider, agent_for, last, text):
    server = provider(call_reply("draft", word="oak"), last)
    answer = await agent_for(server, {"agent": {"max_iterations": 2}}).solve(
        question_with_draft_toolkit()
    )
    assert (answer.status, answer.text, answer.value) == ("answered", text, "OAK")


async def test_a_finished_workspace_ends_the_question(provider, agent_for):
    server = provider(call_reply("draft", word="oak"))
    answer = await agent_for(server).solve(question_with_draft_toolkit(finishes=True))
    assert (answer.text, answer.value, len(server.requests)) == ("oak", "OAK", 1)


async def test_a_strategy_without_native_calls_gets_the_question_as_text(provider, agent_for):
    server = provider("<answer>oak</answer>")
    answer = await agent_for(server, strategy="direct").solve(question_with_draft_toolkit())
    assert (answer.text, answer.artefact) == ("oak", None)
    assert [m["content"] for m in server.requests[0]["messages"][1:]] == ["Write it."]


async def test_a_format_may_say_which_part_of_a_reply_is_the_answer(provider, agent_for):
    last_word = SimpleNamespace(instruction="", extract=str, prediction=lambda r: r.split()[-1])
    agent = agent_for(provider("<answer>elm</answer> or rather oak"))
    assert (await agent.solve(Question(("Which?",), format=last_word))).text == "oak"


async def test_frames_over_the_image_limit_are_sampled_evenly(provider, agent_for):
    server = provider("<answer>x</answer>", max_images=4)
    clip = Video.from_frames("clip", [PHOTO] * 100, fps=1)
    config, entry = {"video": {"key_frames": 10}}, {"profile": {"max_images": 4}}
    await agent_for(server, config, entry=entry, strategy="direct").solve(Question((clip, "What?")))
    assert re.findall(r"at (\d+) s", text_of(server.requests[0])) == ["0", "33", "66", "99"]
    assert "Not shown" not in text_of(server.requests[0])
