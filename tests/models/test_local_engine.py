"""Batches and reused caches change nothing but the time."""

import asyncio

import pytest
from PIL import Image as PIL

from openvlharness.base.errors import RejectedError
from openvlharness.context import Context, SamplingOptions
from openvlharness.media.decode import image_from_pil
from openvlharness.media.image import PixelCache
from openvlharness.models.local import LocalModel
from openvlharness.models.local.engine import PrefixCache
from openvlharness.models.types import ChatMessage, ImagePart, ModelRequest
from openvlharness.models.weights import DynamicBatcher, WeightsManager
from tests.support import tiny_qwen

torch = pytest.importorskip("torch")
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """In full precision, where rounding hides no wrong position or image."""
    from transformers import Qwen3VLForConditionalGeneration

    folder = tiny_qwen.build(tmp_path_factory.mktemp("qwen"), window=2000)
    network = Qwen3VLForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        for layer in network.model.language_model.layers:  # so that attention is sharp
            layer.self_attn.q_norm.weight.mul_(3)
    network.save_pretrained(folder)
    return folder


@pytest.fixture
def model(folder, monkeypatch):
    monkeypatch.setattr("openvlharness.models.local.engine.best_dtype", lambda _: torch.float32)
    return LocalModel(WeightsManager(), str(folder), sampling=SamplingOptions(max_tokens=3))


@pytest.fixture
def scores(monkeypatch):
    """The logits of the last generated token."""
    from transformers import Qwen3VLForConditionalGeneration as Network

    seen, generate = [], Network.generate

    def watched(network, **options):
        with network.lm_head.register_forward_hook(lambda _, __, out: seen.append(out[:, -1])):
            return generate(network, **options)

    monkeypatch.setattr(Network, "generate", watched)
    return seen


def picture(colour, size=(96, 64)):
    return ImagePart(image_from_pil(PIL.new("RGB", size, colour), colour, PixelCache()))


def said(*parts, role="user"):
    return ChatMessage(role, parts)


@pytest.mark.parametrize("more", [(), (picture("blue", (64, 160)),)], ids=["text", "picture"])
async def test_a_later_turn_reads_only_what_is_new(model, scores, monkeypatch, more):
    first = (said(picture("red"), "What is it?"),)
    second = ModelRequest((*first, said("Red.", role="assistant"), said(*more, "And now?")))
    opening = await model.complete(ModelRequest(first), Context())
    await model.complete(ModelRequest((said(picture("green", (320, 320)), "Another?"),)), Context())
    resumed, resumed_scores = await model.complete(second, Context()), scores[-1]
    assert resumed.usage.cached_tokens >= opening.usage.input_tokens

    monkeypatch.setattr(PrefixCache, "pop", lambda *_: None)
    fresh = await model.complete(second, Context())
    assert (fresh.usage.cached_tokens, fresh.text) == (0, resumed.text)
    assert torch.allclose(resumed_scores, scores[-1], atol=1e-5)


async def test_cache_is_not_reused_for_another_image(model):
    await model.complete(ModelRequest((said(picture("red"), "What?"),)), Context())
    turns = said(picture("blue"), "What?"), said("Blue.", role="assistant"), said("Sure?")
    assert (await model.complete(ModelRequest(turns), Context())).usage.cached_tokens == 0


@pytest.mark.weights
async def test_a_real_model_remembers_the_photo_from_its_cache(runtime, examples):
    model = LocalModel(runtime.weights, SMOLVLM, sampling=SamplingOptions(max_tokens=8))
    cat = ImagePart(image_from_pil(PIL.open(examples / "chelsea.png"), "cat", PixelCache()))
    turns = [said(cat, "Is it a photo? One word.")]
    reply = await runtime.arun(model.complete(ModelRequest(tuple(turns)), Context()))
    turns += [reply.message, said("Which animal is it? One word.")]
    reply = await runtime.arun(model.complete(ModelRequest(tuple(turns)), Context()))
    assert "cat" in reply.text.lower()
    assert reply.usage.cached_tokens > 64


async def test_a_batch_gives_each_request_its_own_reply(model, batches):
    requests = [
        ModelRequest((said(picture("red"), "Hi"),), sampling=SamplingOptions(5)),
        ModelRequest(
            (said(picture("blue", (64, 160)), "A much longer one"),),
            sampling=SamplingOptions(9, 1),
            seed=3,
        ),
        ModelRequest((said("No picture"),)),
    ]
    alone = [await model.complete(request, Context()) for request in requests]
    sizes = batches()
    together = await asyncio.gather(*(model.complete(request, Context()) for request in requests))
    assert sizes == [2, 1]
    assert [(r.text, r.usage) for r in together] == [(r.text, r.usage) for r in alone]


async def test_a_request_that_is_too_long_fails_alone(model, batches):
    await model.warm_up(Context())
    batches()
    asked = (model.complete(ModelRequest((said(text),)), Context()) for text in ("Hi", "x" * 3000))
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
