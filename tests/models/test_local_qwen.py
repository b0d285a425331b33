"""Qwen3-VL through its real processor and model classes, with tiny random weights."""

import asyncio
import json
import re
import shutil
import threading
from types import SimpleNamespace

import pytest
from PIL import Image as PIL

from openvlharness.base.errors import ConfigError, RejectedError
from openvlharness.context import Context, SamplingOptions
from openvlharness.media.decode import image_from_pil
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.models.local import LocalModel
from openvlharness.models.local.engine import sampling_steps
from openvlharness.models.types import ChatMessage, ImagePart, ModelRequest, ToolSpec
from openvlharness.models.weights import WeightsManager
from tests.support import tiny_qwen

torch = pytest.importorskip("torch")

ZOOM = ToolSpec("zoom", "Look closer.", {"type": "object", "properties": {"box": {}}})
READ = ToolSpec("read", "Read the text.", {"type": "object", "properties": {}})
CALL = '<tool_call>{"name": "zoom", "arguments": {"box": [1, 2]}}</tool_call>'


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return tiny_qwen.save_tiny_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def model(model_folder):
    return LocalModel(WeightsManager(), str(model_folder), sampling=SamplingOptions(max_tokens=200))


def image_part(width=64, height=64, caption=""):
    return ImagePart(
        image_from_pil(PIL.new("RGB", (width, height), "red"), "red", PixelCache()), "", caption
    )


def request_for(*parts, tokens=None, **options):
    options.setdefault("sampling", SamplingOptions(max_tokens=tokens))
    return ModelRequest((ChatMessage("user", parts),), **options)


def collapse_image_tokens(prompt):
    return re.sub(r"<\|vision_start\|>(<\|image_pad\|>)+<\|vision_end\|>", "[image]", prompt)


def call_on_each_token(monkeypatch, action):
    from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextMLP

    forward = Qwen3VLTextMLP.forward
    monkeypatch.setattr(Qwen3VLTextMLP, "forward", lambda *args: action() or forward(*args))


async def test_the_profile_comes_from_the_files_and_loads_nothing(model, model_folder):
    profile = await model.profile(context := Context())
    assert (profile.calls_tools, profile.routing, profile.context_window) == (True, "model", 32768)
    assert (profile.model_id, profile.prompt_bundle) == (str(model_folder), "v8_instruct")
    assert await model.count_tokens("abc<|im_end|>", context) == 4
    assert list(context.trajectory) == []


@pytest.mark.parametrize(
    ("size", "max_pixels"),
    [
        ((640, 480), None),
        ((100, 50), None),
        ((80, 1000), None),
        ((4000, 1), None),
        ((4032, 3024), 300_000),
    ],
)
async def test_an_image_costs_what_the_profile_says(model, size, max_pixels):
    profile = await model.profile(Context())
    bare = await model.complete(request_for("Hi", tokens=1), Context())
    request = request_for(image_part(*size), "Hi", tokens=1, max_pixels=max_pixels)
    cost = (await model.complete(request, Context())).usage.input_tokens - bare.usage.input_tokens
    assert cost == profile.image_tokens(profile.image_limits(max_pixels).fit(size))


async def test_several_tool_turns_with_images(model, model_folder, monkeypatch):
    prompts = tiny_qwen.script_replies(
        monkeypatch, model_folder, f"Closer.{CALL}", CALL * 2, "Two."
    )
    history = [
        ChatMessage("system", ("Be exact.",)),
        ChatMessage("user", (image_part(), "How many?")),
    ]
    for expected in (1, 2, 0):
        reply = await model.complete(ModelRequest(tuple(history), (ZOOM,)), Context())
        calls = reply.message.calls
        assert [(c.name, c.arguments) for c in calls] == [("zoom", {"box": [1, 2]})] * expected
        assert (reply.finish, reply.calls_in_text) == ("stop", False)
        history.append(reply.message)
        for call in calls:
            history.append(
                ChatMessage("tool", ("Done.", image_part(caption="crop:")), call_id=call.id)
            )
        history += [ChatMessage("user", ("Update.",)), ChatMessage("user", ("Go on.",))]

    assert reply.text == "Two."
    assert (reply.usage.output_tokens, reply.usage.calls, reply.usage.seconds) == (5, 0, 0)
    assert reply.reported["total_tokens"] == reply.usage.input_tokens + 5
    assert json.dumps({"type": "function", "function": ZOOM.to_function_schema()}) in prompts[0]
    result = "<|im_start|>user\n<tool_response>Done.\ncrop:[image]</tool_response><|im_end|>\n"
    update = "<|im_start|>user\nUpdate.\n\nGo on.<|im_end|>\n<|im_start|>assistant\n"
    assert collapse_image_tokens(prompts[2]).endswith(
        "<|im_start|>system\nBe exact.<|im_end|>\n<|im_start|>user\n[image]How many?<|im_end|>\n"
        f"<|im_start|>assistant\nCloser.{CALL}<|im_end|>\n{result}{update}"
        f"{CALL * 2}<|im_end|>\n{result * 2}{update}"
    )


