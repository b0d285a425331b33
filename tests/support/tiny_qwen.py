"""A Qwen3-VL folder with tiny random weights, for the real processor and model classes to load.

Its replies are noise. `script` makes the loaded model say given things instead.
"""

import json
from pathlib import Path

SPECIAL = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
MARKUP = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
MARKUP += ["<think>", "</think>"]

TEMPLATE = """\
{%- macro show(content) -%}
  {%- if content is string -%}{{ content }}{%- else -%}
    {%- for part in content -%}
      {%- if part.type == 'image' -%}<|vision_start|><|image_pad|><|vision_end|>
      {%- else -%}{{ part.text }}{%- endif -%}
    {%- endfor -%}
  {%- endif -%}
{%- endmacro -%}
{%- if tools -%}
  {{- '<|im_start|>system\\nCall these inside <tool_call></tool_call>:\\n' -}}
  {%- for tool in tools -%}{{ tool | tojson }}{{ '\\n' }}{%- endfor -%}
  {{- '<|im_end|>\\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {%- if message.role == 'system' and not loop.first -%}
    {{- raise_exception('the system turn must come first') -}}
  {%- elif message.role == 'tool' -%}
    {{- '<|im_start|>user\\n<tool_response>' + show(message.content) + '</tool_response>' -}}
  {%- else -%}
    {{- '<|im_start|>' + message.role + '\\n' + show(message.content) -}}
    {%- for call in message.tool_calls or [] -%}
      <tool_call>{{ call.function | tojson }}</tool_call>
    {%- endfor -%}
  {%- endif -%}
  {{- '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\\n' }}{%- endif -%}
"""

# The real checkpoint's figures.
IMAGE_SETTINGS = {
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}


def save_tiny_qwen(folder, *, window=32_768, special_markup=False) -> Path:
    """Write the model into `folder`. A token is one byte, so prompts are long."""
    import torch
    from tokenizers import AddedToken
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer, Qwen3VLConfig, Qwen3VLForConditionalGeneration

    folder = Path(folder)
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=[], eos_token="<|im_end|>")
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.add_tokens([AddedToken(text, special=special_markup) for text in MARKUP])
    tokenizer.save_pretrained(folder)
    ids = tokenizer.get_vocab()

    small = {"hidden_size": 32, "intermediate_size": 32}
    config = Qwen3VLConfig(
        text_config={
            **small,
            "vocab_size": len(tokenizer),
            "max_position_embeddings": window,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 16,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 5e6,
                "mrope_section": [2, 3, 3],
            },
        },
        vision_config={
            **small,
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": 32,
            "deepstack_visual_indexes": [0],
        },
        image_token_id=ids["<|image_pad|>"],
        video_token_id=ids["<|video_pad|>"],
        vision_start_token_id=ids["<|vision_start|>"],
        vision_end_token_id=ids["<|vision_end|>"],
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = Qwen3VLForConditionalGeneration(config)
    # Like the real one, it asks to be sampled.
    network.generation_config.update(
        do_sample=True,
        temperature=0.7,
        top_k=20,
        top_p=0.8,
        eos_token_id=[ids["<|im_end|>"], ids["<|endoftext|>"]],
        pad_token_id=ids["<|endoftext|>"],
    )
    network.to(torch.bfloat16).save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (folder / "preprocessor_config.json").write_text(json.dumps(IMAGE_SETTINGS))
    video = {**IMAGE_SETTINGS, "video_processor_type": "Qwen3VLVideoProcessor"}
    (folder / "video_preprocessor_config.json").write_text(json.dumps(video))
    return folder


def script_replies(monkeypatch, folder, *replies) -> list[str]:
    """Make the model write `replies` in turn, then noise. The returned list gathers its prompts.

    The whole network still runs: only the scores of the next token are tilted.
    """
    from transformers import AutoTokenizer, Qwen3VLForConditionalGeneration

    tokenizer = AutoTokenizer.from_pretrained(folder)
    generate, waiting, prompts = Qwen3VLForConditionalGeneration.generate, list(replies), []

    def scripted(network, **options):
        prompts.append(tokenizer.decode(options["input_ids"][0]))
        wanted = tokenizer.encode(waiting.pop(0) + "<|im_end|>") if waiting else []

        def tilt(module, inputs, scores):
            if wanted:
                scores[0, -1, wanted.pop(0)] += 1000

        with network.lm_head.register_forward_hook(tilt):
            return generate(network, **options)

    monkeypatch.setattr(Qwen3VLForConditionalGeneration, "generate", scripted)
    return prompts
