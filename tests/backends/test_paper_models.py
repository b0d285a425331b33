"""SAM 3 and PaddleOCR-VL: the library's own classes, with tiny random weights."""

import numpy as np
import pytest
from PIL import Image as PIL

from openvlharness.backends import ocr
from openvlharness.backends.detection.sam3 import Sam3Detector
from openvlharness.hub.models import quiet_transformers
from openvlharness.trajectory.events import NoteRecorded, events_of_type

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
TINY, STACK = {**SMALL, "num_hidden_layers": 1}, {**SMALL, "num_layers": 1}
TEMPLATE = (
    "{% for part in messages[0].content %}{% if part.type == 'image' %}<s><image></s>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% if add_generation_prompt %}>{% endif %}"
)


def byte_tokenizer(**options):
    quiet_transformers()
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    vocabulary = {symbol: index for index, symbol in enumerate(sorted(ByteLevel.alphabet()))}
    return Qwen2Tokenizer(vocab=vocabulary, merges=[], **options)


@pytest.fixture(scope="module")
def sam3(tmp_path_factory):
    tokenizer, folder = byte_tokenizer(), tmp_path_factory.mktemp("sam3")
    import torch
    from transformers import Sam3Config, Sam3Model

    backbone = {"image_size": 112, "window_size": 4, "global_attn_indexes": [0]}
    config = Sam3Config(
        vision_config={
            "fpn_hidden_size": 32,
            "backbone_config": {**TINY, **backbone, "model_type": "sam3_vit_model"},
        },
        text_config={**TINY, "max_position_embeddings": 32, "vocab_size": len(tokenizer)},
        geometry_encoder_config=STACK,
        detr_encoder_config=STACK,
        detr_decoder_config={**STACK, "num_queries": 6},
        mask_decoder_config={"hidden_size": 32, "num_attention_heads": 2},
    )
    torch.manual_seed(0)
    Sam3Model(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


async def test_sam3_runs_on_any_image_and_phrase(sam3, weights, coffee, image_of, context):
    for image in (coffee, image_of(PIL.new("RGB", (900, 1)))):
        found = await Sam3Detector(weights, sam3, threshold=0).detect(image, "cup " * 40, context)
        assert [(mask.width, mask.height) for mask in found.masks] == [image.size] * 6


@pytest.mark.parametrize(
    ("postprocessing", "presence", "scores"),
    [("paper", 0.1, [0.9, 0.7]), ("standard", 0.9, [0.81, 0.72, 0.63]), ("standard", 0.1, [])],
)
async def test_sam3_postprocessing(
    sam3, weights, coffee, context, monkeypatch, postprocessing, presence, scores
):
    import torch
    from transformers.models.sam3 import modeling_sam3 as library

    # The second lies within the first, and the third shares a quarter of itself with it.
    spans = {(0, 5): 0.9, (1, 2): 0.8, (4, 8): 0.7, (9, 10): 0.45}
    masks = torch.full((1, 4, 10, 10), -9.0)
    for row, (left, right) in enumerate(spans):
        masks[0, row, :, left:right] = 9
    output = library.Sam3ImageSegmentationOutput(
        pred_masks=masks,
        pred_boxes=torch.tensor([[[left / 10, 0, right / 10, 1] for left, right in spans]]),
        pred_logits=torch.tensor([list(spans.values())]).logit(),
        presence_logits=torch.tensor([[presence]]).logit(),
    )
    monkeypatch.setattr(library.Sam3Model, "forward", lambda *_, **__: output)
    found = await Sam3Detector(weights, sam3, postprocessing=postprocessing).detect(
        coffee, "cup", context
    )
    assert found.scores.tolist() == pytest.approx(scores)
    assert (found if scores else found.best_guess).boxes[0].tolist() == [0, 0, 300, 400]
    for box, mask in zip(found.boxes, found.masks, strict=True):
        columns = np.flatnonzero(mask.array().any(axis=0))
        assert [columns[0], columns[-1] + 1] == pytest.approx(box[::2], abs=1)


async def test_paddle_ocr(tmp_path, weights, coffee, image_of, context, monkeypatch):
    special = {"image_token": "<image>", "start_token": "<s>", "end_token": "</s>"}
    tokenizer = byte_tokenizer(extra_special_tokens=special)
    import transformers as library

    ids = tokenizer.get_vocab()
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = {"num_key_value_heads": 1, "head_dim": 16, "rope_parameters": rope}
    config = library.PaddleOCRVLConfig(
        text_config={**TINY, **text, "vocab_size": len(tokenizer)},
        vision_config=TINY,
        image_token_id=ids["<image>"],
        vision_start_token_id=ids["<s>"],
        vision_end_token_id=ids["</s>"],
    )
    kind = library.PaddleOCRVLForConditionalGeneration
    kind(config).save_pretrained(tmp_path)
    processor = library.PaddleOCRVLProcessor(
        library.PaddleOCRVLImageProcessorPil(), tokenizer, TEMPLATE
    )
    processor.save_pretrained(tmp_path)
    generate, script = kind.generate, tokenizer.encode("TOTAL 4\n")

    def scripted(self, input_ids, **options):
        assert tokenizer.decode(input_ids[0]).endswith("<image></s>OCR:>")
        return generate(
            self,
            input_ids=input_ids,
            eos_token_id=tokenizer.eos_token_id,
            prefix_allowed_tokens_fn=lambda _, so_far: [
                [*script, tokenizer.eos_token_id][len(so_far) - input_ids.shape[1]]
            ],
            **options,
        )

    monkeypatch.setattr(kind, "generate", scripted)
    reader = ocr.PaddleOcr(weights, str(tmp_path))
    assert (await reader.read(coffee, context)).text == "TOTAL 4"
    assert not events_of_type(context.trajectory, NoteRecorded)
    monkeypatch.setattr(ocr, "PADDLE_MAX_TOKENS", 3)
    assert (await reader.read(image_of(PIL.new("RGB", (900, 1))), context)).text == "TOT"
    assert [note.kind for note in events_of_type(context.trajectory, NoteRecorded)] == [
        "ocr_cut_off"
    ]