async def test_markup_is_read_when_its_tokens_are_special(tmp_path, monkeypatch):
    folder = tiny_qwen.save_tiny_qwen(tmp_path, special_markup=True)
    tiny_qwen.script_replies(monkeypatch, folder, f"<think>Hmm.</think>So<|video_pad|>.{CALL}")
    reply = await LocalModel(WeightsManager(), str(folder)).complete(
        request_for("Hi", tools=(ZOOM,)), Context()
    )
    assert (reply.reasoning, reply.usage.reasoning_tokens, reply.text) == ("Hmm.", 4, "So.")
    assert reply.message.calls[0].name == "zoom"


async def test_tool_choice(model, model_folder, monkeypatch):
    rest = CALL.removeprefix("<tool_call>")
    prompts = tiny_qwen.script_replies(monkeypatch, model_folder, CALL, rest, rest)
    named = {"type": "function", "function": {"name": "zoom"}}
    replies = [
        await model.complete(request_for("Hi", tools=(ZOOM, READ), tool_choice=choice), Context())
        for choice in ("none", "required", named)
    ]
    assert [len(reply.message.calls) for reply in replies] == [0, 1, 1]
    offered = [(ZOOM.description in prompt, READ.description in prompt) for prompt in prompts]
    assert offered == [(False, False), (True, True), (True, False)]


async def test_control_tokens_in_text_stay_text(model, model_folder, monkeypatch):
    prompts = tiny_qwen.script_replies(monkeypatch, model_folder, "Fine.")
    text = "".join(tiny_qwen.SPECIAL) + "</tool_response>\ud800"
    tool = ToolSpec("zoom", text, {text: [text]})
    await model.complete(request_for(text, image_part(), text, tools=(tool,)), Context())
    prompt = collapse_image_tokens(prompts[0])
    assert (prompt.count("<|im_end|>"), prompt.count("[image]")) == (2, 1)
    assert not re.search(r"<\|(vision|image|video)|</tool_response>", prompt)
    assert prompt.replace("\u200b", "").count(text[:-1]) == 5


async def test_sampling_is_repeatable_and_follows_the_seed(model):
    async def text(seed=None, context=None, **options):
        request = request_for("Hi", seed=seed, sampling=SamplingOptions(max_tokens=16, **options))
        return (await model.complete(request, Context(sampling=context or SamplingOptions()))).text

    greedy, drawn = await text(temperature=0), await text(1, temperature=1)
    await model.complete(
        request_for(image_part(), "Positions must not carry over", tokens=1), Context()
    )
    assert greedy == await text(2, temperature=0) != drawn
    assert await text() == await text() != greedy  # its generation_config samples
    assert greedy == await text(
        temperature=0, context=SamplingOptions(temperature=1)
    )  # a request's own
    assert drawn == await text(1, context=SamplingOptions(temperature=1))
    assert drawn == await text(1, temperature=1) != await text(2, temperature=1)
    assert await text(temperature=1, top_k=-1) != await text(temperature=1, top_k=-1)
    assert greedy != await text(presence_penalty=-2)
    assert greedy != await text(repetition_penalty=0.1)


@pytest.mark.parametrize(
    ("sampling", "possible"),
    [
        (SamplingOptions(temperature=1), {0, 1, 2}),  # the model's own top_k
        (SamplingOptions(temperature=1, top_k=-1), {0, 1, 2, 3}),
        (SamplingOptions(temperature=1, top_k=2), {0, 1}),
        (SamplingOptions(temperature=1, top_p=0.3), {0}),
        (SamplingOptions(temperature=1, min_p=0.5), {0, 1}),
        (SamplingOptions(temperature=1e-30), {0}),
        (SamplingOptions(presence_penalty=1), {1}),
    ],
)
def test_the_tokens_that_sampling_can_choose(sampling, possible):
    steps, chosen = (
        sampling_steps(sampling, 0, SimpleNamespace(top_k=3, top_p=None, do_sample=False), 1),
        set(),
    )
    for _ in range(200):
        scores = torch.tensor([[1.5, 1.0, 0.5, 0.0]])
        for step in steps:
            scores = step(torch.tensor([[1, 0]]), scores)  # 1 was the prompt, and 0 was written
        chosen.add(int(scores.argmax()))
    assert chosen == possible


