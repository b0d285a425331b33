"""The small models, with their real weights."""

import subprocess
import sys

import pytest

from openvlharness.base.errors import RejectedError
from openvlharness.context import Context, SamplingOptions
from openvlharness.media.decode import decode_image
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.models.local import LocalModel
from openvlharness.models.types import ChatMessage, ImagePart, ModelRequest, ToolSpec
from openvlharness.models.weights import WeightsManager

pytest.importorskip("torch")
pytestmark = pytest.mark.weights

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def weights():
    return WeightsManager()


@pytest.fixture
def cat(examples):
    return ImagePart(decode_image((examples / "chelsea.png").read_bytes(), "chelsea", PixelCache()))


def request_for(*parts, **options):
    return ModelRequest(
        (ChatMessage("user", parts),), sampling=SamplingOptions(max_tokens=12), **options
    )


async def test_smolvlm_sees_one_tile(weights, cat):
    model, question = LocalModel(weights, SMOLVLM), "Which animal is in this <image>? One word."
    reply = await model.complete(request_for(cat, question), Context())
    assert "cat" in reply.text.lower()
    assert reply.finish == "stop"
    assert "<" not in reply.text
    assert 67 < reply.usage.input_tokens < 2 * 67
    profile = await model.profile(Context())
    assert {profile.image_tokens(size) for size in [(32, 32), (640, 480), (2048, 90)]} == {67}


async def test_smolvlm_reads_system_text_and_evidence(weights):
    messages = (
        ChatMessage("system", ("There are 7 cups in the photo.",)),
        ChatMessage("user", ("How many cups are there? Give a very brief answer.",)),
    )
    reply = await LocalModel(weights, SMOLVLM).complete(ModelRequest(messages), Context())
    assert "7" in reply.text


@pytest.mark.parametrize(("overrides", "tiles"), [({}, 4 * 4 + 1), ({"max_side": 1024}, 2 * 2 + 1)])
async def test_splitting_follows_max_side(weights, cat, overrides, tiles):
    # A window of one token shows the prompt's true length without paying for the tiles.
    overrides = {"image_splitting": True, "context_window": 1, **overrides}
    model, lengths = LocalModel(weights, SMOLVLM, overrides=overrides), []
    for parts in [("Hi",), ("Hi", ImagePart(cat.image.crop((0, 0, 300, 300))))]:
        with pytest.raises(RejectedError) as raised:
            await model.complete(request_for(*parts), Context())
        lengths.append(int(str(raised.value).split()[3].replace(",", "")))
    cost = lengths[1] - lengths[0]
    assert cost // 66 == tiles
    assert 0 <= (await model.profile(Context())).image_tokens((300, 300)) - cost <= 1


async def test_smolvlm_rejects_tools(weights):
    request = request_for("Hi", tools=(ToolSpec("zoom", "Look closer.", {}),))
    with pytest.raises(RejectedError, match="guided") as raised:
        await LocalModel(weights, SMOLVLM).complete(request, Context())
    assert raised.value.reason == "tools_refused"


async def test_a_text_model_answers_text_and_rejects_images(weights, cat):
    model = LocalModel(weights, SMOLLM)
    with pytest.raises(RejectedError, match="reads only text"):
        await model.complete(request_for(cat, "What is this?"), Context())
    reply = await model.complete(request_for("What is the capital of France?"), Context())
    assert "Paris" in reply.text


def test_a_tiny_models_profile_needs_neither_torch_nor_transformers():
    script = f"""
import asyncio, sys
from openvlharness.context import Context
from openvlharness.models.local import LocalModel
from openvlharness.models.weights import WeightsManager
model = LocalModel(WeightsManager(), {SMOLVLM!r}, overrides={{"max_tokens": 7}})
p = asyncio.run(model.profile(Context()))
print(p.calls_tools, p.writes_json, p.routing, p.evidence_with_image, p.brief, p.context_window)
print(p.max_tokens, asyncio.run(model.count_tokens("two cups", Context())))
print({{"torch", "transformers"}} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr == ""
    assert result.stdout == "False False embeddings False True 8192\n7 2\nset()\n"
