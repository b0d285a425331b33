"""Batches and reused caches change nothing but the time."""

import asyncio

import pytest
from PIL import Image as PIL

from openvlharness.base.errors import RejectedError
from openvlharness.context import Context, SamplingOptions
from openvlharness.media.decode import image_from_pil
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.models.local import LocalModel
from openvlharness.models.local.engine import PrefixCache
from openvlharness.models.types import ChatMessage, ImagePart, ModelRequest
from openvlharness.models.weights import DynamicBatcher, WeightsManager
from tests.support import tiny_qwen

torch = pytest.importorskip("torch")
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    """In full precision, where rounding hides no wrong position or image."""
    from transformers import Qwen3VLForConditionalGeneration

    folder = tiny_qwen.save_tiny_qwen(tmp_path_factory.mktemp("qwen"), window=2000)
    network = Qwen3VLForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        for layer in network.model.language_model.layers:  # so that attention is sharp
            layer.self_attn.q_norm.weight.mul_(3)
    network.save_pretrained(folder)
    return folder


@pytest.fixture
def model(model_folder, monkeypatch):
    monkeypatch.setattr("openvlharness.models.local.engine.best_dtype", lambda _: torch.float32)
    return LocalModel(WeightsManager(), str(model_folder), sampling=SamplingOptions(max_tokens=3))


@pytest.fixture
def last_logits(monkeypatch):
    """The logits of the last generated token."""
    from transformers import Qwen3VLForConditionalGeneration as Network

    seen, generate = [], Network.generate

    def watched(network, **options):
        with network.lm_head.register_forward_hook(lambda _, __, out: seen.append(out[:, -1])):
            return generate(network, **options)

    monkeypatch.setattr(Network, "generate", watched)
    return seen


def image_part(colour, size=(96, 64)):
    return ImagePart(image_from_pil(PIL.new("RGB", size, colour), colour, PixelCache()))


def chat_message(*parts, role="user"):
    return ChatMessage(role, parts)


@pytest.mark.parametrize("more", [(), (image_part("blue", (64, 160)),)], ids=["text", "picture"])
async def test_a_later_turn_reads_only_what_is_new(model, last_logits, monkeypatch, more):
    first = (chat_message(image_part("red"), "What is it?"),)
    second = ModelRequest(
        (*first, chat_message("Red.", role="assistant"), chat_message(*more, "And now?"))
    )
    opening = await model.complete(ModelRequest(first), Context())
    await model.complete(
        ModelRequest((chat_message(image_part("green", (320, 320)), "Another?"),)), Context()
    )
    resumed, resumed_scores = await model.complete(second, Context()), last_logits[-1]
    assert resumed.usage.cached_tokens >= opening.usage.input_tokens

    monkeypatch.setattr(PrefixCache, "pop", lambda *_: None)
    fresh = await model.complete(second, Context())
    assert (fresh.usage.cached_tokens, fresh.text) == (0, resumed.text)
    assert torch.allclose(resumed_scores, last_logits[-1], atol=1e-5)


async def test_cache_is_not_reused_for_another_image(model):
    await model.complete(ModelRequest((chat_message(image_part("red"), "What?"),)), Context())
    turns = (
        chat_message(image_part("blue"), "What?"),
        chat_message("Blue.", role="assistant"),
        chat_message("Sure?"),
    )
    assert (await model.complete(ModelRequest(turns), Context())).usage.cached_tokens == 0


@pytest.mark.weights
async def test_a_real_model_remembers_the_photo_from_its_cache(runtime, examples):
    model = LocalModel(runtime.weights, SMOLVLM, sampling=SamplingOptions(max_tokens=8))
    cat = ImagePart(image_from_pil(PIL.open(examples / "chelsea.png"), "cat", PixelCache()))
    turns = [chat_message(cat, "Is it a photo? One word.")]
    reply = await runtime.arun(model.complete(ModelRequest(tuple(turns)), Context()))
    turns += [reply.message, chat_message("Which animal is it? One word.")]
    reply = await runtime.arun(model.complete(ModelRequest(tuple(turns)), Context()))
    assert "cat" in reply.text.lower()
    assert reply.usage.cached_tokens > 64


async def test_a_batch_gives_each_request_its_own_reply(model, enable_batching):
    requests = [
        ModelRequest((chat_message(image_part("red"), "Hi"),), sampling=SamplingOptions(5)),
        ModelRequest(
            (chat_message(image_part("blue", (64, 160)), "A much longer one"),),
            sampling=SamplingOptions(9, 1),
            seed=3,
        ),
        ModelRequest((chat_message("No picture"),)),
    ]
    alone = [await model.complete(request, Context()) for request in requests]
    sizes = enable_batching()
    together = await asyncio.gather(*(model.complete(request, Context()) for request in requests))
    assert sizes == [2, 1]
    assert [(r.text, r.usage) for r in together] == [(r.text, r.usage) for r in alone]


async def test_a_request_that_is_too_long_fails_alone(model, enable_batching):
    await model.complete(ModelRequest((chat_message("Hi"),)), Context())  # loads the weights
    enable_batching()
    asked = (
        model.complete(ModelRequest((chat_message(text),)), Context())
        for text in ("Hi", "x" * 3000)
    )
    fine, refused = await asyncio.gather(*asked, return_exceptions=True)
    assert (fine.usage.output_tokens, type(refused)) == (3, RejectedError)


async def test_cancelling_one_call_does_not_cancel_its_batch():
    begun, release, batches = asyncio.Event(), asyncio.Event(), DynamicBatcher()

    async def doubled(items):
        begun.set()
        await release.wait()
        return [2 * item for item in items]

    calls = [asyncio.create_task(batches.run(doubled, item, None, 2)) for item in range(4)]
    await begun.wait()
    calls[0].cancel()
    calls[2].cancel()
    release.set()
    assert [await calls[1], await calls[3]] == [2, 6]