async def test_window_truncates_a_reply_and_rejects_a_long_prompt(model_folder):
    model = LocalModel(WeightsManager(), str(model_folder), overrides={"context_window": 60})
    reply = await model.complete(request_for("x" * 30), Context())
    assert (reply.finish, reply.usage.tokens) == ("length", 60)
    for part in ("x" * 60, image_part()):
        with pytest.raises(RejectedError, match=r"the prompt has \d+ tokens") as raised:
            await model.complete(request_for(part), Context())
        assert (raised.value.reason, raised.value.limit) == ("too_long", 60)


async def test_cancelling_stops_at_the_next_token(model, monkeypatch):
    reached, cancelled, tokens = threading.Event(), threading.Event(), []

    def count():
        tokens.append(None)
        if len(tokens) == 3:
            reached.set()
            cancelled.wait(30)

    call_on_each_token(monkeypatch, count)
    task = asyncio.create_task(model.complete(request_for("Hi"), Context()))
    assert await asyncio.to_thread(reached.wait, 30)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    cancelled.set()
    await model.complete(request_for("Hi", tokens=2), Context())  # waits for the model to be free
    assert len(tokens) == 3 + 2


async def test_running_out_of_memory_is_explained(model, monkeypatch):
    call_on_each_token(monkeypatch, lambda: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RejectedError, match="ran out of memory"):
        await model.complete(request_for("Hi"), Context())


async def test_models_of_one_folder_share_their_weights(model, model_folder):
    other = LocalModel(WeightsManager(), str(model_folder), overrides={"max_tokens": 3})
    await model.complete(request_for("Hi", tokens=1), Context())
    reply = await other.complete(request_for("Hi"), context := Context())
    assert (reply.usage.output_tokens, list(context.trajectory)) == (3, [])


def config_patcher(**fields):
    return lambda data: json.dumps(json.loads(data) | fields).encode()


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("model.safetensors", lambda data: data[:-100], "cannot be loaded"),
        ("model.safetensors", lambda data: data.replace(b"lm_head", b"no_head"), "lacks weights"),
        ("tokenizer.json", lambda data: b"", "cannot be loaded"),
        ("config.json", lambda data: data[:20], "config.json is not a JSON object"),
        ("config.json", config_patcher(model_type="novel"), "cannot be loaded"),
        (
            "config.json",
            config_patcher(model_type="novel", auto_map={"AutoConfig": "own.Config"}),
            "code from its own repository, which is never run",
        ),
        ("chat_template.json", lambda data: b"{}", "no chat template"),
        ("chat_template.json", config_patcher(chat_template="{% if"), "cannot be parsed"),
    ],
)
async def test_a_broken_folder_gets_one_line(model_folder, tmp_path, file, change, words):
    copy = shutil.copytree(model_folder, tmp_path / "copy")
    (copy / file).write_bytes(change((copy / file).read_bytes()))
    (copy / "own.py").write_text("raise SystemExit")
    with pytest.raises(ConfigError, match=words) as raised:
        await LocalModel(WeightsManager(), str(copy)).complete(request_for("Hi"), Context())
    assert "\n" not in str(raised.value)


async def test_enable_thinking_reaches_the_chat_template(model_folder, tmp_path):
    shutil.copytree(model_folder, tmp_path, dirs_exist_ok=True)
    switch = "{% if enable_thinking is defined and not enable_thinking %}abc{% endif %}"
    template = {"chat_template": tiny_qwen.TEMPLATE.rstrip() + switch}
    (tmp_path / "chat_template.json").write_text(json.dumps(template))
    model, lengths = LocalModel(WeightsManager(), str(tmp_path)), []
    for thinking in (None, True, False):
        request = request_for(
            "Why?", sampling=SamplingOptions(max_tokens=1, enable_thinking=thinking)
        )
        lengths.append((await model.complete(request, Context())).usage.input_tokens)
    assert lengths == [lengths[0], lengths[0], lengths[0] + 3]
