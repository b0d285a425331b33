"""Grounding DINO on the real transformers classes, with tiny random weights."""

import asyncio

import numpy as np
import pytest
from PIL import Image as PIL

from openvlharness.backends.detection.grounding_dino import GroundingDino
from openvlharness.backends.protocols import UnknownPhraseError
from openvlharness.base.errors import UnavailableError
from openvlharness.hub.models import quiet_transformers
from openvlharness.media.geometry import box_areas, iou

# The model finds the ends of phrases by BERT's ids for these.
IDS = {"[PAD]": 0, "[UNK]": 100, "[CLS]": 101, "[SEP]": 102, "[MASK]": 103, ".": 1012, "?": 1029}
WORDS = {"red": 1030, "cup": 1031, "coin": 1032, "##s": 1033}


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    quiet_transformers()
    import torch
    import transformers as library

    tokens = {index: token for token, index in (IDS | WORDS).items()}
    vocabulary = {tokens.get(index, f"[unused{index}]"): index for index in range(max(tokens) + 1)}
    config = library.GroundingDinoConfig(
        backbone_config=library.SwinConfig(
            embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, out_indices=[2, 3, 4]
        ),
        text_config=library.BertConfig(
            vocab_size=len(vocabulary),
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
        ),
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
    )
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("dino")
    library.GroundingDinoForObjectDetection(config).save_pretrained(folder)
    library.GroundingDinoProcessor(
        library.GroundingDinoImageProcessorPil(), library.BertTokenizer(vocab=vocabulary)
    ).save_pretrained(folder)
    return folder


@pytest.fixture
def scripted_detector(model_folder, weights, monkeypatch):
    """A detector whose network answers with (box, {token position: probability}) queries."""
    import torch
    from transformers import GroundingDinoForObjectDetection as Network
    from transformers.models.grounding_dino import modeling_grounding_dino as library

    def make(*queries):
        def forward(self, input_ids, **inputs):
            asked.append(input_ids[0].tolist())
            probabilities = torch.zeros(1, len(queries), 256)
            for row, (_, tokens) in enumerate(queries):
                probabilities[0, row, list(tokens)] = torch.tensor(list(tokens.values()))
            boxes = torch.tensor([[box for box, _ in queries]])
            return library.GroundingDinoObjectDetectionOutput(
                logits=probabilities.logit(), pred_boxes=boxes
            )

        asked = []
        monkeypatch.setattr(Network, "forward", forward)
        return GroundingDino(weights, str(model_folder)), asked

    return make


@pytest.mark.parametrize(
    ("size", "phrase"),
    [((600, 200), "Red cups"), ((3, 3), "cup"), ((1, 50_000), "cup"), ((900, 2), "cup " * 500)],
    ids=["photo", "tiny", "sliver", "long phrase"],
)
async def test_any_image_runs_through_the_network(
    model_folder, weights, image_of, context, size, phrase
):
    image = image_of(PIL.effect_noise(size, 60).convert("RGB"))
    found = await GroundingDino(weights, str(model_folder), threshold=0).detect(
        image, phrase, context
    )
    assert len(found) > 0
    assert (found.image, found.query, found.model) == (image, phrase, str(model_folder))
    assert (box_areas(found.boxes) > 0).all()
    assert np.triu(iou(found.boxes, found.boxes), 1).max() <= 0.7


async def test_boxes_are_thresholded_clipped_labelled_and_single(
    scripted_detector, coffee, context
):
    detector, asked = scripted_detector(
        ((0.25, 0.5, 0.1, 0.5), {1: 0.35, 2: 0.8}),
        ((0.251, 0.5, 0.1, 0.5), {2: 0.6}),
        ((1.0, 0.5, 0.5, 0.5), {1: 0.25, 4: 0.41, 5: 0.4, 6: 0.35}),
        ((0.5, 0.5, 0.1, 0.1), {2: 0.39}),
    )
    found = await detector.detect(coffee, " Red  CUP; coins", context)
    assert asked == [[101, 1030, 1031, 1012, 1032, 1033, 1012, 102]]
    assert found.boxes.round().tolist() == [[120, 100, 180, 300], [450, 100, 600, 300]]
    assert found.scores == pytest.approx([0.8, 0.41])
    assert (found.labels, found.best_guess) == (("red cup", "coins"), None)


async def test_with_none_confident_the_best_is_a_guess(scripted_detector, coffee, context):
    detector, _ = scripted_detector(
        ((0.2, 0.5, 0.1, 0.5), {1: 0.1}), ((0.5, 0.5, 0.5, 0.5), {1: 0.2})
    )
    found = await detector.detect(coffee, "coin.", context)
    assert len(found) == 0
    assert found.best_guess.boxes.tolist() == [[150, 100, 450, 300]]
    assert found.best_guess.labels == ("coin",)


@pytest.mark.parametrize("phrase", ["", " . ", "硬币"])
async def test_a_phrase_without_english_is_unknown(model_folder, weights, coffee, context, phrase):
    with pytest.raises(UnknownPhraseError):
        await GroundingDino(weights, str(model_folder)).detect(coffee, phrase, context)


async def test_missing_weights_are_not_made_up(model_folder, weights, coffee, context, tmp_path):
    import shutil

    from safetensors.torch import load_file, save_file

    shutil.copytree(model_folder, tmp_path, dirs_exist_ok=True)
    tensors = load_file(model_folder / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if "text_projection" not in name}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(UnavailableError, match="lacks 2 weights"):
        await GroundingDino(weights, str(tmp_path)).detect(coffee, "cup", context)


async def test_a_batch_gives_what_single_calls_give(
    model_folder, weights, coffee, context, enable_batching
):
    detector, phrases = GroundingDino(weights, str(model_folder), threshold=0), ("cup", "red coins")
    sliver = coffee.crop((0, 0, 600, 80))
    alone = [await detector.detect(sliver, phrase, context) for phrase in phrases]
    sizes = enable_batching()
    together = await asyncio.gather(*(detector.detect(sliver, p, context) for p in phrases))
    assert sizes == [2]
    for one, other in zip(alone, together, strict=True):
        assert one.query == other.query
        assert np.allclose(one.scores[:5], other.scores[:5], atol=1e-3)
