# A family holds the `ModelProfile` fields that its models share.
families:
  generic: {}
  qwen:
    prompt_bundle: v8_instruct
    allowed_options:
      [temperature, top_p, top_k, min_p, repetition_penalty, presence_penalty, enable_thinking,
       return_token_ids, seed]
  gpt:
    adapter: responses
    allowed_options: [reasoning_effort, service_tier]
    max_tokens_field: max_completion_tokens
    max_images: 500
    max_image_tokens: 10000
    publishes_limits: false
    has_tokenize_route: false
  kimi:
    allowed_options: [temperature, top_p, reasoning_effort, seed]
    calling_message_defaults: {reasoning_content: " "}
    has_tokenize_route: false
  claude:
    allowed_options: [temperature, top_p]
    max_images: 20 # with more images, the API's limit on a side is lower
    max_side: 2576
    max_image_bytes: 3900000 # 5 MB as base64
    image_patch: 28
    max_image_tokens: 4784
    publishes_limits: false
    has_tokenize_route: false
  gemini:
    allowed_options: [temperature, top_p, reasoning_effort]
    box_format: yxyx
    max_image_bytes: 4000000 # a request may hold at most 20 MB
    max_image_tokens: 2240
    publishes_limits: false
    call_defaults: {extra_content: {google: {thought_signature: skip_thought_signature_validator}}}
    has_tokenize_route: false
  openrouter:
    allowed_options:
      [temperature, top_p, top_k, min_p, repetition_penalty, presence_penalty, reasoning_effort,
       service_tier, seed]
    max_image_bytes: 3900000 # the strictest of the providers behind it
    max_side: 8000
    has_tokenize_route: false
  ollama:
    allowed_options: [temperature, top_p, presence_penalty, reasoning_effort, seed]
    sends_tool_choice: false
    has_tokenize_route: false

# `--model PREFIX/NAME`. Reasoning counts against max_tokens, hence the higher cap.
providers:
  openai:
    base: https://api.openai.com/v1
    base_variable: OPENAI_BASE_URL
    key_variable: OPENAI_API_KEY
    family: gpt
    max_tokens: 16000
  anthropic:
    base: https://api.anthropic.com/v1
    key_variable: ANTHROPIC_API_KEY
    family: claude
    max_tokens: 16000
  gemini:
    base: https://generativelanguage.googleapis.com/v1beta/openai
    key_variable: GEMINI_API_KEY
    family: gemini
    max_tokens: 16000
  openrouter: {base: "https://openrouter.ai/api/v1", key_variable: OPENROUTER_API_KEY, family: openrouter}
  ollama: {base: "http://127.0.0.1:11434/v1", base_variable: OLLAMA_HOST, family: ollama}

# The served name is the alias unless `model_id` says otherwise.
aliases:
  qwen3-vl-2b-instruct: {family: qwen, model_id: Qwen/Qwen3-VL-2B-Instruct}
  qwen3-vl-2b-instruct-fp8: {family: qwen, model_id: Qwen/Qwen3-VL-2B-Instruct-FP8}
  qwen3-vl-4b-instruct: {family: qwen, model_id: Qwen/Qwen3-VL-4B-Instruct}
  qwen3-vl-4b-instruct-fp8: {family: qwen, model_id: Qwen/Qwen3-VL-4B-Instruct-FP8}
  qwen3-vl-8b-instruct: {family: qwen, model_id: Qwen/Qwen3-VL-8B-Instruct, raw_trace: true}
  qwen3-vl-8b-instruct-fp8: {family: qwen, model_id: Qwen/Qwen3-VL-8B-Instruct-FP8}
  qwen3-vl-32b-instruct: {family: qwen, model_id: Qwen/Qwen3-VL-32B-Instruct}
  qwen3-vl-32b-instruct-fp8: {family: qwen, model_id: Qwen/Qwen3-VL-32B-Instruct-FP8}
  qwen3-vl-30b-a3b-instruct: {family: qwen, model_id: Qwen/Qwen3-VL-30B-A3B-Instruct}
  qwen3-vl-30b-a3b-instruct-fp8: {family: qwen, model_id: Qwen/Qwen3-VL-30B-A3B-Instruct-FP8}
  qwen3-vl-235b-a22b-instruct: {family: qwen, model_id: Qwen/Qwen3-VL-235B-A22B-Instruct}
  qwen3-vl-235b-a22b-instruct-fp8: {family: qwen, model_id: Qwen/Qwen3-VL-235B-A22B-Instruct-FP8}
  gpt-5: {family: gpt}
  gpt-5-2025-08-07: {family: gpt}
  gpt-5-mini: {family: gpt}
  gpt-5-nano: {family: gpt}
  gpt-5.1: {family: gpt, default_effort: medium}
  gpt-5.2: {family: gpt, default_effort: medium}
  gpt-5.2-pro: {family: gpt}
  gpt-5.4: {family: gpt, default_effort: medium}
  gpt-5.4-mini: {family: gpt, default_effort: medium}
  gpt-5.4-nano: {family: gpt, default_effort: medium}
  gpt-5.4-pro: {family: gpt}
  gpt-5.5: {family: gpt}
  gpt-5.5-pro: {family: gpt}
  gpt-5.6-luna: {family: gpt}
  gpt-5.6-terra: {family: gpt}
  gpt-5.6-sol: {family: gpt}
  gpt-6-luna: {family: gpt}
  gpt-6-sol: {family: gpt}
  gpt-6-astra: {family: gpt, rejected_efforts: [none]}
  gpt-6.1-sol: {family: gpt, rejected_efforts: [none]}
  kimi-k3: {family: kimi}
