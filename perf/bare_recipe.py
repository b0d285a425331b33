"""Baseline for `cold_start.py`: answers a counting question with plain transformers.

    python perf/bare_recipe.py PHOTO QUESTION

It runs the same models as `ovl ask` without importing openvlharness, so its time and memory are the
cost of the models alone. MiniLM matches the question's words to the detector's classes and
classifies the question, DETR counts the objects, and SmolVLM states the count.
"""

import json
import re
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from transformers import (
    AutoImageProcessor,
    AutoModel,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    DetrConfig,
    DetrForObjectDetection,
    ResNetConfig,
)

DETR = "facebook/detr-resnet-50"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ROUTE_TEMPLATES = {
    "count": "How many objects are {}?",
    "read": "What is written {}?",
    "none": "What is happening {}?",
}
PLACES = [
    f"{word} this {noun}"
    for word in ("in", "on", "near")
    for noun in "photo scene page room view".split()
]
RENAMES = [
    (r"model\.conv1", "model.embedder.embedder.convolution"),
    (r"model\.bn1", "model.embedder.embedder.normalization"),
    (r"layer(\d)\.", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers."),
    (r"\.conv(\d)", lambda m: f".layer.{int(m[1]) - 1}.convolution"),
    (r"\.bn(\d)", lambda m: f".layer.{int(m[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
]


def model_folder(name):
    return Path(hf_hub_download(name, "config.json", local_files_only=True)).parent


def load_detector(settings, dtype):
    settings = {key: value for key, value in settings.items() if "backbone" not in key}
    config = DetrConfig(**settings, backbone_config=ResNetConfig(out_features=["stage4"]))
    weights = {}
    for name, tensor in load_file(model_folder(DETR) / "model.safetensors").items():
        for old, new in RENAMES if "conv_encoder" in name else ():
            name = re.sub(old, new, name)
        if "num_batches_tracked" not in name:
            weights[name] = tensor
    return DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, dtype=dtype
    )


@torch.inference_mode()
def main(photo, question):
    tokenizer, encoder = (
        kind.from_pretrained(model_folder(MINILM)) for kind in (AutoTokenizer, AutoModel)
    )

    def embed(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        summed = (encoder(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
        return torch.nn.functional.normalize(summed)

    settings = json.loads((model_folder(DETR) / "config.json").read_text())
    classes = [
        (name + s, int(label)) for label, name in settings["id2label"].items() for s in ("", "s")
    ]
    spans = re.findall(r"\w+", question.lower())
    match = int((embed(spans) @ embed([name for name, _ in classes]).T).argmax())
    span, label = spans[match // len(classes)], classes[match % len(classes)][1]
    asked = embed([question.replace(span, "objects")])[0]
    scores = {
        k: (embed([f.format(p) for p in PLACES]) @ asked).topk(2).values.mean()
        for k, f in ROUTE_TEMPLATES.items()
    }
    assert max(scores, key=scores.get) == "count"

    native = torch.cpu._is_avx512_bf16_supported()  # emulated, bfloat16 would slow DETR unfairly
    dtype = torch.bfloat16 if native else torch.float32
    pixels = AutoImageProcessor.from_pretrained(model_folder(DETR))(
        Image.open(photo).convert("RGB"), return_tensors="pt"
    )
    logits = load_detector(settings, dtype)(pixels.pixel_values.to(dtype)).logits[0]
    count = int((logits.float().softmax(-1)[:, label] >= 0.9).sum())

    processor = AutoProcessor.from_pretrained(model_folder(SMOLVLM))
    reader = AutoModelForImageTextToText.from_pretrained(
        model_folder(SMOLVLM), dtype=torch.bfloat16
    )
    text = f"The number of {span} in the image is {count}.\n{question}\nGive a very brief answer."
    chat = [{"role": "user", "content": [{"type": "text", "text": text}]}]
    inputs = processor(
        text=processor.apply_chat_template(chat, add_generation_prompt=True), return_tensors="pt"
    )
    written = reader.generate(**inputs, max_new_tokens=16, do_sample=False)
    print(
        processor.decode(written[0, inputs.input_ids.shape[1] :], skip_special_tokens=True).strip()
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
