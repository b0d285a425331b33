# Profile fields that cannot be read from a checkpoint's files. Every rule that matches applies, in this order.
# `model_types` are those of config.json, and `profile` holds fields of `ModelProfile`.

- model_types: [qwen3_vl, qwen3_vl_moe, qwen3_5, qwen3_5_moe]
  profile:
    prompt_bundle: v8_instruct
    # Attention among an image's patches is quadratic: a full-size phone photo exhausts a laptop's memory.
    max_pixels: 2097152

- model_types: [idefics3, smolvlm]
  profile:
    max_images: 6  # each tile takes seconds on a CPU, and six split images fill the window

# SmolVLM and SmolLM2, up to their 500M sizes.
- model_types: [idefics3, smolvlm, llama]
  below_parameters: 600000000
  profile:
    calls_tools: false
    writes_json: false
    routing: embeddings
    evidence_with_image: false
    brief: true
    max_tokens: 128
